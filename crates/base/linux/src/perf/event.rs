//! An open perf event.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, RawFd};

use super::abi::Attr;
use crate::checked;

const FLAG_PID_CGROUP: libc::c_ulong = 1 << 2;
const FLAG_FD_CLOEXEC: libc::c_ulong = 1 << 3;
const IOC_ENABLE: u32 = 0x2400;
const IOC_DISABLE: u32 = 0x2401;
const IOC_PERIOD: u32 = 0x4008_2404;
const IOC_SET_OUTPUT: u32 = 0x2405;
const IOC_SET_FILTER: u32 = 0x4008_2406;
const IOC_ID: u32 = 0x8008_2407;

/// Whose activity an event watches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// The calling thread.
    Caller,
    /// One thread, and with the inherit flag all that it starts later.
    Thread(u32),
    /// The cgroup whose directory is open under this descriptor.
    Cgroup(RawFd),
    /// Everything.
    Machine,
}

/// An open perf event.
#[derive(Debug)]
pub struct PerfEvent(File);

impl PerfEvent {
    /// Opens an event on one CPU, or on whichever the thread runs on.
    pub fn open(attr: &Attr, scope: Scope, cpu: Option<u32>) -> io::Result<Self> {
        Self::open_under(None, attr, scope, cpu)
    }

    /// As [`Self::open`], in the group of `leader` if there is one.
    pub fn open_under(
        leader: Option<&Self>,
        attr: &Attr,
        scope: Scope,
        cpu: Option<u32>,
    ) -> io::Result<Self> {
        let group = leader.map_or(-1, |leader| leader.0.as_raw_fd());
        let mut attr = Attr { size: size_of::<Attr>() as u32, ..*attr };
        let (pid, flags) = match scope {
            Scope::Caller => (0, FLAG_FD_CLOEXEC),
            Scope::Thread(tid) => (tid as i32, FLAG_FD_CLOEXEC),
            Scope::Cgroup(directory) => (directory, FLAG_FD_CLOEXEC | FLAG_PID_CGROUP),
            Scope::Machine => (-1, FLAG_FD_CLOEXEC),
        };
        let cpu = cpu.map_or(-1, |cpu| cpu as i32);
        // SAFETY: `attr` is writable and as large as its `size` field says.
        let fd = checked(unsafe {
            libc::syscall(libc::SYS_perf_event_open, &raw mut attr, pid, cpu, group, flags)
        })?;
        // SAFETY: the descriptor is new, so nothing else owns it.
        Ok(Self(unsafe { File::from_raw_fd(fd as RawFd) }))
    }

    /// Starts or stops the event and every copy that threads have inherited.
    pub fn set_enabled(&self, enabled: bool) -> io::Result<()> {
        self.command(if enabled { IOC_ENABLE } else { IOC_DISABLE }, 0)
    }

    /// Changes its period, and that of copies which threads inherit from now on.
    pub fn set_period(&self, period: u64) -> io::Result<()> {
        // SAFETY: this request reads one `u64`, which outlives the call.
        checked(unsafe { libc::ioctl(self.0.as_raw_fd(), IOC_PERIOD as _, &raw const period) })
            .map(drop)
    }

    /// Sends the event's records to the ring of the event open as `owner`, on the same CPU.
    pub fn redirect_to(&self, owner: RawFd) -> io::Result<()> {
        self.command(IOC_SET_OUTPUT, owner as libc::c_ulong)
    }

    /// Has each of its samples end the [`wait_for_nudge`](crate::signals::wait_for_nudge) of a thread of
    /// ours, or with none stops that. Unlike a ring's watermark, this can be changed at any time.
    pub fn nudge(&self, tid: Option<u32>) -> io::Result<()> {
        const SET_SIGNAL: i32 = 10;
        const SET_OWNER: i32 = 15;
        const OWNER_IS_THREAD: i32 = 0;
        let (fd, owner) = (self.0.as_raw_fd(), [OWNER_IS_THREAD, tid.unwrap_or(0) as i32]);
        // SAFETY: `owner` has the layout of `f_owner_ex`, and the other two calls take numbers.
        unsafe {
            checked(libc::fcntl(fd, SET_SIGNAL, crate::signals::NUDGE))?;
            checked(libc::fcntl(fd, SET_OWNER, owner.as_ptr()))?;
            checked(libc::fcntl(fd, libc::F_SETFL, tid.map_or(0, |_| libc::O_ASYNC))).map(drop)
        }
    }

    /// Sets its address filters, in the kernel's syntax.
    pub fn set_filter(&self, filters: &str) -> io::Result<()> {
        let text = std::ffi::CString::new(filters)?;
        // SAFETY: this request reads one string, which outlives the call.
        checked(unsafe { libc::ioctl(self.0.as_raw_fd(), IOC_SET_FILTER as _, text.as_ptr()) })
            .map(drop)
    }

    /// The id that its records carry.
    pub fn id(&self) -> io::Result<u64> {
        let mut id = 0u64;
        // SAFETY: this request writes one u64 through the pointer.
        checked(unsafe { libc::ioctl(self.0.as_raw_fd(), IOC_ID as _, &raw mut id) })?;
        Ok(id)
    }

    /// Its count, then the first other value that its `read_format` asks for, or 0.
    pub fn read(&self) -> io::Result<[u64; 2]> {
        let mut values = [0u64; 2];
        match (&self.0).read(bytemuck::bytes_of_mut(&mut values))? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => Ok(values),
        }
    }

    fn command(&self, request: u32, argument: libc::c_ulong) -> io::Result<()> {
        // SAFETY: the requests passed here take a plain number and touch no memory.
        checked(unsafe { libc::ioctl(self.0.as_raw_fd(), request as _, argument) }).map(drop)
    }
}

/// A plain file can stand in for an event, with a test in the kernel's place.
impl From<File> for PerfEvent {
    fn from(file: File) -> Self {
        Self(file)
    }
}

impl AsFd for PerfEvent {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Whether `perf_event_open` is answered by something other than the kernel's own code.
///
/// That code refuses unknown flags with EINVAL before it checks any permission. Another error
/// comes from a seccomp filter, or from a kernel built without perf events.
pub fn is_filtered_or_absent() -> bool {
    let no_attr = std::ptr::null::<Attr>();
    // SAFETY: the call fails on its flags, and a null pointer could at worst give EFAULT.
    let result = checked(unsafe {
        libc::syscall(libc::SYS_perf_event_open, no_attr, 0, -1, -1, libc::c_ulong::MAX)
    });
    result.is_err_and(|error| error.raw_os_error() != Some(libc::EINVAL))
}
