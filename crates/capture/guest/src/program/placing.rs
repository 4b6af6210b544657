//! Finds the file that has a block, wherever the guest has put that and whatever else it has run there.

use std::cmp::Reverse;
use std::ops::Range;

use super::pages::{PAGE, Page};
use super::{File, Placed, Program};

/// The likeness from which a page is a file's: as a rule, where relocating has changed the addresses in it, and
/// for a kernel that patches itself throughout.
const ALIKE: [u64; 3] = [950, 850, 500];
/// So many of a page's blocks are searched for in all files, as a few may have been patched.
const MOST_SEARCHES: u8 = 6;
/// Pages are forgotten when there are more, and then only exact bytes give a block its file.
const MOST_PAGES: usize = 1 << 16;
/// Moved code is known by so many bytes, and by one more for each doubling of the places that it could be.
const FEWEST_TELLING_BYTES: u32 = 8;
const MOST_MOVES: usize = 64;

impl Program {
    /// A machine has run code in a page.
    pub fn add_page(&mut self, digest: u64, start: u64, bytes: &[u8]) {
        let mut page = Page {
            start,
            bytes: bytes[..bytes.len().min(PAGE as usize)].into(),
            owner: None,
            searches: 0,
        };
        let places =
            (0..self.given).map(|file| Placed { file, bias: 0 }).chain(self.moved.iter().copied());
        page.owner = self.likest(&page, places);
        if page.owner.is_some() {
            page.bytes = Box::default();
        }
        if self.pages.len() < MOST_PAGES {
            self.pages.insert(digest, page);
        }
    }

    /// The next block to be defined is in this page.
    pub fn enter_page(&mut self, digest: u64) {
        self.next_page = Some(digest);
    }

    /// Of these places, the one that is most like a page if any is enough so, and of equals the first.
    fn likest(&self, page: &Page, places: impl Iterator<Item = Placed>) -> Option<Placed> {
        let least = |Placed { file, bias }| {
            ALIKE[if self.files[file].patches_itself { 2 } else { usize::from(bias != 0) }]
        };
        let ranked = places.filter_map(|placed| {
            Some((self.likeness(page, placed).filter(|&found| found >= least(placed))?, placed))
        });
        ranked.min_by_key(|ranked| Reverse(ranked.0)).map(|best| best.1)
    }

    fn likeness(&self, page: &Page, Placed { file, bias }: Placed) -> Option<u64> {
        let (binary, start) = (&self.files[file].binary, page.start.wrapping_sub(bias));
        let overlaps = |(code, _): (Range<u64>, _)| {
            code.start < start.saturating_add(PAGE) && start < code.end
        };
        binary.code_segments().any(overlaps).then(|| page.likeness(binary, bias))?
    }

    fn has_bytes(&self, Placed { file, bias }: Placed, start: u64, code: &[u8]) -> bool {
        let address = start.wrapping_sub(bias);
        !code.is_empty()
            && self.files[file].binary.code(address..address.saturating_add(code.len() as u64))
                == code
    }

    /// Each place at which a copy of a given file could have the code at `start`.
    fn possible_moves(&self, start: u64) -> impl Iterator<Item = Placed> {
        self.files[..self.given].iter().enumerate().flat_map(move |(file, File { binary, .. })| {
            let segments = binary
                .code_segments()
                .map(|(own, _)| own.start..own.start.saturating_add(binary.code(own).len() as u64));
            let addresses = segments.flat_map(move |own| {
                own.clone()
                    .skip((start.wrapping_sub(own.start) % PAGE) as usize)
                    .step_by(PAGE as usize)
            });
            addresses.map(move |address| Placed { file, bias: start.wrapping_sub(address) })
        })
    }

    fn add_move(&mut self, found: Placed) {
        if !self.moved.contains(&found) && self.moved.len() < MOST_MOVES {
            self.moved.push(found);
        }
    }

    /// Where the guest has put a copy of a file that has exactly this code at `start`, for want of its page.
    fn find_moved(&mut self, start: u64, code: &[u8]) -> Option<Placed> {
        if let Some(&known) =
            self.moved.iter().rfind(|&&placed| self.has_bytes(placed, start, code))
        {
            return Some(known);
        }
        let mut count = 0u64;
        let fits = self.possible_moves(start).inspect(|_| count += 1);
        let [found] =
            Vec::from_iter(fits.filter(|&placed| self.has_bytes(placed, start, code)))[..]
        else {
            return None;
        };
        let is_telling = code.len() >= (FEWEST_TELLING_BYTES + count.checked_ilog2()?) as usize;
        is_telling.then(|| self.add_move(found)).map(|()| found)
    }

    /// The file of the page that has this code at `start`. `exact` is one that has the same code there.
    fn owner_of(
        &mut self,
        digest: u64,
        start: u64,
        code: &[u8],
        exact: Option<Placed>,
    ) -> Option<Placed> {
        let page = self.pages.get(&digest)?;
        // Nothing speaks against a file that has no symbols, or keeps code among its data.
        if let Some(owner) =
            page.owner.or(exact.filter(|&placed| self.likeness(page, placed).is_none()))
        {
            return Some(owner);
        } else if page.searches == MOST_SEARCHES || code.len() < FEWEST_TELLING_BYTES as usize {
            return None;
        }
        let fits = self
            .possible_moves(start)
            .filter(|&placed| self.has_bytes(placed, start, code))
            .take(MOST_MOVES);
        let owner = self.likest(page, fits);
        owner.into_iter().for_each(|found| self.add_move(found));
        self.pages
            .entry(digest)
            .and_modify(|page| (page.owner, page.searches) = (owner, page.searches + 1));
        owner
    }

    /// The file that has a block, and whether that has the very same bytes.
    pub(super) fn place(&mut self, start: u64, code: &[u8]) -> Option<(Placed, bool)> {
        let holders = Vec::from_iter(self.holders(start, 1).map(|holder| holder.0));
        let exact = holders.iter().copied().find(|&placed| self.has_bytes(placed, start, code));
        let page = self.next_page.take().filter(|digest| self.pages.contains_key(digest));
        let fitting = match page {
            Some(digest) => self.owner_of(digest, start, code, exact),
            None => exact.or_else(|| self.follows_moves.then(|| self.find_moved(start, code))?),
        };
        let is_exact = fitting.is_some_and(|placed| self.has_bytes(placed, start, code));
        match fitting {
            Some(Placed { file, .. }) => self.tally.explained(
                file,
                page.map(|_| start / PAGE),
                is_exact || self.files[file].patches_itself,
            ),
            None => self.tally.unexplained(holders.iter().map(|holder| holder.file), start / PAGE),
        }
        for &other in holders.iter().filter(|_| fitting.is_some()) {
            if !self.has_bytes(other, start, code) {
                self.tally.outranked(other.file);
            }
        }
        let placed = fitting.or(holders.first().copied().filter(|_| page.is_none()))?;
        // The last block of a page may be in what follows the file's code.
        let address = start.wrapping_sub(placed.bias);
        let is_inside =
            !self.files[placed.file].binary.code(address..address.saturating_add(1)).is_empty();
        is_inside.then_some((placed, is_exact))
    }
}
