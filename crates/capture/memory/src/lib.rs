//! The hardware that samples and counts memory accesses: choosing its events from sysfs, and
//! reading what it says. Nothing here knows a CPU by its model number, but for SPE's source codes.
//! There is also a model of caches, for when accesses are traced.
//!
//! Internal to coreglass; this interface may change in any release.
#![forbid(unsafe_code)]

pub mod caches;
pub mod controllers;
pub mod events;
pub mod measurement;
mod per_process;
pub mod source;
pub mod spe;
pub mod thread;

pub use per_process::PerProcess;
pub use source::DataSource;
