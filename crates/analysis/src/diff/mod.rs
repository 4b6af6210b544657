//! What has changed from one recording to another.

mod compare;
mod gate;
mod side;

use std::collections::BTreeSet;

use compare::{Comparison, Noise};
use coreglass_model::table::{Cell, DIFF, Report, Table};
pub use gate::{Gate, Gated};
pub use side::Side;

use crate::{EnclaveKey, FunctionKey, MemoryKey, View, WorkingSetKey};

/// The name of the row that stands for all that is selected.
pub(crate) const WHOLE: &str = "[all]";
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
    #[error("--fail-above needs whole recordings, as a part has fewer instructions, and {0}")]
    NotWhole(String),
    #[error("no function that ran in both is named {0}, so it cannot be gated")]
    NoFunction(String),
    #[error("--fail-above needs runs that ended alike, and {0}")]
    Endings(String),
    #[error(
        "{0} calls other functions, which counts cannot add to it; trace without --counts, or use --gate functions"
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
    Empty,
}

/// How to compare.
pub struct Options {
    /// What the sides were made for.
    pub view: View,
    /// How far times may differ between two runs of one program.
    pub drift: f64,
    /// What must not grow.
    pub gate: Option<Gate>,
}

/// One table for each figure that the two have in common.
pub fn compare(sides: [&Side; 2], options: &Options) -> Result<Report, Mismatch> {
    let [before, after] = sides;
    if before.code.weight != after.code.weight {
        let [one, other] = sides.map(|side| side.code.weight.name().to_owned());
        return Err(Mismatch::Weights(one, other));
    }
    let is_unmatchable = matches!(
        options.view,
        View::Memory(MemoryKey::Page | MemoryKey::Sample)
            | View::WorkingSet(WorkingSetKey::Interval)
            | View::Enclave(EnclaveKey::Scatter | EnclaveKey::Histogram)
    );
    if is_unmatchable {
        return Err(Mismatch::Unmatchable);
    }
    let noise = Noise { drift: options.drift };
    let of = |tables: [&[Table]; 2]| {
        let pairs = tables[0]
            .iter()
            .filter_map(|one| Some([one, tables[1].iter().find(|it| it.view == one.view)?]));
        Vec::from_iter(pairs.flat_map(|pair| Comparison::all(sides, pair, noise)))
    };
    let (mut comparisons, totals) =
        (of(sides.map(|it| &it.tables[..])), of(sides.map(|it| &it.totals[..])));
    let mut facts = Vec::from_iter(totals.iter().filter_map(Comparison::sentence)).join("; ");
    if options.view == View::Summary {
        comparisons.iter_mut().for_each(|it| it.keep_changes(TOP_CHANGES));
        comparisons.retain(|it| !it.rows.is_empty());
        if comparisons.is_empty() {
            facts += "; no row has changed";
        }
        comparisons.extend(totals);
    }
    if comparisons.is_empty() {
        return Err(Mismatch::NoFigures);
    }
    let verdict = options.gate.as_ref().map(|gate| gate.failures(sides)).transpose()?;
    let is_exact = comparisons.iter().all(Comparison::is_exact);
    let methods = sides.map(|side| side.heading.method.as_str());
    let method =
        if methods[0] == methods[1] { methods[0].into() } else { methods.join(", against ") };
    Ok(Report {
        view: DIFF,
        target: format!("{} against {}", after.name, before.name),
        facts: if verdict.as_ref().is_some_and(Vec::is_empty) {
            facts + "; the gate passes"
        } else {
            facts
        },
        method: if is_exact { method } else { format!("{method}; {}", noise.method()) },
        warnings: warnings(sides, options.view),
        failures: verdict.unwrap_or_default(),
        totals: after.heading.totals.clone(),
        tables: comparisons.iter().map(Comparison::table).collect(),
    })
}

/// How each ended, if they did not end alike.
fn endings(sides: [&Side; 2]) -> Option<String> {
    let [one, other] = sides.map(|side| format!("{} ended {}", side.name, side.ending));
    (sides[0].ending != sides[1].ending).then(|| format!("{one}, but {other}"))
}

fn warnings(sides @ [before, after]: [&Side; 2], view: View) -> Vec<String> {
    let features = sides.map(|side| BTreeSet::from_iter(side.features.iter().map(String::as_str)));
    let only = |own: usize| {
        let names = Vec::from_iter(features[own].difference(&features[1 - own]).copied());
        (!names.is_empty())
            .then(|| format!("only that of {} has {}", sides[own].name, names.join(", ")))
    };
    let differences = Vec::from_iter((0..2).filter_map(only));
    let mut warnings = Vec::new();
    if !differences.is_empty() && features.iter().all(|all| !all.is_empty()) {
        warnings.push(format!(
            "the two CPUs' features differ, so libraries may have picked other code: {}",
            differences.join("; ")
        ));
    }
    warnings.extend(endings(sides));
    if matches!(view, View::Functions(FunctionKey::Line) | View::Memory(MemoryKey::Line))
        && before.build_ids != after.build_ids
    {
        warnings.push("the builds differ, and rows are matched by line number, so a line that has moved shows as two changes".into());
    }
    for (side, other) in [(before, after), (after, before)] {
        for warning in &side.heading.warnings {
            let is_common = other.heading.warnings.contains(warning);
            let warning =
                if is_common { warning.clone() } else { format!("{}: {warning}", side.name) };
            warnings.extend((!warnings.contains(&warning)).then_some(warning));
        }
    }
    warnings
}

/// `after` less `before`, as a signed part of `before`.
fn relative(before: f64, after: f64) -> Cell {
    let share = Cell::Share(((after - before) / before).abs());
    (before > 0.0).then(|| Cell::Change(after < before, share.into())).into()
}
