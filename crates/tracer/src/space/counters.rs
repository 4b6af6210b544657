//! One thread's counters, from the arena to the output.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use coreglass_model::event::Counts;
use foldhash::HashMap;

use super::cache::Cache;
use crate::arena::{Arena, slot};
use crate::output::Output;
use crate::translate::{Path, StepKind};

/// So that an event stays well below the size of a chunk.
const RUNS_PER_EVENT: usize = 50_000;

/// Straight-line code: its start, its size, its epoch, and whether it ends by taking a branch.
type Run = (u64, u32, u32, bool);

pub struct Counters {
    arena: Arc<Arena>,
    output: Output,
    lane: usize,
    thread: u32,
    space: u32,
    /// Each counter as it was last read. Only the thread itself may write to them.
    seen: Vec<u64>,
    unsent: HashMap<Run, u64>,
}

impl Counters {
    pub fn new(arena: Arc<Arena>, output: Output, lane: usize, thread: u32, space: u32) -> Self {
        Self { arena, output, lane, thread, space, seen: Vec::new(), unsent: HashMap::default() }
    }

    pub fn add(&mut self, path: Path, epoch: u32, times: u64) {
        let mut start = None;
        for (index, step) in path.iter().enumerate() {
            let first = *start.get_or_insert(step.address);
            let taken = matches!(
                step.kind,
                StepKind::Jump | StepKind::Spin { .. } | StepKind::Branch { taken: true }
            );
            if taken || index + 1 == path.steps.len() {
                let total = self.unsent.entry((first, (step.end() - first) as u32, epoch, taken));
                let total = total.or_default();
                (*total, start) = (total.saturating_add(times), None);
            }
        }
    }

    /// Reads the counters. What is new in them goes to the output if it is to be `kept`.
    pub fn flush(&mut self, cache: &Cache, kept: bool) {
        // A cache that has been emptied counts on from the old values.
        self.seen.resize(cache.counters.len().max(self.seen.len()), 0);
        for (index, &(fragment, passed)) in cache.counters.iter().enumerate() {
            let counter = self.arena.word(self.lane + slot::COUNTERS as usize + 8 * index);
            let now = counter.load(Ordering::Relaxed);
            let times = now.wrapping_sub(std::mem::replace(&mut self.seen[index], now));
            if times > 0 {
                let fragment = &cache.fragments[fragment as usize];
                self.add(fragment.path(passed), fragment.epoch, times);
            }
        }
        let mut runs: Vec<_> = self.unsent.drain().filter(|_| kept).collect();
        runs.sort_unstable();
        for runs in runs.chunks(RUNS_PER_EVENT) {
            let (thread, space, time_ns) = (self.thread, self.space, self.output.now_ns());
            let (mut counts, mut before) =
                (Counts { thread, space, time_ns, ..Counts::default() }, 0);
            for &((start, size, epoch, taken), times) in runs {
                counts
                    .start_steps
                    .push(start.wrapping_sub(std::mem::replace(&mut before, start)) as i64);
                counts.sizes.push(size);
                counts.epochs.push(epoch);
                counts.taken.push(taken);
                counts.times.push(times);
            }
            self.output.write(counts);
        }
    }
}
