//! AArch64, through disarm64.

mod effect;
pub(crate) mod mnemonics;
pub(crate) mod system;

use disarm64::format_insn::InsnDisplay;
use disarm64::{Insn, InsnOpcode};
use disarm64_defn::{InsnClass, InsnOperandClass, InsnOperandKind, InsnOperandQualifier};
pub(crate) use effect::effect;

use crate::{Category, Class, Flow, Instruction, Width, field, signed_field};

pub(crate) fn decode(bytes: &[u8], address: u64) -> Option<Instruction> {
    let word = u32::from_le_bytes(*bytes.first_chunk()?);
    let definition = definition(word)?;
    let mnemonic = mnemonics::usual_name(definition, word);
    let flow = flow(definition, word, address);
    let uses = |class| definition.operands.iter().any(|operand| operand.class == class);
    let memory = uses(InsnOperandClass::ADDRESS) && definition.class != InsnClass::PCRELADDR;
    let float = uses(InsnOperandClass::FP_REG) || uses(InsnOperandClass::SISD_REG);
    let width = width(definition, word);
    let category =
        Category::of_flow(flow).unwrap_or_else(|| mnemonics::category(definition, mnemonic));
    Some(Instruction {
        address,
        length: 4,
        flow,
        mnemonic,
        extension: mnemonics::extension(definition.feature_set),
        category,
        class: Class::of(category, width, float, memory),
        width,
        has_memory_operand: memory,
        repeats: false,
    })
}

pub(crate) fn disassemble(bytes: &[u8], address: u64) -> Option<String> {
    let opcode = disarm64::decoder::decode(u32::from_le_bytes(*bytes.first_chunk()?))?;
    let text = opcode.display_at(address).to_string();
    Some(Vec::from_iter(text.split_whitespace()).join(" "))
}

pub(crate) fn definition(word: u32) -> Option<&'static Insn> {
    Some(disarm64::decoder::decode(word)?.definition())
}

fn flow(definition: &Insn, word: u32, address: u64) -> Flow {
    let target = definition.operands.iter().find_map(|operand| {
        let words = match operand.kind {
            InsnOperandKind::ADDR_PCREL26 => signed_field(word, 0, 26),
            InsnOperandKind::ADDR_PCREL19 => signed_field(word, 5, 19),
            InsnOperandKind::ADDR_PCREL14 => signed_field(word, 5, 14),
            InsnOperandKind::ADDR_PCREL9 => signed_field(word, 5, 9),
            _ => return None,
        };
        Some(address.wrapping_add_signed(words * 4))
    });
    let name = definition.mnemonic;
    match definition.class {
        InsnClass::BRANCH_IMM | InsnClass::BRANCH_REG => match name {
            _ if name.starts_with("bl") => Flow::Call(target),
            _ if name.starts_with('b') => Flow::Jump(target),
            _ => Flow::Return,
        },
        InsnClass::CONDBRANCH | InsnClass::COMPBRANCH | InsnClass::TESTBRANCH => {
            target.map_or(Flow::Next, Flow::Branch)
        }
        _ if matches!(name, "brk" | "udf" | "hlt") => Flow::Trap,
        _ => Flow::Next,
    }
}

fn width(definition: &Insn, word: u32) -> Width {
    use InsnOperandClass as Operand;
    let q_bit = if field(word, 30, 1) == 1 { Width::Bits128 } else { Width::Bits64 };
    let widths = definition.operands.iter().map(|operand| match operand.class {
        Operand::ZA_ACCESS => Width::Tile,
        Operand::SVE_REG | Operand::SVE_REGLIST => match operand.kind {
            InsnOperandKind::SME_ZAda_1b
            | InsnOperandKind::SME_ZAda_2b
            | InsnOperandKind::SME_ZAda_3b => Width::Tile,
            _ => Width::Scalable,
        },
        Operand::PRED_REG => Width::Mask,
        Operand::SIMD_REG if operand.qualifiers == [InsnOperandQualifier::V_4S] => Width::Bits128,
        Operand::SIMD_REG | Operand::SIMD_REGLIST => q_bit,
        Operand::FP_REG if moves_q_register(definition, word) => Width::Bits128,
        _ => Width::Scalar,
    });
    widths.max().unwrap_or(Width::Scalar)
}

/// Whether a load or store of floating-point registers moves all 128 bits of each.
fn moves_q_register(definition: &Insn, word: u32) -> bool {
    use InsnClass as C;
    match definition.class {
        C::LDSTPAIR_OFF | C::LDSTPAIR_INDEXED | C::LDSTNAPAIR_OFFS | C::LOADLIT => word >> 30 == 2,
        C::LDST_POS | C::LDST_IMM9 | C::LDST_REGOFF | C::LDST_UNSCALED => field(word, 23, 1) == 1,
        _ => false,
    }
}

/// A stub loads its slot with `adrp x16, page` and `ldr x17, [x16, offset]`.
pub(crate) fn plt_slot(bytes: &[u8], address: u64) -> Option<u64> {
    const BTI_C: u32 = 0xd503_245f;
    let words = bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes);
    let mut words = (0u64..).zip(words).skip_while(|&(_, word)| word == BTI_C);
    let ((index, adrp), (_, ldr)) = (words.next()?, words.next()?);
    if adrp & 0x9f00_001f != 0x9000_0010 || ldr & 0xffc0_03ff != 0xf940_0211 {
        return None;
    }
    let pages = signed_field(adrp, 5, 19) << 2 | i64::from(field(adrp, 29, 2));
    let page = (address.wrapping_add(index * 4) & !0xfff).wrapping_add_signed(pages << 12);
    Some(page.wrapping_add(u64::from(field(ldr, 10, 12)) * 8))
}
