//! Sends a stopped thread on, in translated code if it can be.

use std::io;

use coreglass_linux::error_text;
use coreglass_linux::ptrace::{Stop, Tracee};

use super::{Doing, Engine, HaltCause, Phase};
use crate::inject::{map_arena, next_stop};
use crate::registers::{Registers, TRAP_FLAG};
use crate::space::{Need, Server};
use crate::{Mode, Reason, admission};

/// About a second's worth.
const MOST_RUN_IN_PLACE: u64 = 10_000;
const SIGTRAP_BIT: u64 = 1 << (libc::SIGTRAP - 1);

impl Engine {
    /// Sends on a thread that has been kept stopped, with its original registers.
    pub(super) fn go_on(&mut self, tid: u32) {
        if !self.threads.contains_key(&tid) {
            return;
        }
        let outcome = Tracee(tid).registers().and_then(|registers| match registers {
            Some(registers) => self.proceed(tid, Registers(registers)),
            None => self.give_up(tid, &Reason::NotX86_64),
        });
        self.unless_gone(tid, outcome);
    }

    /// `registers` are the thread's original ones, which the kernel may not have yet.
    pub(super) fn proceed(&mut self, tid: u32, mut registers: Registers) -> io::Result<()> {
        loop {
            let Some(need) = self.try_to_enter(tid, &mut registers)? else { return Ok(()) };
            Tracee(tid).set_registers(registers.0)?;
            let realm = self.threads[&tid].realm;
            match need {
                Need::RunInPlace => {
                    if let Some(after) = self.run_in_place(tid, registers.rip())? {
                        registers = after;
                        continue;
                    }
                }
                Need::LeaveOther(_, other, reason) if self.threads.contains_key(&other) => {
                    self.set_doing(tid, Doing::Awaiting(other));
                    self.abandon(other, &reason);
                }
                Need::Supervision(call) | Need::LeaveOther(call, ..) => {
                    self.server_of(tid)
                        .iter()
                        .for_each(|server| server.space().forget_remapped(&call));
                    self.set_doing(tid, Doing::Calling { call, entered: false });
                    return Tracee(tid).resume_until_system_call(0);
                }
                Need::Breakpoint => self.halted(tid, HaltCause::Breakpoint),
                Need::Leave(reason) => return self.give_up(tid, &reason),
                Need::Trigger => {
                    self.set_doing(tid, Doing::Parked);
                    self.leave();
                }
                Need::Room => {
                    self.set_doing(tid, Doing::Parked);
                    self.gather(realm, Phase::Clearing);
                }
            }
            return Ok(());
        }
    }

    /// Gives `None` once the thread has been dealt with.
    fn try_to_enter(&mut self, tid: u32, registers: &mut Registers) -> io::Result<Option<Need>> {
        let tracee = Tracee(tid);
        let thread = self.threads.get_mut(&tid).ok_or(io::ErrorKind::NotFound)?;
        let (realm, fired) = (thread.realm, self.shared.fired.get().is_some());
        thread.signal = None;
        if self.realms[&realm].phase != Phase::Tracing {
            tracee.set_registers(registers.0)?;
            thread.doing = Doing::Parked;
            self.settle(realm);
            return Ok(None);
        } else if fired {
            return Ok(Some(Need::Trigger));
        } else if let Err(reason) = self.admit(tid, realm, *registers) {
            return Ok(Some(Need::Leave(reason)));
        }
        let thread = self.threads.get_mut(&tid).ok_or(io::ErrorKind::NotFound)?;
        if let Some(cause) = thread.orders.due_halt(registers) {
            tracee.set_registers(registers.0)?;
            self.halted(tid, cause);
            return Ok(None);
        }
        let manner = thread.orders.manner(registers.rip());
        let server = self.realms[&realm].server.as_ref().ok_or(io::ErrorKind::NotFound)?;
        if let Err(need) = server.space().enter(tid, registers, manner) {
            return Ok(Some(need));
        }
        (thread.doing, self.has_traced) = (Doing::Translated, true);
        thread.entered_at = registers.rip();
        thread.orders.note_entry();
        tracee.set_registers(registers.0)?;
        tracee.resume(0).map(|()| None)
    }

