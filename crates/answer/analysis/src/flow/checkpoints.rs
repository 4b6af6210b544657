//! Lets a replay with a window of time skip the flow outside that window.
//!
//! A stack depends on all that its thread has done before, so the first replay of a trace has to be
//! whole. It notes each thread's stack now and then, at the start of a stretch. Those *checkpoints* cut
//! the thread's flow into *legs*. A later replay takes only the legs that it needs, and *leaps* over the
//! others: it closes the frames that ended meanwhile, and opens those that began.

use std::collections::BTreeMap;
use std::ops::Range;

use coreglass_model::flow::Sequences;
use coreglass_model::stacks::ReturnAddress;
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::follow::{Findings, Follower, Hints, Measure, Progress};
use super::places::{Overlap, Scope};
use crate::call_stack::{CallStack, Observer};
use crate::catalog::Address;

/// A leg has at least so many instructions for each frame that its checkpoint keeps,
const INSTRUCTIONS_A_FRAME: u64 = 50_000;
/// and one part in this many of those before it. Both keep checkpoints small.
const FINEST_PART: u64 = 1024;
/// The place among a thread's stretches of its last checkpoint, which is after all of them.
pub const END: u64 = u64::MAX;

#[derive(Serialize, Deserialize)]
struct Checkpoint {
    /// The stretch that follows, and when that starts.
    sequence: u64,
    time_ns: u64,
    instructions: u64,
    /// How many frames stayed open throughout the leg before.
    kept: u32,
    /// Its functions and sites are indices in its thread's `addresses`.
    stack: CallStack,
}

#[derive(Default, Serialize, Deserialize)]
struct ThreadCheckpoints {
    all: Vec<Checkpoint>,
    addresses: Vec<Address>,
    /// As at its end.
    progress: Progress,
    hints: Vec<(u64, Vec<(u32, ReturnAddress)>)>,
}

/// What whole replays of a trace have learnt of its threads, whatever their filters were.
#[derive(Default, Serialize, Deserialize)]
pub struct Checkpoints(BTreeMap<u32, ThreadCheckpoints>);

/// How a replay gets through the legs that it needs.
#[derive(Clone, Default)]
pub struct Route<'c> {
    /// Those legs.
    pub stretches: Sequences,
    /// By thread and by the stretch that it lands before: a checkpoint, and how many frames stay.
    leaps: HashMap<(u32, u64), (&'c ThreadCheckpoints, &'c Checkpoint, u32)>,
}

/// What a replay does with checkpoints.
pub enum Checkpointing<'c> {
    Nothing,
    Notes(Checkpoints),
    Follows(Route<'c>),
}

impl<'c> Checkpointing<'c> {
    pub fn by(route: Option<&Route<'c>>) -> Self {
        route.cloned().map_or(Self::Nothing, Self::Follows)
    }
}

impl Checkpoints {
    /// How many there are between the ends of threads.
    pub fn count(&self) -> usize {
        self.0.values().map(|thread| thread.all.len().saturating_sub(2)).sum()
    }

    /// How many threads they are of.
    pub fn threads(&self) -> usize {
        self.0.len()
    }

    pub(super) fn has(&self, thread: u32) -> bool {
        self.0.contains_key(&thread)
    }

    /// Takes those of a whole replay, with the `hints` that it had. `end_ns` gives when a thread ended.
    pub(super) fn add(&mut self, mut new: Self, hints: &Hints, end_ns: &dyn Fn(u32) -> u64) {
        for (&(id, born), callers) in hints {
            new.0.entry(id).and_modify(|thread| thread.hints.push((born, callers.clone())));
        }
        for (id, mut thread) in new.0 {
            thread.all.last_mut().into_iter().for_each(|last| last.time_ns = end_ns(id));
            self.0.insert(id, thread);
        }
    }

    pub(super) fn hints(&self) -> Hints {
        let mut hints = Hints::default();
        for (&id, thread) in &self.0 {
            hints.extend(thread.hints.iter().map(|(born, callers)| ((id, *born), callers.clone())));
        }
        hints
    }

    /// How far each thread gets in all.
    pub(super) fn ends(&self) -> impl Iterator<Item = &Progress> {
        self.0.values().map(|thread| &thread.progress)
    }

