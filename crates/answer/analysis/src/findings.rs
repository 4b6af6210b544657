//! What stands out in a recording.

use coreglass_model::stacks::{Frame, FunctionId};
use coreglass_model::table::{Cell, Column, FINDING, Row, Table, Unit};

/// Fewer samples than this support no finding.
pub(crate) const MIN_SAMPLES: u64 = 50;
/// A share from which something is worth pointing out.
pub const NOTABLE: f64 = 0.3;

/// What a finding is of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)] // The manual describes each, under its name.
pub enum Rule {
    ScalarLoop,
    Divide,
    Atomic,
    MispredictedBranch,
    WaitsOnObject,
    FalseSharing,
    TrueSharing,
    RemotePages,
    EnclaveCrossings,
    StarvedTask,
    MissedDeadline,
    StackLimit,
    Masked,
    PriorityInversion,
    Deadlock,
    ContendedLock,
    HeapGrowth,
    HeapChurn,
    Kernel,
    UnsampledKernel,
    Blocked,
    Preempted,
    Ending,
}

impl Rule {
    /// Its name for programs, which never changes.
    fn name(self) -> &'static str {
        match self {
            Self::ScalarLoop => "scalar-loop",
            Self::Divide => "divide",
            Self::Atomic => "atomic",
            Self::MispredictedBranch => "mispredicted-branch",
            Self::WaitsOnObject => "waits-on-object",
            Self::FalseSharing => "false-sharing",
            Self::TrueSharing => "true-sharing",
            Self::RemotePages => "remote-pages",
            Self::EnclaveCrossings => "enclave-crossings",
            Self::StarvedTask => "starved-task",
            Self::MissedDeadline => "missed-deadline",
            Self::StackLimit => "stack-limit",
            Self::Masked => "masked",
            Self::PriorityInversion => "priority-inversion",
            Self::Deadlock => "deadlock",
            Self::ContendedLock => "contended-lock",
            Self::HeapGrowth => "heap-growth",
            Self::HeapChurn => "heap-churn",
            Self::Kernel => "kernel",
            Self::UnsampledKernel => "unsampled-kernel",
            Self::Blocked => "blocked",
            Self::Preempted => "preempted",
            Self::Ending => "ending",
        }
    }
}

/// Where in the program.
#[derive(Clone)]
pub struct Place {
    /// A function and a line's number, if it is in code.
    line: Option<(FunctionId, u32)>,
    text: String,
}

impl Place {
    /// A place that is not in code.
    pub fn words(text: String) -> Self {
        Self { line: None, text }
    }
}

impl From<&Frame<'_>> for Place {
    fn from(frame: &Frame) -> Self {
        Self { line: Some((frame.function, frame.line.number)), text: frame.source() }
    }
}

/// Something that stands out.
#[derive(Clone)]
pub struct Finding {
    /// What it is of.
    pub rule: Rule,
    /// What was found, with the figures that show it.
    pub claim: String,
    /// Where.
    pub source: Option<Place>,
    /// What to do next.
    pub action: String,
}

/// Contention on a line explains why its loads, stores and atomic operations are slow.
pub fn joined(mut all: Vec<Finding>) -> Vec<Finding> {
    let line = |finding: &Finding| finding.source.as_ref()?.line;
    let contended =
        all.iter().filter(|finding| matches!(finding.rule, Rule::FalseSharing | Rule::TrueSharing));
    let contended = Vec::from_iter(contended.map(line));
    all.retain(|finding| {
        !matches!(finding.rule, Rule::WaitsOnObject | Rule::Atomic)
            || !contended.contains(&line(finding))
    });
    all
}

/// Findings as rows.
pub fn table(findings: impl IntoIterator<Item = Finding>) -> Table {
    let row = |Finding { rule, claim, source, action }| {
        let function =
            source.as_ref().and_then(|place| place.line).map(|(function, _)| function.into());
        let source = source.map(|place| Cell::Text(place.text));
        Row::keyed(
            Vec::from_iter(function),
            vec![Cell::Text(claim), rule.name().into(), source.into(), Cell::Text(action)],
        )
    };
    Table {
        view: FINDING,
        title: "Findings".into(),
        columns: vec![
            Column::text("name").shown(""),
            Column::text("rule"),
            Column::text("source"),
            Column::of("action", Unit::Sentence),
        ],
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
