//! What each ptrace stop calls for.

use std::io;

use coreglass_linux::memory;
use coreglass_linux::ptrace::{Change, RawRegisters, SignalDetails, Stop, Tracee};
use coreglass_linux::system::{monotonic_ns, time_stamp};

use super::handlers::Delivery;
use super::{Duty, Guardian, State, Thread, Want, watchpoints};
use crate::threads::blocked::{self, Remainder};
use crate::threads::{Cause, Fault, Motion, Report, Sample, Stopped};

/// Signals whose details hold the address of an instruction.
const NAME_INSTRUCTION: [i32; 4] = [libc::SIGILL, libc::SIGFPE, libc::SIGTRAP, libc::SIGSYS];
/// Those whose details hold the address of data.
const NAME_DATA: [i32; 2] = [libc::SIGSEGV, libc::SIGBUS];
pub const SIGTRAP_BIT: u64 = 1 << (libc::SIGTRAP - 1);

/// One for memory that is not mapped or is protected, as with a JVM's null pointers.
fn is_plain_segfault(signal: i32, fault: Option<Fault>) -> bool {
    signal == libc::SIGSEGV && matches!(fault, Some(Fault { code: 1 | 2, .. }))
}

fn is_from_timer(details: SignalDetails) -> bool {
    let is_interval = [libc::SIGALRM, libc::SIGVTALRM, libc::SIGPROF].contains(&details.signal());
    details.code() == libc::SI_TIMER || is_interval && details.code() == libc::SI_KERNEL
}

impl Guardian {
    pub(super) fn changed(&mut self, tid: u32, change: Change) {
        match change {
            Change::Ended(status) => {
                self.unclaimed.remove(&tid);
                self.forget(tid, Report::Ended(tid, status));
            }
            Change::Stopped(Stop::Exec) => self.attempt(tid, |this| this.replaced_program(tid)),
            Change::Stopped(stop) if self.threads.contains_key(&tid) => {
                self.attempt(tid, |this| this.stopped(tid, stop));
            }
            Change::Stopped(Stop::Exiting) => self.attempt(tid, |_| Tracee(tid).detach()),
            Change::Stopped(stop) => _ = self.unclaimed.insert(tid, (stop, monotonic_ns())),
        }
    }

    /// Deals with the stops that the owner never hears of, and passes on the others.
    pub(super) fn stopped(&mut self, tid: u32, stop: Stop) -> io::Result<()> {
        let (tracee, thread) = (Tracee(tid), self.thread(tid)?);
        thread.stops += 1;
        if thread.stops == 1 && thread.duty != Duty::Pass {
            // Not at seizing, which waits for a thread in `exec`, and that for the others' ends.
            tracee.follow_to_the_end()?;
        }
        if let Want::Sample(size) = thread.want {
            self.take_sample(tid, stop, size)?;
        }
        let state = match (stop, self.thread(tid)?.state) {
            (Stop::Spawned, state) => self.spawned(tid).map(|()| state)?,
            (Stop::SystemCall, State::Calling { has_entered: false }) => {
                self.report(Report::Entered(tid));
                State::Calling { has_entered: true }
            }
            (Stop::SystemCall, State::Continuing { has_entered: false, then }) => {
                let thread = self.thread(tid)?;
                thread.entered_ns = Some(monotonic_ns());
                let deadline_ns = thread.remainder.as_ref().and_then(Remainder::due_ns);
                self.alarms.extend(deadline_ns.map(|due_ns| (due_ns, tid)));
                State::Continuing { has_entered: true, then }
            }
            (Stop::SystemCall, State::Continuing { then, .. }) => {
                return self.part_ended(tid, then);
            }
            (Stop::SystemCall, state @ (State::Running | State::Translated))
                if RawRegisters::KEEP_CALLS =>
            {
                self.look_at_call(tid).map(|()| state)?
            }
            (Stop::SystemCall, State::Running) => {
                let call = tracee.registers()?.map(|registers| registers.call_in_registers());
                self.thread(tid)?.entered_ns = Some(monotonic_ns());
                call.map_or(State::Running, State::InCall)
            }
            (Stop::SystemCall, State::InCall(call)) => {
                let &mut Thread { pid, entered_ns, .. } = self.thread(tid)?;
                let remainder = tracee.registers()?.and_then(|registers| {
                    Remainder::of(&self.procfs, (pid, tid), call, &registers, || {
                        entered_ns.unwrap_or(0)
                    })
                });
                self.thread(tid)?.remainder = remainder.filter(|_| self.was_disturbed(tid));
                return self.go(tid, Motion::Run, 0, false);
            }
            (Stop::Interrupted | Stop::JobControl, _) if self.has_trap_pending(tid) => {
                // The trap's stop comes before any instruction. Job control's is asked for again.
                if stop == Stop::JobControl {
                    self.thread(tid)?.want = Want::Stop;
                }
                return tracee.resume(0);
            }
            (Stop::Signal(signal), _) => {
                self.note_signal(tid, signal);
                return self.hold(tid, stop, None);
            }
            _ => return self.hold(tid, stop, None),
        };
        self.carry_on(tid, state, 0)
    }

