//! Whether one thread is collected, by the functions that it is in and the requests that it has made.

use std::collections::VecDeque;

use crate::setup::Collection;

/// A thread that comes back to a stack finds its pointer within so many bytes of where it was.
const NEAR: u64 = 64;
/// Most stacks that are left, as by an exception, are never come back to.
const MOST_LEFT: usize = 1024;

/// The outermost call of a named function.
#[derive(Clone, Copy)]
pub struct Entered {
    pub function: u64,
    /// The stack pointer on entry, and the return address that is there.
    pub stack: u64,
    pub back: u64,
}

/// What follows a load of the stack pointer.
#[derive(Clone, Copy)]
pub struct Landing {
    /// How far the pointer moves until the next jump.
    pub change: i64,
    /// The thread goes on in another context. Otherwise it may only be making room, or calling on another stack.
    pub is_switch: bool,
}

#[derive(Clone, Default)]
pub struct Switch {
    /// It has been flipped an odd number of times.
    pub is_flipped: bool,
    /// Those that have not returned.
    calls: Vec<Entered>,
    /// The stack pointer before the thread last loaded it.
    pub loaded_at: u64,
    /// The calls that such a load has left, with the pointer before it. A coroutine goes on with them.
    left: VecDeque<(u64, Vec<Entered>)>,
    /// The last part and state that the recording has been told of.
    pub told: (u32, bool),
}

impl Switch {
    pub fn is_on(&self, collection: &Collection) -> bool {
        let is_within = match collection.is_valgrind {
            true => self.calls.len() % 2 == 1,
            false => !self.calls.is_empty(),
        };
        !collection.starts_off ^ self.is_flipped ^ is_within
    }

    /// Ends the calls that were entered below this `stack` pointer.
    pub fn unwind(&mut self, stack: u64) {
        self.calls.retain(|call| call.stack >= stack);
    }

    /// Gives whether the function was not running already.
    pub fn enter(&mut self, call: Entered) -> bool {
        let is_outermost = self.calls.iter().all(|other| other.function != call.function);
        self.calls.extend(is_outermost.then_some(call));
        is_outermost
    }

    /// The thread has loaded its `stack` pointer, as in `longjmp`, a throw or a switch of coroutines. `word`
    /// reads its memory.
    pub fn land(&mut self, stack: u64, how: Landing, word: impl Fn(u64) -> Option<u64>) {
        let landing = stack.wrapping_add_signed(how.change);
        // No frame of this stack lies below its pointer.
        let leaves_stack = how.is_switch && stack < self.loaded_at;
        let ended =
            Vec::from_iter(self.calls.extract_if(.., |call| leaves_stack || call.stack < landing));
        let resumed = self.left.iter().rposition(|(at, calls)| {
            at.abs_diff(stack) <= NEAR
                && calls
                    .iter()
                    .all(|call| call.stack >= landing && word(call.stack) == Some(call.back))
        });
        let resumed = resumed.and_then(|index| self.left.remove(index));
        resumed.into_iter().flat_map(|(_, calls)| calls).for_each(|call| _ = self.enter(call));
        if !ended.is_empty() {
            self.left.push_back((self.loaded_at, ended));
            self.left.drain(..self.left.len().saturating_sub(MOST_LEFT));
        }
    }
}
