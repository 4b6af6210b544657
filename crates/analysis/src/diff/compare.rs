//! Matches the rows of two tables, and tells change from noise.

use std::collections::BTreeMap;

use coreglass_model::stacks::Weight;
use coreglass_model::table::{Cell, Column, TOTAL, Table};
use coreglass_model::units::percent;

use super::side::{Basis, Side};
use super::{WHOLE, relative};

/// The chance that a table of rows with no change shows any.
const FALSE_ALARMS: f64 = 0.01;

/// Any run has some waits that another lacks.
const JITTER_NS: f64 = 2e6;
/// Which lines meet in a cache depends on where the kernel has put things.
const JITTER_MISSES: f64 = 1000.0;

/// How a figure is known.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Sort {
    Exact,
    /// By a clock or by looking, so that it drifts from run to run. A guest's clock does not.
    Measured,
    /// As a share of all samples of code.
    Share,
    /// As a number of samples of data.
    Samples,
}

/// By view: each figure's column, with `=` if it is exact, `%` if a share, and `#` if samples. Where
/// there are alternatives, the first that both sides have is taken.
const FIGURES: [(&str, &str); 15] = [
    (TOTAL, "=instructions|%share duration_ns"),
    ("functions", "=instructions|%self_share =calls"),
    ("vector", "=vector_share"),
    ("callers", "=instructions|%share"),
    ("mix", "=instructions|%time_share"),
    ("calls", "=total_instructions =calls =p99_instructions p99_ns"),
    ("last-calls", "=instructions"),
    ("off-cpu", "blocked_ns preempted_ns"),
    (
        "memory",
        "=accesses|#samples|latency_cycles l1_misses last_level_misses read_bytes written_bytes",
    ),
    ("sharing", "#samples"),
    ("working-set", "pages"),
    (
        "enclave",
        "total_ns|blocked_ns|duration_ns =calls|=waits|=count =ecalls =ocalls p99_ns page_ins",
    ),
    ("advice", "saving_ns"),
    ("tasks", "total_ns max_ns =stack_bytes"),
    ("interrupts", "total_ns =runs max_ns"),
];

/// The columns that say what a row is about. Ids and modules differ from run to run.
const IDENTITY: [&str; 6] = ["name", "function", "object", "level", "caller", "rule"];

#[derive(Clone, Copy)]
pub(super) struct Noise {
    pub drift: f64,
}

impl Noise {
    pub fn method(self) -> String {
        format!(
            "noise is what sampling would cause in 1 table of 100, and {} for drift between runs",
            percent(self.drift)
        )
    }
}

pub(super) struct Row {
    name: String,
    values: [f64; 2],
    noise: f64,
}

impl Row {
    fn size(&self) -> f64 {
        (self.values[1] - self.values[0]).abs()
    }

    fn has_changed(&self) -> bool {
        self.size() > self.noise
    }
}

/// One figure of one view.
pub(super) struct Comparison {
    view: &'static str,
    title: String,
    /// Its name for programs, and for people.
    figure: (&'static str, String),
    is_exact: bool,
    unit: fn(f64) -> Cell,
    pub rows: Vec<Row>,
}

/// Whether a name is an address in a module, and that was not the same file in both runs.
fn is_unstable(sides: [&Side; 2], name: &str) -> bool {
    let is_same = |module| {
        sides[0].build_ids.iter().any(|it| it.0 == module && sides[1].build_ids.contains(it))
    };
    name.rsplit_once("+0x").is_some_and(|(module, _)| !is_same(module))
}

fn name_of(sides: [&Side; 2], table: &Table, row: &[Cell]) -> String {
    let has_addresses = ["functions", "vector", "callers", "calls"].contains(&table.view);
    let part = |key| match table.cell(row, key) {
        // An allocation's line moves with every edit above it.
        Cell::Text(text) if text.starts_with("heap: ") => Some(match text.rsplit_once(':') {
            Some((site, line)) if line.trim_end_matches(')').parse::<u32>().is_ok() => {
                format!("{site})")
            }
            _ => text.clone(),
        }),
        Cell::Text(text) if text.starts_with("anonymous ") => {
            Some(text.split(" at ").next()?.into())
        }
        Cell::Text(text) if has_addresses && is_unstable(sides, text) => Some("[unnamed]".into()),
        Cell::Text(text) => Some(text.clone()),
        stack @ Cell::Stack(_) => Some(stack.to_string()),
        _ => None,
    };
    Vec::from_iter(IDENTITY.into_iter().filter_map(part)).join(", ")
}

/// A column's values by name. Rows of one name add up, unless they are extremes or rates.
pub(super) fn by_name(sides: [&Side; 2], table: &Table, key: &str) -> BTreeMap<String, f64> {
    let adds_up = !["p99", "max", "stack", "vector"].iter().any(|start| key.starts_with(start));
    let mut values = BTreeMap::new();
    for (row, value) in
        table.rows.iter().filter_map(|row| Some((row, table.cell(row, key).number()?)))
    {
        let sum: &mut f64 = values.entry(name_of(sides, table, row)).or_default();
        *sum = if adds_up { *sum + value } else { sum.max(value) };
    }
    values
}

impl Comparison {
    pub fn all(sides: [&Side; 2], tables: [&Table; 2], noise: Noise) -> Vec<Self> {
        let figures = FIGURES.iter().filter(|(view, _)| *view == tables[0].view);
        let first = |choices: &'static str| {
            choices.split('|').find_map(|it| Self::of(sides, tables, it, noise))
        };
        figures.flat_map(|(_, all)| all.split(' ')).filter_map(first).collect()
    }

