//! The log of a command that is being recorded: chunks that are emptied and used again.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use coreglass_linux::procfs::Procfs;
use coreglass_linux::shared::{SharedMemory, memory_file};
use coreglass_linux::system::{file_size_limit, monotonic_ns};
use coreglass_model::crossing::Position;
use coreglass_model::event::Event;
use coreglass_model::units::SECOND;

use super::decoder::Decoder;
use super::{CHUNK_SIZE, chunk, header};

const CHUNKS: usize = 2048;
const SIZE: usize = (1 + CHUNKS) * CHUNK_SIZE;
/// Above these bits, a chunk's state has the ticket that puts it in order.
const STATE_BITS: u32 = 2;
const VACANT: u64 = 0;
const FULL: u64 = 3;

/// The recorder's side of the log. Dropping it stops the hooks.
pub struct Pool {
    memory: Arc<SharedMemory>,
    procfs: Procfs,
    /// How far each chunk has been read.
    read: Vec<(usize, Position)>,
    decoder: Decoder,
    next_sweep_ns: u64,
}

/// A way to reset the enclaves' working sets.
pub struct Resets(Arc<SharedMemory>);

impl Resets {
    /// Each process answers in its log.
    pub fn ask(&self) {
        self.0.half(header::RESETS).fetch_add(1, Ordering::Release);
    }
}

impl Pool {
    /// Gives the file too, which must stay open for as long as programs are to find it.
    pub fn create() -> io::Result<(Self, File)> {
        if file_size_limit().is_some_and(|limit| limit < SIZE as u64) {
            return Err(io::Error::other("ulimit -f leaves no room for its log of 64 MiB"));
        }
        let file = memory_file(crate::NAME)?;
        file.set_len(SIZE as u64)?;
        let (memory, procfs) = (Arc::new(SharedMemory::map(&file)?), Procfs::default());
        let namespace = procfs.0.join("self/ns/pid").metadata().map_or(0, |file| file.ino());
        memory.word(header::PID_NAMESPACE).store(namespace, Ordering::Relaxed);
        let (read, decoder) = (vec![Default::default(); CHUNKS], Decoder::default());
        Ok((Self { memory, procfs, read, decoder, next_sweep_ns: 0 }, file))
    }

    /// Sets the recording's time zero, before which calls are left out.
    pub fn start_at(&mut self, start_ns: u64) {
        self.decoder.window_ns.start = start_ns;
    }

    /// For another thread.
    pub fn resets(&self) -> Resets {
        Resets(self.memory.clone())
    }

    /// What is new, up to `end_ns`.
    pub fn drain(&mut self, end_ns: u64) -> Vec<Event> {
        self.decoder.window_ns.end = end_ns;
        let now_ns = monotonic_ns();
        let sweeps = now_ns >= self.next_sweep_ns;
        if sweeps {
            self.next_sweep_ns = now_ns + SECOND;
        }
        // A chunk that is taken during the search may have a forerunner that the search has passed.
        let last_ticket = self.memory.word(header::TICKETS).load(Ordering::Acquire);
        let state = |index: usize| self.memory.word(header::STATES + 8 * index);
        let tickets =
            (0..CHUNKS).map(|index| (state(index).load(Ordering::Acquire) >> STATE_BITS, index));
        let mut taken =
            Vec::from_iter(tickets.filter(|(ticket, _)| (1..=last_ticket).contains(ticket)));
        taken.sort_unstable();
        let mut bytes = Vec::new();
        for (_, index) in taken {
            let start = (1 + index) * CHUNK_SIZE;
            let field = |offset| self.memory.half(start + offset).load(Ordering::Acquire);
            let has_ended = |pid| pid != 0 && !self.procfs.path(pid, "").exists();
            let is_done = state(index).load(Ordering::Acquire) & FULL == FULL
                || (sweeps && has_ended(field(chunk::PID)));
            let (read, position) = &mut self.read[index];
            let used = (field(chunk::USED) as usize).clamp(*read, CHUNK_SIZE - chunk::BYTES);
            bytes.clear();
            self.memory.read(start + chunk::BYTES + *read..start + chunk::BYTES + used, &mut bytes);
            self.decoder.read(field(chunk::STREAM), position, &bytes);
            *read = used;
            if is_done {
                self.read[index] = Default::default();
                state(index).store(VACANT, Ordering::Release);
            }
        }
        self.decoder.count_dropped(self.memory.word(header::DROPPED).load(Ordering::Relaxed));
        self.decoder.take_events()
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.memory.word(header::IS_CLOSED).store(1, Ordering::Relaxed);
    }
}
