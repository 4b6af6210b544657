//! Sequences that compilers and linkers emit for x86-64.

use iced_x86::{Code, Decoder, DecoderOptions, Mnemonic, Register};

pub fn plt_slot(bytes: &[u8], address: u64) -> Option<u64> {
    let mut stub = Decoder::with_ip(64, bytes, address, DecoderOptions::NONE).into_iter();
    // Some linkers put `endbr64` and a move of the slot's index before the jump.
    let jump = stub.find(|raw| !matches!(raw.mnemonic(), Mnemonic::Endbr64 | Mnemonic::Mov))?;
    (jump.code() == Code::Jmp_rm64 && jump.is_ip_rel_memory_operand())
        .then(|| jump.ip_rel_memory_address())
}

/// How far the stack pointer lies below the frame pointer once a prologue has run.
///
/// `code` starts at the function. The answer is wrong if the function later moves its stack
/// pointer, as `alloca` does, so check what it leads to.
pub fn frame_pointer_offset(bitness: u32, code: &[u8]) -> Option<u64> {
    let mut function = Decoder::new(bitness, code, DecoderOptions::NONE).into_iter();
    function.find(|raw| {
        raw.mnemonic() == Mnemonic::Mov
            && [raw.op0_register(), raw.op1_register()].map(Register::full_register)
                == [Register::RBP, Register::RSP]
    })?;
    let mut offset = 0u64;
    for raw in function.take_while(|raw| raw.flow_control() == iced_x86::FlowControl::Next) {
        let constant = || raw.try_immediate(1).ok().map(|value| value as i32 as u64);
        let growth = match raw.mnemonic() {
            Mnemonic::Push => (bitness / 8).into(),
            _ if raw.op0_register().full_register() != Register::RSP => 0,
            Mnemonic::Sub => constant()?,
            Mnemonic::Add => constant()?.wrapping_neg(),
            _ => return None,
        };
        offset = offset.wrapping_add(growth);
    }
    Some(offset)
}

/// What an x86-64 function has on its stack, under its return address.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StackFrame {
    /// In bytes.
    pub size: u64,
    /// The DWARF number of each register that it has pushed, with the size just after that.
    pub pushed: Vec<(u16, u64)>,
}

/// The frame once `code`, which starts at the function, has run. There is none if the function keeps a frame
/// pointer, or sets its stack pointer in any way but by a constant. Code after an exit is taken to have the frame
/// of the last branch or call, so check what it leads to.
pub fn stack_frame(code: &[u8]) -> Option<StackFrame> {
    use iced_x86::FlowControl as Flow;
    let (mut frame, mut body) = (StackFrame::default(), StackFrame::default());
    let mut decoder = Decoder::new(64, code, DecoderOptions::NONE);
    for raw in &mut decoder {
        let sets_frame_pointer =
            (raw.op0_register(), raw.op1_register()) == (Register::RBP, Register::RSP);
        let growth = match (raw.code(), raw.flow_control()) {
            // A caller's address is inside its call.
            (Code::INVALID, _) if raw.next_ip() + 15 > code.len() as u64 => break,
            (Code::INVALID | Code::Leaveq, _) => return None,
            _ if sets_frame_pointer => return None,
            (_, Flow::Return | Flow::UnconditionalBranch | Flow::IndirectBranch) => {
                frame = if frame.size < body.size { body.clone() } else { frame };
                0
            }
            (_, Flow::Call | Flow::IndirectCall | Flow::ConditionalBranch) => {
                body = frame.clone();
                0
            }
            _ if raw.op0_register() != Register::RSP => -i64::from(raw.stack_pointer_increment()),
            (Code::Sub_rm64_imm8 | Code::Sub_rm64_imm32, _) => raw.immediate(1) as i64,
            (Code::Add_rm64_imm8 | Code::Add_rm64_imm32, _) => -(raw.immediate(1) as i64),
            _ => return None,
        };
        frame.size = frame.size.checked_add_signed(growth)?;
        let size = frame.size;
        frame.pushed.retain(|&(_, at)| at <= size);
        let number = super::dwarf_number(64, raw.op0_register());
        let is_saved =
            raw.code() == Code::Push_r64 && frame.pushed.iter().all(|pushed| pushed.0 != number);
        frame.pushed.extend(is_saved.then_some((number, size)));
    }
    Some(frame)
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
