//! Runs a finer timer in short bursts while threads die too young for the ordinary one.
//!
//! Each burst is followed by a rest, so that bursts take no more samples than the ordinary timer does.

use std::hash::BuildHasher;

use coreglass_linux::perf::abi::{Attr, flag};
use coreglass_linux::system::monotonic_ns;
use coreglass_model::units::{MILLISECOND, SECOND};
use coreglass_perf::record::{Body, Record};
use foldhash::quality::FixedState;

use super::descriptors::{Burst, Descriptors, Role};
use super::rings;
use crate::pipeline::BATCH_INTERVAL_NS;
use crate::stack_size::SIZES;

const FINENESS: u64 = 10;
const SHORTEST_PERIOD_NS: u64 = 100_000;
/// A plain burst ends once some CPU has given this many samples. A slower one is as long, since many short bursts see more of a life than a few long ones.
const ENOUGH_SAMPLES: u64 = 12;
/// Periods vary from so many percent of the usual one to as far above it, so that samples do not always fall at the same
/// points of a life. They start at the least, as the kernel may ignore any later change.
const LEAST_PERCENT: u64 = 60;
const READ_SLOWNESS: u64 = 4;
const LONGEST_NS: u64 = 100 * MILLISECOND;
/// A period in cycles is chosen for this clock. No CPU's is twice as fast.
const CYCLES_PER_NS: u64 = 3;

/// The period of bursts, unless the ordinary one is as fine as the kernel or the rings can bear.
pub fn period_ns(ordinary_ns: u64, most_hz: u64, ring_size: usize) -> Option<u64> {
    let period_ns = (ordinary_ns / FINENESS).max(SHORTEST_PERIOD_NS).max(3 * SECOND / most_hz);
    (2 * period_ns <= ordinary_ns && ring_size >= rings::USUAL).then_some(period_ns)
}

/// The events for bursts, from the `ordinary` one. A ring holds about a hundred plain samples.
pub fn events(
    ordinary: Attr,
    counts_cycles: bool,
    period_ns: u64,
    ring_size: usize,
    deepest: u32,
) -> [(Burst, Attr); 3] {
    let fitting =
        SIZES[..3].iter().rfind(|&&size| size as usize <= ring_size.max(2 * rings::USUAL) / 128);
    let usual = period_ns * if counts_cycles { CYCLES_PER_NS } else { 1 };
    let plain = Attr {
        period: usual * LEAST_PERCENT / 100,
        flags: ordinary.flags & !flag::FREQ,
        sample_stack_user: *fitting.unwrap_or(&SIZES[0]),
        ..ordinary
    };
    let deep = Attr { sample_stack_user: deepest, ..plain };
    let read = Attr { period: usual * slowness(Burst::Read), ..deep };
    [(Burst::Plain, plain), (Burst::Deep, deep), (Burst::Read, read)]
}

fn slowness(kind: Burst) -> u64 {
    if kind == Burst::Read { READ_SLOWNESS } else { 1 }
}

pub struct Bursts {
    /// The plain event's least period in its own unit, and its usual one in time.
    least_period: u64,
    period_ns: u64,
    /// How much of the stack one copies that is not deep.
    stack_size: u32,
    /// That of the last one.
    kind: Burst,
    /// When the one that is on began.
    began_ns: Option<u64>,
    /// When to look at it again, or else the end of the rest.
    next_ns: u64,
    /// Its samples, by ring.
    taken: Vec<u64>,
    count: u64,
    /// A thread that was born as the last one ended may have missed that.
    stop_to_repeat: bool,
}

impl Bursts {
    pub fn new(event: &Attr, period_ns: u64, rings: usize) -> Self {
        let taken = vec![0; rings];
        Self {
            least_period: event.period,
            period_ns,
            stack_size: event.sample_stack_user,
            kind: Burst::Plain,
            began_ns: None,
            next_ns: 0,
            taken,
            count: 0,
            stop_to_repeat: false,
        }
    }

    pub fn note_sample(&mut self, ring: usize) {
        self.taken[ring] += 1;
    }

    /// When to call [`Self::steer`] at the latest.
    pub fn due_ns(&self) -> u64 {
        if self.began_ns.is_some() || self.stop_to_repeat { self.next_ns } else { u64::MAX }
    }

    /// Begins or ends one if that is due, and gives the record that says so.
    /// `ordinary_ns` is the period of the ordinary timer now, and `needed_bytes` what stacks are likely to need. With `is_read`, interpreters have brief threads.
    pub fn steer(
        &mut self,
        descriptors: &mut Descriptors,
        is_wanted: bool,
        ordinary_ns: u64,
        needed_bytes: u32,
        is_read: bool,
    ) -> Option<Record> {
        let (now_ns, taken) = (monotonic_ns(), self.taken.iter().copied().max().unwrap_or(0));
        let (role, slowness) = (Role::Burst(self.kind), slowness(self.kind));
        match self.began_ns {
            Some(began_ns)
                if is_wanted
                    && taken * slowness < ENOUGH_SAMPLES
                    && now_ns < began_ns + LONGEST_NS =>
            {
                self.next_ns = now_ns
                    + (now_ns - began_ns).clamp(
                        ENOUGH_SAMPLES * self.period_ns / 2,
                        BATCH_INTERVAL_NS.max(ENOUGH_SAMPLES * self.period_ns),
                    );
                return None;
            }
            Some(began_ns) => {
                let _ = descriptors.set_enabled(role, false);
                self.count += 1;
                let percent = LEAST_PERCENT + self.count * 31 % (2 * (100 - LEAST_PERCENT) + 1);
                let _ = descriptors
                    .set_period(role, self.least_period * slowness * percent / LEAST_PERCENT);
                // Samples that CPUs took side by side need no longer a rest.
                let in_turn =
                    self.taken.iter().sum::<u64>().min(
                        (now_ns - began_ns) * 100 / (self.period_ns * slowness * LEAST_PERCENT),
                    );
                // Rests of one length would fall into step with threads that follow one another.
                let percent = FixedState::default().hash_one(now_ns) % 201;
                self.next_ns = now_ns + in_turn * ordinary_ns * percent / 100;
                (self.began_ns, self.stop_to_repeat) = (None, true);
            }
            None if is_wanted && now_ns >= self.next_ns => {
                self.kind = match needed_bytes > self.stack_size {
                    _ if is_read => Burst::Read,
                    true => Burst::Deep,
                    false => Burst::Plain,
                };
                if role != Role::Burst(self.kind) {
                    let _ = descriptors.set_enabled(role, false);
                }
                // If it fails for some thread, that one borrows from the others.
                let _ = descriptors.set_enabled(Role::Burst(self.kind), true);
                self.taken.fill(0);
                self.next_ns = monotonic_ns() + (ENOUGH_SAMPLES + 4) * self.period_ns;
                self.began_ns = Some(now_ns);
            }
            None => {
                if now_ns >= self.next_ns && std::mem::take(&mut self.stop_to_repeat) {
                    let _ = descriptors.set_enabled(role, false);
                }
                return None;
            }
        }
        // Only the time in which every thread had it on counts.
        let is_on = self.began_ns.is_some();
        let time_ns = if is_on { monotonic_ns() } else { now_ns };
        let period_ns = self.period_ns * self::slowness(self.kind);
        Some(Record { time_ns, pid: 0, tid: 0, body: Body::Burst { is_on, period_ns } })
    }
}
