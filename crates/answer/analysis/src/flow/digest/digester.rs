//! One worker's end: it follows plain transfers, and lists all others.

use coreglass_model::flow::{self, Block, Digester, Exit, Gap, Stretch, Visitor};
use coreglass_model::stacks::{FunctionId, Line};
use foldhash::HashMap;

use super::contexts::{BASE, Context};
use super::thrift::Thrift;
use super::transitions::{Activation, Books, LengthsKept, Move, Plan, Transitions};
use super::{Digest, Episode, OpenFrame, Step, pace_ns};
use crate::call_stack::Plain;
use crate::flow::calls::Lengths;
use crate::flow::clock::Timetable;
use crate::flow::places::{Lazily, Numbering, Overlap, Places, Scope};
use crate::flow::spans::Spans;
use crate::frames::Named;

/// An episode ends rather than have this many frames.
const DEEPEST: usize = 1 << 10;
/// The state between episodes. No transition starts from it.
const NO_EPISODE: u32 = u32::MAX;

/// What digests must keep, beyond which functions ran under which.
#[derive(Clone, Copy)]
pub struct Detail {
    /// Calls from different lines stay apart.
    pub lines: bool,
    /// How long each call was.
    pub lengths: bool,
    /// In time too, which must go evenly with instructions throughout each stretch.
    pub times: bool,
}

/// What the next transfer depends on, of the span that ran last.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Departure {
    By(Exit),
    /// It also matters which block it ends with.
    From(u32),
}

pub struct Condenser<'a> {
    places: Places<'a>,
    spans: Spans,
    /// The path of each block alone.
    block_paths: Lazily<u32>,
    /// The two parts of each path that has been listed.
    splits: HashMap<u32, (u32, Option<u32>)>,
    detail: Detail,
    /// Sites are of one kind if no measure can tell them apart. That keeps a recursion to one branch.
    kinds_of_site: Numbering<Vec<(FunctionId, Line<'a>)>>,
    site_kinds: Lazily<u32>,

    books: Books,
    /// A *state* is a context and a departure.
    states: Numbering<(u32, Departure)>,
    transitions: Transitions,

    /// The thread at hand, its step of time, and how much of its stretch is wanted.
    stretch: Option<(u32, u32, Overlap)>,
    sequence: u64,
    state: u32,
    last_path: u32,
    /// The episode's instructions so far.
    clock: u64,
    /// It must end before it has so many.
    room: u64,
    /// The stretch's instructions before the episode, and those at which its steps end, the last first.
    passed: u64,
    step_ends: Vec<u64>,
    /// How many of the episode's instructions `thrift` knows of.
    billed: u64,
    frames: Vec<Activation>,
    left_at: Option<u64>,

    thrift: Thrift,
    digest: Digest,
    /// How many blocks and spans earlier digests have told of.
    told: (usize, usize),
}

impl<'a> Condenser<'a> {
    pub fn new(scope: Scope<'a>, detail: Detail) -> Self {
        let (spans, block_paths, kinds_of_site, site_kinds) = Default::default();
        let (contexts, states, transitions, digest, frames, thrift) = Default::default();
        let lengths = match detail.lengths {
            true if scope.functions.is_none() && !scope.has_window() => {
                LengthsKept::ByFunction(Lazily::default())
            }
            true => LengthsKept::ByContext,
            false => LengthsKept::Nowhere,
        };
        Self {
            places: Places::new(scope),
            spans,
            block_paths,
            splits: HashMap::default(),
            detail,
            kinds_of_site,
            site_kinds,
            books: Books { contexts, lengths, pace_ns: None, are_closed: false },
            states,
            transitions,
            stretch: None,
            sequence: 0,
            state: NO_EPISODE,
            last_path: 0,
            clock: 0,
            room: u64::MAX,
            passed: 0,
            step_ends: Vec::new(),
            billed: 0,
            frames,
            left_at: None,
            thrift,
            digest,
            told: (0, 0),
        }
    }

    /// The lengths of the calls that no digest tells of.
    pub fn finish(self) -> Vec<(Named<'a>, Lengths)> {
        let LengthsKept::ByFunction(mut lengths) = self.books.lengths else { return Vec::new() };
        let mut take = |id| std::mem::take(lengths.get(id, Lengths::default));
        (0..).zip(self.places.functions.all).map(|(id, name)| (name, take(id))).collect()
    }

