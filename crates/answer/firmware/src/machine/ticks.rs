//! What a kernel's count of its ticks tells: how many of them a sleep has lasted, and when one that it
//! has put off was due.

use std::collections::VecDeque;

use super::Machine;
use crate::inferences::Counts;
use crate::watcher::Watcher;

const MOST_OWED: usize = 1 << 16;
const MOST_SAMPLES: usize = 256;
/// A kernel makes ready each task that a tick is for within so many instructions of the one before.
const TICK_INSTRUCTIONS: u64 = 1000;

/// A tick that was put off, and that a task is making up for.
#[derive(Clone, Copy)]
struct Belated {
    due_ps: u64,
    function: u32,
    /// The CPU's count of instructions when it was counted, or last made a task ready.
    at: u64,
}

#[derive(Default)]
pub struct Ticks {
    /// When each handler began whose tick has been put off.
    owed_ps: VecDeque<u64>,
    belated: Option<Belated>,
    /// Those counted since the tick's handler last began or the CPU last woke, and which sleep that ended.
    counted: u64,
    sleep: Option<u64>,
    /// The same from one run of that handler to the next, with no sleep between.
    awake: Vec<u64>,
    found: Counts,
}

impl<W: Watcher> Machine<'_, W> {
    pub(super) fn kernel_counts(&mut self, count: u32) {
        let (is_handler, last) = (self.identity().is_handler, self.state().last);
        let now_ps = if is_handler { self.state().entered_ps } else { self.now().time_ps };
        let ticks = &mut self.ticks;
        (ticks.counted, ticks.belated) = (ticks.counted.saturating_add(count.into()), None);
        match count {
            0 => ticks.owed_ps.extend((ticks.owed_ps.len() < MOST_OWED).then_some(now_ps)),
            _ if is_handler => ticks.owed_ps.clear(),
            1 => {
                let (function, at) = (self.blocks.get(last).function, self.cpu.instructions);
                ticks.belated =
                    ticks.owed_ps.pop_front().map(|due_ps| Belated { due_ps, function, at });
            }
            _ => {}
        }
    }

    /// When the tick was due that the present task is making up for, if it is.
    pub(super) fn belated_ps(&mut self) -> Option<u64> {
        let (old, at) = (self.ticks.belated.take()?, self.cpu.instructions);
        let (last, caller) =
            (self.state().last, self.state().frames.last().map(|frame| frame.caller));
        let is_within =
            self.blocks.get(last).function == old.function || caller == Some(old.function);
        self.ticks.belated = (is_within && at.abs_diff(old.at) <= TICK_INSTRUCTIONS)
            .then_some(Belated { at, ..old });
        self.ticks.belated.map(|belated| belated.due_ps)
    }

    /// Starts to count anew, as the tick's handler begins, or as this sleep ends.
    pub(super) fn recount(&mut self, sleep: Option<u64>) {
        let Ticks { counted, sleep: old, awake, found, .. } = &mut self.ticks;
        match (std::mem::replace(old, sleep), std::mem::take(counted)) {
            (_, 0) => {}
            (Some(ended), counted) => _ = found.by_sleep.insert(ended, counted),
            (None, counted) => {
                awake.extend((sleep.is_none() && awake.len() < MOST_SAMPLES).then_some(counted))
            }
        }
    }

    /// For the next pass.
    pub(super) fn learn_counts(&mut self) {
        self.recount(None);
        let Ticks { mut awake, mut found, .. } = std::mem::take(&mut self.ticks);
        awake.sort_unstable();
        found.usual = awake.get(awake.len() / 2).copied().unwrap_or(1);
        // Most kernels never skip a tick, and need no further pass.
        if found.by_sleep.values().all(|&counted| counted == found.usual) {
            found = Counts::default();
        }
        self.inferred.is_revised |= found != self.inferred.counts;
        self.inferred.counts = found;
    }
}
