//! Follows each process's heap through the hook's log, in step with its samples.

mod census;
mod ledger;
mod shapes;
mod sites;

use std::collections::VecDeque;
use std::sync::Arc;

pub use census::Census;
use coreglass_heap::{Entry, Kind, Log, Purpose};
use coreglass_isa::{Registers, Roles};
use coreglass_linux::system::monotonic_ns;
use coreglass_model::allocators::is_wrapper;
use coreglass_model::caveat::Caveat;
use coreglass_model::units::SECOND;
use coreglass_symbols::data::Site;
use coreglass_symbols::unwind::{CodeAt, Snapshot, Unwound};
use foldhash::HashMap;
pub use sites::Calls;

use super::Converter;
use super::tasks::TaskId;

pub struct Allocations {
    log: Log,
    /// In order of time.
    waiting: VecDeque<Entry>,
    /// When the log was last read.
    read_ns: u64,
    /// By module and address.
    wrappers: HashMap<(u32, u64), bool>,
    /// How many heaps have had a census.
    heaps: u32,
}

impl Allocations {
    pub fn caveats(&self) -> impl Iterator<Item = Caveat> {
        let unloaded = (!self.log.was_loaded()).then(|| Caveat::HeapUnfollowed {
            cause: "the allocation hook could not be loaded: the program is static or privileged, \
                    or runs under ulimit -v"
                .into(),
        });
        let dropped = Some(self.log.dropped()).filter(|&count| count > 0);
        unloaded
            .into_iter()
            .chain(dropped.map(|allocations| Caveat::AllocationsUnlogged { allocations }))
    }
}

impl TaskId {
    fn of(entry: &Entry) -> Self {
        Self { pid: entry.pid, tid: entry.tid }
    }
}

impl Converter {
    /// Makes it follow the target's allocations, from before the first record.
    pub fn follow_heap(&mut self, log: Log) {
        let (waiting, read_ns, wrappers, heaps) = Default::default();
        self.allocations = Some(Allocations { log, waiting, read_ns, wrappers, heaps });
    }

    /// Fetches what the target has allocated. Call it before each batch of records, which is complete up to `needed_ns`.
    pub fn read_allocations(&mut self, needed_ns: u64) {
        // While batches queue up, the entries wait in the log, whose room is bounded.
        let Some(Allocations { log, waiting, read_ns, .. }) =
            self.allocations.as_mut().filter(|all| all.read_ns <= needed_ns)
        else {
            return;
        };
        *read_ns = monotonic_ns();
        // One from another time namespace would otherwise wait for ever.
        let latest_ns = *read_ns + SECOND;
        log.drain(|entry| {
            waiting.push_back(Entry { time_ns: entry.time_ns.min(latest_ns), ..entry })
        });
        waiting.make_contiguous().sort_by_key(|entry| entry.time_ns);
    }

    /// Brings the heaps up to `time_ns`.
    pub(super) fn apply_allocations(&mut self, time_ns: u64) {
        while let Some(Allocations { log, waiting, .. }) = &mut self.allocations
            && let Some(entry) = waiting.pop_front_if(|entry| entry.time_ns <= time_ns)
        {
            match log.purpose {
                Purpose::Census => self.take_into_census(&entry),
                _ if entry.kind == Kind::Freed => self.forget_block(entry.pid, entry.address),
                _ => {
                    if let Some(site) = self.site(&entry) {
                        self.note_block(&entry, site, entry.kind == Kind::Sampled);
                    }
                }
            }
        }
    }

    fn note_block(&mut self, entry: &Entry, site: Site, is_sampled: bool) {
        if let Some(process) = self.tasks.processes.get_mut(&entry.pid) {
            Arc::make_mut(&mut process.data).heap.allocate(
                entry.address,
                entry.size,
                site,
                is_sampled,
            );
            self.place_block(entry, site);
        }
    }

    fn forget_block(&mut self, pid: u32, address: u64) {
        if let Some(process) = self.tasks.processes.get_mut(&pid) {
            Arc::make_mut(&mut process.data).heap.free(address);
        }
    }

    /// The run-time addresses of the frames in an entry's `stack`, of which there is at least one.
    fn unwind_entry(&mut self, entry: &Entry, stack: Vec<u8>) -> (Vec<u64>, Unwound) {
        let (task, arch, call) = (TaskId::of(entry), self.context.arch, entry.caller.call());
        self.ensure_mapped(entry.time_ns, task, Some(call));
        let mut registers = Registers::new(arch, call, entry.stack_pointer);
        registers.set(Roles::of(arch).frame_pointer, Some(entry.frame_pointer));
        let (snapshot, mut addresses) =
            (Snapshot { registers, stack, stopped_early: false }, Vec::new());
        let unwound = self.unwind((entry.time_ns, task), &snapshot, &[], &mut addresses);
        addresses.extend(addresses.is_empty().then_some(call));
        (addresses, unwound)
    }

    /// The depth of the first frame that is no allocator's wrapper.
    fn first_user(&mut self, pid: u32, addresses: &[u64]) -> Option<usize> {
        let (process, wrappers) =
            (self.tasks.processes.get(&pid)?, &mut self.allocations.as_mut()?.wrappers);
        addresses.iter().position(|&at| match process.code_at(at) {
            CodeAt::File { key, binary, address } => {
                !*wrappers.entry((key, address)).or_insert_with(|| {
                    binary.symbol(address).is_some_and(|symbol| is_wrapper(&symbol.name))
                })
            }
            _ => true,
        })
    }

    fn node_of(&mut self, time_ns: u64, task: TaskId, addresses: &[u64]) -> u32 {
        let mut frames = Vec::new();
        self.add_user_frames(time_ns, task, addresses, false, &mut frames);
        self.output.stack(&frames)
    }
}