    fn last_span(&self) -> u32 {
        self.spans.last_of(self.last_path)
    }

    fn state_after(&mut self, context: u32, span: u32) -> u32 {
        let place = &self.spans[span].place;
        let is_common = matches!(place.exit, Exit::Direct | Exit::Computed | Exit::Return)
            && !place.switches
            && !self.places.scope.tail_calls;
        let blocks = &self.places.spans.all[span as usize];
        let departure = if is_common {
            Departure::By(place.exit)
        } else {
            Departure::From(blocks[blocks.len() - 1])
        };
        self.states.id((context, departure))
    }

    fn kind_of_site(&mut self, site: u32) -> u32 {
        *self.site_kinds.get(site, || {
            let line = |line| if self.detail.lines { line } else { Line::default() };
            let frames = self.places.at_site(site);
            self.kinds_of_site
                .id(frames.iter().map(|frame| (frame.function, line(frame.line))).collect())
        })
    }

    /// Works out what a path does in the present state, unless a transfer into it or in it is not plain.
    fn plan(&mut self, path: u32) -> Option<Plan> {
        let (mut context, mut last) = (self.states.all[self.state as usize].0, self.last_span());
        // The frames that the path itself has pushed.
        let (mut plan, mut pushed) = (Plan::default(), Vec::<Activation>::new());
        for span in self.spans.of_path(path).to_vec() {
            let (from, place) = (self.spans[last].place, self.spans[span].place);
            let Context { parent, depth, kind_of_site, caller, .. } = self.books.contexts[context];
            let left = self.books.account_of(context);
            let (function, at) = (place.function, u64::from(plan.instructions));
            let sibling = Context { parent, depth, function, kind_of_site, caller, inside: span };
            let call_of = |frame: &Activation| {
                frame.called_at.map(|called_at| (left, (at - called_at) as u32))
            };
            // A filter may have to remember who made a tail call.
            let is_remembered =
                self.places.scope.tail_calls && self.places.wanted_sites[from.site as usize];
            // A call counts if it began in the window, which only the follower knows of the first frame.
            let must_stay = parent == BASE && self.detail.lengths && self.places.scope.has_window();
            let is_called = match from.plain_transfer(&place)? {
                Plain::Stay => false,
                Plain::Return
                    if parent != BASE && self.books.contexts[parent].function == function =>
                {
                    match pushed.pop() {
                        Some(frame) if frame.returns_to != place.start => return None,
                        Some(frame) => plan.calls.extend(call_of(&frame)),
                        None => plan.moves.push(Move::Return { left, at, to: place.start }),
                    }
                    context = parent;
                    false
                }
                Plain::Call { is_thunk } if depth + 1 < DEEPEST => {
                    let (kind_of_site, caller) = (self.kind_of_site(from.site), Some(last));
                    context = self.books.contexts.id(Context {
                        parent: context,
                        kind_of_site,
                        caller,
                        ..sibling
                    });
                    pushed.push(Activation {
                        returns_to: from.end,
                        called_at: (!is_thunk).then_some(at),
                        caller: last,
                        is_thunk,
                    });
                    !is_thunk
                }
                Plain::Jump { is_called } if !is_remembered && !must_stay => {
                    match pushed.last_mut() {
                        Some(frame) => {
                            plan.calls.extend(call_of(frame));
                            frame.called_at = is_called.then_some(at);
                        }
                        None => plan.moves.push(Move::Jump { left, at, is_called }),
                    }
                    context = self.books.contexts.id(sibling);
                    is_called
                }
                _ => return None,
            };
            plan.counters.extend(is_called.then(|| self.books.contexts.counter(context, None)));
            plan.counters.push(self.books.contexts.counter(context, Some(span)));
            plan.instructions = plan.instructions.checked_add(self.spans[span].instructions)?;
            last = span;
        }
        plan.moves.extend(pushed.into_iter().map(Move::Call));
        Some(Plan { next: self.state_after(context, last), ..plan })
    }

