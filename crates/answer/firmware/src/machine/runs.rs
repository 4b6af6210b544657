//! Takes a [phrase](coreglass_model::phrases) of steps at once, where each of its steps would only
//! have gone on, called or returned within the present context.

use coreglass_analysis::call_stack::Position;
use coreglass_isa::system::Role;
use coreglass_model::event::GuestKind;
use coreglass_model::flow::Exit;
use coreglass_model::phrases::Reader;
use coreglass_model::steps::{Decoder, Step};

use super::Machine;
use super::transfer::{MAX_DEPTH, mark};
use crate::blocks::NONE;
use crate::context::Frame;
use crate::watcher::{Sequence, Watcher};

/// What a phrase does.
#[derive(Default)]
pub struct Run {
    pub sequence: Sequence,
    /// Where it returns to from frames that were there before it, the innermost first.
    returns: Vec<u64>,
    /// The frames that it leaves on top of the rest.
    frames: Vec<Frame>,
    /// The marks of the functions that it calls, and the first of those.
    path: u64,
    callee: u32,
    /// It calls the start of a function by a pointer.
    may_delegate: bool,
    /// How many handlers were known, none of which it calls.
    handlers: usize,
}

impl<W: Watcher> Reader<Run> for Machine<'_, W> {
    fn still_holds(&self, run: &Run) -> bool {
        run.handlers == self.inferred.handlers.len()
    }

    fn read(&mut self, window: &[u8]) -> Option<(Run, usize)> {
        let (mut run, mut last) =
            (Run { handlers: self.inferred.handlers.len(), ..Run::default() }, self.state().last);
        for step in Decoder::new(window) {
            let Step::Run(id) = step else { break };
            let block = self.blocks.index(id);
            if block == NONE || last == NONE || !self.extend(&mut run, last, block) {
                break;
            }
            run.sequence.push(self.blocks, std::mem::replace(&mut last, block), block);
        }
        let blocks = run.sequence.blocks.len();
        (blocks * size_of::<u32>() >= window.len() / 2).then_some((run, blocks))
    }
}

impl<W: Watcher> Machine<'_, W> {
    /// Adds the transfer from `last` to `block`, if [`Self::transfer`] would find it ordinary.
    fn extend(&mut self, run: &mut Run, last: u32, block: u32) -> bool {
        let (from, to) = (self.blocks.get(last), self.blocks.get(block));
        if self.blocks.briefs[block as usize].is_marked && self.blocks.is_entry(last, block) {
            return false;
        } else if self.blocks.briefs[last as usize].runs_into.contains(&to.start) {
            return true;
        } else if from.loads_stack.is_some() || matches!(from.ending, Role::Resume | Role::Sleep) {
            return false;
        }
        match from.block.exit {
            Exit::Return if run.frames.is_empty() => run.returns.push(to.start),
            Exit::Return => {
                return run.frames.pop_if(|frame| frame.returns_to == to.start).is_some();
            }
            Exit::Call if from.end != to.start => {
                let is_by_known_pointer = from.is_computed()
                    && self.setting.guest.kind() != GuestKind::Told
                    && !(from.start..=from.end).contains(&to.start)
                    && self.inferred.edges.is_learnt((from.end, to.start))
                    && !self.inferred.handlers.has(to.start);
                if from.targets[0] != to.start && !is_by_known_pointer {
                    return false;
                }
                run.may_delegate |= is_by_known_pointer && to.position == Position::Start;
                run.frames.push(from.frame());
                run.path |= mark(to.start);
                run.callee = if run.callee == NONE { block } else { run.callee };
            }
            _ => return false,
        }
        true
    }

    /// Gives whether the present context's frames fit the run. If not, nothing has been done.
    pub(super) fn take_run(&mut self, run: &Run, number: u32) -> bool {
        let (now, context) = (self.now(), &mut self.contexts[self.cpu.context as usize]);
        let (state, identity) = (&mut context.state, &context.identity);
        let Some(kept) = state.frames.len().checked_sub(run.returns.len()) else { return false };
        let returned_to = state.frames[kept..].iter().rev().map(|frame| &frame.returns_to);
        if !returned_to.eq(&run.returns)
            || state.switch_depth.max(state.idle_depth).is_some_and(|depth| depth > kept)
            || state.frames.len() + run.sequence.blocks.len() >= MAX_DEPTH
            || run.may_delegate && identity.delegate == NONE && (identity.is_handler || kept == 0)
            || run.may_delegate
                && self.inferred.has_kernel_stacks
                && !identity.is_handler
                && kept <= 1
        {
            return false;
        }
        state.unwind_to(kept);
        state.frames.extend(&run.frames);
        if identity.is_handler {
            self.cpu.path |= run.path;
            state.callee = if state.callee == NONE { run.callee } else { state.callee };
        }
        state.last = run.sequence.blocks.last().copied().unwrap_or(state.last);
        self.watcher.run_sequence(self.blocks, now, &run.sequence, number);
        self.cpu.instructions += run.sequence.instructions;
        true
    }
}