    fn of(
        sides: [&Side; 2],
        tables: [&Table; 2],
        figure: &'static str,
        noise: Noise,
    ) -> Option<Self> {
        let is_virtual = sides.iter().all(|side| side.has_virtual_time);
        let (sort, key) = match figure.split_at(1) {
            ("=", key) => (Sort::Exact, key),
            ("%", key) => (Sort::Share, key),
            ("#", key) => (Sort::Samples, key),
            _ => (if is_virtual { Sort::Exact } else { Sort::Measured }, figure),
        };
        let values = tables.map(|table| by_name(sides, table, key));
        let bases: [&Basis; 2] =
            sides.map(|it| if sort == Sort::Samples { &it.data } else { &it.code });
        let is_sampled = matches!(sort, Sort::Share | Sort::Samples);
        let has_it = |at: usize| {
            !values[at].is_empty()
                || tables[at].rows.is_empty() && tables[at].position(key).is_some()
        };
        if !(0..2).all(has_it) || is_sampled && bases[0].weight != bases[1].weight {
            return None;
        }
        let names = std::collections::BTreeSet::from_iter(values.iter().flat_map(BTreeMap::keys));
        // A bound on the normal distribution's tail, shared out among the rows.
        let deviations = (2.0 * (names.len() as f64 / FALSE_ALARMS).ln()).sqrt();
        let row = |name: &String| {
            let found = [0, 1].map(|at| values[at].get(name).copied());
            let (mut values, mut variance) = (found.map(|it| it.unwrap_or(0.0)), 0.0);
            for (value, basis) in values.iter_mut().zip(bases).filter(|_| is_sampled) {
                let samples = if sort == Sort::Share { *value * basis.samples } else { *value };
                let weight = basis.sum / basis.samples.max(1.0);
                *value = samples * weight;
                variance += samples.max(1.0) * weight * weight;
            }
            let drift =
                if sort == Sort::Exact { 0.0 } else { noise.drift * values[0].min(values[1]) };
            let jitter = match tables[0].view {
                "off-cpu" => JITTER_NS + noise.drift * sides[0].heading.totals.duration_ns as f64,
                _ if key.ends_with("misses") => JITTER_MISSES,
                TOTAL if sort == Sort::Measured => JITTER_NS,
                _ => 0.0,
            };
            let is_known = key != "vector_share" || found.iter().all(Option::is_some);
            is_known.then(|| Row {
                name: name.clone(),
                values,
                noise: deviations * f64::sqrt(variance) + drift + jitter,
            })
        };
        let mut rows = Vec::from_iter(names.iter().copied().filter_map(row));
        rows.sort_by(|a, b| {
            b.has_changed().cmp(&a.has_changed()).then(b.size().total_cmp(&a.size()))
        });
        let figure = match &bases[0].weight {
            Weight::Nanoseconds if is_sampled => ("cpu_ns", "CPU time".into()),
            other if is_sampled => ("events", other.name().into()),
            _ => (
                key,
                key.replace("_ns", " time").replace('_', " ").replace("duration time", "duration"),
            ),
        };
        let unit: fn(f64) -> Cell = match figure.0.rsplit('_').next() {
            Some("ns") => |it| Cell::Nanoseconds(it.round() as u64),
            Some("bytes") => |it| Cell::Bytes(it as u64),
            Some("share") => Cell::Share,
            _ => |it| Cell::Count(it.round() as u64),
        };
        let title = tables[0].title.trim_end_matches(": none").into();
        Some(Self {
            view: tables[0].view,
            title,
            figure,
            is_exact: sort == Sort::Exact,
            unit,
            rows,
        })
    }

    pub fn is_exact(&self) -> bool {
        self.is_exact
    }

    pub fn keep_changes(&mut self, most: usize) {
        self.rows.retain(Row::has_changed);
        self.rows.truncate(most);
    }

    fn verdict(&self, row: &Row) -> &'static str {
        match row.values[1] > row.values[0] {
            _ if row.size() == 0.0 => "same",
            _ if !row.has_changed() => "noise",
            true => "more",
            false => "less",
        }
    }

    /// Of the whole.
    pub fn sentence(&self) -> Option<String> {
        let row @ Row { values, .. } = self.rows.iter().find(|row| row.name == WHOLE)?;
        let ([before, after], change) = (values.map(self.unit), relative(values[0], values[1]));
        Some(match self.verdict(row) {
            "same" => format!("{}: {before} in both", self.figure.1),
            "noise" => {
                format!("{}: from {before} to {after} ({change}, within noise)", self.figure.1)
            }
            _ => format!("{}: from {before} to {after} ({change})", self.figure.1),
        })
    }

    pub fn table(&self) -> Table {
        let row = |row @ &Row { values: [before, after], noise, .. }: &Row| {
            vec![
                self.view.into(),
                self.figure.0.into(),
                row.name.as_str().into(),
                (self.unit)(before),
                (self.unit)(after),
                Cell::Change(after < before, (self.unit)(row.size()).into()),
                relative(before, after),
                (self.unit)(noise),
                self.verdict(row).into(),
            ]
        };
        let unless_exact = |key| Column { key, heading: (!self.is_exact).then_some(key) };
        Table {
            view: self.view,
            title: self.title.clone(),
            method: String::new(),
            unit: self.figure.1.clone(),
            columns: vec![
                Column::detail("view"),
                Column::detail("figure"),
                Column::shown("name", "name"),
                Column::shown("before", "before"),
                Column::shown("after", "after"),
                Column::shown("change", "change"),
                Column { key: "change_share", heading: (self.view != "vector").then_some("by") },
                unless_exact("noise"),
                unless_exact("verdict"),
            ],
            rows: self.rows.iter().map(row).collect(),
        }
    }
}
