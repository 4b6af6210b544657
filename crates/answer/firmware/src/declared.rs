//! Times the jobs of a task whose releases the user has declared.
//!
//! A task also gives up its CPU in the midst of a job, as for a mutex. So a job ends only where the task
//! *rests*: at a place where releases usually find it, which an earlier pass has counted. Jobs that have
//! piled up all end then, which can overstate a response but not understate it.

use std::ops::Range;

use foldhash::HashMap;

/// A task rests where releases find it at least this part as often as at its most usual place.
const RAREST: u64 = 4;
/// A task that is so far behind has its oldest job counted as it stands.
const MOST_PENDING: usize = 1 << 16;

#[derive(Clone, Default)]
pub struct Declared {
    /// When each open job was released.
    pending: std::collections::VecDeque<u64>,
    /// When the task came to rest after them.
    ended_ps: Option<u64>,
    /// The last release found it at work, so it may have been on its way to rest without having seen that.
    was_busy: bool,
    /// Where it waits, and whether that is a rest.
    place: Option<(u64, bool)>,
    /// Where it last did.
    last_place: Option<u64>,
    /// How many releases have found it at each place.
    found: HashMap<u64, u64>,
}

impl Declared {
    /// Gives the jobs that are now known to be over. A release `is_own` if the task makes it, having woken.
    pub fn release(&mut self, cause_ps: u64, is_own: bool) -> Vec<Range<u64>> {
        // One run of a handler is one release, however many of the named functions it enters.
        if self.pending.back() == Some(&cause_ps) {
            return Vec::new();
        }
        let mut over = self.ended_ps.map(|_| self.finish(cause_ps)).unwrap_or_default();
        if self.pending.len() == MOST_PENDING {
            over.extend(self.pending.pop_front().map(|start_ps| start_ps..cause_ps));
        }
        if let Some(place) = self.last_place.filter(|_| is_own || self.place.is_some()) {
            *self.found.entry(place).or_default() += 1;
        }
        self.was_busy = !is_own && self.place.is_none_or(|(_, rests)| !rests);
        self.pending.push_back(cause_ps);
        over
    }

    pub fn wait(&mut self, now_ps: u64, place: u64, rests: bool) {
        (self.place, self.last_place) = (Some((place, rests)), Some(place));
        if rests && !self.pending.is_empty() {
            self.ended_ps.get_or_insert(now_ps);
        }
    }

    /// The wait that has just begun is in the midst of the job after all.
    pub fn take_back(&mut self) {
        (self.place, self.ended_ps) = (None, None);
    }

    pub fn resume(&mut self) {
        self.place = None;
        if self.ended_ps.is_some() && std::mem::take(&mut self.was_busy) {
            self.ended_ps = None;
        }
    }

    pub fn is_open(&self) -> bool {
        !self.pending.is_empty() && self.ended_ps.is_none()
    }

    /// Gives the jobs that have not been given yet. Those that are open last until `now_ps`.
    pub fn finish(&mut self, now_ps: u64) -> Vec<Range<u64>> {
        let end_ps = self.ended_ps.take().unwrap_or(now_ps);
        self.pending.drain(..).map(|start_ps| start_ps..end_ps).collect()
    }

    /// In order.
    pub fn rests(&self) -> Vec<u64> {
        let most = self.found.values().copied().max().unwrap_or(0);
        let usual = self.found.iter().filter(|(_, count)| **count * RAREST >= most);
        let mut places = Vec::from_iter(usual.map(|(&place, _)| place));
        places.sort_unstable();
        places
    }
}
