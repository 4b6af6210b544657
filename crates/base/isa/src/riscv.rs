//! RISC-V. Capstone gives the names.

use coreglass_model::event::Arch;

use crate::kinds::CategoryRules;
use crate::system::{Masking, Role, StackUse};
use crate::{Category, Class, Flow, Instruction, Width, field, names, signed_field};

const STACK: u32 = 2;
const FRAME: u32 = 8;
const SSTATUS: u32 = 0x100;
const MSTATUS: u32 = 0x300;
/// The bits of those two that allow interrupts.
const ENABLE_BITS: u32 = 0b1010;
const RESUMES: [u32; 3] = [0x3020_0073, 0x1020_0073, 0x7020_0073];

const RULES: &CategoryRules = &[
    (Category::Nop, "nop"),
    (Category::Fence, "fence* sfence*"),
    (Category::Atomic, "amo* lr.* sc.*"),
    (Category::System, "csr* ecall wfi"),
    (Category::Divide, "div* rem* fdiv* fsqrt*"),
    (Category::MultiplyAdd, "fmadd* fmsub* fnm*"),
    (Category::Multiply, "mul* fmul*"),
    (Category::Compare, "slt* feq* flt* fle* fclass*"),
    (Category::Convert, "fcvt*"),
    (Category::Shift, "sll* srl* sra*"),
    (Category::Logic, "and* or* xor* fsgn*"),
    (Category::Arithmetic, "add* sub* auipc fadd* fsub* fmin* fmax*"),
    (Category::Move, "l* s* fl* fs* mv fmv*"),
];

fn word(bytes: &[u8]) -> Option<(u32, usize)> {
    let half = u16::from_le_bytes(*bytes.first_chunk()?);
    Some(if half & 3 == 3 {
        (u32::from_le_bytes(*bytes.first_chunk()?), 4)
    } else {
        (half.into(), 2)
    })
}

/// Gathers a signed offset from runs of bits, each as where it starts, its width and where it goes.
fn offset(word: u32, sign: (u32, u32), parts: &[(u32, u32, u32)]) -> i64 {
    let low = parts.iter().map(|&(from, width, to)| i64::from(field(word, from, width)) << to);
    signed_field(word, sign.0, 1) << sign.1 | low.sum::<i64>()
}

/// Calls link through `ra`, or through `t0` for the routines that save registers.
fn is_link(register: u32) -> bool {
    register == 1 || register == 5
}

fn flow(arch: Arch, word: u32, length: usize, address: u64) -> Flow {
    let to = |offset: i64| {
        let target = address.wrapping_add_signed(offset);
        if arch == Arch::Riscv32 { target & 0xffff_ffff } else { target }
    };
    let through = |link: u32, base: u32| match (link, is_link(base)) {
        (0, true) => Flow::Return,
        _ if is_link(link) => Flow::Call(None),
        _ => Flow::Jump(None),
    };
    let target = field(word, 7, 5);
    if length == 2 {
        let jump = [(11, 1, 4), (9, 2, 8), (8, 1, 10), (7, 1, 6), (6, 1, 7), (3, 3, 1), (2, 1, 5)];
        let branch = [(10, 2, 3), (5, 2, 6), (3, 2, 1), (2, 1, 5)];
        return match (word & 3, word >> 13) {
            _ if word == 0 || word == 0x9002 => Flow::Trap,
            (1, 1) if arch == Arch::Riscv32 => Flow::Call(Some(to(offset(word, (12, 11), &jump)))),
            (1, 5) => Flow::Jump(Some(to(offset(word, (12, 11), &jump)))),
            (1, 6 | 7) => Flow::Branch(to(offset(word, (12, 8), &branch))),
            (2, 4) if field(word, 2, 5) == 0 => through(field(word, 12, 1), target),
            _ => Flow::Next,
        };
    }
    match word & 0x7f {
        0x6f => {
            let to = Some(to(offset(word, (31, 20), &[(21, 10, 1), (20, 1, 11), (12, 8, 12)])));
            if is_link(target) { Flow::Call(to) } else { Flow::Jump(to) }
        }
        0x67 => through(target, field(word, 15, 5)),
        0x63 => Flow::Branch(to(offset(word, (31, 12), &[(25, 6, 5), (8, 4, 1), (7, 1, 11)]))),
        _ if RESUMES.contains(&word) => Flow::Return,
        _ if word == 0x0010_0073 => Flow::Trap,
        _ => Flow::Next,
    }
}

