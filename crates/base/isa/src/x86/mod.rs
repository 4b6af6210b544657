//! x86, through iced-x86.

mod effect;
mod epilogue;
mod idioms;
pub(crate) mod mnemonics;
pub(crate) mod system;

pub(crate) use effect::effect;
pub use effect::reads_and_writes;
pub use epilogue::{Epilogue, StackSlot, epilogue, halts};
use iced_x86::{
    Decoder, DecoderOptions, FlowControl, Formatter, IntelFormatter, Mnemonic, OpKind, Register,
};
pub use idioms::{StackFrame, frame_pointer_offset, stack_frame};
pub(crate) use idioms::{fixed_rounds, plt_slot};

use crate::{Category, Class, Flow, Instruction, Width};

fn dwarf_number(bitness: u32, register: Register) -> u16 {
    const FIRST_OF_64: [u16; 8] = [0, 2, 1, 3, 7, 6, 4, 5];
    let number = register.number();
    FIRST_OF_64.get(number).copied().filter(|_| bitness == 64).unwrap_or(number as u16)
}

pub(crate) fn decode(bitness: u32, bytes: &[u8], address: u64) -> Option<Instruction> {
    let raw = Decoder::with_ip(bitness, bytes, address, DecoderOptions::NONE).decode();
    if raw.is_invalid() {
        return None;
    }
    let facts = mnemonics::facts(raw.mnemonic());
    let flow = flow(&raw);
    let memory = raw.op_kinds().any(|kind| kind == OpKind::Memory);
    let widest = registers(&raw).map(register_width).max().unwrap_or(Width::Scalar);
    let width = if facts.one_lane { Width::Scalar } else { widest.max(facts.least_width) };
    let float = facts.x87 || (facts.one_lane && widest > Width::Scalar);
    let category = if raw.has_lock_prefix() || (raw.mnemonic() == Mnemonic::Xchg && memory) {
        Category::Atomic
    } else if raw.is_string_instruction() {
        Category::String
    } else {
        Category::of_flow(flow).unwrap_or(facts.category)
    };
    Some(Instruction {
        address,
        length: raw.len() as u8,
        flow,
        mnemonic: &facts.name,
        extension: mnemonics::extension(raw.cpuid_features()),
        category,
        class: Class::of(category, width, float, memory),
        width,
        has_memory_operand: memory && !matches!(raw.mnemonic(), Mnemonic::Lea | Mnemonic::Nop),
        repeats: category == Category::String && (raw.has_rep_prefix() || raw.has_repne_prefix()),
    })
}

pub(crate) fn disassemble(bitness: u32, bytes: &[u8], address: u64) -> String {
    let (mut formatter, mut text) = (IntelFormatter::new(), String::new());
    let options = formatter.options_mut();
    options.set_hex_prefix("0x");
    options.set_hex_suffix("");
    options.set_uppercase_hex(false);
    options.set_branch_leading_zeros(false);
    options.set_show_branch_size(false);
    options.set_space_after_operand_separator(true);
    formatter.format(
        &Decoder::with_ip(bitness, bytes, address, DecoderOptions::NONE).decode(),
        &mut text,
    );
    text
}

fn flow(raw: &iced_x86::Instruction) -> Flow {
    let direct = matches!(
        raw.op0_kind(),
        OpKind::NearBranch16 | OpKind::NearBranch32 | OpKind::NearBranch64
    );
    let target = direct.then(|| raw.near_branch_target());
    match raw.flow_control() {
        FlowControl::UnconditionalBranch | FlowControl::IndirectBranch => Flow::Jump(target),
        FlowControl::ConditionalBranch | FlowControl::XbeginXabortXend => {
            target.map_or(Flow::Next, Flow::Branch)
        }
        // iced also counts `syscall` and its kin as calls; they come straight back.
        FlowControl::Call | FlowControl::IndirectCall if raw.mnemonic() == Mnemonic::Call => {
            Flow::Call(target)
        }
        FlowControl::Return => Flow::Return,
        FlowControl::Exception => Flow::Trap,
        FlowControl::Interrupt if raw.mnemonic() == Mnemonic::Int3 => Flow::Trap,
        _ => Flow::Next,
    }
}

/// The register operands, and the index register, which is a vector in a gather.
fn registers(raw: &iced_x86::Instruction) -> impl Iterator<Item = Register> {
    (0..raw.op_count()).map(|operand| match raw.op_kind(operand) {
        OpKind::Register => raw.op_register(operand),
        OpKind::Memory => raw.memory_index(),
        _ => Register::None,
    })
}

fn register_width(register: Register) -> Width {
    match register {
        _ if register.is_tmm() => Width::Tile,
        _ if register.is_zmm() => Width::Bits512,
        _ if register.is_ymm() => Width::Bits256,
        _ if register.is_xmm() => Width::Bits128,
        _ if register.is_mm() => Width::Bits64,
        _ if register.is_k() => Width::Mask,
        _ => Width::Scalar,
    }
}
