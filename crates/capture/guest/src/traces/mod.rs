//! Turns the traces that emulators write into a recording's events.

pub mod assembler;
pub mod lines;
pub mod qemu_log;
mod renode_binary;
mod renode_text;
mod spike;

use std::io::{self, BufReader, Read};
use std::sync::Arc;

use assembler::Assembler;
use coreglass_model::caveat::Caveat;
use coreglass_model::event::{Arch, Event, Finish, Guest, GuestKind, Session};
use coreglass_symbols::elf::Binary;
use lines::Lines;

use crate::instruction_set::are_kin;
use crate::kernel::{self, Description};
use crate::program::Program;

/// How much of a file's start is searched for a line of a trace.
pub const HEAD: usize = 256 << 10;

/// A format of trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// Renode's `ReTrace`.
    RenodeBinary,
    /// Renode's addresses, with or without opcodes or disassembly.
    RenodeText,
    /// What QEMU writes with `-d exec,nochain`.
    QemuLog,
    /// What Spike writes with `-l` or `--log-commits`.
    Spike,
}

impl Format {
    /// Tells the format from the first [`HEAD`] bytes.
    pub fn of(head: &[u8]) -> Option<Self> {
        if head.starts_with(renode_binary::MAGIC) {
            return Some(Self::RenodeBinary);
        }
        let (mut lines, mut counts) = (Lines::default(), [0; 3]);
        let _ = lines.feed(head, &mut |line| {
            counts[0] += usize::from(qemu_log::is_step(line));
            counts[1] += usize::from(spike::parse(line).is_some());
            counts[2] += usize::from(renode_text::parse(line).is_some());
            Ok(())
        });
        // QEMU's log has lines of disassembly too, which are like Renode's.
        match (counts[0], counts[1], counts[2]) {
            (1.., _, _) => Some(Self::QemuLog),
            (_, 1.., _) => Some(Self::Spike),
            (_, _, 2..) => Some(Self::RenodeText),
            _ => None,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::RenodeBinary | Self::RenodeText => "Renode's trace",
            Self::QemuLog => "QEMU's log",
            Self::Spike => "Spike's log",
        }
    }
}

fn refusal(cause: impl Into<String>) -> io::Error {
    io::Error::other(cause.into())
}

fn needs_elf() -> io::Error {
    refusal("it is an emulator's trace, which needs its program; give that with --elf FILE")
}

/// Makes the program of a trace that says it is of `arch`, if it says.
fn program_of(arch: Option<Arch>, binaries: &[Arc<Binary>]) -> io::Result<Program> {
    let arch = arch.or(binaries.first().map(|binary| binary.arch())).ok_or_else(needs_elf)?;
    let is_foreign =
        |binary: &&Arc<Binary>| binary.arch() == Arch::Other || !are_kin(binary.arch(), arch);
    if let Some(binary) = binaries.iter().find(is_foreign) {
        let (path, own) = (binary.path().display(), binary.arch().name());
        return Err(refusal(match arch {
            Arch::Other => format!("{path} is for {own}; guests are Arm, RISC-V or x86"),
            _ => format!(
                "{path} is not the program that ran: it is for {own}, and the trace is of {}",
                arch.name()
            ),
        }));
    }
    let mut program = Program::new(arch, binaries);
    program.wants_variables = true;
    Ok(program)
}

/// What a reader has found of the trace as a whole.
#[derive(Default)]
struct Summary {
    is_user_mode: bool,
    is_cut: bool,
}

/// Reads a trace, whose names and code come from `binaries`.
pub fn import(
    format: Format,
    input: impl Read,
    binaries: &[Arc<Binary>],
    write: &mut dyn FnMut(&Event) -> io::Result<()>,
) -> io::Result<()> {
    let mut input = BufReader::with_capacity(HEAD, input);
    let (mut assembler, summary) = match format {
        Format::RenodeBinary => renode_binary::read(&mut input, binaries, write)?,
        Format::RenodeText => renode_text::read(&mut input, binaries, write)?,
        Format::QemuLog => qemu_log::read(&mut input, binaries, write)?,
        Format::Spike => spike::read(&mut input, binaries, write)?,
    };
    assembler.flush(write)?;
    if let Some(misfit) = assembler.misfit() {
        return Err(refusal(format!("{misfit}; give the right file with --elf")));
    }
    let kind = if summary.is_user_mode { GuestKind::User } else { GuestKind::System };
    let kernel = kernel::find(Description::built_in(), binaries);
    let guest = Guest {
        source: format.name().into(),
        kind: kind.into(),
        has_accesses: assembler.has_accesses,
        vectors: assembler.program.vectors(),
        is_imported: true,
        idle_functions: kernel
            .map(|(description, _)| description.idle_functions())
            .unwrap_or_default(),
        ..Guest::default()
    };
    let names = assembler.program.names();
    let target = if names.is_empty() {
        format.name().into()
    } else {
        format!("{} of {names}", format.name())
    };
    write(&Session { target, ..Session::default() }.into())?;
    write(&guest.into())?;
    if summary.is_cut {
        write(&Caveat::EmulatorTraceCut.into())?;
    }
    write(&Finish::default().into())
}

/// Whether reading has failed only because compressed data stops short or is damaged.
fn is_cut(error: &io::Error) -> bool {
    use io::ErrorKind::{InvalidData, InvalidInput, UnexpectedEof};
    matches!(error.kind(), UnexpectedEof | InvalidData | InvalidInput)
}

type Reading = io::Result<(Assembler, Summary)>;
type Write<'a> = &'a mut dyn FnMut(&Event) -> io::Result<()>;
