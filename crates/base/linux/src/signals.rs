//! Receiving signals as data, with no handlers.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, FromRawFd};
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::checked;

/// Blocking SIGXFSZ turns a write past `ulimit -f` into an error that can be reported.
const TAKEN: [i32; 9] = [
    libc::SIGUSR1,
    libc::SIGINT,
    libc::SIGTERM,
    libc::SIGHUP,
    libc::SIGQUIT,
    libc::SIGTSTP,
    libc::SIGCONT,
    libc::SIGCHLD,
    libc::SIGXFSZ,
];

/// What SIGPIPE did before Rust's runtime set it to be ignored, which happens before `main`.
static PIPE_ACTION: AtomicUsize = AtomicUsize::new(libc::SIG_DFL);

// SAFETY: the C library calls each pointer in this section once, at start-up, and the function
// needs nothing of Rust's runtime.
#[unsafe(link_section = ".init_array")]
#[used]
static NOTE_PIPE_ACTION: extern "C" fn() = {
    extern "C" fn note() {
        PIPE_ACTION.store(action_of(libc::SIGPIPE), Ordering::Relaxed);
    }
    note
};

fn action_of(signal: i32) -> libc::sighandler_t {
    // SAFETY: a zeroed action is valid, and with no new action the call only reads.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &raw mut action);
        action.sa_sigaction
    }
}

/// Runs `work` with every signal blocked, so that a thread which it starts takes none of the
/// program's. `work` must not panic.
pub fn while_blocked<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: zeroed sets are valid, and the calls only read and write them.
    unsafe {
        let [mut all, mut before]: [libc::sigset_t; 2] = std::mem::zeroed();
        libc::sigfillset(&raw mut all);
        libc::pthread_sigmask(libc::SIG_BLOCK, &raw const all, &raw mut before);
        let outcome = work();
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const before, std::ptr::null_mut());
        outcome
    }
}

/// A signal that wakes one of our threads. It does nothing to a thread that does not wait for it.
pub const NUDGE: i32 = libc::SIGURG;

/// Sleeps until [`NUDGE`] comes. The thread must have been started [`while_blocked`].
pub fn wait_for_nudge() {
    // SAFETY: a zeroed set is valid, and with no place for details the call only reads it.
    unsafe {
        let mut set: libc::sigset_t = std::mem::zeroed();
        libc::sigaddset(&raw mut set, NUDGE);
        libc::sigwaitinfo(&raw const set, std::ptr::null_mut());
    }
}

/// What a signal asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    /// Ctrl-C, `kill`, or a closed terminal.
    End {
        /// The signal's number.
        signal: i32,
        /// The terminal sent it, to the whole foreground process group.
        from_terminal: bool,
    },
    /// Ctrl-Z.
    Suspend,
    /// `fg` or `bg`.
    Continue,
    /// SIGUSR1.
    Mark,
}

/// The signals that a recorder handles itself. It is readable when one has arrived.
pub struct Signals {
    queue: File,
    pub(crate) inherited: Inherited,
}

/// The signal state that this process started with, which a launched command must get too.
#[derive(Clone, Copy)]
pub(crate) struct Inherited {
    mask: libc::sigset_t,
    child_action: libc::sighandler_t,
}

impl Signals {
    /// Blocks the signals. Call it before starting any thread, as threads inherit the mask.
    pub fn take_over() -> io::Result<Self> {
        // SAFETY: every pointer is to a live local; zeroed sets are valid; no handler
        // is installed; and the new descriptor has no other owner.
        unsafe {
            let (mut taken, mut mask) = (std::mem::zeroed(), std::mem::zeroed());
            // Were SIGCHLD ignored, the kernel would discard the command's exit status.
            let child_action = libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            libc::sigemptyset(&raw mut taken);
            for signal in TAKEN {
                // `nohup` means that a hang-up is no request to stop.
                if signal != libc::SIGHUP || action_of(signal) != libc::SIG_IGN {
                    libc::sigaddset(&raw mut taken, signal);
                }
            }
            libc::pthread_sigmask(libc::SIG_BLOCK, &raw const taken, &raw mut mask);
            let flags = libc::SFD_CLOEXEC | libc::SFD_NONBLOCK;
            let queue = File::from_raw_fd(checked(libc::signalfd(-1, &raw const taken, flags))?);
            Ok(Self { queue, inherited: Inherited { mask, child_action } })
        }
    }

