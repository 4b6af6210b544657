//! Virtual time while a CPU sleeps, which no count of instructions gives.

use coreglass_isa::system::Role;
use coreglass_model::event::GuestKind;
use foldhash::HashMap;

use super::Machine;
use crate::context::NOBODY;
use crate::inferences::{Counts, Tick};
use crate::watcher::Watcher;

/// Firmware may sleep with interrupts masked, and run this much before it takes the one that woke it.
const WAKING_INSTRUCTIONS: u64 = 100;
const FEWEST_INTERVALS: usize = 3;
const MOST_INTERVALS: usize = 256;
/// Three in four intervals must be within one part in this many of the median.
const STEADINESS: u64 = 50;

#[derive(Default)]
struct Beat {
    /// The CPU, the time and the count of sleeps when it last came.
    last: Option<(u32, u64, u64)>,
    /// Those with no sleep in them.
    intervals_ps: Vec<u64>,
    wakes: u64,
}

/// When each handler comes, by its address, and when each task last had a CPU.
#[derive(Default)]
pub struct Beats {
    handlers: HashMap<u64, Beat>,
    left_ps: HashMap<u32, u64>,
}

impl<W: Watcher> Machine<'_, W> {
    fn sleep_until(&mut self, until_ps: u64) {
        let now = self.now();
        if until_ps > now.time_ps {
            self.vacate();
            self.watcher.occupied(now.cpu, NOBODY, now.time_ps..until_ps);
            self.cpu.slept_ps += until_ps - now.time_ps;
            self.cpu.since_ps = until_ps;
        }
    }

    /// The time of the CPU that is furthest on.
    fn latest_ps(&self) -> u64 {
        let step_ps = self.setting.instruction_ps;
        let time = |cpu: &super::Cpu| {
            cpu.instructions.saturating_mul(step_ps).saturating_add(cpu.slept_ps)
        };
        self.others.values().map(time).max().unwrap_or(0)
    }

    /// A CPU that starts late starts at the others' time.
    pub(super) fn join_the_others(&mut self) {
        self.cpu.slept_ps += self.latest_ps().saturating_sub(self.now().time_ps);
        self.cpu.since_ps = self.now().time_ps;
    }

    /// A task that comes from another CPU cannot run before it has left that one.
    pub(super) fn catch_up_with(&mut self, before: u32, task: u32) {
        if !self.others.is_empty() && before != task {
            let left_ps = self.cpu.episode.map_or(self.now().time_ps, |episode| episode.start_ps);
            self.beats.left_ps.insert(before, left_ps);
            self.sleep_until(self.beats.left_ps.get(&task).copied().unwrap_or(0));
        }
    }

    pub(super) fn sleep_as_told(&mut self, ns: u64) {
        self.outcome.sleeps_are_told = true;
        // QEMU's CPUs also wait while it starts, and for work of its own.
        let last = self.state().last;
        let has_asked = matches!(self.blocks.get(last).ending, Role::Sleep | Role::SystemCall);
        if !has_asked && self.kind() != GuestKind::Told {
            return;
        }
        self.sleep_until(self.now().time_ps.saturating_add(ns.saturating_mul(1000)));
    }

    /// The last block has ended by waiting for an interrupt, and the CPU runs again.
    pub(super) fn doze(&mut self) {
        self.give_way();
        self.outcome.sleeps += 1;
        self.cpu.asleep_at = Some(self.cpu.instructions);
        if !self.outcome.sleeps_are_told && self.inferred.tick.is_none() {
            self.watcher.lost_time();
            self.sleep_until(self.latest_ps());
            self.mark_sleep();
        }
    }

    pub(super) fn doze_to_the_end(&mut self) {
        let last = self.state().last;
        if self.blocks.get(last).ending == Role::Sleep {
            self.sleep_until(self.latest_ps());
            self.mark_sleep();
        }
    }

    /// Where the length is unknown, the time of the instruction that sleeps stands for the sleep.
    fn mark_sleep(&mut self) {
        let now = self.now();
        let from_ps = now.time_ps.saturating_sub(self.setting.instruction_ps);
        if from_ps >= self.cpu.since_ps {
            if from_ps > self.cpu.since_ps {
                let occupant = if now.is_idle { NOBODY } else { now.context };
                self.watcher.occupied(now.cpu, occupant, self.cpu.since_ps..from_ps);
            }
            self.watcher.occupied(now.cpu, NOBODY, from_ps..now.time_ps);
            self.cpu.since_ps = now.time_ps;
        }
    }

    /// The handler at `entry` is about to start. If the tick ends a sleep, that lasted until it was due, and
    /// for as many more as the kernel goes on to count.
    pub(super) fn wake_for(&mut self, entry: u64) {
        let slept = self.cpu.asleep_at.take();
        let wakes = slept.is_some_and(|at| self.cpu.instructions - at <= WAKING_INSTRUCTIONS);
        let is_tick = self.inferred.tick.is_some_and(|tick| tick.entry == entry);
        if is_tick || wakes && self.inferred.tick.is_some() {
            self.recount(wakes.then_some(self.outcome.sleeps));
        }
        if !wakes {
            return;
        }
        self.beats.handlers.entry(entry).or_default().wakes += 1;
        let Some((tick, last_ps)) = self.inferred.tick.zip(self.cpu.tick_ps) else {
            return self.sleep_until(self.latest_ps());
        };
        let Counts { by_sleep, usual } = &self.inferred.counts;
        let counted = by_sleep.get(&self.outcome.sleeps);
        let counted_ps = counted.map(|counted| tick.period_ps.saturating_mul(*counted) / usual);
        if is_tick {
            self.sleep_until(last_ps.saturating_add(counted_ps.unwrap_or(tick.period_ps)));
        } else {
            let until_ps = last_ps.saturating_add(counted_ps.unwrap_or(0));
            self.cpu.tick_ps = Some(until_ps);
            self.watcher.lost_time();
            self.sleep_until(until_ps.max(self.latest_ps()));
        }
    }

    /// A handler that nobody asked for has run.
    pub(super) fn beat(&mut self, entry: u64, entered_ps: u64) {
        if self.inferred.tick.is_some_and(|tick| tick.entry == entry) {
            self.cpu.tick_ps = Some(entered_ps);
        }
        let (beat, sleeps) = (self.beats.handlers.entry(entry).or_default(), self.outcome.sleeps);
        if beat.last.is_some_and(|(cpu, ..)| cpu != self.number) {
            return;
        }
        if let Some((_, before_ps, slept)) = beat.last.replace((self.number, entered_ps, sleeps))
            && slept == sleeps
            && beat.intervals_ps.len() < MOST_INTERVALS
        {
            beat.intervals_ps.push(entered_ps.saturating_sub(before_ps));
        }
    }

    pub(super) fn learn_tick(&mut self) {
        self.learn_counts();
        if self.inferred.tick.is_some() || self.outcome.sleeps_are_told {
            return;
        }
        let steady = |(&entry, beat): (&u64, &mut Beat)| {
            let intervals = &mut beat.intervals_ps;
            intervals.sort_unstable();
            let period_ps = *intervals.get(intervals.len() / 2)?;
            let near = intervals
                .iter()
                .filter(|interval| interval.abs_diff(period_ps) <= period_ps / STEADINESS);
            let is_steady = near.count() * 4 >= intervals.len() * 3;
            (is_steady && intervals.len() >= FEWEST_INTERVALS && beat.wakes > 0)
                .then_some((beat.wakes, entry, period_ps))
        };
        let best = self.beats.handlers.iter_mut().filter_map(steady).max();
        self.inferred.tick = best.map(|(_, entry, period_ps)| Tick { entry, period_ps });
        self.inferred.is_revised |= best.is_some();
    }
}
