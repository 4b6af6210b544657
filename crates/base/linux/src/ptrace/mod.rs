//! Stopping and inspecting another thread. Every call must come from the thread that seized it.

mod registers;

use std::io;

pub use registers::{
    RESTART_BY_CALL, RESTART_UNLESS_HANDLED, RawRegisters, SystemCall, is_restart, was_woken,
};
use serde::{Deserialize, Serialize};

use crate::checked;

/// Why a traced thread stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// It was interrupted, is new, or has been woken from a job-control stop.
    Interrupted,
    /// Job control stopped its process.
    JobControl,
    /// This signal is about to be delivered.
    Signal(i32),
    /// It is entering or leaving a system call.
    SystemCall,
    /// It made a thread or process, whose id is the [`Tracee::event_message`].
    Spawned,
    /// It replaced its program. Its former thread id is the [`Tracee::event_message`].
    Exec,
    /// It is about to end. Only [`Tracee::follow_to_the_end`] asks for this.
    Exiting,
}

impl Stop {
    fn from_status(status: i32) -> Self {
        let signal = libc::WSTOPSIG(status);
        match status >> 16 {
            0 if signal == libc::SIGTRAP | 0x80 => Self::SystemCall,
            0 => Self::Signal(signal),
            libc::PTRACE_EVENT_EXEC => Self::Exec,
            libc::PTRACE_EVENT_EXIT => Self::Exiting,
            libc::PTRACE_EVENT_STOP if signal == libc::SIGTRAP => Self::Interrupted,
            libc::PTRACE_EVENT_STOP => Self::JobControl,
            _ => Self::Spawned,
        }
    }
}

/// What happened to a traced thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    /// It is gone, with this status as `wait` has it.
    Ended(i32),
    /// It is in a ptrace stop.
    Stopped(Stop),
}

/// The next change of any thread that the calling thread traces, with its id. It never blocks.
///
/// `before_reaping` is given a thread that has ended, while its parent has not yet been told.
pub fn next_change(mut before_reaping: impl FnMut(u32)) -> Option<(u32, Change)> {
    let options = libc::WNOHANG | libc::__WALL | libc::__WNOTHREAD;
    loop {
        // SAFETY: zeros are a valid `siginfo_t`, which the call fills in as a child's or leaves alone.
        let (tid, code) = unsafe {
            let mut details: libc::siginfo_t = std::mem::zeroed();
            libc::waitid(libc::P_ALL, 0, &raw mut details, options | libc::WEXITED | libc::WNOWAIT);
            (u32::try_from(details.si_pid()).ok().filter(|&tid| tid > 0)?, details.si_code)
        };
        if code != libc::CLD_TRAPPED {
            before_reaping(tid);
        }
        let mut status = 0;
        // SAFETY: the pointer is to a live local.
        if unsafe { libc::waitpid(tid as i32, &raw mut status, options) } > 0 {
            return Some(match libc::WIFSTOPPED(status) {
                true => (tid, Change::Stopped(Stop::from_status(status))),
                false => (tid, Change::Ended(status)),
            });
        }
    }
}

const OPTIONS: i32 = libc::PTRACE_O_TRACECLONE
    | libc::PTRACE_O_TRACEFORK
    | libc::PTRACE_O_TRACEVFORK
    | libc::PTRACE_O_TRACEEXEC
    | libc::PTRACE_O_TRACESYSGOOD;
const GETSIGMASK: u32 = 0x420a;
const SETSIGMASK: u32 = 0x420b;
const SECCOMP_GET_FILTER: u32 = 0x420c;
/// The most instructions of a seccomp filter, each of which is eight bytes.
const LONGEST_FILTER: usize = 4096;

const NT_X86_XSTATE: i32 = 0x202;
/// With AMX it takes 11 KiB.
const LARGEST_XSAVE: usize = 32 << 10;
/// Where they are in x86-64's `struct user`.
const DEBUG_REGISTERS: usize = 848;

/// A `siginfo_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SignalDetails(pub [u64; 16]);

impl SignalDetails {
    /// The signal. It is SIGTRAP at a stop that is not for one.
    pub fn signal(&self) -> i32 {
        self.0[0] as i32
    }

    /// `si_code`, which is positive if the kernel raised the signal.
    pub fn code(&self) -> i32 {
        self.0[1] as i32
    }

    /// For a fault, the address of the data or of the instruction.
    pub fn address(&self) -> u64 {
        self.0[2]
    }

    /// Changes [`Self::address`].
    pub fn set_address(&mut self, address: u64) {
        self.0[2] = address;
    }
}

/// A traced thread. When the tracing thread ends, the kernel lets it run on undisturbed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tracee(pub u32);

