//! Records what an emulated machine runs, from QEMU, or from a trace of QEMU, Renode or Spike.
//!
//! Internal to coreglass; this interface may change in any release.
#![forbid(unsafe_code)]

mod instruction_set;
mod kernel;
// These two are public for the fuzzer alone.
#[doc(hidden)]
pub mod program;
#[doc(hidden)]
pub mod qemu;
mod traces;

pub use qemu::{Options, record};
pub use traces::{Format, HEAD, import};
