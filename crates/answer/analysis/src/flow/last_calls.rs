//! Where each thread's trace ends: its stack there, and the calls that led up to it.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use coreglass_model::flow::{Block, Moment};
use coreglass_model::table::{Cell, Column, Exactness, KeyPart, Row, Table};
use coreglass_model::text::base_name;
use coreglass_model::units::counted;

use super::follow::{Context, Measure};
use super::places::Places;
use super::slow_calls::Bounds;
use crate::call_stack::Frame;
use crate::catalog::Address;
use crate::frames;

const CALLS_KEPT: usize = 100;
/// From each end of a stack.
const FRAMES_KEPT: usize = 50;

const NAME: Column = Column::text("name").shown("function");
const MODULE: Column = Column::text("module").shown("module");
const LINE: Column = Column::text("line").shown("line");
const DEPTH: Column = Column::count("depth", Exactness::Exact);

#[derive(Clone, Copy)]
pub struct Call {
    pub function: u32,
    pub site: Option<u32>,
    /// How many instructions its thread had run.
    pub at: u64,
    pub depth: usize,
    pub took: Option<Moment>,
}

impl Call {
    pub fn of(&Frame { function, site, .. }: &Frame, at: u64, depth: usize) -> Self {
        Self { function, site, at, depth, took: None }
    }
}

#[derive(Default)]
struct History {
    /// The oldest first.
    calls: VecDeque<Call>,
    depth: usize,
    /// The instructions and the depth of the last call that has returned.
    last_returned: Option<(Range<u64>, usize)>,
}

/// Makes each thread's tables.
#[derive(Default)]
pub struct LastCalls {
    timed: bool,
    others: BTreeMap<u32, History>,
    history: History,
    thread: u32,
    /// By thread: its tables, and the last of its calls that returned.
    pub ends: BTreeMap<u32, (Vec<Table>, Option<Bounds>)>,
}

impl LastCalls {
    pub fn new(timed: bool) -> Self {
        Self { timed, ..Self::default() }
    }
}

impl<'a> Measure<'a> for LastCalls {
    fn wants_time(&self) -> bool {
        self.timed
    }

    fn turn(&mut self, context: &mut Context<'a>, _: &[Frame], _: &[Frame]) {
        let history = self.others.remove(&context.at.thread).unwrap_or_default();
        self.others.insert(self.thread, std::mem::replace(&mut self.history, history));
        self.thread = context.at.thread;
    }

    #[inline]
    fn open(&mut self, context: &mut Context<'a>, frame: &Frame, calls: u64) {
        let called = calls > 0;
        let History { calls, depth, .. } = &mut self.history;
        *depth += 1;
        if called && context.in_window() && context.wants(frame.function) {
            if calls.len() == CALLS_KEPT {
                calls.pop_front();
            }
            calls.push_back(Call::of(frame, context.at.instructions, *depth));
        }
    }

    #[inline]
    fn close(
        &mut self,
        context: &mut Context<'a>,
        &Frame { function, .. }: &Frame,
        took: Option<Moment>,
    ) {
        let (now, depth) = (context.at.instructions, self.history.depth);
        let at = took.map_or(0, |took| now - took.instructions);
        (self.history.depth, self.history.last_returned) =
            (depth.saturating_sub(1), Some((at..now, depth)));
        let calls = &mut self.history.calls;
        let is_kept = took.is_some() && calls.front().is_some_and(|oldest| oldest.at <= at);
        let mut since = calls.iter_mut().rev().take_while(|call| is_kept && call.at >= at);
        if let Some(call) = since.find(|call| (call.depth, call.function) == (depth, function)) {
            call.took = took;
        }
    }

