//! Follows each process's heap through the hook's log, in step with its samples.
//!
//! A block's site is its stack up to the first function that is no allocator's wrapper. Most entries
//! have only a few words of stack. Where those do not reach that far, the site is taken from the
//! last entry like it that had more, and is marked as sampled.

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::sync::Arc;

use coreglass_heap::{Entry, Kind, Log};
use coreglass_isa::{Registers, Roles};
use coreglass_model::allocators::is_wrapper;
use coreglass_model::caveat::Caveat;
use coreglass_model::stacks::ReturnAddress;
use coreglass_symbols::data::Site;
use coreglass_symbols::unwind::{CodeAt, Snapshot};
use foldhash::HashMap;
use foldhash::quality::FixedState;

use super::Converter;
use super::tasks::TaskId;

/// How many words of stack every entry has.
const TOP_WORDS: usize = 6;
const MAX_CACHED: usize = 1 << 16;

pub struct Allocations {
    log: Log,
    /// In order of time.
    waiting: VecDeque<Entry>,
    /// By module and address.
    wrappers: HashMap<(u32, u64), bool>,
}

/// What one process's calls to the allocator have turned out to be.
#[derive(Default)]
pub struct Calls {
    /// For each caller, a bit for each word of the stack that has held a return address.
    telling_words: HashMap<ReturnAddress, u8>,
    /// By the hash of a caller and those words: the site, and whether they reach all of it.
    by_top: HashMap<u64, (Site, bool)>,
    /// For those that do not, by that hash and then the stack pointer and the size, as far as given.
    by_likeness: HashMap<(u64, Option<u64>, Option<u64>), Site>,
}

impl Calls {
    fn top_of(&self, entry: &Entry) -> u64 {
        let telling = self.telling_words.get(&entry.caller).copied().unwrap_or(0);
        let mut key = [0; TOP_WORDS];
        for (index, word) in top_words(entry).filter(|(index, _)| telling >> index & 1 == 1) {
            key[index] = word;
        }
        FixedState::default().hash_one((entry.caller, telling, key))
    }
}

fn top_words(entry: &Entry) -> impl Iterator<Item = (usize, u64)> {
    entry.stack.as_chunks().0.iter().take(TOP_WORDS).copied().map(u64::from_le_bytes).enumerate()
}

/// From the closest likeness to the loosest.
fn likenesses(top: u64, entry: &Entry) -> [(u64, Option<u64>, Option<u64>); 3] {
    let (pointer, size) = (Some(entry.stack_pointer), Some(entry.size));
    [(top, pointer, size), (top, pointer, None), (top, None, None)]
}

impl Allocations {
    pub fn new(log: Log) -> Self {
        Self { log, waiting: VecDeque::new(), wrappers: HashMap::default() }
    }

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

impl Converter {
    fn allocations(&mut self) -> Option<&mut Allocations> {
        self.memory.as_mut()?.allocations.as_mut()
    }

    /// Fetches what the target has allocated. Call it before each batch of records.
    pub fn read_allocations(&mut self) {
        if let Some(Allocations { log, waiting, .. }) = self.allocations() {
            let latest_ns =
                coreglass_linux::system::monotonic_ns() + coreglass_model::units::SECOND;
            // One from another time namespace would otherwise wait for ever.
            log.drain(|entry| {
                waiting.push_back(Entry { time_ns: entry.time_ns.min(latest_ns), ..entry })
            });
            waiting.make_contiguous().sort_by_key(|entry| entry.time_ns);
        }
    }

    /// Brings the heaps up to `time_ns`.
    pub(super) fn apply_allocations(&mut self, time_ns: u64) {
        let is_due = |entry: &mut Entry| entry.time_ns <= time_ns;
        while let Some(entry) = self.allocations().and_then(|all| all.waiting.pop_front_if(is_due))
        {
            let site = if entry.kind == Kind::Freed { None } else { self.site(&entry) };
            let Some(process) = self.tasks.processes.get_mut(&entry.pid) else { continue };
            let heap = &mut Arc::make_mut(&mut process.data).heap;
            match site {
                Some(site) => {
                    heap.allocate(entry.address, entry.size, site, entry.kind == Kind::Sampled)
                }
                None => heap.free(entry.address),
            }
        }
    }

