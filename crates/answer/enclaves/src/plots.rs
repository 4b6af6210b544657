//! The data for histograms and scatter plots, as tables, charts and files.

use coreglass_model::page::{Axis, Chart, Marks};
use coreglass_model::table::Exactness::Measured;
use coreglass_model::table::{Cell, Column, Row, Table};
use foldhash::HashSet;

use super::Crossed;
use super::stats::Stats;

const TABLE_BINS: u64 = 20;
const FILE_BINS: u64 = 100;
/// A table has about this many points of a call at most.
const TABLE_POINTS: usize = 10_000;
const CHARTED_CALLS: usize = 8;
const CHART_BINS: u64 = 40;
const CHART_POINTS: usize = 1000;
const LONGEST_FILE_STEM: usize = 200;

/// Pairs of numbers, for a file.
pub struct Plot {
    /// The file's name, which is safe in any folder.
    pub name: String,
    /// A bin's start and count, or a run's end and length.
    pub points: Vec<(u64, u64)>,
}

/// In order of time.
fn points(stats: &Stats) -> Vec<(u64, u64)> {
    let mut points = stats.points.clone();
    points.sort_unstable();
    points
}

/// The width of bins that cover the lengths, and each one's start and count.
fn bins(lengths: &[u64], count: u64) -> (u64, Vec<(u64, u64)>) {
    let (Some(&least), Some(&most)) = (lengths.iter().min(), lengths.iter().max()) else {
        return (1, Vec::new());
    };
    let width = (most - least) / count + 1;
    let mut bins =
        Vec::from_iter((0..=(most - least) / width).map(|index| (least + index * width, 0)));
    lengths.iter().for_each(|length| bins[((length - least) / width) as usize].1 += 1);
    (width, bins)
}

/// The longest of the fastest so many percent.
fn cut_at(stats: &Stats, percentage: usize) -> u64 {
    let mut lengths = Vec::from_iter(stats.points.iter().map(|point| point.1));
    let rank = (lengths.len() * percentage).div_ceil(100).checked_sub(1);
    rank.map_or(0, |rank| *lengths.select_nth_unstable(rank).1)
}

impl Crossed<'_, '_> {
    pub(super) fn histograms(&self) -> Table {
        let mut rows = Vec::new();
        for (call, stats) in self.shown() {
            let limit_ns = cut_at(stats, 99);
            let (usual, slow): (Vec<_>, Vec<_>) =
                stats.points.iter().map(|point| point.1).partition(|&ns| ns <= limit_ns);
            let (width, bins) = bins(&usual, TABLE_BINS);
            let bins =
                bins.into_iter().map(|(from, count)| (from, limit_ns.min(from + width - 1), count));
            let tail = slow.iter().max().map(|&longest| (limit_ns + 1, longest, slow.len() as u64));
            rows.extend(bins.chain(tail).filter(|bin| bin.2 > 0).map(|(from_ns, to_ns, count)| {
                vec![
                    call.kind.name().into(),
                    self.name(call).into(),
                    Cell::Nanoseconds(from_ns),
                    Cell::Nanoseconds(to_ns),
                    Cell::Count(count),
                    Cell::share(count as f64, stats.lengths.count as f64),
                    Cell::Id(call.enclave),
                ]
            }));
        }
        Table {
            title: "Lengths of enclave calls".into(),
            method: "equal bins up to the 99th percentile, and one for the rest; empty ones are left out".into(),
            columns: vec![
                Column::text("kind").shown("kind"),
                Column::text("name").shown("call"),
                Column::time("from_ns", Measured).shown("from"),
                Column::time("to_ns", Measured).shown("to"),
                Column::count("calls", Measured).shown("calls"),
                Column::share("share", Measured).shown("share"),
                self.enclave_column(),
            ],
            rows: rows.into_iter().map(Row::from).collect(),
            ..Table::default()
        }
    }

