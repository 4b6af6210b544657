//! The time at any instruction, in proportion between the moments that a trace has.

use std::ops::Range;

use coreglass_model::flow::Moment;

/// The moments of one stretch, in the thread's own count of instructions.
#[derive(Default)]
pub struct Timetable {
    moments: Vec<Moment>,
    /// No later question needs a moment before this one.
    next: usize,
}

impl Timetable {
    /// The stretch begins once the thread has run `before` instructions, no earlier than `floor_ns`.
    pub fn load(&mut self, moments: &[Moment], before: u64, floor_ns: u64) {
        let shift = |moment: &Moment| Moment {
            instructions: before + moment.instructions,
            time_ns: moment.time_ns.max(floor_ns),
        };
        self.moments.clear();
        self.moments.extend(moments.iter().map(shift));
        self.next = 0;
    }

    pub fn end_ns(&self) -> u64 {
        self.moments.last().map_or(0, |moment| moment.time_ns)
    }

    /// The time once so many instructions have run. The count must not go back.
    #[inline]
    pub fn time_ns(&mut self, instructions: u64) -> u64 {
        while self.moments.get(self.next).is_some_and(|next| next.instructions < instructions) {
            self.next += 1;
        }
        self.interpolate(self.next, instructions)
    }

    /// A wait in the kernel has a moment at each end, with one count. From now on that count has the later time.
    pub fn pass_wait(&mut self, instructions: u64) {
        let after = self.moments.partition_point(|next| next.instructions <= instructions);
        self.next = self.next.max(after.saturating_sub(1));
    }

    /// As [`Self::time_ns`] for any count, which later questions may be before.
    pub fn later_ns(&self, instructions: u64) -> u64 {
        self.interpolate(
            self.moments.partition_point(|next| next.instructions < instructions),
            instructions,
        )
    }

    #[inline]
    fn interpolate(&self, next: usize, instructions: u64) -> u64 {
        match (next.checked_sub(1), self.moments.get(next)) {
            (Some(before), Some(after)) if after.instructions > instructions => {
                let (before, span) = (self.moments[before], after.since(self.moments[before]));
                // The rate comes first, so that a whole number of nanoseconds stays exact.
                let rate = span.time_ns as f64 / span.instructions as f64;
                let passed_ns = ((instructions - before.instructions) as f64 * rate) as u64;
                before.time_ns.saturating_add(passed_ns).min(after.time_ns)
            }
            (_, Some(after)) => after.time_ns,
            (_, None) => self.end_ns(),
        }
    }

    pub fn start_ns(&self) -> u64 {
        self.moments.first().map_or(0, |moment| moment.time_ns)
    }

    /// The count of instructions at which a time is reached.
    pub fn count_at(&self, time_ns: u64) -> u64 {
        let next = self.moments.partition_point(|moment| moment.time_ns < time_ns);
        match (next.checked_sub(1), self.moments.get(next)) {
            (_, None) => u64::MAX,
            (None, _) => 0,
            (Some(before), Some(after)) => {
                let (before, span) = (self.moments[before], after.since(self.moments[before]));
                let part = (time_ns - before.time_ns) as f64 / span.time_ns as f64;
                before.instructions + (span.instructions as f64 * part) as u64
            }
        }
    }

    /// The counts of instructions at which the time is within `window_ns`.
    pub fn within(&self, window_ns: &Range<u64>) -> Range<u64> {
        if self.moments.is_empty() {
            0..u64::MAX
        } else {
            self.count_at(window_ns.start)..self.count_at(window_ns.end)
        }
    }
}
