//! Ranges of addresses in which a later range hides what it overlaps, as with `mmap`.

use std::collections::BTreeMap;
use std::ops::Range;

/// Maps ranges of addresses to values.
#[derive(Clone, Debug)]
pub struct AddressSpace<T> {
    /// Each range's end and value, by its start. No two overlap.
    ranges: BTreeMap<u64, (u64, T)>,
}

impl<T> Default for AddressSpace<T> {
    fn default() -> Self {
        Self { ranges: BTreeMap::new() }
    }
}

impl<T: Clone> AddressSpace<T> {
    /// The value that covers `address`.
    pub fn get(&self, address: u64) -> Option<&T> {
        let (_, (end, value)) = self.ranges.range(..=address).next_back()?;
        (address < *end).then_some(value)
    }

    /// As [`Self::get`], and narrows `same` to the range or the gap that `address` is in.
    pub fn find(&self, address: u64, same: &mut Range<u64>) -> Option<&T> {
        let (bounds, value) = match self.ranges.range(..=address).next_back() {
            Some((&start, (end, value))) if address < *end => (start..*end, Some(value)),
            before => {
                let next =
                    self.ranges.range(address..).next().map_or(u64::MAX, |(&start, _)| start);
                (before.map_or(0, |(_, (end, _))| *end)..next, None)
            }
        };
        *same = same.start.max(bounds.start)..same.end.min(bounds.end);
        value
    }

    /// The ranges that overlap `range`, last first.
    pub fn overlapping(&self, range: Range<u64>) -> impl Iterator<Item = (Range<u64>, &T)> {
        let all = self.ranges.range(..range.end).rev();
        all.map(|(&start, (end, value))| (start..*end, value))
            .take_while(move |(mapped, _)| mapped.end > range.start)
    }

    /// Whether any part of `range` is covered.
    pub fn overlaps(&self, range: &Range<u64>) -> bool {
        self.overlapping(range.clone()).next().is_some()
    }

    /// Covers `range` with `value`. Parts of older ranges on either side stay.
    pub fn insert(&mut self, range: Range<u64>, value: T) {
        if !range.is_empty() {
            self.remove(range.clone());
            self.ranges.insert(range.start, (range.end, value));
        }
    }

    /// Uncovers `range`, which is not empty. Parts of ranges on either side stay.
    pub fn remove(&mut self, range: Range<u64>) {
        while let Some((&start, (end, old))) = self.ranges.range(..range.end).next_back()
            && *end > range.start
        {
            let (end, old) = (*end, old.clone());
            self.ranges.remove(&start);
            if end > range.end {
                self.ranges.insert(range.end, (end, old.clone()));
            }
            if start < range.start {
                self.ranges.insert(start, (range.start, old));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(coreglass_testkit::seeded(256))]

        #[test]
        fn it_agrees_with_an_array(ranges in prop::collection::vec((0..64u64, 0..64u64), 0..20)) {
            let (mut space, mut array) = (AddressSpace::default(), [None; 64]);
            for (value, &(start, end)) in ranges.iter().enumerate() {
                space.insert(start..end, value);
                (start..end).for_each(|address| array[address as usize] = Some(value));
            }
            for (address, expected) in (0..).zip(array) {
                prop_assert_eq!(space.get(address).copied(), expected);
            }
        }
    }
}
