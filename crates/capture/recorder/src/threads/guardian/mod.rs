//! The guardian's loop: it takes orders and stops, and watches its owner.
//!
//! It may be a forked copy of a process with many threads, so it takes no lock and never logs.

mod breakpoints;
mod family;
mod handlers;
mod ignored_signals;
mod inject;
mod leaving;
mod resume;
mod stops;
mod watchpoints;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::parent_id;
use std::panic::{AssertUnwindSafe, catch_unwind};

use breakpoints::Breakpoints;
use coreglass_linux::channel::{Channel, Received};
use coreglass_linux::procfs::Procfs;
use coreglass_linux::ptrace::{Stop, SystemCall, Tracee};
use coreglass_linux::signals::{self, Signals};
use coreglass_linux::sleep::{CpuClocks, Sleep};
use coreglass_linux::system::{self, Ticks, monotonic_ns};
use coreglass_linux::{error_text, offshoot};
use coreglass_model::units::{MILLISECOND, SECOND};
use coreglass_runtimes::{Readers, Runtime};
use handlers::Delivery;
use inject::Share;
use watchpoints::{Armed, Watchpoints};

use super::blocked::Remainder;
use super::protocol::{Abandonment, Message, Order, Report, Request, encode};
use super::{Home, Translation};
use crate::spinning::Spinning;

/// Neither has "coreglass" in it, so that `pkill coreglass` leaves the guardian to tidy up.
pub const NAME: &CStr = c"cg-guardian";
pub const LINGERING_NAME: &CStr = c"cg-lingering";

const CHECK_INTERVAL_NS: u64 = 50 * MILLISECOND;
/// Silence is counted in checks, so that a pause of the whole machine is none.
const MOST_SILENT_CHECKS: u64 = 10 * SECOND / CHECK_INTERVAL_NS;
/// An owner that leaves so many reports unread is taken for silent.
const MOST_UNSENT: usize = 100_000;
/// With no SIGCHLD to wake it, a guardian thread looks for stops: soon at first, then less often.
const PAUSES_NS: (u64, u64) = (20_000, 10 * MILLISECOND);

/// What a thread is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// It runs, or is about to stop.
    Running,
    /// It runs shared code, and so lacks its original registers.
    Translated,
    /// It runs one instruction, for which SIGTRAP has been unblocked if it was blocked.
    Stepping { blocks_trap: bool },
    /// It makes one system call for the owner.
    Calling { has_entered: bool },
    /// It is in this call. Calls are always followed where registers forget them.
    InCall(SystemCall),
    /// It makes the next part of its [`Remainder`], and then goes on as `then` says.
    Continuing { has_entered: bool, then: Then },
    /// Job control has it stopped.
    Listening,
    /// It is in a ptrace stop, with its original registers. It is `owed` a signal, unless that is 0.
    Held { serial: u64, owed: i32, is_suspended: bool },
    /// It has been killed, or is in its last stop.
    Dying,
}

impl State {
    /// Whether the thread's instruction pointer is in shared code.
    fn is_translated(self) -> bool {
        matches!(self, Self::Translated | Self::Continuing { then: Then::RunTranslated, .. })
    }
}

/// What follows a [`Remainder`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Then {
    Run,
    RunTranslated,
    ReportStep,
}

/// What is done at a thread's stops.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Duty {
    /// It is held for the owner.
    Report,
    /// It goes on at once until it runs another program.
    ReportAfterExec,
    /// It goes on at once.
    Pass,
    /// It is let go as soon as its address space is as it was.
    Release,
    /// The owner is done with it, and it is let go when its blocked call ends.
    Linger,
}

/// Why a thread has been interrupted. Any stop uses up the kernel's note of that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Want {
    Nothing,
    Stop,
    /// With so many bytes of stack.
    Sample(usize),
}

struct Thread {
    pid: u32,
    space: u32,
    state: State,
    duty: Duty,
    want: Want,
    remainder: Option<Remainder>,
    /// It was seen asleep, perhaps in the call that it is in now.
    sleep: Option<Sleep>,
    /// The last fault that it was given, by its instruction's address.
    faulted_at: Option<u64>,
    stops: u64,
    /// Its count of `stops` when it was last sampled. That interrupt may also cut the call after it.
    sampled_at: Option<u64>,
    /// When it entered the call that it is in, if it stopped there.
    entered_ns: Option<u64>,
    /// Its next sample is to have the calls of this.
    interpreter: Option<Box<Runtime>>,
    armed: Armed,
    /// The signal that it is being given, if the owner has not heard of that.
    delivery: Option<Box<Delivery>>,
}

