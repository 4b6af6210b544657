//! Decodes machine instructions and says what sort each is.
//!
//! Internal to coreglass; this interface may change in any release.
#![forbid(unsafe_code)]

mod aarch64;
pub mod access;
mod arm;
mod kinds;
mod names;
pub mod predictor;
mod registers;
mod riscv;
pub mod system;
pub mod vocabulary;
mod x86;

use coreglass_model::event::Arch;
pub use kinds::{Category, Class, Width};
pub use registers::{Registers, Roles};
pub use x86::{
    Epilogue, StackFrame, StackSlot, epilogue, frame_pointer_offset, halts, reads_and_writes,
    stack_frame,
};

/// A decoded instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Instruction {
    /// Where it is.
    pub address: u64,
    /// Its length in bytes.
    pub length: u8,
    /// Where execution goes next.
    pub flow: Flow,
    /// Its lower-case name.
    pub mnemonic: &'static str,
    /// The CPU feature that it needs, or `BASE`.
    pub extension: &'static str,
    /// What it does.
    pub category: Category,
    /// Which part of the CPU it exercises.
    pub class: Class,
    /// How much data it works on at once.
    pub width: Width,
    /// It loads or stores through an operand that it names.
    pub has_memory_operand: bool,
    /// It repeats, and an interrupt in the middle reports its own address (x86's `rep`).
    pub repeats: bool,
}

impl Instruction {
    fn unknown(address: u64, length: u8) -> Self {
        Self {
            address,
            length,
            flow: Flow::Next,
            mnemonic: "[unknown]",
            extension: "[unknown]",
            category: Category::Other,
            class: Class::Unknown,
            width: Width::Scalar,
            has_memory_operand: false,
            repeats: false,
        }
    }

    /// The address that follows it.
    pub fn end(&self) -> u64 {
        self.address.wrapping_add(self.length.into())
    }
}

/// Where execution goes after an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// To the next instruction.
    Next,
    /// To the target or to the next instruction.
    Branch(u64),
    /// To the target, which is `None` if it is computed.
    Jump(Option<u64>),
    /// To the target, and later back to the next instruction.
    Call(Option<u64>),
    /// To the caller.
    Return,
    /// Nowhere: it always faults.
    Trap,
}

/// Decodes the first instruction of `bytes`, which are at `address`.
pub fn decode(arch: Arch, bytes: &[u8], address: u64) -> Option<Instruction> {
    match arch {
        Arch::X86_64 => x86::decode(64, bytes, address),
        Arch::X86 => x86::decode(32, bytes, address),
        Arch::Aarch64 => aarch64::decode(bytes, address),
        Arch::Arm | Arch::Thumb => arm::decode(arch, bytes, address),
        Arch::Riscv32 | Arch::Riscv64 => riscv::decode(arch, bytes, address),
        Arch::Counted => bytes.first().map(|_| Instruction::unknown(address, 1)),
        Arch::Other => None,
    }
}

/// The first instruction of `bytes` in assembly language.
pub fn disassemble(arch: Arch, bytes: &[u8], address: u64) -> Option<String> {
    match arch {
        Arch::X86_64 => Some(x86::disassemble(64, bytes, address)),
        Arch::X86 => Some(x86::disassemble(32, bytes, address)),
        Arch::Aarch64 => aarch64::disassemble(bytes, address),
        Arch::Counted | Arch::Other => None,
        _ => names::disassemble(arch, bytes, address),
    }
}

/// The `width` bits of `word` that start at bit `low`.
fn field(word: u32, low: u32, width: u32) -> u32 {
    (word >> low) & ((1 << width) - 1)
}

fn signed_field(word: u32, low: u32, width: u32) -> i64 {
    i64::from((word << (32 - low - width)) as i32 >> (32 - width))
}

/// Decodes all of `bytes` in order, stepping over whatever is not an instruction.
pub fn decode_all(arch: Arch, bytes: &[u8], start: u64) -> impl Iterator<Item = Instruction> {
    let step = if arch == Arch::Aarch64 { 4 } else { 1 };
    let mut offset = 0;
    std::iter::from_fn(move || {
        while offset < bytes.len() {
            let decoded = decode(arch, &bytes[offset..], start.wrapping_add(offset as u64));
            offset += decoded.map_or(step, |instruction| instruction.length.into());
            if decoded.is_some() {
                return decoded;
            }
        }
        None
    })
}

/// The usual instruction for a call, a return or a computed jump, to stand for one that is known
/// to have run although its address is not.
pub fn typical(arch: Arch, flow: Flow) -> Option<Instruction> {
    let bytes: &[u8] = match (arch, flow) {
        (Arch::Aarch64, Flow::Call(_)) => b"\0\0\0\x94",
        (Arch::Aarch64, Flow::Return) => b"\xc0\x03\x5f\xd6",
        (Arch::Aarch64, Flow::Jump(_)) => b"\0\0\x1f\xd6",
        (_, Flow::Call(_)) => b"\xe8\0\0\0\0",
        (_, Flow::Return) => b"\xc3",
        (_, Flow::Jump(_)) => b"\xff\xe0",
        _ => return None,
    };
    decode(arch, bytes, 0)
}

/// The earliest offset from which `bytes` decode cleanly up to their very end.
///
/// x86 cannot be decoded backwards, but a forward decode falls into step within a few
/// instructions. This finds the instructions before a known one when no function start is known.
pub fn earliest_start(arch: Arch, bytes: &[u8]) -> usize {
    let mut reaches_end = vec![false; bytes.len() + 1];
    reaches_end[bytes.len()] = true;
    for offset in (0..bytes.len()).rev() {
        let aligned = arch != Arch::Aarch64 || (bytes.len() - offset).is_multiple_of(4);
        reaches_end[offset] = aligned
            && decode(arch, &bytes[offset..], 0)
                .is_some_and(|instruction| reaches_end[offset + usize::from(instruction.length)]);
    }
    reaches_end.iter().position(|&reaches| reaches).unwrap_or(bytes.len())
}

/// The call that `bytes` can end in, as those before a return address must; `end` is that address.
pub fn call_before(arch: Arch, bytes: &[u8], end: u64) -> Option<Instruction> {
    (0..bytes.len()).find_map(|offset| {
        let address = end.wrapping_sub((bytes.len() - offset) as u64);
        decode(arch, &bytes[offset..], address).filter(|instruction| {
            matches!(instruction.flow, Flow::Call(_)) && instruction.end() == end
        })
    })
}

/// The rounds that the `rep` instruction at `address` makes, if the straight-line code before it in
/// `bytes`, which are at `start`, sets its count to a constant.
pub fn fixed_rounds(arch: Arch, bytes: &[u8], start: u64, address: u64) -> Option<u64> {
    x86::fixed_rounds(if arch == Arch::X86 { 32 } else { 64 }, bytes, start, address)
}

/// The address of the table slot that the PLT stub in `bytes` jumps through.
pub fn plt_slot(arch: Arch, bytes: &[u8], address: u64) -> Option<u64> {
    match arch {
        Arch::X86_64 => x86::plt_slot(bytes, address),
        Arch::Aarch64 => aarch64::plt_slot(bytes, address),
        _ => None,
    }
}
