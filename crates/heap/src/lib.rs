//! The hook that logs a launched program's allocations (`hook.c`), and the reader of its log.
//!
//! Internal to coreglass; this interface may change in any release.
#![forbid(unsafe_code)]

mod log;
mod preload;

pub use log::{Entry, Kind, Log};
pub use preload::Hook;

/// The names under which the hook and its log appear among a process's mappings.
pub const NAME: &str = "coreglass-heap";
