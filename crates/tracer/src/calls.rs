//! The system calls that a translated thread may not simply make.
//!
//! The numbers are x86-64's, whatever this is built for.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use coreglass_linux::files::gains_privileges;
use coreglass_linux::procfs::Procfs;
use coreglass_model::units::{MILLISECOND, SECOND};

use crate::Reason;
use crate::registers::{ARGUMENTS, Registers};

pub const CLOSE: i64 = 3;
pub const MMAP: i64 = 9;
pub const MPROTECT: i64 = 10;
pub const MUNMAP: i64 = 11;
/// It is watched only if accesses are simulated.
pub const BRK: i64 = 12;
const RT_SIGRETURN: i64 = 15;
const MREMAP: i64 = 25;
pub const MADVISE: i64 = 28;
const SHMAT: i64 = 30;
const CLONE: i64 = 56;
const FORK: i64 = 57;
const VFORK: i64 = 58;
const EXECVE: i64 = 59;
const SHMDT: i64 = 67;
const PTRACE: i64 = 101;
const MLOCKALL: i64 = 151;
const PRCTL: i64 = 157;
const ARCH_PRCTL: i64 = 158;
const SETRLIMIT: i64 = 160;
const REMAP_FILE_PAGES: i64 = 216;
const PRLIMIT: i64 = 302;
const SECCOMP: i64 = 317;
pub const MEMFD_CREATE: i64 = 319;
const EXECVEAT: i64 = 322;
const PKEY_MPROTECT: i64 = 329;
const CLONE3: i64 = 435;
const MSEAL: i64 = 462;

const RT_SIGTIMEDWAIT: i64 = 128;
const IO_GETEVENTS: i64 = 208;
const SEMTIMEDOP: i64 = 220;
const EPOLL_WAIT: i64 = 232;
const EPOLL_PWAIT: i64 = 281;
const EPOLL_PWAIT2: i64 = 441;

/// Those for which a thread comes to the gate.
pub const WATCHED: [i64; 23] = [
    MMAP,
    MPROTECT,
    MUNMAP,
    RT_SIGRETURN,
    MREMAP,
    SHMAT,
    CLONE,
    FORK,
    VFORK,
    EXECVE,
    SHMDT,
    PTRACE,
    MLOCKALL,
    PRCTL,
    ARCH_PRCTL,
    SETRLIMIT,
    REMAP_FILE_PAGES,
    PRLIMIT,
    SECCOMP,
    EXECVEAT,
    PKEY_MPROTECT,
    CLONE3,
    MSEAL,
];

const PAGE: u64 = 4096;
const RLIMIT_AS: u32 = 9;
const PR_SET_SYSCALL_USER_DISPATCH: i32 = 59;
const ARCH_SET_GS: i32 = 0x1001;
const ARCH_SET_FS: i32 = 0x1002;
const ARCH_GET_GS: i32 = 0x1004;
const ARCH_SHSTK_ENABLE: i32 = 0x5001;

/// Reads the target's memory, and gives how much it could.
pub type Peek<'a> = &'a dyn Fn(u64, &mut [u8]) -> usize;

/// A system call that is about to be made.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub number: i64,
    pub arguments: [u64; 5],
}

/// What a call needs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Nothing: it can be made from translated code.
    Allow,
    /// To be made in place, under ptrace, because it moves the thread or copies it.
    Supervise,
    /// That the process be let go first.
    Leave(Reason),
    /// That the process of this thread be let go first.
    LeaveOther(u32, Reason),
}

/// What a new thread has in common with its parent.
#[derive(Default)]
pub struct Kinship {
    pub memory: bool,
    pub process: bool,
    /// The parent waits until it has run another program or ended.
    pub borrows: bool,
}

impl Call {
    pub fn new(number: u64, registers: &Registers) -> Self {
        // The kernel looks at only the low half.
        Self {
            number: (number as i32).into(),
            arguments: std::array::from_fn(|i| registers[ARGUMENTS[i]]),
        }
    }

