//! Events that say where threads were.

use prost::{Enumeration, Message};

use super::Access;

/// Something that triggers samples, such as a timer or a hardware counter.
#[derive(Clone, PartialEq, Message)]
pub struct Source {
    /// What samples refer to it by.
    #[prost(uint32, tag = 1)]
    pub id: u32,
    /// Its name, as perf would spell it where perf has one.
    #[prost(string, tag = 2)]
    pub name: String,
    /// The unit of its samples' weights.
    #[prost(enumeration = "Counted", tag = 3)]
    pub counted: i32,
    /// How samples were taken.
    #[prost(enumeration = "Mechanism", tag = 4)]
    pub mechanism: i32,
    /// Samples a second of CPU time; 0 if it fires after a fixed count that is not a time.
    #[prost(uint64, tag = 5)]
    pub rate_hz: u64,
    /// Whether it fires while the thread is in the kernel.
    #[prost(bool, tag = 6)]
    pub includes_kernel: bool,
}

/// What a [`Source`] counts between samples.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum Counted {
    /// Some other event, such as cache misses.
    Other = 0,
    /// CPU time.
    Nanoseconds = 1,
    /// Clock cycles.
    Cycles = 2,
    /// Retired instructions.
    Instructions = 3,
    /// Micro-operations, as AMD's IBS counts them.
    Operations = 4,
}

/// How a [`Source`] takes samples.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum Mechanism {
    /// A software event or tracepoint of the kernel.
    KernelEvent = 0,
    /// The kernel's timer, through perf events.
    Timer = 1,
    /// A performance counter.
    Hardware = 2,
    /// Stopping the thread with ptrace.
    Ptrace = 3,
}

/// New nodes of the tree of call stacks: a chain that grows from `parent` towards a leaf.
///
/// The nodes have the ids `first_id`, `first_id + 1` and so on. A parent's id is always lower than
/// its child's. Each address lies inside the call instruction, so it needs no adjusting.
#[derive(Clone, PartialEq, Message)]
pub struct Stack {
    /// The id of the outermost new node.
    #[prost(uint32, tag = 1)]
    pub first_id: u32,
    /// Its caller.
    #[prost(uint32, tag = 2)]
    pub parent: u32,
    /// Each node's module.
    #[prost(uint32, repeated, tag = 3)]
    pub modules: Vec<u32>,
    /// Each node's address in its module.
    #[prost(uint64, repeated, tag = 4)]
    pub addresses: Vec<u64>,
}

/// A moment at which a thread was running.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Sample {
    /// When.
    #[prost(uint64, tag = 1)]
    pub time_ns: u64,
    /// The [`Thread`](super::Thread).
    #[prost(uint32, tag = 2)]
    pub thread: u32,
    /// The [`Source`].
    #[prost(uint32, tag = 3)]
    pub source: u32,
    /// How much of what the source counts this sample stands for.
    #[prost(uint64, tag = 4)]
    pub weight: u64,
    /// The module of the sampled instruction.
    #[prost(uint32, tag = 5)]
    pub module: u32,
    /// The sampled instruction's address in that module.
    #[prost(uint64, tag = 6)]
    pub address: u64,
    /// The innermost caller's [`Stack`] node.
    #[prost(uint32, tag = 7)]
    pub callers: u32,
    /// Why the callers stop short of the thread's first function.
    #[prost(enumeration = "Cut", tag = 8)]
    pub cut: i32,
    /// The hardware named the very instruction that caused the sample, not a later one.
    #[prost(bool, tag = 9)]
    pub exact: bool,
    /// The CPU.
    #[prost(uint32, optional, tag = 10)]
    pub cpu: Option<u32>,
    /// The data that it was busy with, in a recording of memory.
    #[prost(message, optional, tag = 11)]
    pub access: Option<Access>,
    /// It was not taken. It carries the measured time of a thread that was too brief to be sampled,
    /// under the stack of a thread like it, and adds to weights but not to counts.
    #[prost(bool, tag = 12)]
    pub inferred: bool,
}