fn accesses_memory(word: u32, length: usize) -> bool {
    match length {
        2 => word & 1 == 0 && field(word, 13, 2) != 0,
        _ => matches!(word & 0x7f, 0x03 | 0x07 | 0x23 | 0x27 | 0x2f),
    }
}

pub(crate) fn decode(arch: Arch, bytes: &[u8], address: u64) -> Option<Instruction> {
    let (word, length) = word(bytes)?;
    let (flow, memory) = (flow(arch, word, length, address), accesses_memory(word, length));
    let unknown = Instruction {
        flow,
        has_memory_operand: memory,
        ..Instruction::unknown(address, length as u8)
    };
    // Capstone knows no vector instructions, but their major opcodes tell them.
    let moves_vector = word & 0x5f == 0x07 && !(1..=4).contains(&field(word, 12, 3));
    if length == 4 && (word & 0x7f == 0x57 || moves_vector) {
        let (width, class) = (Width::Scalable, Class::Vector(Width::Scalable));
        return Some(Instruction { mnemonic: "[vector]", extension: "V", width, class, ..unknown });
    }
    let Some((name, _)) = names::of(arch, &bytes[..length]) else { return Some(unknown) };
    let plain = name.strip_prefix("c.").unwrap_or(name);
    let category = Category::of_flow(flow).or(Category::by_rules(RULES, plain));
    let category = category.unwrap_or(Category::Other);
    let is_float = plain.starts_with('f') && category != Category::Fence;
    let extension = match category {
        _ if length == 2 => "C",
        _ if is_float && (plain.contains(".d") || plain.ends_with("ld") || plain == "fsd") => "D",
        _ if is_float => "F",
        Category::Atomic => "A",
        Category::Multiply | Category::Divide => "M",
        _ => "BASE",
    };
    let class = Class::of(category, Width::Scalar, is_float, memory);
    Some(Instruction { mnemonic: name, extension, category, class, ..unknown })
}

pub(crate) fn role(arch: Arch, bytes: &[u8]) -> Option<Role> {
    let (word, length) = word(bytes)?;
    let (target, base) = (field(word, 7, 5), field(word, 15, 5));
    if length == 2 {
        let (kind, source) = (word >> 13, field(word, 2, 5));
        let loads = kind == 2 || kind == 3 && arch == Arch::Riscv64;
        let moves = word >> 12 == 8 && ![0, FRAME].contains(&source);
        return Some(match word & 3 {
            2 if target == STACK && (loads || moves) => Role::LoadsStack,
            2 if accesses_memory(word, length) => Role::UsesStack,
            1 if word >> 12 == 4 => Role::Constant { register: target as u8, value: source },
            _ => Role::None,
        });
    }
    let is_move = word & 0xfff0_707f == 0x13 && ![STACK, FRAME].contains(&base);
    Some(match word & 0x7f {
        _ if word == 0x73 => Role::SystemCall,
        _ if word == 0x1050_0073 => Role::Sleep,
        _ if RESUMES.contains(&word) => Role::Resume,
        0x73 if matches!(word >> 20, SSTATUS | MSTATUS) => status_role(word),
        0x03 | 0x17 | 0x37 | 0x73 if target == STACK => Role::LoadsStack,
        _ if is_move && target == STACK => Role::LoadsStack,
        _ if word & 0xf_f07f == 0x13 => {
            Role::Constant { register: target as u8, value: word >> 20 }
        }
        _ if accesses_memory(word, length) && base == STACK => Role::UsesStack,
        _ => Role::None,
    })
}