    /// Makes sure that the realm has an arena, and the thread a lane in it.
    fn admit(&mut self, tid: u32, id: u32, registers: Registers) -> Result<(), Reason> {
        if let Some(realm) = self.realms.get_mut(&id).filter(|realm| realm.server.is_none()) {
            let procfs = &self.shared.procfs;
            admission::check_thread(procfs, tid)?;
            let arena =
                map_arena(Tracee(tid), procfs, registers, self.shared.mode == Mode::Counts)?;
            let server =
                Server::start(self.shared.clone(), arena, id, tid, realm.inheritance.take());
            realm.server = Some(server.map_err(|error| Reason::NoArena(error_text(&error)))?);
        }
        if self.threads[&tid].recorded.is_none() {
            // It fails only if the thread is gone, as whatever comes next will.
            let _ = Tracee(tid).follow_to_the_end();
        }
        let thread = self.record_thread(tid, false).unwrap_or(0);
        self.server_of(tid).map_or(Ok(()), |server| server.space().admit(tid, thread))
    }

    /// Single-steps the original instruction at `address`. Gives the registers after it, unless
    /// something else came of it, which has then been dealt with.
    fn run_in_place(&mut self, tid: u32, address: u64) -> io::Result<Option<Registers>> {
        let (tracee, procfs) = (Tracee(tid), &self.shared.procfs);
        // The trap would make the kernel unblock the signal and reset what the program set for it.
        let ignored =
            procfs.status_word(tid, "SigIgn").and_then(|mask| u64::from_str_radix(&mask, 16).ok());
        if ignored.is_some_and(|mask| mask & SIGTRAP_BIT != 0)
            || self.realms[&self.threads[&tid].realm].run_in_place >= MOST_RUN_IN_PLACE
        {
            return self.give_up(tid, &Reason::KeepsRunningUnknownCode).map(|()| None);
        }
        let mask = tracee.blocked_signals()?;
        tracee.block_signals(mask & !SIGTRAP_BIT)?;
        let (mut stop, mut suspended) = (Stop::Interrupted, false);
        // Either of these may come between the instruction and its trap.
        while matches!(stop, Stop::Interrupted | Stop::JobControl) {
            suspended |= stop == Stop::JobControl;
            tracee.step()?;
            stop = next_stop(tracee, procfs)?;
        }
        if suspended {
            tracee.interrupt()?;
        }
        // A fault may have unblocked its signal, in order to kill.
        tracee.block_signals(tracee.blocked_signals()? | mask & SIGTRAP_BIT)?;
        self.set_doing(tid, Doing::AboutToStop);
        let stepped = stop == Stop::Signal(libc::SIGTRAP)
            && [libc::TRAP_TRACE, libc::TRAP_BRKPT].contains(&tracee.signal_details()?.code());
        if !stepped {
            // Before an `iret` the kernel takes the trap flag that it set for the program's own.
            if let Some(mut registers) = tracee.registers()?.map(Registers) {
                registers.set_flags(registers.flags() & !TRAP_FLAG);
                tracee.set_registers(registers.0)?;
            }
            return self.stopped(tid, stop).map(|()| None);
        }
        self.run_in_place = (
            self.run_in_place.0 + 1,
            if self.run_in_place.0 == 0 { address } else { self.run_in_place.1 },
        );
        self.realms.entry(self.threads[&tid].realm).and_modify(|realm| realm.run_in_place += 1);
        self.server_of(tid).iter().for_each(|server| server.space().lane(tid).skipped());
        match tracee.registers()? {
            Some(registers) => Ok(Some(Registers(registers))),
            None => self.give_up(tid, &Reason::NotX86_64).map(|()| None),
        }
    }
}
