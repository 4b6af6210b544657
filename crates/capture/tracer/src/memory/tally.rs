//! Adds up where accesses were served, and writes the sums to the recording.

use std::collections::BTreeMap;

use coreglass_memory::caches::MAX_LEVELS;
use coreglass_model::event::{Served, Simulated};
use coreglass_model::order::Order;
use coreglass_symbols::stacks::Frame;
use foldhash::HashMap;

use crate::Output;

const PAGE: u64 = 4096;
/// So that an event stays well below the size of a chunk.
pub const ROWS_PER_EVENT: usize = 20_000;
const RECENT: usize = 1 << 14;

/// How many accesses each level served, and then memory.
type Counts = [u64; MAX_LEVELS + 1];

/// What the accesses of a row have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    pub thread: u32,
    pub object: u32,
    /// The instruction, or the page.
    pub place: Frame,
    /// If it neither reads nor writes, it is a fetch of instructions.
    pub reads: bool,
    pub writes: bool,
}

impl Key {
    fn is_fetch(&self) -> bool {
        !self.reads && !self.writes
    }
}

/// A page's misses, of one thread, object and kind of access.
#[derive(Clone, Copy, Default)]
struct PageMisses {
    page: u64,
    group: u32,
    counts: [u32; MAX_LEVELS],
}

struct Row {
    counts: Counts,
    /// The first row with the same key but for the place. Fetches have none, as they are not counted by page.
    group: Option<u32>,
}

pub struct Tally {
    rows: Vec<Row>,
    keys: Vec<Key>,
    groups: HashMap<Key, u32>,
    /// By group and page.
    pages: HashMap<(u32, u64), Counts>,
    /// It spares most lookups of those.
    recent_pages: Vec<PageMisses>,
}

impl Default for Tally {
    fn default() -> Self {
        let (rows, keys, groups, pages) = Default::default();
        Self { rows, keys, groups, pages, recent_pages: vec![<_>::default(); RECENT] }
    }
}

impl Tally {
    pub fn add_row(&mut self, key: Key) {
        let place = Frame { module: 0, address: 0 };
        let group = *self.groups.entry(Key { place, ..key }).or_insert(self.rows.len() as u32);
        self.rows
            .push(Row { counts: Counts::default(), group: (!key.is_fetch()).then_some(group) });
        self.keys.push(key);
    }

    pub fn key(&self, row: u32) -> Key {
        self.keys[row as usize]
    }

    /// An access was served at `depth`, beyond the first level.
    #[inline]
    pub fn add_miss(&mut self, row: u32, address: u64, depth: usize) {
        let Row { counts, group } = &mut self.rows[row as usize];
        counts[depth] += 1;
        let (page, Some(group)) = (address / PAGE, *group) else { return };
        let index = (page as usize).wrapping_add(group as usize * 0x9e37) % RECENT;
        let recent = &mut self.recent_pages[index];
        if (recent.page, recent.group) != (page, group) {
            let new = PageMisses { page, group, ..PageMisses::default() };
            std::mem::replace(recent, new).add_to(&mut self.pages);
        }
        recent.counts[depth - 1] += 1;
    }

    /// Writes the misses since the last time. The rest of each row's `totals` are hits.
    pub fn flush(&mut self, totals: &[u64], output: &Output) {
        self.recent_pages.iter_mut().for_each(|page| std::mem::take(page).add_to(&mut self.pages));
        let pages = self.pages.drain().map(|((group, page), counts)| {
            let place = Frame { module: 0, address: page * PAGE };
            (Key { place, ..self.keys[group as usize] }, counts)
        });
        let rows = self.keys.iter().zip(&mut self.rows).zip(totals).map(|((&key, row), total)| {
            let mut counts = std::mem::take(&mut row.counts);
            counts[0] = if key.is_fetch() { 0 } else { total.saturating_sub(counts.iter().sum()) };
            (key, counts)
        });
        let time_ns = output.now_ns();
        let write = |event: Simulated| output.write(Simulated { time_ns, ..event });
        let (rows, fetches): (Vec<_>, Vec<_>) =
            rows.filter(|(_, counts)| *counts != [0; _]).partition(|(key, _)| !key.is_fetch());
        in_batches(fetches.into_iter(), |thread, fetches| {
            write(Simulated { thread, fetches, ..Simulated::default() })
        });
        in_batches(rows.into_iter(), |thread, by_instruction| {
            write(Simulated { thread, by_instruction, ..Simulated::default() })
        });
        in_batches(pages, |thread, by_page| {
            write(Simulated { thread, by_page, ..Simulated::default() })
        });
    }
}

impl PageMisses {
    fn add_to(self, pages: &mut HashMap<(u32, u64), Counts>) {
        if self.counts != [0; _] {
            let totals = &mut pages.entry((self.group, self.page)).or_default()[1..];
            totals
                .iter_mut()
                .zip(self.counts)
                .for_each(|(total, count)| *total += u64::from(count));
        }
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
        rows.order_by_key(|row| (row.module, row.address, row.object));
        rows.chunks(ROWS_PER_EVENT).for_each(|rows| write(thread, rows.into()));
    }
}
