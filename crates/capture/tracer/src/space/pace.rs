//! Decides where a server runs, and whether it spins.
//!
//! New code comes in runs of thousands of requests, each a microsecond after the last answer. With a CPU
//! to spare, the server takes that and both sides spin, so that a request costs no system call. Otherwise
//! it moves to the thread's own CPU, and they hand that back and forth. A request that comes alone finds
//! the server asleep, wherever that is.

use coreglass_linux::procfs::Procfs;
use coreglass_linux::system::{Cpus, monotonic_ns, stay_on_cpu};
use coreglass_model::units::{MICROSECOND, MILLISECOND};

/// Requests that are this close are a run, and the server spins for as long.
pub const CLOSE_NS: u64 = 40 * MICROSECOND;
const LEAST_RUN: u32 = 4;
const LOOK_INTERVAL_NS: u64 = MILLISECOND / 2;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    Anywhere,
    On(u32),
    Off(u32),
}

pub struct Pace {
    procfs: Procfs,
    allowed: Cpus,
    cpus: usize,
    place: Place,
    last_cpu: Option<u32>,
    /// When the last request was answered, and how many came close before it.
    answered_ns: u64,
    run: u32,
    /// When the machine was last looked at, and whether it had a CPU to spare.
    looked_ns: u64,
    has_room: bool,
}

impl Pace {
    pub fn new(procfs: Procfs, cpus: usize) -> Self {
        let (last_cpu, answered_ns, run, looked_ns, has_room) = Default::default();
        Self {
            procfs,
            allowed: Cpus::allowed(),
            cpus,
            place: Place::Anywhere,
            last_cpu,
            answered_ns,
            run,
            looked_ns,
            has_room,
        }
    }

    /// A request has come at `asked_ns` from a thread on `cpu`, and has been answered. Gives whether to spin.
    /// A trail to follow is as good a use for a CPU as a run is.
    pub fn note_answer(&mut self, cpu: u32, asked_ns: u64, has_trail: bool) -> bool {
        let now_ns = monotonic_ns();
        let is_close = asked_ns.saturating_sub(self.answered_ns) < CLOSE_NS;
        (self.answered_ns, self.run) =
            (now_ns, if is_close { self.run.saturating_add(1) } else { 0 });
        let is_run = self.run >= LEAST_RUN || has_trail;
        if is_run && now_ns >= self.looked_ns + LOOK_INTERVAL_NS {
            // The thread and the server are among those that are counted.
            let has_room = self.cpus > 1
                && self.procfs.runnable_threads().is_some_and(|count| count <= self.cpus);
            (self.looked_ns, self.has_room) = (now_ns, has_room);
        }
        // It moves only for a run of requests from one CPU, as a move costs more than a wake-up.
        let place = if self.has_room { Place::Off(cpu) } else { Place::On(cpu) };
        if self.last_cpu.replace(cpu) == Some(cpu)
            && std::mem::replace(&mut self.place, place) != place
        {
            match place {
                Place::Off(_) => self.allowed.stay_off(cpu),
                _ => stay_on_cpu(cpu),
            }
        }
        self.place == Place::Off(cpu) && (is_run || now_ns < self.looked_ns + 2 * LOOK_INTERVAL_NS)
    }
}
