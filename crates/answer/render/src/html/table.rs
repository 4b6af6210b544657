//! Tables: of findings, of figures, and of code.

use coreglass_model::order::Order;
use coreglass_model::table::{Cell, Table, Unit};
use coreglass_model::text::printable;
use coreglass_model::units::counted;
use maud::{Markup, html};

use super::{inert, shortened};

const MOST_ROWS: usize = 300;
const LONGEST_NAME: usize = 240;

pub fn findings(table: &Table) -> Markup {
    html! {
        @for row in &table.rows {
            article.finding {
                p.claim { (row[0]) }
                @if let Cell::Text(source) = table.cell(row, "source") { p { code { (inert(source)) } } }
                p.next { (table.cell(row, "action")) }
            }
        }
    }
}

struct Shown<'t> {
    index: usize,
    is_sentence: bool,
    heading: &'t str,
    is_number: bool,
}

/// Numbers come first, where long names cannot push them out of sight.
fn shown(table: &Table) -> Vec<Shown<'_>> {
    let columns = table.columns.iter().enumerate().filter_map(|(index, column)| {
        let is_sentence = column.unit == Unit::Sentence;
        let heading = column.heading.or(is_sentence.then_some(column.key))?;
        Some(Shown { index, is_sentence, heading, is_number: column.is_numeric() })
    });
    let mut columns = Vec::from_iter(columns);
    columns.order_by_key(|column| !column.is_number);
    columns
}

fn cell(cell: &Cell, column: &Shown, full_bar: f64) -> Markup {
    let bar = if let Cell::Share(share) = cell {
        Some(format!("--bar:{:.0}%", share / full_bar * 100.0))
    } else {
        None
    };
    html! {
        @if column.is_number {
            td.n data-value=[cell.number().map(|number| number as f32)] style=[bar] { (cell) }
        } @else if column.is_sentence {
            td.sentence { (cell) }
        } @else {
            td { (shortened(&cell.to_string(), LONGEST_NAME)) }
        }
    }
}

/// `section` is the heading that it stands under.
pub fn sortable(table: &Table, section: &str) -> Markup {
    let (columns, hidden) = (shown(table), table.rows.len().saturating_sub(MOST_ROWS) as u64);
    let words = [&table.unit, &table.method].into_iter().filter(|text| !text.is_empty());
    html! {
        div.figures {
            @if table.title != section { h3 { (inert(&table.title)) } }
            p.method { (printable(&Vec::from_iter(words.cloned()).join("; "))) }
            div.scroll tabindex="0" role="region" aria-label=(inert(&table.title)) {
                table {
                    thead { tr { @for column in &columns {
                        th.n[column.is_number] scope="col" { button type="button" { (column.heading) } }
                    } } }
                    tbody { @for row in table.rows.iter().take(MOST_ROWS) {
                        tr { @for column in &columns { (cell(&row[column.index], column, 1.0)) } }
                    } }
                }
            }
            @if hidden > 0 { p.method { "--format csv has " (counted(hidden, "more row")) } }
        }
    }
}

pub fn listing(table: &Table, title: &str) -> Markup {
    let columns = shown(table);
    let most =
        table.rows.iter().filter_map(|row| row[0].number()).fold(f64::MIN_POSITIVE, f64::max);
    html! {
        div.listing {
            h4 { (title) }
            @if !table.method.is_empty() { p.method { (printable(&table.method)) } }
            @if !table.rows.is_empty() {
                div.scroll tabindex="0" role="region" aria-label=(title) {
                    table {
                        thead { tr { @for column in &columns { th.n[column.is_number] scope="col" { (column.heading) } } } }
                        tbody { @for row in &table.rows { tr {
                            @if row.iter().all(|cell| *cell == Cell::Missing) {
                                td.gap colspan=(columns.len()) { "⋯" }
                            } @else { @for column in &columns {
                                @if row[column.index] == Cell::Missing { td {} } @else { (cell(&row[column.index], column, most)) }
                            } }
                        } } }
                    }
                }
            }
        }
    }
}
