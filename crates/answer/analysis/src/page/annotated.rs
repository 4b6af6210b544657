//! The costliest functions' source and assembly, with each line's cost.

use std::collections::{BTreeMap, BTreeSet};

use coreglass_model::event::Arch;
use coreglass_model::explorer::{Code, Listing, Measure};
use coreglass_model::order::{Order, ordered_set};
use coreglass_model::stacks::{Frame, FunctionId, Line, Weight};
use coreglass_model::table::{Cell, Column, Exactness, Row, Table};
use coreglass_model::units::counted;
use foldhash::{HashMap, HashSet};

use super::origins::{Origins, Seen, Series, Terms};
use super::weights::whole_figures;
use crate::catalog::Address;
use crate::hot_code::{Reach, Routine, Spot};
use crate::{FlowError, Selection, Traced};

/// So many functions have listings for their own costs, and as many for their totals: by what ran, and by each other measure.
const FUNCTIONS: [usize; 2] = [150, 50];
/// The weights by thread and step that listings keep, likewise.
const CELLS: [usize; 2] = [400_000, 80_000];
/// A function is shown in so many of those that it is inlined in.
const HOSTS: usize = 6;
/// A function of up to so many instructions is shown whole.
const WHOLE: usize = 150;
/// Otherwise the costliest lines and instructions are, each with so many on either side, until there are so many rows.
const AROUND: u32 = 3;
const ROWS: usize = 400;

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

/// In turn by their cost in all and by that in any one step, as a selection may be of that step.
fn costliest<K: Copy>(costs: impl Iterator<Item = (K, [f64; 2])>) -> impl Iterator<Item = K> {
    let costs = Vec::from_iter(costs.filter(|&(_, [cost, _])| cost > 0.0));
    let [in_all, in_step] = [0, 1].map(|figure| {
        let mut costs = costs.clone();
        costs.order_by(|a, b| b.1[figure].total_cmp(&a.1[figure]));
        costs
    });
    in_all.into_iter().zip(in_step).flat_map(|(one, other)| [one.0, other.0])
}

/// A row's cells and its series.
type Listed = (Vec<Cell>, [u32; 2]);

/// Puts an empty row wherever the numbers skip.
fn listing(
    table: Table,
    rows: impl Iterator<Item = (u64, Listed)>,
    rest: Option<Listed>,
) -> Listing {
    let (mut all, mut expected, has_rest) = (Vec::new(), None, rest.is_some());
    for (number, row) in rows {
        if expected.replace(number + 1).is_some_and(|expected| expected != number) {
            all.push((vec![Cell::Missing; row.0.len()], [0; 2]));
        }
        all.push(row);
    }
    let (rows, series) =
        all.into_iter().chain(rest).map(|(cells, series)| (Row::from(cells), series)).unzip();
    Listing { table: Table { rows, ..table }, series, has_rest }
}

/// What the last row stands for.
fn others(count: usize, noun: &str) -> Cell {
    Cell::Text(counted(count as u64, &format!("other {noun}")))
}

/// A line's total weight, and its own.
#[derive(Default)]
struct LineCost {
    sums: [f64; 2],
    terms: [Terms; 2],
}

