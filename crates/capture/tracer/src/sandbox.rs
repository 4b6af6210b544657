//! Whether a process's seccomp filters leave room for our system calls in it.

use coreglass_linux::seccomp::{Filter, Verdict};
use libc::{PROT_EXEC, PROT_READ, PROT_WRITE};

const SHARED: u64 = (libc::MAP_SHARED | libc::MAP_NORESERVE) as u64;
const WRITABLE: Option<u64> = Some((PROT_READ | PROT_WRITE) as u64);
const EXECUTABLE: Option<u64> = Some((PROT_READ | PROT_EXEC) as u64);

/// A call by what is known of it, and the worst that a filter may do with it.
type Need = (i64, &'static [Option<u64>], Verdict);

/// Those of the gate, those that our stops lead to, and that which unmaps the arena.
const TO_STAY: [Need; 5] = [
    (libc::SYS_futex, &[None, Some(libc::FUTEX_WAIT as u64), Some(1)], Verdict::Allowed),
    (libc::SYS_futex, &[None, Some(libc::FUTEX_WAKE as u64), Some(1)], Verdict::Allowed),
    (libc::SYS_restart_syscall, &[], Verdict::Allowed),
    (libc::SYS_sched_yield, &[], Verdict::Refused),
    (libc::SYS_munmap, &[], Verdict::Allowed),
];

/// Those that map an arena. If one fails, the process is let go as it was.
const TO_ENTER: [Need; 9] = [
    (libc::SYS_memfd_create, &[None, Some(libc::MFD_CLOEXEC as u64)], Verdict::Refused),
    (libc::SYS_mmap, &[Some(0), None, Some(0), Some(SHARED)], Verdict::Refused),
    (
        libc::SYS_mmap,
        &[None, None, EXECUTABLE, Some(SHARED | libc::MAP_FIXED as u64)],
        Verdict::Refused,
    ),
    (libc::SYS_munlock, &[], Verdict::Refused),
    (libc::SYS_mprotect, &[None, None, WRITABLE], Verdict::Refused),
    (libc::SYS_mprotect, &[None, None, EXECUTABLE], Verdict::Refused),
    (libc::SYS_madvise, &[None, None, Some(libc::MADV_DONTFORK as u64)], Verdict::Refused),
    (libc::SYS_madvise, &[None, None, Some(libc::MADV_DONTDUMP as u64)], Verdict::Refused),
    (libc::SYS_close, &[], Verdict::Allowed),
];

/// What filters leave room for, from most to least.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sandbox {
    /// Everything.
    #[default]
    Open,
    /// A process that has an arena can stay traced, but its children and its next program cannot.
    Sealed,
    /// Nothing.
    Closed,
}

impl Sandbox {
    pub fn of(program: &[u64]) -> Self {
        let filter = Filter(program);
        let meets = |needs: &[Need]| {
            needs
                .iter()
                .all(|&(number, arguments, worst)| filter.verdict(number, arguments) <= worst)
        };
        // The program's own calls are made from translated code too.
        if filter.reads_instruction_pointer() || !meets(&TO_STAY) {
            Self::Closed
        } else if meets(&TO_ENTER) {
            Self::Open
        } else {
            Self::Sealed
        }
    }
}
