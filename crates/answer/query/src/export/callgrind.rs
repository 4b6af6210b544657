//! Costs for Callgrind's and Cachegrind's files, divided as a program's client requests ask.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use coreglass_analysis::Filter;
use coreglass_analysis::costs::Sheets;
use coreglass_model::caveat::Caveat;
use coreglass_model::costs::{Counter, Sheet, Spot};
use coreglass_model::event::{CacheLevel, Caches, Event, Kept, Simulated};
use coreglass_model::flow::Flow;
use coreglass_model::recording::Events;
use coreglass_model::stacks::Weight;
use coreglass_pt::Trace;
use coreglass_render::callgrind::{Heading, Part};

use super::{Destination, plain};
use crate::{Input, Keeps, Options, SourceSearch, Study};

/// What caused a process's last dump.
pub const AT_EXIT: &str = "Program termination";

/// What a process's threads did up to one of its requests for a dump, or to its end.
pub struct Dump<'a> {
    /// What caused it.
    pub trigger: String,
    /// Each thread's, with its number in the order of their births, from 1.
    pub threads: Vec<(u32, Sheet<'a>)>,
}

/// A process that was traced.
pub struct Costed<'a> {
    /// Its id.
    pub pid: u32,
    /// Its parent's, if that was traced too.
    pub parent: Option<u32>,
    /// Its command line.
    pub command: String,
    /// The last is that at its end.
    pub dumps: Vec<Dump<'a>>,
}

/// The costs of a trace.
pub struct Costing<'a> {
    /// It has all the counters that the trace has.
    pub heading: Heading,
    /// In the order of their births.
    pub processes: Vec<Costed<'a>>,
    /// What they rest on.
    pub caveats: Vec<Caveat>,
}

/// Where Valgrind's tools and their options differ.
#[derive(Clone, Copy)]
pub struct Conventions {
    /// An access that reads and writes counts as under Callgrind, and else as under Cachegrind.
    pub modifying_is_writing: bool,
    /// A thread dumps or zeroes only its own costs.
    pub separates_threads: bool,
}

/// Gives `then` the costs of a trace.
pub fn with_costs<T>(
    input: &mut Input,
    options: Options,
    Conventions { modifying_is_writing, separates_threads }: Conventions,
    then: impl FnOnce(Costing) -> Result<T>,
) -> Result<T> {
    let cannot = format!("cannot export {}", input.path.display());
    input.select(options, Keeps::LEAST, |loaded, selection, input| {
        let (profile, search) = (selection.profile, SourceSearch::default());
        let mut heading = Heading {
            command: profile.session.target.clone(),
            counters: vec![Counter::Ir],
            ..Heading::default()
        };
        let (sheets, caveats) = match profile.tracing().map(|tracing| tracing.kept()) {
            None => {
                heading.weight = Some(match selection.weight() {
                    Weight::Events(name) => name,
                    _ => "ns".into(),
                });
                heading.descriptions.push("Calls: a count of calls is one of samples".into());
                let dumps = vec![Dump {
                    trigger: AT_EXIT.into(),
                    threads: vec![(1, selection.sampled_costs())],
                }];
                let processes =
                    vec![Costed { pid: 0, parent: None, command: heading.command.clone(), dumps }];
                return then(Costing { heading, processes, caveats: selection.caveats(true) });
            }
            Some(Kept::Counts) => {
                ensure!(
                    profile.filter.window_ns == Filter::default().window_ns,
                    "{cannot}: counts have no times"
                );
                let (accounts, caches) = accounts(input, &|thread| selection.has_thread(thread))?;
                let levels = caches.as_ref().map_or(0, |caches| caches.levels.len());
                caches.into_iter().for_each(|caches| describe(&caches, &mut heading));
                let mut sheets = Sheets::new();
                for (key, (mut counts, simulated)) in accounts {
                    let mut trace = Trace::new(&mut counts, &loaded.image, false);
                    let counted = (trace.tally(&|_| true, &|_| 0)?, trace.rounds(&|_| true)?);
                    sheets.insert(
                        key,
                        selection.counted_costs(counted, &simulated, levels, modifying_is_writing),
                    );
                }
                (sheets, selection.caveats(false))
            }
            Some(_) => {
                let mut study = Study::new(loaded, selection, input, &search);
                let traced = study.trace().context(cannot)?;
                (traced.call_costs().map_err(plain)?, traced.caveats())
            }
        };
        then(Costing {
            heading,
            processes: by_process(profile, sheets, separates_threads),
            caveats,
        })
    })
}

/// By thread and part, the counts that were collected and what was simulated with them.
type Accounts = BTreeMap<(u32, u32), (Vec<Event>, Vec<Simulated>)>;

fn accounts(input: &mut Input, wanted: &dyn Fn(u32) -> bool) -> Result<(Accounts, Option<Caches>)> {
    let (mut regions, mut accounts, mut caches) =
        (coreglass_analysis::regions::Regions::default(), Accounts::new(), None);
    input.read(&mut |event| {
        let key = |thread| {
            regions.part(thread, u64::MAX).filter(|_| wanted(thread)).map(|part| (thread, part))
        };
        match event {
            Event::Region(region) => regions.add(region),
            Event::Caches(simulated) => caches = Some(simulated),
            Event::Counts(counts) => {
                if let Some(key) = key(counts.thread) {
                    accounts.entry(key).or_default().0.push(counts.into());
                }
            }
            Event::Simulated(simulated) => {
                if let Some(key) = key(simulated.thread) {
                    accounts
                        .entry(key)
                        .or_default()
                        .1
                        .push(Simulated { by_page: Vec::new(), ..simulated });
                }
            }
            _ => {}
        }
    })?;
    Ok((accounts, caches))
}

