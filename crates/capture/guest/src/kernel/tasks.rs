//! Follows which task runs, and when each becomes ready or waits.

use coreglass_model::event::KernelTask;
use coreglass_model::steps::{MAX_TASKS, Step, TaskChange};
use foldhash::HashMap;

use super::News;
use super::description::Test;
use super::layout::{Condition, Field, Layout};
use super::memory::{Memory, Store};
use super::objects::Objects;

/// What may be a task. Only one that runs is sure to be.
struct Task {
    id: u32,
    state: TaskChange,
    has_run: bool,
    /// What was last written of it.
    described: Option<KernelTask>,
}

#[derive(Default)]
pub struct Tasks {
    /// By address.
    all: HashMap<u64, Task>,
    last_id: u32,
    running: u32,
    /// Those that are new, or whose name or priority has been stored since they were described.
    stale: Vec<u64>,
    /// Those that have been between two states since the last switch.
    passing: Vec<u64>,
}

/// All that a store may change.
pub struct Follower<'a> {
    pub memory: &'a Memory,
    pub tasks: &'a mut Tasks,
    pub objects: &'a mut Objects,
    pub news: &'a mut News,
}

impl Tasks {
    /// That of the task at `address`, or 0.
    pub fn id(&self, address: u64) -> u32 {
        self.all.get(&address).map_or(0, |task| task.id)
    }

    /// The steps that say how things stand.
    pub fn restate(&self) -> impl Iterator<Item = Step> {
        let states = self.all.values().map(|task| Step::Kernel(task.state, task.id));
        let priorities =
            self.all.values().filter_map(|task| priority_step(task.described.as_ref()?));
        states.chain(priorities).chain([Step::Kernel(TaskChange::Runs, self.running)])
    }

    fn has_run(&self, address: u64) -> bool {
        self.all.get(&address).is_some_and(|task| task.has_run)
    }
}

