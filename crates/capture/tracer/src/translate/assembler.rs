//! The few instructions that added code is made of, each with the [`Point`] that holds before it.

use super::point::PackedPoint;
use super::template::{Field, Relocation};
use super::{Emitted, Point};
use crate::arena::slot;
use crate::registers::{R11, Register};

const GS: u8 = 0x65;
const REX: u8 = 0x40;
const WIDE: u8 = 0x08;

/// A displacement whose target is not known yet.
#[must_use]
pub struct Hole {
    at: usize,
    size: usize,
}

pub struct Assembler {
    /// The arena's offset of the first byte.
    base: usize,
    pub bytes: Vec<u8>,
    points: Vec<PackedPoint>,
    relocations: Vec<Relocation>,
    /// What holds before the next instruction.
    pub state: Point,
    /// If the last point is for added code, its packed state.
    added: Option<[u64; 2]>,
    /// If it is for original instructions, the address after them and the registers that are saved.
    verbatim: Option<(u64, u16)>,
}

impl Assembler {
    /// It takes over the buffers of code that is `done` with.
    pub fn new(base: usize, state: Point, done: &mut Emitted) -> Self {
        let (mut bytes, mut points) =
            (std::mem::take(&mut done.bytes), std::mem::take(&mut done.points));
        bytes.clear();
        points.clear();
        let mut relocations = std::mem::take(&mut done.relocations);
        relocations.clear();
        Self { base, bytes, points, relocations, state, added: None, verbatim: None }
    }

    /// Its code, with all else from `rest`.
    pub fn finish(self, rest: Emitted) -> Emitted {
        Emitted { bytes: self.bytes, points: self.points, relocations: self.relocations, ..rest }
    }

    /// Says what the last 4 bytes hold, or if it `is_wide` the last 8.
    #[inline(always)]
    pub fn note(&mut self, field: Field, is_wide: bool) {
        self.note_at(self.bytes.len(), field, is_wide);
    }

    /// The same for a field that ends so far into the code.
    #[inline(always)]
    pub fn note_at(&mut self, end: usize, field: Field, is_wide: bool) {
        self.relocations.push(Relocation { end: end as u32, is_wide, field });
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
        let packed = self.state.pack(false);
        if self.added != Some(packed) {
            (self.added, self.verbatim) = (Some(packed), None);
            self.add_point(packed);
        }
    }

    #[inline(always)]
    fn add_point(&mut self, packed: [u64; 2]) {
        self.points.push(Point::shift(packed.map(u64::to_le_bytes), 0, self.here() as i64));
    }

    /// Appends what stands for the original instruction at the state's address: the first `length` of
    /// `bytes`, which are one instruction. Unless that `goes_on` to the next as the original does, it is the
    /// last that its point serves for.
    #[inline(always)]
    pub fn put_original(&mut self, bytes: &[u8; 16], length: usize, goes_on: bool) {
        let Point { address, saved, .. } = self.state;
        if self.verbatim != Some((address, saved)) {
            self.add_point(self.state.pack(true));
        }
        (self.added, self.verbatim) = (None, goes_on.then_some((address + length as u64, saved)));
        // A copy of a fixed size needs no call.
        let end = self.bytes.len() + length;
        self.bytes.extend_from_slice(bytes);
        self.bytes.truncate(end);
    }

    /// `jcc`, in place of the original instruction at the state's address.
    pub fn put_branch(&mut self, condition: u8) -> Hole {
        let mut bytes = [0; 16];
        bytes[..2].copy_from_slice(&[0x0f, 0x80 | condition]);
        self.put_original(&bytes, 6, false);
        Hole { at: self.bytes.len() - 4, size: 4 }
    }

    /// An instruction on a register, or an opcode's extension, and `gs:[slot]`.
    #[inline(always)]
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

    #[inline(always)]
    pub fn save(&mut self, register: Register) {
        if !self.state.has_saved(register) {
            self.store(slot::saved(register), register);
            self.state.saved |= register.bit();
        }
    }

    #[inline(always)]
    pub fn restore(&mut self, register: Register) {
        if self.state.has_saved(register) {
            self.load(register, slot::saved(register));
            self.state.saved &= !register.bit();
        }
    }

    /// `mov register, value`, in its shortest form that leaves the flags alone.
    pub fn set(&mut self, Register(number): Register, value: u64) {
        let opcode = 0xb8 | number & 7;
        match u32::try_from(value) {
            Ok(short) if number < 8 => self.put(&[&[opcode], &short.to_le_bytes()]),
            Ok(short) => self.put(&[&[REX | 1, opcode], &short.to_le_bytes()]),
            _ => self.put(&[&[REX | WIDE | number >> 3, opcode], &value.to_le_bytes()]),
        }
    }

    /// The same for an address, or a value that is made from one.
    pub fn set_address(&mut self, register: Register, value: u64, field: Field) {
        self.set(register, value);
        self.note(field, value >> 32 != 0);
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

    /// `lea register, [register + amount]`, for one other than RSP and R12.
    #[inline(always)]
    pub fn add(&mut self, Register(number): Register, amount: i32) {
        let (rex, fields) = (REX | WIDE | ((number >> 3) * 5), (number & 7) * 9);
        match i8::try_from(amount) {
            Ok(short) => self.put(&[&[rex, 0x8d, 0x40 | fields, short as u8]]),
            Err(_) => self.put(&[&[rex, 0x8d, 0x80 | fields], &amount.to_le_bytes()]),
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
        match size {
            4 => self.bytes[at..at + 4].copy_from_slice(&(distance as i32).to_le_bytes()),
            _ => self.bytes[at] = distance as u8,
        }
    }

    pub fn jump(&mut self, target: usize) {
        let hole = self.forward(&[0xe9], 4);
        self.fill(hole, target);
    }

    pub fn jump_to_gate(&mut self, way_in: usize) {
        self.jump(way_in);
        self.note(Field::ToGate, false);
    }

    /// An instruction that ends in the distance to a word of heat.
    #[inline(always)]
    pub fn with_heat(&mut self, opcode: &[u8], word: usize) {
        let hole = self.forward(opcode, 4);
        self.fill(hole, word);
        self.note(Field::ToHeat, false);
    }

    /// Goes to one of the gate's ways in, for an original `address`.
    pub fn visit_gate(&mut self, address: u64, way_in: usize) {
        self.set_address(R11, address, Field::Original);
        self.jump_to_gate(way_in);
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
