//! What every way of recording shares: the run loop, the recording, the target and its modules,
//! threads under ptrace, and memory that hooks write to.
//!
//! Internal to coreglass; this interface may change in any release.
#![forbid(unsafe_code)]

pub mod access;
pub mod chunks;
pub mod modules;
pub mod moved_text;
pub mod preload;
mod processes;
mod recording;
mod run;
pub mod spinning;
mod supervisor;
mod target;
pub mod threads;

use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use access::Obstacle;
use coreglass_linux::error_text;
pub use processes::Processes;
pub use recording::Recording;
pub use run::{Plan, Run, Source, Stop};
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

/// A panic on another thread must not keep this one from ending the run.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
