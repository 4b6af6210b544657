//! Times the jobs of tasks by what their kernel says of them.
//!
//! A job lasts from when its task becomes ready until it waits for anything but a mutex. If a handler
//! makes it ready, the job begins as that handler does, since the rest is the kernel's latency.

use std::ops::Range;

use coreglass_model::steps::TaskChange;
use foldhash::HashMap;

use super::lengths::length;

/// The parts of a task's time in which it had a job and did not run.
#[derive(Clone, Copy, Default)]
pub struct Delays {
    pub waiting_ps: u64,
    pub preempted_ps: u64,
    pub blocked_ps: u64,
}

/// A wait for a mutex that a less urgent task held. Tasks are given by the kernel's ids.
#[derive(Clone, Copy)]
pub struct Inversion {
    pub mutex: u32,
    pub holder: u32,
    /// A task less urgent than the waiter that kept the holder from running. Nothing bounds such a wait.
    pub bystander: Option<u32>,
    /// The holder then waited for a mutex itself.
    pub is_chained: bool,
}

/// What a stretch of a task's time was.
#[derive(Clone, Copy)]
pub enum Spell {
    /// From its release until it first ran.
    Waiting,
    /// It had begun its job and was ready, but others ran.
    Preempted,
    /// The part of a wait for a mutex in which one task held that, and whether the wait began with it.
    Blocked { mutex: u32, holder: u32, is_first: bool },
    /// Such a wait as a whole.
    Inversion(Inversion),
    /// A whole job.
    Job { delays: Delays, is_unfinished: bool },
}

#[derive(Clone, Copy)]
struct Wait {
    mutex: u32,
    since_ps: u64,
    /// Who has held the mutex since when.
    holder: u32,
    held_ps: u64,
    inversion: Option<Inversion>,
}

/// How a task stands, and since when.
#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    Unreleased,
    /// Its job is over, unless the kernel goes on to say that the wait is for a mutex.
    Done(u64),
    Ready(u64),
    Blocked(Wait),
}

#[derive(Default)]
struct Task {
    /// It has one once it has run.
    context: Option<u32>,
    /// Its kernel has called it the running one, as Zephyr does of a dummy while it boots.
    was_chosen: bool,
    state: State,
    released_ps: u64,
    has_run: bool,
    left_ps: u64,
    delays: Delays,
}

#[derive(Default)]
pub struct Jobs {
    /// These three are by the kernel's id. Of two urgencies, the greater is the more urgent.
    tasks: HashMap<u32, Task>,
    urgencies: HashMap<u32, i64>,
    holders: HashMap<u32, u32>,
    low_is_urgent: bool,
    /// The kernel's id of each context that has one.
    ids: HashMap<u32, u32>,
    blocked: Vec<u32>,
    /// Those that have ended, each with its context, for the owner to take.
    pub spells: Vec<(u32, Range<u64>, Spell)>,
    /// At the end: the tasks that are ready and have never run, with how long they have waited.
    pub unrun: Vec<(u32, Range<u64>)>,
    /// And those that wait for one another, each with the mutex, its holder and since when.
    pub deadlocked: Vec<(u32, u32, u32, u64)>,
}

impl Delays {
    pub fn add(&mut self, spell: Spell, ps: u64) {
        let sum_ps = match spell {
            Spell::Waiting => &mut self.waiting_ps,
            Spell::Preempted => &mut self.preempted_ps,
            Spell::Blocked { .. } => &mut self.blocked_ps,
            Spell::Inversion(_) | Spell::Job { .. } => return,
        };
        *sum_ps = sum_ps.saturating_add(ps);
    }

    /// The time of a response in which its task ran, waited to run, was preempted and was blocked.
    pub fn parts_of(self, response_ps: &Range<u64>) -> [u64; 4] {
        let Self { waiting_ps, preempted_ps, blocked_ps } = self;
        let away_ps = waiting_ps.saturating_add(preempted_ps).saturating_add(blocked_ps);
        [length(response_ps).saturating_sub(away_ps), waiting_ps, preempted_ps, blocked_ps]
    }
}

impl Jobs {
    pub fn new(low_is_urgent: bool) -> Self {
        Self { low_is_urgent, ..Self::default() }
    }

    pub fn id_of(&self, context: u32) -> Option<u32> {
        self.ids.get(&context).copied()
    }

    pub fn context_of(&self, id: u32) -> Option<u32> {
        self.tasks.get(&id)?.context
    }

