//! The costliest functions' source and assembly, with each line's cost.

use std::collections::{BTreeMap, BTreeSet};

use coreglass_model::event::Arch;
use coreglass_model::explorer::{Explorer, Measure};
use coreglass_model::order::{Order, ordered_set};
use coreglass_model::stacks::{Frame, FunctionId, Line, Weight};
use coreglass_model::table::{Cell, Column, Exactness, Row, Table};
use foldhash::HashSet;

use super::events::each_stack;
use super::weights::whole_figures;
use crate::hot_code::{Reach, Routine, Spot};
use crate::{FlowError, Selection, Traced};

/// So many functions have listings for their own costs, and as many for their totals: by what ran, and by each other measure.
const FUNCTIONS: [usize; 2] = [150, 50];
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

/// Each line's total and own weight, in the functions that cost most by one measure.
struct Lines<'a> {
    costs: BTreeMap<FunctionId, BTreeMap<Line<'a>, [f64; 2]>>,
    whole: f64,
}

impl<'a> Lines<'a> {
    /// For so many functions by their own cost, and as many by their total.
    fn of_costliest(selection: &Selection, measure: &Measure, count: usize) -> Self {
        let (mut all, mut costs) =
            (Vec::from_iter(whole_figures(&measure.stacks)), BTreeMap::new());
        all.retain(|&(id, _)| (id as usize) < selection.catalog.functions().all().len());
        for figure in 0..2 {
            all.order_by_key(|(_, figures)| std::cmp::Reverse(figures[figure]));
            costs.extend(all.iter().take(count).map(|&(id, _)| (FunctionId(id), BTreeMap::new())));
        }
        Self { costs, whole: 0.0 }
    }

    fn add(&mut self, frames: &[Frame<'a>], weight: f64) {
        self.whole += weight;
        // A recursion counts once.
        let mut seen = HashSet::default();
        for (depth, frame) in frames
            .iter()
            .enumerate()
            .filter(|(_, frame)| frame.line.number > 0 && !frame.line.file.is_empty())
        {
            let is_new = |_: &_| frames.len() == 1 || seen.insert((frame.function, frame.line));
            let Some(costs) = self.costs.get_mut(&frame.function).filter(is_new) else { continue };
            let [total, own] = costs.entry(frame.line).or_default();
            (*total, *own) = (*total + weight, *own + if depth == 0 { weight } else { 0.0 });
        }
    }

    fn tables(self, selection: &Selection, sources: &mut dyn Sources) -> BTreeMap<u32, Vec<Table>> {
        let table = |(FunctionId(id), mut costs): (_, BTreeMap<_, [f64; 2]>)| {
            costs.values_mut().flatten().for_each(|weight| *weight /= self.whole);
            (id, vec![source(selection, &costs, sources)])
        };
        self.costs.into_iter().map(table).collect()
    }
}

/// Gives an explorer's measures their listings.
pub fn add_listings<'a>(
    explorer: &mut Explorer,
    selection: &Selection<'a>,
    traced: Option<&mut Traced<'_, 'a>>,
    sources: &mut dyn Sources,
) -> Result<(), FlowError> {
    let Some((ran, others)) = explorer.measures.split_first_mut() else { return Ok(()) };
    for measure in others {
        let mut lines = Lines::of_costliest(selection, measure, FUNCTIONS[1]);
        each_stack(selection, measure.key, &mut |frames, weight| lines.add(frames, weight));
        measure.listings = lines.tables(selection, sources);
        measure.listing_method = format!(
            "Source is of the whole page, whatever is selected. It has shares of all {}, and a line's total includes what it calls.",
            measure.title
        );
    }
    let mut lines = Lines::of_costliest(selection, ran, FUNCTIONS[0]);
    let chosen = BTreeSet::from_iter(lines.costs.keys().copied());
    let routines = match traced {
        Some(traced) => {
            traced.each_instruction(&mut |frames, runs| lines.add(frames, runs as f64))?;
            traced.hot_code(Reach::Among(&chosen))?
        }
        None => {
            selection.for_each_stack(|_, frames, tally| lines.add(frames, tally.weight));
            selection.hot_code(Reach::Among(&chosen))
        }
    };
    ran.listings = lines.tables(selection, sources);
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
                ran.listings.get_mut(&function.0).filter(|tables| tables.len() <= HOSTS)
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
    ran.listing_method = match selection.weight() {
        Weight::Instructions => "Source and assembly are of the whole page, whatever is selected. They have exact shares of all instructions, and leave out those that never ran. A line's total includes what is inlined there.".into(),
        other => format!("Source and assembly are of the whole page, whatever is selected. They have shares of all {}. A line's total includes what it calls. Unless the hardware names the instruction, a sample is blamed on the one before it.", other.name()),
    };
    Ok(())
}
