//! What another process's descriptor is, as far as that decides how a call on it blocks.

use std::io::IoSliceMut;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{AddressFamily, RecvFlags, ReturnFlags, SocketType, sockopt};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use rustix::termios::{LocalModes, SpecialCodeIndex};

use crate::procfs::Procfs;

/// The major number of `/dev/zero`, `/dev/urandom` and their kin.
const MEMORY_DEVICES: u32 = 1;
/// `/dev/ptmx`, which gives the settings of the terminal at its other end as its own.
const TERMINAL_MASTER: (u32, u32) = (5, 2);
const TERMINALS: [std::ops::RangeInclusive<u32>; 5] =
    [4..=5, 136..=143, 166..=166, 188..=188, 204..=204];

/// A descriptor on which calls block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Descriptor {
    /// A pipe or a FIFO.
    Pipe,
    /// A regular file or a disk.
    File,
    /// A device that always has as much as is asked for.
    Endless,
    /// A terminal. Both numbers are 0 if it reads by lines.
    Terminal {
        /// `VMIN`: the bytes that a read waits for.
        least: u64,
        /// `VTIME`: how long it waits.
        timeout_ns: u64,
    },
    /// A socket. What may not be asked is left at its default.
    Socket(Socket),
}

/// A socket's options.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Socket {
    /// Whether it carries bytes and not messages, if that is known.
    pub is_stream: Option<bool>,
    /// For a Unix socket, the size of its send buffer.
    pub local_buffer: Option<u64>,
    /// `SO_RCVLOWAT`: the bytes that a read waits for.
    pub least: u64,
    /// `SO_PEEK_OFF` is on, so that each peek goes on where the last one ended.
    pub peeks_advance: bool,
    /// `SO_SNDTIMEO`.
    pub send_timeout_ns: Option<u64>,
    /// `SO_RCVTIMEO`.
    pub receive_timeout_ns: Option<u64>,
}

impl Descriptor {
    /// Descriptor `number` of a thread of process `pid`; `None` if it does not block or is unknown.
    pub fn of(procfs: &Procfs, (pid, tid): (u32, u32), number: u32) -> Option<Self> {
        let file = procfs.path(tid, &format!("fd/{number}")).metadata().ok()?;
        let (kind, device) = (file.file_type(), file.rdev());
        let (major, minor) = (rustix::fs::major(device), rustix::fs::minor(device));
        if kind.is_file() || kind.is_block_device() {
            return Some(Self::File);
        } else if kind.is_char_device() && major == MEMORY_DEVICES {
            return Some(Self::Endless).filter(|_| matches!(minor, 5 | 7..=9));
        } else if procfs.descriptor_flags(tid, number)? & libc::O_NONBLOCK != 0 {
            return None;
        }
        let is_terminal = TERMINALS.iter().any(|majors| majors.contains(&major));
        if kind.is_fifo() {
            Some(Self::Pipe)
        } else if kind.is_socket() {
            Some(Self::Socket(copy(pid, number).and_then(socket).unwrap_or_default()))
        } else if kind.is_char_device() && is_terminal {
            let own = ((major, minor) != TERMINAL_MASTER).then(|| copy(pid, number)).flatten();
            let (least, timeout_ns) = own.and_then(raw_terminal).unwrap_or_default();
            Some(Self::Terminal { least, timeout_ns })
        } else {
            None
        }
    }
}

/// The device and inode of a thread's descriptor, which tell whether its number has been used again.
pub fn identity(procfs: &Procfs, tid: u32, number: u32) -> Option<(u64, u64)> {
    procfs.path(tid, &format!("fd/{number}")).metadata().ok().map(|file| (file.dev(), file.ino()))
}

/// How many bytes a read from a socket or a terminal of process `pid` would find.
pub fn bytes_waiting(pid: u32, number: u32) -> Option<u64> {
    rustix::io::ioctl_fionread(copy(pid, number)?).ok()
}

/// The bytes that wait in a descriptor of process `pid`, if it is a pipe.
pub fn bytes_in_pipe(pid: u32, number: u32) -> Option<u64> {
    let pipe = copy(pid, number)?;
    rustix::pipe::fcntl_getpipe_size(&pipe).and_then(|_| rustix::io::ioctl_fionread(&pipe)).ok()
}

