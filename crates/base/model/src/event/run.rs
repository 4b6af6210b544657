//! Events about the run as a whole.

use prost::{Enumeration, Message};

/// What was recorded, and where. The first event of a recording.
#[derive(Clone, PartialEq, Message)]
pub struct Session {
    /// The program that made the recording, and its version.
    #[prost(string, tag = 1)]
    pub recorder: String,
    /// The command line, process, cgroup or machine, in words.
    #[prost(string, tag = 2)]
    pub target: String,
    /// The machine's host name.
    #[prost(string, tag = 3)]
    pub host: String,
    /// The kernel's release.
    #[prost(string, tag = 4)]
    pub kernel: String,
    /// The CPU's model name.
    #[prost(string, tag = 5)]
    pub cpu: String,
    /// The wall-clock time at which the recording began.
    #[prost(uint64, optional, tag = 6)]
    pub started_unix_ns: Option<u64>,
    /// How time off the CPU was measured.
    #[prost(enumeration = "WaitMethod", tag = 7)]
    pub wait_method: i32,
    /// How often the stacks of blocked threads were looked at; 0 if never.
    #[prost(uint64, tag = 8)]
    pub look_interval_ns: u64,
    /// The CPU's extensions of its instruction set, by the kernel's names; none if unknown.
    #[prost(string, repeated, tag = 9)]
    pub features: Vec<String>,
    /// How long the target ran before recording began, by `--delay`.
    #[prost(uint64, tag = 10)]
    pub delay_ns: u64,
}

/// How time off the CPU was measured.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum WaitMethod {
    /// It was not.
    NotMeasured = 0,
    /// Exactly, from the kernel's context-switch records.
    SwitchRecords = 1,
    /// By polling each thread's state.
    Polling = 2,
}

/// A thread, from its start or last `exec`. A repeated id renames the thread.
#[derive(Clone, PartialEq, Message)]
pub struct Thread {
    /// Unique in the recording, unlike `tid`, which the kernel reuses.
    #[prost(uint32, tag = 1)]
    pub id: u32,
    /// The kernel's process id.
    #[prost(uint32, tag = 2)]
    pub pid: u32,
    /// The kernel's thread id.
    #[prost(uint32, tag = 3)]
    pub tid: u32,
    /// The thread's name; empty if unknown.
    #[prost(string, tag = 4)]
    pub name: String,
}

/// Records that were produced but never reached the recording.
#[derive(Clone, PartialEq, Message)]
pub struct Loss {
    /// When the loss was noticed.
    #[prost(uint64, tag = 1)]
    pub time_ns: u64,
    /// How many records, or how many times for [`LossCause::Throttled`].
    #[prost(uint64, tag = 2)]
    pub count: u64,
    /// Why.
    #[prost(enumeration = "LossCause", tag = 3)]
    pub cause: i32,
}

/// Why records were lost.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Enumeration,
    serde::Serialize,
    serde::Deserialize,
)]
#[repr(i32)]
pub enum LossCause {
    /// The kernel's ring buffer was full.
    RingFull = 0,
    /// The PMU or the kernel dropped samples, though the ring buffer had room.
    Hardware = 1,
    /// The kernel paused sampling because it took too much time; the samples missed are unknown.
    Throttled = 2,
    /// The record could not be parsed.
    Malformed = 3,
    /// The enclave hook's log was full.
    EnclaveLog = 4,
}

/// A process, once it or the recording has ended. A repeated id adds only how it ended.
#[derive(Clone, PartialEq, Message)]
pub struct Process {
    /// Unique in the recording, unlike `pid`.
    #[prost(uint32, tag = 1)]
    pub id: u32,
    /// The kernel's process id.
    #[prost(uint32, tag = 2)]
    pub pid: u32,
    /// The `id` of the process that started it, or 0.
    #[prost(uint32, tag = 3)]
    pub parent: u32,
    /// Its last program's name, as the kernel has that.
    #[prost(string, tag = 4)]
    pub name: String,
    /// That program's arguments, with spaces between them, if they could be read.
    #[prost(string, optional, tag = 5)]
    pub command: Option<String>,
    /// When it began, unless it was running already.
    #[prost(uint64, optional, tag = 6)]
    pub start_ns: Option<u64>,
    /// When it ended, unless it outlived the recording.
    #[prost(uint64, optional, tag = 7)]
    pub end_ns: Option<u64>,
    /// Its threads' time on a CPU during the recording, if that was measured.
    #[prost(uint64, optional, tag = 8)]
    pub cpu_ns: Option<u64>,
    /// How it ended, as `wait` has that, if it is known.
    #[prost(int32, optional, tag = 9)]
    pub status: Option<i32>,
}

/// A process that was traced to its end has ended.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct ProcessEnd {
    /// The kernel's process id.
    #[prost(uint32, tag = 1)]
    pub pid: u32,
    /// Its status, if it exited.
    #[prost(int32, optional, tag = 2)]
    pub exit_code: Option<i32>,
    /// The signal that killed it, if one did.
    #[prost(int32, optional, tag = 3)]
    pub signal: Option<i32>,
}

/// The recording is complete up to this time. It dates the end of a file that was cut.
#[derive(Clone, PartialEq, Message)]
pub struct Progress {
    /// The time reached.
    #[prost(uint64, tag = 1)]
    pub time_ns: u64,
}

/// The last event of a recording that was closed properly.
#[derive(Clone, PartialEq, Message)]
pub struct Finish {
    /// When recording stopped.
    #[prost(uint64, tag = 1)]
    pub time_ns: u64,
    /// The launched command's exit code, if it exited.
    #[prost(int32, optional, tag = 2)]
    pub exit_code: Option<i32>,
    /// The signal that killed the launched command, if one did.
    #[prost(int32, optional, tag = 3)]
    pub signal: Option<i32>,
    /// The target's CPU time in user mode, over the recording.
    #[prost(uint64, optional, tag = 4)]
    pub user_ns: Option<u64>,
    /// The same in the kernel.
    #[prost(uint64, optional, tag = 5)]
    pub system_ns: Option<u64>,
    /// CPU time of the recorder itself.
    #[prost(uint64, optional, tag = 6)]
    pub recorder_ns: Option<u64>,
    /// Recording stopped before the target was done, or the target was running already.
    #[prost(bool, tag = 7)]
    pub is_partial: bool,
    /// The target's page faults, over the recording.
    #[prost(uint64, optional, tag = 8)]
    pub page_faults: Option<u64>,
}
