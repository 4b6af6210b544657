//! What debuggers speak: GDB's remote protocol with its packets for traces, and LLDB's bundles.
//!
//! Internal to coreglass; this interface may change in any release.
#![forbid(unsafe_code)]

pub mod bundle;
mod server;
mod subject;
mod wire;

pub use server::{Connection, serve};
pub use subject::{Replay, Subject};
