//! Reads and changes a halted process: its registers, memory, breakpoints and watchpoints.

use std::io;

use coreglass_linux::ptrace::SignalDetails;
use coreglass_recorder::threads::Watch;
use coreglass_tracer::{LastWrite, Registers};

use super::Session;

impl Session {
    /// A halted thread's registers.
    pub fn registers(&self, tid: u32) -> io::Result<Registers> {
        let stop = self.debuggee.ptrace().stopped(tid).filter(|_| self.halted.contains_key(&tid));
        let registers = stop.ok_or_else(|| io::Error::other("no such thread is halted"))?.registers;
        registers.map(Registers).ok_or_else(|| io::Error::other("the thread runs 32-bit code"))
    }

    /// Changes them.
    pub fn set_registers(&mut self, tid: u32, registers: Registers) -> io::Result<()> {
        self.registers(tid).map(|_| self.debuggee.ptrace_mut().set_registers(tid, registers.0))
    }

    /// A halted thread's x87 and vector registers as `xsave` lays them out, after setting any `new` ones.
    pub fn float_registers(&mut self, tid: u32, new: Option<Vec<u8>>) -> io::Result<Vec<u8>> {
        self.registers(tid).and_then(|_| self.debuggee.ptrace_mut().float_registers(tid, new))
    }

    /// What the kernel says of a halted thread's signal, after setting any `new` details.
    pub fn signal_details(
        &mut self,
        tid: u32,
        new: Option<SignalDetails>,
    ) -> io::Result<SignalDetails> {
        self.registers(tid).and_then(|_| self.debuggee.ptrace_mut().signal_details(tid, new))
    }

    /// Who last wrote to these bytes. `None` if stores are not kept.
    pub fn last_write(&self, range: std::ops::Range<u64>) -> Option<LastWrite> {
        self.debuggee.last_write(self.any_halted(), range)
    }

    fn any_halted(&self) -> u32 {
        self.halted
            .keys()
            .copied()
            .find(|&tid| self.process_of(tid) == Some(self.pid))
            .unwrap_or(self.pid)
    }

    /// Sets or clears a watchpoint for all threads.
    pub fn set_watchpoint(&mut self, watch: Watch, set: bool) -> io::Result<()> {
        let tid = self.any_halted();
        self.debuggee.ptrace_mut().set_watchpoint(tid, watch, set)?;
        match self.watches.iter().position(|&known| known == (self.pid, watch)) {
            _ if set => self.watches.push((self.pid, watch)),
            known => _ = known.map(|index| self.watches.remove(index)),
        }
        Ok(())
    }

    /// As much as can be read, without breakpoints in it.
    pub fn read_memory(&self, address: u64, length: usize) -> Vec<u8> {
        self.debuggee.read_memory(self.any_halted(), address, length)
    }

    /// Code may be written too.
    pub fn write_memory(&mut self, address: u64, bytes: &[u8]) -> io::Result<()> {
        self.debuggee.write_memory(self.any_halted(), address, bytes)
    }

    /// Sets or clears a breakpoint for all threads.
    pub fn set_breakpoint(&mut self, address: u64, set: bool) -> io::Result<()> {
        if set && self.read_memory(address, 1).is_empty() {
            return Err(io::Error::from_raw_os_error(libc::EFAULT));
        }
        let outcome = self.debuggee.set_breakpoint(self.any_halted(), address, set);
        _ = if set && outcome.is_ok() {
            self.breakpoints.insert((self.pid, address))
        } else {
            self.breakpoints.remove(&(self.pid, address))
        };
        outcome
    }
}
