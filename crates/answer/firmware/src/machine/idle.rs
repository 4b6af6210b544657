//! Tells when a CPU that runs is idle all the same, and follows the functions that are marked.
//!
//! A context is idle while it is in a function that the user has named, while it has left the kernel with
//! no task, or if it is a *scheduler*: a loop that tasks and handlers jump to, and that waits until it can
//! return as some task. A handler that jumps there is over, though it never returns.

use coreglass_isa::system::Role;
use coreglass_model::flow::Exit;

use super::Machine;
use crate::blocks::NONE;
use crate::context::{CallState, Context, NOBODY};
use crate::watcher::Watcher;

impl<W: Watcher> Machine<'_, W> {
    #[inline]
    pub(super) fn is_idle(&mut self) -> bool {
        self.state().idle_depth.is_some() || self.kernel.idler == Some(self.cpu.context)
    }

    /// Divides the CPU's time here, if the present context has begun or ceased to be idle.
    #[inline]
    pub(super) fn settle_idleness(&mut self) {
        if self.is_idle() != self.cpu.is_idle {
            self.vacate();
            self.cpu.is_idle = !self.cpu.is_idle;
            self.watcher.idled(self.now());
        }
    }

    /// The present context gives up its CPU by its own code.
    pub(super) fn give_way(&mut self) {
        if self.setting.marks.has_releases() && !self.identity().is_handler && !self.cpu.is_idle {
            let place = self.state().place();
            self.watcher.yielded(self.now(), place);
        }
    }

    /// As [`Self::transfer`], for a block that is marked. It `follows` if it needs no transfer.
    #[inline(never)]
    pub(super) fn go_to_marked(&mut self, block: u32, follows: bool) -> bool {
        let (start, context, last) =
            (self.blocks.get(block).start, self.cpu.context, self.state().last);
        let from = self.blocks.get(last);
        let is_own_jump =
            last != NONE && from.block.exit != Exit::Return && from.ending != Role::Resume;
        if follows && self.identity().is_handler {
            self.learn_scheduler(Some(block));
        }
        if self.inferred.schedulers.is_learnt(start) && is_own_jump && !self.identity().is_scheduler
        {
            self.enter_scheduler(block);
        } else if !follows && !self.transfer(block) {
            return false;
        }
        let last = if context == self.cpu.context { last } else { self.state().last };
        if self.blocks.is_entry(last, block) {
            self.entered(start);
        }
        self.settle_idleness();
        self.outcome.limit.is_none()
    }

    /// The present context enters the function at `start`.
    pub(super) fn entered(&mut self, start: u64) {
        if self.setting.marks.releases(start) {
            let cause_ps = self.cause_ps();
            self.watcher.released(self.now(), start, cause_ps);
        }
        if self.setting.marks.idles(start) && self.state().idle_depth.is_none() {
            self.give_way();
            self.state().idle_depth = Some(self.state().frames.len());
        }
    }

    fn enter_scheduler(&mut self, block: u32) {
        if self.identity().is_handler {
            let below = self.end_handler();
            self.waiting.retain(|&waiter| waiter != below || below != self.cpu.scheduler);
        } else {
            self.give_way();
            self.state().is_parked = true;
            self.suspend();
        }
        if self.cpu.scheduler == NOBODY {
            self.cpu.scheduler = self.new_context(block, false);
        }
        let Context { identity, state } = &mut self.contexts[self.cpu.scheduler as usize];
        (identity.is_scheduler, *state) =
            (true, CallState { idle_depth: Some(0), ..CallState::default() });
        self.run_as(self.cpu.scheduler);
    }

    /// The present context returns as another, or is a handler and `jumps` to that block. If the CPU's task
    /// began by a jump and is still in its first function, only a scheduler can be left or entered so.
    pub(super) fn learn_scheduler(&mut self, jumps: Option<u32>) {
        let Context { identity, state } = &self.contexts[self.cpu.task as usize];
        let start = self.blocks.get(identity.entry).start;
        let is_proof = match jumps {
            Some(block) => self.blocks.get(block).start == start,
            None => self.cpu.context == self.cpu.task && state.is_switching(),
        };
        if is_proof && identity.was_jumped_to && state.frames.is_empty() {
            self.inferred.schedulers.learn_too_late(start);
        }
    }
}
