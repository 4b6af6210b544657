//! The system calls that a translated thread may not simply make.
//!
//! The numbers are x86-64's, whatever this is built for.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use coreglass_linux::files::gains_privileges;
use coreglass_linux::procfs::Procfs;

use crate::Reason;
use crate::registers::{ARGUMENTS, Registers};
use crate::sandbox::Sandbox;
use crate::translate::sequences::USUAL_SIGNATURE;

const OPEN: i64 = 2;
const MMAP: i64 = 9;
const MPROTECT: i64 = 10;
const MUNMAP: i64 = 11;
/// It is watched only if accesses are simulated.
pub const BRK: i64 = 12;
pub const RT_SIGRETURN: i64 = 15;
const PWRITE: i64 = 18;
const MREMAP: i64 = 25;
const MADVISE: i64 = 28;
const SHMAT: i64 = 30;
const CLONE: i64 = 56;
const FORK: i64 = 57;
const VFORK: i64 = 58;
const EXECVE: i64 = 59;
const SHMDT: i64 = 67;
const CREAT: i64 = 85;
const PTRACE: i64 = 101;
const MLOCKALL: i64 = 151;
const PRCTL: i64 = 157;
const ARCH_PRCTL: i64 = 158;
const SETRLIMIT: i64 = 160;
const REMAP_FILE_PAGES: i64 = 216;
const OPENAT: i64 = 257;
const PRLIMIT: i64 = 302;
const SECCOMP: i64 = 317;
const EXECVEAT: i64 = 322;
const PKEY_MPROTECT: i64 = 329;
const RSEQ: i64 = 334;
const CLONE3: i64 = 435;
const OPENAT2: i64 = 437;
const MSEAL: i64 = 462;

/// `write`, `pwrite`, `writev`, `pwritev` and `pwritev2`. They are watched once a process has opened
/// the memory of one for writing.
pub const WRITES: [i64; 5] = [1, PWRITE, 20, 296, 328];

/// Those for which a thread comes to the gate.
pub const WATCHED: [i64; 29] = [
    OPEN,
    CREAT,
    OPENAT,
    OPENAT2,
    MADVISE,
    RSEQ,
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
/// Advice after which memory holds something else.
const DISCARDING: [i32; 4] =
    [libc::MADV_DONTNEED, libc::MADV_FREE, libc::MADV_REMOVE, libc::MADV_DONTNEED_LOCKED];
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
    /// To be made, and remembered for the process's children and its next program.
    Confine(Sandbox),
    /// That [`WRITES`] be watched from now on.
    WatchWrites,
    /// That restartable sequences be known by this signature too.
    Sign(u32),
    /// That the process be let go first.
    Leave(Reason),
    /// That the process of this thread be let go first.
    LeaveOther(u32, Reason),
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
            MADVISE if DISCARDING.contains(&(third as i32)) => vec![pages(first, second)],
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

    /// The path that it opens, if it does.
    pub fn opened_path(&self, peek: Peek) -> Option<Vec<u8>> {
        let index = [OPEN, OPENAT, OPENAT2].iter().position(|&number| number == self.number)?;
        Some(text_at(peek, self.arguments[index.min(1)]))
    }

    /// All but what [`Self::remaps`] tells.
    pub fn verdict(&self, procfs: &Procfs, tid: u32, peek: Peek) -> Verdict {
        let [first, second, third, fourth, _] = self.arguments;
        let opens_memory = |path: u64, flags: Option<u64>| {
            flags.is_some_and(|flags| flags as i32 & libc::O_ACCMODE != libc::O_RDONLY)
                && Path::new(OsStr::from_bytes(&text_at(peek, path))).ends_with("mem")
        };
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
            (CLONE, flags) if is_plain_thread(flags) => return Verdict::Allow,
            (CLONE3, _) if word(peek, first).is_some_and(|flags| is_plain_thread(flags as i32)) => {
                return Verdict::Allow;
            }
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
            (SECCOMP, 0) if second == 0 && third == 0 => Reason::Seccomp,
            (PRCTL, libc::PR_SET_SECCOMP) if second == u64::from(libc::SECCOMP_MODE_STRICT) => {
                Reason::Seccomp
            }
            (SECCOMP, 1) | (PRCTL, libc::PR_SET_SECCOMP) => match sandbox_of(peek, third) {
                Some(Sandbox::Closed) => Reason::Seccomp,
                sandbox => return sandbox.map_or(Verdict::Allow, Verdict::Confine),
            },
            (RSEQ, _) if third == 0 && fourth as u32 != USUAL_SIGNATURE => {
                return Verdict::Sign(fourth as u32);
            }
            (OPEN, _) if opens_memory(first, Some(second)) => return Verdict::WatchWrites,
            (CREAT, _) if opens_memory(first, Some(libc::O_WRONLY as u64)) => {
                return Verdict::WatchWrites;
            }
            (OPENAT, _) if opens_memory(second, Some(third)) => return Verdict::WatchWrites,
            (OPENAT2, _) if opens_memory(second, word(peek, third)) => return Verdict::WatchWrites,
            _ if self.writes_memory(procfs, tid).is_some() => return Verdict::Supervise,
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

    /// If it writes to the memory of a process through `/proc`, where it may do so.
    pub fn writes_memory(&self, procfs: &Procfs, tid: u32) -> Option<Range<u64>> {
        let [descriptor, _, length, offset, _] = self.arguments;
        (WRITES.contains(&self.number) && is_open_memory(procfs, tid, descriptor as u32)).then(
            || {
                if self.number == PWRITE {
                    offset..offset.saturating_add(length)
                } else {
                    0..u64::MAX
                }
            },
        )
    }
}

/// Such a thread has the translated code, and is stopped before it runs any.
fn is_plain_thread(flags: i32) -> bool {
    flags & (libc::CLONE_THREAD | libc::CLONE_VFORK | libc::CLONE_UNTRACED) == libc::CLONE_THREAD
}

/// Whether a descriptor is that of some process's `/proc/PID/mem`.
pub fn is_open_memory(procfs: &Procfs, tid: u32, descriptor: u32) -> bool {
    procfs
        .path(tid, &format!("fd/{descriptor}"))
        .read_link()
        .is_ok_and(|path| path.ends_with("mem"))
}

/// What the filter of a `sock_fprog` leaves room for. If it cannot be read, the call fails.
fn sandbox_of(peek: Peek, program: u64) -> Option<Sandbox> {
    let mut bytes = vec![0; 8 * usize::from(word(peek, program)? as u16)];
    let is_whole =
        !bytes.is_empty() && peek(word(peek, program.wrapping_add(8))?, &mut bytes) == bytes.len();
    let words = bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes);
    is_whole.then(|| Sandbox::of(&Vec::from_iter(words)))
}

pub fn text_at(peek: Peek, address: u64) -> Vec<u8> {
    let mut bytes = vec![0; 4096];
    let length = peek(address, &mut bytes);
    bytes.truncate(bytes[..length].iter().position(|&byte| byte == 0).unwrap_or(length));
    bytes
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
    let name = &text_at(peek, name)[..];
    let (start, name) = match (name, folder) {
        ([b'/', rest @ ..], _) => ("root".into(), rest),
        (_, libc::AT_FDCWD) => ("cwd".into(), name),
        _ => (format!("fd/{folder}"), name),
    };
    let mut program = procfs.path(tid, &start);
    program.extend(Path::new(OsStr::from_bytes(name)).components());
    loses_privileges(&program)
}
