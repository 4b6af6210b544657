//! Lays the screen out: a heading, the table, the selected row's history, notes and keys.

use std::rc::Rc;

use coreglass_model::order::Order;
use coreglass_model::text::printable;
use coreglass_model::units::{counted, percent};
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, Borders, Cell, Clear, Paragraph, Row, Table, TableState, Wrap};

use super::sheet::{Field, Sheet};
use super::state::{Prompt, State, row_of};
use crate::functions::GENERATED;
use crate::interval::Interval;
use crate::names::Column;

const BARS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
const HISTORY_HEIGHT: u16 = 4;
/// On a lower screen the table gets the history's lines.
const ROOMY_HEIGHT: u16 = 16;
const KEYS: [(&str, &str); 7] = [
    ("q", "quit"),
    ("?", "help"),
    ("←→", "sort"),
    ("Enter", "functions"),
    ("/", "filter"),
    ("g", "grouping"),
    ("p", "pause"),
];
const HELP: &str = "\
↑ ↓ PgUp PgDn  select a row
← →   r        choose the column to sort by; reverse the order
Enter   Esc    the functions of a process; back, or clear the filters
/              filter rows by name, pid or service
c              filter columns by name
g G            next and previous grouping
p   [ ]        pause; step back and forth through the history
q              quit

CPU is percent of one core, and kernel is the part of that spent there.
undec. is the samples whose code could not be read or decoded.
The other columns are estimated percent of the decoded user instructions.";

pub fn all(frame: &mut Frame, state: &mut State) {
    let sheet = state.sheet();
    let area = frame.area();
    let notes = notes(state, sheet.as_ref());
    let rows_of = |note: &String| note.chars().count().div_ceil(usize::from(area.width.max(1)));
    let is_roomy = area.height >= ROOMY_HEIGHT;
    let notes_height =
        (notes.iter().map(rows_of).sum::<usize>() as u16).min(if is_roomy { 4 } else { 1 });
    let history_height = if is_roomy && sheet.is_some() { HISTORY_HEIGHT } else { 0 };
    let [top, body, past, bottom, keys] = area.layout(&Layout::vertical([
        Constraint::Length(2),
        Constraint::Fill(1),
        Constraint::Length(history_height),
        Constraint::Length(notes_height),
        Constraint::Length(1),
    ]));
    frame.render_widget(Paragraph::new(heading(state)), top);
    match &sheet {
        Some(sheet) => {
            table(frame, body, state, sheet);
            history(frame, past, state, sheet);
        }
        None => frame.render_widget("Sampling the first interval…", body),
    }
    frame.render_widget(Paragraph::new(notes.join("\n")).wrap(Wrap { trim: true }).dim(), bottom);
    frame.render_widget(key_line(state, keys.width), keys);
    if state.shows_help {
        let place = area.centered(Constraint::Length(76), Constraint::Length(14));
        frame.render_widget(Clear, place);
        frame.render_widget(Paragraph::new(HELP).block(Block::bordered().title(" Keys ")), place);
    }
}

fn coloured(state: &State, colour: Color) -> Style {
    if state.has_colour { Style::new().fg(colour) } else { Style::new() }
}

fn heading(state: &State) -> Vec<Line<'static>> {
    let mut first = vec!["coreglass watch ".bold()];
    first.extend(state.paused.as_ref().map(|(_, back)| match back {
        0 => " PAUSED ".reversed(),
        _ => format!(" PAUSED, {back} back ").reversed(),
    }));
    first.push(format!(" {}, {}", state.setup.subject, state.setup.method).into());
    let amount =
        |interval: &Rc<Interval>| format!(" from {}", counted(interval.all.samples, "sample"));
    let scheme = Span::styled(state.scheme.title(), coloured(state, Color::Cyan).bold());
    let second = match &state.detail {
        Some(detail) => vec![
            format!("Functions of {} by ", printable(&detail.title)).into(),
            scheme,
            ": % of its instructions, estimated".into(),
        ],
        None => {
            let amount = state.history().last().map(amount).unwrap_or_default();
            vec![
                "By ".into(),
                scheme,
                format!(": % of user instructions, estimated{amount}").into(),
            ]
        }
    };
    vec![first.into(), second.into()]
}