    /// Whether the task is in the midst of a job.
    pub fn is_open(&self, id: u32) -> bool {
        self.tasks
            .get(&id)
            .is_some_and(|task| matches!(task.state, State::Ready(_) | State::Blocked(_)))
    }

    fn task(&mut self, id: u32) -> &mut Task {
        self.tasks.entry(id).or_default()
    }

    fn add(&mut self, id: u32, time_ps: Range<u64>, spell: Spell) {
        let task = self.task(id);
        task.delays.add(spell, length(&time_ps));
        let context = task.context;
        self.spells.extend(context.map(|context| (context, time_ps, spell)));
    }

    fn is_below(&self, id: u32, other: u32) -> bool {
        matches!([id, other].map(|id| self.urgencies.get(&id)), [Some(own), Some(others)] if own < others)
    }

    /// A context turns out to be a task. No job begins before the first task runs.
    pub fn bind(&mut self, context: u32, id: u32, now_ps: u64) {
        let ready = self.tasks.values_mut().filter(|task| matches!(task.state, State::Ready(_)));
        for task in ready.filter(|_| self.ids.is_empty()) {
            (task.state, task.released_ps) = (State::Ready(now_ps), now_ps);
        }
        self.ids.insert(context, id);
        self.task(id).context = Some(context);
    }

    /// `cause_ps` is when the handler that makes the change began, or else `now_ps`.
    pub fn change(&mut self, id: u32, change: TaskChange, cause_ps: u64, now_ps: u64) {
        let new = match (self.task(id).state, change) {
            (State::Unreleased | State::Done(_), TaskChange::Ready) => {
                self.end_job(id, now_ps);
                let task = self.task(id);
                (task.released_ps, task.has_run, task.delays) =
                    (cause_ps, false, Delays::default());
                State::Ready(cause_ps)
            }
            (State::Ready(_), TaskChange::Waits) => State::Done(now_ps),
            (State::Ready(_) | State::Done(_), TaskChange::WaitsForMutex(mutex)) => {
                self.blocked.push(id);
                self.waiting_for(id, mutex, now_ps)
            }
            (State::Blocked(Wait { mutex: 0, since_ps, .. }), TaskChange::WaitsForMutex(mutex)) => {
                self.waiting_for(id, mutex, since_ps)
            }
            (State::Blocked(wait), TaskChange::Ready | TaskChange::Waits) => {
                self.end_wait(id, wait, now_ps);
                if change == TaskChange::Ready { State::Ready(now_ps) } else { State::Done(now_ps) }
            }
            (old, TaskChange::Priority(priority)) => {
                self.urgencies
                    .insert(id, i64::from(priority) * if self.low_is_urgent { -1 } else { 1 });
                old
            }
            (old, TaskChange::Runs) => {
                self.task(id).was_chosen = true;
                old
            }
            (old, _) => old,
        };
        self.task(id).state = new;
    }

    fn inversion(&self, id: u32, mutex: u32, holder: u32) -> Option<Inversion> {
        self.is_below(holder, id).then_some(Inversion {
            mutex,
            holder,
            bystander: None,
            is_chained: false,
        })
    }

    fn waiting_for(&self, id: u32, mutex: u32, since_ps: u64) -> State {
        let holder = self.holders.get(&mutex).copied().unwrap_or(0);
        let inversion = self.inversion(id, mutex, holder);
        State::Blocked(Wait { mutex, since_ps, holder, held_ps: since_ps, inversion })
    }

    fn end_part(
        &mut self,
        id: u32,
        Wait { mutex, since_ps, holder, held_ps, .. }: Wait,
        now_ps: u64,
    ) {
        self.add(
            id,
            held_ps..now_ps,
            Spell::Blocked { mutex, holder, is_first: held_ps == since_ps },
        );
    }

    fn end_wait(&mut self, id: u32, wait: Wait, now_ps: u64) {
        self.blocked.retain(|&other| other != id);
        self.end_part(id, wait, now_ps);
        if let Some(inversion) = wait.inversion {
            self.add(id, wait.since_ps..now_ps, Spell::Inversion(inversion));
        }
    }

    fn end_job(&mut self, id: u32, now_ps: u64) {
        let &mut Task { state, released_ps, delays, .. } = self.task(id);
        let (end_ps, is_unfinished) = match state {
            State::Unreleased => return,
            State::Done(end_ps) => (end_ps, false),
            State::Ready(_) | State::Blocked(_) => (now_ps, true),
        };
        self.add(id, released_ps..end_ps, Spell::Job { delays, is_unfinished });
    }

