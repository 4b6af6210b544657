//! What an instruction means to an operating system: traps, stacks, sleep and interrupt masks.

use coreglass_model::event::Arch;

use crate::{aarch64, arm, riscv, x86};

/// An instruction's part in running an operating system.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    /// It has none.
    #[default]
    None,
    /// It asks the kernel for something.
    SystemCall,
    /// It returns from an exception. A Cortex-M does so by any ordinary return.
    Resume,
    /// It waits for an interrupt.
    Sleep,
    /// It gives a stack pointer a value that may be another stack's.
    LoadsStack,
    /// It loads or stores relative to the stack pointer.
    UsesStack,
    /// It changes or reads the interrupt mask.
    Mask(Masking),
    /// The same for a priority below which interrupts wait, which holds beside the mask.
    Threshold(Masking),
    /// It gives a register a constant, which may be written to the mask next.
    Constant {
        /// The register's number.
        register: u8,
        /// Its value.
        value: u32,
    },
    /// It makes this many of the instructions after it conditional.
    IfThen(u8),
}

/// What is done with the interrupt mask.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Masking {
    /// Interrupts are masked, or with `false` allowed.
    Set(bool),
    /// Its state is read, to be restored later.
    Save,
    /// Both, in one instruction.
    SaveAndSet,
    /// It takes a register's value. Unless that is a constant, it is a saved state.
    Write(u8),
    /// It loses a register's bits, which masks interrupts if any of these is among them.
    Clear(u8, u32),
    /// It takes a saved state.
    Restore,
}

/// The role of the instruction that is all of `bytes`.
pub fn role(arch: Arch, bytes: &[u8]) -> Role {
    let role = match arch {
        Arch::X86_64 => Some(x86::system::role(64, bytes)),
        Arch::X86 => Some(x86::system::role(32, bytes)),
        Arch::Aarch64 => aarch64::system::role(bytes),
        Arch::Arm | Arch::Thumb => arm::role(arch, bytes),
        Arch::Riscv32 | Arch::Riscv64 => riscv::role(arch, bytes),
        Arch::Counted | Arch::Other => None,
    };
    role.unwrap_or_default()
}

/// A bit for each register that the instruction may change. It knows only what comes between a constant
/// and its use as a mask, and for anything else has every bit.
pub fn changed_registers(arch: Arch, bytes: &[u8]) -> u32 {
    let changed = match (arch, role(arch, bytes)) {
        (_, Role::Constant { register, .. }) => Some(1 << register),
        (Arch::Thumb, _) => arm::thumb_changes(bytes),
        (Arch::Riscv32 | Arch::Riscv64, _) => riscv::changes(bytes),
        _ => None,
    };
    changed.unwrap_or(u32::MAX)
}

/// What decides where the stack pointer is, and how large a frame the CPU saves under it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StackUse {
    /// What is added to the stack pointer.
    pub moves: i32,
    /// 2 if a register is subtracted from the pointer. 1 if one is added, as a large frame is made or left.
    pub drift: u8,
    /// For an access through the pointer: where the pointer is afterwards, from the first address that was accessed.
    pub leaves_at: Option<i32>,
    /// It is a floating-point instruction.
    pub uses_float: bool,
}

/// That of the instruction that is all of `bytes`. It is known only for Thumb and RISC-V.
pub fn stack_use(arch: Arch, bytes: &[u8]) -> StackUse {
    let known = match arch {
        Arch::Thumb => arm::thumb_stack_use(bytes),
        Arch::Riscv32 | Arch::Riscv64 => riscv::stack_use(arch, bytes),
        _ => None,
    };
    known.unwrap_or_default()
}

/// Whether a call, a return or a computed jump has a condition of its own.
pub fn is_conditional(arch: Arch, bytes: &[u8]) -> bool {
    arch == Arch::Arm && bytes.get(3).is_some_and(|&top| top < 0xe0)
}
