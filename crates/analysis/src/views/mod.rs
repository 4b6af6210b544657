//! The views of `report`, each a table.

pub(crate) mod callers;
pub(crate) mod functions;
pub(crate) mod mix;
mod off_cpu;
pub(crate) mod summary;

use coreglass_model::event::Counted;
use coreglass_model::table::{Report, Totals};
use coreglass_model::units::{counted, duration, grouped};
pub use functions::FunctionKey;
pub use off_cpu::OffCpuKey;

use crate::Selection;
use crate::mix::Grouping;
use crate::selection::describe_sources;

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
        }
    }
}

/// The view needs every call, and the recording has samples.
#[derive(Debug, thiserror::Error)]
#[error("it has samples, which do not show single calls; use coreglass trace")]
pub struct NeedsTrace;

impl Selection<'_> {
    /// Answers the question from samples.
    pub fn report(&self, view: View) -> Result<Report, NeedsTrace> {
        let tables = match view {
            View::Summary => summary::tables(self),
            View::Functions(key) => vec![functions::table(self, key)],
            View::Callers => vec![callers::table(self)],
            View::OffCpu(key) => vec![off_cpu::table(self, key)],
            View::Mix(grouping) => vec![mix::table(self, grouping)],
            View::Calls | View::LastCalls => return Err(NeedsTrace),
        };
        let totals = self.totals();
        let mut amount = counted(totals.samples, "sample");
        if totals.selected_samples != totals.samples {
            amount += &format!(" ({} selected)", grouped(totals.selected_samples));
        }
        Ok(Report {
            view: view.name(),
            target: self.profile.session.target.clone(),
            facts: self.facts(amount, &totals),
            method: describe_sources(&self.sources),
            warnings: self.warnings(!matches!(view, View::OffCpu(_))),
            totals,
            tables,
        })
    }

    /// One line on the run, with the `amount` of evidence that there is.
    pub(crate) fn facts(&self, amount: String, totals: &Totals) -> String {
        let mut facts =
            vec![duration(totals.duration_ns), amount, counted(totals.threads, "thread")];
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
        facts.join(", ")
    }

    /// What the weights of the selected samples add up to.
    fn measured(&self) -> &str {
        self.sources.first().map_or("samples", |source| match source.counted() {
            Counted::Nanoseconds => "CPU time",
            Counted::Cycles => "cycles",
            _ => &source.name,
        })
    }

    fn measures_time(&self) -> bool {
        self.sources
            .iter()
            .all(|source| matches!(source.counted(), Counted::Nanoseconds | Counted::Cycles))
    }
}
