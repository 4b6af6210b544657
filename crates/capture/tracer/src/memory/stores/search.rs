//! Finds the last store to some bytes, among all threads.
//!
//! Threads take the time around each atomic instruction and system call, so a store is known to lie between two
//! such times. Stores under one lock then lie in times that do not overlap. A spin lock is released by a plain
//! store, which takes no time, so its holders are put in the order in which they took it.

use std::ops::Range;

use super::calls::{self, Certainty};
use super::{Content, Journal, Record, Ring, Stack};
use crate::translate::{Addressing, Deed, Test, call_words, gather};

/// So many of a thread's latest atomic instructions may each have taken a spin lock.
const MOST_LOCKS: usize = 8;

/// One thread's last store to the bytes.
#[derive(Clone, Debug, Default)]
pub struct Write {
    /// Its id in the recording.
    pub thread: u32,
    /// The instruction, and then the calls that it was in, innermost first.
    pub stack: Vec<u64>,
    /// All that it wrote.
    pub bytes: Range<u64>,
    /// The kernel made it, in this system call.
    pub call: Option<&'static str>,
    ticks: Range<u64>,
    /// How many deeds of its thread's ring came before it.
    position: u64,
    locks: Vec<Lock>,
}

/// A word on which a thread has run an atomic instruction.
#[derive(Clone, Copy, Debug)]
struct Lock {
    address: u64,
    ticks: u64,
    /// The thread's next store to it was a plain one.
    is_released: bool,
    /// The flags said that it was taken. A failed try is an atomic instruction too.
    has_passed: bool,
}

/// The answer.
#[derive(Debug, Default)]
pub struct Found {
    /// The stores that no other is known to follow. Several race.
    pub last: Vec<Write>,
    /// What may have written there since, but does not say where it writes.
    pub suspects: Vec<Write>,
    /// A store that has left its thread's ring may be later than those.
    pub may_be_lost: bool,
}

/// Gives the call's name.
fn each_fill(record: &Record, visit: impl FnMut(Certainty, Range<u64>)) -> Option<&'static str> {
    let [number, result, arguments @ ..]: [u64; 8] =
        std::array::from_fn(|index| record.word(call_words::NUMBER + index as u16));
    calls::each_fill(number, result, arguments, visit)
}

/// Whether an atomic instruction has passed its test, if it has one. Only the word's first byte is written.
fn passed(record: &Record, deed: &Deed) -> Option<bool> {
    let Deed::Atomic { stamps, test: Some(_), .. } = *deed else { return None };
    Some(record.word(stamps + 2) as u8 != 0)
}

/// The times before and after a deed, if it takes them.
fn ticks_of(record: &Record, deed: &Deed) -> Option<Range<u64>> {
    let stamps = match *deed {
        Deed::Atomic { stamps, .. } => stamps,
        Deed::SystemCall => call_words::STAMPS,
        _ => return None,
    };
    Some(record.word(stamps)..record.word(stamps + 1))
}

/// Visits the bytes that a deed has written, or those that it only may have.
#[inline(always)]
pub(super) fn each_store(
    record: &Record,
    deed: &Deed,
    fs_base: u64,
    wanted: Certainty,
    mut visit: impl FnMut(Range<u64>),
) {
    let linear = |sum: u64, Addressing { is_local, is_narrow, .. }| {
        (sum & u64::MAX >> (32 * u32::from(is_narrow))).wrapping_add(u64::from(is_local) * fs_base)
    };
    if let Deed::SystemCall = deed {
        each_fill(record, |certainty, bytes| _ = (certainty == wanted).then(|| visit(bytes)));
        return;
    } else if matches!(deed, Deed::Vague { .. }) != (wanted == Certainty::Maybe) {
        return;
    }
    let mut store = |start: u64, size: u64| visit(start..start.saturating_add(size));
    match deed {
        Deed::Access(operand) => store(record.address(operand), operand.size.into()),
        Deed::Atomic { test: Some(Test::Exchanged), .. } if passed(record, deed) == Some(false) => {
        }
        Deed::OddAccess { operand, addressing }
        | Deed::Vague { operand, addressing }
        | Deed::Atomic { operand, addressing, .. } => {
            // A bit's number is signed, and as wide as the operand.
            let bits = 8 * u32::from(operand.size.clamp(1, 8));
            let words = (record.word(addressing.bit) << (64 - bits)).cast_signed()
                >> (64 - bits)
                >> bits.ilog2();
            let sum = record.address(operand).wrapping_add_signed(words * i64::from(bits / 8));
            store(linear(sum, *addressing), operand.size.into())
        }
        Deed::Sweep { operand, end, .. } => {
            let (from, to) = (record.address(operand), record.word(*end));
            store(
                if to < from { to.wrapping_add(operand.size.into()) } else { from },
                from.abs_diff(to),
            );
        }
        &Deed::Masked { operand, addressing, mask, element, is_packed, vector } => {
            let (start, lanes) =
                (linear(record.address(&operand), addressing), u64::from(operand.size / element));
            let bit = |lane: u64| {
                if vector.is_some() { 8 * u64::from(element) * (lane + 1) - 1 } else { lane }
            };
            let set = (0..lanes).filter(|&lane| {
                record.word(mask + (bit(lane) / 64) as u16) >> (bit(lane) % 64) & 1 == 1
            });
            for (count, lane) in (0..).zip(set) {
                store(
                    start.wrapping_add(if is_packed { count } else { lane } * u64::from(element)),
                    element.into(),
                );
            }
        }
        Deed::Gather { operand, addressing, lanes, vectors } => {
            let Some(vectors) = record
                .words
                .get(usize::from(*vectors)..)
                .and_then(<[_]>::first_chunk::<{ gather::WORDS }>)
            else {
                return;
            };
            for index in lanes.indices(vectors, lanes.mask(vectors)) {
                let sum = record.address(operand).wrapping_add_signed(index << operand.shift);
                store(linear(sum, *addressing), operand.size.into());
            }
        }
        _ => {}
    }
}

