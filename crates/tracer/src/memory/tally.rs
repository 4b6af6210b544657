//! Adds up where accesses were served, and writes the sums to the recording.

use std::collections::BTreeMap;

use coreglass_memory::caches::MAX_LEVELS;
use coreglass_model::event::{Served, Simulated};
use coreglass_symbols::stacks::Frame;
use foldhash::HashMap;

use crate::Output;

const PAGE: u64 = 4096;
/// So that an event stays well below the size of a chunk.
const ROWS_PER_EVENT: usize = 20_000;

/// How many accesses each level served, and then memory.
type Counts = [u64; MAX_LEVELS + 1];

/// What the accesses of a row have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    pub thread: u32,
    pub object: u32,
    /// The instruction, or the page.
    pub place: Frame,
    pub reads: bool,
    pub writes: bool,
}

#[derive(Default)]
pub struct Tally {
    /// A row keeps its number until [`Self::clear`], so that instructions can remember theirs.
    pub rows: Vec<Counts>,
    numbers: HashMap<Key, u32>,
    /// By row and page.
    misses: HashMap<(u32, u64), Counts>,
    keys: Vec<Key>,
}

impl Tally {
    pub fn row(&mut self, key: Key) -> u32 {
        *self.numbers.entry(key).or_insert_with(|| {
            self.rows.push(Counts::default());
            self.keys.push(key);
            self.rows.len() as u32 - 1
        })
    }

    /// For an access of a row that was served at `depth`, beyond the first level.
    #[inline]
    pub fn add_miss(&mut self, row: u32, address: u64, depth: usize) {
        self.misses.entry((row, address / PAGE)).or_default()[depth] += 1;
    }

    /// Writes what has been added since the last time.
    pub fn flush(&mut self, output: &Output) {
        let mut pages: HashMap<Key, Counts> = HashMap::default();
        for ((row, page), counts) in self.misses.drain() {
            let place = Frame { module: 0, address: page * PAGE };
            let total = pages.entry(Key { place, ..self.keys[row as usize] }).or_default();
            total.iter_mut().zip(counts).for_each(|(total, count)| *total += count);
        }
        let rows = self.keys.iter().copied().zip(self.rows.iter_mut().map(std::mem::take));
        let time_ns = output.now_ns();
        let write = |event: Simulated| output.write(Simulated { time_ns, ..event });
        in_batches(rows, |thread, by_instruction| {
            write(Simulated { thread, by_instruction, ..Simulated::default() })
        });
        in_batches(pages.into_iter(), |thread, by_page| {
            write(Simulated { thread, by_page, ..Simulated::default() })
        });
    }

    /// Forgets the rows, which must have been flushed.
    pub fn clear(&mut self) {
        *self = Self::default();
    }
}

/// In order of address, which compresses well.
fn in_batches(rows: impl Iterator<Item = (Key, Counts)>, mut write: impl FnMut(u32, Vec<Served>)) {
    let mut by_thread: BTreeMap<u32, Vec<Served>> = BTreeMap::new();
    for (Key { thread, object, place: Frame { module, address }, reads, writes }, counts) in rows {
        if let Some(last) = counts.iter().rposition(|&count| count > 0) {
            let served =
                Served { module, address, object, reads, writes, counts: counts[..=last].into() };
            by_thread.entry(thread).or_default().push(served);
        }
    }
    for (thread, mut rows) in by_thread {
        rows.sort_unstable_by_key(|row| (row.module, row.address, row.object));
        rows.chunks(ROWS_PER_EVENT).for_each(|rows| write(thread, rows.into()));
    }
}
