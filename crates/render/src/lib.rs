//! Writes tables and timelines in each output format. Names from the target always stay text.
//!
//! Internal to coreglass; this interface may change in any release.
#![forbid(unsafe_code)]

pub mod csv;
pub mod dot;
mod flat;
pub mod folded;
pub mod json;
pub mod perfetto;
pub mod text;
