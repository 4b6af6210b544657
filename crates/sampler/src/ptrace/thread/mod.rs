//! Stops, samples and resumes one traced thread.

mod accounting;

use std::io;

use coreglass_linux::memory;
use coreglass_linux::procfs::SchedulerTimes;
use coreglass_linux::ptrace::{RawRegisters, Stop, Tracee};
use coreglass_linux::system::monotonic_ns;
use coreglass_model::event::Arch;
use coreglass_perf::record::{Body, RawSample};
use coreglass_symbols::unwind::{Registers, Snapshot};

use super::calls::{self, Place};
use super::pace::Pace;
use super::{Log, SOURCE_ID};

const LONGEST_LOOK_GAP_NS: u64 = 50_000_000;

/// Whether a thread is still traced after a stop.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Hold {
    Kept,
    Detached,
}

pub struct Thread {
    pid: u32,
    tracee: Tracee,
    name: String,
    place: Place,
    pace: Pace,
    next_look_ns: u64,
    call_entered_ns: u64,
    last_call: Option<RawRegisters>,
    /// It has been told to stop, and has not yet.
    interrupted: bool,
    /// It is not sampled or stopped at calls, as it runs 32-bit code.
    released: bool,
    /// It is about to make the call that was stood in for. Were it interrupted again, a high rate
    /// could keep it from ever doing so.
    owes_call: bool,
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
            pace: Pace::default(),
            next_look_ns: 0,
            call_entered_ns: now_ns,
            last_call: None,
            interrupted: false,
            released: matches!(Tracee(tid).registers(), Ok(None)),
            owes_call: false,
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

    /// Were it let go while stopped at the start of a call, that call would be cut short. So a
    /// running thread is stopped once more, to be detached.
    pub fn wind_down(&mut self) {
        let running = self.place == Place::UserCode && !self.asleep && !self.pace.is_free();
        if running && !self.released && !self.interrupted {
            self.interrupted = self.tracee.interrupt().is_ok();
        }
    }

    pub fn is_about_to_stop(&self) -> bool {
        self.interrupted || matches!(self.place, Place::InStandIn(_))
    }

    pub fn tick(&mut self, log: &mut Log) {
        match self.place {
            _ if self.interrupted || self.released || self.owes_call => {}
            _ if self.pace.is_free() => self.tick_while_free(log),
            _ if self.asleep => {}
            Place::UserCode => self.interrupted = self.tracee.interrupt().is_ok(),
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
    pub fn stopped(&mut self, stop: Stop, log: &mut Log) -> io::Result<Hold> {
        let tracee = self.tracee;
        // Any stop uses up a pending interrupt.
        let interrupted = std::mem::take(&mut self.interrupted);
        let entering = stop == Stop::SystemCall && self.place == Place::UserCode;
        let signal = if let Stop::Signal(number) = stop { number } else { 0 };
        let stopped_while_free = self.pace.is_free() && !matches!(stop, Stop::Spawned | Stop::Exec);
        let registers =
            if entering || interrupted || stopped_while_free { tracee.registers()? } else { None };
        if stopped_while_free {
            self.catch_up(registers, signal, log)?;
        }
        let sample = registers.filter(|_| interrupted).and_then(|registers| {
            // Stopped at the very end of a call, it has been in the kernel until now.
            let leaving = self.last_call.is_some_and(|entry| entry.is_just_after_call(&registers));
            self.observe(registers, entering || leaving, log)
        });
        self.wake(stop == Stop::SystemCall && !entering, log);
        self.owes_call = matches!(self.place, Place::InStandIn(_))
            || (self.owes_call && stop == Stop::Interrupted);
        match stop {
            Stop::SystemCall if entering => {
                let entry = registers.filter(RawRegisters::is_native_call);
                self.place = Place::enter(tracee, entry, interrupted, log.procfs)?;
                (self.call_entered_ns, self.last_call) = (monotonic_ns(), entry);
                self.pace.note_call(entry.as_ref(), tracee.0, log.procfs, self.call_entered_ns);
            }
            Stop::SystemCall => {
                if matches!(&self.place, Place::InCall(Some(entry)) if calls::maps_code(entry)) {
                    log.mappings_changed(self.pid);
                }
                std::mem::take(&mut self.place).leave(tracee, log.procfs)?;
                // The call that it owes must be seen, or it would never be interrupted again.
                if !self.owes_call {
                    self.pace.consider_freeing(monotonic_ns());
                }
            }
            Stop::JobControl => {
                self.fall_asleep(monotonic_ns(), log);
                return tracee.listen().map(|()| Hold::Kept);
            }
            Stop::Signal(_) | Stop::Interrupted | Stop::Spawned | Stop::Exec | Stop::Exiting => {}
        }
        if log.winding_down && self.place == Place::UserCode {
            return tracee.detach_with(signal).map(|()| Hold::Detached);
        }
        if self.released || self.pace.is_free() {
            tracee.resume(signal)
        } else {
            tracee.resume_until_system_call(signal)
        }?;
        self.log_sample(sample, log);
        Ok(Hold::Kept)
    }

    /// Makes up for not having followed a free thread's calls.
    fn catch_up(
        &mut self,
        registers: Option<RawRegisters>,
        signal: i32,
        log: &mut Log,
    ) -> io::Result<()> {
        let now_ns = monotonic_ns();
        self.last_call = registers.filter(RawRegisters::ends_call);
        if let Some(call) = self.last_call {
            calls::repeat_if_woken_for_nothing(self.tracee, &call, call, signal, log.procfs)?;
            self.pace.note_call(Some(&call), self.tracee.0, log.procfs, now_ns);
        }
        self.pace.consider_following(now_ns);
        log.mappings_changed(self.pid);
        Ok(())
    }

    /// A free thread's sleep can only be seen by looking, and is never interrupted.
    fn tick_while_free(&mut self, log: &mut Log) {
        let now_ns = monotonic_ns();
        if now_ns < self.next_look_ns {
            return;
        }
        if log.procfs.stat(self.tracee.0).is_some_and(|stat| stat.state == 'R') {
            self.wake(false, log);
            self.interrupted = self.tracee.interrupt().is_ok();
        } else if self.asleep {
            let times = log.procfs.scheduler_times(self.tracee.0).unwrap_or_default();
            if std::mem::replace(&mut self.accounted, (now_ns, times)).1 != times {
                // It has run since the last look, so this is another of many short sleeps.
                self.call_entered_ns = now_ns;
            }
            // The longer it has slept, the less often it is looked at.
            self.next_look_ns =
                now_ns + ((now_ns - self.call_entered_ns) / 8).min(LONGEST_LOOK_GAP_NS);
        } else {
            self.call_entered_ns = now_ns;
            log.mappings_changed(self.pid);
            self.fall_asleep(now_ns, log);
        }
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
}
