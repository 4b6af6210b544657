//! The views of `report`, each a table.

pub(crate) mod callers;
mod data;
pub(crate) mod functions;
pub(crate) mod memory;
pub(crate) mod mix;
pub(crate) mod off_cpu;
mod sharing;
pub(crate) mod summary;
mod working_set;

use coreglass_model::caveat::Caveat;
use coreglass_model::event::{Counted, Source};
use coreglass_model::stacks::Weight;
use coreglass_model::table::{Report, Sampling, Table, Totals};
use coreglass_model::units::{SECOND, counted, duration, grouped};
pub use functions::FunctionKey;
pub use memory::MemoryKey;
pub use off_cpu::OffCpuKey;
pub use sharing::SharingKey;
pub use working_set::WorkingSetKey;

use crate::mix::Grouping;
use crate::selection::describe_sources;
use crate::{EnclaveKey, InterruptKey, Selection};

/// A question to ask of a recording.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum View {
    /// Findings, and the top of each view that has data.
    Summary,
    /// Where the time went.
    Functions(FunctionKey),
    /// Who called the functions that the filter names.
    Callers,
    /// Where threads waited.
    OffCpu(OffCpuKey),
    /// Which instructions ran.
    Mix(Grouping),
    /// How long calls took.
    Calls,
    /// What threads did last.
    LastCalls,
    /// Which data was waited on.
    Memory(MemoryKey),
    /// Which cache lines threads fought over.
    Sharing(SharingKey),
    /// How many pages were touched.
    WorkingSet(WorkingSetKey),
    /// What crossed enclaves' boundaries.
    Enclave(EnclaveKey),
    /// What to change about an enclave's interface.
    Advice,
    /// How a guest's tasks shared its CPUs.
    Tasks,
    /// How often and how long a guest was interrupted.
    Interrupts(InterruptKey),
}

impl View {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Summary => "summary",
            Self::Functions(_) => "functions",
            Self::Callers => "callers",
            Self::OffCpu(_) => "off-cpu",
            Self::Mix(_) => "mix",
            Self::Calls => "calls",
            Self::LastCalls => "last-calls",
            Self::Memory(_) => "memory",
            Self::Sharing(_) => "sharing",
            Self::WorkingSet(_) => "working-set",
            Self::Enclave(_) => "enclave",
            Self::Advice => "advice",
            Self::Tasks => "tasks",
            Self::Interrupts(_) => "interrupts",
        }
    }
}

