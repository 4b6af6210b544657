//! Reads the memory that the plugin writes. `plugin/log.h` has the same layout.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::Ordering::{Acquire, Release};

use coreglass_linux::shared::{SharedMemory, memory_file};
use coreglass_model::bytes::Cursor;
use coreglass_model::caveat::Caveat;
use coreglass_model::steps::{MAX_CPUS, MAX_UNPACKED, Step};

use crate::program::Program;

pub const ONE_THREAD: u32 = 1;
pub const ACCESSES: u32 = 2;
pub const STACK_POINTER: u32 = 4;
pub const HOST_SLEEP: u32 = 8;
pub const AT_ONCE: u32 = 16;

const OPTIONS: usize = 256;
const RECORDER: usize = 260;
const IS_OVER: usize = 264;
const LIMIT: usize = 268;
const FORKS: usize = 272;
const CPUS_SEEN: usize = 276;
const IS_LOADED: usize = 280;
const KERNEL_RANGES: usize = 284;
const STAGE_SIZE: usize = 4096;
const STAGES: usize = 4096;
const RING_SIZE: usize = MAX_UNPACKED;
/// The plugin notes none longer: 512 instructions of 16 bytes.
const LONGEST_BLOCK: usize = 8 << 10;

/// Where a ring's counts are, and its bytes.
struct Ring {
    written: usize,
    read: usize,
    bytes: usize,
}

const STEPS: Ring = Ring { written: 0, read: 64, bytes: STAGES + MAX_CPUS as usize * STAGE_SIZE };
const NOTES: Ring = Ring { written: 128, read: 192, bytes: STEPS.bytes + RING_SIZE };

const KERNEL_CODE: usize = NOTES.bytes + RING_SIZE;
const MOST_RANGES: usize = 1 << 16;

pub struct Shared {
    pub file: File,
    memory: SharedMemory,
}

impl Shared {
    pub fn new(options: u32) -> io::Result<Self> {
        let file = memory_file("coreglass-guest")?;
        file.set_len((KERNEL_CODE + 16 * MOST_RANGES) as u64)?;
        let memory = SharedMemory::map(&file)?;
        memory.half(OPTIONS).store(options, Release);
        memory.half(RECORDER).store(std::process::id(), Release);
        Ok(Self { file, memory })
    }

    /// Has the plugin log the stores of this code, which is in order.
    pub fn watch(&self, code: &[Range<u64>]) {
        for (index, range) in code.iter().enumerate() {
            // Where there are too many, the last takes in all that follow.
            let at = KERNEL_CODE + 16 * index.min(MOST_RANGES - 1);
            if index < MOST_RANGES {
                self.memory.word(at).store(range.start, Release);
            }
            self.memory.word(at + 8).store(range.end, Release);
        }
        self.memory.half(KERNEL_RANGES).store(code.len().min(MOST_RANGES) as u32, Release);
    }

    fn drain(&self, ring: &Ring, out: &mut Vec<u8>) {
        let (read, written) =
            (self.memory.word(ring.read), self.memory.word(ring.written).load(Acquire));
        let start = read.load(Acquire);
        let length = written.wrapping_sub(start).min(RING_SIZE as u64) as usize;
        let start = start as usize % RING_SIZE;
        let first = length.min(RING_SIZE - start);
        self.memory.read(ring.bytes + start..ring.bytes + start + first, out);
        self.memory.read(ring.bytes..ring.bytes + length - first, out);
        read.store(written, Release);
    }

    /// Appends the new steps, and tells `program` of the code that they run.
    pub fn read(&self, program: &mut Program, steps: &mut Vec<u8>) {
        // In this order, every block of the steps has been noted.
        self.drain(&STEPS, steps);
        let mut notes = Vec::new();
        self.drain(&NOTES, &mut notes);
        let mut notes = Cursor(&notes);
        let mut next = || {
            let header = [notes.u64()?, notes.u64()?, notes.u64()?, notes.u64()?];
            let size = notes.u64()?;
            Some((header, notes.take(size)?))
        };
        while let Some((header, bytes)) = next() {
            match header {
                // The guest has overwritten this note, and a ring of such takes seconds to decode.
                [0, .., count] if count == 0 || bytes.len() > LONGEST_BLOCK => {}
                [0, id, start, count] => {
                    program.define(id as u32, start, bytes, None, Some(count as usize))
                }
                [2, digest, start, _] => program.add_page(digest, start, bytes),
                [3, digest, ..] => program.enter_page(digest),
                [_, start, size, offset] => {
                    program.map(
                        start..start.saturating_add(size),
                        offset,
                        std::ffi::OsStr::from_bytes(bytes).as_ref(),
                    );
                }
            }
        }
    }

    /// The steps that each CPU was still holding when QEMU ended.
    pub fn leftovers(&self) -> impl Iterator<Item = Vec<u8>> {
        (0..self.memory.half(CPUS_SEEN).load(Acquire).min(MAX_CPUS)).filter_map(|cpu| {
            let stage = STAGES + cpu as usize * STAGE_SIZE;
            let size = (self.memory.half(stage).load(Acquire) as usize * 4).min(STAGE_SIZE - 4);
            let mut steps = Vec::new();
            Step::Cpu(cpu).encode(&mut steps);
            self.memory.read(stage + 4..stage + 4 + size, &mut steps);
            (size > 0).then_some(steps)
        })
    }

    /// From now on the plugin keeps nothing, and never waits.
    pub fn close(&self) {
        self.memory.half(IS_OVER).store(1, Release);
    }

    /// Whether it marks blocks that were cut short, once it has been loaded.
    pub fn marks_cuts(&self) -> Option<bool> {
        self.memory.half(IS_LOADED).load(Acquire).checked_sub(1).map(|state| state > 0)
    }

    pub fn forks(&self) -> u32 {
        self.memory.half(FORKS).load(Acquire)
    }

    /// The limit of the plugin's that the guest has reached, if any.
    pub fn limit(&self) -> Option<Caveat> {
        match self.memory.half(LIMIT).load(Acquire) {
            0 => None,
            limit => Some(Caveat::GuestTooLarge { in_threads: limit > 1 }),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use coreglass_model::event::{Arch, Event};

    use super::*;

    #[test]
    fn blocks_that_the_plugin_never_notes_are_passed_over() {
        let mut notes = Vec::new();
        for (id, count, size) in [(1, 1, LONGEST_BLOCK + 1), (3, 0, 0), (2, 1, LONGEST_BLOCK)] {
            notes
                .extend([0, id, 0x1000, count, size as u64].into_iter().flat_map(u64::to_ne_bytes));
            notes.resize(notes.len() + size, 0x90);
        }
        let (shared, mut program) = (Shared::new(0).unwrap(), Program::new(Arch::X86_64, &[]));
        shared.file.write_all_at(&notes, NOTES.bytes as u64).unwrap();
        shared.memory.word(NOTES.written).store(notes.len() as u64, Release);
        shared.read(&mut program, &mut Vec::new());
        let ids = program.events.iter().filter_map(|event| match event {
            Event::GuestBlock(block) => Some(block.id),
            _ => None,
        });
        assert_eq!(Vec::from_iter(ids), [2]);
    }
}
