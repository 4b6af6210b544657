//! What each of the guardian's reports calls for.

use coreglass_recorder::threads::{Cause, Fault, Motion, Report, Stopped};

use super::{Doing, Engine, HaltCause, Phase};
use crate::Reason;
use crate::calls::RT_SIGRETURN;
use crate::registers::{RSP, Registers};
use crate::repeatable::random_buffer;
use crate::space::{Starving, Whereabouts};

const SEGV_PKUERR: i32 = 4;

impl Engine {
    /// Takes a report that has come from [`Self::ptrace`].
    pub fn take(&mut self, report: Report) {
        self.last_report_ns = self.shared.output.now_ns();
        match report {
            Report::Stopped(stop) if self.threads.contains_key(&stop.tid) => self.stopped(&stop),
            Report::Stopped(stop) => self.ptrace.release(stop.tid),
            Report::Entered(tid) => {
                let Some(server) = self.server_of(tid) else { return };
                // All other calls in place take a time that the program would have taken too.
                if !matches!(self.threads[&tid].doing, Doing::Calling(call) if call.number == RT_SIGRETURN)
                {
                    server.space().hold(tid, None);
                }
                server.space().area(tid).calls_in_place();
            }
            Report::Born(birth) => self.born(birth),
            Report::Replaced { pid, former, .. } => self.replaced_program(pid, former),
            Report::Ended(tid, status) => self.ended(tid, status),
            Report::Left(tid) => self.remove(tid),
            Report::Abandoned(why) => self.abandoned(why),
            Report::Sampled(_) => {}
        }
    }

    fn stopped(&mut self, stop: &Stopped) {
        let &Stopped { tid, cause, translated_at, .. } = stop;
        let (doing, group) = (self.threads[&tid].doing, self.threads[&tid].group);
        self.set_doing(tid, Doing::Stopped);
        let is_released = matches!(cause, Cause::Exiting(_)) && self.release_early(tid);
        let (mut is_added_code, mut is_storm) = (false, false);
        match (self.server_of(tid), translated_at.zip(stop.registers.map(Registers)), doing) {
            (Some(server), Some((address, registers)), _) => {
                let whereabouts = server.space().recover(tid, (address, stop.ticks), &registers);
                is_added_code = whereabouts.is_guarding;
                self.threads
                    .entry(tid)
                    .and_modify(|thread| thread.orders.note_stop(whereabouts.is_escalated));
                is_storm = self.weighs_storm(stop, &registers, whereabouts);
            }
            (_, _, Doing::Calling(call)) if cause == Cause::Returned => {
                self.forget_changed_code(tid, &call);
                if self.shared.setup.is_repeatable
                    && let Some(buffer) = random_buffer(&call, &self.shared.procfs, tid)
                    && let Some(length) =
                        stop.registers.and_then(|raw| usize::try_from(raw.result()).ok())
                {
                    self.groups
                        .entry(group)
                        .and_modify(|group| group.dice.fill(tid, buffer, length));
                }
            }
            (_, _, Doing::Stepping(address)) if cause == Cause::Stepped => {
                self.ran_in_place(tid, address)
            }
            _ => {}
        }
        self.server_of(tid).iter().for_each(|server| server.space().hold(tid, Some(stop.ticks)));
        if let Cause::Exiting(status) = cause {
            self.ended(tid, status);
            if !is_released {
                self.ptrace.release(tid);
            }
            return;
        } else if self.groups[&group].phase == Phase::Leaving {
            return;
        }
        let server = self.server_of(tid).filter(|_| translated_at.is_some());
        match cause {
            // It is tried again by a step, and faults again if the fault was its own.
            Cause::Signal(libc::SIGBUS, Some(Fault { code: libc::BUS_ADRALN, .. }))
                if server.is_some_and(|server| server.space().may_be_unaligned(tid)) =>
            {
                self.go_on(tid);
            }
            Cause::Signal(libc::SIGSEGV, Some(Fault { code: SEGV_PKUERR, address }))
                if server
                    .is_some_and(|server| is_added_code || server.mapped().contains(&address)) =>
            {
                self.give_up(tid, &Reason::ProtectionKeys);
            }
            Cause::Signal(signal, _) if !self.halts_for_signal(tid, signal) => {
                self.deliver(stop, signal);
                if is_storm {
                    self.abandon(tid, &Reason::SignalStorm);
                }
            }
            Cause::Watchpoint(address) => self.halted(tid, HaltCause::Watchpoint(address)),
            Cause::JobControl if !self.halts_suspended(tid) => self.listen(tid),
            Cause::Signal(..) | Cause::JobControl => {}
            _ => self.go_on(tid),
        }
        self.settle(group);
    }

    pub(super) fn listen(&mut self, tid: u32) {
        self.set_doing(tid, Doing::Suspended);
        self.server_of(tid).iter().for_each(|server| server.space().hold(tid, None));
        self.ptrace.resume(tid, Motion::Listen, 0);
    }

    /// The kernel builds the handler's frame from the original registers. The guardian may have seen to that already.
    pub(super) fn deliver(&mut self, stop: &Stopped, signal: i32) {
        let Some(thread) = self.threads.get_mut(&stop.tid) else { return };
        let fault = match stop.cause {
            // A general protection fault has no address.
            Cause::Signal(_, Some(fault)) if fault.code < libc::SI_KERNEL => Some(fault.address),
            _ => None,
        };
        (thread.signal, thread.doing) = (Some((signal, fault)), Doing::AboutToStop);
        self.ptrace.resume(stop.tid, Motion::Pause, signal);
    }

    /// For a thread that has stopped in translated code. Gives whether its signals come too fast.
    fn weighs_storm(&self, stop: &Stopped, registers: &Registers, at: Whereabouts) -> bool {
        let Some(server) = self.server_of(stop.tid) else { return false };
        let (mut space, stack) = (server.space(), registers[RSP]);
        let Some(storm) = space.storm(stop.tid) else { return false };
        match stop.cause {
            _ if at.has_run || stop.is_in_call || registers.restarts() => {
                storm.note_progress(stack)
            }
            Cause::Signal(signal, None) => {
                let (is_from_timer, time_ns) = (stop.is_from_timer, self.last_report_ns);
                return storm.starves(Starving { signal, is_from_timer, stack, time_ns });
            }
            _ => {}
        }
        false
    }
}
