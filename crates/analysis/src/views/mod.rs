//! The views of `report`, each a table.

mod callers;
mod functions;
mod mix;
mod off_cpu;
mod summary;

use coreglass_model::event::Counted;
use coreglass_model::table::Report;
use coreglass_model::units::{counted, duration};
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
}

impl Selection<'_> {
    /// Answers the question.
    pub fn report(&self, view: View) -> Report {
        let warnings = self.warnings(!matches!(view, View::OffCpu(_)));
        let (view, tables) = match view {
            View::Summary => ("summary", summary::tables(self)),
            View::Functions(key) => ("functions", vec![functions::table(self, key)]),
            View::Callers => ("callers", vec![callers::table(self)]),
            View::OffCpu(key) => ("off-cpu", vec![off_cpu::table(self, key)]),
            View::Mix(grouping) => ("mix", vec![mix::table(self, grouping)]),
        };
        let totals = self.totals();
        let mut facts = vec![
            duration(totals.duration_ns),
            counted(totals.samples, "sample"),
            counted(totals.threads, "thread"),
        ];
        if totals.selected_samples != totals.samples {
            facts[1] += &format!(
                " ({} selected)",
                coreglass_model::units::grouped(totals.selected_samples)
            );
        }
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
        Report {
            view,
            target: self.profile.session.target.clone(),
            facts: facts.join(", "),
            method: describe_sources(&self.sources),
            warnings,
            totals,
            tables,
        }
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
