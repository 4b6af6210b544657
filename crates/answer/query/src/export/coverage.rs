//! Which lines, functions and branches ran, of all that the programs' files have.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use coreglass_isa::Flow;
use coreglass_model::caveat::Caveat;
use coreglass_model::event::{Engine, Function};
use coreglass_model::flow::{Block, Runs};
use coreglass_render::lcov::{self, Covered};
use coreglass_symbols::elf::{Binary, LineReader};
use coreglass_symbols::{InlinedCall, SourceLine, Symbol};
use foldhash::HashMap;

use super::{Destination, binaries, plain};
use crate::{Input, Keeps, Options, SourceSearch};

/// Coverage for lcov, of the `modules` with these names or else of the user's own.
pub fn coverage(
    input: &mut Input,
    options: Options,
    modules: &[String],
    destination: &dyn Destination,
) -> Result<Vec<Caveat>> {
    let (cannot, supplied) =
        (format!("cannot export the coverage of {}", input.path.display()), input.supplied.clone());
    input.study((options, Keeps::LEAST), &SourceSearch::default(), |study| {
        let (catalog, mut files) = (study.selection.catalog, BTreeMap::new());
        let is_guest = study
            .loaded
            .profile
            .tracing()
            .is_some_and(|tracing| tracing.engine() == Engine::Emulator);
        let traced = study
            .traced
            .as_mut()
            .context("samples miss most of what ran; use coreglass trace --counts");
        let traced = traced.context(cannot.clone())?;
        let blocks = traced.block_runs().map_err(plain)?;
        // A guest's tallies lack the ways of its branches.
        let transfers = is_guest.then(|| traced.transfers()).transpose().map_err(plain)?;
        let ran = blocks.iter().map(|(block, runs)| (block, runs.times));
        for program in binaries::find(catalog, ran, modules, &supplied).context(cannot.clone())? {
            let mut runs = by_instruction(
                blocks.iter().filter(|(block, _)| program.modules.contains(&block.module)),
            );
            if let Some(transfers) = &transfers {
                runs.values_mut().for_each(|runs| runs.taken = 0);
                let taken = transfers
                    .iter()
                    .filter(|(one, _)| one.is_taken && program.modules.contains(&one.start.module));
                taken.for_each(|(one, times)| runs.entry(one.last).or_default().taken += times);
            }
            let Some(mut lines) = LineReader::open(&program.binary) else { continue };
            for function in program.binary.functions() {
                cover(&program.binary, &mut lines, &function, &runs, &mut files);
            }
        }
        ensure!(
            !files.is_empty(),
            "{cannot}: its programs have no source lines; build them with -g"
        );
        let files = with_sources(files);
        destination.stream(&mut |out| Ok(lcov::write(&files, out)?))?;
        Ok(traced.caveats())
    })
}

/// The files that can be read, under one path each. The others are of libraries that came built, such as Rust's
/// own, and would stop `genhtml`. If none can be read, the program was built elsewhere and all are kept.
fn with_sources(files: BTreeMap<String, Covered>) -> BTreeMap<String, Covered> {
    let paths = Vec::from_iter(files.keys().map(|path| std::fs::canonicalize(path).ok()));
    if paths.iter().all(Option::is_none) {
        return files;
    }
    let mut found = BTreeMap::<String, Covered>::new();
    for (covered, path) in files.into_values().zip(paths) {
        path.into_iter().zip([covered]).for_each(|(path, covered)| {
            found.entry(path.to_string_lossy().into()).or_default().merge(covered)
        });
    }
    found
}

fn by_instruction<'b>(blocks: impl Iterator<Item = &'b (Block, Runs)>) -> HashMap<u64, Runs> {
    let mut all = HashMap::<u64, Runs>::default();
    for &(ref block, Runs { times, taken }) in blocks {
        for one in coreglass_isa::decode_all(block.arch, &block.code, block.address) {
            let is_last = one.address + u64::from(one.length) == block.end();
            *all.entry(one.address).or_default() +=
                Runs { times, taken: if is_last { taken } else { 0 } };
        }
    }
    all
}

/// GCC splits a function and may then inline the second half in the first, as if it called itself where it is
/// declared. Drops such `calls`, of those that are inlined in the function with this `name`.
fn drop_rejoined(name: &str, calls: &mut Vec<InlinedCall>) {
    let mut caller = name.to_owned();
    calls.retain(|InlinedCall { callee, site }| {
        let is_itself = std::mem::replace(&mut caller, callee.name.clone()) == callee.name;
        !(is_itself && site.line == callee.identity.line)
    });
}