    /// A mutex has a new holder. Those that wait go on blaming the last while it is being handed over.
    pub fn hand_over(&mut self, mutex: u32, holder: u32, now_ps: u64) {
        self.holders.insert(mutex, holder);
        for id in self.blocked.clone() {
            if let State::Blocked(wait) = self.task(id).state
                && wait.mutex == mutex
                && ![0, id, wait.holder].contains(&holder)
            {
                self.end_part(id, wait, now_ps);
                let inversion = wait.inversion.or(self.inversion(id, mutex, holder));
                self.task(id).state =
                    State::Blocked(Wait { holder, held_ps: now_ps, inversion, ..wait });
            }
        }
    }

    /// A context has had a CPU until now.
    pub fn leave(&mut self, context: u32, now_ps: u64) {
        if let Some(id) = self.id_of(context) {
            self.task(id).left_ps = now_ps;
        }
    }

    /// A context gets a CPU.
    pub fn resume(&mut self, context: u32, now_ps: u64) {
        let Some(id) = self.id_of(context) else { return };
        self.end_readiness(id, now_ps);
        for index in 0..self.blocked.len() {
            let waiter = self.blocked[index];
            if let State::Blocked(Wait { holder, .. }) = self.task(waiter).state
                && self.is_below(id, waiter)
                && let Some(last) = self.end_of_chain(holder).filter(|&last| last != id)
                && let State::Blocked(Wait { inversion: Some(inversion), .. }) =
                    &mut self.task(waiter).state
                && inversion.bystander.is_none()
            {
                (inversion.bystander, inversion.is_chained) = (Some(id), last != holder);
            }
        }
    }

    /// The task that must run for `holder` to go on, if it is ready. A deadlock has none.
    fn end_of_chain(&self, mut holder: u32) -> Option<u32> {
        for _ in 0..=self.blocked.len() {
            match self.tasks.get(&holder)?.state {
                State::Blocked(wait) => holder = wait.holder,
                State::Ready(_) => return Some(holder),
                State::Unreleased | State::Done(_) => break,
            }
        }
        None
    }

    /// The wait of a task that, by way of the holders, waits for itself.
    fn circular_wait(&self, id: u32) -> Option<Wait> {
        let wait_of = |id| match self.tasks.get(&id)?.state {
            State::Blocked(wait) => Some(wait),
            _ => None,
        };
        let chain = std::iter::successors(wait_of(id), |wait| wait_of(wait.holder));
        wait_of(id).filter(|_| chain.take(self.blocked.len()).any(|wait| wait.holder == id))
    }

    fn end_readiness(&mut self, id: u32, now_ps: u64) {
        let task = self.task(id);
        if let State::Ready(since_ps) = task.state {
            let spell = if std::mem::replace(&mut task.has_run, true) {
                Spell::Preempted
            } else {
                Spell::Waiting
            };
            let away_ps = since_ps.max(task.left_ps)..now_ps;
            self.add(id, away_ps, spell);
        }
    }

    /// Ends what is still going on.
    pub fn finish(&mut self, end_ps: u64) {
        let mut ids = Vec::from_iter(self.ids.values().copied());
        ids.sort_unstable();
        let circular = |&id: &u32| {
            self.circular_wait(id).map(|wait| (id, wait.mutex, wait.holder, wait.since_ps))
        };
        self.deadlocked = ids.iter().filter_map(circular).collect();
        let is_unrun = |task: &Task| !task.was_chosen && matches!(task.state, State::Ready(_));
        let unrun = self.tasks.iter().filter(|(_, task)| is_unrun(task) && !ids.is_empty());
        self.unrun = unrun.map(|(&id, task)| (id, task.released_ps..end_ps)).collect();
        self.unrun.sort_unstable_by_key(|(id, _)| *id);
        for id in ids {
            let is_deadlocked = self.deadlocked.iter().any(|stuck| stuck.0 == id);
            match self.task(id).state {
                State::Blocked(wait) if is_deadlocked => {
                    self.end_wait(id, Wait { inversion: None, ..wait }, end_ps)
                }
                State::Blocked(wait) => self.end_wait(id, wait, end_ps),
                _ => self.end_readiness(id, end_ps),
            }
            self.end_job(id, end_ps);
        }
    }
}
