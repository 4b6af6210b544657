//! Who held a lock, and who keeps memory.

use prost::{Enumeration, Message};

/// Something that threads sleep on, in one process.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Lock {
    /// What a [`Wait`](super::Wait) refers to it by.
    #[prost(uint32, tag = 1)]
    pub id: u32,
    /// What it is.
    #[prost(enumeration = "LockKind", tag = 2)]
    pub kind: i32,
    /// The [`Object`](super::Object) that it lies in; 0 if none is known.
    #[prost(uint32, tag = 3)]
    pub object: u32,
    /// How far into that it is, if the object's start is known.
    #[prost(uint64, optional, tag = 4)]
    pub offset: Option<u64>,
    /// Its address; 0 if its waiters sleep on something else.
    #[prost(uint64, tag = 5)]
    pub address: u64,
}

/// The sorts of [`Lock`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Enumeration)]
#[repr(i32)]
pub enum LockKind {
    /// A futex of any other sort, as for a barrier, a join or a runtime's idle threads.
    Other = 0,
    /// A mutex.
    Mutex = 1,
    /// A read-write lock.
    ReadWrite = 2,
    /// A condition variable.
    Condition = 3,
    /// A semaphore.
    Semaphore = 4,
}

impl LockKind {
    /// Whether a thread that waits for it is kept out by another. Otherwise it has nothing to do.
    pub fn is_contention(self) -> bool {
        matches!(self, Self::Mutex | Self::ReadWrite)
    }

    /// What people call it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Other => "other futex",
            Self::Mutex => "mutex",
            Self::ReadWrite => "read-write lock",
            Self::Condition => "condition variable",
            Self::Semaphore => "semaphore",
        }
    }
}

/// Who held a [`Lock`] at a moment when a thread was found waiting for it.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Holding {
    /// That moment.
    #[prost(uint64, tag = 1)]
    pub time_ns: u64,
    /// How much of the wait it stands for.
    #[prost(uint64, tag = 2)]
    pub weight_ns: u64,
    /// The lock.
    #[prost(uint32, tag = 3)]
    pub lock: u32,
    /// The [`Thread`](super::Thread) that waited.
    #[prost(uint32, tag = 4)]
    pub waiter: u32,
    /// Its innermost [`Stack`](super::Stack) node.
    #[prost(uint32, tag = 5)]
    pub waiter_stack: u32,
    /// The thread that held the lock.
    #[prost(uint32, tag = 6)]
    pub holder: u32,
    /// That one's innermost node; 0 if its stack was not caught.
    #[prost(uint32, tag = 7)]
    pub stack: u32,
    /// Why that stack stops short.
    #[prost(enumeration = "super::Cut", tag = 8)]
    pub cut: i32,
    /// The lock keeps no owner, so this is the thread that ran when a waiter woke.
    #[prost(bool, tag = 9)]
    pub is_inferred: bool,
}

/// What one program's heap has gained and lost since its last such event. One ends at each highest point.
#[derive(Clone, PartialEq, Message)]
pub struct HeapChange {
    /// When the last of it happened.
    #[prost(uint64, tag = 1)]
    pub time_ns: u64,
    /// Which heap. A process gets a new one with each program.
    #[prost(uint32, tag = 2)]
    pub heap: u32,
    /// By thread and stack.
    #[prost(message, repeated, tag = 3)]
    pub sites: Vec<SiteChange>,
    /// Whether the heap then ceased to be.
    #[prost(enumeration = "HeapEnd", tag = 4)]
    pub end: i32,
}

/// What becomes of a heap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum HeapEnd {
    /// It goes on.
    None = 0,
    /// Its process has ended.
    Exit = 1,
    /// Its process runs another program.
    Exec = 2,
}

/// A row of [`HeapChange`]. Where blocks are sampled, its figures are estimates.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct SiteChange {
    /// The [`Thread`](super::Thread) that allocated the blocks, whichever freed them.
    #[prost(uint32, tag = 1)]
    pub thread: u32,
    /// The innermost [`Stack`](super::Stack) node from which it did.
    #[prost(uint32, tag = 2)]
    pub stack: u32,
    /// Why that stack stops short.
    #[prost(enumeration = "super::Cut", tag = 3)]
    pub cut: i32,
    /// They are straight from `mmap`.
    #[prost(bool, tag = 4)]
    pub is_mapped: bool,
    /// How many were allocated.
    #[prost(double, tag = 5)]
    pub allocations: f64,
    /// Their bytes.
    #[prost(uint64, tag = 6)]
    pub bytes: u64,
    /// How many were freed.
    #[prost(double, tag = 7)]
    pub frees: f64,
    /// Their bytes.
    #[prost(uint64, tag = 8)]
    pub freed_bytes: u64,
    /// What sampling adds to the variance of `bytes`, at most.
    #[prost(double, tag = 9)]
    pub variance: f64,
    /// The same of `freed_bytes`.
    #[prost(double, tag = 10)]
    pub freed_variance: f64,
}

/// Where a large [`Object`](super::Object) lies, for naming the regions of a working set.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Placed {
    /// The process.
    #[prost(uint32, tag = 1)]
    pub pid: u32,
    /// The object.
    #[prost(uint32, tag = 2)]
    pub object: u32,
    /// Its first address.
    #[prost(uint64, tag = 3)]
    pub start: u64,
    /// Its bytes.
    #[prost(uint64, tag = 4)]
    pub size: u64,
}
