//! Keeps the timers of threads that start many others from being swapped with their children's.
//!
//! At a switch between two threads that have inherited the same events, the kernel exchanges those rather than
//! reprogramming them. A child that ends then takes its parent's timer with it, and the parent gets one that
//! starts afresh, and so never ticks early in a stay. An event that children do not inherit prevents the exchange.
//! That makes their switches slower, so it is opened only while brief threads matter.

use coreglass_linux::perf::abi::{Attr, flag};
use coreglass_linux::perf::{PerfEvent, Scope};
use coreglass_perf::record::{Body, Record};
use foldhash::HashMap;

/// A shell's child that starts the two ends of a pipe is not worth a system call.
const LEAST_CHILDREN: u32 = 4;
const MOST_OPEN: usize = 128;

pub struct Spawners {
    /// It never runs. Before Linux 6.2 each PMU's events are exchanged apart, so it is of the timer's own.
    event: Attr,
    /// By thread.
    children: HashMap<u32, u32>,
    /// `None` where it could not be opened.
    open: HashMap<u32, Option<PerfEvent>>,
}

impl Spawners {
    pub fn new(timer: Attr) -> Self {
        let event = Attr { flags: timer.flags & !flag::INHERIT | flag::DISABLED, ..timer };
        Self { event, children: HashMap::default(), open: HashMap::default() }
    }

    /// With `is_churning`, brief threads matter.
    pub fn see(&mut self, record: &Record, is_churning: bool) {
        match record.body {
            Body::Fork { parent_tid, .. } if is_churning => {
                let children = self.children.entry(parent_tid).or_default();
                *children = children.saturating_add(1);
                if *children >= LEAST_CHILDREN && self.open.len() < MOST_OPEN {
                    let open = || PerfEvent::open(&self.event, Scope::Thread(parent_tid), None);
                    self.open.entry(parent_tid).or_insert_with(|| open().ok());
                }
            }
            Body::Exit => {
                self.children.remove(&record.tid);
                self.open.remove(&record.tid);
            }
            _ if !is_churning && !self.children.is_empty() => {
                (self.children, self.open) = Default::default()
            }
            _ => {}
        }
    }
}
