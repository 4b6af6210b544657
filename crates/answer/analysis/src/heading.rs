//! What a report says above its tables: the facts of the run, the method and the caveats.

use coreglass_model::table::{Report, Totals};
use coreglass_model::units::{counted, duration, grouped};

use crate::Selection;
use crate::selection::describe_sources;

/// What a view of a sampled recording is made from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Basis {
    /// Its samples.
    Samples,
    /// Its waits.
    Waits,
    /// Something that was counted beside the samples.
    Counts,
}

impl Selection<'_> {
    /// A report with no tables, and all the caveats that its `basis` has.
    pub fn heading(&self, basis: Basis) -> Report {
        let totals = self.totals();
        let (method, caveats) = match basis {
            Basis::Samples => (describe_sources(&self.sources), self.caveats(true)),
            Basis::Waits => (
                describe_sources(&self.sources),
                [self.caveats(false), self.wait_caveats()].concat(),
            ),
            Basis::Counts => ("counts, not samples".into(), self.recording_caveats()),
        };
        Report { method, caveats, ..self.bare_heading(Self::amount_of_samples(&totals), totals) }
    }

    /// How many samples there are, in words.
    pub fn amount_of_samples(totals: &Totals) -> String {
        let amount = counted(totals.samples, "sample");
        match totals.selected_samples {
            selected if selected == totals.samples => amount,
            selected => format!("{amount} ({} selected)", grouped(selected)),
        }
    }

    /// One with only the target, and a line on the run that has the `amount` of evidence.
    pub fn bare_heading(&self, amount: String, totals: Totals) -> Report {
        let length = duration(totals.duration_ns);
        let mut facts = match &self.profile.emulation {
            Some(emulation) => {
                vec![format!("{length} of virtual time"), amount, emulation.census.clone()]
            }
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
        let only = self.profile.filter.in_words().map(|words| format!("; only {words}"));
        let facts = facts.join(", ") + &only.unwrap_or_default();
        Report { target: self.profile.session.target.clone(), facts, totals, ..Report::default() }
    }
}
