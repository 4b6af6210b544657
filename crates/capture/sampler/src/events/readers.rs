//! Reads an interpreter's calls at the moment of each sample, without ptrace.
//!
//! Those calls are on the heap, so the kernel cannot copy them, and a few microseconds later they may be
//! others. So each CPU gets a thread of ours, which every sample there wakes. It takes the CPU from the
//! sampled thread as the interrupt ends, reads its calls while it stands still, and sleeps again.
//!
//! That costs more than the sample itself does, and every process of the target pays it. So samples are
//! then further apart, and it is done only while interpreters have some share of the samples.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use coreglass_linux::{signals, system};
use coreglass_model::units::SECOND;
use coreglass_perf::convert::Interpreters;
use foldhash::HashMap;

use super::sample_ring::SampleRing;

/// Two timers share the default rate. A reading is long enough to reset the phase of a loop that goes by the
/// clock, so one timer would meet such a loop at the same point each time. Between two, the gaps all differ.
pub const TIMERS_HZ: [u64; 2] = [102, 109];
pub const DEFAULT_RATE_HZ: u64 = TIMERS_HZ[0] + TIMERS_HZ[1];
/// The share of interpreters is judged after so many samples.
const WINDOW: u64 = 200;
const LEAST_IN_WINDOW: u64 = 2;

/// The threads.
pub struct Readers {
    /// Their ids, by CPU.
    pub tids: HashMap<u32, u32>,
    threads: Vec<JoinHandle<()>>,
    is_over: Arc<AtomicBool>,
}

impl Readers {
    /// A CPU whose thread cannot be started goes without, and its samples say that their calls are missing.
    pub fn start(rings: &[(u32, SampleRing)], interpreters: &Interpreters) -> Self {
        let (is_over, (born, births)) = (Arc::new(AtomicBool::new(false)), mpsc::channel());
        let start = |(cpu, ring): (u32, SampleRing)| {
            let (is_over, born, interpreters) =
                (is_over.clone(), born.clone(), interpreters.clone());
            let read = move || {
                let _ = born.send((cpu, system::thread_id()));
                system::stay_on_cpu(cpu);
                system::prefer_prompt_wakeups();
                while !is_over.load(Ordering::Relaxed) {
                    signals::wait_for_nudge();
                    ring.read_calls(&interpreters);
                }
            };
            std::thread::Builder::new().name("reader".into()).spawn(read).ok()
        };
        let threads =
            signals::while_blocked(|| Vec::from_iter(rings.iter().cloned().filter_map(start)));
        Self { tids: births.iter().take(threads.len()).collect(), threads, is_over }
    }
}

impl Drop for Readers {
    fn drop(&mut self) {
        self.is_over.store(true, Ordering::Relaxed);
        let wake = |&tid| signals::send_to_thread(std::process::id(), tid, signals::NUDGE).is_ok();
        if self.tids.values().all(wake) {
            self.threads.drain(..).for_each(|thread| drop(thread.join()));
        }
    }
}

/// Whether reading is worth its cost.
#[derive(Default)]
pub struct Demand {
    known: Vec<u32>,
    /// The samples of this window, and those of them that are interpreters'.
    samples: [u64; 2],
    /// Interpreters had next to no samples in the last window.
    are_idle: bool,
    /// When their latest threads ended, oldest first.
    exits_ns: [u64; 4],
}

impl Demand {
    pub fn note_exit(&mut self, time_ns: u64) {
        self.exits_ns[0] = time_ns;
        self.exits_ns.rotate_left(1);
    }

    /// Whether interpreters have threads that only bursts would sample. Otherwise bursts are for other
    /// programs, and to read each of their samples would cost too much.
    pub fn has_brief_threads(&self, now_ns: u64) -> bool {
        now_ns < self.exits_ns[0] + SECOND
    }

    pub fn note_sample(&mut self, is_interpreters: bool) {
        self.samples = [self.samples[0] + 1, self.samples[1] + u64::from(is_interpreters)];
        self.are_idle &= self.samples[1] < 2 * LEAST_IN_WINDOW;
        if self.samples[0] >= WINDOW {
            self.are_idle |= self.samples[1] < LEAST_IN_WINDOW;
            self.samples = [0; 2];
        }
    }

    /// `pids` are the interpreters that there are now.
    pub fn is_there(&mut self, pids: Vec<u32>) -> bool {
        if pids.iter().any(|pid| !self.known.contains(pid)) {
            (self.samples, self.are_idle) = ([0; 2], false);
        }
        self.known = pids;
        !self.known.is_empty() && !self.are_idle
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interpreter_that_only_waits_for_other_programs_stops_costing_them() {
        let mut demand = Demand::default();
        assert!(!demand.is_there(Vec::new()) && demand.is_there(vec![7]));
        (0..WINDOW).for_each(|_| demand.note_sample(false));
        assert!(!demand.is_there(vec![7]));
        (0..4).for_each(|_| demand.note_sample(true));
        assert!(demand.is_there(vec![7]));
        (0..2 * WINDOW).for_each(|_| demand.note_sample(false));
        assert!(!demand.is_there(vec![7]) && demand.is_there(vec![7, 8]));
    }
}
