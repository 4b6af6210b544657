//! A process under ptrace, as either engine runs it.

mod native;
mod translated;

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use coreglass_linux::procfs::Procfs;
use coreglass_linux::sysfs::Sysfs;
use coreglass_recorder::threads::{Home, Report, Threads};
use coreglass_recorder::{Obstacle, access};
use coreglass_tracer::{Halt, LastWrite, Mode};
use native::Native;
use translated::Translated;

use crate::intel_pt::{Hardware, Unit};
use crate::{Error, Motion, Recorder};

/// What makes the packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    /// The CPU.
    IntelPt,
    /// The translator.
    Software,
    /// The same, while it also keeps each thread's stores.
    Stores,
    /// Nothing, so that a process can only be debugged.
    None,
}

impl Engine {
    /// Intel PT if it proves itself, and otherwise the translator, with why.
    pub fn best() -> (Self, Option<Obstacle>) {
        Unit::usable(&Sysfs::default(), &Procfs::default())
            .and_then(|unit| unit.prove(None))
            .map_or_else(|why| (Self::Software, Some(why)), |()| (Self::IntelPt, None))
    }

    /// Takes hold of a running process, or of our own child before its `exec`.
    pub(crate) fn seize(self, pid: u32, is_child: bool) -> Result<Box<dyn Debuggee>, Error> {
        if !cfg!(target_arch = "x86_64") {
            return Err(Error::Unsupported("tracing needs an x86-64 machine".into()));
        }
        match self.seize_from(Home::Process, pid, is_child) {
            // Under Yama we may trace our own descendants, and a process of ours may not.
            Err(Error::System(error))
                if error.kind() == io::ErrorKind::PermissionDenied
                    && access::inspection_obstacle(&Procfs::default()).is_some() =>
            {
                self.seize_from(Home::Thread, pid, is_child)
            }
            outcome => outcome,
        }
    }

    fn seize_from(self, home: Home, pid: u32, is_child: bool) -> Result<Box<dyn Debuggee>, Error> {
        let unusable = |Obstacle { cause, fix }| Error::Unsupported(format!("{cause}; {fix}"));
        Ok(match self {
            Self::Software => Box::new(Translated::seize(home, pid, is_child, Mode::Flow)?),
            Self::Stores => Box::new(Translated::seize(home, pid, is_child, Mode::Stores)?),
            Self::None => Box::new(Native::seize(home, pid, is_child, None)?),
            Self::IntelPt => {
                let unit = Unit::usable(&Sysfs::default(), &Procfs::default()).map_err(unusable)?;
                Box::new(Native::seize(home, pid, is_child, Some(Hardware::new(unit)))?)
            }
        })
    }
}

/// Each thread halts when it is new, after `exec`, and for each signal. A halted one is in a ptrace
/// stop, with its own registers. Dropping it lets the process go.
pub trait Debuggee: Recorder {
    fn ptrace(&self) -> &Threads;
    fn ptrace_mut(&mut self) -> &mut Threads;
    /// Takes a report that has come from there.
    fn take(&mut self, report: Report);
    /// The halts since the last call.
    fn take_halts(&mut self) -> Vec<Halt>;
    fn halt(&mut self, tid: u32);
    fn process_of(&self, tid: u32) -> Option<u32>;
    /// Takes on a child too, before the report of its birth.
    fn follow(&mut self, pid: u32);
    /// Lets go of the process of thread `tid`.
    fn detach(&mut self, tid: u32);
    /// `None` if stores are not kept.
    fn last_write(&self, _tid: u32, _range: Range<u64>) -> Option<LastWrite> {
        None
    }
    /// The signal is delivered only if the thread has halted for one.
    fn resume(&mut self, tid: u32, motion: Motion, signal: i32);
    /// `tid` is any halted thread, here and for memory.
    fn set_breakpoint(&mut self, tid: u32, address: u64, set: bool) -> io::Result<()>;
    fn read_memory(&self, tid: u32, address: u64, length: usize) -> Vec<u8> {
        peek(tid, address, length)
    }
    fn write_memory(&mut self, tid: u32, address: u64, bytes: &[u8]) -> io::Result<()>;
    /// Why it has let the process go unasked.
    fn reason(&self) -> Option<String>;
}

/// Through `/proc`, which also reaches code that may not be read or written.
fn peek(tid: u32, address: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    let memory = File::open(Procfs::default().path(tid, "mem"));
    let length = memory.and_then(|memory| memory.read_at(&mut bytes, address)).unwrap_or(0);
    bytes.truncate(length);
    bytes
}

fn poke(tid: u32, address: u64, bytes: &[u8]) -> io::Result<()> {
    File::options()
        .write(true)
        .open(Procfs::default().path(tid, "mem"))?
        .write_all_at(bytes, address)
}
