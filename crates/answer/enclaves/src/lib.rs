//! What crossed enclaves' boundaries, added up as it streams past. Memory follows the number of
//! distinct calls and threads.
//!
//! Internal to coreglass; this interface may change in any release.
#![forbid(unsafe_code)]

mod advice;
mod calls;
mod details;
mod graph;
mod names;
mod pages;
mod plots;
mod selected;
mod stats;
mod tables;
mod timeline;
mod walk;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

pub use calls::EXPORTED;
use coreglass_model::caveat::Caveat;
use coreglass_model::crossing::{Call, StepReader};
use coreglass_model::event::{CallKind, EnclavePages, Event, Progress, Signal};
use coreglass_model::interface::{Definitions, Interface};
use foldhash::HashMap;
pub use plots::Plot;
pub use selected::Crossed;
use stats::Page;
pub use tables::EnclaveKey;
pub use timeline::CallTracks;
use walk::Walker;

/// What the user says of enclaves.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct EnclaveOptions {
    /// Their EDL files.
    pub interfaces: Vec<Interface>,
    /// Ecalls that were made less often are not shown, and get no advice.
    pub min_ecalls: Option<u64>,
    /// Likewise.
    pub min_ocalls: Option<u64>,
    /// The protected memory of the machine that they are meant for.
    pub epc_bytes: Option<u64>,
    /// What it costs to cross a boundary and come back.
    pub crossing_ns: Option<u64>,
}

/// The recording lacks what a question about enclaves needs.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)] // The messages say what each is.
pub enum Lacking {
    #[error("it has no enclaves; use coreglass record --enclave")]
    NoEnclaves,
    #[error("it lacks what that needs")]
    Because(#[source] Caveat),
    #[error("its enclave made too few calls; --min-calls lowers the bar")]
    TooFewCalls,
}

impl EnclaveOptions {
    /// The first option that has been given, as it is typed.
    pub fn any_given(&self) -> Option<&'static str> {
        let options = [
            (!self.interfaces.is_empty(), "--edl"),
            (self.min_ecalls.or(self.min_ocalls).is_some(), "a least number of calls"),
            (self.epc_bytes.is_some(), "--epc"),
            (self.crossing_ns.is_some(), "--crossing-cost"),
        ];
        options.into_iter().find_map(|(is_given, name)| is_given.then_some(name))
    }

    fn minimum(&self, kind: CallKind) -> Option<u64> {
        if kind == CallKind::Ecall { self.min_ecalls } else { self.min_ocalls }
    }
}

/// A recording's enclaves, added up.
#[derive(Default)]
pub struct Enclaves {
    /// What their steps refer to, with every call named once it is closed.
    pub definitions: Definitions,
    options: EnclaveOptions,
    keeps_points: bool,
    reader: StepReader,
    threads: BTreeMap<u32, Walker>,
    /// By enclave and page.
    pages: HashMap<(u32, u64), Page>,
    /// The latest count, by enclave and resets.
    working_sets: BTreeMap<(u32, u32), EnclavePages>,
    /// The first of each kind by thread, and how many there were.
    signals: BTreeMap<(u32, u32, Option<i32>), (Signal, u64)>,
    /// Each enclave's place among the EDL files.
    interfaces: BTreeMap<u32, usize>,
    /// For each enclave, the first that has its interface.
    originals: BTreeMap<u32, u32>,
    /// The calls that have only their numbers for names.
    unnamed: BTreeSet<Call>,
    caveats: Vec<Caveat>,
}

impl Enclaves {
    /// With `keeps_points`, each call's own time is kept too.
    pub fn new(options: EnclaveOptions, keeps_points: bool) -> Self {
        Self { options, keeps_points, ..Self::default() }
    }

    /// The names of all ecalls and ocalls.
    pub fn call_names(&self) -> Vec<&str> {
        self.definitions.bridges.values().map(|bridge| bridge.name.as_str()).collect()
    }

    /// Whether the recording has any.
    pub fn is_recorded(&self) -> bool {
        !self.definitions.enclaves.is_empty() || !self.threads.is_empty()
    }

    /// Whether their touched pages were counted.
    pub fn has_working_set(&self) -> bool {
        !self.working_sets.is_empty()
    }

    /// Keeps the event if it is of enclaves, and gives what the profile is to have in its place.
    pub fn take(&mut self, event: Event, window_ns: &Range<u64>) -> Option<Event> {
        match event {
            Event::Crossings(crossings) => {
                let walker = self.threads.entry(crossings.thread).or_default();
                walker.keeps_points = self.keeps_points;
                let steps = self.reader.steps(&crossings);
                let time_ns = steps.fold(0, |_, (time_ns, step)| {
                    walker.take(time_ns, step, window_ns, &mut self.pages);
                    time_ns
                });
                return Some(Progress { time_ns }.into());
            }
            Event::Enclave(enclave) => drop(self.definitions.enclaves.insert(enclave.id, enclave)),
            Event::Bridge(bridge) => {
                let call =
                    Call { enclave: bridge.enclave, kind: bridge.kind(), index: bridge.index };
                self.definitions.bridges.insert(call, bridge);
            }
            Event::ThreadOrigin(origin) => {
                drop(self.definitions.origins.insert(origin.thread, origin))
            }
            Event::Eviction(eviction) if window_ns.contains(&eviction.time_ns) => {
                self.pages.entry((eviction.enclave, eviction.page)).or_default().evictions += 1;
            }
            Event::EnclavePages(pages) if window_ns.contains(&pages.time_ns) => {
                self.working_sets.insert((pages.enclave, pages.resets), pages);
            }
            Event::Signal(signal) if window_ns.contains(&signal.time_ns) => {
                self.signals
                    .entry((signal.number, signal.tid, signal.code))
                    .or_insert((signal, 0))
                    .1 += 1;
            }
            other => return Some(other),
        }
        None
    }

    /// Call this after the last event.
    pub fn close(&mut self) {
        self.threads.values_mut().for_each(Walker::abandon_calls);
        self.settle_names(&self.options.interfaces.clone());
    }
}
