//! The tables that a selection gives.

pub mod callers;
pub mod functions;
pub mod memory;
pub mod mix;
pub mod off_cpu;
pub mod sharing;
pub mod working_set;

use coreglass_model::event::{Counted, Source};
use coreglass_model::stacks::Weight;
use coreglass_model::table::Sampling;
use coreglass_model::units::SECOND;
use foldhash::HashMap;

use crate::Selection;
use crate::accesses::Evidence;

impl Selection<'_> {
    /// Whether it has the addresses of data.
    pub fn has_accesses(&self) -> bool {
        self.profile.memory.is_recorded()
    }

    /// Whether those come from a simulation, which gives only sums.
    pub fn is_simulated(&self) -> bool {
        matches!(self.evidence(), Evidence::Simulated(_))
    }

    /// Whether it has counts of memory controllers.
    pub fn has_traffic(&self) -> bool {
        !self.profile.memory.traffic.is_empty()
    }

    /// Whether it has a profile of the heap.
    pub fn has_heap(&self) -> bool {
        self.profile.heaps.is_recorded()
    }

    /// Whether it has counts of touched pages.
    pub fn has_working_set(&self) -> bool {
        self.profile.working_set.page_size > 0
    }

    /// Whether anything was set to take samples.
    pub fn is_sampled(&self) -> bool {
        !self.sources.is_empty()
    }

    /// By pid, the CPU time that the selected samples stand for, if that is known.
    pub fn sampled_ns(&self) -> Option<HashMap<u32, u64>> {
        let (weight_ns, mut sums) =
            (self.weight_ns().filter(|_| self.measures_time())?, HashMap::<u32, u64>::default());
        for (key, tally) in &self.samples {
            let sum_ns = sums.entry(self.catalog.pid(key.thread)).or_default();
            *sum_ns = sum_ns.saturating_add((tally.weight * weight_ns) as u64);
        }
        Some(sums)
    }

    /// What the weights of its stacks measure.
    pub fn weight(&self) -> Weight {
        match self.sources.first() {
            _ if self.profile.tracing().is_some() => Weight::Instructions,
            Some(source) => weight_of(source),
            None => Weight::Events("samples".into()),
        }
    }

    /// The samples that shares of the selection are of.
    pub(crate) fn sampling(&self) -> Sampling {
        Sampling { weight: self.weight(), samples: self.total.count, total: self.total.weight }
    }

    /// The weight of the samples that hold most of the whole. A counter that is to fire at some rate
    /// starts with many light ones, so the plain mean would be too low.
    pub fn usual_weight(&self) -> f64 {
        let sampled = self.samples.iter().filter(|(_, tally)| tally.count > 0);
        let squares: f64 =
            sampled.map(|(_, tally)| tally.weight * tally.weight / tally.count as f64).sum();
        (squares / self.total.weight).max(1.0)
    }

    /// Whether each sample weighs the usual, to a hundredth.
    pub fn has_equal_weights(&self) -> bool {
        let usual = self.usual_weight();
        self.samples
            .iter()
            .all(|(_, tally)| (tally.weight / usual / tally.count as f64 - 1.0).abs() < 0.01)
    }

    /// The CPU time that a unit of weight stands for, if that is known.
    pub fn weight_ns(&self) -> Option<f64> {
        let source = self.sources.first()?;
        match source.counted() {
            Counted::Nanoseconds => Some(1.0),
            _ => Some(SECOND.checked_div(source.rate_hz)? as f64 / self.usual_weight()),
        }
    }

    pub(crate) fn measures_time(&self) -> bool {
        self.sources
            .iter()
            .all(|source| matches!(source.counted(), Counted::Nanoseconds | Counted::Cycles))
    }
}

pub(crate) fn weight_of(source: &Source) -> Weight {
    match source.counted() {
        Counted::Nanoseconds => Weight::Nanoseconds,
        Counted::Cycles => Weight::Events("cycles".into()),
        _ => Weight::Events(source.name.clone()),
    }
}
