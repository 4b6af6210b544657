//! The few instructions that added code is made of, each with the [`Point`] that holds before it.

use super::{Emitted, Point};
use crate::arena::slot;
use crate::registers::Register;

const GS: u8 = 0x65;
const REX: u8 = 0x40;
const WIDE: u8 = 0x08;

/// A displacement whose target is not known yet.
#[must_use]
pub struct Hole {
    at: usize,
    size: usize,
}

/// A point as the arena keeps it, after the arena's offset from which it holds.
pub type PlacedPoint = (usize, [u64; 2]);

pub struct Assembler {
    /// The arena's offset of the first byte.
    base: usize,
    pub bytes: Vec<u8>,
    pub points: Vec<PlacedPoint>,
    /// What holds before the next instruction.
    pub state: Point,
}

impl Assembler {
    /// It takes over the buffers of code that is `done` with.
    pub fn new(base: usize, state: Point, done: &mut Emitted) -> Self {
        let (mut bytes, mut points) =
            (std::mem::take(&mut done.bytes), std::mem::take(&mut done.points));
        bytes.clear();
        points.clear();
        Self { base, bytes, points, state }
    }

    /// The arena's offset of the next byte.
    pub fn here(&self) -> usize {
        self.base + self.bytes.len()
    }

    /// Appends whole instructions that change nothing that the state speaks of, but for the last.
    #[inline(always)]
    pub fn put(&mut self, parts: &[&[u8]]) {
        self.note_state();
        for part in parts {
            self.bytes.extend_from_slice(part);
        }
    }

    fn note_state(&mut self) {
        let words = self.state.to_words();
        if self.points.last().is_none_or(|&(_, last)| last != words) {
            self.points.push((self.here(), words));
        }
    }

    /// An instruction on a register, or an opcode's extension, and `gs:[slot]`.
    pub fn with_slot(&mut self, wide: bool, opcode: u8, register: Register, slot: u32) {
        let (fields, [a, b, c, d]) = ((register.0 & 7) << 3 | 4, slot.to_le_bytes());
        match REX | if wide { WIDE } else { 0 } | register.0 >> 3 << 2 {
            REX => self.put(&[&[GS, opcode, fields, 0x25, a, b, c, d]]),
            rex => self.put(&[&[GS, rex, opcode, fields, 0x25, a, b, c, d]]),
        }
    }

    pub fn store(&mut self, slot: u32, register: Register) {
        self.with_slot(true, 0x89, register, slot);
    }

    pub fn load(&mut self, register: Register, slot: u32) {
        self.with_slot(true, 0x8b, register, slot);
    }

    /// `mov dword gs:[slot], value`.
    pub fn store_constant(&mut self, slot: u32, value: u32) {
        self.with_slot(false, 0xc7, Register(0), slot);
        self.bytes.extend(value.to_le_bytes());
    }

    pub fn save(&mut self, register: Register) {
        if self.state.saved >> register.0 & 1 == 0 {
            self.store(slot::saved(register), register);
            self.state.saved |= 1 << register.0;
        }
    }

    pub fn restore(&mut self, register: Register) {
        if self.state.saved >> register.0 & 1 == 1 {
            self.load(register, slot::saved(register));
            self.state.saved &= !(1 << register.0);
        }
    }

    /// `mov register, value`, in its shortest form that leaves the flags alone.
    pub fn set(&mut self, Register(number): Register, value: u64) {
        let opcode = 0xb8 | number & 7;
        match u32::try_from(value) {
            Ok(short) if number < 8 => self.put(&[&[opcode], &short.to_le_bytes()]),
            _ => self.put(&[&[REX | WIDE | number >> 3, opcode], &value.to_le_bytes()]),
        }
    }

    /// `mov [base + offset], register`, for a base other than RSP and R12.
    pub fn store_at(&mut self, Register(base): Register, offset: u32, Register(source): Register) {
        let (rex, fields) =
            (REX | WIDE | source >> 3 << 2 | base >> 3, (source & 7) << 3 | base & 7);
        match i8::try_from(offset) {
            Ok(short) => self.put(&[&[rex, 0x89, 0x40 | fields, short as u8]]),
            Err(_) => self.put(&[&[rex, 0x89, 0x80 | fields], &offset.to_le_bytes()]),
        }
    }

    /// `lea rcx, [rcx + amount]`.
    pub fn add_to_rcx(&mut self, amount: i32) {
        match i8::try_from(amount) {
            Ok(short) => self.put(&[&[0x48, 0x8d, 0x49, short as u8]]),
            Err(_) => self.put(&[&[0x48, 0x8d, 0x89], &amount.to_le_bytes()]),
        }
    }

    /// An instruction that ends in a displacement of `size` bytes from its own end.
    #[inline(always)]
    pub fn forward(&mut self, opcode: &[u8], size: usize) -> Hole {
        self.put(&[opcode, &[0; 4][..size]]);
        Hole { at: self.bytes.len() - size, size }
    }

    /// `jrcxz`, the one conditional branch that needs no flags.
    pub fn if_rcx_is_zero(&mut self) -> Hole {
        self.forward(&[0xe3], 1)
    }

    /// Makes the hole lead here.
    pub fn land(&mut self, hole: Hole) {
        self.fill(hole, self.here());
    }

    #[inline(always)]
    pub fn fill(&mut self, Hole { at, size }: Hole, target: usize) {
        let distance = target as i64 - (self.base + at + size) as i64;
        assert!(size == 4 || i8::try_from(distance).is_ok(), "a short jump does not reach");
        self.bytes[at..at + size].copy_from_slice(&distance.to_le_bytes()[..size]);
    }

    pub fn jump(&mut self, target: usize) {
        let hole = self.forward(&[0xe9], 4);
        self.fill(hole, target);
    }

    /// A jump to the next instruction that can be redirected while threads run through it, because
    /// its displacement lies within one aligned word. Gives the displacement's offset.
    pub fn link(&mut self) -> usize {
        match (self.here() + 1) % 8 {
            5 => self.put(&[&[0x0f, 0x1f, 0x00]]),
            6 => self.put(&[&[0x66, 0x90]]),
            7 => self.put(&[&[0x90]]),
            _ => {}
        }
        self.put(&[&[0xe9, 0, 0, 0, 0]]);
        self.here() - 4
    }
}
