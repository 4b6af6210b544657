//! Where the time went: by function, line, module or thread.

use coreglass_model::table::{Cell, Column, Table};
use coreglass_model::text::base_name;
use foldhash::HashMap;

use crate::Selection;
use crate::frames::Frame;
use crate::lines::Line;
use crate::profile::Tally;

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

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct RowKey<'a> {
    pub name: &'a str,
    pub module: Option<&'a str>,
    line: Line<'a>,
    thread: u32,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Cost {
    pub own: Tally,
    total: f64,
    /// It was seen as a function in its own right, not only inlined.
    standalone: bool,
    /// Which stack last added to `total`, so that recursion counts once.
    last_stack: usize,
}

/// Each row's cost, largest first.
pub(super) fn costs<'a>(selection: &Selection<'a>, key: FunctionKey) -> Vec<(RowKey<'a>, Cost)> {
    let mut costs: HashMap<RowKey, Cost> = HashMap::default();
    let mut stack_number = 0;
    selection.for_each_stack(|sample, frames, tally| {
        stack_number += 1;
        for (depth, &Frame { name, module, line, inlined }) in frames.iter().enumerate() {
            let row = match (key, module) {
                (FunctionKey::Function, _) => RowKey { name, module, ..RowKey::default() },
                (FunctionKey::Line, _) => RowKey { name, module, line, thread: 0 },
                (FunctionKey::Module, None) => continue,
                (FunctionKey::Module, Some(name)) => RowKey { name, module, ..RowKey::default() },
                (FunctionKey::Thread, _) => RowKey {
                    name: selection.catalog.thread_name(sample.thread),
                    thread: sample.thread,
                    ..RowKey::default()
                },
            };
            let cost = costs.entry(row).or_default();
            cost.standalone |= !inlined;
            if depth == 0 {
                cost.own += tally;
            }
            if std::mem::replace(&mut cost.last_stack, stack_number) != stack_number {
                cost.total += tally.weight;
            }
        }
    });
    let mut costs: Vec<_> = costs.into_iter().collect();
    costs.sort_by(|(a_key, a), (b_key, b)| {
        b.own
            .weight
            .total_cmp(&a.own.weight)
            .then(b.total.total_cmp(&a.total))
            .then(a_key.cmp(b_key))
    });
    costs
}

pub(super) fn table(selection: &Selection, key: FunctionKey) -> Table {
    let (heading, more): (_, &[Column]) = match key {
        FunctionKey::Function => ("function", &[Column::detail("inlined")]),
        FunctionKey::Line => (
            "line",
            &[
                Column::shown("function", "function"),
                Column::detail("file"),
                Column::detail("line"),
            ],
        ),
        FunctionKey::Module => ("module", &[]),
        FunctionKey::Thread => {
            ("thread", &[Column::shown("pid", "pid"), Column::shown("tid", "tid")])
        }
    };
    let of_code = matches!(key, FunctionKey::Function | FunctionKey::Line);
    let common = [
        Column::shown("name", heading),
        Column { key: "module", heading: of_code.then_some("module") },
        Column::shown("self_share", "self"),
        Column { key: "total_share", heading: (key != FunctionKey::Thread).then_some("total") },
        Column::detail("samples"),
    ];
    let whole = selection.total.weight;
    let row = |(RowKey { name, module, line, thread }, cost): (RowKey, Cost)| {
        let mut cells = vec![
            name.into(),
            module.into(),
            Cell::share(cost.own.weight, whole),
            Cell::share(cost.total, whole),
            Cell::Count(cost.own.count),
        ];
        match key {
            FunctionKey::Function => cells.push(Cell::Flag(!cost.standalone)),
            FunctionKey::Line if line.file.is_empty() => {
                cells[0] = "[no line]".into();
                cells.extend([name.into(), Cell::Missing, Cell::Missing]);
            }
            FunctionKey::Line => {
                cells[0] = Cell::Text(format!("{}:{}", base_name(line.file), line.number));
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
        cells
    };
    Table {
        view: "functions",
        title: format!("By {heading}"),
        method: if key == FunctionKey::Thread {
            String::new()
        } else {
            format!("self is the {heading} alone, and total includes what it calls")
        },
        unit: format!("share of {}", selection.measured()),
        columns: [&common, more].concat(),
        rows: costs(selection, key).into_iter().map(row).collect(),
    }
}
