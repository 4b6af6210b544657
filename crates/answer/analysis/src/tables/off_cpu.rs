//! Time off the CPU, by thread or by the stack in which it was spent.

use std::collections::BTreeMap;

use coreglass_model::event::WaitMethod;
use coreglass_model::order::Order;
use coreglass_model::table::{
    Cell, Column, Exactness, Jitter, KeyPart, Row, StackName, Table, Unit,
};
use foldhash::HashSet;

use crate::Selection;
use crate::frames::{Frame, Named};
use crate::samples::{WaitKey, WaitTally};

/// Chance may make the caught waits few; beyond this factor the rest is left unexplained.
const MOST_EXTRAPOLATION: f64 = 3.0;

/// Missed waits go by at least so many caught ones.
const LEAST_WITNESSES: u64 = 6;

const NAME: Column = Column::text("name").shown("thread");
const BLOCKED: Column = Column::time("blocked_ns", Exactness::Measured)
    .shown("blocked")
    .compared_with(0, "blocked time", Jitter::Waits);
const PREEMPTED: Column = Column::time("preempted_ns", Exactness::Measured)
    .shown("preempted")
    .compared_with(1, "preempted time", Jitter::Waits);
const PID: Column = Column::id("pid");
const TID: Column = Column::id("tid").shown("tid");

/// The columns that are exported for SQL.
pub const EXPORTED: [Column; 5] = [NAME, PID, TID, BLOCKED, PREEMPTED];

/// What a row of the off-CPU view is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OffCpuKey {
    /// A thread.
    Thread,
    /// A call stack.
    Stack,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Time {
    pub blocked_ns: u64,
    pub preempted_ns: u64,
    /// The part of `blocked_ns` whose stack is inferred.
    estimated_ns: u64,
}

impl Time {
    fn add(&mut self, other: Self) {
        self.blocked_ns = self.blocked_ns.saturating_add(other.blocked_ns);
        self.preempted_ns = self.preempted_ns.saturating_add(other.preempted_ns);
        self.estimated_ns = self.estimated_ns.saturating_add(other.estimated_ns);
    }

    fn total_ns(&self) -> u64 {
        self.blocked_ns.saturating_add(self.preempted_ns)
    }
}

/// One thread's time in one stack, which is empty where it is not known.
pub(crate) struct Part<'a> {
    pub key: WaitKey,
    pub frames: Vec<Frame<'a>>,
    pub time: Time,
    /// How many waits it stands for, if its stack is known.
    pub waits: f64,
}

/// For each of one thread's `caught` waits, the time and the number of the `missed` ones that go to its stack.
///
/// Waits of one length have one chance of being caught, whatever that is. So each length goes by those nearest to it.
fn extrapolate(
    missed: &[(&WaitKey, &WaitTally)],
    caught: &[(&WaitKey, &WaitTally)],
) -> Vec<(f64, f64)> {
    let implied_ns = caught.iter().map(|(_, tally)| tally.implied_ns as f64).sum::<f64>();
    let missed_ns = missed.iter().map(|(_, tally)| tally.blocked_ns as f64).sum::<f64>();
    let (scale, mut shares) =
        ((MOST_EXTRAPOLATION * implied_ns / missed_ns).min(1.0), vec![(0.0, 0.0); caught.len()]);
    for (lost, tally) in missed.iter().filter(|(_, tally)| tally.blocked_ns > 0) {
        let mut near =
            Vec::from_iter(caught.iter().enumerate().filter_map(|(index, (key, own))| {
                let distance = key.length.abs_diff(lost.length);
                let weight =
                    own.implied_ns as f64 + if distance <= 1 { own.blocked_ns as f64 } else { 0.0 };
                (weight > 0.0).then_some((distance, index, weight, own.waits))
            }));
        near.order_by_key(|&(distance, ..)| distance);
        let mut witnesses = 0;
        let farthest = near.iter().find_map(|&(distance, .., waits)| {
            witnesses += waits;
            (witnesses >= LEAST_WITNESSES).then_some(distance)
        });
        near.retain(|&(distance, ..)| farthest.is_none_or(|farthest| distance <= farthest));
        let whole = near.iter().map(|&(_, _, weight, _)| weight).sum::<f64>();
        for (_, index, weight, _) in near {
            let (part, (ns, waits)) = (scale * weight / whole, &mut shares[index]);
            (*ns, *waits) =
                (*ns + part * tally.blocked_ns as f64, *waits + part * tally.waits as f64);
        }
    }
    shares
}

