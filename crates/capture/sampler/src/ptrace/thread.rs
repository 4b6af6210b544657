//! Works out from `/proc` what a traced thread's samples weigh, and how long it waited.

use std::ops::Range;

use coreglass_linux::procfs::{SchedulerTimes, Stat};
use coreglass_linux::ptrace::was_woken;
use coreglass_linux::system::monotonic_ns;
use coreglass_model::event::Arch;
use coreglass_model::units::MILLISECOND;
use coreglass_perf::record::{Body, RawSample, Reading, Record};
use coreglass_recorder::threads::Sample;
use coreglass_symbols::unwind::{Registers, Snapshot};

use super::{Log, SOURCE_ID};

/// Shorter waits cannot be told from the cost of being stopped.
const SHORTEST_WAIT_NS: u64 = 200_000;
/// Kernel time is reported in steps of this size, which later samples work off one by one.
const STAT_STEP_NS: u64 = 10 * MILLISECOND;
/// Kernel time that samples at system calls leave unclaimed for this long was spent elsewhere.
const MOST_UNCLAIMED_NS: u64 = 3 * STAT_STEP_NS;
const LONGEST_LOOK_GAP_NS: u64 = 50 * MILLISECOND;

/// What a look at a thread finds.
pub enum Look {
    Running,
    /// It has slept since the look before, for the first time in this sleep.
    FastAsleep,
    Nothing,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Awake,
    /// A wait has been reported that has not ended. It is next looked at then, once that is known to
    /// be a long one.
    Asleep {
        next_look_ns: Option<u64>,
    },
}

pub struct Thread {
    pub pid: u32,
    tid: u32,
    name: String,
    state: State,
    /// When its time was last accounted for, and what the scheduler had counted by then.
    accounted: (u64, Option<SchedulerTimes>),
    /// How often it had blocked, other than in a ptrace stop, when that was last asked.
    blocks: u64,
    /// How much of its stack was last asked for.
    stack_size: usize,
    /// The CPU time that its samples stand for so far, in user mode and in the kernel.
    sampled_ns: Option<[u64; 2]>,
}

impl Thread {
    /// For the thread that the guardian has just told of.
    pub fn new(pid: u32, tid: u32, exec: bool, log: &mut Log) -> Self {
        let name = log.procfs.stat(tid).map(|stat| stat.name).unwrap_or_default();
        let accounted = (monotonic_ns(), log.procfs.scheduler_times(tid));
        let (blocks, stack_size, sampled_ns) = Default::default();
        let thread =
            Self { pid, tid, name, state: State::Awake, accounted, blocks, stack_size, sampled_ns };
        thread.log(log, log.heard_ns, Body::Name { name: thread.name.clone(), exec });
        thread
    }

    pub fn ended(self, log: &mut Log) {
        self.log(log, monotonic_ns(), Body::Exit);
    }

    pub fn look(&mut self, log: &mut Log) -> Look {
        let now_ns = monotonic_ns();
        if matches!(self.state, State::Asleep { next_look_ns: Some(due_ns) } if now_ns < due_ns) {
            return Look::Nothing;
        }
        let times = self.times(log);
        let has_run = times.is_none() || times != self.accounted.1;
        if let (State::Asleep { next_look_ns }, false) = (self.state, has_run) {
            // The longer it has slept, the less often it is looked at.
            let gap_ns = ((now_ns - self.accounted.0) / 8).min(LONGEST_LOOK_GAP_NS);
            self.state = State::Asleep { next_look_ns: Some(now_ns + gap_ns) };
            return if next_look_ns.is_none() { Look::FastAsleep } else { Look::Nothing };
        }
        match self.update_name(now_ns, log).map(|stat| stat.state) {
            Some('R') => Look::Running,
            // It is in a ptrace stop: for a moment, or because job control has stopped it.
            Some('t') if has_run => Look::Running,
            Some('S' | 'D' | 'T' | 't') => {
                if log.off_cpu {
                    log.update_mappings(self.pid, self.tid, None);
                }
                let (blocked, _) = self.account(now_ns, times);
                let since_ns = match std::mem::replace(
                    &mut self.state,
                    State::Asleep { next_look_ns: None },
                ) {
                    State::Awake => now_ns - (blocked.end - blocked.start),
                    State::Asleep { .. } if times.is_none() => return Look::FastAsleep,
                    State::Asleep { .. } => {
                        self.log_switch(log, blocked.end, Body::SwitchIn);
                        now_ns
                    }
                };
                self.log_switch(log, since_ns, Body::SwitchOut { preempted: false });
                Look::Nothing
            }
            _ => Look::Nothing,
        }
    }

    /// Readies it for a sample with so much stack, and gives that.
    pub fn ask(&mut self, stack_size: usize, log: &mut Log) -> usize {
        // Now, as its process may be gone when the sample comes.
        log.update_mappings(self.pid, self.tid, None);
        self.stack_size = stack_size;
        stack_size
    }

