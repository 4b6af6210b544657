//! What an instruction does to memory and to the general registers, on any architecture.
//!
//! Registers have their DWARF numbers.

use coreglass_model::event::Arch;

/// A value that comes from a register: its low `bits`, extended, and then shifted left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Term {
    pub register: u8,
    pub bits: u8,
    pub signed: bool,
    pub shift: u8,
}

impl Term {
    pub fn whole(register: u8) -> Self {
        Self { register, bits: 64, signed: false, shift: 0 }
    }

    pub fn of(self, value: u64) -> u64 {
        extend(value, self.bits, self.signed).wrapping_shl(self.shift.into())
    }
}

pub fn extend(value: u64, bits: u8, signed: bool) -> u64 {
    let unused = 64 - u32::from(bits.clamp(1, 64));
    if signed { ((value << unused) as i64 >> unused) as u64 } else { value << unused >> unused }
}

/// `base + index + offset`, and what is done there if it is a memory operand.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Operand {
    pub base: Option<u8>,
    pub index: Option<Term>,
    pub offset: u64,
    /// It also depends on something that a sample lacks, such as a vector of indices.
    pub incomplete: bool,
    pub thread_local: bool,
    pub size: u16,
    pub reads: bool,
    pub writes: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Subtract,
    Multiply,
    And,
    Or,
    Xor,
    ShiftRight,
}

impl Operation {
    pub fn apply(self, left: u64, right: u64) -> u64 {
        match self {
            Self::Subtract => left.wrapping_sub(right),
            Self::Multiply => left.wrapping_mul(right),
            Self::And => left & right,
            Self::Or => left | right,
            Self::Xor => left ^ right,
            Self::ShiftRight => left.wrapping_shr(right as u32),
        }
    }
}

/// A register's new value, from the registers as they were before.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expression {
    Sum(Operand),
    /// What the first access loads, extended.
    Loaded {
        signed: bool,
    },
    Apply(Operation, Term, Operand),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Effect {
    pub accesses: [Option<Operand>; 2],
    /// A bit for each register that it may change.
    pub changed: u32,
    /// A register whose new value can be computed, and how many of that value's bits it keeps.
    pub assigns: Option<(u8, Expression, u8)>,
    /// A register that it moves by a constant, which can be undone.
    pub moves: Option<(u8, i64)>,
}

impl Effect {
    /// For an instruction of which nothing is known.
    pub const ANYTHING: Self =
        Self { accesses: [None; 2], changed: u32::MAX, assigns: None, moves: None };

    pub fn of(arch: Arch, bytes: &[u8], address: u64) -> Self {
        match arch {
            Arch::Aarch64 => crate::aarch64::effect(bytes, address),
            Arch::X86_64 => crate::x86::effect(bytes, address),
            _ => Self::ANYTHING,
        }
    }

    pub fn changes(&self, register: u8) -> bool {
        self.changed >> register & 1 == 1
    }
}