    fn take_sample(&mut self, tid: u32, stop: Stop, size: usize) -> io::Result<()> {
        let thread = self.thread(tid)?;
        (thread.want, thread.sampled_at) = (Want::Nothing, Some(thread.stops));
        let Some(registers) = Tracee(tid).registers()? else { return Ok(()) };
        let (pid, stops, interpreter) = (thread.pid, thread.stops, thread.interpreter.take());
        let sample = Sample {
            tid,
            time_ns: monotonic_ns(),
            registers,
            in_kernel: stop == Stop::SystemCall
                || (RawRegisters::KEEP_CALLS && registers.call().is_some()),
            stops,
            stack: memory::read(tid, registers.stack_pointer(), size),
            calls: interpreter
                .map(|runtime| self.readers.calls(*runtime, pid, tid, registers.stack_pointer())),
        };
        self.report(Report::Sampled(Box::new(sample)));
        Ok(())
    }

    /// Whether the SIGTRAP of a step, a breakpoint or a watchpoint waits behind the stop that a thread is in.
    fn has_trap_pending(&self, tid: u32) -> bool {
        let thread = &self.threads[&tid];
        (matches!(thread.state, State::Stepping { .. })
            || self.spaces[&thread.space].watchpoints.were_ever_set
            || self.spaces[&thread.space].breakpoints.were_ever_set())
            && self.procfs.has_signal(tid, "SigPnd", libc::SIGTRAP)
            && !self.procfs.has_signal(tid, "SigBlk", libc::SIGTRAP)
    }

    /// Gives a thread its original registers, and does its duty. The `cause` is worked out if need be.
    pub(super) fn hold(&mut self, tid: u32, stop: Stop, cause: Option<Cause>) -> io::Result<()> {
        let (tracee, state) = (Tracee(tid), self.thread(tid)?.state);
        let (ticks, found) = (time_stamp(), tracee.registers()?);
        let mut registers = found;
        let translated_at =
            registers.as_mut().and_then(|registers| self.restore(tid, stop, registers));
        let cause = match (cause, stop) {
            (Some(cause), _) => cause,
            (_, Stop::Signal(signal)) => {
                self.cause_of_signal(tid, signal, registers.as_mut(), translated_at)?
            }
            (_, Stop::JobControl) => Cause::JobControl,
            (_, Stop::SystemCall) => Cause::Returned,
            (_, Stop::Exiting) => Cause::Exiting(tracee.event_message()? as i32),
            (_, Stop::Interrupted | Stop::Spawned | Stop::Exec) => Cause::Interrupted,
        };
        if stop == Stop::Interrupted
            && let Some(entered) = registers.and_then(|now| self.enter_handler(tid, now))
        {
            self.thread(tid)?.want = Want::Nothing;
            tracee.set_registers(entered)?;
            return self.go(tid, Motion::Run, 0, true);
        }
        self.report_delivery(tid);
        if let State::Stepping { blocks_trap } = state {
            if blocks_trap {
                tracee.block_signals(tracee.blocked_signals()? | SIGTRAP_BIT)?;
            }
            // Before an `iret` the kernel takes the trap flag that it set for the program's own.
            registers
                .iter_mut()
                .filter(|_| cause != Cause::Stepped)
                .for_each(|registers| registers.clear_trap_flag());
        }
        if let Some(registers) = registers.filter(|_| registers != found) {
            tracee.set_registers(registers)?;
        }
        let owed = match cause {
            // Added code may have raised it. If the program did, the same instruction will again.
            Cause::Signal(signal, Some(Fault { code: 1..=4, .. }))
                if translated_at.is_some() && NAME_DATA.contains(&signal) =>
            {
                0
            }
            Cause::Signal(signal, _) => signal,
            _ => 0,
        };
        let is_from_timer =
            owed != 0 && translated_at.is_some() && is_from_timer(tracee.signal_details()?);
        self.serial += 1;
        let (serial, is_suspended) = (self.serial, cause == Cause::JobControl);
        let may_pass = |signal, fault| owed != 0 || is_plain_segfault(signal, fault);
        let is_passed = self.passes_signals
            && matches!(cause, Cause::Signal(signal, fault) if may_pass(signal, fault));
        let thread = self.thread(tid)?;
        let is_swallowed_trap =
            matches!(cause, Cause::Stepped | Cause::Breakpoint | Cause::Watchpoint(_));
        let is_wanted = std::mem::replace(&mut thread.want, Want::Nothing) == Want::Stop;
        if is_wanted && is_swallowed_trap {
            tracee.interrupt()?;
        }
        thread.state = match cause {
            Cause::Exiting(_) => State::Dying,
            _ => State::Held { serial, owed, is_suspended },
        };
        let (duty, is_in_call) = (thread.duty, thread.remainder.is_some());
        let stop = Stopped {
            tid,
            cause,
            registers,
            translated_at,
            is_in_call,
            is_from_timer,
            ticks,
            serial,
        };
        match (duty, found.filter(|_| is_passed && !is_wanted && translated_at.is_some())) {
            (Duty::Report, Some(found)) => thread.delivery = Some(Delivery { stop, found }.into()),
            (Duty::Report | Duty::Release, _) => self.report(Report::Stopped(Box::new(stop))),
            _ => {}
        }
        match (duty, cause) {
            (Duty::Report, Cause::Signal(signal, _)) if is_passed => {
                self.go(tid, Motion::Pause, signal, false)
            }
            (Duty::Report, _) => Ok(()),
            (Duty::Pass | Duty::ReportAfterExec, Cause::Exiting(status)) => {
                self.see_off(tid).map(|()| self.forget(tid, Report::Ended(tid, status)))
            }
            (_, Cause::Exiting(_)) => self.depart(tid),
            (Duty::Release | Duty::Linger, _) => self.prepare_to_depart(tid),
            (_, Cause::JobControl) => self.go(tid, Motion::Listen, 0, false),
            _ => self.go(tid, Motion::Run, owed, false),
        }
    }

