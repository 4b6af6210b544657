//! One module for each subcommand: its arguments, and the calls that carry it out.

pub mod doctor;
pub mod export;
pub mod record;
pub mod report;

/// Where `record` writes and the others read, unless told otherwise.
const DEFAULT_RECORDING: &str = "coreglass.rec";