/// An address space.
#[derive(Default)]
struct Space {
    threads: BTreeSet<u32>,
    share: Option<Share>,
    breakpoints: Breakpoints,
    watchpoints: Watchpoints,
    /// When a thread last took a signal that is ignored, and that may have woken another.
    ignored_signal_ns: u64,
    /// Until when more such signals are expected.
    wary_until_ns: u64,
    /// While it is being left: until when stopped threads wait for the others, and whether blocked
    /// calls are cut.
    leaving: Option<(u64, bool)>,
}

struct Guardian {
    channel: Channel,
    /// `None` once the owner has hung up.
    owner: Option<u32>,
    outbox: VecDeque<(Vec<u8>, Option<OwnedFd>)>,
    procfs: Procfs,
    translation: Option<Translation>,
    spinning: Spinning,
    ticks: Ticks,
    cpu_clocks: CpuClocks,
    readers: Readers,
    threads: BTreeMap<u32, Thread>,
    spaces: BTreeMap<u32, Space>,
    /// New threads that have stopped before their parents have told of them, each with when.
    unclaimed: BTreeMap<u32, (Stop, u64)>,
    /// Children that are not traced, each with its parent, whose calls their end could cut short.
    strays: BTreeMap<u32, u32>,
    /// When to interrupt which thread, whose call's time is up then.
    alarms: BTreeSet<(u64, u32)>,
    /// The last serial number of a stop or of a space.
    serial: u64,
    /// The checks since the owner's last heartbeat, once it has given one.
    silence: Option<u64>,
    passes_signals: bool,
    stops_at_forks: bool,
    is_leaving: bool,
    has_said_done: bool,
}

/// Returns when the owner has hung up and no thread is left.
pub fn guard(channel: Channel, home: Home, translation: Option<Translation>, spinning: Spinning) {
    let signals = (home == Home::Process).then(Signals::take_over).and_then(Result::ok);
    system::prefer_prompt_wakeups();
    let (outbox, threads, spaces, unclaimed, strays, alarms) = Default::default();
    let mut guardian = Guardian {
        channel,
        owner: Some(match home {
            Home::Process => parent_id(),
            Home::Thread => std::process::id(),
        }),
        outbox,
        procfs: Procfs::default(),
        translation,
        spinning,
        ticks: Ticks::start(),
        cpu_clocks: CpuClocks::default(),
        readers: Readers::default(),
        threads,
        spaces,
        unclaimed,
        strays,
        alarms,
        serial: 0,
        silence: None,
        passes_signals: false,
        stops_at_forks: false,
        is_leaving: false,
        has_said_done: false,
    };
    if catch_unwind(AssertUnwindSafe(|| guardian.run(signals.as_ref()))).is_err() {
        guardian.fail("a bug in its guardian".into());
        guardian.run(signals.as_ref());
    }
}

impl Guardian {
    fn run(&mut self, signals: Option<&Signals>) {
        let (mut buffer, mut check_ns, mut pause_ns) = (vec![0; Channel::LONGEST], 0, PAUSES_NS.0);
        loop {
            while let Some(request) = signals.and_then(Signals::next_request) {
                if let signals::Request::End { .. } = request {
                    self.make_way();
                }
            }
            let changes = self.fetch_changes();
            let was_busy = !changes.is_empty();
            changes.into_iter().for_each(|(tid, change)| self.changed(tid, change));
            let was_busy = self.take_orders(&mut buffer) || was_busy;
            let now_ns = monotonic_ns();
            self.sound_alarms(now_ns);
            if now_ns >= check_ns {
                check_ns = now_ns + CHECK_INTERVAL_NS;
                self.check_owner(signals.is_some());
                self.check_threads(now_ns);
                self.check_strays();
            }
            self.say_if_done(signals.is_some());
            self.flush();
            if self.has_said_done && self.threads.is_empty() && self.outbox.is_empty() {
                return;
            }
            if was_busy {
                self.spinning.note(now_ns, now_ns, false);
            }
            if self.spinning.yields(now_ns) {
                continue;
            }
            pause_ns = if was_busy { PAUSES_NS.0 } else { (2 * pause_ns).min(PAUSES_NS.1) };
            let is_polling = signals.is_none() || !self.outbox.is_empty();
            let alarm_ns = self.alarms.first().map_or(u64::MAX, |&(due_ns, _)| due_ns);
            let wait_ns = check_ns.min(alarm_ns).saturating_sub(monotonic_ns());
            let orders = self.owner.map(|_| self.channel.as_fd());
            let descriptors = Vec::from_iter(signals.map(AsFd::as_fd).into_iter().chain(orders));
            // It fails only for lack of memory, and then we are merely early.
            let _ = system::wait_readable(
                &descriptors,
                if is_polling { wait_ns.min(pause_ns) } else { wait_ns },
            );
        }
    }

