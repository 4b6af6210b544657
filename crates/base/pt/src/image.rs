//! The code that was in each address space, epoch by epoch.

use std::ops::{Range, RangeInclusive};

use coreglass_model::event::{Counts, Event, Mapped, Packets};
use foldhash::HashMap;

use crate::tokens::Table;

/// Mappings are listed under the page in which they start, and are no longer than one.
const PAGE: u64 = 4096;

/// All code of a recording, and the tokens that stand for paths through it.
#[derive(Default)]
pub struct Image {
    contents: HashMap<u32, Vec<u8>>,
    /// By space and page, in order of epoch.
    pages: HashMap<(u32, u64), Vec<Mapped>>,
    /// When each space last ran.
    ends_ns: HashMap<u32, u64>,
    pub(crate) token_tables: HashMap<u32, Table>,
}

/// The code at an address.
pub struct Window {
    /// Its module.
    pub module: u32,
    /// The first byte's address in the module.
    pub address: u64,
    /// As far as they are known without a break.
    pub bytes: Vec<u8>,
}

/// Where a decoder gets code from.
pub trait Code {
    /// At most so many bytes from `start`.
    fn read(&self, space: u32, epoch: u32, start: u64, most: usize) -> Window;
    /// The epochs around `epoch` through which nothing in `range` changes. It is asked of all code
    /// that is decoded.
    fn lifetime(&self, space: u32, epoch: u32, range: Range<u64>) -> RangeInclusive<u32>;
}

impl Image {
    /// Keeps the event if it is part of an image, and gives any other back.
    pub fn take(&mut self, event: Event) -> Option<Event> {
        match event {
            Event::Content(mut content) => {
                content.bytes.truncate(PAGE as usize);
                self.contents.insert(content.id, content.bytes);
            }
            Event::Mapped(mapped) => {
                let page = self.pages.entry((mapped.space, mapped.start / PAGE)).or_default();
                page.insert(page.partition_point(|other| other.epoch <= mapped.epoch), mapped);
            }
            Event::TokenTable(part) => self.token_tables.entry(part.id).or_default().add(part),
            Event::Packets(Packets { space, end_ns, .. })
            | Event::Counts(Counts { space, time_ns: end_ns, .. }) => {
                let latest_ns = self.ends_ns.entry(space).or_default();
                *latest_ns = end_ns.max(*latest_ns);
                return Some(event);
            }
            other => return Some(other),
        }
        None
    }

    pub(crate) fn end_ns(&self, space: u32) -> u64 {
        self.ends_ns.get(&space).copied().unwrap_or(0)
    }

    /// All mappings with their bytes, in no order.
    pub fn mappings(&self) -> impl Iterator<Item = (&Mapped, &[u8])> {
        self.pages
            .values()
            .flatten()
            .filter_map(|mapping| Some((mapping, &self.contents.get(&mapping.content)?[..])))
    }

    /// Each mapping that overlaps `range`, with the overlap and its bytes.
    fn overlapping(
        &self,
        space: u32,
        range: Range<u64>,
    ) -> impl Iterator<Item = (&Mapped, Range<u64>, &[u8])> {
        let pages = range.start / PAGE..range.end.div_ceil(PAGE);
        let listed = pages.filter_map(move |page| self.pages.get(&(space, page))).flatten();
        listed.filter_map(move |mapped| {
            if mapped.start >= range.end {
                return None;
            }
            let bytes = self.contents.get(&mapped.content)?;
            let end = mapped.start.saturating_add(bytes.len() as u64).min(range.end);
            let start = mapped.start.max(range.start);
            let within = (start - mapped.start) as usize..(end - mapped.start) as usize;
            (start < end).then(|| (mapped, start..end, &bytes[within]))
        })
    }
}

impl Code for Image {
    fn read(&self, space: u32, epoch: u32, start: u64, most: usize) -> Window {
        let mut window = Window { module: 0, address: start, bytes: vec![0; most] };
        let mut known = vec![false; most];
        let range = start..start.saturating_add(most as u64);
        for (mapped, overlap, bytes) in self.overlapping(space, range) {
            if mapped.epoch > epoch {
                continue;
            }
            let within = (overlap.start - start) as usize..(overlap.end - start) as usize;
            window.bytes[within.clone()].copy_from_slice(bytes);
            known[within].fill(true);
            if overlap.start == start {
                window.module = mapped.module;
                window.address = mapped.address.wrapping_add(start - mapped.start);
            }
        }
        window.bytes.truncate(known.iter().position(|&known| !known).unwrap_or(most));
        window
    }

    fn lifetime(&self, space: u32, epoch: u32, range: Range<u64>) -> RangeInclusive<u32> {
        let (mut first, mut last) = (0, u32::MAX);
        for (mapped, ..) in self.overlapping(space, range) {
            if mapped.epoch <= epoch {
                first = first.max(mapped.epoch);
            } else {
                last = last.min(mapped.epoch - 1);
            }
        }
        first..=last
    }
}
