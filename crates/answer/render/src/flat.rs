//! A report as the single table that JSON and CSV both hold.

use coreglass_model::table::{Cell, Column, DETAIL, DIFF, POSITION, Report, Unit};

pub struct Flat {
    pub columns: Vec<Column>,
    pub rows: Vec<Vec<Cell>>,
}

const VIEW: Column = Column::text("view");

/// A summary's columns are fixed, so that they do not depend on which views have data.
const SUMMARY: [Column; 25] = {
    use Unit::{Count, Cycles, Nanoseconds, Sentence, Share};
    [
        VIEW,
        Column::text("name"),
        Column::text("module"),
        Column::of("self_share", Share),
        Column::of("total_share", Share),
        Column::of("share", Share),
        Column::of("time_share", Share),
        Column::of("blocked_ns", Nanoseconds),
        Column::of("preempted_ns", Nanoseconds),
        Column::of("instructions", Count),
        Column::of("calls", Count),
        Column::text("line"),
        Column::of("loads", Count),
        Column::of("stores", Count),
        Column::of("latency_cycles", Cycles),
        Column::text("kind"),
        Column::of("threads", Count),
        Column::of("pages", Count),
        Column::of("total_ns", Nanoseconds),
        Column::of("runs", Count),
        Column::of("p99_ns", Nanoseconds),
        Column::of("max_ns", Nanoseconds),
        Column::text("rule"),
        Column::text("source"),
        Column::of("action", Sentence),
    ]
};

/// Those of the view that has a stack and a list of calls for each thread.
const LAST_CALLS: [Column; 17] = {
    use Unit::{Count, Nanoseconds};
    [
        VIEW,
        Column::id("tid"),
        Column::text("name"),
        Column::text("module"),
        Column::text("line"),
        Column::text("address"),
        Column::text("caller"),
        Column::of("depth", Count),
        Column::of("instructions_ago", Count),
        Column::of("instructions", Count),
        Column::of("duration_ns", Nanoseconds),
        Column::of("call", Count),
        Column::of("calls", Count),
        Column::of("self_ns", Nanoseconds),
        Column::of("running_ns", Nanoseconds),
        Column::of("blocked_ns", Nanoseconds),
        Column::of("preempted_ns", Nanoseconds),
    ]
};

impl Flat {
    pub fn of(report: &Report) -> Self {
        debug_assert!(report.tables.iter().all(|table| table.rows.iter().all(|row| {
            row.len() == table.columns.len()
                && table
                    .columns
                    .iter()
                    .zip(&row.cells)
                    .all(|(column, cell)| column.unit.admits(cell))
        })));
        if let [table, others @ ..] = &report.tables[..]
            && others.iter().all(|other| other.view == DETAIL)
            && table.view == report.view
        {
            let rows = table.rows.iter().map(|row| row.cells.clone()).collect();
            return Self { columns: table.columns.clone(), rows };
        }
        let mut columns = match (report.view, report.tables.first()) {
            (DIFF, Some(first)) => first.columns.clone(),
            (_, Some(first)) if first.columns.contains(&POSITION) => first.columns.clone(),
            ("last-calls", _) => LAST_CALLS.to_vec(),
            _ => SUMMARY.to_vec(),
        };
        // A column that several tables share is as exact as the least of them.
        for column in &mut columns {
            let all = report.tables.iter().flat_map(|table| &table.columns);
            let same = Vec::from_iter(all.filter(|other| other.key == column.key));
            column.exactness = same.iter().filter_map(|other| other.exactness).max();
            if report.view == DIFF && same.iter().any(|other| other.unit != column.unit) {
                column.unit = Unit::Mixed;
            }
        }
        let mut rows = Vec::new();
        for table in &report.tables {
            let cell = |row: &[Cell], column: &Column| match column.key {
                key if key == VIEW.key => table.view.into(),
                key => table.cell(row, key).clone(),
            };
            let flat = |row: &[Cell]| columns.iter().map(|column| cell(row, column)).collect();
            rows.extend(table.rows.iter().map(|row| flat(row)));
        }
        Self { columns, rows }
    }
}
