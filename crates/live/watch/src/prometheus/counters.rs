//! Seconds by service, process name and group, in a bounded number of series.

use std::collections::BTreeMap;

use coreglass_linux::procfs::Procfs;
use coreglass_model::text::printable;
use coreglass_model::units::SECOND;

use crate::Setup;
use crate::interval::{Interval, Row, Shares};
use crate::names::Column;
use crate::output::Choice;

/// How many pairs of service and process get series of their own.
const MAX_PAIRS: usize = 200;
/// The second half of the places is kept for pairs that use this much of a core in an interval.
const BUSY: f64 = 0.05;
const EXPIRY_NS: u64 = 15 * 60 * SECOND;
const OTHER: &str = "[other]";
const MODES: [&str; 3] = ["user", "kernel", "undecoded"];
/// As `/proc/cpuinfo` has them.
const FEATURES: [&str; 8] =
    ["avx2", "avx512f", "avx512_vnni", "avx512_bf16", "amx_tile", "sve", "sve2", "sme"];

#[derive(Default)]
struct Seconds {
    by_mode: [f64; MODES.len()],
    by_group: Shares,
    idle_ns: u64,
}

pub struct Counters {
    choice: Choice,
    /// The lines that never change.
    facts: String,
    pairs: BTreeMap<(String, String), Seconds>,
    lost: u64,
}

impl Counters {
    pub fn new(choice: Choice, setup: &Setup, procfs: &Procfs) -> Self {
        let cpu = procfs.cpu_info("model name").unwrap_or_default();
        let flags =
            procfs.cpu_info("flags").or_else(|| procfs.cpu_info("Features")).unwrap_or_default();
        let version = env!("CARGO_PKG_VERSION");
        let info = labels(&[
            ("version", version),
            ("target", &setup.subject),
            ("method", &setup.method),
            ("cpu", &cpu),
        ]);
        let mut facts = family("info", "gauge", "What is watched, and how.", [(info, 1.0)]);
        let has = |name| {
            (labels(&[("feature", name)]), f64::from(flags.split(' ').any(|flag| flag == name)))
        };
        facts +=
            &family("cpu_feature", "gauge", "Whether the CPU has a feature.", FEATURES.map(has));
        Self { choice, facts, pairs: BTreeMap::new(), lost: 0 }
    }

    pub fn add(&mut self, interval: &Interval) {
        self.lost += interval.lost;
        self.pairs.retain(|_, seconds| {
            seconds.idle_ns += interval.duration_ns;
            seconds.idle_ns < EXPIRY_NS
        });
        // Names that differ only in how they are escaped must be one series.
        let pair_of =
            |row: &Row| (printable(&row.service).into_owned(), printable(&row.name).into_owned());
        let mut used_ns: BTreeMap<_, u64> = BTreeMap::new();
        interval
            .rows
            .iter()
            .for_each(|row| *used_ns.entry(pair_of(row)).or_default() += row.cpu_ns());
        for row in &interval.rows {
            let pair = pair_of(row);
            let is_busy = used_ns[&pair] as f64 >= BUSY * interval.duration_ns as f64;
            let room = if is_busy { MAX_PAIRS } else { MAX_PAIRS / 2 };
            let has_place = self.pairs.contains_key(&pair) || self.pairs.len() < room;
            let pair = if has_place { pair } else { (OTHER.into(), OTHER.into()) };
            self.pairs.entry(pair).or_default().add(row, &self.choice);
        }
    }

