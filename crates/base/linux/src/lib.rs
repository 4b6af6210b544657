//! Safe wrappers over perf events, ptrace, shared memory, procfs and sysfs. All of the product's
//! unsafe code is here.
//!
//! Internal to coreglass; this interface may change in any release.
#![allow(unsafe_code)]

pub mod channel;
pub mod descriptor;
pub mod files;
pub mod launch;
pub mod memory;
pub mod offshoot;
pub mod perf;
pub mod pidfd;
pub mod probe;
pub mod procfs;
pub mod ptrace;
pub mod seccomp;
pub mod shared;
pub mod signals;
pub mod sleep;
pub mod smaps;
mod sockets;
pub mod sysfs;
pub mod system;
pub mod topology;

use std::io;

/// Turns the C library's "-1 and errno" into a result.
fn checked<T: PartialEq + From<i8>>(returned: T) -> io::Result<T> {
    if returned == T::from(-1) { Err(io::Error::last_os_error()) } else { Ok(returned) }
}

/// An error's text without the "(os error N)" that the standard library appends.
pub fn error_text(error: &io::Error) -> String {
    let text = error.to_string();
    text.split(" (os error").next().unwrap_or(&text).to_owned()
}
