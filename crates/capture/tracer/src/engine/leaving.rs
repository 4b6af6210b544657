//! Gets all threads of a process out of translated code, to empty its cache or to let it go.

use coreglass_model::caveat::Caveat;
use coreglass_recorder::threads::Abandonment;

use super::{Doing, Engine, Phase};
use crate::Reason;

/// More would only say the same of other processes.
const MOST_ANNOUNCED: usize = 16;

impl Engine {
    /// Starts to let all threads go. Keep calling [`Self::poll`] until [`Self::is_idle`].
    pub fn leave(&mut self) {
        if !std::mem::replace(&mut self.leaving, true) {
            self.groups.values_mut().for_each(|group| group.phase = Phase::Leaving);
            self.ptrace.remote.leave_all();
        }
    }

    /// The guardian is letting all threads go, or can do nothing for them any more.
    pub(super) fn abandoned(&mut self, why: Abandonment) {
        if !self.leaving {
            let (at_ns, cause) = (self.shared.output.now_ns(), why.to_string());
            self.abandonment = Some(Caveat::Abandoned { at_ns, cause });
        }
        self.first_reason.get_or_insert(Reason::Abandoned(why.to_string()));
        self.leave();
        if why == Abandonment::Killed {
            self.disown();
        }
    }

    /// Ends the traces of threads that may still be in translated code. Each goes on in its original
    /// code when it finds nobody at the gate.
    pub(super) fn disown(&mut self) {
        for group in std::mem::take(&mut self.groups).into_values() {
            group.server.iter().for_each(|server| server.space().disown());
        }
        self.threads.clear();
    }

    /// Lets go of the process of a thread that is stopped.
    pub(super) fn give_up(&mut self, tid: u32, reason: &Reason) {
        if self.threads[&tid].borrows {
            // It is about to run another program, and its parent can still be traced.
            self.announce(tid, reason);
            self.set_doing(tid, Doing::AboutToStop);
            self.ptrace.release(tid);
        } else {
            self.abandon(tid, reason);
        }
    }

    /// Lets go of the process of any thread.
    pub(super) fn abandon(&mut self, tid: u32, reason: &Reason) {
        let id = self.threads[&tid].group;
        if self.groups[&id].phase != Phase::Leaving {
            self.announce(tid, reason);
            self.groups.entry(id).and_modify(|group| group.phase = Phase::Leaving);
            // Its own tracer cannot attach while we see a blocked call to its end.
            self.ptrace.leave(tid, *reason == Reason::Ptrace);
        }
    }

    fn announce(&mut self, tid: u32, reason: &Reason) {
        log::info!("letting go of thread {tid}: {reason}");
        let (pid, procfs) = (self.threads[&tid].pid, &self.shared.procfs);
        // Nothing need be said of a thread that has failed only by being killed.
        if matches!(reason, Reason::NoArena(_)) && procfs.is_dying(tid) {
            return;
        }
        self.first_reason.get_or_insert_with(|| reason.clone());
        let name = procfs.stat(pid).map(|stat| stat.name).unwrap_or_default();
        if self.announced.len() < MOST_ANNOUNCED
            && self.announced.insert((name.clone(), reason.clone()))
        {
            let (from_ns, cause) = (Some(self.shared.output.now_ns()), reason.to_string());
            self.shared.output.write(Caveat::Untraced { name: Some(name), pid, from_ns, cause });
        }
    }

    /// Stops all threads of a group, so that its cache can be emptied.
    pub(super) fn gather(&mut self, id: u32) {
        let Some(group) = self.groups.get_mut(&id) else { return };
        group.phase = Phase::Clearing;
        let is_inside = |tid: &&u32| matches!(self.threads[tid].doing, Doing::Translated);
        group.threads.iter().filter(is_inside).for_each(|&tid| self.ptrace.remote.interrupt(tid));
        self.settle(id);
    }

    /// Empties the cache of a group that is being gathered, if no thread is left in it.
    pub(super) fn settle(&mut self, id: u32) {
        let Some(group) = self.groups.get_mut(&id).filter(|group| group.phase == Phase::Clearing)
        else {
            return;
        };
        let doing = |tid: &u32| self.threads[tid].doing;
        if !group.threads.iter().any(|tid| matches!(doing(tid), Doing::Translated)) {
            group.server.iter().for_each(|server| server.space().start_afresh());
            group.phase = Phase::Tracing;
            let waiting = group.threads.iter().filter(|tid| matches!(doing(tid), Doing::Stopped));
            Vec::from_iter(waiting.copied()).into_iter().for_each(|tid| self.go_on(tid));
        }
    }
}
