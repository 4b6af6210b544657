//! Ties contexts to the tasks that a kernel tells of, and checks the one against the other.

use coreglass_model::steps::TaskChange;
use foldhash::HashSet;

use super::Machine;
use crate::context::NOBODY;
use crate::watcher::Watcher;

/// What the kernel has said so far.
#[derive(Default)]
pub struct KernelState {
    /// Its id for the task that runs, or 0.
    running: u32,
    ready: HashSet<u32>,
    /// The context that has left no task running, and so waits for one to become ready.
    pub idler: Option<u32>,
    /// The tasks that have a context.
    bound: HashSet<u32>,
}

impl<W: Watcher> Machine<'_, W> {
    pub(super) fn kernel_says(&mut self, change: TaskChange, task: u32) {
        if !self.setting.trusts_kernel {
            return;
        }
        match change {
            TaskChange::Runs => {
                let idler =
                    (task == 0 && !self.kernel.bound.is_empty()).then_some(self.cpu.context);
                if idler != self.kernel.idler {
                    self.vacate();
                }
                self.outcome.idles_awake |= idler.is_some();
                (self.kernel.running, self.kernel.idler) = (task, idler);
            }
            TaskChange::Ready => _ = self.kernel.ready.insert(task),
            TaskChange::Waits | TaskChange::WaitsForMutex => _ = self.kernel.ready.remove(&task),
        }
        let now = self.now();
        let is_in_handler = self.cpu.context != NOBODY && self.identity().is_handler;
        let cause_ps = if is_in_handler { self.state().entered_ps } else { now.time_ps };
        self.watcher.task_changed(now, task, change, cause_ps);
    }

    /// Which of these contexts is that of the task that the kernel runs.
    pub(super) fn kernels_choice(&self, contexts: &[u32]) -> Option<u32> {
        let task = |context: u32| self.contexts[context as usize].identity.task;
        contexts.iter().copied().find(|&context| task(context) == Some(self.kernel.running))
    }

    /// The present context has just taken the CPU from another task.
    pub(super) fn bind_to_task(&mut self) {
        if !self.setting.trusts_kernel {
            return;
        }
        let task = self.kernel.running;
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