    /// Makes `registers` what they would be without us, and notes what is left of a call that the
    /// stop has cut short. Gives where the thread was, if in translated code.
    fn restore(&mut self, tid: u32, stop: Stop, registers: &mut RawRegisters) -> Option<u64> {
        let thread = self.threads.get_mut(&tid)?;
        if let (State::Continuing { has_entered: false, .. }, Some(remainder)) =
            (thread.state, &thread.remainder)
        {
            registers.skip_call();
            remainder.suspend(registers);
        }
        let share =
            self.spaces[&thread.space].share.as_ref().filter(|_| thread.state.is_translated());
        let translated_at = share.map(|_| registers.instruction());
        let call_ticks =
            share.and_then(|share| (self.translation?.restore)(share.view(), registers));
        thread.remainder.take_if(|remainder| !remainder.is_at(registers));
        let (sleep, entered_ns) = (thread.sleep.take(), thread.entered_ns.take());
        if RawRegisters::KEEP_CALLS
            && matches!(stop, Stop::Interrupted | Stop::JobControl | Stop::Signal(_))
            && let (None, Some(call)) = (&thread.remainder, registers.call())
        {
            let began_ns = || {
                let stamped_ns = call_ticks.map(|ticks| self.ticks.time_ns(ticks));
                let slept_ns = || sleep?.began_ns(&self.procfs, tid, &mut self.cpu_clocks);
                stamped_ns.or(entered_ns).or_else(slept_ns).unwrap_or_else(monotonic_ns)
            };
            if translated_at.is_none() {
                blocked::avoid_restart_call(&self.procfs, Tracee(tid), &call, registers);
            }
            blocked::count_early_bytes(thread.pid, &call, registers);
            thread.remainder =
                Remainder::of(&self.procfs, (thread.pid, tid), call, registers, began_ns);
            blocked::undo_needless_wake(&call, registers);
        }
        translated_at
    }

    fn cause_of_signal(
        &mut self,
        tid: u32,
        signal: i32,
        registers: Option<&mut RawRegisters>,
        translated_at: Option<u64>,
    ) -> io::Result<Cause> {
        let is_raisable = NAME_INSTRUCTION.contains(&signal) || NAME_DATA.contains(&signal);
        let details = is_raisable.then(|| Tracee(tid).signal_details()).transpose()?;
        let (Some(mut details), Some(registers)) =
            (details.filter(|details| details.code() > 0), registers)
        else {
            return Ok(Cause::Signal(signal, None));
        };
        let thread = &self.threads[&tid];
        if signal == libc::SIGTRAP {
            let address = registers.instruction().wrapping_sub(1);
            let breakpoints = &self.spaces[&thread.space].breakpoints;
            if let Some(address) = watchpoints::hit(Tracee(tid), &thread.armed)? {
                return Ok(Cause::Watchpoint(address));
            } else if details.code() == libc::SI_KERNEL
                && let Some(is_set) = breakpoints.explains_trap(tid, address)
            {
                registers.set_instruction(address);
                return Ok(if is_set { Cause::Breakpoint } else { Cause::Interrupted });
            } else if details.code() < libc::SI_KERNEL
                && matches!(thread.state, State::Stepping { .. })
            {
                return Ok(Cause::Stepped);
            }
        }
        if NAME_INSTRUCTION.contains(&signal) && Some(details.address()) == translated_at {
            details.set_address(registers.instruction());
            Tracee(tid).set_signal_details(&details)?;
        }
        Ok(Cause::Signal(signal, Some(Fault { code: details.code(), address: details.address() })))
    }
}