    /// The next request that has arrived. The other signals only serve to end a wait.
    pub fn next_request(&self) -> Option<Request> {
        let mut info = [0i32; size_of::<libc::signalfd_siginfo>() / 4];
        while (&self.queue).read_exact(bytemuck::cast_slice_mut(&mut info)).is_ok() {
            let [signal, _, code, ..] = info;
            // A hang-up goes to the session's leader alone, whoever sends it.
            let from_terminal = code == libc::SI_KERNEL && signal != libc::SIGHUP;
            return Some(match signal {
                libc::SIGCHLD | libc::SIGXFSZ => continue,
                libc::SIGTSTP => Request::Suspend,
                libc::SIGCONT => Request::Continue,
                libc::SIGUSR1 => Request::Mark,
                _ => Request::End { signal, from_terminal },
            });
        }
        None
    }

    /// Does what Ctrl-Z would have done, and returns once the process is continued.
    pub fn suspend(&self) {
        // SAFETY: the set is a live local, and the signal has no handler.
        unsafe {
            let mut only = std::mem::zeroed();
            libc::sigemptyset(&raw mut only);
            libc::sigaddset(&raw mut only, libc::SIGTSTP);
            libc::raise(libc::SIGTSTP);
            libc::pthread_sigmask(libc::SIG_UNBLOCK, &raw const only, std::ptr::null_mut());
            libc::pthread_sigmask(libc::SIG_BLOCK, &raw const only, std::ptr::null_mut());
        }
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.queue.as_fd()
    }
}

impl Inherited {
    /// Uses only calls that are allowed between `fork` and `exec`.
    pub(crate) fn restore(&self) {
        // SAFETY: the mask came from the kernel, and the actions are "default" or "ignore".
        unsafe {
            libc::signal(libc::SIGCHLD, self.child_action);
            libc::signal(libc::SIGPIPE, PIPE_ACTION.load(Ordering::Relaxed));
            libc::sigprocmask(libc::SIG_SETMASK, &raw const self.mask, std::ptr::null_mut());
        }
    }
}

/// Whether a signal that asks for the end has come, and has not been taken from [`Signals`] yet.
pub fn is_end_pending() -> bool {
    // SAFETY: a zeroed set is valid, and the calls only write and read it.
    unsafe {
        let mut pending = std::mem::zeroed();
        libc::sigpending(&raw mut pending);
        [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT]
            .into_iter()
            .any(|signal| libc::sigismember(&raw const pending, signal) == 1)
    }
}

/// Sends a signal to a process.
pub fn send(pid: u32, signal: i32) -> io::Result<()> {
    let pid = i32::try_from(pid).ok().filter(|&pid| pid > 0).ok_or(io::ErrorKind::InvalidInput)?;
    // SAFETY: it takes only numbers.
    checked(unsafe { libc::kill(pid, signal) }).map(drop)
}

/// Sends a signal to one thread of a process.
pub fn send_to_thread(pid: u32, tid: u32, signal: i32) -> io::Result<()> {
    // SAFETY: it takes only numbers.
    checked(unsafe { libc::syscall(libc::SYS_tgkill, pid, tid, signal) }).map(drop)
}

/// A signal's name, such as `SIGSEGV`.
pub fn name(signal: i32) -> String {
    const NAMES: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM \
        STKFLT CHLD CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";
    let name = usize::try_from(signal - 1).ok().and_then(|index| NAMES.split(' ').nth(index));
    name.map_or(format!("signal {signal}"), |name| format!("SIG{name}"))
}