    /// Runs a path that has no transition from the present state.
    #[cold]
    fn learn(&mut self, path: u32) {
        if self.state == NO_EPISODE || self.transitions.is_full() {
            return self.list(path);
        }
        let plan =
            self.plan(path).unwrap_or_else(|| Plan { moves: vec![Move::Never], ..Plan::default() });
        self.thrift.earn(self.clock - std::mem::replace(&mut self.billed, self.clock));
        let pays = self.thrift.spend_on_learning(plan.instructions);
        self.transitions.add(self.state, path, plan, &mut self.books);
        if pays { self.run_path(path) } else { self.list(path) }
    }

    /// Leaves a path to the follower as far as its lowest frame, and begins an episode there. One that
    /// began higher up would end at the next return, which in a loop may be in every path.
    #[cold]
    fn list(&mut self, path: u32) {
        self.end_episode();
        let instructions = self.spans.instructions_of(path);
        if self.thrift.rests(instructions.into())
            || u64::from(instructions) >= self.room
            || self.stretch.is_none_or(|(.., overlap)| overlap == Overlap::Some)
        {
            self.pass(instructions.into());
            return self.digest.list(self.spans.of_path(path));
        }
        let (head, tail) =
            *self.splits.entry(path).or_insert_with(|| self.spans.split_at_lowest(path));
        // A tail that is not plain after all is listed whole.
        self.splits.extend(tail.map(|tail| (tail, (tail, None))));
        self.digest.list(self.spans.of_path(head));
        self.pass(self.spans.instructions_of(head).into());
        if self.transitions.is_full() {
            (self.books.contexts, self.states, self.transitions) = Default::default();
        }
        self.last_path = head;
        let inside = self.last_span();
        let function = self.spans[inside].place.function;
        let context = self.books.contexts.id(Context {
            parent: BASE,
            function,
            inside,
            ..Context::default()
        });
        self.state = self.state_after(context, inside);
        self.frames.splice(.., [Activation::default()]);
        tail.into_iter().for_each(|tail| self.run_path(tail));
    }

    /// So many instructions of the stretch have been handed to the follower.
    fn pass(&mut self, instructions: u64) {
        self.passed += instructions;
        while self.step_ends.pop_if(|end| *end <= self.passed).is_some() {}
        self.room = self.step_ends.last().map_or(u64::MAX, |end| end - self.passed);
    }

    /// Gives whether they could be made. If not, none has been.
    #[inline(never)]
    fn make_moves(&mut self, [start, end]: [u32; 2]) -> bool {
        let (moves, mut below) =
            (&self.transitions.moves[start as usize..end as usize], self.frames.iter().rev());
        let fits = |change: &Move| match *change {
            Move::Return { to, .. } => below.next().is_some_and(|frame| frame.returns_to == to),
            Move::Jump { .. } | Move::Call(_) => true,
            Move::Never => false,
        };
        if !moves.iter().all(fits) {
            return false;
        }
        for &change in moves {
            let (top, later) = (self.frames.len() - 1, |at| self.clock + at);
            if let Move::Return { left, at, .. } | Move::Jump { left, at, .. } = change
                && let Some(called_at) = self.frames[top].called_at
            {
                self.books.add_calls(left, later(at) - called_at, 1);
            }
            match change {
                Move::Return { .. } => self.frames.truncate(top),
                Move::Jump { at, is_called, .. } => {
                    self.frames[top].called_at = is_called.then_some(later(at));
                    self.left_at = self.left_at.or((top == 0).then_some(later(at)));
                }
                Move::Call(callee) => self
                    .frames
                    .push(Activation { called_at: callee.called_at.map(later), ..callee }),
                Move::Never => {}
            }
        }
        true
    }

    fn pass_on(&mut self, step: Step) {
        self.end_episode();
        self.digest.steps.push(step);
    }

    fn end_episode(&mut self) {
        let state = std::mem::replace(&mut self.state, NO_EPISODE);
        if self.transitions.taken.is_empty() && self.clock == 0 {
            return;
        }
        let first_visit = self.digest.visits.len();
        let distinct = self.transitions.settle(&mut self.books);
        self.books.contexts.walk(BASE, &mut self.digest);
        let (mut context, mut frames) = (self.states.all[state as usize].0, Vec::new());
        for (depth, frame) in self.frames.iter().enumerate().rev() {
            frames.push(OpenFrame {
                caller: (depth > 0).then_some(frame.caller),
                inside: self.books.contexts[context].inside,
                is_thunk: frame.is_thunk,
                called_at: frame.called_at,
            });
            context = self.books.contexts[context].parent;
        }
        frames.reverse();
        let (visits, last) = (self.digest.visits.len() - first_visit, self.last_span());
        let (instructions, left_at) = (std::mem::take(&mut self.clock), self.left_at.take());
        self.digest
            .steps
            .push(Step::Episode(Episode { instructions, visits, left_at, frames, last }.into()));
        self.thrift.earn(instructions - std::mem::take(&mut self.billed));
        self.thrift.spend_on_episode(distinct);
        self.pass(instructions);
    }
}

