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

use coreglass_linux::ptrace::{Change, RawRegisters, Tracee, is_restart, next_change};
use coreglass_linux::sleep::Sleep;
use coreglass_linux::system::monotonic_ns;
use coreglass_model::units::{MILLISECOND, SECOND};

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
/// How long a thread that a signal has woken may take to get a CPU.
const WAKING_NS: u64 = 250 * MILLISECOND;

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
        let Some(&first) = tids.first() else { return };
        let parent = self.threads[&first].pid;
        if !self.follows_calls(first) {
            self.stop_threads(tids, &[]);
        }
        self.strays.insert(child, parent);
    }

    /// For a thread that has stopped with a signal.
    pub(super) fn note_signal(&mut self, tid: u32, signal: i32) {
        let (now_ns, space) = (monotonic_ns(), self.threads[&tid].space);
        if self.spaces[&space].threads.len() == 1 || !self.has_taken_ignored_signal(tid) {
            return;
        }
        let is_unforeseen = signal != libc::SIGCHLD && RawRegisters::KEEP_CALLS;
        if is_unforeseen && !self.follows_calls(tid) {
            self.stop_threads(Vec::from_iter(self.siblings(tid)), &[]);
        }
        self.spaces.entry(space).and_modify(|space| {
            space.ignored_signal_ns = now_ns;
            if is_unforeseen {
                space.wary_until_ns = now_ns + WARINESS_NS;
            }
        });
    }

    /// Whether a thread is stopped with a signal that is ignored, and that may have woken another.
    fn has_taken_ignored_signal(&self, tid: u32) -> bool {
        // SIGPIPE, and what `tgkill` sends, can be taken only by the thread that they wake.
        Tracee(tid).signal_details().is_ok_and(|details| {
            ![libc::SIGTRAP, libc::SIGPIPE].contains(&details.signal())
                && details.code() != libc::SI_TKILL
                && self.procfs.ignores(tid, details.signal())
        })
    }

    fn siblings(&self, tid: u32) -> impl Iterator<Item = u32> {
        self.spaces[&self.threads[&tid].space]
            .threads
            .iter()
            .copied()
            .filter(move |&other| other != tid)
    }

    /// For a thread that has stopped at the end of a call: whether a stop or a signal may have cut that.
    /// A signal is looked for in the order in which it moves: pending, taken, and passed on.
    pub(super) fn was_disturbed(&self, tid: u32) -> bool {
        let Thread { want, stops, sampled_at, entered_ns, space, .. } = self.threads[&tid];
        let since_ns = entered_ns.unwrap_or(0).max(monotonic_ns().saturating_sub(WAKING_NS));
        want != Want::Nothing
            || sampled_at.is_some_and(|sampled_at| sampled_at + 1 >= stops)
            || self.procfs.has_deliverable_signal(tid)
            || self.siblings(tid).any(|other| self.has_taken_ignored_signal(other))
            || self.spaces[&space].ignored_signal_ns > since_ns
    }

    /// Whether a thread stops at each system call.
    pub(super) fn follows_calls(&self, tid: u32) -> bool {
        let Thread { pid, space, .. } = self.threads[&tid];
        self.spaces[&space].wary_until_ns > monotonic_ns()
            || self.strays.values().any(|&parent| parent == pid)
    }

    /// Forgets those that are gone, once their SIGCHLD has been taken.
    pub(super) fn check_strays(&mut self) {
        self.strays.retain(|&child, &mut parent| {
            self.procfs.stat(child).is_some_and(|stat| stat.state != 'Z')
                || self.procfs.has_signal(parent, "ShdPnd", libc::SIGCHLD)
        });
    }

    /// At either end of a call that is followed. One that may have been cut short is mended at
    /// the stop that is asked for here.
    pub(super) fn look_at_call(&mut self, tid: u32) -> io::Result<()> {
        let (pid, Some(mut registers)) = (self.thread(tid)?.pid, Tracee(tid).registers()?) else {
            return Ok(());
        };
        let is_cut = |call| {
            registers.result() == -libc::EINTR as i64
                || Remainder::of(&self.procfs, (pid, tid), call, &registers, monotonic_ns).is_some()
        };
        // The kernel has this for the result until the call gives one.
        if registers.result() == -libc::ENOSYS as i64 {
            self.thread(tid)?.entered_ns = Some(monotonic_ns());
            return Ok(());
        }
        let looks_cut = registers.call().is_some_and(is_cut);
        if looks_cut && self.was_disturbed(tid) {
            self.thread(tid)?.want = Want::Stop;
        } else if !is_restart(registers.result()) {
            self.thread(tid)?.entered_ns = None;
            // A stop that comes before it has left the kernel must not take the call for cut.
            if looks_cut {
                registers.forget_call();
                Tracee(tid).set_registers(registers)?;
            }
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
