//! Why a process cannot be traced.

use std::fmt;
use std::path::Path;

use coreglass_model::text::base_name;

/// Something about a process that the translator cannot go along with safely.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    /// It runs 32-bit code, or is not an x86-64 program.
    NotX86_64,
    /// It makes system calls with `int 0x80` or `sysenter`.
    OddSystemCall,
    /// Its GS base is not ours to take.
    UsesGs,
    /// A translated call does not push on the shadow stack.
    ShadowStack,
    /// A sequence is aborted by its original address, which a copy does not have.
    RestartableSequences(String),
    /// The same, for one that no section lists.
    UnlistedSequence,
    /// Added code may not touch our mapping, or read the code that it guards.
    ProtectionKeys,
    /// It uses ptrace, and a thread can have only one tracer.
    Ptrace,
    /// Its filter might kill it for a system call of ours.
    Seccomp,
    /// The same, if we knew.
    HiddenSeccomp,
    /// The kernel withholds privileges from a traced program.
    GainsPrivileges,
    /// Our mapping would count against its limit.
    AddressSpaceLimit,
    /// Our mapping is a file, and larger than we may make one.
    FileSizeLimit,
    /// The kernel knows a probe by its original address.
    Probed,
    /// Changeable code has to be read before it is run.
    UnreadableCode,
    /// It still has the mapping of a tracer that was killed, and may be running in it.
    Orphaned,
    /// Our mapping would be locked too.
    LocksAllMemory,
    /// It unmaps or changes our mapping.
    TouchesArena,
    /// It sets the trap flag, keeps alignment checks on, disables `rdtsc`, or catches its own system calls.
    WatchesItself,
    /// It has more threads than there are areas.
    TooManyThreads(usize),
    /// Each signal costs several ptrace stops.
    SignalStorm,
    /// Each such instruction costs two ptrace stops.
    KeepsRunningUnknownCode,
    /// Our mapping could not be made, for this cause.
    NoArena(String),
    /// The guardian has let every thread go, for this cause.
    Abandoned(String),
}

impl Reason {
    pub(crate) fn restartable_sequences(module: &Path) -> Self {
        Self::RestartableSequences(base_name(&module.to_string_lossy()).into())
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Self::NotX86_64 => "it is 32-bit code, or not for x86-64",
            Self::OddSystemCall => "it makes 32-bit system calls",
            Self::UsesGs => "it uses the GS register",
            Self::ShadowStack => "it uses a shadow stack",
            Self::RestartableSequences(module) => {
                return write!(out, "{module} has restartable sequences (rseq)");
            }
            Self::Ptrace => "it traces, or is traced by, another process",
            Self::Seccomp => "its seccomp filter does not allow the system calls that tracing adds",
            Self::HiddenSeccomp => "it has a seccomp filter, which only root may check",
            Self::UnlistedSequence => "it runs a restartable sequence (rseq)",
            Self::ProtectionKeys => "its protection keys shut out the code that tracing adds",
            Self::Abandoned(cause) => cause,
            Self::GainsPrivileges => "it runs a set-uid, set-gid or capability program",
            Self::AddressSpaceLimit => "its address space is limited (ulimit -v)",
            Self::FileSizeLimit => "ulimit -f is below the 65 MB of memory to be shared with it",
            Self::Probed => "its code has a uprobe or another breakpoint in it",
            Self::UnreadableCode => "it runs code that can change but cannot be read",
            Self::Orphaned => "a coreglass was killed together with its guardian while tracing it",
            Self::SignalStorm => "its signals come too fast for it to run while traced",
            Self::LocksAllMemory => "it locks all its memory (mlockall)",
            Self::TouchesArena => "it changes memory that it did not map",
            Self::WatchesItself => {
                "it single-steps itself, or traps rdtsc, unaligned accesses or its own system calls"
            }
            Self::TooManyThreads(most) => return write!(out, "it has more than {most} threads"),
            Self::KeepsRunningUnknownCode => {
                "it keeps running instructions that cannot be translated"
            }
            Self::NoArena(cause) => {
                return write!(out, "no memory can be shared with it ({cause})");
            }
        })
    }
}
