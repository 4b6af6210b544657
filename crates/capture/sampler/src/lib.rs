//! Samples live programs, through perf events or, where those are denied, through ptrace.
//!
//! Internal to coreglass; this interface may change in any release.
#![forbid(unsafe_code)]

mod asking;
pub mod doctor;
mod enclaves;
pub mod event_list;
mod events;
mod looking;
mod memory;
mod pipeline;
mod ptrace;
mod session;
mod stack_size;
mod usage;
mod working_set;

use coreglass_recorder::{Error, Obstacle, Target, access};
pub use enclaves::{Enclaves, Exits};
pub use events::stream;
pub use memory::{Allocations, Memory};
pub use session::record;

/// How to take samples.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// The best that this machine offers.
    Auto,
    /// Hardware counters, or fail.
    Hardware,
    /// The kernel's timer, or fail.
    Timer,
    /// ptrace, which only works for a command.
    Ptrace,
}

/// What to record, and how.
#[derive(Clone, Debug)]
pub struct Options {
    /// What to record.
    pub target: Target,
    /// How to take samples.
    pub method: Method,
    /// Samples a second for each running thread; `None` for the method's default.
    pub rate_hz: Option<u64>,
    /// How long to wait before recording.
    pub delay_ns: u64,
    /// How long to record, at most.
    pub duration_ns: Option<u64>,
    /// Whether to record time off the CPU.
    pub off_cpu: bool,
    /// Whether a command's runtime may be given options that make it name its code.
    pub asks_runtimes: bool,
    /// Whether and how to record which data is accessed.
    pub memory: Option<Memory>,
    /// Whether to profile a command's heap.
    pub heap: bool,
    /// Which of its blocks are followed for that, or to name its data.
    pub allocations: Allocations,
    /// How often to count the pages that were touched, if at all.
    pub working_set_interval_ns: Option<u64>,
    /// Whether and how to log what crosses the boundaries of a command's enclaves.
    pub enclaves: Option<Enclaves>,
}
