//! The form in which the translator stores a long stretch: *tokens* in place of most of its packets.
//!
//! It is a list of 16-bit words, which go by their top bits:
//!
//! - 0: a token, whose number is the word.
//! - 10: a token of two words. Its number is the other 14 bits, and above those the next word.
//! - 11: the other bits count bytes of packets, which follow and are padded to a word.
//!
//! A token stands for the packets of a path that its table has. Where a path ends in a computed branch and a
//! token follows, a TIP for the start of that one's path comes between them. Every address is whole, and the only
//! sync point is at the start.

use std::borrow::Cow;

use coreglass_model::event::TokenTable;

use crate::packet::{Address, Packet, WHOLE_TIP_SIZE};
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
/// No path has more packets.
const LONGEST: usize = 256;

/// The words of the token with this number, as they lie in memory, and their size.
pub fn token(number: usize) -> (u32, usize) {
    match number < WIDE.into() {
        true => (number as u32, 2),
        false => (two_words(WIDE, number), 4),
    }
}

/// A number in two words, the first of which has these `top_bits`.
pub fn two_words(top_bits: u16, number: usize) -> u32 {
    ((number / BESIDE) << 16 | (number % BESIDE)) as u32 | u32::from(top_bits)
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

/// The size of the tokens that `words` start with. The second word of a wide one is small.
pub fn run_of_tokens(words: &[u8]) -> usize {
    const TOP_BITS: u128 = u128::MAX / 0xffff * 0x8000;
    let has_no_other = |words: &&[u8; 16]| {
        u128::from_le_bytes(**words) & u128::from_le_bytes(**words) << 1 & TOP_BITS == 0
    };
    let size = 16 * words.as_chunks().0.iter().take_while(has_no_other).count();
    let is_token = |word: &&[u8; 2]| u16::from_le_bytes(**word) < OTHER;
    size + 2 * words[size..].as_chunks().0.iter().take_while(is_token).count()
}

/// A piece of a stretch.
pub(crate) enum Part<'a> {
    Packets(Cow<'a, [u8]>),
    Tokens(&'a Table, &'a [u8]),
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
    pub const EMPTY: &Self = &Self { paths: Vec::new(), bytes: Vec::new() };

    pub fn add(&mut self, TokenTable { first, starts, ends_computed, packets, .. }: TokenTable) {
        let columns = starts.into_iter().zip(ends_computed).zip(packets);
        for (token, ((start, ends_computed), packets)) in (first as usize..TOKENS).zip(columns) {
            self.paths.resize(self.paths.len().max(token + 1), Path::default());
            if start >> 47 == 0 && packets.len() < LONGEST && self.paths[token].length == 0 {
                let (at, length) =
                    (self.bytes.len() as u32, (WHOLE_TIP_SIZE + packets.len()) as u16);
                self.paths[token] = Path { at, length, ends_computed };
                Packet::Tip(Address::whole(start)).write(&mut self.bytes);
                self.bytes.extend(packets);
            }
        }
    }

    /// A token's packets, and whether its path ends in a computed branch.
    fn packets(&self, number: usize, is_after_computed: bool) -> (&[u8], bool) {
        let skipped = if is_after_computed { 0 } else { WHOLE_TIP_SIZE };
        match self.paths.get(number) {
            Some(&Path { at, length: length @ 1.., ends_computed }) => {
                (&self.bytes[at as usize..][skipped..length.into()], ends_computed)
            }
            _ => (&[NONSENSE], false),
        }
    }

    /// Takes the first part off `stored`. Packets that follow one another are one part.
    pub fn split_part<'a>(&'a self, stored: &mut &'a [u8]) -> Part<'a> {
        if let size @ 1.. = run_of_tokens(stored) {
            return Part::Tokens(self, stored.split_off(..size).unwrap_or_default());
        }
        let mut packets = Cow::<[u8]>::default();
        while !stored.is_empty() && read_token(stored).is_none() {
            let more = split_plain(stored).unwrap_or_else(|| {
                *stored = &[];
                &[NONSENSE]
            });
            match packets {
                Cow::Borrowed([]) => packets = Cow::Borrowed(more),
                _ => packets.to_mut().extend(more),
            }
        }
        Part::Packets(packets)
    }

    /// Appends the packets that some tokens stand for, unless that would make `out` longer than a stretch may be.
    /// Gives whether the last one's path ends in a computed branch.
    pub fn expand(
        &self,
        mut tokens: &[u8],
        mut is_after_computed: bool,
        out: &mut Vec<u8>,
    ) -> Option<bool> {
        while let Some((number, size)) = read_token(tokens) {
            let (packets, ends_computed) = self.packets(number, is_after_computed);
            (out.len() <= MAX_SIZE).then(|| out.extend_from_slice(packets))?;
            (tokens, is_after_computed) = (&tokens[size..], ends_computed);
        }
        Some(is_after_computed)
    }
}

/// Undoes one step of [`write_plain`].
fn split_plain<'a>(stored: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = usize::from(u16::from_le_bytes(*stored.first_chunk()?).checked_sub(OTHER)?);
    Some(&stored.split_off(..2 + length.next_multiple_of(2))?[2..2 + length])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stretch::Unpacked;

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
        let expand = |bytes| {
            let mut out = Vec::new();
            Unpacked { bytes, table: Some(&table) }.expand(&mut out).map(|()| out)
        };
        assert_eq!(expand(&stored), Some(expected.concat()));
        let cut = [&expected[..7].concat()[..], &[NONSENSE]].concat();
        assert_eq!(expand(&stored[..stored.len() - 6]), Some(cut));
    }
}