impl Tracee {
    /// Starts tracing the thread, and all that it starts later, without stopping it.
    pub fn seize(self) -> io::Result<()> {
        self.command(libc::PTRACE_SEIZE as _, OPTIONS as usize)
    }

    /// Makes a stopped thread, and all that it starts later, stop once more before it ends.
    pub fn follow_to_the_end(self) -> io::Result<()> {
        self.command(libc::PTRACE_SETOPTIONS as _, (OPTIONS | libc::PTRACE_O_TRACEEXIT) as usize)
    }

    /// Collects the thread if it has ended, and takes nothing else. Any of our threads may call this.
    pub fn reap(self) {
        if let Ok(Some((libc::CLD_EXITED | libc::CLD_KILLED | libc::CLD_DUMPED, _))) =
            self.wait(libc::WEXITED | libc::WNOWAIT)
        {
            let _ = self.wait(libc::WEXITED);
        }
    }

    /// Makes it stop soon, with no signal that it could see.
    pub fn interrupt(self) -> io::Result<()> {
        self.command(libc::PTRACE_INTERRUPT as _, 0)
    }

    /// Lets it run, delivering `signal` unless that is 0.
    pub fn resume(self, signal: i32) -> io::Result<()> {
        self.command(libc::PTRACE_CONT as _, signal as usize)
    }

    /// As [`Self::resume`], and stops it when it next enters or leaves a system call.
    pub fn resume_until_system_call(self, signal: i32) -> io::Result<()> {
        self.command(libc::PTRACE_SYSCALL as _, signal as usize)
    }

    /// As [`Self::resume`], for one instruction, after which the kernel raises SIGTRAP.
    pub fn step(self, signal: i32) -> io::Result<()> {
        self.command(libc::PTRACE_SINGLESTEP as _, signal as usize)
    }

    /// Stops tracing it, and lets it run.
    pub fn detach(self) -> io::Result<()> {
        self.command(libc::PTRACE_DETACH as _, 0)
    }

    /// The signals that it blocks; bit 0 is signal 1.
    pub fn blocked_signals(self) -> io::Result<u64> {
        let mut mask = 0u64;
        // SAFETY: this request writes as many bytes as the third argument says.
        checked(unsafe { libc::ptrace(GETSIGMASK as _, self.0, 8usize, &raw mut mask) })?;
        Ok(mask)
    }

    /// Changes which signals it blocks.
    pub fn block_signals(self, mask: u64) -> io::Result<()> {
        // SAFETY: this request reads as many bytes as the third argument says.
        checked(unsafe { libc::ptrace(SETSIGMASK as _, self.0, 8usize, &raw const mask) }).map(drop)
    }

    /// At a [`Stop::Signal`], what the handler will be told.
    pub fn signal_details(self) -> io::Result<SignalDetails> {
        let mut details = SignalDetails([0; _]);
        // SAFETY: this request writes one `siginfo_t`, which is 128 bytes.
        checked(unsafe {
            libc::ptrace(libc::PTRACE_GETSIGINFO, self.0, 0usize, &raw mut details.0)
        })?;
        Ok(details)
    }

    /// Changes what the handler will be told.
    pub fn set_signal_details(self, details: &SignalDetails) -> io::Result<()> {
        // SAFETY: this request reads one `siginfo_t`, which is 128 bytes.
        checked(unsafe {
            libc::ptrace(libc::PTRACE_SETSIGINFO, self.0, 0usize, &raw const details.0)
        })
        .map(drop)
    }

    /// Its next stop, if it has come. It fails with ESRCH if the thread has ended, is ending or is
    /// another program's by now, all of which is left for [`next_change`] to collect.
    pub fn poll_stop(self) -> io::Result<Option<Stop>> {
        let Some((code, status)) = self.wait(libc::WSTOPPED | libc::WEXITED | libc::WNOWAIT)?
        else {
            return Ok(None);
        };
        match Stop::from_status(status << 8 | 0x7f) {
            stop if code == libc::CLD_TRAPPED && !matches!(stop, Stop::Exiting | Stop::Exec) => {
                self.wait(libc::WSTOPPED).map(|_| Some(stop))
            }
            _ => Err(io::Error::from_raw_os_error(libc::ESRCH)),
        }
    }

    /// Leaves it in its job-control stop, from which SIGCONT can wake it.
    pub fn listen(self) -> io::Result<()> {
        self.command(libc::PTRACE_LISTEN as _, 0)
    }

