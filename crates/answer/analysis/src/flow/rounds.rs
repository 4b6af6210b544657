//! The rounds of `rep` instructions, by the functions that they run under.
//!
//! Such an instruction counts once however much it copies, so a gate must look at its rounds too.

use std::collections::VecDeque;

use coreglass_isa::Instruction;
use coreglass_model::flow::{Block, Moment, Stretch};
use coreglass_model::order::Order;
use coreglass_model::stacks::FunctionId;
use foldhash::HashMap;

use super::follow::{Context, Measure};
use super::places::{Lazily, Part};
use crate::call_stack::Frame;
use crate::catalog::Address;

/// The rounds of the selected `rep` instructions.
#[derive(Default)]
pub struct Rounds {
    pub by_instruction: HashMap<Address, u64>,
    /// By function, with all that it calls.
    pub totals: HashMap<FunctionId, u64>,
    /// One whose rounds neither the trace nor the code tells.
    pub uncounted: Option<Address>,
}

impl Rounds {
    /// Gives the rounds, or 0 if they are not known.
    pub fn add(&mut self, at: Address, rounds: Option<u64>) -> u64 {
        if rounds.is_none() {
            self.uncounted = Some(self.uncounted.map_or(at, |other| other.min(at)));
        }
        let sum = self.by_instruction.entry(at).or_default();
        *sum = sum.saturating_add(rounds.unwrap_or(0));
        rounds.unwrap_or(0)
    }

    pub fn merge(&mut self, other: Self) {
        self.uncounted = self.uncounted.into_iter().chain(other.uncounted).min();
        other.by_instruction.into_iter().for_each(|(at, rounds)| _ = self.add(at, Some(rounds)));
        other.totals.into_iter().for_each(|(id, rounds)| self.add_total(id, rounds));
    }

    fn add_total(&mut self, function: FunctionId, rounds: u64) {
        let total = self.totals.entry(function).or_default();
        *total = total.saturating_add(rounds);
    }
}

/// The rounds of a block's `rep` instruction, if its own code sets them.
pub fn fixed(block: &Block, instruction: &Instruction) -> Option<u64> {
    coreglass_isa::fixed_rounds(block.arch, &block.code, block.address, instruction.address)
}

/// Finds them in a replay.
#[derive(Default)]
pub struct Counting {
    pub rounds: Rounds,
    /// The trace has the rounds of each.
    is_counted: bool,
    /// Those of the stretch at hand that are still to come.
    coming: VecDeque<u64>,
    /// Each span's, with any rounds that its code sets.
    spans: Lazily<Vec<(Address, Option<u64>)>>,
    stack: Vec<Frame>,
}

impl Counting {
    pub fn new(is_counted: bool) -> Self {
        Self { is_counted, ..Self::default() }
    }
}

impl<'a> Measure<'a> for Counting {
    fn wants_rounds(&self) -> bool {
        self.is_counted
    }

    fn stretch(&mut self, _: &mut Context<'a>, &Stretch { rounds, .. }: &Stretch) {
        self.coming = rounds.iter().copied().collect();
    }

    fn open(&mut self, _: &mut Context<'a>, frame: &Frame, _: u64) {
        self.stack.push(*frame);
    }

    fn close(&mut self, _: &mut Context<'a>, _: &Frame, _: Option<Moment>) {
        self.stack.pop();
    }

    #[inline]
    fn run(&mut self, Context { places, .. }: &mut Context<'a>, span: u32, part: Part, _: u64) {
        let repeats = self.spans.get(span, || {
            let of_block = |block: &'_ Block| {
                let all = coreglass_isa::decode_all(block.arch, &block.code, block.address);
                let place = |one: Instruction| {
                    (Address { module: block.module, offset: one.address }, fixed(block, &one))
                };
                Vec::from_iter(all.filter(|one| one.repeats).map(place))
            };
            places.blocks_of(span).flat_map(of_block).collect()
        });
        for &mut (at, fixed) in repeats {
            let rounds = if self.is_counted { self.coming.pop_front() } else { fixed };
            let own = places.frames.at(at);
            if part != Part::Whole && !places.is_wanted(&own) {
                continue;
            }
            let mut functions = Vec::from_iter(own.iter().map(|frame| frame.function));
            for frame in &self.stack {
                functions.extend(&places.tail_callers.all[frame.tail_callers as usize]);
                if let Some(site) = frame.site.filter(|&site| places.wanted_sites[site as usize]) {
                    functions.extend(places.at_site(site).iter().map(|frame| frame.function));
                }
            }
            functions.order();
            functions.dedup();
            let rounds = self.rounds.add(at, rounds);
            functions.into_iter().for_each(|function| self.rounds.add_total(function, rounds));
        }
    }
}
