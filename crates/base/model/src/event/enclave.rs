//! Events about SGX enclaves and what crosses their boundaries.

use prost::{Enumeration, Message};

/// The bytes of an enclave's page.
pub const ENCLAVE_PAGE: u64 = 4096;

/// An enclave. A repeated id says more of it.
#[derive(Clone, PartialEq, Message)]
pub struct Enclave {
    /// Unique in the recording, unlike `eid`.
    #[prost(uint32, tag = 1)]
    pub id: u32,
    /// Its process.
    #[prost(uint32, tag = 2)]
    pub pid: u32,
    /// What the runtime calls it.
    #[prost(uint64, tag = 3)]
    pub eid: u64,
    /// Its file; empty if it was made from a buffer, or by another runtime.
    #[prost(string, tag = 4)]
    pub path: String,
    /// Its first address; 0 if unknown.
    #[prost(uint64, tag = 5)]
    pub start: u64,
    /// The bytes of its address range; 0 if unknown.
    #[prost(uint64, tag = 6)]
    pub size: u64,
    /// What runs it.
    #[prost(enumeration = "EnclaveMode", tag = 7)]
    pub mode: i32,
    /// The machine's protected memory; 0 if unknown.
    #[prost(uint64, tag = 8)]
    pub epc_bytes: u64,
    /// When it was ready.
    #[prost(uint64, tag = 9)]
    pub created_ns: u64,
    /// When it was destroyed, if it was.
    #[prost(uint64, optional, tag = 10)]
    pub destroyed_ns: Option<u64>,
    /// Why its asynchronous exits were not measured; empty if they were.
    #[prost(string, tag = 11)]
    pub without_exits: String,
    /// The same for its paging.
    #[prost(string, tag = 12)]
    pub without_paging: String,
    /// Its ocalls' [`Bridge::allowed`] are known.
    #[prost(bool, tag = 13)]
    pub has_allow_lists: bool,
}

/// What runs an [`Enclave`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Enumeration)]
#[repr(i32)]
pub enum EnclaveMode {
    /// It was not found in memory.
    Unknown = 0,
    /// The SDK's simulator, in ordinary memory.
    Simulation = 1,
    /// SGX.
    Hardware = 2,
}

/// The direction of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Enumeration)]
#[repr(i32)]
pub enum CallKind {
    /// Into an enclave.
    Ecall = 0,
    /// Out of one.
    Ocall = 1,
}

impl CallKind {
    /// Its name in lower case.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ecall => "ecall",
            Self::Ocall => "ocall",
        }
    }
}

/// The generated function behind an ecall or an ocall.
#[derive(Clone, PartialEq, Message)]
pub struct Bridge {
    /// Its [`Enclave`].
    #[prost(uint32, tag = 1)]
    pub enclave: u32,
    /// The direction.
    #[prost(enumeration = "CallKind", tag = 2)]
    pub kind: i32,
    /// Its place in the table of that kind.
    #[prost(uint32, tag = 3)]
    pub index: u32,
    /// The name as the EDL has it; empty if there is no symbol.
    #[prost(string, tag = 4)]
    pub name: String,
    /// The symbol, which is that name after a prefix.
    #[prost(string, tag = 5)]
    pub symbol: String,
    /// The file that has an ocall.
    #[prost(string, tag = 6)]
    pub file: String,
    /// An ocall's run-time address.
    #[prost(uint64, tag = 7)]
    pub address: u64,
    /// Its address in its file.
    #[prost(uint64, tag = 8)]
    pub offset: u64,
    /// An ecall can only be made from an ocall.
    #[prost(bool, tag = 9)]
    pub is_private: bool,
    /// The ecalls that an ocall may make.
    #[prost(uint32, repeated, tag = 10)]
    pub allowed: Vec<u32>,
}

/// Where a thread that crosses boundaries came from. A repeated thread says more of it.
#[derive(Clone, PartialEq, Message)]
pub struct ThreadOrigin {
    /// The [`Thread`](super::Thread).
    #[prost(uint32, tag = 1)]
    pub thread: u32,
    /// When it was first seen.
    #[prost(uint64, tag = 2)]
    pub start_ns: u64,
    /// When it ended, if that was seen.
    #[prost(uint64, optional, tag = 3)]
    pub end_ns: Option<u64>,
    /// Its `pthread_t`.
    #[prost(uint64, tag = 4)]
    pub pthread: u64,
    /// The kernel's id of the thread that made it; 0 if unknown.
    #[prost(uint32, tag = 5)]
    pub creator_tid: u32,
    /// Its start function.
    #[prost(string, tag = 6)]
    pub function: String,
    /// That function's file.
    #[prost(string, tag = 7)]
    pub file: String,
    /// Its run-time address.
    #[prost(uint64, tag = 8)]
    pub address: u64,
    /// Its address in the file.
    #[prost(uint64, tag = 9)]
    pub offset: u64,
}

/// A stretch of one thread's [steps](crate::crossing).
#[derive(Clone, PartialEq, Message)]
pub struct Crossings {
    /// The [`Thread`](super::Thread).
    #[prost(uint32, tag = 1)]
    pub thread: u32,
    /// How many such events the thread has had, by which a lost one shows.
    #[prost(uint64, tag = 2)]
    pub serial: u64,
    /// The steps.
    #[prost(bytes, tag = 3)]
    pub steps: Vec<u8>,
}

/// A page left the EPC.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Eviction {
    /// When.
    #[prost(uint64, tag = 1)]
    pub time_ns: u64,
    /// Its [`Enclave`].
    #[prost(uint32, tag = 2)]
    pub enclave: u32,
    /// Its number, from the enclave's start.
    #[prost(uint64, tag = 3)]
    pub page: u64,
}

/// The pages that an enclave has touched since it was made, or since the last reset.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct EnclavePages {
    /// When they were counted.
    #[prost(uint64, tag = 1)]
    pub time_ns: u64,
    /// The [`Enclave`].
    #[prost(uint32, tag = 2)]
    pub enclave: u32,
    /// How many.
    #[prost(uint64, tag = 3)]
    pub touched: u64,
    /// How many are in memory; 0 if unknown.
    #[prost(uint64, tag = 4)]
    pub resident: u64,
    /// How far the count holds.
    #[prost(enumeration = "Bound", tag = 5)]
    pub bound: i32,
    /// How many resets came before.
    #[prost(uint32, tag = 6)]
    pub resets: u32,
    /// A reset follows.
    #[prost(bool, tag = 7)]
    pub is_reset: bool,
}

/// How far a count holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum Bound {
    /// It is right.
    Exact = 0,
    /// It may be low.
    AtLeast = 1,
    /// It may be high.
    AtMost = 2,
}

/// A signal that a program with enclaves got.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Signal {
    /// When.
    #[prost(uint64, tag = 1)]
    pub time_ns: u64,
    /// The process.
    #[prost(uint32, tag = 2)]
    pub pid: u32,
    /// The kernel's id of the thread.
    #[prost(uint32, tag = 3)]
    pub tid: u32,
    /// Which signal.
    #[prost(uint32, tag = 4)]
    pub number: u32,
    /// Its `si_code`, if the handler asked for that.
    #[prost(int32, optional, tag = 5)]
    pub code: Option<i32>,
    /// A fault's address; else 0.
    #[prost(uint64, tag = 6)]
    pub address: u64,
}
