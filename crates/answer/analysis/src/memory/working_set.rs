//! Adds up the pages that were touched, by region and by interval.

use std::collections::BTreeMap;

use coreglass_model::event::{Placed, Touched, TouchedRegion};
use foldhash::HashMap;

/// How often each count was seen, for its median.
#[derive(Default)]
pub(crate) struct Counts {
    /// Over whole intervals, and over short ones.
    times: [BTreeMap<u64, u64>; 2],
}

impl Counts {
    pub fn add(&mut self, pages: u64, is_short: bool) {
        *self.times[usize::from(is_short)].entry(pages).or_default() += 1;
    }

    /// The lower median, which start-up does not move. Short intervals count only if all are.
    pub fn usual(&self) -> u64 {
        let times = &self.times[usize::from(self.times[0].is_empty())];
        let (half, mut passed) = (times.values().sum::<u64>().div_ceil(2), 0);
        let reaches_half = |&(_, &count): &(&u64, &u64)| {
            passed += count;
            passed >= half
        };
        times.iter().find(reaches_half).map_or(0, |(&pages, _)| pages)
    }

    pub fn peak(&self) -> u64 {
        self.times.iter().filter_map(|times| times.keys().next_back()).max().copied().unwrap_or(0)
    }

    pub fn intervals(&self) -> u64 {
        self.times.iter().flat_map(BTreeMap::values).sum()
    }
}

/// A process, a path, and for a mapping that has no path its start. A file's mappings are one.
pub(crate) type RegionKey = (u32, String, u64);

#[derive(Default)]
pub(crate) struct Region {
    pub process: String,
    /// As last seen, but huge if it ever was.
    pub latest: TouchedRegion,
    pub pages: Counts,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Interval {
    pub end_ns: u64,
    pub pages: u64,
    pub huge: bool,
    /// Some process was counted for at least half of it.
    pub is_whole: bool,
    pub resets: u32,
}

#[derive(Default)]
pub(crate) struct WorkingSet {
    /// 0 if it was not recorded.
    pub page_size: u64,
    pub regions: HashMap<RegionKey, Region>,
    /// By their start. Those before a reset are kept.
    pub intervals: BTreeMap<u64, Interval>,
    /// `regions` has only what came after so many resets.
    pub resets: u32,
    /// By process and address, the large object that was last there.
    pub placed: BTreeMap<(u32, u64), Placed>,
}

impl WorkingSet {
    pub fn place(&mut self, new: Placed) {
        let before_end =
            self.placed.range((new.pid, 0)..(new.pid, new.start.saturating_add(new.size)));
        let covered =
            before_end.rev().take_while(|(_, old)| old.start.saturating_add(old.size) > new.start);
        for key in Vec::from_iter(covered.map(|(&key, _)| key)) {
            self.placed.remove(&key);
        }
        self.placed.insert((new.pid, new.start), new);
    }

    /// With `heeds_resets`, regions start afresh at each.
    pub fn add(&mut self, touched: Touched, heeds_resets: bool) {
        let Touched { start_ns, end_ns, pid, process, resets, short, .. } = touched;
        if heeds_resets && resets > self.resets {
            self.resets = resets;
            self.regions.clear();
        }
        let mut merged: HashMap<RegionKey, TouchedRegion> = HashMap::default();
        for part in touched.regions {
            let key = (pid, part.path.clone(), if part.path.is_empty() { part.start } else { 0 });
            let sum = merged
                .entry(key)
                .or_insert(TouchedRegion { start: part.start, ..Default::default() });
            sum.size = sum.size.saturating_add(part.size);
            sum.pages = sum.pages.saturating_add(part.pages);
            sum.resident_pages = sum.resident_pages.saturating_add(part.resident_pages);
            sum.huge |= part.huge;
        }
        let interval = self.intervals.entry(start_ns).or_default();
        (interval.end_ns, interval.resets) = (interval.end_ns.max(end_ns), resets);
        interval.is_whole |= !short;
        for (key, sum) in merged {
            interval.pages = interval.pages.saturating_add(sum.pages);
            interval.huge |= sum.huge;
            let region = self.regions.entry(key).or_default();
            region.process.clone_from(&process);
            region.pages.add(sum.pages, short);
            region.latest = TouchedRegion { huge: sum.huge || region.latest.huge, ..sum };
        }
    }

    /// All regions together, in the intervals that `regions` is made from.
    pub fn total(&self) -> Counts {
        let mut counts = Counts::default();
        for interval in self.intervals.values().filter(|held| held.resets >= self.resets) {
            counts.add(interval.pages, !interval.is_whole);
        }
        counts
    }
}
