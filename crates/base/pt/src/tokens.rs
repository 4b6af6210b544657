//! The form in which the translator stores a long stretch: *tokens* in place of most of its packets.
//!
//! It is a list of 16-bit words. One whose top bit is clear is a token, and stands for the packets of a path that
//! its table has. Where a path ends in a computed branch and a token follows, a TIP for the start of that one's
//! path comes between them. In any other word the low bits count bytes of packets, which follow and are padded to a word.

use coreglass_model::event::TokenTable;

use crate::packet::{Address, Packet};
use crate::stretch::MAX_SIZE;

/// How many a table can have.
pub const TOKENS: usize = 1 << 15;
/// No packet starts with this, so a decoder reports damage.
pub const NONSENSE: u8 = 0x05;
const TIP_SIZE: usize = 7;
/// So many bytes are copied for any token, as a copy of a fixed size needs no call.
const WIDTH: usize = 32;
/// No path has more packets.
const LONGEST: usize = 256;

/// Appends packets as they are.
pub fn write_plain(packets: &[u8], out: &mut Vec<u8>) {
    for part in packets.chunks(TOKENS - 2) {
        out.extend(((TOKENS + part.len()) as u16).to_le_bytes());
        out.extend(part);
        out.resize(out.len().next_multiple_of(2), 0);
    }
}

#[derive(Clone, Copy, Default)]
struct Path {
    /// Where the TIP for its start is in the table's bytes. Its packets follow that.
    at: u32,
    /// With that TIP. It is 0 if the token is not known.
    length: u16,
    ends_computed: bool,
}

#[derive(Default)]
pub(crate) struct Table {
    paths: Vec<Path>,
    bytes: Vec<u8>,
}

impl Table {
    pub fn add(&mut self, TokenTable { first, starts, ends_computed, packets, .. }: TokenTable) {
        self.bytes.truncate(self.bytes.len().saturating_sub(WIDTH));
        let columns = starts.into_iter().zip(ends_computed).zip(packets);
        for (token, ((start, ends_computed), packets)) in (first as usize..TOKENS).zip(columns) {
            self.paths.resize(self.paths.len().max(token + 1), Path::default());
            if start >> 47 == 0 && packets.len() < LONGEST && self.paths[token].length == 0 {
                let (at, length) = (self.bytes.len() as u32, (TIP_SIZE + packets.len()) as u16);
                self.paths[token] = Path { at, length, ends_computed };
                Packet::Tip(Address::whole(start)).write(&mut self.bytes);
                self.bytes.extend(packets);
            }
        }
        self.bytes.extend([0; WIDTH]);
    }

    /// Writes the packets that `stored` stands for at the start of `out`, and gives their size. `out` only ever grows.
    pub fn expand(&self, stored: &[u8], out: &mut Vec<u8>) -> Option<usize> {
        let (mut words, mut size, mut skipped) = (stored.as_chunks().0, 0, TIP_SIZE);
        while let Some((&word, rest)) = words.split_first() {
            if out.len() < size + TOKENS {
                (size <= MAX_SIZE).then(|| out.resize(size + 8 * TOKENS, 0))?;
            }
            let word = usize::from(u16::from_le_bytes(word));
            words = rest;
            match self.paths.get(word) {
                Some(&Path { at, length: length @ 1.., ends_computed }) => {
                    let (bytes, length) =
                        (&self.bytes[at as usize + skipped..], usize::from(length) - skipped);
                    out[size..][..WIDTH].copy_from_slice(&bytes[..WIDTH]);
                    if length > WIDTH {
                        out[size..][..length].copy_from_slice(&bytes[..length]);
                    }
                    (size, skipped) = (size + length, if ends_computed { 0 } else { TIP_SIZE });
                }
                _ => {
                    let packets = match word.checked_sub(TOKENS) {
                        Some(length) => {
                            &words.split_off(..length.div_ceil(2))?.as_flattened()[..length]
                        }
                        None => &[NONSENSE],
                    };
                    out[size..][..packets.len()].copy_from_slice(packets);
                    (size, skipped) = (size + packets.len(), TIP_SIZE);
                }
            }
        }
        Some(size)
    }
}
