//! Threads under ptrace, for the tracer, the ptrace sampler and the debugger.
//!
//! The recorder can be killed, suspended or starved at any instruction, so it never holds ptrace
//! itself. A *guardian* does: a small process in a session of its own, which allocates little,
//! writes no file and waits for nobody. The recorder is the threads' *owner*, and sends it orders.
//!
//! The guardian can always undo everything by itself:
//!
//! - It gives a thread its original registers at each stop, before the owner hears of it. What
//!   leads back from translated code is in the memory that all three share.
//! - It makes our system calls in a thread, and plants our breakpoints, so it knows of them all.
//! - It sees to the end any blocked call that a stop has cut short.
//!
//! It lets every thread go when the owner is gone, and when the owner is stopped or silent while a
//! thread depends on it.

mod blocked;
mod guardian;
mod protocol;

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use coreglass_linux::channel::{Channel, Received};
use coreglass_linux::offshoot::Offshoot;
use coreglass_linux::procfs::Procfs;
use coreglass_linux::ptrace::{RawRegisters, SignalDetails};
use coreglass_linux::shared::SharedMemory;
use coreglass_linux::signals;
use coreglass_linux::system::{monotonic_ns, wait_readable};
use coreglass_model::units::MICROSECOND;
use coreglass_runtimes::Runtime;
pub use protocol::{
    Abandonment, Birth, Cause, Fault, Interest, Layout, Motion, Report, Sample, Stopped, Watch,
};
use protocol::{Message, Order, Request, encode};
use serde::de::DeserializeOwned;

use crate::spinning::Spinning;

/// How long to wait for a guardian to be done. It needs nothing from us in order to finish later.
const PATIENCE: Duration = Duration::from_secs(2);
/// Stops that are this close are a run, in which the guardian and its owner both spin for as long.
const CLOSE_NS: u64 = 150 * MICROSECOND;

/// Shared memory, where the process has it, and its layout.
pub type View<'a> = (&'a SharedMemory, u64, &'a Layout);

/// What the guardian must be able to do with threads that run shared code.
#[derive(Clone, Copy)]
pub struct Translation {
    /// Gives a thread that has stopped there its original registers. If it is at a system call, this
    /// gives the time-stamp counter at which that was made, of which only the low 56 bits count.
    pub restore: fn(View, &mut RawRegisters) -> Option<u64>,
    /// Takes a thread's registers as a signal found them there, and then as its delivery has left them. Gives
    /// those with which it runs the handler in shared code, or `None` if the owner must see to that.
    pub enter_handler: fn(View, RawRegisters, RawRegisters) -> Option<RawRegisters>,
}

/// Where the guardian runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Home {
    /// In a process of its own.
    Process,
    /// In a thread of ours, which dies with us. Yama may let no other process trace our children.
    Thread,
}

/// Lets any thread of ours give the orders that cannot wait for the owner's own.
#[derive(Clone)]
pub struct Remote(Arc<Channel>);

impl Remote {
    fn send(&self, order: &Order) {
        log::trace!("{order:x?}");
        // It fails only if the guardian is gone, which the next report says.
        let _ = self.0.send(&encode(order), None, true);
    }

    /// Makes a thread stop soon, unless it is stopped.
    pub fn interrupt(&self, tid: u32) {
        self.send(&Order::Interrupt(tid));
    }

    /// Lets go of every thread, as [`Threads::leave`] does.
    pub fn leave_all(&self) {
        self.send(&Order::LeaveAll);
    }
}

/// The owner's end. Dropping it lets every thread go.
pub struct Threads {
    /// The orders that other threads may give too.
    pub remote: Remote,
    process: Option<Offshoot>,
    spinning: Spinning,
    buffer: Vec<u8>,
    inbox: VecDeque<Report>,
    answer: Option<io::Result<(Vec<u8>, Option<OwnedFd>)>>,
    /// The threads that wait for us.
    stopped: BTreeMap<u32, Stopped>,
    /// Set once the guardian has sent its last message: its CPU time, and whether it lingers.
    done: Option<(u64, bool)>,
}

