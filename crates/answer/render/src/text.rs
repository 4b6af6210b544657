//! A report for a person at a terminal.

use std::io::{self, Write};

use coreglass_model::caveat::Caveat;
use coreglass_model::order::Order;
use coreglass_model::table::{Cell, Column, FINDING, Report, StackName, TOTAL, Table, Unit};
use coreglass_model::text::printable;
use coreglass_model::units::counted;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use crate::caveat::words;
use crate::excerpt;

const INDENT: &str = "  ";
const GAP: &str = "  ";
/// A column of names is never squeezed below this.
const NARROWEST_NAME: usize = 16;

/// How much room there is, and whether it is a terminal's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Screen {
    /// Columns. Longer names are shortened and sentences wrapped; `None` leaves all as it is.
    pub width: Option<usize>,
    /// Rows of each table; `None` for all.
    pub rows: Option<usize>,
    /// Whether to use bold and dim text.
    pub styled: bool,
}

#[derive(Clone, Copy)]
enum Style {
    Plain = 0,
    Bold = 1,
    Dim = 2,
}

impl Screen {
    fn line(&self, out: &mut dyn Write, style: Style, text: &str) -> io::Result<()> {
        match style {
            Style::Bold | Style::Dim if self.styled => {
                writeln!(out, "\x1b[{}m{text}\x1b[0m", style as u8)
            }
            _ => writeln!(out, "{text}"),
        }
    }

    /// Writes text after `lead`, wrapped at spaces and indented under it.
    pub fn paragraph(&self, out: &mut dyn Write, lead: &str, text: &str) -> io::Result<()> {
        self.styled_paragraph(out, Style::Plain, lead, text)
    }

    fn styled_paragraph(
        &self,
        out: &mut dyn Write,
        style: Style,
        lead: &str,
        text: &str,
    ) -> io::Result<()> {
        let (mut line, mut used, mut empty) = (lead.to_owned(), lead.width(), true);
        for word in printable(text).split(' ') {
            if !empty && self.width.is_some_and(|width| used + 1 + word.width() > width) {
                self.line(out, style, &line)?;
                (line, used, empty) = (" ".repeat(lead.width()), lead.width(), true);
            }
            let space = if std::mem::take(&mut empty) { "" } else { " " };
            used += space.len() + word.width();
            line.extend([space, word]);
        }
        self.line(out, style, &line)
    }

    /// Writes each caveat as a paragraph.
    pub fn caveats(&self, out: &mut dyn Write, caveats: &[Caveat]) -> io::Result<()> {
        caveats.iter().try_for_each(|caveat| self.paragraph(out, "note: ", &words(caveat)))
    }
}

/// Writes the report.
pub fn write(report: &Report, screen: Screen, out: &mut dyn Write) -> io::Result<()> {
    screen.line(
        out,
        Style::Bold,
        &shorten(&printable(&report.target), screen.width.unwrap_or(usize::MAX)),
    )?;
    screen.paragraph(out, "", &report.facts)?;
    screen.styled_paragraph(out, Style::Dim, "", &report.method)?;
    for table in report.tables.iter().filter(|table| table.view != TOTAL) {
        write_table(table, screen, out)?;
    }
    if !report.caveats.is_empty() {
        writeln!(out)?;
    }
    screen.caveats(out, &report.caveats)
}

/// Writes one table, after an empty line.
pub fn write_table(table: &Table, screen: Screen, out: &mut dyn Write) -> io::Result<()> {
    writeln!(out)?;
    let unit = match &table.unit[..] {
        "" if table.rows.is_empty() => ": none".into(),
        "" => String::new(),
        unit => format!(": {unit}"),
    };
    screen.styled_paragraph(out, Style::Bold, "", &format!("{}{unit}", table.title))?;
    if !table.method.is_empty() {
        screen.styled_paragraph(out, Style::Dim, "", &format!("({})", table.method))?;
    }
    write_rows(table, screen, out)
}

fn write_rows(table: &Table, screen: Screen, out: &mut dyn Write) -> io::Result<()> {
    let most = screen.rows.unwrap_or(usize::MAX);
    let rows = excerpt::rows(table, most);
    if table.columns.len() == 1 {
        return table
            .rows
            .iter()
            .try_for_each(|row| screen.paragraph(out, INDENT, &row[0].to_string()));
    }
    if table.view == FINDING {
        return table.rows.iter().try_for_each(|row| {
            let source = Some(table.cell(row, "source")).filter(|&cell| *cell != Cell::Missing);
            let place = source.map(|source| format!(" ({source})")).unwrap_or_default();
            screen.paragraph(out, INDENT, &format!("{}{place}", row[0]))?;
            screen.styled_paragraph(
                out,
                Style::Dim,
                "    next: ",
                &table.cell(row, "action").to_string(),
            )
        });
    } else if rows.is_empty() {
        return Ok(());
    }
    let mut columns: Vec<TextColumn> = (table.columns.iter().enumerate())
        .filter_map(|(index, column)| {
            Some(TextColumn::new(column, column.heading?, rows.iter().map(|row| row.get(index))))
        })
        .collect();
    // Numbers come first, where long names cannot push them off the screen.
    columns.order_by_key(|column| !column.numeric);
    if let Some(width) = screen.width {
        squeeze(&mut columns, width);
    }
    for index in 0..=rows.len() {
        let cells: Vec<_> = columns.iter().map(|column| column.padded(index)).collect();
        let line = format!("{INDENT}{}", cells.join(GAP));
        screen.line(out, if index == 0 { Style::Dim } else { Style::Plain }, line.trim_end())?;
        let cells = index
            .checked_sub(1)
            .into_iter()
            .flat_map(|row| table.columns.iter().zip(&rows[row].cells));
        let sentences = cells.filter(|(column, _)| column.unit == Unit::Sentence);
        let text = Vec::from_iter(sentences.map(|(_, cell)| cell.to_string())).join(" ");
        if !text.is_empty() {
            screen.styled_paragraph(out, Style::Dim, &INDENT.repeat(3), &text)?;
        }
    }
    match table.rows.len().saturating_sub(most) {
        0 => Ok(()),
        hidden => screen.line(
            out,
            Style::Dim,
            &format!("{INDENT}and {}; --top 0 shows all", counted(hidden as u64, "more row")),
        ),
    }
}

