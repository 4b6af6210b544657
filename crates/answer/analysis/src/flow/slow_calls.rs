//! Where the time of a slow call went: the totals of all that it called, from its start to its end.

use std::collections::BTreeMap;
use std::ops::Range;

use coreglass_model::event::SlowCall;
use coreglass_model::flow::{Gap, Moment, Stretch};
use coreglass_model::order::Order;
use coreglass_model::table::{Cell, Column, Exactness, Row, Table};
use foldhash::HashMap;

use super::follow::{Context, Measure};
use super::last_calls::{Call, call_columns, call_row};
use super::places::{Part, Places};
use crate::call_stack::Frame;

/// A callee is listed if it has at least one part in this many of the call's time.
const LEAST_PART: u64 = 10;
/// What is deeper counts for its caller.
const DEEPEST: usize = 200;

/// Which part of its thread's flow a call is.
#[derive(Clone)]
pub enum Bounds {
    /// These stretches.
    Stretches(Range<u64>),
    /// These instructions, in the frame at this depth.
    Instructions(Range<u64>, usize),
}

/// A call to be broken down.
#[derive(Clone)]
pub struct Wanted<'a> {
    pub thread: u32,
    pub bounds: Bounds,
    /// What the tracer measured of it.
    pub event: Option<&'a SlowCall>,
}

/// All calls of one function along one path.
struct Node {
    parent: usize,
    /// The first of them.
    call: Call,
    calls: u64,
    own: Moment,
}

/// A slow call and its callees, parents first.
#[derive(Default)]
struct Tree {
    nodes: Vec<Node>,
    children: HashMap<(usize, u32), usize>,
    /// The node of each frame from the call's own up.
    path: Vec<usize>,
}

impl Tree {
    fn enter(&mut self, call: Call, is_call: bool) {
        let parent = self.path.last().copied().unwrap_or(0);
        let node = match self.path.len() {
            DEEPEST.. => parent,
            _ if self.nodes.is_empty() => 0,
            _ => *self.children.entry((parent, call.function)).or_insert(self.nodes.len()),
        };
        if node == self.nodes.len() {
            self.nodes.push(Node { parent, call, calls: 0, own: Moment::default() });
        }
        self.nodes[node].calls += u64::from(is_call && self.path.len() < DEEPEST);
        self.path.push(node);
    }
}

#[derive(Default)]
struct Thread {
    frames: Vec<Frame>,
    stretch: u64,
    /// Up to when time has been shared out, and when the stretch ends.
    clock: (Moment, u64),
    /// Its calls that have yet to begin, the next last.
    coming: Vec<usize>,
    /// The call that it is in.
    current: Option<usize>,
}

pub struct SlowCalls<'a> {
    wanted: &'a [Wanted<'a>],
    trees: BTreeMap<usize, Tree>,
    /// How many instructions each thread has run in all.
    ends: HashMap<u32, u64>,
    thread: Thread,
    others: HashMap<u32, Thread>,
    id: u32,
}

impl<'a> SlowCalls<'a> {
    pub fn new(wanted: &'a [Wanted<'a>]) -> Self {
        let (trees, ends, thread, others, id) = Default::default();
        Self { wanted, trees, ends, thread, others, id }
    }

    /// Gives the time up to `now` to the frame on top, and gives the tree of the present call.
    fn advance(&mut self, now: Moment) -> Option<&mut Tree> {
        let passed = now.since(std::mem::replace(&mut self.thread.clock.0, now));
        let tree = self.trees.get_mut(&self.thread.current?)?;
        let top = &mut tree.nodes[*tree.path.last()?];
        top.own = top.own.after(passed);
        Some(tree)
    }

    fn range(&self, call: usize, instructions: u64) -> (&Range<u64>, u64) {
        match &self.wanted[call].bounds {
            Bounds::Stretches(range) => (range, self.thread.stretch),
            Bounds::Instructions(range, _) => (range, instructions),
        }
    }

    fn end_if_due(&mut self, now: Moment) {
        let is_over =
            |call| matches!(self.range(call, now.instructions), (range, at) if at >= range.end);
        if self.thread.current.is_some_and(is_over) {
            self.advance(now);
            self.thread.current = None;
        }
    }

    /// Each call's rows, by its place among those that were wanted.
    pub fn rows(self, places: &Places) -> BTreeMap<usize, Vec<Row>> {
        let rows = |(&index, tree): (&usize, &Tree)| {
            let Wanted { thread, event, .. } = self.wanted[index];
            let tid = places.scope.catalog.threads.get(&thread).map_or(0, |thread| thread.tid);
            let mut rows =
                tree_rows(places, tree, event, self.ends.get(&thread).copied().unwrap_or(0));
            rows.iter_mut()
                .for_each(|row| row.cells.extend([Cell::Count(index as u64 + 1), Cell::Id(tid)]));
            (index, rows)
        };
        self.trees.iter().map(rows).collect()
    }
}

