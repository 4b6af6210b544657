//! A process that runs its own code, with `int3` for breakpoints, while the CPU traces it.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use coreglass_model::event::Processor;
use coreglass_recorder::threads::{self, Birth, Cause, Home, Interest, Report, Stopped, Threads};
use coreglass_tracer::{Halt, HaltCause};

use super::{Debuggee, peek, poke};
use crate::intel_pt::Hardware;
use crate::{Config, Error, Motion, Owner, Part, Recorder};

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Moving(Motion),
    /// It is to halt at its next stop, for this cause unless there is a better one.
    Halting(HaltCause),
    Halted,
}

pub struct Native {
    /// The processes that are debugged.
    pids: BTreeSet<u32>,
    ptrace: Threads,
    hardware: Option<Hardware>,
    threads: BTreeMap<u32, State>,
    /// Each of those threads' process.
    processes: BTreeMap<u32, u32>,
    /// By process and address, the byte that each has replaced.
    breakpoints: BTreeMap<(u32, u64), u8>,
    /// Other processes that share the memory of one of ours, as after `vfork`. It has no `int3` while there are any.
    borrowers: BTreeMap<u32, u32>,
    halts: Vec<Halt>,
    abandonment: Option<String>,
}

impl Native {
    pub fn seize(
        home: Home,
        pid: u32,
        is_child: bool,
        hardware: Option<Hardware>,
    ) -> io::Result<Self> {
        let mut ptrace = Threads::start(home, None)?;
        let tids =
            ptrace.seize(pid, if is_child { Interest::StopsAfterExec } else { Interest::Stops })?;
        let (pids, processes) = ([pid].into(), tids.iter().map(|&tid| (tid, pid)).collect());
        let threads = tids.into_iter().map(|tid| (tid, State::Halting(HaltCause::Asked))).collect();
        let (breakpoints, borrowers, halts, abandonment) = Default::default();
        Ok(Self {
            pids,
            ptrace,
            hardware,
            threads,
            processes,
            breakpoints,
            borrowers,
            halts,
            abandonment,
        })
    }

    fn hardware(&mut self) -> Result<&mut Hardware, Error> {
        self.hardware
            .as_mut()
            .ok_or_else(|| Error::Unsupported("the server was started with --engine none".into()))
    }

    fn is_lent(&self, pid: u32) -> bool {
        self.borrowers.values().any(|&lender| lender == pid)
    }

    /// Plants or lifts all breakpoints of a process, as the borrowers call for.
    fn plant(&mut self, pid: u32) {
        let Some((&tid, _)) = self.processes.iter().find(|&(_, &own)| own == pid) else { return };
        for (&(_, address), _) in self.breakpoints.range((pid, 0)..=(pid, u64::MAX)) {
            // Its library may have been unloaded.
            let _ = self.ptrace.set_breakpoint(tid, address, !self.is_lent(pid));
        }
    }

    fn forget(&mut self, tid: u32) {
        self.threads.remove(&tid);
        self.processes.remove(&tid);
        if let Some(lender) = self.borrowers.remove(&tid) {
            self.plant(lender);
        }
    }

    fn forget_process(&mut self, pid: u32) {
        self.processes.retain(|_, own| *own != pid);
        self.threads.retain(|tid, _| self.processes.contains_key(tid));
        self.breakpoints.retain(|&(own, _), _| own != pid);
    }

    fn add(&mut self, tid: u32, pid: u32, cause: HaltCause) {
        self.threads.insert(tid, State::Halting(cause));
        self.processes.insert(tid, pid);
    }

    fn stopped(&mut self, &Stopped { tid, cause, .. }: &Stopped) {
        let halt = match (cause, self.threads.get(&tid).copied()) {
            (Cause::Exiting(_), _) => {
                self.forget(tid);
                return self.ptrace.release(tid);
            }
            (Cause::Signal(signal, _), None) => {
                return self.ptrace.resume(tid, threads::Motion::Pause, signal);
            }
            (_, None) if self.borrowers.contains_key(&tid) => {
                return self.send_on(tid, Motion::Run, 0);
            }
            (_, None) => return self.ptrace.release(tid),
            (Cause::Signal(signal, _), _) => HaltCause::Signal(signal),
            (Cause::Breakpoint, _) => HaltCause::Breakpoint,
            (Cause::Watchpoint(address), _) => HaltCause::Watchpoint(address),
            (Cause::Stepped, _) => HaltCause::Stepped,
            (_, Some(State::Halting(cause))) => cause,
            (_, Some(State::Moving(motion))) => return self.send_on(tid, motion, 0),
            (_, Some(State::Halted)) => return,
        };
        self.threads.insert(tid, State::Halted);
        self.halts.push(Halt { tid, cause: halt });
    }

