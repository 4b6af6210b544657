//! What an instruction's operands are, and how to rewrite those that would mean something else at another address.

use std::cell::RefCell;

use iced_x86::{
    Decoder, DecoderOptions, EncodingKind, Instruction, InstructionInfoFactory,
    InstructionInfoOptions, Mnemonic, OpAccess, OpKind,
};

use super::assembler::Assembler;
use super::plan::Planned;
use super::template::Field;
use crate::registers::{R11, Register};

/// The number of a general register of any width.
pub fn number(register: iced_x86::Register) -> Option<Register> {
    register.is_gpr().then(|| Register(register.full_register().number() as u8))
}

/// The general registers that an instruction uses, as sets.
#[derive(Clone, Copy, Default)]
pub struct Uses {
    /// Those whose values may matter to it, or stay in part.
    pub needed: u16,
    /// Those that it only replaces.
    pub replaced: u16,
}

pub fn uses(instruction: &Instruction) -> Uses {
    use Mnemonic::{Lea, Mov, Movsx, Movsxd, Movzx, Pop, Xor};
    thread_local!(static FACTORY: RefCell<InstructionInfoFactory> = RefCell::new(InstructionInfoFactory::new()));
    // Some others, such as `rdssp`, do nothing on a CPU that lacks them.
    let is_sure = matches!(instruction.mnemonic(), Mov | Movzx | Movsx | Movsxd | Lea | Pop | Xor);
    FACTORY.with_borrow_mut(|factory| {
        let mut uses = Uses::default();
        for used in factory
            .info_options(instruction, InstructionInfoOptions::NO_MEMORY_USAGE)
            .used_registers()
        {
            let replaces =
                is_sure && used.access() == OpAccess::Write && used.register().size() >= 4;
            let set = if replaces { &mut uses.replaced } else { &mut uses.needed };
            *set |= number(used.register()).map_or(0, Register::bit);
        }
        Uses { replaced: uses.replaced & !uses.needed, ..uses }
    })
}

/// Far quicker than [`uses`]. Only `syscall` uses R11 without naming it.
#[inline(always)]
pub fn names_r11(instruction: &Instruction) -> bool {
    use iced_x86::Register::{R11, R11D, R11L, R11W};
    let named = [
        instruction.op0_register(),
        instruction.op1_register(),
        instruction.op2_register(),
        instruction.op3_register(),
        instruction.memory_base(),
        instruction.memory_index(),
    ];
    named
        .into_iter()
        .fold(false, |found, register| found | matches!(register, R11 | R11D | R11W | R11L))
}

/// Whether an instruction sets all the arithmetic flags without looking at them, and cannot fault.
pub fn replaces_flags(instruction: &Instruction) -> bool {
    use Mnemonic::{Add, And, Cmp, Or, Sub, Test, Xor};
    matches!(instruction.mnemonic(), Add | Sub | Cmp | Test | And | Or | Xor)
        && ![instruction.op0_kind(), instruction.op1_kind()].contains(&OpKind::Memory)
}

/// An instruction with a RIP-relative operand, made to work at another address.
pub struct Relocated {
    pub bytes: [u8; 16],
    pub length: usize,
    /// A register that the instruction does not otherwise use, in which it needs the operand's address. R11 is best,
    /// as nothing of the program's then waits for it to be put back.
    pub base: Option<Register>,
}

impl Relocated {
    fn join(parts: &[&[u8]]) -> Self {
        let (mut bytes, mut length) = ([0; 16], 0);
        for part in parts {
            bytes[length..length + part.len()].copy_from_slice(part);
            length += part.len();
        }
        Self { bytes, length, base: None }
    }
}

