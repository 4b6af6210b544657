//! Adds up a recording as its events stream past. Memory follows the number of distinct stacks.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use coreglass_model::caveat::Caveat;
use coreglass_model::event::{
    Ending, Event, Finish, Kept, LossCause, Process, ProcessEnd, Session, SlowCall, Tracing, Wait,
};
use coreglass_model::table::Exactness;
use coreglass_model::units::duration;
use foldhash::HashMap;

use crate::Checkpoints;
use crate::catalog::{Address, Catalog};
use crate::heap::Heaps;
use crate::locks::Locks;
use crate::memory::working_set::WorkingSet;
use crate::memory::{Extra, Memory};
use crate::regions::Regions;
use crate::samples::{SampleKey, Tally, WaitKey, WaitTally};
use crate::waits::{OpenWaits, span_within};

/// More endings, or more caveats of one kind, would only say the same again.
const MOST_ALIKE: usize = 64;

/// Which part of a recording to look at.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Filter {
    /// Times since the recording began.
    pub window_ns: Range<u64>,
    /// One of the regions that the program has marked, by its label or its number. It decides the window.
    pub region: Option<String>,
    /// Thread ids or names; none means all.
    pub threads: Vec<String>,
    /// Only stacks that pass through one of these functions; none means all.
    pub functions: Vec<String>,
    /// The event to report on, where there are several.
    pub event: Option<String>,
    /// Whether an inlined function counts as a function of its own.
    pub inlined: bool,
    /// Whether an interpreter's own frames stay in stacks that have those of its scripts.
    pub interpreter: bool,
    /// Whether a stack still passes through a function after that has made a tail call.
    pub tail_calls: bool,
    /// Whether what a guest runs while idle counts for nothing, unless `threads` names any.
    pub without_idle: bool,
}

impl Default for Filter {
    fn default() -> Self {
        Self {
            window_ns: 0..u64::MAX,
            region: None,
            threads: Vec::new(),
            functions: Vec::new(),
            event: None,
            inlined: true,
            interpreter: false,
            tail_calls: false,
            without_idle: false,
        }
    }
}

impl Filter {
    /// The options that give it, each with any value.
    pub(crate) fn options(&self) -> Vec<(&'static str, Option<String>)> {
        let Range { start, end } = self.window_ns;
        let times = [("--from", start), ("--until", end)]
            .into_iter()
            .filter(|&(_, ns)| ns > 0 && ns < u64::MAX);
        let names = [
            ("--thread", &self.threads[..]),
            ("--function", &self.functions),
            ("--event", self.event.as_slice()),
        ];
        let names = names
            .into_iter()
            .flat_map(|(option, all)| all.iter().map(move |name| (option, Some(name.clone()))));
        let flags = [("--no-inline", !self.inlined), ("--interpreter", self.interpreter)]
            .into_iter()
            .filter(|&(_, is_set)| is_set);
        times
            .map(|(option, ns)| (option, Some(format!("{ns}ns"))))
            .chain(names)
            .chain(flags.map(|(option, _)| (option, None)))
            .collect()
    }

    /// Words that say which part it keeps, unless that is the whole.
    pub fn in_words(&self) -> Option<String> {
        let Range { start, end } =
            if self.region.is_some() { 0..u64::MAX } else { self.window_ns.clone() };
        let any_of = |lead, names: &[String]| {
            (!names.is_empty()).then(|| format!("{lead} {}", names.join(" or ")))
        };
        let parts = [
            any_of("in region", self.region.as_slice()),
            any_of("in thread", &self.threads),
            any_of("under", &self.functions),
            (start > 0).then(|| format!("from {}", duration(start))),
            (end < u64::MAX).then(|| format!("until {}", duration(end))),
        ];
        let parts = Vec::from_iter(parts.into_iter().flatten());
        (!parts.is_empty()).then(|| parts.join(", "))
    }
}

/// What a profile keeps only on request, as it grows with the run or changes what is reported on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Detail {
    /// The question is of loads and stores, so the events that sample those are reported on.
    pub is_for_accesses: bool,
    /// What is kept of each access.
    pub accesses: Extra,
    /// When each object was touched, for heat maps.
    pub touches: bool,
}

/// What is particular to flow that an emulator's decoder has made.
pub struct Emulation {
    /// Where virtual time ends.
    pub end_ns: u64,
    /// How the flow and its time were got.
    pub method: String,
    /// What ran, in place of a count of threads.
    pub census: String,
    /// How well its times are known.
    pub clock: Exactness,
    /// The emulator has told of calls by name, so that no instruction marks a function's start.
    pub is_told: bool,
    /// Where it ends, if nothing says whether that is where the program was meant to.
    pub unexplained_end: Option<Address>,
}

