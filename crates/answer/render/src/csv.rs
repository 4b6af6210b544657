//! A report's rows as CSV, safe to open in a spreadsheet.

use std::io::{self, Write};

use coreglass_model::table::{Cell, Report};
use coreglass_model::text::printable;

use crate::flat::Flat;

/// Writes a header and the rows. The method and warnings have no place here.
pub fn write(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    let Flat { columns, rows } = Flat::of(report);
    // Through memory, because the library's errors hide a closed pipe.
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(columns.iter().map(|column| column.key))?;
    for row in rows {
        writer.write_record(row.into_iter().map(field))?;
    }
    out.write_all(&writer.into_inner().map_err(|error| error.into_error())?)
}

fn field(cell: Cell) -> String {
    match cell {
        Cell::Missing => String::new(),
        Cell::Text(text) => inert(&text),
        Cell::Stack(names) => inert(&crate::folded::join(&names)),
        Cell::Share(value) | Cell::Mean(value) => value.to_string(),
        Cell::Count(number) | Cell::Nanoseconds(number) | Cell::Bytes(number) => number.to_string(),
        Cell::Id(number) => number.to_string(),
        Cell::Flag(flag) => flag.to_string(),
        Cell::Change(..) => cell.number().map(|number| number.to_string()).unwrap_or_default(),
    }
}

/// A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first. Some
/// split cells at semicolons, so the same goes for what follows one.
pub fn inert(text: &str) -> String {
    let text = printable(text);
    let guard = |part: &str| {
        let is_formula = part.trim_start_matches([' ', '"']).starts_with(['=', '+', '-', '@']);
        format!("{}{part}", if is_formula { "'" } else { "" })
    };
    text.split(';').map(guard).collect::<Vec<_>>().join(";")
}

#[cfg(test)]
mod tests {
    #[test]
    fn formulas_are_disarmed_and_names_left_alone() {
        assert_eq!(super::inert("=cmd()"), "'=cmd()");
        assert_eq!(super::inert(" @x;-1\t"), "' @x;'-1\\t");
        assert_eq!(super::inert("a::operator+=<[u8; 4]>"), "a::operator+=<[u8; 4]>");
    }
}
