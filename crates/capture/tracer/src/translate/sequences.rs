//! Recognises a restartable sequence that no section lists, before a thread enters it.
//!
//! A thread starts one by storing the address of its descriptor in the second word of its `rseq`
//! area. The kernel aborts it only at the original addresses, so a copy would not be atomic.

use iced_x86::{Code, Instruction, OpKind, Register};

use super::Source;

/// What the C library registers, and so must stand before each abort handler.
pub const USUAL_SIGNATURE: u32 = 0x5305_3053;
const DESCRIPTOR_SIZE: u64 = 32;
/// How far from the instruction that arms it a sequence may start, and end.
const REACH: u64 = 4096;
/// How far from there to look for the signature.
const SIGHT: u64 = 512;

/// Whether an instruction is about to start a sequence.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Arming {
    No,
    /// It has the address of what may be a descriptor that has not been filled in.
    NotYet,
    Yes,
}

#[inline(always)]
pub fn arming(source: &mut impl Source, instruction: &Instruction) -> Arming {
    match instruction.code() {
        Code::Mov_rm64_r64 if precedes_signature(source, instruction) => Arming::Yes,
        _ => names_descriptor(source, instruction),
    }
}

fn names_descriptor(source: &impl Source, instruction: &Instruction) -> Arming {
    let address = match instruction.code() {
        Code::Lea_r64_m if instruction.is_ip_rel_memory_operand() => {
            instruction.ip_rel_memory_address()
        }
        // Only a program that is not position-independent has its data at such addresses.
        Code::Mov_r32_imm32 | Code::Mov_rm64_imm32 if instruction.ip() >> 31 == 0 => {
            instruction.immediate(1)
        }
        Code::Mov_r64_imm64 => instruction.immediate64(),
        _ => return Arming::No,
    };
    let mut bytes = [0; DESCRIPTOR_SIZE as usize];
    // Loading leaves the length as it is in the file, which is far quicker to read. It may be set later.
    let length_in_file =
        || source.in_file(instruction.ip(), address.wrapping_add(16)).first_chunk().copied();
    if address < 1 << 16
        || address % DESCRIPTOR_SIZE != 0
        || length_in_file().is_some_and(|length| u64::from_le_bytes(length) >= REACH)
        || source.peek(address, &mut bytes) < bytes.len()
    {
        return Arming::No;
    }
    let [version, start, length, abort] =
        [0, 1, 2, 3].map(|word| u64::from_le_bytes(bytes.as_chunks().0[word]));
    if version as u32 != 0 || length >= REACH {
        Arming::No
    } else if start.abs_diff(instruction.ip()) < REACH
        && length > 0
        && abort.abs_diff(start) >> 31 == 0
    {
        Arming::Yes
    } else {
        Arming::NotYet
    }
}

/// For a descriptor whose address is in no instruction.
fn precedes_signature(source: &mut impl Source, instruction: &Instruction) -> bool {
    if instruction.op0_kind() != OpKind::Memory
        || instruction.memory_base() == Register::RSP
        || (instruction.memory_displacement64() != 8
            && instruction.segment_prefix() != Register::FS)
    {
        return false;
    }
    let (start, mut bytes) = (instruction.next_ip(), [0; SIGHT as usize]);
    let within_page = (start.next_multiple_of(4096) - start).min(SIGHT) as usize;
    let (length, _) = source.fetch(start, &mut bytes[..within_page]);
    // Code that registers the area moves the signature into a register.
    let signatures = [USUAL_SIGNATURE, source.signature()].map(u32::to_le_bytes);
    let is_signature = |at: usize| {
        let is_there = signatures.iter().any(|signature| bytes[at..length].starts_with(signature));
        is_there && at > 0 && bytes[at - 1] & !7 != 0xb8
    };
    memchr::memchr2_iter(signatures[0][0], signatures[1][0], &bytes[..length]).any(is_signature)
}