impl Threads {
    /// Starts a guardian, with no thread to look after yet. Threads can run shared code only with a
    /// `translation`.
    pub fn start(home: Home, translation: Option<Translation>) -> io::Result<Self> {
        let (ours, theirs) = Channel::pair()?;
        let kept = theirs.as_fd().as_raw_fd();
        // The sampler's stops come by the clock, and nothing is gained by waiting for them awake.
        let cpus =
            translation.and(std::thread::available_parallelism().ok()).map_or(1, usize::from);
        let spinning = Spinning::new(cpus, 1, CLOSE_NS);
        let own = spinning.clone();
        let guard = move || guardian::guard(theirs, home, translation, own);
        let process = match home {
            Home::Process => Some(Offshoot::start(guardian::NAME, kept, guard)?),
            Home::Thread => {
                let builder = std::thread::Builder::new().name("guardian".into());
                signals::while_blocked(|| builder.spawn(guard)).map(|_| None)?
            }
        };
        let (inbox, answer, stopped, done) = Default::default();
        let (remote, buffer) = (Remote(Arc::new(ours)), vec![0; Channel::LONGEST]);
        Ok(Self { remote, process, spinning, buffer, inbox, answer, stopped, done })
    }

    /// Takes hold of every thread of a process, and gives their ids.
    pub fn seize(&mut self, pid: u32, interest: Interest) -> io::Result<Vec<u32>> {
        let procfs = Procfs::default();
        procfs.threads(pid).into_iter().for_each(|tid| _ = is_traced_by_another(&procfs, tid));
        self.ask(Request::Seize(pid, interest)).map(|(tids, _)| tids)
    }

    /// The next report. It never blocks.
    pub fn next_report(&mut self) -> Option<Report> {
        while self.inbox.is_empty() && self.receive(false).is_some() {}
        let report = self.inbox.pop_front()?;
        match &report {
            Report::Stopped(stop) => _ = self.stopped.insert(stop.tid, **stop),
            Report::Ended(tid, _) | Report::Left(tid) | Report::Replaced { pid: tid, .. } => {
                self.stopped.remove(tid);
            }
            _ => {}
        }
        match &report {
            Report::Sampled(sample) => log::trace!("sampled {}", sample.tid),
            Report::Abandoned(why) => log::warn!("letting every thread go: {why}"),
            other => log::trace!("{other:x?}"),
        }
        Some(report)
    }

    /// The same, but in a run of reports it waits a moment for the next.
    pub fn next_of_run(&mut self) -> Option<Report> {
        loop {
            let (report, now_ns) = (self.next_report(), monotonic_ns());
            if report.is_some() {
                self.spinning.note(now_ns, now_ns, false);
                return report;
            }
            self.spinning.yields(now_ns).then_some(())?;
        }
    }

    /// Whether reports have come that the descriptor no longer tells of.
    pub fn has_reports(&self) -> bool {
        !self.inbox.is_empty()
    }

