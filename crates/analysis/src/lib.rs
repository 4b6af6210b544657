//! Turns a recording's events into tables and timelines. It does no I/O.
//!
//! Internal to coreglass; this interface may change in any release.
#![forbid(unsafe_code)]

mod catalog;
mod caveats;
mod frames;
mod lines;
pub mod mix;
mod profile;
mod selection;
mod timeline;
mod views;
mod waits;

pub use profile::{Filter, Profile};
pub use selection::{Selection, UnknownEvent};
pub use timeline::Timeline;
pub use views::{FunctionKey, OffCpuKey, View};