pub(crate) fn stack_use(arch: Arch, bytes: &[u8]) -> Option<StackUse> {
    let ((word, length), is_wide) = (word(bytes)?, arch == Arch::Riscv64);
    let bits = |low, width, to: u32| (field(word, low, width) << to) as i32;
    let at = |offset: i32| StackUse { leaves_at: Some(-offset), ..StackUse::default() };
    let moves = |moves| StackUse { moves, ..StackUse::default() };
    let drifts = |drift| StackUse { drift, ..StackUse::default() };
    let (is_target, is_base) = (field(word, 7, 5) == STACK, field(word, 15, 5) == STACK);
    Some(match (length, if length == 2 { word & 0xe003 } else { word & 0x7f }) {
        // c.addi, c.addi16sp and c.add.
        (2, 0x0001) if is_target => moves(bits(2, 5, 0) - bits(12, 1, 5)),
        (2, 0x6001) if is_target => {
            moves(bits(6, 1, 4) + bits(2, 1, 5) + bits(5, 1, 6) + bits(3, 2, 7) - bits(12, 1, 9))
        }
        (2, 0x8002) if is_target && word & 0x1000 != 0 && field(word, 2, 5) != 0 => drifts(1),
        // c.lwsp, c.ldsp, c.swsp and c.sdsp.
        (2, 0x4002) if !is_target => at(bits(4, 3, 2) + bits(12, 1, 5) + bits(2, 2, 6)),
        (2, 0x6002) if !is_target && is_wide => at(bits(5, 2, 3) + bits(12, 1, 5) + bits(2, 3, 6)),
        (2, 0xc002) => at(bits(9, 4, 2) + bits(7, 2, 6)),
        (2, 0xe002) if is_wide => at(bits(10, 3, 3) + bits(7, 3, 6)),
        // addi, add or sub, loads and stores.
        (4, 0x13) if is_target && is_base && field(word, 12, 3) == 0 => moves(word as i32 >> 20),
        (4, 0x33) if is_target && is_base => drifts(1 + field(word, 30, 1) as u8),
        (4, 0x03) if is_base && !is_target => at(word as i32 >> 20),
        (4, 0x23) if is_base => at((word as i32 >> 25 << 5) + bits(7, 5, 0)),
        _ => return None,
    })
}

pub(crate) fn changes(bytes: &[u8]) -> Option<u32> {
    let (word, length) = word(bytes)?;
    match (length, word & 0x7f, word & 0xe003) {
        // Stores and branches have an offset where others have their target.
        (4, 0x23 | 0x63, _) | (2, _, 0xa001 | 0xc001 | 0xe001 | 0xc002 | 0xe002) => Some(0),
        (4, ..) | (2, _, 0x0001 | 0x6001) => Some(1 << field(word, 7, 5)),
        _ => None,
    }
}

fn status_role(word: u32) -> Role {
    let (is_read, source) = (field(word, 7, 5) != 0, field(word, 15, 5));
    let is_immediate = field(word, 14, 1) == 1;
    let concerns_mask = if is_immediate { source & ENABLE_BITS != 0 } else { source != 0 };
    Role::Mask(match field(word, 12, 2) {
        1 if is_immediate => Masking::Set(!concerns_mask),
        1 => Masking::Restore,
        2 | 3 if source == 0 => Masking::Save,
        2 if is_immediate && concerns_mask => Masking::Set(false),
        2 if concerns_mask => Masking::Restore,
        3 if concerns_mask && is_read => Masking::SaveAndSet,
        3 if concerns_mask && is_immediate => Masking::Set(true),
        3 if concerns_mask => Masking::Clear(source as u8, ENABLE_BITS),
        _ => return Role::None,
    })
}
