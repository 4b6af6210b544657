//! Adds up a recording as its events stream past. Memory follows the number of distinct stacks.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use coreglass_model::caveat::Caveat;
use coreglass_model::crossing::FIRST_THREAD;
use coreglass_model::event::{
    Cut, Ending, Engine, Event, Finish, Kept, LossCause, ProcessEnd, Sample, Session, SlowCall,
    Thread, Tracing, Wait,
};
use coreglass_model::interface::Definitions;
use coreglass_model::units::duration;
use foldhash::HashMap;

use crate::catalog::{Address, Catalog};
use crate::enclave::Enclaves;
use crate::guest::{Defined, Schedule};
use crate::memory::working_set::WorkingSet;
use crate::memory::{Extra, Memory};
use crate::waits::{OpenWaits, span_within};
use crate::{EnclaveKey, EnclaveOptions, GuestOptions, MemoryKey, View};

/// More endings, or more caveats of one kind, would only say the same again.
const MOST_ALIKE: usize = 64;

/// Which part of a recording to look at.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Filter {
    /// Times since the recording began.
    pub window_ns: Range<u64>,
    /// Thread ids or names; none means all.
    pub threads: Vec<String>,
    /// Only stacks that pass through one of these functions; none means all.
    pub functions: Vec<String>,
    /// The event to report on, where there are several.
    pub event: Option<String>,
    /// Whether an inlined function counts as a function of its own.
    pub inlined: bool,
    /// Whether a stack still passes through a function after that has made a tail call.
    pub tail_calls: bool,
    /// What concerns enclaves alone.
    pub enclaves: EnclaveOptions,
    /// What concerns guests alone.
    pub guest: GuestOptions,
}

impl Default for Filter {
    fn default() -> Self {
        Self {
            window_ns: 0..u64::MAX,
            threads: Vec::new(),
            functions: Vec::new(),
            event: None,
            inlined: true,
            tail_calls: false,
            enclaves: EnclaveOptions::default(),
            guest: GuestOptions::default(),
        }
    }
}

impl Filter {
    /// A clause that says which part it keeps, or nothing if that is the whole.
    pub(crate) fn in_words(&self) -> String {
        let Range { start, end } = self.window_ns;
        let any_of = |lead, names: &[String]| {
            (!names.is_empty()).then(|| format!("{lead} {}", names.join(" or ")))
        };
        let parts = [
            any_of("in thread", &self.threads),
            any_of("under", &self.functions),
            (start > 0).then(|| format!("from {}", duration(start))),
            (end < u64::MAX).then(|| format!("until {}", duration(end))),
        ];
        let parts = Vec::from_iter(parts.into_iter().flatten());
        if parts.is_empty() { String::new() } else { format!("; only {}", parts.join(", ")) }
    }
}

/// All that tells one sample from another, apart from its time and weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SampleKey {
    pub thread: u32,
    pub source: u32,
    pub leaf: Address,
    pub callers: u32,
    pub cut: Cut,
    pub exact: bool,
}

