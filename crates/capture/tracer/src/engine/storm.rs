//! Tells when signals come too fast for a traced thread to run.
//!
//! A timer that is quicker than our stops would keep a thread in its handler for ever. One that is nearly
//! as quick lets it creep, a few instructions at a time.

use coreglass_model::units::SECOND;

const LONGEST_NS: u64 = SECOND;
const TIMERS: [i32; 3] = [libc::SIGALRM, libc::SIGVTALRM, libc::SIGPROF];
/// A thread creeps if it runs after fewer than one in so many of a timer's signals. Other signals may
/// have been queued by the program itself, so any progress counts.
const CREEPING: u64 = 10;

#[derive(Default)]
pub struct Storm {
    since_ns: u64,
    /// Since then: the signals that came before the thread could run an instruction, and the times that it did run.
    starved: u64,
    progress: u64,
}

impl Storm {
    pub fn note_progress(&mut self, times: u64) {
        self.progress += times;
    }

    /// A signal has come before the thread could run. Gives whether that has gone on for too long.
    pub fn starves(&mut self, signal: i32, now_ns: u64) -> bool {
        let tolerated = if TIMERS.contains(&signal) { self.starved / CREEPING } else { 0 };
        if self.starved == 0 || self.progress > tolerated {
            *self = Self { since_ns: now_ns, ..Self::default() };
        }
        self.starved += 1;
        now_ns - self.since_ns > LONGEST_NS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether three seconds of a signal every `period_ns` are a storm, if the thread runs after one in so many.
    fn is_storm(signal: i32, period_ns: u64, one_in: u64) -> bool {
        let mut storm = Storm::default();
        (1..3 * SECOND / period_ns).any(|count| {
            storm.note_progress(u64::from(count % one_in == 0));
            storm.starves(signal, count * period_ns)
        })
    }

    #[test]
    fn a_thread_that_stands_still_or_creeps_under_a_timer_is_in_a_storm() {
        assert!(is_storm(libc::SIGUSR1, 100_000, u64::MAX));
        assert!(is_storm(libc::SIGALRM, 100_000, 30));
        assert!(!is_storm(libc::SIGALRM, 100_000, 5));
        assert!(!is_storm(libc::SIGUSR1, 100_000, 30));
        assert!(!is_storm(libc::SIGALRM, SECOND / 2, 1));
    }
}
