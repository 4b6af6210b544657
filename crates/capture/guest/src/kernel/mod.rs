//! Follows a guest's kernel by the stores that it makes, with no help from the firmware.
//!
//! A [description](Description) names a few variables and fields, and the ELF file's DWARF says where
//! those are. The plugin reports each store by the kernel's code, with its value. From those we keep a
//! *shadow* of the kernel's memory, and put in their place the few steps that say which task runs, and
//! when one becomes ready or waits. Nothing else of the guest's memory reaches the recording.

mod description;
mod layout;
mod shadow;

use std::ops::Range;
use std::sync::Arc;

use coreglass_model::event::{Event, KernelTask};
use coreglass_model::steps::{Decoder, MAX_TASKS, Step, TaskChange};
use coreglass_symbols::elf::Binary;
pub use description::Description;
use description::Test;
use foldhash::HashMap;
use layout::{Condition, Field, Layout};
use shadow::Shadow;

const LONGEST_NAME: u64 = 64;

/// What may be a task. Only one that runs is sure to be.
struct Task {
    id: u32,
    state: TaskChange,
    /// What was last written of it, once it has run.
    described: Option<KernelTask>,
}

pub struct Kernel {
    pub description: Description,
    binary: Arc<Binary>,
    layout: Layout,
    shadow: Shadow,
    /// By address.
    tasks: HashMap<u64, Task>,
    last_id: u32,
    running: u32,
    /// The steps and events that the stores so far call for.
    changes: Vec<Step>,
    pub events: Vec<Event>,
}

