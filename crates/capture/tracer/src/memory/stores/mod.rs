//! Keeps each thread's latest records, from which a debugger learns who wrote where, and the thread's history.
//!
//! Records are read only when they are asked about, and when they leave the ring. They then leave behind the calls
//! that are still open, and a note of which lines they wrote, so that a busy thread does not hide a quiet one's store.

mod calls;
mod history;
mod search;

use std::collections::{BTreeMap, VecDeque};
use std::sync::mpsc::SyncSender;

use coreglass_linux::system::time_stamp;
pub use search::{Found, Write};

use self::calls::Certainty;
use super::{Description, Job};
use crate::registers::Registers;
use crate::translate::{Deed, Header, Line, Operand, Passed, Step, Value};

/// The bytes of records that one thread keeps, and that all keep together.
const RING_SIZES: [usize; 2] = [64 << 20, 512 << 20];
/// A line of 64 bytes shares its bit with those that are a multiple of 64 MiB away.
const FILTER_BITS: u64 = 1 << 20;
const LINE: u16 = 64;
/// A deeper stack loses its outer half.
const MOST_CALLS: usize = 1 << 16;

struct Fragment {
    steps: Box<[Step]>,
    /// Each with its step.
    deeds: Box<[(u8, Deed)]>,
    lines: Box<[Line]>,
    /// The same for when a record leaves the ring, which nearly all do: its plain stores, with neighbours joined, and the rest.
    spans: Box<[(u8, Operand)]>,
    others: Box<[(u8, Deed)]>,
}

impl Fragment {
    fn new(steps: Vec<Step>, lines: Vec<Line>) -> Self {
        let deeds = Vec::from_iter(
            (0..)
                .zip(&lines)
                .flat_map(|(step, line)| line.deeds.iter().map(move |&deed| (step, deed))),
        );
        let (mut spans, mut others) = (Vec::<(u8, Operand)>::new(), Vec::new());
        for &(step, deed) in &deeds {
            let Deed::Access(new @ Operand { size: ..=LINE, .. }) = deed else {
                others.push((step, deed));
                continue;
            };
            // A span may cover more than was written, as the filter only has to miss nothing.
            let joined = |old: &Operand| {
                let from = new.offset.wrapping_sub(old.offset).cast_signed();
                let size = i64::from(old.size)
                    .max(from.checked_add(new.size.into())?)
                    .checked_sub(from.min(0))?;
                let is_near = (old.base, old.index, old.shift) == (new.base, new.index, new.shift)
                    && size <= LINE.into();
                is_near.then(|| Operand {
                    offset: old.offset.wrapping_add_signed(from.min(0)),
                    size: size as u16,
                    ..*old
                })
            };
            if !spans.iter_mut().any(|(_, old)| joined(old).map(|span| *old = span).is_some()) {
                spans.push((step, new));
            }
        }
        Self {
            steps: steps.into(),
            deeds: deeds.into(),
            lines: lines.into(),
            spans: spans.into(),
            others: others.into(),
        }
    }
}

enum Content {
    Records(Vec<u8>),
    /// One whose last step has only begun, and whose other steps are in the piece before.
    Begun(Vec<u8>),
    /// The thread was stopped at this address, and at this count of the time-stamp counter.
    Stop(u64, u64),
}

struct Piece {
    content: Content,
    /// The time-stamp counter after all of it.
    ticks: u64,
    /// Which of the cache's fillings its fragments are of.
    filling: usize,
}

/// A thread's open calls, outermost first, each with the place of its return address.
#[derive(Clone, Default)]
struct Stack(Vec<(u64, u64)>);

#[derive(Default)]
struct Ring {
    pieces: VecDeque<Piece>,
    size: usize,
    fs_base: u64,
    /// How many pieces have left, and from which the history is wanted.
    dropped: usize,
    history_from: usize,
    /// As those have left them.
    stack: Stack,
    written: Vec<u64>,
    /// The last of them that may have written anywhere.
    suspect: Option<Write>,
    horizon_ticks: u64,
}

/// Those of one address space.
pub struct Journal {
    fillings: Vec<Vec<Option<Fragment>>>,
    rings: BTreeMap<u32, Ring>,
    used_buffers: SyncSender<Vec<u8>>,
}

/// One that a thread has logged.
#[derive(Clone, Copy)]
struct Record<'a> {
    fragment: &'a Fragment,
    passed: Passed,
    words: &'a [[u8; 8]],
}

impl Record<'_> {
    #[inline(always)]
    fn word(&self, word: u16) -> u64 {
        self.words
            .get(usize::from(word))
            .filter(|_| word > 0)
            .map_or(0, |&bytes| u64::from_le_bytes(bytes))
    }

    #[inline(always)]
    fn value(&self, Value { word, moved }: Value) -> u64 {
        self.word(word).wrapping_add_signed(moved.into())
    }

    #[inline(always)]
    fn address(&self, operand: &Operand) -> u64 {
        let index = self.word(operand.index).wrapping_shl(operand.shift.into());
        self.word(operand.base).wrapping_add(index).wrapping_add(operand.offset)
    }
}

