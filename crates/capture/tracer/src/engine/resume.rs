//! Sends a stopped thread on, in translated code if it can be.

use coreglass_linux::error_text;
use coreglass_recorder::threads::Motion;

use super::{Doing, Engine, HaltCause, Phase, ThreadGroup};
use crate::arena::{Arena, Shape};
use crate::calls::Call;
use crate::registers::{RSP, Registers};
use crate::sandbox::Sandbox;
use crate::space::{Need, Resumption, Server};
use crate::{Mode, Reason, admission};

/// About a second's worth.
const MOST_RUN_IN_PLACE: u64 = 10_000;

impl Engine {
    /// Sends on a thread that is stopped.
    pub(super) fn go_on(&mut self, tid: u32) {
        let (Some(thread), Some(&stop)) = (self.threads.get_mut(&tid), self.ptrace.stopped(tid))
        else {
            return;
        };
        (thread.signal, thread.doing) = (None, Doing::Stopped);
        let group = thread.group;
        if self.groups[&group].phase != Phase::Tracing {
            return;
        }
        let Some(original) = stop.registers.map(Registers) else {
            return self.give_up(tid, &Reason::NotX86_64);
        };
        if let Some(ThreadGroup { dice, is_new_program, .. }) = self.groups.get_mut(&group)
            && std::mem::take(is_new_program)
            && self.shared.setup.is_repeatable
        {
            dice.prepare_program(tid, original[RSP]);
        }
        let mut registers = original;
        let Err(need) = self.enter(tid, group, &mut registers, stop.is_in_call) else { return };
        if registers != original {
            self.ptrace.set_registers(tid, registers.0);
        }
        match need {
            Need::RunInPlace => self.run_in_place(tid, registers.rip()),
            Need::LeaveOther(_, other, reason) if self.threads.contains_key(&other) => {
                self.set_doing(tid, Doing::Awaiting(other));
                self.abandon(other, &reason);
            }
            Need::Supervision(call) | Need::LeaveOther(call, ..) => {
                self.forget_changed_code(tid, &call);
                self.set_doing(tid, Doing::Calling(call));
                self.ptrace.resume(tid, Motion::Call, 0);
            }
            Need::Breakpoint => self.halted(tid, HaltCause::Breakpoint),
            Need::Leave(reason) => self.give_up(tid, &reason),
            Need::Trigger => self.leave(),
            Need::Room => self.gather(group),
        }
    }

    fn enter(
        &mut self,
        tid: u32,
        group: u32,
        registers: &mut Registers,
        is_in_call: bool,
    ) -> Result<(), Need> {
        if self.has_fired() {
            return Err(Need::Trigger);
        }
        self.admit(tid, group).map_err(Need::Leave)?;
        let (Some(thread), Some(server)) =
            (self.threads.get_mut(&tid), &self.groups[&group].server)
        else {
            return Ok(());
        };
        if let Some(cause) = thread.orders.due_halt(registers, is_in_call) {
            self.halted(tid, cause);
            return Ok(());
        }
        let resumption = Resumption { is_in_call, ..thread.orders.resumption(registers.rip()) };
        server.space().enter(tid, registers, resumption)?;
        (thread.doing, self.has_traced) = (Doing::Translated, true);
        thread.orders.note_entry();
        self.ptrace.run_with(tid, registers.0);
        Ok(())
    }

    /// Makes sure that the group has an arena, and the thread an area in it.
    fn admit(&mut self, tid: u32, id: u32) -> Result<(), Reason> {
        let (Some(thread), Some(group)) = (self.threads.get_mut(&tid), self.groups.get_mut(&id))
        else {
            return Ok(());
        };
        let procfs = &self.shared.procfs;
        if !std::mem::replace(&mut thread.is_vetted, true) && procfs.has_own_sandbox(tid) {
            let filters = self.ptrace.seccomp_filters(tid).map_err(|_| Reason::HiddenSeccomp)?;
            group.sandbox =
                filters.iter().map(|filter| Sandbox::of(filter)).fold(group.sandbox, Ord::max);
        }
        if group.sandbox > if group.server.is_none() { Sandbox::Open } else { Sandbox::Sealed } {
            return Err(Reason::Seccomp);
        }
        if group.server.is_none() {
            admission::check_shadow_stack(procfs, tid)?;
            let shapes = admission::fitting_shapes(procfs, tid, self.shared.mode == Mode::Counts)?;
            let mut start = || {
                let memory = self.ptrace.open_memory(tid)?;
                let layouts = shapes.iter().copied().map(Shape::layout).collect();
                let (index, start, file) = self.ptrace.share(tid, layouts)?;
                let arena = Arena::map(&file, start, shapes[index])?;
                Server::start(self.shared.clone(), arena, memory, id, tid, group.inheritance.take())
            };
            let server = start().map_err(|error| Reason::NoArena(error_text(&error)))?;
            server.space().inherit_regions(std::mem::take(&mut group.regions));
            group.server = Some(server);
        }
        let thread = self.record_thread(tid, false).unwrap_or(0);
        self.server_of(tid).map_or(Ok(()), |server| server.space().admit(tid, thread))
    }

    /// Forgets the code that a call may change. That is done both before the call and after it,
    /// because another thread may have the code translated again in between.
    pub(super) fn forget_changed_code(&self, tid: u32, call: &Call) {
        self.server_of(tid).iter().for_each(|server| server.space().forget_remapped(call));
        if let Some(range) = call.writes_memory(&self.shared.procfs, tid) {
            // It may be another process's.
            let servers = self.groups.values().filter_map(|group| group.server.as_ref());
            servers.for_each(|server| server.space().forget_code(range.clone()));
        }
    }

    /// Single-steps the original instruction at `address`.
    fn run_in_place(&mut self, tid: u32, address: u64) {
        // The trap would make the kernel reset what the program has set for the signal.
        if self.shared.procfs.has_signal(tid, "SigIgn", libc::SIGTRAP)
            || self.groups[&self.threads[&tid].group].run_in_place >= MOST_RUN_IN_PLACE
        {
            return self.give_up(tid, &Reason::KeepsRunningUnknownCode);
        }
        self.set_doing(tid, Doing::Stepping(address));
        self.ptrace.resume(tid, Motion::Step, 0);
    }

    pub(super) fn ran_in_place(&mut self, tid: u32, address: u64) {
        let (count, first) = self.run_in_place;
        self.run_in_place = (count + 1, if count == 0 { address } else { first });
        self.groups.entry(self.threads[&tid].group).and_modify(|group| group.run_in_place += 1);
        self.server_of(tid).iter().for_each(|server| server.space().area(tid).skipped());
    }
}
