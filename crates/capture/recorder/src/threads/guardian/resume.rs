//! Sends stopped threads on, through what is left of their blocked calls.

use std::io;

use coreglass_linux::ptrace::{RawRegisters, Stop, Tracee};

use super::stops::SIGTRAP_BIT;
use super::{Duty, Guardian, State, Then, Want, gone, watchpoints};
use crate::threads::blocked::Remainder;
use crate::threads::{Cause, Motion, Report};

/// The signals of faults, after which the same instruction is tried again.
const FAULTS: [i32; 4] = [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE];

impl Guardian {
    pub(super) fn interrupt(&mut self, tid: u32, want: Want) -> io::Result<()> {
        self.report_delivery(tid);
        let Some(thread) = self.threads.get_mut(&tid) else { return Ok(()) };
        if thread.want == Want::Stop || matches!(thread.state, State::Held { .. } | State::Dying) {
            return Ok(());
        }
        thread.want = want;
        match thread.state {
            // Its return is reported anyway, and `fork` would only start again.
            State::Calling { .. } => Ok(()),
            _ => Tracee(tid).interrupt(),
        }
    }

    /// Does as the owner says with a thread that is held.
    pub(super) fn resume(
        &mut self,
        tid: u32,
        registers: Option<Box<RawRegisters>>,
        motion: Option<Motion>,
        signal: i32,
    ) -> io::Result<()> {
        let mut is_translated = false;
        if let Some(registers) = registers {
            let share = self.space_of(tid)?.share.as_ref();
            is_translated = share.is_some_and(|share| share.holds(registers.instruction()));
            self.thread(tid)?.remainder.take_if(|remainder| !remainder.fits(&registers));
            Tracee(tid).set_registers(*registers)?;
        }
        motion.map_or(Ok(()), |motion| self.go(tid, motion, signal, is_translated))
    }

    pub(super) fn go(
        &mut self,
        tid: u32,
        motion: Motion,
        signal: i32,
        is_translated: bool,
    ) -> io::Result<()> {
        if FAULTS.contains(&signal) && self.outlives_fault(tid, signal)? {
            return Tracee(tid).detach().map(|()| self.forget(tid, Report::Ended(tid, signal)));
        }
        let (tracee, thread) = (Tracee(tid), self.threads.get_mut(&tid).ok_or_else(gone)?);
        watchpoints::arm(
            tracee,
            &mut thread.armed,
            self.spaces[&thread.space].watchpoints.armed(),
        )?;
        let state = match (motion, &mut thread.remainder) {
            (Motion::Listen, _) => {
                thread.state = State::Listening;
                return tracee.listen();
            }
            (Motion::Run | Motion::Step, Some(remainder)) if signal == 0 => {
                let mut registers = tracee.registers()?.ok_or(io::ErrorKind::InvalidData)?;
                registers.rewind_to(&remainder.next_part(&self.procfs));
                tracee.set_registers(registers)?;
                let then = match motion {
                    Motion::Step => Then::ReportStep,
                    _ if is_translated => Then::RunTranslated,
                    _ => Then::Run,
                };
                State::Continuing { has_entered: false, then }
            }
            // Only the next stop shows whether a handler has ended a blocked call.
            (Motion::Pause, _) | (Motion::Run | Motion::Step, Some(_)) => {
                thread.want = Want::Stop;
                State::Running
            }
            (Motion::Step, None) => {
                // The kernel answers a trap whose signal is blocked by resetting that signal's handler.
                let mask = tracee.blocked_signals()?;
                let blocks_trap = mask & SIGTRAP_BIT != 0;
                if blocks_trap {
                    tracee.block_signals(mask & !SIGTRAP_BIT)?;
                }
                State::Stepping { blocks_trap }
            }
            (Motion::Call, _) => State::Calling { has_entered: false },
            (Motion::Run, None) if is_translated => State::Translated,
            (Motion::Run, None) => State::Running,
        };
        self.carry_on(tid, state, signal)
    }

    /// Lets a thread run on in `state`.
    pub(super) fn carry_on(&mut self, tid: u32, state: State, signal: i32) -> io::Result<()> {
        let (tracee, thread) = (Tracee(tid), self.thread(tid)?);
        thread.state = state;
        if thread.want != Want::Nothing && !matches!(state, State::Calling { .. }) {
            tracee.interrupt()?;
        }
        let runs_free = RawRegisters::KEEP_CALLS && !self.follows_calls(tid);
        match state {
            State::Stepping { .. } => tracee.step(signal),
            State::Running | State::Translated if runs_free => {
                // The end of its call will not be seen, unless it is about to stop.
                let thread = self.thread(tid)?;
                thread.entered_ns.take_if(|_| thread.want == Want::Nothing);
                tracee.resume(signal)
            }
            _ => tracee.resume_until_system_call(signal),
        }
    }

    /// One part of a blocked call has returned.
    pub(super) fn part_ended(&mut self, tid: u32, then: Then) -> io::Result<()> {
        let tracee = Tracee(tid);
        let mut registers = tracee.registers()?.ok_or(io::ErrorKind::InvalidData)?;
        let mut remainder = self.thread(tid)?.remainder.take().ok_or(io::ErrorKind::InvalidData)?;
        remainder.due_ns().into_iter().for_each(|due_ns| _ = self.alarms.remove(&(due_ns, tid)));
        if !remainder.ends_with(&mut registers, || self.was_disturbed(tid)) {
            registers.rewind_to(&remainder.next_part(&self.procfs));
            tracee.set_registers(registers)?;
            self.thread(tid)?.remainder = Some(remainder);
            return self.carry_on(tid, State::Continuing { has_entered: false, then }, 0);
        }
        tracee.set_registers(registers)?;
        self.thread(tid)?.entered_ns = None;
        match (then, self.thread(tid)?.duty) {
            (Then::ReportStep, _) => self.hold(tid, Stop::SystemCall, Some(Cause::Stepped)),
            (_, Duty::Linger) => self.hold(tid, Stop::SystemCall, None),
            (Then::RunTranslated, _) => self.carry_on(tid, State::Translated, 0),
            (Then::Run, _) => self.carry_on(tid, State::Running, 0),
        }
    }

    pub(super) fn sound_alarms(&mut self, now_ns: u64) {
        while self.alarms.first().is_some_and(|&(due_ns, _)| due_ns <= now_ns)
            && let Some((due_ns, tid)) = self.alarms.pop_first()
        {
            let remainder = self.threads.get(&tid).and_then(|thread| thread.remainder.as_ref());
            if remainder.and_then(Remainder::due_ns) == Some(due_ns) {
                self.attempt(tid, |_| Tracee(tid).interrupt());
            }
        }
    }

    /// Whether a fault has come again in the first process of a pid namespace, which has no handler
    /// for it. The kernel lets no signal kill such a process while it is traced.
    fn outlives_fault(&mut self, tid: u32, signal: i32) -> io::Result<bool> {
        let address = Tracee(tid).registers()?.map(|registers| registers.instruction());
        Ok(std::mem::replace(&mut self.thread(tid)?.faulted_at, address) == address
            && Tracee(tid).signal_details()?.code() > 0
            && self.procfs.status_number(tid, "NStgid") == Some(1)
            && !self.procfs.has_signal(tid, "SigCgt", signal))
    }
}
