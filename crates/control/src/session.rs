//! One process under our control: halting and resuming its threads, and keeping their traces.
//!
//! Every method must be called from the thread that made the session, as ptrace demands.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::BorrowedFd;

use coreglass_linux::launch::{Change, next_own_change};
use coreglass_linux::ptrace::{Stop, Tracee};
use coreglass_linux::signals;
use coreglass_linux::system::{monotonic_ns, wait_readable};
use coreglass_model::units::{MILLISECOND, SECOND};
use coreglass_tracer::{Halt, HaltCause, Registers};

use crate::debuggee::Debuggee;
use crate::{Engine, Error, Recorder, Traces};

/// A thread that waits on a disk or for the child of its `vfork` cannot be halted.
const PATIENCE_NS: u64 = 10 * SECOND;
/// Nothing need tell us of a stop, so we look for one: soon at first, and then ever less often.
const PAUSES_NS: (u64, u64) = (20_000, 10 * MILLISECOND);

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
    /// The process is gone.
    Ended(End),
}

/// Dropping it lets the process go.
pub struct Session {
    /// The process.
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
    breakpoints: BTreeSet<u64>,
    event: Option<(u32, HaltCause)>,
    end: Option<End>,
    pause_ns: u64,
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
            event: None,
            end: None,
            pause_ns: PAUSES_NS.0,
        })
    }

    /// In order of id, but for the first thread, which leads.
    pub fn threads(&self) -> Vec<u32> {
        let mut threads = self.debuggee.threads();
        threads.sort_by_key(|&tid| (tid != self.pid, tid));
        threads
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
        let descriptors = Vec::from_iter(also.iter().copied().chain(self.debuggee.descriptor()));
        // It fails only for lack of memory, and then we are merely early.
        let _ = wait_readable(&descriptors, self.pause_ns);
        self.pause_ns = (self.pause_ns * 2).min(PAUSES_NS.1);
    }

    /// Does all that is due. If there is an event, it halts all threads and gives that.
    pub fn attend(&mut self) -> Option<Event> {
        self.pump();
        if self.event.is_some() {
            self.halt_all();
        }
        self.end
            .clone()
            .map(Event::Ended)
            .or_else(|| self.event.take().map(|(tid, cause)| Event::Halted(tid, cause)))
    }

    fn pump(&mut self) {
        for (tid, change) in Vec::from_iter(std::iter::from_fn(next_own_change)) {
            let was_own = self.debuggee.threads().contains(&tid);
            let ending = match change {
                Change::Ended(exit) => {
                    Some(exit.signal.map_or(End::Exited(exit.code.unwrap_or(0)), End::Killed))
                }
                Change::Stopped(Stop::Exiting) => {
                    Tracee(tid).event_message().ok().map(|it| end_of(it as i32))
                }
                Change::Stopped(_) => None,
            };
            self.debuggee.changed(tid, change);
            if was_own && self.debuggee.threads().is_empty() {
                self.end = self.end.take().or(ending);
            }
            self.pause_ns = PAUSES_NS.0;
        }
        let (halts, alive) = (self.debuggee.poll(), self.debuggee.threads());
        self.traces.follow(&mut *self.debuggee);
        halts.into_iter().for_each(|halt| self.take_halt(halt));
        let stepper = self
            .moving
            .iter()
            .find(|it| !alive.contains(it.0) && *it.1 == Motion::Step)
            .map(|it| *it.0);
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
                self.event.get_or_insert((other, HaltCause::Asked));
            }
            Some(_) => {}
        }
    }

    fn take_halt(&mut self, Halt { tid, cause }: Halt) {
        let motion = self.moving.remove(&tid);
        match cause {
            HaltCause::Signal(signal) if self.is_passed(tid, signal) => {
                self.send_on(tid, motion.unwrap_or(Motion::Run), signal);
                if self.is_halting {
                    self.debuggee.halt(tid);
                }
                return;
            }
            HaltCause::Asked if !self.is_halting && (motion.is_some() || self.all_run) => {
                return self.send_on(tid, motion.unwrap_or(Motion::Run), 0);
            }
            HaltCause::Asked => {}
            HaltCause::Exec => {
                (self.breakpoints, self.event) = (BTreeSet::new(), Some((tid, cause)))
            }
            // Another breakpoint is met again on resuming, and another signal is kept.
            _ => _ = self.event.get_or_insert((tid, cause)),
        }
        let signal = if let HaltCause::Signal(signal) = cause { Some(signal) } else { None };
        self.halted.insert(tid, signal.map(|signal| (signal, self.event == Some((tid, cause)))));
    }

    fn is_passed(&mut self, tid: u32, signal: i32) -> bool {
        let own = self.sent.iter().position(|&it| it == (tid, signal));
        own.map(|index| self.sent.remove(index)).is_some() || self.passed_signals.contains(&signal)
    }

    fn send_on(&mut self, tid: u32, motion: Motion, signal: i32) {
        self.halted.remove(&tid);
        self.moving.insert(tid, motion);
        self.debuggee.resume(tid, motion, signal);
    }

    /// Returns once all threads have halted. An event that comes of it is kept for [`Self::attend`].
    pub fn halt_all(&mut self) {
        (self.is_halting, self.pause_ns) = (true, PAUSES_NS.0);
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
        let orders = Vec::from_iter(
            self.halted.iter().filter_map(|(&tid, &held)| Some((tid, held, order(tid)?))),
        );
        for &(tid, held, (_, signal)) in &orders {
            let is_at_breakpoint =
                || self.registers(tid).is_ok_and(|it| self.breakpoints.contains(&it.rip()));
            let cause = match held {
                Some((signal, false)) => HaltCause::Signal(signal),
                _ if signal == 0 && !self.breakpoints.is_empty() && is_at_breakpoint() => {
                    HaltCause::Breakpoint
                }
                _ => continue,
            };
            self.halted.insert(tid, held.map(|(signal, _)| (signal, true)));
            self.event = Some((tid, cause));
            // The signals that others were to get wait for their next run.
            orders
                .iter()
                .filter(|it| it.0 != tid)
                .for_each(|&(other, _, (_, signal))| self.send(other, signal));
            return;
        }
        (self.is_halting, self.all_run, self.pause_ns) = (false, all_run, PAUSES_NS.0);
        self.debuggee.set_running(true);
        for (tid, held, (motion, signal)) in orders {
            if held.is_none() {
                self.send(tid, signal);
            }
            self.send_on(tid, motion, held.map_or(0, |_| signal));
        }
    }

    fn send(&mut self, tid: u32, signal: i32) {
        if signal != 0 && signals::send_to_thread(self.pid, tid, signal).is_ok() {
            self.sent.push((tid, signal));
        }
    }

    /// A halted thread's registers.
    pub fn registers(&self, tid: u32) -> io::Result<Registers> {
        let registers = self.tracee(tid)?.registers()?;
        registers.map(Registers).ok_or_else(|| io::Error::other("the thread runs 32-bit code"))
    }

    /// A halted thread, for its registers.
    pub fn tracee(&self, tid: u32) -> io::Result<Tracee> {
        self.halted
            .get(&tid)
            .map(|_| Tracee(tid))
            .ok_or_else(|| io::Error::other("no such thread is halted"))
    }

    fn any_halted(&self) -> u32 {
        self.halted.keys().next().copied().unwrap_or(self.pid)
    }

    /// As much as can be read, without breakpoints in it.
    pub fn read_memory(&self, address: u64, length: usize) -> Vec<u8> {
        self.debuggee.read_memory(self.any_halted(), address, length)
    }

    /// Code may be written too.
    pub fn write_memory(&mut self, address: u64, bytes: &[u8]) -> io::Result<()> {
        self.debuggee.write_memory(self.any_halted(), address, bytes)
    }

    /// Sets or clears a breakpoint for all threads.
    pub fn set_breakpoint(&mut self, address: u64, set: bool) -> io::Result<()> {
        if set && self.read_memory(address, 1).is_empty() {
            return Err(io::Error::from_raw_os_error(libc::EFAULT));
        }
        let outcome = self.debuggee.set_breakpoint(self.any_halted(), address, set);
        _ = if set && outcome.is_ok() {
            self.breakpoints.insert(address)
        } else {
            self.breakpoints.remove(&address)
        };
        outcome
    }

    /// Ends the process, and waits for that.
    pub fn kill(&mut self) {
        if self.end.is_none() && signals::send(self.pid, libc::SIGKILL).is_ok() {
            self.halted.clear();
            self.finish();
        }
    }

    fn finish(&mut self) {
        let give_up_ns = monotonic_ns() + PATIENCE_NS;
        while !self.debuggee.is_idle() && monotonic_ns() < give_up_ns {
            self.wait(&[]);
            self.pump();
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.passed_signals = (1..=64).collect();
        if self.end.is_none() {
            self.halt_all();
            self.breakpoints
                .clone()
                .into_iter()
                .for_each(|address| drop(self.set_breakpoint(address, false)));
            // A signal that a thread has halted for is the process's due, unless it came of debugging.
            for (tid, held) in self.halted.clone() {
                if let Some((signal, was_reported)) = held {
                    let is_due = !was_reported || ![libc::SIGINT, libc::SIGTRAP].contains(&signal);
                    self.send_on(tid, Motion::Run, if is_due { signal } else { 0 });
                }
            }
        }
        self.debuggee.leave();
        self.finish();
    }
}

fn end_of(status: i32) -> End {
    if libc::WIFSIGNALED(status) {
        End::Killed(libc::WTERMSIG(status))
    } else {
        End::Exited(libc::WEXITSTATUS(status))
    }
}
