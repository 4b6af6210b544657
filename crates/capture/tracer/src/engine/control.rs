//! What a debugger needs: halting one thread, breakpoints, stepping, and tracing one thread alone.
//!
//! A halted thread has its original registers, at an original instruction.

use std::io;

use coreglass_recorder::threads::Cause;

use super::{Doing, Engine};
use crate::registers::Registers;
use crate::space::Resumption;

/// A thread has halted, and waits for [`Engine::resume`] or [`Engine::step`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Halt {
    /// The thread.
    pub tid: u32,
    /// Why.
    pub cause: HaltCause,
}

/// Why a thread has halted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HaltCause {
    /// [`Engine::halt`] asked for it.
    Asked,
    /// Its next instruction has a breakpoint.
    Breakpoint,
    /// It has run one instruction, or has entered a signal handler.
    Stepped,
    /// This signal has come, which [`Engine::resume_with`] may pass on.
    Signal(i32),
    /// It is at the first instruction of a new program.
    Exec,
    /// Its last instruction has touched the watched bytes that start here.
    Watchpoint(u64),
    /// It has made this process, which is halted too.
    Fork(u32),
}

/// What our caller wants of a thread.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Orders {
    halt: bool,
    /// The address of the instruction that it is stepping.
    stepping: Option<u64>,
    /// It has come to the gate since, which shows that even a jump to itself is done.
    came_to_gate: bool,
    /// The address at which it was resumed, where a breakpoint does not halt it again.
    resumed_at: Option<u64>,
    untraced: bool,
    /// The halt that is wanted is for a new program.
    has_executed: bool,
}

impl Orders {
    /// For a thread that a debugger is to hear of before it runs, if it `is_wanted` at all.
    pub fn at_birth(is_wanted: bool) -> Self {
        Self { halt: is_wanted, untraced: true, ..Self::default() }
    }

    pub fn after_exec(self) -> Self {
        Self { halt: true, has_executed: true, untraced: self.untraced, ..Self::default() }
    }

    pub fn note_stop(&mut self, at_gate: bool) {
        self.came_to_gate = at_gate;
    }

    pub fn note_entry(&mut self) {
        self.resumed_at = None;
    }

    pub fn due_halt(&self, registers: &Registers, is_in_call: bool) -> Option<HaltCause> {
        let moved = |from| {
            (self.came_to_gate || registers.rip() != from) && !registers.restarts() && !is_in_call
        };
        if self.stepping.is_some_and(moved) {
            Some(HaltCause::Stepped)
        } else {
            self.halt.then_some(if self.has_executed { HaltCause::Exec } else { HaltCause::Asked })
        }
    }

    pub fn resumption(&self, address: u64) -> Resumption {
        let past_breakpoint = [self.stepping, self.resumed_at].contains(&Some(address));
        Resumption {
            single: self.stepping.is_some(),
            past_breakpoint,
            untraced: self.untraced,
            is_in_call: false,
        }
    }
}

impl Engine {
    /// Serves a debugger of this process, and of any that were named before. Its threads halt when they are new, after `exec` and for
    /// each signal, and start with tracing off. Other processes are let go.
    pub fn debug(&mut self, pid: u32) {
        self.debugged.get_or_insert_default().insert(pid);
    }

    /// Whether it does.
    pub fn is_debugged(&self, pid: u32) -> bool {
        self.debugged.as_ref().is_some_and(|debugged| debugged.contains(&pid))
    }

    /// Lets go of the process of thread `tid`.
    pub fn detach(&mut self, tid: u32) {
        if let Some(&super::Thread { pid, group, .. }) = self.threads.get(&tid) {
            self.debugged.iter_mut().for_each(|debugged| _ = debugged.remove(&pid));
            self.groups.entry(group).and_modify(|group| group.phase = super::Phase::Leaving);
            self.ptrace.leave(tid, false);
        }
    }

    /// Who last wrote to `range` in the memory of `tid`, all of whose threads are halted. `None` if stores are not kept.
    pub fn last_write(&self, tid: u32, range: std::ops::Range<u64>) -> Option<crate::LastWrite> {
        self.server_of(tid)?.space().last_write(range)
    }

    /// The process of a thread that is traced.
    pub fn process_of(&self, tid: u32) -> Option<u32> {
        Some(self.threads.get(&tid)?.pid)
    }

    /// The end of a halted thread's trace, from a sync point. The output must be in memory.
    pub fn history(&self, tid: u32, size: usize) -> io::Result<Vec<u8>> {
        self.check_halted(tid)?;
        Ok(self.server_of(tid).map(|server| server.space().history(tid, size)).unwrap_or_default())
    }