    fn site(&mut self, entry: &Entry) -> Option<Site> {
        let calls = &self.tasks.processes.get(&entry.pid)?.calls;
        let (site, is_whole) = match calls.by_top.get(&calls.top_of(entry)) {
            Some(&(site, true)) => return Some(site),
            Some(&known) => known,
            None => self.learn_top(entry)?,
        };
        if is_whole {
            return Some(site);
        }
        let stack =
            (entry.stack.len() > 8 * TOP_WORDS).then(|| self.site_stack(entry, &entry.stack).0);
        let (calls, objects) = (
            &mut self.tasks.processes.get_mut(&entry.pid)?.calls,
            &mut self.memory.as_mut()?.objects,
        );
        let keys = likenesses(calls.top_of(entry), entry);
        let Some(stack) = stack else {
            return Some(
                keys.iter().find_map(|key| calls.by_likeness.get(key).copied()).unwrap_or(site),
            );
        };
        if calls.by_likeness.len() >= MAX_CACHED {
            calls.by_likeness.clear();
        }
        let inferred = objects.site(stack, true);
        calls.by_likeness.extend(keys.map(|key| (key, inferred)));
        Some(objects.site(stack, false))
    }

    fn learn_top(&mut self, entry: &Entry) -> Option<(Site, bool)> {
        let (stack, addresses, is_whole) =
            self.site_stack(entry, &entry.stack[..entry.stack.len().min(8 * TOP_WORDS)]);
        let site = self.memory.as_mut()?.objects.site(stack, !is_whole);
        let calls = &mut self.tasks.processes.get_mut(&entry.pid)?.calls;
        if calls.by_top.len() >= MAX_CACHED {
            *calls = Calls::default();
        }
        // AArch64 may have signed it.
        let is_return =
            |word: u64| addresses[1..].contains(&ReturnAddress(word << 16 >> 16).call());
        let telling = calls.telling_words.entry(entry.caller).or_default();
        top_words(entry)
            .filter(|&(_, word)| is_return(word))
            .for_each(|(index, _)| *telling |= 1 << index);
        // Words that were missing, at the end of a page, may be there next time.
        if is_whole || entry.stack.len() >= 8 * TOP_WORDS {
            calls.by_top.insert(calls.top_of(entry), (site, is_whole));
        }
        Some((site, is_whole))
    }

    /// The node and run-time addresses of the site, and whether `stack` reached past the wrappers.
    fn site_stack(&mut self, entry: &Entry, stack: &[u8]) -> (u32, Vec<u64>, bool) {
        let (task, arch) = (TaskId { pid: entry.pid, tid: entry.tid }, self.context.arch);
        let call = entry.caller.call();
        self.ensure_mapped(entry.time_ns, task, Some(call));
        let mut registers = Registers::new(arch, call, entry.stack_pointer);
        registers.set(Roles::of(arch).frame_pointer, Some(entry.frame_pointer));
        let snapshot = Snapshot { registers, stack: stack.to_vec(), stopped_early: false };
        let process = self.tasks.processes.entry(task.pid).or_default();
        let mut addresses = Vec::new();
        self.unwinder.unwind(&snapshot, &[], |at| process.code_at(at), &mut addresses);
        addresses.extend(addresses.is_empty().then_some(call));
        let allocations = self.memory.as_mut().and_then(|memory| memory.allocations.as_mut());
        let user = allocations.and_then(|Allocations { wrappers, .. }| {
            addresses.iter().position(|&at| match process.code_at(at) {
                CodeAt::File { key, binary, address } => {
                    !*wrappers.entry((key, address)).or_insert_with(|| {
                        binary.symbol(address).is_some_and(|symbol| is_wrapper(&symbol.name))
                    })
                }
                _ => true,
            })
        });
        addresses.truncate(user.map_or(usize::MAX, |depth| depth + 1));
        let mut frames = Vec::new();
        self.add_user_frames(entry.time_ns, task, &addresses, false, &mut frames);
        (self.output.stack(&frames), addresses, user.is_some())
    }
}
