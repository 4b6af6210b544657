//! The hottest functions' source and assembly, with each line's cost.

use std::collections::{BTreeMap, BTreeSet};

use coreglass_model::order::{Order, ordered_set};
use coreglass_model::page::{Code, Part};
use coreglass_model::stacks::{Line, Weight};
use coreglass_model::table::{Cell, Column, Exactness, Row, Table};

use crate::Selection;
use crate::hot_code::{Routine, Spot, share_of};

/// A function with less than this share is left out.
const LEAST: f64 = 0.005;
/// A function of up to so many instructions is shown whole.
const WHOLE: usize = 150;
/// Otherwise the costliest lines and instructions are, each with so many on either side.
const COSTLIEST: usize = 50;
const AROUND: u32 = 3;

/// Gives source code, which a recording does not hold.
pub trait Sources {
    /// A file's lines, or why they are not shown.
    fn lines(&mut self, path: &str) -> Result<&[String], &str>;
}

fn cost(share: f64) -> Cell {
    (share > 0.0).then(|| Cell::share(share, 1.0)).into()
}

fn share_column(selection: &Selection) -> Column {
    let is_exact = selection.profile.tracing().is_some();
    Column::share("share", if is_exact { Exactness::Exact } else { Exactness::Sampled })
        .shown("share")
}

fn costliest<K: Copy>(costs: impl Iterator<Item = (K, f64)>) -> impl Iterator<Item = K> {
    let mut costs = Vec::from_iter(costs.filter(|&(_, share)| share > 0.0));
    costs.order_by(|a, b| b.1.total_cmp(&a.1));
    costs.into_iter().take(COSTLIEST).map(|(key, _)| key)
}

/// Puts an empty row wherever the numbers skip.
fn with_gaps(rows: impl Iterator<Item = (u64, Vec<Cell>)>) -> Vec<Row> {
    let (mut all, mut expected) = (Vec::new(), None);
    for (number, row) in rows {
        if expected.replace(number + 1).is_some_and(|expected| expected != number) {
            all.push(vec![Cell::Missing; row.len()].into());
        }
        all.push(row.into());
    }
    all
}

/// What is inlined counts on the line that calls it, and on its own.
fn source(selection: &Selection, routine: &Routine, sources: &mut dyn Sources) -> Table {
    let mut costs: BTreeMap<Line, f64> = BTreeMap::new();
    for spot in &routine.spots {
        let lines =
            ordered_set(selection.frames.at(routine.address(spot)).iter().map(|frame| frame.line));
        for line in lines.into_iter().filter(|line| !line.file.is_empty() && line.number > 0) {
            *costs.entry(line).or_default() += spot.share;
        }
    }
    let (mut shown, mut causes) = (BTreeMap::new(), BTreeSet::new());
    for line in costliest(costs.iter().map(|(&line, &share)| (line, share))) {
        shown.entry(line).or_insert(None);
        match sources.lines(line.file) {
            Ok(texts) => {
                for number in
                    line.number.saturating_sub(AROUND).max(1)..=line.number.saturating_add(AROUND)
                {
                    let text = texts.get(number as usize - 1);
                    shown.extend(text.map(|text| (Line { number, ..line }, Some(text.clone()))));
                }
            }
            Err(cause) => drop(causes.insert(cause.to_owned())),
        }
    }
    if costs.is_empty() {
        causes.insert("there are no lines; build with -g".into());
    }
    let row = |(line, text): (Line, Option<String>)| {
        let share = cost(costs.get(&line).copied().unwrap_or(0.0));
        (line.number.into(), vec![share, Cell::Text(line.to_string()), text.map(Cell::Text).into()])
    };
    Table {
        method: Vec::from_iter(causes).join("; "),
        columns: vec![
            share_column(selection),
            Column::text("line").shown("line"),
            Column::text("text").shown("source"),
        ],
        rows: with_gaps(shown.into_iter().map(row)),
        ..Table::default()
    }
}

fn assembly(selection: &Selection, routine: &Routine) -> Table {
    let (spots, around) = (&routine.spots, AROUND as usize);
    let hot = costliest(spots.iter().map(|spot| spot.share).enumerate());
    let mut shown =
        ordered_set(hot.flat_map(|at| at.saturating_sub(around)..spots.len().min(at + around + 1)));
    shown.extend((0..spots.len()).filter(|_| spots.len() <= WHOLE));
    let row = |index: usize| {
        let spot @ Spot { instruction, share, runs, .. } = &spots[index];
        let line = selection.frames.at(routine.address(spot))[0].line;
        let cells = vec![
            cost(*share),
            runs.map(Cell::Count).into(),
            Cell::Text(format!("{:#x}", instruction.address)),
            Cell::Text(spot.assembly()),
            (!line.file.is_empty()).then(|| Cell::Text(line.to_string())).into(),
        ];
        (index as u64, cells)
    };
    Table {
        columns: vec![
            share_column(selection),
            Column::count("runs", Exactness::Exact).shown_if(spots[0].runs.is_some(), "runs"),
            Column::text("address").shown("address"),
            Column::text("text").shown("instruction"),
            Column::text("line").shown("line"),
        ],
        rows: with_gaps(shown.into_iter().map(row)),
        ..Table::default()
    }
}

/// A listing for each routine.
pub fn parts(selection: &Selection, routines: &[Routine], sources: &mut dyn Sources) -> Vec<Part> {
    let has_code =
        |routine: &&Routine| routine.spots[0].arch != coreglass_model::event::Arch::Counted;
    let hot = routines.iter().filter(has_code).filter(|routine| share_of(&routine.spots) >= LEAST);
    let mut parts = Vec::from_iter(hot.map(|routine| {
        Part::Code(Box::new(Code {
            name: selection.frames.function_at(routine.address(&routine.spots[0])).name.into(),
            share: share_of(&routine.spots),
            source: source(selection, routine, sources),
            assembly: assembly(selection, routine),
        }))
    }));
    let method = match selection.weight() {
        Weight::Instructions => {
            "Exact shares of all instructions; those that never ran are not listed.".into()
        }
        other => format!(
            "Shares of all {}. Unless the hardware names the instruction, a sample is blamed on the one before it.",
            other.name()
        ),
    };
    if !parts.is_empty() {
        parts.insert(0, Part::Note(method + " A line's share includes what is inlined there."));
    }
    parts
}
