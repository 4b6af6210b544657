//! Shares the time that threads waited for each lock among the stacks that were seen to hold it.

mod findings;
mod pools;
mod tables;

use std::collections::BTreeMap;
use std::ops::Range;

use coreglass_model::event::{AddressOrigin, Cut, Holding, Lock, LockKind, ObjectKind, Wait};
use coreglass_model::table::KeyPart;
pub use findings::findings;
use foldhash::HashMap;
pub(crate) use pools::IdleLocks;
pub use tables::{LockKey, table};

use crate::Selection;
use crate::frames::Frame;
use crate::tables::off_cpu::{Part, parts};

/// Of the time that a thread was seen to hold a lock, its stacks must be known for this much to stand for the rest.
const LEAST_KNOWN: f64 = 0.02;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Holder {
    thread: u32,
    is_inferred: bool,
    /// 0 if it was not caught.
    stack: u32,
    cut: Cut,
}

/// Those of a recording.
#[derive(Default)]
pub(crate) struct Locks {
    pub all: HashMap<u32, Lock>,
    /// By lock, waiter and its stack, how long each holder was seen.
    holders: HashMap<(u32, u32, u32), BTreeMap<Holder, u64>>,
    /// By thread: its last wait for a lock, and who was last seen to hold one that it waited for.
    latest: BTreeMap<u32, (Range<u64>, Option<Holding>)>,
}

impl Locks {
    pub fn add_holding(&mut self, holding: Holding) {
        let Holding { lock, waiter, waiter_stack, holder: thread, stack, is_inferred, .. } =
            holding;
        let holders = self.holders.entry((lock, waiter, waiter_stack)).or_default();
        let seen_ns =
            holders.entry(Holder { thread, is_inferred, stack, cut: holding.cut() }).or_default();
        *seen_ns = seen_ns.saturating_add(holding.weight_ns);
        let last = &mut self.latest.entry(waiter).or_default().1;
        *last = last.filter(|last| last.time_ns > holding.time_ns).or(Some(holding));
    }

    pub fn add_wait(&mut self, wait: &Wait, span: Range<u64>) {
        if self.all.get(&wait.lock).is_some_and(|lock| lock.kind().is_contention()) {
            self.latest.entry(wait.thread).or_default().0 = span;
        }
    }
}

/// Part of the time for which a thread waited on a lock in one stack.
struct Share<'a> {
    lock: &'a Lock,
    kind: LockKind,
    waiter: Vec<Frame<'a>>,
    holder: Option<Holder>,
    waited_ns: f64,
    waits: f64,
}

/// The parts of one that each holder has. A thread's stacks that were caught stand for those that were not.
fn split(seen: Option<&BTreeMap<Holder, u64>>, waited_ns: u64) -> Vec<(Option<Holder>, f64)> {
    let seen = Vec::from_iter(seen.into_iter().flatten().map(|(&holder, &ns)| (holder, ns as f64)));
    let sum = |holders: &[(Holder, f64)]| holders.iter().map(|(_, ns)| ns).sum::<f64>();
    // A lock that keeps its owner has none only for moments. An inference may fail for good.
    let is_guessed = seen.iter().any(|(holder, _)| holder.is_inferred);
    let whole = if is_guessed && 2.0 * sum(&seen) < waited_ns as f64 {
        waited_ns as f64
    } else {
        sum(&seen)
    };
    let mut shares = Vec::new();
    for of_thread in
        seen.chunk_by(|(a, _), (b, _)| (a.thread, a.is_inferred) == (b.thread, b.is_inferred))
    {
        let caught = &of_thread[of_thread.partition_point(|(holder, _)| holder.stack == 0)..];
        let standing = if sum(caught) > LEAST_KNOWN * sum(of_thread) { caught } else { of_thread };
        let scale = sum(of_thread) / sum(standing).max(1.0) / whole.max(1.0);
        shares.extend(standing.iter().map(|&(holder, ns)| (Some(holder), ns * scale)));
    }
    let unknown = if whole > 0.0 { 1.0 - sum(&seen) / whole } else { 1.0 };
    shares.extend((unknown > 1e-9).then_some((None, unknown)));
    shares
}

/// All waits on a futex that pass the filters.
fn shares<'a>(selection: &Selection<'a>) -> Vec<Share<'a>> {
    let (locks, mut shares) = (&selection.profile.locks, Vec::new());
    let parts = parts(selection);
    let idle = IdleLocks::find(selection, &parts);
    for Part { key, frames, time, waits } in parts {
        let Some(lock) = locks.all.get(&key.lock) else { continue };
        let seen = locks.holders.get(&(key.lock, key.thread, key.stack));
        shares.extend(split(seen, time.blocked_ns).into_iter().map(|(holder, part)| Share {
            lock,
            kind: idle.kind_of(lock),
            waiter: frames.clone(),
            holder,
            waited_ns: time.blocked_ns as f64 * part,
            waits: waits * part,
        }));
    }
    shares
}

impl<'a> Selection<'a> {
    /// A lock's name, and what matches it with one of another run. One that has only an address goes by its `waiter`.
    pub(crate) fn lock_name(&self, lock: &Lock, waiter: &[Frame<'a>]) -> (String, KeyPart) {
        let object = self.object_name(lock.object, AddressOrigin::Computed);
        if matches!(
            self.catalog.objects.get(&lock.object).map(|object| object.kind()),
            Some(ObjectKind::Global | ObjectKind::Heap)
        ) {
            // The lock of a Rust or C++ object seldom comes first in it, and there is no other to tell it from.
            let has_sibling =
                |other: &Lock| other.object == lock.object && other.offset != lock.offset;
            let offset = lock.offset.filter(|_| self.profile.locks.all.values().any(has_sibling));
            return match offset {
                Some(offset) => (
                    format!("{}+{offset:#x}", object.text),
                    format!("{}+{offset}", object.text).as_str().into(),
                ),
                None => (object.text, object.key),
            };
        }
        let is_own = self.catalog.own_code();
        let user =
            waiter.iter().find(|frame| is_own(frame) && !is_library(frame)).or(waiter.first());
        let (name, key) = user
            .map_or(("[unknown]", "[unknown]".into()), |frame| (frame.name, frame.function.into()));
        let kind = lock.kind().name();
        match lock.address {
            0 => (format!("{kind} in {name}"), key),
            address => (format!("{kind} at {address:#x}"), key),
        }
    }
}

fn is_library(frame: &Frame) -> bool {
    use coreglass_model::allocators::{is_library_source, is_wrapper};
    is_wrapper(frame.name)
        || is_library_source(frame.line.file)
        || frame.name.contains("parking_lot")
        || frame.name.contains("lock_api")
}
