//! Events that say everything that threads ran, and which code was in memory when they did.
//!
//! A *space* is one address space. Its *epoch* starts at 0 and goes up whenever code that has run
//! is replaced, so that an address has one meaning within a space and an epoch.

use prost::{Enumeration, Message};

use crate::flow::Gap;

/// The recording holds flow rather than samples.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Tracing {
    /// What made the trace.
    #[prost(enumeration = "Engine", tag = 1)]
    pub engine: i32,
    /// How much of the flow was kept.
    #[prost(enumeration = "Kept", tag = 2)]
    pub kept: i32,
    /// Every call and return has a time stamp.
    #[prost(bool, tag = 3)]
    pub timed: bool,
    /// The rounds of each `rep` instruction are counted.
    #[prost(bool, tag = 4)]
    pub counts_rounds: bool,
    /// Only what is in a [`Region`] that is collected is to be counted.
    #[prost(bool, tag = 5)]
    pub is_within: bool,
    /// The psABI's level of the CPU that the target was told of, or 0 for the machine's own.
    #[prost(uint32, tag = 6)]
    pub cpu_level: u32,
    /// Addresses and random numbers were the same as in any other run.
    #[prost(bool, tag = 7)]
    pub is_repeatable: bool,
}

/// What makes a trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum Engine {
    /// The binary translator.
    Software = 0,
    /// The CPU, or whatever wrote a file of its packets.
    IntelPt = 1,
    /// An emulator, whose [`Steps`](super::Steps) take the place of packets.
    Emulator = 2,
}

/// How much of the flow a recording keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum Kept {
    /// All of it, as [`Packets`].
    Whole = 0,
    /// How often each instruction ran, as [`Counts`].
    Counts = 1,
    /// Each thread's last [`Packets`].
    LastStretch = 2,
}

/// A stretch of one thread's Intel PT trace. It starts at a sync point, and decodes alone.
#[derive(Clone, PartialEq, Message)]
pub struct Packets {
    /// The [`Thread`](super::Thread).
    #[prost(uint32, tag = 1)]
    pub thread: u32,
    /// Its place among the thread's stretches, from 0. A missing number is a gap.
    #[prost(uint64, tag = 2)]
    pub sequence: u64,
    /// The address space.
    #[prost(uint32, tag = 3)]
    pub space: u32,
    /// The epoch of the code that ran.
    #[prost(uint32, tag = 4)]
    pub epoch: u32,
    /// When it starts.
    #[prost(uint64, tag = 5)]
    pub start_ns: u64,
    /// When it ends.
    #[prost(uint64, tag = 6)]
    pub end_ns: u64,
    /// The time-stamp counter at the start. Time stamps in the packets are placed in proportion.
    #[prost(uint64, tag = 7)]
    pub start_ticks: u64,
    /// The time-stamp counter at the end.
    #[prost(uint64, tag = 8)]
    pub end_ticks: u64,
    /// The next instruction to run, unless the packets end with tracing off.
    #[prost(uint64, optional, tag = 9)]
    pub end_address: Option<u64>,
    /// A return to the matching call may be written as a taken branch, as hardware does.
    #[prost(bool, tag = 10)]
    pub compresses_returns: bool,
    /// The packets, as one zstd frame.
    #[prost(bytes, tag = 11)]
    pub packed: Vec<u8>,
    /// Why something that ran just before it is unknown.
    #[prost(enumeration = "Gap", optional, tag = 12)]
    pub gap: Option<i32>,
    /// Moments at which the time is known, each as the instructions since the one before. With
    /// these, the packets' own time stamps are only for other tools.
    #[prost(uint64, repeated, tag = 13)]
    pub moment_instructions: Vec<u64>,
    /// The same moments, each as the time since the one before.
    #[prost(uint64, repeated, tag = 14)]
    pub moment_ns: Vec<u64>,
    /// Unless it is 0, the frame holds tokens of this [`TokenTable`] in place of most packets.
    #[prost(uint32, tag = 15)]
    pub token_table: u32,
}

/// What some of a table's tokens stand for, by column.
#[derive(Clone, PartialEq, Message)]
pub struct TokenTable {
    /// The table.
    #[prost(uint32, tag = 1)]
    pub id: u32,
    /// The number of the first of these tokens.
    #[prost(uint32, tag = 2)]
    pub first: u32,
    /// The run-time address at which each one's path starts.
    #[prost(uint64, repeated, tag = 3)]
    pub starts: Vec<u64>,
    /// Whether each path ends in a computed branch, whose TIP is not among its packets.
    #[prost(bool, repeated, tag = 4)]
    pub ends_computed: Vec<bool>,
    /// Each path's packets.
    #[prost(bytes, repeated, tag = 5)]
    pub packets: Vec<Vec<u8>>,
}

