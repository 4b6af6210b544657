//! A process that the translator runs.

use std::io;

use coreglass_linux::procfs::Procfs;
use coreglass_recorder::threads::{Home, Report, Threads};
use coreglass_tracer::{Engine, Halt, LastWrite, Mode, Output, check_process};

use super::{Debuggee, poke};
use crate::{Config, Error, Motion, Owner, Part, Recorder};

pub struct Translated {
    engine: Engine,
    output: Output,
}

impl Translated {
    pub fn seize(home: Home, pid: u32, is_child: bool, mode: Mode) -> Result<Self, Error> {
        let output = Output::in_memory();
        let mut engine = Engine::new(home, output.clone(), mode, Default::default())?;
        engine.debug(pid);
        if is_child {
            engine.adopt(pid)?;
        } else {
            check_process(&Procfs::default(), pid)
                .map_err(|reason| Error::Unsupported(reason.to_string()))?;
            engine.attach(pid)?;
        }
        Ok(Self { engine, output })
    }
}

impl Recorder for Translated {
    fn threads(&self) -> Vec<u32> {
        let mut threads = self.engine.threads();
        threads.retain(|&tid| {
            self.engine.process_of(tid).is_some_and(|pid| self.engine.is_debugged(pid))
        });
        threads
    }

    fn start(&mut self, owner: Owner, config: &Config) -> Result<(), Error> {
        let Owner::Thread(tid) = owner else { return self.cpus().map(drop) };
        self.output.widen_rings(config.buffer_size as u64);
        // Where stores are kept there is always a history. This fails for a new thread, which has none.
        let _ = self.engine.forget_history(tid);
        Ok(self.engine.set_tracing(tid, true)?)
    }

    fn stop(&mut self, owner: Owner) {
        if let Owner::Thread(tid) = owner {
            // Both fail if the thread has ended, which has dropped its trace.
            let _ = self.engine.set_tracing(tid, false).and(self.engine.forget_history(tid));
        }
    }

    fn read(&mut self, owner: Owner, part: Part, config: &Config) -> Result<Vec<u8>, Error> {
        match (owner, part) {
            (Owner::Thread(tid), Part::Packets) => {
                Ok(self.engine.history(tid, config.buffer_size)?)
            }
            _ => Ok(Vec::new()),
        }
    }
}

// A request about a thread fails only if it has been killed, which a report will tell.
impl Debuggee for Translated {
    fn ptrace(&self) -> &Threads {
        &self.engine.ptrace
    }

    fn ptrace_mut(&mut self) -> &mut Threads {
        &mut self.engine.ptrace
    }

    fn take(&mut self, report: Report) {
        self.engine.take(report);
    }

    fn take_halts(&mut self) -> Vec<Halt> {
        let mut halts = self.engine.take_halts();
        // The child of a `vfork` runs into its parent's breakpoints.
        let own = self.threads();
        halts
            .extract_if(.., |halt| !own.contains(&halt.tid))
            .for_each(|halt| drop(self.engine.resume(halt.tid)));
        halts
    }

    fn halt(&mut self, tid: u32) {
        let _ = self.engine.halt(tid);
    }

    fn process_of(&self, tid: u32) -> Option<u32> {
        self.engine.process_of(tid)
    }

    fn follow(&mut self, pid: u32) {
        self.engine.debug(pid);
    }

    fn detach(&mut self, tid: u32) {
        self.engine.detach(tid);
    }

    fn last_write(&self, tid: u32, range: std::ops::Range<u64>) -> Option<LastWrite> {
        self.engine.last_write(tid, range)
    }

    fn resume(&mut self, tid: u32, motion: Motion, signal: i32) {
        let _ = self.engine.resume_with(tid, motion == Motion::Step, signal);
    }

    fn set_breakpoint(&mut self, tid: u32, address: u64, set: bool) -> io::Result<()> {
        self.engine.set_breakpoint(tid, address, set)
    }

    fn write_memory(&mut self, tid: u32, address: u64, bytes: &[u8]) -> io::Result<()> {
        let outcome = poke(tid, address, bytes);
        self.engine.note_write(tid, address..address.saturating_add(bytes.len() as u64));
        outcome
    }

    fn reason(&self) -> Option<String> {
        self.engine.first_reason().map(ToString::to_string)
    }
}
