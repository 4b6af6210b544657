//! Turns a recording's samples and flow into tables, timelines and comparisons. It does no I/O.
//!
//! A [`Profile`] adds up the events, and a [`Selection`] applies the filters to that. Tables are made
//! from the selection, or for a trace from a [`Traced`], which replays the flow.
//!
//! Internal to coreglass; this interface may change in any release.
#![forbid(unsafe_code)]

mod accesses;
pub mod call_stack;
pub mod catalog;
mod caveats;
pub mod costs;
pub mod diff;
pub mod findings;
mod flow;
mod folded;
mod frames;
mod heading;
pub mod heap;
pub mod histogram;
pub mod hot_code;
mod listing;
pub mod locks;
mod memory;
pub mod mix;
pub mod page;
mod profile;
pub mod regions;
pub mod rules;
mod samples;
mod selection;
pub mod tables;
pub mod timeline;
mod toolchain;
pub mod waits;

pub use flow::calls::COLUMNS as CALL_COLUMNS;
pub use flow::{Checkpoints, Clock, FlowError, SliceLimits, Sum, Traced, Transfer};
pub use heading::Basis;
pub use memory::Extra;
pub use profile::{Detail, Emulation, Filter, Profile};
pub use selection::{NoSuchEvent, Selection};
pub use tables::functions::FunctionKey;
