//! Who called a function, and how much of its time each caller accounts for.

use std::collections::BTreeMap;

use coreglass_model::event::Cut;
use coreglass_model::order::Order;
use coreglass_model::table::{Cell, Column, Exactness, Row, Table};

use crate::Selection;
use crate::frames::Named;
use crate::samples::Tally;

const SHARE: Column = Column::share("share", Exactness::Sampled).shown("share");

/// From samples.
pub fn table(selection: &Selection) -> Table {
    let mut callers: BTreeMap<Named, Tally> = BTreeMap::new();
    selection.for_each_stack(|key, frames, tally| {
        // The outermost call counts, so that recursion does not hide who started it.
        let outermost = frames.iter().rposition(|frame| selection.has_stack(&[*frame]));
        let caller = match outermost.and_then(|depth| frames.get(depth + 1)) {
            Some(caller) => caller.into(),
            None if key.cut == Cut::NotRecorded => Named::other("[no stack recorded]"),
            None => Named::other("[thread start]"),
        };
        *callers.entry(caller).or_default() += tally;
    });
    let unit = format!("share of the function's {}", selection.weight().name());
    let columns =
        [SHARE.compared(0, "share"), Column::count("samples", Exactness::Sampled).shown("samples")];
    Table {
        sampling: Some(selection.sampling()),
        ..finish(selection, callers.into_iter().collect(), unit, columns)
    }
}

/// From how many instructions ran under each caller.
pub(crate) fn exact_table(selection: &Selection, callers: BTreeMap<Named, u64>) -> Table {
    let tallies =
        callers.into_iter().map(|(name, count)| (name, Tally { count, weight: count as f64 }));
    finish(
        selection,
        tallies.collect(),
        "share of the function's instructions".into(),
        [
            SHARE.known(Exactness::Exact),
            Column::count("instructions", Exactness::Exact)
                .shown("instructions")
                .compared(0, "instructions"),
        ],
    )
}

fn finish(
    selection: &Selection,
    mut callers: Vec<(Named, Tally)>,
    unit: String,
    [share, count]: [Column; 2],
) -> Table {
    let whole = callers.iter().map(|(_, tally)| tally.weight).sum();
    callers.order_by(|(_, a), (_, b)| b.weight.total_cmp(&a.weight));
    let row = |(caller, tally): (Named, Tally)| {
        let cells = vec![
            caller.name.into(),
            caller.module.into(),
            Cell::share(tally.weight, whole),
            Cell::Count(tally.count),
        ];
        Row::keyed([caller.key()], cells)
    };
    let functions = selection.profile.filter.functions.join(", ");
    Table {
        view: "callers",
        title: format!("Callers of {functions}"),
        method: "its callees are included, and in a recursion the outermost call counts".into(),
        unit,
        columns: vec![
            Column::text("name").shown("caller"),
            Column::text("module").shown("module"),
            share,
            count,
        ],
        sampling: None,
        rows: callers.into_iter().map(row).collect(),
    }
}