/// The CPU that wrote a trace, and how its clocks relate. A number that is unknown is 0.
#[derive(Clone, Copy, PartialEq, Eq, Message)]
pub struct Processor {
    /// As `/proc/cpuinfo` has it, if the CPU is Intel's.
    #[prost(uint32, tag = 1)]
    pub family: u32,
    /// Likewise.
    #[prost(uint32, tag = 2)]
    pub model: u32,
    /// Likewise.
    #[prost(uint32, tag = 3)]
    pub stepping: u32,
    /// The kernel's nanoseconds are `time_zero + (ticks * time_multiplier >> time_shift)`.
    #[prost(uint64, tag = 4)]
    pub time_zero: u64,
    /// See `time_zero`.
    #[prost(uint32, tag = 5)]
    pub time_multiplier: u32,
    /// See `time_zero`.
    #[prost(uint32, tag = 6)]
    pub time_shift: u32,
    /// The time-stamp counter ticks this often while the crystal ticks `crystal_ticks` times.
    #[prost(uint32, tag = 7)]
    pub counter_ticks: u32,
    /// See `counter_ticks`.
    #[prost(uint32, tag = 8)]
    pub crystal_ticks: u32,
    /// The time-stamp counter's ticks for each of the bus.
    #[prost(uint32, tag = 9)]
    pub nominal_ratio: u32,
    /// An MTC packet comes when this bit of the crystal's count changes.
    #[prost(uint32, tag = 10)]
    pub mtc_period: u32,
}

impl Processor {
    /// The kernel's time at a reading of the time-stamp counter.
    pub fn time_ns(&self, ticks: u64) -> u64 {
        let scaled = u128::from(ticks) * u128::from(self.time_multiplier);
        self.time_zero.wrapping_add(scaled.wrapping_shr(self.time_shift) as u64)
    }
}

/// How often a thread ran stretches of straight-line code since its last such event, by column.
#[derive(Clone, PartialEq, Message)]
pub struct Counts {
    /// The [`Thread`](super::Thread).
    #[prost(uint32, tag = 1)]
    pub thread: u32,
    /// The address space.
    #[prost(uint32, tag = 2)]
    pub space: u32,
    /// When they were read.
    #[prost(uint64, tag = 3)]
    pub time_ns: u64,
    /// Each stretch's first run-time address, less that of the stretch before.
    #[prost(sint64, repeated, tag = 4)]
    pub start_steps: Vec<i64>,
    /// Each stretch's length in bytes.
    #[prost(uint32, repeated, tag = 5)]
    pub sizes: Vec<u32>,
    /// The epoch of each stretch's code.
    #[prost(uint32, repeated, tag = 6)]
    pub epochs: Vec<u32>,
    /// Whether each ended by taking a direct branch.
    #[prost(bool, repeated, tag = 7)]
    pub taken: Vec<bool>,
    /// How often each ran.
    #[prost(uint64, repeated, tag = 8)]
    pub times: Vec<u64>,
    /// The `rep` instructions that ran.
    #[prost(message, repeated, tag = 9)]
    pub repeats: Vec<Repeat>,
}

/// The rounds that one `rep` instruction made, over all of its runs.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Repeat {
    /// Its run-time address.
    #[prost(uint64, tag = 1)]
    pub address: u64,
    /// The epoch of its code.
    #[prost(uint32, tag = 2)]
    pub epoch: u32,
    /// How many.
    #[prost(uint64, tag = 3)]
    pub rounds: u64,
}

/// Code that is in memory from an epoch on, until a later one covers it.
#[derive(Clone, PartialEq, Message)]
pub struct Mapped {
    /// The address space.
    #[prost(uint32, tag = 1)]
    pub space: u32,
    /// The first epoch in which it holds.
    #[prost(uint32, tag = 2)]
    pub epoch: u32,
    /// Its run-time address.
    #[prost(uint64, tag = 3)]
    pub start: u64,
    /// The [`Module`](super::Module) that it belongs to.
    #[prost(uint32, tag = 4)]
    pub module: u32,
    /// Its address in that module.
    #[prost(uint64, tag = 5)]
    pub address: u64,
    /// The [`Content`].
    #[prost(uint32, tag = 6)]
    pub content: u32,
}

/// Bytes of code, stored once however many processes map them.
#[derive(Clone, PartialEq, Message)]
pub struct Content {
    /// What [`Mapped`] refers to it by.
    #[prost(uint32, tag = 1)]
    pub id: u32,
    /// The bytes.
    #[prost(bytes, tag = 2)]
    pub bytes: Vec<u8>,
}