/// The recording lacks what the view needs.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)] // The messages say what each is.
pub enum Unanswerable {
    #[error("it has samples, which do not show single calls; use coreglass trace")]
    NeedsTrace,
    #[error("it has no addresses of data; use coreglass record --memory, or trace --memory")]
    NoAccesses,
    #[error("its caches were simulated, which gives only sums; use coreglass record --memory")]
    OnlySimulated,
    #[error(
        "it has no count of touched pages; that takes record --working-set, and a process that lives for some milliseconds"
    )]
    NoWorkingSet,
    #[error(
        "it has no counts of memory controllers; record --memory takes them where coreglass doctor lists memory-controllers"
    )]
    NoControllers,
    #[error("it has no context switches, so its time off the CPU is not known")]
    NoWaits,
    #[error("it has no enclaves; use coreglass record --enclave")]
    NoEnclaves,
    #[error("it is not of an emulated machine; use coreglass guest")]
    NoGuest,
    #[error(
        "it has no loads and stores; use coreglass guest --memory, Renode's TrackMemoryAccesses or Spike's --log-commits"
    )]
    NoGuestAccesses,
    #[error(
        "it is of an emulated machine, whose views are summary, tasks, interrupts, functions, callers, calls, last-calls, mix and memory"
    )]
    NotForGuests,
    #[error("it lacks what that needs")]
    Because(#[source] Caveat),
    #[error("its enclave made too few calls; --min-calls lowers the bar")]
    TooFewCalls,
    #[error("--deadline needs a whole recording, as the rest may hold a miss")]
    NotWhole(#[source] Caveat),
    #[error("--deadline cannot be checked for {0}, which --thread leaves out")]
    TaskLeftOut(String),
}

impl Selection<'_> {
    /// Answers the question from samples.
    pub fn report(&self, view: View) -> Result<Report, Unanswerable> {
        let tables = match view {
            View::Summary => summary::tables(self)?,
            View::Functions(key) => vec![functions::table(self, key)],
            View::Callers => vec![callers::table(self)],
            View::OffCpu(key) => vec![off_cpu::table(self, key)],
            View::Mix(grouping) => vec![mix::table(self, grouping)],
            View::Calls | View::LastCalls => return Err(Unanswerable::NeedsTrace),
            View::Tasks | View::Interrupts(_) => return Err(Unanswerable::NoGuest),
            View::Enclave(_) | View::Advice => return self.crossed()?.report(view),
            View::WorkingSet(_) if self.profile.enclaves.has_working_set() => {
                return self.crossed()?.report(view);
            }
            View::Memory(_) | View::Sharing(_) | View::WorkingSet(_) => self.data_tables(view)?,
        };
        Ok(self.headed(view, tables))
    }

    /// Adds the facts and the caveats that bear on a view to its tables.
    pub(crate) fn headed(&self, view: View, tables: Vec<Table>) -> Report {
        let totals = self.totals();
        let mut amount = counted(totals.samples, "sample");
        if totals.selected_samples != totals.samples {
            amount += &format!(" ({} selected)", grouped(totals.selected_samples));
        }
        let is_counted = matches!(view, View::WorkingSet(_) | View::Memory(MemoryKey::Controller));
        let crossed = (view == View::Summary).then(|| self.crossed().ok()).flatten();
        let mut caveats = match view {
            _ if is_counted => self.recording_caveats(),
            View::OffCpu(_) => [self.caveats(false), self.wait_caveats()].concat(),
            _ => self.caveats(crossed.is_none() || self.total.count > 0),
        };
        let mut method =
            if is_counted { "counts, not samples".into() } else { describe_sources(&self.sources) };
        if let Some(crossed) = crossed {
            caveats = [crossed.own_caveats(), crossed.unmeasured(), caveats].concat();
            (amount, method) = match self.sources.is_empty() {
                true => (crossed.amount(), crossed.method()),
                false => (
                    format!("{}, {amount}", crossed.amount()),
                    format!("{}; {method}", crossed.method()),
                ),
            };
        }
        Report {
            view: view.name(),
            target: self.profile.session.target.clone(),
            facts: self.facts(amount, &totals),
            method,
            caveats: self.bearing_on(view, [self.data_caveats(view), caveats].concat()),
            failures: Vec::new(),
            totals,
            tables,
        }
    }

    /// One line on the run, with the `amount` of evidence that there is.
    pub(crate) fn facts(&self, amount: String, totals: &Totals) -> String {
        let length = duration(totals.duration_ns);
        let mut facts = match &self.profile.schedule {
            Some(schedule) => vec![format!("{length} of virtual time"), amount, schedule.census()],
            None => vec![length, amount, counted(totals.threads, "thread")],
        };
        if let Some(finish) = &self.profile.finish {
            facts.extend(
                finish
                    .exit_code
                    .filter(|&code| code != 0)
                    .map(|code| format!("exit status {code}")),
            );
            facts.extend(finish.signal.map(|signal| format!("killed by signal {signal}")));
            facts.extend(
                finish.recorder_ns.map(|ns| format!("recorder's CPU time {}", duration(ns))),
            );
        }
        facts.join(", ") + &self.profile.filter.in_words()
    }

    /// What the weights of its stacks measure.
    pub fn weight(&self) -> Weight {
        match self.sources.first() {
            _ if self.profile.tracing().is_some() => Weight::Instructions,
            Some(source) => weight_of(source),
            None => Weight::Events("samples".into()),
        }
    }

    /// The samples that shares of the selection are of.
    pub(crate) fn sampling(&self) -> Sampling {
        Sampling { weight: self.weight(), samples: self.total.count, total: self.total.weight }
    }

    /// The weight of the samples that hold most of the whole. A counter that is to fire at some rate
    /// starts with many light ones, so the plain mean would be too low.
    pub(crate) fn usual_weight(&self) -> f64 {
        let sampled = self.samples.iter().filter(|(_, tally)| tally.count > 0);
        let squares: f64 =
            sampled.map(|(_, tally)| tally.weight * tally.weight / tally.count as f64).sum();
        (squares / self.total.weight).max(1.0)
    }

    /// The CPU time that a unit of weight stands for, if that is known.
    pub(crate) fn weight_ns(&self) -> Option<f64> {
        let source = self.sources.first()?;
        match source.counted() {
            Counted::Nanoseconds => Some(1.0),
            _ => Some(SECOND.checked_div(source.rate_hz)? as f64 / self.usual_weight()),
        }
    }

    fn measures_time(&self) -> bool {
        self.sources
            .iter()
            .all(|source| matches!(source.counted(), Counted::Nanoseconds | Counted::Cycles))
    }
}

pub(crate) fn weight_of(source: &Source) -> Weight {
    match source.counted() {
        Counted::Nanoseconds => Weight::Nanoseconds,
        Counted::Cycles => Weight::Events("cycles".into()),
        _ => Weight::Events(source.name.clone()),
    }
}
