//! Decides how much of the stack each sample copies.
//!
//! Too little cuts stacks. Too much costs the target time and fills the ring, and a sample that is
//! lost is worse than one that is cut, so pressure on the ring overrides need.

use coreglass_model::units::{MILLISECOND, SECOND};

/// The sizes to choose from. The last is the most that the kernel allows.
pub const SIZES: [u32; 4] = [1 << 10, 4 << 10, 16 << 10, 65_528];
const LARGEST: usize = SIZES.len() - 1;

/// A size is too small once it cuts this share of stacks.
const TOLERATED_CUTS: f64 = 0.002;
/// Stacks to see before shrinking. It doubles whenever shrinking turns out to be a mistake.
const FIRST_WINDOW: u64 = 250;
/// How long pressure holds the size down. It doubles whenever pressure comes back.
const FIRST_HOLD_NS: u64 = SECOND;
/// The size at the start lets a ring hold this much time.
const STARTING_SLACK_NS: u64 = 24 * MILLISECOND;

/// For each size, how many stacks it was the smallest to suffice for.
pub type Needs = [u64; SIZES.len()];

pub fn tally(needed_bytes: &[u64]) -> Needs {
    let mut needs = Needs::default();
    for &bytes in needed_bytes {
        needs[SIZES.partition_point(|&size| u64::from(size) < bytes).min(LARGEST)] += 1;
    }
    needs
}

/// The largest size at which a ring holds so many samples.
fn largest_for(ring_size: usize, samples: u64) -> usize {
    SIZES.partition_point(|&size| u64::from(size) * samples <= ring_size as u64).saturating_sub(1)
}

pub struct StackSizer {
    ring_size: usize,
    rate_hz: u64,
    wanted: usize,
    seen: Needs,
    window: u64,
    ceiling: usize,
    /// The most that a ring has room for, even with no pressure.
    highest_ceiling: usize,
    hold_ns: u64,
    held_until_ns: u64,
}

impl StackSizer {
    pub fn new(ring_size: usize, rate_hz: u64) -> Self {
        let highest_ceiling = largest_for(ring_size, 4);
        Self {
            ring_size,
            rate_hz,
            wanted: largest_for(ring_size, rate_hz * STARTING_SLACK_NS / SECOND),
            seen: Needs::default(),
            window: FIRST_WINDOW,
            ceiling: highest_ceiling,
            highest_ceiling,
            hold_ns: FIRST_HOLD_NS,
            held_until_ns: 0,
        }
    }

    /// An index into [`SIZES`].
    pub fn choice(&self) -> usize {
        self.wanted.min(self.ceiling)
    }

    pub fn note_needs(&mut self, needs: Needs) {
        self.seen.iter_mut().zip(needs).for_each(|(seen, more)| *seen += more);
        let total: u64 = self.seen.iter().sum();
        let suffices = |size: usize| {
            self.seen[size + 1..].iter().sum::<u64>() as f64 <= total as f64 * TOLERATED_CUTS
        };
        let smallest = (0..LARGEST).find(|&size| suffices(size)).unwrap_or(LARGEST);
        if smallest > self.wanted {
            self.window = self.window.saturating_mul(2);
        } else if total < self.window {
            return;
        }
        self.wanted = smallest;
        self.seen = Needs::default();
    }

    /// Makes room before the rings fill: with so many threads ready to run on each CPU, the reader
    /// may have to wait about a millisecond for each.
    pub fn note_crowding(&mut self, threads_per_cpu: u64, now_ns: u64) {
        let room =
            largest_for(self.ring_size, self.rate_hz * threads_per_cpu * MILLISECOND / SECOND);
        if room < self.ceiling {
            self.ceiling = room;
            self.held_until_ns = self.held_until_ns.max(now_ns + FIRST_HOLD_NS);
        }
    }

    /// `fullness` is that of the fullest ring when it was read, from 0 to 1.
    pub fn note_pressure(&mut self, fullness: f64, now_ns: u64) {
        if fullness > 0.5 {
            self.ceiling = self.choice().saturating_sub(if fullness > 0.8 { 2 } else { 1 });
            self.held_until_ns = now_ns + self.hold_ns;
            self.hold_ns = (self.hold_ns * 2).min(64 * SECOND);
        } else if now_ns >= self.held_until_ns && self.ceiling < self.highest_ceiling {
            self.ceiling += 1;
            self.held_until_ns = now_ns + FIRST_HOLD_NS;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_grows_at_once_and_shrinks_on_evidence() {
        let mut sizer = StackSizer::new(512 << 10, 997);
        assert_eq!(SIZES[sizer.choice()], 16 << 10);
        sizer.note_needs(tally(&[300; 100]));
        assert_eq!(SIZES[sizer.choice()], 16 << 10);
        sizer.note_needs(tally(&[300; 150]));
        assert_eq!(SIZES[sizer.choice()], 1 << 10);
        sizer.note_needs(tally(&[300, 1025]));
        assert_eq!(SIZES[sizer.choice()], 4 << 10);
    }

    #[test]
    fn a_crowd_of_threads_shrinks_it_before_anything_is_lost() {
        let mut sizer = StackSizer::new(512 << 10, 997);
        sizer.note_crowding(2, 0);
        assert_eq!(SIZES[sizer.choice()], 16 << 10);
        sizer.note_crowding(100, 0);
        assert_eq!(SIZES[sizer.choice()], 4 << 10);
    }

    #[test]
    fn pressure_overrides_need_for_a_while() {
        let mut sizer = StackSizer::new(512 << 10, 997);
        sizer.note_needs(tally(&[40_000]));
        sizer.note_pressure(1.0, 0);
        sizer.note_pressure(0.1, SECOND / 2);
        assert_eq!(SIZES[sizer.choice()], 4 << 10);
        sizer.note_pressure(0.1, 2 * SECOND);
        sizer.note_pressure(0.1, 4 * SECOND);
        assert_eq!(sizer.choice(), LARGEST);
    }
}
