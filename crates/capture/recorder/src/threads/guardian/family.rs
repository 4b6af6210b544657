//! Threads coming and going: seizing, `clone`, `exec` and exit.

use std::collections::BTreeSet;
use std::io;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use coreglass_linux::memory;
use coreglass_linux::offshoot::with_helper;
use coreglass_linux::procfs::Procfs;
use coreglass_linux::ptrace::{RawRegisters, SystemCall, Tracee};
use coreglass_linux::sleep::Sleep;
use coreglass_linux::system::monotonic_ns;
use coreglass_model::order::ordered_set;
use coreglass_model::units::SECOND;

use super::{Duty, Guardian, Space, State, Thread, Want, breakpoints, gone};
use crate::threads::{Birth, Interest, Report};

/// A new thread whose parent has said nothing for this long has lost its parent.
const ORPHAN_AGE_NS: u64 = SECOND;
const REAPING_INTERVAL: Duration = Duration::from_millis(5);
/// x86-64's number for it. AArch64 has none.
const VFORK: i64 = 58;

/// Seizes every thread of a process that runs user code, beside those that are `seized` already.
fn seize_all(procfs: &Procfs, pid: u32, mut seized: BTreeSet<u32>) -> io::Result<BTreeSet<u32>> {
    let (done, working) = mpsc::channel::<()>();
    // Seizing waits for a thread that is in `exec`, which waits until we have reaped the others.
    let reap = move || {
        while working.recv_timeout(REAPING_INTERVAL) == Err(RecvTimeoutError::Timeout) {
            let others = procfs.threads(pid).into_iter().filter(|&tid| tid != pid);
            others.for_each(|tid| Tracee(tid).reap());
        }
    };
    with_helper(reap, || {
        // A thread that is not seized yet may start others. Those of seized ones are ours already.
        let (mut found_more, mut refusal) = (true, gone());
        while std::mem::take(&mut found_more) {
            let runs_code = |&tid: &u32| procfs.stat(tid).is_some_and(|stat| !stat.is_worker);
            for tid in procfs.threads(pid).into_iter().filter(runs_code) {
                match Tracee(tid).seize() {
                    Ok(()) => found_more |= seized.insert(tid) || tid == pid,
                    Err(error) => refusal = error,
                }
            }
        }
        drop(done);
        if seized.is_empty() { Err(refusal) } else { Ok(seized) }
    })?
}

/// The flags of the call by which a thread has just made another.
fn clone_flags(tid: u32, SystemCall { number, arguments: [first, ..] }: SystemCall) -> u64 {
    match number {
        libc::SYS_clone => first,
        libc::SYS_clone3 => memory::read(tid, first, 8).try_into().map_or(0, u64::from_ne_bytes),
        VFORK if RawRegisters::KEEP_CALLS => (libc::CLONE_VM | libc::CLONE_VFORK) as u64,
        _ => 0,
    }
}

impl Guardian {
    pub(super) fn seize(&mut self, pid: u32, interest: Interest) -> io::Result<Vec<u32>> {
        if self.is_leaving {
            return Err(gone());
        }
        let known = self.threads.iter().filter(|(_, thread)| thread.pid == pid);
        let known = ordered_set(known.map(|(&tid, _)| tid));
        let space = known.first().map(|tid| self.threads[tid].space);
        let mut seized = seize_all(&self.procfs, pid, known)?;
        let space = space.unwrap_or_else(|| self.new_space());
        let duty = match interest {
            Interest::Stops => Duty::Report,
            Interest::StopsAfterExec => Duty::ReportAfterExec,
            Interest::Samples => Duty::Pass,
        };
        // Before any is stopped, so that none waits for this.
        let sleeps = Vec::from_iter(seized.iter().map(|&tid| Sleep::of(&self.procfs, tid)));
        let mut sleeps = sleeps.into_iter();
        seized.retain(|&tid| {
            let sleep = sleeps.next().flatten();
            if duty == Duty::Report && Tracee(tid).interrupt().is_err() {
                return false;
            } else if !self.threads.contains_key(&tid) {
                self.add(tid, pid, space, duty);
            }
            let want = if duty == Duty::Report { Want::Stop } else { Want::Nothing };
            self.threads.entry(tid).and_modify(|thread| {
                (thread.duty, thread.want, thread.sleep, thread.stops) = (duty, want, sleep, 0);
            });
            true
        });
        self.spaces.retain(|_, space| !space.threads.is_empty());
        let children = Vec::from_iter(seized.iter().flat_map(|&tid| self.procfs.children(tid)));
        children.into_iter().for_each(|child| self.note_stray(child));
        if seized.is_empty() { Err(gone()) } else { Ok(seized.into_iter().collect()) }
    }

    fn new_space(&mut self) -> u32 {
        self.serial += 1;
        self.spaces.insert(self.serial as u32, Space::default());
        self.serial as u32
    }

