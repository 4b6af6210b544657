//! Keeps each logged block of a process from its allocation to its end. A forked child starts with none.

use std::ops::Range;
use std::sync::Arc;

use coreglass_heap::{Entry, Kind, NAME};
use coreglass_linux::system::page_size;
use coreglass_model::event::{Cut, HeapEnd};
use coreglass_symbols::AddressSpace;
use coreglass_symbols::data::{LARGE_BLOCK, Site};
use coreglass_symbols::unwind::CodeAt;
use foldhash::HashMap;

use super::ledger::{Amount, Ledger, Origin};
use super::shapes::{Shadow, Shapes};
use crate::convert::Converter;
use crate::convert::output::Output;
use crate::convert::tasks::TaskId;

#[derive(Clone, Copy)]
struct Block {
    origin: Origin,
    site: Site,
    size: u64,
    multiplier: Option<f64>,
}

#[derive(Default)]
struct Thread {
    shadow: Shadow,
    /// What it last freed or unmapped, by address.
    ended: Vec<(u64, Block)>,
}

#[derive(Default)]
pub struct Census {
    ledger: Ledger,
    blocks: HashMap<u64, Block>,
    /// Their sizes are those of their ranges, as parts may be unmapped.
    mappings: AddressSpace<Block>,
    /// Anonymous addresses that cannot be used as yet.
    reserved: AddressSpace<()>,
    threads: HashMap<u32, Thread>,
    /// Each stack's node, its cut and its site.
    shapes: Shapes<(u32, Cut, Site)>,
}

impl Block {
    fn amount(&self) -> Amount {
        Amount::of(self.size, self.multiplier)
    }
}

impl Census {
    /// Writes the changes that are due at this time of the recording.
    pub fn write(&mut self, output: &mut Output, now_ns: u64, end: Option<HeapEnd>) {
        self.ledger.take(now_ns, end).into_iter().for_each(|event| output.push(event));
    }

    pub fn forget_thread(&mut self, tid: u32) {
        self.threads.remove(&tid);
    }

    /// Its addresses may now be other code's.
    pub fn forget_stacks(&mut self) {
        self.shapes = Shapes::default();
    }

    /// The site of the small block that has `address`, and that block's start.
    pub fn small_block(&self, address: u64) -> Option<(Site, u64)> {
        let mut starts =
            (address.saturating_sub(LARGE_BLOCK) / 8..=address / 8).rev().map(|word| 8 * word);
        let (start, block) = starts.find_map(|start| Some((start, self.blocks.get(&start)?)))?;
        (address - start < block.size).then_some((block.site, start))
    }

    fn place(&mut self, time_ns: u64, address: u64, block: Block) {
        if block.origin.is_mapped {
            let range = address..address.saturating_add(block.size);
            self.unmap(time_ns, range.clone());
            self.mappings.insert(range, block);
        } else if let Some(old) = self.blocks.insert(address, block) {
            // Its end was not logged.
            self.ledger.free(time_ns, old.origin, old.amount());
        }
    }

    fn unmap(&mut self, time_ns: u64, range: Range<u64>) -> Vec<(u64, Block)> {
        let mut parts = Vec::new();
        for (whole, &block) in
            self.mappings.overlapping(range.clone()).filter(|_| !range.is_empty())
        {
            let part = whole.start.max(range.start)..whole.end.min(range.end);
            let block = Block { size: part.end - part.start, ..block };
            let blocks = f64::from(part == whole);
            self.ledger.free(time_ns, block.origin, Amount { blocks, ..block.amount() });
            parts.push((part.start, block));
        }
        if !parts.is_empty() {
            self.mappings.remove(range);
        }
        parts
    }
}

impl Converter {
    fn census(&mut self, entry: &Entry) -> Option<&mut Census> {
        let (heaps, born_ns) =
            (&mut self.allocations.as_mut()?.heaps, self.output.elapsed(entry.time_ns));
        Some(self.tasks.processes.entry(entry.pid).or_default().census.get_or_insert_with(|| {
            *heaps += 1;
            Box::new(Census { ledger: Ledger::new(*heaps, born_ns), ..Census::default() })
        }))
    }

