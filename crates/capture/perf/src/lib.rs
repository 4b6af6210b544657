//! Turns perf records into events, the same way whether they come from the kernel or from a file.
//!
//! Internal to coreglass; this interface may change in any release.
#![forbid(unsafe_code)]

pub mod convert;
mod decode;
pub mod export;
pub mod file;
pub mod journal;
pub mod record;
mod running;
mod sorter;
mod source;

pub use decode::{Decoded, Decoder, Occupancy, SpePackets};
pub use running::describe_running;
pub use sorter::Sorter;
pub use source::describe_event;
