//! Writes tables and timelines in each output format. Names from the target always stay text.
//!
//! Internal to coreglass; this interface may change in any release.
#![forbid(unsafe_code)]

pub mod callgrind;
pub mod caveat;
pub mod csv;
pub mod dot;
mod excerpt;
pub mod firefox;
mod flat;
pub mod folded;
pub mod html;
pub mod json;
pub mod lcov;
pub mod llvm_profile;
pub mod parquet;
pub mod perfetto;
pub mod pprof;
pub mod text;
