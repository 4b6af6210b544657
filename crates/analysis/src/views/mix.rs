//! The instruction mix as a table.

use coreglass_model::table::{Cell, Column, Table};

use crate::Selection;
use crate::mix::{Grouping, Mix, Shares};

pub(super) fn table(selection: &Selection, grouping: Grouping) -> Table {
    let Mix { groups, method } = selection.mix(grouping);
    let mut groups: Vec<_> = groups.into_iter().collect();
    let order = |shares: &Shares| shares.instructions.unwrap_or(-1.0);
    groups.sort_by(|(_, a), (_, b)| order(b).total_cmp(&order(a)).then(b.time.total_cmp(&a.time)));
    // Samples of an event such as cache misses say nothing of time, nor of what ran.
    let timed = selection.measures_time();
    let counted = timed || selection.catalog.sources.values().any(crate::mix::counts_instructions);
    let row = |(name, shares): (&str, Shares)| {
        let share = |share: Option<f64>| share.map(|share| Cell::share(share, 1.0)).into();
        vec![
            name.into(),
            share(shares.instructions.filter(|_| counted)),
            share(timed.then_some(shares.time)),
            Cell::Missing,
        ]
    };
    let heading = match grouping {
        Grouping::Class => "class",
        Grouping::Width => "width",
        Grouping::Extension => "extension",
        Grouping::Category => "category",
        Grouping::Mnemonic => "mnemonic",
    };
    Table {
        view: "mix",
        title: "Instruction mix".into(),
        method: if counted {
            method
        } else {
            "not measured: the samples are neither of time nor of instructions".into()
        },
        unit: format!(
            "share of user instructions, and share of {}",
            if timed { selection.measured() } else { "time" }
        ),
        columns: vec![
            Column::shown("name", heading),
            Column::shown("share", "instructions"),
            Column::shown("time_share", "time"),
            Column::detail("instructions"),
        ],
        rows: groups.into_iter().map(row).collect(),
    }
}
