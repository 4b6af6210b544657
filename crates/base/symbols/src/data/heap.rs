//! Which allocation site each byte of one process's heap last came from.
//!
//! A small block belongs to its site until another takes its place, which spares following its
//! `free`. A large one may go back to the kernel, and so is followed.

use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;

use crate::AddressSpace;

/// The size from which a block is large. The hook has the same.
pub const LARGE_BLOCK: u64 = 16 << 10;
const GRAIN: u64 = 16;
const PAGE: u64 = 4096;
const PAGES: usize = 512;
const SPAN: u64 = PAGE * PAGES as u64;
/// How many pages away a block that was not logged may find one that was.
const NEIGHBOURHOOD: [i64; 5] = [0, -1, 1, -2, 2];

/// An allocation site, by a number of the caller's choosing. 0 is none.
pub type Site = u16;

#[derive(Clone)]
struct Page {
    sites: [Site; (PAGE / GRAIN) as usize],
    /// Not every block in it was logged.
    is_sampled: bool,
}

/// Shared with the parent process until either changes it.
type Span = Arc<[Option<Box<Page>>; PAGES]>;

/// The block at an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    /// Where it was allocated.
    pub site: Site,
    /// That is an estimate, from the blocks around it that were logged.
    pub is_sampled: bool,
    /// Its first address, if it is large.
    pub start: Option<u64>,
}

/// One process's heap.
#[derive(Clone, Default)]
pub struct Heap {
    small: HashMap<u64, Span>,
    /// Each with its site and its bounds.
    large: AddressSpace<(Site, Range<u64>)>,
    /// Goes up whenever a range that [`Self::find`] has narrowed may have changed.
    pub generation: u64,
}

impl Heap {
    /// Takes a new block. `is_sampled` says that others around it may have gone unlogged.
    pub fn allocate(&mut self, address: u64, size: u64, site: Site, is_sampled: bool) {
        let range = address..address.saturating_add(size.max(1));
        if size >= LARGE_BLOCK {
            self.forget(range.clone());
            return self.large.insert(range.clone(), (site, range));
        }
        for number in range.start / PAGE..range.end.div_ceil(PAGE) {
            let span = self
                .small
                .entry(number / PAGES as u64)
                .or_insert_with(|| Arc::new([const { None }; _]));
            let page = Arc::make_mut(span)[number as usize % PAGES].get_or_insert_with(|| {
                self.generation += 1;
                Box::new(Page { sites: [0; _], is_sampled: false })
            });
            let grains = grains(&range, number);
            // A sampled block stands for others, which have replaced more of the same site's.
            let former = page.sites[grains.start];
            if is_sampled && former != site {
                page.sites
                    .iter_mut()
                    .for_each(|site| *site = if *site == former { 0 } else { *site });
            }
            page.sites[grains].fill(site);
            page.is_sampled |= is_sampled;
        }
    }

    /// Ends the block that starts at `address`, if it is a large one.
    pub fn free(&mut self, address: u64) {
        if let Some((_, range)) = self.large.get(address).filter(|block| block.1.start == address) {
            self.large.remove(range.clone());
            self.generation += 1;
        }
    }

    /// No block is in `range` any more.
    pub fn forget(&mut self, range: Range<u64>) {
        if range.is_empty() {
            return;
        }
        self.generation += 1;
        self.large.remove(range.clone());
        let spans = range.start / SPAN..range.end.div_ceil(SPAN);
        let keys: Vec<u64> = match spans.end - spans.start < self.small.len() as u64 {
            true => spans.collect(),
            false => self.small.keys().copied().filter(|key| spans.contains(key)).collect(),
        };
        for key in keys {
            let Some(span) = self.small.get_mut(&key) else { continue };
            let first = key * PAGES as u64;
            for number in
                (range.start / PAGE).max(first)..range.end.div_ceil(PAGE).min(first + PAGES as u64)
            {
                let (index, grains) = (number as usize % PAGES, grains(&range, number));
                match (&span[index], grains.len() as u64 == PAGE / GRAIN) {
                    (None, _) => {}
                    (Some(_), true) => Arc::make_mut(span)[index] = None,
                    (Some(_), false) => Arc::make_mut(span)[index]
                        .iter_mut()
                        .for_each(|page| page.sites[grains.clone()].fill(0)),
                }
            }
        }
    }

