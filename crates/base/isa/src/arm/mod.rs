//! 32-bit Arm, in both of its encodings. Capstone gives the names.

mod a32;
mod stack;
mod thumb;

use coreglass_model::event::Arch;

use crate::kinds::CategoryRules;
use crate::system::{Role, StackUse};
use crate::{Category, Class, Flow, Instruction, Width, names};

const STACK: u32 = 13;
const LINK: u32 = 14;
const COUNTER: u32 = 15;

const RULES: &CategoryRules = &[
    (Category::Nop, "nop yield hint"),
    (Category::Fence, "dmb dsb isb"),
    (Category::Atomic, "ldrex* strex* lda* stl* swp* clrex"),
    (Category::System, "svc smc hvc bkpt cps mrs msr mrc* mcr* mrrc* wfi wfe sev* srs* vmrs vmsr"),
    (Category::Cache, "pld* pli"),
    (Category::Stack, "push pop vpush vpop"),
    (Category::Crypto, "aes* sha1* sha256* crc32*"),
    (Category::Divide, "sdiv udiv vdiv vsqrt"),
    (Category::MultiplyAdd, "mla mls smla* smls* umla* umaal smml* vml* vnml* vfm* vfnm*"),
    (Category::Multiply, "mul smul* smu* smmul* umull vmul* vnmul vqdmul* vqrdmul*"),
    (Category::Compare, "cmp cmn tst teq vcmp* vceq vcg* vcle vclt vtst vacg*"),
    (Category::Select, "it sel vsel* vbsl vbit vbif"),
    (Category::Convert, "sxt* uxt* vcvt* vrint* vmovl vmovn vqmov*"),
    (Category::Shift, "lsl lsr asr ror rrx vsh* vrsh* vqsh* vsra vsli vsri"),
    (Category::Bits, "clz rbit rev* bf* ubfx sbfx pkh* vclz vcnt"),
    (Category::Logic, "and orr orn eor bic mvn vand vorr vorn veor vbic vmvn"),
    (Category::Shuffle, "vext vtbl vtbx vtrn vuzp vzip vrev* vswp vdup"),
    (Category::Move, "mov* ldr* str* ldm* stm* vmov vld* vst*"),
];

/// The instruction as one number, with the first half of a wide Thumb one on top, and its length.
fn word(arch: Arch, bytes: &[u8]) -> Option<(u32, usize)> {
    let half = |at: usize| Some(u32::from(u16::from_le_bytes(*bytes.get(at..)?.first_chunk()?)));
    Some(match half(0)? {
        first if arch == Arch::Arm => (half(2)? << 16 | first, 4),
        first @ 0xe800.. => (first << 16 | half(2)?, 4),
        only => (only, 2),
    })
}

pub(crate) fn thumb_stack_use(bytes: &[u8]) -> Option<StackUse> {
    let (word, length) = word(Arch::Thumb, bytes)?;
    Some(if length == 2 { stack::narrow(word) } else { stack::wide(word) })
}

pub(crate) fn thumb_changes(bytes: &[u8]) -> Option<u32> {
    let (word, length) = word(Arch::Thumb, bytes)?;
    if length == 2 { thumb::narrow_changes(word) } else { thumb::wide_changes(word) }
}

pub(crate) fn decode(arch: Arch, bytes: &[u8], address: u64) -> Option<Instruction> {
    let (word, length) = word(arch, bytes)?;
    let flow = match (arch, length) {
        (Arch::Arm, _) => a32::flow(word, address),
        (_, 2) => thumb::narrow_flow(word, address),
        _ => thumb::wide_flow(word, address),
    };
    let unknown = Instruction { flow, ..Instruction::unknown(address, length as u8) };
    let Some((mnemonic, operands)) = names::of(arch, &bytes[..length]) else {
        return Some(unknown);
    };
    let category = Category::of_flow(flow).or(Category::by_rules(RULES, mnemonic));
    let category = category.unwrap_or(Category::Arithmetic);
    let is_neon = match arch {
        Arch::Arm => word >> 25 == 0x79 || word & 0xff10_0000 == 0xf400_0000,
        _ => word & 0xef00_0000 == 0xef00_0000 || word & 0xff10_0000 == 0xf900_0000,
    };
    let (extension, width) = match is_neon {
        true if operands.contains(" q") => ("NEON", Width::Bits128),
        true => ("NEON", Width::Bits64),
        false if mnemonic.starts_with('v') => ("VFP", Width::Scalar),
        false => ("BASE", Width::Scalar),
    };
    let memory = ["ld", "st", "vld", "vst"].iter().any(|start| mnemonic.starts_with(start));
    let class = Class::of(category, width, extension == "VFP", memory);
    Some(Instruction {
        mnemonic,
        extension,
        category,
        class,
        width,
        has_memory_operand: memory,
        ..unknown
    })
}

pub(crate) fn role(arch: Arch, bytes: &[u8]) -> Option<Role> {
    Some(match (arch, word(arch, bytes)?) {
        (Arch::Arm, (word, _)) => a32::role(word),
        (_, (half, 2)) => thumb::narrow_role(half),
        (_, (word, _)) => thumb::wide_role(word),
    })
}

fn relative(address: u64, offset: i64) -> u64 {
    u64::from(address.wrapping_add_signed(offset) as u32)
}

/// To an address in a register.
fn jump_through(register: u32) -> Flow {
    if register == LINK { Flow::Return } else { Flow::Jump(None) }
}

/// To an address that is loaded from where a register points.
fn jump_from(base: u32) -> Flow {
    if base == STACK { Flow::Return } else { Flow::Jump(None) }
}
