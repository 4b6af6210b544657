//! Profiles from which BOLT and LLVM make a program faster. They stand in for a CPU's branch records.

use std::collections::BTreeMap;
use std::io::{self, Write};

use anyhow::{Context, Result, bail, ensure};
use coreglass_analysis::Transfer;
use coreglass_analysis::catalog::Address;
use coreglass_model::caveat::Caveat;
use coreglass_render::llvm_profile::{self, Location, Samples};
use coreglass_symbols::elf::{LineReader, Position};
use foldhash::HashMap;

use super::binaries::{self, Program};
use super::{Destination, plain};
use crate::{Input, Keeps, Options, SourceSearch};

/// Who is to read a profile.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Optimiser {
    /// `llvm-bolt --pa`, for one file.
    Bolt,
    /// Clang or rustc, for any number.
    Llvm,
}

type Transfers = BTreeMap<Transfer, u64>;

/// That of the `modules` with these names, or else of the user's own.
pub fn for_optimiser(
    input: &mut Input,
    options: Options,
    (optimiser, modules): (Optimiser, &[String]),
    destination: &dyn Destination,
) -> Result<Vec<Caveat>> {
    let (cannot, supplied) =
        (format!("cannot make a profile of {}", input.path.display()), input.supplied.clone());
    input.study((options, Keeps::LEAST), &SourceSearch::default(), |study| {
        let catalog = study.selection.catalog;
        let traced = study
            .traced
            .as_mut()
            .context("samples do not show branches; use coreglass trace")
            .context(cannot.clone())?;
        let (blocks, transfers) =
            (traced.block_runs().map_err(plain)?, traced.transfers().context(cannot.clone())?);
        let ran = blocks.iter().map(|(block, runs)| (block, runs.times));
        let programs = binaries::find(catalog, ran, modules, &supplied).context(cannot.clone())?;
        match (optimiser, &programs[..]) {
            (Optimiser::Bolt, [program]) => {
                destination.stream(&mut |out| Ok(write_bolt(program, &transfers, out)?))?
            }
            (Optimiser::Bolt, _) => {
                let names = Vec::from_iter(
                    programs.iter().map(|program| program.binary.path().display().to_string()),
                );
                bail!(
                    "{cannot}: BOLT takes one file; name one of these with --module: {}",
                    names.join(", ")
                );
            }
            (Optimiser::Llvm, _) => {
                let mut functions = BTreeMap::new();
                programs
                    .iter()
                    .for_each(|program| add_samples(program, &transfers, &mut functions));
                ensure!(
                    !functions.is_empty(),
                    "{cannot}: its programs have no source lines; build them with -g"
                );
                destination.stream(&mut |out| Ok(llvm_profile::write(&functions, out)?))?;
            }
        }
        Ok(traced.caveats())
    })
}

/// BOLT's pre-aggregated form: `B` is a taken branch, `F` code that ran straight through, and `f` the same after a
/// return. Later releases know more kinds, and all know these.
fn write_bolt(program: &Program, transfers: &Transfers, out: &mut dyn Write) -> io::Result<()> {
    let own = |at: Address| program.modules.contains(&at.module).then_some(at.offset);
    let mut records = BTreeMap::<(char, Option<u64>, Option<u64>), u64>::new();
    for (&Transfer { start, last, to, is_taken, is_return }, &times) in transfers {
        let (start, to) = (own(start), to.and_then(own));
        let mut add = |kind, from, to| *records.entry((kind, from, to)).or_default() += times;
        if start.is_some() {
            add('F', start, to.filter(|_| !is_taken).or(Some(last)));
        }
        if is_taken && start.or(to).is_some() {
            add('B', start.and(Some(last)), to);
        }
        if is_return && to.is_some() {
            add('f', to, to);
        }
    }
    let place =
        |address: Option<u64>| address.map_or("X:0".into(), |address| format!("{address:x}"));
    records.into_iter().try_for_each(|((kind, from, to), times)| {
        let mispredictions = if kind == 'B' { " 0" } else { "" };
        writeln!(out, "{kind} {} {} {times}{mispredictions}", place(from), place(to))
    })
}

