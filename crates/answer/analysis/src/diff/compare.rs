//! Matches the rows of two tables by their keys, and tells change from noise.

use std::collections::BTreeMap;

use coreglass_model::order::{Order, ordered_set};
use coreglass_model::stacks::Weight;
use coreglass_model::table::{
    Cell, Column, Exactness, Figure, Jitter, KeyPart, Pooling, Row, Table, Unit,
};
use coreglass_model::units::percent;

use super::pairing::Pairing;
use super::relative;

/// The chance that a table of rows with no change shows any.
const FALSE_ALARMS: f64 = 0.01;
/// See [`Jitter`].
const JITTER_NS: f64 = 2e6;
const JITTER_MISSES: f64 = 1000.0;

#[derive(Clone, Copy)]
pub(super) struct Noise {
    pub drift: f64,
    /// The length of the first run.
    pub duration_ns: u64,
}

impl Noise {
    pub fn method(self) -> String {
        format!(
            "noise is what sampling would cause in 1 table of 100, and {} for drift between runs",
            percent(self.drift)
        )
    }

    fn jitter(self, jitter: Jitter) -> f64 {
        match jitter {
            Jitter::None => 0.0,
            Jitter::Start => JITTER_NS,
            Jitter::Waits => JITTER_NS + self.drift * self.duration_ns as f64,
            Jitter::Placement => JITTER_MISSES,
        }
    }
}

pub(super) struct Change {
    is_whole: bool,
    /// As the two runs share it.
    key: Vec<KeyPart>,
    name: String,
    module: Option<String>,
    values: [f64; 2],
    noise: f64,
}

impl Change {
    fn size(&self) -> f64 {
        (self.values[1] - self.values[0]).abs()
    }

    fn is_real(&self) -> bool {
        self.size() > self.noise
    }

    fn verdict(&self) -> &'static str {
        match self.values[1] > self.values[0] {
            _ if self.size() == 0.0 => "same",
            _ if !self.is_real() => "noise",
            true => "more",
            false => "less",
        }
    }
}

/// One figure of one view.
pub(super) struct Comparison {
    view: &'static str,
    title: String,
    /// The figure's name for programs, and for people.
    key: &'static str,
    words: String,
    unit: Unit,
    exactness: Exactness,
    pub changes: Vec<Change>,
}

/// A column's values by shared key.
fn values(
    table: &Table,
    side: usize,
    column: &Column,
    pairing: &Pairing,
) -> BTreeMap<Vec<KeyPart>, f64> {
    let mut values = BTreeMap::new();
    for (row, value) in
        table.rows.iter().filter_map(|row| Some((row, table.cell(row, column.key).number()?)))
    {
        let pooled: &mut f64 = values.entry(pairing.shared(side, &row.key)).or_default();
        *pooled = match column.figure.map(|figure| figure.pooling) {
            Some(Pooling::Sum) => *pooled + value,
            _ => pooled.max(value),
        };
    }
    values
}

impl Comparison {
    /// One for each figure that both tables have.
    pub fn all(tables: [&Table; 2], pairing: &Pairing, noise: Noise) -> Vec<Self> {
        let mut figures = Vec::from_iter(tables[0].columns.iter().filter_map(|column| {
            let other = tables[1].columns[tables[1].position(column.key)?];
            Some((
                column.figure.filter(|_| other.figure.is_some())?,
                Column { exactness: column.exactness.max(other.exactness), ..*column },
            ))
        }));
        figures.order_by_key(|(figure, _)| figure.rank);
        figures
            .into_iter()
            .filter_map(|(figure, column)| Self::of(tables, figure, &column, pairing, noise))
            .collect()
    }

