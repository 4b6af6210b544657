//! Where the time went: by function, line, module or thread.

use coreglass_model::order::Order;
use coreglass_model::table::{Cell, Column, Exactness, KeyPart, Row, Sampling, Table};
use foldhash::HashMap;

use crate::Selection;
use crate::catalog::Catalog;
use crate::catalog::lines::Line;
use crate::frames::{Frame, Named};
use crate::samples::Tally;

/// What a row of the functions view is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FunctionKey {
    /// A function.
    Function,
    /// A source line.
    Line,
    /// An executable or library.
    Module,
    /// A thread.
    Thread,
}

const NAME: Column = Column::text("name");
const MODULE: Column = Column::text("module");
const SELF_SHARE: Column = Column::share("self_share", Exactness::Sampled).shown("self");
const TOTAL_SHARE: Column = Column::share("total_share", Exactness::Sampled);
const SAMPLES: Column = Column::count("samples", Exactness::Sampled);
const INSTRUCTIONS: Column = Column::count("instructions", Exactness::Exact)
    .shown("instructions")
    .compared(0, "instructions");
const TOTAL_INSTRUCTIONS: Column = Column::count("total_instructions", Exactness::Exact);
const CALLS: Column = Column::count("calls", Exactness::Exact).compared(1, "calls");
const OF_LINE: [Column; 3] =
    [Column::text("function").shown("function"), Column::text("file"), Column::id("line")];

/// The columns that are exported for SQL.
pub const EXPORTED: [Column; 8] =
    [NAME, MODULE, SELF_SHARE, TOTAL_SHARE, SAMPLES, INSTRUCTIONS, TOTAL_INSTRUCTIONS, CALLS];
/// The same, where rows are lines.
pub const EXPORTED_BY_LINE: [Column; 8] =
    [OF_LINE[0], MODULE, OF_LINE[1], OF_LINE[2], SELF_SHARE, TOTAL_SHARE, SAMPLES, INSTRUCTIONS];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct RowKey<'a> {
    /// A function, or only the name of a module or a thread.
    pub subject: Named<'a>,
    line: Line<'a>,
    thread: u32,
}

impl<'a> RowKey<'a> {
    /// The row that a frame belongs to, unless rows are threads or it is in no module.
    pub fn of_code(key: FunctionKey, frame: &Frame<'a>) -> Option<Self> {
        let (subject, line) = match key {
            FunctionKey::Function => (frame.into(), Line::default()),
            FunctionKey::Line => (frame.into(), frame.line),
            FunctionKey::Module => {
                (Named { module: frame.module, ..Named::other(frame.module?) }, Line::default())
            }
            FunctionKey::Thread => return None,
        };
        Some(Self { subject, line, thread: 0 })
    }

    pub fn of_thread(catalog: &'a Catalog, thread: u32) -> Self {
        Self { subject: Named::other(catalog.thread_name(thread)), thread, ..Self::default() }
    }

