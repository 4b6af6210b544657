//! Makes a stopped thread run system calls of ours: those that map the arena, and that unmap it.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::time::{Duration, Instant};

use coreglass_linux::procfs::Procfs;
use coreglass_linux::ptrace::{Stop, Tracee};
use coreglass_linux::shared::SharedMemory;
use coreglass_linux::system::file_size_limit;
use coreglass_linux::{error_text, memory};

use crate::Reason;
use crate::arena::{Arena, CODE, Shape};
use crate::calls::{CLOSE, MADVISE, MEMFD_CREATE, MMAP, MPROTECT, MUNMAP};
use crate::registers::{ARGUMENTS, RAX, Registers};

pub(crate) const SYSCALL: [u8; 2] = [0x0f, 0x05];
const MUNLOCK: i64 = 150;
/// Of a limited address space, the arena takes no more than one part in this many.
const FAIR_SHARE: u64 = 8;
const EAGER: Duration = Duration::from_millis(2);

/// Waits for a thread's next stop. If it is ending, it is left to end, and that is an error.
pub fn next_stop(tracee: Tracee, procfs: &Procfs) -> io::Result<Stop> {
    let gone = || io::Error::from_raw_os_error(libc::ESRCH);
    let since = Instant::now();
    // Blocking could hang on a dead first thread, whose end is held back until the others' ends.
    loop {
        match tracee.poll_stop()? {
            Some(Stop::Exiting | Stop::Exec) => return tracee.detach().and(Err(gone())),
            Some(stop) => return Ok(stop),
            None if since.elapsed() < EAGER => std::thread::yield_now(),
            None if procfs.stat(tracee.0).is_none_or(|stat| "ZX".contains(stat.state)) => {
                return Err(gone());
            }
            None => std::thread::sleep(EAGER / 10),
        }
    }
}

/// A thread that is borrowed for our calls, with all signals held back.
struct Borrowed<'a> {
    tracee: Tracee,
    procfs: &'a Procfs,
    registers: Registers,
    /// The address of a `syscall` instruction.
    instruction: u64,
    /// The address of an empty string, which is the arena's name.
    name: u64,
}