/// All waits that pass the filters. Short waits that were missed go to the stacks of the short
/// waits that were caught.
pub(crate) fn parts<'a>(selection: &Selection<'a>) -> Vec<Part<'a>> {
    let mut waits: Vec<_> = selection
        .profile
        .waits
        .iter()
        .filter(|(key, _)| selection.has_thread(key.thread))
        .collect();
    waits.order_by_key(|&(key, _)| key);
    let mut parts = Vec::new();
    for of_thread in waits.chunk_by(|(a, _), (b, _)| a.thread == b.thread) {
        let uncaught = WaitKey { stack: 0, lock: 0, ..*of_thread[0].0 };
        let (missed, caught) =
            of_thread.split_at(of_thread.partition_point(|(key, _)| key.stack == 0));
        let mut unknown = Time::default();
        for (_, tally) in missed {
            unknown.add(Time {
                blocked_ns: tally.blocked_ns,
                preempted_ns: tally.preempted_ns,
                estimated_ns: 0,
            });
        }
        let mut stacks = BTreeMap::<WaitKey, (Time, f64)>::new();
        for (&(key, tally), (estimated_ns, waits)) in caught.iter().zip(extrapolate(missed, caught))
        {
            let estimated_ns = (estimated_ns.ceil() as u64).min(unknown.blocked_ns);
            unknown.blocked_ns -= estimated_ns;
            let (time, count) = stacks.entry(WaitKey { length: 0, ..*key }).or_default();
            let blocked_ns = tally.blocked_ns.saturating_add(estimated_ns);
            time.add(Time { blocked_ns, preempted_ns: tally.preempted_ns, estimated_ns });
            *count += tally.waits as f64 + waits;
        }
        for (key, (time, waits)) in stacks {
            parts.push(Part {
                key,
                frames: selection.stack_frames(key.stack, key.cut),
                time,
                waits,
            });
        }
        parts.push(Part { key: uncaught, frames: Vec::new(), time: unknown, waits: 0.0 });
    }
    parts.retain(|part| selection.has_stack(&part.frames));
    parts
}

/// Time that one thread spent off the CPU in one stack.
pub struct Waiting<'a> {
    /// Its name.
    pub thread: &'a str,
    /// Innermost first, starting with one that says why it did not run.
    pub frames: Vec<Frame<'a>>,
    /// How long.
    pub duration_ns: u64,
}

/// Each distinct stack that waited.
pub fn waits<'a>(selection: &Selection<'a>) -> Vec<Waiting<'a>> {
    let mut waits = Vec::new();
    for Part { key: WaitKey { thread, .. }, frames, time, .. } in parts(selection) {
        let blocked = if frames.is_empty() { "[stack not caught]" } else { "[blocked]" };
        for (cause, duration_ns) in [(blocked, time.blocked_ns), ("[preempted]", time.preempted_ns)]
        {
            waits.extend((duration_ns > 0).then(|| Waiting {
                thread: selection.catalog.thread_name(thread),
                frames: [&[Named::other(cause).frame()][..], &frames].concat(),
                duration_ns,
            }));
        }
    }
    waits
}

/// All threads together.
pub(crate) fn total(selection: &Selection) -> Time {
    let mut total = Time::default();
    parts(selection).iter().for_each(|part| total.add(part.time));
    total
}

