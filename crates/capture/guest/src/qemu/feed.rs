//! The two ways in which a running QEMU says what its guest runs.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read};

use super::probe::{path_of, plugin};
use super::shared::Shared;
use crate::program::Program;
use crate::traces::assembler::Assembler;
use crate::traces::lines::Lines;
use crate::traces::qemu_log::Reader;

/// How much of the log is read at once, and how much its pipe is asked to hold.
const LOG_BATCH: usize = 1 << 20;

pub enum Feed {
    Plugin { program: Box<Program>, shared: Shared, library: File },
    Log { reader: Box<Reader>, lines: Lines, pipe: PipeReader, inlet: PipeWriter },
}

impl Feed {
    pub fn plugin(program: Program, api: u32, options: u32) -> io::Result<Self> {
        Ok(Self::Plugin {
            program: program.into(),
            shared: Shared::new(options)?,
            library: plugin(api)?,
        })
    }

    pub fn log(program: Program) -> io::Result<Self> {
        let (pipe, inlet) = io::pipe()?;
        rustix::fs::fcntl_setfl(&pipe, rustix::fs::OFlags::NONBLOCK)?;
        // A smaller pipe is only slower.
        let _ = rustix::pipe::fcntl_setpipe_size(&pipe, LOG_BATCH);
        let reader = Box::new(Reader::new(Assembler::new(program)?));
        Ok(Self::Log { reader, lines: Lines::default(), pipe, inlet })
    }

    /// What to add to QEMU's command.
    pub fn arguments(&self, is_system: bool) -> Vec<String> {
        match self {
            Self::Plugin { shared, library, .. } => {
                vec![
                    "-plugin".into(),
                    format!("{},log={}", path_of(library), path_of(&shared.file)),
                ]
            }
            Self::Log { inlet, .. } => {
                let items = format!("in_asm,exec,nochain{}", if is_system { "" } else { ",page" });
                vec!["-d".into(), items, "-D".into(), path_of(inlet)]
            }
        }
    }

    pub fn program(&mut self) -> &mut Program {
        match self {
            Self::Plugin { program, .. } => program,
            Self::Log { reader, .. } => &mut reader.assembler.program,
        }
    }

    pub fn shared(&self) -> Option<&Shared> {
        match self {
            Self::Plugin { shared, .. } => Some(shared),
            Self::Log { .. } => None,
        }
    }

    /// Replaces `steps` with the new ones. Says whether more may be waiting.
    pub fn read(&mut self, steps: &mut Vec<u8>) -> io::Result<bool> {
        steps.clear();
        match self {
            Self::Plugin { program, shared, .. } => {
                shared.read(program, steps);
                Ok(steps.len() > LOG_BATCH)
            }
            Self::Log { reader, lines, pipe, .. } => {
                let text = read_some(pipe)?;
                lines.feed(&text, &mut |line| reader.take(line))?;
                *steps = reader.assembler.take_steps()?;
                Ok(!text.is_empty())
            }
        }
    }

    /// The last steps, once QEMU has ended and [`Self::read`] has no more.
    pub fn leftovers(&mut self) -> io::Result<Vec<Vec<u8>>> {
        Ok(match self {
            Self::Plugin { shared, .. } => shared.leftovers().collect(),
            Self::Log { reader, .. } => {
                reader.finish()?;
                vec![reader.assembler.take_steps()?]
            }
        })
    }

    /// Throws away what comes, so that QEMU never waits for us.
    pub fn discard(&mut self) {
        match self {
            Self::Plugin { shared, .. } => shared.close(),
            Self::Log { pipe, .. } => drop(read_some(pipe)),
        }
    }
}

fn read_some(pipe: &mut PipeReader) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    match pipe.take(LOG_BATCH as u64).read_to_end(&mut text) {
        Err(error) if error.kind() != io::ErrorKind::WouldBlock => Err(error),
        _ => Ok(text),
    }
}