    /// The id that comes with [`Stop::Spawned`] or [`Stop::Exec`].
    pub fn event_message(self) -> io::Result<u32> {
        let mut message: libc::c_ulong = 0;
        // SAFETY: this request writes one unsigned long through the pointer.
        checked(unsafe {
            libc::ptrace(libc::PTRACE_GETEVENTMSG, self.0, 0usize, &raw mut message)
        })?;
        Ok(message as u32)
    }

    /// Its registers, or `None` if it runs 32-bit code.
    pub fn registers(self) -> io::Result<Option<RawRegisters>> {
        let mut registers = RawRegisters([0; _]);
        let bytes = bytemuck::cast_slice_mut(&mut registers.0);
        let length = self.transfer(libc::PTRACE_GETREGSET as _, libc::NT_PRSTATUS, bytes)?;
        Ok((length == size_of::<RawRegisters>()).then_some(registers))
    }

    /// Changes its registers.
    pub fn set_registers(self, mut registers: RawRegisters) -> io::Result<()> {
        let bytes = bytemuck::cast_slice_mut(&mut registers.0);
        self.transfer(libc::PTRACE_SETREGSET as _, libc::NT_PRSTATUS, bytes).map(drop)
    }

    /// On x86-64, its x87 and vector registers, as `xsave` lays them out, or `fxsave` on a CPU without that.
    pub fn float_registers(self) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; LARGEST_XSAVE];
        let mut get = |set| self.transfer(libc::PTRACE_GETREGSET as _, set, &mut bytes);
        let length = get(NT_X86_XSTATE).or_else(|_| get(libc::NT_PRFPREG))?;
        bytes.truncate(length);
        Ok(bytes)
    }

    /// Changes them.
    pub fn set_float_registers(self, mut bytes: Vec<u8>) -> io::Result<()> {
        let set = if bytes.len() > 512 { NT_X86_XSTATE } else { libc::NT_PRFPREG };
        self.transfer(libc::PTRACE_SETREGSET as _, set, &mut bytes).map(drop)
    }

    /// One of x86-64's debug registers.
    pub fn debug_register(self, index: usize) -> io::Result<u64> {
        let mut value = 0u64;
        // SAFETY: the system call, unlike the C library's function, writes the word to `value`.
        checked(unsafe {
            libc::syscall(
                libc::SYS_ptrace,
                libc::PTRACE_PEEKUSER,
                self.0,
                DEBUG_REGISTERS + 8 * index,
                &raw mut value,
            )
        })?;
        Ok(value)
    }

    /// Changes it.
    pub fn set_debug_register(self, index: usize, value: u64) -> io::Result<()> {
        // SAFETY: this request takes plain numbers and touches none of our memory.
        checked(unsafe {
            libc::ptrace(libc::PTRACE_POKEUSER, self.0, DEBUG_REGISTERS + 8 * index, value)
        })
        .map(drop)
    }

    /// The programs of its seccomp filters. Only a tracer with `CAP_SYS_ADMIN` may read them.
    pub fn seccomp_filters(self) -> io::Result<Vec<Vec<u64>>> {
        let mut filters = Vec::new();
        loop {
            let (mut program, index) = (vec![0u64; LONGEST_FILTER], filters.len());
            // SAFETY: this request writes one filter, and none is longer than the buffer.
            let length = checked(unsafe {
                libc::ptrace(SECCOMP_GET_FILTER as _, self.0, index, program.as_mut_ptr())
            });
            match length {
                Err(error) if error.raw_os_error() == Some(libc::ENOENT) => return Ok(filters),
                length => program.truncate(length? as usize),
            }
            filters.push(program);
        }
    }

    /// The `si_code` and `si_status` of its next change. It never blocks.
    fn wait(self, options: i32) -> io::Result<Option<(i32, i32)>> {
        // SAFETY: all-zero bytes are a valid `siginfo_t`, the pointer is to a live local, and
        // `waitid` fills in the fields that are read.
        unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            let options = options | libc::WNOHANG | libc::__WALL;
            checked(libc::waitid(libc::P_PID, self.0, &raw mut info, options))?;
            Ok((info.si_pid() != 0).then(|| (info.si_code, info.si_status())))
        }
    }

    fn transfer(self, request: u32, set: i32, bytes: &mut [u8]) -> io::Result<usize> {
        let mut buffer = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
        // SAFETY: the kernel touches at most `iov_len` bytes of `bytes`.
        checked(unsafe { libc::ptrace(request as _, self.0, set as usize, &raw mut buffer) })?;
        Ok(buffer.iov_len)
    }

    fn command(self, request: u32, data: usize) -> io::Result<()> {
        // SAFETY: the requests passed here take a plain number and touch none of our memory.
        checked(unsafe { libc::ptrace(request as _, self.0, 0usize, data) }).map(drop)
    }
}
