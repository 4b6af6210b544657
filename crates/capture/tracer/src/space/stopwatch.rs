//! How long one thread has waited for us, by the time-stamp counter.

/// A visit to the gate that has been answered, or a run of ptrace stops that has ended.
#[derive(Clone, Copy)]
struct Visit {
    entered: u64,
    answered: u64,
    /// Until the answer the thread slept, rather than yielding its CPU.
    has_slept: bool,
}

#[derive(Default)]
pub struct Stopwatch {
    /// All of that time, and how much of it the thread was ready to run.
    own: [u64; 2],
    /// The last one, until it is known when the thread left the gate.
    visit: Option<Visit>,
}

impl Stopwatch {
    /// The totals, given when the thread last `left` the gate.
    pub fn read(&mut self, left: u64) -> [u64; 2] {
        if let Some(Visit { entered, answered, has_slept }) = self.visit.take() {
            // A thread that was stopped in the gate has not left it.
            let left = left.max(answered);
            self.own[0] += left.saturating_sub(entered);
            self.own[1] += left.saturating_sub(if has_slept { answered } else { entered });
        }
        self.own
    }

    pub fn note_visit(&mut self, [left_before, entered, answered]: [u64; 3], has_slept: bool) {
        self.read(left_before);
        self.visit = Some(Visit { entered, answered, has_slept });
    }
}
