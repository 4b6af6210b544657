//! Who called a function, and how much of its time each caller accounts for.

use std::collections::BTreeMap;

use coreglass_model::event::Cut;
use coreglass_model::table::{Cell, Column, Table};

use crate::Selection;
use crate::profile::Tally;

pub(super) fn table(selection: &Selection) -> Table {
    let mut callers: BTreeMap<(&str, Option<&str>), Tally> = BTreeMap::new();
    selection.for_each_stack(|key, frames, tally| {
        // The outermost call counts, so that recursion does not hide who started it.
        let outermost = frames.iter().rposition(|frame| selection.has_stack(&[*frame]));
        let caller = match outermost.and_then(|depth| frames.get(depth + 1)) {
            Some(caller) => (caller.name, caller.module),
            None if key.cut == Cut::NotRecorded => ("[no stack recorded]", None),
            None => ("[thread start]", None),
        };
        *callers.entry(caller).or_default() += tally;
    });
    let unit = format!("share of the function's {}", selection.weight().name());
    finish(selection, callers.into_iter().collect(), unit, "samples")
}

/// From how many instructions ran under each caller.
pub(crate) fn exact_table(
    selection: &Selection,
    callers: BTreeMap<(&str, Option<&str>), u64>,
) -> Table {
    let tallies =
        callers.into_iter().map(|(name, count)| (name, Tally { count, weight: count as f64 }));
    finish(
        selection,
        tallies.collect(),
        "share of the function's instructions".into(),
        "instructions",
    )
}

fn finish(
    selection: &Selection,
    mut callers: Vec<((&str, Option<&str>), Tally)>,
    unit: String,
    counted: &'static str,
) -> Table {
    let whole = callers.iter().map(|(_, tally)| tally.weight).sum();
    callers.sort_by(|(_, a), (_, b)| b.weight.total_cmp(&a.weight));
    let row = |((name, module), tally): ((&str, Option<&str>), Tally)| {
        vec![name.into(), module.into(), Cell::share(tally.weight, whole), Cell::Count(tally.count)]
    };
    let functions = selection.profile.filter.functions.join(", ");
    Table {
        view: "callers",
        title: format!("Callers of {functions}"),
        method: "its callees are included, and in a recursion the outermost call counts".into(),
        unit,
        columns: vec![
            Column::shown("name", "caller"),
            Column::shown("module", "module"),
            Column::shown("share", "share"),
            Column::shown(counted, counted),
        ],
        rows: callers.into_iter().map(row).collect(),
    }
}
