//! Tells from a sleeping thread's system call and stack what it waits for, and from that thing's words who has it.
//!
//! The layouts are those of the GNU C library on 64-bit machines. A word is believed only if it is the id of a thread.

use coreglass_linux::memory;
use coreglass_model::event::{Arch, LockKind};

use crate::convert::tasks::TaskId;

const WAIT: u64 = 0;
const LOCK_PI: u64 = 6;
const WAIT_BITSET: u64 = 9;
const LOCK_PI2: u64 = 13;
/// The bits of an operation that say which it is.
const COMMAND: u64 = 0x7f;
/// In a robust or a priority-inheriting futex, these are the owner's id, and the highest says that it has waiters.
const OWNER_BITS: u32 = 0x3fff_ffff;
const HAS_WAITERS: u32 = 1 << 31;
/// The word of a plain mutex that has waiters.
const CONTENDED: u32 = 2;
/// Where a read-write lock has the id of its writer.
const WRITER: u64 = 24;

/// Parts of the names of functions that wait, with what for. The first of a stack that has one decides.
const WAITERS: [(&str, Layout); 21] = [
    ("pthread_mutex_", Layout::Mutex),
    ("pthread_rwlock_", Layout::ReadWrite),
    ("pthread_cond_", Layout::Plain(LockKind::Condition)),
    ("cnd_", Layout::Plain(LockKind::Condition)),
    ("mtx_", Layout::Mutex),
    ("sem_wait", Layout::Plain(LockKind::Semaphore)),
    ("sem_timedwait", Layout::Plain(LockKind::Semaphore)),
    ("sem_clockwait", Layout::Plain(LockKind::Semaphore)),
    ("pthread_join", Layout::Plain(LockKind::Other)),
    ("pthread_barrier_", Layout::Plain(LockKind::Other)),
    ("pthread_once", Layout::Plain(LockKind::Other)),
    ("__lll_lock_wait_private", Layout::Plain(LockKind::Mutex)),
    ("::lock_contended", Layout::Plain(LockKind::Mutex)),
    ("::read_contended", Layout::Plain(LockKind::ReadWrite)),
    ("::write_contended", Layout::RustWriter),
    ("Condvar", Layout::Plain(LockKind::Condition)),
    ("condvar::", Layout::Plain(LockKind::Condition)),
    ("RawMutex>::lock_slow", Layout::Parked(LockKind::Mutex)),
    ("RawMutex::lock_slow", Layout::Parked(LockKind::Mutex)),
    ("::lock_exclusive_slow", Layout::Parked(LockKind::ReadWrite)),
    ("::lock_shared_slow", Layout::Parked(LockKind::ReadWrite)),
];

/// What a futex is part of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// A `pthread_mutex_t`.
    Mutex,
    /// A `pthread_rwlock_t`.
    ReadWrite,
    /// The second word of Rust's `RwLock`.
    RustWriter,
    /// The first word of something that keeps no owner.
    Plain(LockKind),
    /// The waiter's own, as in parking_lot, so that the lock's address is not known.
    Parked(LockKind),
}

impl Layout {
    /// What a function of this name waits for.
    pub fn of_function(name: &str) -> Option<Self> {
        let is_in = |part: &str| {
            if part.starts_with(char::is_lowercase) && !part.contains(':') {
                name.trim_start_matches('_').starts_with(part)
            } else {
                name.contains(part)
            }
        };
        WAITERS.iter().find(|(part, _)| is_in(part)).map(|&(_, layout)| layout)
    }

    pub fn kind(self) -> LockKind {
        match self {
            Self::Mutex => LockKind::Mutex,
            Self::ReadWrite | Self::RustWriter => LockKind::ReadWrite,
            Self::Plain(kind) | Self::Parked(kind) => kind,
        }
    }