    /// Gives whether there were any.
    fn take_orders(&mut self, buffer: &mut [u8]) -> bool {
        let mut taken = false;
        while self.owner.is_some() {
            match self.channel.receive(buffer, false) {
                Received::Message(bytes, _) => match postcard::from_bytes(bytes) {
                    Ok(order) => self.obey(order),
                    Err(error) => self.fail(error.to_string()),
                },
                Received::Nothing => break,
                Received::Closed => {
                    self.owner = None;
                    self.leave_all();
                }
            }
            taken = true;
        }
        taken
    }

    fn obey(&mut self, order: Order) {
        match order {
            Order::Interrupt(tid) => self.attempt(tid, |this| this.interrupt(tid, Want::Stop)),
            // A sample could only add to what an owner that is behind has to read.
            Order::Sample(..) if !self.outbox.is_empty() => {}
            Order::Sample(tid, size, interpreter) => {
                self.threads.entry(tid).and_modify(|thread| thread.interpreter = interpreter);
                self.attempt(tid, |this| this.interrupt(tid, Want::Sample(size)));
            }
            Order::NoteSleep(tid) => {
                let sleep = Sleep::of(&self.procfs, tid);
                self.threads.entry(tid).and_modify(|thread| thread.sleep = sleep);
            }
            Order::Resume { tid, serial, registers, motion, signal } => {
                let is_due = |thread: &Thread| match thread.state {
                    State::Held { serial: own, .. } => own == serial && thread.duty == Duty::Report,
                    _ => false,
                };
                if self.threads.get(&tid).is_some_and(is_due) {
                    self.attempt(tid, |this| this.resume(tid, registers, motion, signal));
                }
            }
            Order::Release(tid) => self.attempt(tid, |this| this.depart(tid)),
            Order::Leave { tid, at_once } => {
                if let Some(thread) = self.threads.get(&tid) {
                    self.leave(thread.space, at_once);
                }
            }
            Order::LeaveAll => self.leave_all(),
            Order::Heartbeat => self.silence = Some(0),
            Order::PassSignals => self.passes_signals = true,
            Order::StopAtForks => self.stops_at_forks = true,
            Order::Ask(request) => {
                let (answer, file) = match self.answer(request) {
                    Ok((answer, file)) => (Ok(answer), file.map(OwnedFd::from)),
                    Err(error) => (Err((error.raw_os_error(), error_text(&error))), None),
                };
                self.outbox.push_back((encode(&Message::Answer(answer)), file));
            }
        }
    }

    fn answer(&mut self, request: Request) -> io::Result<(Vec<u8>, Option<File>)> {
        let answer = match request {
            Request::Seize(pid, interest) => encode(&self.seize(pid, interest)?),
            Request::Share(tid, layouts) => {
                let (index, start, file) = self.share(tid, &layouts)?;
                return Ok((encode(&(index, start)), Some(file)));
            }
            Request::OpenMemory(tid) => {
                return Ok((encode(&()), Some(File::open(self.procfs.path(tid, "mem"))?)));
            }
            Request::Filters(tid) => encode(&Tracee(tid).seccomp_filters()?),
            Request::Breakpoint { tid, address, is_set } => {
                let memory = breakpoints::open_memory(&self.procfs, tid)?;
                self.space_of(tid)?.breakpoints.set(&memory, address, is_set)?;
                encode(&())
            }
            Request::FloatRegisters(tid, new) => {
                if let Some(new) = new {
                    Tracee(tid).set_float_registers(new)?;
                }
                encode(&Tracee(tid).float_registers()?)
            }
            Request::SignalDetails(tid, new) => {
                new.map_or(Ok(()), |new| Tracee(tid).set_signal_details(&new))?;
                encode(&Tracee(tid).signal_details()?)
            }
            Request::Watchpoint { tid, watch, is_set } => {
                let watchpoints = &mut self.space_of(tid)?.watchpoints;
                watchpoints.set(watch, is_set)?;
                // A machine that has no debug registers is found out now, while the debugger can be told.
                let wanted = watchpoints.armed();
                let outcome = watchpoints::arm(Tracee(tid), &mut self.thread(tid)?.armed, wanted);
                if outcome.is_err() && is_set {
                    self.space_of(tid)?.watchpoints.set(watch, false)?;
                }
                encode(&outcome?)
            }
        };
        match answer.len() < Channel::LONGEST - 16 {
            true => Ok((answer, None)),
            false => Err(io::ErrorKind::FileTooLarge.into()),
        }
    }