/// A thread's packets.
#[derive(Default)]
pub(crate) struct Packed {
    pub bytes: u64,
    /// When the last of them ends.
    pub end_ns: u64,
    /// The numbers of those stretches that the filter's window of time touches.
    pub sequences: Vec<u64>,
}

/// A recording, added up.
#[derive(Default)]
pub struct Profile {
    /// Which part of it is wanted.
    pub filter: Filter,
    /// What it keeps beyond the usual.
    pub detail: Detail,
    /// Its threads, modules, names and code.
    pub catalog: Catalog,
    /// What was recorded, where and when.
    pub session: Session,
    /// How it ended, unless it was cut.
    pub finish: Option<Finish>,
    /// The latest time that any event reaches.
    pub end_ns: u64,
    /// What the recording says of itself.
    pub caveats: Vec<Caveat>,
    /// What to say if nothing was set to take samples, where something else was recorded.
    pub lacks_samples: Option<Caveat>,
    /// By id.
    pub processes: BTreeMap<u32, Process>,
    /// How many records were lost, by cause.
    pub losses: BTreeMap<LossCause, u64>,
    tracing: Option<Tracing>,
    /// By thread.
    pub(crate) packed: HashMap<u32, Packed>,
    /// What replays of those packets have learnt, which may be handed on to another profile of them.
    pub checkpoints: RefCell<Checkpoints>,
    /// What the program, or whoever traced it, has marked.
    pub regions: Regions,
    pub(crate) endings: Vec<Ending>,
    /// The slowest first.
    pub(crate) slow_calls: Vec<SlowCall>,
    /// The processes whose end has not been seen, each with the latest of its threads.
    pub(crate) unended: BTreeMap<u32, u32>,
    /// Those that did not exit with status 0, likewise.
    pub(crate) failed: Vec<(ProcessEnd, u32)>,
    /// All samples that were read, by source.
    pub(crate) sample_counts: BTreeMap<u32, u64>,
    pub(crate) samples: HashMap<SampleKey, Tally>,
    /// The weight that is inferred rather than sampled, by source.
    pub(crate) inferred: BTreeMap<u32, f64>,
    /// The CPUs that samples were taken on.
    pub(crate) cpus: BTreeSet<u32>,
    pub(crate) waits: HashMap<WaitKey, WaitTally>,
    pub(crate) locks: Locks,
    pub(crate) heaps: Heaps,
    pub(crate) memory: Memory,
    pub(crate) working_set: WorkingSet,
    pub(crate) emulation: Option<Emulation>,
    open_waits: OpenWaits,
}

impl Profile {
    /// Starts empty.
    pub fn new(filter: Filter, detail: Detail) -> Self {
        let mut profile = Self { filter, detail, ..Self::default() };
        profile.memory.extra = detail.accesses;
        profile.memory.touches = detail.touches.then(Default::default);
        profile
    }

    /// Says that its flow is an emulator's. Call it after [`Self::close`].
    pub fn set_emulation(&mut self, emulation: Emulation) {
        (self.end_ns, self.emulation) = (emulation.end_ns, Some(emulation));
    }

    /// Whether it is.
    pub fn is_emulated(&self) -> bool {
        self.emulation.is_some()
    }

