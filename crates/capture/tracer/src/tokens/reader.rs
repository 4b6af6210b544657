//! Turns tokens into packets, and finds the places at which a stretch can end.

use std::ops::Range;

use coreglass_pt::packet::{Address, Packet, WHOLE_TIP, WHOLE_TIP_SIZE};
use coreglass_pt::tokens::{NONSENSE, OTHER, WIDE, read_token, run_of_tokens, write_plain};

use super::{Kind, Meaning, Meanings, PASSING, WORD};
use crate::registers::SYSCALL_LENGTH;

/// A stretch ends at the first chance once it is this long.
const STRETCH_SIZE: usize = 1 << 20;
/// So many simple tokens are expanded at a time.
const BATCH: usize = 64;

/// What the last token has left open.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Between {
    #[default]
    Fragments,
    /// A computed branch, whose TIP is still to be written.
    BranchAndTarget,
    /// The return from a handler, after which tracing is still to come on.
    KernelAndTarget,
    /// A fragment. Its rounds must be in the same stretch as its instructions.
    Instructions,
}

impl Between {
    /// The thread has come to `address`.
    #[inline(always)]
    pub fn arrive(&mut self, address: u64, out: &mut Vec<u8>) {
        match std::mem::take(self) {
            // The same as the next, but quicker.
            Self::BranchAndTarget if address >> 47 == 0 => {
                out.extend_from_slice(&(address << 8 | u64::from(WHOLE_TIP)).to_le_bytes());
                out.pop();
            }
            Self::BranchAndTarget => Packet::Tip(Address::whole(address)).write(out),
            Self::KernelAndTarget => Packet::Enable(Address::whole(address)).write(out),
            Self::Fragments | Self::Instructions => {}
        }
    }
}

/// Where one stretch ends and the next begins.
#[derive(Clone, Copy)]
pub struct Cut {
    pub address: u64,
    pub ticks: u64,
}

/// A place in some of a thread's log. The target may have scribbled on that.
#[derive(Clone)]
pub struct Reader<'a> {
    meanings: &'a Meanings,
    log: &'a [u8],
    offset: usize,
    pub between: Between,
    /// The last known time, and the offset at which it was.
    earlier: (usize, u64),
    /// The next, once it has been looked for.
    later: (usize, u64),
    end_ticks: u64,
    /// Only a buffer.
    batch: [u8; BATCH * (WHOLE_TIP_SIZE + 1) + 8],
}

impl<'a> Reader<'a> {
    /// The thread wrote `log` during so many `ticks`.
    pub fn new(meanings: &'a Meanings, log: &'a [u8], between: Between, ticks: Range<u64>) -> Self {
        let (log, start) = (&log[..log.len() / WORD * WORD], (0, ticks.start));
        let end_ticks = ticks.end.max(ticks.start);
        Self {
            meanings,
            log,
            offset: 0,
            between,
            earlier: start,
            later: start,
            end_ticks,
            batch: [0; _],
        }
    }

    /// Appends packets until the stretch is long enough to end, or the log has ended. With some places at which
    /// it could end, among them the last, it calls `passed` with the stretch's size and the thread's address.
    pub fn expand(&mut self, out: &mut Vec<u8>, mut passed: impl FnMut(usize, u64)) -> Option<Cut> {
        while !self.is_at_end() {
            if out.len() >= STRETCH_SIZE
                && let Some(cut) = self.cut(out)
            {
                return Some(cut);
            }
            self.expand_some(out, &mut passed);
        }
        None
    }

    /// Appends all of it in the form for a recording, after the `packets` before it. The thread is at `end` afterwards.
    pub fn store(mut self, mut packets: Vec<u8>, end: u64, out: &mut Vec<u8>) {
        while !self.is_at_end() {
            let rest = &self.log[self.offset..];
            if is_passing(rest) {
                self.expand_some(&mut packets, |_, _| {});
                continue;
            }
            let stored = &rest[..run_of_tokens(rest)];
            let last = match stored {
                [.., _, high, _, _] if u16::from(*high) << 8 >= WIDE => stored.len() - 2 * WORD,
                _ => stored.len() - WORD,
            };
            let [first, last] = [stored, &stored[last..]].map(|log| self.meanings.find(log));
            first
                .into_iter()
                .for_each(|(first, ..)| self.between.arrive(first.start, &mut packets));
            write_plain(&packets, out);
            packets.clear();
            out.extend_from_slice(stored);
            self.between = last.map_or(Between::Fragments, |(last, ..)| last.kind.leaves_open());
            self.offset += stored.len();
        }
        self.between.arrive(end, &mut packets);
        write_plain(&packets, out);
    }

    /// The numbers of the tokens that would be stored.
    pub fn stored_tokens(mut self) -> impl Iterator<Item = usize> {
        std::iter::from_fn(move || {
            let rest = &self.log[self.offset..];
            let (meaning, _, size) = self.meanings.find(rest)?;
            self.offset += size + meaning.kind.payload();
            Some(read_token(rest).map(|(number, _)| number))
        })
        .flatten()
    }

    fn is_at_end(&self) -> bool {
        self.offset == self.log.len()
    }

