//! Finds the runs of packets that repeat, so that each costs one look-up however many edges it has.
//!
//! A *phrase* is a node and a window of the bytes that follow it. It stands for all whole edges in
//! that window. Windows are counted as they are met, and one that is met often becomes a phrase.
//! Loops in interpreters and databases then take a look-up for every eighty edges or so.

use std::hash::BuildHasher;

use foldhash::HashMap;
use foldhash::fast::FixedState;

/// The lengths of windows. The longer are tried only while the flow repeats.
pub const WINDOWS: [usize; 3] = [512, 128, 32];
const COUNTERS: usize = 1 << 15;
/// Making a phrase costs as much as following its edges about so often.
const FIRST_THRESHOLD: u32 = 24;
/// The threshold doubles whenever phrases have gained so many blocks, which bounds their memory.
const BLOCKS_A_DOUBLING: usize = 1 << 20;
const LONGEST_PAUSE: u32 = 512;

/// What a window stands for.
#[derive(Clone, Copy)]
pub struct Phrase {
    /// Where its window is in [`Phrases::windows`].
    window: u32,
    /// The phrase with the longest window that last came after it. That is tried before any hashing.
    next: Option<u32>,
    /// How many of the window's bytes it takes.
    pub length: u16,
    /// Where its last TIP ends, or 0.
    pub after_tip: u16,
}

pub enum Found {
    /// Phrases are numbered in the order in which they were added.
    Phrase(u32),
    /// The window has been met often enough to become one. This is its hash.
    Frequent(u64),
    Nothing,
}

#[derive(Default)]
pub struct Phrases {
    pub all: Vec<Phrase>,
    by_hash: HashMap<u64, u32>,
    windows: Vec<u8>,
    /// Part of a window's hash, and how often it has been met since another took the counter.
    counters: Vec<(u32, u32)>,
    /// In all phrases that were ever made.
    blocks: usize,
    /// How many single edges to follow after a miss. It grows while nothing repeats, as in a compressor.
    pause: u32,
}

impl Phrases {
    #[inline]
    fn has_window(&self, phrase: u32, window: &[u8]) -> bool {
        self.windows[self.all[phrase as usize].window as usize..].starts_with(window)
    }

    /// The phrase that last came after the one `before`, if `bytes` start with its window.
    #[inline]
    pub fn predict(&self, before: u32, bytes: &[u8]) -> Option<u32> {
        let window = bytes.get(..WINDOWS[0])?;
        self.all[before as usize].next.filter(|&next| self.has_window(next, window))
    }

    /// `next` must have the longest window.
    #[inline]
    pub fn link(&mut self, before: u32, next: u32) {
        self.all[before as usize].next = Some(next);
    }

    /// A phrase's bytes are those of the window. Its node and lifetime are still to be checked.
    #[inline]
    pub fn find(&mut self, node: u32, window: &[u8]) -> Found {
        let hash = FixedState::with_seed(node.into()).hash_one(window);
        if let Some(&phrase) =
            self.by_hash.get(&hash).filter(|&&phrase| self.has_window(phrase, window))
        {
            return Found::Phrase(phrase);
        }
        self.counters.resize(COUNTERS, (0, 0));
        let (counter, tag) = (&mut self.counters[hash as usize % COUNTERS], (hash >> 32) as u32);
        *counter = (tag, if counter.0 == tag { counter.1 + 1 } else { 1 });
        if counter.1 < FIRST_THRESHOLD << (self.blocks / BLOCKS_A_DOUBLING).min(24) {
            return Found::Nothing;
        }
        counter.1 = 0;
        Found::Frequent(hash)
    }

    /// Makes a phrase of so many `blocks`. `ends` are its `length` and its `after_tip`.
    pub fn add(&mut self, hash: u64, window: &[u8], ends: [usize; 2], blocks: usize) {
        let [length, after_tip] = ends.map(|end| end as u16);
        self.by_hash.insert(hash, self.all.len() as u32);
        self.all.push(Phrase { window: self.windows.len() as u32, next: None, length, after_tip });
        self.windows.extend(window);
        self.blocks += blocks;
    }

    /// For a phrase whose code has been replaced.
    pub fn forget(&mut self, node: u32, window: &[u8]) {
        self.by_hash.remove(&FixedState::with_seed(node.into()).hash_one(window));
    }

    /// For when their edges are gone.
    pub fn clear(&mut self) {
        self.all.clear();
        self.by_hash.clear();
        self.windows.clear();
    }

    /// Notes that a phrase was followed.
    #[inline]
    pub fn hit(&mut self) {
        self.pause /= 2;
    }

    /// Notes that none was, and gives how many single edges to follow before looking again.
    #[inline]
    pub fn miss(&mut self) -> u32 {
        self.pause = (self.pause + 1 + self.pause / 8).min(LONGEST_PAUSE);
        self.pause
    }
}