/// A span in which a thread was off the CPU.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Wait {
    /// When it left the CPU.
    #[prost(uint64, tag = 1)]
    pub start_ns: u64,
    /// Unset while the wait goes on. The thread's next wait then replaces this one; if there is
    /// none, it lasted to the end of the recording.
    #[prost(uint64, optional, tag = 2)]
    pub duration_ns: Option<u64>,
    /// The [`Thread`](super::Thread).
    #[prost(uint32, tag = 3)]
    pub thread: u32,
    /// It could have run, rather than being blocked.
    #[prost(bool, tag = 4)]
    pub preempted: bool,
    /// The innermost [`Stack`] node, if the stack was caught.
    #[prost(uint32, tag = 5)]
    pub stack: u32,
    /// Why that stack stops short.
    #[prost(enumeration = "Cut", tag = 6)]
    pub cut: i32,
    /// The [`Lock`](super::Lock) that it slept on, if it was caught on one.
    #[prost(uint32, tag = 7)]
    pub lock: u32,
    /// How long before the look that caught it the thread was last looked at, if not as the session has it.
    #[prost(uint64, optional, tag = 8)]
    pub look_interval_ns: Option<u64>,
    /// The thread that ended it by releasing that lock; 0 if that is not known.
    #[prost(uint32, tag = 9)]
    pub waker: u32,
    /// How long before its end that thread was last on a CPU.
    #[prost(uint64, tag = 10)]
    pub waker_lead_ns: u64,
}

/// Why a stack stops short of its thread's first function.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Enumeration,
    serde::Serialize,
    serde::Deserialize,
)]
#[repr(i32)]
pub enum Cut {
    /// It does not.
    Whole = 0,
    /// The stack goes on past the copy that was taken.
    CopyTooSmall = 1,
    /// The kernel stops copying at a page that was never touched or is swapped out.
    UntouchedPage = 2,
    /// A function has neither unwind tables nor a frame pointer.
    NoUnwindInfo = 3,
    /// A return address is in no mapped code.
    UnknownCode = 4,
    /// Unwinding needs a register that was not captured.
    MissingRegister = 5,
    /// There are more frames than a recording keeps.
    TooDeep = 6,
    /// The source takes no stacks.
    NotRecorded = 7,
    /// The thread was in `exec` or `exit`, and had no user stack.
    NoUserStack = 8,
    /// The stack copy was dropped to keep the recorder's memory bounded.
    RecorderBehind = 9,
    /// The caller is on another stack, as below a signal handler on an alternate one.
    OtherStack = 10,
    /// perf took only the chain of frame pointers, and it ends before the thread's first function.
    ChainEnds = 11,
    /// A precise sample's stack was taken at a later interrupt, and does not show who had called it.
    Skid = 12,
    /// An interpreter was running a script, whose frames could not be read at that moment.
    CallsUnmatched = 13,
    /// A virtual thread has been resumed, and the JVM has yet to bring its outer frames back.
    CallersOnHeap = 14,
}

impl Cut {
    /// Those with which frames are missing.
    pub const SHORT: [Self; 12] = [
        Self::CopyTooSmall,
        Self::UntouchedPage,
        Self::NoUnwindInfo,
        Self::UnknownCode,
        Self::MissingRegister,
        Self::TooDeep,
        Self::RecorderBehind,
        Self::OtherStack,
        Self::ChainEnds,
        Self::Skid,
        Self::CallsUnmatched,
        Self::CallersOnHeap,
    ];

    /// The cause in a few words, if frames are missing.
    pub fn cause(self) -> Option<&'static str> {
        Some(match self {
            Self::Whole | Self::NotRecorded | Self::NoUserStack => return None,
            Self::CopyTooSmall => "deeper than the stack copy",
            Self::UntouchedPage => "untouched stack page",
            Self::NoUnwindInfo => "no unwind information",
            Self::UnknownCode => "return into unknown code",
            Self::MissingRegister => "register not captured",
            Self::TooDeep => "too many frames",
            Self::RecorderBehind => "recorder fell behind",
            Self::ChainEnds => "frame pointers end",
            Self::Skid => "stack taken after the sample",
            Self::CallsUnmatched => "Python frames not matched",
            Self::CallersOnHeap => "virtual thread's callers on the heap",
            Self::OtherStack => "caller on another stack",
        })
    }
}
