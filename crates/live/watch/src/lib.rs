//! The live instruction mix of every process: as tables, on a screen, or for Prometheus.
//!
//! Internal to coreglass; this interface may change in any release.
#![forbid(unsafe_code)]

mod code;
mod evidence;
mod functions;
mod interval;
pub mod names;
pub mod output;
mod processes;
pub mod prometheus;
mod run;
pub mod screen;
mod services;

pub use coreglass_sampler::stream::Setup;
pub use interval::Interval;
pub use run::{Control, Ending, Options, Viewer, Watch};
