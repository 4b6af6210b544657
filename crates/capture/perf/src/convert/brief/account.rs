//! One thread's time on the CPU, and the samples that are to stand for it.

use coreglass_model::event::Sample;

/// Fewer ticks than this say nothing of a share.
const FEW_TICKS: f64 = 4.0;
/// Older ticks count for less, as a program's habits change.
const MANY_TICKS: f64 = 2000.0;

/// Time in bursts, counted in their periods, and the part of it that samples stand for. The rest was
/// in a kernel that may not be sampled.
#[derive(Clone, Copy, Default)]
pub struct Ticks {
    pub due: f64,
    pub sampled: f64,
}

impl Ticks {
    pub fn add(&mut self, more: Self) {
        let kept = if self.due > MANY_TICKS { 0.5 } else { 1.0 };
        (self.due, self.sampled) = (self.due * kept + more.due, self.sampled * kept + more.sampled);
    }

    /// The share of time that can be sampled.
    pub fn share(self) -> Option<f64> {
        (self.due >= FEW_TICKS).then(|| (self.sampled / self.due).min(1.0))
    }
}

/// A stay on a CPU, or the part of one since a burst began or ended.
#[derive(Clone, Copy, Default)]
pub struct Stay {
    pub since_ns: u64,
    /// From when its ordinary samples stand as they are.
    pub steady_ns: u64,
    /// The time of its last sample: an ordinary one, and one of a burst.
    pub sampled_ns: [Option<u64>; 2],
    /// How many samples a burst has taken of it.
    pub hits: usize,
}

#[derive(Default)]
pub struct Account {
    /// Set if it was born while we watched, and no record has been lost since.
    pub born_ns: Option<u64>,
    /// All of its time on the CPU.
    pub life_ns: u64,
    /// The part of that which was not steady, and which no released sample stands for.
    pub owed_ns: u64,
    pub ticks: Ticks,
    pub ordinary: Vec<Sample>,
    /// Each weighs the nanoseconds that it stands for, which until its stay ends is its period.
    pub from_bursts: Vec<Sample>,
}

impl Account {
    /// Whether it was born in the recording, and has been on the CPU for less than `age_ns`.
    pub fn is_younger(&self, age_ns: u64) -> bool {
        self.born_ns.is_some() && self.life_ns < age_ns
    }

    /// Adds a stay that lasted until `end_ns`, in a burst if that has a period.
    pub fn add(&mut self, stay: Stay, end_ns: u64, burst_period_ns: Option<u64>) {
        self.life_ns += end_ns.saturating_sub(stay.since_ns);
        let end_ns = end_ns.min(stay.steady_ns);
        let length_ns = end_ns.saturating_sub(stay.since_ns);
        self.owed_ns += length_ns;
        let Some(usual_ns) = burst_period_ns else { return };
        if self.born_ns.is_some() && self.life_ns < usual_ns && stay.hits == 0 {
            // Its timer has had no time to fire.
            return;
        }
        let first = self.from_bursts.iter().rev().take(stay.hits).next_back();
        // A timer that has run on from an earlier stay may tick anywhere, and its samples weigh the same.
        let is_fresh = self.life_ns == length_ns
            || first.is_some_and(|first| {
                first.time_ns.abs_diff(stay.since_ns + first.weight) <= first.weight / 16
            });
        // Of a fresh one, a sample stands for the time that is nearer to it than to any other tick, so
        // the first also stands for the start of a life, where no tick falls.
        let mut sampled_ns = 0;
        for sample in self.from_bursts.iter_mut().rev().take(stay.hits) {
            let period_ns = sample.weight;
            let sides = [
                sample.time_ns.saturating_sub(stay.since_ns),
                end_ns.saturating_sub(sample.time_ns),
            ];
            // A timer fires a little late.
            let is_outermost = [sides[0] <= period_ns + period_ns / 8, sides[1] < period_ns];
            if is_fresh && length_ns >= period_ns {
                sample.weight = [0, 1]
                    .map(|side| if is_outermost[side] { sides[side] } else { period_ns / 2 })
                    .iter()
                    .sum();
            }
            sampled_ns += sample.weight;
        }
        let [due, sampled] = [length_ns, sampled_ns].map(|ns| ns as f64 / usual_ns as f64);
        self.ticks.add(Ticks { due, sampled });
    }

    /// The time that its samples stand for, if each ordinary one counts as one of a burst.
    pub fn sampled_ns(&self, burst_period_ns: u64) -> u64 {
        let from_bursts_ns = self.from_bursts.iter().map(|sample| sample.weight).sum::<u64>();
        from_bursts_ns + self.ordinary.len() as u64 * burst_period_ns
    }

    /// Gives up its samples, which share `weight` in proportion to that time.
    pub fn spread(&mut self, weight: f64, burst_period_ns: u64) -> impl Iterator<Item = Sample> {
        let scale = weight / self.sampled_ns(burst_period_ns) as f64;
        self.owed_ns = 0;
        let ordinary = self.ordinary.drain(..).map(move |sample| (sample, burst_period_ns));
        let from_bursts = self.from_bursts.drain(..).map(|sample| (sample, sample.weight));
        ordinary.chain(from_bursts).map(move |(sample, ns)| Sample {
            weight: ((ns as f64 * scale) as u64).max(1),
            ..sample
        })
    }

    /// Gives up the samples that it would have had without us.
    pub fn as_sampled(&mut self) -> impl Iterator<Item = Sample> {
        self.owed_ns = 0;
        self.from_bursts.clear();
        self.ordinary.drain(..)
    }
}
