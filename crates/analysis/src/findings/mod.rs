//! What stands out in a recording. Findings on data, enclaves and guests are beside their views.

pub(crate) mod code;
pub(crate) mod system;

use coreglass_model::table::{Cell, Column, FINDING, Table};

/// Fewer samples than this support no finding.
pub(crate) const MIN_SAMPLES: u64 = 50;
/// A share from which something is worth pointing out.
pub(crate) const NOTABLE: f64 = 0.3;

#[derive(Clone)]
pub(crate) struct Finding {
    /// Its name for programs, which never changes.
    pub rule: &'static str,
    /// What was found, with the figures that show it.
    pub claim: String,
    /// Where in the program.
    pub source: Option<String>,
    /// What to do next.
    pub action: String,
}

/// Contention on a line explains why its loads, stores and atomic operations are slow.
pub(crate) fn joined(mut all: Vec<Finding>) -> Vec<Finding> {
    let contended = all.iter().filter(|it| it.rule.ends_with("-sharing"));
    let contended = Vec::from_iter(contended.map(|it| it.source.clone()));
    all.retain(|it| {
        !["waits-on-object", "atomic"].contains(&it.rule) || !contended.contains(&it.source)
    });
    all
}

pub(crate) fn table(findings: impl IntoIterator<Item = Finding>) -> Table {
    let row = |Finding { rule, claim, source, action }| {
        vec![Cell::Text(claim), rule.into(), source.map(Cell::Text).into(), Cell::Text(action)]
    };
    let details = ["rule", "source", "action"].map(Column::detail);
    Table {
        view: FINDING,
        title: "Findings".into(),
        columns: [Column::shown("name", "")].into_iter().chain(details).collect(),
        rows: findings.into_iter().map(row).collect(),
        ..Table::default()
    }
}

/// The key whose weights add up to most; of equals, the greatest.
pub(crate) fn heaviest<K: Ord>(weights: impl IntoIterator<Item = (K, f64)>) -> Option<K> {
    let mut sums = std::collections::BTreeMap::new();
    weights.into_iter().for_each(|(key, weight)| *sums.entry(key).or_insert(0.0) += weight);
    sums.into_iter().max_by(|(_, a), (_, b)| f64::total_cmp(a, b)).map(|(key, _)| key)
}
