//! Turns a program's transfers into LLVM's samples, by its pseudo probes or else by its source lines.

use std::collections::BTreeMap;

use coreglass_analysis::Transfer;
use coreglass_isa::Flow;
use coreglass_render::llvm_profile::{Location, Samples};
use coreglass_symbols::elf::{Binary, LineReader, Position, Probe, Probed};
use coreglass_symbols::{Piece, Symbol};
use foldhash::HashMap;

use super::binaries::Program;
use super::optimisers::Transfers;

/// The compiler's names of functions, by their starts.
type Names = HashMap<u64, String>;

/// What ran of one program, by address.
#[derive(Default)]
struct Ran {
    runs: HashMap<u64, u64>,
    /// For each call or tail call, the starts of its callees and how often it went to each.
    calls: HashMap<u64, Vec<(u64, u64)>>,
    /// How often each function was called, from any module.
    entries: HashMap<u64, u64>,
    /// The end of each function that ran.
    symbols: BTreeMap<u64, u64>,
}

impl Ran {
    fn new(Program { binary, modules }: &Program, transfers: &Transfers) -> Self {
        let mut ran = Self::default();
        for (&Transfer { start, last, to, is_taken, is_return }, &times) in transfers {
            let (is_own, mut is_call) = (modules.contains(&start.module), false);
            let block = binary.instructions(start.offset..last.saturating_add(16));
            for one in block.take_while(|one| is_own && one.address <= last) {
                *ran.runs.entry(one.address).or_default() += times;
                is_call = matches!(one.flow, Flow::Call(_));
            }
            if is_own && ran.start_of(start.offset).is_none() {
                ran.symbols.extend(
                    binary
                        .symbol(start.offset)
                        .map(|symbol| (symbol.start, symbol.start.saturating_add(symbol.size))),
                );
            }
            let Some(to) = to.filter(|to| is_taken && !is_return && modules.contains(&to.module))
            else {
                continue;
            };
            let is_entered = |&Symbol { start, size, .. }: &Symbol| {
                let is_loop = is_own && !is_call && last.wrapping_sub(start) < size;
                start == to.offset && !is_loop && binary.piece(start) != Some(Piece::Cold)
            };
            if binary.symbol(to.offset).filter(is_entered).is_some() {
                *ran.entries.entry(to.offset).or_default() += times;
                if is_own {
                    ran.calls.entry(last).or_default().push((to.offset, times));
                }
            }
        }
        ran
    }

    /// That of the function at `address`, if it ran.
    fn start_of(&self, address: u64) -> Option<u64> {
        let (&start, &end) = self.symbols.range(..=address).next_back()?;
        (address < end).then_some(start)
    }

    fn add_entries(&self, names: &Names, functions: &mut BTreeMap<String, Samples>) {
        for (name, times) in
            self.entries.iter().filter_map(|(start, times)| Some((names.get(start)?, times)))
        {
            functions.entry(name.clone()).or_default().entries += times;
        }
    }

    fn add_calls(&self, address: u64, names: &Names, callees: &mut BTreeMap<String, u64>) {
        let calls = self.calls.get(&address).into_iter().flatten();
        for (name, times) in calls.filter_map(|(start, times)| Some((names.get(start)?, times))) {
            *callees.entry(name.clone()).or_default() += times;
        }
    }
}

pub(super) fn add_samples(
    program: &Program,
    transfers: &Transfers,
    functions: &mut BTreeMap<String, Samples>,
) {
    let (ran, probed) = (Ran::new(program, transfers), program.binary.probes());
    if probed.is_empty() {
        return add_by_lines(&program.binary, &ran, functions);
    }
    let probed = Vec::from_iter(
        probed
            .iter()
            .filter_map(|function| Some((ran.start_of(any_address(function)?)?, function))),
    );
    let names = probed.iter().map(|(start, function)| (*start, function.name.clone())).collect();
    ran.add_entries(&names, functions);
    for (_, function) in probed.into_iter().filter(|(_, function)| !function.name.is_empty()) {
        add_by_probes(
            function,
            (&ran, &names),
            functions.entry(function.name.clone()).or_default(),
        );
    }
}

fn any_address(function: &Probed) -> Option<u64> {
    let own = function.probes.first().map(|probe| probe.address);
    own.or_else(|| function.inlined.iter().find_map(|(_, inner)| any_address(inner)))
}

/// Gives the weight that it has added. The copies of a probe add up, which those of a line cannot be taken to.
fn add_by_probes(function: &Probed, (ran, names): (&Ran, &Names), samples: &mut Samples) -> u64 {
    let (at, mut weight) = (|offset| Location { offset, discriminator: 0 }, 0u64);
    for &Probe { index, address, is_call } in &function.probes {
        let (runs, (count, callees)) = (
            ran.runs.get(&address).copied().unwrap_or(0),
            samples.body.entry(at(index)).or_default(),
        );
        (*count, weight) = (count.saturating_add(runs), weight.saturating_add(runs));
        if is_call {
            ran.add_calls(address, names, callees);
        }
    }
    for (index, inner) in function.inlined.iter().filter(|(_, inner)| !inner.name.is_empty()) {
        let own = samples.inlined.entry((at(*index), inner.name.clone())).or_default();
        weight = weight.saturating_add(add_by_probes(inner, (ran, names), own));
    }
    (samples.total, samples.checksum) =
        (samples.total.saturating_add(weight), Some(function.checksum));
    weight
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
        offset: position.line.wrapping_sub(position.first_line) & 0xffff,
        discriminator: unpack(position.discriminator).0,
    }
}

fn add_by_lines(binary: &Binary, ran: &Ran, functions: &mut BTreeMap<String, Samples>) {
    let Some(mut reader) = LineReader::open(binary) else { return };
    let name = |&start: &u64| Some((start, reader.positions(start).pop()?.function));
    let names = ran.entries.keys().filter_map(name).collect();
    ran.add_entries(&names, functions);
    // What never ran is listed too, as the compiler guesses at a place that is missing.
    for one in ran.symbols.iter().flat_map(|(&start, &end)| binary.instructions(start..end)) {
        let positions = reader.positions(one.address);
        let (Some(inner), Some(outer)) =
            (positions.first().filter(|inner| inner.line > 0), positions.last())
        else {
            continue;
        };
        let count = ran
            .runs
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
        ran.add_calls(one.address, &names, callees);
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
