//! Opens any input, orders the passes over it, and holds the list of views and the exports.
//!
//! Internal to coreglass; this interface may change in any release.
#![forbid(unsafe_code)]

pub mod export;
mod flow;
mod input;
mod sources;
pub mod views;

pub use input::Input;
pub use input::formats::{ELF_MAGIC, is_profile};
pub use sources::SourceSearch;
