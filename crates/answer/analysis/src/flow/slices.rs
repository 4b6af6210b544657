//! A timeline with a slice for every call, or for as many of the longest as a viewer can open.

use std::collections::{BTreeMap, VecDeque};
use std::io;

use coreglass_model::flow::{Gap, Moment};
use coreglass_model::timeline::TimelineSink;
use foldhash::HashMap;

use super::follow::{Context, Measure};
use super::places::Part;
use crate::call_stack::Frame;
use crate::catalog::Catalog;
use crate::histogram::Histogram;
use crate::timeline::{MAX_DEPTH, track};

/// Marks of gaps and guesses may take up one part in this many of the budget.
const MARK_SHARE: u64 = 10;

/// What a timeline's horizontal axis is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Clock {
    /// The time under tracing.
    Wall,
    /// Each thread's own instructions, one to a nanosecond.
    Instructions,
}

/// Which calls get a slice.
#[derive(Clone, Copy, Debug)]
pub struct SliceLimits {
    /// The axis.
    pub clock: Clock,
    /// Shorter calls get none.
    pub floor: Moment,
    /// The floor is raised, on the axis, until there are no more slices than this.
    pub most: u64,
}

impl SliceLimits {
    /// Whether they ask for another clock, or leave out short calls.
    pub fn are_shaped(&self) -> bool {
        self.clock != Clock::Wall || self.floor != Moment::default()
    }
}

impl SliceLimits {
    fn read(&self, moment: Moment) -> u64 {
        match self.clock {
            Clock::Wall => moment.time_ns,
            Clock::Instructions => moment.instructions,
        }
    }
}

/// What a replay found of the calls in the window.
#[derive(Default)]
pub struct Census {
    /// The lengths, on the axis, of those that are not below the floor.
    pub lengths: Histogram,
    pub too_short: u64,
    pub too_deep: u64,
    pub marks: u64,
    /// How many instructions each thread ran.
    pub lengths_of_threads: BTreeMap<u32, u64>,
}

impl Census {
    pub fn merge(&mut self, other: Self) {
        self.lengths.merge(&other.lengths);
        self.too_short += other.too_short;
        self.too_deep += other.too_deep;
        self.marks += other.marks;
        self.lengths_of_threads.extend(other.lengths_of_threads);
    }

    /// Where each thread starts on the axis of instructions. One that has called `exec` is a new
    /// thread to us, but the viewer has it on the same track.
    pub fn origins(&self, catalog: &Catalog) -> HashMap<u32, u64> {
        let mut ends: HashMap<_, u64> = HashMap::default();
        let origin = |(&id, &length)| {
            let end = ends.entry(catalog.threads.get(&id).map(|thread| thread.tid)).or_default();
            (id, std::mem::replace(end, end.saturating_add(length)))
        };
        self.lengths_of_threads.iter().map(origin).collect()
    }

    /// The least length that keeps within the budget, and how many marks there is room for.
    pub fn fit(&self, most: u64) -> (u64, u64) {
        let marks = self.marks.min(most / MARK_SHARE);
        (self.lengths.floor_for(most - marks), marks)
    }
}

struct Open {
    function: u32,
    since: Moment,
    /// It, or a frame above it, passes the function filter.
    wanted: bool,
}

#[derive(Default)]
struct ThreadSlices {
    open: Vec<Open>,
    /// How many of them have been begun in the sink. A slice is begun once it is known to be kept.
    begun: usize,
    /// The first and the latest moment within the window.
    seen: Option<(Moment, Moment)>,
    introduced: bool,
    /// Marks that wait until the slices around them are begun or dropped, each with how many those are.
    marks: VecDeque<(usize, Moment, Option<Gap>)>,
}

/// Takes a census, and with a sink also writes the slices.
pub struct Slices<'s> {
    limits: SliceLimits,
    track: ThreadSlices,
    thread: u32,
    tracks: HashMap<u32, ThreadSlices>,
    pub census: Census,
    sink: Option<&'s mut dyn TimelineSink>,
    pub most_marks: u64,
    /// What to add to each thread's readings of the axis.
    pub origins: HashMap<u32, u64>,
    pub error: Option<io::Error>,
}

impl<'s> Slices<'s> {
    pub fn new(limits: SliceLimits, sink: Option<&'s mut dyn TimelineSink>) -> Self {
        let (track, tracks, census, origins) = Default::default();
        Self { limits, track, thread: 0, tracks, census, sink, most_marks: 0, origins, error: None }
    }

