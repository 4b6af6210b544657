//! Finds the parts of a stream of flow that repeat, so that each costs a decoder one look-up.
//!
//! A *phrase* is a state of the decoder and a window of the bytes that follow. Windows are counted as
//! they are met, and the decoder is asked for the meaning of one that is met often. Loops in
//! interpreters and databases then take a look-up for every few hundred blocks.
//!
//! A window is known by its state and a 64-bit hash with a random seed. Comparing its bytes as well would
//! cost more cache misses than all the rest. Two windows of one state are confused once in 2^64, which is
//! less than one report in a billion.

use std::hash::BuildHasher;

use foldhash::HashMap;
use foldhash::fast::RandomState;

/// The lengths of windows. Each is tried only after a phrase of at least the next shorter one.
const WINDOWS: [usize; 3] = [32, 128, 512];
const COUNTERS: usize = 1 << 15;
/// Making a phrase costs as much as decoding it about so often.
const FIRST_THRESHOLD: u32 = 24 / COUNTED_ONE_IN;
/// A counter is seldom in the cache, so windows are counted only at one search in so many, at random.
const COUNTED_ONE_IN: u32 = 4;
/// The threshold doubles whenever phrases have gained so many blocks, which bounds their memory.
const BLOCKS_A_DOUBLING: usize = 1 << 20;
const LONGEST_PAUSE: u32 = 512;

/// What a decoder tells [`Phrases`].
pub trait Reader<T> {
    /// Whether single steps cost so little that the shortest phrase saves no more than finding it takes.
    fn has_cheap_steps(&self) -> bool {
        false
    }
    /// Whether a phrase still means that.
    fn still_holds(&self, meaning: &T) -> bool;
    /// What a window means in the present state, and how many blocks that has. It need not use the
    /// whole window, but is worth a phrase only if it uses much of it.
    fn read(&mut self, window: &[u8]) -> Option<(T, usize)>;
}

/// Phrases that each mean a `T`. They are numbered from 0, in the order in which they were made.
pub struct Phrases<T> {
    meanings: Vec<T>,
    /// By a window's hash, the low half of its state, and its phrase.
    by_hash: HashMap<u64, (u32, u32)>,
    hasher: RandomState,
    /// Part of a window's hash, and how often it has been met since another took the counter.
    counters: Vec<(u32, u32)>,
    /// In all phrases that were ever made.
    blocks: usize,
    /// The length of the window that the last search found, or 0.
    last_length: usize,
    pause: u32,
    /// It steps by the golden ratio, and so falls in with no loop.
    dice: u32,
}

impl<T> Default for Phrases<T> {
    fn default() -> Self {
        let (meanings, by_hash, hasher) = Default::default();
        Self {
            meanings,
            by_hash,
            hasher,
            counters: vec![(0, 0); COUNTERS],
            blocks: 0,
            last_length: 0,
            pause: 0,
            dice: 0,
        }
    }
}

impl<T> std::ops::Index<u32> for Phrases<T> {
    type Output = T;

    #[inline]
    fn index(&self, phrase: u32) -> &T {
        &self.meanings[phrase as usize]
    }
}

impl<T> Phrases<T> {
    /// The phrase that `bytes` start with in this `state`. If there is none, the decoder is to take
    /// so many single steps before it asks again. That grows while nothing repeats, as in a compressor.
    #[inline]
    pub fn find(
        &mut self,
        state: u64,
        bytes: &[u8],
        reader: &mut impl Reader<T>,
    ) -> Result<u32, u32> {
        let found = self.look_up(state, bytes, reader);
        self.pause = match found {
            Some(_) if self.last_length == WINDOWS[0] && reader.has_cheap_steps() => self.pause,
            Some(_) => self.pause / 2,
            None => (self.pause + 1 + self.pause / 8).min(LONGEST_PAUSE),
        };
        found.ok_or(self.pause)
    }

    #[inline]
    fn look_up(&mut self, state: u64, bytes: &[u8], reader: &mut impl Reader<T>) -> Option<u32> {
        let [short, middle, long] = WINDOWS;
        let hash_of = |seed: u64, more: &[u8]| self.hasher.hash_one((seed, more));
        let first = hash_of(state, bytes.get(..short)?);
        let state = state as u32;
        self.dice = self.dice.wrapping_add(0x9e37_79b9);
        let last_length = std::mem::take(&mut self.last_length);
        if let Some(window) = bytes.get(..middle).filter(|_| last_length >= short) {
            // Each byte is hashed once, and no hash waits for another.
            let second = first ^ hash_of(1, &window[short..]);
            let longest = bytes.get(..long).filter(|_| last_length >= middle);
            let third = longest.map(|window| (second ^ hash_of(2, &window[middle..]), window));
            let found = third.and_then(|(third, window)| self.meet(third, state, window, reader));
            if let found @ Some(_) = found.or_else(|| self.meet(second, state, window, reader)) {
                return found;
            }
        }
        self.meet(first, state, &bytes[..short], reader)
    }

    /// A window's phrase. If it has none, it may get one for the next time.
    #[inline(always)]
    fn meet(
        &mut self,
        hash: u64,
        state: u32,
        window: &[u8],
        reader: &mut impl Reader<T>,
    ) -> Option<u32> {
        if let Some(&(own_state, phrase)) = self.by_hash.get(&hash)
            && own_state == state
            && reader.still_holds(&self[phrase])
        {
            self.last_length = window.len();
            return Some(phrase);
        } else if self.dice <= u32::MAX / COUNTED_ONE_IN
            && self.is_frequent(hash)
            && let Some((meaning, blocks)) = reader.read(window)
        {
            self.by_hash.insert(hash, (state, self.meanings.len() as u32));
            self.meanings.push(meaning);
            self.blocks += blocks;
        }
        None
    }

    /// Counts a window, and gives whether it is time to make a phrase of it.
    fn is_frequent(&mut self, hash: u64) -> bool {
        let ((tag, count), own) =
            (&mut self.counters[hash as usize % COUNTERS], (hash >> 32) as u32);
        (*tag, *count) = (own, if *tag == own { *count + 1 } else { 1 });
        let is_due = *count >= FIRST_THRESHOLD << (self.blocks / BLOCKS_A_DOUBLING).min(24);
        if is_due {
            *count = 0;
        }
        is_due
    }

    /// Forgets every phrase.
    pub fn clear(&mut self) {
        self.meanings.clear();
        self.by_hash.clear();
    }
}
