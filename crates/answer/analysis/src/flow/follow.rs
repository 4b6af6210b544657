//! Replays flow through each thread's call stack, applies the filters, and tells a measure.

use std::collections::BTreeMap;
use std::ops::Range;

use coreglass_model::flow::{Block, Exit, Gap, Moment, Stretch, Visitor};
use coreglass_model::stacks::ReturnAddress;
use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};

use super::calls::Lengths;
use super::checkpoints::{Checkpointing, Checkpoints, END};
use super::clock::Timetable;
use super::places::{Overlap, Part, Places, Scope};
use super::spans::Spans;
use crate::call_stack::{CallStack, Caller, Frame, Observer};

/// By thread and by when a stack was born, the modules and addresses that it returned to below its first frame.
pub type Hints = HashMap<(u32, u64), Vec<(u32, ReturnAddress)>>;

/// Something to be worked out from a replay. It sees one thread at a time.
pub trait Measure<'a> {
    /// Whether it asks [`Context::now`] for the time.
    fn wants_time(&self) -> bool {
        false
    }
    /// Whether it needs [`Self::stretch`] to have rounds.
    fn wants_rounds(&self) -> bool {
        false
    }
    /// A stretch begins.
    fn stretch(&mut self, _context: &mut Context<'a>, _stretch: &Stretch) {}
    /// The thread has changed, from one with the `old` frames.
    fn turn(&mut self, context: &mut Context<'a>, old: &[Frame], new: &[Frame]) {
        old.iter().rev().for_each(|frame| self.close(context, frame, None));
        new.iter().for_each(|frame| self.open(context, frame, 0));
    }
    /// A frame is now on top. It stands for so many `calls`: none if it was running already, and
    /// more than one only in a [digest](super::digest).
    fn open(&mut self, context: &mut Context<'a>, frame: &Frame, calls: u64);
    /// See [`Observer::close`].
    fn close(&mut self, context: &mut Context<'a>, frame: &Frame, took: Option<Moment>);
    /// The `old` frame, which has just been closed, jumps from this `site` to the one that opens next.
    fn jumps(&mut self, _context: &mut Context<'a>, _old: &Frame, _site: u32) {}
    /// A span runs, within the window of time. Only in a digest does it run several `times` at once.
    fn run(&mut self, _context: &mut Context<'a>, _span: u32, _part: Part, _times: u64) {}
    /// In a digest, the lengths of calls that the top frame stands for.
    fn add_lengths(&mut self, _frame: &Frame, _lengths: &Lengths) {}
    /// There is a gap here, or with `None` a guess.
    fn doubt(&mut self, _context: &mut Context<'a>, _gap: Option<Gap>) {}
    /// The thread's trace is over. Its frames are closed next.
    fn ends(&mut self, _context: &mut Context<'a>, _frames: &[Frame]) {}
}

/// What a replay found besides its measure.
#[derive(Default)]
pub struct Findings {
    /// Instructions of the threads that were replayed, before the other filters.
    pub instructions: u64,
    /// How many of them are outside the window of time.
    pub outside_window: u64,
    pub gaps: BTreeMap<Gap, u64>,
    pub guesses: u64,
    pub hints: Hints,
    /// Those that it has noted.
    pub checkpoints: Checkpoints,
}

impl Findings {
    pub fn merge(&mut self, other: Self) {
        self.instructions += other.instructions;
        self.outside_window += other.outside_window;
        self.guesses += other.guesses;
        other.gaps.into_iter().for_each(|(gap, count)| *self.gaps.entry(gap).or_default() += count);
        self.hints.extend(other.hints);
    }

    /// Adds those of a thread that has ended.
    pub fn add_thread(&mut self, progress: &Progress) {
        self.instructions += progress.instructions;
        self.guesses += progress.guesses;
        for (gap, count) in Gap::ALL.into_iter().zip(progress.gaps).filter(|&(_, count)| count > 0)
        {
            *self.gaps.entry(gap).or_default() += count;
        }
    }

    /// Gives whether a replay has found hints for threads that had none, and so must be made again.
    pub fn adds_hints(&mut self, hints: &mut Hints) -> bool {
        let (known, before) =
            (HashSet::from_iter(hints.keys().map(|&(thread, _)| thread)), hints.len());
        hints.extend(self.hints.drain().filter(|((thread, _), _)| !known.contains(thread)));
        hints.len() > before
    }
}

/// Where a thread has got to.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Progress {
    pub thread: u32,
    pub instructions: u64,
    /// The span that runs now.
    pub span: u32,
    /// How many of its frames were called from a wanted function.
    wanted_callers: u32,
    /// When its latest stretch ends.
    end_ns: u64,
    /// The stack that it is on, if it is a CPU.
    stack: u32,
    /// How many frames it has, and the fewest that it has had since its last checkpoint.
    pub depth: u32,
    pub kept: u32,
    gaps: [u64; Gap::ALL.len()],
    guesses: u64,
}

/// How things stand, for a measure to look at.
pub struct Context<'a> {
    pub places: Places<'a>,
    pub at: Progress,
    /// The counts of instructions at which the present stretch is within the window of time.
    window: Range<u64>,
    /// The step of any grid that the thread is in, and the count of instructions at which that ends.
    pub step: u32,
    step_end: u64,
    timetable: Timetable,
}

impl Context<'_> {
    #[inline]
    pub fn now(&mut self) -> Moment {
        Moment {
            instructions: self.at.instructions,
            time_ns: self.timetable.time_ns(self.at.instructions),
        }
    }

    /// What [`Self::now`] will give once so many more instructions have run.
    pub fn after(&self, instructions: u64) -> Moment {
        let instructions = self.at.instructions + instructions;
        Moment { instructions, time_ns: self.timetable.later_ns(instructions) }
    }

    /// The thread is at this time, which is outside the window, until its next stretch.
    pub fn leave_window(&mut self, time_ns: u64) {
        self.timetable.load(&[Moment { instructions: 0, time_ns }], self.at.instructions, 0);
        (self.at.end_ns, self.window) = (time_ns, 0..0);
    }

    /// So many instructions have run.
    #[inline]
    fn advance(&mut self, instructions: u64) {
        self.at.instructions += instructions;
        if self.at.instructions >= self.step_end {
            self.find_step(self.step);
        }
    }

    /// Moves to the step that the thread is in, which is no earlier than `first`.
    #[cold]
    fn find_step(&mut self, first: u32) {
        let Some(grid) = self.places.scope.grid else { return };
        let ends = (first..grid.steps - 1)
            .map(|step| (step, self.timetable.count_at(grid.start_ns(step + 1))));
        (self.step, self.step_end) = { ends }
            .find(|&(_, end)| end > self.at.instructions)
            .unwrap_or((grid.steps - 1, u64::MAX));
    }

    #[inline]
    pub fn in_window(&self) -> bool {
        self.window.contains(&self.at.instructions)
    }

    /// Whether the function filter passes the top frame, which is of this function.
    #[inline]
    pub fn wants(&self, function: u32) -> bool {
        let id = || self.places.functions.all[function as usize].id;
        self.at.wanted_callers > 0
            || self.places.scope.functions.as_ref().is_none_or(|wanted| wanted.contains(&id()))
    }
}

/// Passes what a call stack does on to a measure.
pub(super) struct Relay<'a, 'h, M> {
    pub context: Context<'a>,
    pub measure: M,
    hints: &'h Hints,
    findings: Findings,
}

impl<'a, M: Measure<'a>> Relay<'a, '_, M> {
    #[inline]
    fn is_from_wanted(&self, frame: &Frame) -> u32 {
        let is_called =
            frame.site.is_some_and(|site| self.context.places.wanted_sites[site as usize]);
        (is_called || frame.tail_callers != 0).into()
    }

    #[inline]
    pub fn open_for(&mut self, frame: &Frame, calls: u64) {
        self.context.at.wanted_callers += self.is_from_wanted(frame);
        self.context.at.depth += 1;
        self.measure.open(&mut self.context, frame, calls);
    }

    #[inline(always)]
    fn step(&mut self, stack: &mut CallStack, spans: &Spans, id: u32) {
        let Context { at, window, step_end, .. } = &self.context;
        let reaches =
            |edge: u64| edge.wrapping_sub(at.instructions + 1) < spans[id].instructions.into();
        match reaches(window.start) || reaches(window.end) || reaches(*step_end) {
            true => self.step_by_blocks(stack, spans, id),
            false => self.step_whole(stack, spans, id),
        }
    }

    /// At an edge of the window or of a step, so that what is inside does not depend on how blocks were joined.
    #[cold]
    fn step_by_blocks(&mut self, stack: &mut CallStack, spans: &Spans, id: u32) {
        let blocks = self.context.places.spans.all[id as usize].clone();
        blocks.iter().for_each(|&block| self.step_whole(stack, spans, spans.of_block(block)));
    }

    #[inline(always)]
    fn step_whole(&mut self, stack: &mut CallStack, spans: &Spans, id: u32) {
        self.context.at.span = id;
        stack.step(&spans[id].place, self);
        self.run(id, spans[id].instructions, 1);
    }

    /// A span of so many `instructions` runs so many `times` on the present stack.
    #[inline]
    pub fn run(&mut self, span: u32, instructions: u32, times: u64) {
        let Self { context, measure, .. } = self;
        let instructions = u64::from(instructions) * times;
        if !context.in_window() {
            return self.skip(instructions);
        }
        let whole = context.at.wanted_callers > 0 || context.places.scope.functions.is_none();
        measure.run(context, span, if whole { Part::Whole } else { Part::Matching }, times);
        context.advance(instructions);
    }

    /// So many instructions run outside the window of time.
    #[inline]
    pub fn skip(&mut self, instructions: u64) {
        self.findings.outside_window += instructions;
        self.context.advance(instructions);
    }
}

impl<'a, M: Measure<'a>> Observer for Relay<'a, '_, M> {
    #[inline]
    fn now(&mut self) -> Moment {
        self.context.now()
    }

    fn resume(&mut self) {
        self.context.timetable.pass_wait(self.context.at.instructions);
    }

    #[inline]
    fn open(&mut self, frame: &Frame, called: bool) {
        self.open_for(frame, called.into());
    }

    #[inline]
    fn close(&mut self, frame: &Frame, took: Option<Moment>) {
        self.measure.close(&mut self.context, frame, took);
        self.context.at.wanted_callers -= self.is_from_wanted(frame);
        let Progress { depth, kept, .. } = &mut self.context.at;
        *depth = depth.saturating_sub(1);
        *kept = (*kept).min(*depth);
    }

    fn callers(&mut self, born: u64) -> Vec<Caller> {
        let addresses = self.hints.get(&(self.context.at.thread, born)).into_iter().flatten();
        addresses.map(|&(module, address)| self.context.places.caller(module, address)).collect()
    }

    fn found_caller(&mut self, born: u64) {
        let Progress { thread, span, .. } = self.context.at;
        let Some(&Block { module, address, .. }) = self.context.places.blocks_of(span).next()
        else {
            return;
        };
        self.findings
            .hints
            .entry((thread, born))
            .or_default()
            .push((module, ReturnAddress(address)));
    }

    fn tail_callers(&mut self, old: &Frame, site: Option<u32>) -> u32 {
        site.into_iter().for_each(|site| self.measure.jumps(&mut self.context, old, site));
        let places = &mut self.context.places;
        match site.filter(|&site| places.scope.tail_calls && places.wanted_sites[site as usize]) {
            Some(site) => places.with_tail_callers(old.tail_callers, site),
            None => old.tail_callers,
        }
    }

    fn guessed(&mut self) {
        self.context.at.guesses += 1;
        self.measure.doubt(&mut self.context, None);
    }
}

pub struct Follower<'a, 'h, M> {
    pub(super) relay: Relay<'a, 'h, M>,
    pub(super) spans: Spans,
    pub(super) stack: CallStack,
    pub(super) checkpointing: Checkpointing<'h>,
    /// The threads other than the present one.
    waiting: BTreeMap<u32, (CallStack, Progress)>,
    /// Where threads are CPUs: the stacks that none of them is on.
    shelved: HashMap<u32, CallStack>,
}

impl<'a, 'h, M: Measure<'a>> Follower<'a, 'h, M> {
    /// `hints` are what an earlier replay of the same flow found.
    pub fn new(scope: Scope<'a>, hints: &'h Hints, measure: M) -> Self {
        let context = Context {
            places: Places::new(scope),
            at: Progress::default(),
            window: 0..u64::MAX,
            step: 0,
            step_end: u64::MAX,
            timetable: Timetable::default(),
        };
        let relay = Relay { context, measure, hints, findings: Findings::default() };
        let (spans, stack, waiting, shelved) = Default::default();
        Self { relay, spans, stack, checkpointing: Checkpointing::Nothing, waiting, shelved }
    }

    pub fn with(self, checkpointing: Checkpointing<'h>) -> Self {
        Self { checkpointing, ..self }
    }

    fn turn_to(&mut self, thread: u32) {
        let Relay { context, measure, .. } = &mut self.relay;
        if thread != context.at.thread {
            let fresh = || (CallStack::default(), Progress { thread, ..Progress::default() });
            let (stack, progress) = self.waiting.remove(&thread).unwrap_or_else(fresh);
            let old = (
                std::mem::replace(&mut self.stack, stack),
                std::mem::replace(&mut context.at, progress),
            );
            measure.turn(context, old.0.frames(), self.stack.frames());
            self.waiting.insert(old.1.thread, old);
        }
    }

    #[inline]
    pub(super) fn run_span(&mut self, id: u32) {
        self.relay.step(&mut self.stack, &self.spans, id);
    }

    /// Ends every thread's trace.
    pub fn finish(mut self) -> (M, Places<'a>, Findings) {
        let threads: Vec<_> = [self.relay.context.at.thread]
            .into_iter()
            .chain(self.waiting.keys().copied())
            .collect();
        for thread in threads {
            self.turn_to(thread);
            self.reach_stretch(END, 0);
            let Relay { context, measure, findings, .. } = &mut self.relay;
            let last = Moment { instructions: 0, time_ns: context.at.end_ns };
            context.timetable.load(&[last], context.at.instructions, 0);
            context.window = context.timetable.within(&context.places.scope.window_ns);
            findings.add_thread(&context.at);
            measure.ends(context, self.stack.frames());
            self.stack.finish(&mut self.relay);
        }
        if let Checkpointing::Notes(checkpoints) = self.checkpointing {
            self.relay.findings.checkpoints = checkpoints;
        }
        (self.relay.measure, self.relay.context.places, self.relay.findings)
    }
}

impl<'a, M: Measure<'a>> Visitor for Follower<'a, '_, M> {
    fn wants_time(&self, time_ns: [u64; 2]) -> bool {
        self.relay.measure.wants_time()
            || self.relay.context.places.scope.overlap(time_ns) == Overlap::Some
    }

    fn wants_rounds(&self) -> bool {
        self.relay.measure.wants_rounds()
    }

    fn define(&mut self, block: &Block) {
        self.spans.define_block(&mut self.relay.context.places, block);
    }

    fn define_path(&mut self, blocks: &[u32]) -> u32 {
        self.spans.define_path(&mut self.relay.context.places, blocks)
    }

    #[inline]
    fn run_path(&mut self, path: u32) {
        let Self { relay, spans, stack, .. } = self;
        spans.of_path(path).iter().for_each(|&span| relay.step(stack, spans, span));
    }

    fn stretch(&mut self, stretch: Stretch) {
        self.turn_to(stretch.thread);
        self.reach_stretch(stretch.sequence, stretch.time_ns[0]);
        self.relay.measure.stretch(&mut self.relay.context, &stretch);
        let Context { places, at, window, timetable, .. } = &mut self.relay.context;
        let ends = stretch.time_ns.map(|time_ns| Moment { instructions: 0, time_ns });
        let needs_ends = stretch.moments.is_empty()
            && (places.scope.has_window() || places.scope.grid.is_some());
        timetable.load(
            if needs_ends { &ends } else { stretch.moments },
            at.instructions,
            at.end_ns,
        );
        (at.end_ns, *window) = (timetable.end_ns(), timetable.within(&places.scope.window_ns));
        let first = places.scope.step_at(timetable.start_ns());
        self.relay.context.find_step(first);
    }

    fn run(&mut self, block: u32) {
        self.run_span(self.spans.of_block(block));
    }

    fn amend(&mut self, exit: Exit) {
        self.stack.amend(exit);
    }

    fn return_all(&mut self) {
        self.stack.return_all(&mut self.relay);
    }

    fn change_stack(&mut self, stack: u32) {
        let old = std::mem::replace(&mut self.relay.context.at.stack, stack);
        if old != stack {
            let new = self.shelved.remove(&stack).unwrap_or_default();
            self.stack.frames().iter().rev().for_each(|frame| self.relay.close(frame, None));
            new.frames().iter().for_each(|frame| self.relay.open(frame, false));
            self.shelved.insert(old, std::mem::replace(&mut self.stack, new));
        }
    }

    fn gap(&mut self, gap: Gap) {
        self.relay.context.at.gaps[gap as usize] += 1;
        self.stack.gap(gap, &mut self.relay);
        self.relay.measure.doubt(&mut self.relay.context, Some(gap));
    }
}