fn notes(state: &State, sheet: Option<&Sheet>) -> Vec<String> {
    let lost = state.history().last().map(|interval| interval.lost).filter(|&lost| lost > 0);
    let lost = lost.map(|lost| format!("the kernel dropped {}", counted(lost, "record")));
    let functions = sheet.filter(|_| state.detail.is_some()).and_then(|sheet| {
        match &*sheet.lines[state.cursor].name {
            _ if sheet.lines[0].values[2].is_none() => {
                Some("it ran no user code in this interval; [ steps back".into())
            }
            GENERATED => {
                Some("to name this code, have its compiler write /tmp/perf-PID.map".into())
            }
            name => (state.cursor > 0).then(|| printable(name).into_owned()),
        }
    });
    functions
        .into_iter()
        .chain(lost)
        .chain(coreglass_render::caveat::all_words(&state.setup.caveats))
        .collect()
}

/// A function's name without template arguments, and cut from the left if it is still too long.
fn shortened(name: &str, width: usize) -> String {
    let mut depth = 0;
    let is_outside = |letter: &char| {
        let before = depth;
        depth = (depth + i32::from(*letter == '<') - i32::from(*letter == '>')).max(0);
        before.min(depth) == 0
    };
    let fits = |text: &str| text.chars().count() <= width;
    let bare: String = if fits(name) || name.starts_with('<') {
        name.into()
    } else {
        name.chars().filter(is_outside).collect()
    };
    if fits(&bare) {
        bare
    } else {
        ['…'].into_iter().chain(bare.chars().skip(bare.chars().count() + 1 - width)).collect()
    }
}

fn key_line(state: &State, width: u16) -> Line<'static> {
    let filters = [
        (Prompt::Rows, "rows", &state.row_filter),
        (Prompt::Columns, "columns", &state.column_filter),
    ];
    let mut spans = Vec::new();
    for (prompt, what, text) in filters {
        if state.prompt == Some(prompt) {
            return format!(
                "Show {what} with: {}█  (Enter keeps it, Esc clears it)",
                printable(text)
            )
            .into();
        }
        spans.extend(
            (!text.is_empty()).then(|| format!(" {what}: {} ", printable(text)).reversed()),
        );
    }
    for (key, action) in KEYS {
        // A line that is cut would lose the last key's name.
        if Line::from(spans.clone()).width() + key.len() + action.len() + 3 > width.into() {
            break;
        }
        let action = if key == "Enter" && state.detail.is_some() { "back" } else { action };
        spans.extend([
            Span::styled(format!(" {key}"), coloured(state, Color::Cyan).bold()),
            format!(" {action} ").into(),
        ]);
    }
    spans.into()
}

/// The indices and widths of the fields that fit, which include the one that is sorted by.
fn visible(state: &State, sheet: &Sheet, width: usize) -> Vec<(usize, usize)> {
    let of_functions = state.detail.is_some();
    let mut shown =
        if of_functions { vec![(0, width / 7), (1, width / 3)] } else { vec![(0, 7), (1, 15)] };
    let sized = |index: usize| (index, sheet.fields[index].heading(of_functions).len().max(5) + 1);
    let used = |fields: &[(usize, usize)]| fields.iter().map(|field| field.1 + 1).sum::<usize>();
    shown.push(sized(2));
    let room = (width + 1).saturating_sub(used(&shown));
    let mut rest = Vec::from_iter((3..sheet.fields.len()).map(sized));
    while let Some(place @ 1..) = rest.iter().position(|field| sheet.fields[field.0] == state.sort)
        && used(&rest[..=place]) > room
    {
        rest.remove(0);
    }
    let count = (0..=rest.len()).take_while(|&count| used(&rest[..count]) <= room).last();
    [&shown, &rest[..count.unwrap_or(0)]].concat()
}

