//! How each blocking system call makes progress, and what limits its time.

use coreglass_linux::descriptor::{self, Descriptor, Socket};
use coreglass_linux::procfs::Procfs;
use coreglass_linux::ptrace::{SystemCall, Tracee};
use coreglass_linux::seccomp::{Filter, Verdict};
use coreglass_model::units::MILLISECOND;

use super::units::{MESSAGE_SIZE, MOST_VECTORS, Packing, Quirk, Units, read_words, timespec_ns};

const IS_ARM: bool = cfg!(target_arch = "aarch64");
/// `epoll_wait`, where there is one, and `epoll_pwait`.
pub const EPOLL_WAITS: [i64; 2] =
    [if IS_ARM { libc::SYS_epoll_pwait } else { 232 }, libc::SYS_epoll_pwait];
/// x86-64's. AArch64 has none.
const POLL: i64 = 7;
const SENDFILE: i64 = if IS_ARM { 71 } else { 40 };
const IO_PGETEVENTS: i64 = if IS_ARM { 292 } else { 333 };

const IO_EVENT_SIZE: u64 = 32;
/// A terminal's read waits for no more than so many bytes, whatever `VMIN` says.
const TERMINAL_PIECE: u64 = 64;
const AGAIN: i64 = -libc::EAGAIN as i64;
/// `IORING_ENTER_GETEVENTS`, `IORING_ENTER_EXT_ARG`, and the flags by which its timeout is not
/// relative or not in the argument.
const URING_FLAGS: [u64; 3] = [1, 8, 32 | 64];
/// With any of these, a call on a socket returns early natively, or must not be made twice.
const EARLY_FLAGS: i32 = libc::MSG_DONTWAIT | libc::MSG_OOB | libc::MSG_ERRQUEUE;
/// These apply to a call's first bytes only. A second `MSG_ZEROCOPY` would be reported as another call.
const FIRST_PART_FLAGS: i32 = libc::MSG_FASTOPEN | libc::MSG_ZEROCOPY;

#[derive(Default)]
pub struct Shape {
    pub progress: Progress,
    pub timeout: Option<Timeout>,
}

#[derive(Default)]
pub enum Progress {
    /// Any result is final.
    #[default]
    None,
    /// Its result counts bytes, messages or events.
    Units(Units),
    /// Its result counts what it has handed to io_uring, before it waits for completions.
    Submissions,
}

#[derive(Clone, Copy)]
pub struct Timeout {
    pub ns: u64,
    /// What the call gives when it runs out with nothing done.
    pub result: i64,
    /// If progress starts it afresh: how much can be done without waiting at all.
    pub renewed_past: Option<u64>,
}

impl Timeout {
    fn new(ns: Option<u64>, result: i64) -> Option<Self> {
        Some(Self { ns: ns?, result, renewed_past: None })
    }
}

struct Caller<'a> {
    procfs: &'a Procfs,
    thread: (u32, u32),
    call: &'a SystemCall,
    /// The call's result, unless it was woken with nothing done.
    done: Option<u64>,
}

impl Shape {
    /// It may lack the progress of a call that has `done` all that it was asked to.
    pub fn of(procfs: &Procfs, thread: (u32, u32), call: &SystemCall, done: Option<u64>) -> Self {
        Caller { procfs, thread, call, done }.shape().unwrap_or_default()
    }

    fn waiting(ns: Option<u64>, result: i64) -> Self {
        Self { progress: Progress::None, timeout: Timeout::new(ns, result) }
    }
}

