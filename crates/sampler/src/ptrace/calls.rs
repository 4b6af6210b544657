//! Follows one thread's system calls, and undoes the two ways in which tracing could disturb them.

use std::io;

use coreglass_linux::procfs::Procfs;
use coreglass_linux::ptrace::{RawRegisters, Tracee};

/// Where a thread is, as far as system calls go.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Place {
    #[default]
    UserCode,
    /// In a call that it entered with these registers, which are unknown for 32-bit calls.
    InCall(Option<RawRegisters>),
    /// In a harmless stand-in for this call.
    ///
    /// An interrupt that meets a thread entering a call would cut that call short. The stand-in
    /// absorbs it, and the real call is made again afterwards.
    InStandIn(RawRegisters),
    /// Just back from this call, which failed with EINTR.
    ///
    /// The kernel discards an ignored signal, unless the thread is traced: then the signal wakes
    /// it. If that turns out to be what happened, the call is made again.
    CutShort(RawRegisters),
}

impl Place {
    pub fn enter(
        tracee: Tracee,
        registers: Option<RawRegisters>,
        interrupted: bool,
    ) -> io::Result<Self> {
        let registers = registers.filter(RawRegisters::is_native_call);
        match registers {
            Some(registers) if interrupted => {
                tracee.substitute_system_call(registers, libc::SYS_getpid as u64)?;
                Ok(Self::InStandIn(registers))
            }
            _ => Ok(Self::InCall(registers)),
        }
    }

    pub fn leave(self, tracee: Tracee) -> io::Result<Self> {
        let (Self::InStandIn(entry) | Self::InCall(Some(entry))) = self else {
            return Ok(Self::UserCode);
        };
        let Some(current) = tracee.registers()? else { return Ok(Self::UserCode) };
        if let Self::InStandIn(_) = self {
            tracee.set_registers(entry.repeat_call(current))?;
            return Ok(Self::UserCode);
        }
        // `sigreturn` only restores an earlier result, and a failed `close` has still closed.
        let repeatable = ![libc::SYS_rt_sigreturn, libc::SYS_close].contains(&entry.call_number());
        Ok(if repeatable && current.result() == -i64::from(libc::EINTR) {
            Self::CutShort(entry)
        } else {
            Self::UserCode
        })
    }

    /// The thread is about to get `signal`.
    pub fn signalled(self, tracee: Tracee, signal: i32, procfs: &Procfs) -> io::Result<Self> {
        let Self::CutShort(entry) = self else { return Ok(self) };
        // A handler that runs next must find the call failed, so another signal must not be due.
        if is_ignored(procfs, tracee.0, signal)
            && let Some(current) =
                tracee.registers()?.filter(|current| entry.is_just_after_call(current))
        {
            tracee.set_registers(entry.repeat_call(current))?;
        }
        Ok(Self::UserCode)
    }
}

/// Whether `signal` has no effect, and no signal that has a handler is waiting behind it.
fn is_ignored(procfs: &Procfs, tid: u32, signal: i32) -> bool {
    let mask = |key| {
        procfs
            .status_word(tid, key)
            .and_then(|word| u64::from_str_radix(&word, 16).ok())
            .unwrap_or(0)
    };
    let (bit, caught) = (1u64 << (signal - 1), mask("SigCgt"));
    let by_default =
        [libc::SIGCHLD, libc::SIGURG, libc::SIGWINCH].contains(&signal) && caught & bit == 0;
    let due = (mask("SigPnd") | mask("ShdPnd")) & !mask("SigBlk");
    (by_default || mask("SigIgn") & bit != 0) && due & caught == 0
}

/// Whether the call that is entered with these registers may add executable memory.
pub fn maps_code(entry: &RawRegisters) -> bool {
    [libc::SYS_mmap, libc::SYS_mprotect, libc::SYS_pkey_mprotect].contains(&entry.call_number())
        && entry.third_argument() & libc::PROT_EXEC as u64 != 0
}