    /// The present moment, or the nearer end of the window.
    #[inline]
    fn now(&mut self, context: &mut Context) -> Option<Moment> {
        let (mut now, window_ns) = (context.now(), &context.places.scope.window_ns);
        if context.in_window() {
            // A thread that blocks passes the window's start between two instructions.
            now.time_ns = now.time_ns.max(window_ns.start);
            self.track.seen = Some((self.track.seen.map_or(now, |(first, _)| first), now));
        } else if self.limits.clock == Clock::Wall && now.time_ns >= window_ns.end {
            // So it may its end, or both.
            let began_before = |open: &Open| open.since.time_ns < window_ns.start;
            let start = Moment { time_ns: window_ns.start, ..now };
            let whole = self.track.open.first().is_some_and(began_before).then_some((start, now));
            self.track.seen = self.track.seen.or(whole);
            self.track.seen.iter_mut().for_each(|(_, latest)| latest.time_ns = window_ns.end);
        }
        self.track.seen.map(|(_, latest)| latest)
    }

    /// Writes the marks that are due. With an `end`, it begins all open slices and ends the innermost.
    fn write(&mut self, context: &Context, end: Option<Moment>) {
        let (Some(sink), None, Some((first, _))) = (&mut self.sink, &self.error, self.track.seen)
        else {
            return;
        };
        let ThreadSlices { open, begun, introduced, marks, .. } = &mut self.track;
        let origin = self.origins.get(&self.thread).copied().unwrap_or(0);
        let read =
            |moment| origin.saturating_add(self.limits.read(moment).max(self.limits.read(first)));
        let mut write = || {
            if !std::mem::replace(introduced, true) {
                sink.track(track(context.places.scope.catalog, self.thread))?;
            }
            loop {
                while let Some((_, at, gap)) = marks.pop_front_if(|(depth, ..)| depth <= begun) {
                    let name = gap.map_or("[uncertain stack]".into(), |gap| {
                        format!("[gap: {}]", gap.cause())
                    });
                    sink.begin(self.thread, read(at), &name)?;
                    sink.end(self.thread, read(at))?;
                }
                let Some(end) = end else { return Ok(()) };
                let Some(next) = open.get(*begun) else { return sink.end(self.thread, read(end)) };
                let name = context.places.functions.all[next.function as usize].name;
                sink.begin(self.thread, read(next.since), name)?;
                *begun += 1;
            }
        };
        self.error = write().err();
    }
}

impl<'a> Measure<'a> for Slices<'_> {
    fn wants_time(&self) -> bool {
        self.limits.clock == Clock::Wall || self.limits.floor.time_ns > 0
    }

    fn turn(&mut self, context: &mut Context<'a>, _: &[Frame], _: &[Frame]) {
        let track = self.tracks.remove(&context.at.thread).unwrap_or_default();
        self.tracks.insert(self.thread, std::mem::replace(&mut self.track, track));
        self.thread = context.at.thread;
    }

    #[inline]
    fn open(&mut self, context: &mut Context<'a>, frame: &Frame, _: u64) {
        self.track.open.push(Open {
            function: frame.function,
            since: context.now(),
            wanted: context.wants(frame.function),
        });
        self.now(context);
    }

    #[inline]
    fn run(&mut self, context: &mut Context<'a>, _: u32, _: Part, _: u64) {
        if context.places.scope.has_window() {
            self.now(context);
        }
    }

    #[inline]
    fn close(&mut self, context: &mut Context<'a>, _: &Frame, _: Option<Moment>) {
        let (now, depth) = (self.now(context), self.track.open.len());
        let Some(&Open { since, wanted, .. }) = self.track.open.last() else { return };
        if let (Some(now), Some((first, _)), true) = (now, self.track.seen, wanted)
            && now.instructions >= since.instructions
            && now.time_ns >= since.time_ns
        {
            // The part of it that is within the window.
            let length = now.since(first.after(since.since(first)));
            let floor = self.limits.floor;
            let is_long =
                length.instructions >= floor.instructions && length.time_ns >= floor.time_ns;
            if depth > MAX_DEPTH {
                self.census.too_deep += 1;
            } else if is_long || self.track.begun == depth {
                self.census.lengths.add(self.limits.read(length));
                self.write(context, Some(now));
            } else {
                self.census.too_short += 1;
            }
            self.track.open.iter_mut().rev().take(2).for_each(|open| open.wanted = true);
        }
        self.track.open.pop();
        self.track.begun = self.track.begun.min(depth - 1);
        if !self.track.marks.is_empty() {
            let inner =
                self.track.marks.iter_mut().rev().take_while(|(within, ..)| *within == depth);
            inner.for_each(|(within, ..)| *within -= 1);
            self.write(context, None);
        }
    }

    fn doubt(&mut self, context: &mut Context<'a>, gap: Option<Gap>) {
        let Some(now) = self.now(context).filter(|_| context.in_window()) else { return };
        self.census.marks += 1;
        if self.census.marks <= self.most_marks {
            self.track.marks.push_back((self.track.open.len(), now, gap));
            self.write(context, None);
        }
    }

    fn ends(&mut self, context: &mut Context<'a>, _: &[Frame]) {
        self.census.lengths_of_threads.insert(self.thread, context.at.instructions);
    }
}
