//! The recorder's side of a pool of chunks that hooks write to. `include/pool.h` has the other side.
//!
//! A thread takes a vacant chunk, appends to it and marks it full, and the recorder makes it vacant
//! again. The target may scribble on any of it.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use coreglass_linux::procfs::Procfs;
use coreglass_linux::shared::{SharedMemory, memory_file};
use coreglass_linux::system::{file_size_limit, monotonic_ns};
use coreglass_model::units::SECOND;

/// That of each chunk, and of the header before the first.
pub const CHUNK_SIZE: usize = 32 << 10;
const CHUNKS: usize = 2048;
const SIZE: usize = (1 + CHUNKS) * CHUNK_SIZE;
/// Above these bits, a chunk's state has the ticket that puts it in order.
const STATE_BITS: u32 = 2;
const VACANT: u64 = 0;
const FULL: u64 = 3;

/// Offsets in the header.
#[allow(missing_docs)] // `pool.h` says what each is.
pub mod header {
    pub const PID_NAMESPACE: usize = 8;
    pub const IS_CLOSED: usize = 16;
    pub const DROPPED: usize = 24;
    pub const TICKETS: usize = 32;
    pub const OWN: usize = 40;
    pub const STATES: usize = 64;
}

/// Offsets in a chunk.
#[allow(missing_docs)] // Likewise.
pub mod chunk {
    pub const PID: usize = 0;
    pub const STREAM: usize = 4;
    pub const USED: usize = 8;
    pub const HOLDER: usize = 12;
    pub const BYTES: usize = 16;
}

/// What has been added to a chunk.
pub struct Addition<'a, State> {
    /// The process that has written it.
    pub pid: u32,
    /// Which of the hook's streams it belongs to.
    pub stream: u32,
    /// The new bytes.
    pub bytes: &'a [u8],
    /// What the reader keeps for as long as the chunk is in use.
    pub state: &'a mut State,
}

/// A pool's header, for any thread.
#[derive(Clone)]
pub struct Header(Arc<SharedMemory>);

impl Header {
    /// One of the three words that each hook has its own use for.
    pub fn own(&self, index: usize) -> &AtomicU64 {
        self.0.word(header::OWN + 8 * index)
    }

    /// How many entries hooks have dropped.
    pub fn dropped(&self) -> u64 {
        self.0.word(header::DROPPED).load(Ordering::Relaxed)
    }
}

/// Dropping it stops the hooks.
pub struct Pool<State> {
    /// Its header.
    pub header: Header,
    procfs: Procfs,
    /// How far each chunk has been read.
    read: Vec<(usize, State)>,
    next_sweep_ns: u64,
}

impl<State: Default> Pool<State> {
    /// Gives the file too, which must stay open for as long as programs are to find it.
    pub fn create(name: &str) -> io::Result<(Self, File)> {
        if file_size_limit().is_some_and(|limit| limit < SIZE as u64) {
            return Err(io::Error::other("ulimit -f leaves no room for its log of 64 MiB"));
        }
        let file = memory_file(name)?;
        file.set_len(SIZE as u64)?;
        let (memory, procfs) = (SharedMemory::map(&file)?, Procfs::default());
        let namespace = procfs.0.join("self/ns/pid").metadata().map_or(0, |file| file.ino());
        memory.word(header::PID_NAMESPACE).store(namespace, Ordering::Relaxed);
        let read = std::iter::repeat_with(Default::default).take(CHUNKS).collect();
        Ok((Self { header: Header(memory.into()), procfs, read, next_sweep_ns: 0 }, file))
    }

    /// Passes on what is new, in the order in which the chunks were taken.
    pub fn drain(&mut self, mut visit: impl FnMut(Addition<State>)) {
        let (memory, now_ns) = (&self.header.0, monotonic_ns());
        let sweeps = now_ns >= self.next_sweep_ns;
        if sweeps {
            self.next_sweep_ns = now_ns + SECOND;
        }
        // A chunk that is taken during the search may have a forerunner that the search has passed.
        let last_ticket = memory.word(header::TICKETS).load(Ordering::Acquire);
        let state_of = |index: usize| memory.word(header::STATES + 8 * index);
        let tickets =
            (0..CHUNKS).map(|index| (state_of(index).load(Ordering::Acquire) >> STATE_BITS, index));
        let mut taken =
            Vec::from_iter(tickets.filter(|(ticket, _)| (1..=last_ticket).contains(ticket)));
        taken.sort_unstable();
        let mut bytes = Vec::new();
        for (_, index) in taken {
            let start = (1 + index) * CHUNK_SIZE;
            let field = |offset| memory.half(start + offset).load(Ordering::Acquire);
            let has_ended = |id| id != 0 && !self.procfs.path(id, "").exists();
            let is_done = state_of(index).load(Ordering::Acquire) & FULL == FULL
                || (sweeps && has_ended(field(chunk::HOLDER)));
            let (read, state) = &mut self.read[index];
            let used = (field(chunk::USED) as usize).clamp(*read, CHUNK_SIZE - chunk::BYTES);
            bytes.clear();
            memory.read(start + chunk::BYTES + *read..start + chunk::BYTES + used, &mut bytes);
            visit(Addition {
                pid: field(chunk::PID),
                stream: field(chunk::STREAM),
                bytes: &bytes,
                state,
            });
            *read = used;
            if is_done {
                self.read[index] = Default::default();
                state_of(index).store(VACANT, Ordering::Release);
            }
        }
    }
}

impl<State> Drop for Pool<State> {
    fn drop(&mut self) {
        self.header.0.word(header::IS_CLOSED).store(1, Ordering::Relaxed);
    }
}
