//! The selected accesses in one form, whether they were sampled or simulated.

use coreglass_model::event::{AddressOrigin, Caches, Level};

use super::{AccessKey, AccessTally, Extra};
use crate::Selection;
use crate::catalog::Address;

/// What a hit in each level is taken to cost, and an access to memory: a recent server's cycles.
const HIT_CYCLES: [f64; 4] = [4.0, 14.0, 50.0, 100.0];
const MEMORY_CYCLES: f64 = 300.0;
const CACHE_NAMES: [&str; 8] = ["L1", "L2", "L3", "L4", "L5", "L6", "L7", "L8"];

/// Where the knowledge of accesses comes from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Evidence<'a> {
    Computed,
    Hardware,
    Simulated(&'a Caches),
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cost {
    /// In proportion to the time waited.
    pub weight: f64,
    /// Samples, or simulated accesses.
    pub count: u64,
    pub loads: u64,
    pub stores: u64,
    pub timed: u64,
    pub latency_cycles: u64,
    /// Those known to be local, and remote.
    pub placed: [u64; 2],
    /// Simulated misses of the first level, and of the last.
    pub misses: [u64; 2],
}

impl std::ops::AddAssign for Cost {
    fn add_assign(&mut self, other: Self) {
        self.weight += other.weight;
        let pairs = [
            (&mut self.count, other.count),
            (&mut self.loads, other.loads),
            (&mut self.stores, other.stores),
            (&mut self.timed, other.timed),
            (&mut self.latency_cycles, other.latency_cycles),
        ];
        let pairs = pairs.into_iter().chain(self.placed.iter_mut().zip(other.placed));
        for (total, more) in pairs.chain(self.misses.iter_mut().zip(other.misses)) {
            *total = total.saturating_add(more);
        }
    }
}

impl Cost {
    fn of(count: u64, weight: f64, reads: bool, writes: bool) -> Self {
        let (loads, stores) = (u64::from(reads) * count, u64::from(writes) * count);
        Self { weight, count, loads, stores, ..Self::default() }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry {
    pub thread: u32,
    pub instruction: Address,
    pub origin: AddressOrigin,
    pub object: u32,
    pub level: Option<&'static str>,
    pub node: Option<u32>,
    pub page: Option<u64>,
    pub cost: Cost,
}

impl From<(&AccessKey, &AccessTally)> for Entry {
    fn from((key, tally): (&AccessKey, &AccessTally)) -> Self {
        let &AccessKey { sample, origin, object, level, node, page, is_remote, .. } = key;
        let &AccessTally { count, weight, timed, latency_cycles } = tally;
        let placed = [false, true].map(|side| u64::from(is_remote == Some(side)) * count);
        let cost = Cost {
            timed,
            latency_cycles,
            placed,
            ..Cost::of(count, weight, key.reads, key.writes)
        };
        let (thread, instruction) = (sample.thread, sample.leaf);
        Self {
            thread,
            instruction,
            origin,
            object,
            level: level.map(Level::name),
            node,
            page,
            cost,
        }
    }
}

impl<'a> Selection<'a> {
    pub(crate) fn evidence(&self) -> Evidence<'a> {
        let memory = &self.profile.memory;
        match &memory.caches {
            Some(caches) => Evidence::Simulated(caches),
            None if memory.sampled.keys().any(|key| key.level.is_some()) => Evidence::Hardware,
            None => Evidence::Computed,
        }
    }

    /// In a fixed order. On the timer they include the samples that were of no access.
    pub(crate) fn accesses(&self) -> Vec<Entry> {
        if let Evidence::Simulated(caches) = self.evidence() {
            return self.simulated_accesses(caches.levels.len().min(CACHE_NAMES.len()));
        }
        let mut sampled = Vec::from_iter(&self.profile.memory.sampled);
        sampled.retain(|(key, _)| self.has_access(&key.sample));
        sampled.sort_unstable_by_key(|&(key, _)| key);
        sampled.into_iter().map(Entry::from).collect()
    }

    /// Loads and stores are events of their own, and are shown together unless one is asked for.
    pub(crate) fn has_access(&self, key: &crate::profile::SampleKey) -> bool {
        let is_in_function = || {
            let mut frames = Vec::new();
            self.frames.of_sample(key, &mut frames);
            self.has_stack(&frames)
        };
        (self.profile.filter.event.is_none() || self.reports_on(key.source))
            && self.has_thread(key.thread)
            && (self.functions.is_none() || is_in_function())
    }

    fn simulated_accesses(&self, levels: usize) -> Vec<Entry> {
        let by_page = self.profile.memory.extra == Extra::Pages;
        let mut rows = Vec::from_iter(&self.profile.memory.simulated);
        rows.retain(|&(&(thread, place, ..), _)| {
            self.has_thread(thread) && (by_page || self.has_stack(&self.frames.at(place)))
        });
        rows.sort_unstable();
        let mut entries = Vec::new();
        for (&(thread, instruction, object, reads, writes), counts) in rows {
            for (depth, &count) in counts[..=levels].iter().enumerate().filter(|(_, it)| **it > 0) {
                let (level, cycles) = match depth == levels {
                    true => ("RAM", MEMORY_CYCLES),
                    false => (CACHE_NAMES[depth], HIT_CYCLES[depth.min(HIT_CYCLES.len() - 1)]),
                };
                let misses = [depth > 0, depth == levels].map(|missed| u64::from(missed) * count);
                entries.push(Entry {
                    thread,
                    instruction,
                    origin: AddressOrigin::Computed,
                    object,
                    level: Some(level),
                    node: None,
                    page: by_page.then_some(instruction.offset),
                    cost: Cost { misses, ..Cost::of(count, count as f64 * cycles, reads, writes) },
                });
            }
        }
        entries
    }
}
