//! Samples one traced thread, and accounts for its time.

use std::io;

use coreglass_linux::memory;
use coreglass_linux::procfs::{SchedulerTimes, Stat};
use coreglass_linux::ptrace::{RawRegisters, Stop, Tracee};
use coreglass_linux::system::monotonic_ns;
use coreglass_model::event::Arch;
use coreglass_perf::record::{Body, RawSample, Record};
use coreglass_symbols::unwind::{Registers, Snapshot};

use super::calls::{self, Place};
use super::{Log, SOURCE_ID};

/// Shorter waits cannot be told from the cost of being traced.
const SHORTEST_WAIT_NS: u64 = 200_000;
/// Kernel time is reported in steps of this size, which later samples work off one by one.
const STAT_STEP_NS: u64 = 10_000_000;

pub struct Thread {
    pid: u32,
    tracee: Tracee,
    name: String,
    place: Place,
    call_entered_ns: u64,
    last_call: Option<RawRegisters>,
    /// It has been told to stop, and has not yet.
    interrupted: bool,
    /// A wait has been reported that has not ended.
    asleep: bool,
    /// When its time was last accounted for, and what the scheduler had counted by then.
    accounted: (u64, SchedulerTimes),
    /// The CPU time that its samples stand for so far, in user mode and in the kernel.
    sampled_ns: Option<[u64; 2]>,
}

impl Thread {
    fn new(pid: u32, tid: u32, log: &mut Log) -> Self {
        let (now_ns, times) = (monotonic_ns(), log.procfs.scheduler_times(tid).unwrap_or_default());
        Self {
            pid,
            tracee: Tracee(tid),
            name: log.procfs.stat(tid).map(|stat| stat.name).unwrap_or_default(),
            place: Place::UserCode,
            call_entered_ns: now_ns,
            last_call: None,
            interrupted: false,
            asleep: false,
            accounted: (now_ns, times),
            sampled_ns: None,
        }
    }

    pub fn newborn(tid: u32, log: &mut Log) -> Self {
        let pid = log.procfs.status_number(tid, "Tgid").unwrap_or(tid);
        let parent =
            if pid == tid { log.procfs.stat(tid).map_or(0, |stat| stat.parent) } else { pid };
        let thread = Self::new(pid, tid, log);
        thread.log(log, monotonic_ns(), Body::Fork { parent_pid: parent, parent_tid: parent });
        thread.log(log, monotonic_ns(), Body::Name { name: thread.name.clone(), exec: false });
        thread
    }

    pub fn after_exec(pid: u32, log: &mut Log) -> Self {
        let thread = Self { place: Place::InCall(None), ..Self::new(pid, pid, log) };
        thread.log(log, monotonic_ns(), Body::Name { name: thread.name.clone(), exec: true });
        log.mappings.remove(&pid);
        thread
    }

    pub fn ended(self, log: &mut Log) {
        self.log(log, monotonic_ns(), Body::Exit);
    }

    /// Whether it could be let go now without noticing.
    pub fn is_undisturbed(&self) -> bool {
        !self.interrupted && !matches!(self.place, Place::InStandIn(_))
    }

    pub fn tick(&mut self, log: &mut Log) {
        match self.place {
            _ if self.asleep || self.interrupted => {}
            Place::UserCode | Place::CutShort(_) => {
                self.interrupted = self.tracee.interrupt().is_ok()
            }
            Place::InStandIn(_) | Place::InCall(None) => {}
            // Its user stack cannot change while it is in the call.
            Place::InCall(Some(entry)) => {
                match log.procfs.stat(self.tracee.0).map(|stat| stat.state) {
                    Some('R' | 't') => {
                        let sample = self.observe(entry, true, log);
                        self.log_sample(sample, log);
                    }
                    _ => self.fall_asleep(self.call_entered_ns, log),
                }
            }
        }
    }

    /// Deals with a stop, and lets the thread go on.
    pub fn stopped(&mut self, stop: Stop, log: &mut Log) -> io::Result<()> {
        let tracee = self.tracee;
        // Any stop uses up a pending interrupt.
        let interrupted = std::mem::take(&mut self.interrupted);
        let in_user_code = matches!(self.place, Place::UserCode | Place::CutShort(_));
        let entering = stop == Stop::SystemCall && in_user_code;
        let registers = if entering || interrupted { tracee.registers()? } else { None };
        let sample = registers.filter(|_| interrupted).and_then(|registers| {
            // Stopped at the very end of a call, it has been in the kernel until now.
            let leaving = self.last_call.is_some_and(|entry| entry.is_just_after_call(&registers));
            self.observe(registers, entering || leaving, log)
        });
        self.wake(stop == Stop::SystemCall && !entering, log);
        let mut signal = 0;
        match stop {
            Stop::SystemCall if entering => {
                self.place = Place::enter(tracee, registers, interrupted)?;
                (self.call_entered_ns, self.last_call) = (monotonic_ns(), registers);
            }
            Stop::SystemCall => {
                if matches!(&self.place, Place::InCall(Some(entry)) if calls::maps_code(entry)) {
                    log.mappings_changed(self.pid);
                }
                self.place = self.place.leave(tracee)?;
            }
            Stop::Signal(number) => {
                signal = number;
                self.place = self.place.signalled(tracee, number, log.procfs)?;
            }
            Stop::JobControl => {
                self.place = Place::UserCode;
                self.fall_asleep(monotonic_ns(), log);
                return tracee.listen();
            }
            Stop::Interrupted | Stop::Spawned | Stop::Exec => {}
        }
        tracee.resume_until_system_call(signal)?;
        self.log_sample(sample, log);
        Ok(())
    }