    /// The memory whose mapping it may change. `extent` gives that of the region at an address.
    pub fn remaps(&self, extent: impl Fn(u64) -> Option<Range<u64>>) -> Vec<Range<u64>> {
        let [first, second, third, fourth, fifth] = self.arguments;
        let pages = |start: u64, length: u64| {
            start..start.saturating_add(length).saturating_add(PAGE - 1) & !(PAGE - 1)
        };
        let has = |word: u64, flag: i32| word & flag as u64 != 0;
        let ranges = match self.number {
            MMAP if has(fourth, libc::MAP_FIXED) => vec![pages(first, second)],
            MPROTECT | PKEY_MPROTECT | MUNMAP | REMAP_FILE_PAGES | MSEAL => {
                vec![pages(first, second)]
            }
            MREMAP if has(fourth, libc::MREMAP_FIXED) => {
                vec![pages(first, second), pages(fifth, third)]
            }
            MREMAP => vec![pages(first, second)],
            SHMAT if has(third, libc::SHM_REMAP) => vec![extent(second).unwrap_or_default()],
            SHMDT => vec![extent(first).unwrap_or_default()],
            _ => Vec::new(),
        };
        ranges.into_iter().filter(|range| !range.is_empty()).collect()
    }

    /// Whether it may add, remove or split mappings.
    pub fn changes_mappings(&self) -> bool {
        [MMAP, MPROTECT, PKEY_MPROTECT, MUNMAP, MREMAP, BRK, SHMAT, SHMDT].contains(&self.number)
    }

    /// The memory whose contents it discards or moves.
    pub fn unmaps(&self) -> Vec<Range<u64>> {
        if [MMAP, MUNMAP, MREMAP].contains(&self.number) {
            self.remaps(|_| None)
        } else {
            Vec::new()
        }
    }

    pub fn sets_thread_pointer(&self) -> bool {
        self.number == ARCH_PRCTL && self.arguments[0] as i32 == ARCH_SET_FS
    }

    pub fn makes_executable(&self) -> bool {
        [MMAP, MPROTECT, PKEY_MPROTECT].contains(&self.number)
            && self.arguments[2] & libc::PROT_EXEC as u64 != 0
    }

    /// All but what [`Self::remaps`] tells.
    pub fn verdict(&self, procfs: &Procfs, tid: u32, peek: Peek) -> Verdict {
        let [first, second, third, ..] = self.arguments;
        let limits_space = |resource: u64, limit: u64| {
            resource as u32 == RLIMIT_AS && word(peek, limit).is_some_and(|soft| soft != u64::MAX)
        };
        Verdict::Leave(match (self.number, first as i32) {
            (EXECVE, _) if runs_privileged(procfs, tid, libc::AT_FDCWD, first, peek) => {
                Reason::GainsPrivileges
            }
            (EXECVEAT, folder) if runs_privileged(procfs, tid, folder, second, peek) => {
                Reason::GainsPrivileges
            }
            // Sanitizers start a thread like this in order to trace the others.
            (CLONE, flags) if flags & libc::CLONE_UNTRACED != 0 => Reason::Ptrace,
            (RT_SIGRETURN | CLONE | CLONE3 | FORK | VFORK | EXECVE | EXECVEAT, _) => {
                return Verdict::Supervise;
            }
            (PTRACE, request)
                if [libc::PTRACE_ATTACH as i32, libc::PTRACE_SEIZE as i32].contains(&request) =>
            {
                return Verdict::LeaveOther(second as u32, Reason::Ptrace);
            }
            (PTRACE, request) if request == libc::PTRACE_TRACEME as i32 => Reason::Ptrace,
            (MLOCKALL, flags) if flags & libc::MCL_CURRENT != 0 => Reason::LocksAllMemory,
            // A filter with no program is only a test of what the kernel offers.
            (SECCOMP, 0) | (PRCTL, libc::PR_SET_SECCOMP) if third == 0 && second < 2 => {
                Reason::Seccomp
            }
            (SECCOMP, 1) | (PRCTL, libc::PR_SET_SECCOMP) if third != 0 => Reason::Seccomp,
            (PRCTL, libc::PR_SET_TSC | PR_SET_SYSCALL_USER_DISPATCH) => Reason::WatchesItself,
            (ARCH_PRCTL, ARCH_SET_GS | ARCH_GET_GS) => Reason::UsesGs,
            (ARCH_PRCTL, ARCH_SHSTK_ENABLE) => Reason::ShadowStack,
            (SETRLIMIT, _) if limits_space(first, second) => Reason::AddressSpaceLimit,
            (PRLIMIT, 0) if limits_space(second, third) => Reason::AddressSpaceLimit,
            (PRLIMIT, pid) if limits_space(second, third) => {
                return Verdict::LeaveOther(pid as u32, Reason::AddressSpaceLimit);
            }
            _ => return Verdict::Allow,
        })
    }

