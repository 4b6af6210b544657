//! Stopping and inspecting another thread. Every call must come from the thread that seized it.

use std::io;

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
    pub(crate) fn from_status(status: i32) -> Self {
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

/// Calls whose EINTR is final: `sigreturn` only restores an earlier result, `close` has closed,
/// `connect` goes on connecting, and a driver may mean anything by it.
pub const NEVER_REPEATED: [i64; 4] =
    [libc::SYS_rt_sigreturn, libc::SYS_close, libc::SYS_connect, libc::SYS_ioctl];

/// The general registers, in the order of this architecture's `user_regs_struct`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RawRegisters(pub [u64; size_of::<libc::user_regs_struct>() / 8]);

/// Which words of [`RawRegisters`] a system call uses.
#[cfg(not(target_arch = "aarch64"))]
mod layout {
    pub const CALL_NUMBER: usize = 15;
    /// Where the program puts the number, which x86 overwrites with the result.
    pub const NUMBER_BEFORE_CALL: usize = 10;
    pub const ARGUMENTS: [usize; 4] = [14, 13, 12, 7];
    pub const RESULT: usize = 10;
    pub const INSTRUCTION: usize = 16;
    pub const CALL_LENGTH: u64 = 2;
}

#[cfg(target_arch = "aarch64")]
mod layout {
    pub const CALL_NUMBER: usize = 8;
    pub const NUMBER_BEFORE_CALL: usize = 8;
    pub const ARGUMENTS: [usize; 4] = [0, 1, 2, 3];
    pub const RESULT: usize = 0;
    pub const INSTRUCTION: usize = 32;
    pub const CALL_LENGTH: u64 = 4;
}

impl RawRegisters {
    /// On entering a system call, false for x86's `int 0x80`, whose calls have other numbers.
    pub fn is_native_call(&self) -> bool {
        // `syscall` leaves the return address in rcx.
        cfg!(target_arch = "aarch64") || self.0[11] == self.0[layout::INSTRUCTION]
    }

    /// At a stop for a signal or an interrupt, whether the thread is at the end of a system call,
    /// in which case these also serve as the registers that it was entered with. Only x86 tells.
    pub fn ends_call(&self) -> bool {
        cfg!(target_arch = "x86_64") && self.call_number() >= 0 && self.is_native_call()
    }

    /// On entering a system call, its number.
    pub fn call_number(&self) -> i64 {
        self.0[layout::CALL_NUMBER] as i64
    }

    /// On entering a system call, one of its first four arguments.
    pub fn argument(&self, index: usize) -> u64 {
        self.0[layout::ARGUMENTS[index]]
    }

    /// On leaving a system call, its result.
    pub fn result(&self) -> i64 {
        self.0[layout::RESULT] as i64
    }

    /// Whether `current` is still at the end of the call that was entered with `self`.
    pub fn is_just_after_call(&self, current: &Self) -> bool {
        current.0[layout::INSTRUCTION] == self.0[layout::INSTRUCTION]
    }

    /// The `current` registers, changed so that the call entered with `self` is made again.
    pub fn repeat_call(&self, mut current: Self) -> Self {
        current.0[layout::RESULT] = self.0[layout::RESULT];
        current.0[layout::NUMBER_BEFORE_CALL] = self.0[layout::CALL_NUMBER];
        current.0[layout::INSTRUCTION] =
            self.0[layout::INSTRUCTION].wrapping_sub(layout::CALL_LENGTH);
        current
    }
}

const OPTIONS: i32 = libc::PTRACE_O_TRACECLONE
    | libc::PTRACE_O_TRACEFORK
    | libc::PTRACE_O_TRACEVFORK
    | libc::PTRACE_O_TRACEEXEC
    | libc::PTRACE_O_TRACESYSGOOD;
const GETSIGMASK: u32 = 0x420a;
const SETSIGMASK: u32 = 0x420b;

/// A `siginfo_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SignalDetails([u64; 16]);

impl SignalDetails {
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

    /// Lets it run one instruction, after which the kernel raises SIGTRAP.
    pub fn step(self) -> io::Result<()> {
        self.step_with(0)
    }

    /// The same, delivering `signal` unless that is 0.
    pub fn step_with(self, signal: i32) -> io::Result<()> {
        self.command(libc::PTRACE_SINGLESTEP as _, signal as usize)
    }

    /// Stops tracing it, and lets it run.
    pub fn detach(self) -> io::Result<()> {
        self.detach_with(0)
    }

    /// The same, delivering `signal` unless that is 0.
    pub fn detach_with(self, signal: i32) -> io::Result<()> {
        self.command(libc::PTRACE_DETACH as _, signal as usize)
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

    /// Its next stop, if it has come. An error says that it has ended, which is left for
    /// [`next_change`](crate::launch::next_change) to collect.
    pub fn poll_stop(self) -> io::Result<Option<Stop>> {
        match self.wait(libc::WSTOPPED | libc::WEXITED | libc::WNOWAIT)? {
            None => Ok(None),
            Some((libc::CLD_TRAPPED, _)) => Ok(self
                .wait(libc::WSTOPPED)?
                .map(|(_, status)| Stop::from_status(status << 8 | 0x7f))),
            Some(_) => Err(io::Error::from_raw_os_error(libc::ESRCH)),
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

    /// On x86-64, its x87 and SSE registers, as `fxsave` lays them out.
    pub fn float_registers(self) -> io::Result<[u8; 512]> {
        let mut bytes = [0; 512];
        self.transfer(libc::PTRACE_GETREGSET as _, libc::NT_PRFPREG, &mut bytes).map(|_| bytes)
    }

    /// Changes them.
    pub fn set_float_registers(self, mut bytes: [u8; 512]) -> io::Result<()> {
        self.transfer(libc::PTRACE_SETREGSET as _, libc::NT_PRFPREG, &mut bytes).map(drop)
    }

    /// On entering a system call with these `registers`, makes it run call `number` instead.
    pub fn substitute_system_call(
        self,
        mut registers: RawRegisters,
        number: u64,
    ) -> io::Result<()> {
        if cfg!(target_arch = "aarch64") {
            const NT_ARM_SYSTEM_CALL: i32 = 0x404;
            let mut number = (number as i32).to_ne_bytes();
            return self
                .transfer(libc::PTRACE_SETREGSET as _, NT_ARM_SYSTEM_CALL, &mut number)
                .map(drop);
        }
        registers.0[layout::CALL_NUMBER] = number;
        self.set_registers(registers)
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