/// Whether a write to a descriptor would not wait.
pub fn is_writable(pid: u32, number: u32) -> bool {
    let is_ready =
        |file| poll(&mut [PollFd::new(&file, PollFlags::OUT)], Some(&Timespec::default())) == Ok(1);
    copy(pid, number).is_some_and(is_ready)
}

/// Whether a TCP socket has no room for another byte. `poll` says so long before that.
pub fn is_full(pid: u32, number: u32) -> bool {
    let usage = copy(pid, number)
        .and_then(|socket| raw_option(&socket, libc::SOL_SOCKET, libc::SO_MEMINFO));
    usage
        .map(bytemuck::cast::<[u8; 24], [u32; 6]>)
        .is_some_and(|[.., room, _, queued]| queued >= room)
}

/// How many bytes a TCP socket has ever sent, each counted once.
pub fn bytes_sent(pid: u32, number: u32) -> Option<u64> {
    // `tcpi_bytes_sent` and `tcpi_bytes_retrans` end the `tcp_info` of Linux 4.19.
    let info: [u8; 216] = raw_option(&copy(pid, number)?, libc::IPPROTO_TCP, libc::TCP_INFO)?;
    let [sent, sent_again]: [u64; 2] = bytemuck::pod_read_unaligned(&info[200..]);
    sent.checked_sub(sent_again)
}

/// How many bytes, up to `most`, can be read at once from a Unix socket, unless ancillary data comes
/// with them.
pub fn plain_bytes(pid: u32, number: u32, most: u64) -> Option<u64> {
    let mut bytes = vec![0; most.min(1 << 16) as usize];
    let (buffers, flags) =
        (&mut [IoSliceMut::new(&mut bytes)], RecvFlags::PEEK | RecvFlags::DONTWAIT);
    let seen =
        rustix::net::recvmsg(copy(pid, number)?, buffers, &mut Default::default(), flags).ok()?;
    (!seen.flags.contains(ReturnFlags::CTRUNC)).then_some(seen.bytes as u64)
}

/// It needs Linux 5.6, and leave to trace the process.
fn copy(pid: u32, number: u32) -> Option<OwnedFd> {
    let process = pidfd_open(Pid::from_raw(pid as i32)?, PidfdFlags::empty()).ok()?;
    pidfd_getfd(process, number as i32, PidfdGetfdFlags::empty()).ok()
}

/// The first bytes of a socket's option.
fn raw_option<const SIZE: usize>(socket: &OwnedFd, level: i32, name: i32) -> Option<[u8; SIZE]> {
    let (mut value, mut length) = ([0u8; SIZE], SIZE as libc::socklen_t);
    // SAFETY: the kernel writes at most `length` bytes to `value`, which is that long.
    let outcome = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            level,
            name,
            value.as_mut_ptr().cast(),
            &raw mut length,
        )
    };
    (outcome == 0 && length as usize == SIZE).then_some(value)
}

fn socket(socket: OwnedFd) -> Option<Socket> {
    let timeout_ns = |which| {
        let timeout = sockopt::socket_timeout(&socket, which).ok()??;
        u64::try_from(timeout.as_nanos()).ok()
    };
    let is_local = sockopt::socket_domain(&socket).ok()? == AddressFamily::UNIX;
    let option =
        |name| u64::try_from(i32::from_ne_bytes(raw_option(&socket, libc::SOL_SOCKET, name)?)).ok();
    let buffer = sockopt::socket_send_buffer_size(&socket).ok()?;
    Some(Socket {
        is_stream: Some(sockopt::socket_type(&socket).ok()? == SocketType::STREAM),
        local_buffer: is_local.then_some(buffer as u64),
        least: option(libc::SO_RCVLOWAT)?,
        peeks_advance: option(libc::SO_PEEK_OFF).is_some(),
        send_timeout_ns: timeout_ns(sockopt::Timeout::Send),
        receive_timeout_ns: timeout_ns(sockopt::Timeout::Recv),
    })
}

fn raw_terminal(terminal: OwnedFd) -> Option<(u64, u64)> {
    let settings = rustix::termios::tcgetattr(terminal).ok()?;
    let [least, tenths] = [SpecialCodeIndex::VMIN, SpecialCodeIndex::VTIME]
        .map(|code| u64::from(settings.special_codes[code]));
    (!settings.local_modes.contains(LocalModes::ICANON)).then_some((least, tenths * 100_000_000))
}