    /// If it is a wait whose timeout would start afresh were it repeated: that timeout in
    /// nanoseconds, and what the call gives when it runs out.
    pub fn timeout(&self, peek: Peek) -> Option<(u64, i64)> {
        let [_, _, third, fourth, fifth] = self.arguments;
        let timespec =
            |at: u64| word(peek, at)?.checked_mul(SECOND)?.checked_add(word(peek, at + 8)?);
        let again = -i64::from(libc::EAGAIN);
        match self.number {
            EPOLL_WAIT | EPOLL_PWAIT => Some((u64::try_from(fourth as i32).ok()? * MILLISECOND, 0)),
            EPOLL_PWAIT2 => Some((timespec(fourth)?, 0)),
            IO_GETEVENTS => Some((timespec(fifth)?, 0)),
            RT_SIGTIMEDWAIT => Some((timespec(third)?, again)),
            SEMTIMEDOP => Some((timespec(fourth)?, again)),
            _ => None,
        }
    }

    /// For a call that has just made a thread or a process.
    pub fn kinship(&self, peek: Peek) -> Kinship {
        let flags = match self.number {
            CLONE => self.arguments[0],
            CLONE3 => word(peek, self.arguments[0]).unwrap_or(0),
            VFORK => (libc::CLONE_VM | libc::CLONE_VFORK) as u64,
            _ => 0,
        };
        let has = |flag: i32| flags & flag as u64 != 0;
        let memory = has(libc::CLONE_VM);
        Kinship {
            memory,
            process: has(libc::CLONE_THREAD),
            borrows: memory && has(libc::CLONE_VFORK),
        }
    }
}

pub fn word(peek: Peek, address: u64) -> Option<u64> {
    let mut bytes = [0; 8];
    (peek(address, &mut bytes) == bytes.len()).then(|| u64::from_le_bytes(bytes))
}

/// Whether tracing would keep a program from privileges that it would otherwise get. It does not
/// if we have them all.
pub fn loses_privileges(program: &Path) -> bool {
    coreglass_linux::system::user_id() != 0 && gains_privileges(program)
}

fn runs_privileged(procfs: &Procfs, tid: u32, folder: i32, name: u64, peek: Peek) -> bool {
    let mut bytes = [0; 4096];
    let length = peek(name, &mut bytes);
    let name = bytes[..length].split(|&byte| byte == 0).next().unwrap_or_default();
    let (start, name) = match (name, folder) {
        ([b'/', rest @ ..], _) => ("root".into(), rest),
        (_, libc::AT_FDCWD) => ("cwd".into(), name),
        _ => (format!("fd/{folder}"), name),
    };
    let mut program = procfs.path(tid, &start);
    program.extend(Path::new(OsStr::from_bytes(name)).components());
    loses_privileges(&program)
}
