//! The form in which the translator stores a long stretch: *tokens* in place of most of its packets.
//!
//! It is a list of 16-bit words, which go by their top bits:
//!
//! - 0: a token, whose number is the word.
//! - 10: a token of two words. Its number is the other 14 bits, and above those the next word.
//! - 11: the other bits count bytes of packets, which follow and are padded to a word.
//!
//! A token stands for the packets of a path that its table has. Where a path ends in a computed branch and a
//! token follows, a TIP for the start of that one's path comes between them.

use coreglass_model::event::TokenTable;

use crate::packet::{Address, Packet};
use crate::stretch::MAX_SIZE;

/// How many a table can have.
pub const TOKENS: usize = 1 << 20;
/// The top bits of a word that starts a token of two, and of one that is no token.
pub const WIDE: u16 = 0x8000;
/// See [`WIDE`].
pub const OTHER: u16 = 0xc000;
/// Numbers from this on do not fit beside those.
pub const BESIDE: usize = 1 << 14;
/// No packet starts with this, so a decoder reports damage.
pub const NONSENSE: u8 = 0x05;
const TIP_SIZE: usize = 7;
/// So many bytes are copied for any token, as a copy of a fixed size needs no call.
const WIDTH: usize = 32;
/// No path has more packets.
const LONGEST: usize = 256;

/// The words of the token with this number, as they lie in memory, and their size.
pub fn token(number: usize) -> (u32, usize) {
    match number < WIDE.into() {
        true => (number as u32, 2),
        false => (((number / BESIDE) << 16 | (number % BESIDE)) as u32 | u32::from(WIDE), 4),
    }
}

/// The number of the token that `bytes` start with, and its size.
#[inline(always)]
pub fn read_token(bytes: &[u8]) -> Option<(usize, usize)> {
    let word = |at: usize| bytes.get(at..)?.first_chunk().copied().map(u16::from_le_bytes);
    match word(0)? {
        short @ ..WIDE => Some((short.into(), 2)),
        first @ WIDE..OTHER => {
            Some((usize::from(word(2)?) * BESIDE + usize::from(first - WIDE), 4))
        }
        _ => None,
    }
}

/// Appends packets as they are.
pub fn write_plain(packets: &[u8], out: &mut Vec<u8>) {
    for part in packets.chunks(BESIDE - 2) {
        out.extend((OTHER | part.len() as u16).to_le_bytes());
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
        let (mut rest, mut size, mut skipped) = (stored, 0, TIP_SIZE);
        while let Some(&word) = rest.first_chunk() {
            if out.len() < size + BESIDE {
                (size <= MAX_SIZE).then(|| out.resize(size + 16 * BESIDE, 0))?;
            }
            let packets = match read_token(rest) {
                Some((number, token_size)) => {
                    rest = &rest[token_size..];
                    if let Some(&Path { at, length: length @ 1.., ends_computed }) =
                        self.paths.get(number)
                    {
                        let (bytes, length) =
                            (&self.bytes[at as usize + skipped..], usize::from(length) - skipped);
                        out[size..][..WIDTH].copy_from_slice(&bytes[..WIDTH]);
                        if length > WIDTH {
                            out[size..][..length].copy_from_slice(&bytes[..length]);
                        }
                        (size, skipped) = (size + length, if ends_computed { 0 } else { TIP_SIZE });
                        continue;
                    }
                    &[NONSENSE]
                }
                None => {
                    let length = usize::from(u16::from_le_bytes(word).checked_sub(OTHER)?);
                    &rest.split_off(..2 + length.next_multiple_of(2))?[2..2 + length]
                }
            };
            out[size..][..packets.len()].copy_from_slice(packets);
            (size, skipped) = (size + packets.len(), TIP_SIZE);
        }
        Some(size)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_of_both_sizes_give_their_packets_and_the_targets_between_them() {
        let mut table = Table::default();
        for (first, start) in [(7, 0x1000), (70_000, 0x2000)] {
            let (starts, packets) = (vec![start, start + 1], vec![vec![6; 40], vec![4]]);
            table.add(TokenTable {
                id: 1,
                first,
                starts,
                ends_computed: vec![true, false],
                packets,
            });
        }
        let bytes_of = |number| token(number).0.to_le_bytes()[..token(number).1].to_vec();
        let mut stored = [7, 70_001, 70_000, 8, 7].map(bytes_of).concat();
        write_plain(&[10, 12, 14], &mut stored);
        stored.extend([8, 9].map(bytes_of).concat());
        let tip = |address: u64| (address << 8 | 0x6d).to_le_bytes()[..7].to_vec();
        let expected = [
            vec![6; 40],
            tip(0x2001),
            vec![4],
            vec![6; 40],
            tip(0x1001),
            vec![4],
            vec![6; 40],
            vec![10, 12, 14, 4, NONSENSE],
        ];
        let mut out = Vec::new();
        let size = table.expand(&stored, &mut out).expect("it is whole");
        assert_eq!(out[..size], expected.concat());
        assert_eq!(table.expand(&stored[..stored.len() - 6], &mut out), None);
    }
}