    /// A sampled share is compared as the weight that it stands for.
    fn of(
        tables: [&Table; 2],
        figure: Figure,
        column: &Column,
        pairing: &Pairing,
        noise: Noise,
    ) -> Option<Self> {
        let exactness = column.exactness?;
        let values = [0, 1].map(|side| values(tables[side], side, column, pairing));
        let samplings = match tables
            .map(|table| table.sampling.as_ref().filter(|_| exactness == Exactness::Sampled))
        {
            [Some(one), Some(other)] if one.weight == other.weight => Some([one, other]),
            [None, None] => None,
            _ => return None,
        };
        if (0..2).any(|side| values[side].is_empty() && !tables[side].rows.is_empty()) {
            return None;
        }
        let keys = ordered_set(values.iter().flat_map(BTreeMap::keys));
        // A bound on the normal distribution's tail, shared out among the rows.
        let deviations = (2.0 * (keys.len() as f64 / FALSE_ALARMS).ln()).sqrt();
        let change = |key: &Vec<KeyPart>| {
            let found = [0, 1].map(|side| values[side].get(key).copied());
            let (mut values, mut variance) = (found.map(|value| value.unwrap_or(0.0)), 0.0);
            for (value, sampling) in values.iter_mut().zip(samplings.into_iter().flatten()) {
                let weight = sampling.total / (sampling.samples as f64).max(1.0);
                variance += (*value * sampling.samples as f64).max(1.0) * weight * weight;
                *value *= sampling.total;
            }
            let noise = match exactness {
                Exactness::Exact => 0.0,
                _ => {
                    deviations * f64::sqrt(variance)
                        + noise.drift * values[0].min(values[1])
                        + noise.jitter(figure.jitter)
                }
            };
            let (name, module) = pairing.name(key);
            (figure.pooling != Pooling::Rate || found.iter().all(Option::is_some)).then(|| Change {
                is_whole: *key == [KeyPart::Whole],
                key: key.clone(),
                name,
                module: module.map(Into::into),
                values,
                noise,
            })
        };
        let changes = Vec::from_iter(keys.iter().copied().filter_map(change));
        let (key, words, unit) = match samplings.map(|[first, _]| &first.weight) {
            Some(weight @ Weight::Nanoseconds) => ("cpu_ns", weight.name(), Unit::Nanoseconds),
            Some(weight) => ("events", weight.name(), Unit::Count),
            None => (column.key, figure.words, column.unit),
        };
        let mut comparison = Self {
            view: tables[0].view,
            title: tables[0].title.clone(),
            key,
            words: words.into(),
            unit,
            exactness,
            changes,
        };
        comparison.sort();
        Some(comparison)
    }

    pub fn is_exact(&self) -> bool {
        self.exactness == Exactness::Exact
    }

    /// Takes a row to be as noisy as it differs in `rerun`, which compares two runs of one side.
    pub fn widen(&mut self, rerun: &Self) {
        if (self.view, self.key) != (rerun.view, rerun.key) {
            return;
        }
        let spreads = BTreeMap::from_iter(
            rerun.changes.iter().map(|change| ((&change.name, &change.module), change.size())),
        );
        for change in &mut self.changes {
            // The one run is the middle one, and others may lie as far on its other side.
            let spread =
                spreads.get(&(&change.name, &change.module)).map_or(0.0, |size| 2.0 * size);
            change.noise = change.noise.max(spread);
        }
        self.sort();
    }

    fn sort(&mut self) {
        self.changes.order_by(|a, b| {
            b.is_real()
                .cmp(&a.is_real())
                .then(b.size().total_cmp(&a.size()))
                .then(a.name.cmp(&b.name))
        });
    }

    pub fn keep_real(&mut self, most: usize) {
        self.changes.retain(Change::is_real);
        self.changes.truncate(most);
    }

    /// Of the whole.
    pub fn sentence(&self) -> Option<String> {
        let change @ Change { values, .. } = self.changes.iter().find(|change| change.is_whole)?;
        let ([before, after], by) =
            (values.map(|value| self.unit.cell(value)), relative(values[0], values[1]));
        Some(match change.is_real() {
            _ if change.size() == 0.0 => format!("{}: {before} in both", self.words),
            false => format!("{}: from {before} to {after} ({by}, within noise)", self.words),
            true => format!("{}: from {before} to {after} ({by})", self.words),
        })
    }

    pub fn table(&self) -> Table {
        let row = |change @ &Change { values: [before, after], noise, .. }: &Change| {
            Row::keyed(
                change.key.clone(),
                vec![
                    self.view.into(),
                    self.key.into(),
                    change.name.as_str().into(),
                    self.unit.cell(before),
                    self.unit.cell(after),
                    Cell::Change(after < before, self.unit.cell(change.size()).into()),
                    relative(before, after),
                    self.unit.cell(noise),
                    change.verdict().into(),
                    change.module.as_deref().into(),
                ],
            )
        };
        let amount = |key| Column::of(key, self.unit).known(self.exactness);
        let has_namesakes =
            ordered_set(self.changes.iter().map(|change| &change.name)).len() < self.changes.len();
        Table {
            view: self.view,
            title: self.title.clone(),
            unit: self.words.clone(),
            columns: vec![
                Column::text("view"),
                Column::text("figure"),
                Column::text("name").shown("name"),
                amount("before").shown("before"),
                amount("after").shown("after"),
                amount("change").shown("change"),
                Column::share("change_share", self.exactness)
                    .shown_if(self.unit != Unit::Share, "by"),
                amount("noise").shown_if(!self.is_exact(), "noise"),
                Column::text("verdict").shown_if(!self.is_exact(), "verdict"),
                Column::text("module").shown_if(has_namesakes, "module"),
            ],
            rows: self.changes.iter().map(row).collect(),
            ..Table::default()
        }
    }
}
