//! Follows a thread's calls, to tell which blocks an allocator hands out and to whom. Nothing is
//! loaded into the target, so it works on static programs too.

use std::ops::Range;

use coreglass_symbols::elf::Binary;
use coreglass_symbols::stacks::Frame;

use crate::translate::{Allocator, Role};

/// `operator new` is here because jemalloc's and tcmalloc's do not go through `malloc`.
const FUNCTIONS: [(&str, Allocator); 16] = [
    ("malloc", Allocator::Malloc),
    ("valloc", Allocator::Malloc),
    ("_Znwm", Allocator::Malloc),
    ("_Znam", Allocator::Malloc),
    ("_ZnwmSt11align_val_t", Allocator::Malloc),
    ("_ZnamSt11align_val_t", Allocator::Malloc),
    ("calloc", Allocator::Calloc),
    ("realloc", Allocator::Realloc),
    ("memalign", Allocator::Memalign),
    ("aligned_alloc", Allocator::Memalign),
    ("posix_memalign", Allocator::PosixMemalign),
    ("free", Allocator::Free),
    ("_ZdlPv", Allocator::Free),
    ("_ZdlPvm", Allocator::Free),
    ("_ZdaPv", Allocator::Free),
    ("_ZdaPvm", Allocator::Free),
];
/// A deeper stack loses its outer half, which no site reaches.
const MAX_CALLS: usize = 1 << 16;

/// The allocator's functions in one file.
#[derive(Default)]
pub struct Allocators(Vec<(Allocator, Range<u64>)>);

impl Allocators {
    pub fn find(binary: &Binary) -> Self {
        let allocator =
            |name: &str| FUNCTIONS.iter().find(|known| known.0 == name).map(|known| known.1);
        Self(binary.functions_where(allocator))
    }

    /// `address` is the file's own.
    pub fn role(&self, address: u64) -> Role {
        let is_storing = |(allocator, range): &(Allocator, Range<u64>)| {
            *allocator == Allocator::PosixMemalign && range.contains(&address)
        };
        Role {
            entry_of: self
                .0
                .iter()
                .find(|(_, range)| range.start == address)
                .map(|function| function.0),
            stores_block: self.0.iter().any(is_storing),
        }
    }
}

/// A call to the allocator that has not returned.
struct Pending {
    allocator: Allocator,
    /// Where its return address is.
    stack: u64,
    arguments: [u64; 3],
    /// What it has stored through its first argument.
    stored: u64,
}

/// What a call to the allocator did. An address of 0 is no block.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Change {
    pub freed: u64,
    pub address: u64,
    pub size: u64,
}

/// One thread's open calls.
#[derive(Default)]
pub struct Calls {
    /// Outermost first, each with where its return address is.
    open: Vec<(u64, Frame)>,
    pending: Option<Pending>,
}

impl Calls {
    /// Forgets the calls whose return addresses are below `stack`.
    #[inline]
    fn unwind_to(&mut self, stack: u64) {
        while self.open.pop_if(|(slot, _)| *slot < stack).is_some() {}
    }

    #[inline]
    pub fn call(&mut self, stack: u64, from: Frame) {
        self.unwind_to(stack);
        if self.open.len() == MAX_CALLS {
            self.open.drain(..MAX_CALLS / 2);
        }
        self.open.push((stack.wrapping_sub(8), from));
    }

    /// An allocator that another calls on is part of that one.
    pub fn enter(&mut self, allocator: Allocator, stack: u64, arguments: [u64; 3]) {
        if self.pending.as_ref().is_none_or(|outer| outer.stack <= stack) {
            self.pending = Some(Pending { allocator, stack, arguments, stored: 0 });
        }
    }

    pub fn store(&mut self, address: u64, value: u64) {
        if let Some(pending) = self.pending.as_mut().filter(|call| call.arguments[0] == address) {
            pending.stored = value;
        }
    }

    /// The thread returns. If that is from the allocator, the call is still among the callers.
    #[inline]
    pub fn leave(&mut self, stack: u64, result: u64) -> Option<Change> {
        self.unwind_to(stack);
        let call = self
            .pending
            .take_if(|pending| pending.stack <= stack)
            .filter(|pending| pending.stack == stack)?;
        let [first, second, third] = call.arguments;
        let (freed, address, size) = match call.allocator {
            Allocator::Malloc => (0, result, first),
            Allocator::Calloc => (0, result, first.saturating_mul(second)),
            Allocator::Realloc if result == 0 && second != 0 => return None,
            Allocator::Realloc => (first, result, second),
            Allocator::Memalign => (0, result, second),
            Allocator::PosixMemalign if result as u32 == 0 => (0, call.stored, third),
            Allocator::PosixMemalign => return None,
            Allocator::Free => (first, 0, 0),
        };
        Some(Change { freed, address, size })
    }

    /// Innermost first.
    pub fn callers(&self) -> impl Iterator<Item = Frame> {
        self.open.iter().rev().map(|&(_, frame)| frame)
    }
}