fn largest_first<K>(times: BTreeMap<K, Time>) -> impl Iterator<Item = (K, Time)> {
    let mut times: Vec<_> = times.into_iter().filter(|(_, time)| time.total_ns() > 0).collect();
    times.order_by_key(|(_, time)| std::cmp::Reverse(time.total_ns()));
    times.into_iter()
}

fn thread_rows(selection: &Selection) -> Vec<Row> {
    let mut times: BTreeMap<u32, Time> = BTreeMap::new();
    parts(selection)
        .iter()
        .for_each(|part| times.entry(part.key.thread).or_default().add(part.time));
    let row = |(id, time): (u32, Time)| {
        let thread = selection.catalog.threads.get(&id);
        let name = selection.catalog.thread_name(id);
        Row::keyed(
            [name.into()],
            vec![
                name.into(),
                Cell::Nanoseconds(time.blocked_ns),
                Cell::Nanoseconds(time.preempted_ns),
                thread.map(|thread| Cell::Id(thread.pid)).into(),
                thread.map(|thread| Cell::Id(thread.tid)).into(),
            ],
        )
    };
    largest_first(times).map(row).collect()
}

fn stack_rows(selection: &Selection) -> Vec<Row> {
    let mut times: BTreeMap<Vec<Named>, Time> = BTreeMap::new();
    let (is_own, mut own) = (selection.catalog.own_code(), HashSet::default());
    for Part { frames, time, .. } in parts(selection) {
        own.extend(frames.iter().filter(|frame| is_own(frame)).map(Named::from));
        if frames.is_empty() {
            times
                .entry(vec![Named::other("[stack not caught]")])
                .or_default()
                .add(Time { preempted_ns: 0, ..time });
            times
                .entry(vec![Named::other("[preempted]")])
                .or_default()
                .add(Time { blocked_ns: 0, ..time });
        } else {
            times.entry(frames.iter().rev().map(Named::from).collect()).or_default().add(time);
        }
    }
    let row = |(names, time): (Vec<Named>, Time)| {
        let key = match &names[..] {
            [only] if only.module.is_none() => only.key(),
            _ => KeyPart::Stack(names.iter().map(|named| named.id).collect()),
        };
        let stack = Cell::Stack(
            names
                .iter()
                .map(|named| StackName { name: named.name.into(), is_own: own.contains(named) })
                .collect(),
        );
        let times = [time.blocked_ns, time.preempted_ns, time.estimated_ns].map(Cell::Nanoseconds);
        Row::keyed([key], [stack].into_iter().chain(times).collect())
    };
    largest_first(times).map(row).collect()
}

/// From waits.
pub fn table(selection: &Selection, key: OffCpuKey) -> Table {
    let method = match selection.profile.session.wait_method() {
        WaitMethod::NotMeasured => "not measured: the recording has no context switches",
        WaitMethod::SwitchRecords => "exact, from the kernel's context-switch records",
        WaitMethod::Polling => "estimated from system calls and the scheduler's counts",
    };
    let (columns, rows, stacks) = match key {
        OffCpuKey::Thread => (vec![NAME, BLOCKED, PREEMPTED, PID, TID], thread_rows(selection), ""),
        OffCpuKey::Stack => (
            vec![
                Column::of("name", Unit::Stack).shown("stack"),
                BLOCKED,
                PREEMPTED,
                Column::time("estimated_ns", Exactness::Estimated).shown("estimated"),
            ],
            stack_rows(selection),
            "; stacks are sampled, and \"estimated\" is the blocked time in short waits whose stack is inferred",
        ),
    };
    Table {
        view: "off-cpu",
        title: "Off the CPU".into(),
        method: format!("{method}{}", if rows.is_empty() { "" } else { stacks }),
        unit: "time".into(),
        columns,
        sampling: None,
        rows,
    }
}