    pub(super) fn take_into_census(&mut self, entry: &Entry) {
        let time_ns = self.output.elapsed(entry.time_ns);
        let Some(census) = self.census(entry) else { return };
        // A free can be taken back only until it is written.
        let due =
            if entry.kind == Kind::Kept { Vec::new() } else { census.ledger.take(time_ns, None) };
        let thread = census.threads.entry(entry.tid).or_default();
        thread.shadow.update(entry);
        let (address, mut ended) = (entry.address, std::mem::take(&mut thread.ended));
        let mapped_size = entry.size.checked_next_multiple_of(page_size() as u64).unwrap_or(0);
        let range = address..address.saturating_add(mapped_size);
        match entry.kind {
            Kind::Reserved => census.reserved.insert(range, ()),
            Kind::Closed => {
                for (start, block) in census.unmap(time_ns, range) {
                    census.reserved.insert(start..start + block.size, ());
                }
            }
            Kind::Opened => {
                let parts = census
                    .reserved
                    .overlapping(range.clone())
                    .map(|(whole, ())| whole.start.max(range.start)..whole.end.min(range.end));
                let parts = Vec::from_iter(parts.filter(|part| !part.is_empty()));
                parts.iter().for_each(|part| census.reserved.remove(part.clone()));
                for part in parts {
                    self.add_block(
                        &Entry { address: part.start, ..entry.clone() },
                        part.end - part.start,
                        true,
                    );
                }
            }
            Kind::Freed | Kind::Unmapped => {
                ended.clear();
                if entry.kind == Kind::Unmapped {
                    ended = census.unmap(time_ns, range.clone());
                    (!range.is_empty()).then(|| census.reserved.remove(range));
                } else if let Some(block) = census.blocks.remove(&address) {
                    census.ledger.free(time_ns, block.origin, block.amount());
                    ended.push((address, block));
                }
                let large = ended.iter().filter(|(_, block)| block.size >= LARGE_BLOCK);
                let large = Vec::from_iter(
                    large.map(|&(start, block)| start..start.saturating_add(block.size)),
                );
                census.threads.entry(entry.tid).or_default().ended = ended;
                let data = &mut self.tasks.processes.entry(entry.pid).or_default().data;
                large.into_iter().for_each(|range| Arc::make_mut(data).heap.forget(range));
            }
            Kind::Kept => {
                for &(address, block) in &ended {
                    census.place(time_ns, address, block);
                    census.ledger.take_back_free(time_ns, block.origin, block.amount());
                }
                // A remapping may follow.
                census.threads.entry(entry.tid).or_default().ended = ended;
            }
            // It was a file's, or the allocator's.
            Kind::Remapped if ended.is_empty() => {}
            Kind::Mapped | Kind::Remapped => _ = self.add_block(entry, mapped_size, true),
            Kind::Allocated | Kind::Sampled => _ = self.add_block(entry, entry.size, false),
        }
        due.into_iter().for_each(|event| self.output.push(event));
    }

    fn add_block(&mut self, entry: &Entry, size: u64, is_mapped: bool) -> Option<()> {
        let (stack, cut, site) = self.whole_stack(entry)?;
        let (thread, output) = self.thread(TaskId::of(entry));
        let (origin, time_ns) = (
            Origin { thread: thread.id(output), stack, cut, is_mapped },
            output.elapsed(entry.time_ns),
        );
        let block = Block { origin, site, size, multiplier: entry.multiplier() };
        let census = self.census(entry)?;
        census.place(time_ns, entry.address, block);
        census.ledger.allocate(time_ns, origin, block.amount());
        if size >= LARGE_BLOCK || self.memory.is_some() {
            self.note_block(entry, site, block.multiplier.is_some());
        }
        Some(())
    }

    fn whole_stack(&mut self, entry: &Entry) -> Option<(u32, Cut, Site)> {
        let census = self.census(entry)?;
        let shadow = &census.threads.get(&entry.tid)?.shadow;
        if let Some(known) = census.shapes.find(entry, shadow) {
            return Some(known);
        }
        let (bytes, task) = (shadow.bytes(entry.depth), TaskId::of(entry));
        let (addresses, unwound) = self.unwind_entry(entry, bytes);
        let depth =
            self.first_user(entry.pid, &addresses).map_or(addresses.len(), |depth| depth + 1);
        let site = self.node_of(entry.time_ns, task, &addresses[..depth]);
        // The hook stands in for `pthread_create`, and is no part of the program.
        let process = self.tasks.processes.get(&entry.pid)?;
        let is_hooks = |at| matches!(process.code_at(at), CodeAt::File { binary, .. } if binary.path().to_string_lossy().contains(NAME));
        let own = Vec::from_iter(addresses.iter().copied().filter(|&at| !is_hooks(at)));
        let known =
            (self.node_of(entry.time_ns, task, &own), unwound.cut, self.objects.site(site, false));
        let Census { shapes, threads, .. } = self.census(entry)?;
        if unwound.cut == Cut::Whole {
            shapes.learn(
                entry,
                &threads.get(&entry.tid)?.shadow,
                (&addresses, &unwound.stack_pointers),
                known,
            );
        }
        Some(known)
    }
}
