//! Where Thumb instructions go, and their roles in an operating system.

use super::{COUNTER, LINK, STACK, jump_from, jump_through, relative};
use crate::system::{Masking, Role};
use crate::{Flow, field, signed_field};

const FRAME: u32 = 7;
/// A Cortex-M's special registers.
const MAIN_STACK: u32 = 8;
const PROCESS_STACK: u32 = 9;
const PRIMASK: u32 = 16;
const BASEPRI_MAX: u32 = 18;
const FAULTMASK: u32 = 19;

/// The register that a narrow `mov` or `add` of high registers writes.
fn high_target(half: u32) -> u32 {
    field(half, 7, 1) << 3 | field(half, 0, 3)
}

pub(super) fn narrow_flow(half: u32, address: u64) -> Flow {
    let to = |halves: i64| relative(address, 4 + halves * 2);
    match half >> 8 {
        0x44 if high_target(half) == COUNTER => Flow::Jump(None),
        0x46 if high_target(half) == COUNTER => jump_through(field(half, 3, 4)),
        0x47 if half & 0x80 == 0 => jump_through(field(half, 3, 4)),
        0x47 => Flow::Call(None),
        0xb1 | 0xb3 | 0xb9 | 0xbb => {
            Flow::Branch(to((field(half, 9, 1) << 5 | field(half, 3, 5)).into()))
        }
        0xbd => Flow::Return,
        0xbe | 0xde => Flow::Trap,
        0xd0..=0xdd => Flow::Branch(to(signed_field(half, 0, 8))),
        0xe0..=0xe7 => Flow::Jump(Some(to(signed_field(half, 0, 11)))),
        _ => Flow::Next,
    }
}

pub(super) fn wide_flow(word: u32, address: u64) -> Flow {
    let is = |mask: u32, value: u32| word & mask == value;
    let (base, sign) = (field(word, 16, 4), signed_field(word, 26, 1));
    let bit = |at| i64::from(field(word, at, 1));
    let low = i64::from(field(word, 0, 11)) << 1;
    let far = sign << 24
        | (!(bit(13) ^ sign) & 1) << 23
        | (!(bit(11) ^ sign) & 1) << 22
        | i64::from(field(word, 16, 10)) << 12
        | low;
    let near =
        sign << 20 | bit(11) << 19 | bit(13) << 18 | i64::from(field(word, 16, 6)) << 12 | low;
    match word & 0xf800_d000 {
        _ if resumes(word) => Flow::Return,
        0xf000_d000 => Flow::Call(Some(relative(address, 4 + far))),
        // The end of a low-overhead loop, and its conditional start.
        0xf000_c000 if word & 1 == 1 => loop_flow(word, address),
        0xf000_c000 => Flow::Call(Some(relative(address & !3, 4 + far))),
        0xf000_9000 => Flow::Jump(Some(relative(address, 4 + far))),
        0xf000_8000 if field(word, 23, 3) != 7 => Flow::Branch(relative(address, 4 + near)),
        _ if is(0xfff0_ffe0, 0xe8d0_f000) => Flow::Jump(None),
        _ if is(0xffd0_8000, 0xe890_8000) || is(0xffd0_8000, 0xe910_8000) => jump_from(base),
        _ if is(0xff70_f000, 0xf850_f000) => jump_from(base),
        _ if is(0xfff0_f000, 0xf7f0_a000) => Flow::Trap,
        _ => Flow::Next,
    }
}

fn loop_flow(word: u32, address: u64) -> Flow {
    let distance = i64::from(field(word, 1, 10) << 2 | field(word, 11, 1) << 1);
    let goes_back = field(word, 16, 4) == COUNTER;
    Flow::Branch(relative(address, if goes_back { 4 - distance } else { 4 + distance }))
}

/// `subs pc, lr` or `rfe`.
fn resumes(word: u32) -> bool {
    word & !0xff == 0xf3de_8f00 || matches!(word & 0xffd0_ffff, 0xe810_c000 | 0xe990_c000)
}

pub(super) fn narrow_role(half: u32) -> Role {
    match half >> 8 {
        0xdf => Role::SystemCall,
        0xbf if half == 0xbf30 => Role::Sleep,
        0xbf if half & 15 != 0 => Role::IfThen(4 - half.trailing_zeros() as u8),
        0xb6 if half & 0xe8 == 0x60 && half & 3 != 0 => Role::Mask(Masking::Set(half & 0x10 != 0)),
        0x46 if high_target(half) == STACK && field(half, 3, 4) != FRAME => Role::LoadsStack,
        0x90..=0x9f | 0xb4 | 0xb5 | 0xbc | 0xbd => Role::UsesStack,
        0x20..=0x27 => Role::Constant { register: field(half, 8, 3) as u8, value: half & 0xff },
        _ => Role::None,
    }
}

pub(super) fn wide_role(word: u32) -> Role {
    let is = |mask: u32, value: u32| word & mask == value;
    let (base, special) = (field(word, 16, 4), word & 0xff);
    let (writes_special, is_mask) =
        (is(0xfff0_f300, 0xf380_8000), (PRIMASK..=FAULTMASK).contains(&special));
    let layer = if matches!(special, PRIMASK | FAULTMASK) { Role::Mask } else { Role::Threshold };
    let is_transfer = is(0xfe00_0000, 0xe800_0000)
        || is(0xfe00_0000, 0xf800_0000)
        || is(0xfe00_0e00, 0xec00_0a00);
    match () {
        _ if resumes(word) => Role::Resume,
        _ if word == 0xf3af_8003 => Role::Sleep,
        _ if writes_special && matches!(special, MAIN_STACK | PROCESS_STACK) => Role::LoadsStack,
        _ if writes_special && special == BASEPRI_MAX => Role::Threshold(Masking::Set(true)),
        _ if writes_special && is_mask => layer(Masking::Write(base as u8)),
        _ if is(0xffff_f000, 0xf3ef_8000) && is_mask => layer(Masking::Save),
        _ if is(0xff70_f000, 0xf850_0000 | STACK << 12) => Role::LoadsStack,
        _ if is_transfer && base == STACK => Role::UsesStack,
        // mov.w of a plain byte.
        _ if is(0xffef_f000, 0xf04f_0000) && field(word, 8, 4) <= LINK => {
            Role::Constant { register: field(word, 8, 4) as u8, value: special }
        }
        _ => Role::None,
    }
}

pub(super) fn narrow_changes(half: u32) -> Option<u32> {
    match half >> 8 {
        // Comparisons, stores, branches and `cps`.
        0x28..=0x2f | 0x60..=0x67 | 0x70..=0x77 | 0x80..=0x87 | 0x90..=0x97 => Some(0),
        0xb1 | 0xb3 | 0xb9 | 0xbb | 0xd0..=0xdd | 0xe0..=0xe7 | 0xb6 => Some(0),
        0xb0 | 0xb4 | 0xb5 => Some(1 << STACK),
        0x46 => Some(1 << high_target(half)),
        _ => None,
    }
}

pub(super) fn wide_changes(word: u32) -> Option<u32> {
    match word {
        _ if word & 0xffff_f000 == 0xf3ef_8000 => Some(1 << field(word, 8, 4)),
        // Branches, barriers and `msr`.
        _ if word & 0xf800_8000 == 0xf000_8000 => Some(1 << LINK),
        _ if word >> 16 == 0xe92d => Some(1 << STACK),
        _ => None,
    }
}
