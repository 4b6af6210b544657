//! Rewrites the operands that would mean something else at another address.

use std::cell::RefCell;

use iced_x86::{
    Decoder, DecoderOptions, Instruction, InstructionInfoFactory, InstructionInfoOptions,
};

use crate::registers::Register;

/// The number of a general register of any width.
pub fn number(register: iced_x86::Register) -> Option<Register> {
    register.is_gpr().then(|| Register(register.full_register().number() as u8))
}

/// An instruction with a RIP-relative operand, made to work anywhere.
pub enum Relocated {
    /// It has an absolute address instead.
    Absolute(Vec<u8>),
    /// It needs the operand's address in a register that it does not otherwise use.
    Based(Vec<u8>, Register),
}

fn decode(bytes: &[u8]) -> Instruction {
    Decoder::new(64, bytes, DecoderOptions::NONE).decode()
}

/// Changes only the ModRM byte and what follows, which is the same for every encoding. Prefixes
/// may extend the register numbers in it, so the result is decoded to see what it says.
pub fn relocate(instruction: &Instruction, bytes: &[u8]) -> Option<Relocated> {
    let mut decoder = Decoder::new(64, bytes, DecoderOptions::NONE);
    let decoded = decoder.decode();
    let displacement = decoder.get_constant_offsets(&decoded).displacement_offset();
    let (head, tail) = (&bytes[..displacement - 1], &bytes[displacement + 4..]);
    let middle = bytes[displacement - 1] & 0x38;
    let none = iced_x86::Register::None;
    if let Ok(address) = i32::try_from(instruction.ip_rel_memory_address()) {
        let absolute = [head, &[middle | 4, 0x25], &address.to_le_bytes(), tail].concat();
        let check = decode(&absolute);
        if !check.is_invalid() && check.memory_base() == none && check.memory_index() == none {
            return Some(Relocated::Absolute(absolute));
        }
    }
    thread_local!(static FACTORY: RefCell<InstructionInfoFactory> = RefCell::new(InstructionInfoFactory::new()));
    let used = FACTORY.with_borrow_mut(|factory| {
        let info = factory.info_options(instruction, InstructionInfoOptions::NO_MEMORY_USAGE);
        info.used_registers()
            .iter()
            .filter_map(|used| number(used.register()))
            .fold(0u16, |all, used| all | 1 << used.0)
    });
    [6, 7, 3, 1, 2, 0, 5].into_iter().find_map(|base| {
        let based = [head, &[0x80 | middle | base, 0, 0, 0, 0], tail].concat();
        let register = number(decode(&based).memory_base())?;
        (used >> register.0 & 1 == 0).then_some(Relocated::Based(based, register))
    })
}

/// `mov rax, OPERAND`, for the operand of a computed jump or call.
pub fn load_target(instruction: &Instruction, bytes: &[u8]) -> Vec<u8> {
    const FS: u8 = 0x64;
    const NARROW_ADDRESS: u8 = 0x67;
    // No prefix looks like the opcode.
    let opcode = bytes.iter().position(|&byte| byte == 0xff).unwrap_or(0);
    let (prefixes, operand) = (&bytes[..opcode], &bytes[opcode + 1..]);
    let mut load = Vec::new();
    load.extend((instruction.segment_prefix() == iced_x86::Register::FS).then_some(FS));
    if instruction.is_ip_rel_memory_operand() {
        load.extend([0x48, 0xa1]);
        load.extend(instruction.ip_rel_memory_address().to_le_bytes());
    } else {
        let extensions =
            prefixes.last().filter(|&&rex| rex & 0xf0 == 0x40).map_or(0, |rex| rex & 3);
        load.extend(prefixes.contains(&NARROW_ADDRESS).then_some(NARROW_ADDRESS));
        load.extend([0x48 | extensions, 0x8b, operand[0] & !0x38]);
        load.extend(&operand[1..]);
    }
    load
}
