//! What a kernel has stored in its guest's memory, which is little-endian.

use foldhash::HashMap;

/// A kernel that writes more than this has taken all of the guest's memory for its own.
const MOST_WORDS: usize = 1 << 22;

/// By address divided by 8: the bytes, and a mask of those that are known.
#[derive(Default)]
pub struct Shadow(HashMap<u64, [u64; 2]>);

/// The mask of `size` bytes, which are from 1 to 8, and how far up their word they start.
fn place(address: u64, size: u64) -> (u64, u64) {
    let shift = address % 8 * 8;
    (u64::MAX >> (64 - 8 * size.clamp(1, 8)) << shift, shift)
}

impl Shadow {
    /// A compiler may merge stores to neighbouring fields into one that is not aligned.
    pub fn write(&mut self, address: u64, size: u64, value: u64) {
        let room = 8 - address % 8;
        if size > room {
            self.write(address.wrapping_add(room), size - room, value >> (8 * room));
        }
        if self.0.len() < MOST_WORDS || self.0.contains_key(&(address / 8)) {
            let ((mask, shift), [bytes, known]) =
                (place(address, size), self.0.entry(address / 8).or_default());
            (*bytes, *known) = (*bytes & !mask | value << shift & mask, *known | mask);
        }
    }

    /// Of a field, which is aligned.
    pub fn read(&self, address: u64, size: u64) -> Option<u64> {
        let ((mask, shift), [bytes, known]) = (place(address, size), self.0.get(&(address / 8))?);
        (known & mask == mask).then_some((bytes & mask) >> shift)
    }
}