    /// Makes the findings of a replay by a route those of a whole one.
    pub(super) fn complete(&self, findings: &mut Findings, wanted: &dyn Fn(u32) -> bool) {
        let inside = findings.instructions - findings.outside_window;
        *findings = Findings::default();
        self.ends().filter(|end| wanted(end.thread)).for_each(|end| findings.add_thread(end));
        findings.outside_window = findings.instructions.saturating_sub(inside);
    }

    /// For the window of `scope`. With `ends_calls`, it also has the ends of the calls that begin in that.
    pub(super) fn route(&self, scope: &Scope, ends_calls: bool) -> Route<'_> {
        let mut route = Route::default();
        for (&id, thread) in &self.0 {
            // The depths of the open frames that may have begun in the window, and the frames
            // that have stayed since the last leg that was needed.
            let (mut begun, mut staying): (Option<Range<u32>>, Option<u32>) = (None, None);
            for [start, end] in thread.all.array_windows() {
                let is_needed = if scope.overlap([start.time_ns, end.time_ns]) != Overlap::None {
                    let lowest = begun.map_or(end.kept, |begun| begun.start.min(end.kept));
                    begun = Some(lowest..end.stack.frames().len() as u32);
                    true
                } else if let Some(begun) = begun.as_mut().filter(|_| ends_calls) {
                    // The frames that are open at the thread's end are closed there in any case.
                    let before = begun.len();
                    begun.end = begun.end.min(end.kept);
                    begun.len() < before
                } else {
                    false
                };
                if is_needed {
                    let ranges = route.stretches.entry(id).or_default();
                    let before = ranges.pop_if(|before| before.end == start.sequence);
                    ranges.push(before.map_or(start.sequence, |before| before.start)..end.sequence);
                    let leap = staying.take().map(|kept| (thread, start, kept));
                    route.leaps.extend(leap.map(|leap| ((id, start.sequence), leap)));
                } else {
                    staying = Some(staying.map_or(end.kept, |kept| kept.min(end.kept)));
                }
            }
            let leap = staying.zip(thread.all.last()).map(|(kept, last)| (thread, last, kept));
            route.leaps.extend(leap.map(|leap| ((id, END), leap)));
        }
        route
    }
}

impl<'a, M: Measure<'a>> Follower<'a, '_, M> {
    /// The thread at hand is about to run this stretch, or is at its [`END`].
    pub(super) fn reach_stretch(&mut self, sequence: u64, time_ns: u64) {
        let Self { relay, stack, checkpointing, .. } = self;
        let (at, places) = (&mut relay.context.at, &mut relay.context.places);
        match checkpointing {
            Checkpointing::Nothing => {}
            Checkpointing::Notes(noted) if sequence == END && !noted.has(at.thread) => {}
            Checkpointing::Notes(Checkpoints(threads)) => {
                let ThreadCheckpoints { all, addresses, progress, .. } =
                    threads.entry(at.thread).or_default();
                let least =
                    (stack.size() * INSTRUCTIONS_A_FRAME).max(at.instructions / FINEST_PART);
                let is_due = |last: &Checkpoint| {
                    at.instructions - last.instructions >= least && sequence > last.sequence
                };
                if sequence == END || all.last().is_none_or(is_due) {
                    let stack = stack.renumbered(&mut |kind, id| {
                        addresses.push(places.address_of(kind, id));
                        addresses.len() as u32 - 1
                    });
                    let kept = std::mem::replace(&mut at.kept, at.depth);
                    let instructions = at.instructions;
                    all.push(Checkpoint { sequence, time_ns, instructions, kept, stack });
                    *progress = *at;
                }
            }
            Checkpointing::Follows(route) => {
                let Some((thread, to, kept)) = route.leaps.remove(&(at.thread, sequence)) else {
                    return;
                };
                let new = to.stack.renumbered(&mut |kind, index| {
                    let address = thread.addresses.get(index as usize);
                    places.id_at(kind, address.copied().unwrap_or_default())
                });
                let skipped = to.instructions.saturating_sub(at.instructions);
                relay.context.leave_window(to.time_ns);
                let ended = stack.frames().iter().skip(kept as usize).rev();
                ended.for_each(|frame| relay.close(frame, None));
                relay.skip(skipped);
                new.frames().iter().skip(kept as usize).for_each(|frame| relay.open(frame, false));
                *stack = new;
            }
        }
    }
}