/// Goes through a thread's ring twice, as to keep the stack of each store would take long.
fn last_of_thread(
    journal: &Journal,
    thread: u32,
    ring: &Ring,
    wanted: &Range<u64>,
    certainty: Certainty,
) -> Option<Write> {
    let overlaps = |bytes: &Range<u64>| bytes.start < wanted.end && wanted.start < bytes.end;
    let mut left = 0u64;
    for piece in &ring.pieces {
        piece.deeds(&journal.fillings, |record, _, deed| {
            each_store(record, deed, ring.fs_base, certainty, |bytes| {
                left += u64::from(overlaps(&bytes))
            })
        });
    }
    (left > 0).then_some(())?;
    let (mut stack, mut locks, mut since_ticks) = (ring.stack.clone(), Vec::<Lock>::new(), 0);
    let (mut found, mut position) = (None::<Write>, 0);
    for piece in &ring.pieces {
        match (&piece.content, &mut found) {
            (&Content::Stop(_, ticks), Some(write)) => write.ticks.end = write.ticks.end.min(ticks),
            (&Content::Stop(_, ticks), None) => since_ticks = ticks,
            _ => {}
        }
        piece.deeds(&journal.fillings, |record, step, deed| {
            let during = ticks_of(record, deed);
            if let Some((write, during)) = found.as_mut().zip(during.as_ref()) {
                write.ticks.end = write.ticks.end.min(during.start);
            }
            each_store(record, deed, ring.fs_base, certainty, |bytes| {
                let is_other = |lock: &Lock| lock.address != bytes.start;
                if let Some(Write { locks, .. }) = &mut found {
                    locks.retain(|lock| lock.is_released || is_other(lock) || during.is_none());
                    return locks.iter_mut().for_each(|lock| lock.is_released |= !is_other(lock));
                }
                left -= u64::from(overlaps(&bytes));
                if left == 0 {
                    let ticks = during.clone().unwrap_or(since_ticks..u64::MAX);
                    let write = Write::new(record, (step, deed), &stack, bytes);
                    return found =
                        Some(Write { thread, ticks, position, locks: locks.clone(), ..write });
                }
                locks.retain(is_other);
                if let (Deed::Atomic { .. }, Some(during)) = (deed, &during) {
                    locks.push(Lock {
                        address: bytes.start,
                        ticks: during.end,
                        is_released: false,
                        has_passed: passed(record, deed) == Some(true),
                    });
                    locks.drain(..locks.len().saturating_sub(MOST_LOCKS));
                }
            });
            stack.follow(record, step, deed);
            position += 1;
            since_ticks = during.map_or(since_ticks, |during| during.end);
        });
    }
    found
}

impl Write {
    /// It is of no thread yet, and comes before all that its ring has.
    pub(super) fn new(
        record: &Record,
        (step, deed): (u8, &Deed),
        calls: &Stack,
        bytes: Range<u64>,
    ) -> Self {
        let instruction = record.fragment.steps[usize::from(step)].address;
        Self {
            stack: [instruction]
                .into_iter()
                .chain(calls.0.iter().rev().map(|&(_, call)| call))
                .collect(),
            bytes,
            call: matches!(deed, Deed::SystemCall).then(|| each_fill(record, |_, _| ())).flatten(),
            ticks: ticks_of(record, deed).unwrap_or_default(),
            ..Self::default()
        }
    }

    fn is_before(&self, other: &Self) -> bool {
        let took_later = |own: &Lock| {
            other.locks.iter().any(|lock| {
                lock.address == own.address
                    && lock.ticks > own.ticks
                    && (lock.is_released || lock.has_passed)
            })
        };
        if self.thread == other.thread {
            return self.position <= other.position;
        }
        self.ticks.end <= other.ticks.start
            || self.locks.iter().any(|own| own.is_released && took_later(own))
    }
}

pub(super) fn last_write(journal: &Journal, range: Range<u64>) -> Found {
    let of_each = |certainty| {
        Vec::from_iter(journal.rings.iter().filter_map(|(&thread, ring)| {
            let dropped = ring.suspect.as_ref().filter(|_| certainty == Certainty::Maybe);
            last_of_thread(journal, thread, ring, &range, certainty)
                .or_else(|| Some(Write { thread, ..dropped?.clone() }))
        }))
    };
    let all = of_each(Certainty::Sure);
    let is_last = |write: &&Write| {
        !all.iter().any(|other| other.thread != write.thread && write.is_before(other))
    };
    let last = Vec::from_iter(all.iter().filter(is_last).cloned());
    let since_ticks = last.iter().map(|write| write.ticks.start).max().unwrap_or(0);
    let may_be_lost = journal.rings.iter().any(|(thread, ring)| {
        all.iter().all(|write| write.thread != *thread)
            && ring.horizon_ticks > since_ticks
            && range
                .clone()
                .step_by(64)
                .chain([range.end - 1])
                .any(|address| ring.may_have_lost(address))
    });
    let mut suspects = of_each(Certainty::Maybe);
    suspects.retain(|suspect| !all.iter().any(|write| suspect.is_before(write)));
    Found { last, suspects, may_be_lost }
}