    /// Where the lock starts whose futex is at `address`; 0 if that is not known.
    pub fn start(self, address: u64) -> u64 {
        match self {
            // Its futexes are its third and fourth words.
            Self::ReadWrite => (address & !7).wrapping_sub(8),
            Self::RustWriter => address.wrapping_sub(4),
            Self::Parked(_) => 0,
            Self::Mutex | Self::Plain(_) => address,
        }
    }
}

/// A futex that a thread was found asleep on.
#[derive(Clone, Copy)]
pub struct Futex {
    pub address: u64,
    /// Only a mutex is waited for in this way.
    is_surely_mutex: bool,
    /// No mutex is waited for in this way.
    expects_zero: bool,
    /// The owner if it is a mutex, and the writer if it is a read-write lock.
    owners: [Option<TaskId>; 2],
}

impl Futex {
    /// From a system call of thread `tid`. `thread` finds one by the id that this one knows it by.
    pub fn read(
        arch: Arch,
        (number, [address, operation, expected]): (u64, [u64; 3]),
        tid: u32,
        mut thread: impl FnMut(u32) -> Option<TaskId>,
    ) -> Option<Self> {
        let is_futex = matches!(
            (arch, number),
            (Arch::X86_64, 202) | (Arch::X86, 240 | 422) | (Arch::Aarch64, 98)
        );
        let (command, expected) = (operation & COMMAND, expected as u32);
        (is_futex && [WAIT, WAIT_BITSET, LOCK_PI, LOCK_PI2].contains(&command)).then_some(())?;
        let bytes = memory::read(tid, address, WRITER as usize);
        let word =
            |offset: u64| Some(u32::from_le_bytes(*bytes.get(offset as usize..)?.first_chunk()?));
        let mut known = |id: Option<u32>| thread(id.filter(|&id| id > 0)? & OWNER_BITS);
        let is_in_word = matches!(command, LOCK_PI | LOCK_PI2) || expected & HAS_WAITERS != 0;
        let owner = known(word(if is_in_word { 0 } else { 8 }));
        let writer = known(word(WRITER - 8 - address % 8)).filter(|writer| writer.tid != tid);
        let is_surely_mutex =
            owner.is_some() && (is_in_word || command == WAIT && expected == CONTENDED);
        let expects_zero = matches!(command, WAIT | WAIT_BITSET) && expected == 0;
        Some(Self { address, is_surely_mutex, expects_zero, owners: [owner, writer] })
    }

    /// `named` is what its waiter's stack says.
    pub fn layout(&self, named: impl FnOnce() -> Option<Layout>) -> Layout {
        // A thread that is done with a condition variable takes its mutex again in the same call.
        match if self.is_surely_mutex { Some(Layout::Mutex) } else { named() } {
            // The C library sleeps on a word of its own once the kernel has found a deadlock.
            Some(Layout::Mutex) if self.expects_zero => Layout::Parked(LockKind::Mutex),
            layout => layout.unwrap_or(Layout::Plain(LockKind::Other)),
        }
    }

    pub fn owner(&self, layout: Layout) -> Option<TaskId> {
        match layout {
            Layout::Mutex => self.owners[0],
            Layout::ReadWrite => self.owners[1],
            _ => None,
        }
    }

    /// Before its layout is known.
    pub fn likely_owner(&self) -> Option<TaskId> {
        self.owners[0].or(self.owners[1])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn functions_that_wait_are_told_from_those_that_only_sound_so() {
        let kind = |name| Layout::of_function(name).map(Layout::kind);
        assert_eq!(kind("___pthread_mutex_lock"), Some(LockKind::Mutex));
        assert_eq!(
            kind("<std::sys::sync::mutex::futex::Mutex>::lock_contended"),
            Some(LockKind::Mutex)
        );
        assert_eq!(
            kind("<std::sys::sync::condvar::futex::Condvar>::wait"),
            Some(LockKind::Condition)
        );
        assert_eq!(kind("pthread_rwlock_wrlock"), Some(LockKind::ReadWrite));
        assert_eq!([kind("my_mtx_table"), kind("poll_sem_wait_queue"), kind("main")], [None; 3]);
    }
}
