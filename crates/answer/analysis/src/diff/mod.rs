//! What has changed from one recording to another.

mod closures;
mod compare;
mod gate;
mod page;
mod pairing;
mod side;

use compare::{Comparison, Noise};
use coreglass_model::caveat::{self, Caveat};
use coreglass_model::order::{Order, ordered_set};
use coreglass_model::table::{Cell, DIFF, Report, Table};
pub use gate::{Gate, Gated};
pub use page::page;
use pairing::Pairing;
pub use side::{Side, TraceCosts};

const TOP_CHANGES: usize = 6;

/// Why two recordings cannot be compared in the way that was asked for.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)] // The messages say what each is.
pub enum Mismatch {
    #[error("one measures {0} and the other {1}; record both in the same way")]
    Weights(String, String),
    #[error("they have no figure in common for this view; record both in the same way")]
    NoFigures,
    #[error("--fail-above needs exact counts, and these are samples; use coreglass trace --counts")]
    NotExact,
    #[error("--fail-above needs whole recordings, as a part has fewer instructions")]
    NotWhole(#[source] Caveat),
    #[error("no function that ran in both is named {0}, so it cannot be gated")]
    NoFunction(String),
    #[error("--fail-above needs runs that were traced with the same --cpu and --within")]
    Setups,
    #[error("--fail-above needs runs that ended alike")]
    Endings(#[source] Caveat),
    #[error("--fail-above needs runs that ended alike, and one trace ends in {} but the other in {}", .0[0], .0[1])]
    LastFunctions([String; 2]),
    #[error("--fail-above needs runs that finished, and in {recording} {} was killed by signal {signal}; let it exit by itself", .process.as_deref().unwrap_or("the command"))]
    Killed { recording: String, process: Option<String>, signal: i32 },
    #[error(
        "the work outside {0} has risen, and with no debug information that may be where {0} is inlined; build both with -g"
    )]
    MaybeInlined(String),
    #[error("--fail-above needs to know which work is within its filter")]
    StacksDoubtful(#[source] Caveat),
    #[error(
        "--fail-above cannot go with --from or --until, as slower code does less in the same time"
    )]
    Window,
    #[error(
        "--fail-above cannot go with the thread id {0}, as ids differ from run to run; give the thread's name"
    )]
    ThreadId(String),
    #[error(
        "{0} is inlined in places, and its work there would be missed; build both with -g, and leave out --no-inline"
    )]
    HiddenInlining(String),
    #[error(
        "{0} calls other functions, which counts cannot add to it; trace with --within {0} and leave out --function, trace without --counts, or use --gate functions"
    )]
    NoStacks(String),
    #[error(
        "the vector share of {0} is within the limit in both, so the gate could never fail; name the function that holds the loop"
    )]
    NoVectors(String),
    #[error(
        "rows by that key are addresses or moments, which differ from run to run; choose another --by"
    )]
    Unmatchable,
    #[error("nothing ran that the filters let through, so there is nothing to gate")]
    Empty(#[source] Option<Caveat>),
}

/// How to compare.
pub struct Options {
    /// The sides have the tables of many views, of which only the largest changes are wanted.
    pub is_summary: bool,
    /// Their rows are lines of source code.
    pub is_by_line: bool,
    /// How far times may differ between two runs of one program.
    pub drift: f64,
    /// What must not grow.
    pub gate: Option<Gate>,
}

