//! How often one thread ran each piece of straight-line code.

use coreglass_model::event::{Counts, Repeat};
use coreglass_model::order::Order;
use foldhash::HashMap;

use crate::output::Output;
use crate::translate::{Path, StepKind};

/// So that an event stays well below the size of a chunk.
const RUNS_PER_EVENT: usize = 50_000;

/// Straight-line code: its start, its size, its epoch, and whether it ends by taking a branch.
type Run = (u64, u32, u32, bool);

pub struct Runs {
    thread: u32,
    space: u32,
    unsent: HashMap<Run, u64>,
    /// Of `rep` instructions, by address and epoch.
    rounds: HashMap<(u64, u32), u64>,
}

impl Runs {
    pub fn new(thread: u32, space: u32) -> Self {
        Self { thread, space, unsent: HashMap::default(), rounds: HashMap::default() }
    }

    pub fn add(&mut self, path: Path, epoch: u32, times: u64) {
        let mut start = None;
        for (index, step) in path.iter().enumerate() {
            let first = *start.get_or_insert(step.address);
            let taken = matches!(
                step.kind,
                StepKind::Jump | StepKind::Spin { .. } | StepKind::Branch { taken: true }
            );
            if taken || step.kind == StepKind::Computed || index + 1 == path.steps.len() {
                let total = self.unsent.entry((first, (step.end() - first) as u32, epoch, taken));
                let total = total.or_default();
                (*total, start) = (total.saturating_add(times), None);
            }
        }
    }

    pub fn add_rounds(&mut self, address: u64, epoch: u32, rounds: u64) {
        let total = self.rounds.entry((address, epoch)).or_default();
        *total = total.saturating_add(rounds);
    }

    pub fn discard(&mut self) {
        self.rounds.clear();
        self.unsent.clear();
    }

    /// Writes what has been added since the last time.
    pub fn send(&mut self, output: &Output) {
        let mut runs: Vec<_> = self.unsent.drain().collect();
        runs.order();
        let (thread, space, time_ns) = (self.thread, self.space, output.now_ns());
        let repeats =
            self.rounds.drain().map(|((address, epoch), rounds)| Repeat { address, epoch, rounds });
        for repeats in Vec::from_iter(repeats).chunks(RUNS_PER_EVENT) {
            output.write(Counts {
                thread,
                space,
                time_ns,
                repeats: repeats.into(),
                ..Counts::default()
            });
        }
        for runs in runs.chunks(RUNS_PER_EVENT) {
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
            output.write(counts);
        }
    }
}
