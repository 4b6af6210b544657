//! One JSON object for a report.

use std::io::{self, Write};

use coreglass_model::caveat::Caveat;
use coreglass_model::table::{Cell, Column, Report, Table};
use coreglass_model::text::is_active;
use serde_json::{Map, Value, json};

use crate::caveat::{all_words, words};
use crate::flat::Flat;

/// Writes the report.
pub fn write(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    let Flat { columns, rows } = Flat::of(report);
    let row = |cells: Vec<Cell>| {
        columns
            .iter()
            .map(|column| column.key.to_owned())
            .zip(cells.into_iter().map(value))
            .collect::<Map<_, _>>()
    };
    // A summary names the view that each part belongs to.
    let parts = |text: fn(&Table) -> &str| {
        report.tables.iter().filter(move |table| !text(table).is_empty()).map(move |table| {
            if table.view == report.view {
                text(table).to_owned()
            } else {
                format!("{}: {}", table.view, text(table))
            }
        })
    };
    let methods = [report.method.clone()].into_iter().chain(parts(|table| &table.method));
    let totals = &report.totals;
    write_value(
        &json!({
                   "view": report.view,
                   "target": report.target,
                   "method": methods.collect::<Vec<_>>().join("; "),
                   "unit": parts(|table| &table.unit).collect::<Vec<_>>().join("; "),
                   "warnings": all_words(&report.caveats),
        "caveats": caveats(&report.caveats),
                   "failures": report.failures,
                   "totals": {
                       "samples": totals.samples,
                       "instructions": totals.instructions,
                       "lost": totals.lost,
                       "threads": totals.threads,
                       "selected_samples": totals.selected_samples,
                       "selected_instructions": totals.selected_instructions,
                       "cut_stacks": totals.cut_stacks,
                       "unnamed_samples": totals.unnamed_samples,
                       "duration_ns": totals.duration_ns,
                   },
                   "columns": Vec::from_iter(columns.iter().map(column)),
                   "rows": rows.into_iter().map(row).collect::<Vec<_>>(),
               }),
        out,
    )
}

/// Each with its kind, its effect and its words, and in a comparison the recording that it is of.
pub fn caveats(caveats: &[Caveat]) -> Value {
    let one = |caveat: &Caveat| {
        let recording = match caveat {
            Caveat::In { recording, .. } => Some(recording),
            _ => None,
        };
        json!({ "kind": caveat.kind(), "effect": caveat.effect(), "message": words(caveat), "recording": recording })
    };
    caveats.iter().map(one).collect()
}

fn column(&Column { key, unit, exactness, .. }: &Column) -> Value {
    json!({ "key": key, "type": unit.stored_as(), "unit": unit, "exactness": exactness })
}

/// Writes any value, escaping more than JSON demands, because it may be shown in a terminal.
pub fn write_value(value: &Value, out: &mut dyn Write) -> io::Result<()> {
    let mut text = String::new();
    for character in format!("{value:#}").chars() {
        // Line breaks inside strings are escaped already.
        if character != '\n' && is_active(character) {
            text += &format!("\\u{:04x}", u32::from(character));
        } else {
            text.push(character);
        }
    }
    writeln!(out, "{text}")
}

fn value(cell: Cell) -> Value {
    match cell {
        Cell::Missing => Value::Null,
        Cell::Text(text) => text.into(),
        Cell::Stack(names) => crate::folded::join(&names).into(),
        Cell::Share(value) | Cell::Mean(value) => value.into(),
        Cell::Count(number) | Cell::Nanoseconds(number) | Cell::Bytes(number) => number.into(),
        Cell::Id(number) => number.into(),
        Cell::Flag(flag) => flag.into(),
        Cell::Change(_, ref size) if matches!(**size, Cell::Share(_)) => cell.number().into(),
        Cell::Change(..) => cell.number().map(|number| number as i64).into(),
    }
}
