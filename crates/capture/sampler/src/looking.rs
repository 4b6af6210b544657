//! Decides when to look at sleeping threads: after each batch, and in between while threads contend for locks.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use coreglass_linux::procfs::Procfs;
use coreglass_linux::system::monotonic_ns;
use coreglass_model::units::{MICROSECOND, MILLISECOND};
use coreglass_perf::convert::Converter;

use crate::pipeline::BATCH_INTERVAL_NS;

const LOOKS_AT_ONCE: usize = 12;
/// Looks are kept until the records catch up, so none are taken while those are further behind.
const MOST_BEHIND_NS: u64 = 4 * BATCH_INTERVAL_NS;
/// The mean time between rounds of looks, at least.
const SHORTEST_GAP_NS: u64 = 2 * MILLISECOND;
/// What a wake-up takes from a busy CPU in a VM, beyond the time that we see.
const WAKE_NS: u64 = 50 * MICROSECOND;
/// Rounds take at most one part in so many of a CPU: if one is free, and if not.
const PARTS: [u64; 2] = [10, 100];

pub struct Looking {
    procfs: Procfs,
    cpus: usize,
    /// Up to when the records are known.
    complete_ns: u64,
    next_ns: u64,
}

impl Looking {
    pub fn new(procfs: Procfs) -> Self {
        let cpus = std::thread::available_parallelism().map_or(1, usize::from);
        Self { procfs, cpus, complete_ns: 0, next_ns: 0 }
    }

    fn is_abreast(&self) -> bool {
        monotonic_ns().saturating_sub(self.complete_ns) < MOST_BEHIND_NS
    }

    pub fn after_batch(&mut self, converter: &mut Converter, complete_ns: u64) {
        self.complete_ns = complete_ns;
        if self.is_abreast() {
            converter.look_at_blocked_threads(LOOKS_AT_ONCE, false);
        }
    }

    /// The next message, if any will come.
    pub fn while_awaiting<T>(
        &mut self,
        inbox: &Receiver<T>,
        converter: &mut Converter,
    ) -> Option<T> {
        while converter.has_contention() && self.is_abreast() {
            match inbox
                .recv_timeout(Duration::from_nanos(self.next_ns.saturating_sub(monotonic_ns())))
            {
                Err(RecvTimeoutError::Timeout) => {}
                outcome => return outcome.ok(),
            }
            let began_ns = monotonic_ns();
            converter.look_at_blocked_threads(LOOKS_AT_ONCE, true);
            let is_crowded =
                self.procfs.runnable_threads().is_none_or(|threads| threads > self.cpus);
            let now_ns = monotonic_ns();
            let gap_ns = ((now_ns - began_ns + WAKE_NS) * PARTS[usize::from(is_crowded)])
                .clamp(SHORTEST_GAP_NS, BATCH_INTERVAL_NS);
            // A steady beat would always miss the same part of a loop. The clock's last digits are noise.
            self.next_ns = now_ns + gap_ns * (500 + now_ns % 1000) / 1000;
        }
        inbox.recv().ok()
    }
}