impl Follower<'_> {
    pub fn store(&mut self, store: Store) {
        let Layout { running, created, name, priority, state, waits_on, .. } = self.memory.layout;
        if store.owners(Some(running)).any(|owner| owner == 0) {
            return self.switch_to(self.memory.read(0, running).unwrap_or(0));
        }
        // A new task may be in the memory of one that was deleted.
        let (memory, reset) = (self.memory, self.memory.layout.reset.as_ref());
        let is_reset = |&task: &u64| reset.is_some_and(|reset| memory.holds(task, reset));
        for task in
            store.owners(created).chain(store.owners(reset.map(|reset| reset.0)).filter(is_reset))
        {
            if self.tasks.has_run(task) {
                self.set_state(task, TaskChange::Waits);
                self.tasks.all.remove(&task);
            }
        }
        for task in store.owners(name).chain(store.owners(priority)) {
            if self.tasks.id(task) != 0 && !self.tasks.stale.contains(&task) {
                self.tasks.stale.push(task);
            }
        }
        store.owners(Some(state)).for_each(|task| self.state_stored(task));
        // A kernel may say what a task waits on only after saying that it waits.
        for task in store.owners(waits_on) {
            let Some(old) = self.tasks.all.get(&task).map(|known| known.state) else { continue };
            if self.is_ready(task, waits_on) {
                self.set_state(task, TaskChange::Ready);
            } else if matches!(old, TaskChange::Waits | TaskChange::WaitsForMutex(0))
                && let Some(new) = self.wait_for_mutex(task)
            {
                self.set_state(task, new);
            }
        }
        // A new task is put on a list as it becomes ready, which may be long before it first runs.
        if store.size == running.size
            && self.seems_ready_task(store.value)
            && self.tasks.id(store.value) == 0
        {
            self.set_state(store.value, TaskChange::Ready);
        }
    }

    fn seems_ready_task(&self, task: u64) -> bool {
        let Layout { state, priority, .. } = self.memory.layout;
        self.is_ready(task, Some(state))
            && priority.is_none_or(|field| self.memory.read(task, field).is_some())
    }

    fn state_stored(&mut self, task: u64) {
        let state = &self.memory.layout.state;
        let new = match self.tasks.all.contains_key(&task) {
            false if self.is_by_list() && self.seems_ready_task(task) => TaskChange::Ready,
            false => return,
            true if self.is_ready(task, Some(*state)) => TaskChange::Ready,
            true if self.is_passing(task) => {
                let passing = &mut self.tasks.passing;
                return passing.extend(Some(task).filter(|task| !passing.contains(task)));
            }
            true => self.wait_for_mutex(task).unwrap_or(TaskChange::Waits),
        };
        self.set_state(task, new);
    }

    /// The state of a task that waits, if it is for a mutex.
    fn wait_for_mutex(&mut self, task: u64) -> Option<TaskChange> {
        let (Layout { locking, holder, .. }, tasks) = (&self.memory.layout, &*self.tasks);
        let is_held = |field| {
            self.memory.read(task, field).is_some_and(|other| other != task && tasks.has_run(other))
        };
        let is_locking = self.memory.holds(task, locking.as_ref()?);
        // Where the mutex alone says what it is, a holder is the proof.
        let is_told = locking.as_ref().is_some_and(|condition| !condition.0.is_of_mutex);
        if !is_locking || !is_told && !holder.is_none_or(is_held) {
            return None;
        }
        let mutex = self.memory.awaited(task).filter(|_| holder.is_some_and(is_held));
        let id = mutex.map(|address| {
            self.objects.mutex(self.memory, address, &|task| tasks.id(task), self.news)
        });
        Some(TaskChange::WaitsForMutex(id.unwrap_or(0)))
    }

    /// By the conditions on one field.
    fn is_ready(&self, task: u64, field: Option<Field>) -> bool {
        let mut conditions = self.memory.layout.ready.iter();
        conditions.any(|condition| Some(condition.0) == field && self.memory.holds(task, condition))
    }

    fn is_passing(&self, task: u64) -> bool {
        self.memory
            .layout
            .passing
            .as_ref()
            .is_some_and(|condition| self.memory.holds(task, condition))
    }

    fn set_state(&mut self, address: u64, state: TaskChange) {
        // Whether a wait is an inversion depends on the priority that the task has now.
        if matches!(state, TaskChange::WaitsForMutex(_)) && self.tasks.stale.contains(&address) {
            self.describe(address);
        }
        let Tasks { all, last_id, stale, .. } = self.tasks;
        let id = match all.get_mut(&address) {
            Some(task) if task.state == state => return,
            Some(task) => {
                task.state = state;
                task.id
            }
            None if *last_id + 1 == MAX_TASKS => return,
            None => {
                *last_id += 1;
                all.insert(address, Task { id: *last_id, state, has_run: false, described: None });
                stale.push(address);
                *last_id
            }
        };
        self.news.steps.push(Step::Kernel(state, id));
    }

    fn switch_to(&mut self, address: u64) {
        if address != 0 && self.tasks.id(address) == 0 {
            // An idle task may be on no list at all.
            let is_ready =
                self.is_passing(address) || self.is_ready(address, Some(self.memory.layout.state));
            self.set_state(address, if is_ready { TaskChange::Ready } else { TaskChange::Waits });
        }
        let id = self.tasks.id(address);
        if std::mem::replace(&mut self.tasks.running, id) == id {
            return;
        }
        // One that is still in no state has been deleted.
        for task in std::mem::take(&mut self.tasks.passing) {
            if task != address && self.tasks.id(task) != 0 && self.is_passing(task) {
                self.set_state(task, TaskChange::Waits);
            }
        }
        self.news.steps.push(Step::Kernel(TaskChange::Runs, id));
        let newcomer = Some(address).filter(|&address| !self.tasks.has_run(address));
        self.tasks.all.entry(address).and_modify(|task| task.has_run = true);
        for task in std::mem::take(&mut self.tasks.stale).into_iter().chain(newcomer) {
            self.describe(task);
        }
    }

    /// For one that has not run. Other memory may look ready, but has no name, and no item of a list that
    /// points back to it.
    fn is_surely_task(&self, task: u64) -> bool {
        let Layout { name, state, running, .. } = self.memory.layout;
        let points_back =
            |offset| self.memory.read(task, Field { offset, ..running }) == Some(task);
        let is_constant =
            |text: u64| !self.memory.binary.code(text..text.saturating_add(1)).is_empty();
        let name = name.filter(|&field| {
            field.is_array || self.memory.read(task, field).is_some_and(is_constant)
        });
        let name = name.and_then(|field| self.memory.text(task, field));
        name.is_some_and(|name| name.bytes().all(|byte| (b' '..=b'~').contains(&byte)))
            && (!self.is_by_list()
                || (0..state.offset).step_by(running.size as usize).any(points_back))
    }

    fn is_by_list(&self) -> bool {
        matches!(self.memory.layout.ready[..], [Condition(_, Test::In(_)), ..])
    }

    fn describe(&mut self, address: u64) {
        let Layout { name, priority, holder, .. } = self.memory.layout;
        if !self.tasks.has_run(address) && !self.is_surely_task(address) {
            return;
        }
        let lends = |(&waiter, task): (&u64, &Task)| {
            matches!(task.state, TaskChange::WaitsForMutex(_))
                && holder.and_then(|field| self.memory.read(waiter, field)) == Some(address)
        };
        let has_inherited = self.tasks.all.iter().any(lends);
        let Some(Task { id, described, .. }) = self.tasks.all.get_mut(&address) else { return };
        let own_priority =
            described.as_ref().filter(|_| has_inherited).and_then(|old| old.priority);
        let new = KernelTask {
            id: *id,
            name: name.and_then(|field| self.memory.text(address, field)).unwrap_or_default(),
            priority: own_priority.or_else(|| self.memory.read_number(address, priority?)),
        };
        if described.as_ref() != Some(&new) {
            self.news.steps.extend(priority_step(&new));
            self.news.events.push(described.insert(new).clone().into());
        }
    }
}

fn priority_step(task: &KernelTask) -> Option<Step> {
    Some(Step::Kernel(TaskChange::Priority(task.priority?.try_into().ok()?), task.id))
}
