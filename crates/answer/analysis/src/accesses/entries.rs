//! The selected accesses in one form, whether they were sampled or simulated.

use coreglass_model::event::{AddressOrigin, Caches, Level};
use coreglass_model::order::Order;

use crate::Selection;
use crate::catalog::Address;
use crate::memory::{AccessKey, AccessTally, Extra, Latency};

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
    /// How many accesses those stand for.
    pub accesses: f64,
    pub latency: Latency,
    /// The accesses known to be local, and remote.
    pub placed: [f64; 2],
    /// Stores that were sampled apart from the loads. They are in `count` and `stores`, and in
    /// none of the other figures.
    pub stores_apart: f64,
    /// Simulated misses of the first level, and of the last.
    pub misses: [u64; 2],
}

impl std::ops::AddAssign for Cost {
    fn add_assign(&mut self, other: Self) {
        self.weight += other.weight;
        self.accesses += other.accesses;
        self.latency += other.latency;
        self.placed = [0, 1].map(|side| self.placed[side] + other.placed[side]);
        self.stores_apart += other.stores_apart;
        let pairs = [
            (&mut self.count, other.count),
            (&mut self.loads, other.loads),
            (&mut self.stores, other.stores),
        ];
        for (total, more) in pairs.into_iter().chain(self.misses.iter_mut().zip(other.misses)) {
            *total = total.saturating_add(more);
        }
    }
}

impl Cost {
    fn of(count: u64, weight: f64, reads: bool, writes: bool) -> Self {
        let (loads, stores) = (u64::from(reads) * count, u64::from(writes) * count);
        Self { weight, count, loads, stores, accesses: count as f64, ..Self::default() }
    }

    pub fn has_stores_apart(&self) -> bool {
        self.stores_apart > 0.0
    }

    /// How many samples its weight rests on.
    pub fn weighed_samples(&self) -> u64 {
        if self.has_stores_apart() { self.loads } else { self.count }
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

impl Entry {
    fn sampled(key: &AccessKey, tally: &AccessTally, has_stores_apart: bool) -> Self {
        let &AccessKey { sample, origin, object, level, node, page, is_remote, .. } = key;
        let &AccessTally { count, weight, accesses, latency } = tally;
        let placed = [false, true].map(|side| if is_remote == Some(side) { accesses } else { 0.0 });
        let cost = if has_stores_apart && !key.reads {
            Cost { count, stores: count, stores_apart: accesses, ..Cost::default() }
        } else {
            Cost { accesses, latency, placed, ..Cost::of(count, weight, key.reads, key.writes) }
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
        sampled.order_by_key(|&(key, _)| key);
        let is_apart =
            self.profile.memory.has_stores_apart(|source| self.shows_accesses_of(source));
        sampled.into_iter().map(|(key, tally)| Entry::sampled(key, tally, is_apart)).collect()
    }

    /// Loads and stores may be events of their own, and are shown together unless one is asked for.
    fn shows_accesses_of(&self, source: u32) -> bool {
        self.profile.filter.event.is_none() || self.reports_on(source)
    }

    pub(crate) fn has_access(&self, key: &crate::samples::SampleKey) -> bool {
        let is_in_function = || {
            let mut frames = Vec::new();
            self.frames.of_sample(key, &mut frames);
            self.has_stack(&frames)
        };
        self.shows_accesses_of(key.source)
            && self.has_thread(key.thread)
            && (self.functions.is_none() || is_in_function())
    }

    fn simulated_accesses(&self, levels: usize) -> Vec<Entry> {
        let by_page = self.profile.memory.extra == Extra::Pages;
        let mut rows = Vec::from_iter(&self.profile.memory.simulated);
        rows.retain(|&(&(thread, place, ..), _)| {
            self.has_thread(thread) && (by_page || self.has_stack(&self.frames.at(place)))
        });
        rows.order();
        let mut entries = Vec::new();
        for (&(thread, instruction, object, reads, writes), counts) in rows {
            for (depth, &count) in
                counts[..=levels].iter().enumerate().filter(|(_, count)| **count > 0)
            {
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
