//! Process Watch's table.

use coreglass_model::text::printable;
use unicode_width::UnicodeWidthChar;

use super::Choice;
use crate::interval::{Interval, Row};
use crate::names::{Column, Scheme, heading};

const WIDTH: usize = 8;
const NAME_WIDTH: usize = 16;

pub fn of(interval: &Interval, choice: &Choice) -> String {
    let columns = choice.columns_for(interval);
    let headed = |column: &Column| match (choice.scheme, column) {
        (Scheme::Peer(_), Column::Group(name)) => format!("{:.WIDTH$}", heading(name)),
        _ => heading(column.name()).into(),
    };
    let cells = |row: &Row| {
        choice.figures(&columns, row).into_iter().map(|figure| format!("{figure:.2}")).collect()
    };
    lay_out(interval, columns.iter().map(headed).collect(), cells)
}

pub fn for_debugging(interval: &Interval) -> String {
    let cells = |row: &Row| {
        let undecoded = 100.0 * row.undecoded_samples as f64 / interval.all.samples.max(1) as f64;
        let ring = if row.serial == 0 {
            format!("{:.2}", 100.0 * interval.ring_fullness)
        } else {
            "N/A".into()
        };
        vec![format!("{undecoded:.2}"), ring]
    };
    lay_out(interval, vec!["%ERROR".into(), "%RINGBUF".into()], cells)
}

fn lay_out(
    interval: &Interval,
    mut headings: Vec<String>,
    cells: impl Fn(&Row) -> Vec<String>,
) -> String {
    headings.extend(["%TOTAL".into(), "TOTAL".into()]);
    let line = |pid: &str, name: &str, cells: &[String]| {
        let pad =
            |(cell, heading): (&String, &String)| format!(" {cell:<0$}", heading.len().max(WIDTH));
        format!(
            "{pid:<WIDTH$} {}{}\n",
            fit(name),
            String::from_iter(cells.iter().zip(&headings).map(pad))
        )
    };
    let mut text = format!("\n{}", line("PID", "NAME", &headings));
    for row in interval.all_rows() {
        let (pid, share) = match row.serial {
            0 => ("ALL".into(), 1.0),
            _ => (row.pid.to_string(), row.samples as f64 / interval.all.samples.max(1) as f64),
        };
        let totals = vec![format!("{:.2}", 100.0 * share), format!("{:02}", row.samples)];
        text += &line(&pid, &row.name, &[cells(row), totals].concat());
    }
    text
}

/// The name as plain text that is just as wide as its column.
fn fit(name: &str) -> String {
    let (mut text, mut room) = (String::new(), NAME_WIDTH);
    for character in printable(name).chars() {
        let Some(rest) = room.checked_sub(character.width().unwrap_or(0)) else { break };
        text.push(character);
        room = rest;
    }
    text + &" ".repeat(room)
}
