//! Looks at sleeping threads through `/proc`, which needs no privilege and costs a thread nothing.
//!
//! Switch records give exact times but no stack. A look counts only if they later show that the thread slept
//! right through it. Threads that block are looked at once a batch, and those of a process in which they contend
//! for locks more often.

use std::ops::Range;

use coreglass_linux::memory;
use coreglass_linux::system::monotonic_ns;
use coreglass_model::units::MILLISECOND;
use coreglass_runtimes::Calls;
use coreglass_symbols::unwind::{CodeAt, Registers, Snapshot};

use super::Converter;
use super::locks::Futex;
use super::tasks::TaskId;

const STACK_COPY: usize = 64 << 10;
/// Records come too late to catch a short wait, so a thread that blocks is watched for this long.
const WATCH_NS: u64 = 2_000 * MILLISECOND;
/// In a long wait for a lock, looks are this part of its age apart.
const LOOKS_PER_AGE: u64 = 16;
/// After a longer time, a thread was not being watched.
const LONGEST_INTERVAL_NS: u64 = 200 * MILLISECOND;

pub struct Look {
    pub during_ns: Range<u64>,
    /// Since the one before, if its process has contention.
    pub interval_ns: Option<u64>,
    pub snapshot: Snapshot,
    pub calls: Option<Calls>,
    pub futex: Option<Futex>,
}

impl Converter {
    /// Looks at up to `limit` of the threads that have blocked lately, taking turns.
    pub fn look_at_blocked_threads(&mut self, limit: usize, only_contending: bool) {
        let round_ns = monotonic_ns();
        let mut looked = 0;
        for _ in 0..self.waits.to_look_at.len() {
            let Some(task) = self.waits.to_look_at.pop_front_if(|_| looked < limit) else { break };
            let contends = self.locks.is_contended(task.pid, round_ns);
            let Some(thread) = self.tasks.threads.get_mut(&task.tid) else { continue };
            let (wait, open) = (&thread.wait, thread.wait.open.as_ref());
            // Amid contention a thread is soon in another wait, and who holds its lock may change.
            let is_done = open.is_some_and(|open| {
                open.stack.is_some() && (!contends || open.announced && open.contended.is_none())
            });
            let lately = open.is_some() || round_ns.saturating_sub(wait.last_blocked_ns) < WATCH_NS;
            let age_ns = open
                .filter(|open| open.announced)
                .map_or(0, |open| round_ns.saturating_sub(open.since_ns));
            let is_due = (contends || !only_contending)
                && (!contends || round_ns >= wait.looked_ns + age_ns / LOOKS_PER_AGE);
            thread.wait.queued = lately && !is_done && !thread.exited;
            if thread.wait.queued {
                self.waits.to_look_at.push_back(task);
                looked += usize::from(is_due);
                let holder = is_due.then(|| self.look_at(task, round_ns)).flatten();
                holder.into_iter().for_each(|holder| _ = self.look_at(holder, round_ns));
            }
        }
    }

    /// Does that once in the round that began at `round_ns`. Gives who may hold the lock that it waits for.
    fn look_at(&mut self, task: TaskId, round_ns: u64) -> Option<TaskId> {
        let wait = &mut self
            .tasks
            .threads
            .get_mut(&task.tid)
            .filter(|thread| thread.wait.looked_ns < round_ns)?
            .wait;
        let before_ns = monotonic_ns();
        let interval_ns = Some(before_ns - std::mem::replace(&mut wait.looked_ns, before_ns));
        let is_old = wait.open.as_ref().is_some_and(|open| open.announced);
        let interval_ns = interval_ns.filter(|&interval_ns| {
            (interval_ns < LONGEST_INTERVAL_NS || is_old && interval_ns < before_ns)
                && self.locks.is_contended(task.pid, round_ns)
        });
        let at = self.context.procfs.sleeping_at(task.tid)?;
        let process = self.tasks.processes.get(&task.pid);
        let arch = match process.map(|process| process.code_at(at.instruction)) {
            Some(CodeAt::File { binary, .. }) => binary.arch(),
            _ => self.context.arch,
        };
        let futex =
            at.call.and_then(|call| Futex::read(arch, call, task.tid, |id| self.sibling(task, id)));
        let stack = memory::read(task.tid, at.stack_pointer, STACK_COPY);
        let registers = Registers::new(arch, at.instruction, at.stack_pointer);
        let snapshot = Snapshot { registers, stopped_early: stack.len() < STACK_COPY, stack };
        let process = self.tasks.processes.get_mut(&task.pid);
        let calls = process.and_then(|process| process.calls(task.tid, at.stack_pointer));
        let look =
            Look { during_ns: before_ns..monotonic_ns(), interval_ns, snapshot, calls, futex };
        self.tasks.threads.get_mut(&task.tid)?.wait.looks.push_back(look);
        self.list_as_unsettled(task);
        futex?.likely_owner()
    }

    /// The thread that `task` knows by this id, which in a container is not the one that we know.
    fn sibling(&mut self, task: TaskId, id: u32) -> Option<TaskId> {
        let Self { tasks, context, .. } = self;
        let own_id = |tid: u32, known: &mut Option<u32>| {
            *known.get_or_insert_with(|| context.procfs.status_number(tid, "NSpid").unwrap_or(tid))
        };
        let thread = if own_id(task.tid, &mut tasks.threads.get_mut(&task.tid)?.wait.own_id)
            == task.tid
        {
            tasks.threads.get_mut(&id)?
        } else {
            let mut siblings =
                tasks.threads.values_mut().filter(|thread| thread.description.pid == task.pid);
            siblings.find_map(|thread| {
                (own_id(thread.description.tid, &mut thread.wait.own_id) == id).then_some(thread)
            })?
        };
        Some(TaskId { pid: thread.description.pid, tid: thread.description.tid })
    }
}
