//! Times the jobs of tasks by what their kernel says of them.
//!
//! A job lasts from when its task becomes ready until it waits for anything but a mutex. If a handler
//! makes it ready, the job begins as that handler does, since the rest is the kernel's latency.

use std::ops::Range;

use coreglass_model::steps::TaskChange;

/// How a task stands.
#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    Waiting,
    /// Since this time.
    Ready(u64),
    OnMutex(u64),
}

/// One task's job at hand.
#[derive(Clone, Copy, Default)]
pub struct Job {
    /// That of the task, once it has run.
    pub context: Option<u32>,
    state: State,
    released_ps: u64,
    has_run: bool,
}

/// A stretch of a task's time that has just ended.
pub enum Spell {
    /// From its release until it first ran.
    Waiting(Range<u64>),
    /// It had begun its job and was ready, but others ran.
    Preempted(Range<u64>),
    OnMutex(Range<u64>),
    /// The whole job.
    Job(Range<u64>),
}

impl Job {
    /// `cause_ps` is when the handler that makes the change began, or else `now_ps`.
    pub fn change(&mut self, change: TaskChange, cause_ps: u64, now_ps: u64) -> Option<Spell> {
        let (old, released_ps) = (self.state, self.released_ps);
        match (old, change) {
            (State::Waiting, TaskChange::Ready) => {
                (self.state, self.released_ps, self.has_run) =
                    (State::Ready(cause_ps), cause_ps, false);
            }
            (State::OnMutex(since_ps), TaskChange::Ready) => {
                self.state = State::Ready(now_ps);
                return Some(Spell::OnMutex(since_ps..now_ps));
            }
            (State::Ready(_), TaskChange::WaitsForMutex) => self.state = State::OnMutex(now_ps),
            (State::Ready(_) | State::OnMutex(_), TaskChange::Waits) => {
                self.state = State::Waiting;
                return Some(Spell::Job(released_ps..now_ps));
            }
            _ => {}
        }
        None
    }

    /// No job begins before this time, as the scheduler has only now started.
    pub fn hold_until(&mut self, start_ps: u64) {
        if let State::Ready(_) = self.state {
            (self.state, self.released_ps) = (State::Ready(start_ps), start_ps);
        }
    }

    /// The task gets the CPU, which it last had at `left_ps`.
    pub fn resume(&mut self, left_ps: u64, now_ps: u64) -> Option<Spell> {
        let State::Ready(since_ps) = self.state else { return None };
        let away_ps = since_ps.max(left_ps)..now_ps;
        Some(match std::mem::replace(&mut self.has_run, true) {
            true => Spell::Preempted(away_ps),
            false => Spell::Waiting(away_ps),
        })
    }

    /// When it was released, unless it is over.
    pub fn open_since(&self) -> Option<u64> {
        (!matches!(self.state, State::Waiting)).then_some(self.released_ps)
    }
}
