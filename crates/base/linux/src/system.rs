//! Clocks, limits and scheduling of this process.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, SystemTime};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, epoll};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::CpuSet;
use rustix::time::{ClockId, clock_gettime};

use crate::checked;

const SECOND: u64 = 1_000_000_000;

fn clock_ns(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    time.tv_sec as u64 * SECOND + time.tv_nsec as u64
}

/// `CLOCK_MONOTONIC`, which perf events are told to use and JIT compilers use.
pub fn monotonic_ns() -> u64 {
    clock_ns(ClockId::Monotonic)
}

/// `CLOCK_MONOTONIC_RAW` if `clock` is that, and otherwise [`monotonic_ns`].
pub fn posix_clock_ns(clock: i32) -> u64 {
    if clock == libc::CLOCK_MONOTONIC_RAW {
        clock_ns(ClockId::MonotonicRaw)
    } else {
        monotonic_ns()
    }
}

/// The time since 1970.
pub fn unix_ns() -> u64 {
    clock_ns(ClockId::Realtime)
}

/// The wall-clock time at a moment of the monotonic clock.
pub fn wall_time(time_ns: u64) -> Option<SystemTime> {
    SystemTime::now().checked_sub(Duration::from_nanos(monotonic_ns().saturating_sub(time_ns)))
}

/// The CPU time that this process has used.
pub fn process_cpu_ns() -> u64 {
    clock_ns(ClockId::ProcessCPUTime)
}

/// The CPU time of all the threads that process `pid` has had, until it is reaped.
pub fn cpu_ns_of(pid: u32) -> Option<u64> {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: each call writes only to the variable that it is given.
    let is_read = unsafe {
        libc::clock_getcpuclockid(pid as i32, &raw mut clock) == 0
            && libc::clock_gettime(clock, &raw mut time) == 0
    };
    is_read.then(|| time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
}

/// The CPU time that this thread has used.
pub fn thread_cpu_ns() -> u64 {
    clock_ns(ClockId::ThreadCPUTime)
}

/// x86's time-stamp counter. Other machines give [`monotonic_ns`].
pub fn time_stamp() -> u64 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: it only reads a counter that every x86-64 CPU has.
    return unsafe { std::arch::x86_64::_rdtsc() };
    #[cfg(not(target_arch = "x86_64"))]
    monotonic_ns()
}

/// Turns readings of [`time_stamp`] into times, by comparing the two clocks since it was made.
#[derive(Clone, Copy, Debug)]
pub struct Ticks {
    first: u64,
    first_ns: u64,
}

impl Ticks {
    /// Intel PT keeps only these bits of a reading.
    const KEPT: u64 = (1 << 56) - 1;

    /// Starts to compare them.
    pub fn start() -> Self {
        Self { first: time_stamp(), first_ns: monotonic_ns() }
    }

    /// How long so many ticks take.
    pub fn span_ns(&self, ticks: u64) -> u64 {
        let (all, all_ns) = (time_stamp().wrapping_sub(self.first), monotonic_ns() - self.first_ns);
        (ticks as f64 * all_ns as f64 / all as f64) as u64
    }

    /// How long ago a reading was taken.
    pub fn age_ns(&self, reading: u64) -> u64 {
        match time_stamp().wrapping_sub(reading) & Self::KEPT {
            // The counters of two CPUs may differ a little.
            ticks if ticks > Self::KEPT / 2 => 0,
            ticks => self.span_ns(ticks),
        }
    }

    /// When a reading was taken, on the monotonic clock.
    pub fn time_ns(&self, reading: u64) -> u64 {
        monotonic_ns().saturating_sub(self.age_ns(reading))
    }
}

/// Arm's virtual counter, which SPE takes its times from, and how often it ticks in a second.
pub fn arm_counter() -> Option<(u64, u64)> {
    #[cfg(target_arch = "aarch64")]
    {
        let (ticks, frequency): (u64, u64);
        // SAFETY: it only reads two registers that Linux lets every process read.
        unsafe {
            std::arch::asm!("mrs {}, cntvct_el0", "mrs {}, cntfrq_el0", out(reg) ticks, out(reg) frequency);
        }
        Some((ticks, frequency))
    }
    #[cfg(not(target_arch = "aarch64"))]
    None
}

/// The kernel's id of the calling thread.
pub fn thread_id() -> u32 {
    rustix::thread::gettid().as_raw_nonzero().get() as u32
}

/// The size of a page.
pub fn page_size() -> usize {
    rustix::param::page_size()
}