impl Caller<'_> {
    fn shape(&self) -> Option<Shape> {
        let (call @ &SystemCall { number, arguments }, is_woken) = (self.call, self.done.is_none());
        let [first, second, third, fourth, fifth, _] = arguments;
        let plain = || Units::new(*call, Some((1, 1)), 2);
        let scattered = |packing, array| Units::scattered(self.thread.1, *call, packing, array);
        let vectored = || scattered(Packing::Vectors, [second, third]);
        // A socket raises SIGPIPE only if nothing has been sent.
        let quietly = |mut units: Units, flags: usize| {
            units.call.arguments[flags] |= libc::MSG_NOSIGNAL as u64;
            units.call.arguments[flags] &= !(FIRST_PART_FLAGS as u64);
            self.sending(units, arguments[flags])
        };
        let may_wait = |flags: u64| flags & libc::RWF_NOWAIT as u64 == 0;
        match number {
            libc::SYS_write => self.sending(plain(), 0),
            libc::SYS_writev => self.sending(vectored()?, 0),
            libc::SYS_pwritev2 if may_wait(arguments[5]) => self.sending(vectored()?, 0),
            libc::SYS_sendto => quietly(plain(), 3),
            libc::SYS_sendmsg => {
                let [_, _, vectors, count] = self.words(second)?;
                quietly(scattered(Packing::Message, [vectors, count])?, 2)
            }
            libc::SYS_read | libc::SYS_pread64 => self.receiving(plain(), 0),
            libc::SYS_readv | libc::SYS_preadv => self.receiving(vectored()?, 0),
            libc::SYS_preadv2 if may_wait(arguments[5]) => self.receiving(vectored()?, 0),
            libc::SYS_recvfrom => {
                let call = SystemCall::new(number, &[first, second, third, fourth]);
                self.receiving(Units::new(call, Some((1, 1)), 2), fourth)
            }
            libc::SYS_recvmsg => {
                let [_, _, vectors, count, control] = self.words(second)?;
                let quirk = (control != 0).then_some(Quirk::TakesDescriptors);
                self.receiving(
                    Units { quirk, ..scattered(Packing::Message, [vectors, count])? },
                    third,
                )
            }
            libc::SYS_sendmmsg | libc::SYS_recvmmsg => self.batch(),
            SENDFILE => match self.descriptor(first)? {
                Descriptor::File => Some(moving(Units::new(*call, None, 3))),
                // A pipe takes what it has room for, and no more is waited for.
                Descriptor::Pipe => None,
                _ => self.sending(Units::new(*call, None, 3), 0),
            },
            libc::SYS_splice => self.splicing(),
            libc::SYS_copy_file_range => Some(moving(Units::new(*call, None, 4))),
            libc::SYS_getrandom => {
                Some(moving(Units { descriptor: None, ..Units::new(*call, Some((0, 1)), 1) }))
            }
            libc::SYS_io_getevents | IO_PGETEVENTS => {
                let units = Units::new(*call, Some((3, IO_EVENT_SIZE)), 1);
                let packing = Packing::Arguments(Some((3, IO_EVENT_SIZE)), 1, Some(2));
                let progress = Progress::Units(Units { packing, descriptor: None, ..units });
                Some(Shape { progress, timeout: Timeout::new(self.timespec(fifth), 0) })
            }
            libc::SYS_io_uring_enter => {
                let [waits, has_argument, is_unknown] = URING_FLAGS.map(|flag| fourth & flag != 0);
                let timespec = || self.timespec(self.words::<3>(fifth)?[2]);
                let ns = (has_argument && !is_unknown).then(timespec).flatten();
                let has_submitted = self.done.is_none_or(|done| done == u64::from(second as u32));
                (waits && third as u32 > 0 && has_submitted).then(|| Shape {
                    progress: Progress::Submissions,
                    timeout: Timeout::new(ns, -libc::ETIME as i64),
                })
            }
            _ if !is_woken => None,
            _ if EPOLL_WAITS.contains(&number) => {
                Some(Shape::waiting(Some(u64::try_from(fourth as i32).ok()? * MILLISECOND), 0))
            }
            // The kernel keeps the timeouts of these four itself, unless it is told to repeat them.
            POLL if !IS_ARM => {
                Some(Shape::waiting(Some(u64::try_from(third as i32).ok()? * MILLISECOND), 0))
            }
            libc::SYS_nanosleep if first != second => Some(Shape::waiting(self.timespec(first), 0)),
            libc::SYS_clock_nanosleep if second as i32 == 0 && third != fourth && first <= 1 => {
                Some(Shape::waiting(self.timespec(third), 0))
            }
            libc::SYS_futex if second as i32 & libc::FUTEX_CMD_MASK == libc::FUTEX_WAIT => {
                Some(Shape::waiting(self.timespec(fourth), -libc::ETIMEDOUT as i64))
            }
            libc::SYS_epoll_pwait2 => Some(Shape::waiting(self.timespec(fourth), 0)),
            libc::SYS_rt_sigtimedwait => Some(Shape::waiting(self.timespec(third), AGAIN)),
            libc::SYS_semtimedop => Some(Shape::waiting(self.timespec(fourth), AGAIN)),
            libc::SYS_accept | libc::SYS_accept4 => {
                Some(Shape::waiting(self.socket(first)?.receive_timeout_ns, AGAIN))
            }
            libc::SYS_connect => {
                let socket = self.socket(first)?;
                let result = socket.local_buffer.map_or(-libc::EINPROGRESS as i64, |_| AGAIN);
                Some(Shape::waiting(socket.send_timeout_ns, result))
            }
            _ => None,
        }
    }

    /// `sendmmsg` and `recvmmsg`.
    fn batch(&self) -> Option<Shape> {
        let [descriptor, _, count, flags, countdown, _] = self.call.arguments;
        let (socket, has) = (self.socket(descriptor)?, |wanted: i32| flags as i32 & wanted != 0);
        let (is_sending, is_stream) = (self.call.number == libc::SYS_sendmmsg, socket.is_stream?);
        let mut units = Units::new(*self.call, Some((1, MESSAGE_SIZE)), 2);
        let is_early = has(EARLY_FLAGS | FIRST_PART_FLAGS | libc::MSG_PEEK | libc::MSG_WAITFORONE);
        units.least = if is_early { 1 } else { u64::from(count as u32).min(MOST_VECTORS) };
        units.countdown = Some(countdown).filter(|&address| !is_sending && address != 0);
        if is_stream && !is_early && (is_sending || has(libc::MSG_WAITALL)) {
            units.quirk = Some(Quirk::CutsMessages);
        }
        units.keeps_error = is_stream && socket.local_buffer.is_none();
        if units.keeps_error && (is_sending || socket.least <= 1) {
            units.awaits = self.poll_for(if is_sending { libc::POLLOUT } else { libc::POLLIN });
        }
        let ns = if is_sending { socket.send_timeout_ns } else { socket.receive_timeout_ns };
        let timeout = ns.map(|ns| Timeout { ns, result: AGAIN, renewed_past: Some(0) });
        Some(Shape { progress: Progress::Units(units), timeout })
    }

    /// Once `splice` has moved anything, it waits only to pass on what its pipe holds.
    fn splicing(&self) -> Option<Shape> {
        let [from, _, to, ..] = self.call.arguments;
        let Some(held) = descriptor::bytes_in_pipe(self.thread.0, from as u32) else {
            // The socket's timeout does not run while the call waits for room in the pipe.
            let ns = self.socket(from)?.receive_timeout_ns;
            return descriptor::is_writable(self.thread.0, to as u32)
                .then(|| Shape::waiting(ns, AGAIN));
        };
        let mut units = Units { descriptor: Some(to as u32), ..Units::new(*self.call, None, 4) };
        units.call.arguments[5] |= u64::from(libc::SPLICE_F_NONBLOCK);
        // While the pipe is empty, the call waits for that, and the socket's timeout does not run.
        units.least = units.least.min(self.done.unwrap_or(0) + held);
        (held > 0 && self.descriptor(to)? != Descriptor::Pipe).then(|| self.sending(units, 0))?
    }

    fn sending(&self, mut units: Units, flags: u64) -> Option<Shape> {
        let socket = match self.unfinished(&units)? {
            Descriptor::Pipe | Descriptor::Terminal { .. } | Descriptor::Endless => {
                return Some(moving(units));
            }
            Descriptor::Socket(socket) => socket,
            Descriptor::File => return None,
        };
        // Another thread could hear that the first part is sent, and reuse the buffer under the rest.
        let is_buffer_at_risk = flags as i32 & libc::MSG_ZEROCOPY != 0
            && self.procfs.status_number(self.thread.0, "Threads") != Some(1);
        if flags as i32 & EARLY_FLAGS != 0 || is_buffer_at_risk {
            units.least = 1;
        }
        let number = self.call.number;
        // These two send piece by piece, and each piece is a call of its own to the socket.
        let is_piecewise = [SENDFILE, libc::SYS_splice].contains(&number);
        units.keeps_error = socket.local_buffer.is_none() && !is_piecewise;
        units.awaits = self.poll_for(libc::POLLOUT).filter(|_| units.keeps_error);
        // Only `sendto` can be told not to raise SIGPIPE, as a write that has moved anything does not.
        if [libc::SYS_write, libc::SYS_writev, libc::SYS_pwritev2].contains(&number)
            && may_call(self.procfs, Tracee(self.thread.1), libc::SYS_sendto)
        {
            let arguments = [self.call.arguments[0], 0, 0, libc::MSG_NOSIGNAL as u64];
            units.call = SystemCall::new(libc::SYS_sendto, &arguments);
            units.packing = Packing::Arguments(Some((1, 1)), 2, None);
        }
        // A Unix socket gives each wait for room the whole timeout.
        let renewed_past =
            if is_piecewise { Some(0) } else { socket.local_buffer.map(|size| size * 3 / 2) };
        let timeout = Timeout::new(socket.send_timeout_ns, AGAIN);
        let timeout = timeout.map(|timeout| Timeout { renewed_past, ..timeout });
        Some(Shape { progress: Progress::Units(units), timeout })
    }

    fn receiving(&self, mut units: Units, flags: u64) -> Option<Shape> {
        let (least, timeout) = match self.unfinished(&units)? {
            Descriptor::Endless => (u64::MAX, None),
            Descriptor::Terminal { least, timeout_ns } => {
                // With VMIN, VTIME is the longest pause between bytes.
                let has_timer = timeout_ns > 0 && (least == 0 || self.done.is_some());
                let renewed_past = (least > 0).then_some(0);
                (
                    least.min(TERMINAL_PIECE),
                    has_timer.then_some(Timeout { ns: timeout_ns, result: 0, renewed_past }),
                )
            }
            Descriptor::Socket(socket) => {
                let (is_local, peeks) =
                    (socket.local_buffer.is_some(), flags as i32 & libc::MSG_PEEK != 0);
                let least = match flags as i32 {
                    flags if flags & EARLY_FLAGS != 0 || socket.is_stream != Some(true) => 1,
                    _ if peeks && is_local => 1,
                    flags if flags & libc::MSG_WAITALL != 0 => u64::MAX,
                    _ => socket.least,
                };
                units.keeps_error = !is_local;
                units.quirk.take_if(|_| !is_local);
                // On TCP a poll would wait for the whole of a low-water mark again, or find what was peeked at.
                if units.quirk.is_some() || !is_local && !peeks && socket.least <= 1 {
                    units.awaits = self.poll_for(libc::POLLIN);
                } else if peeks && !socket.peeks_advance {
                    units.quirk = Some(Quirk::Peeks);
                }
                (least, Timeout::new(socket.receive_timeout_ns, AGAIN))
            }
            Descriptor::Pipe | Descriptor::File => return None,
        };
        if flags as i32 & (EARLY_FLAGS | libc::MSG_PEEK) == 0 && least > 1 {
            units.most = units.least;
        }
        units.least = units.least.min(least);
        Some(Shape { progress: Progress::Units(units), timeout })
    }

    /// The call's descriptor, unless it has moved all of `units`. Looking it up is slow.
    fn unfinished(&self, units: &Units) -> Option<Descriptor> {
        let is_short = self.done.is_none_or(|done| (1..units.least).contains(&done));
        is_short.then(|| self.descriptor(units.descriptor?.into()))?
    }

    fn poll_for(&self, event: i16) -> Option<i16> {
        may_call(self.procfs, Tracee(self.thread.1), libc::SYS_ppoll).then_some(event)
    }

    fn descriptor(&self, number: u64) -> Option<Descriptor> {
        Descriptor::of(self.procfs, self.thread, number as u32)
    }

    fn socket(&self, number: u64) -> Option<Socket> {
        if let Descriptor::Socket(socket) = self.descriptor(number)? { Some(socket) } else { None }
    }

    fn words<const COUNT: usize>(&self, address: u64) -> Option<[u64; COUNT]> {
        read_words(self.thread.1, address)
    }

    fn timespec(&self, address: u64) -> Option<u64> {
        timespec_ns(self.thread.1, address)
    }
}

/// Whether the thread's seccomp filters are known to allow a call.
pub fn may_call(procfs: &Procfs, tracee: Tracee, number: i64) -> bool {
    let allows = |filter: &Vec<u64>| Filter(filter).verdict(number, &[]) == Verdict::Allowed;
    !procfs.has_own_sandbox(tracee.0)
        || tracee.seccomp_filters().is_ok_and(|filters| filters.iter().all(allows))
}

fn moving(units: Units) -> Shape {
    Shape { progress: Progress::Units(units), timeout: None }
}
