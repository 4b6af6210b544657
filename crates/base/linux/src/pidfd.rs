//! How a process ended, for one who is not its parent.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::checked;

/// `PIDFD_GET_INFO`, for the first 64 bytes of `struct pidfd_info`.
const GET_INFO: u32 = 0xc040_ff0b;
const INFO_EXIT: u64 = 1 << 3;

#[repr(C)]
#[derive(Default)]
struct Info {
    mask: u64,
    cgroup: u64,
    ids: [u32; 11],
    exit_code: i32,
}

/// A handle on a process.
pub struct Pidfd(OwnedFd);

impl Pidfd {
    /// It fails once the process has been waited for.
    pub fn open(pid: u32) -> io::Result<Self> {
        let pid = Pid::from_raw(pid as i32).ok_or(io::ErrorKind::InvalidInput)?;
        Ok(Self(pidfd_open(pid, PidfdFlags::empty())?))
    }

    /// The status that its parent's `wait` got, or `None` until then. Linux keeps that since 6.15.
    pub fn status(&self) -> io::Result<Option<i32>> {
        let mut info = Info { mask: INFO_EXIT, ..Info::default() };
        // SAFETY: the request reads and writes 64 bytes, which is the size of `info`.
        checked(unsafe { libc::ioctl(self.0.as_raw_fd(), GET_INFO as _, &raw mut info) })?;
        Ok((info.mask & INFO_EXIT != 0).then_some(info.exit_code))
    }
}
