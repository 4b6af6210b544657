//! The sums that are kept for each call, wait and page.

use coreglass_model::crossing::Call;
use foldhash::HashMap;

use coreglass_analysis::histogram::Histogram;

/// Lengths are counted exactly below each of these.
pub const SHORT_NS: [u64; 5] = [1_000, 5_000, 10_000, 20_000, 100_000];
/// A call is near another, or near its caller's start or end, below this.
pub const NEAR_NS: u64 = SHORT_NS[3];

/// How many lengths were below each of [`SHORT_NS`].
#[derive(Clone, Copy, Default)]
pub struct Under(pub [u64; 5]);

impl Under {
    #[inline]
    pub fn add(&mut self, length_ns: u64) {
        for (count, limit_ns) in self.0.iter_mut().zip(SHORT_NS) {
            *count += u64::from(length_ns < limit_ns);
        }
    }

    fn merge(&mut self, other: Self) {
        self.0.iter_mut().zip(other.0).for_each(|(count, more)| *count += more);
    }

    /// How many were below [`NEAR_NS`].
    pub fn near(self) -> u64 {
        self.0[3]
    }

    /// The sum, where those from one limit to the next have that limit's weight.
    pub fn weighted(self, weights: [f64; 4]) -> f64 {
        let before = [0].into_iter().chain(self.0);
        (self.0.into_iter().zip(before).zip(weights))
            .map(|((to, from), weight)| (to - from) as f64 * weight)
            .sum()
    }
}

#[derive(Clone, Default)]
pub struct Lengths {
    pub count: u64,
    pub total_ns: u64,
    pub shortest_ns: Option<u64>,
    pub under: Under,
    pub histogram: Histogram,
    squares: f64,
}

impl Lengths {
    #[inline]
    pub fn add(&mut self, length_ns: u64) {
        self.count += 1;
        self.total_ns = self.total_ns.saturating_add(length_ns);
        self.squares += length_ns as f64 * length_ns as f64;
        self.shortest_ns = Some(self.shortest_ns.map_or(length_ns, |ns| ns.min(length_ns)));
        self.under.add(length_ns);
        self.histogram.add(length_ns);
    }

    pub fn merge(&mut self, other: &Self) {
        self.count += other.count;
        self.total_ns = self.total_ns.saturating_add(other.total_ns);
        self.squares += other.squares;
        self.shortest_ns = self.shortest_ns.into_iter().chain(other.shortest_ns).min();
        self.under.merge(other.under);
        self.histogram.merge(&other.histogram);
    }

    pub fn mean_and_deviation(&self) -> Option<(u64, u64)> {
        moments(self.count, self.total_ns as f64, self.squares)
    }

    /// How many are left without the slowest twentieth, which an interrupt may have stretched.
    pub fn trimmed_count(&self) -> u64 {
        self.count - self.count / 20
    }

    pub fn trimmed_mean_and_deviation(&self) -> Option<(u64, u64)> {
        let (mut left, mut total, mut squares) = (self.trimmed_count(), 0.0, 0.0);
        for bucket in self.histogram.buckets() {
            let (taken, length) = (bucket.count.min(left), bucket.largest as f64);
            (total, squares) =
                (total + taken as f64 * length, squares + taken as f64 * length * length);
            left -= taken;
        }
        moments(self.trimmed_count(), total, squares)
    }

    /// The shares of those below each of [`SHORT_NS`].
    pub fn trimmed_shares(&self) -> [f64; 5] {
        self.under.0.map(|count| (count as f64 / self.trimmed_count().max(1) as f64).min(1.0))
    }
}

fn moments(count: u64, total: f64, squares: f64) -> Option<(u64, u64)> {
    let mean = total / count as f64;
    let variance = (squares / count as f64 - mean * mean).max(0.0);
    (count > 0).then(|| (mean.round() as u64, variance.sqrt().round() as u64))
}

/// The runs of a call inside one caller.
#[derive(Clone, Copy, Default)]
pub struct Nested {
    pub calls: u64,
    pub total_ns: u64,
    pub from_start: Under,
    pub to_end: Under,
}

/// The runs of a call that came next after one other, inside the same run of their caller.
#[derive(Clone, Copy, Default)]
pub struct Sequel {
    pub calls: u64,
    pub gaps: Under,
}

#[derive(Clone, Default)]
pub struct Stats {
    /// All that were begun.
    pub calls: u64,
    pub failed: u64,
    pub switchless: u64,
    /// Those in which a lock slept or woke another.
    pub syncs: u64,
    /// Those that made calls of their own.
    pub with_calls: u64,
    /// Of those that ended.
    pub lengths: Lengths,
    pub own_ns: u64,
    pub exits: u64,
    /// The fewest and the most in one run.
    pub exit_range: Option<(u64, u64)>,
    pub page_ins: u64,
    /// The first start and the last.
    pub span_ns: Option<(u64, u64)>,
    pub callers: HashMap<Option<Call>, Nested>,
    pub forerunners: HashMap<Call, Sequel>,
    /// An ecall's runs by the innermost ocall of its own enclave, whose list must allow it.
    pub gates: HashMap<u32, u64>,
    /// Each run's end and length.
    pub points: Vec<(u64, u64)>,
}

/// The least range that holds both.
#[inline]
pub fn widen(range: &mut Option<(u64, u64)>, (low, high): (u64, u64)) {
    *range = Some(range.map_or((low, high), |(least, most)| (least.min(low), most.max(high))));
}

impl Stats {
    /// Those whose end was not seen.
    pub fn open(&self) -> u64 {
        self.calls - self.lengths.count
    }

    /// `rename` is applied to the calls that the other refers to.
    pub fn merge(&mut self, other: &Self, rename: impl Fn(Call) -> Call) {
        self.calls += other.calls;
        self.failed += other.failed;
        self.switchless += other.switchless;
        self.syncs += other.syncs;
        self.with_calls += other.with_calls;
        self.lengths.merge(&other.lengths);
        self.own_ns = self.own_ns.saturating_add(other.own_ns);
        self.exits = self.exits.saturating_add(other.exits);
        self.page_ins = self.page_ins.saturating_add(other.page_ins);
        other.exit_range.into_iter().for_each(|range| widen(&mut self.exit_range, range));
        other.span_ns.into_iter().for_each(|span| widen(&mut self.span_ns, span));
        for (caller, more) in &other.callers {
            let nested = self.callers.entry(caller.map(&rename)).or_default();
            nested.calls += more.calls;
            nested.total_ns = nested.total_ns.saturating_add(more.total_ns);
            nested.from_start.merge(more.from_start);
            nested.to_end.merge(more.to_end);
        }
        for (&forerunner, more) in &other.forerunners {
            let sequel = self.forerunners.entry(rename(forerunner)).or_default();
            sequel.calls += more.calls;
            sequel.gaps.merge(more.gaps);
        }
        other.gates.iter().for_each(|(&gate, more)| *self.gates.entry(gate).or_default() += more);
        self.points.extend(&other.points);
    }
}

#[derive(Clone, Default)]
pub struct Waits {
    /// From each wait to its wake, or to its end where the wake is unknown.
    pub until_wake: Lengths,
    /// To when the thread ran again.
    pub blocked_ns: u64,
}

#[derive(Default)]
pub struct Page {
    pub evictions: u64,
    /// By the call that needed it.
    pub loads: HashMap<Call, u64>,
}

impl Page {
    pub fn load_count(&self) -> u64 {
        self.loads.values().sum()
    }
}
