//! What is served: a live process, or one from a recording.

use std::path::PathBuf;

use coreglass_control::{Config, Error, Owner, Part, Recorder, Session, Traces};
use coreglass_linux::procfs::Procfs;
use coreglass_model::event::{Packets, Thread};
use coreglass_model::order::{Order, ordered_set};
use coreglass_perf::export::{Exported, Loaded, Process};
use coreglass_pt::Code;
use coreglass_pt::joined::end_of;
use coreglass_pt::stretch::Unpacker;

/// One program of a recording, as a process that has stopped for good where its trace ends.
pub struct Replay {
    trace: Exported,
    index: usize,
}

/// What a debugger is connected to.
pub enum Subject {
    /// With whether we started it.
    Live(Box<Session>, bool),
    /// With which of its threads the debugger has asked for.
    Recorded(Box<Replay>, Traces),
}

impl Replay {
    /// Takes the process with the most packets. Gives how many others there are, too.
    pub fn new(trace: Exported) -> Option<(Self, usize)> {
        let size = |process: &Process| {
            process
                .threads
                .iter()
                .flat_map(|thread| &thread.1)
                .map(|stretch| stretch.packed.len())
                .sum::<usize>()
        };
        let (index, _) =
            trace.processes.iter().enumerate().max_by_key(|process| size(process.1))?;
        let others = trace.processes.len() - 1;
        Some((Self { trace, index }, others))
    }

    fn process(&self) -> &Process {
        &self.trace.processes[self.index]
    }

    fn thread(&self, tid: u32) -> Option<&(Thread, Vec<Packets>)> {
        self.process().threads.iter().rfind(|thread| thread.0.tid == tid)
    }

    /// The files that a debugger can open, the program's own first.
    pub(crate) fn files(&self) -> Vec<&Loaded> {
        let mut files = Vec::from_iter(self.process().files.iter().filter(|file| file.is_original));
        files.order_by_key(|file| file.path.contains(".so"));
        files
    }

    /// Where a thread's trace ends.
    pub(crate) fn last_address(&self, tid: u32) -> Option<u64> {
        let mut unpacker = Unpacker::default();
        let end = |stretch: &Packets| {
            end_of(&self.trace.image, stretch, unpacker.unpack(&self.trace.image, stretch)?)
        };
        self.thread(tid)?.1.iter().rev().find_map(end)
    }

    /// Recorded code, or else what the files hold.
    fn read(&self, address: u64, length: usize) -> Vec<u8> {
        let in_file = |loaded: &Loaded| {
            let start = address.wrapping_sub(loaded.bias);
            Some(loaded.binary.code(start..start.saturating_add(length as u64)).to_vec())
                .filter(|name| !name.is_empty())
        };
        let recorded = self.trace.image.read(self.process().space, u32::MAX, address, length).bytes;
        if recorded.is_empty() {
            self.process().files.iter().find_map(in_file).unwrap_or_default()
        } else {
            recorded
        }
    }
}

impl Recorder for Replay {
    fn threads(&self) -> Vec<u32> {
        ordered_set(self.process().threads.iter().map(|thread| thread.0.tid)).into_iter().collect()
    }

    fn start(&mut self, _: Owner, _: &Config) -> Result<(), Error> {
        Ok(())
    }

    fn stop(&mut self, _: Owner) {}

    fn read(&mut self, owner: Owner, part: Part, config: &Config) -> Result<Vec<u8>, Error> {
        let thread = if let (Owner::Thread(tid), Part::Packets) = (owner, part) {
            self.thread(tid)
        } else {
            None
        };
        Ok(thread.map(|thread| self.trace.tail(&thread.1, config.buffer_size)).unwrap_or_default())
    }
}

impl Subject {
    pub(crate) fn pid(&self) -> u32 {
        match self {
            Self::Live(session, _) => session.pid,
            Self::Recorded(replay, _) => replay.process().threads[0].0.pid,
        }
    }

    pub(crate) fn process_of(&self, tid: u32) -> u32 {
        let Self::Live(session, _) = self else { return self.pid() };
        session.process_of(tid).unwrap_or(session.pid)
    }

    pub(crate) fn threads(&self) -> Vec<u32> {
        match self {
            Self::Live(session, _) => session.threads(),
            Self::Recorded(replay, _) => replay.threads(),
        }
    }

    pub(crate) fn name_of(&self, tid: u32) -> String {
        let name = match self {
            Self::Live(..) => Procfs::default().stat(tid).map(|stat| stat.name),
            Self::Recorded(replay, _) => replay.thread(tid).map(|thread| thread.0.name.clone()),
        };
        name.unwrap_or_default()
    }

    /// A file of the live process in `/proc`.
    pub(crate) fn proc_file(&self, name: &str) -> Option<PathBuf> {
        let Self::Live(session, _) = self else { return None };
        Some(Procfs::default().path(*session.threads().first()?, name))
    }

    pub(crate) fn program(&self) -> Option<PathBuf> {
        match self {
            Self::Live(..) => self.proc_file("exe")?.read_link().ok(),
            Self::Recorded(replay, _) => Some(replay.files().first()?.path.clone().into()),
        }
    }

    pub(crate) fn read_memory(&self, address: u64, length: usize) -> Vec<u8> {
        match self {
            Self::Live(session, _) => session.read_memory(address, length),
            Self::Recorded(replay, _) => Replay::read(replay, address, length),
        }
    }

    pub(crate) fn tracing(&mut self) -> (&mut Traces, &mut dyn Recorder) {
        match self {
            Self::Live(session, _) => session.tracing(),
            Self::Recorded(replay, traces) => (traces, &mut **replay),
        }
    }

    pub(crate) fn session(&mut self) -> Result<&mut Session, Error> {
        match self {
            Self::Live(session, _) => Ok(session),
            Self::Recorded(..) => {
                Err(Error::Unsupported("a recording can be neither run nor changed".into()))
            }
        }
    }
}
