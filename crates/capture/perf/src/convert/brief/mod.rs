//! Gives threads that live for only a few sampling periods their true share.
//!
//! Each thread's timer starts afresh when it is born, and what is left on it is lost when it dies.
//! The kernel also swaps timers between relatives, so even a thread that starts many others loses
//! samples. Switch records have every thread's exact time on the CPU. While brief threads matter,
//! samples are weighted by that time, and the recorder adds *bursts* of a finer timer. A brief thread
//! that no burst met borrows the stacks of its *kin*, the threads of its name and program.
//!
//! A timer changes hands only at a switch. So a thread that is no longer young and has stayed on its
//! CPU for a period or two is *steady*, and its samples need no correction until it leaves.

mod account;
mod kin;
mod ledger;
#[cfg(test)]
mod tests;

use coreglass_model::event::{LossCause, Sample};
use coreglass_model::order::Order;
use kin::Member;
pub(super) use ledger::Ledger;

use super::Converter;
use super::tasks::TaskId;
use crate::record::Body;

/// Set in the source of a sample that a burst took.
pub const IN_BURST: u32 = 1 << 31;
const UNSAMPLED: &str = "[not sampled]";

/// How events that threads inherit sample time.
#[derive(Clone, Debug)]
pub struct Timing {
    /// The sources that do: one for each kind of core.
    pub sources: Vec<u32>,
    /// Their weights are cycles, or else nanoseconds.
    pub counts_cycles: bool,
    /// They sample the kernel too.
    pub includes_kernel: bool,
    /// The time between samples.
    pub period_ns: u64,
    /// The same in the latest burst, on average.
    pub burst_period_ns: u64,
    /// Switch records are wanted as waits too.
    pub keeps_waits: bool,
}

impl Converter {
    /// From now on, samples of time are corrected for brief threads.
    pub fn weigh_brief_threads(&mut self, timing: Timing) {
        self.brief = Some(Ledger::new(timing));
    }

    /// Whether bursts would be of use now.
    pub fn wants_bursts(&self) -> bool {
        self.brief.as_ref().is_some_and(|ledger| ledger.wants_bursts(self.elapsed_ns()))
    }

    /// The time in user mode and in the kernel up to `end_ns`, as samples of the first and switch
    /// records give them. No record may follow.
    pub fn cpu_times(&mut self, end_ns: u64) -> Option<[u64; 2]> {
        self.now_ns = self.now_ns.max(end_ns);
        self.release_samples(true);
        self.brief.as_ref()?.cpu_times()
    }

    pub(super) fn keeps_waits(&self) -> bool {
        self.brief.as_ref().is_none_or(|ledger| ledger.timing.keeps_waits)
    }

    /// Takes each record before anything else does.
    pub(super) fn account_for(&mut self, time_ns: u64, task: TaskId, body: &Body) {
        let Some(ledger) = &mut self.brief else { return };
        let time_ns = self.output.elapsed(time_ns);
        ledger.resume_after_loss();
        match *body {
            Body::SwitchIn => ledger.run(time_ns, task.tid),
            Body::SwitchOut { .. } => ledger.stop(time_ns, task.tid),
            Body::Pause => ledger.pause(time_ns, task.tid),
            Body::Fork { .. } => ledger.begin(time_ns, task.tid),
            Body::Exit | Body::Name { exec: true, .. } => {
                if let Some(thread) = self.tasks.threads.get(&task.tid) {
                    let main = self.tasks.threads.get(&task.pid).unwrap_or(thread);
                    let program = main.description.name.clone();
                    ledger.end(time_ns, Member { thread: thread.description.clone(), program });
                }
                if !matches!(body, Body::Exit) {
                    ledger.begin(time_ns, task.tid);
                    ledger.run(time_ns, task.tid);
                }
            }
            Body::Burst { is_on, period_ns } => {
                ledger.burst(time_ns, is_on);
                ledger.timing.burst_period_ns = period_ns;
            }
            Body::Timer { period_ns } => ledger.timer_ns = period_ns,
            Body::Lost { cause: LossCause::RingFull | LossCause::Malformed, .. } => ledger.lose(),
            Body::Thinned { .. } => ledger.thin(),
            _ => {}
        }
    }

    pub(super) fn pass_on(&mut self, task: TaskId, sample: Sample, in_burst: bool) {
        match self.brief.as_mut().filter(|ledger| ledger.timing.sources.contains(&sample.source)) {
            Some(ledger) => ledger.hold(task.tid, sample, in_burst),
            None => self.output.push(sample),
        }
    }

    /// Writes the samples whose weights are settled; at the end, all.
    pub(super) fn release_samples(&mut self, is_end: bool) {
        let now_ns = self.elapsed_ns();
        let Some(ledger) = &mut self.brief else { return };
        let mut settled = ledger.settle(now_ns, is_end);
        settled.threads.into_iter().for_each(|thread| self.output.push(thread));
        if !settled.unsampled.is_empty() {
            let module = *self
                .unsampled_module
                .get_or_insert_with(|| self.output.placeholder(UNSAMPLED).module);
            settled
                .samples
                .extend(settled.unsampled.into_iter().map(|sample| Sample { module, ..sample }));
        }
        settled.samples.order_by_key(|sample| sample.time_ns);
        settled.samples.into_iter().for_each(|sample| self.output.push(sample));
    }
}
