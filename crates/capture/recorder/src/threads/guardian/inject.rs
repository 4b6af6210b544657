//! Makes a stopped thread run system calls of ours: those that map shared memory, and that unmap it.

use std::fs::File;
use std::io;
use std::time::{Duration, Instant};

use coreglass_linux::memory;
use coreglass_linux::procfs::Procfs;
use coreglass_linux::ptrace::{RawRegisters, Stop, SystemCall, Tracee};
use coreglass_linux::shared::SharedMemory;
use coreglass_model::order::Order;

use super::{Guardian, State, gone};
use crate::threads::{Layout, View};

/// x86-64's instruction. Nothing is shared with a process on other machines.
const SYSCALL: [u8; 2] = [0x0f, 0x05];
const EAGER: Duration = Duration::from_millis(2);

/// Memory that is shared with a process.
pub struct Share {
    pub memory: SharedMemory,
    /// Where the process has it.
    pub start: u64,
    pub layout: Layout,
}

impl Share {
    pub fn view(&self) -> View<'_> {
        (&self.memory, self.start, &self.layout)
    }

    pub fn holds(&self, address: u64) -> bool {
        address.wrapping_sub(self.start) < self.layout.mapped
    }

    /// Through a thread that is stopped. No thread may be in it.
    pub fn unmap(self, procfs: &Procfs, tid: u32) -> io::Result<()> {
        let range = [self.start, self.layout.mapped];
        borrow(Tracee(tid), procfs, |thread| thread.call(libc::SYS_munmap, &range).map(drop))
    }
}

impl Guardian {
    /// The process's descriptors are afterwards as they were.
    pub(super) fn share(&mut self, tid: u32, layouts: &[Layout]) -> io::Result<(usize, u64, File)> {
        self.space_of(tid)?;
        let State::Held { owed: 0, .. } = self.thread(tid)?.state else { return Err(gone()) };
        let mut found = None;
        let outcome = borrow(Tracee(tid), &self.procfs, |thread| {
            let flags = libc::MFD_CLOEXEC.into();
            let descriptor = thread.call(libc::SYS_memfd_create, &[thread.name, flags])?;
            let path = self.procfs.path(tid, &format!("fd/{descriptor}"));
            let mapped = File::options().read(true).write(true).open(path).and_then(|file| {
                let mut failure = io::ErrorKind::OutOfMemory.into();
                for (index, layout) in layouts.iter().enumerate() {
                    match thread.map(descriptor, &file, layout) {
                        Ok(share) => return Ok((index, found.insert(share).start, file)),
                        Err(error) => failure = error,
                    }
                }
                Err(failure)
            });
            thread.call(libc::SYS_close, &[descriptor]).and(mapped)
        });
        self.space_of(tid)?.share = found;
        outcome
    }
}

/// A thread that is borrowed for our calls, with all signals held back.
struct Borrowed<'a> {
    tracee: Tracee,
    procfs: &'a Procfs,
    registers: RawRegisters,
    /// The address of a `syscall` instruction.
    instruction: u64,
    /// The address of an empty string, which is the shared memory's name.
    name: u64,
}

/// Runs `work`, and leaves the thread stopped as by an interrupt, with the registers that it had.
fn borrow<T>(
    tracee: Tracee,
    procfs: &Procfs,
    work: impl FnOnce(&Borrowed) -> io::Result<T>,
) -> io::Result<T> {
    let registers = tracee.registers()?.ok_or(io::ErrorKind::Unsupported)?;
    let (instruction, name) = find_instruction(tracee.0, procfs)?;
    let mask = tracee.blocked_signals()?;
    tracee.block_signals(u64::MAX)?;
    let borrowed = Borrowed { tracee, procfs, registers, instruction, name };
    let outcome = work(&borrowed);
    if outcome.as_ref().is_err_and(|error| error.raw_os_error() == Some(libc::ESRCH)) {
        return outcome;
    }
    tracee.set_registers(registers)?;
    // Only from this kind of stop does the kernel go on to repeat a call that was interrupted.
    tracee.interrupt()?;
    tracee.resume(0)?;
    let stop = borrowed.next_stop()?;
    tracee.block_signals(mask)?;
    if stop == Stop::JobControl {
        // So that it says so again as soon as it is resumed.
        tracee.interrupt()?;
    }
    outcome
}

