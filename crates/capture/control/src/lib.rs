//! Starts, stops and reads the traces of a process, by Intel PT or by translation.
//!
//! Internal to coreglass; this interface may change in any release.
#![forbid(unsafe_code)]

mod debuggee;
pub mod intel_pt;
mod session;
mod traces;

pub use coreglass_perf::convert::Owner;
pub use coreglass_recorder::threads::Watch;
pub use coreglass_tracer::{HaltCause, LastWrite, Place, Writer};
pub use debuggee::Engine;
pub use session::{End, Event, Motion, Session};
pub use traces::{Config, Error, Part, Recorder, Trace, TraceId, Traces, part_at};