impl<'a> Measure<'a> for SlowCalls<'_> {
    fn wants_time(&self) -> bool {
        true
    }

    fn turn(&mut self, context: &mut Context<'a>, _: &[Frame], _: &[Frame]) {
        let id = context.at.thread;
        let fresh = || {
            let mut coming = Vec::from_iter(
                (0..self.wanted.len()).filter(|&call| self.wanted[call].thread == id),
            );
            coming.order_by_key(|&call| std::cmp::Reverse(self.range(call, 0).0.start));
            Thread { coming, ..Thread::default() }
        };
        let fresh = (!self.others.contains_key(&id)).then(fresh);
        let thread = fresh.or_else(|| self.others.remove(&id)).unwrap_or_default();
        self.others.insert(
            std::mem::replace(&mut self.id, id),
            std::mem::replace(&mut self.thread, thread),
        );
    }

    /// The time between two stretches is the tracer's own.
    fn stretch(&mut self, context: &mut Context<'a>, stretch: &Stretch) {
        let (instructions, (_, end_ns)) = (context.at.instructions, self.thread.clock);
        self.advance(Moment { instructions, time_ns: end_ns });
        let [start_ns, end_ns] = [stretch.moments.first(), stretch.moments.last()]
            .map(|step| step.map_or(0, |step| step.time_ns));
        let start = Moment { instructions, time_ns: start_ns };
        (self.thread.clock, self.thread.stretch) = ((start, end_ns), stretch.sequence);
        self.end_if_due(start);
    }

    fn open(&mut self, context: &mut Context<'a>, frame: &Frame, calls: u64) {
        self.thread.frames.push(*frame);
        if self.thread.current.is_some() {
            let call = Call::of(frame, context.at.instructions, self.thread.frames.len());
            self.advance(context.now()).into_iter().for_each(|tree| tree.enter(call, calls > 0));
        }
    }

    fn close(&mut self, context: &mut Context<'a>, _: &Frame, _: Option<Moment>) {
        self.thread.frames.pop();
        if self.thread.current.is_some() {
            // The call goes on in whatever it has jumped to.
            let tree = self.advance(context.now()).filter(|tree| tree.path.len() > 1);
            tree.map(|tree| tree.path.pop());
            self.end_if_due(context.now());
        }
    }

    #[inline]
    fn run(&mut self, context: &mut Context<'a>, _: u32, _: Part, _: u64) {
        let instructions = context.at.instructions;
        let Some(&next) = self.thread.coming.last().filter(|_| self.thread.current.is_none())
        else {
            return;
        };
        let (range, at) = self.range(next, instructions);
        let (has_begun, is_within) = (at >= range.start, range.contains(&at));
        self.thread.coming.pop_if(|_| has_begun);
        let frames = &self.thread.frames;
        let depth = match self.wanted[next].bounds {
            Bounds::Stretches(_) => frames.len(),
            Bounds::Instructions(_, depth) => depth,
        };
        if is_within && (1..=frames.len()).contains(&depth) {
            let tree = self.trees.entry(next).or_default();
            for (depth, frame) in (depth..).zip(&frames[depth - 1..]) {
                tree.enter(Call::of(frame, instructions, depth), true);
            }
            (self.thread.current, self.thread.clock.0) = (Some(next), context.now());
        }
    }

    /// After a gap it is not known what is running for the call.
    fn doubt(&mut self, _: &mut Context<'a>, gap: Option<Gap>) {
        if gap.is_some_and(|gap| gap != Gap::Untraced) {
            self.thread.current = None;
        }
    }

    fn ends(&mut self, context: &mut Context<'a>, _: &[Frame]) {
        self.advance(Moment {
            instructions: context.at.instructions,
            time_ns: self.thread.clock.1,
        });
        self.thread.current = None;
        self.ends.insert(context.at.thread, context.at.instructions);
    }
}

