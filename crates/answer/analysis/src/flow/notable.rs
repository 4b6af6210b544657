//! What stands out in a trace: how threads ended, slow calls, scalar loops and mispredicted branches.

use crate::catalog::Catalog;
use crate::hot_code::Reach;
use coreglass_model::event::{Ending, Kept, SlowCall};
use coreglass_model::table::Table;
use coreglass_model::units::duration;

use super::{FlowError, Traced};
use crate::Selection;
use crate::findings::{Finding, Rule};
use crate::rules::code;

const TOP_SLOW_CALLS: usize = 3;

impl Traced<'_, '_> {
    /// Findings on crashes and triggers, and the tables that show what led to the last of them.
    pub fn endings(&mut self) -> Result<(Vec<Finding>, Vec<Table>), FlowError> {
        let selection @ Selection { profile, catalog, .. } = self.selection;
        let endings = Vec::from_iter(
            profile.endings.iter().filter(|ending| selection.has_thread(ending.thread)),
        );
        let has_flow = self.tracing.kept() != Kept::Counts;
        let finding = |ending: &&Ending| {
            let tid = catalog.threads.get(&ending.thread).map_or(0, |thread| thread.tid);
            let action = if has_flow {
                "--view last-calls shows"
            } else {
                "A trace of the whole flow would show"
            };
            Finding {
                rule: Rule::Ending,
                claim: format!("{} ({tid}) {}", catalog.thread_name(ending.thread), ending.what),
                source: None,
                action: format!("{action} the calls that led there."),
            }
        };
        let slow = profile.slow_calls.iter().filter(|call| selection.has_thread(call.thread));
        let others = endings
            .iter()
            .filter(|ending| !ending.after_slow_call || profile.slow_calls.is_empty());
        let mut findings =
            Vec::from_iter(slow.take(TOP_SLOW_CALLS).map(|call| slow_finding(catalog, call)));
        findings.extend(others.map(finding));
        if !has_flow || endings.is_empty() && profile.slow_calls.is_empty() {
            return Ok((findings, Vec::new()));
        }
        let last = endings.last().map(|ending| ending.thread);
        Ok((findings, self.last_calls_of(&|thread| Some(thread) == last)?))
    }

    /// Findings on the code that ran most.
    pub fn code_findings(&mut self) -> Result<Vec<Finding>, FlowError> {
        let loops =
            code::scalar_loops(self.selection, &self.hot_code(Reach::Hottest)?, "instructions");
        Ok([loops, self.branch_findings()?].concat())
    }
}

fn slow_finding(catalog: &Catalog, call: &SlowCall) -> Finding {
    let tid = catalog.threads.get(&call.thread).map_or(0, |thread| thread.tid);
    let (name, took) = (catalog.thread_name(call.thread), duration(call.duration_ns));
    let parts = [
        (call.running_ns, "running"),
        (call.blocked_ns(), "blocked"),
        (call.preempted_ns, "preempted"),
    ];
    // What is less is within the error of the kernel's own counts.
    let is_worth_saying = |&time_ns: &u64| time_ns >= call.duration_ns / 20;
    let part = |(time_ns, state): (Option<u64>, _)| {
        Some(format!("{} {state}", duration(time_ns.filter(is_worth_saying)?)))
    };
    let parts = Vec::from_iter(parts.into_iter().filter_map(part));
    let split = if parts.is_empty() { String::new() } else { format!(" ({})", parts.join(", ")) };
    Finding {
        rule: Rule::Ending,
        claim: format!("{name} ({tid}) returned from {} after {took}{split}", call.function),
        source: None,
        action: format!(
            "--view last-calls shows where the time went; {} of coreglass's own is left out.",
            duration(call.own_ns)
        ),
    }
}