    /// The address space of a thread, unless that is being left.
    fn space_of(&mut self, tid: u32) -> io::Result<&mut Space> {
        let space = self.threads.get(&tid).and_then(|thread| self.spaces.get_mut(&thread.space));
        space.filter(|space| space.leaving.is_none()).ok_or_else(gone)
    }

    fn thread(&mut self, tid: u32) -> io::Result<&mut Thread> {
        self.threads.get_mut(&tid).ok_or_else(gone)
    }

    /// Does something to a thread. Only ESRCH means that it has been killed, which `wait` will tell.
    fn attempt(&mut self, tid: u32, work: impl FnOnce(&mut Self) -> io::Result<()>) {
        let Err(error) = work(self) else { return };
        if error.raw_os_error() != Some(libc::ESRCH) {
            let text = format!("ptrace of thread {tid}: {}", error_text(&error));
            if self.is_leaving {
                let _ = Tracee(tid).detach();
                self.forget(tid, Report::Left(tid));
            }
            self.fail(text);
        } else if let Some(thread) = self.threads.get_mut(&tid) {
            thread.state = State::Dying;
            let space = thread.space;
            self.settle(space);
        }
    }

    fn report(&mut self, report: Report) {
        if !self.has_said_done {
            self.outbox.push_back((encode(&Message::Report(report)), None));
        }
    }

    fn flush(&mut self) {
        while let Some((message, file)) = self.outbox.front() {
            match self.channel.send(message, file.as_ref().map(AsFd::as_fd), false) {
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => self.outbox.clear(),
                Err(error) if error.kind() == io::ErrorKind::ConnectionReset => self.outbox.clear(),
                Err(_) => return,
                Ok(()) => drop(self.outbox.pop_front()),
            }
        }
    }

    fn check_owner(&mut self, is_process: bool) {
        // A child that the owner has forked would keep the channel open.
        if self.owner.take_if(|owner| is_process && *owner != parent_id()).is_some() {
            self.leave_all();
        }
        let Some(owner) = self.owner.filter(|_| !self.is_leaving) else { return };
        let depends = |thread: &Thread| match thread.state {
            State::Held { .. } => true,
            State::Dying => thread.duty == Duty::Report,
            state => state.is_translated(),
        };
        let is_needed = self.threads.values().any(depends);
        self.silence = self.silence.map(|checks| if is_needed { checks + 1 } else { 0 });
        if self.silence > Some(MOST_SILENT_CHECKS) || self.outbox.len() > MOST_UNSENT {
            self.abandon(Abandonment::OwnerSilent);
        } else if is_needed && self.procfs.stat(owner).is_some_and(|stat| stat.state == 'T') {
            self.abandon(Abandonment::OwnerStopped);
        }
    }

    fn say_if_done(&mut self, is_process: bool) {
        if self.owner.is_none()
            && !self.has_said_done
            && self.unclaimed.is_empty()
            && self.threads.values().all(|thread| thread.duty == Duty::Linger)
        {
            let (cpu_ns, lingers) = (system::process_cpu_ns(), !self.threads.is_empty());
            if lingers && is_process {
                offshoot::rename(LINGERING_NAME);
            }
            self.outbox.push_back((encode(&Message::Done { cpu_ns, lingers }), None));
            self.has_said_done = true;
        }
    }
}

fn gone() -> io::Error {
    io::Error::from_raw_os_error(libc::ESRCH)
}
