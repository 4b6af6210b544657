//! A context: one task, or one activation of a handler, with the stack that belongs to it.

use std::ops::RangeInclusive;

use coreglass_model::flow::Exit;

use super::blocks::{Blocks, Facts, NONE, NOWHERE};
use super::inferences::Known;
use coreglass_analysis::call_stack::Position;

/// The context that stands for none. Others' ids are those of their threads.
pub const NOBODY: u32 = 0;
/// How far down a stack a jump is looked for.
pub const SEARCHED: usize = 1024;
/// So many callers tell one place where a task waits from another.
const PLACE_DEPTH: usize = 12;
/// A trace may leave out the whole block in which a trap was raised.
const LONGEST_OMISSION: u64 = 256;

/// Where a retpoline returns to, which it puts in place of its own return address.
pub const ANYWHERE: u64 = NOWHERE - 2;

/// A call that has yet to return.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame {
    pub returns_to: u64,
    pub caller: u32,
}

/// What a context is, whatever it is doing.
#[derive(Clone, Default)]
pub struct Identity {
    pub is_handler: bool,
    /// It was there when its CPU's trace began.
    pub is_first: bool,
    pub cpu: u32,
    pub entry: u32,
    /// A block of the function that it is named after.
    pub namesake: u32,
    /// The first function that it, or for a handler its present activation, calls by a pointer.
    pub delegate: u32,
    /// Where its registers have been loaded from when it was resumed.
    pub saved_at: Option<RangeInclusive<u64>>,
    /// The top of that range is where it started, and so the top of its stack.
    pub top_is_known: bool,
    /// Its kernel's id for it.
    pub task: Option<u32>,
    /// It began by a jump from a task that had left its own stack.
    pub was_jumped_to: bool,
    /// For a process, the first block of the program that it ran last.
    pub program: Option<u32>,
    /// It is no task, but the loop that chooses one, and that tasks and handlers jump to when they are done.
    pub is_scheduler: bool,
}

/// Where a context has got to.
#[derive(Clone, Default)]
pub struct CallState {
    pub frames: Vec<Frame>,
    /// The fewest frames that it has had since ties last looked.
    pub low: usize,
    pub last: u32,
    /// The function with this many callers has loaded a stack pointer, and may return as another task.
    pub switch_depth: Option<usize>,
    /// The function with this many callers only waits for something to do.
    pub idle_depth: Option<usize>,
    /// It has jumped to the scheduler, which will return in its place.
    pub is_parked: bool,
    /// For a handler: what it interrupted, when, whether that asked for it, and its first callee.
    pub below: u32,
    pub entered_ps: u64,
    pub is_requested: bool,
    pub callee: u32,
    /// For a handler, the time for which it has left the kernel with no task or been switched out, and when it last was.
    pub idle_ps: u64,
    pub left_ps: u64,
    /// The path of the handlers that last took it off its CPU.
    pub left_by: u64,
}

#[derive(Clone, Default)]
pub struct Context {
    pub identity: Identity,
    pub state: CallState,
}

/// How well a block continues a context. Later ones are better.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fit {
    None,
    /// Nothing speaks against it, and nothing for it.
    Possible,
    /// It is in or just after what ran last, as after a fault or a trap.
    Near,
    Exact,
}

impl CallState {
    pub fn returns_to(&self) -> u64 {
        self.frames.last().map_or(NOWHERE, |frame| frame.returns_to)
    }

    #[inline]
    pub fn unwind_to(&mut self, depth: usize) {
        self.frames.truncate(depth);
        self.low = self.low.min(depth);
        self.switch_depth = self.switch_depth.filter(|&at| at <= depth);
        self.idle_depth = self.idle_depth.filter(|&at| at <= depth);
    }

    /// A digest of where it is.
    pub fn place(&self) -> u64 {
        let callers = self.frames.iter().rev().take(PLACE_DEPTH);
        callers
            .fold(self.last.into(), |digest: u64, frame| digest.rotate_left(7) ^ frame.returns_to)
    }

    pub fn is_switching(&self) -> bool {
        self.switch_depth == Some(self.frames.len())
    }

    /// Where it goes next, as far as that is known.
    fn expects(&self, last: &Facts) -> [u64; 3] {
        let [first, second] = match last.block.exit {
            _ if self.is_parked => [self.returns_to(); 2],
            Exit::Return => [self.returns_to(); 2],
            Exit::Computed if self.is_switching() => [self.returns_to(); 2],
            _ => last.targets,
        };
        [first, second, if last.is_conditional { last.end } else { NOWHERE }]
    }

    /// Where it went before `next`, if the trace has left out the instructions from there on.
    pub fn omission(&self, blocks: &Blocks, next: &Facts) -> Option<u64> {
        let before =
            |&start: &u64| (1..=LONGEST_OMISSION).contains(&next.start.wrapping_sub(start));
        let start = self.expects(blocks.get(self.last)).into_iter().filter(before).max();
        start.filter(|&start| start != NOWHERE && next.position != Position::Start)
    }

    /// As a `longjmp` does, or the helper for a `switch` that returns past its table.
    fn may_unwind_to(&self, last: &Facts, next: &Facts) -> bool {
        matches!(last.block.exit, Exit::Return | Exit::Computed)
            && next.position == Position::Inside
            && self.frames.iter().rev().take(SEARCHED).any(|frame| frame.caller == next.function)
    }

    pub fn fit(&self, blocks: &Blocks, next: &Facts, edges: &mut Known<(u64, u64)>) -> Fit {
        let last = blocks.get(self.last);
        let is_within = next.position == Position::Inside && next.function == last.function;
        if self.last == NONE {
            Fit::None
        } else if self.expects(last).contains(&next.start)
            || last.block.exit == Exit::Computed && self.returns_to() == next.start
            || last.is_computed() && edges.has((last.end, next.start))
        {
            Fit::Exact
        } else if (last.start..=last.end).contains(&next.start) && next.position != Position::Start
            || last.block.exit == Exit::Computed && is_within
            || last.block.exit == Exit::Return && self.returns_to() == ANYWHERE
            || self.omission(blocks, next).is_some_and(|start| next.start - start <= 4)
        {
            Fit::Near
        } else if is_within
            || next.start == last.start
            || last.is_computed() && next.position != Position::Inside
            || last.block.exit == Exit::Return
                && self.frames.is_empty()
                && next.position != Position::Start
            || self.omission(blocks, next).is_some()
            || self.may_unwind_to(last, next)
        {
            Fit::Possible
        } else {
            Fit::None
        }
    }
}

impl Identity {
    /// How far an address is from where its registers were, unless it cannot be in its stack.
    pub fn distance_to(&self, address: u64) -> Option<u64> {
        let known = self.saved_at.as_ref()?;
        Some(match address.checked_sub(*known.end()) {
            Some(1..) if self.top_is_known => u64::MAX,
            Some(above) => above,
            None => known.start().saturating_sub(address),
        })
    }

    pub fn was_saved_at(&mut self, address: u64) {
        let known = self.saved_at.take().unwrap_or(address..=address);
        self.saved_at = Some(address.min(*known.start())..=address.max(*known.end()));
    }
}
