//! The costliest functions' source and assembly, with each line's cost.

use std::collections::{BTreeMap, BTreeSet};

use coreglass_model::event::Arch;
use coreglass_model::explorer::Explorer;
use coreglass_model::order::{Order, ordered_set};
use coreglass_model::stacks::{Frame, FunctionId, Line, Weight};
use coreglass_model::table::{Cell, Column, Exactness, Row, Table};

use super::weights::whole_figures;
use crate::hot_code::{Reach, Routine, Spot};
use crate::{FlowError, Selection, Traced};

/// So many functions have listings for their own costs, and as many for their totals.
const FUNCTIONS: usize = 150;
/// A function is shown in so many of those that it is inlined in.
const HOSTS: usize = 6;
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

fn share_column(selection: &Selection, heading: &'static str) -> Column {
    let is_exact = selection.profile.tracing().is_some();
    Column::share(heading, if is_exact { Exactness::Exact } else { Exactness::Sampled })
        .shown(heading)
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

/// `costs` are each line's total and its own share.
fn source(
    selection: &Selection,
    costs: &BTreeMap<Line, [f64; 2]>,
    sources: &mut dyn Sources,
) -> Table {
    let (mut shown, mut causes) = (BTreeMap::new(), BTreeSet::new());
    for line in costliest(costs.iter().map(|(&line, &[total, _])| (line, total))) {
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
        let [total, own] = costs.get(&line).copied().unwrap_or_default().map(cost);
        (
            line.number.into(),
            vec![total, own, Cell::Text(line.to_string()), text.map(Cell::Text).into()],
        )
    };
    Table {
        title: "Source".into(),
        method: Vec::from_iter(causes).join("; "),
        columns: vec![
            share_column(selection, "total"),
            share_column(selection, "self"),
            Column::text("line").shown("line"),
            Column::text("text").shown("source"),
        ],
        rows: with_gaps(shown.into_iter().map(row)),
        ..Table::default()
    }
}

/// Of the instructions of a routine that have these `indices`.
fn assembly(selection: &Selection, title: String, routine: &Routine, indices: &[usize]) -> Table {
    let (spots, around) = (&routine.spots, AROUND as usize);
    let hot = costliest(indices.iter().map(|&index| spots[index].share).enumerate());
    let mut shown =
        ordered_set(hot.flat_map(|at| {
            &indices[at.saturating_sub(around)..indices.len().min(at + around + 1)]
        }));
    shown.extend(indices.iter().filter(|_| indices.len() <= WHOLE));
    let row = |&index: &usize| {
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
        title,
        columns: vec![
            share_column(selection, "share"),
            Column::count("runs", Exactness::Exact).shown_if(spots[0].runs.is_some(), "runs"),
            Column::text("address").shown("address"),
            Column::text("text").shown("instruction"),
            Column::text("line").shown("line"),
        ],
        rows: with_gaps(shown.into_iter().map(row)),
        ..Table::default()
    }
}

/// The functions that cost most, by themselves or with what they call.
fn costliest_functions(explorer: &Explorer) -> BTreeSet<FunctionId> {
    let mut all = Vec::from_iter(whole_figures(&explorer.measures[0].stacks));
    all.retain(|(id, _)| explorer.functions[id].1.is_some());
    let mut chosen = BTreeSet::new();
    for figure in 0..2 {
        all.order_by_key(|(_, figures)| std::cmp::Reverse(figures[figure]));
        chosen.extend(all.iter().take(FUNCTIONS).map(|&(id, _)| FunctionId(id)));
    }
    chosen
}

/// Gives an explorer its listings.
pub fn add_listings<'a>(
    explorer: &mut Explorer,
    selection: &Selection<'a>,
    traced: Option<&mut Traced<'_, 'a>>,
    sources: &mut dyn Sources,
) -> Result<(), FlowError> {
    let chosen = costliest_functions(explorer);
    let mut lines =
        BTreeMap::from_iter(chosen.iter().map(|&id| (id, BTreeMap::<Line, [f64; 2]>::new())));
    let (mut whole, mut seen) = (0.0, Vec::new());
    let mut add = |frames: &[Frame<'a>], weight: f64| {
        whole += weight;
        seen.clear();
        for (depth, frame) in frames
            .iter()
            .enumerate()
            .filter(|(_, frame)| frame.line.number > 0 && !frame.line.file.is_empty())
        {
            // A recursion counts once.
            let Some(costs) = lines
                .get_mut(&frame.function)
                .filter(|_| !seen.contains(&(frame.function, frame.line)))
            else {
                continue;
            };
            seen.push((frame.function, frame.line));
            let [total, own] = costs.entry(frame.line).or_default();
            (*total, *own) = (*total + weight, *own + if depth == 0 { weight } else { 0.0 });
        }
    };
    let routines = match traced {
        Some(traced) => {
            traced.each_instruction(&mut |frames, runs| add(frames, runs as f64))?;
            traced.hot_code(Reach::Among(&chosen))?
        }
        None => {
            selection.for_each_stack(|_, frames, tally| add(frames, tally.weight));
            selection.hot_code(Reach::Among(&chosen))
        }
    };
    for (FunctionId(id), mut costs) in lines {
        costs.values_mut().flatten().for_each(|weight| *weight /= whole);
        explorer.listings.insert(id, vec![source(selection, &costs, sources)]);
    }
    for routine in routines.iter().filter(|routine| routine.spots[0].arch != Arch::Counted) {
        let (host, mut indices) = (
            selection.frames.function_at(routine.address(&routine.spots[0])),
            BTreeMap::<_, Vec<_>>::new(),
        );
        for (index, spot) in routine.spots.iter().enumerate() {
            for function in ordered_set(
                selection.frames.at(routine.address(spot)).iter().map(|frame| frame.function),
            ) {
                indices.entry(function).or_default().push(index);
            }
        }
        for (function, indices) in indices {
            let Some(tables) =
                explorer.listings.get_mut(&function.0).filter(|tables| tables.len() <= HOSTS)
            else {
                continue;
            };
            let title = if function == host.id {
                "Assembly".into()
            } else {
                format!("Inlined in {}", host.name)
            };
            tables.push(assembly(selection, title, routine, &indices));
        }
    }
    explorer.listing_method = match selection.weight() {
        Weight::Instructions => "Source and assembly are of the whole page, whatever is selected. They have exact shares of all instructions, and leave out those that never ran. A line's total includes what is inlined there.".into(),
        other => format!("Source and assembly are of the whole page, whatever is selected. They have shares of all {}. A line's total includes what it calls. Unless the hardware names the instruction, a sample is blamed on the one before it.", other.name()),
    };
    Ok(())
}