    fn ends(&mut self, context: &mut Context<'a>, frames: &[Frame]) {
        let Context { places, at, .. } = &*context;
        let Some(block) = places.blocks_of(at.span).next_back().filter(|_| !frames.is_empty())
        else {
            return;
        };
        let catalog = places.scope.catalog;
        let tid = catalog.threads.get(&at.thread).map_or(0, |thread| thread.tid);
        let thread = format!("{} ({tid})", catalog.thread_name(at.thread));
        let rows = |calls: &mut dyn Iterator<Item = Call>, timed| {
            calls.map(|call| call_row(places, call, at.instructions, timed)).collect()
        };
        let mut tables = Vec::new();
        let columns = vec![
            NAME,
            MODULE,
            LINE,
            Column::text("address").shown("address"),
            DEPTH.shown("depth"),
        ];
        tables.push(Table {
            view: "stack",
            title: format!("Where {thread} stopped"),
            method: "from the calls that it made, innermost first".into(),
            columns,
            rows: stack_rows(places, block, frames),
            ..Table::default()
        });
        tables.push(Table {
            view: "last-calls",
            title: format!("Last calls of {thread}"),
            method: "the latest first; ago is in instructions, and a dash is a call that had not returned".into(),
            columns: call_columns(true, self.timed),
            rows: rows(&mut self.history.calls.iter().rev().copied(), self.timed),
            ..Table::default()
        });
        tables.retain(|table| !table.rows.is_empty());
        for Table { columns, rows, .. } in &mut tables {
            for (index, column) in columns.iter_mut().enumerate() {
                column.heading.take_if(|_| rows.iter().all(|row| row[index] == Cell::Missing));
            }
            columns.push(Column::id("tid"));
            rows.iter_mut().for_each(|row| row.cells.push(Cell::Id(tid)));
        }
        let returned = self.history.last_returned.clone();
        self.ends.insert(
            at.thread,
            (tables, returned.map(|(range, depth)| Bounds::Instructions(range, depth))),
        );
    }
}

fn line(frame: &frames::Frame) -> Cell {
    match frame.line.file {
        "" => Cell::Missing,
        file => Cell::Text(format!("{}:{}", base_name(file), frame.line.number)),
    }
}

pub fn call_columns(with_ago: bool, timed: bool) -> Vec<Column> {
    let instructions = Column::count("instructions", Exactness::Exact).shown("instructions");
    vec![
        NAME,
        MODULE,
        Column::text("caller").shown("caller"),
        LINE,
        DEPTH,
        Column::count("instructions_ago", Exactness::Exact).shown_if(with_ago, "ago"),
        if with_ago { instructions.compared(0, "instructions") } else { instructions },
        Column::time("duration_ns", Exactness::Measured).shown_if(timed, "time"),
    ]
}

pub fn call_row(places: &Places, call: Call, now: u64, timed: bool) -> Row {
    let frames::Named { name, module, id } = places.functions.all[call.function as usize];
    let caller = call.site.map(|site| places.at_site(site)[0]);
    let key = Vec::from_iter(
        [id].into_iter().chain(caller.map(|frame| frame.function)).map(KeyPart::from),
    );
    Row::keyed(
        key,
        vec![
            name.into(),
            module.into(),
            caller.map(|frame| frame.name).into(),
            caller.as_ref().map(line).into(),
            Cell::Count(call.depth as u64),
            Cell::Count(now - call.at),
            call.took.map(|took| Cell::Count(took.instructions)).into(),
            call.took.filter(|_| timed).map(|took| Cell::Nanoseconds(took.time_ns)).into(),
        ],
    )
}

/// `block` is the last that ran. A run of frames at one address is listed by its first.
fn stack_rows(places: &Places, block: &Block, frames: &[Frame]) -> Vec<Row> {
    // The instruction that was about to run is the one that faulted, if any did.
    let [last, next] =
        [block.last_byte(), block.end()].map(|offset| Address { module: block.module, offset });
    let function = |at| places.frames.function_at(at).id;
    let leaf = if block.code.is_empty() || function(next) == function(last) { next } else { last };
    let sites = frames.iter().filter_map(|frame| Some(places.sites.all[frame.site? as usize]));
    let mut stack: Vec<_> = (1..).zip(sites.chain([leaf])).collect();
    stack.reverse();
    stack.dedup_by_key(|&mut (_, address)| address);
    if stack.len() > 2 * FRAMES_KEPT {
        stack.drain(FRAMES_KEPT..stack.len() - FRAMES_KEPT);
    }
    let mut rows = Vec::new();
    for (index, &(depth, address)) in stack.iter().enumerate() {
        let place = Cell::Text(format!("{:#x}", address.offset));
        let row = |frame: &frames::Frame| {
            vec![
                frame.name.into(),
                frame.module.into(),
                line(frame),
                place.clone(),
                Cell::Count(depth),
            ]
        };
        rows.extend(places.frames.at(address).iter().map(row));
        if let skipped @ 1.. = depth - stack.get(index + 1).map_or(0, |&(next, _)| next) - 1 {
            let note = Cell::Text(format!("[{}]", counted(skipped, "more frame")));
            rows.push([vec![note], vec![Cell::Missing; 4]].concat());
        }
    }
    rows.into_iter().map(Row::from).collect()
}
