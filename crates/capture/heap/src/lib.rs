//! The hook that logs a launched program's allocations (in `hook`), and the reader of its log.
//!
//! Internal to coreglass; this interface may change in any release.
#![forbid(unsafe_code)]

mod log;

pub use log::{Entry, Kind, LINE, Log, Purpose};

/// The hook, as a shared library.
pub const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/hook.so"));
/// Through which the hook finds its log.
pub const LOG_VARIABLE: &str = "COREGLASS_HEAP_LOG";

/// The names under which the hook and its log appear among a process's mappings.
pub const NAME: &str = "coreglass-heap";
