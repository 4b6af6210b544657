//! Renode's binary execution trace, versions 4 and 5.

use std::io::{self, BufRead};
use std::sync::Arc;

use coreglass_model::event::Arch;
use coreglass_symbols::elf::Binary;

use super::assembler::Assembler;
use super::{Reading, Summary, Write, is_cut, needs_elf, program_of, refusal};

pub const MAGIC: &[u8] = b"ReTrace";

struct Header {
    address_size: usize,
    has_opcodes: bool,
    /// What each mode of a CPU that has several stands for.
    modes: Vec<Option<Arch>>,
}

fn number(input: &mut impl BufRead, size: usize) -> io::Result<u64> {
    let mut bytes = [0; 8];
    input.read_exact(&mut bytes[..size])?;
    Ok(u64::from_le_bytes(bytes))
}

fn counted<'a>(input: &mut impl BufRead, room: &'a mut [u8; 256]) -> io::Result<&'a mut [u8]> {
    let bytes = &mut room[..number(input, 1)? as usize];
    input.read_exact(bytes)?;
    Ok(bytes)
}

/// From LLVM's name for it, which the model's name follows.
fn arch_of(input: &mut impl BufRead) -> io::Result<Arch> {
    let name = String::from_utf8_lossy(counted(input, &mut [0; 256])?).into_owned();
    let starts = [
        ("thumb", Arch::Thumb),
        ("arm64", Arch::Aarch64),
        ("aarch64", Arch::Aarch64),
        ("arm", Arch::Arm),
        ("riscv32", Arch::Riscv32),
        ("riscv64", Arch::Riscv64),
        ("x86_64", Arch::X86_64),
        ("x86", Arch::X86),
        ("i386", Arch::X86),
    ];
    let found = starts.into_iter().find(|(start, _)| name.starts_with(start));
    found
        .map(|known| known.1)
        .ok_or_else(|| refusal(format!("it is a trace of {name}; guests are Arm, RISC-V or x86")))
}

fn header(input: &mut impl BufRead) -> io::Result<Header> {
    number(input, MAGIC.len())?;
    let version = number(input, 1)?;
    if !matches!(version, 4 | 5) {
        return Err(refusal(format!(
            "it is version {version} of Renode's trace format, and only 4 and 5 are read; trace as text instead"
        )));
    }
    let (address_size, has_opcodes) = (number(input, 1)? as usize, number(input, 1)? != 0);
    if !(1..=8).contains(&address_size) {
        return Err(refusal(
            "it is a Renode trace with no addresses; trace with PC or PCAndOpcode",
        ));
    }
    let count = if has_opcodes { number(input, 1)? } else { 0 };
    let modes = match version {
        _ if !has_opcodes => Vec::new(),
        5 => (0..count).map(|_| arch_of(input).map(Some)).collect::<Result<_, _>>()?,
        _ => match (arch_of(input)?, count) {
            (Arch::Aarch64, 1..) => {
                vec![Some(Arch::Aarch64), None, Some(Arch::Arm), Some(Arch::Thumb)]
            }
            (first, 1..) => vec![Some(first), Some(Arch::Thumb)],
            (only, 0) => vec![Some(only)],
        },
    };
    Ok(Header { address_size, has_opcodes, modes })
}

/// Renode has a wide Thumb instruction as one number, with its first half on top.
pub fn put_in_order(arch: Option<Arch>, opcode: &mut [u8]) {
    if arch == Some(Arch::Thumb) && opcode.len() == 4 {
        opcode.rotate_left(2);
    }
}

fn extras(input: &mut impl BufRead, assembler: &mut Assembler) -> io::Result<()> {
    let mut room = [0; 256];
    loop {
        let skipped = match number(input, 1)? {
            0 => return Ok(()),
            1 => {
                let (kind, address) = (number(input, 1)?, number(input, 8)?);
                if kind < 4 {
                    assembler.access(kind % 2 == 1, address);
                }
                16
            }
            2 => 16,
            // After a flag: the width, the operation and four values.
            3 => 1 + if number(input, 2)? >> 8 == 2 { 16 } else { 32 },
            4 => {
                for _ in 0..number(input, 2)? >> 8 {
                    let is_stack = counted(input, &mut room)?.eq_ignore_ascii_case(b"sp");
                    let value = counted(input, &mut room)?.iter().take(8).rev();
                    let value = value.fold(0, |value, &byte| value << 8 | u64::from(byte));
                    if is_stack {
                        assembler.stack(value);
                    }
                }
                0
            }
            _ => return Err(io::ErrorKind::InvalidData.into()),
        };
        input.read_exact(&mut room[..skipped])?;
    }
}

fn instructions(
    input: &mut impl BufRead,
    header: &Header,
    assembler: &mut Assembler,
    write: Write,
) -> io::Result<()> {
    let (mut left_in_mode, mut room) = (0, [0; 256]);
    while !input.fill_buf()?.is_empty() {
        if header.modes.len() > 1 && left_in_mode == 0 {
            assembler.arch = header.modes.get(number(input, 1)? as usize).copied().flatten();
            left_in_mode = number(input, 8)?;
            continue;
        }
        left_in_mode = left_in_mode.saturating_sub(1);
        let address = number(input, header.address_size)?;
        let opcode = if header.has_opcodes { counted(input, &mut room)? } else { &mut [] };
        if opcode.len() > 15 {
            return Err(io::ErrorKind::InvalidData.into());
        }
        put_in_order(assembler.arch, opcode);
        assembler.instruction(address, Some(&*opcode).filter(|bytes| !bytes.is_empty()))?;
        extras(input, assembler)?;
        assembler.pass_on(write)?;
    }
    Ok(())
}

pub fn read(input: &mut impl BufRead, binaries: &[Arc<Binary>], write: Write) -> Reading {
    let header = header(input).map_err(|error| match is_cut(&error) {
        true => refusal("it is a Renode trace that is cut short within its header"),
        false => error,
    })?;
    if !header.has_opcodes && binaries.is_empty() {
        return Err(needs_elf());
    }
    let arch = header.modes.first().copied().flatten();
    let mut assembler = Assembler::new(program_of(arch, binaries)?)?;
    assembler.arch = arch;
    let is_cut = match instructions(input, &header, &mut assembler, write) {
        Err(error) if !is_cut(&error) => return Err(error),
        other => other.is_err(),
    };
    Ok((assembler, Summary { is_cut, ..Summary::default() }))
}