    pub fn page(&self) -> String {
        let series = |(service, process): &(String, String), key, value| {
            labels(&[("service", service), ("process", process), (key, value)])
        };
        let (mut modes, mut groups) = (Vec::new(), Vec::new());
        for (pair, Seconds { by_mode, by_group, .. }) in &self.pairs {
            modes.extend(
                MODES.iter().zip(by_mode).map(|(mode, &value)| (series(pair, "mode", mode), value)),
            );
            groups.extend(
                by_group
                    .iter()
                    .map(|(name, &value)| (series(pair, self.choice.scheme.noun(), name), value)),
            );
        }
        let mix =
            "Decoded user CPU time, split by each group's estimated share of the instructions.";
        [
            self.facts.clone(),
            family("cpu_seconds_total", "counter", "Sampled CPU time.", modes),
            family("mix_seconds_total", "counter", mix, groups),
            family(
                "lost_records_total",
                "counter",
                "Records that the kernel dropped.",
                [(String::new(), self.lost as f64)],
            ),
        ]
        .concat()
    }
}

impl Seconds {
    fn add(&mut self, row: &Row, choice: &Choice) {
        let [user, kernel] = [row.user_ns, row.kernel_ns].map(|ns| ns as f64 / SECOND as f64);
        let shares = row.mix.shares(choice.scheme);
        let undecoded = match shares.is_empty() {
            true => user,
            false => {
                user * row.undecoded_samples as f64 / (row.samples - row.kernel_samples) as f64
            }
        };
        for (sum, seconds) in self.by_mode.iter_mut().zip([user - undecoded, kernel, undecoded]) {
            *sum += seconds;
        }
        for (name, share) in shares {
            let is_chosen = choice
                .columns
                .as_ref()
                .is_none_or(|columns| columns.contains(&Column::Group(name)));
            *self.by_group.entry(if is_chosen { name } else { OTHER }).or_default() +=
                share * (user - undecoded);
        }
        self.idle_ns = 0;
    }
}

fn labels(pairs: &[(&str, &str)]) -> String {
    let label = |(key, value): &(&str, &str)| {
        format!("{key}=\"{}\"", printable(value).replace('\\', r"\\").replace('"', "\\\""))
    };
    format!("{{{}}}", Vec::from_iter(pairs.iter().map(label)).join(","))
}

fn family(
    name: &str,
    kind: &str,
    help: &str,
    series: impl IntoIterator<Item = (String, f64)>,
) -> String {
    let lines =
        series.into_iter().map(|(labels, value)| format!("coreglass_{name}{labels} {value}\n"));
    format!(
        "# HELP coreglass_{name} {help}\n# TYPE coreglass_{name} {kind}\n{}",
        String::from_iter(lines)
    )
}

#[cfg(test)]
mod tests {
    use coreglass_analysis::mix::Measure;

    use super::*;
    use crate::evidence::Scale;
    use crate::names::Scheme;

    fn interval(names: impl Iterator<Item = String>, user_ns: u64, duration_ns: u64) -> Interval {
        let rows = Vec::from_iter(names.map(|name| Row { name, user_ns, ..Row::default() }));
        let scale = Scale { measure: Measure::Time, unit: 1.0 };
        Interval {
            number: 0,
            end_unix_ns: 0,
            duration_ns,
            lost: 0,
            ring_fullness: 0.0,
            scale,
            all: Row::sum(&rows),
            rows,
        }
    }

    #[test]
    fn a_flood_of_names_keeps_all_seconds_in_few_series_and_room_for_the_busy() {
        let choice = Choice { scheme: Scheme::ALL[0], columns: None };
        let mut counters = Counters::new(choice, &Setup::default(), &Procfs::default());
        counters.add(&interval(
            (0..5000).map(|index| format!("idle{index}")),
            SECOND / 1000,
            SECOND,
        ));
        counters.add(&interval((0..500).map(|index| format!("busy{index}")), SECOND, SECOND));
        assert!(counters.pairs.len() <= MAX_PAIRS + 1 && counters.page().contains("\"busy0\""));
        let total: f64 = counters.pairs.values().flat_map(|pair| pair.by_mode).sum();
        assert!((total - 505.0).abs() < 1e-6);
        counters.add(&interval(["late".into()].into_iter(), 1, EXPIRY_NS));
        assert_eq!(counters.pairs.len(), 1);
    }
}