    /// Expands at least one token.
    ///
    /// Nearly all passing ones are of cold fragments, with a byte of packets and perhaps a TIP before. No predictor
    /// can tell which, so this writes both and keeps what is needed. Its cache misses then overlap too.
    #[inline(always)]
    fn expand_some(&mut self, out: &mut Vec<u8>, mut passed: impl FnMut(usize, u64)) {
        let (packets, mut size) = (&mut self.batch, 0);
        let (mut count, mut last) = (0, (0, 0));
        let mut is_open = self.between == Between::BranchAndTarget;
        let most = if is_open || self.between == Between::Fragments { BATCH } else { 0 };
        for &token in self.log[self.offset..].as_chunks().0.iter().take(most) {
            let Some(&Meaning {
                start: start @ ..0x8000_0000_0000,
                head: [packet, _],
                length: length @ ..=1,
                kind: Kind::Exit { is_computed, is_stamped: false },
                ..
            }) = self.meanings.passing(token).map(|(meaning, _)| meaning)
            else {
                break;
            };
            packets[size..][..8]
                .copy_from_slice(&(start << 8 | u64::from(WHOLE_TIP)).to_le_bytes());
            size += WHOLE_TIP_SIZE * usize::from(std::mem::replace(&mut is_open, is_computed));
            (packets[size], last) = (packet, (size, start));
            (size, count) = (size + usize::from(length), count + 1);
        }
        if count == 0 {
            return self.expand_one(out, passed);
        }
        passed(out.len() + last.0, last.1);
        out.extend_from_slice(&packets[..size]);
        self.offset += count * PASSING;
        self.between = if is_open { Between::BranchAndTarget } else { Between::Fragments };
    }

    fn expand_one(&mut self, out: &mut Vec<u8>, mut passed: impl FnMut(usize, u64)) {
        let Some((meaning, chunk, size)) = self.meanings.find(&self.log[self.offset..]) else {
            (self.offset, self.between) = (self.offset + WORD, Between::Fragments);
            return out.push(NONSENSE);
        };
        if self.between != Between::Instructions {
            self.between.arrive(meaning.start, out);
            passed(out.len(), meaning.start);
        }
        // A copy of a fixed size needs no call.
        let end = out.len() + usize::from(meaning.length);
        match meaning.length {
            0..=2 => out.extend_from_slice(&meaning.head),
            _ => out.extend_from_slice(chunk.packets_of(meaning)),
        }
        out.truncate(end);
        self.offset += size;
        self.between = meaning.kind.leaves_open();
        if meaning.kind.payload() > 0 {
            self.expand_payload(meaning.kind, meaning.start, out);
        }
    }

    fn expand_payload(&mut self, kind: Kind, start: u64, out: &mut Vec<u8>) {
        let (words, _) = self.log[self.offset..][..kind.payload()].as_chunks();
        self.offset += kind.payload();
        if kind == Kind::Rounds {
            return out.extend(words[0]);
        }
        let [first, last] = [0, words.len() - 1].map(|index| u64::from_le_bytes(words[index]));
        Packet::Tsc(first).write(out);
        if words.len() > 1 {
            [Packet::Disable(Address::SUPPRESSED), Packet::Tsc(last)]
                .into_iter()
                .for_each(|packet| packet.write(out));
        }
        if kind == Kind::SystemCall {
            Packet::Enable(Address::whole(start + SYSCALL_LENGTH)).write(out);
        }
        self.earlier = (self.offset, last.clamp(self.earlier.1, self.end_ticks));
    }

    /// Ends a stretch here, if that can be done.
    fn cut(&mut self, out: &mut Vec<u8>) -> Option<Cut> {
        let (meaning, ..) = self.meanings.find(&self.log[self.offset..])?;
        // Only a log that has been scribbled on stays inside one fragment for so long.
        (self.between != Between::Instructions || out.len() > 2 * STRETCH_SIZE).then_some(())?;
        self.between.arrive(meaning.start, out);
        if self.later.0 <= self.offset {
            self.later = self.next_stamp().unwrap_or((self.log.len(), self.end_ticks));
        }
        let ((from, earlier), (to, later)) = (self.earlier, self.later);
        let span = u128::from(later.clamp(earlier, self.end_ticks) - earlier);
        let ticks =
            earlier + (span * (self.offset - from) as u128 / (to - from).max(1) as u128) as u64;
        self.earlier = (self.offset, ticks);
        Some(Cut { address: meaning.start, ticks })
    }

    fn next_stamp(&self) -> Option<(usize, u64)> {
        let mut offset = self.offset;
        loop {
            offset += run_of_tokens(self.log.get(offset..)?);
            let (meaning, _, size) = self.meanings.find(&self.log[offset..])?;
            if meaning.kind.payload() > 0 && meaning.kind != Kind::Rounds {
                return Some((
                    offset,
                    u64::from_le_bytes(*self.log[offset + size..].first_chunk()?),
                ));
            }
            offset += size + meaning.kind.payload();
        }
    }
}

fn is_passing(log: &[u8]) -> bool {
    log.first_chunk().is_some_and(|&word| u16::from_le_bytes(word) >= OTHER)
}
