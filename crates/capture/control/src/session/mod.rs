//! A process under our control, with any children that are followed: halting and resuming its threads, and keeping their traces.

mod state;

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::BorrowedFd;

use coreglass_linux::signals;
use coreglass_linux::system::{monotonic_ns, wait_readable};
use coreglass_model::order::Order;
use coreglass_model::units::{MILLISECOND, SECOND};
use coreglass_recorder::threads::{Birth, Cause, Report, Watch};
use coreglass_tracer::{Halt, HaltCause};

use crate::debuggee::Debuggee;
use crate::{Engine, Error, Recorder, Traces};

/// A thread that waits on a disk or for the child of its `vfork` cannot be halted.
const PATIENCE_NS: u64 = 10 * SECOND;
/// The kernel's records about a trace wait at most this long.
const LONGEST_WAIT_NS: u64 = 10 * MILLISECOND;
/// Busy threads must not keep a debugger from being served.
const REPORTS_AT_ONCE: usize = 256;

/// How a thread goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Motion {
    /// Until something halts it.
    Run,
    /// For one instruction.
    Step,
}

/// Why there is no process any more.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum End {
    /// With this code.
    Exited(i32),
    /// By this signal.
    Killed(i32),
    /// It runs on untraced, for this reason.
    LetGo(String),
}

impl std::fmt::Display for End {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Exited(code) => write!(out, "the process exited with {code}"),
            Self::Killed(signal) => {
                write!(out, "the process was killed by {}", signals::name(*signal))
            }
            Self::LetGo(reason) => {
                write!(out, "the process was let go and runs on untraced, because {reason}")
            }
        }
    }
}

/// What a debugger must hear of.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// A thread has halted, and so have all others.
    Halted(u32, HaltCause),
    /// The last process is gone.
    Ended(End),
    /// This process is gone, and the threads of the others have halted.
    ProcessEnded(u32, End),
}

/// Dropping it lets the process go.
pub struct Session {
    /// The process that memory and breakpoints are of.
    pub pid: u32,
    /// Signals that are delivered without a halt.
    pub passed_signals: BTreeSet<i32>,
    debuggee: Box<dyn Debuggee>,
    traces: Traces,
    /// How each thread that is not halted was sent on.
    moving: BTreeMap<u32, Motion>,
    /// The same before a pause.
    paused: BTreeMap<u32, Motion>,
    /// Each with a signal that it has halted for, and whether that has been reported.
    halted: BTreeMap<u32, Option<(i32, bool)>>,
    /// Signals that we have sent ourselves.
    sent: Vec<(u32, i32)>,
    is_halting: bool,
    /// Whether new threads run too.
    all_run: bool,
    /// Each with its process.
    breakpoints: BTreeSet<(u32, u64)>,
    watches: Vec<(u32, Watch)>,
    follows_forks: bool,
    /// Forks and watchpoints that the debugger has yet to hear of, each with its thread.
    untold: Vec<(u32, HaltCause)>,
    /// The same of processes that have ended while others go on.
    ended: Vec<(u32, End)>,
    event: Option<(u32, HaltCause)>,
    end: Option<End>,
}

impl Session {
    /// Takes hold of a running process, or of our own child before its `exec`. Its first event says
    /// that it has halted.
    pub fn seize(engine: Engine, pid: u32, is_child: bool) -> Result<Self, Error> {
        let (passed_signals, traces, moving, halted, sent, breakpoints) = Default::default();
        Ok(Self {
            pid,
            passed_signals,
            debuggee: engine.seize(pid, is_child)?,
            traces,
            moving,
            paused: BTreeMap::new(),
            halted,
            sent,
            is_halting: true,
            all_run: false,
            breakpoints,
            watches: Vec::new(),
            follows_forks: false,
            untold: Vec::new(),
            ended: Vec::new(),
            event: None,
            end: None,
        })
    }

    /// In order of id, but for the first thread and its process, which lead.
    pub fn threads(&self) -> Vec<u32> {
        let mut threads = self.debuggee.threads();
        threads.retain(|&tid| !self.is_untold(tid));
        threads.order_by_key(|&tid| (self.process_of(tid) != Some(self.pid), tid != self.pid, tid));
        threads
    }

    /// That of a thread.
    pub fn process_of(&self, tid: u32) -> Option<u32> {
        self.debuggee.process_of(tid)
    }