impl Stack {
    #[inline(always)]
    fn follow(&mut self, record: &Record, step: u8, deed: &Deed) {
        let (Deed::Call { stack } | Deed::Return { stack, .. }) = *deed else { return };
        let (pointer, is_call) = (record.value(stack), matches!(deed, Deed::Call { .. }));
        while self.0.pop_if(|(slot, _)| *slot < pointer.wrapping_add((!is_call).into())).is_some() {
        }
        if is_call {
            if self.0.len() == MOST_CALLS {
                self.0.drain(..MOST_CALLS / 2);
            }
            self.0
                .push((pointer.wrapping_sub(8), record.fragment.steps[usize::from(step)].address));
        }
    }
}

impl Piece {
    /// It stops at a record that makes no sense, as the target may have scribbled on its log.
    fn records<'a>(
        &'a self,
        fillings: &'a [Vec<Option<Fragment>>],
    ) -> impl Iterator<Item = Record<'a>> {
        let mut rest = match &self.content {
            Content::Records(bytes) | Content::Begun(bytes) => bytes.as_chunks().0,
            Content::Stop(..) => &[],
        };
        let fragments = &fillings[self.filling];
        std::iter::from_fn(move || {
            let Header { fragment, passed, words, .. } =
                Header::unpack(u64::from_le_bytes(*rest.first()?));
            let fragment = fragments.get(fragment as usize)?.as_ref()?;
            let (words, later) = rest.split_at_checked(words.into()).filter(|_| words > 0)?;
            rest = later;
            (usize::from(passed.steps) <= fragment.steps.len()).then_some(Record {
                fragment,
                passed,
                words,
            })
        })
    }

    /// Visits all that its records did, in order.
    #[inline(always)]
    fn deeds(&self, fillings: &[Vec<Option<Fragment>>], mut visit: impl FnMut(&Record, u8, &Deed)) {
        let is_begun = matches!(self.content, Content::Begun(_));
        for record in self.records(fillings) {
            for (step, deed) in
                record.fragment.deeds.iter().take_while(|(step, _)| *step < record.passed.steps)
            {
                if !is_begun
                    || *step + 1 == record.passed.steps && matches!(deed, Deed::Sweep { .. })
                {
                    visit(&record, *step, deed);
                }
            }
        }
    }

    fn size(&self) -> usize {
        let (Content::Records(bytes) | Content::Begun(bytes)) = &self.content else {
            return size_of::<Self>();
        };
        size_of::<Self>() + bytes.capacity()
    }
}

impl Ring {
    fn drop_oldest(&mut self, fillings: &[Vec<Option<Fragment>>]) -> Option<Vec<u8>> {
        let piece = self.pieces.pop_front()?;
        self.written.resize(FILTER_BITS as usize / 64, 0);
        let Self { stack, written, suspect, fs_base, .. } = self;
        let written = &mut written[..FILTER_BITS as usize / 64];
        let mut mark = |line: u64| {
            // Nearly all are set already, and a store to the word would stall the next.
            let (word, bit) = (&mut written[(line % FILTER_BITS / 64) as usize], 1 << (line % 64));
            if *word & bit == 0 {
                *word |= bit;
            }
        };
        // The calls of a record that has only begun are in the piece before.
        let has_calls = !matches!(piece.content, Content::Begun(_));
        for record in piece.records(fillings) {
            let Fragment { spans, others, .. } = record.fragment;
            for (_, span) in spans.iter().take_while(|(step, _)| *step < record.passed.steps) {
                let start = record.address(span);
                mark(start / 64);
                mark(start.wrapping_add(u64::from(span.size) - 1) / 64);
            }
            for (step, deed) in others.iter().take_while(|(step, _)| *step < record.passed.steps) {
                match deed {
                    Deed::Call { .. } | Deed::Return { .. } if has_calls => {
                        stack.follow(&record, *step, deed)
                    }
                    _ => {
                        for certainty in [Certainty::Sure, Certainty::Maybe] {
                            search::each_store(&record, deed, *fs_base, certainty, |bytes| {
                                match bytes.end {
                                    u64::MAX if certainty == Certainty::Maybe => {
                                        *suspect =
                                            Some(Write::new(&record, (*step, deed), stack, bytes))
                                    }
                                    end => (bytes.start / 64..end.div_ceil(64))
                                        .take(FILTER_BITS as usize)
                                        .for_each(&mut mark),
                                }
                            });
                        }
                    }
                }
            }
        }
        (self.size, self.dropped, self.horizon_ticks) =
            (self.size - piece.size(), self.dropped + 1, piece.ticks);
        if let Content::Records(bytes) = piece.content { Some(bytes) } else { None }
    }