    /// The thread is about to stop.
    fn add(&mut self, tid: u32, pid: u32, space: u32, duty: Duty) {
        self.spaces.entry(space).or_default().threads.insert(tid);
        let (remainder, sleep, faulted_at, stops, sampled_at, entered_ns) = Default::default();
        let (state, want) = (State::Running, Want::Stop);
        let thread = Thread {
            pid,
            space,
            state,
            duty,
            want,
            remainder,
            sleep,
            faulted_at,
            stops,
            sampled_at,
            interpreter: None,
            armed: Vec::new(),
            delivery: None,
            entered_ns,
        };
        self.threads.insert(tid, thread);
    }

    /// Thread `parent` has made another.
    pub(super) fn spawned(&mut self, parent: u32) -> io::Result<()> {
        let tid = Tracee(parent).event_message()?;
        let call = Tracee(parent).registers()?.and_then(|registers| registers.call());
        let flags = call.map_or(0, |call| clone_flags(parent, call));
        let has = |flag: i32| flags & flag as u64 != 0;
        let &mut Thread { pid, space, duty, state, .. } = self.thread(parent)?;
        // The calls of 32-bit code are not known.
        let is_sibling = has(libc::CLONE_THREAD)
            || (call.is_none() && self.procfs.status_number(tid, "Tgid") == Some(pid));
        let shares_memory = is_sibling || has(libc::CLONE_VM);
        let inherited = &self.spaces[&space].breakpoints;
        if !shares_memory && inherited.were_ever_set() {
            // It fails only if the child has been killed.
            let _ =
                breakpoints::open_memory(&self.procfs, tid).map(|memory| inherited.wipe(&memory));
        }
        let pid = if is_sibling { pid } else { tid };
        let space = if shares_memory { space } else { self.new_space() };
        self.add(tid, pid, space, duty);
        if state.is_translated() {
            self.thread(tid)?.state = State::Translated;
        }
        if self.stops_at_forks && !shares_memory && duty == Duty::Report {
            self.thread(parent)?.want = Want::Stop;
        }
        let borrows = shares_memory && has(libc::CLONE_VFORK);
        let time_ns = monotonic_ns();
        self.report(Report::Born(Birth { parent, tid, pid, shares_memory, borrows, time_ns }));
        self.flush();
        if let Some((stop, _)) = self.unclaimed.remove(&tid) {
            self.attempt(tid, |this| this.stopped(tid, stop));
        }
        Ok(())
    }

    /// A thread has replaced its program, and now has its process's id.
    pub(super) fn replaced_program(&mut self, pid: u32) -> io::Result<()> {
        let former = Tracee(pid).event_message()?;
        let thread = self.threads.get(&former).or(self.threads.get(&pid));
        let duty = thread.map_or(Duty::Release, |thread| thread.duty);
        self.remove(former);
        self.remove(pid);
        let space = self.new_space();
        self.add(pid, pid, space, if duty == Duty::ReportAfterExec { Duty::Report } else { duty });
        self.report(Report::Replaced { pid, former, time_ns: monotonic_ns() });
        self.flush();
        // It is still inside the call, which would overwrite any change to its registers.
        let in_call = State::InCall(SystemCall::new(libc::SYS_execve, &[]));
        self.carry_on(pid, if RawRegisters::KEEP_CALLS { State::Running } else { in_call }, 0)
    }

    /// Forgets a thread, and says so unless the owner is done with it.
    pub(super) fn forget(&mut self, tid: u32, report: Report) {
        self.report_delivery(tid);
        if self.threads.get(&tid).is_some_and(|thread| thread.duty != Duty::Linger) {
            self.report(report);
        }
        self.remove(tid);
    }

    fn remove(&mut self, tid: u32) {
        let Some(Thread { space: id, .. }) = self.threads.remove(&tid) else { return };
        let Some(space) = self.spaces.get_mut(&id) else { return };
        space.threads.remove(&tid);
        if space.threads.is_empty() {
            self.spaces.remove(&id);
        } else {
            self.settle(id);
        }
    }

    /// Deals with the threads that `wait` will never tell of.
    pub(super) fn check_threads(&mut self, now_ns: u64) {
        let is_old =
            |_: &u32, &mut (_, since_ns): &mut _| monotonic_ns() > since_ns + ORPHAN_AGE_NS;
        for (tid, _) in Vec::from_iter(self.unclaimed.extract_if(.., is_old)) {
            self.attempt(tid, |_| Tracee(tid).detach());
        }
        // The end of a process's first thread is held back until the others have ended. A new thread
        // may have ended before its parent told of it.
        let is_dead = |&(&tid, thread): &(&u32, &Thread)| {
            (thread.want == Want::Stop || thread.state == State::Dying)
                && self.procfs.stat(tid).is_none_or(|stat| {
                    "ZX".contains(stat.state)
                        && self.procfs.threads(tid).len() > 1
                        && tid == thread.pid
                })
        };
        for tid in Vec::from_iter(self.threads.iter().filter(is_dead).map(|(&tid, _)| tid)) {
            self.forget(tid, Report::Left(tid));
        }
        let is_overdue =
            |space: &Space| space.leaving.is_some_and(|(until_ns, _)| until_ns <= now_ns);
        let overdue = self.spaces.iter().filter(|(_, space)| is_overdue(space));
        Vec::from_iter(overdue.map(|(&id, _)| id)).into_iter().for_each(|id| self.settle(id));
    }
}
