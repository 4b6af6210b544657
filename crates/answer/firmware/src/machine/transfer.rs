//! Tells what a step from one block to another was: a call, a return, an interrupt or a switch.

use coreglass_isa::system::Role;
use coreglass_model::event::GuestKind;
use coreglass_model::flow::{Exit, Gap};

use super::Machine;
use crate::blocks::{NONE, NOWHERE};
use crate::context::{ANYWHERE, NOBODY, SEARCHED};
use crate::watcher::Watcher;
use coreglass_analysis::call_stack::Position;

/// Frames pile up like this only if their ends are missed.
pub const MAX_DEPTH: usize = 1 << 20;
/// In a path: a stack pointer was loaded.
pub const LOADED_STACK: u64 = 1 << 63;

/// The bit of a path that a function sets.
pub fn mark(address: u64) -> u64 {
    1 << ((address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) % 63)
}

impl<W: Watcher> Machine<'_, W> {
    /// Makes the context that runs `block` the present one. Says whether there is any.
    #[inline]
    pub(super) fn transfer(&mut self, block: u32) -> bool {
        let state = &mut self.contexts[self.cpu.context as usize].state;
        let (last, start) = (self.blocks.get(state.last), self.blocks.briefs[block as usize].start);
        let is_ordinary = last.loads_stack.is_none() && block != NONE;
        match last.block.exit {
            Exit::Return
                if is_ordinary
                    && state.returns_to() == start
                    && !state.is_switching()
                    && last.ending != Role::Resume =>
            {
                state.unwind_to(state.frames.len() - 1);
            }
            Exit::Call if is_ordinary && last.targets[0] == start && last.end != start => {
                self.call(block);
            }
            _ => return self.transfer_otherwise(block),
        }
        true
    }

    #[inline(never)]
    fn transfer_otherwise(&mut self, block: u32) -> bool {
        let last = self.state().last;
        if block == NONE {
            self.lose(Gap::Damaged);
            return false;
        } else if self.cpu.context == NOBODY && self.is_boot_rom(block) {
            self.outcome.before_start += u64::from(self.blocks.briefs[block as usize].instructions);
            return false;
        } else if self.cpu.context == NOBODY {
            self.start_cpu(block);
        } else if last != NONE && self.kind() != GuestKind::Told {
            if self.blocks.get(last).loads_stack.is_some() {
                let state = self.state();
                state.switch_depth = Some(state.frames.len());
                self.cpu.path |= LOADED_STACK;
                self.cpu.last_switch = self.cpu.switch.close();
                if self.is_adopted(self.blocks.get(last).start) {
                    self.start_task(block);
                    return self.outcome.limit.is_none();
                }
            }
            if self.blocks.get(last).ending == Role::Sleep {
                self.doze();
            }
            self.leave(last, block);
        }
        self.outcome.limit.is_none()
    }

    /// Code that runs before any of the guest's own, perhaps in a mode that cannot be decoded.
    fn is_boot_rom(&self, block: u32) -> bool {
        self.kind() == GuestKind::System
            && self.blocks.any_in_file
            && !self.blocks.get(block).is_in_file
    }

    pub(super) fn start_cpu(&mut self, block: u32) {
        self.join_the_others();
        self.cpu.reset.get_or_insert(self.blocks.get(block).start);
        let context = self.new_context(block, false);
        self.contexts[context as usize].identity.is_first = true;
        self.run_as(context);
    }

    fn leave(&mut self, last: u32, block: u32) {
        let (from, start) = (self.blocks.get(last), self.blocks.get(block).start);
        let (exit, ending, is_computed) = (from.block.exit, from.ending, from.is_computed());
        let is_expected = from.targets.contains(&start);
        if ending == Role::Resume {
            self.return_from_exception(block);
        } else if exit == Exit::Return {
            self.returned(block);
        } else if is_computed && !self.inferred.handlers.has(start) {
            self.went_by_pointer(last, block);
        } else if is_computed && exit == Exit::Computed && self.may_return_from_exception() {
            self.return_from_exception(block);
        } else if is_expected && exit == Exit::Direct {
        } else if is_expected || !is_computed && self.stays_near(last, block) {
            self.follow(block);
        } else if self.kind() == GuestKind::User
            && ending == Role::SystemCall
            && self.identity().is_handler
        {
            self.return_from_exception(block);
        } else if start == self.state().returns_to() && !is_computed {
            // The emulator has done a function's work itself.
            self.amend(Exit::Return);
            self.pop();
        } else {
            self.interrupt(block);
        }
    }

    /// A condition has failed, or the emulator has started again in the middle of a block.
    fn stays_near(&mut self, last: u32, block: u32) -> bool {
        let (from, to) = (self.blocks.get(last), self.blocks.get(block));
        let is_rewound =
            !self.setting.guest.marks_cuts && (from.start..from.end).contains(&to.start);
        let goes_on =
            to.start == from.end && (from.is_conditional || to.position != Position::Start);
        (is_rewound || goes_on) && !self.inferred.handlers.has(to.start)
    }

    /// The present context goes on at `block`, whatever its last instruction was.
    pub(super) fn follow(&mut self, block: u32) {
        let (last, returns_to) = (self.state().last, self.state().returns_to());
        let (from, start) = (self.blocks.get(last), self.blocks.get(block).start);
        let is_within = (from.start..=from.end).contains(&start);
        match from.block.exit {
            Exit::Return | Exit::Computed if start == returns_to => self.pop(),
            Exit::Return if returns_to == ANYWHERE => self.pop(),
            Exit::Call if start != from.end && from.targets[0] == start => self.call(block),
            Exit::Call if !is_within && from.is_computed() => self.call(block),
            Exit::Return if !is_within => self.unwind(block),
            Exit::Call | Exit::Return => self.amend(Exit::Direct),
            Exit::Direct | Exit::Computed | Exit::Kernel => {}
        }
    }

    pub(super) fn amend(&mut self, exit: Exit) {
        self.watcher.amend(self.now(), exit);
    }

    pub(super) fn pop(&mut self) {
        let state = self.state();
        state.unwind_to(state.frames.len().saturating_sub(1));
    }

    #[inline]
    fn call(&mut self, block: u32) {
        let context = &mut self.contexts[self.cpu.context as usize];
        let last = self.blocks.get(context.state.last);
        if context.state.frames.len() == MAX_DEPTH {
            context.state.unwind_to(0);
        }
        context.state.frames.push(last.frame());
        if context.identity.is_handler {
            self.cpu.path |= mark(self.blocks.briefs[block as usize].start);
            if context.state.callee == NONE {
                context.state.callee = block;
            }
        }
    }

    /// A Cortex-M's handler ends by returning from its outermost function.
    fn may_return_from_exception(&mut self) -> bool {
        self.kind() == GuestKind::System
            && !self.inferred.has_kernel_stacks
            && self.identity().is_handler
            && self.state().frames.is_empty()
    }

    fn went_by_pointer(&mut self, last: u32, block: u32) {
        let (from, to) = (self.blocks.get(last), self.blocks.get(block));
        let (edge, is_call, position) =
            ((from.end, to.start), from.block.exit == Exit::Call, to.position);
        let is_local = from.function == to.function && position != Position::Unknown;
        let is_arm = from.is_arm();
        if !is_call && !is_local {
            let is_inside = position != Position::Start;
            if is_arm
                && self.may_return_from_exception()
                && (is_inside || self.state().is_switching())
            {
                return self.return_from_exception(block);
            } else if self.state().is_switching()
                && !self.inferred.has_kernel_stacks
                && (is_inside || self.kind() == GuestKind::System)
            {
                return self.switch(block);
            } else if position == Position::Inside && self.unwinds_to(block) {
                return;
            }
        }
        let depth = self.state().frames.len();
        self.note_delegate(block, depth);
        self.inferred.edges.learn(edge);
        self.follow(block);
    }

    /// The present context goes to `block` by a pointer, from a function that has `depth` callers.
    fn note_delegate(&mut self, block: u32, depth: usize) {
        let (position, has_kernel_stacks) =
            (self.blocks.get(block).position, self.inferred.has_kernel_stacks);
        let identity = self.identity();
        let is_wanted = match identity.delegate {
            NONE => depth == 0 || identity.is_handler,
            // Linux starts its threads through two pointers.
            _ => depth == 1 && has_kernel_stacks && !identity.is_handler,
        };
        if position == Position::Start && is_wanted {
            identity.delegate = block;
        }
    }

    /// With kernel stacks, no return but that of a switch leads to another context.
    fn returned_on_own_stack(&mut self, block: u32) {
        let start = self.blocks.get(block).start;
        let is_expected = self.state().returns_to() == start;
        if !is_expected && self.inferred.handlers.has(start) {
            self.interrupt(block);
        } else if self.state().is_switching() && self.cpu.last_switch.is_some() {
            self.switch(block);
        } else if is_expected {
            self.pop();
        } else {
            self.unwind(block);
        }
    }

    /// The return is not simply to the caller.
    fn returned(&mut self, block: u32) {
        let last = self.state().last;
        let to = self.blocks.get(block);
        let (start, position) = (to.start, to.position);
        let is_expected = self.state().returns_to() == start;
        if self.state().returns_to() == ANYWHERE && !self.inferred.handlers.has(start) {
            self.pop();
            let depth = self.state().frames.len().saturating_sub(1);
            self.note_delegate(block, depth);
        } else if self.inferred.has_kernel_stacks {
            self.returned_on_own_stack(block);
        } else if !is_expected && self.stays_near(last, block) && !self.is_awaited(block) {
            self.amend(Exit::Direct);
        } else if self.may_return_from_exception() {
            self.return_from_exception(block);
        } else if !is_expected && self.inferred.handlers.has(start) {
            self.interrupt(block);
        } else if self.state().is_switching() {
            self.switch(block);
        } else if self.mend(start) {
            self.pop();
        } else if self.is_awaited(block)
            && !self.state().frames.is_empty()
            && !self.unwinds_to(block)
        {
            match self.identity().is_handler {
                true => self.return_from_exception(block),
                false => self.switch(block),
            }
        } else if self.state().frames.is_empty() && self.is_awaited(block) {
            self.learn_own_entry();
            self.unwind(block);
        } else if position == Position::Start
            && !self.state().frames.is_empty()
            && !self.is_own(block)
        {
            self.interrupt(block);
        } else {
            self.unwind(block);
        }
    }

    /// Whether a block is in a function that the present context is in.
    pub(super) fn is_own(&mut self, block: u32) -> bool {
        self.depth_of(block).is_some()
    }

    fn depth_of(&mut self, block: u32) -> Option<usize> {
        let state = &self.contexts[self.cpu.context as usize].state;
        let (to, last) = (self.blocks.get(block), self.blocks.get(state.last));
        let frames = || state.frames.iter().enumerate().rev().take(SEARCHED);
        // Only an exception's landing pad, in a function's cold part, is at a symbol's start.
        let is_inside = to.position == Position::Inside
            || to.position == Position::Start && self.setting.guest.kind() == GuestKind::User;
        let by_address = frames().find(|(_, frame)| frame.returns_to == to.start);
        let by_function = || frames().find(|(_, frame)| is_inside && frame.caller == to.function);
        let own = (is_inside && last.function == to.function).then_some(state.frames.len());
        by_address.or_else(by_function).map(|(depth, _)| depth).or(own)
    }

    /// Drops the frames that a `longjmp` or an exception to `block` ends, if it is one.
    pub(super) fn unwinds_to(&mut self, block: u32) -> bool {
        let Some(depth) = self.depth_of(block) else { return false };
        if depth == self.state().frames.len() {
            self.amend(Exit::Computed);
        }
        self.state().unwind_to(depth);
        true
    }

    /// The present context returns to `block`, which no call of its own has foretold.
    pub(super) fn unwind(&mut self, block: u32) {
        if self.state().frames.is_empty() && self.blocks.get(block).position != Position::Start {
            // A process that has been forked returns from its parent's calls.
            if !self.identity().is_handler && self.identity().program.is_none() {
                self.outcome.bare_returns += 1;
                self.identity().namesake = block;
            }
        } else if !self.unwinds_to(block) {
            self.outcome.doubts +=
                u64::from(!self.state().frames.is_empty() && !self.inferred.has_kernel_stacks);
            self.state().unwind_to(0);
        }
    }

    /// Takes the present context for another, if a return to `address` shows it to be that one.
    pub(super) fn mend(&mut self, address: u64) -> bool {
        let running = self.cpu.context;
        let mended =
            (address != NOWHERE).then(|| self.ties.mend(&mut self.contexts, running, address));
        let Some((rival, choice)) = mended.flatten() else { return false };
        let cpus = self.others.values_mut().chain([&mut self.cpu]);
        let ids = (self.inferred.choices.iter_mut().skip(choice))
            .chain(&mut self.waiting)
            .chain(self.contexts.iter_mut().map(|context| &mut context.state.below))
            .chain(cpus.flat_map(|cpu| [&mut cpu.context, &mut cpu.task]));
        ids.filter(|id| **id == running || **id == rival).for_each(|id| *id ^= running ^ rival);
        self.inferred.is_revised = true;
        true
    }
}
