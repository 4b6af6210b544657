//! Time off the CPU, and the stacks in which threads block, which [looks](super::looks) give.

use std::collections::VecDeque;

use coreglass_model::event::{Cut, Wait};
use coreglass_model::order::Order;
use coreglass_model::units::MILLISECOND;

use super::Converter;
use super::locks::Contended;
use super::looks::Look;
use super::tasks::TaskId;

/// A wait this long is written while it still goes on, in case the recording is cut.
const LONG_WAIT_NS: u64 = 250 * MILLISECOND;

#[derive(Default)]
pub struct WaitState {
    pub open: Option<OpenWait>,
    /// The stack of a file's sample of the switch whose record comes next.
    pub leaving: Option<(u32, Cut)>,
    /// Looks that the records have not caught up with, oldest first.
    pub looks: VecDeque<Look>,
    pub looked_ns: u64,
    pub last_blocked_ns: u64,
    /// It is in [`Watchlist::to_look_at`].
    pub queued: bool,
    /// It is in [`Watchlist::unsettled`].
    listed: bool,
    /// The id that the thread knows itself by, once that has been needed.
    pub own_id: Option<u32>,
}

#[derive(Default)]
pub struct OpenWait {
    pub since_ns: u64,
    preempted: bool,
    pub stack: Option<(u32, Cut)>,
    /// That of the look that caught it.
    look_interval_ns: Option<u64>,
    /// The id of what it sleeps on.
    lock: u32,
    pub contended: Option<Contended>,
    pub announced: bool,
}

#[derive(Default)]
pub struct Watchlist {
    /// Threads that have blocked lately, but not those asleep in a stack that has been caught.
    pub to_look_at: VecDeque<TaskId>,
    /// Threads with a look to settle or a blocked wait to announce.
    unsettled: Vec<TaskId>,
}

impl Converter {
    pub(super) fn switch_out(&mut self, time_ns: u64, task: TaskId, preempted: bool) {
        // The idle task, and tasks whose id is already released or is outside our namespace.
        if task.tid == 0 || task.tid == u32::MAX {
            return;
        }
        self.seen_running(time_ns, task);
        let is_live = self.context.is_live();
        let (thread, _) = self.thread(task);
        if thread.exited {
            return;
        }
        let stack = thread.wait.leaving.take().filter(|_| !preempted);
        thread.wait.open =
            Some(OpenWait { since_ns: time_ns, preempted, stack, ..OpenWait::default() });
        self.locks.note_stay(task, time_ns, false);
        if is_live && !preempted {
            self.watch(time_ns, task);
            self.list_as_unsettled(task);
        }
    }

    pub(super) fn switch_in(&mut self, time_ns: u64, task: TaskId) {
        self.settle_looks(time_ns, task);
        let open = self.tasks.threads.get(&task.tid).and_then(|thread| thread.wait.open.as_ref());
        if self.context.is_live() && open.is_some_and(|open| open.stack.is_some()) {
            self.watch(time_ns, task);
        }
        self.write_wait(task, Some(time_ns));
        self.locks.note_stay(task, time_ns, true);
    }

    fn watch(&mut self, blocked_ns: u64, task: TaskId) {
        let wait = &mut self.thread(task).0.wait;
        wait.last_blocked_ns = blocked_ns;
        if !std::mem::replace(&mut wait.queued, true) {
            self.waits.to_look_at.push_back(task);
        }
    }

    /// An open wait now means that its end was lost. It is dropped, unless it has been written.
    pub(super) fn seen_running(&mut self, time_ns: u64, task: TaskId) {
        if let Some(thread) = self.tasks.threads.get_mut(&task.tid) {
            thread.wait.open.take_if(|open| !open.announced);
            if thread.wait.open.is_some() {
                self.write_wait(task, Some(time_ns));
            }
        }
    }