/// For a copy at `address`. Changes only the ModRM byte and what follows, which is the same for every
/// encoding. Prefixes may extend the register numbers in it, so the result is decoded to see what it says.
pub fn relocate(planned: &Planned, address: u64) -> Option<Relocated> {
    let (instruction, original) = (&planned.instruction, planned.bytes());
    let (at, target) = (usize::from(planned.displacement_at), instruction.ip_rel_memory_address());
    let middle = original[at - 1] & 0x38;
    let with = |fields: &[u8], displacement: i32| {
        Relocated::join(&[
            &original[..at - 1],
            fields,
            &displacement.to_le_bytes(),
            &original[at + 4..],
        ])
    };
    let decode = |copy: &Relocated| Decoder::new(64, &copy.bytes, DecoderOptions::NONE).decode();
    let distance = target.wrapping_sub(address + original.len() as u64) as i64;
    if let (Ok(distance), iced_x86::Register::RIP) =
        (distance.try_into(), instruction.memory_base())
    {
        return Some(with(&original[at - 1..at], distance));
    }
    if let Ok(target) = target.try_into() {
        let (absolute, none) = (with(&[middle | 4, 0x25], target), iced_x86::Register::None);
        let check = decode(&absolute);
        if !check.is_invalid() && check.memory_base() == none && check.memory_index() == none {
            return Some(absolute);
        }
    }
    if let Some(based) = based_on_r11(planned) {
        return Some(based);
    }
    let Uses { needed, replaced } = uses(instruction);
    [6, 7, 3, 1, 2, 0, 5].into_iter().find_map(|base| {
        let based = with(&[0x80 | middle | base], 0);
        let base = number(decode(&based).memory_base())?;
        ((needed | replaced) & base.bit() == 0).then_some(Relocated { base: Some(base), ..based })
    })
}

/// It takes a REX prefix, which not every instruction can have.
fn based_on_r11(planned: &Planned) -> Option<Relocated> {
    use iced_x86::Register::{AH, BH, CH, DH, RIP};
    let (instruction, original, at) =
        (&planned.instruction, planned.bytes(), usize::from(planned.displacement_at));
    let has_high_byte = [instruction.op0_register(), instruction.op1_register()]
        .iter()
        .any(|named| [AH, BH, CH, DH].contains(named));
    if instruction.encoding() != EncodingKind::Legacy
        || instruction.memory_base() != RIP
        || has_high_byte
        || names_r11(instruction)
    {
        return None;
    }
    let is_prefix = |byte: u8| matches!(byte, 0x26 | 0x2e | 0x36 | 0x3e | 0x40..0x50 | 0x64..0x68 | 0xf0 | 0xf2 | 0xf3);
    let opcode = original.iter().position(|&byte| !is_prefix(byte))?;
    let (prefixes, rex) = match &original[..opcode] {
        [others @ .., rex @ 0x40..0x50] => (others, rex | 1),
        all => (all, 0x41),
    };
    let fields = original[at - 1] & 0x38 | R11.0 & 7;
    let parts = [prefixes, &[rex], &original[opcode..at - 1], &[fields], &original[at + 4..]];
    Some(Relocated { base: Some(R11), ..Relocated::join(&parts) })
}

/// Puts the target of a computed jump or call in RAX or RCX, which has been saved.
pub fn load_target(
    code: &mut Assembler,
    Planned { instruction, padded, .. }: &Planned,
    into: Register,
) {
    const FS: u8 = 0x64;
    const NARROW_ADDRESS: u8 = 0x67;
    // No prefix looks like the opcode.
    let opcode = padded.iter().position(|&byte| byte == 0xff).unwrap_or(0);
    let (prefixes, operand) = (&padded[..opcode], &padded[opcode + 1..instruction.len()]);
    let segment = &[FS][..usize::from(instruction.segment_prefix() == iced_x86::Register::FS)];
    if instruction.is_ip_rel_memory_operand() {
        code.set_address(into, instruction.ip_rel_memory_address(), Field::Original);
        code.put(&[segment, &[0x48, 0x8b, into.0 * 9]]);
    } else if number(instruction.op0_register()) != Some(into) {
        let extensions =
            prefixes.last().filter(|&&rex| rex & 0xf0 == 0x40).map_or(0, |rex| rex & 3);
        let width = &[NARROW_ADDRESS][..usize::from(prefixes.contains(&NARROW_ADDRESS))];
        code.put(&[
            segment,
            width,
            &[0x48 | extensions, 0x8b, operand[0] & !0x38 | into.0 << 3],
            &operand[1..],
        ]);
    }
}
