//! Tells when signals come too fast for a traced thread to run.
//!
//! A signal *starves* a thread if it comes before that has run one instruction since it was sent on, or
//! since a handler returned. A timer that is quicker than our stops starves it for ever, and one that is nearly
//! as quick lets it creep. If the handler does not block its own signal, the frames also pile up.

use coreglass_model::units::{MILLISECOND, SECOND};

const LONGEST_NS: u64 = SECOND;
/// A thread creeps if it gets to run in less than one part in so many of the time. That goes only for timers: a
/// program may have queued other signals itself, so with those any progress counts.
const CREEPING: u64 = 8;
/// A thread that has not been starved for so long has been running.
const LONGEST_PAUSE_NS: u64 = 100 * MILLISECOND;
/// A handler's frame is larger than this.
const FRAME: u64 = 512;
/// Frames of a few kB each must not exhaust a thread's stack.
const MOST_PILED: u32 = 16;

/// A signal that has starved a thread.
#[derive(Clone, Copy)]
pub struct Starving {
    pub signal: i32,
    pub is_from_timer: bool,
    /// The stack pointer that it found.
    pub stack: u64,
    pub time_ns: u64,
}

#[derive(Default)]
pub struct Storm {
    /// The highest stack pointer at which the thread has been starved of late. Far below that it is
    /// taken to be in a handler, where it makes no headway.
    base: u64,
    /// When it was first and last starved there.
    since_ns: u64,
    base_ns: u64,
    /// When it was last starved at all, and whether it has run at its base since.
    last_ns: u64,
    has_run: bool,
    /// The time between starving signals, where it has run in between.
    running_ns: u64,
    has_timer: bool,
    /// The last signal, unless the thread has run since, and how many of its frames lie beneath.
    pile: Option<(Starving, u32)>,
}

impl Storm {
    /// The thread has been found running, with this `stack` pointer.
    pub fn note_progress(&mut self, stack: u64) {
        self.has_run |= self.is_at_base(stack);
        self.pile = None;
    }

    fn is_at_base(&self, stack: u64) -> bool {
        stack.saturating_add(FRAME) > self.base
    }

    /// Gives whether the thread must be let go.
    pub fn starves(&mut self, now: Starving) -> bool {
        let is_on_top = |(last, _): &(Starving, u32)| {
            now.is_from_timer && last.signal == now.signal && now.stack < last.stack
        };
        let piled = self.pile.filter(is_on_top).map_or(0, |(_, piled)| piled + 1);
        let [pause_ns, gap_ns] =
            [self.base_ns, self.last_ns].map(|ns| now.time_ns.saturating_sub(ns));
        self.running_ns += if self.has_run { gap_ns } else { 0 };
        let lasted_ns = now.time_ns.saturating_sub(self.since_ns);
        let tolerated_ns = if self.has_timer { lasted_ns / CREEPING } else { 0 };
        if pause_ns > LONGEST_PAUSE_NS || self.running_ns > tolerated_ns {
            *self = Self { since_ns: now.time_ns, ..Self::default() };
        }
        if self.is_at_base(now.stack) {
            (self.base, self.base_ns) = (self.base.max(now.stack), now.time_ns);
        }
        (self.pile, self.last_ns, self.has_run) = (Some((now, piled)), now.time_ns, false);
        self.has_timer |= now.is_from_timer;
        piled >= MOST_PILED || now.time_ns.saturating_sub(self.since_ns) > LONGEST_NS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STACK: u64 = 1 << 30;

    /// Whether three seconds are a storm, with a signal every 100 us that starves the thread or else finds
    /// it running, each at some depth.
    fn is_storm(is_from_timer: bool, signals: impl Fn(u64) -> Option<(bool, u64)>) -> bool {
        let mut storm = Storm::default();
        (1..30_000).any(|count| match signals(count) {
            Some((true, frames)) => {
                let (stack, time_ns) = (STACK - frames * 4096, SECOND + count * 100_000);
                storm.starves(Starving { signal: 1, is_from_timer, stack, time_ns })
            }
            running => {
                running.iter().for_each(|(_, frames)| storm.note_progress(STACK - frames * 4096));
                false
            }
        })
    }

    #[test]
    fn a_thread_that_stands_still_or_creeps_under_a_timer_is_in_a_storm() {
        assert!(is_storm(false, |_| Some((true, 0))));
        assert!(is_storm(true, |count| Some((count % 30 > 0, 0))));
        assert!(!is_storm(true, |count| Some((count % 5 > 0, 0))));
        assert!(!is_storm(false, |count| Some((count % 30 > 0, 0))));
    }

    #[test]
    fn bursts_are_no_storm_if_the_thread_runs_between_them() {
        for period in [1500, 15_000] {
            let burst = |count| (count % period < 1000).then_some((count % period > 0, 0));
            assert!(!is_storm(true, burst));
        }
    }

    #[test]
    fn running_in_a_handler_is_no_progress_but_running_deeper_for_good_is() {
        assert!(is_storm(true, |count| Some((count % 2 == 0, count % 2))));
        assert!(!is_storm(true, |count| Some((count % 2 == 1, u64::from(count > 1)))));
    }

    #[test]
    fn a_timer_s_frames_may_not_pile_up() {
        let pile = |height| move |count| (count < 1000).then_some((true, count % height));
        assert!(is_storm(true, pile(20)));
        assert!(!is_storm(true, pile(3)));
        assert!(!is_storm(false, pile(20)));
    }
}
