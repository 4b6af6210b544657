//! The keys and sums under which samples and waits are added up.

use coreglass_model::event::{Cut, Sample, Wait};

use crate::catalog::Address;

/// All that tells one sample from another, apart from its time and weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SampleKey {
    pub thread: u32,
    pub source: u32,
    pub leaf: Address,
    pub callers: u32,
    pub cut: Cut,
    pub exact: bool,
}

impl From<&Sample> for SampleKey {
    fn from(sample: &Sample) -> Self {
        let Sample { thread, source, module, address, callers, exact, .. } = *sample;
        Self {
            thread,
            source,
            leaf: Address { module, offset: address },
            callers,
            cut: sample.cut(),
            exact,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tally {
    pub count: u64,
    pub weight: f64,
}

impl std::ops::AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.count += other.count;
        self.weight += other.weight;
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct WaitKey {
    pub thread: u32,
    /// 0 if it was not caught.
    pub stack: u32,
    pub cut: Cut,
    pub lock: u32,
    /// Its duration's class, of which there are three to a doubling.
    pub length: u8,
}

impl From<&Wait> for WaitKey {
    fn from(wait: &Wait) -> Self {
        let length = (3.0 * (wait.duration_ns.unwrap_or(0) as f64).log2()) as u8;
        Self { thread: wait.thread, stack: wait.stack, cut: wait.cut(), lock: wait.lock, length }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct WaitTally {
    pub blocked_ns: u64,
    pub preempted_ns: u64,
    /// A wait shorter than the time between looks is caught only by chance, and so stands for
    /// others that were missed. This is how much of their time to expect.
    pub implied_ns: u64,
    /// How many were blocked.
    pub waits: u64,
}