/// Depth first, and the longest first.
fn tree_rows(places: &Places, tree: &Tree, event: Option<&SlowCall>, end: u64) -> Vec<Row> {
    let mut totals = Vec::from_iter(tree.nodes.iter().map(|node| node.own));
    for (index, node) in tree.nodes.iter().enumerate().skip(1).rev() {
        totals[node.parent] = totals[node.parent].after(totals[index]);
    }
    let is_long = |&index: &usize| totals[index].time_ns * LEAST_PART >= totals[0].time_ns.max(1);
    let mut listed = Vec::from_iter((1..totals.len()).filter(is_long));
    listed.order_by_key(|&index| totals[index].time_ns);
    let whole_ns = event.map_or(totals[0].time_ns, |event| event.duration_ns);
    let (mut rows, mut coming) = (Vec::new(), vec![0]);
    while let Some(index) = coming.pop() {
        coming.extend(listed.iter().filter(|&&child| tree.nodes[child].parent == index));
        let (node, event) = (&tree.nodes[index], event.filter(|_| index == 0));
        let time_ns = if index == 0 { whole_ns } else { totals[index].time_ns.min(whole_ns) };
        let call = Call { took: Some(Moment { time_ns, ..totals[index] }), ..node.call };
        let mut row = call_row(places, call, end, true);
        row.cells
            .extend([Cell::Nanoseconds(node.own.time_ns.min(time_ns)), Cell::Count(node.calls)]);
        let split =
            event.map_or([None; 3], |call| [call.running_ns, call.blocked_ns(), call.preempted_ns]);
        row.cells.extend(split.map(|time_ns| Cell::from(time_ns.map(Cell::Nanoseconds))));
        rows.push(row);
    }
    rows
}

/// The row of a call that began on another thread, whose callees are not known. `index` is its place
/// among those that were wanted.
pub fn moved_row(event: &SlowCall, index: usize, tid: u32) -> Row {
    let cell = |column: &Column| match column.key {
        "name" => Cell::Text(event.function.clone()),
        "duration_ns" => Cell::Nanoseconds(event.duration_ns),
        "calls" => Cell::Count(1),
        "call" => Cell::Count(index as u64 + 1),
        "tid" => Cell::Id(tid),
        _ => Cell::Missing,
    };
    Row::from(Vec::from_iter(table(Vec::new(), 1, false).columns.iter().map(cell)))
}

/// `timed` says that the time was taken at each call.
pub fn table(rows: Vec<Row>, calls: usize, timed: bool) -> Table {
    let time = |name| Column::time(name, Exactness::Measured);
    let mut columns = call_columns(false, true);
    columns.extend([
        time("self_ns").shown("self"),
        Column::count("calls", Exactness::Exact).shown("calls"),
        time("running_ns"),
        time("blocked_ns"),
        time("preempted_ns"),
        Column::count("call", Exactness::Exact).shown_if(calls > 1, "call"),
        Column::id("tid"),
    ]);
    let how = if timed { "" } else { ", spread over the instructions between system calls" };
    Table {
        view: "slow-call",
        title: if calls > 1 { "The slowest calls" } else { "The slow call" }.into(),
        method: format!(
            "under each function, its callees that took a tenth of the call; in time under tracing{how}"
        ),
        columns,
        rows,
        ..Table::default()
    }
}
