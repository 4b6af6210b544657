//! What sampling and tracing share: the target, the signals that end a recording, and the reasons
//! why one may be refused.
//!
//! Internal to coreglass; this interface may change in any release.
#![forbid(unsafe_code)]

pub mod access;
pub mod preload;
mod supervisor;
mod target;

use std::io;

pub use access::Obstacle;
use coreglass_linux::error_text;
pub use supervisor::{Listener, Outcome, Supervisor};
pub use target::Target;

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
    /// For `map_err`.
    pub fn while_trying(action: &'static str) -> impl Fn(io::Error) -> Self {
        move |cause| Self::System { action, cause }
    }
}
