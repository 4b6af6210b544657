//! One module for each subcommand: its arguments, and the calls that carry it out.

mod capture;
pub mod diff;
pub mod doctor;
pub mod export;
pub mod guest;
pub mod hook;
pub mod manual;
pub mod record;
pub mod report;
pub mod serve;
pub mod trace;
pub mod valgrind;
pub mod watch;

/// Where `record` and `trace` write and the others read, unless told otherwise.
const DEFAULT_RECORDING: &str = "coreglass.rec";
