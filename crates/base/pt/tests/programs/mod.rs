//! Random programs, made of blocks that each end in a branch.

use coreglass_model::event::{Content, Mapped};
use coreglass_pt::Image;
use proptest::collection::vec;
use proptest::prelude::*;

/// Just below a boundary, so that addresses differ in more than their low bits.
pub const BASE: u64 = 0x7fff_ffff_0000 - 64;
/// Each block is padded with `nop`s to this size, and ends in its branch.
pub const SIZE: u64 = 8;

#[derive(Clone, Copy, Debug)]
pub enum Branch {
    Conditional(u64),
    Jump(u64),
    Call(u64),
    Computed,
    Return,
    SystemCall,
}

/// Direct jumps go forward and the last block returns, so every loop has a packet in it.
pub fn program() -> impl Strategy<Value = Vec<Branch>> {
    vec((0..6u8, any::<u64>()), 2..30).prop_map(|choices| {
        let count = choices.len() as u64;
        let branch = |(index, (kind, number)): (u64, (u8, u64))| match kind {
            _ if index + 2 >= count => Branch::Return,
            0 => Branch::Conditional(number % count),
            1 => Branch::Jump(index + 1 + number % (count - index - 1)),
            2 => Branch::Call(index + 2 + number % (count - index - 2)),
            3 => Branch::Computed,
            4 => Branch::Return,
            _ => Branch::SystemCall,
        };
        (0..).zip(choices).map(branch).collect()
    })
}

pub fn assemble(program: &[Branch]) -> Vec<u8> {
    let block = |(index, branch): (u64, &Branch)| {
        let relative = |opcode: &[u8], target: u64| {
            [opcode, &((target.wrapping_sub(index + 1) as i32) * SIZE as i32).to_le_bytes()]
                .concat()
        };
        let last = match *branch {
            Branch::Conditional(target) => relative(&[0x0f, 0x84], target),
            Branch::Jump(target) => relative(&[0xe9], target),
            Branch::Call(target) => relative(&[0xe8], target),
            Branch::Computed => vec![0xff, 0xe0],
            Branch::Return => vec![0xc3],
            Branch::SystemCall => vec![0x0f, 0x05],
        };
        [vec![0x90; SIZE as usize - last.len()], last].concat()
    };
    (0..).zip(program).flat_map(block).collect()
}

pub fn load(image: &mut Image, epoch: u32, code: &[u8]) {
    for (id, offset, bytes) in [
        (2 * epoch, 0, &code[..code.len().min(64)]),
        (2 * epoch + 1, 64, &code[code.len().min(64)..]),
    ] {
        image.take(Content { id, bytes: bytes.to_vec() }.into());
        image.take(
            Mapped {
                space: 0,
                epoch,
                start: BASE + offset,
                module: 1,
                address: BASE + offset,
                content: id,
            }
            .into(),
        );
    }
}