    /// Takes the next event.
    pub fn add(&mut self, event: Event) {
        match event {
            Event::Sample(sample) => {
                self.reach(sample.time_ns);
                *self.sample_counts.entry(sample.source).or_default() +=
                    u64::from(!sample.inferred);
                self.cpus.extend(sample.cpu);
                self.memory.sources.extend(sample.access.map(|_| sample.source));
                if self.filter.window_ns.contains(&sample.time_ns) {
                    if let Some(access) = &sample.access {
                        self.memory.add_sample(&sample, access, self.catalog.pid(sample.thread));
                    }
                    let tally = Tally {
                        count: (!sample.inferred).into(),
                        weight: sample.weight.max(1) as f64,
                    };
                    if sample.inferred {
                        *self.inferred.entry(sample.source).or_default() += tally.weight;
                    }
                    *self.samples.entry(SampleKey::from(&sample)).or_default() += tally;
                }
            }
            Event::Wait(wait) => {
                self.reach(span_within(&wait, &(0..u64::MAX)).end);
                if let Some(closed) = self.open_waits.push(wait) {
                    self.add_wait(&closed);
                }
            }
            Event::Lock(lock) => _ = self.locks.all.insert(lock.id, lock),
            Event::Holding(holding) if self.filter.window_ns.contains(&holding.time_ns) => {
                self.locks.add_holding(holding);
            }
            Event::HeapChange(change) => {
                self.reach(change.time_ns);
                self.heaps.add(&change, &self.filter.window_ns);
            }
            Event::Placed(placed) => self.working_set.place(placed),
            Event::Loss(loss) => {
                let total = self.losses.entry(loss.cause()).or_default();
                *total = total.saturating_add(loss.count);
            }
            Event::Topology(topology) => self.memory.set_topology(topology),
            Event::Caches(caches) => self.memory.caches = Some(caches),
            Event::Simulated(simulated) if self.filter.window_ns.contains(&simulated.time_ns) => {
                self.memory.add_simulated(&simulated);
            }
            Event::Traffic(traffic) if self.filter.window_ns.contains(&traffic.time_ns) => {
                self.memory.add_traffic(traffic);
            }
            Event::Touched(touched) => {
                self.reach(touched.end_ns);
                self.working_set.page_size = touched.page_size.max(1).into();
                let window_ns = &self.filter.window_ns;
                if window_ns.contains(&touched.start_ns.midpoint(touched.end_ns)) {
                    self.working_set.add(touched, *window_ns == Filter::default().window_ns);
                }
            }
            Event::Session(session) => self.session = session,
            Event::Tracing(tracing) => self.tracing = Some(tracing),
            Event::Packets(packets) => {
                self.reach(packets.end_ns);
                let Packed { bytes, end_ns, sequences } =
                    self.packed.entry(packets.thread).or_default();
                let window_ns = &self.filter.window_ns;
                if packets.start_ns < window_ns.end
                    && packets.end_ns.max(packets.start_ns) >= window_ns.start
                {
                    sequences.push(packets.sequence);
                }
                *bytes += packets.packed.len() as u64;
                *end_ns = packets.end_ns.max(packets.start_ns).max(*end_ns);
                self.tracing.get_or_insert_default();
            }
            Event::Counts(counts) => {
                self.reach(counts.time_ns);
                self.tracing.get_or_insert_default().set_kept(Kept::Counts);
            }
            Event::Ending(ending) if self.endings.len() < MOST_ALIKE => self.endings.push(ending),
            Event::Region(region) => self.regions.add(region),
            Event::PartEnd(end) => self.regions.ends.push(end),
            Event::SlowCall(call) => self.slow_calls.push(call),
            Event::Caveat(caveat) => self.note(caveat),
            Event::Thread(thread) => {
                if !self.catalog.threads.contains_key(&thread.id) {
                    self.unended.insert(thread.pid, thread.id);
                }
                self.catalog.define(thread.into());
            }
            Event::Process(process) => {
                let status = process.status;
                self.processes.entry(process.id).or_insert(process).status = status;
            }
            Event::ProcessEnd(end) => {
                let thread = self.unended.remove(&end.pid).filter(|_| end.exit_code != Some(0));
                let leader = |thread| self.catalog.leaders.get(&end.pid).copied().unwrap_or(thread);
                self.failed.extend(thread.map(|thread| (end, leader(thread))));
            }
            Event::Progress(progress) => self.reach(progress.time_ns),
            Event::Finish(finish) => {
                self.reach(finish.time_ns);
                self.finish = Some(finish);
            }
            definition => self.catalog.define(definition),
        }
    }

    /// How it was traced, if it is a trace and not samples.
    pub fn tracing(&self) -> Option<Tracing> {
        // A perf.data file may have samples as well.
        self.tracing.filter(|_| self.filter.event.is_none() || self.catalog.sources.is_empty())
    }

    /// Adds a caveat of the recording's.
    pub fn note(&mut self, caveat: Caveat) {
        let alike = self.caveats.iter().filter(|known| known.kind() == caveat.kind());
        if alike.count() < MOST_ALIKE && !self.caveats.contains(&caveat) {
            self.caveats.push(caveat);
        }
    }

    /// Call this after the last event.
    pub fn close(&mut self) {
        for wait in self.open_waits.close_all(self.end_ns) {
            self.add_wait(&wait);
        }
        self.heaps.close(&self.filter.window_ns);
    }

    fn reach(&mut self, time_ns: u64) {
        self.end_ns = self.end_ns.max(time_ns);
    }

    fn add_wait(&mut self, wait: &Wait) {
        let span = span_within(wait, &self.filter.window_ns);
        if span.is_empty() {
            return;
        }
        self.locks.add_wait(wait, span.clone());
        let tally = self.waits.entry(wait.into()).or_default();
        let total = if wait.preempted { &mut tally.preempted_ns } else { &mut tally.blocked_ns };
        *total = total.saturating_add(span.end - span.start);
        let length_ns = wait.duration_ns.unwrap_or(0);
        let implied_ns = wait
            .look_interval_ns
            .unwrap_or(self.session.look_interval_ns)
            .saturating_sub(length_ns);
        tally.implied_ns = tally.implied_ns.saturating_add(implied_ns);
        tally.waits += u64::from(!wait.preempted);
    }
}
