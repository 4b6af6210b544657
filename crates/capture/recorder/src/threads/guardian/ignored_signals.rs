//! Keeps a signal that a process ignores from cutting short the calls of its threads.
//!
//! The kernel drops such a signal, but not for a traced process. It wakes one thread, and if another
//! takes the signal first, the woken one leaves its call without a stop at which we could mend that.
//!
//! Most are SIGCHLD. A parent is told of a traced child's end only when we reap the child. So such a
//! child stays traced to its end, and its parent's threads are made to stop before it is reaped.
//! A *stray* is a child that is not traced: one from before attaching, or one that a debugger has let
//! go. It may end at any time, so while it lives its parent's threads stop at each system call instead.
//!
//! Other signals cannot be foreseen. After one, the threads stop at each system call for a while.

use std::collections::BTreeSet;
use std::io;

use coreglass_linux::ptrace::{Change, Tracee, next_change};
use coreglass_linux::sleep::Sleep;
use coreglass_linux::system::monotonic_ns;
use coreglass_model::units::SECOND;

use super::{Guardian, State, Thread, Want};
use crate::threads::blocked::Remainder;

/// The kernel repeats these rightly by itself.
const UNHARMED: [i64; 6] = [
    libc::SYS_futex,
    libc::SYS_ppoll,
    libc::SYS_pselect6,
    libc::SYS_clock_nanosleep,
    libc::SYS_wait4,
    libc::SYS_waitid,
];
/// A stop of ours would end a socket's lingering, or start a driver's timeout afresh.
const FRAGILE: [i64; 2] = [libc::SYS_close, libc::SYS_ioctl];
/// How long after an ignored signal more are expected.
const WARINESS_NS: u64 = 2 * SECOND;

impl Guardian {
    /// Lets go of a thread that is in its last stop.
    pub(super) fn see_off(&self, tid: u32) -> io::Result<()> {
        let is_first = self.threads.get(&tid).is_some_and(|thread| thread.pid == tid);
        match is_first && !self.is_leaving && !self.exposed_by_end_of(tid).is_empty() {
            true => Tracee(tid).resume(0),
            false => Tracee(tid).detach(),
        }
    }

    /// All that `wait` has to tell. No thread is resumed meanwhile, or busy ones could keep us here for ever.
    pub(super) fn fetch_changes(&mut self) -> Vec<(u32, Change)> {
        let mut exposed = BTreeSet::new();
        let mut before_reaping = |child| {
            let tids = self.exposed_by_end_of(child);
            exposed.extend(&tids);
            self.stop_threads(tids, &UNHARMED);
        };
        let changes = Vec::from_iter(std::iter::from_fn(|| next_change(&mut before_reaping)));
        // One that was left asleep may have gone on into another call before the signal came.
        self.stop_threads(exposed, &UNHARMED);
        changes
    }

    /// For a thread that is not traced, or is about to be let go.
    pub(super) fn note_stray(&mut self, child: u32) {
        let tids = if self.is_leaving { Vec::new() } else { self.exposed_by_end_of(child) };
        let Some(parent) = tids.first().map(|tid| self.threads[tid].pid) else { return };
        if !self.follows_calls(parent) {
            self.stop_threads(tids, &[]);
        }
        self.strays.insert(child, parent);
    }

    /// For a thread that has stopped with a signal.
    pub(super) fn note_signal(&mut self, tid: u32, signal: i32) -> io::Result<()> {
        let &mut Thread { pid, space, .. } = self.thread(tid)?;
        let threads = &self.spaces[&space].threads;
        // SIGPIPE, and what `tgkill` sends, can be taken only by the thread that they wake.
        if threads.len() == 1
            || [libc::SIGCHLD, libc::SIGPIPE].contains(&signal)
            || Tracee(tid).signal_details()?.code() == libc::SI_TKILL
            || !self.procfs.ignores(tid, signal)
        {
            return Ok(());
        }
        if !self.follows_calls(pid) {
            let others = Vec::from_iter(threads.iter().copied().filter(|&other| other != tid));
            self.stop_threads(others, &[]);
        }
        self.wary_until_ns.insert(pid, monotonic_ns() + WARINESS_NS);
        Ok(())
    }

    /// Whether a process's threads stop at each system call.
    pub(super) fn follows_calls(&self, pid: u32) -> bool {
        self.wary_until_ns.contains_key(&pid) || self.strays.values().any(|&parent| parent == pid)
    }

    /// Forgets signals that are long past, and strays that are gone once their SIGCHLD has been taken.
    pub(super) fn review_signals(&mut self, now_ns: u64) {
        self.wary_until_ns.retain(|_, &mut until_ns| until_ns > now_ns);
        self.strays.retain(|&child, &mut parent| {
            self.procfs.stat(child).is_some_and(|stat| stat.state != 'Z')
                || self.procfs.has_signal(parent, "ShdPnd", libc::SIGCHLD)
        });
    }

    /// At either end of a call that is followed. One that may have been cut short is mended at
    /// the stop that is asked for here.
    pub(super) fn look_at_call(&mut self, tid: u32) -> io::Result<()> {
        let (pid, Some(registers)) = (self.thread(tid)?.pid, Tracee(tid).registers()?) else {
            return Ok(());
        };
        let is_cut = |call| {
            registers.result() == -libc::EINTR as i64
                || Remainder::of(&self.procfs, (pid, tid), call, &registers, monotonic_ns).is_some()
        };
        if registers.call().is_some_and(is_cut) {
            self.thread(tid)?.want = Want::Stop;
        }
        Ok(())
    }

    /// But for those that sleep in a fragile call, or in one of the `others`.
    fn stop_threads(&mut self, tids: impl IntoIterator<Item = u32>, others: &[i64]) {
        for tid in tids {
            let is_left_alone = |call| FRAGILE.contains(&call) || others.contains(&call);
            if let Some(thread) = self.threads.get_mut(&tid)
                && matches!(thread.state, State::Running | State::Translated)
                && thread.want != Want::Stop
                && !self.procfs.blocking_call(tid).is_some_and(is_left_alone)
            {
                thread.sleep = Sleep::of(&self.procfs, tid).or(thread.sleep);
                self.attempt(tid, |this| this.interrupt(tid, Want::Stop));
            }
        }
    }

    /// The threads of a process's parent, if there are several and they do not handle SIGCHLD.
    fn exposed_by_end_of(&self, child: u32) -> Vec<u32> {
        let parent = self.procfs.status_number(child, "PPid");
        let threads = self.threads.iter().filter(|(_, thread)| Some(thread.pid) == parent);
        let tids = Vec::from_iter(threads.map(|(&tid, _)| tid));
        let is_exposed = tids.len() > 1
            && self.procfs.status_number(child, "Tgid") == Some(child)
            && !self.procfs.has_signal(tids[0], "SigCgt", libc::SIGCHLD);
        if is_exposed { tids } else { Vec::new() }
    }
}