    /// What is readable when a report comes, while any can.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.done.is_none().then(|| self.remote.0.as_fd())
    }

    /// A thread that waits for us.
    pub fn stopped(&self, tid: u32) -> Option<&Stopped> {
        self.stopped.get(&tid)
    }

    /// Changes the registers of a stopped thread to other original ones.
    pub fn set_registers(&mut self, tid: u32, registers: RawRegisters) {
        if let Some(stop) = self.stopped.get_mut(&tid) {
            stop.is_in_call &= stop.registers.is_some_and(|old| old.is_at_call_of(&registers));
            stop.registers = Some(registers);
            let (serial, registers) = (stop.serial, Some(Box::new(registers)));
            self.remote.send(&Order::Resume { tid, serial, registers, motion: None, signal: 0 });
        }
    }

    /// Sends a stopped thread on, with `signal` unless that is 0.
    pub fn resume(&mut self, tid: u32, motion: Motion, signal: i32) {
        self.send_on(tid, None, motion, signal);
    }

    /// Lets a stopped thread run with other registers, which may lead into shared code.
    pub fn run_with(&mut self, tid: u32, registers: RawRegisters) {
        self.send_on(tid, Some(Box::new(registers)), Motion::Run, 0);
    }

    fn send_on(&mut self, tid: u32, registers: Option<Box<RawRegisters>>, to: Motion, signal: i32) {
        if let Some(Stopped { serial, .. }) = self.stopped.remove(&tid) {
            self.remote.send(&Order::Resume { tid, serial, registers, motion: Some(to), signal });
        }
    }

    /// Asks for a [`Report::Sampled`], with so many bytes of stack and the calls of an interpreter.
    pub fn sample(&self, tid: u32, stack_size: usize, interpreter: Option<Runtime>) {
        self.remote.send(&Order::Sample(tid, stack_size, interpreter.map(Box::new)));
    }

    /// Says that a thread has just fallen asleep, so that its call's timeout can be kept.
    pub fn note_sleep(&self, tid: u32) {
        self.remote.send(&Order::NoteSleep(tid));
    }

    /// Lets go of one stopped thread, and leaves its address space as it is.
    pub fn release(&mut self, tid: u32) {
        self.stopped.remove(&tid);
        self.remote.send(&Order::Release(tid));
    }

    /// Lets go of all threads in the address space of `tid`, and takes all of ours out of that. Their
    /// last stops are still reported. With `at_once`, no thread is kept for a blocked call.
    pub fn leave(&mut self, tid: u32, at_once: bool) {
        self.remote.send(&Order::Leave { tid, at_once });
    }

    /// From now on a signal is delivered, by [`Motion::Pause`], at once, and may never be reported. Only a
    /// fault that added code may have raised waits for us.
    pub fn pass_signals(&self) {
        self.remote.send(&Order::PassSignals);
    }

    /// Says that we are at work. After the first time, ten seconds without it let every thread go.
    pub fn heartbeat(&self) {
        self.remote.send(&Order::Heartbeat);
    }

    /// Maps memory into the process of a stopped thread, in the first of `layouts` that fits. Gives
    /// which that is, its address there, and the memory.
    pub fn share(&mut self, tid: u32, layouts: Vec<Layout>) -> io::Result<(usize, u64, File)> {
        let ((index, start), file) = self.ask(Request::Share(tid, layouts))?;
        Ok((index, start, file.ok_or_else(too_many_files)?.into()))
    }

    /// A thread's `/proc/PID/mem`, which Yama may let only its tracer open.
    pub fn open_memory(&mut self, tid: u32) -> io::Result<File> {
        let ((), file) = self.ask(Request::OpenMemory(tid))?;
        Ok(file.ok_or_else(too_many_files)?.into())
    }

    /// The programs of a stopped thread's seccomp filters. It needs `CAP_SYS_ADMIN`.
    pub fn seccomp_filters(&mut self, tid: u32) -> io::Result<Vec<Vec<u64>>> {
        self.ask(Request::Filters(tid)).map(|(filters, _)| filters)
    }

    /// Plants or lifts an `int3` in the address space of `tid`.
    pub fn set_breakpoint(&mut self, tid: u32, address: u64, is_set: bool) -> io::Result<()> {
        self.ask(Request::Breakpoint { tid, address, is_set }).map(|((), _)| ())
    }

    /// Sets or clears a watchpoint for all threads in the address space of `tid`, from when each next goes on.
    pub fn set_watchpoint(&mut self, tid: u32, watch: Watch, is_set: bool) -> io::Result<()> {
        self.ask(Request::Watchpoint { tid, watch, is_set }).map(|((), _)| ())
    }

    /// From now on a thread that forks stops before its next instruction.
    pub fn stop_at_forks(&self) {
        self.remote.send(&Order::StopAtForks);
    }

    /// What the kernel says of a thread's stop, after setting any `new` details of its signal.
    pub fn signal_details(
        &mut self,
        tid: u32,
        new: Option<SignalDetails>,
    ) -> io::Result<SignalDetails> {
        self.ask(Request::SignalDetails(tid, new.map(Box::new))).map(|(details, _)| details)
    }

    /// A stopped thread's x87 and vector registers as `xsave` lays them out, after setting any `new` ones.
    pub fn float_registers(&mut self, tid: u32, new: Option<Vec<u8>>) -> io::Result<Vec<u8>> {
        self.ask(Request::FloatRegisters(tid, new)).map(|(registers, _)| registers)
    }

    /// Lets every thread go, waits for that, and gives the CPU time of a guardian process.
    pub fn close(&mut self) -> u64 {
        self.remote.0.hang_up();
        let since = Instant::now();
        while self.done.is_none() && since.elapsed() < PATIENCE {
            let _ = wait_readable(&[self.remote.0.as_fd()], PATIENCE.as_nanos() as u64);
            while self.receive(false).is_some() {}
        }
        let Some(process) = self.process.take() else { return 0 };
        let (cpu_ns, lingers) = *self.done.get_or_insert((0, true));
        if lingers {
            // Without the thread, the guardian stays a zombie until we end.
            let builder = std::thread::Builder::new().name("reaper".into());
            let _ = signals::while_blocked(|| builder.spawn(|| process.reap()));
        } else {
            process.reap();
        }
        cpu_ns
    }

    fn ask<T: DeserializeOwned>(&mut self, request: Request) -> io::Result<(T, Option<OwnedFd>)> {
        self.remote.send(&Order::Ask(request));
        while self.answer.is_none() {
            self.receive(true).ok_or_else(|| io::Error::other(Abandonment::Killed))?;
        }
        let (bytes, file) = self.answer.take().ok_or(io::ErrorKind::InvalidData)??;
        Ok((postcard::from_bytes(&bytes).map_err(io::Error::other)?, file))
    }

    /// Takes one message, if there is one.
    fn receive(&mut self, may_wait: bool) -> Option<()> {
        let channel = self.done.is_none().then_some(&self.remote.0)?;
        let (message, file) = match channel.receive(&mut self.buffer, may_wait) {
            Received::Message(bytes, file) => (postcard::from_bytes(bytes).ok()?, file),
            Received::Nothing => return None,
            Received::Closed => {
                self.done = Some((0, false));
                (Message::Report(Report::Abandoned(Abandonment::Killed)), None)
            }
        };
        match message {
            Message::Report(report) => self.inbox.push_back(report),
            Message::Done { cpu_ns, lingers } => self.done = Some((cpu_ns, lingers)),
            Message::Answer(answer) => {
                let error = |(number, text): (Option<i32>, String)| {
                    number.map_or_else(|| io::Error::other(text), io::Error::from_raw_os_error)
                };
                self.answer = Some(answer.map(|bytes| (bytes, file)).map_err(error));
            }
        }
        Some(())
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.close();
    }
}

/// The kernel drops a descriptor that the receiver has no room for.
fn too_many_files() -> io::Error {
    io::Error::from_raw_os_error(libc::EMFILE)
}

/// Whether a thread has a tracer other than our guardian. An earlier guardian that stays only to
/// keep a timeout is first asked to make way.
pub fn is_traced_by_another(procfs: &Procfs, tid: u32) -> bool {
    let since = Instant::now();
    loop {
        let pid = procfs.status_number(tid, "TracerPid").unwrap_or(0);
        let Some(tracer) = procfs.stat(pid) else { return false };
        if tracer.name.as_bytes() != guardian::LINGERING_NAME.to_bytes() {
            return tracer.parent != std::process::id()
                || tracer.name.as_bytes() != guardian::NAME.to_bytes();
        } else if since.elapsed() > PATIENCE || signals::send(pid, libc::SIGTERM).is_err() {
            return true;
        }
        std::thread::sleep(Duration::from_millis(2));
    }
}
