//! Spike's log of instructions, its log of commits, or both at once.

use std::io::{self, BufRead};
use std::sync::Arc;

use coreglass_model::event::Arch;
use coreglass_model::steps::MAX_CPUS;
use coreglass_symbols::elf::Binary;

use super::assembler::Assembler;
use super::lines::{self, hex};
use super::{Reading, Summary, Write, program_of, refusal};

pub struct Line<'a> {
    core: u32,
    arch: Arch,
    address: u64,
    opcode: u32,
    /// What a commit has written and accessed.
    effects: Option<&'a str>,
}

pub fn parse(line: &str) -> Option<Line<'_>> {
    let (core, rest) = line.rsplit_once("core ")?.1.split_once(':')?;
    let (before, rest) = rest.split_once('(')?;
    let (opcode, rest) = rest.split_once(')')?;
    let (address, is_commit) = match Vec::from_iter(before.split_whitespace())[..] {
        [address] => (address, false),
        [privilege, address] if privilege.len() == 1 => (address, true),
        _ => return None,
    };
    Some(Line {
        core: core.trim().parse().ok().filter(|&core| core < MAX_CPUS)?,
        arch: if address.len() > "0x00000000".len() { Arch::Riscv64 } else { Arch::Riscv32 },
        address: hex(address)?,
        opcode: hex(opcode)? as u32,
        effects: is_commit.then_some(rest),
    })
}

struct Reader {
    assembler: Assembler,
    /// It lists each instruction before it runs, so that a commit only repeats that.
    is_listed: bool,
}

impl Reader {
    fn take(&mut self, Line { core, address, opcode, effects, .. }: Line) -> io::Result<()> {
        self.is_listed |= effects.is_none();
        self.assembler.turn_to(core)?;
        if effects.is_none() || !self.is_listed {
            let size = if opcode & 3 == 3 { 4 } else { 2 };
            self.assembler.instruction(address, Some(&opcode.to_le_bytes()[..size]))?;
        }
        let mut words = effects.unwrap_or("").split_whitespace().peekable();
        while let Some(word) = words.next() {
            match (word, words.next().and_then(hex)) {
                ("x2", Some(value)) => self.assembler.stack(value),
                ("mem", Some(address)) => {
                    self.assembler
                        .access(words.next_if(|value| value.starts_with("0x")).is_some(), address);
                }
                _ => {}
            }
        }
        Ok(())
    }
}

pub fn read(input: &mut impl BufRead, binaries: &[Arc<Binary>], write: Write) -> Reading {
    let mut reader = None;
    let mut take = |line: &str| {
        let Some(line) = parse(line) else { return Ok(()) };
        let reader = match &mut reader {
            Some(reader) => reader,
            none => {
                let assembler = Assembler::new(program_of(Some(line.arch), binaries)?)?;
                none.insert(Reader { assembler, is_listed: false })
            }
        };
        reader.take(line)?;
        reader.assembler.pass_on(write)
    };
    let (rest, is_cut) = lines::for_each(input, &mut take)?;
    take(&rest)?;
    let is_cut = is_cut || rest.starts_with("core") && parse(&rest).is_none();
    let reader = reader.ok_or_else(|| refusal("it is a log of Spike with no whole line"))?;
    Ok((reader.assembler, Summary { is_cut, ..Summary::default() }))
}
