//! Profiles from which BOLT and LLVM make a program faster. They stand in for a CPU's branch records.

use std::collections::BTreeMap;
use std::io::{self, Write};

use anyhow::{Context, Result, bail, ensure};
use coreglass_analysis::Transfer;
use coreglass_analysis::catalog::Address;
use coreglass_model::caveat::Caveat;
use coreglass_render::llvm_profile;

use super::binaries::{self, Program};
use super::llvm::add_samples;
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

pub(super) type Transfers = BTreeMap<Transfer, u64>;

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
