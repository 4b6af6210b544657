//! Percentiles of any number of values, in bounded memory.

use coreglass_model::order::Order;
use foldhash::HashMap;

/// Values are told apart to one part in 128, and so exactly below 256.
const PRECISION_BITS: u32 = 7;

/// Values that are not told apart.
#[derive(Clone, Copy)]
pub struct Bucket {
    /// How many they are.
    pub count: u64,
    /// The largest of them.
    pub largest: u64,
}

/// The values so far.
#[derive(Clone, Default)]
pub struct Histogram(HashMap<u16, Bucket>);

impl Histogram {
    /// Takes a value.
    #[inline]
    pub fn add(&mut self, value: u64) {
        self.add_many(value, 1);
    }

    /// Takes a value so many times.
    #[inline]
    pub fn add_many(&mut self, value: u64, count: u64) {
        let shift = (value | 1).ilog2().saturating_sub(PRECISION_BITS);
        let key = (shift << PRECISION_BITS) as u16 + (value >> shift) as u16;
        self.put(key, Bucket { count, largest: value });
    }

    #[inline]
    fn put(&mut self, key: u16, Bucket { count, largest }: Bucket) {
        let bucket = self.0.entry(key).or_insert(Bucket { count: 0, largest });
        (bucket.count, bucket.largest) = (bucket.count + count, bucket.largest.max(largest));
    }

    /// Takes all values of another.
    pub fn merge(&mut self, other: &Self) {
        other.0.iter().for_each(|(&key, &bucket)| self.put(key, bucket));
    }

    /// Smallest first.
    pub fn buckets(&self) -> Vec<Bucket> {
        let mut buckets: Vec<_> = self.0.values().copied().collect();
        buckets.order_by_key(|bucket| bucket.largest);
        buckets
    }

    /// The least value that no more than `most` reach.
    pub fn floor_for(&self, most: u64) -> u64 {
        let mut count = 0;
        let overflowing = self.buckets().into_iter().rev().find(|bucket| {
            count += bucket.count;
            count > most
        });
        overflowing.map_or(0, |bucket| bucket.largest.saturating_add(1))
    }

    /// For each percentage, a value that was seen and that so many do not exceed.
    pub fn percentiles<const N: usize>(&self, percentages: [u64; N]) -> [Option<u64>; N] {
        let buckets = self.buckets();
        let count: u64 = buckets.iter().map(|bucket| bucket.count).sum();
        percentages.map(|percentage| {
            let (rank, mut seen) = ((count * percentage).div_ceil(100), 0);
            let reaches = |bucket: &&Bucket| {
                seen += bucket.count;
                seen >= rank
            };
            buckets.iter().find(reaches).map(|bucket| bucket.largest)
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(coreglass_testkit::seeded(128))]

        #[test]
        fn percentiles_are_within_one_percent(pairs in prop::collection::vec((any::<u64>(), 1..64u32), 1..300)) {
            let mut values: Vec<_> = pairs.into_iter().map(|(value, shift)| value >> shift).collect();
            let mut histogram = Histogram::default();
            values.iter().for_each(|&value| histogram.add(value));
            values.sort_unstable();
            for (percentage, found) in [50, 99, 100].into_iter().zip(histogram.percentiles([50, 99, 100])) {
                let exact = values[(values.len() * percentage).div_ceil(100) - 1];
                prop_assert!((exact..=exact + exact / 128).contains(&found.unwrap()));
            }
        }
    }
}
