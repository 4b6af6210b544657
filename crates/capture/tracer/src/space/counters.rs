//! One thread's counters in the arena.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::cache::Cache;
use super::tuning::{SPARSENESS, Sample};
use crate::arena::{Arena, slot};
use crate::runs::Runs;
use crate::translate::Counted;

pub struct Counters {
    arena: Arc<Arena>,
    area: usize,
    /// Each counter as it was last read. Only the thread itself may write to them.
    seen: Vec<u64>,
    pub sample: Sample,
}

impl Counters {
    pub fn new(arena: Arc<Arena>, area: usize) -> Self {
        Self { arena, area, seen: Vec::new(), sample: Sample::default() }
    }

    /// Adds what is new in them to `runs`.
    pub fn read(&mut self, cache: &Cache, runs: &mut Runs) {
        // A cache that has been emptied counts on from the old values.
        self.seen.resize(cache.counters.len().max(self.seen.len()), 0);
        for (index, &(id, counted)) in cache.counters.iter().enumerate() {
            let counter = self.arena.word(self.area + slot::COUNTERS as usize + 8 * index);
            let now = counter.load(Ordering::Relaxed);
            let times = now.wrapping_sub(std::mem::replace(&mut self.seen[index], now));
            if times >= SPARSENESS as u64 {
                self.sample
                    .extend(cache.way_out(index).map(|way| (way, times / SPARSENESS as u64)));
            }
            if times > 0 {
                let epoch = cache.fragments[id as usize].epoch;
                match counted {
                    Counted::Path(passed) => runs.add(cache.path(id, passed), epoch, times),
                    Counted::Rounds(step) => {
                        runs.add_rounds(cache.steps(id)[usize::from(step)].address, epoch, times)
                    }
                }
            }
        }
    }
}
