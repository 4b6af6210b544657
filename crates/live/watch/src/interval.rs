//! What each process did in one interval.

use std::collections::BTreeMap;

use coreglass_model::order::Order;
use foldhash::HashMap;

use crate::evidence::{Evidence, Scale};
use crate::names::{Column, Kind, Scheme};

/// How often each kind of instruction ran, in a unit that holds for one interval.
#[derive(Default)]
pub struct Mix(Vec<(&'static Kind, f32)>);

/// Makes a [`Mix`].
#[derive(Default)]
pub struct MixSum(HashMap<*const Kind, (&'static Kind, f64)>);

impl MixSum {
    pub fn add(&mut self, kind: &'static Kind, count: f64) {
        self.0.entry(kind).or_insert((kind, 0.0)).1 += count;
    }

    pub fn finish(self) -> Mix {
        Mix(self.0.into_values().map(|(kind, count)| (kind, count as f32)).collect())
    }
}

/// Each group's share, from 0 to 1. It is empty where nothing was decoded.
pub type Shares = BTreeMap<&'static str, f64>;

impl Mix {
    pub fn total(&self) -> f64 {
        self.0.iter().map(|&(_, count)| f64::from(count)).sum()
    }

    pub fn shares(&self, scheme: Scheme) -> Shares {
        self.shares_of(self.total(), scheme)
    }

    pub fn shares_of(&self, total: f64, scheme: Scheme) -> Shares {
        let mut shares = Shares::new();
        for &(kind, count) in self.0.iter().filter(|(_, count)| *count > 0.0) {
            *shares.entry(kind.name(scheme)).or_default() += f64::from(count) / total;
        }
        shares
    }
}

/// One program that one process ran, or all of them together.
#[derive(Default)]
pub struct Row {
    /// It tells apart the programs that have had one pid. That of all together is 0.
    pub serial: u64,
    pub pid: u32,
    pub name: String,
    pub service: String,
    /// Of the event that gives the mix, those in the kernel and the undecoded included.
    pub samples: u64,
    pub kernel_samples: u64,
    pub undecoded_samples: u64,
    pub user_ns: u64,
    pub kernel_ns: u64,
    pub mix: Mix,
    /// What the mix was estimated from, if that is kept.
    pub evidence: Vec<Evidence>,
}

impl Row {
    pub fn cpu_ns(&self) -> u64 {
        self.user_ns + self.kernel_ns
    }

    /// From 0 to 1; `None` where there is nothing that it could be a share of.
    pub fn value(&self, column: Column, shares: &Shares) -> Option<f64> {
        let ratio = |part: u64, whole: u64| (whole > 0).then(|| part as f64 / whole as f64);
        match column {
            Column::Group(_) if shares.is_empty() => None,
            Column::Group(name) => Some(shares.get(name).copied().unwrap_or(0.0)),
            Column::Kernel => ratio(self.kernel_ns, self.cpu_ns()),
            Column::Undecoded => ratio(self.undecoded_samples, self.samples),
        }
    }

    pub fn sum(rows: &[Self]) -> Self {
        let mut mix = MixSum::default();
        rows.iter()
            .flat_map(|row| &row.mix.0)
            .for_each(|&(kind, count)| mix.add(kind, count.into()));
        let total = |field: fn(&Self) -> u64| rows.iter().map(field).sum();
        Self {
            name: "ALL".into(),
            samples: total(|row| row.samples),
            kernel_samples: total(|row| row.kernel_samples),
            undecoded_samples: total(|row| row.undecoded_samples),
            user_ns: total(|row| row.user_ns),
            kernel_ns: total(|row| row.kernel_ns),
            mix: mix.finish(),
            ..Self::default()
        }
    }
}

/// What was seen in one interval.
pub struct Interval {
    /// From 0.
    pub(crate) number: u64,
    pub(crate) end_unix_ns: u64,
    pub(crate) duration_ns: u64,
    /// Records that the kernel dropped.
    pub(crate) lost: u64,
    /// How full the fullest ring got, from 0 to 1.
    pub(crate) ring_fullness: f64,
    pub(crate) scale: Scale,
    pub(crate) all: Row,
    /// Most samples first.
    pub(crate) rows: Vec<Row>,
}

impl Interval {
    /// All together, and then each process.
    pub(crate) fn all_rows(&self) -> impl Iterator<Item = &Row> {
        [&self.all].into_iter().chain(&self.rows)
    }
}

/// The groups, largest first.
pub fn ranked(shares: Shares) -> Vec<(&'static str, f64)> {
    let mut groups = Vec::from_iter(shares);
    groups.order_by(|a, b| b.1.total_cmp(&a.1));
    groups
}
