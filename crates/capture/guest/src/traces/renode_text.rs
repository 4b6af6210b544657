//! Renode's execution trace as text.

use std::io::{self, BufRead};
use std::sync::Arc;

use coreglass_symbols::elf::Binary;

use super::assembler::Assembler;
use super::lines::{self, hex, units};
use super::renode_binary::put_in_order;
use super::{Reading, Summary, Write, program_of};

pub enum Line {
    /// An address, and any opcode as one number with its count of bytes.
    Instruction(u64, Option<(u64, usize)>),
    /// Whether it stores, and where.
    Access(bool, u64),
}

pub fn parse(line: &str) -> Option<Line> {
    if let Some((kind, rest)) = line.split_once(" with address ") {
        let address = hex(rest.split([',', ' ']).next()?)?;
        return kind.starts_with("Memory").then(|| Line::Access(kind.ends_with("Write"), address));
    }
    let (address, rest) =
        line.split_once(':').map_or((line, None), |(head, rest)| (head, Some(rest)));
    let address = hex(address.trim_end())
        .filter(|_| address.starts_with("0x") || address.starts_with("0X"))?;
    let join = |(high, size): (u64, usize), (low, more): (u64, usize)| {
        (high.wrapping_shl(more as u32 * 8) | low, size + more)
    };
    let opcode = rest.map(|rest| units(rest).reduce(join));
    // Longer opcodes, as x86 has, are taken from the ELF file.
    (opcode != Some(None)).then(|| {
        Line::Instruction(address, opcode.flatten().filter(|opcode| matches!(opcode.1, 2 | 4)))
    })
}

fn take(assembler: &mut Assembler, line: Option<Line>) -> io::Result<()> {
    match line {
        Some(Line::Instruction(address, Some((number, size)))) => {
            let opcode = &mut number.to_le_bytes()[..size];
            put_in_order(assembler.arch_at(address).or(Some(assembler.program.arch())), opcode);
            assembler.instruction(address, Some(opcode))?;
        }
        Some(Line::Instruction(address, None)) => assembler.instruction(address, None)?,
        Some(Line::Access(stores, address)) => assembler.access(stores, address),
        None => {}
    }
    Ok(())
}

pub fn read(input: &mut impl BufRead, binaries: &[Arc<Binary>], write: Write) -> Reading {
    let mut assembler = Assembler::new(program_of(None, binaries)?)?;
    let (rest, is_cut) = lines::for_each(input, &mut |line| {
        take(&mut assembler, parse(line))?;
        assembler.pass_on(write)
    })?;
    // A last line with no end may be whole, or have lost digits.
    let last = match parse(&rest) {
        Some(Line::Instruction(address, _)) => {
            assembler.expects(address).then_some(Line::Instruction(address, None))
        }
        other => other.filter(|_| rest.contains(',')),
    };
    let is_cut = is_cut || last.is_none() && (rest.starts_with('0') || rest.starts_with("Mem"));
    take(&mut assembler, last)?;
    Ok((assembler, Summary { is_cut, ..Summary::default() }))
}
