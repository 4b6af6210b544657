//! The mean latency of sampled accesses.

use coreglass_model::event::Access;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Latency {
    /// The plain sum over the samples.
    sampled_cycles: u64,
    /// The sum over all the accesses that they stand for, and the number of those.
    cycles: f64,
    accesses: f64,
}

impl Latency {
    /// Of a sample that stands for so many accesses.
    pub fn of(access: &Access, accesses: f64) -> Self {
        match access.latency_cycles {
            Some(cycles) => Self {
                sampled_cycles: cycles.into(),
                cycles: f64::from(cycles) * accesses,
                accesses,
            },
            // IBS times only the loads that miss L1, and the mean is of the hits too.
            None if access.reads => Self { accesses, ..Self::default() },
            None => Self::default(),
        }
    }

    pub fn is_measured(&self) -> bool {
        self.sampled_cycles > 0
    }

    pub fn sampled_cycles(&self) -> Option<u64> {
        self.is_measured().then_some(self.sampled_cycles)
    }

    pub fn mean_cycles(&self) -> Option<u64> {
        self.is_measured().then(|| (self.cycles / self.accesses).round() as u64)
    }
}

impl std::ops::AddAssign for Latency {
    fn add_assign(&mut self, other: Self) {
        self.sampled_cycles = self.sampled_cycles.saturating_add(other.sampled_cycles);
        self.cycles += other.cycles;
        self.accesses += other.accesses;
    }
}
