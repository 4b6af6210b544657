//! One process under our control: halting and resuming its threads, and keeping their traces.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::BorrowedFd;

use coreglass_linux::signals;
use coreglass_linux::system::{monotonic_ns, wait_readable};
use coreglass_model::order::Order;
use coreglass_model::units::{MILLISECOND, SECOND};
use coreglass_recorder::threads::{Cause, Report};
use coreglass_tracer::{Halt, HaltCause, Registers};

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
        })
    }

    /// In order of id, but for the first thread, which leads.
    pub fn threads(&self) -> Vec<u32> {
        let mut threads = self.debuggee.threads();
        threads.order_by_key(|&tid| (tid != self.pid, tid));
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
        let ptrace = self.debuggee.ptrace();
        let descriptors = Vec::from_iter(also.iter().copied().chain(ptrace.descriptor()));
        // It fails only for lack of memory, and then we are merely early.
        let _ = wait_readable(&descriptors, if ptrace.has_reports() { 0 } else { LONGEST_WAIT_NS });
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
            let last = ending.filter(|&(tid, _)| self.debuggee.threads() == [tid]);
            self.end = self.end.take().or(last.map(|(_, status)| end_of(status)));
            self.debuggee.take(report);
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
        let orders = Vec::from_iter(
            self.halted.iter().filter_map(|(&tid, &held)| Some((tid, held, order(tid)?))),
        );
        for &(tid, held, (_, signal)) in &orders {
            let is_at_breakpoint = || {
                self.registers(tid)
                    .is_ok_and(|registers| self.breakpoints.contains(&registers.rip()))
            };
            let cause = match held {
                Some((signal, false)) if self.passed_signals.contains(&signal) => continue,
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
        if signal != 0 && signals::send_to_thread(self.pid, tid, signal).is_ok() {
            self.sent.push((tid, signal));
        }
    }

    /// A halted thread's registers.
    pub fn registers(&self, tid: u32) -> io::Result<Registers> {
        let stop = self.debuggee.ptrace().stopped(tid).filter(|_| self.halted.contains_key(&tid));
        let registers = stop.ok_or_else(|| io::Error::other("no such thread is halted"))?.registers;
        registers.map(Registers).ok_or_else(|| io::Error::other("the thread runs 32-bit code"))
    }

    /// Changes them.
    pub fn set_registers(&mut self, tid: u32, registers: Registers) -> io::Result<()> {
        self.registers(tid).map(|_| self.debuggee.ptrace_mut().set_registers(tid, registers.0))
    }

    /// A halted thread's x87 and SSE registers as `fxsave` lays them out, after setting any `new` ones.
    pub fn float_registers(&mut self, tid: u32, new: Option<Vec<u8>>) -> io::Result<Vec<u8>> {
        self.registers(tid).and_then(|_| self.debuggee.ptrace_mut().float_registers(tid, new))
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
            let give_up_ns = monotonic_ns() + PATIENCE_NS;
            while self.end.is_none() && monotonic_ns() < give_up_ns {
                self.wait(&[]);
                self.pump();
            }
        }
    }
}

impl Drop for Session {
    /// The guardian delivers the signals that threads have halted for. Those that came of debugging
    /// are not the process's due.
    fn drop(&mut self) {
        for (&tid, &held) in &self.halted {
            if let Some((libc::SIGINT | libc::SIGTRAP, true)) = held {
                self.debuggee.resume(tid, Motion::Run, 0);
            }
        }
    }
}

fn end_of(status: i32) -> End {
    if libc::WIFSIGNALED(status) {
        End::Killed(libc::WTERMSIG(status))
    } else {
        End::Exited(libc::WEXITSTATUS(status))
    }
}
