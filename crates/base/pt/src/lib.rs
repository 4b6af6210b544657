//! Intel Processor Trace: packets to flow, and back.
//!
//! The packets are those of Intel's Software Developer's Manual, volume 3, "Intel Processor Trace".
//!
//! Internal to coreglass; this interface may change in any release.
#![forbid(unsafe_code)]

mod count;
mod decoder;
mod edges;
mod graph;
pub mod hardware;
mod image;
pub mod joined;
pub mod packet;
mod replay;
pub mod rounds;
pub mod stretch;
pub mod tokens;
mod trace;

pub use image::{Code, Image, Window};
pub use trace::Trace;
