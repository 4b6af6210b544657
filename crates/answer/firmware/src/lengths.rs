//! Sums up stretches of time.

use std::ops::Range;

use coreglass_analysis::histogram::Histogram;

/// Lengths of time, with where the longest is.
#[derive(Clone, Default)]
pub struct Lengths {
    pub count: u64,
    pub all_ps: Histogram,
    pub longest_ps: Option<Range<u64>>,
}

impl Lengths {
    pub fn add(&mut self, time_ps: Range<u64>) {
        self.count += 1;
        self.all_ps.add(length(&time_ps));
        self.reach(time_ps);
    }

    fn reach(&mut self, time_ps: Range<u64>) {
        let rank = |span: &Range<u64>| (length(span), std::cmp::Reverse(span.start));
        self.longest_ps = self.longest_ps.take().into_iter().chain([time_ps]).max_by_key(rank);
    }

    pub fn merge(&mut self, other: &Self) {
        self.count += other.count;
        self.all_ps.merge(&other.all_ps);
        other.longest_ps.iter().for_each(|longest| self.reach(longest.clone()));
    }
}

pub fn length(range: &Range<u64>) -> u64 {
    range.end.saturating_sub(range.start)
}

/// What two stretches have in common, which may be nothing.
pub fn overlap(one: &Range<u64>, other: &Range<u64>) -> Range<u64> {
    one.start.max(other.start)..one.end.min(other.end)
}

pub fn in_ps(time_ns: &Range<u64>) -> Range<u64> {
    time_ns.start.saturating_mul(1000)..time_ns.end.saturating_mul(1000)
}