/// One table for each figure that the two sides have in common. Each has at least one run. Of several, the
/// middle one by its total is shown, and the others tell how much of a difference is only their spread.
pub fn compare(runs: [&[Side]; 2], options: &Options) -> Result<Report, Mismatch> {
    let sides @ [before, after] = runs.map(middle);
    if let Some(other) = runs.into_iter().flatten().find(|other| other.weight != before.weight) {
        let [one, other] = [before, other].map(|side| side.weight.name().to_owned());
        return Err(Mismatch::Weights(one, other));
    }
    if !before.tables.is_empty() && !before.tables.iter().any(is_matchable) {
        return Err(Mismatch::Unmatchable);
    }
    let noise = Noise { drift: options.drift, duration_ns: before.heading.totals.duration_ns };
    let [mut comparisons, mut totals] = compare_two(sides, noise);
    for (middle, runs) in sides.into_iter().zip(runs) {
        for other in runs.iter().filter(|&other| !std::ptr::eq(other, middle)) {
            for rerun in compare_two([middle, other], noise).iter().flatten() {
                comparisons
                    .iter_mut()
                    .chain(&mut totals)
                    .for_each(|comparison| comparison.widen(rerun));
            }
        }
    }
    let mut facts = Vec::from_iter(totals.iter().filter_map(Comparison::sentence)).join("; ");
    if options.is_summary {
        comparisons.iter_mut().for_each(|comparison| comparison.keep_real(TOP_CHANGES));
        comparisons.retain(|comparison| !comparison.changes.is_empty());
        if comparisons.is_empty() {
            facts += "; no row has changed";
        }
        comparisons.extend(totals);
    }
    if comparisons.is_empty() {
        return Err(Mismatch::NoFigures);
    }
    let verdict =
        options.gate.as_ref().map(|gate| gate.failures_beyond_spread(sides, runs)).transpose()?;
    let is_exact = comparisons.iter().all(Comparison::is_exact);
    let methods = sides.map(|side| side.heading.method.as_str());
    let method =
        if methods[0] == methods[1] { methods[0].into() } else { methods.join(", against ") };
    let method = if is_exact { method } else { format!("{method}; {}", noise.method()) };
    Ok(Report {
        view: DIFF,
        target: format!("{} against {}", after.name, before.name),
        facts: if verdict.as_ref().is_some_and(Vec::is_empty) {
            facts + "; the gate passes"
        } else {
            facts
        },
        method: match runs.map(<[Side]>::len) {
            [1, 1] => method,
            [one, other] => format!(
                "{method}; the middle ones of {one} and {other} runs, whose spread counts as noise"
            ),
        },
        caveats: caveats(sides, options.is_by_line),
        failures: verdict.unwrap_or_default(),
        totals: after.heading.totals.clone(),
        tables: comparisons.iter().map(Comparison::table).collect(),
    })
}

fn middle(runs: &[Side]) -> &Side {
    let mut all = Vec::from_iter(runs);
    all.order_by_key(|side| (side.heading.totals.instructions, side.heading.totals.samples));
    all[(all.len() - 1) / 2]
}

/// Those of the tables, and those of the totals.
fn compare_two(sides: [&Side; 2], noise: Noise) -> [Vec<Comparison>; 2] {
    let pairing = Pairing::of(sides);
    let of = |tables: [&[Table]; 2]| {
        let pairs = tables[0]
            .iter()
            .filter_map(|one| Some([one, tables[1].iter().find(|other| other.view == one.view)?]));
        Vec::from_iter(pairs.flat_map(|pair| Comparison::all(pair, &pairing, noise)))
    };
    [of(sides.map(|side| &side.tables[..])), of(sides.map(|side| &side.totals[..]))]
}

fn is_matchable(table: &Table) -> bool {
    table.columns.iter().any(|column| column.figure.is_some())
        && table.rows.iter().all(|row| !row.key.is_empty())
}

impl Side {
    fn own(&self, caveat: Caveat) -> Caveat {
        Caveat::In { recording: self.name.clone(), caveat: caveat.into() }
    }
}

fn different_endings(sides: [&Side; 2]) -> Option<Caveat> {
    let endings = sides.map(|side| (side.name.clone(), side.endings.clone()));
    (sides[0].endings != sides[1].endings).then_some(Caveat::EndedDifferently { endings })
}

fn caveats(sides @ [before, after]: [&Side; 2], is_by_line: bool) -> Vec<Caveat> {
    let features = sides.map(|side| ordered_set(&side.features));
    let only = |own: usize| {
        let names = Vec::from_iter(features[own].difference(&features[1 - own]).copied().cloned());
        (!names.is_empty()).then(|| (sides[own].name.clone(), names))
    };
    let (only, mut caveats) = (Vec::from_iter((0..2).filter_map(only)), Vec::new());
    if !only.is_empty() && features.iter().all(|all| !all.is_empty()) {
        caveats.push(Caveat::FeaturesDiffer { only });
    }
    caveats.extend(different_endings(sides));
    if is_by_line && before.builds != after.builds {
        caveats.push(Caveat::LinesByNumber);
    }
    for (side, other) in [(before, after), (after, before)] {
        let one = |caveat: &Caveat| match other.heading.caveats.contains(caveat) {
            true => caveat.clone(),
            false => side.own(caveat.clone()),
        };
        caveat::merge(&mut caveats, side.heading.caveats.iter().map(one));
    }
    caveats
}

/// `after` less `before`, as a signed part of `before`.
fn relative(before: f64, after: f64) -> Cell {
    let share = Cell::Share(((after - before) / before).abs());
    (before > 0.0).then(|| Cell::Change(after < before, share.into())).into()
}