impl Kernel {
    /// The first file that has one of these kernels in it, with that kernel.
    pub fn find<'a>(
        descriptions: &'a [Description],
        binaries: &'a [Arc<Binary>],
    ) -> Option<(&'a Description, &'a Arc<Binary>)> {
        let pairs =
            descriptions.iter().flat_map(|one| binaries.iter().map(move |file| (one, file)));
        pairs.into_iter().find(|(description, binary)| Layout::applies(description, binary))
    }

    /// An error says what the file lacks.
    pub fn new(description: &Description, binary: &Arc<Binary>) -> Result<Self, String> {
        let (shadow, tasks, last_id, running, changes, events) = Default::default();
        let (layout, binary) = (Layout::resolve(description, binary)?, binary.clone());
        Ok(Self {
            description: description.clone(),
            binary,
            layout,
            shadow,
            tasks,
            last_id,
            running,
            changes,
            events,
        })
    }

    /// The code whose stores it needs, in order.
    pub fn code(&self) -> &[Range<u64>] {
        &self.layout.code
    }

    /// Appends `steps` to `out`, with what each store means in place of the store.
    pub fn interpret(&mut self, steps: &[u8], out: &mut Vec<u8>) {
        let (mut decoder, mut copied) = (Decoder::new(steps), 0);
        loop {
            decoder.skip_blocks();
            let start = steps.len() - decoder.left();
            match decoder.next() {
                Some(Step::Stored { size, address, value }) => {
                    out.extend(&steps[copied..start]);
                    copied = steps.len() - decoder.left();
                    self.store(address, size.into(), value);
                    self.changes.drain(..).for_each(|change| change.encode(out));
                }
                Some(_) => {}
                None => return out.extend(&steps[copied..]),
            }
        }
    }

    /// The steps that say how things stand, for a recording that starts late.
    pub fn restate(&self, out: &mut Vec<u8>) {
        Step::Cpu(0).encode(out);
        self.tasks.values().for_each(|task| Step::Kernel(task.state, task.id).encode(out));
        Step::Kernel(TaskChange::Runs, self.running).encode(out);
    }

    fn store(&mut self, address: u64, size: u64, value: u64) {
        self.shadow.write(address, size, value);
        let Layout { running: (running, pointer_size), name, state, waits_on, .. } = self.layout;
        let holder_of = |field: Field| {
            // One store may cover several fields, or a part of one.
            let starts = address.saturating_sub(field.size - 1)..address.saturating_add(size);
            starts
                .filter(move |start| start % field.size == 0)
                .map(move |start| start.wrapping_sub(field.offset))
        };
        if (address..address.saturating_add(size)).contains(&running) {
            return self.switch_to(self.shadow.read(running, pointer_size).unwrap_or(0));
        }
        // A task that is named afresh is a new one, in the memory of one that was deleted.
        for task in name.into_iter().flat_map(holder_of) {
            if self.tasks.get(&task).is_some_and(|task| task.described.is_some()) {
                self.set_state(task, TaskChange::Waits);
                self.tasks.remove(&task);
            }
        }
        holder_of(state).for_each(|task| self.state_stored(task));
        for task in waits_on.into_iter().flat_map(holder_of) {
            if self.tasks.contains_key(&task) && self.is_ready(task, waits_on) {
                self.set_state(task, TaskChange::Ready);
            }
        }
        // A new task is put on a list as it becomes ready, which may be long before it first runs.
        if size == pointer_size && self.seems_ready_task(value) && !self.tasks.contains_key(&value)
        {
            self.set_state(value, TaskChange::Ready);
        }
    }

    fn seems_ready_task(&self, task: u64) -> bool {
        self.is_ready(task, Some(self.layout.state))
            && self.layout.priority.is_none_or(|field| self.read(task, field).is_some())
    }

    fn state_stored(&mut self, task: u64) {
        let Layout { state, ready, passing, locking, holder, .. } = &self.layout;
        let holds = |condition: &Option<Condition>| {
            condition.as_ref().is_some_and(|condition| self.holds(task, condition))
        };
        let is_by_list = matches!(ready[..], [Condition(_, Test::In(_)), ..]);
        let is_held = |field| {
            self.read(task, field)
                .is_some_and(|other| other != task && self.tasks.contains_key(&other))
        };
        let new = match self.tasks.contains_key(&task) {
            false if is_by_list && self.seems_ready_task(task) => TaskChange::Ready,
            false => return,
            true if self.is_ready(task, Some(*state)) => TaskChange::Ready,
            true if holds(passing) => return,
            true if holds(locking) && holder.is_none_or(is_held) => TaskChange::WaitsForMutex,
            true => TaskChange::Waits,
        };
        self.set_state(task, new);
    }

    /// By the conditions on one field.
    fn is_ready(&self, task: u64, field: Option<Field>) -> bool {
        let mut conditions = self.layout.ready.iter();
        conditions.any(|condition| Some(condition.0) == field && self.holds(task, condition))
    }

    fn holds(&self, task: u64, Condition(field, test): &Condition) -> bool {
        self.read(task, *field).is_some_and(|value| match test {
            Test::Is(wanted) => value == *wanted,
            Test::Has(bits) => value & bits != 0,
            Test::In(variable) => variable.contains(&value),
        })
    }

    fn read(&self, task: u64, field: Field) -> Option<u64> {
        let start = match field.is_of_mutex {
            true => {
                let Field { offset, size, .. } = self.layout.waits_on?;
                self.shadow
                    .read(task.wrapping_add(offset), size)?
                    .checked_sub(self.layout.in_mutex)?
            }
            false => task,
        };
        self.shadow.read(start.wrapping_add(field.offset), field.size)
    }

    fn set_state(&mut self, address: u64, state: TaskChange) {
        let id = match self.tasks.get_mut(&address) {
            Some(task) if task.state == state => return,
            Some(task) => {
                task.state = state;
                task.id
            }
            None if self.last_id + 1 == MAX_TASKS => return,
            None => {
                self.last_id += 1;
                self.tasks.insert(address, Task { id: self.last_id, state, described: None });
                self.last_id
            }
        };
        self.changes.push(Step::Kernel(state, id));
    }

    fn switch_to(&mut self, address: u64) {
        if address != 0 && !self.tasks.contains_key(&address) {
            self.set_state(address, TaskChange::Waits);
            self.state_stored(address);
        }
        let id = self.tasks.get(&address).map_or(0, |task| task.id);
        if std::mem::replace(&mut self.running, id) == id {
            return;
        }
        self.changes.push(Step::Kernel(TaskChange::Runs, id));
        let priority = self.layout.priority.and_then(|field| self.read(address, field));
        let new = KernelTask { id, name: self.name(address).unwrap_or_default(), priority };
        if let Some(task) = self.tasks.get_mut(&address)
            && task.described.as_ref() != Some(&new)
        {
            self.events.push(task.described.insert(new).clone().into());
        }
    }

    /// There is none unless all of it is known.
    fn name(&self, task: u64) -> Option<String> {
        let field = self.layout.name?;
        let start =
            if field.is_array { task.wrapping_add(field.offset) } else { self.read(task, field)? };
        let mut name = Vec::new();
        for address in (0..LONGEST_NAME).map(|index| start.wrapping_add(index)) {
            // Only the stores say what an array holds, but a pointer is mostly to a constant.
            let constant = || self.binary.code(address..address.saturating_add(1)).first().copied();
            let stored = self.shadow.read(address, 1).map(|byte| byte as u8);
            match stored.or_else(|| constant().filter(|_| !field.is_array && start != 0))? {
                0 => break,
                byte => name.push(byte),
            }
        }
        Some(String::from_utf8_lossy(&name).trim().into())
    }
}