/// `whole` is the weight of the whole page.
fn source<'a>(
    selection: &Selection,
    (mut costs, whole): (BTreeMap<Line<'a>, LineCost>, f64),
    sources: &mut dyn Sources,
    series: &mut Series,
) -> Listing {
    let (mut shown, mut causes) = (BTreeMap::new(), BTreeSet::new());
    for line in costliest(
        costs.iter().map(|(&line, cost)| (line, [cost.sums[0], series.peak(&cost.terms[0])])),
    ) {
        if shown.len() >= ROWS {
            break;
        }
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
    let mut row = |LineCost { sums, terms }, line: Cell, text: Cell| {
        let [total, own] = sums.map(|sum| cost(sum / whole));
        (vec![total, own, line, text], terms.map(|terms| series.of(terms)))
    };
    let rows = Vec::from_iter(shown.into_iter().map(|(line, text): (Line<'a>, Option<String>)| {
        (
            line.number.into(),
            row(
                costs.remove(&line).unwrap_or_default(),
                Cell::Text(line.to_string()),
                text.map(Cell::Text).into(),
            ),
        )
    }));
    costs.retain(|_, cost| cost.sums[0] > 0.0);
    let rest = (!costs.is_empty()).then(|| {
        let sums = [0, 1].map(|column| costs.values().map(|cost| cost.sums[column]).sum());
        let terms = [0, 1].map(|column| costs.values().map(|cost| &cost.terms[column]).collect());
        row(LineCost { sums, terms }, Cell::Missing, others(costs.len(), "line"))
    });
    let table = Table {
        title: "Source".into(),
        method: Vec::from_iter(causes).join("; "),
        columns: vec![
            share_column(selection, "total"),
            share_column(selection, "self"),
            Column::text("line").shown("line"),
            Column::text("text").shown("source"),
        ],
        ..Table::default()
    };
    listing(table, rows.into_iter(), rest)
}

/// Of the instructions of a routine that have these `indices`. It has `terms` for each of its own.
fn assembly(
    selection: &Selection,
    title: String,
    (routine, terms): (&Routine, &[Terms]),
    indices: &[usize],
    series: &mut Series,
) -> Listing {
    let (spots, around) = (&routine.spots, AROUND as usize);
    let mut shown = BTreeSet::from_iter(indices.iter().filter(|_| indices.len() <= WHOLE));
    for at in costliest(
        indices.iter().map(|&index| [spots[index].share, series.peak(&terms[index])]).enumerate(),
    ) {
        if shown.len() < ROWS {
            shown.extend(&indices[at.saturating_sub(around)..indices.len().min(at + around + 1)]);
        }
    }
    let hidden = Vec::from_iter(
        indices.iter().filter(|&index| !shown.contains(index) && spots[*index].share > 0.0),
    );
    let rest = (!hidden.is_empty()).then(|| {
        let spots = || hidden.iter().map(|&&index| &spots[index]);
        let (share, runs) = (
            spots().map(|spot| spot.share).sum(),
            spots().map(|spot| spot.runs).sum::<Option<u64>>(),
        );
        let cells = vec![
            cost(share),
            runs.map(Cell::Count).into(),
            Cell::Missing,
            others(hidden.len(), "instruction"),
            Cell::Missing,
        ];
        (cells, [series.of(hidden.iter().map(|&&index| &terms[index]).collect()); 2])
    });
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
        (index as u64, (cells, [series.of(terms[index].clone()); 2]))
    };
    let table = Table {
        title,
        columns: vec![
            share_column(selection, "share"),
            Column::count("runs", Exactness::Exact).shown_if(spots[0].runs.is_some(), "runs"),
            Column::text("address").shown("address"),
            Column::text("text").shown("instruction"),
            Column::text("line").shown("line"),
        ],
        ..Table::default()
    };
    listing(table, shown.into_iter().map(row), rest)
}

/// What one measure has in the functions that cost most by it.
#[derive(Default)]
struct Costs<'a> {
    lines: BTreeMap<FunctionId, BTreeMap<Line<'a>, LineCost>>,
    /// The origins that were seen at each instruction.
    seen: HashMap<Seen, Vec<u32>>,
    whole: f64,
}

impl<'a> Costs<'a> {
    /// For so many functions by their own cost, and as many by their total.
    fn new(
        selection: &Selection<'a>,
        measure: &Measure,
        origins: &Origins<'a>,
        count: usize,
    ) -> Self {
        let (mut all, mut costs) =
            (Vec::from_iter(whole_figures(&measure.stacks)), Self::default());
        all.retain(|&(id, _)| (id as usize) < selection.catalog.functions().all().len());
        for figure in 0..2 {
            all.order_by_key(|(_, figures)| std::cmp::Reverse(figures[figure]));
            costs
                .lines
                .extend(all.iter().take(count).map(|&(id, _)| (FunctionId(id), BTreeMap::new())));
        }
        for (index, origin) in (0..).zip(&origins.all) {
            origin.for_each(selection, &mut |frames, seen| {
                costs.add(frames, index, origins.cells.sum(index) as f64);
                seen.into_iter().for_each(|seen| costs.seen.entry(seen).or_default().push(index));
            });
        }
        costs
    }

