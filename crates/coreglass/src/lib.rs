//! See what the CPU really did, from inside your own program.
//!
//! It uses the hardware where that exists, gets the answer by software where it does not, and says
//! which. A program written against one release keeps working in every later one.
#![forbid(unsafe_code)]

pub mod guest;
pub mod memory;
#[cfg(feature = "trace")]
pub mod trace;

/// The kernel's id of the calling thread.
pub fn thread_id() -> u32 {
    coreglass_linux::system::thread_id()
}
