//! Process Watch's CSV.

use std::io;

use coreglass_render::csv::inert;

use super::Choice;
use crate::interval::{Interval, Row};

pub fn header(choice: &Choice) -> io::Result<Vec<u8>> {
    let names = choice.columns.iter().flatten().map(|column| column.name().into());
    text([line(["interval", "pid", "name"].map(Into::into), names.collect())])
}

pub fn rows(interval: &Interval, choice: &Choice) -> io::Result<Vec<u8>> {
    let row = |row: &Row| {
        let pid = if row.serial == 0 { "ALL".into() } else { row.pid.to_string() };
        let figures = choice.figures(choice.columns.as_deref().unwrap_or_default(), row);
        line(
            [interval.number.to_string(), pid, inert(&row.name)],
            figures.iter().map(|figure| format!("{figure:.6}")).collect(),
        )
    };
    Ok([text(interval.all_rows().map(row))?, b"\n".into()].concat())
}

/// With no columns, Process Watch still ends the name with a comma.
fn line(start: [String; 3], rest: Vec<String>) -> Vec<String> {
    [start.into(), if rest.is_empty() { vec![String::new()] } else { rest }].concat()
}

fn text(lines: impl IntoIterator<Item = Vec<String>>) -> io::Result<Vec<u8>> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    lines.into_iter().try_for_each(|line| writer.write_record(line))?;
    writer.into_inner().map_err(|error| error.into_error())
}
