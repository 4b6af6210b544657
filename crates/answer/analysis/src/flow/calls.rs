//! How long each function's calls took.

use coreglass_model::event::Engine;
use coreglass_model::flow::Moment;
use coreglass_model::order::Order;
use coreglass_model::table::{Cell, Column, Exactness, Row, Table};
use foldhash::HashMap;

use super::follow::{Context, Measure};
use super::places::{Lazily, Places};
use crate::call_stack::Frame;
use crate::frames::Named;
use crate::histogram::Histogram;

/// The columns of the table of calls.
pub const COLUMNS: [Column; 11] = [
    Column::text("name").shown("function"),
    Column::text("module").shown("module"),
    Column::count("calls", Exactness::Exact).shown("calls").compared(1, "calls"),
    Column::count("total_instructions", Exactness::Exact).compared(0, "total instructions"),
    Column::count("p50_instructions", Exactness::Exact),
    Column::count("p99_instructions", Exactness::Exact).compared_by_largest(2, "p99 instructions"),
    Column::count("max_instructions", Exactness::Exact),
    Column::time("total_ns", Exactness::Measured),
    Column::time("p50_ns", Exactness::Measured),
    Column::time("p99_ns", Exactness::Measured).compared_by_largest(3, "p99 time"),
    Column::time("max_ns", Exactness::Measured),
];
const HEADINGS: [&str; 4] = ["total", "p50", "p99", "max"];

/// One function's calls.
#[derive(Clone, Default)]
pub struct Lengths {
    pub calls: u64,
    /// While it had any frame, and so with a recursion counted once. `None` if not measured.
    total: Option<Moment>,
    instructions: Histogram,
    time_ns: Histogram,
}

impl Lengths {
    pub fn only(calls: u64) -> Self {
        Self { calls, ..Self::default() }
    }

    /// Notes the length of so many calls, which are counted elsewhere.
    #[inline]
    pub fn add(&mut self, instructions: u64, time_ns: Option<u64>, times: u64) {
        self.instructions.add_many(instructions, times);
        time_ns.into_iter().for_each(|time_ns| self.time_ns.add_many(time_ns, times));
    }

    pub fn merge(&mut self, other: &Self) {
        self.calls += other.calls;
        self.total =
            other.total.map(|more| self.total.unwrap_or_default().after(more)).or(self.total);
        self.instructions.merge(&other.instructions);
        self.time_ns.merge(&other.time_ns);
    }
}

pub struct Calls {
    timed: bool,
    functions: Lazily<Lengths>,
    /// By thread, and for each of its frames: when it opened, unless the filters leave it out.
    opened: HashMap<u32, Vec<Option<Moment>>>,
    stack: Vec<Option<Moment>>,
    thread: u32,
    /// How many selected frames of the present thread each function has.
    depths: Lazily<u32>,
}

impl Calls {
    pub fn new(timed: bool) -> Self {
        let (functions, opened, stack, depths) = Default::default();
        Self { timed, functions, opened, stack, thread: 0, depths }
    }

    pub fn finish<'a>(mut self, places: &Places<'a>) -> Vec<(Named<'a>, Lengths)> {
        let named = (0..).zip(places.functions.all.iter().copied());
        named
            .map(|(id, name)| (name, std::mem::take(self.functions.get(id, Lengths::default))))
            .collect()
    }
}

impl<'a> Measure<'a> for Calls {
    fn wants_time(&self) -> bool {
        self.timed
    }

    fn turn(&mut self, context: &mut Context<'a>, old: &[Frame], new: &[Frame]) {
        old.iter().for_each(|frame| *self.depths.get(frame.function, || 0) = 0);
        let stack = self.opened.remove(&context.at.thread).unwrap_or_default();
        self.opened.insert(self.thread, std::mem::replace(&mut self.stack, stack));
        self.thread = context.at.thread;
        for (frame, opened) in new.iter().zip(&self.stack) {
            *self.depths.get(frame.function, || 0) += u32::from(opened.is_some());
        }
    }

    #[inline]
    fn open(&mut self, context: &mut Context<'a>, frame: &Frame, calls: u64) {
        let selected = context.in_window() && context.wants(frame.function);
        self.stack.push(selected.then(|| context.now()));
        if selected {
            *self.depths.get(frame.function, || 0) += 1;
            self.functions.get(frame.function, Lengths::default).calls += calls;
        }
    }

    fn add_lengths(&mut self, frame: &Frame, lengths: &Lengths) {
        if let Some(Some(_)) = self.stack.last() {
            self.functions.get(frame.function, Lengths::default).merge(lengths);
        }
    }

    #[inline]
    fn close(&mut self, context: &mut Context<'a>, frame: &Frame, took: Option<Moment>) {
        let Some(opened) = self.stack.pop().flatten() else { return };
        let (lengths, depth) = (
            self.functions.get(frame.function, Lengths::default),
            self.depths.get(frame.function, || 1),
        );
        *depth -= 1;
        if *depth == 0 {
            lengths.total =
                Some(lengths.total.unwrap_or_default().after(context.now().since(opened)));
        }
        if let Some(took) = took {
            lengths.add(took.instructions, self.timed.then_some(took.time_ns), 1);
        }
    }
}

/// `clock` is the engine that took the times, if calls have any, and `times` how well those are known.
pub fn table(
    mut functions: Vec<(Named, Lengths)>,
    clock: Option<Engine>,
    times: Exactness,
    method: String,
) -> Table {
    let timed = clock.is_some();
    let total = |lengths: &Lengths| {
        lengths.total.map(|total| if timed { total.time_ns } else { total.instructions })
    };
    functions.retain(|(_, lengths)| lengths.calls > 0);
    functions.order_by(|(a_name, a), (b_name, b)| {
        (total(b), b.calls, a_name).cmp(&(total(a), a.calls, b_name))
    });
    let measured = functions.iter().any(|(_, lengths)| lengths.total.is_some());
    let row = |(function, lengths): (Named, Lengths)| {
        let mut cells =
            vec![function.name.into(), function.module.into(), Cell::Count(lengths.calls)];
        cells.push(lengths.total.map(|total| Cell::Count(total.instructions)).into());
        cells.extend(
            lengths
                .instructions
                .percentiles([50, 99, 100])
                .map(|value| value.map(Cell::Count).into()),
        );
        cells.push(
            lengths.total.filter(|_| timed).map(|total| Cell::Nanoseconds(total.time_ns)).into(),
        );
        cells.extend(
            lengths
                .time_ns
                .percentiles([50, 99, 100])
                .map(|value| value.map(Cell::Nanoseconds).into()),
        );
        Row::keyed([function.key()], cells)
    };
    let mut columns = COLUMNS;
    for (index, heading) in HEADINGS.into_iter().enumerate() {
        columns[3 + index] = columns[3 + index].shown_if(measured && !timed, heading);
        columns[7 + index] = columns[7 + index].known(times).shown_if(timed, heading);
    }
    Table {
        view: "calls",
        title: "Calls".into(),
        method,
        unit: match (measured, clock) {
            (false, _) => "how many",
            (true, None) => "instructions a call",
            (true, Some(Engine::IntelPt)) => "time a call",
            (true, Some(Engine::Emulator)) => "virtual time a call, preemptions included",
            (true, Some(Engine::Software)) => "time a call under tracing, which is not native time",
        }
        .into(),
        columns: columns.into(),
        sampling: None,
        rows: functions.into_iter().map(row).collect(),
    }
}
