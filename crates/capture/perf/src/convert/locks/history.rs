//! What the threads of a process have lately done, from which a lock's holder and its stack are found.

use std::collections::VecDeque;
use std::ops::Range;

use coreglass_model::event::Cut;
use coreglass_model::units::MICROSECOND;
use foldhash::HashMap;

/// A woken thread that finds a CPU free runs within this time.
const WAKE_LATENCY_NS: u64 = 150 * MICROSECOND;

pub type Stack = (u32, Cut);

/// All in order of time.
#[derive(Default)]
struct Past {
    /// Its times on a CPU. The last may have no end yet.
    stays: VecDeque<Range<u64>>,
    samples: VecDeque<(u64, Stack)>,
    /// Its waits whose stacks were caught, likewise.
    sleeps: VecDeque<(Range<u64>, Stack)>,
    /// When its waits ended.
    wakes: VecDeque<u64>,
}

/// By thread.
#[derive(Default)]
pub struct History(HashMap<u32, Past>);

impl History {
    pub fn note_stay(&mut self, tid: u32, time_ns: u64, begins: bool) {
        let stays = &mut self.0.entry(tid).or_default().stays;
        match stays.back_mut().filter(|stay| stay.end == u64::MAX) {
            Some(_) if begins => {}
            Some(stay) => stay.end = time_ns,
            None => stays.push_back(time_ns..if begins { u64::MAX } else { time_ns }),
        }
    }

    pub fn note_sample(&mut self, tid: u32, time_ns: u64, stack: Stack) {
        self.note_stay(tid, time_ns, true);
        self.0.entry(tid).or_default().samples.push_back((time_ns, stack));
    }

    pub fn note_sleep(&mut self, tid: u32, since_ns: u64, stack: Stack) {
        let sleeps = &mut self.0.entry(tid).or_default().sleeps;
        if sleeps.back().is_none_or(|(span, _)| span.start != since_ns) {
            sleeps.push_back((since_ns..u64::MAX, stack));
        }
    }

    pub fn note_wake(&mut self, tid: u32, time_ns: u64) {
        let Past { sleeps, wakes, .. } = self.0.entry(tid).or_default();
        sleeps.back_mut().into_iter().for_each(|(span, _)| span.end = span.end.min(time_ns));
        wakes.push_back(time_ns);
    }

    /// How long before now, which is `time_ns`, a thread was last on a CPU.
    pub fn lead_ns(&self, tid: u32, time_ns: u64) -> Option<u64> {
        Some(time_ns.saturating_sub(self.0.get(&tid)?.stays.back()?.end))
    }

    /// The threads that had run just before `time_ns`, and so may have woken one that runs then. With each comes whether it had
    /// also just come onto a CPU or left one.
    pub fn wakers(&self, time_ns: u64) -> impl Iterator<Item = (u32, bool)> {
        let since_ns = time_ns.saturating_sub(WAKE_LATENCY_NS);
        self.0.iter().filter_map(move |(&tid, Past { stays, .. })| {
            let stay =
                stays.get(stays.partition_point(|stay| stay.start <= time_ns).checked_sub(1)?)?;
            (stay.end >= since_ns).then_some((tid, stay.start >= since_ns || stay.end <= time_ns))
        })
    }

    /// The time around `time_ns` in which none of these `threads` woke.
    pub fn between_wakes(&self, threads: impl Iterator<Item = u32>, time_ns: u64) -> Range<u64> {
        threads.filter_map(|tid| self.0.get(&tid)).fold(0..u64::MAX, |span, Past { wakes, .. }| {
            let later = wakes.partition_point(|&wake_ns| wake_ns <= time_ns);
            let [before, after] =
                [later.wrapping_sub(1), later].map(|index| wakes.get(index).copied());
            span.start.max(before.unwrap_or(0))..span.end.min(after.unwrap_or(u64::MAX))
        })
    }

    /// Where a thread was at `time_ns`: asleep, or else as in its nearest sample `within` a time around that.
    pub fn stack_at(&self, tid: u32, time_ns: u64, within: Range<u64>) -> Option<Stack> {
        let Past { sleeps, samples, .. } = self.0.get(&tid)?;
        let sleep = sleeps.get(sleeps.partition_point(|(span, _)| span.end <= time_ns));
        if let Some(&(_, stack)) = sleep.filter(|(span, _)| span.start <= time_ns) {
            return Some(stack);
        }
        let later = samples.partition_point(|&(sampled_ns, _)| sampled_ns <= time_ns);
        let near =
            [later.wrapping_sub(1), later].into_iter().filter_map(|index| samples.get(index));
        // The end of a wait comes a little after the release.
        let held = within.start..within.end.saturating_sub(WAKE_LATENCY_NS / 3);
        let near = near.filter(|(sampled_ns, _)| held.contains(sampled_ns));
        near.min_by_key(|(sampled_ns, _)| sampled_ns.abs_diff(time_ns)).map(|&(_, stack)| stack)
    }

    pub fn forget_before(&mut self, time_ns: u64) {
        self.0.retain(|_, Past { stays, samples, sleeps, wakes }| {
            stays.drain(..stays.partition_point(|stay| stay.end < time_ns));
            samples.drain(..samples.partition_point(|&(sampled_ns, _)| sampled_ns < time_ns));
            sleeps.drain(..sleeps.partition_point(|(span, _)| span.end < time_ns));
            wakes.drain(..wakes.partition_point(|&wake_ns| wake_ns < time_ns));
            stays.len() + samples.len() + sleeps.len() + wakes.len() > 0
        });
    }
}
