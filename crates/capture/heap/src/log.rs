//! Reads what the hook writes. Each chunk of its pool has the entries of one thread.

use std::fs::File;
use std::io;
use std::sync::atomic::Ordering;

use coreglass_linux::procfs::Procfs;
use coreglass_model::bytes::Cursor;
use coreglass_model::stacks::ReturnAddress;
use coreglass_recorder::chunks::Pool;

/// What the header's own words are.
const LOGS_ALL: usize = 0;
const LOADS: usize = 1;
const FILTERS: usize = 2;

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
    pub caller: ReturnAddress,
    /// The stack pointer there.
    pub stack_pointer: u64,
    /// The frame pointer there.
    pub frame_pointer: u64,
    /// The stack from there up: mostly a few words, and sometimes a page.
    pub stack: Vec<u8>,
}

/// The recorder's side of the log. Dropping it stops the hooks.
pub struct Log(Pool<()>);

impl Log {
    /// Gives the file too, which must stay open for as long as programs are to find it.
    /// With `logs_all`, small blocks are never sampled, whatever that costs.
    pub fn create(logs_all: bool) -> io::Result<(Self, File)> {
        let (pool, file) = Pool::create(crate::NAME)?;
        pool.header.own(LOGS_ALL).store(logs_all.into(), Ordering::Relaxed);
        let count = |key| Procfs::default().status_number(std::process::id(), key);
        let filters = count("Seccomp_filters").or_else(|| count("Seccomp")).unwrap_or(0);
        pool.header.own(FILTERS).store(filters.into(), Ordering::Relaxed);
        Ok((Self(pool), file))
    }

    /// Whether any program has loaded the hook.
    pub fn was_loaded(&self) -> bool {
        self.0.header.own(LOADS).load(Ordering::Relaxed) > 0
    }

    /// How many entries found no room, or came from another pid namespace.
    pub fn dropped(&self) -> u64 {
        self.0.header.dropped()
    }

    /// Passes on the new entries. Those of each thread are in order.
    pub fn drain(&mut self, mut visit: impl FnMut(Entry)) {
        self.0.drain(|added| {
            let mut rest = Cursor(added.bytes);
            std::iter::from_fn(|| read_entry(&mut rest, added.pid, added.stream))
                .for_each(&mut visit);
        });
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
        caller: ReturnAddress(caller),
        stack_pointer,
        frame_pointer,
        stack,
    })
}
