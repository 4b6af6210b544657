//! The instruction mix as a table.

use std::collections::BTreeMap;

use coreglass_model::order::Order;
use coreglass_model::table::{Cell, Column, Exactness, Row, Table};

use crate::Selection;
use crate::mix::{Grouping, Mix, Shares};

const NAME: Column = Column::text("name");
const SHARE: Column = Column::share("share", Exactness::Estimated);
const TIME_SHARE: Column = Column::share("time_share", Exactness::Sampled);
const INSTRUCTIONS: Column = Column::count("instructions", Exactness::Exact);

/// The columns that are exported for SQL.
pub const EXPORTED: [Column; 4] = [NAME, SHARE, TIME_SHARE, INSTRUCTIONS];

/// From samples.
pub fn table(selection: &Selection, grouping: Grouping) -> Table {
    let Mix { groups, method } = selection.mix(grouping);
    let mut groups: Vec<_> = groups.into_iter().collect();
    let order = |shares: &Shares| shares.instructions.unwrap_or(-1.0);
    groups.order_by(|(_, a), (_, b)| order(b).total_cmp(&order(a)).then(b.time.total_cmp(&a.time)));
    // Samples of an event such as cache misses say nothing of time, nor of what ran.
    let timed = selection.measures_time();
    let counted = timed || selection.catalog.sources.values().any(crate::mix::counts_instructions);
    let row = |(name, shares): (&str, Shares)| {
        let share = |share: Option<f64>| share.map(|share| Cell::share(share, 1.0)).into();
        Row::keyed(
            [name.into()],
            vec![
                name.into(),
                share(shares.instructions.filter(|_| counted)),
                share(timed.then_some(shares.time)),
                Cell::Missing,
            ],
        )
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
            if timed { selection.weight().name().into() } else { String::from("time") }
        ),
        columns: vec![
            NAME.shown(heading(grouping)),
            SHARE.shown("instructions"),
            TIME_SHARE.shown("time").compared(0, "share"),
            INSTRUCTIONS,
        ],
        sampling: Some(selection.sampling()),
        rows: groups.into_iter().map(row).collect(),
    }
}

/// From how many instructions of each group ran.
pub(crate) fn exact_table(grouping: Grouping, groups: BTreeMap<&str, u64>) -> Table {
    let whole = groups.values().map(|&count| count as f64).sum();
    let mut groups: Vec<_> = groups.into_iter().collect();
    groups.order_by_key(|&(_, count)| std::cmp::Reverse(count));
    let row = |(name, count): (&str, u64)| {
        Row::keyed(
            [name.into()],
            vec![name.into(), Cell::share(count as f64, whole), Cell::Missing, Cell::Count(count)],
        )
    };
    Table {
        view: "mix",
        title: "Instruction mix".into(),
        method: "an instruction with a rep prefix counts once".into(),
        unit: "instructions".into(),
        columns: vec![
            NAME.shown(heading(grouping)),
            SHARE.known(Exactness::Exact).shown("share"),
            TIME_SHARE,
            INSTRUCTIONS.shown("instructions").compared(0, "instructions"),
        ],
        sampling: None,
        rows: groups.into_iter().map(row).collect(),
    }
}

fn heading(grouping: Grouping) -> &'static str {
    match grouping {
        Grouping::Class => "class",
        Grouping::Width => "width",
        Grouping::Extension => "extension",
        Grouping::Category => "category",
        Grouping::Mnemonic => "mnemonic",
    }
}
