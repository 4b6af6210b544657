//! Samples live programs, through perf events or, where those are denied, through ptrace.
//!
//! Internal to coreglass; this interface may change in any release.
#![forbid(unsafe_code)]

mod access;
pub mod doctor;
mod events;
mod pipeline;
mod ptrace;
mod session;
mod stack_size;
mod target;

use std::io;

pub use access::Obstacle;
use coreglass_linux::error_text;
pub use session::{Listener, Outcome, record};
pub use target::Target;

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
}

/// Why recording could not start or go on.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The command could not be executed.
    #[error("cannot run {program}: {}", error_text(.cause))]
    Exec {
        /// Its first word.
        program: String,
        /// What `exec` said.
        cause: io::Error,
    },
    /// Something about this machine or the target stands in the way.
    #[error("cannot {action}: {}; {}", .obstacle.cause, .obstacle.fix)]
    Blocked {
        /// What was tried.
        action: String,
        /// What is in the way.
        obstacle: Obstacle,
    },
    /// A system call failed that seldom does.
    #[error("cannot {action}: {}", error_text(.cause))]
    System {
        /// What was tried.
        action: &'static str,
        /// What the kernel said.
        cause: io::Error,
    },
}

impl Error {
    fn while_trying(action: &'static str) -> impl Fn(io::Error) -> Self {
        move |cause| Self::System { action, cause }
    }
}