/// Runs `work`, and leaves the thread stopped as by an interrupt, with these `registers`.
fn borrow<T>(
    tracee: Tracee,
    procfs: &Procfs,
    registers: Registers,
    work: impl FnOnce(&Borrowed) -> io::Result<T>,
) -> io::Result<T> {
    let (instruction, name) = find_instruction(tracee.0, procfs)?;
    let mask = tracee.blocked_signals()?;
    tracee.block_signals(u64::MAX)?;
    let borrowed = Borrowed { tracee, procfs, registers, instruction, name };
    let outcome = work(&borrowed);
    tracee.set_registers(registers.0)?;
    // Only from this kind of stop does the kernel go on to repeat a call that was interrupted.
    tracee.interrupt()?;
    tracee.resume(0)?;
    let stop = next_stop(tracee, procfs)?;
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
    mappings.retain(|mapping| mapping.executable && !mapping.changeable);
    mappings.sort_by_key(|mapping| mapping.path.as_os_str() != "[vdso]");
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
    fn call(&self, number: i64, arguments: &[u64]) -> io::Result<u64> {
        let mut registers = self.registers;
        registers.forget_call();
        registers.set_rip(self.instruction);
        registers[RAX] = number as u64;
        ARGUMENTS
            .into_iter()
            .zip(arguments)
            .for_each(|(register, &value)| registers[register] = value);
        self.tracee.set_registers(registers.0)?;
        let (mut stops, mut signal) = (0, 0);
        while stops < 2 {
            self.tracee.resume_until_system_call(std::mem::take(&mut signal))?;
            match next_stop(self.tracee, self.procfs)? {
                Stop::SystemCall => stops += 1,
                // It cannot be held back. The process stops, and this thread will once we are done.
                Stop::Signal(libc::SIGSTOP) => signal = libc::SIGSTOP,
                Stop::Signal(_) => return Err(io::Error::other("a system call faulted")),
                _ => {}
            }
        }
        match self.tracee.registers()?.map_or(0, |raw| Registers(raw)[RAX]) as i64 {
            error @ -4095..0 => Err(io::Error::from_raw_os_error(-error as i32)),
            result => Ok(result as u64),
        }
    }

    fn share(&self, descriptor: u64, shape: Shape) -> io::Result<Arena> {
        let path = self.procfs.path(self.tracee.0, &format!("fd/{descriptor}"));
        let file = File::options().read(true).write(true).open(path)?;
        let size = shape.size() as u64;
        file.set_len(size)?;
        let memory = SharedMemory::map(&file)?;
        // It starts inaccessible, or a process that locks its future memory would fill it.
        let flags = (libc::MAP_SHARED | libc::MAP_NORESERVE) as u64;
        let start = self.call(MMAP, &[0, size, libc::PROT_NONE as u64, flags, descriptor, 0])?;
        let arena = Arena::new(memory, start, shape);
        let locks = self
            .procfs
            .status_line(self.tracee.0, "VmLck")
            .is_some_and(|line| line.trim() != "0 kB");
        let code =
            [arena.address(CODE), shape.code as u64, (libc::PROT_READ | libc::PROT_EXEC) as u64];
        let calls = [
            (MUNLOCK, [start, size, 0]),
            (MPROTECT, [start, size, (libc::PROT_READ | libc::PROT_WRITE) as u64]),
            (MPROTECT, code),
            (MADVISE, [start, size, libc::MADV_DONTFORK as u64]),
            (MADVISE, [start, size, libc::MADV_DONTDUMP as u64]),
        ];
        for (number, arguments) in &calls[usize::from(!locks)..] {
            if let Err(error) = self.call(*number, arguments) {
                return self.call(MUNMAP, &[start, size]).and(Err(error));
            }
        }
        Ok(arena)
    }
}

/// Maps an arena into the thread's process. Its descriptors are afterwards as they were.
pub fn map_arena(
    tracee: Tracee,
    procfs: &Procfs,
    registers: Registers,
    counting: bool,
) -> Result<Arena, Reason> {
    let shapes = fitting_shapes(procfs, tracee.0, counting)?;
    let mapped = borrow(tracee, procfs, registers, |thread| {
        let descriptor = thread.call(MEMFD_CREATE, &[thread.name, libc::MFD_CLOEXEC.into()])?;
        let mut arena = Err(io::ErrorKind::OutOfMemory.into());
        for shape in shapes {
            arena = arena.or_else(|_| thread.share(descriptor, shape));
        }
        thread.call(CLOSE, &[descriptor]).and(arena)
    });
    mapped.map_err(|error| Reason::NoArena(error_text(&error)))
}

/// The shapes that a process can spare the address space for, the largest first.
pub fn fitting_shapes(procfs: &Procfs, tid: u32, counting: bool) -> Result<Vec<Shape>, Reason> {
    let most = procfs.address_space_limit(tid).map_or(u64::MAX, |limit| limit / FAIR_SHARE);
    let shapes: Vec<_> =
        Shape::choices(counting).into_iter().filter(|shape| shape.size() as u64 <= most).collect();
    // Shared memory is a file, and we are the ones who size it.
    match (shapes.last(), file_size_limit()) {
        (None, _) => Err(Reason::AddressSpaceLimit),
        (Some(least), Some(limit)) if least.size() as u64 > limit => Err(Reason::FileSizeLimit),
        _ => Ok(shapes),
    }
}

/// Removes the arena. No thread may be in it.
pub fn unmap_arena(
    tracee: Tracee,
    procfs: &Procfs,
    registers: Registers,
    mapped: Range<u64>,
) -> io::Result<()> {
    borrow(tracee, procfs, registers, |thread| {
        thread.call(MUNMAP, &[mapped.start, mapped.end - mapped.start]).map(drop)
    })
}
