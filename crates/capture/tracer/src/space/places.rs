//! A hash table for the addresses of code.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};

/// A large program has hundreds of thousands of fragments, and those that are wanted together lie close. So
/// this table keeps the entries of one page close too, which spares most of our own cache misses.
pub type ByAddress<Value> = HashMap<u64, Value, BuildHasherDefault<Neighbourly>>;

#[derive(Default)]
pub struct Neighbourly(u64);

impl Hasher for Neighbourly {
    fn write(&mut self, _: &[u8]) {
        unreachable!("the keys are addresses");
    }

    /// The table takes an entry's place from the low bits, and tells neighbours apart by the top seven.
    #[inline]
    fn write_u64(&mut self, address: u64) {
        const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
        let place = ((address >> 9).wrapping_mul(ODD) >> 32) + (address & 511) / 4;
        self.0 = address.wrapping_mul(ODD) & 0x7f << 57 | place;
    }

    fn finish(&self) -> u64 {
        self.0
    }
}
