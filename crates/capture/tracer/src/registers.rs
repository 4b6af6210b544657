//! x86-64's general registers, by name.

use std::ops::{Index, IndexMut};

use coreglass_linux::ptrace::{RawRegisters, is_restart};

/// A general register, by its number in machine code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Register(pub u8);

impl Register {
    /// Its bit in a set of registers.
    pub(crate) const fn bit(self) -> u16 {
        1 << self.0
    }
}

pub const RAX: Register = Register(0);
pub const RCX: Register = Register(1);
pub const RDX: Register = Register(2);
pub const RBX: Register = Register(3);
pub const RSP: Register = Register(4);
pub const RSI: Register = Register(6);
pub const RDI: Register = Register(7);
pub const R8: Register = Register(8);
pub const R9: Register = Register(9);
pub const R10: Register = Register(10);
pub const R11: Register = Register(11);
pub const R14: Register = Register(14);
/// Those that hold a system call's arguments.
pub const ARGUMENTS: [Register; 6] = [RDI, RSI, RDX, R10, R8, R9];

pub const TRAP_FLAG: u64 = 1 << 8;
pub const ALIGNMENT_CHECK: u64 = 1 << 18;

pub const SYSCALL: [u8; 2] = [0x0f, 0x05];
/// The length of `syscall`, by which the kernel steps back to repeat one.
pub const SYSCALL_LENGTH: u64 = 2;

/// Where each register is in `user_regs_struct`.
const PLACES: [usize; 16] = [10, 11, 12, 5, 19, 4, 13, 14, 9, 8, 7, 6, 3, 2, 1, 0];
const CALL_NUMBER: usize = 15;
const RIP: usize = 16;
const FLAGS: usize = 18;
const FS_BASE: usize = 21;
const GS_BASE: usize = 22;

/// A stopped thread's registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Registers(pub RawRegisters);

impl Index<Register> for Registers {
    type Output = u64;

    fn index(&self, register: Register) -> &u64 {
        &self.0.0[PLACES[usize::from(register.0)]]
    }
}

impl IndexMut<Register> for Registers {
    fn index_mut(&mut self, register: Register) -> &mut u64 {
        &mut self.0.0[PLACES[usize::from(register.0)]]
    }
}

impl Registers {
    /// The address of the next instruction.
    pub fn rip(&self) -> u64 {
        self.0.0[RIP]
    }

    /// Moves the thread.
    pub fn set_rip(&mut self, address: u64) {
        self.0.0[RIP] = address;
    }

    /// RFLAGS.
    pub fn flags(&self) -> u64 {
        self.0.0[FLAGS]
    }

    pub(crate) fn set_flags(&mut self, flags: u64) {
        self.0.0[FLAGS] = flags;
    }

    /// The thread pointer.
    pub fn fs_base(&self) -> u64 {
        self.0.0[FS_BASE]
    }

    pub(crate) fn gs_base(&self) -> u64 {
        self.0.0[GS_BASE]
    }

    pub(crate) fn set_gs_base(&mut self, base: u64) {
        self.0.0[GS_BASE] = base;
    }

    /// The number of the system call that the thread is in, or has just left.
    pub(crate) fn call_number(&self) -> Option<i64> {
        Some(self.0.0[CALL_NUMBER] as i64).filter(|&number| number >= 0)
    }

    /// Keeps the kernel from treating RAX as a system call's result.
    pub fn forget_call(&mut self) {
        self.0.forget_call();
    }

    /// Whether the kernel will step back and repeat the call, unless a handler runs first.
    pub(crate) fn restarts(&self) -> bool {
        self.call_number().is_some() && is_restart(self[RAX] as i64)
    }

    /// Does for the kernel what [`Self::restarts`] tells of.
    pub(crate) fn step_back(&mut self) {
        self[RAX] = self.0.0[CALL_NUMBER];
        self.set_rip(self.rip().wrapping_sub(SYSCALL_LENGTH));
        self.forget_call();
    }
}