/// What happened where a thread's flow ends, if it is a crash or a trigger.
#[derive(Clone, PartialEq, Message)]
pub struct Ending {
    /// The [`Thread`](super::Thread).
    #[prost(uint32, tag = 1)]
    pub thread: u32,
    /// In a few words, such as "was killed by SIGSEGV at address 0x0".
    #[prost(string, tag = 2)]
    pub what: String,
    /// The last call to return is what it ended for.
    #[prost(bool, tag = 3)]
    pub after_slow_call: bool,
}

/// A call of the trigger function that was slow. All of its stretches are kept.
#[derive(Clone, PartialEq, Message)]
pub struct SlowCall {
    /// The [`Thread`](super::Thread).
    #[prost(uint32, tag = 1)]
    pub thread: u32,
    /// The function, as the user named it.
    #[prost(string, tag = 2)]
    pub function: String,
    /// The [`Packets::sequence`] of the stretch that starts with it. If it began on another thread, as a
    /// goroutine's call may, this is the same as `end_stretch`.
    #[prost(uint64, tag = 3)]
    pub first_stretch: u64,
    /// That of the stretch that starts with its return.
    #[prost(uint64, tag = 4)]
    pub end_stretch: u64,
    /// When it was made.
    #[prost(uint64, tag = 5)]
    pub start_ns: u64,
    /// How long it took, without `own_ns`.
    #[prost(uint64, tag = 6)]
    pub duration_ns: u64,
    /// How long its thread waited for the tracer, mostly between two of its stretches.
    #[prost(uint64, tag = 7)]
    pub own_ns: u64,
    /// How much of its duration the thread was on a CPU, if the kernel counts that.
    #[prost(uint64, optional, tag = 8)]
    pub running_ns: Option<u64>,
    /// How much it was waiting for one, likewise.
    #[prost(uint64, optional, tag = 9)]
    pub preempted_ns: Option<u64>,
}

impl SlowCall {
    /// The rest of its duration.
    pub fn blocked_ns(&self) -> Option<u64> {
        Some(self.duration_ns.saturating_sub(self.running_ns?).saturating_sub(self.preempted_ns?))
    }
}

/// Intel PT as it came from the CPU and the kernel. Only a recording that was cut while it was being
/// captured has these, from its second event on. Each has the setting, packets, or records.
#[derive(Clone, PartialEq, Message)]
pub struct Undecoded {
    /// The CPU.
    #[prost(message, optional, tag = 1)]
    pub processor: Option<Processor>,
    /// A reading of the time-stamp counter from the start.
    #[prost(uint64, tag = 2)]
    pub recent_ticks: u64,
    /// What to add to the times of the records, with wrapping.
    #[prost(uint64, tag = 3)]
    pub shift_ns: u64,
    /// The address filters, in the kernel's syntax.
    #[prost(string, tag = 4)]
    pub filters: String,
    /// The CPU whose buffer the packets are of.
    #[prost(uint32, optional, tag = 5)]
    pub cpu: Option<u32>,
    /// Or else the thread, by the kernel's id.
    #[prost(uint32, optional, tag = 6)]
    pub tid: Option<u32>,
    /// The next packets of that buffer. If there are none, some were lost.
    #[prost(bytes, tag = 7)]
    pub packets: Vec<u8>,
    /// Whole perf records, each of which ends with its thread, its time and its CPU.
    #[prost(bytes, tag = 8)]
    pub records: Vec<u8>,
}

/// From here on a thread's work belongs to another part of the run, or is or is not collected. Before its first
/// such event, a thread is collected in part 0. Its later [`Counts`] and simulations follow this in the file.
#[derive(Clone, Copy, PartialEq, Eq, Message)]
pub struct Region {
    /// The [`Thread`](super::Thread).
    #[prost(uint32, tag = 1)]
    pub thread: u32,
    /// When it begins.
    #[prost(uint64, tag = 2)]
    pub time_ns: u64,
    /// The first of its stretches of [`Packets`].
    #[prost(uint64, tag = 3)]
    pub first_stretch: u64,
    /// Within a process, later parts have higher numbers.
    #[prost(uint32, tag = 4)]
    pub part: u32,
    /// Whether the program, and whoever traced it, wanted it counted.
    #[prost(bool, tag = 5)]
    pub is_collected: bool,
}

/// A program has ended a part of its run by one of Callgrind's client requests.
#[derive(Clone, PartialEq, Eq, Message)]
pub struct PartEnd {
    /// The [`Thread`](super::Thread) that asked.
    #[prost(uint32, tag = 1)]
    pub thread: u32,
    /// When.
    #[prost(uint64, tag = 2)]
    pub time_ns: u64,
    /// See [`Region::part`].
    #[prost(uint32, tag = 3)]
    pub part: u32,
    /// What the program calls it, which may be nothing. It has none if it asked for the counts to be zeroed.
    #[prost(string, optional, tag = 4)]
    pub label: Option<String>,
}
