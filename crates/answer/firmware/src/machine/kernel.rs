//! Ties contexts to the tasks that a kernel tells of, and checks the one against the other.

use coreglass_model::steps::TaskChange;
use foldhash::HashSet;

use super::Machine;
use crate::watcher::Watcher;

/// What the kernel has said so far.
#[derive(Default)]
pub struct KernelState {
    /// Its id for the task that runs, or 0, and since when.
    running: u32,
    since_ps: u64,
    ready: HashSet<u32>,
    /// The context that has left no task running, and so waits for one to become ready.
    pub idler: Option<u32>,
    /// The tasks that have a context.
    bound: HashSet<u32>,
    /// The last block in which boot code loaded a stack pointer while a task was to run, and that task.
    adoption: Option<(u64, u32)>,
}

impl<W: Watcher> Machine<'_, W> {
    pub(super) fn kernel_says(&mut self, change: TaskChange, task: u32) {
        if !self.setting.trusts_kernel {
            return;
        }
        match change {
            TaskChange::Runs => {
                let (now_ps, context) = (self.now().time_ps, self.cpu.context);
                let idler = (task == 0 && !self.kernel.bound.is_empty()).then_some(context);
                if let Some(old) = std::mem::replace(&mut self.kernel.idler, idler) {
                    self.contexts[old as usize].state.idle_ps +=
                        now_ps.saturating_sub(self.kernel.since_ps);
                }
                (self.kernel.running, self.kernel.since_ps) = (task, now_ps);
                self.settle_idleness();
            }
            TaskChange::Ready => _ = self.kernel.ready.insert(task),
            TaskChange::Waits | TaskChange::WaitsForMutex(_) => _ = self.kernel.ready.remove(&task),
            TaskChange::Priority(_) => {}
        }
        let cause_ps = self.cause_ps();
        self.watcher.task_changed(self.now(), task, change, cause_ps);
    }

    /// When what the present context does was called for: as it began if it is a handler, or else now, unless
    /// it makes up for a tick.
    pub(super) fn cause_ps(&mut self) -> u64 {
        if self.identity().is_handler {
            self.state().entered_ps
        } else {
            self.belated_ps().unwrap_or(self.now().time_ps)
        }
    }

    /// Which of these contexts is that of the task that the kernel runs.
    pub(super) fn kernels_choice(&self, contexts: &[u32]) -> Option<u32> {
        let task = |context: u32| self.contexts[context as usize].identity.task;
        contexts.iter().copied().find(|&context| task(context) == Some(self.kernel.running))
    }

    /// Whether a context is another task's than the one that the kernel runs, which has none yet. After a delay,
    /// that one resumes in the midst of its code, perhaps just where another waits.
    pub(super) fn is_anothers(&self, context: u32) -> bool {
        let running = self.kernel.running;
        self.setting.is_delayed
            && running != 0
            && self.contexts[context as usize].identity.task.is_some()
            && !self.kernel.bound.contains(&running)
    }

    /// Whether boot code, which has just loaded a stack pointer in the block at `start`, goes on as a task.
    pub(super) fn is_adopted(&mut self, start: u64) -> bool {
        let task = self.kernel.running;
        let may_be = self.identity().is_first
            && self.kernel.bound.is_empty()
            && self.kernel.ready.contains(&task);
        self.kernel.adoption = may_be.then_some((start, task)).or(self.kernel.adoption);
        may_be && self.inferred.adoptions.is_learnt(start)
    }

    /// The present context has just taken the CPU from the task `before`.
    pub(super) fn bind_to_task(&mut self, before: u32) {
        if !self.setting.trusts_kernel {
            return;
        }
        let task = self.kernel.running;
        // The task that was to run first has run with no switch to it.
        if let Some((start, _)) = self.kernel.adoption.take().filter(|&(_, first)| first != task)
            && self.contexts[before as usize].identity.is_first
        {
            self.inferred.adoptions.learn_too_late(start);
        }
        let fits = match self.identity().task {
            Some(own) => own == task,
            None => task != 0 && self.kernel.bound.insert(task),
        };
        if !fits || !self.kernel.ready.contains(&task) {
            self.outcome.contradictions += 1;
        } else if self.identity().task.replace(task).is_none() {
            self.watcher.bound(self.now(), task);
        }
    }
}
