//! How full a kernel's queue, heap or pool has been.

use std::ops::Range;

use super::lengths::{length, overlap};

#[derive(Default)]
pub struct Levels {
    /// The present one, and since when.
    level: u64,
    since_ps: u64,
    /// These are of the window: the highest with when it began, the last, and the sum over time.
    pub peak: Option<(u64, u64)>,
    pub last: u64,
    pub area: f64,
}

impl Levels {
    pub fn set(&mut self, window_ps: &Range<u64>, now_ps: u64, level: u64) {
        let held_ps = overlap(&(self.since_ps..now_ps), window_ps);
        if !held_ps.is_empty() || window_ps.contains(&now_ps) {
            self.area += self.level as f64 * length(&held_ps) as f64;
            self.last = self.level;
            if self.peak.is_none_or(|(peak, _)| self.level > peak) {
                self.peak = Some((self.level, held_ps.start));
            }
        }
        (self.level, self.since_ps) = (level, now_ps);
    }
}