impl From<&Sample> for SampleKey {
    fn from(sample: &Sample) -> Self {
        let Sample { thread, source, module, address, callers, exact, .. } = *sample;
        Self {
            thread,
            source,
            leaf: Address { module, offset: address },
            callers,
            cut: sample.cut(),
            exact,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tally {
    pub count: u64,
    pub weight: f64,
}

impl std::ops::AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.count += other.count;
        self.weight += other.weight;
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct WaitKey {
    pub thread: u32,
    /// 0 if it was not caught.
    pub stack: u32,
    pub cut: Cut,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct WaitTally {
    pub blocked_ns: u64,
    pub preempted_ns: u64,
    /// A wait shorter than the time between looks is caught only by chance, and so stands for
    /// others that were missed. This is how much of their time to expect.
    pub implied_ns: u64,
}

/// A recording, added up.
#[derive(Default)]
pub struct Profile {
    pub(crate) filter: Filter,
    pub(crate) catalog: Catalog,
    pub(crate) session: Session,
    pub(crate) finish: Option<Finish>,
    tracing: Option<Tracing>,
    pub(crate) endings: Vec<Ending>,
    /// The slowest first.
    pub(crate) slow_calls: Vec<SlowCall>,
    pub(crate) caveats: Vec<Caveat>,
    /// The processes whose end has not been seen, each with the latest of its threads.
    pub(crate) unended: BTreeMap<u32, u32>,
    /// Those that did not exit with status 0, likewise.
    pub(crate) failed: Vec<(ProcessEnd, u32)>,
    pub(crate) losses: BTreeMap<LossCause, u64>,
    /// All samples that were read, by source.
    pub(crate) sample_counts: BTreeMap<u32, u64>,
    pub(crate) samples: HashMap<SampleKey, Tally>,
    /// The weight that is inferred rather than sampled, by source.
    pub(crate) inferred: BTreeMap<u32, f64>,
    /// The CPUs that samples were taken on.
    pub(crate) cpus: BTreeSet<u32>,
    pub(crate) waits: HashMap<WaitKey, WaitTally>,
    pub(crate) memory: Memory,
    pub(crate) working_set: WorkingSet,
    pub(crate) enclaves: Enclaves,
    pub(crate) defined: Defined,
    pub(crate) schedule: Option<Schedule>,
    /// The view is of loads and stores, so the events that sample those are reported on.
    pub(crate) is_for_accesses: bool,
    pub(crate) end_ns: u64,
    open_waits: OpenWaits,
}

impl Profile {
    /// Starts empty.
    pub fn new(filter: Filter) -> Self {
        Self { filter, ..Self::default() }
    }

    /// Makes it keep what only this view needs. Call it before the first event.
    pub fn prepare_for(&mut self, view: View) {
        self.is_for_accesses = matches!(view, View::Memory(_) | View::Sharing(_));
        self.enclaves.keeps_points =
            matches!(view, View::Enclave(EnclaveKey::Histogram | EnclaveKey::Scatter));
        self.memory.extra = match view {
            View::Summary | View::Sharing(_) => Extra::Lines,
            View::Memory(MemoryKey::Page) => Extra::Pages,
            View::Memory(MemoryKey::Sample) => Extra::Samples,
            _ => Extra::Nothing,
        };
    }

    /// Makes it keep what a page of all views needs.
    pub fn prepare_for_page(&mut self) {
        self.prepare_for(View::Summary);
        (self.enclaves.keeps_points, self.memory.touches) = (true, Some(Default::default()));
    }

    /// What was recorded, where and when.
    pub fn session(&self) -> &Session {
        &self.session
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
            Event::Enclave(_)
            | Event::Bridge(_)
            | Event::ThreadOrigin(_)
            | Event::Crossings(_)
            | Event::Eviction(_)
            | Event::EnclavePages(_)
            | Event::Signal(_) => {
                let time_ns = self.enclaves.add(event, &self.filter.window_ns);
                self.reach(time_ns);
            }
            Event::Session(session) => self.session = session,
            Event::Tracing(tracing) => self.tracing = Some(tracing),
            Event::Packets(packets) => {
                self.reach(packets.end_ns);
                self.tracing.get_or_insert_default();
            }
            Event::Counts(counts) => {
                self.reach(counts.time_ns);
                self.tracing.get_or_insert_default().set_kept(Kept::Counts);
            }
            Event::Guest(guest) => {
                self.tracing = Some(Tracing {
                    engine: Engine::Emulator.into(),
                    timed: true,
                    ..Tracing::default()
                });
                self.defined.guest = Some(guest);
            }
            Event::GuestBlock(block) => self.defined.blocks.push(block),
            Event::Variable(variable) => self.defined.variables.push(variable),
            Event::Processor(_) | Event::Steps(_) | Event::Undecoded(_) => {}
            Event::Ending(ending) if self.endings.len() < MOST_ALIKE => self.endings.push(ending),
            Event::SlowCall(call) => self.slow_calls.push(call),
            Event::Caveat(caveat) => self.note(caveat),
            Event::Thread(thread) => {
                if !self.catalog.threads.contains_key(&thread.id) {
                    self.unended.insert(thread.pid, thread.id);
                }
                self.catalog.define(thread.into());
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

    /// What its enclaves' steps refer to, with every call named, and the threads that made them.
    pub fn enclave_definitions(&self) -> (&Definitions, Vec<&Thread>) {
        let threads = self.catalog.threads.range(FIRST_THREAD..).map(|(_, thread)| thread);
        (&self.enclaves.definitions, threads.collect())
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
        self.enclaves.close(&self.filter.enclaves);
        for wait in self.open_waits.close_all(self.end_ns) {
            self.add_wait(&wait);
        }
    }

    fn reach(&mut self, time_ns: u64) {
        self.end_ns = self.end_ns.max(time_ns);
    }

    fn add_wait(&mut self, wait: &Wait) {
        let span = span_within(wait, &self.filter.window_ns);
        if span.is_empty() {
            return;
        }
        let tally = self
            .waits
            .entry(WaitKey { thread: wait.thread, stack: wait.stack, cut: wait.cut() })
            .or_default();
        let total = if wait.preempted { &mut tally.preempted_ns } else { &mut tally.blocked_ns };
        *total = total.saturating_add(span.end - span.start);
        let implied_ns =
            self.session.look_interval_ns.saturating_sub(wait.duration_ns.unwrap_or(0));
        tally.implied_ns = tally.implied_ns.saturating_add(implied_ns);
    }
}