    /// Drops a halted thread's trace so far.
    pub fn forget_history(&mut self, tid: u32) -> io::Result<()> {
        self.check_halted(tid)?;
        self.server_of(tid).iter().for_each(|server| server.space().forget_history(tid));
        Ok(())
    }

    /// The caller has written to `range` in the memory of `tid`, which may have held code.
    pub fn note_write(&mut self, tid: u32, range: std::ops::Range<u64>) {
        self.server_of(tid).iter().for_each(|server| server.space().forget_code(range.clone()));
    }

    /// Why the first process that was let go early was.
    pub fn first_reason(&self) -> Option<&crate::Reason> {
        self.first_reason.as_ref()
    }

    /// The threads that are traced.
    pub fn threads(&self) -> Vec<u32> {
        self.threads.keys().copied().collect()
    }

    /// The halts since the last call.
    pub fn take_halts(&mut self) -> Vec<Halt> {
        std::mem::take(&mut self.halts)
    }

    /// Makes a thread halt soon. One that has not run its command yet halts at the first instruction.
    pub fn halt(&mut self, tid: u32) -> io::Result<()> {
        self.order(tid, |orders| orders.halt = true)
    }

    /// Starts or stops the tracing of one thread, which leaves a gap in its trace.
    pub fn set_tracing(&mut self, tid: u32, on: bool) -> io::Result<()> {
        self.order(tid, |orders| orders.untraced = !on)
    }

    /// Sets or clears a breakpoint for all threads that share memory with `tid`, which has run.
    pub fn set_breakpoint(&mut self, tid: u32, address: u64, set: bool) -> io::Result<()> {
        self.server_of(tid).ok_or_else(not_traced)?.space().set_breakpoint(address, set);
        Ok(())
    }

    /// A halted thread's registers.
    pub fn registers(&self, tid: u32) -> io::Result<Registers> {
        self.check_halted(tid)?;
        self.ptrace
            .stopped(tid)
            .and_then(|stop| stop.registers)
            .map(Registers)
            .ok_or_else(not_traced)
    }

    /// Lets a halted thread run.
    pub fn resume(&mut self, tid: u32) -> io::Result<()> {
        self.resume_with(tid, false, 0)
    }

    /// Lets a halted thread run one instruction.
    pub fn step(&mut self, tid: u32) -> io::Result<()> {
        self.resume_with(tid, true, 0)
    }

    /// Does either, and delivers `signal` unless it is 0 or the thread has not halted for one.
    pub fn resume_with(&mut self, tid: u32, single: bool, signal: i32) -> io::Result<()> {
        let address = self.registers(tid)?.rip();
        let orders = &mut self.threads.get_mut(&tid).ok_or_else(not_traced)?.orders;
        (orders.resumed_at, orders.stepping) = (Some(address), single.then_some(address));
        match self.ptrace.stopped(tid).copied() {
            Some(stop) if matches!(stop.cause, Cause::Signal(..)) => self.deliver(&stop, signal),
            Some(stop) if stop.cause == Cause::JobControl => self.listen(tid),
            _ => self.go_on(tid),
        }
        Ok(())
    }

    fn order(&mut self, tid: u32, change: impl FnOnce(&mut Orders)) -> io::Result<()> {
        let thread = self.threads.get_mut(&tid).ok_or_else(not_traced)?;
        change(&mut thread.orders);
        if let Doing::Translated | Doing::Suspended = thread.doing {
            self.ptrace.remote.interrupt(tid);
        }
        Ok(())
    }

    /// Halts a thread that has its original registers, if a debugger wants to hear of the signal.
    pub(super) fn halts_for_signal(&mut self, tid: u32, signal: i32) -> bool {
        let halts = self.process_of(tid).is_some_and(|pid| self.is_debugged(pid)) && !self.leaving;
        if halts {
            self.halted(tid, HaltCause::Signal(signal));
        }
        halts
    }

    /// The same for one that job control has stopped, if it is wanted to halt.
    pub(super) fn halts_suspended(&mut self, tid: u32) -> bool {
        let halts = self.threads[&tid].orders.halt;
        if halts {
            self.halted(tid, HaltCause::Asked);
        }
        halts
    }

    fn check_halted(&self, tid: u32) -> io::Result<()> {
        match self.threads.get(&tid).ok_or_else(not_traced)?.doing {
            Doing::Halted => Ok(()),
            _ => Err(io::Error::other("the thread is not halted")),
        }
    }

    pub(super) fn halted(&mut self, tid: u32, cause: HaltCause) {
        self.threads.entry(tid).and_modify(|thread| {
            thread.doing = Doing::Halted;
            thread.orders = Orders { untraced: thread.orders.untraced, ..Orders::default() };
        });
        self.halts.push(Halt { tid, cause });
    }
}

fn not_traced() -> io::Error {
    io::Error::new(io::ErrorKind::NotFound, "the thread is not traced")
}
