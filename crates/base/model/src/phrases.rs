//! Finds the parts of a stream of flow that repeat, so that each costs a decoder one look-up.
//!
//! A *phrase* is a state of the decoder and a window of the bytes that follow. Windows are counted as
//! they are met, and the decoder is asked for the meaning of one that is met often. Loops in
//! interpreters and databases then take a look-up for every few hundred blocks.

use std::hash::BuildHasher;

use foldhash::HashMap;
use foldhash::fast::FixedState;

/// The lengths of windows. The longer are tried only while the flow repeats.
const WINDOWS: [usize; 3] = [512, 128, 32];
const COUNTERS: usize = 1 << 15;
/// Making a phrase costs as much as decoding it about so often.
const FIRST_THRESHOLD: u32 = 24;
/// The threshold doubles whenever phrases have gained so many blocks, which bounds their memory.
const BLOCKS_A_DOUBLING: usize = 1 << 20;
const LONGEST_PAUSE: u32 = 512;

struct Phrase<T> {
    state: u32,
    /// Where its window is in [`Phrases::windows`].
    window: u32,
    /// The phrase with the longest window that last came after it. That is tried before any hashing.
    next: Option<u32>,
    meaning: T,
}

/// What a decoder tells [`Phrases`].
pub trait Reader<T> {
    /// Whether a phrase still means that.
    fn still_holds(&self, meaning: &T) -> bool;
    /// What a window means in the present state, and how many blocks that has. It need not use the
    /// whole window, but is worth a phrase only if it uses much of it.
    fn read(&mut self, window: &[u8]) -> Option<(T, usize)>;
}

/// Phrases that each mean a `T`. They are numbered from 0, in the order in which they were made.
pub struct Phrases<T> {
    all: Vec<Phrase<T>>,
    by_hash: HashMap<u64, u32>,
    windows: Vec<u8>,
    /// Part of a window's hash, and how often it has been met since another took the counter.
    counters: Vec<(u32, u32)>,
    /// In all phrases that were ever made.
    blocks: usize,
    /// The phrase that was found last, unless there has been a miss since.
    last: Option<u32>,
    pause: u32,
}

impl<T> Default for Phrases<T> {
    fn default() -> Self {
        let (all, by_hash, windows) = Default::default();
        Self {
            all,
            by_hash,
            windows,
            counters: vec![(0, 0); COUNTERS],
            blocks: 0,
            last: None,
            pause: 0,
        }
    }
}

impl<T> std::ops::Index<u32> for Phrases<T> {
    type Output = T;

    #[inline]
    fn index(&self, phrase: u32) -> &T {
        &self.all[phrase as usize].meaning
    }
}

impl<T> Phrases<T> {
    /// The phrase that `bytes` start with in this `state`. If there is none, the decoder is to take
    /// so many single steps before it asks again. That grows while nothing repeats, as in a compressor.
    #[inline]
    pub fn find(
        &mut self,
        state: u32,
        bytes: &[u8],
        reader: &mut impl Reader<T>,
    ) -> Result<u32, u32> {
        let predicted =
            self.last.and_then(|last| self.all[last as usize].next).zip(bytes.get(..WINDOWS[0]));
        let predicted = predicted.filter(|&(phrase, window)| {
            self.is(phrase, state, window) && reader.still_holds(&self[phrase])
        });
        self.last =
            predicted.map(|(phrase, _)| phrase).or_else(|| self.look_up(state, bytes, reader));
        self.pause = match self.last {
            Some(_) => self.pause / 2,
            None => (self.pause + 1 + self.pause / 8).min(LONGEST_PAUSE),
        };
        self.last.ok_or(self.pause)
    }

    #[inline]
    fn is(&self, phrase: u32, state: u32, window: &[u8]) -> bool {
        let phrase = &self.all[phrase as usize];
        phrase.state == state && self.windows[phrase.window as usize..].starts_with(window)
    }

    fn look_up(&mut self, state: u32, bytes: &[u8], reader: &mut impl Reader<T>) -> Option<u32> {
        let lengths = if self.last.is_some() { &WINDOWS } else { &WINDOWS[WINDOWS.len() - 1..] };
        for window in lengths.iter().filter_map(|&length| bytes.get(..length)) {
            let hash = FixedState::with_seed(state.into()).hash_one(window);
            if let Some(&phrase) = self.by_hash.get(&hash)
                && self.is(phrase, state, window)
                && reader.still_holds(&self[phrase])
            {
                if let Some(last) = self.last.filter(|_| window.len() == WINDOWS[0]) {
                    self.all[last as usize].next = Some(phrase);
                }
                return Some(phrase);
            } else if self.is_frequent(hash)
                && let Some((meaning, blocks)) = reader.read(window)
            {
                self.by_hash.insert(hash, self.all.len() as u32);
                self.all.push(Phrase {
                    state,
                    window: self.windows.len() as u32,
                    next: None,
                    meaning,
                });
                self.windows.extend(window);
                self.blocks += blocks;
            }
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
        self.all.clear();
        self.by_hash.clear();
        self.windows.clear();
        self.last = None;
    }
}
