//! What a fragment logs in [`Mode::Memory`](super::Mode::Memory) and for stores, and how to read that.
//!
//! A record is a header and then register values, each taken just before the first instruction
//! that needs it. A register that has only moved by a constant since is not taken again.

mod writer;

use iced_x86::{Instruction, Mnemonic};

use super::gather::Lanes;
use super::{Passed, Until};
use crate::registers::Register;

/// The record of a system call, where stores are logged. Its first two words are not ours.
pub mod call_words {
    /// The times before it and after it.
    pub const STAMPS: u16 = 2;
    /// Its number, and then its result and its six arguments.
    pub const NUMBER: u16 = 4;
    pub const END: u16 = 12;
}

/// A register's value: one of the record's words, and how far it has moved since.
#[derive(Clone, Copy, Debug, Default)]
pub struct Value {
    pub word: u16,
    pub moved: i32,
}

/// A load, a store or else a fetch of instructions, at `base + (index << shift) + offset`. The reader makes word 0 zero.
#[derive(Clone, Copy, Debug, Default)]
pub struct Operand {
    pub offset: u64,
    pub base: u16,
    pub index: u16,
    pub size: u16,
    pub shift: u8,
    pub reads: bool,
    pub writes: bool,
}

impl Operand {
    pub fn is_fetch(&self) -> bool {
        !self.reads && !self.writes
    }
}

/// What is unusual about an operand's address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Addressing {
    /// It is relative to FS.
    pub is_local: bool,
    /// It has 32 bits.
    pub is_narrow: bool,
    /// The word that has the number of a bit, as for `bts`, which may lie far from it. Only stores have that.
    pub bit: u16,
}

/// How an allocator's function takes its arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Allocator {
    Malloc,
    Calloc,
    Realloc,
    Memalign,
    PosixMemalign,
    Free,
}

/// What an address is to the heap.
#[derive(Clone, Copy, Debug, Default)]
pub struct Role {
    pub entry_of: Option<Allocator>,
    /// It is in a function that hands out its block by a store.
    pub stores_block: bool,
}

/// Which flag says that an atomic instruction has taken a lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Test {
    /// The zero flag, without which it has stored nothing.
    Exchanged,
    /// The zero flag.
    ReachedZero,
    /// The carry flag, by being clear.
    WasClear,
}

impl Test {
    fn of(instruction: &Instruction) -> Option<Self> {
        match instruction.mnemonic() {
            Mnemonic::Cmpxchg | Mnemonic::Cmpxchg8b | Mnemonic::Cmpxchg16b => Some(Self::Exchanged),
            Mnemonic::Dec | Mnemonic::Sub => Some(Self::ReachedZero),
            Mnemonic::Bts => Some(Self::WasClear),
            _ => None,
        }
    }

    pub fn passes(self, flags: u64) -> bool {
        if self == Self::WasClear { flags & 1 == 0 } else { flags & 0x40 != 0 }
    }
}

/// A repeated comparison. The lowest byte of its `word` says whether its condition has ended it.
#[derive(Clone, Copy, Debug)]
pub struct Comparison {
    pub until: Until,
    pub word: u16,
}

/// Something that an instruction does.
#[derive(Clone, Copy, Debug)]
pub enum Deed {
    Access(Operand),
    OddAccess {
        operand: Operand,
        addressing: Addressing,
    },
    /// A repeated string instruction, whose `pointer` is in word `end` afterwards.
    Sweep {
        operand: Operand,
        pointer: Register,
        end: u16,
        /// The instruction's address, in the one of its sweeps that counts its rounds.
        rounds_of: Option<u64>,
        comparison: Option<Comparison>,
    },
    /// A gather or a scatter, whose index and mask start at word `vectors`.
    Gather {
        operand: Operand,
        addressing: Addressing,
        lanes: Lanes,
        vectors: u16,
    },
    /// A store that other threads may synchronise by. The times before it and after it start at word `stamps`.
    Atomic {
        operand: Operand,
        addressing: Addressing,
        stamps: u16,
        /// If it can fail, the word after the times says whether it has worked.
        test: Option<Test>,
    },
    /// It writes some of these bytes, but which is not known.
    Vague {
        operand: Operand,
        addressing: Addressing,
    },
    /// A store of those elements, of so many bytes each, that have their bit in word `mask`, or their
    /// highest bit in the `vector` register that starts there.
    Masked {
        operand: Operand,
        addressing: Addressing,
        mask: u16,
        element: u16,
        /// They are moved together.
        is_packed: bool,
        vector: Option<iced_x86::Register>,
    },
    /// It has the [`call_words`].
    SystemCall,
    /// A function starts. The stack pointer is that before the instruction, here and below.
    Begin {
        stack: Value,
    },
    /// Calls whose return addresses lie below this are over, as after `longjmp`.
    Leap {
        stack: Value,
    },
    /// The function that returns from a signal's handler is over. A system call has no values of before it.
    EndHandler,
    Call {
        stack: Value,
    },
    Return {
        stack: Value,
        result: Value,
    },
    Enter {
        allocator: Allocator,
        stack: Value,
        arguments: [Value; 3],
    },
    Store {
        operand: Operand,
        value: Value,
    },
}

/// One instruction's part of a script.
#[derive(Clone, Debug, Default)]
pub struct Line {
    pub deeds: Vec<Deed>,
    /// The registers that are logged before it, and after it.
    pub before: Vec<Register>,
    pub after: Vec<Register>,
    /// The word at which a gather's vectors are logged before it.
    pub vectors: Option<u16>,
    pub comparison: Option<Comparison>,
    /// The length of the record once it has run, with the header.
    pub words: u16,
}

/// A line for each step of a plan.
#[derive(Clone, Debug, Default)]
pub struct Script {
    pub lines: Vec<Line>,
}

impl Script {
    pub fn header(&self, fragment: u32, passed: Passed) -> Header {
        let lines = &self.lines[..passed.steps.into()];
        let deeds = lines.iter().flat_map(|line| &line.deeds);
        let accesses = deeds.filter(|deed| matches!(deed, Deed::Access(_))).count() as u16;
        Header { fragment, passed, words: lines.last().map_or(1, |line| line.words), accesses }
    }
}

/// A record's first word. The last two fields follow from the others, but a reader that has them
/// at once need not wait for its tables.
#[derive(Clone, Copy)]
pub struct Header {
    pub fragment: u32,
    pub passed: Passed,
    /// The record's length, with the header.
    pub words: u16,
    /// How many of its deeds are [`Deed::Access`].
    pub accesses: u16,
}

impl Header {
    pub fn pack(self) -> u64 {
        let way_out = u64::from(self.passed.steps) << 1 | u64::from(self.passed.turned);
        let sizes = u64::from(self.words) << 11 | u64::from(self.accesses);
        u64::from(self.fragment) << 32 | sizes << 9 | way_out
    }

    #[inline(always)]
    pub fn unpack(word: u64) -> Self {
        Self {
            fragment: (word >> 32) as u32,
            passed: Passed { steps: (word >> 1) as u8, turned: word & 1 == 1 },
            words: (word >> 20) as u16 & 0xfff,
            accesses: (word >> 9) as u16 & 0x7ff,
        }
    }
}
