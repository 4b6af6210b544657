//! The roles of x86 instructions in an operating system.

use iced_x86::{Decoder, DecoderOptions, Mnemonic as M, OpKind, Register as R};

use crate::system::{Masking, Role};

pub(crate) fn role(bitness: u32, bytes: &[u8]) -> Role {
    let raw = Decoder::new(bitness, bytes, DecoderOptions::NONE).decode();
    let is_stack = |register| matches!(register, R::RSP | R::ESP);
    let writes_stack = raw.op0_kind() == OpKind::Register && is_stack(raw.op0_register());
    match raw.mnemonic() {
        M::Syscall | M::Sysenter | M::Int => Role::SystemCall,
        M::Iret | M::Iretd | M::Iretq | M::Sysret | M::Sysretq | M::Sysexit | M::Sysexitq => {
            Role::Resume
        }
        M::Hlt | M::Mwait => Role::Sleep,
        M::Cli => Role::Mask(Masking::Set(true)),
        M::Sti => Role::Mask(Masking::Set(false)),
        M::Pushfd | M::Pushfq => Role::Mask(Masking::Save),
        M::Popfd | M::Popfq => Role::Mask(Masking::Restore),
        M::Mov | M::Pop | M::Xchg
            if writes_stack && !matches!(raw.op1_register(), R::RBP | R::EBP) =>
        {
            Role::LoadsStack
        }
        _ if raw.is_stack_instruction() || is_stack(raw.memory_base()) => Role::UsesStack,
        _ => Role::None,
    }
}