    /// From now on a process that is forked is debugged too, and its parent halts for that.
    pub fn follow_forks(&mut self) {
        self.follows_forks = true;
        self.debuggee.ptrace().stop_at_forks();
    }

    /// Whether the debugger has yet to hear of the fork that made this thread.
    fn is_untold(&self, tid: u32) -> bool {
        self.untold.iter().any(|&(_, cause)| cause == HaltCause::Fork(tid))
    }

    /// Why there is no process any more, if that is so.
    pub fn end(&self) -> Option<&End> {
        self.end.as_ref()
    }

    /// The traces, and what keeps their buffers. Threads must be halted for any use of that.
    pub fn tracing(&mut self) -> (&mut Traces, &mut dyn Recorder) {
        (&mut self.traces, &mut *self.debuggee)
    }

    /// Sleeps until the process may need us, or one of `also` is readable.
    pub fn wait(&mut self, also: &[BorrowedFd]) {
        let ptrace = self.debuggee.ptrace();
        let descriptors = Vec::from_iter(also.iter().copied().chain(ptrace.descriptor()));
        // It fails only for lack of memory, and then we are merely early.
        let _ = wait_readable(&descriptors, if ptrace.has_reports() { 0 } else { LONGEST_WAIT_NS });
    }

    /// Does all that is due. If there is an event, it halts all threads and gives that.
    pub fn attend(&mut self) -> Option<Event> {
        self.pump();
        if self.event.is_some() || !self.ended.is_empty() {
            self.halt_all();
        }
        if let Some((pid, end)) = self.ended.pop() {
            return Some(Event::ProcessEnded(pid, end));
        } else if let Some(end) = &self.end {
            return Some(Event::Ended(end.clone()));
        }
        let (tid, cause) = self.event.take()?;
        self.untold.retain(|&untold| untold != (tid, cause));
        Some(Event::Halted(tid, cause))
    }

    fn pump(&mut self) {
        for _ in 0..REPORTS_AT_ONCE {
            let Some(report) = self.debuggee.ptrace_mut().next_report() else { break };
            let ending = match &report {
                &Report::Ended(tid, status) => Some((tid, status)),
                Report::Stopped(stop) => match stop.cause {
                    Cause::Exiting(status) => Some((stop.tid, status)),
                    _ => None,
                },
                _ => None,
            };
            ending.into_iter().for_each(|(tid, status)| self.note_end(tid, status));
            let mut forker = None;
            if let Report::Born(Birth { parent, pid, shares_memory: false, .. }) = report
                && self.follows_forks
                && self.debuggee.threads().contains(&parent)
            {
                self.debuggee.follow(pid);
                self.untold.push((parent, HaltCause::Fork(pid)));
                forker = Some(parent);
            }
            self.debuggee.take(report);
            forker.into_iter().for_each(|parent| self.debuggee.halt(parent));
        }
        let (halts, alive) = (self.debuggee.take_halts(), self.debuggee.threads());
        self.traces.follow(&mut *self.debuggee);
        halts.into_iter().for_each(|halt| self.take_halt(halt));
        let stepper = self
            .moving
            .iter()
            .find(|motion| !alive.contains(motion.0) && *motion.1 == Motion::Step)
            .map(|motion| *motion.0);
        self.moving.retain(|tid, _| alive.contains(tid));
        self.halted.retain(|tid, _| alive.contains(tid));
        match alive.first() {
            None => {
                _ = self
                    .end
                    .get_or_insert_with(|| End::LetGo(self.debuggee.reason().unwrap_or_default()))
            }
            // Nothing else would end the wait for a thread that has ended.
            Some(&other)
                if stepper.is_some()
                    || (self.moving.is_empty() && !self.is_halting && !self.all_run) =>
            {
                if !self.ended.is_empty() {
                    return;
                }
                self.event.get_or_insert((other, HaltCause::Asked));
            }
            Some(_) => {}
        }
    }

