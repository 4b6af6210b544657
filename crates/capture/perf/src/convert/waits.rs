//! Time off the CPU, and the stacks in which threads block.
//!
//! Switch records give exact times but no stack. So the recorder looks, through `/proc`, at threads
//! that tend to block, which needs no privilege and costs the thread nothing. A look counts only if
//! the switch records later show that the thread slept right through it.

use std::collections::VecDeque;

use coreglass_linux::memory;
use coreglass_linux::system::monotonic_ns;
use coreglass_model::event::{Cut, Wait};
use coreglass_model::order::Order;
use coreglass_model::units::MILLISECOND;
use coreglass_runtimes::Calls;
use coreglass_symbols::unwind::{CodeAt, Registers, Snapshot};

use super::Converter;
use super::tasks::TaskId;

const STACK_COPY: usize = 64 << 10;
/// Records come too late to catch a short wait, so a thread that blocks is watched for this long.
const WATCH_NS: u64 = 2_000 * MILLISECOND;
/// A wait this long is written while it still goes on, in case the recording is cut.
const LONG_WAIT_NS: u64 = 250 * MILLISECOND;

#[derive(Default)]
pub struct WaitState {
    open: Option<OpenWait>,
    /// The stack of a file's sample of the switch whose record comes next.
    pub leaving: Option<(u32, Cut)>,
    /// Looks that the records have not caught up with, oldest first.
    looks: VecDeque<Look>,
    last_blocked_ns: u64,
    /// It is in [`Watchlist::to_look_at`].
    queued: bool,
    /// It is in [`Watchlist::unsettled`].
    listed: bool,
}

struct OpenWait {
    since_ns: u64,
    preempted: bool,
    stack: Option<(u32, Cut)>,
    announced: bool,
}

struct Look {
    during_ns: std::ops::Range<u64>,
    snapshot: Snapshot,
    calls: Option<Calls>,
}

#[derive(Default)]
pub struct Watchlist {
    /// Threads that have blocked lately, but not those asleep in a stack that has been caught.
    to_look_at: VecDeque<TaskId>,
    /// Threads with a look to settle or a blocked wait to announce.
    unsettled: Vec<TaskId>,
}

impl Converter {
    /// Looks at up to `limit` of the threads that have blocked lately, taking turns.
    pub fn look_at_blocked_threads(&mut self, limit: usize) {
        for _ in 0..limit.min(self.waits.to_look_at.len()) {
            let Some(task) = self.waits.to_look_at.pop_front() else { break };
            let Some(thread) = self.tasks.threads.get_mut(&task.tid) else { continue };
            let before_ns = monotonic_ns();
            let wait = &mut thread.wait;
            let caught = wait.open.as_ref().is_some_and(|open| open.stack.is_some());
            let lately =
                wait.open.is_some() || before_ns.saturating_sub(wait.last_blocked_ns) < WATCH_NS;
            wait.queued = lately && !caught && !thread.exited;
            if !wait.queued {
                continue;
            }
            self.waits.to_look_at.push_back(task);
            if let Some(at) = self.context.procfs.sleeping_at(task.tid) {
                let stack = memory::read(task.tid, at.stack_pointer, STACK_COPY);
                let process = self.tasks.processes.get_mut(&task.pid);
                let arch = match process.as_ref().map(|process| process.code_at(at.instruction)) {
                    Some(CodeAt::File { binary, .. }) => binary.arch(),
                    _ => self.context.arch,
                };
                let registers = Registers::new(arch, at.instruction, at.stack_pointer);
                let snapshot =
                    Snapshot { registers, stopped_early: stack.len() < STACK_COPY, stack };
                let calls = process.and_then(|process| process.calls(task.tid, at.stack_pointer));
                thread.wait.looks.push_back(Look {
                    during_ns: before_ns..monotonic_ns(),
                    snapshot,
                    calls,
                });
                self.list_as_unsettled(task);
            }
        }
    }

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
        thread.wait.open = Some(OpenWait { since_ns: time_ns, preempted, stack, announced: false });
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

    fn list_as_unsettled(&mut self, task: TaskId) {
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
                |open: &OpenWait| !open.preempted && open.since_ns <= look.during_ns.start;
            if thread
                .wait
                .open
                .as_ref()
                .is_some_and(|open| open.stack.is_none() && slept_through(open))
            {
                let stack = self.blocked_stack(time_ns, task, &look.snapshot, look.calls);
                if let Some(open) = &mut self.thread(task).0.wait.open {
                    open.stack = Some(stack);
                }
            }
        }
    }

    /// Writes the open wait, and closes it if it has an end.
    fn write_wait(&mut self, task: TaskId, end_ns: Option<u64>) {
        let Some(thread) = self.tasks.threads.get_mut(&task.tid) else { return };
        let Some(open) = thread.wait.open.take() else { return };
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
            });
        }
        if end_ns.is_none() {
            thread.wait.open = Some(OpenWait { announced: true, ..open });
        }
    }
}