impl Visitor for Condenser<'_> {
    fn wants_time(&self, time_ns: [u64; 2]) -> bool {
        let scope = &self.places.scope;
        self.detail.times
            || scope.overlap(time_ns) == Overlap::Some
            || scope.step_at(time_ns[0]) != scope.step_at(time_ns[1])
    }

    fn define(&mut self, block: &Block) {
        self.spans.define_block(&mut self.places, block);
    }

    fn define_path(&mut self, blocks: &[u32]) -> u32 {
        self.spans.define_path(&mut self.places, blocks)
    }

    fn stretch(&mut self, Stretch { thread, sequence, time_ns, moments, .. }: Stretch) {
        let overlap = self.places.scope.overlap(time_ns);
        let kind = Some((thread, self.places.scope.step_at(time_ns[0]), overlap));
        let follows_leap =
            sequence.saturating_sub(std::mem::replace(&mut self.sequence, sequence)) > 1;
        if self.wants_time(time_ns) || follows_leap || self.stretch != kind {
            self.end_episode();
            let whole = moments.last().zip(moments.first()).map(|(end, start)| end.since(*start));
            self.books.pace_ns = whole.filter(|_| self.detail.times).map(pace_ns);
            self.books.are_closed = overlap == Overlap::None;
            self.stretch = kind;
            (self.passed, self.step_ends) = (0, Vec::new());
            if let Some(grid) = self.places.scope.grid {
                let (mut timetable, [first, last]) =
                    (Timetable::default(), time_ns.map(|ns| grid.step_at(ns)));
                timetable.load(moments, 0, 0);
                self.step_ends.extend(
                    (first..last).rev().map(|step| timetable.count_at(grid.start_ns(step + 1))),
                );
            }
            self.pass(0);
            self.digest.steps.push(Step::Stretch {
                thread,
                sequence,
                time_ns,
                moments: moments.into(),
            });
        }
    }

    fn run(&mut self, block: u32) {
        let path =
            *self.block_paths.get(block, || self.spans.define_path(&mut self.places, &[block]));
        self.run_path(path);
    }

    #[inline(always)]
    fn run_path(&mut self, path: u32) {
        let Ok(slot) = self.transitions.find(self.state, path) else { return self.learn(path) };
        let moves @ [start, end] = self.transitions.slots[slot].moves;
        let fits = self.clock + u64::from(self.transitions.slots[slot].instructions) < self.room;
        if !fits || start != end && !self.make_moves(moves) {
            return self.list(path);
        }
        let transition = &mut self.transitions.slots[slot];
        if transition.times == 0 {
            self.transitions.taken.push(slot);
        }
        transition.times += 1;
        (self.state, self.last_path) = (transition.next, path);
        self.clock += u64::from(transition.instructions);
    }

    fn gap(&mut self, gap: Gap) {
        self.pass_on(Step::Gap(gap));
    }

    fn amend(&mut self, exit: Exit) {
        self.pass_on(Step::Amend(exit));
    }

    fn return_all(&mut self) {
        self.pass_on(Step::ReturnAll);
    }

    fn change_stack(&mut self, stack: u32) {
        self.pass_on(Step::ChangeStack(stack));
    }
}

impl Digester for Condenser<'_> {
    fn digest(&mut self) -> flow::Digest {
        self.end_episode();
        self.stretch = None;
        let (blocks, spans) = (&self.places.blocks, &self.places.spans.all);
        let told = std::mem::replace(&mut self.told, (blocks.len(), spans.len()));
        Box::new(Digest {
            blocks: blocks[told.0..].into(),
            spans: spans[told.1..].iter().map(|blocks| blocks[..].into()).collect(),
            ..std::mem::take(&mut self.digest)
        })
    }
}