    /// Before the debuggee hears of it.
    fn note_end(&mut self, tid: u32, status: i32) {
        let (threads, pid) = (self.debuggee.threads(), self.process_of(tid));
        let is_last = threads.iter().filter(|&&other| self.process_of(other) == pid).eq(&[tid]);
        if threads == [tid] {
            self.end.get_or_insert(end_of(status));
            self.pid = pid.unwrap_or(self.pid);
        } else if let Some(pid) = pid.filter(|_| is_last) {
            self.ended.extend((!self.is_untold(tid)).then(|| (pid, end_of(status))));
            self.untold.retain(|&(own, cause)| own != tid && cause != HaltCause::Fork(tid));
        }
    }

    fn take_halt(&mut self, Halt { tid, mut cause }: Halt) {
        let motion = self.moving.remove(&tid);
        match (cause, self.untold.iter().find(|&&(own, _)| own == tid)) {
            (HaltCause::Asked | HaltCause::Stepped, Some(&(_, untold))) => cause = untold,
            (HaltCause::Watchpoint(_), _) => self.untold.push((tid, cause)),
            _ => {}
        }
        match cause {
            HaltCause::Signal(signal) if self.is_passed(tid, signal) => {
                self.send_on(tid, motion.unwrap_or(Motion::Run), signal);
                if self.is_halting {
                    self.debuggee.halt(tid);
                }
                return;
            }
            HaltCause::Asked
                if !self.is_halting
                    && (motion.is_some() || self.all_run)
                    && !self.is_untold(tid) =>
            {
                return self.send_on(tid, motion.unwrap_or(Motion::Run), 0);
            }
            HaltCause::Asked => {}
            HaltCause::Exec => {
                self.breakpoints.retain(|&(pid, _)| pid != tid);
                self.watches.retain(|&(pid, _)| pid != tid);
                self.event = Some((tid, cause));
            }
            // Another breakpoint is met again on resuming, and another signal is kept.
            _ => _ = self.event.get_or_insert((tid, cause)),
        }
        let signal = if let HaltCause::Signal(signal) = cause { Some(signal) } else { None };
        self.halted.insert(tid, signal.map(|signal| (signal, self.event == Some((tid, cause)))));
    }

    fn is_passed(&mut self, tid: u32, signal: i32) -> bool {
        let own = self.sent.iter().position(|&sent| sent == (tid, signal));
        own.map(|index| self.sent.remove(index)).is_some() || self.passed_signals.contains(&signal)
    }

    fn send_on(&mut self, tid: u32, motion: Motion, signal: i32) {
        self.halted.remove(&tid);
        self.moving.insert(tid, motion);
        self.debuggee.resume(tid, motion, signal);
    }

    /// Returns once all threads have halted. An event that comes of it is kept for [`Self::attend`].
    pub fn halt_all(&mut self) {
        self.is_halting = true;
        self.moving.keys().for_each(|&tid| self.debuggee.halt(tid));
        let give_up_ns = monotonic_ns() + PATIENCE_NS;
        loop {
            self.pump();
            let threads = self.debuggee.threads();
            if threads.iter().all(|tid| self.halted.contains_key(tid))
                || monotonic_ns() > give_up_ns
            {
                return self.debuggee.set_running(false);
            }
            self.wait(&[]);
        }
    }

    /// The same, after seizing a running process. A signal that comes meanwhile is no event yet, and
    /// waits for its thread's next run.
    pub fn halt_on_attaching(&mut self) {
        self.halt_all();
        if let Some((tid, HaltCause::Signal(signal))) = self.event {
            self.halted.insert(tid, Some((signal, false)));
            self.event = None;
        }
    }

    /// Halts all threads for a moment, until [`Self::go_on`].
    pub fn pause(&mut self) {
        self.paused = self.moving.clone();
        self.halt_all();
    }

    /// Lets them go on as they were, unless there is an event by now.
    pub fn go_on(&mut self) {
        let (paused, all_run) = (std::mem::take(&mut self.paused), self.all_run);
        if self.event.is_none() {
            self.resume(
                |tid| Some((paused.get(&tid).copied().or(all_run.then_some(Motion::Run))?, 0)),
                all_run,
            );
        }
    }

