//! A process that runs its own code, with `int3` for breakpoints, while the CPU traces it.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use coreglass_linux::launch::Change;
use coreglass_linux::procfs::Procfs;
use coreglass_linux::ptrace::{Stop, Tracee};
use coreglass_model::event::Processor;
use coreglass_tracer::{Halt, HaltCause, Registers, seize_all};

use super::{Debuggee, peek, poke};
use crate::intel_pt::Hardware;
use crate::{Config, Error, Motion, Owner, Part, Recorder};

const INT3: u8 = 0xcc;

#[derive(Clone, Copy, Default)]
struct Thread {
    /// `None` while it is halted.
    motion: Option<Motion>,
    is_wanted: bool,
    /// Job control has it stopped.
    is_suspended: bool,
    has_executed: bool,
}

impl Thread {
    const NEW: Self = Self {
        motion: Some(Motion::Run),
        is_wanted: true,
        is_suspended: false,
        has_executed: false,
    };
}

pub struct Native {
    pid: u32,
    hardware: Option<Hardware>,
    threads: BTreeMap<u32, Thread>,
    /// It is our child, and has not run its command yet.
    is_starting: bool,
    is_leaving: bool,
    /// The byte that each has replaced.
    breakpoints: BTreeMap<u64, u8>,
    /// Children of `vfork`, which share our memory. There is no `int3` in it while there are any.
    borrowers: BTreeSet<u32>,
    halts: Vec<Halt>,
}

impl Native {
    pub fn seize(pid: u32, is_child: bool, hardware: Option<Hardware>) -> io::Result<Self> {
        let tids = if is_child {
            Tracee(pid).seize().map(|()| [pid].into())?
        } else {
            seize_all(&Procfs::default(), pid)?
        };
        tids.iter().filter(|_| !is_child).for_each(|&tid| drop(Tracee(tid).interrupt()));
        let (breakpoints, borrowers, halts) = Default::default();
        let threads = tids.into_iter().map(|tid| (tid, Thread::NEW)).collect();
        Ok(Self {
            pid,
            hardware,
            threads,
            is_starting: is_child,
            is_leaving: false,
            breakpoints,
            borrowers,
            halts,
        })
    }

    fn hardware(&mut self) -> Result<&mut Hardware, Error> {
        self.hardware
            .as_mut()
            .ok_or_else(|| Error::Unsupported("the server was started with --engine none".into()))
    }

    fn plant(&self, tid: u32, is_on: bool) {
        for (&address, &byte) in &self.breakpoints {
            // Its library may have been unloaded.
            let _ = poke(tid, address, &[if is_on { INT3 } else { byte }]);
        }
    }

    /// A new process is let go as soon as it can meet no breakpoint.
    fn child_stopped(&mut self, tid: u32, stop: Stop) -> io::Result<()> {
        let parent = self.threads.keys().next().copied().unwrap_or(self.pid);
        if !self.borrowers.contains(&tid) {
            self.plant(tid, false);
            let is_lifted = |(&address, _): (&u64, _)| peek(parent, address, 1) != [INT3];
            if self.breakpoints.iter().any(is_lifted) {
                self.borrowers.insert(tid);
                Tracee(tid).follow_to_the_end()?;
            }
        }
        match stop {
            Stop::Signal(signal) if self.borrowers.contains(&tid) => Tracee(tid).resume(signal),
            Stop::Exec | Stop::Exiting => {
                self.borrowers.remove(&tid);
                self.plant(parent, self.borrowers.is_empty());
                Tracee(tid).detach()
            }
            _ if self.borrowers.contains(&tid) => Tracee(tid).resume(0),
            _ => Tracee(tid).detach(),
        }
    }

    fn stopped(&mut self, tid: u32, stop: Stop) -> io::Result<()> {
        let (tracee, thread) = (Tracee(tid), *self.threads.entry(tid).or_insert(Thread::NEW));
        let cause = match stop {
            Stop::Exiting => {
                self.threads.remove(&tid);
                return tracee.detach();
            }
            Stop::Exec => {
                (self.is_starting, self.breakpoints) = Default::default();
                self.threads = [(tid, Thread { has_executed: true, ..Thread::NEW })].into();
                // It is still inside the call, which would overwrite what a debugger changed.
                tracee.interrupt()?;
                return tracee.resume(0);
            }
            Stop::Signal(signal) if self.is_starting || self.is_leaving => {
                tracee.interrupt()?;
                return tracee.resume(signal);
            }
            Stop::Signal(libc::SIGTRAP) => self.cause_of_trap(tid, thread)?,
            Stop::Signal(signal) => HaltCause::Signal(signal),
            _ if self.is_leaving => {
                self.threads.remove(&tid);
                return tracee.detach();
            }
            Stop::JobControl if !thread.is_wanted => return tracee.listen(),
            Stop::Interrupted | Stop::JobControl
                if thread.is_wanted && !self.is_starting && !has_trapped(tid) =>
            {
                if thread.has_executed { HaltCause::Exec } else { HaltCause::Asked }
            }
            _ => {
                // Any stop uses up the request for one.
                if thread.is_wanted && !self.is_starting && !has_trapped(tid) {
                    tracee.interrupt()?;
                }
                return go(tracee, thread.motion, 0);
            }
        };
        self.threads
            .insert(tid, Thread { is_suspended: stop == Stop::JobControl, ..Thread::default() });
        self.halts.push(Halt { tid, cause });
        tracee.follow_to_the_end()
    }

