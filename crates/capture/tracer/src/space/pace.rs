//! Decides where a server runs, and whether it spins.
//!
//! New code comes in runs of thousands of requests, each a microsecond after the last answer. With a CPU
//! to spare, the server takes that and both sides spin, so that a request costs no system call. Otherwise
//! it moves to the thread's own CPU, and they hand that back and forth. A request that comes alone finds
//! the server asleep, wherever that is.

use coreglass_linux::system::{Cpus, monotonic_ns, stay_on_cpu};
use coreglass_model::units::MICROSECOND;
use coreglass_recorder::spinning::{LOOK_INTERVAL_NS, Spinning};

/// Requests that are this close are a run, and the server spins for as long.
pub const CLOSE_NS: u64 = 40 * MICROSECOND;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    Anywhere,
    On(u32),
    Off(u32),
}

pub struct Pace {
    spinning: Spinning,
    allowed: Cpus,
    place: Place,
    last_cpu: Option<u32>,
}

impl Pace {
    pub fn new(cpus: usize) -> Self {
        let spinning = Spinning::new(cpus, 0, CLOSE_NS);
        Self { spinning, allowed: Cpus::allowed(), place: Place::Anywhere, last_cpu: None }
    }

    /// A request has come at `asked_ns` from a thread on `cpu`, and has been answered. Gives whether to spin.
    /// A trail to follow is as good a use for a CPU as a run is.
    pub fn note_answer(&mut self, cpu: u32, asked_ns: u64, has_trail: bool) -> bool {
        let now_ns = monotonic_ns();
        let is_run = self.spinning.note(asked_ns, now_ns, has_trail);
        // It moves only for a run of requests from one CPU, as a move costs more than a wake-up.
        let place = if self.spinning.has_room { Place::Off(cpu) } else { Place::On(cpu) };
        if self.last_cpu.replace(cpu) == Some(cpu)
            && std::mem::replace(&mut self.place, place) != place
        {
            match place {
                Place::Off(_) => self.allowed.stay_off(cpu),
                _ => stay_on_cpu(cpu),
            }
        }
        self.place == Place::Off(cpu)
            && (is_run || now_ns < self.spinning.looked_ns + 2 * LOOK_INTERVAL_NS)
    }
}
