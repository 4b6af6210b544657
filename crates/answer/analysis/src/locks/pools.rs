//! Finds pools of threads that share one queue behind a mutex, as `queue.lock().recv()` does in Rust.
//!
//! While such a pool is idle, one thread sleeps on the queue with the mutex held, and all the others wait for the mutex.
//! So they sleep in the same function, only one at a time, and the waits for the mutex are that time for each other thread.

use std::collections::{BTreeMap, BTreeSet};

use coreglass_model::event::{Lock, LockKind};
use coreglass_model::stacks::FunctionId;

use super::is_library;
use crate::Selection;
use crate::tables::off_cpu::Part;

/// How far the times may be from that pattern.
const SLACK: f64 = 1.25;

/// A thread, and the innermost function of the program's own in which it waits.
type Place = (u32, FunctionId);

/// Who has waited for one mutex, and for how long in all.
#[derive(Default)]
struct Waits {
    places: BTreeSet<Place>,
    ns: f64,
}

/// The locks whose waiters are only idle.
pub struct IdleLocks(BTreeSet<u32>);

impl IdleLocks {
    /// What waiting for a lock amounts to.
    pub fn kind_of(&self, lock: &Lock) -> LockKind {
        if self.0.contains(&lock.id) { LockKind::Other } else { lock.kind() }
    }

    pub fn find(selection: &Selection, parts: &[Part]) -> Self {
        let is_own = selection.catalog.own_code();
        let (mut asleep_ns, mut locks) = (BTreeMap::<_, f64>::new(), BTreeMap::<_, Waits>::new());
        for Part { key, frames, time, .. } in parts {
            let function = frames
                .iter()
                .find(|frame| is_own(frame) && !is_library(frame))
                .map(|frame| frame.function);
            let kind = selection.profile.locks.all.get(&key.lock).map(|lock| lock.kind());
            match (kind, function) {
                (Some(LockKind::Other), Some(function)) => {
                    *asleep_ns.entry((key.thread, function)).or_default() += time.blocked_ns as f64
                }
                (Some(LockKind::Mutex), Some(function)) => {
                    let waits = locks.entry(key.lock).or_default();
                    waits.places.insert((key.thread, function));
                    waits.ns += time.blocked_ns as f64;
                }
                _ => {}
            }
        }
        locks.retain(|_, waits| waits.are_idle(selection, &asleep_ns));
        Self(locks.into_keys().collect())
    }
}

impl Waits {
    /// Given how long each place has been asleep on something other than a lock.
    fn are_idle(&self, selection: &Selection, asleep_ns: &BTreeMap<Place, f64>) -> bool {
        let (mut places, pid) = (self.places.clone(), |thread| selection.catalog.pid(thread));
        // The thread that has the mutex may never have waited for it.
        let functions = BTreeSet::from_iter(places.iter().map(|&(_, function)| function));
        let processes = BTreeSet::from_iter(places.iter().map(|&(thread, _)| pid(thread)));
        let mut idle_ns = 0.0;
        for (&place @ (thread, function), ns) in asleep_ns {
            if functions.contains(&function) && processes.contains(&pid(thread)) {
                places.insert(place);
                idle_ns += ns;
            }
        }
        let ratio = self.ns / (idle_ns * (places.len() - 1) as f64);
        (1.0 / SLACK..SLACK).contains(&ratio) && idle_ns < SLACK * selection.selected_ns() as f64
    }
}