/// Adds a function, and those that are inlined in it.
fn cover(
    binary: &Binary,
    reader: &mut LineReader,
    &Symbol { start, size, ref name }: &Symbol,
    runs: &HashMap<u64, Runs>,
    files: &mut BTreeMap<String, Covered>,
) {
    // The destructor that also frees an object has the name of the one that it calls.
    let is_deleting = binary.linker_name(start).is_some_and(|raw| raw.ends_with("D0Ev"));
    let name = &if is_deleting { format!("{name} [deleting]") } else { name.clone() };
    let runs_at = |address| runs.get(&address).copied().unwrap_or_default();
    // By the calls that lead to a copy of some code. Within one copy, a line ran as often as its busiest instruction.
    let mut copies = HashMap::<(Vec<SourceLine>, SourceLine), (u64, u32)>::default();
    let mut entered = HashMap::<Vec<SourceLine>, (String, SourceLine, u64)>::default();
    let (mut first, mut entries) = (None, runs_at(start).times);
    for mut row in
        reader.rows(start..start.saturating_add(size)).into_iter().filter(|row| row.source.line > 0)
    {
        drop_rejoined(name, &mut row.inlined);
        let sites = Vec::from_iter(row.inlined.iter().map(|call| call.site.clone()));
        first.get_or_insert_with(|| sites.first().unwrap_or(&row.source).clone());
        for one in binary.instructions(row.range.clone()) {
            let Runs { times, taken } = runs_at(one.address);
            if let Flow::Branch(target) | Flow::Jump(Some(target)) = one.flow
                && target == start
            {
                entries = entries.saturating_sub(taken);
            }
            for (depth, call) in row.inlined.iter().enumerate() {
                let (most, _) =
                    copies.entry((sites[..depth].into(), call.site.clone())).or_default();
                let identity = &call.callee.identity;
                let declared =
                    || SourceLine { file: identity.file.as_str().into(), line: identity.line };
                // An inlined function was entered as often as its first instruction ran, or any if that never did.
                let (.., calls) = entered.entry(sites[..=depth].into()).or_insert_with(|| {
                    (format!("{}{}", call.callee.name, identity.arguments), declared(), 0)
                });
                *calls = if *calls == 0 { times } else { *calls };
                *most = (*most).max(*calls);
            }
            let (most, branches) = copies.entry((sites.clone(), row.source.clone())).or_default();
            *most = times.max(*most);
            if let Flow::Branch(_) = one.flow {
                let file = files.entry(row.source.file.to_string()).or_default();
                let [stayed, went] = file.branches.entry((row.source.line, *branches)).or_default();
                (*stayed, *went, *branches) =
                    (*stayed + times.saturating_sub(taken), *went + taken, *branches + 1);
            }
        }
    }
    let Some(first) = first else { return };
    for ((_, SourceLine { file, line }), (times, _)) in
        copies.into_iter().filter(|((_, at), _)| at.line > 0)
    {
        *files.entry(file.to_string()).or_default().lines.entry(line).or_default() += times;
    }
    let mut function = Function { start, size, ..Function::default() };
    let identity =
        binary.identify(&mut function).then(|| reader.complete(function)?.identity).flatten();
    let name = format!(
        "{name}{}",
        identity
            .as_ref()
            .map_or_else(|| binary.parameters(start), |identity| identity.arguments.clone())
    );
    let declared = identity.filter(|identity| identity.line > 0);
    let own = declared
        .map_or(first, |identity| SourceLine { file: identity.file.into(), line: identity.line });
    let own = binary.piece(start).is_none().then_some((name, own, entries));
    for (name, SourceLine { file, line }, calls) in
        entered.into_values().chain(own).filter(|(_, at, _)| at.line > 0)
    {
        let file = files.entry(file.to_string()).or_default();
        let is_namesake = file.functions.get(&name).is_some_and(|&(other, _)| other != line);
        file.functions
            .entry(if is_namesake { format!("{name} (line {line})") } else { name })
            .or_insert((line, 0))
            .1 += calls;
        let times = file.lines.entry(line).or_default();
        *times = calls.max(*times);
    }
}
