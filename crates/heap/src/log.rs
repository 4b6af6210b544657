//! Reads the mapping that the hook writes. The target may scribble on any of it.
//!
//! After a header it is a pool of chunks. A thread takes a vacant one, appends entries to it, and
//! marks it full; the reader makes it vacant again.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::Ordering;

use coreglass_linux::procfs::Procfs;
use coreglass_linux::shared::{SharedMemory, memory_file};
use coreglass_linux::system::{file_size_limit, monotonic_ns};
use coreglass_model::bytes::Cursor;
use coreglass_model::units::SECOND;

const CHUNKS: usize = 2048;
const CHUNK_SIZE: usize = 32 << 10;
const SIZE: usize = (1 + CHUNKS) * CHUNK_SIZE;

mod header {
    pub const PID_NAMESPACE: usize = 0;
    pub const LOGS_ALL: usize = 8;
    pub const IS_CLOSED: usize = 16;
    pub const LOADS: usize = 24;
    pub const DROPPED: usize = 32;
    pub const STATES: usize = 64;
}

mod chunk {
    pub const PID: usize = 0;
    pub const TID: usize = 4;
    pub const USED: usize = 8;
    pub const ENTRIES: usize = 16;

    pub const VACANT: u32 = 0;
    pub const FULL: u32 = 2;
}

/// What an [`Entry`] says of its block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// It was allocated.
    Allocated,
    /// So were others just before it, which were not logged.
    Sampled,
    /// It is about to be freed. Only large blocks are followed that far.
    Freed,
}

/// One call to the allocator.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// When, on `CLOCK_MONOTONIC`.
    pub time_ns: u64,
    /// The process.
    pub pid: u32,
    /// The thread.
    pub tid: u32,
    /// What happened.
    pub kind: Kind,
    /// The block's first address.
    pub address: u64,
    /// Its bytes.
    pub size: u64,
    /// Where the call returns to.
    pub caller: u64,
    /// The stack pointer there.
    pub stack_pointer: u64,
    /// The frame pointer there.
    pub frame_pointer: u64,
    /// The stack from there up: mostly a few words, and sometimes a page.
    pub stack: Vec<u8>,
}

/// The recorder's side of the log. Dropping it stops the hooks.
pub struct Log {
    memory: SharedMemory,
    procfs: Procfs,
    /// How much of each chunk has been read.
    taken: Vec<usize>,
    next_sweep_ns: u64,
}

impl Log {
    /// Gives the file too, which must stay open for as long as programs are to find it.
    /// With `logs_all`, small blocks are never sampled, whatever that costs.
    pub fn create(logs_all: bool) -> io::Result<(Self, File)> {
        if file_size_limit().is_some_and(|limit| limit < SIZE as u64) {
            return Err(io::Error::other("ulimit -f leaves no room for its log"));
        }
        let file = memory_file(crate::NAME)?;
        file.set_len(SIZE as u64)?;
        let (memory, procfs) = (SharedMemory::map(&file)?, Procfs::default());
        let namespace = procfs.0.join("self/ns/pid").metadata().map_or(0, |file| file.ino());
        memory.word(header::PID_NAMESPACE).store(namespace, Ordering::Relaxed);
        memory.word(header::LOGS_ALL).store(logs_all.into(), Ordering::Relaxed);
        Ok((Self { memory, procfs, taken: vec![0; CHUNKS], next_sweep_ns: 0 }, file))
    }

    /// Whether any program has loaded the hook.
    pub fn was_loaded(&self) -> bool {
        self.memory.word(header::LOADS).load(Ordering::Relaxed) > 0
    }

    /// How many entries found no room, or came from another pid namespace.
    pub fn dropped(&self) -> u64 {
        self.memory.word(header::DROPPED).load(Ordering::Relaxed)
    }

    /// Passes on the new entries. Those of each thread come in runs that are in order.
    pub fn drain(&mut self, mut visit: impl FnMut(Entry)) {
        let now_ns = monotonic_ns();
        let sweeps = now_ns >= self.next_sweep_ns;
        if sweeps {
            self.next_sweep_ns = now_ns + SECOND;
        }
        let mut bytes = Vec::new();
        for (index, taken) in self.taken.iter_mut().enumerate() {
            let state = self.memory.half(header::STATES + 4 * index);
            let was = state.load(Ordering::Acquire);
            if was == chunk::VACANT {
                continue;
            }
            let start = (1 + index) * CHUNK_SIZE;
            let field = |offset| self.memory.half(start + offset);
            let has_ended = |tid| tid != 0 && !self.procfs.path(tid, "").exists();
            let is_done = was == chunk::FULL
                || (sweeps && has_ended(field(chunk::TID).load(Ordering::Acquire)));
            let [used, pid, tid] =
                [chunk::USED, chunk::PID, chunk::TID].map(|at| field(at).load(Ordering::Acquire));
            let used = (used as usize).clamp(*taken, CHUNK_SIZE - chunk::ENTRIES);
            bytes.clear();
            self.memory
                .read(start + chunk::ENTRIES + *taken..start + chunk::ENTRIES + used, &mut bytes);
            let mut rest = Cursor(&bytes);
            std::iter::from_fn(|| read_entry(&mut rest, pid, tid)).for_each(&mut visit);
            *taken = if is_done { 0 } else { used };
            if is_done {
                [chunk::USED, chunk::TID]
                    .into_iter()
                    .for_each(|at| field(at).store(0, Ordering::Relaxed));
                state.store(chunk::VACANT, Ordering::Release);
            }
        }
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        self.memory.word(header::IS_CLOSED).store(1, Ordering::Relaxed);
    }
}

fn read_entry(fields: &mut Cursor, pid: u32, tid: u32) -> Option<Entry> {
    let (time_ns, address, size) = (fields.u64()?, fields.u64()?, fields.u64()?);
    let (caller, stack_pointer, frame_pointer) = (fields.u64()?, fields.u64()?, fields.u64()?);
    let kind = *[Kind::Allocated, Kind::Sampled, Kind::Freed].get(fields.u32()? as usize)?;
    let stack_size = fields.u32()?;
    let stack = fields.take(stack_size.into())?.to_vec();
    Some(Entry {
        time_ns,
        pid,
        tid,
        kind,
        address,
        size,
        caller,
        stack_pointer,
        frame_pointer,
        stack,
    })
}