fn describe(Caches { line_size, levels, instructions }: &Caches, heading: &mut Heading) {
    for (name, level) in
        [("I1", instructions.as_ref()), ("D1", levels.first()), ("LL", levels.last())]
    {
        let text = |CacheLevel { size, ways }: &CacheLevel| {
            format!("{name} cache: {size} B, {line_size} B, {ways}-way associative")
        };
        heading.descriptions.extend(level.map(text));
    }
    // The first release simulated only data.
    let is_known = |counter: &Counter| {
        instructions.is_some() || !matches!(counter, Counter::I1mr | Counter::ILmr)
    };
    heading.counters.extend(Counter::OF_CACHES.into_iter().filter(is_known));
    heading.counters.extend(Counter::OF_BRANCHES.into_iter().filter(|_| instructions.is_some()));
}

fn by_process<'a>(
    profile: &coreglass_analysis::Profile,
    mut sheets: Sheets<'a>,
    separates_threads: bool,
) -> Vec<Costed<'a>> {
    let mut by_pid = Vec::<(u32, Vec<u32>)>::new();
    let mut indices = BTreeMap::new();
    for (&id, thread) in &profile.catalog.threads {
        let index = *indices.entry(thread.pid).or_insert(by_pid.len());
        by_pid.extend((index == by_pid.len()).then(|| (thread.pid, Vec::new())));
        by_pid[index].1.push(id);
    }
    let described =
        BTreeMap::from_iter(profile.processes.values().map(|process| (process.pid, process)));
    let costed = |(pid, threads): (u32, Vec<u32>)| {
        let parts_of =
            |thread: &u32| profile.regions.of(*thread).iter().skip(1).map(|region| region.part);
        let last = threads.iter().flat_map(parts_of).max().unwrap_or(0);
        let ends = profile.regions.ends.iter().filter(|end| threads.contains(&end.thread));
        let trigger = |label: &str| {
            if label.is_empty() {
                "Client Request".into()
            } else {
                format!("Client Request: {label}")
            }
        };
        let ends = ends.map(|end| (end.part, Some(end.thread), end.label.as_deref().map(trigger)));
        // By thread, what it has cost since it was last dumped or zeroed.
        let (mut pending, mut dumps) = (BTreeMap::<u32, Sheet>::new(), Vec::new());
        let mut numbers = BTreeMap::new();
        for (part, asker, trigger) in ends.chain([(last, None, Some(AT_EXIT.into()))]) {
            // The threads of an earlier program have no share in this part.
            let is_in_part = |thread: &&u32| part == 0 || parts_of(thread).any(|own| own == part);
            for &thread in threads.iter().filter(is_in_part) {
                let (sum, next) = (pending.entry(thread).or_default(), numbers.len() as u32 + 1);
                sheets.remove(&(thread, part)).iter().for_each(|own| sum.merge(own, |spot| spot));
                numbers.entry(thread).or_insert(next);
            }
            let is_meant =
                |thread: &u32| !separates_threads || asker.is_none_or(|asker| asker == *thread);
            let taken = pending.extract_if(.., |thread, _| is_meant(thread));
            let threads = taken.map(|(thread, sheet)| (numbers[&thread], sheet)).collect();
            dumps.extend(trigger.map(|trigger| Dump { trigger, threads }));
        }
        let process = described.get(&pid);
        let parent = process
            .and_then(|process| profile.processes.get(&process.parent))
            .map(|parent| parent.pid);
        let command = process
            .and_then(|process| process.command.clone())
            .unwrap_or_else(|| profile.session.target.clone());
        Costed { pid, parent, command, dumps }
    };
    by_pid.into_iter().map(costed).collect()
}

/// One file for all processes and threads, with a part for each dump that was asked for.
pub fn export(
    input: &mut Input,
    options: Options,
    destination: &dyn Destination,
) -> Result<Vec<Caveat>> {
    let conventions = Conventions { modifying_is_writing: true, separates_threads: false };
    with_costs(input, options, conventions, |Costing { mut heading, processes, caveats }| {
        let (mut sheets, mut rest) = (Vec::new(), Sheet::default());
        for Dump { trigger, threads } in processes.iter().flat_map(|process| &process.dumps) {
            let mut own = Sheet::default();
            let sheet = if trigger == AT_EXIT { &mut rest } else { &mut own };
            threads
                .iter()
                .for_each(|(_, thread)| sheet.merge(thread, |spot| Spot { address: 0, ..spot }));
            sheets.extend((trigger != AT_EXIT).then_some((&trigger[..], own)));
        }
        sheets.push((AT_EXIT, rest));
        let part = |(number, (trigger, sheet))| Part { number, thread: None, trigger, sheet };
        let parts = Vec::from_iter(
            (1..).zip(sheets.iter().map(|(trigger, sheet)| (*trigger, sheet))).map(part),
        );
        heading.pid = processes.first().map(|first| first.pid).filter(|&pid| pid > 0);
        destination.stream(&mut |out| Ok(heading.write(&parts, out)?))?;
        Ok(caveats)
    })
}
