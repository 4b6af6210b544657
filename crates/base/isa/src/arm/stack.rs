//! How Thumb instructions move the stack pointer, which a Cortex-M saves its registers under.

use crate::field;
use crate::system::StackUse;

/// A push is to where the pointer then is, and a pop from where it was.
fn push(bytes: u32) -> StackUse {
    StackUse { moves: -(bytes as i32), leaves_at: Some(0), ..StackUse::default() }
}

fn pop(bytes: u32) -> StackUse {
    StackUse { moves: bytes as i32, leaves_at: Some(bytes as i32), ..StackUse::default() }
}

fn add(bytes: u32, is_negative: bool) -> StackUse {
    let moves = if is_negative { (bytes as i32).wrapping_neg() } else { bytes as i32 };
    StackUse { moves, ..StackUse::default() }
}

pub(super) fn narrow(half: u32) -> StackUse {
    match half >> 8 {
        0x44 if half & 0x87 == 0x85 => StackUse { drift: 1, ..StackUse::default() },
        0xb0 => add(4 * field(half, 0, 7), half & 0x80 != 0),
        0xb4 | 0xb5 => push(4 * field(half, 0, 9).count_ones()),
        0xbc | 0xbd => pop(4 * field(half, 0, 9).count_ones()),
        _ => StackUse::default(),
    }
}

pub(super) fn wide(word: u32) -> StackUse {
    let is = |mask: u32, value: u32| word & mask == value;
    let (byte, registers) = (word & 0xff, (word & 0xffff).count_ones());
    let constant = field(word, 26, 1) << 11 | field(word, 12, 3) << 8 | byte;
    // The forms that repeat a byte are too large for any frame.
    let rotated = if constant < 0x400 { byte } else { (0x80 | byte).rotate_right(constant >> 7) };
    let is_subtraction = word & 0x80_0000 != 0;
    let found = match word >> 16 {
        0xe92d => push(4 * registers),
        0xe8bd => pop(4 * registers),
        // `strd` and `vpush`, then `ldrd` and `vpop`.
        0xe96d | 0xed2d | 0xed6d => push(4 * byte),
        0xe8fd | 0xecbd | 0xecfd => pop(4 * byte),
        0xebad | 0xeb0d if field(word, 8, 4) == 0xd => {
            StackUse { drift: 1 + u8::from(is_subtraction), ..StackUse::default() }
        }
        0xf84d if field(word, 8, 4) == 0xd => push(byte),
        0xf85d if field(word, 8, 4) == 0xb => pop(byte),
        _ if is(0xfbef_8f00, 0xf10d_0d00) || is(0xfbef_8f00, 0xf1ad_0d00) => {
            add(rotated, is_subtraction)
        }
        _ if is(0xfbff_8f00, 0xf20d_0d00) || is(0xfbff_8f00, 0xf2ad_0d00) => {
            add(constant, is_subtraction)
        }
        _ => StackUse::default(),
    };
    StackUse { uses_float: is(0xec00_0e00, 0xec00_0a00), ..found }
}
