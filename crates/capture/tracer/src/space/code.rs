//! A process's original code: reading it, noticing that it has changed, and recording it.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use coreglass_linux::procfs::{Mapping, parse_maps};
use coreglass_model::event::Mapped;
use coreglass_symbols::AddressSpace;
use foldhash::HashMap;

use super::PAGE;
use crate::Shared;
use crate::modules::Region;
use crate::translate::Step;

/// A TIP of six bytes reaches no further.
const END_OF_CODE: u64 = 1 << 47;

type PageBytes = Box<[u8; PAGE as usize]>;

/// The numbers of the pages that some steps lie in, with one for each time that the path enters a page.
pub fn pages_of(steps: &[Step]) -> impl Iterator<Item = u64> {
    let mut last = None;
    let pages = steps.iter().flat_map(|step| [step.address / PAGE, (step.end() - 1) / PAGE]);
    pages.filter(move |&page| last.replace(page) != Some(page))
}

/// What the recording says that a page holds.
struct Page {
    bytes: PageBytes,
    /// A bit for each byte that the recording has.
    known: [u64; PAGE as usize / 64],
    /// When it last changed.
    epoch: u32,
    /// Its module, and its address there.
    place: (u32, u64),
    /// It cannot change, and `bytes` are all that it holds.
    settled: bool,
    /// The id of `bytes` in the recording, if that has them in one piece.
    content: Option<u32>,
}

pub struct Code {
    shared: Arc<Shared>,
    space: u32,
    /// A thread through which to look at the process.
    pub tid: u32,
    /// Both are held open, because a process can make itself closed to inspection.
    memory: File,
    maps: File,
    regions: AddressSpace<Arc<Region>>,
    pages: HashMap<u64, Page>,
    /// Changeable pages, as they were when the present request first looked at them.
    glimpses: Vec<(u64, PageBytes)>,
    pub epoch: u32,
    /// Regions that have been found since the caller last emptied this.
    pub found: Vec<Arc<Region>>,
    /// Code that has turned out to be changed, likewise.
    pub changed: Vec<Range<u64>>,
    /// The module for its generated code, once it has any.
    pub jit_module: Option<u32>,
}

impl Code {
    pub fn open(shared: Arc<Shared>, space: u32, tid: u32, memory: File) -> io::Result<Self> {
        let (regions, pages, glimpses, found, changed) = Default::default();
        let maps = File::open(shared.procfs.path(tid, "maps"))?;
        Ok(Self {
            shared,
            space,
            tid,
            memory,
            maps,
            regions,
            pages,
            glimpses,
            epoch: 0,
            found,
            changed,
            jit_module: None,
        })
    }

    /// Reads any of the process's memory, and gives how much it could.
    pub fn peek(&self, address: u64, bytes: &mut [u8]) -> usize {
        self.memory.read_at(bytes, address).unwrap_or(0)
    }

    /// The executable region at `address` that code has been fetched from.
    pub fn region(&self, address: u64) -> Option<&Arc<Region>> {
        self.regions.get(address)
    }

    /// Whether code may have been fetched from anywhere in `range`.
    pub fn overlaps(&self, range: &Range<u64>) -> bool {
        self.regions.overlaps(range)
    }

    /// The mappings in `range` may no longer be what they were.
    pub fn forget(&mut self, range: Range<u64>) {
        let pages = range.start / PAGE..range.end.div_ceil(PAGE);
        if pages.end - pages.start < self.pages.len() as u64 {
            for number in pages {
                self.pages.entry(number).and_modify(|page| page.settled = false);
            }
        } else {
            self.pages
                .iter_mut()
                .for_each(|(number, page)| page.settled &= !pages.contains(number));
        }
        self.regions.remove(range);
    }

    /// Makes the next fetch of changeable code read it anew.
    pub fn look_again(&mut self) {
        self.glimpses.clear();
    }

    /// Looks for an executable mapping at `address`, unless one is known.
    pub fn discover(&mut self, address: u64) {
        if self.regions.get(address).is_some() || address >= END_OF_CODE {
            return;
        }
        let holds = |mapping: &Mapping| {
            mapping.executable && (mapping.start..mapping.end).contains(&address)
        };
        if let Some(mapping) = self.mappings().into_iter().find(holds) {
            let region = Arc::new(self.shared.modules().region(
                self.tid,
                &mapping,
                address,
                &mut self.jit_module,
            ));
            self.regions.insert(mapping.start..mapping.end, region.clone());
            self.found.push(region);
        }
    }

    pub fn mappings(&mut self) -> Vec<Mapping> {
        let mut text = Vec::new();
        // It reads as empty once the thread that it was opened through has ended.
        let mut mappings = match self.maps.rewind().and_then(|()| self.maps.read_to_end(&mut text))
        {
            Ok(1..) => parse_maps(&text),
            _ => self.shared.procfs.maps(self.tid).unwrap_or_default(),
        };
        coreglass_recorder::moved_text::restore_files(&self.shared.procfs, self.tid, &mut mappings);
        mappings
    }