/// The host's name.
pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// The running kernel's release.
pub fn kernel_release() -> String {
    rustix::system::uname().release().to_string_lossy().into_owned()
}

/// The effective user id.
pub fn user_id() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// How many columns the terminal behind `fd` has, if it is one.
pub fn terminal_width(fd: BorrowedFd) -> Option<usize> {
    let size = rustix::termios::tcgetwinsize(fd).ok()?;
    (size.ws_col > 0).then_some(size.ws_col.into())
}

/// How large a file this process may make; `None` is unlimited.
pub fn file_size_limit() -> Option<u64> {
    getrlimit(Resource::Fsize).current
}

/// Raises the soft limit to the hard one, and gives it; `None` is unlimited.
fn raise_limit(resource: Resource) -> Option<u64> {
    let maximum = getrlimit(resource).maximum;
    // Failing leaves the lower limit, which is then what is reported.
    let _ = setrlimit(resource, Rlimit { current: maximum, maximum });
    getrlimit(resource).current
}

/// Allows this process as many open files as it may have. Call it after any target is forked.
pub fn raise_open_file_limit() -> u64 {
    raise_limit(Resource::Nofile).unwrap_or(u64::MAX)
}

/// Allows this process as much locked memory as it may have; `None` is unlimited.
pub fn raise_locked_memory_limit() -> Option<u64> {
    raise_limit(Resource::Memlock)
}

/// How much locked memory this process may have now; `None` is unlimited.
pub fn locked_memory_limit() -> Option<u64> {
    getrlimit(Resource::Memlock).current
}

/// Lowers that again.
pub fn set_locked_memory_limit(current: Option<u64>) {
    // It fails only above the hard limit.
    let _ = setrlimit(Resource::Memlock, Rlimit { current, ..getrlimit(Resource::Memlock) });
}

