//! What threads log in place of packets, and how that becomes packets.
//!
//! Each way out of a fragment stands for fixed packets, so a thread logs only its number, which is a *token*. Not
//! even the target of a computed branch is logged: that is where the next token's fragment starts. An
//! interpreter's log is then a fifth of the size of its packets.
//!
//! The tokens of warm and hot fragments are [stored](coreglass_pt::tokens) as they are logged, and the recording
//! gets a table of them. The others are too many for that, so they are *passing* ones, and become packets
//! first. Each is two words of 16 bits, and some are followed by time stamps or a count.

mod reader;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};

use coreglass_model::event::TokenTable;
use coreglass_pt::tokens::{BESIDE, OTHER, TOKENS, read_token, token, two_words};
pub use reader::{Between, Cut, Reader};

use crate::translate::Tier;

const WORD: usize = 2;
/// The size of a passing token. Any payload follows it.
pub const PASSING: usize = 4;
/// So that an event stays well below the size of a chunk.
const TOKENS_PER_EVENT: usize = 16_000;
const CHUNK: usize = 256;

/// What else a token means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The fragment is left.
    Exit {
        /// A TIP follows, for wherever the thread goes next.
        is_computed: bool,
        /// A time stamp follows the token, and comes before that TIP.
        is_stamped: bool,
    },
    /// The eight bytes after the token end its packets, and the fragment goes on.
    Rounds,
    /// The fragment is a system call. Time stamps from before and after it follow the token.
    SystemCall,
    /// The same for one that returns from a signal's handler, to wherever the thread goes next.
    SignalReturn,
}

impl Kind {
    fn leaves_open(self) -> Between {
        match self {
            Self::Exit { is_computed: true, .. } => Between::BranchAndTarget,
            Self::Rounds => Between::Instructions,
            Self::SignalReturn => Between::KernelAndTarget,
            _ => Between::Fragments,
        }
    }

    /// How many bytes follow the token.
    pub fn payload(self) -> usize {
        match self {
            Self::Exit { is_stamped, .. } => 8 * usize::from(is_stamped),
            Self::Rounds => 8,
            Self::SystemCall | Self::SignalReturn => 16,
        }
    }
}

#[derive(Clone, Copy)]
struct Meaning {
    /// That of its fragment.
    start: u64,
    /// The first bytes of its packets, which for a cold fragment are all of them.
    head: [u8; 2],
    /// Where its packets are in its chunk's.
    at: u16,
    length: u8,
    kind: Kind,
}

#[derive(Clone)]
struct Chunk {
    meanings: [Meaning; CHUNK],
    count: usize,
    packets: Vec<u8>,
}

impl Default for Chunk {
    fn default() -> Self {
        let none = Meaning { start: 0, head: [0; 2], at: 0, length: 0, kind: Kind::Rounds };
        Self { meanings: [none; CHUNK], count: 0, packets: Vec::with_capacity(2 * CHUNK) }
    }
}

impl Chunk {
    fn packets_of(&self, meaning: &Meaning) -> &[u8] {
        &self.packets[meaning.at.into()..][..meaning.length.into()]
    }
}

/// What the tokens of one cache stand for. A clone is cheap, and stays as it is while more are added.
#[derive(Clone)]
pub struct Meanings {
    /// That of the recording's table.
    pub id: u32,
    /// How many of them the recording has.
    stored: Arc<AtomicUsize>,
    /// Those that are stored, and the passing ones.
    tables: [Table; 2],
}

#[derive(Clone, Default)]
struct Table {
    full: Arc<Vec<Arc<Chunk>>>,
    last: Chunk,
}

impl Table {
    fn len(&self) -> usize {
        self.full.len() * CHUNK + self.last.count
    }

    #[inline(always)]
    fn get(&self, number: usize) -> Option<(&Meaning, &Chunk)> {
        let chunk = match self.full.get(number / CHUNK) {
            Some(full) => full,
            None => Some(&self.last).filter(|_| number < self.len())?,
        };
        Some((&chunk.meanings[number % CHUNK], chunk))
    }
}

impl Default for Meanings {
    fn default() -> Self {
        static NEXT_ID: AtomicU32 = AtomicU32::new(1);
        Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            stored: Arc::default(),
            tables: Default::default(),
        }
    }
}

impl Meanings {
    pub fn stored_count(&self) -> usize {
        self.tables[0].len()
    }

    /// The parts of the table that the recording has not had yet.
    pub fn news(&self) -> impl Iterator<Item = TokenTable> {
        let end = self.stored_count();
        (self.stored.fetch_max(end, Ordering::Relaxed)..end).step_by(TOKENS_PER_EVENT).map(
            move |first| {
                let mut part =
                    TokenTable { id: self.id, first: first as u32, ..TokenTable::default() };
                for (meaning, chunk) in (first..end.min(first + TOKENS_PER_EVENT))
                    .filter_map(|number| self.tables[0].get(number))
                {
                    part.starts.push(meaning.start);
                    part.ends_computed.push(meaning.kind.leaves_open() == Between::BranchAndTarget);
                    part.packets.push(chunk.packets_of(meaning).into());
                }
                part
            },
        )
    }

    /// Adds a token of the fragment at `start`, whose packets are what `write` appends. Gives the token and its size.
    pub fn add(
        &mut self,
        start: u64,
        kind: Kind,
        tier: Tier,
        write: impl FnOnce(&mut Vec<u8>),
    ) -> (u32, usize) {
        let is_stored = matches!(tier, Tier::Warm | Tier::Hot)
            && kind.payload() == 0
            && self.stored_count() < TOKENS;
        let table = &mut self.tables[usize::from(!is_stored)];
        let (number, Chunk { meanings, count, packets }) = (table.len(), &mut table.last);
        let at = packets.len();
        write(packets);
        let length = (packets.len() - at).try_into().expect("a path has few packets");
        let head = [0, 1].map(|index| packets.get(at + index).copied().unwrap_or(0));
        (meanings[*count], *count) =
            (Meaning { start, head, at: at as u16, length, kind }, *count + 1);
        if *count == CHUNK {
            Arc::make_mut(&mut table.full).push(std::mem::take(&mut table.last).into());
        }
        match is_stored {
            true => token(number),
            false => (two_words(OTHER, number), PASSING),
        }
    }

    /// The meaning of a token, if it is a passing one.
    #[inline(always)]
    fn passing(&self, token: [u8; PASSING]) -> Option<(&Meaning, &Chunk)> {
        let token = u32::from_le_bytes(token) as usize;
        let number = (token as u16 >= OTHER).then_some((token >> 16) * BESIDE + token % BESIDE)?;
        self.tables[1].get(number)
    }

    /// The meaning of the token that `log` starts with, the chunk with its packets, and the token's size.
    #[inline(always)]
    fn find(&self, log: &[u8]) -> Option<(&Meaning, &Chunk, usize)> {
        if let Some((number, size)) = read_token(log) {
            return self.tables[0].get(number).map(|(meaning, chunk)| (meaning, chunk, size));
        }
        let (meaning, chunk) = self.passing(*log.first_chunk()?)?;
        (log.len() >= PASSING + meaning.kind.payload()).then_some((meaning, chunk, PASSING))
    }
}
