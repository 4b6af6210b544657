//! Starts and ends handlers, and chooses the context that runs after one, or after a switch.

use coreglass_isa::system::Role;
use coreglass_model::event::GuestKind;
use coreglass_model::flow::Exit;
use coreglass_model::order::Order;

use super::transfer::{LOADED_STACK, mark};
use super::{Limit, Machine};
use crate::blocks::NONE;
use crate::context::{CallState, Fit, NOBODY};
use crate::ties::MAX_RIVALS;
use crate::watcher::{Episode, Handled, Now, Watcher};
use coreglass_analysis::call_stack::Position;

/// A Cortex-M's task raises this exception in order to be switched.
const PEND_SV: usize = 14;

impl<W: Watcher> Machine<'_, W> {
    /// `block` does not follow from what ran last.
    pub(super) fn interrupt(&mut self, block: u32) {
        let start = self.blocks.get(block).start;
        if self.cpu.reset == Some(start)
            && self.kind() == GuestKind::System
            && self.was_reset(block)
        {
            self.restart();
            self.waiting
                .retain(|&waiter| self.contexts[waiter as usize].identity.cpu != self.number);
            return self.start_cpu(block);
        }
        self.inferred.handlers.learn(start);
        let last = self.state().last;
        let is_requested = self.blocks.get(last).ending == Role::SystemCall;
        if is_requested || self.setting.guest.vectors.get(PEND_SV) == Some(&start) {
            self.give_way();
        }
        if !self.identity().is_handler {
            self.watcher.interrupted(self.now(), !self.setting.guest.vectors.is_empty());
        }
        self.suspend();
        self.enter(block, self.cpu.context, is_requested);
    }

    /// A trace that starts late may well start at a handler.
    fn was_reset(&mut self, block: u32) -> bool {
        self.blocks.get(block).position == Position::Start
            && !self.inferred.handlers.has(self.blocks.get(block).start)
    }

    pub(super) fn enter(&mut self, block: u32, below: u32, is_requested: bool) {
        let start = self.blocks.get(block).start;
        self.wake_for(start);
        let entered_ps = self.now().time_ps;
        if self.cpu.episode.is_none() {
            let is_pended = self.setting.guest.vectors.get(PEND_SV) == Some(&start);
            self.cpu.episode =
                Some(Episode { start_ps: entered_ps, is_requested: is_requested || is_pended });
            (self.cpu.path, self.cpu.restored_from) = (0, None);
        }
        self.cpu.path |= mark(start);
        if let Some(most) = self.setting.max_nesting {
            let under = |&context: &u32| Some(self.contexts[context as usize].state.below);
            let handlers = std::iter::successors(Some(below), under)
                .take_while(|&context| self.contexts[context as usize].identity.is_handler);
            if handlers.take(most.min(u16::MAX.into()) as usize).count() >= most as usize {
                self.outcome.limit = Some(Limit::Nesting);
                return;
            }
        }
        let spare = self.spare.get_mut(&start).and_then(Vec::pop);
        let context = spare.unwrap_or_else(|| self.new_context(block, true));
        self.contexts[context as usize].state =
            CallState { below, entered_ps, is_requested, ..CallState::default() };
        self.run_as(context);
        self.identity().delegate = NONE;
    }

    /// Ends the present handler, and gives what it interrupted.
    pub(super) fn end_handler(&mut self) -> u32 {
        let &mut CallState { below, entered_ps, idle_ps, is_requested, callee, .. } = self.state();
        let (entry, delegate) = (self.identity().entry, self.identity().delegate);
        let start = self.blocks.get(entry).start;
        let is_omitted = !is_requested && self.inferred.requested.has(self.cpu.path);
        if is_omitted {
            let place = self.contexts[below as usize].state.place();
            self.watcher.yielded(Now { context: below, time_ps: entered_ps, ..self.now() }, place);
        }
        let is_requested = is_requested || is_omitted;
        if !is_requested {
            self.beat(start, entered_ps);
        } else if let Some(episode) = &mut self.cpu.episode {
            episode.is_requested |= episode.start_ps == entered_ps;
        }
        let (context, now) = (self.cpu.context, self.now());
        self.state().unwind_to(0);
        self.spare.entry(start).or_default().push(context);
        self.contexts[below as usize].state.left_by = self.cpu.path;
        self.vacate();
        let callee = if delegate == NONE { callee } else { delegate };
        self.watcher.handled(now, Handled { entered_ps, idle_ps, is_requested, callee });
        below
    }

    pub(super) fn return_from_exception(&mut self, block: u32) {
        self.learn_scheduler(None);
        if !self.identity().is_handler {
            return self.resume_outside_handler(block);
        }
        let below = self.end_handler();
        let is_there =
            self.inferred.has_kernel_stacks && below != NOBODY || self.waiting.contains(&below);
        let fit = if is_there { self.fit(below, block) } else { Fit::None };
        if fit != Fit::Exact && self.inferred.handlers.has(self.blocks.get(block).start) {
            self.enter(block, below, false);
        } else if is_there && self.inferred.has_kernel_stacks {
            self.return_to_own(below, fit, block);
        } else if fit > Fit::None && self.contexts[below as usize].identity.is_handler {
            self.resume(below, block);
        } else {
            self.resume_after(below, fit, block);
        }
    }

    /// Boot code starts a task or lowers its privilege, or else the start of a handler was missed.
    fn resume_outside_handler(&mut self, block: u32) {
        let to = self.blocks.get(block);
        let (start, position) = (to.start, to.position);
        if self.inferred.handlers.has(start) {
            self.interrupt(block);
        } else if self.identity().is_scheduler {
            self.switch(block);
        } else if self.inferred.has_kernel_stacks {
            self.return_as_new(block);
        } else if self.is_awaited(block) {
            self.learn_own_entry();
            self.switch(block);
        } else if position == Position::Start || !self.is_own(block) {
            self.switch(block);
        } else {
            self.amend(Exit::Computed);
        }
    }

    /// What was taken for a task has ended as a handler does. It was one that followed another.
    pub(super) fn learn_own_entry(&mut self) {
        let (entry, is_first) = (self.identity().entry, self.identity().is_first);
        let entry = self.blocks.get(entry);
        if !is_first
            && entry.position != Position::Inside
            && self.contexts[self.cpu.context as usize].state.frames.is_empty()
        {
            self.inferred.handlers.learn(entry.start);
        }
    }

    fn fit(&mut self, context: u32, block: u32) -> Fit {
        if self.is_anothers(context) {
            return Fit::None;
        }
        self.contexts[context as usize].state.fit(
            self.blocks,
            self.blocks.get(block),
            &mut self.inferred.edges,
        )
    }

    pub(super) fn is_awaited(&mut self, block: u32) -> bool {
        (0..self.waiting.len()).any(|index| self.fit(self.waiting[index], block) == Fit::Exact)
    }

    /// The waiting contexts that `block` continues best, if that is at least so well, and how well.
    fn fitting(&mut self, block: u32, mut best: Fit) -> (Vec<u32>, Fit) {
        let mut found = Vec::new();
        for index in 0..self.waiting.len() {
            let context = self.waiting[index];
            let fit = self.fit(context, block);
            if fit > best {
                (found, best) = (Vec::new(), fit);
            }
            found.extend((fit == best).then_some(context));
        }
        (found, best)
    }

    /// The last handler has returned. `fit` is that of `below`, which it interrupted.
    fn resume_after(&mut self, below: u32, fit: Fit, block: u32) {
        let (path, position) = (self.cpu.path, self.blocks.get(block).position);
        let (mut found, mut best) = self.fitting(block, Fit::Near);
        if found.is_empty() {
            if fit == Fit::Possible && (position != Position::Start || self.stays(path)) {
                return self.resume(below, block);
            }
            (found, best) = self.after_omissions(block);
            self.outcome.doubts += u64::from(found.is_empty() && fit == Fit::Possible);
        }
        let context = match found[..] {
            [] => return self.start_task(block),
            [only] => {
                let known = if only == below {
                    &mut self.inferred.stays
                } else {
                    &mut self.inferred.switches
                };
                if best == Fit::Exact {
                    known.learn(path);
                }
                if let Some(address) = self.cpu.restored_from {
                    self.contexts[only as usize].identity.was_saved_at(address);
                }
                only
            }
            _ => self.choose_after(below, found),
        };
        // The handler that was taken to lie on this context must then lie on the other.
        for &waiting in self.waiting.iter().filter(|_| context != below) {
            let state = &mut self.contexts[waiting as usize].state;
            state.below = if state.below == context { below } else { state.below };
        }
        self.resume(context, block);
    }

    fn after_omissions(&mut self, block: u32) -> (Vec<u32>, Fit) {
        let to = self.blocks.get(block);
        let omission =
            |&context: &u32| self.contexts[context as usize].state.omission(self.blocks, to);
        let waiting = self.waiting.iter().filter(|_| !self.setting.guest.marks_cuts);
        let nearest = waiting.clone().filter_map(omission).max();
        (
            waiting
                .filter(|context| nearest.is_some() && omission(context) == nearest)
                .copied()
                .collect(),
            Fit::Possible,
        )
    }

    /// Whether handlers that take this path are not known ever to switch tasks.
    fn stays(&mut self, path: u64) -> bool {
        !self.inferred.switches.has(path)
            && (path & LOADED_STACK == 0 || self.inferred.stays.has(path))
    }

    fn choose_after(&mut self, below: u32, found: Vec<u32>) -> u32 {
        if let Some(address) = self.cpu.restored_from {
            let distance =
                |context: &u32| self.contexts[*context as usize].identity.distance_to(address);
            let mut ranked = found.clone();
            ranked.order_by_key(|context| distance(context).unwrap_or(u64::MAX - 1));
            let (first, second) = (distance(&ranked[0]), distance(&ranked[1]));
            let is_plain = first == Some(0)
                || second.is_some() && ranked.iter().all(|context| distance(context).is_some());
            if first != second && (is_plain || second == Some(u64::MAX)) {
                self.contexts[ranked[0] as usize].identity.was_saved_at(address);
                return self.choose(ranked[0], found, false);
            }
        }
        if found.contains(&below) && self.stays(self.cpu.path) {
            return self.choose(below, found, false);
        }
        // Schedulers take turns, so the one that has waited longest is likeliest.
        let oldest = found.iter().copied().find(|&context| context != below).unwrap_or(below);
        self.choose(oldest, found, true)
    }

    /// Takes what an earlier pass has found, or else `guess`.
    fn choose(&mut self, guess: u32, mut found: Vec<u32>, is_open: bool) -> u32 {
        if let Some(chosen) = self.kernels_choice(&found) {
            return chosen;
        }
        let index = self.choices_made;
        self.choices_made += 1;
        self.inferred.choices.resize(self.inferred.choices.len().max(self.choices_made), NOBODY);
        let choice = &mut self.inferred.choices[index];
        *choice = if found.contains(choice) { *choice } else { guess };
        let (chosen, is_handler) =
            (*choice, |context: u32| self.contexts[context as usize].identity.is_handler);
        found.retain(|&context| context != chosen && is_handler(context) == is_handler(chosen));
        found.truncate(MAX_RIVALS);
        found.insert(0, chosen);
        self.ties.add(&mut self.contexts, &found, index, is_open);
        chosen
    }

    /// The present context has changed stacks by its own code, or may have.
    pub(super) fn switch(&mut self, block: u32) {
        let (own, start) = (self.cpu.context, self.blocks.get(block).start);
        let returns = self.state().returns_to() == start;
        let last = self.state().last;
        let is_jump = self.blocks.get(last).block.exit == Exit::Computed;
        if !is_jump {
            self.learn_scheduler(None);
        }
        let least = if self.identity().is_scheduler { Fit::Near } else { Fit::Exact };
        let loaded =
            self.loaded_context().filter(|&context| self.fit(context, block) == Fit::Exact);
        let (mut found, _) =
            if loaded.is_some() { (Vec::new(), least) } else { self.fitting(block, least) };
        if let Some(context) = loaded {
            if self.contexts[context as usize].identity.is_handler {
                self.learn_kernel_stacks();
            }
            found.push(context);
        } else if self.inferred.has_kernel_stacks {
            found = Vec::from_iter((returns || self.is_own(block)).then_some(own));
        } else if returns {
            found.retain(|&context| self.contexts[context as usize].state.is_switching());
            found.push(own);
        } else if found.is_empty() && (self.mend(start) || self.is_own(block)) {
            self.follow_far(block);
            return self.state().switch_depth = None;
        }
        let context = match found[..] {
            [] => NOBODY,
            [only] => only,
            _ => self.choose(found[0], found, true),
        };
        if context == own {
            return self.follow(block);
        }
        self.give_way();
        self.note_saved();
        self.watcher.switched_out(self.now());
        if !self.identity().is_scheduler {
            self.suspend();
        }
        if context != NOBODY {
            self.resume(context, block);
            if self.inferred.has_kernel_stacks && self.identity().is_handler {
                self.take_over();
            }
            return;
        }
        self.start_task(block);
        self.identity().was_jumped_to = is_jump;
        self.blocks.briefs[block as usize].is_marked |= is_jump;
    }

    fn follow_far(&mut self, block: u32) {
        match self.state().returns_to() == self.blocks.get(block).start {
            true => self.follow(block),
            false => self.unwind(block),
        }
    }

    pub(super) fn start_task(&mut self, block: u32) {
        let context = self.new_context(block, false);
        let restored_from = self.cpu.restored_from.take();
        if self.cpu.episode.is_some() && self.blocks.get(block).position == Position::Start {
            self.inferred.switches.learn(self.cpu.path);
        }
        self.run_as(context);
        let top_is_known =
            self.blocks.get(block).position == Position::Start && restored_from.is_some();
        let identity = self.identity();
        (identity.saved_at, identity.top_is_known) =
            (restored_from.map(|at| at..=at), top_is_known);
    }

    pub(super) fn resume(&mut self, context: u32, block: u32) {
        let fit = self.fit(context, block);
        self.wake(context);
        if std::mem::take(&mut self.state().is_parked) {
            self.amend(Exit::Return);
            return self.pop();
        }
        let state = &self.contexts[context as usize].state;
        let (last, to) = (self.blocks.get(state.last), self.blocks.get(block));
        let is_far_jump = last.block.exit == Exit::Computed
            && last.function != to.function
            && to.position == Position::Inside;
        let is_retried = (last.start..=last.end).contains(&to.start) || last.is_computed();
        if let Some(start) =
            state.omission(self.blocks, to).filter(|_| fit != Fit::Exact && !is_retried)
        {
            self.inferred.requested.learn(state.left_by);
            self.outcome.omissions += u64::from(!self.setting.guest.marks_cuts);
            let omitted = self.blocks.empty(self.catalog, block, start);
            self.follow(omitted);
            let (before, now) = (std::mem::replace(&mut self.state().last, omitted), self.now());
            self.watcher.run(self.blocks, now, before, omitted);
        } else if is_far_jump && self.unwinds_to(block) {
            return;
        }
        self.follow(block);
    }
}
