//! Records what an emulated machine runs, from QEMU, or from a trace of QEMU, Renode or Spike.
//!
//! Internal to coreglass; this interface may change in any release.
#![forbid(unsafe_code)]

mod instruction_set;
mod program;
mod qemu;
mod traces;

pub use qemu::{Options, record};
pub use traces::{Format, HEAD, import};
