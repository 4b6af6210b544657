//! Keeps the timeouts of waits that we have made the kernel repeat.
//!
//! A repeated `epoll_wait` would wait its whole time again, and so never end if a signal that is
//! ignored came often enough. The thread is interrupted when the time is really up, and told so.

use std::collections::BTreeSet;

use coreglass_linux::ptrace::Tracee;
use coreglass_linux::system::{monotonic_ns, time_stamp};
use coreglass_pt::packet::TSC_MASK;

use super::{Doing, Engine};
use crate::calls::Call;
use crate::registers::{RAX, Registers};

pub struct Timeouts {
    /// The time-stamp counter and the monotonic clock at one moment, to compare their rates.
    origin: (u64, u64),
    /// When to interrupt which thread. It does no harm if its wait is over by then.
    alarms: BTreeSet<(u64, u32)>,
}

impl Timeouts {
    pub fn new() -> Self {
        Self { origin: (time_stamp(), monotonic_ns()), alarms: BTreeSet::new() }
    }

    fn elapsed_ns(&self, since_ticks: u64) -> u64 {
        let (ticks, ns) = (time_stamp(), monotonic_ns());
        let ns_per_tick = (ns - self.origin.1) as f64 / ticks.wrapping_sub(self.origin.0) as f64;
        match ticks.wrapping_sub(since_ticks) & TSC_MASK {
            // The counters of two CPUs may differ a little.
            elapsed if elapsed > TSC_MASK / 2 => 0,
            elapsed => (elapsed as f64 * ns_per_tick) as u64,
        }
    }
}

impl Engine {
    /// By when, on the monotonic clock, [`Self::poll`] should be called.
    pub fn due_ns(&self) -> u64 {
        self.timeouts.alarms.first().map_or(u64::MAX, |&(due_ns, _)| due_ns)
    }

    /// The thread's call is about to be repeated, unless this finds that its time is up.
    pub(super) fn keep_timeout(&mut self, tid: u32, registers: &mut Registers) {
        let (Some(server), Some(number)) = (self.server_of(tid), registers.call_number()) else {
            return;
        };
        let space = server.space();
        let call = Call::new(number as u64, registers);
        let (timeout, made) =
            (call.timeout(&|address, bytes| space.peek(address, bytes)), space.call_ticks(tid));
        drop(space);
        let (Some((timeout_ns, result)), Some(made)) = (timeout, made) else { return };
        self.timeouts.alarms.retain(|&(_, other)| other != tid);
        match timeout_ns.checked_sub(self.timeouts.elapsed_ns(made)) {
            Some(left_ns) => {
                _ = self.timeouts.alarms.insert((monotonic_ns().saturating_add(left_ns), tid))
            }
            None => registers[RAX] = result as u64,
        }
    }

    pub(super) fn sound_alarms(&mut self) {
        while self.due_ns() <= monotonic_ns()
            && let Some((_, tid)) = self.timeouts.alarms.pop_first()
        {
            if self
                .threads
                .get(&tid)
                .is_some_and(|thread| matches!(thread.doing, Doing::Translated))
            {
                let _ = Tracee(tid).interrupt();
            }
        }
    }
}
