//! Takes all of ours out of an address space, and lets its threads go.

use std::io;

use coreglass_linux::ptrace::{Stop, Tracee};
use coreglass_linux::system::monotonic_ns;
use coreglass_model::order::ordered_set;
use coreglass_model::units::SECOND;

use super::{Duty, Guardian, State, Thread, Want, breakpoints, watchpoints};
use crate::threads::{Abandonment, Motion, Report};

/// A thread that waits on a disk cannot be stopped, and the others wait for it only so long.
const PATIENCE_NS: u64 = SECOND;

impl Guardian {
    pub(super) fn abandon(&mut self, why: Abandonment) {
        if !self.is_leaving {
            self.report(Report::Abandoned(why));
            self.leave_all();
        }
    }

    /// After an error of ours, which may have left a thread stopped without our knowing.
    pub(super) fn fail(&mut self, what: String) {
        if self.is_leaving {
            return;
        }
        self.abandon(Abandonment::Failed(what));
        for tid in Vec::from_iter(self.threads.keys().copied()) {
            let is_held = self
                .threads
                .get(&tid)
                .is_none_or(|thread| matches!(thread.state, State::Held { .. }));
            if !is_held
                && matches!(Tracee(tid).poll_stop(), Ok(None))
                && Tracee(tid).registers().is_ok()
            {
                self.attempt(tid, |this| this.hold(tid, Stop::Interrupted, None));
            }
        }
    }

    /// For SIGTERM. A mere wait is then not worth staying for, but the rest of a transfer is.
    pub(super) fn make_way(&mut self) {
        self.abandon(Abandonment::Signalled);
        for tid in Vec::from_iter(self.threads.keys().copied()) {
            let thread = self.threads.get_mut(&tid).filter(|thread| thread.duty == Duty::Linger);
            if thread
                .and_then(|thread| thread.remainder.as_mut())
                .is_some_and(|remainder| remainder.give_up_waiting())
            {
                self.attempt(tid, |this| this.interrupt(tid, Want::Stop));
            }
        }
    }

    pub(super) fn leave_all(&mut self) {
        self.is_leaving = true;
        Vec::from_iter(self.spaces.keys().copied())
            .into_iter()
            .for_each(|id| self.leave(id, false));
    }

    pub(super) fn leave(&mut self, id: u32, at_once: bool) {
        let Some(space) = self.spaces.get_mut(&id).filter(|space| space.leaving.is_none()) else {
            return;
        };
        space.leaving = Some((monotonic_ns() + PATIENCE_NS, at_once));
        space.watchpoints.clear();
        let tids = Vec::from_iter(space.threads.iter().copied());
        if space.breakpoints.were_ever_set() {
            let open = |&tid: &u32| breakpoints::open_memory(&self.procfs, tid).ok();
            tids.iter().filter_map(open).for_each(|memory| space.breakpoints.lift_all(&memory));
        }
        for tid in &tids {
            let thread = self.threads.get_mut(tid).filter(|thread| thread.duty != Duty::Linger);
            thread.into_iter().for_each(|thread| thread.duty = Duty::Release);
        }
        for tid in tids {
            self.attempt(tid, |this| match this.thread(tid)?.state {
                State::Held { .. } => this.prepare_to_depart(tid),
                State::Dying => this.depart(tid),
                _ => this.interrupt(tid, Want::Stop),
            });
        }
    }

    /// For a thread that is held, and is to be let go.
    pub(super) fn prepare_to_depart(&mut self, tid: u32) -> io::Result<()> {
        let &mut Thread { space, state, .. } = self.thread(tid)?;
        match state {
            State::Held { owed: signal @ 1.., .. } => self.go(tid, Motion::Pause, signal, false)?,
            _ if self.spaces[&space].leaving.is_none() => return self.depart(tid),
            _ => {}
        }
        self.settle(space);
        Ok(())
    }

    /// Lets go of the held threads of a space that is being left, once none has to wait for another.
    ///
    /// What is shared is unmapped first, when no thread is in it: a call that one is about to make might
    /// reach it. And a signal that the process ignores is still queued if it is addressed to a traced
    /// thread, and may then wake one that is no longer ours. So all stop first, and those to which
    /// signals are addressed go first: the process's first thread, and the parents of children.
    pub(super) fn settle(&mut self, id: u32) {
        let Some(space) = self.spaces.get_mut(&id) else { return };
        let Some((until_ns, _)) = space.leaving else { return };
        let is_patient = monotonic_ns() < until_ns;
        let threads = || space.threads.iter().map(|tid| (*tid, &self.threads[tid]));
        let is_in_use = threads().any(|(_, thread)| thread.state.is_translated());
        if is_in_use && is_patient {
            return;
        }
        let is_held = |thread: &Thread| matches!(thread.state, State::Held { owed: 0, .. });
        let is_coming = |thread: &Thread| match thread.state {
            State::Dying | State::Calling { .. } => false,
            _ => is_patient && thread.duty == Duty::Release && !is_held(thread),
        };
        let waiting = ordered_set(
            threads().filter(|(_, thread)| is_coming(thread)).map(|(_, thread)| thread.pid),
        );
        let ready =
            threads().filter(|(_, thread)| is_held(thread) && !waiting.contains(&thread.pid));
        let mut ready = Vec::from_iter(ready.map(|(tid, _)| tid));
        ready.sort_by_cached_key(|&tid| {
            (self.procfs.children(tid).is_empty(), self.threads[&tid].pid != tid)
        });
        if let Some(&first) = ready.first()
            && let Some(share) = space.share.take_if(|_| !is_in_use)
        {
            // If it fails, the mapping stays, unused.
            let _ = share.unmap(&self.procfs, first);
        }
        ready.into_iter().for_each(|tid| self.attempt(tid, |this| this.depart(tid)));
    }

    /// Detaches a stopped thread, unless it has to be seen through the rest of a blocked call.
    pub(super) fn depart(&mut self, tid: u32) -> io::Result<()> {
        let Some(thread) = self.threads.get_mut(&tid) else { return Ok(()) };
        match thread.state {
            State::Held { .. } => {}
            State::Dying => return self.see_off(tid).map(|()| self.forget(tid, Report::Left(tid))),
            _ => return Ok(()),
        }
        let at_once = self.spaces[&thread.space].leaving.is_some_and(|(_, at_once)| at_once);
        if let (State::Held { is_suspended, .. }, Some(remainder), false) =
            (thread.state, &thread.remainder, at_once)
            && !remainder.hand_to_kernel(&self.procfs, Tracee(tid))?
        {
            if std::mem::replace(&mut thread.duty, Duty::Linger) != Duty::Linger {
                self.report(Report::Left(tid));
            }
            return self.go(tid, if is_suspended { Motion::Listen } else { Motion::Run }, 0, false);
        }
        watchpoints::arm(Tracee(tid), &mut thread.armed, Vec::new())?;
        self.note_stray(tid);
        Tracee(tid).detach().map(|()| self.forget(tid, Report::Left(tid)))
    }
}
