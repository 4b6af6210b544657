//! Decides how much of the stack each sample copies.
//!
//! Too little cuts stacks, and too much costs the target time. Need alone decides: when the recorder
//! cannot keep up, it keeps fewer samples rather than less of each.

/// The sizes to choose from. The last is the most that the kernel allows.
pub const SIZES: [u32; 4] = [1 << 10, 4 << 10, 16 << 10, 65_528];
const LARGEST: usize = SIZES.len() - 1;

/// A size is too small once it cuts this share of stacks.
const TOLERATED_CUTS: f64 = 0.002;
/// Stacks to see before shrinking. It doubles whenever shrinking turns out to be a mistake.
const FIRST_WINDOW: u64 = 250;

/// For each size, how many stacks it was the smallest to suffice for.
pub type Needs = [u64; SIZES.len()];

pub fn tally(needed_bytes: &[u64]) -> Needs {
    let mut needs = Needs::default();
    for &bytes in needed_bytes {
        needs[SIZES.partition_point(|&size| u64::from(size) < bytes).min(LARGEST)] += 1;
    }
    needs
}

pub struct StackSizer {
    /// The most that a ring has room for.
    largest: usize,
    wanted: usize,
    /// It has started at the largest for want of evidence, and not because of any.
    is_guess: bool,
    seen: Needs,
    window: u64,
    /// The most threads that have been ready to run on each CPU.
    crowd: usize,
}

impl StackSizer {
    pub fn new(ring_size: usize) -> Self {
        let largest =
            SIZES.partition_point(|&size| 4 * size as usize <= ring_size).saturating_sub(1);
        Self {
            largest,
            wanted: largest,
            is_guess: true,
            seen: Needs::default(),
            window: FIRST_WINDOW,
            crowd: 1,
        }
    }

    /// An index into [`SIZES`].
    pub fn choice(&self) -> usize {
        self.wanted
    }

    /// The highest that it can be.
    pub fn largest(&self) -> usize {
        self.largest
    }

    /// The bytes that there is some reason to think stacks need.
    pub fn likely_need(&self) -> u32 {
        SIZES[if self.is_guess { 0 } else { self.wanted }]
    }

    pub fn note_needs(&mut self, needs: Needs) {
        self.seen.iter_mut().zip(needs).for_each(|(seen, more)| *seen += more);
        let total: u64 = self.seen.iter().sum();
        let suffices = |size: usize| {
            self.seen[size + 1..].iter().sum::<u64>() as f64 <= total as f64 * TOLERATED_CUTS
        };
        let smallest = (0..self.largest).find(|&size| suffices(size)).unwrap_or(self.largest);
        self.is_guess &= smallest < self.largest && total < self.window;
        if smallest > self.wanted {
            // A stack that was cut does not show how much it needed.
            self.window = self.window.saturating_mul(2);
            self.start_over();
        } else if total >= self.window {
            (self.wanted, self.seen) = (smallest, Needs::default());
        }
    }

    /// A new crowd of threads may need more, and in a crowd it takes long to hear of that.
    pub fn note_crowding(&mut self, threads_per_cpu: usize) {
        if threads_per_cpu > 2 * self.crowd {
            self.crowd = threads_per_cpu;
            self.start_over();
        }
    }

    fn start_over(&mut self) {
        (self.wanted, self.seen) = (self.largest, Needs::default());
        self.is_guess = false;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_grows_at_once_and_shrinks_on_evidence() {
        let mut sizer = StackSizer::new(512 << 10);
        sizer.note_needs(tally(&[300; 100]));
        assert_eq!(sizer.choice(), LARGEST);
        sizer.note_needs(tally(&[300; 150]));
        assert_eq!(SIZES[sizer.choice()], 1 << 10);
        sizer.note_needs(tally(&[300, 1025]));
        assert_eq!(sizer.choice(), LARGEST);
        sizer.note_needs(tally(&[3000; 500]));
        assert_eq!(SIZES[sizer.choice()], 4 << 10);
    }

    #[test]
    fn a_crowd_gets_the_largest_copy_until_its_stacks_have_been_seen() {
        let mut sizer = StackSizer::new(512 << 10);
        for (threads_per_cpu, size) in [(2, 0), (100, LARGEST), (150, 0)] {
            sizer.note_needs(tally(&[300; 250]));
            sizer.note_crowding(threads_per_cpu);
            assert_eq!(sizer.choice(), size);
        }
    }
}