    pub fn sampled(
        &mut self,
        Sample { time_ns, registers, in_kernel, stops, stack, calls, .. }: Sample,
        log: &mut Log,
    ) {
        let was_woken = was_woken(registers.result());
        let Some(registers) = Registers::from_ptrace(Arch::host(), &registers.0) else { return };
        log.update_mappings(self.pid, self.tid, Some(registers.instruction));
        let (times, stat) = (self.times(log), self.update_name(time_ns, log));
        let (blocked, queued_ns) = self.account(monotonic_ns(), times);
        let end_ns = blocked.end.min(time_ns).max(blocked.start);
        let has_blocked = self.has_blocked(stops, log);
        if std::mem::replace(&mut self.state, State::Awake) != State::Awake {
            self.log_switch(log, end_ns, Body::SwitchIn);
        } else if has_blocked {
            self.log_wait(log, blocked.start..end_ns, false);
        }
        self.log_wait(log, end_ns.max(time_ns.saturating_sub(queued_ns))..time_ns, true);
        // A thread that has just been woken may have waited for a CPU at the end of its call.
        let was_running = !was_woken && (!has_blocked || queued_ns < SHORTEST_WAIT_NS);
        let at_call = in_kernel;
        let (weight, in_kernel) = stat.map_or((log.interval_ns, in_kernel), |stat| {
            let user_ns =
                times.map_or(stat.user_ns, |times| times.running_ns.saturating_sub(stat.system_ns));
            let unclaimed_ns = self
                .sampled_ns
                .map_or(0, |[_, kernel_ns]| stat.system_ns.saturating_sub(kernel_ns));
            let mut weigh =
                |kind| (self.weigh([user_ns, stat.system_ns], kind, log.interval_ns), kind);
            // A stop does not show that it comes after a page fault. The time of faults goes to the
            // code that runs meanwhile, and not to the next system call that is caught.
            match weigh(in_kernel || unclaimed_ns > MOST_UNCLAIMED_NS.max(2 * log.interval_ns)) {
                // An interrupt takes microseconds to reach another CPU, and a call that returns
                // sooner finds the stop first. Such a sample stands for the code around that call.
                (0, true) if was_running => weigh(false),
                weighed => weighed,
            }
        });
        let sample = RawSample {
            source: SOURCE_ID,
            address: if in_kernel { 0 } else { registers.instruction },
            in_kernel,
            is_for_caller: at_call
                && !in_kernel
                && log.is_c_library(self.pid, registers.instruction),
            weight,
            snapshot: Some(Snapshot {
                registers,
                stopped_early: stack.len() < self.stack_size,
                stack,
            }),
            reading: calls.map(|calls| {
                Box::new(Reading { calls, during_ns: time_ns..time_ns, changed: Vec::new() })
            }),
            ..RawSample::default()
        };
        if weight > 0 {
            self.log(log, time_ns, Body::Sample(Box::new(sample)));
        }
    }

    fn times(&self, log: &Log) -> Option<SchedulerTimes> {
        log.procfs.scheduler_times(self.tid).filter(|times| times.running_ns > 0)
    }

    /// Shares out the time since the last call. Gives as much of its start as the thread was neither
    /// running nor ready to, and how long it was ready.
    fn account(&mut self, now_ns: u64, times: Option<SchedulerTimes>) -> (Range<u64>, u64) {
        let (since_ns, before) = std::mem::replace(&mut self.accounted, (now_ns, times));
        let Some(times) = times else {
            return (since_ns..if self.state == State::Awake { since_ns } else { now_ns }, 0);
        };
        let before = before.unwrap_or_default();
        let queued_ns = times.queued_ns.saturating_sub(before.queued_ns);
        let ready_ns = times.running_ns.saturating_sub(before.running_ns) + queued_ns;
        (since_ns..now_ns.saturating_sub(ready_ns).max(since_ns), queued_ns)
    }

    /// Time is also missing for our own stops, for interrupts, and for what a hypervisor takes.
    fn has_blocked(&mut self, stops: u64, log: &Log) -> bool {
        let switches = log.procfs.voluntary_switches(self.tid).unwrap_or(0);
        let blocks = u64::from(switches).saturating_sub(stops);
        std::mem::replace(&mut self.blocks, blocks) < blocks
    }

    /// A sample's weight, or 0 to drop it, given the thread's CPU time in user mode and the kernel.
    ///
    /// Ticks also pass while a thread waits for a CPU. So a sample counts only if the thread has used
    /// CPU time of its kind that none stands for yet.
    fn weigh(&mut self, used_ns: [u64; 2], in_kernel: bool, interval_ns: u64) -> u64 {
        let kind = usize::from(in_kernel);
        let first = used_ns.map(|used_ns| used_ns.saturating_sub(interval_ns));
        let sampled_ns = &mut self.sampled_ns.get_or_insert(first)[kind];
        let owed_ns = used_ns[kind].saturating_sub(*sampled_ns);
        let weight =
            if owed_ns == 0 { 0 } else { interval_ns.max(owed_ns.saturating_sub(STAT_STEP_NS)) };
        *sampled_ns += weight;
        weight
    }

    fn update_name(&mut self, time_ns: u64, log: &mut Log) -> Option<Stat> {
        let stat = log.procfs.stat(self.tid)?;
        if stat.name != self.name {
            self.name = stat.name.clone();
            self.log(log, time_ns, Body::Name { name: self.name.clone(), exec: false });
        }
        Some(stat)
    }

    fn log_wait(&self, log: &mut Log, span: Range<u64>, preempted: bool) {
        if span.end.saturating_sub(span.start) >= SHORTEST_WAIT_NS {
            self.log_switch(log, span.start, Body::SwitchOut { preempted });
            self.log_switch(log, span.end, Body::SwitchIn);
        }
    }

    fn log_switch(&self, log: &mut Log, time_ns: u64, body: Body) {
        if log.off_cpu {
            self.log(log, time_ns, body);
        }
    }

    fn log(&self, log: &mut Log, time_ns: u64, body: Body) {
        log.records.push(Record { time_ns, pid: self.pid, tid: self.tid, body });
    }
}