    fn cause_of_trap(&self, tid: u32, thread: Thread) -> io::Result<HaltCause> {
        let (code, registers) =
            (Tracee(tid).signal_details()?.code(), Tracee(tid).registers()?.map(Registers));
        match registers {
            Some(mut it)
                if code == libc::SI_KERNEL
                    && self.breakpoints.contains_key(&it.rip().wrapping_sub(1)) =>
            {
                it.set_rip(it.rip() - 1);
                Tracee(tid).set_registers(it.0).map(|()| HaltCause::Breakpoint)
            }
            _ if thread.motion == Some(Motion::Step) && (1..libc::SI_KERNEL).contains(&code) => {
                Ok(HaltCause::Stepped)
            }
            _ => Ok(HaltCause::Signal(libc::SIGTRAP)),
        }
    }
}

/// Whether the trap of a breakpoint or a step waits behind the stop that the thread is in.
fn has_trapped(tid: u32) -> bool {
    let mask = |key| {
        Procfs::default()
            .status_word(tid, key)
            .and_then(|it| u64::from_str_radix(&it, 16).ok())
            .unwrap_or(0)
    };
    (mask("SigPnd") & !mask("SigBlk")) >> (libc::SIGTRAP - 1) & 1 == 1
}

fn go(tracee: Tracee, motion: Option<Motion>, signal: i32) -> io::Result<()> {
    if motion == Some(Motion::Step) { tracee.step_with(signal) } else { tracee.resume(signal) }
}

impl Recorder for Native {
    fn threads(&self) -> Vec<u32> {
        self.threads.keys().copied().collect()
    }

    fn cpus(&self) -> Result<Vec<u32>, Error> {
        Ok(coreglass_linux::sysfs::Sysfs::default().online_cpus())
    }

    fn processor(&self) -> Processor {
        self.hardware.as_ref().map(Hardware::processor).unwrap_or_default()
    }

    fn set_running(&mut self, is_running: bool) {
        self.hardware.iter_mut().for_each(|hardware| hardware.set_running(is_running));
    }

    fn start(&mut self, owner: Owner, config: &Config) -> Result<(), Error> {
        self.hardware()?.start(owner, config)
    }

    fn stop(&mut self, owner: Owner) {
        self.hardware.iter_mut().for_each(|hardware| hardware.stop(owner));
    }

    fn read(&mut self, owner: Owner, part: Part, _: &Config) -> Result<Vec<u8>, Error> {
        self.hardware()?.read(owner, part)
    }
}

// A request about a thread fails only if it has been killed, which a change will tell.
impl Debuggee for Native {
    fn changed(&mut self, tid: u32, change: Change) {
        let is_own = || {
            self.threads.contains_key(&tid)
                || Procfs::default().status_number(tid, "Tgid") == Some(self.pid)
        };
        match change {
            Change::Ended(_) => _ = (self.threads.remove(&tid), self.borrowers.remove(&tid)),
            Change::Stopped(stop) if is_own() => drop(self.stopped(tid, stop)),
            Change::Stopped(stop) => drop(self.child_stopped(tid, stop)),
        }
    }

    fn poll(&mut self) -> Vec<Halt> {
        self.hardware.iter_mut().for_each(Hardware::gather);
        std::mem::take(&mut self.halts)
    }

    fn halt(&mut self, tid: u32) {
        if let Some(thread) = self.threads.get_mut(&tid).filter(|it| it.motion.is_some()) {
            thread.is_wanted = true;
            let _ = Tracee(tid).interrupt();
        }
    }

    fn resume(&mut self, tid: u32, motion: Motion, signal: i32) {
        if let Some(thread) = self.threads.get_mut(&tid) {
            thread.motion = Some(motion);
            let _ = if std::mem::take(&mut thread.is_suspended) {
                Tracee(tid).listen()
            } else {
                go(Tracee(tid), thread.motion, signal)
            };
        }
    }

    fn set_breakpoint(&mut self, tid: u32, address: u64, set: bool) -> io::Result<()> {
        if !set {
            return self
                .breakpoints
                .remove(&address)
                .map_or(Ok(()), |byte| poke(tid, address, &[byte]));
        }
        let byte = *self
            .read_memory(tid, address, 1)
            .first()
            .ok_or(io::Error::from_raw_os_error(libc::EFAULT))?;
        poke(tid, address, &[if self.borrowers.is_empty() { INT3 } else { byte }])?;
        self.breakpoints.insert(address, byte);
        Ok(())
    }

    fn read_memory(&self, tid: u32, address: u64, length: usize) -> Vec<u8> {
        let mut bytes = peek(tid, address, length);
        for (&at, &byte) in self.breakpoints.range(address..address + bytes.len() as u64) {
            bytes[(at - address) as usize] = byte;
        }
        bytes
    }

    fn write_memory(&mut self, tid: u32, address: u64, bytes: &[u8]) -> io::Result<()> {
        let mut bytes = bytes.to_vec();
        for (&at, byte) in
            self.breakpoints.range_mut(address..address.saturating_add(bytes.len() as u64))
        {
            *byte = std::mem::replace(&mut bytes[(at - address) as usize], INT3);
        }
        poke(tid, address, &bytes)
    }

    fn leave(&mut self) {
        (self.is_leaving, self.hardware) = (true, None);
        self.threads.retain(|&tid, thread| match thread.motion {
            Some(_) => Tracee(tid).interrupt().is_ok(),
            None => {
                let _ = Tracee(tid).detach();
                false
            }
        });
    }

    fn is_idle(&self) -> bool {
        self.threads.is_empty() && self.borrowers.is_empty()
    }
}