/// Finds the bytes of `syscall` in the vDSO or failing that in other code, and a zero beside them.
fn find_instruction(tid: u32, procfs: &Procfs) -> io::Result<(u64, u64)> {
    let mut mappings = procfs.maps(tid)?;
    mappings.retain(|mapping| {
        mapping.executable && !mapping.changeable && mapping.inode > 0
            || mapping.path.as_os_str() == "[vdso]"
    });
    mappings.order_by_key(|mapping| mapping.inode > 0);
    let found = mappings.iter().find_map(|mapping| {
        let bytes =
            memory::read(tid, mapping.start, (mapping.end - mapping.start).min(1 << 20) as usize);
        let find = |wanted: &[u8]| {
            Some(mapping.start + bytes.windows(wanted.len()).position(|w| w == wanted)? as u64)
        };
        Some((find(&SYSCALL)?, find(b"\0")?))
    });
    found.ok_or_else(|| io::Error::other("its code cannot be read"))
}

impl Borrowed<'_> {
    /// If the thread is ending, that is left for the guardian's loop to find, and is an error.
    fn next_stop(&self) -> io::Result<Stop> {
        let since = Instant::now();
        let is_dead =
            || self.procfs.stat(self.tracee.0).is_none_or(|stat| "ZX".contains(stat.state));
        // Blocking could hang on a dead first thread, whose end is held back until the others' ends.
        loop {
            match self.tracee.poll_stop()? {
                Some(stop) => return Ok(stop),
                None if since.elapsed() < EAGER => std::thread::yield_now(),
                None if is_dead() => return Err(gone()),
                None => std::thread::sleep(EAGER / 10),
            }
        }
    }

    fn call(&self, number: i64, arguments: &[u64]) -> io::Result<u64> {
        let mut registers = self.registers;
        registers.prepare_call(self.instruction, &SystemCall::new(number, arguments));
        self.tracee.set_registers(registers)?;
        let (mut stops, mut signal) = (0, 0);
        while stops < 2 {
            self.tracee.resume_until_system_call(std::mem::take(&mut signal))?;
            match self.next_stop()? {
                Stop::SystemCall => stops += 1,
                // It cannot be held back. The process stops, and this thread will once we are done.
                Stop::Signal(libc::SIGSTOP) => signal = libc::SIGSTOP,
                Stop::Signal(_) => return Err(io::Error::other("a system call faulted")),
                _ => {}
            }
        }
        match self.tracee.registers()?.map_or(0, |registers| registers.result()) {
            error @ -4095..0 => Err(io::Error::from_raw_os_error(-error as i32)),
            result => Ok(result as u64),
        }
    }

    fn map(&self, descriptor: u64, file: &File, layout: &Layout) -> io::Result<Share> {
        file.set_len(layout.size)?;
        let (memory, size) = (SharedMemory::map(file)?, layout.mapped);
        // It starts inaccessible, or a process that locks its future memory would fill it.
        let flags = (libc::MAP_SHARED | libc::MAP_NORESERVE) as u64;
        let start = self.call(libc::SYS_mmap, &[0, size, 0, flags, descriptor, 0])?;
        let code = start.next_multiple_of(layout.alignment) + layout.code.start;
        let code_size = layout.code.end - layout.code.start;
        let [writable, executable] =
            [libc::PROT_WRITE, libc::PROT_EXEC].map(|right| (libc::PROT_READ | right) as u64);
        let locked = self.procfs.status_line(self.tracee.0, "VmLck");
        let prepare = || {
            if locked.is_some_and(|line| line.trim() != "0 kB") {
                self.call(libc::SYS_munlock, &[start, size])?;
            }
            self.call(libc::SYS_mprotect, &[start, size, writable])?;
            // A process that may not make memory executable may still map it so.
            self.call(libc::SYS_mprotect, &[code, code_size, executable]).or_else(|_| {
                let (flags, offset) = (flags | libc::MAP_FIXED as u64, code - start);
                self.call(libc::SYS_mmap, &[code, code_size, executable, flags, descriptor, offset])
            })?;
            self.call(libc::SYS_madvise, &[start, size, libc::MADV_DONTFORK as u64])?;
            self.call(libc::SYS_madvise, &[start, size, libc::MADV_DONTDUMP as u64])
        };
        match prepare() {
            Ok(_) => Ok(Share { memory, start, layout: layout.clone() }),
            Err(error) => self.call(libc::SYS_munmap, &[start, size]).and(Err(error)),
        }
    }
}
