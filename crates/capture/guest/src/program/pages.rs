//! Tells which file a page of a machine's code is from, and where in it.
//!
//! One block is too little to go by: programs share short ones, and a kernel patches its own. A page is a
//! file's if most of the bytes that the file has in functions there are in it.

use coreglass_symbols::elf::Binary;

use super::Placed;

/// The size of a page, and the least by which code moves.
pub const PAGE: u64 = 4096;

pub struct Page {
    pub start: u64,
    pub bytes: Box<[u8]>,
    /// Its file, once that is known.
    pub owner: Option<Placed>,
    /// How many of its blocks have been searched for in all files.
    pub searches: u8,
}

impl Page {
    /// What part of a file's functions here it has, in thousandths. There is none if the file has no
    /// function here, as a stripped one does not.
    pub fn likeness(&self, binary: &Binary, bias: u64) -> Option<u64> {
        let (mut offset, mut compared, mut equal) = (0, 0, 0);
        while offset < self.bytes.len() {
            let address = self.start.wrapping_add(offset as u64).wrapping_sub(bias);
            let end = binary
                .symbol(address)
                .map_or(address, |function| function.start.saturating_add(function.size));
            let pairs = binary.code(address..end).iter().zip(&self.bytes[offset..]);
            offset += pairs.len().max(SKIP);
            // Zeros and ones are what unused memory holds.
            for (own, found) in pairs.filter(|(own, _)| ![0, 0xff].contains(own)) {
                (compared, equal) = (compared + 1, equal + u64::from(own == found));
            }
        }
        (equal * 1000).checked_div(compared)
    }
}

/// Between functions, the next is looked for at such steps.
const SKIP: usize = 4;