    #[inline]
    fn page(&self, number: u64) -> Option<&Page> {
        self.small.get(&(number / PAGES as u64))?[number as usize % PAGES].as_deref()
    }

    /// The site of the small block at `address`, or 0. `None` if its page has never had one.
    #[inline]
    pub fn small_site(&self, address: u64) -> Option<Site> {
        Some(self.page(address / PAGE)?.sites[(address % PAGE / GRAIN) as usize])
    }

    /// The large block at `address`. It narrows `same` as [`Self::find`] does.
    pub fn find_large(&self, address: u64, same: &mut Range<u64>) -> Option<Block> {
        let (site, range) = self.large.find(address, same)?;
        Some(Block { site: *site, is_sampled: false, start: Some(range.start) })
    }

    /// The block at `address`. It narrows `same` to addresses for which the answer is the same.
    pub fn find(&self, address: u64, same: &mut Range<u64>) -> Option<Block> {
        let page = self.page(address / PAGE);
        let unit = match (page, self.small.contains_key(&(address / SPAN))) {
            (Some(_), _) => 0,
            (None, true) => PAGE,
            (None, false) => SPAN,
        };
        if let Some(site @ 1..) = self.small_site(address) {
            *same = address..address;
            return Some(Block {
                site,
                is_sampled: page.is_some_and(|page| page.is_sampled),
                start: None,
            });
        } else if let Some(block) = self.find_large(address, same) {
            return Some(block);
        }
        let start = address - address.checked_rem(unit).unwrap_or(0);
        *same = same.start.max(start)..same.end.min(start.saturating_add(unit));
        self.estimate(address)
    }

    /// A site of the nearest sampled page, chosen by the bytes that each is known to have there.
    fn estimate(&self, address: u64) -> Option<Block> {
        let near = NEIGHBOURHOOD
            .iter()
            .filter_map(|&step| self.page((address / PAGE).wrapping_add_signed(step)));
        near.take_while(|page| page.is_sampled).find_map(|page| {
            let mut known = page.sites.iter().filter(|&&site| site != 0);
            let choice = (address / GRAIN).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
            let site = *known.nth((choice as usize).checked_rem(known.clone().count())?)?;
            Some(Block { site, is_sampled: true, start: None })
        })
    }
}

/// The grains of a page that `range` touches.
fn grains(range: &Range<u64>, page: u64) -> Range<usize> {
    let start = page * PAGE;
    let (from, to) = (range.start.saturating_sub(start), (range.end - start).min(PAGE));
    (from / GRAIN) as usize..to.div_ceil(GRAIN) as usize
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const GRAINS: u64 = 8192;

    proptest! {
        #![proptest_config(coreglass_testkit::seeded(64))]

        #[test]
        fn the_latest_block_owns_each_address(blocks in prop::collection::vec((0..GRAINS, 1..2048u64, any::<bool>()), 1..24)) {
            // It lies across two spans.
            let address = |grain: u64| SPAN - GRAINS * GRAIN / 2 + grain * GRAIN;
            let (mut heap, mut owners) = (Heap::default(), vec![0; 2 * GRAINS as usize]);
            for (site, (start, length, is_freed)) in (1..).zip(blocks) {
                heap.allocate(address(start), length * GRAIN, site, false);
                let is_gone = is_freed && length * GRAIN >= LARGE_BLOCK;
                owners[start as usize..(start + length) as usize].fill(if is_gone { 0 } else { site });
                if is_gone {
                    heap.free(address(start));
                }
            }
            for (grain, owner) in (0..).zip(owners) {
                let found = heap.find(address(grain), &mut (0..u64::MAX));
                prop_assert_eq!(found.map_or(0, |block| block.site), owner);
            }
        }
    }
}
