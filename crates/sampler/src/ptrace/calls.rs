//! Follows one thread's system calls, and undoes the two ways in which tracing could disturb them.

use std::io;

use coreglass_linux::procfs::Procfs;
use coreglass_linux::ptrace::{NEVER_REPEATED, RawRegisters, Tracee};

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
}

impl Place {
    pub fn enter(
        tracee: Tracee,
        registers: Option<RawRegisters>,
        interrupted: bool,
        procfs: &Procfs,
    ) -> io::Result<Self> {
        match registers {
            // A seccomp filter that we do not share might kill the thread for the stand-in.
            Some(registers) if interrupted && !procfs.has_own_sandbox(tracee.0) => {
                tracee.substitute_system_call(registers, libc::SYS_getpid as u64)?;
                Ok(Self::InStandIn(registers))
            }
            _ => Ok(Self::InCall(registers)),
        }
    }

    pub fn leave(self, tracee: Tracee, procfs: &Procfs) -> io::Result<()> {
        let (Self::InStandIn(entry) | Self::InCall(Some(entry))) = self else { return Ok(()) };
        match (self, tracee.registers()?) {
            (_, None) => Ok(()),
            (Self::InStandIn(_), Some(current)) => tracee.set_registers(entry.repeat_call(current)),
            (_, Some(current)) => repeat_if_woken_for_nothing(tracee, &entry, current, 0, procfs),
        }
    }
}

/// Repeats a call that failed with EINTR although no handler is about to run. `signal` is one that
/// is being delivered, or 0.
///
/// A traced thread is woken by our interrupts, by signals that it ignores, and by SIGCONT. If a
/// signal with a handler comes just after this, it is as though it had come just before the call.
pub fn repeat_if_woken_for_nothing(
    tracee: Tracee,
    entry: &RawRegisters,
    current: RawRegisters,
    signal: i32,
    procfs: &Procfs,
) -> io::Result<()> {
    let mask = |key| u64::from_str_radix(&procfs.status_word(tracee.0, key)?, 16).ok();
    let delivered = if signal == 0 { 0 } else { 1 << (signal - 1) };
    let handlers_due = || {
        Some(((mask("SigPnd")? | mask("ShdPnd")?) & !mask("SigBlk")? | delivered) & mask("SigCgt")?)
    };
    if current.result() == -i64::from(libc::EINTR)
        && !NEVER_REPEATED.contains(&entry.call_number())
        && handlers_due() == Some(0)
    {
        tracee.set_registers(entry.repeat_call(current))?;
    }
    Ok(())
}

/// Whether the call that is entered with these registers may add executable memory.
pub fn maps_code(entry: &RawRegisters) -> bool {
    [libc::SYS_mmap, libc::SYS_mprotect, libc::SYS_pkey_mprotect].contains(&entry.call_number())
        && entry.argument(2) & libc::PROT_EXEC as u64 != 0
}
