//! Which bytes a system call has written, as far as its arguments and its result tell.

use std::ops::Range;

/// Whether bytes were written, or only may have been.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Certainty {
    Sure,
    Maybe,
}

const STAT: u64 = 144;
const USAGE: u64 = 144;
const TIME: u64 = 16;
const SIGNAL_INFO: u64 = 128;
const SOCKET_ADDRESS: u64 = 128;

/// Visits what a call of x86-64 Linux wrote, each as its start and its length. Gives its name, if it is one that writes.
pub fn each_fill(
    number: u64,
    result: u64,
    [a, b, c, d, e, f]: [u64; 6],
    mut visit: impl FnMut(Certainty, Range<u64>),
) -> Option<&'static str> {
    // A sleep that is interrupted writes what is left of it.
    let is_sleep = matches!(number, 35 | 230);
    (if is_sleep { result as i64 == -i64::from(libc::EINTR) } else { result.cast_signed() >= 0 })
        .then_some(())?;
    let pages = |bytes: u64| bytes.checked_next_multiple_of(4096).unwrap_or(0);
    // Its buffers are named by a list that may have changed since.
    let anywhere = [(1, if result > 0 { u64::MAX } else { 0 })];
    let set = a.min(1 << 20).div_ceil(64) * 8;
    type Spans<'s> = &'s [(u64, u64)];
    let (name, sure, maybe): (_, Spans, Spans) = match number {
        0 => ("read", &[(b, result)], &[]),
        4..=6 => ("stat", &[(b, STAT)], &[]),
        7 | 271 => {
            let events = (0..b.min(1 << 16)).map(|index| a.wrapping_add(8 * index + 6));
            events.for_each(|start| visit(Certainty::Sure, start..start.saturating_add(2)));
            ("poll", &[], &[(if number == 271 { c } else { 0 }, TIME)])
        }
        9 => ("mmap", &[(result, pages(b))], &[]),
        13 => ("rt_sigaction", &[(c, 32)], &[]),
        14 => ("rt_sigprocmask", &[(c, 8)], &[]),
        16 => ("ioctl", &[], &[(c, (b >> 16 & 0x3fff).max(64))]),
        17 => ("pread", &[(b, result)], &[]),
        19 | 295 | 327 => ("readv", &[], &anywhere),
        22 | 293 => ("pipe", &[(a, 8)], &[]),
        23 | 270 => ("select", &[(b, set), (c, set), (d, set), (e, TIME)], &[]),
        25 if result == a => {
            ("mremap", &[(a.wrapping_add(pages(b)), pages(c).saturating_sub(pages(b)))], &[])
        }
        25 => ("mremap", &[(result, pages(c))], &[]),
        27 => ("mincore", &[(c, b.div_ceil(4096))], &[]),
        // MADV_DONTNEED, MADV_REMOVE and MADV_FREE
        28 if matches!(c, 4 | 9) => ("madvise", &[(a, pages(b))], &[]),
        28 if c == 8 => ("madvise", &[], &[(a, pages(b))]),
        35 => ("nanosleep", &[(b, TIME)], &[]),
        36 => ("getitimer", &[(b, 2 * TIME)], &[]),
        38 => ("setitimer", &[(c, 2 * TIME)], &[]),
        40 => ("sendfile", &[(c, 8)], &[]),
        43 | 288 => ("accept", &[(c, 4)], &[(b, SOCKET_ADDRESS)]),
        45 => ("recvfrom", &[(b, result.min(c)), (f, 4)], &[(e, SOCKET_ADDRESS)]),
        47 | 299 => ("recvmsg", &[], &[(1, u64::MAX)]),
        51 | 52 => ("getsockname", &[(c, 4)], &[(b, SOCKET_ADDRESS)]),
        53 => ("socketpair", &[(d, 8)], &[]),
        55 => ("getsockopt", &[(e, 4)], &[(d, 256)]),
        // CLONE_PARENT_SETTID
        56 if a & 0x10_0000 != 0 => ("clone", &[(c, 4)], &[]),
        61 if result > 0 => ("wait4", &[(b, 4), (d, USAGE)], &[]),
        63 => ("uname", &[(a, 390)], &[]),
        70 => ("msgrcv", &[(b, result + 8)], &[]),
        // F_GETLK and F_OFD_GETLK
        72 if matches!(b, 5 | 36) => ("fcntl", &[(c, 32)], &[]),
        78 | 217 => ("getdents", &[(b, result)], &[]),
        79 => ("getcwd", &[(a, result)], &[]),
        89 => ("readlink", &[(b, result)], &[]),
        96 => ("gettimeofday", &[(a, TIME), (b, 8)], &[]),
        97 => ("getrlimit", &[(b, 16)], &[]),
        98 => ("getrusage", &[(b, USAGE)], &[]),
        99 => ("sysinfo", &[(a, 112)], &[]),
        100 => ("times", &[(a, 32)], &[]),
        115 => ("getgroups", &[(b, 4 * result.min(a))], &[]),
        118 | 120 => ("getresuid", &[(a, 4), (b, 4), (c, 4)], &[]),
        127 => ("rt_sigpending", &[(a, 8)], &[]),
        128 => ("rt_sigtimedwait", &[(b, SIGNAL_INFO)], &[]),
        131 => ("sigaltstack", &[(b, 24)], &[]),
        137 | 138 => ("statfs", &[(b, 120)], &[]),
        157 => ("prctl", &[], &[(b, 16)]),
        191..=193 => ("getxattr", &[(c, result.min(d))], &[]),
        194..=196 => ("listxattr", &[(b, result.min(c))], &[]),
        201 => ("time", &[(a, 8)], &[]),
        204 => ("sched_getaffinity", &[(c, result)], &[]),
        208 | 333 => ("io_getevents", &[(d, result.saturating_mul(32))], &anywhere),
        222 => ("timer_create", &[(c, 4)], &[]),
        223 | 286 => ("timer_settime", &[(d, 2 * TIME)], &[]),
        224 | 287 => ("timer_gettime", &[(b, 2 * TIME)], &[]),
        228 | 229 => ("clock_gettime", &[(b, TIME)], &[]),
        230 if b & 1 == 0 => ("clock_nanosleep", &[(d, TIME)], &[]),
        232 | 281 | 441 => ("epoll_wait", &[(b, result.saturating_mul(12))], &[]),
        243 => ("mq_timedreceive", &[(b, result), (d, 4)], &[]),
        247 => ("waitid", &[(c, 28)], &[(e, USAGE)]),
        262 => ("fstatat", &[(c, STAT)], &[]),
        267 => ("readlinkat", &[(c, result)], &[]),
        275 | 326 => ("splice", &[(b, 8), (d, 8)], &[]),
        302 => ("prlimit", &[(d, 16)], &[]),
        309 => ("getcpu", &[(a, 4), (b, 4)], &[]),
        310 => ("process_vm_readv", &[], &anywhere),
        318 => ("getrandom", &[(a, result)], &[]),
        332 => ("statx", &[(e, 256)], &[]),
        426 => ("io_uring_enter", &[], &[(1, u64::MAX)]),
        _ => return None,
    };
    for (certainty, spans) in [(Certainty::Sure, sure), (Certainty::Maybe, maybe)] {
        let given = spans.iter().filter(|&&(start, length)| start != 0 && length > 0);
        given.for_each(|&(start, length)| visit(certainty, start..start.saturating_add(length)));
    }
    Some(name)
}