    fn add(&mut self, frames: &[Frame<'a>], origin: u32, weight: f64) {
        self.whole += weight;
        // A recursion counts once.
        let mut counted = HashSet::default();
        let has_line =
            |(_, frame): &(_, &Frame)| frame.line.number > 0 && !frame.line.file.is_empty();
        for (depth, frame) in frames.iter().enumerate().filter(has_line) {
            let is_new = |_: &_| frames.len() == 1 || counted.insert((frame.function, frame.line));
            let Some(lines) = self.lines.get_mut(&frame.function).filter(is_new) else { continue };
            let LineCost { sums, terms } = lines.entry(frame.line).or_default();
            for column in 0..=usize::from(depth == 0) {
                sums[column] += weight;
                terms[column].add(origin, 1.0);
            }
        }
    }

    fn terms_of(&self, module: u32, spot: &Spot) -> Terms {
        let mut terms = Terms::default();
        for &(offset, is_exact, part) in &spot.blamed {
            let origins = self.seen.get(&(Address { module, offset }, is_exact));
            origins.into_iter().flatten().for_each(|&origin| terms.add(origin, part));
        }
        terms
    }
}

/// Gives an explorer's measures their code.
pub(super) struct Annotator<'s, 'a> {
    pub selection: &'s Selection<'a>,
    pub sources: &'s mut dyn Sources,
    /// Each thread's row of the timeline.
    pub rows: HashMap<u32, u32>,
    pub steps: u32,
}

impl<'a> Annotator<'_, 'a> {
    /// Source and assembly.
    pub fn what_ran(
        &mut self,
        measure: &Measure,
        origins: Origins<'a>,
        traced: Option<&mut Traced<'_, 'a>>,
    ) -> Result<Code, FlowError> {
        let selection = self.selection;
        let mut costs = Costs::new(selection, measure, &origins, FUNCTIONS[0]);
        let chosen = BTreeSet::from_iter(costs.lines.keys().copied());
        let routines = match traced {
            Some(traced) => traced.hot_code(Reach::Among(&chosen))?,
            None => selection.hot_code(Reach::Among(&chosen)),
        };
        let (mut listings, mut series) = self.sources(&mut costs, origins);
        for routine in routines.iter().filter(|routine| routine.spots[0].arch != Arch::Counted) {
            let host = selection.frames.function_at(routine.address(&routine.spots[0]));
            let mut indices = BTreeMap::<_, Vec<_>>::new();
            for (index, spot) in routine.spots.iter().enumerate() {
                let frames = selection.frames.at(routine.address(spot));
                for function in ordered_set(frames.iter().map(|frame| frame.function)) {
                    indices.entry(function).or_default().push(index);
                }
            }
            let terms = Vec::from_iter(
                routine.spots.iter().map(|spot| costs.terms_of(routine.module, spot)),
            );
            for (function, indices) in indices {
                let Some(own) = listings.get_mut(&function.0) else { continue };
                if own.len() > HOSTS {
                    own[HOSTS].table.method =
                        "It is also inlined in other functions, which are not shown.".into();
                    continue;
                }
                let title = if function == host.id {
                    "Assembly".into()
                } else {
                    format!("Inlined in {}", host.name)
                };
                own.push(assembly(selection, title, (routine, &terms), &indices, &mut series));
            }
        }
        let method = match selection.weight() {
            Weight::Instructions => "Shares are of all selected instructions. Those that never ran are left out. A line's total includes what is inlined there.".into(),
            other => format!("Shares are of all selected {}. A line's total includes what it calls. Unless the hardware names the instruction, a sample is blamed on the one before it.", other.name()),
        };
        Ok(code(listings, method, series, CELLS[0]))
    }

    /// Source alone.
    pub fn other(&mut self, measure: &Measure, origins: Origins<'a>) -> Code {
        let (listings, series) =
            self.sources(&mut Costs::new(self.selection, measure, &origins, FUNCTIONS[1]), origins);
        let method = format!(
            "Shares are of all selected {}. A line's total includes what it calls.",
            measure.title
        );
        code(listings, method, series, CELLS[1])
    }

    fn sources(
        &mut self,
        costs: &mut Costs<'a>,
        origins: Origins,
    ) -> (BTreeMap<u32, Vec<Listing>>, Series) {
        let mut series = Series::new(origins, &self.rows, self.steps);
        let listing = |(FunctionId(id), lines)| {
            (id, vec![source(self.selection, (lines, costs.whole), self.sources, &mut series)])
        };
        (std::mem::take(&mut costs.lines).into_iter().map(listing).collect(), series)
    }
}

fn code(
    listings: BTreeMap<u32, Vec<Listing>>,
    mut method: String,
    series: Series,
    most: usize,
) -> Code {
    let (cells, is_thinned) = series.finish(most);
    if is_thinned {
        method += " To keep the page small, small figures were thinned, so those of a selection are estimates.";
    }
    Code { listings, method, cells }
}
