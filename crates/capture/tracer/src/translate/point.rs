//! The way back from any address in translated code to the original program's state.

use std::borrow::Borrow;
use std::sync::atomic::Ordering;

use coreglass_linux::ptrace::RawRegisters;
use coreglass_linux::shared::SharedMemory;
use coreglass_recorder::threads::View;

use crate::arena::{Arena, Shape, slot};
use crate::registers::{R11, RAX, RCX, Register, Registers};

/// The flags that `lahf` takes, and the overflow flag.
const LOW_FLAGS: u64 = 0xd5;
const OVERFLOW: u64 = 1 << 11;

/// A point as the arena keeps it.
pub type PackedPoint = [[u8; 8]; 2];

/// Where the address of the next original instruction is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Held {
    /// In [`Point::address`].
    #[default]
    Known,
    /// There too, and RCX should have it but has a translated one, as `syscall` leaves it.
    KnownAndDueInRcx,
    InRax,
    InR11,
    /// In the gate's slot. Any system call that the thread is in is the gate's own, or the return from a handler.
    InGate,
}

/// How much of a fragment's path has run and is not in the log or the counters yet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Passed {
    pub steps: u8,
    pub turned: bool,
}

/// How things stand from one place in a fragment up to the next point.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Point {
    pub address: u64,
    /// A bit for each register whose original value is in its slot.
    pub saved: u16,
    pub held: Held,
    pub passed: Passed,
    /// A register whose original value is in the slot for borrowing, plus one.
    pub borrowed: u8,
    pub flags_saved: bool,
    /// The step that has begun and may have done work that nothing has logged: rounds of a `rep`
    /// instruction, or elements of a gather. It has ended if it is among those that are `passed`.
    pub begun: Option<u8>,
}

impl Point {
    /// How things stand between fragments, where only R11 is saved.
    pub fn at(address: u64) -> Self {
        Self { address, saved: R11.bit(), ..Self::default() }
    }

    /// How they stand on the way from a computed branch to its target.
    pub fn landing() -> Self {
        Self { held: Held::InRax, saved: R11.bit() | RAX.bit() | RCX.bit(), ..Self::default() }
    }

    pub fn has_saved(&self, register: Register) -> bool {
        self.saved & register.bit() != 0
    }

    /// As [`Arena`] keeps it, but for the code's offset. If that code `is_verbatim`, it is original instructions
    /// one after another, and this one point serves for them all.
    #[inline(always)]
    pub fn pack(&self, is_verbatim: bool) -> [u64; 2] {
        let Passed { steps, turned } = self.passed;
        let begun = self.begun.map_or(0, |step| u64::from(step) + 1);
        let flags =
            u64::from(turned) | u64::from(self.flags_saved) << 1 | u64::from(is_verbatim) << 2;
        let small = (self.held as u64) << 3 | flags;
        [
            self.address << 14 | begun << 5 | u64::from(self.borrowed),
            u64::from(self.saved) << 16 | u64::from(steps) << 8 | small,
        ]
    }

    /// A packed point, with its offset and any original address moved by so much.
    #[inline(always)]
    pub fn shift(packed: PackedPoint, address: i64, offset: i64) -> PackedPoint {
        let [first, second] = packed.map(i64::from_le_bytes);
        let address = if second as u8 >> 3 <= Held::KnownAndDueInRcx as u8 { address } else { 0 };
        [first.wrapping_add(address << 14), second.wrapping_add(offset << 32)].map(i64::to_le_bytes)
    }

    /// The point that holds at a target's `address`, if that is in translated code. With it comes the length
    /// of the instructions that have run and are not among those that it has `passed`.
    pub fn find(arena: &Arena<impl Borrow<SharedMemory>>, address: u64) -> Option<(Self, u64)> {
        const HELD: [Held; 5] =
            [Held::Known, Held::KnownAndDueInRcx, Held::InRax, Held::InR11, Held::InGate];
        let ([first, second], distance) = arena.point_at(address)?;
        let further = if second & 4 != 0 { distance } else { 0 };
        let point = Self {
            address: ((first as i64 >> 14) as u64).wrapping_add(further),
            saved: (second >> 16) as u16,
            held: *HELD.get(usize::from(second as u8 >> 3))?,
            passed: Passed { steps: (second >> 8) as u8, turned: second & 1 != 0 },
            borrowed: first as u8 & 31,
            flags_saved: second & 2 != 0,
            begun: (first >> 5 & 0x1ff).checked_sub(1).map(|step| step as u8),
        };
        Some((point, further))
    }

    /// Makes `registers` what they would be without translation. `read` gives a slot's value.
    pub fn restore(&self, registers: &mut Registers, read: impl Fn(u32) -> u64) {
        registers.set_rip(match self.held {
            Held::Known | Held::KnownAndDueInRcx => self.address,
            Held::InRax => registers[RAX],
            Held::InR11 => registers[R11],
            Held::InGate => read(slot::ADDRESS),
        });
        if let Some(number) = self.borrowed.checked_sub(1) {
            registers[Register(number)] = read(slot::BORROWED);
        }
        for register in (0..16).map(Register).filter(|register| self.has_saved(*register)) {
            registers[register] = read(slot::saved(register));
        }
        if self.flags_saved {
            let saved = read(slot::FLAGS);
            let kept = registers.flags() & !(LOW_FLAGS | OVERFLOW);
            registers.set_flags(kept | (saved >> 8 & LOW_FLAGS) | ((saved & 1) * OVERFLOW));
        }
        match self.held {
            Held::KnownAndDueInRcx => registers[RCX] = self.address,
            Held::InGate => registers.forget_call(),
            _ => {}
        }
    }
}

/// The guardian's [`coreglass_recorder::threads::Translation::restore`].
pub fn restore((memory, start, layout): View, raw: &mut RawRegisters) -> Option<u64> {
    let (arena, mut registers) = (Arena::new(memory, start, Shape::of(layout)?), Registers(*raw));
    let area = arena.area_at(registers.gs_base())?;
    let read = |slot: u32| arena.word(area + slot as usize).load(Ordering::Acquire);
    // There is none for a thread that has found nobody at the gate, and has gone on by itself.
    let point = Point::find(&arena, registers.rip()).map(|(point, _)| point);
    point.iter().for_each(|point| point.restore(&mut registers, read));
    registers.set_gs_base(0);
    *raw = registers.0;
    point.and_then(|_| arena.stamp_for(read(slot::POSITION)))
}
