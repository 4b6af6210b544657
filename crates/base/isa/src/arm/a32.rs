//! Where four-byte Arm instructions go, and their roles in an operating system.

use super::{COUNTER, STACK, jump_from, jump_through, relative};
use crate::system::{Masking, Role};
use crate::{Flow, field, signed_field};

const FRAME: u32 = 11;
const ALWAYS: u32 = 14;
const UNCONDITIONAL: u32 = 15;

/// Arithmetic, logic or a move that has a result, which rules out comparisons and their like.
fn computes(word: u32) -> bool {
    let is_multiply_or_transfer = word & 0x0200_0090 == 0x90;
    field(word, 26, 2) == 0 && field(word, 23, 2) != 2 && !is_multiply_or_transfer
}

fn resumes(word: u32) -> bool {
    match word >> 28 {
        UNCONDITIONAL => word & 0xfe50_ffff == 0xf810_0a00,
        _ if computes(word) => field(word, 12, 4) == COUNTER && field(word, 20, 1) == 1,
        _ => word & 0x0e50_8000 == 0x0850_8000 || word & 0x0fff_ffff == 0x0160_006e,
    }
}

pub(super) fn flow(word: u32, address: u64) -> Flow {
    let is = |mask: u32, value: u32| word & mask == value;
    let (condition, base) = (word >> 28, field(word, 16, 4));
    let target = relative(address, 8 + signed_field(word, 0, 24) * 4);
    match field(word, 24, 4) {
        _ if resumes(word) => Flow::Return,
        10 | 11 if condition == UNCONDITIONAL => {
            Flow::Call(Some(target + u64::from(field(word, 24, 1)) * 2))
        }
        _ if condition == UNCONDITIONAL => Flow::Next,
        10 if condition == ALWAYS => Flow::Jump(Some(target)),
        10 => Flow::Branch(target),
        11 => Flow::Call(Some(target)),
        _ if is(0x0fff_fff0, 0x012f_ff10) || is(0x0fff_fff0, 0x01a0_f000) => {
            jump_through(word & 15)
        }
        _ if is(0x0fff_fff0, 0x012f_ff30) => Flow::Call(None),
        _ if is(0x0ff0_00f0, 0x07f0_00f0) || is(0x0ff0_00f0, 0x0120_0070) => Flow::Trap,
        _ if is(0x0e10_8000, 0x0810_8000) && base == FRAME => Flow::Return,
        _ if is(0x0e10_8000, 0x0810_8000) => jump_from(base),
        _ if is_single_transfer(word) && is(0x0050_f000, 0x0010_f000) => jump_from(base),
        _ if computes(word) && field(word, 12, 4) == COUNTER => Flow::Jump(None),
        _ => Flow::Next,
    }
}

fn is_single_transfer(word: u32) -> bool {
    field(word, 26, 2) == 1 && word & 0x0200_0010 != 0x0200_0010
}

pub(super) fn role(word: u32) -> Role {
    let is = |mask: u32, value: u32| word & mask == value;
    let is_multiple = field(word, 25, 3) == 4;
    match () {
        _ if resumes(word) => Role::Resume,
        _ if is(0xfff9_fea0, 0xf108_0080) => Role::Mask(Masking::Set(field(word, 18, 1) == 1)),
        _ if word >> 28 == UNCONDITIONAL => Role::None,
        _ if field(word, 24, 4) == 15 => Role::SystemCall,
        _ if is(0x0fff_ffff, 0x0320_f003) => Role::Sleep,
        _ if is(0x0fff_0fff, 0x010f_0000) => Role::Mask(Masking::Save),
        _ if is(0x0ff1_fff0, 0x0121_f000) => Role::Mask(Masking::Restore),
        _ if is(0x0fff_fff0, 0x01a0_d000) && word & 15 != FRAME => Role::LoadsStack,
        _ if is_single_transfer(word) && is(0x0050_f000, 0x0010_d000) => Role::LoadsStack,
        _ if is_multiple && is(0x0010_2000, 0x0010_2000) => Role::LoadsStack,
        _ if (is_multiple || is_single_transfer(word)) && field(word, 16, 4) == STACK => {
            Role::UsesStack
        }
        _ => Role::None,
    }
}
