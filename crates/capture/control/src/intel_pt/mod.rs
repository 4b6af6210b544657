//! Capture by Intel PT, through perf events.

mod buffers;
mod capture;
pub mod proof;
mod request;
mod streams;
mod unit;

pub(crate) use buffers::Hardware;
pub use capture::{buffer_size, trace};
pub use request::Request;
pub use unit::{Timing, Unit};
