//! Turns a recording's events into tables and timelines. It does no I/O.
//!
//! Internal to coreglass; this interface may change in any release.
#![forbid(unsafe_code)]

pub mod call_stack;
mod catalog;
mod caveats;
pub mod diff;
mod enclave;
mod exported;
mod findings;
mod flow;
mod folded;
mod frames;
mod guest;
mod hot_code;
mod identity;
mod lines;
mod memory;
pub mod mix;
mod page;
mod profile;
mod selection;
mod study;
mod timeline;
mod toolchain;
mod views;
mod waits;

pub use enclave::{Crossed, EnclaveKey, EnclaveOptions, Plot};
pub use exported::{Exported, exported};
pub use flow::{Clock, FlowError, SliceLimits, Traced};
pub use guest::{GuestFlow, GuestOptions, InterruptKey};
pub use hot_code::OwnInstruction;
pub use page::Sources;
pub use profile::{Filter, Profile};
pub use selection::{Inapplicable, Selection};
pub use study::{Study, if_any};
pub use timeline::Timeline;
pub use views::off_cpu::Waiting;
pub use views::{FunctionKey, MemoryKey, OffCpuKey, SharingKey, Unanswerable, View, WorkingSetKey};
