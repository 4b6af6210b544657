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

    /// Whether any part of `range` is covered.
    pub fn overlaps(&self, range: &Range<u64>) -> bool {
        self.ranges.range(..range.end).next_back().is_some_and(|(_, (end, _))| *end > range.start)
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