    /// See [`crate::translate::Source::fetch`]. Only regions that have been discovered are read.
    pub fn fetch(&mut self, address: u64, bytes: &mut [u8]) -> (usize, bool) {
        let (mut length, mut changeable) = (0, false);
        while length < bytes.len() {
            let at = address.wrapping_add(length as u64);
            let Some((page, may_change)) = self.page(at / PAGE) else { break };
            let rest = &page[(at % PAGE) as usize..];
            let more = rest.len().min(bytes.len() - length);
            bytes[length..length + more].copy_from_slice(&rest[..more]);
            (length, changeable) = (length + more, changeable || may_change);
        }
        (length, changeable)
    }

    /// An id that two pages have only if they hold the same. A page that can change has none.
    pub fn content(&mut self, number: u64) -> Option<u32> {
        let settled = |code: &Self| code.pages.get(&number).filter(|page| page.settled)?.content;
        settled(self).or_else(|| self.page(number).map(drop).and_then(|()| settled(self)))
    }

    fn page(&mut self, number: u64) -> Option<(&PageBytes, bool)> {
        if self.pages.get(&number).is_some_and(|page| page.settled) {
            return Some((&self.pages[&number].bytes, false));
        }
        if let Some(index) = self.glimpses.iter().position(|&(glimpsed, _)| glimpsed == number) {
            return Some((&self.glimpses[index].1, true));
        }
        let changeable = self.regions.get(number * PAGE)?.changeable;
        let mut bytes: PageBytes = Box::new([0; _]);
        self.memory.read_exact_at(&mut *bytes, number * PAGE).ok()?;
        if changeable {
            self.glimpses.push((number, bytes));
        } else {
            self.record_in_page(number * PAGE, &*bytes);
            self.pages.get_mut(&number)?.settled = true;
        }
        self.page(number)
    }

    /// Brings the recording up to date with changeable code as it was fetched.
    pub fn record(&mut self, range: Range<u64>) {
        let mut start = range.start;
        while start < range.end {
            let end = (start + 1).next_multiple_of(PAGE).min(range.end);
            let mut bytes = vec![0; (end - start) as usize];
            if self.fetch(start, &mut bytes) == (bytes.len(), true) {
                self.record_in_page(start, &bytes);
            }
            start = end;
        }
    }

    /// The epoch in which the code of any of these steps last changed.
    pub fn latest_epoch(&self, steps: &[Step]) -> u32 {
        if self.epoch == 0 {
            return 0;
        }
        pages_of(steps)
            .filter_map(|page| self.pages.get(&page))
            .map(|page| page.epoch)
            .max()
            .unwrap_or(0)
    }

    fn record_in_page(&mut self, start: u64, bytes: &[u8]) {
        let Some(region) = self.regions.get(start) else { return };
        let (first, offset) = (start - start % PAGE, (start % PAGE) as usize);
        let place = (region.module, first.wrapping_sub(region.bias));
        let new = || Page {
            bytes: Box::new([0; _]),
            known: [0; _],
            epoch: 0,
            place,
            settled: false,
            content: None,
        };
        let page = self.pages.entry(start / PAGE).or_insert_with(new);
        let within = offset..offset + bytes.len();
        let is_known = |page: &Page, at: usize| page.known[at / 64] >> (at % 64) & 1 == 1;
        let differs = |&at: &usize| is_known(page, at) && page.bytes[at] != bytes[at - offset];
        let changed = match page.known == [0; _] {
            true => None,
            false if page.place != place => Some(0..PAGE as usize),
            false => within
                .clone()
                .find(differs)
                .zip(within.clone().rfind(differs))
                .map(|(a, b)| a..b + 1),
        };
        if let Some(changed) = changed {
            self.epoch += 1;
            page.epoch = self.epoch;
            self.changed.push(first + changed.start as u64..first + changed.end as u64);
        } else if within.clone().all(|at| is_known(page, at)) {
            return;
        }
        if std::mem::replace(&mut page.place, place) != place {
            page.known = [0; _];
        }
        page.bytes[within.clone()].copy_from_slice(bytes);
        match bytes.len() as u64 {
            PAGE => page.known = [u64::MAX; _],
            _ => within.for_each(|at| page.known[at / 64] |= 1 << (at % 64)),
        }
        let (module, address) = (place.0, place.1.wrapping_add(offset as u64));
        let content = self.shared.modules().content(bytes);
        page.content = (bytes.len() as u64 == PAGE).then_some(content);
        self.shared.output.write(Mapped {
            space: self.space,
            epoch: page.epoch,
            start,
            module,
            address,
            content,
        });
    }
}