    fn send_on(&mut self, tid: u32, motion: Motion, signal: i32) {
        let motion = match (self.ptrace.stopped(tid).map(|stop| stop.cause), motion) {
            (Some(Cause::JobControl), _) => threads::Motion::Listen,
            (_, Motion::Run) => threads::Motion::Run,
            (_, Motion::Step) => threads::Motion::Step,
        };
        self.ptrace.resume(tid, motion, signal);
    }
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

impl Debuggee for Native {
    fn ptrace(&self) -> &Threads {
        &self.ptrace
    }

    fn ptrace_mut(&mut self) -> &mut Threads {
        &mut self.ptrace
    }

    fn take(&mut self, report: Report) {
        match report {
            Report::Stopped(stop) if self.abandonment.is_none() => self.stopped(&stop),
            Report::Born(Birth { tid, pid, .. }) if self.pids.contains(&pid) => {
                self.add(tid, pid, HaltCause::Asked)
            }
            Report::Born(Birth { parent, tid, shares_memory: true, .. })
                if !self.breakpoints.is_empty() =>
            {
                if let Some(lender) =
                    self.process_of(parent).or(self.borrowers.get(&parent).copied())
                {
                    self.borrowers.insert(tid, lender);
                    self.plant(lender);
                }
            }
            Report::Replaced { pid, .. } if self.pids.contains(&pid) => {
                self.forget_process(pid);
                self.add(pid, pid, HaltCause::Exec);
            }
            Report::Replaced { pid: tid, .. } | Report::Ended(tid, _) | Report::Left(tid) => {
                self.forget(tid)
            }
            Report::Abandoned(why) => {
                self.abandonment = Some(why.to_string());
                self.threads.clear();
            }
            _ => {}
        }
    }

    fn take_halts(&mut self) -> Vec<Halt> {
        self.hardware.iter_mut().for_each(Hardware::gather);
        std::mem::take(&mut self.halts)
    }

    fn halt(&mut self, tid: u32) {
        if let Some(state @ State::Moving(_)) = self.threads.get_mut(&tid) {
            *state = State::Halting(HaltCause::Asked);
            self.ptrace.remote.interrupt(tid);
        }
    }

    fn process_of(&self, tid: u32) -> Option<u32> {
        self.processes.get(&tid).copied()
    }

    fn follow(&mut self, pid: u32) {
        self.pids.insert(pid);
    }

    fn detach(&mut self, tid: u32) {
        if let Some(pid) = self.process_of(tid) {
            self.pids.remove(&pid);
            self.forget_process(pid);
            self.ptrace.leave(tid, false);
        }
    }

    fn resume(&mut self, tid: u32, motion: Motion, signal: i32) {
        if let Some(state) = self.threads.get_mut(&tid) {
            *state = State::Moving(motion);
            self.send_on(tid, motion, signal);
        }
    }

    fn set_breakpoint(&mut self, tid: u32, address: u64, set: bool) -> io::Result<()> {
        let byte = self.read_memory(tid, address, 1).first().copied().filter(|_| set);
        let pid = self.process_of(tid).unwrap_or(tid);
        self.breakpoints.remove(&(pid, address));
        self.ptrace.set_breakpoint(tid, address, set && !self.is_lent(pid))?;
        self.breakpoints.extend(byte.map(|byte| ((pid, address), byte)));
        Ok(())
    }

    fn read_memory(&self, tid: u32, address: u64, length: usize) -> Vec<u8> {
        let (mut bytes, pid) = (peek(tid, address, length), self.process_of(tid).unwrap_or(tid));
        for (&(_, at), &byte) in
            self.breakpoints.range((pid, address)..(pid, address + bytes.len() as u64))
        {
            bytes[(at - address) as usize] = byte;
        }
        bytes
    }

    fn write_memory(&mut self, tid: u32, address: u64, bytes: &[u8]) -> io::Result<()> {
        let (pid, end) =
            (self.process_of(tid).unwrap_or(tid), address.saturating_add(bytes.len() as u64));
        let covered = Vec::from_iter(
            self.breakpoints.range((pid, address)..(pid, end)).map(|(&(_, at), _)| at),
        );
        covered.iter().try_for_each(|&at| self.set_breakpoint(tid, at, false))?;
        let outcome = poke(tid, address, bytes);
        covered.iter().try_for_each(|&at| self.set_breakpoint(tid, at, true)).and(outcome)
    }

    fn reason(&self) -> Option<String> {
        self.abandonment.clone()
    }
}
