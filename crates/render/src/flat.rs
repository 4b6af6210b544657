//! A report as the single table that JSON and CSV both hold.

use coreglass_model::table::{Cell, DETAIL, DIFF, Report};

pub struct Flat {
    pub keys: Vec<&'static str>,
    pub rows: Vec<Vec<Cell>>,
}

/// A summary's columns are fixed, so that they do not depend on which views have data.
const SUMMARY_KEYS: [&str; 25] = [
    "view",
    "name",
    "module",
    "self_share",
    "total_share",
    "share",
    "time_share",
    "blocked_ns",
    "preempted_ns",
    "instructions",
    "calls",
    "line",
    "loads",
    "stores",
    "latency_cycles",
    "kind",
    "threads",
    "pages",
    "total_ns",
    "runs",
    "p99_ns",
    "max_ns",
    "rule",
    "source",
    "action",
];

/// Those of the view that has a stack and a list of calls for each thread.
const LAST_CALLS_KEYS: [&str; 11] = [
    "view",
    "tid",
    "name",
    "module",
    "line",
    "address",
    "caller",
    "depth",
    "instructions_ago",
    "instructions",
    "duration_ns",
];

impl Flat {
    pub fn of(report: &Report) -> Self {
        if let [table, others @ ..] = &report.tables[..]
            && others.iter().all(|other| other.view == DETAIL)
            && table.view == report.view
        {
            return Self {
                keys: table.columns.iter().map(|column| column.key).collect(),
                rows: table.rows.clone(),
            };
        }
        let keys = match (report.view, report.tables.first()) {
            (DIFF, Some(first)) => first.columns.iter().map(|column| column.key).collect(),
            ("last-calls", _) => LAST_CALLS_KEYS.to_vec(),
            _ => SUMMARY_KEYS.to_vec(),
        };
        let mut rows = Vec::new();
        for table in &report.tables {
            let cell = |row: &[Cell], key| match key {
                "view" => table.view.into(),
                _ => table.cell(row, key).clone(),
            };
            rows.extend(
                table.rows.iter().map(|row| keys.iter().map(|&key| cell(row, key)).collect()),
            );
        }
        Self { keys, rows }
    }
}
