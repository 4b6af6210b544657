//! How large SPE's buffer must be, and how its records are got out in time.

use coreglass_model::units::{MILLISECOND, SECOND};

/// Two seconds of records at the usual rate.
const USUAL_SIZE: usize = 128 << 10;
const SHORTEST_INTERVAL_NS: u64 = 60 * MILLISECOND;
/// Sampling pauses during a handover, so they are this many times their own length apart.
const INTERVALS_A_HANDOVER: u64 = 50;
/// Other records wait in memory for the next handover.
const LONGEST_INTERVAL_NS: u64 = SECOND;

/// The kernel lets the hardware fill only whole pages, and never the one that holds the byte before
/// the reader's place. With two pages it would stop for lack of room each time that one is full.
pub fn smallest_size(page_size: usize) -> usize {
    4 * page_size
}

/// The bytes to ask for.
pub fn usual_size(page_size: usize) -> usize {
    USUAL_SIZE.max(smallest_size(page_size))
}

/// Makes the kernel hand over records, and knows up to when it has.
///
/// By itself it does so only when a page is full or the event leaves its CPU. For a busy thread with
/// few samples that can take any time, and meanwhile its heap blocks are freed and used again.
#[derive(Debug, Default)]
pub struct Handover {
    complete_ns: u64,
    due_ns: u64,
}

impl Handover {
    /// If it is time, calls `restart`, which must switch the events off and on again.
    pub fn force_if_due(&mut self, clock: impl Fn() -> u64, restart: impl FnOnce()) {
        let start_ns = clock();
        if start_ns >= self.due_ns {
            restart();
            let interval_ns = (clock() - start_ns) * INTERVALS_A_HANDOVER;
            self.due_ns = start_ns + interval_ns.clamp(SHORTEST_INTERVAL_NS, LONGEST_INTERVAL_NS);
            self.complete_ns = start_ns;
        }
    }

    /// Every record from before this time can be read.
    pub fn complete_ns(&self) -> u64 {
        self.complete_ns
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn the_buffer_has_four_pages_of_any_size() {
        let sizes = [4 << 10, 16 << 10, 64 << 10].map(usual_size);
        assert_eq!(sizes, [128 << 10, 128 << 10, 256 << 10]);
    }

    /// The times of the handovers in a second and a half, if each takes so long.
    fn handovers_ms(length_ms: u64) -> Vec<u64> {
        let (mut handover, mut times) = (Handover::default(), vec![]);
        for ms in (20..1500).step_by(20) {
            let now_ms = Cell::new(ms);
            let restart = || times.push(now_ms.replace(ms + length_ms));
            handover.force_if_due(|| now_ms.get() * MILLISECOND, restart);
            assert_eq!(Some(&(handover.complete_ns() / MILLISECOND)), times.last());
        }
        times
    }

    #[test]
    fn time_is_complete_only_up_to_the_last_handover_and_slow_ones_are_rarer() {
        assert_eq!(handovers_ms(0)[..3], [20, 80, 140]);
        assert_eq!(handovers_ms(10), [20, 520, 1020]);
        assert_eq!(handovers_ms(100), [20, 1020]);
    }
}
