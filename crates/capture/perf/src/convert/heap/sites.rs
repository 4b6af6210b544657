//! Finds a block's site from the top of its stack.
//!
//! A block's site is its stack up to the first function that is no allocator's wrapper. Most entries
//! have only a few words of stack. Where those do not reach that far, the site is taken from the
//! last entry like it that had more, and is marked as sampled.

use std::hash::BuildHasher;

use coreglass_heap::Entry;
use coreglass_model::stacks::ReturnAddress;
use coreglass_symbols::data::Site;
use foldhash::HashMap;
use foldhash::quality::FixedState;

use crate::convert::Converter;
use crate::convert::tasks::TaskId;

/// How many words of stack every entry has.
const TOP_WORDS: usize = 6;
const MAX_CACHED: usize = 1 << 16;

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

impl Converter {
    pub(super) fn site(&mut self, entry: &Entry) -> Option<Site> {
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
        let (calls, objects) =
            (&mut self.tasks.processes.get_mut(&entry.pid)?.calls, &mut self.objects);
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
        let site = self.objects.site(stack, !is_whole);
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
        let (mut addresses, _) = self.unwind_entry(entry, stack.to_vec());
        let user = self.first_user(entry.pid, &addresses);
        addresses.truncate(user.map_or(usize::MAX, |depth| depth + 1));
        (self.node_of(entry.time_ns, TaskId::of(entry), &addresses), addresses, user.is_some())
    }
}