    /// The part of taking a sample that needs the thread to hold still.
    fn observe(
        &self,
        registers: RawRegisters,
        in_kernel: bool,
        log: &mut Log,
    ) -> Option<(u64, RawSample)> {
        let time_ns = monotonic_ns();
        let registers = Registers::from_ptrace(Arch::host(), &registers.0)?;
        let stack = memory::read(self.tracee.0, registers.stack_pointer()?, log.stack_size);
        log.update_mappings(time_ns, self.pid, self.tracee.0);
        let sample = RawSample {
            source: SOURCE_ID,
            address: if in_kernel { 0 } else { registers.instruction },
            in_kernel,
            snapshot: Some(Snapshot {
                registers,
                stopped_early: stack.len() < log.stack_size,
                stack,
            }),
            ..RawSample::default()
        };
        Some((time_ns, sample))
    }

    fn log_sample(&mut self, sample: Option<(u64, RawSample)>, log: &mut Log) {
        let Some((time_ns, mut sample)) = sample else { return };
        let Some(stat) = self.update_name(time_ns, log) else { return };
        let times = log.procfs.scheduler_times(self.tracee.0).filter(|times| times.running_ns > 0);
        let user_ns =
            times.map_or(stat.user_ns, |times| times.running_ns.saturating_sub(stat.system_ns));
        sample.weight = self.weigh([user_ns, stat.system_ns], sample.in_kernel, log.interval_ns);
        if let Some(times) = times.filter(|_| !sample.in_kernel) {
            let (since_ns, before) = std::mem::replace(&mut self.accounted, (time_ns, times));
            let queued_ns = times.queued_ns.saturating_sub(before.queued_ns);
            self.log_wait(log, since_ns.max(time_ns.saturating_sub(queued_ns))..time_ns, true);
        }
        if sample.weight > 0 {
            self.log(log, time_ns, Body::Sample(Box::new(sample)));
        }
    }

    /// A sample's weight, or 0 to drop it, given the thread's CPU time in user mode and the kernel.
    ///
    /// Ticks also pass while a thread waits for a CPU, or for us at the edge of a system call. So
    /// a sample counts only if the thread has used CPU time of its kind that none stands for yet.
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
        let stat = log.procfs.stat(self.tracee.0)?;
        if stat.name != self.name {
            self.name = stat.name.clone();
            self.log(log, time_ns, Body::Name { name: self.name.clone(), exec: false });
        }
        Some(stat)
    }

    fn fall_asleep(&mut self, since_ns: u64, log: &mut Log) {
        self.asleep = true;
        if log.off_cpu {
            self.update_name(since_ns, log);
            log.update_mappings(since_ns, self.pid, self.tracee.0);
            self.log(log, since_ns, Body::SwitchOut { preempted: false });
        }
    }

    /// Ends a reported wait; or, on leaving a call that no tick found asleep, works out its wait.
    fn wake(&mut self, leaving_call: bool, log: &mut Log) {
        let now_ns = monotonic_ns();
        let was_asleep = std::mem::take(&mut self.asleep);
        let long_call = leaving_call && now_ns - self.call_entered_ns >= SHORTEST_WAIT_NS;
        if !log.off_cpu || !(was_asleep || long_call) {
            return;
        }
        let times = log.procfs.scheduler_times(self.tracee.0).unwrap_or_default();
        let (since_ns, before) = std::mem::replace(&mut self.accounted, (now_ns, times));
        if was_asleep {
            self.log(log, now_ns, Body::SwitchIn);
        } else {
            let runnable_ns = (times.running_ns + times.queued_ns)
                .saturating_sub(before.running_ns + before.queued_ns);
            self.log_wait(log, self.call_entered_ns.max(since_ns + runnable_ns)..now_ns, false);
        }
    }

    fn log_wait(&self, log: &mut Log, span: std::ops::Range<u64>, preempted: bool) {
        if log.off_cpu && span.end.saturating_sub(span.start) >= SHORTEST_WAIT_NS {
            self.log(log, span.start, Body::SwitchOut { preempted });
            self.log(log, span.end, Body::SwitchIn);
        }
    }

    fn log(&self, log: &mut Log, time_ns: u64, body: Body) {
        log.records.push(Record { time_ns, pid: self.pid, tid: self.tracee.0, body });
    }
}
