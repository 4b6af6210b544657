//! Stable sorting whose algorithm is compiled once.
//!
//! The standard library's is compiled afresh for every call, to about 8 KB of code, and a hundred of
//! those slow the build. Use it only where sorting is much of the work.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};

/// The standard library's `sort`, `sort_by` and `sort_by_key`.
pub trait Order<T> {
    /// By a comparison.
    fn order_by(&mut self, compare: impl FnMut(&T, &T) -> Ordering);

    /// By a key of each item.
    fn order_by_key<K: Ord>(&mut self, mut key: impl FnMut(&T) -> K) {
        self.order_by(|one, other| key(one).cmp(&key(other)));
    }

    /// By the items themselves.
    fn order(&mut self)
    where
        T: Ord,
    {
        self.order_by(T::cmp);
    }
}

impl<T> Order<T> for [T] {
    fn order_by(&mut self, mut compare: impl FnMut(&T, &T) -> Ordering) {
        let swaps = swaps(self.len(), &mut |one, other| compare(&self[one], &self[other]));
        swaps.into_iter().enumerate().for_each(|(place, from)| self.swap(place, from));
    }
}

/// `BTreeSet::from_iter`, without the sort that it would bring.
pub fn ordered_set<T: Ord>(items: impl IntoIterator<Item = T>) -> BTreeSet<T> {
    let mut set = BTreeSet::new();
    set.extend(items);
    set
}

/// The same for a map.
pub fn ordered_map<K: Ord, V>(entries: impl IntoIterator<Item = (K, V)>) -> BTreeMap<K, V> {
    let mut map = BTreeMap::new();
    map.extend(entries);
    map
}

/// For each place in turn, the one to swap it with.
fn swaps(count: usize, compare: &mut dyn FnMut(usize, usize) -> Ordering) -> Vec<usize> {
    let mut sources = Vec::from_iter(0..count);
    sources.sort_by(|&one, &other| compare(one, other));
    // Where each item is by now, and which item is at each place.
    let (mut places, mut items) = (Vec::from_iter(0..count), Vec::from_iter(0..count));
    for (place, source) in sources.iter_mut().enumerate() {
        let (from, displaced) = (places[*source], items[place]);
        (*source, places[displaced], items[from]) = (from, from, displaced);
    }
    sources
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::Order;

    proptest! {
        #![proptest_config(coreglass_testkit::seeded(256))]

        #[test]
        fn it_gives_the_standard_librarys_order(mut items in prop::collection::vec((0..8u8, any::<u8>()), 0..60)) {
            let mut expected = items.clone();
            expected.sort_by_key(|item| item.0);
            items.order_by_key(|item| item.0);
            prop_assert_eq!(items, expected);
        }
    }
}
