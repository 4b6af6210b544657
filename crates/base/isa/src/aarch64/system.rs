//! The roles of AArch64 instructions in an operating system.

use crate::field;
use crate::system::{Masking, Role};

const STACK: u32 = 31;
const FRAME: u32 = 29;
/// In the operand of `msr daifset` and `msr daifclr`.
const IRQ_BIT: u32 = 0x200;

pub(crate) fn role(bytes: &[u8]) -> Option<Role> {
    let word = u32::from_le_bytes(*bytes.first_chunk()?);
    let (target, base) = (field(word, 0, 5), field(word, 5, 5));
    let is = |mask: u32, value: u32| word & mask == value;
    Some(match word {
        0xd69f_03e0 | 0xd69f_0bff | 0xd69f_0fff => Role::Resume,
        0xd503_207f => Role::Sleep,
        _ if is(0xffe0_001c, 0xd400_0000) => Role::SystemCall,
        _ if is(0xffff_f0df, 0xd503_40df) && word & IRQ_BIT != 0 => {
            Role::Mask(Masking::Set(word & 0x20 == 0))
        }
        _ if is(!31, 0xd53b_4220) => Role::Mask(Masking::Save),
        _ if is(!31, 0xd51b_4220) => Role::Mask(Masking::Restore),
        // msr sp_el0, and mov sp from another register.
        _ if is(!31, 0xd518_4100) => Role::LoadsStack,
        _ if is(0xffff_fc1f, 0x9100_001f) && base != FRAME && base != STACK => Role::LoadsStack,
        _ if is(0x0a00_0000, 0x0800_0000) && !is(0x3b00_0000, 0x1800_0000) && base == STACK => {
            Role::UsesStack
        }
        _ if is(0x7f80_0000, 0x5280_0000) => {
            Role::Constant { register: target as u8, value: field(word, 5, 16) }
        }
        _ => Role::None,
    })
}
