//! The way back from any address in translated code to the original program's state.

use std::borrow::Borrow;
use std::sync::atomic::Ordering;

use coreglass_linux::ptrace::RawRegisters;
use coreglass_linux::shared::SharedMemory;
use coreglass_recorder::threads::Layout;

use crate::arena::{Arena, Shape, slot};
use crate::registers::{RAX, RCX, Register, Registers};

/// The flags that `lahf` takes, and the overflow flag.
const LOW_FLAGS: u64 = 0xd5;
const OVERFLOW: u64 = 1 << 11;

/// Where the address of the next original instruction is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Held {
    /// In [`Point::address`].
    #[default]
    Known,
    /// There too, and RCX should have it but has a translated one, as `syscall` leaves it.
    KnownAndDueInRcx,
    InRax,
    InRcx,
    /// In the gate's slot. Any system call that the thread is in is the gate's own.
    InGate,
}

/// How much of a fragment's path has run and is not in the log or the counters yet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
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
    pub fn at(address: u64) -> Self {
        Self { address, ..Self::default() }
    }

    /// As [`Arena`] keeps it.
    #[inline(always)]
    pub fn to_words(self) -> [u64; 2] {
        let Passed { steps, turned } = self.passed;
        let [low, high] = self.saved.to_le_bytes();
        let flags = u8::from(turned)
            | u8::from(self.flags_saved) << 1
            | u8::from(self.begun.is_some()) << 2;
        let begun = self.begun.unwrap_or(0);
        [
            self.address,
            u64::from_le_bytes([low, high, self.held as u8, steps, self.borrowed, begun, flags, 0]),
        ]
    }

    /// The point that holds at a target's `address`, if that is in translated code.
    pub fn find(arena: &Arena<impl Borrow<SharedMemory>>, address: u64) -> Option<Self> {
        const HELD: [Held; 5] =
            [Held::Known, Held::KnownAndDueInRcx, Held::InRax, Held::InRcx, Held::InGate];
        let [address, rest] = arena.point_at(address)?;
        let [low, high, held, steps, borrowed, begun, flags, _] = rest.to_le_bytes();
        Some(Self {
            address,
            saved: u16::from_le_bytes([low, high]),
            held: *HELD.get(usize::from(held))?,
            passed: Passed { steps, turned: flags & 1 != 0 },
            borrowed,
            flags_saved: flags & 2 != 0,
            begun: (flags & 4 != 0).then_some(begun),
        })
    }

    /// Makes `registers` what they would be without translation. `read` gives a slot's value.
    fn restore(&self, registers: &mut Registers, read: impl Fn(u32) -> u64) {
        registers.set_rip(match self.held {
            Held::Known | Held::KnownAndDueInRcx => self.address,
            Held::InRax => registers[RAX],
            Held::InRcx => registers[RCX],
            Held::InGate => read(slot::ADDRESS),
        });
        for register in (0..16).filter(|bit| self.saved >> bit & 1 == 1).map(Register) {
            registers[register] = read(slot::saved(register));
        }
        if let Some(number) = self.borrowed.checked_sub(1) {
            registers[Register(number)] = read(slot::BORROWED);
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

/// The guardian's [`coreglass_recorder::threads::Restore`].
pub fn restore(
    memory: &SharedMemory,
    start: u64,
    layout: &Layout,
    raw: &mut RawRegisters,
) -> Option<u64> {
    let (arena, mut registers) = (Arena::new(memory, start, Shape::of(layout)?), Registers(*raw));
    let area = Some(arena.offset(registers.gs_base())).filter(|&area| arena.shape.is_area(area))?;
    let read = |slot: u32| arena.word(area + slot as usize).load(Ordering::Acquire);
    // There is none for a thread that has found nobody at the gate, and has gone on by itself.
    let point = Point::find(&arena, registers.rip());
    point.iter().for_each(|point| point.restore(&mut registers, read));
    registers.set_gs_base(0);
    *raw = registers.0;
    let stamp = point.map(|_| arena.offset(read(slot::POSITION)));
    stamp
        .filter(|&stamp| stamp < arena.shape.area(arena.shape.areas))
        .map(|stamp| arena.stamp_at(stamp))
}
