//! What a path does when it runs in a given state, worked out once and then looked up.

use std::ops::Range;

use super::contexts::Contexts;
use crate::flow::calls::Lengths;
use crate::flow::places::Lazily;

const FIRST_SLOTS: usize = 1 << 10;
/// Past this many, all that has been learnt is dropped.
const MOST: usize = 1 << 17;
/// Likewise, for their counters.
const MOST_COUNTERS: usize = 1 << 21;
const FREE: u64 = u64::MAX;

/// A frame of the episode. Its function is that of its context.
#[derive(Clone, Copy, Default)]
pub struct Activation {
    pub returns_to: u64,
    /// The count of instructions at its call, if it was seen to be called.
    pub called_at: Option<u64>,
    /// The span that called it.
    pub caller: u32,
    pub is_thunk: bool,
}

/// A change to the frames that outlasts its path. Its moments count from the start of that path.
#[derive(Clone, Copy)]
pub enum Move {
    /// A function, whose [account](Books::account_of) is `left`, returns, provided that its frame returns `to` that address.
    Return { left: u32, at: u64, to: u64 },
    /// A tail call ends it.
    Jump { left: u32, at: u64, is_called: bool },
    /// These come last.
    Call(Activation),
    /// The path is not plain.
    Never,
}

/// All that a transition does.
#[derive(Default)]
pub struct Plan {
    /// The state that it leads to.
    pub next: u32,
    pub instructions: u32,
    pub moves: Vec<Move>,
    /// Each of these counts once when it is taken.
    pub counters: Vec<u32>,
    /// The account and the length of each call that begins and ends in it.
    pub calls: Vec<(u32, u32)>,
}

#[derive(Clone, Copy, Default)]
#[repr(align(32))]
pub struct Transition {
    key: u64,
    pub next: u32,
    pub instructions: u32,
    /// How often it has been taken, since that was last added to its counters.
    pub times: u32,
    /// Its index in [`Transitions::sums`].
    sums: u32,
    /// Where its moves start and end in [`Transitions::moves`].
    pub moves: [u32; 2],
}

pub struct Transitions {
    pub slots: Vec<Transition>,
    /// The slots whose `times` are not 0.
    pub taken: Vec<usize>,
    pub moves: Vec<Move>,
    /// Each transition's counters and calls, as ranges of the next two.
    sums: Vec<[Range<u32>; 2]>,
    counters: Vec<u32>,
    calls: Vec<(u32, u32)>,
}

/// Where the lengths of calls go that begin and end within episodes.
pub enum LengthsKept {
    Nowhere,
    ByFunction(Lazily<Lengths>),
    /// In digests.
    ByContext,
}

/// Where transitions are added up.
pub struct Books {
    pub contexts: Contexts,
    pub lengths: LengthsKept,
    /// The time of an instruction in the stretch at hand, if calls are timed.
    pub pace_ns: Option<f64>,
    /// That stretch is outside the window of time.
    pub are_closed: bool,
}

impl Books {
    /// What [`Self::add_calls`] is to be told of a context. It saves looking up the function each time.
    pub fn account_of(&self, context: u32) -> u32 {
        match self.lengths {
            LengthsKept::ByFunction(_) => self.contexts[context].function,
            _ => context,
        }
    }

    #[inline]
    pub fn add_calls(&mut self, account: u32, instructions: u64, times: u64) {
        let lengths = match &mut self.lengths {
            LengthsKept::ByFunction(functions) => functions.get(account, Lengths::default),
            LengthsKept::ByContext if !self.are_closed => self.contexts.lengths(account),
            _ => return,
        };
        let time_ns = self.pace_ns.map(|pace_ns| (instructions as f64 * pace_ns) as u64);
        lengths.add(instructions, time_ns, times);
    }
}

impl Default for Transitions {
    fn default() -> Self {
        let (taken, moves, sums, counters, calls) = Default::default();
        Self { slots: free_slots(FIRST_SLOTS), taken, moves, sums, counters, calls }
    }
}

fn free_slots(count: usize) -> Vec<Transition> {
    vec![Transition { key: FREE, ..Transition::default() }; count]
}

fn append<T>(all: &mut Vec<T>, more: Vec<T>) -> Range<u32> {
    let start = all.len() as u32;
    all.extend(more);
    start..all.len() as u32
}

impl Transitions {
    #[inline]
    fn key(state: u32, path: u32) -> u64 {
        u64::from(state) << 32 | u64::from(path)
    }

    /// The slot that has a key, or else the free one where it belongs.
    #[inline]
    pub fn find(&self, state: u32, path: u32) -> Result<usize, usize> {
        let (key, mask) = (Self::key(state, path), self.slots.len() - 1);
        // The state comes in last and by a mere addition, because each look-up waits for it.
        let scattered = u64::from(path).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
        let mut slot = (scattered as usize + state as usize * 9) & mask;
        loop {
            match self.slots[slot].key {
                found if found == key => return Ok(slot),
                FREE => return Err(slot),
                _ => slot = (slot + 1) & mask,
            }
        }
    }

    pub fn is_full(&self) -> bool {
        self.sums.len() >= MOST || self.counters.len() >= MOST_COUNTERS
    }

    pub fn add(&mut self, state: u32, path: u32, plan: Plan, books: &mut Books) {
        if self.sums.len() * 4 >= self.slots.len() {
            self.settle(books);
            let larger = free_slots(self.slots.len() * 2);
            let old = std::mem::replace(&mut self.slots, larger);
            old.into_iter().filter(|old| old.key != FREE).for_each(|old| self.place(old));
        }
        let Plan { next, instructions, moves, counters, calls } = plan;
        let (Range { start, end }, sums) = (append(&mut self.moves, moves), self.sums.len() as u32);
        self.place(Transition {
            key: Self::key(state, path),
            next,
            instructions,
            times: 0,
            sums,
            moves: [start, end],
        });
        self.sums.push([append(&mut self.counters, counters), append(&mut self.calls, calls)]);
    }

    fn place(&mut self, transition: Transition) {
        let (Ok(slot) | Err(slot)) =
            self.find((transition.key >> 32) as u32, transition.key as u32);
        self.slots[slot] = transition;
    }

    /// Adds up how often each has been taken. Gives the instructions of those that have, each counted once.
    pub fn settle(&mut self, books: &mut Books) -> u64 {
        if books.are_closed {
            self.taken.drain(..).for_each(|slot| self.slots[slot].times = 0);
        }
        let distinct =
            self.taken.iter().map(|&slot| u64::from(self.slots[slot].instructions)).sum();
        for slot in self.taken.drain(..) {
            let Transition { times, sums, .. } = &mut self.slots[slot];
            let times = std::mem::take(times).into();
            let [counters, calls] = self.sums[*sums as usize]
                .clone()
                .map(|range| range.start as usize..range.end as usize);
            self.counters[counters]
                .iter()
                .for_each(|&counter| books.contexts.count(counter, times));
            for &(account, instructions) in &self.calls[calls] {
                books.add_calls(account, instructions.into(), times);
            }
        }
        distinct
    }
}
