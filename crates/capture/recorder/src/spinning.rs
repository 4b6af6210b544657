//! Decides whether to wait for the next request by spinning.
//!
//! Waking a thread on an idle CPU costs tens of microseconds in a virtual machine, which is more than most
//! requests take. So while they come close together and no other thread wants a CPU, it pays to stay awake.

use coreglass_linux::procfs::Procfs;
use coreglass_model::units::MILLISECOND;

/// So many requests that come close together are a run.
const LEAST_RUN: u32 = 4;
/// How long a look at the machine's load holds.
pub const LOOK_INTERVAL_NS: u64 = MILLISECOND / 2;

/// Times are on the monotonic clock.
#[derive(Clone)]
pub struct Spinning {
    procfs: Procfs,
    /// The most threads that may be ready to run, or 0 if there is only one CPU.
    most_runnable: usize,
    close_ns: u64,
    /// When the last request was answered, and how many came close before it.
    answered_ns: u64,
    run: u32,
    /// When the machine was last looked at.
    pub looked_ns: u64,
    /// Whether it had a CPU to spare then.
    pub has_room: bool,
}

impl Spinning {
    /// For a process that may use so many `cpus`, and has so many `sharers` that spin beside another on one of them.
    pub fn new(cpus: usize, sharers: usize, close_ns: u64) -> Self {
        let (procfs, answered_ns, run, looked_ns, has_room) = Default::default();
        let most_runnable = if cpus > 1 { cpus + sharers } else { 0 };
        Self { procfs, most_runnable, close_ns, answered_ns, run, looked_ns, has_room }
    }

    /// A request came at `asked_ns`, and has been answered at `now_ns`. Gives whether it is one of a run, as it
    /// is taken to be if there is other work `to_do`.
    pub fn note(&mut self, asked_ns: u64, now_ns: u64, to_do: bool) -> bool {
        let is_close = asked_ns.saturating_sub(self.answered_ns) < self.close_ns;
        (self.answered_ns, self.run) =
            (now_ns, if is_close { self.run.saturating_add(1) } else { 0 });
        let is_run = self.run >= LEAST_RUN || to_do;
        if is_run && now_ns >= self.looked_ns + LOOK_INTERVAL_NS {
            let has_room =
                self.procfs.runnable_threads().is_some_and(|count| count <= self.most_runnable);
            (self.looked_ns, self.has_room) = (now_ns, has_room);
        }
        is_run
    }

    /// Gives up the CPU for a moment if the next request of a run is due, and says whether it did.
    pub fn yields(&self, now_ns: u64) -> bool {
        let is_due =
            self.run >= LEAST_RUN && self.has_room && now_ns < self.answered_ns + self.close_ns;
        is_due.then(std::thread::yield_now).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_spins_only_just_after_a_run_and_never_on_one_cpu() {
        for cpus in [1, usize::MAX] {
            let mut spinning = Spinning::new(cpus, 0, 100);
            let runs = [0, 50, 100, 150, 200]
                .map(|ns| spinning.note(MILLISECOND + ns, MILLISECOND + ns, false));
            assert_eq!(runs, [false, false, false, false, true]);
            assert_eq!([250, 300].map(|ns| spinning.yields(MILLISECOND + ns)), [cpus > 1, false]);
        }
    }
}