    /// Whether a record that has left may have written to the line of `address`.
    fn may_have_lost(&self, address: u64) -> bool {
        let line = address / 64 % FILTER_BITS;
        self.written.get(line as usize / 64).is_some_and(|bits| bits >> (line % 64) & 1 == 1)
    }
}

impl Journal {
    pub fn new(used_buffers: SyncSender<Vec<u8>>) -> Self {
        Self { fillings: vec![Vec::new()], rings: BTreeMap::new(), used_buffers }
    }

    pub fn work_on(&mut self, job: Job) {
        match job {
            Job::Describe(description) => self.learn(*description),
            Job::ForgetFragments => self.fillings.push(Vec::new()),
            Job::Records { thread, mut bytes } => {
                bytes.shrink_to(2 * bytes.len());
                self.add(thread, Content::Records(bytes));
            }
            Job::Unfinished { thread, fragment, passed, is_midway, bytes, registers } => {
                self.finish(thread, (fragment, passed), is_midway, bytes, &registers);
            }
            Job::Stop { thread, address, ticks } => self.add(thread, Content::Stop(address, ticks)),
            Job::Resume { thread, fs_base, .. } => {
                self.rings.entry(thread).or_default().fs_base = fs_base
            }
            Job::ForgetHistory { thread } => {
                let ring = self.rings.entry(thread).or_default();
                ring.history_from = ring.dropped + ring.pieces.len();
            }
            Job::History { thread, size, reply } => {
                let packets =
                    self.rings.get(&thread).map(|ring| history::tail(ring, &self.fillings, size));
                let _ = reply.send(packets.unwrap_or_default());
            }
            Job::LastWrite { range, reply } => _ = reply.send(search::last_write(self, range)),
            Job::Map(_)
            | Job::Unmap(_)
            | Job::Bequeath(_)
            | Job::End { .. }
            | Job::Reach { .. }
            | Job::Flush
            | Job::Settle(_) => {}
        }
    }

    fn learn(&mut self, Description { id, steps, script, .. }: Description) {
        let fragment = Fragment::new(steps, script.lines);
        let Some(fragments) = self.fillings.last_mut() else { return };
        fragments.resize_with(fragments.len().max(id as usize + 1), || None);
        fragments[id as usize] = Some(fragment);
    }

    /// Completes the record of a stopped thread.
    fn finish(
        &mut self,
        thread: u32,
        (id, passed): (u32, Passed),
        is_midway: bool,
        mut bytes: Vec<u8>,
        registers: &Registers,
    ) -> Option<()> {
        let lines = &self.fillings.last()?.get(id as usize)?.as_ref()?.lines;
        let begun = Passed { steps: passed.steps + u8::from(is_midway), ..passed };
        for deed in &lines.get(usize::from(begun.steps).checked_sub(1)?)?.deeds {
            let late = match *deed {
                Deed::Sweep { pointer, end, .. } => [Some((end, registers[pointer])), None],
                Deed::Atomic { stamps, test, .. } => [
                    Some((stamps + 1, time_stamp())),
                    test.map(|test| (stamps + 2, test.passes(registers.flags()).into())),
                ],
                _ => continue,
            };
            for (word, value) in late.into_iter().flatten() {
                *bytes.as_chunks_mut().0.get_mut(usize::from(word))? = value.to_le_bytes();
            }
        }
        let record = |passed: Passed| {
            let words = lines.get(usize::from(passed.steps).checked_sub(1)?)?.words;
            let header = Header { fragment: id, passed, words, accesses: 0 }.pack();
            Some([&header.to_le_bytes(), bytes.get(8..8 * usize::from(words))?].concat())
        };
        let pieces = [
            record(passed).map(Content::Records),
            record(begun).filter(|_| is_midway).map(Content::Begun),
        ];
        pieces.into_iter().flatten().for_each(|content| self.add(thread, content));
        Some(())
    }

    fn add(&mut self, thread: u32, content: Content) {
        let (piece, ring) = (
            Piece { content, ticks: time_stamp(), filling: self.fillings.len() - 1 },
            self.rings.entry(thread).or_default(),
        );
        ring.size += piece.size();
        ring.pieces.push_back(piece);
        let mut total = self.rings.values().map(|ring| ring.size).sum::<usize>();
        while let Some(largest) = self.rings.values_mut().max_by_key(|ring| ring.size)
            && (largest.size > RING_SIZES[0] || total > RING_SIZES[1])
        {
            total -= largest.size;
            if let Some(mut bytes) = largest.drop_oldest(&self.fillings) {
                bytes.clear();
                let _ = self.used_buffers.try_send(bytes);
            }
            total += largest.size;
        }
    }
}