    pub(super) fn announce_long_waits(&mut self) {
        for task in std::mem::take(&mut self.waits.unsettled) {
            self.settle_looks(self.now_ns, task);
            let Some(thread) = self.tasks.threads.get_mut(&task.tid) else { continue };
            let blocked =
                thread.wait.open.as_ref().filter(|open| !open.preempted && !open.announced);
            let long = blocked
                .is_some_and(|open| self.now_ns.saturating_sub(open.since_ns) >= LONG_WAIT_NS);
            thread.wait.listed = !thread.wait.looks.is_empty() || (blocked.is_some() && !long);
            if thread.wait.listed {
                self.waits.unsettled.push(task);
            }
            if long {
                self.write_wait(task, None);
            }
        }
    }

    pub(super) fn end_all_waits(&mut self, end_ns: u64) {
        let waiting = self.tasks.threads.values().filter(|thread| thread.wait.open.is_some());
        let mut tasks: Vec<_> =
            waiting.map(|t| TaskId { pid: t.description.pid, tid: t.description.tid }).collect();
        tasks.order_by_key(|task| task.tid);
        for task in tasks {
            self.switch_in(end_ns, task);
        }
    }

    pub(super) fn list_as_unsettled(&mut self, task: TaskId) {
        if !std::mem::replace(&mut self.thread(task).0.wait.listed, true) {
            self.waits.unsettled.push(task);
        }
    }

    /// Judges the looks that ended by `time_ns`, up to which the thread's state is known.
    fn settle_looks(&mut self, time_ns: u64, task: TaskId) {
        while let Some(thread) = self.tasks.threads.get_mut(&task.tid)
            && let Some(look) = thread.wait.looks.pop_front_if(|look| look.during_ns.end <= time_ns)
        {
            let slept_through =
                |open: &&OpenWait| !open.preempted && open.since_ns <= look.during_ns.start;
            let Some(open) = thread.wait.open.as_ref().filter(slept_through) else { continue };
            if open.stack.is_none() {
                let (stack, addresses) =
                    self.blocked_stack(time_ns, task, &look.snapshot, look.calls);
                let lock = look.futex.map(|futex| {
                    self.identify_lock(task, &futex, &addresses, look.during_ns.start)
                });
                let Some(open) = &mut self.thread(task).0.wait.open else { continue };
                (open.stack, open.look_interval_ns) = (Some(stack), look.interval_ns);
                (open.lock, open.contended) = lock.unwrap_or_default();
            }
            let thread = self.tasks.threads.get(&task.tid);
            if let Some(open) = thread.and_then(|thread| thread.wait.open.as_ref()) {
                self.locks.note_look(
                    task,
                    open,
                    (look.during_ns.start, look.interval_ns),
                    look.futex,
                );
            }
        }
    }

    /// Writes the open wait, and closes it if it has an end.
    fn write_wait(&mut self, task: TaskId, end_ns: Option<u64>) {
        let open = self.tasks.threads.get_mut(&task.tid).and_then(|thread| thread.wait.open.take());
        let Some(open) = open else { return };
        let waker = end_ns
            .filter(|_| !open.preempted)
            .and_then(|end_ns| self.locks.note_wake(task, &open, end_ns));
        let (waker, waker_lead_ns) =
            waker.map_or((0, 0), |(waker, lead_ns)| (self.thread_id(waker), lead_ns));
        let Some(thread) = self.tasks.threads.get_mut(&task.tid) else { return };
        let start_ns = self.output.elapsed(open.since_ns);
        let duration_ns = end_ns.map(|end_ns| self.output.elapsed(end_ns).saturating_sub(start_ns));
        // A wait that ended before the recording began has no length.
        if duration_ns != Some(0) || open.announced {
            let (stack, cut) = open.stack.unwrap_or((0, Cut::Whole));
            let id = thread.id(&mut self.output);
            self.output.push(Wait {
                start_ns,
                duration_ns,
                thread: id,
                preempted: open.preempted,
                stack,
                cut: cut.into(),
                lock: open.lock,
                look_interval_ns: open.look_interval_ns,
                waker,
                waker_lead_ns,
            });
        }
        if end_ns.is_none() {
            thread.wait.open = Some(OpenWait { announced: true, ..open });
        }
    }
}