/// Sleeps until one of `fds` is readable or the time is up.
pub fn wait_readable(fds: &[BorrowedFd], timeout_ns: u64) -> io::Result<()> {
    let mut polled: Vec<_> = fds.iter().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
    let timeout =
        Timespec { tv_sec: (timeout_ns / SECOND) as _, tv_nsec: (timeout_ns % SECOND) as _ };
    match rustix::event::poll(&mut polled, Some(&timeout)) {
        Ok(_) | Err(rustix::io::Errno::INTR) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// Whether a write of a page would not have to wait, after sleeping for that at most so long.
pub fn wait_writable(fd: BorrowedFd, timeout: Duration) -> bool {
    let timeout = Timespec::try_from(timeout).ok();
    rustix::event::poll(&mut [PollFd::new(&fd, PollFlags::OUT)], timeout.as_ref()) != Ok(0)
}

/// What a descriptor has to tell at this moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum News {
    /// Nothing.
    None,
    /// It can be read.
    Readable,
    /// Its other end is gone: the terminal, the pipe's reader, or all threads of a perf event.
    Gone,
}

/// Asks a descriptor, without waiting.
pub fn news_of(fd: BorrowedFd) -> News {
    let mut polled = [PollFd::new(&fd, PollFlags::IN)];
    let _ = rustix::event::poll(&mut polled, Some(&Timespec::default()));
    match polled[0].revents() {
        flags if flags.intersects(PollFlags::HUP | PollFlags::ERR) => News::Gone,
        flags if flags.contains(PollFlags::IN) => News::Readable,
        _ => News::None,
    }
}

/// Lets one thread end another's [`wait_readable`].
pub struct Waker(OwnedFd);

impl Waker {
    /// Starts unreadable.
    pub fn new() -> io::Result<Self> {
        Ok(Self(rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    /// Makes it readable.
    pub fn wake(&self) {
        // It fails only if it is readable already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Makes it unreadable.
    pub fn clear(&self) {
        // It fails only if it is unreadable already.
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for Waker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Descriptors to sleep on, which any thread may add to. One leaves by being closed.
pub struct Watchlist(OwnedFd);

impl Watchlist {
    /// Starts empty.
    pub fn new() -> io::Result<Self> {
        Ok(Self(epoll::create(epoll::CreateFlags::CLOEXEC)?))
    }

    /// Only a change ends a wait, so a descriptor may stay readable for good.
    pub fn add(&self, fd: BorrowedFd) -> io::Result<()> {
        let flags = epoll::EventFlags::IN | epoll::EventFlags::ET;
        Ok(epoll::add(&self.0, fd, epoll::EventData::new_u64(0), flags)?)
    }

    /// Sleeps until one of them has news, or the time is up.
    pub fn wait(&self, timeout: Option<Duration>) -> io::Result<()> {
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        match epoll::wait(&self.0, &mut [const { MaybeUninit::uninit() }; 64], timeout.as_ref()) {
            Ok(_) | Err(rustix::io::Errno::INTR) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}

impl AsFd for Watchlist {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Takes standard input and output for the caller alone. Whatever else uses them, in this process
/// or a child, then reads nothing and writes to standard error.
pub fn take_standard_streams() -> io::Result<(std::fs::File, std::fs::File)> {
    let (input, output) =
        (io::stdin().as_fd().try_clone_to_owned()?, io::stdout().as_fd().try_clone_to_owned()?);
    rustix::stdio::dup2_stdin(std::fs::File::open("/dev/null")?)?;
    rustix::stdio::dup2_stdout(io::stderr())?;
    Ok((input.into(), output.into()))
}

/// Keeps this thread to one CPU, if it may run there.
pub fn stay_on_cpu(cpu: u32) {
    let mut cpus = CpuSet::new();
    if (cpu as usize) < CpuSet::MAX_CPU {
        cpus.set(cpu as usize);
        let _ = rustix::thread::sched_setaffinity(None, &cpus);
    }
}

/// The CPUs that a thread could run on when this was made.
pub struct Cpus(CpuSet);

impl Cpus {
    /// Those of the calling thread.
    pub fn allowed() -> Self {
        Self(rustix::thread::sched_getaffinity(None).unwrap_or_default())
    }

    /// Keeps the calling thread to those of them that are not `cpu`.
    pub fn stay_off(&self, cpu: u32) {
        let mut others = self.0;
        if (cpu as usize) < CpuSet::MAX_CPU {
            others.unset(cpu as usize);
            let _ = rustix::thread::sched_setaffinity(None, &others);
        }
    }
}

/// Makes this process the kernel's first choice when memory runs out. Later children inherit that.
pub fn volunteer_for_oom_kill() {
    // It fails only where `/proc` may not be written.
    let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
}

/// From now on, the programs that this process and its children run have no random addresses.
pub fn fix_addresses() -> io::Result<()> {
    let set = |persona: libc::c_int| {
        // SAFETY: it takes and gives plain numbers.
        checked(unsafe { libc::personality(persona as u32 as libc::c_ulong) })
    };
    set(set(-1)? | libc::ADDR_NO_RANDOMIZE).map(drop)
}

/// Asks for the shortest time slice, so that on waking this thread runs before busy ones.
///
/// It needs no privilege and gains no larger share of the CPU. Kernels before 6.12 ignore it.
pub fn prefer_prompt_wakeups() {
    reschedule(|attr| attr.sched_runtime = 100_000);
}

/// Asks that this thread get the CPU time that it needs even among many busy ones. Only root and those whom
/// `RLIMIT_NICE` allows are granted that, and no thread that it starts inherits it.
pub fn prefer_cpu_time() {
    reschedule(|attr| {
        attr.sched_nice = (attr.sched_nice - 10).max(-20);
        attr.sched_flags |= libc::SCHED_FLAG_RESET_ON_FORK as u64;
    });
}

fn reschedule(change: impl FnOnce(&mut libc::sched_attr)) {
    // SAFETY: all-zero bytes are a valid `sched_attr`.
    let mut attr: libc::sched_attr = unsafe { std::mem::zeroed() };
    let size = size_of_val(&attr);
    // SAFETY: `attr` is writable and `size` bytes long.
    let known = unsafe { libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attr, size, 0) } == 0;
    if known && attr.sched_policy == libc::SCHED_OTHER as u32 {
        change(&mut attr);
        // SAFETY: `attr` was filled by the kernel, its size included. Failure changes nothing.
        unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attr, 0) };
    }
}

/// Runs `work` on a new thread that has its own copy of the descriptor table.
///
/// The open-file limit applies to each table, so this is how to hold more descriptors than it
/// allows. `work` learns whether it got a table. A descriptor that it opens means nothing on other
/// threads, so it must not hand one over, nor close one that it was given.
pub fn spawn_with_own_descriptors(
    work: impl FnOnce(io::Result<()>) + Send + 'static,
) -> io::Result<std::thread::JoinHandle<()>> {
    std::thread::Builder::new().name("descriptors".into()).spawn(|| {
        // SAFETY: no memory is affected. Keeping descriptors to their table is the caller's duty,
        // which a safe signature cannot enforce; a slip would act on a wrong file.
        work(checked(unsafe { libc::unshare(libc::CLONE_FILES) }).map(drop));
    })
}
