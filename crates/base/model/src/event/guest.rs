//! Events that say what the CPUs of an emulated machine ran.
//!
//! Analysis finds tasks and interrupts from the blocks. A kernel that is known adds what it says of them.

use prost::{Enumeration, Message};

use super::Arch;

/// The recording is of a guest.
#[derive(Clone, PartialEq, Message)]
pub struct Guest {
    /// What ran it, and how its flow was taken, in a few words.
    #[prost(string, tag = 1)]
    pub source: String,
    /// What was emulated.
    #[prost(enumeration = "GuestKind", tag = 2)]
    pub kind: i32,
    /// The virtual time that an instruction takes; 0 if the emulator does not say.
    #[prost(uint64, tag = 3)]
    pub instruction_ps: u64,
    /// Every load and store is among the steps.
    #[prost(bool, tag = 4)]
    pub has_accesses: bool,
    /// A block that a fault or a device cut short is marked as such.
    #[prost(bool, tag = 5)]
    pub marks_cuts: bool,
    /// A Cortex-M's vector table, by exception number; 0 where it has no handler.
    #[prost(uint64, repeated, tag = 6)]
    pub vectors: Vec<u64>,
    /// The profile is to end once handlers nest deeper than this.
    #[prost(uint32, optional, tag = 7)]
    pub max_nesting: Option<u32>,
    /// It is from an emulator's own trace, which does not say why it ends.
    #[prost(bool, tag = 8)]
    pub is_imported: bool,
    /// The name of the kernel whose tasks the steps tell of; empty if there is none.
    #[prost(string, tag = 9)]
    pub kernel: String,
    /// The functions that its idle tasks start in.
    #[prost(string, repeated, tag = 10)]
    pub idle_functions: Vec<String>,
    /// Of two of its priorities, the lower number is the more urgent.
    #[prost(bool, tag = 11)]
    pub low_is_urgent: bool,
}

/// A task as its kernel has it. A later one with the same id replaces it.
#[derive(Clone, PartialEq, Message)]
pub struct KernelTask {
    /// What steps refer to it by, from 1.
    #[prost(uint32, tag = 1)]
    pub id: u32,
    /// It is empty if unknown.
    #[prost(string, tag = 2)]
    pub name: String,
    /// In the kernel's own numbering, and without any that it has inherited.
    #[prost(int64, optional, tag = 3)]
    pub priority: Option<i64>,
}

/// Something that a kernel's tasks share. A later one with the same id replaces it.
#[derive(Clone, PartialEq, Message)]
pub struct KernelObject {
    /// What steps refer to it by, from 1.
    #[prost(uint32, tag = 1)]
    pub id: u32,
    /// What it is.
    #[prost(enumeration = "KernelObjectKind", tag = 2)]
    pub kind: i32,
    /// The kernel's name for it, or else a variable's, or else its address.
    #[prost(string, tag = 3)]
    pub name: String,
    /// The most that it can hold; 0 for a mutex.
    #[prost(uint64, tag = 4)]
    pub capacity: u64,
}

/// The sorts of [`KernelObject`], each with what its *level* is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum KernelObjectKind {
    /// The id of the task that holds it, or 0.
    Mutex = 0,
    /// Its messages.
    Queue = 1,
    /// The bytes that are in use.
    Heap = 2,
    /// The blocks that are in use, which are all of one size.
    Pool = 3,
}

/// The sorts of [`Guest`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum GuestKind {
    /// A whole machine.
    System = 0,
    /// One Linux process. Each of its threads is a CPU.
    User = 1,
    /// A machine whose emulator tells of each task and interrupt itself.
    Told = 2,
}

/// Instructions that a guest runs one after another. It comes before any step that runs it.
#[derive(Clone, PartialEq, Message)]
pub struct GuestBlock {
    /// What steps refer to it by.
    #[prost(uint32, tag = 1)]
    pub id: u32,
    /// Where the guest has it.
    #[prost(uint64, tag = 2)]
    pub start: u64,
    /// The [`Module`](super::Module) that it belongs to.
    #[prost(uint32, tag = 3)]
    pub module: u32,
    /// Its address in that module.
    #[prost(uint64, tag = 4)]
    pub address: u64,
    /// Its instruction set.
    #[prost(enumeration = "Arch", tag = 5)]
    pub arch: i32,
    /// Its instructions.
    #[prost(bytes, tag = 6)]
    pub code: Vec<u8>,
    /// With no instructions to tell: it is left by a call, or with `false` by a return.
    #[prost(bool, optional, tag = 7)]
    pub calls: Option<bool>,
}

/// What the CPUs did next; see [`crate::steps`]. It decodes alone.
#[derive(Clone, PartialEq, Message)]
pub struct Steps {
    /// Its place among these events, from 0. A missing number is a gap.
    #[prost(uint64, tag = 1)]
    pub sequence: u64,
    /// The steps, as one zstd frame.
    #[prost(bytes, tag = 2)]
    pub packed: Vec<u8>,
}

/// A guest's global variable.
#[derive(Clone, PartialEq, Message)]
pub struct Variable {
    /// The [`Module`](super::Module) that has it.
    #[prost(uint32, tag = 1)]
    pub module: u32,
    /// Where the guest has it.
    #[prost(uint64, tag = 2)]
    pub start: u64,
    /// Its length in bytes.
    #[prost(uint64, tag = 3)]
    pub size: u64,
    /// Its demangled name.
    #[prost(string, tag = 4)]
    pub name: String,
}
