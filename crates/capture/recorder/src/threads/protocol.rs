//! What the owner of traced threads and their guardian say to each other.

use std::ops::Range;

use coreglass_linux::ptrace::{RawRegisters, SignalDetails};
use coreglass_runtimes::{Calls, Runtime};
use serde::{Deserialize, Serialize};

/// What the owner wants of the threads of a process, and of all that they start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Interest {
    /// Every stop, from one that comes at once. A thread waits at each until it is resumed.
    Stops,
    /// The same from the first instruction of its next program.
    StopsAfterExec,
    /// Only samples, births and ends. No thread ever waits for the owner.
    Samples,
}

/// How a stopped thread goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Motion {
    /// Until something stops it.
    Run,
    /// For one instruction.
    Step,
    /// For no instruction. The kernel delivers any signal, and the thread stops again.
    Pause,
    /// Through the system call that is its next instruction.
    Call,
    /// Not until job control continues its process.
    Listen,
}

/// Why a thread has stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    /// It was interrupted, is new, has paused, or has been continued by job control.
    Interrupted,
    /// Job control has stopped its process.
    JobControl,
    /// This signal has come. It is delivered only if the thread is resumed with it.
    Signal(i32, Option<Fault>),
    /// [`Motion::Call`] is over.
    Returned,
    /// [`Motion::Step`] is over.
    Stepped,
    /// Its next instruction has a breakpoint.
    Breakpoint,
    /// Its last instruction has touched the watched bytes that start here.
    Watchpoint(u64),
    /// It is about to end, with this status as `wait` has it.
    Exiting(i32),
}

/// What the kernel says of a signal that an instruction has raised.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fault {
    /// `si_code`.
    pub code: i32,
    /// That of the data or of the instruction.
    pub address: u64,
}

/// Bytes that a debugger watches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Watch {
    /// The first.
    pub address: u64,
    /// How many.
    pub length: u64,
    /// Reads stop a thread too.
    pub includes_reads: bool,
}

/// A thread that is stopped.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Stopped {
    /// The thread.
    pub tid: u32,
    /// Why it has stopped.
    pub cause: Cause,
    /// Its original registers, or `None` if it runs 32-bit code.
    pub registers: Option<RawRegisters>,
    /// Where it was, if it was running translated code.
    pub translated_at: Option<u64>,
    /// It is after a system call that will go on, unless a handler runs or its registers change.
    pub is_in_call: bool,
    /// Its signal is one that a timer has sent.
    pub is_from_timer: bool,
    /// The time-stamp counter when the guardian found it stopped.
    pub ticks: u64,
    /// Tells this stop from any later one of a thread with the same id.
    pub(super) serial: u64,
}

/// A thread as it was at one moment.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sample {
    /// The thread.
    pub tid: u32,
    /// When, on the monotonic clock.
    pub time_ns: u64,
    /// Its registers.
    pub registers: RawRegisters,
    /// It was in a system call until then.
    pub in_kernel: bool,
    /// How many ptrace stops it has made, each of which the kernel counts as a voluntary switch.
    pub stops: u64,
    /// Its stack, from the stack pointer up.
    #[serde(with = "serde_bytes")]
    pub stack: Vec<u8>,
    /// What its interpreter was running, if that was asked for.
    pub calls: Option<Calls>,
}

/// Why the guardian has let every thread go unasked.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[allow(missing_docs)] // The messages say what each is.
pub enum Abandonment {
    #[error("coreglass was suspended")]
    OwnerStopped,
    #[error("coreglass did not answer for ten seconds")]
    OwnerSilent,
    #[error("coreglass's guardian process was told to end")]
    Signalled,
    #[error("coreglass's guardian process was killed")]
    Killed,
    #[error("coreglass failed ({0})")]
    Failed(String),
}

/// What the owner is told. It can read of a birth or a new program before that runs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Report {
    /// A thread waits for the owner, unless it is being let go.
    Stopped(Box<Stopped>),
    /// A sample that was asked for.
    Sampled(Box<Sample>),
    /// This thread has entered the kernel by [`Motion::Call`].
    Entered(u32),
    /// There is a new thread, which has yet to run.
    Born(Birth),
    /// A thread has replaced its program, and has taken the id of its process.
    Replaced {
        /// The process.
        pid: u32,
        /// The id that the thread had.
        former: u32,
        /// When, on the monotonic clock. The new program has yet to run.
        time_ns: u64,
    },
    /// This thread has ended, with this status as `wait` has it.
    Ended(u32, i32),
    /// This thread is ours no longer.
    Left(u32),
    /// Every thread is being let go.
    Abandoned(Abandonment),
}

/// A new thread, and what it has in common with the one that made it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Birth {
    /// The thread that made it.
    pub parent: u32,
    /// Its id.
    pub tid: u32,
    /// Its process.
    pub pid: u32,
    /// It runs in its parent's address space.
    pub shares_memory: bool,
    /// It does, and its parent waits until it has run another program or ended, as after `vfork`.
    pub borrows: bool,
    /// When, on the monotonic clock.
    pub time_ns: u64,
}

/// Memory to be shared with a process.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    /// How much the process maps.
    pub mapped: u64,
    /// How much there is. The rest is seen only by the owner and the guardian.
    pub size: u64,
    /// The executable part, counted from the first address that is a multiple of `alignment`.
    pub code: Range<u64>,
    /// See `code`.
    pub alignment: u64,
}

/// An order that has no answer. One that no longer applies is dropped, as a report will say why.
#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    Interrupt(u32),
    /// With so many bytes of stack, and the calls of this interpreter.
    Sample(u32, usize, Option<Box<Runtime>>),
    NoteSleep(u32),
    /// The thread stays stopped if there is no motion.
    Resume {
        tid: u32,
        serial: u64,
        registers: Option<Box<RawRegisters>>,
        motion: Option<Motion>,
        signal: i32,
    },
    Release(u32),
    Leave {
        tid: u32,
        at_once: bool,
    },
    LeaveAll,
    Heartbeat,
    PassSignals,
    StopAtForks,
    Ask(Request),
}

/// An order that the owner waits for the answer to.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Seize(u32, Interest),
    Share(u32, Vec<Layout>),
    OpenMemory(u32),
    Filters(u32),
    Breakpoint { tid: u32, address: u64, is_set: bool },
    Watchpoint { tid: u32, watch: Watch, is_set: bool },
    FloatRegisters(u32, Option<Vec<u8>>),
    SignalDetails(u32, Option<Box<SignalDetails>>),
}

/// What the guardian sends.
#[derive(Debug, Serialize, Deserialize)]
pub enum Message {
    Report(Report),
    /// The encoded answer to a request, or else an errno and its text.
    Answer(Result<Vec<u8>, (Option<i32>, String)>),
    /// The last message, with the guardian's CPU time and whether it stays for a blocked call.
    Done {
        cpu_ns: u64,
        lingers: bool,
    },
}

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(message).expect("messages are plain data")
}
