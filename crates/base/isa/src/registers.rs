//! A thread's general registers, by their DWARF numbers.

use coreglass_model::event::Arch;

const COUNT: usize = 32;

/// The instruction pointer, and those general registers whose values are known.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Registers {
    /// Whose registers they are: x86-64, 32-bit x86 or AArch64.
    pub arch: Arch,
    /// The next instruction to run.
    pub instruction: u64,
    values: [u64; COUNT],
    known: u32,
}

/// DWARF numbers of the registers that unwinding treats specially.
pub struct Roles {
    /// The stack pointer.
    pub stack_pointer: u16,
    /// The frame pointer.
    pub frame_pointer: u16,
    /// On x86 this is no real register, and stands for the instruction pointer.
    pub return_address: u16,
    /// The bytes of an address.
    pub word: u64,
}

impl Roles {
    /// Those of an architecture.
    pub const fn of(arch: Arch) -> Self {
        match arch {
            Arch::Aarch64 => {
                Self { stack_pointer: 31, frame_pointer: 29, return_address: 30, word: 8 }
            }
            Arch::X86 => Self { stack_pointer: 4, frame_pointer: 5, return_address: 8, word: 4 },
            _ => Self { stack_pointer: 7, frame_pointer: 6, return_address: 16, word: 8 },
        }
    }
}

impl Registers {
    /// The least that unwinding can start from.
    pub fn new(arch: Arch, instruction: u64, stack_pointer: u64) -> Self {
        let mut registers = Self { arch, instruction, values: [0; COUNT], known: 0 };
        registers.set(Roles::of(arch).stack_pointer, Some(stack_pointer));
        registers
    }

    /// The `sample_regs_user` mask that asks perf for all general registers.
    pub fn perf_mask(arch: Arch) -> u64 {
        match arch {
            Arch::X86_64 => 0xff_01ff,
            Arch::Aarch64 => (1 << 33) - 1,
            _ => 0,
        }
    }

    /// From a perf sample, which has one value for each bit of `mask`.
    pub fn from_perf(arch: Arch, mask: u64, values: impl Iterator<Item = u64>) -> Option<Self> {
        // In perf's order: ax bx cx dx si di bp sp.
        const X86_FIRST_EIGHT: [u16; 8] = [0, 3, 2, 1, 4, 5, 6, 7];
        const I386: [u16; 8] = [0, 3, 1, 2, 6, 7, 5, 4];
        let mut registers = Self { arch, instruction: 0, values: [0; COUNT], known: 0 };
        for (bit, value) in (0..64u16).filter(|bit| mask >> bit & 1 == 1).zip(values) {
            match (arch, bit) {
                (Arch::X86_64 | Arch::X86, 8) | (Arch::Aarch64, 32) => {
                    registers.instruction = value
                }
                (Arch::X86_64, 0..8) => {
                    registers.set(X86_FIRST_EIGHT[usize::from(bit)], Some(value))
                }
                (Arch::X86, 0..8) => {
                    registers.set(I386[usize::from(bit)], Some(value & 0xffff_ffff))
                }
                (Arch::X86_64, 16..24) => registers.set(bit - 8, Some(value)),
                (Arch::Aarch64, 0..32) => registers.set(bit, Some(value)),
                _ => {}
            }
        }
        registers.stack_pointer().is_some().then_some(registers)
    }

    /// From the words of the kernel's `user_regs_struct`.
    pub fn from_ptrace(arch: Arch, words: &[u64]) -> Option<Self> {
        // Where each register is in that struct, in perf's order.
        const X86_WORDS: [usize; 17] = [10, 5, 11, 12, 13, 14, 4, 19, 16, 9, 8, 7, 6, 3, 2, 1, 0];
        let mask = Self::perf_mask(arch);
        match arch {
            Arch::X86_64 => Self::from_perf(
                arch,
                mask,
                X86_WORDS.iter().map_while(|&at| words.get(at).copied()),
            ),
            _ => Self::from_perf(arch, mask, words.iter().copied()),
        }
    }

    /// The stack pointer.
    pub fn stack_pointer(&self) -> Option<u64> {
        self.get(Roles::of(self.arch).stack_pointer)
    }

    /// The frame pointer.
    pub fn frame_pointer(&self) -> Option<u64> {
        self.get(Roles::of(self.arch).frame_pointer)
    }

    /// A register, if its value is known.
    pub fn get(&self, number: u16) -> Option<u64> {
        if self.arch != Arch::Aarch64 && number == Roles::of(self.arch).return_address {
            return Some(self.instruction);
        }
        let value = self.values.get(usize::from(number))?;
        (self.known >> number & 1 == 1).then_some(*value)
    }

    /// Changes a register, or makes it unknown.
    pub fn set(&mut self, number: u16, value: Option<u64>) {
        if let Some(slot) = self.values.get_mut(usize::from(number)) {
            *slot = value.unwrap_or(0);
            self.known = self.known & !(1 << number) | u32::from(value.is_some()) << number;
        }
    }
}
