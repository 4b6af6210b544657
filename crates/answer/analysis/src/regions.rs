//! The parts into which a program's client requests divide its run, and which of that is collected.

use std::collections::BTreeMap;
use std::ops::Range;

use coreglass_model::event::{PartEnd, Region};
use coreglass_model::order::Order;

/// Those of a recording.
#[derive(Default)]
pub struct Regions {
    by_thread: BTreeMap<u32, Vec<Region>>,
    /// In order, within each process.
    pub ends: Vec<PartEnd>,
}

/// A time for which a program had itself collected.
pub struct Marked<'a> {
    /// What it called the dump that followed, which may be nothing.
    pub label: &'a str,
    /// When.
    pub window_ns: Range<u64>,
}

impl Regions {
    /// Takes a thread's next.
    pub fn add(&mut self, region: Region) {
        let first = Region { thread: region.thread, is_collected: true, ..Region::default() };
        self.by_thread.entry(region.thread).or_insert_with(|| vec![first]).push(region);
    }

    /// A thread's, in order. It has none if it was collected throughout, in part 0.
    pub fn of(&self, thread: u32) -> &[Region] {
        self.by_thread.get(&thread).map_or(&[], Vec::as_slice)
    }

    /// The part in which a thread collects its work in a stretch, if it does. Counts go by its last region.
    pub fn part(&self, thread: u32, stretch: u64) -> Option<u32> {
        let all = self.of(thread);
        let begun = &all[..all.partition_point(|region| region.first_stretch <= stretch)];
        begun.last().map_or(Some(0), |region| region.is_collected.then_some(region.part))
    }

    /// In order of time. Each is of the thread that made the most requests.
    pub fn marked(&self) -> Vec<Marked<'_>> {
        let mut by_part = BTreeMap::<u32, Vec<Range<u64>>>::new();
        let mut threads = Vec::from_iter(self.by_thread.values());
        threads.order_by_key(|regions| std::cmp::Reverse(regions.len()));
        for regions in threads {
            let mut own = BTreeMap::<u32, Vec<Range<u64>>>::new();
            for (index, region) in regions.iter().enumerate() {
                let (next, windows) = (regions.get(index + 1), own.entry(region.part).or_default());
                // What comes before a request to start was not asked for, though it ran with collection on.
                let is_before_start =
                    next.is_some_and(|next| next.is_collected && next.part == region.part);
                let window_ns = region.time_ns..next.map_or(u64::MAX, |next| next.time_ns);
                windows.extend((region.is_collected && !is_before_start).then_some(window_ns));
            }
            own.into_iter().for_each(|(part, windows)| _ = by_part.entry(part).or_insert(windows));
        }
        let mut marked = Vec::new();
        for (part, windows) in by_part {
            let end = self.ends.iter().find(|end| end.part == part);
            let label = end.map_or(Some(""), |end| end.label.as_deref());
            marked.extend(
                windows
                    .into_iter()
                    .filter_map(|window_ns| Some(Marked { label: label?, window_ns })),
            );
        }
        marked.order_by_key(|marked| marked.window_ns.start);
        marked
    }
}
