//! Reads what the hook writes. Each chunk of its pool has the entries of one thread.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::sync::atomic::Ordering;

use coreglass_linux::procfs::Procfs;
use coreglass_model::bytes::Cursor;
use coreglass_model::stacks::ReturnAddress;
use coreglass_recorder::chunks::Pool;

/// What the header's own words are.
const SETTINGS: usize = 0;
const LOADS: usize = 1;
/// The bytes of a line of stack.
pub const LINE: usize = 64;
/// The hook sends no more lines of one stack.
const MOST_LINES: usize = (128 << 10) / LINE + 2;
/// A block counts as so many bytes more for sampling.
const BLOCK_WEIGHT: f64 = 64.0;

/// What the hook logs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// Which call each part of the heap came from.
    Sites = 0,
    /// Blocks with their whole stacks and their ends.
    Census = 2,
    /// The sites of large blocks alone.
    LargeSites = 4,
}

/// What an [`Entry`] says of its block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// It was allocated.
    Allocated,
    /// So were others just before it, which were not logged.
    Sampled,
    /// It is about to be freed. Outside a census, only large blocks are followed that far.
    Freed,
    /// What the thread was last about to free or unmap is still there, as a resizing has failed.
    Kept,
    /// It is anonymous memory that was mapped.
    Mapped,
    /// What the thread was last about to unmap is now here.
    Remapped,
    /// These addresses are about to be unmapped.
    Unmapped,
    /// They are anonymous, and were mapped with no access.
    Reserved,
    /// They were given access.
    Opened,
    /// That was taken away.
    Closed,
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
    pub caller: ReturnAddress,
    /// The stack pointer there.
    pub stack_pointer: u64,
    /// The frame pointer there.
    pub frame_pointer: u64,
    /// The stack from there up: mostly a few words, and sometimes a page.
    pub stack: Vec<u8>,
    /// In a census, how long the stack is instead.
    pub depth: usize,
    /// And its lines that have changed since the thread's last entry, each with its index from the top.
    pub lines: Vec<(usize, [u8; LINE])>,
    /// The bytes of the strata that it was sampled for, or 0 if it stands for itself.
    pub weight: u64,
}

impl Entry {
    /// How many blocks like it it stands for, if it is a sample.
    pub fn multiplier(&self) -> Option<f64> {
        (self.weight > 0).then(|| self.weight as f64 / (self.size as f64 + BLOCK_WEIGHT))
    }
}

/// The recorder's side of the log. Dropping it stops the hooks.
pub struct Log {
    pool: Pool<()>,
    /// What it is for.
    pub purpose: Purpose,
    /// By thread, the lines whose entry has yet to come.
    lines: HashMap<u32, Vec<(usize, [u8; LINE])>>,
}

impl Log {
    /// Gives the file too, which must stay open for as long as programs are to find it.
    /// With `logs_all`, small blocks are never sampled, whatever that costs.
    pub fn create(purpose: Purpose, logs_all: bool) -> io::Result<(Self, File)> {
        let (pool, file) = Pool::create(crate::NAME)?;
        let count = |key| Procfs::default().status_number(std::process::id(), key);
        let filters = count("Seccomp_filters").or_else(|| count("Seccomp")).unwrap_or(0);
        let settings = (purpose as u64 | u64::from(logs_all)) << 32 | u64::from(filters);
        pool.header.own(SETTINGS).store(settings, Ordering::Relaxed);
        Ok((Self { pool, purpose, lines: HashMap::new() }, file))
    }

    /// Whether any program has loaded the hook.
    pub fn was_loaded(&self) -> bool {
        self.pool.header.own(LOADS).load(Ordering::Relaxed) > 0
    }

    /// How many entries found no room, or came from another pid namespace.
    pub fn dropped(&self) -> u64 {
        self.pool.header.dropped()
    }

    /// Passes on the new entries. Those of each thread are in order.
    pub fn drain(&mut self, mut visit: impl FnMut(Entry)) {
        let Self { pool, purpose, lines } = self;
        pool.drain(|added| {
            let (mut rest, tid) = (Cursor(added.bytes), added.stream);
            let mut waiting = lines.remove(&tid).unwrap_or_default();
            while let Some(first) = rest.u64() {
                if first >> 63 == 1 {
                    let Some(bytes) = rest.take(LINE as u64).and_then(<[u8]>::first_chunk) else {
                        break;
                    };
                    let index = Some(first as u32 as usize).filter(|&index| index < MOST_LINES);
                    waiting.extend(index.map(|index| (index, *bytes)));
                } else if let Some(entry) = read_entry(&mut rest, first, (added.pid, tid), *purpose)
                {
                    visit(Entry { lines: std::mem::take(&mut waiting), ..entry });
                } else {
                    break;
                }
            }
            lines.extend((!waiting.is_empty()).then_some((tid, waiting)));
        });
    }
}

fn read_entry(
    fields: &mut Cursor,
    time_ns: u64,
    (pid, tid): (u32, u32),
    purpose: Purpose,
) -> Option<Entry> {
    use Kind::{
        Allocated, Closed, Freed, Kept, Mapped, Opened, Remapped, Reserved, Sampled, Unmapped,
    };
    let (address, size, caller) = (fields.u64()?, fields.u64()?, ReturnAddress(fields.u64()?));
    let (stack_pointer, frame_pointer, weight) = (fields.u64()?, fields.u64()?, fields.u64()?);
    let kinds =
        [Allocated, Sampled, Freed, Kept, Mapped, Remapped, Unmapped, Reserved, Opened, Closed];
    let (kind, stack_size) = (*kinds.get(fields.u32()? as usize)?, fields.u32()?);
    let (stack, depth) = match purpose {
        Purpose::Census => (Vec::new(), (stack_size as usize).min(MOST_LINES * LINE)),
        _ => (fields.take(stack_size.into())?.to_vec(), 0),
    };
    let lines = Vec::new();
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
        depth,
        lines,
        weight,
    })
}