    fn parts(&self, key: FunctionKey) -> Vec<KeyPart> {
        match key {
            FunctionKey::Function => vec![self.subject.key()],
            FunctionKey::Line => vec![KeyPart::Name(self.line.to_string()), self.subject.key()],
            FunctionKey::Module | FunctionKey::Thread => vec![self.subject.name.into()],
        }
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Cost {
    own: Tally,
    total: Tally,
    /// It was seen as a function in its own right, not only inlined.
    standalone: bool,
    /// Which stack last added to `total`, so that recursion counts once.
    last_stack: usize,
}

impl Cost {
    pub fn add_exact(&mut self, instructions: u64, inlined: bool) {
        let count = self.own.count.saturating_add(instructions);
        self.own = Tally { count, weight: count as f64 };
        self.standalone |= !inlined;
    }

    pub fn set_exact_total(&mut self, count: u64, inlined: bool) {
        self.total = Tally { count, weight: count as f64 };
        self.standalone |= !inlined;
    }
}

/// From samples.
pub fn table(selection: &Selection, key: FunctionKey) -> Table {
    let mut costs: HashMap<RowKey, Cost> = HashMap::default();
    let mut stack_number = 0;
    selection.for_each_stack(|sample, frames, tally| {
        stack_number += 1;
        let thread = (key == FunctionKey::Thread)
            .then(|| RowKey::of_thread(selection.catalog, sample.thread));
        for (depth, frame) in frames.iter().enumerate() {
            let Some(row) = RowKey::of_code(key, frame).or(thread) else { continue };
            let cost = costs.entry(row).or_default();
            cost.standalone |= !frame.inlined;
            if depth == 0 {
                cost.own += tally;
            }
            if std::mem::replace(&mut cost.last_stack, stack_number) != stack_number {
                cost.total += tally;
            }
        }
    });
    let figures = Figures {
        whole: selection.total.weight,
        unit: format!("share of {}", selection.weight().name()),
        has_totals: true,
        sampling: Some(selection.sampling()),
        columns: &[SAMPLES],
    };
    lay_out(selection, key, costs, figures, |_, cost| vec![Cell::Count(cost.own.count)])
}

/// From counts of instructions. `calls` gives those of a function's row.
pub(crate) fn exact_table(
    selection: &Selection,
    key: FunctionKey,
    costs: HashMap<RowKey, Cost>,
    has_totals: bool,
    calls: impl Fn(&RowKey) -> Option<u64>,
) -> Table {
    let has_calls = key == FunctionKey::Function;
    let figures = Figures {
        whole: costs.values().map(|cost| cost.own.weight).sum(),
        unit: "share of instructions".into(),
        has_totals,
        sampling: None,
        columns: &[SAMPLES, INSTRUCTIONS, TOTAL_INSTRUCTIONS, CALLS.shown_if(has_calls, "calls")],
    };
    lay_out(selection, key, costs, figures, |row, cost| {
        let calls = calls(row).filter(|_| has_calls && cost.standalone);
        let total = has_totals.then_some(Cell::Count(cost.total.count));
        vec![
            Cell::Missing,
            Cell::Count(cost.own.count),
            total.into(),
            calls.map(Cell::Count).into(),
        ]
    })
}

/// What a table's numbers are.
struct Figures<'a> {
    whole: f64,
    unit: String,
    has_totals: bool,
    /// Unless they are exact.
    sampling: Option<Sampling>,
    /// Those after the shares.
    columns: &'a [Column],
}

fn lay_out(
    selection: &Selection,
    key: FunctionKey,
    costs: HashMap<RowKey, Cost>,
    Figures { whole, unit, has_totals, sampling, columns }: Figures,
    counts: impl Fn(&RowKey, &Cost) -> Vec<Cell>,
) -> Table {
    let mut costs: Vec<_> = costs.into_iter().collect();
    costs.order_by(|(a_key, a), (b_key, b)| {
        let larger = b.own.weight.total_cmp(&a.own.weight);
        larger.then(b.total.weight.total_cmp(&a.total.weight)).then(a_key.cmp(b_key))
    });
    let (heading, more): (_, &[Column]) = match key {
        FunctionKey::Function => ("function", &[Column::flag("inlined")]),
        FunctionKey::Line => ("line", &OF_LINE),
        FunctionKey::Module => ("module", &[]),
        FunctionKey::Thread => {
            ("thread", &[Column::id("pid").shown("pid"), Column::id("tid").shown("tid")])
        }
    };
    let of_code = matches!(key, FunctionKey::Function | FunctionKey::Line);
    let shows_totals = has_totals && key != FunctionKey::Thread;
    let exactness = if sampling.is_some() { Exactness::Sampled } else { Exactness::Exact };
    let common = [
        NAME.shown(heading),
        MODULE.shown_if(of_code, "module"),
        if sampling.is_some() {
            SELF_SHARE.compared(0, "share")
        } else {
            SELF_SHARE.known(exactness)
        },
        TOTAL_SHARE.known(exactness).shown_if(shows_totals, "total"),
    ];
    let row = |(row @ RowKey { subject: Named { name, module, .. }, line, thread }, cost): (
        RowKey,
        Cost,
    )| {
        let mut cells = vec![
            name.into(),
            module.into(),
            Cell::share(cost.own.weight, whole),
            has_totals.then(|| Cell::share(cost.total.weight, whole)).into(),
        ];
        cells.extend(counts(&row, &cost));
        match key {
            FunctionKey::Function => cells.push(Cell::Flag(!cost.standalone)),
            FunctionKey::Line if line.file.is_empty() => {
                cells[0] = Cell::Text(line.to_string());
                cells.extend([name.into(), Cell::Missing, Cell::Missing]);
            }
            FunctionKey::Line => {
                cells[0] = Cell::Text(line.to_string());
                cells.extend([name.into(), line.file.into(), Cell::Id(line.number)]);
            }
            FunctionKey::Module => {}
            FunctionKey::Thread => {
                let thread = selection.catalog.threads.get(&thread);
                cells.extend([
                    thread.map(|t| Cell::Id(t.pid)).into(),
                    thread.map(|t| Cell::Id(t.tid)).into(),
                ]);
            }
        }
        Row::keyed(row.parts(key), cells)
    };
    Table {
        view: "functions",
        title: format!("By {heading}"),
        method: if shows_totals {
            format!("self is the {heading} alone, and total includes what it calls")
        } else {
            String::new()
        },
        unit,
        columns: [&common, columns, more].concat(),
        rows: costs.into_iter().map(row).collect(),
        sampling,
    }
}
