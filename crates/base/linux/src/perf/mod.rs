//! The kernel's perf events: their description, their descriptors and their ring buffers.

pub mod abi;
mod event;
mod ring;

pub use event::{PerfEvent, Scope, is_filtered_or_absent};
pub use ring::Ring;
