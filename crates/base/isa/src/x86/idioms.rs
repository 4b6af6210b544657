//! Sequences that compilers and linkers emit for x86-64.

use iced_x86::{Code, Decoder, DecoderOptions, Mnemonic, Register};

pub fn plt_slot(bytes: &[u8], address: u64) -> Option<u64> {
    let mut stub = Decoder::with_ip(64, bytes, address, DecoderOptions::NONE).into_iter();
    // Some linkers put `endbr64` and a move of the slot's index before the jump.
    let jump = stub.find(|raw| !matches!(raw.mnemonic(), Mnemonic::Endbr64 | Mnemonic::Mov))?;
    (jump.code() == Code::Jmp_rm64 && jump.is_ip_rel_memory_operand())
        .then(|| jump.ip_rel_memory_address())
}

/// How far the stack pointer lies below the frame pointer once an x86-64 prologue has run.
///
/// `code` starts at the function. The answer is wrong if the function later moves its stack
/// pointer, as `alloca` does, so check what it leads to.
pub fn frame_pointer_offset(code: &[u8]) -> Option<u64> {
    let mut function = Decoder::new(64, code, DecoderOptions::NONE).into_iter();
    function.find(|raw| {
        raw.mnemonic() == Mnemonic::Mov
            && (raw.op0_register(), raw.op1_register()) == (Register::RBP, Register::RSP)
    })?;
    let mut offset = 0u64;
    for raw in function.take_while(|raw| raw.flow_control() == iced_x86::FlowControl::Next) {
        let growth = match raw.code() {
            Code::Push_r64 => 8,
            _ if raw.op0_register() != Register::RSP => 0,
            Code::Sub_rm64_imm8 | Code::Sub_rm64_imm32 => raw.immediate(1),
            Code::Add_rm64_imm8 | Code::Add_rm64_imm32 => raw.immediate(1).wrapping_neg(),
            _ => return None,
        };
        offset = offset.wrapping_add(growth);
    }
    Some(offset)
}

/// See [`crate::fixed_rounds`].
pub(crate) fn fixed_rounds(bitness: u32, bytes: &[u8], start: u64, address: u64) -> Option<u64> {
    use iced_x86::{Code, InstructionInfoFactory};
    let (mut count, mut factory) = (None, InstructionInfoFactory::new());
    for instruction in Decoder::with_ip(bitness, bytes, start, DecoderOptions::NONE) {
        if instruction.ip() == address {
            // One that compares stops at the first match or difference.
            return count.filter(|_| instruction.rflags_modified() == 0);
        }
        let mut used = factory.info(&instruction).used_registers().iter();
        if used.any(|used| {
            used.register().full_register() == Register::RCX
                && super::reads_and_writes(used.access()).1
        }) {
            let is_constant = matches!(
                instruction.code(),
                Code::Mov_r32_imm32 | Code::Mov_r64_imm64 | Code::Mov_rm64_imm32
            );
            count = is_constant.then(|| instruction.immediate(1));
        }
    }
    None
}