    pub(super) fn scatter(&self) -> Table {
        let mut rows = Vec::new();
        for (call, stats) in self.shown() {
            let points = points(stats);
            for group in points.chunks(points.len().div_ceil(TABLE_POINTS).max(1)) {
                let longest = group.iter().max_by_key(|point| point.1).into_iter();
                rows.extend(longest.map(|&(end_ns, length_ns)| {
                    vec![
                        call.kind.name().into(),
                        self.name(call).into(),
                        Cell::Nanoseconds(end_ns),
                        Cell::Nanoseconds(length_ns),
                        Cell::Count(group.len() as u64),
                        Cell::Id(call.enclave),
                    ]
                }));
            }
        }
        Table {
            title: "Runs of enclave calls".into(),
            method: "beyond 10,000 runs of a call, the longest stands for its neighbours; export --to plots has all".into(),
            columns: vec![
                Column::text("kind").shown("kind"),
                Column::text("name").shown("call"),
                Column::time("end_ns", Measured).shown("ended at"),
                Column::time("duration_ns", Measured).shown("length"),
                Column::count("calls", Measured).shown("stands for"),
                self.enclave_column(),
            ],
            rows: rows.into_iter().map(Row::from).collect(),
            ..Table::default()
        }
    }

    /// A histogram and a scatter plot for each of the calls that took longest.
    pub fn charts(&self) -> Vec<Chart> {
        let timed = self.shown().into_iter().filter(|(_, stats)| stats.points.len() > 1);
        let charts = timed.take(CHARTED_CALLS).flat_map(|(call, stats)| {
            let (limit_ns, points) = (cut_at(stats, 99), points(stats));
            let usual =
                Vec::from_iter(points.iter().map(|point| point.1).filter(|&ns| ns <= limit_ns));
            let (width, bins) = bins(&usual, CHART_BINS);
            let bar = |(from, count): (u64, u64)| [(from, 0), (from.saturating_add(width), count)];
            let groups = points.chunks(points.len().div_ceil(CHART_POINTS));
            let longest =
                groups.filter_map(|group| group.iter().copied().max_by_key(|point| point.1));
            [
                Chart {
                    title: format!("Lengths of {}", self.name(call)),
                    method: "the fastest 99% of its runs".into(),
                    axes: [Axis::Nanoseconds("length"), Axis::Count("calls")],
                    marks: Marks::Bars(bins.into_iter().map(bar).collect()),
                },
                Chart {
                    title: format!("Runs of {}", self.name(call)),
                    method: "beyond 1,000 runs, the longest stands for its neighbours".into(),
                    axes: [Axis::Time("ended at"), Axis::Nanoseconds("length")],
                    marks: Marks::Points(longest.collect()),
                },
            ]
        });
        charts.collect()
    }

    /// For each call, a histogram and a scatter plot of all its runs and of the fastest 99 and 95%.
    pub fn plots(&self) -> impl Iterator<Item = Plot> {
        let mut taken = HashSet::default();
        self.shown().into_iter().flat_map(move |(call, stats)| {
            let plain = |letter: char| if letter.is_ascii_alphanumeric() { letter } else { '_' };
            let name = self.name(call).trim_matches(['[', ']']);
            let mut stem = String::from_iter(name.chars().map(plain).take(LONGEST_FILE_STEM));
            if self.enclaves().nth(1).is_some() {
                stem = format!("enclave{}_{stem}", call.enclave);
            }
            if !taken.insert(stem.clone()) {
                stem += &format!(".{}{}", call.kind.name(), call.index);
            }
            [100, 99, 95].into_iter().flat_map(move |cut| {
                let (limit_ns, mut points) = (cut_at(stats, cut), points(stats));
                points.retain(|point| point.1 <= limit_ns);
                let (_, bins) =
                    bins(&Vec::from_iter(points.iter().map(|point| point.1)), FILE_BINS);
                [("hist", bins), ("scatter", points)]
                    .map(|(sort, points)| Plot { name: format!("{stem}_{cut}_{sort}.dat"), points })
            })
        })
    }
}