struct TextColumn {
    /// The heading, then each row.
    texts: Vec<String>,
    width: usize,
    numeric: bool,
    /// For each of those, its frames if it is a stack.
    stacks: Vec<Vec<StackName>>,
    /// A stack starts with its innermost frames, so it is its end that can be spared.
    is_stack: bool,
}

impl TextColumn {
    /// A row with no cell is left empty.
    fn new<'a>(
        column: &Column,
        heading: &str,
        cells: impl Iterator<Item = Option<&'a Cell>>,
    ) -> Self {
        let (mut texts, mut stacks) = (vec![heading.to_owned()], vec![Vec::new()]);
        for cell in cells {
            texts.push(cell.map(Cell::to_string).unwrap_or_default());
            stacks.push(match cell {
                Some(Cell::Stack(stack)) => stack.clone(),
                _ => Vec::new(),
            });
        }
        Self {
            width: texts.iter().map(|text| text.width()).max().unwrap_or(0),
            numeric: column.is_numeric(),
            is_stack: column.unit == Unit::Stack,
            texts,
            stacks,
        }
    }

    fn padded(&self, index: usize) -> String {
        let whole = &self.texts[index];
        let own = excerpt::own_frames(&self.stacks[index], self.width)
            .filter(|_| whole.width() > self.width);
        let own = own.map(|own| own.to_string());
        let text = match own.as_ref().unwrap_or(whole) {
            text if self.is_stack && text.width() > self.width => {
                format!("{}…", fitting(text.chars(), self.width - 1))
            }
            text => shorten(text, self.width),
        };
        let padding = " ".repeat(self.width.saturating_sub(text.width()));
        if self.numeric { padding + &text } else { text + &padding }
    }
}

/// Takes room from the widest columns of names until the table fits.
fn squeeze(columns: &mut [TextColumn], width: usize) {
    columns
        .iter_mut()
        .for_each(|column| column.width = column.width.min(width.max(NARROWEST_NAME)));
    let used = INDENT.len() + columns.iter().map(|column| column.width + GAP.len()).sum::<usize>()
        - GAP.len();
    for _ in width..used {
        let names =
            columns.iter_mut().filter(|column| !column.numeric && column.width > NARROWEST_NAME);
        let Some(widest) = names.max_by_key(|column| column.width) else { break };
        widest.width -= 1;
    }
}

/// Leaves out the middle, because a long name's two ends say most.
fn shorten(text: &str, width: usize) -> String {
    if text.width() <= width {
        return text.to_owned();
    }
    let head = fitting(text.chars(), width.saturating_sub(1) / 2);
    let tail = fitting(text.chars().rev(), width.saturating_sub(1 + head.width()));
    format!("{head}…{}", tail.chars().rev().collect::<String>())
}

fn fitting(characters: impl Iterator<Item = char>, width: usize) -> String {
    let mut used = 0;
    let fits = |character: &char| {
        used += character.width().unwrap_or(0);
        used <= width
    };
    characters.take_while(fits).collect()
}

#[cfg(test)]
mod tests {
    use coreglass_model::table::Exactness;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_stack_that_is_too_long_keeps_the_users_own_frames() {
        let names = [
            "_start",
            "main",
            "take",
            "pthread_mutex_lock",
            "lll_lock_wait",
            "futex_wait_common64",
        ];
        let frame =
            |name: &str| StackName { name: name.into(), is_own: ["main", "take"].contains(&name) };
        let table = Table {
            columns: vec![Column::of("name", Unit::Stack).shown("stack"), Column::id("tid")],
            rows: vec![vec![Cell::Stack(names.map(frame).into()), Cell::Id(1)].into()],
            ..Table::default()
        };
        let mut out = Vec::new();
        write_rows(&table, Screen { width: Some(44), rows: None, styled: false }, &mut out)
            .unwrap();
        assert_eq!(
            String::from_utf8(out).unwrap(),
            "  stack\n  … < pthread_mutex_lock < take < main < …\n"
        );
    }

    proptest! {
        #![proptest_config(coreglass_testkit::seeded(128))]

        #[test]
        fn any_name_stays_inert_and_on_the_screen(name in "[a-z計 \\x00-\\x1f\u{9b}\u{202e}]{0,300}", width in 40..200usize) {
            let table = Table {
                columns: vec![Column::text("name").shown("function"), Column::share("share", Exactness::Exact).shown("share")],
                rows: vec![vec![Cell::Text(name.clone()), Cell::Share(0.5)].into()],
                ..Table::default()
            };
            let mut out = Vec::new();
            let report = Report { target: name, tables: vec![table], ..Report::default() };
            write(&report, Screen { width: Some(width), rows: None, styled: false }, &mut out).unwrap();
            let text = String::from_utf8(out).unwrap();
            prop_assert_eq!(text.lines().count(), 7);
            for line in text.lines() {
                prop_assert!(line.width() <= width && !line.contains(coreglass_model::text::is_active));
            }
        }
    }
}