/// LLVM packs three numbers into a discriminator, each as one set bit if it is 0, and else in 7 or 14 bits. Gives
/// the first, which tells blocks apart, and the second, which says how often the compiler has copied the code.
fn unpack(discriminator: u32) -> (u32, u64) {
    let first = |bits: u32| match (bits & 1, bits & 0x40) {
        (1, _) => (0, bits >> 1),
        (_, 0) => (bits >> 1 & 0x1f, bits >> 7),
        _ => (bits >> 2 & 0xfe0 | bits >> 1 & 0x1f, bits >> 14),
    };
    let (base, rest) = first(discriminator);
    (base, first(rest).0.max(1).into())
}

fn location(position: &Position) -> Location {
    Location {
        offset: position.line.wrapping_sub(position.first_line) as u16,
        discriminator: unpack(position.discriminator).0,
    }
}

fn add_samples(
    Program { binary, modules }: &Program,
    transfers: &Transfers,
    functions: &mut BTreeMap<String, Samples>,
) {
    let Some(mut reader) = LineReader::open(binary) else { return };
    let (mut runs, mut calls) =
        (HashMap::<u64, u64>::default(), HashMap::<u64, Vec<(String, u64)>>::default());
    let mut symbols = BTreeMap::new();
    for (&Transfer { start, last, to, is_taken, is_return }, &times) in transfers {
        let is_own = modules.contains(&start.module);
        if is_own {
            binary
                .instructions(start.offset..last + 16)
                .take_while(|one| one.address <= last)
                .for_each(|one| *runs.entry(one.address).or_default() += times);
            if symbols
                .range(..=start.offset)
                .next_back()
                .is_none_or(|(_, &end)| end <= start.offset)
            {
                symbols.extend(
                    binary
                        .symbol(start.offset)
                        .map(|symbol| (symbol.start, symbol.start + symbol.size)),
                );
            }
        }
        let to = to.filter(|to| is_taken && !is_return && modules.contains(&to.module));
        let is_entry = |symbol: &coreglass_symbols::Symbol| {
            Some(symbol.start) == to.map(|to| to.offset)
                && binary.piece(symbol.start) != Some(coreglass_symbols::Piece::Cold)
                && !(is_own
                    && last.wrapping_sub(symbol.start) < symbol.size
                    && !binary
                        .instructions(last..last + 16)
                        .take(1)
                        .any(|one| matches!(one.flow, coreglass_isa::Flow::Call(_))))
        };
        let callee = to.and_then(|to| binary.symbol(to.offset)).filter(is_entry);
        if let Some(Position { function, .. }) =
            callee.and_then(|callee| reader.positions(callee.start).pop())
        {
            functions.entry(function.clone()).or_default().entries += times;
            if is_own {
                calls.entry(last).or_default().push((function, times));
            }
        }
    }
    // What never ran is listed too, as the compiler guesses at a place that is missing.
    for one in symbols.into_iter().flat_map(|(start, end)| binary.instructions(start..end)) {
        let positions = reader.positions(one.address);
        let (Some(inner), Some(outer)) =
            (positions.first().filter(|inner| inner.line > 0), positions.last())
        else {
            continue;
        };
        let count = runs
            .get(&one.address)
            .map_or(0, |runs| runs.saturating_mul(unpack(inner.discriminator).1));
        let weight = count.saturating_mul(one.length.into());
        let mut samples = functions.entry(outer.function.clone()).or_default();
        for [callee, caller] in positions.array_windows().rev() {
            samples.total = samples.total.saturating_add(weight);
            samples =
                samples.inlined.entry((location(caller), callee.function.clone())).or_default();
        }
        samples.total = samples.total.saturating_add(weight);
        let (most, callees) = samples.body.entry(location(inner)).or_default();
        *most = count.max(*most);
        for (callee, times) in calls.remove(&one.address).into_iter().flatten() {
            *callees.entry(callee).or_default() += times;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::unpack;

    #[test]
    fn a_discriminator_has_a_base_and_a_factor_of_either_width() {
        assert_eq!(
            [0, 6, 17, 6 | 8 << 7, 0xc2 | 8 << 14].map(unpack),
            [(0, 1), (3, 1), (0, 4), (3, 4), (33, 4)]
        );
    }
}
