//! Where the jump table leads: code that goes on if RAX is its target, and else tries the next.

use super::assembler::Assembler;
use super::template::Field;
use super::{Emitted, Point};
use crate::arena::JumpTable;
use crate::registers::{RAX, RCX};

/// The arena's offsets of a landing's parts.
#[derive(Clone, Copy, Debug)]
pub struct Landing {
    /// The original address that it is for.
    pub target: u64,
    pub start: usize,
    /// The link that it takes for any other.
    pub next_link: usize,
}

/// The code that goes through a table for the address in RAX, and uses RCX. The target has the arena's offset 0 at `arena`.
pub fn dispatch(table: JumpTable, arena: u64) -> [u8; 20] {
    let start = arena + table.offsets().start as u64;
    let (value, rest) = match table {
        // lea cx, [rax*8]; jmp [rcx]
        JumpTable::Small => (start, [0x66, 0x8d, 0x0c, 0xc5, 0, 0, 0, 0, 0xff, 0x21]),
        // mov cx, ax; jmp [rcx*8]
        JumpTable::Large => (start / 8, [0x66, 0x89, 0xc1, 0xff, 0x24, 0xcd, 0, 0, 0, 0]),
    };
    let mut bytes = [0; 20];
    bytes[..2].copy_from_slice(&[0x48, 0xb9]); // mov rcx, value
    bytes[2..10].copy_from_slice(&value.to_le_bytes());
    bytes[10..].copy_from_slice(&rest);
    bytes
}

/// A landing for a fragment that was made without one.
pub fn emit_landing(base: usize, target: u64, entry: usize, done: &mut Emitted) -> Emitted {
    let mut code = Assembler::new(base, Point::at(target), done);
    let landing = Some(write(&mut code, target, false));
    [RCX, RAX].into_iter().for_each(|register| code.restore(register));
    code.jump(entry);
    code.finish(Emitted { entry, landing, ..Emitted::default() })
}

/// `loop` is the one test that needs no flags and runs straight on for a match. It is quick only
/// on AMD's CPUs. RAX and RCX are still saved afterwards.
pub fn write(code: &mut Assembler, target: u64, with_loop: bool) -> Landing {
    code.state = Point::landing();
    let other = code.here();
    let link_before = with_loop.then(|| code.link());
    let start = code.here();
    add_to_rax(code, u64::from(with_loop).wrapping_sub(target));
    let next_link = if let Some(link) = link_before {
        let miss = code.forward(&[0xe2], 1);
        code.fill(miss, other);
        link
    } else {
        let hit = code.if_rcx_is_zero();
        let link = code.link();
        code.land(hit);
        link
    };
    code.state = Point { saved: code.state.saved, ..Point::at(target) };
    Landing { target, start, next_link }
}

/// Puts the sum in RCX. The `addend` is made from an original address, by negating that.
pub fn add_to_rax(code: &mut Assembler, addend: u64) {
    match i32::try_from(addend as i64) {
        Ok(short) => {
            code.put(&[&[0x48, 0x8d, 0x88], &short.to_le_bytes()]); // lea rcx, [rax+addend]
            code.note(Field::NegatedOriginal, false);
        }
        Err(_) => {
            code.set_address(RCX, addend, Field::NegatedOriginal);
            code.put(&[&[0x48, 0x8d, 0x0c, 0x01]]); // lea rcx, [rcx+rax]
        }
    }
}