    /// Sends on each thread that `order` gives a motion and a signal for, and with `all_run` new ones.
    pub fn resume(&mut self, order: impl Fn(u32) -> Option<(Motion, i32)>, all_run: bool) {
        if self.event.is_some() {
            return;
        }
        let known = self.halted.iter().filter(|&(&tid, _)| !self.is_untold(tid));
        let orders =
            Vec::from_iter(known.filter_map(|(&tid, &held)| Some((tid, held, order(tid)?))));
        let is_watched = |at| {
            self.watches
                .iter()
                .any(|(_, watch)| (watch.address..watch.address + watch.length).contains(&at))
        };
        self.untold
            .retain(|&(_, cause)| !matches!(cause, HaltCause::Watchpoint(at) if !is_watched(at)));
        for &(tid, held, (_, signal)) in &orders {
            let is_at_breakpoint = || {
                self.registers(tid).is_ok_and(|registers| {
                    self.breakpoints.contains(&(self.process_of(tid).unwrap_or(0), registers.rip()))
                })
            };
            let untold = self.untold.iter().find(|&&(own, _)| own == tid);
            let cause = match held {
                _ if untold.is_some() => untold.map_or(HaltCause::Asked, |&(_, cause)| cause),
                Some((signal, false)) if self.passed_signals.contains(&signal) => continue,
                Some((signal, false)) => HaltCause::Signal(signal),
                _ if signal == 0 && !self.breakpoints.is_empty() && is_at_breakpoint() => {
                    HaltCause::Breakpoint
                }
                _ => continue,
            };
            self.halted
                .insert(tid, held.map(|(signal, was_told)| (signal, was_told || untold.is_none())));
            self.event = Some((tid, cause));
            // The signals that others were to get wait for their next run.
            orders
                .iter()
                .filter(|thread| thread.0 != tid)
                .for_each(|&(other, _, (_, signal))| self.send(other, signal));
            return;
        }
        (self.is_halting, self.all_run) = (false, all_run);
        self.debuggee.set_running(true);
        for (tid, held, (motion, signal)) in orders {
            let due = held.map_or(0, |(own, was_reported)| if was_reported { signal } else { own });
            if due != signal {
                self.send(tid, signal);
            }
            self.send_on(tid, motion, due);
        }
    }

    fn send(&mut self, tid: u32, signal: i32) {
        if signal != 0
            && signals::send_to_thread(self.process_of(tid).unwrap_or(self.pid), tid, signal)
                .is_ok()
        {
            self.sent.push((tid, signal));
        }
    }

    /// Lets go of one process, which is not the last.
    pub fn detach(&mut self, pid: u32) {
        let threads = Vec::from_iter(
            self.halted.keys().copied().filter(|&tid| self.process_of(tid) == Some(pid)),
        );
        threads.iter().for_each(|&tid| self.withhold_own_signal(tid));
        threads.first().into_iter().for_each(|&tid| self.debuggee.detach(tid));
        self.halted.retain(|tid, _| !threads.contains(tid));
        self.breakpoints.retain(|&(own, _)| own != pid);
    }

    /// The guardian delivers the signals that threads have halted for. Those that came of debugging are not the process's due.
    fn withhold_own_signal(&mut self, tid: u32) {
        if let Some(Some((libc::SIGINT | libc::SIGTRAP, true))) = self.halted.get(&tid) {
            self.debuggee.resume(tid, Motion::Run, 0);
        }
    }

    /// Ends one process, or with `None` all, and waits for that.
    pub fn kill(&mut self, only: Option<u32>) {
        let doomed = |this: &Self| {
            let all = this
                .debuggee
                .threads()
                .into_iter()
                .filter_map(|tid| Some((tid, this.process_of(tid)?)));
            Vec::from_iter(all.filter(|&(_, pid)| only.is_none_or(|only| only == pid)))
        };
        for (tid, pid) in doomed(self) {
            // It fails only if the process has ended.
            let _ = signals::send(pid, libc::SIGKILL);
            self.halted.remove(&tid);
        }
        let give_up_ns = monotonic_ns() + PATIENCE_NS;
        while !doomed(self).is_empty() && monotonic_ns() < give_up_ns {
            self.wait(&[]);
            self.pump();
        }
        self.ended.retain(|&(pid, _)| only.is_some_and(|only| only != pid));
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        Vec::from_iter(self.halted.keys().copied())
            .into_iter()
            .for_each(|tid| self.withhold_own_signal(tid));
    }
}

fn end_of(status: i32) -> End {
    if libc::WIFSIGNALED(status) {
        End::Killed(libc::WTERMSIG(status))
    } else {
        End::Exited(libc::WEXITSTATUS(status))
    }
}