fn table(frame: &mut Frame, area: Rect, state: &State, sheet: &Sheet) {
    let visible = visible(state, sheet, usize::from(area.width).saturating_sub(1));
    let of_functions = state.detail.is_some();
    let align = |index, line: Line<'static>| {
        Cell::new(if index == 1 || (index == 0 && of_functions) {
            line
        } else {
            line.right_aligned()
        })
    };
    let head = |&(index, _): &(usize, usize)| {
        let field = sheet.fields[index];
        let is_ascending = state.is_reversed != (index < 2);
        let arrow = if field != state.sort {
            ""
        } else if is_ascending {
            "▲"
        } else {
            "▼"
        };
        align(index, format!("{arrow}{}", field.heading(of_functions)).into())
    };
    let row = |(number, line): (usize, &super::sheet::Line)| {
        let cell = |&(index, width): &(usize, usize)| {
            let text = match (sheet.fields[index], line.values[index]) {
                (Field::Pid, _) => printable(&line.owner).into_owned().into(),
                (Field::Name, _) if of_functions => shortened(&printable(&line.name), width).into(),
                (Field::Name, _) => printable(&line.name).into_owned().into(),
                (_, None) => "-".dim(),
                (_, Some(..0.0005)) => "·".dim(),
                (field, Some(value)) => {
                    Span::styled(format!("{:.1}", 100.0 * value), emphasis(state, field, value))
                }
            };
            align(index, text.into())
        };
        Row::new(visible.iter().map(cell)).style(if number == 0 {
            Style::new().bold()
        } else {
            Style::new()
        })
    };
    let widths = visible.iter().map(|&(_, width)| Constraint::Length(width as u16));
    let table = Table::new(sheet.lines.iter().enumerate().map(row), widths)
        .header(Row::new(visible.iter().map(head)).bold().underlined())
        .row_highlight_style(if state.is_selection_idle {
            Style::new()
        } else {
            Style::new().reversed()
        });
    frame.render_stateful_widget(table, area, &mut TableState::new().with_selected(state.cursor));
    if visible.last().is_some_and(|field| field.0 + 1 < sheet.fields.len()) {
        frame.render_widget(
            Line::from("›").right_aligned(),
            Rect { height: area.height.min(1), ..area },
        );
    }
}

fn emphasis(state: &State, field: Field, value: f64) -> Style {
    match field {
        Field::Share(Column::Group(_)) if value >= 0.25 => coloured(state, Color::Green),
        Field::Share(Column::Kernel | Column::Undecoded) if value >= 0.25 => {
            coloured(state, Color::Yellow)
        }
        _ => Style::new(),
    }
}

/// The use of the CPU, the sorted column and the largest groups, for the selected process.
fn history(frame: &mut Frame, area: Rect, state: &State, sheet: &Sheet) {
    let history = state.history();
    let rows = Vec::from_iter(history.iter().map(|interval| {
        row_of(interval, state.selected).map(|row| (interval, row, row.mix.shares(state.scheme)))
    }));
    let Some((_, latest, shares)) = rows.iter().flatten().next_back() else { return };
    let mut groups = Vec::from_iter(sheet.fields.iter().filter_map(|&field| match field {
        Field::Share(_) if field == state.sort => Some((field, f64::MAX)),
        Field::Share(Column::Group(name)) => Some((field, *shares.get(name)?)),
        _ => None,
    }));
    groups.order_by(|a, b| b.1.total_cmp(&a.1));
    let line = |field: Field| {
        let value = |index: usize| {
            rows[index].as_ref().and_then(|(owner, row, shares)| field.value(owner, row, shares))
        };
        let values = Vec::from_iter((0..rows.len()).map(value));
        let most = values.iter().flatten().fold(1.0, |most: f64, &it| most.max(it));
        let bar = |value: &Option<f64>| {
            BARS[(value.unwrap_or(0.0) / most * 8.0).ceil() as usize % BARS.len()]
        };
        let name =
            if let Field::Share(Column::Group(name)) = field { name } else { field.heading(false) };
        let now = values.last().copied().flatten().map_or("-".into(), percent);
        let bars =
            Span::styled(String::from_iter(values.iter().map(bar)), coloured(state, Color::Cyan));
        Line::from(vec![format!("{name:>16.16} {now:>7}  ").into(), bars])
    };
    let fields = [Field::Amount].into_iter().chain(groups.into_iter().map(|group| group.0));
    let lines = Vec::from_iter(fields.take(HISTORY_HEIGHT.into()).map(line));
    let service = match (latest.serial, &*latest.service) {
        (0, _) => String::new(),
        (_, "/") => format!(" ({})", latest.pid),
        (_, service) => format!(" ({}, in {service})", latest.pid),
    };
    let title = format!("─ History of {}{} ", printable(&latest.name), printable(&service));
    frame.render_widget(
        Paragraph::new(lines).block(Block::new().borders(Borders::TOP).title(title)),
        area,
    );
}
