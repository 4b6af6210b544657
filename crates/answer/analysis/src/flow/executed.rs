//! How often each instruction ran, and what follows from that alone.

use std::collections::BTreeMap;

use coreglass_isa::{Flow, Instruction};
use coreglass_model::flow::{Block, Exit, Runs};
use coreglass_model::order::Order;
use foldhash::HashMap;

use super::places::Part;
use crate::Selection;
use crate::catalog::Address;
use crate::frames::Named;
use crate::hot_code::{Reach, Routine, Spot};

/// The blocks that ran.
#[derive(Default)]
pub struct Executed {
    runs: Vec<(Block, Part, Runs)>,
    /// Each thread's selected instructions.
    pub threads: HashMap<u32, u64>,
}

/// Those of a block that a function filter lets through, each with its address.
pub fn selected_instructions(
    selection: &Selection,
    block: &Block,
    part: Part,
) -> impl Iterator<Item = (Address, Instruction)> {
    let all = coreglass_isa::decode_all(block.arch, &block.code, block.address);
    let is_whole = part == Part::Whole || selection.functions.is_none();
    all.map(|instruction| {
        (Address { module: block.module, offset: instruction.address }, instruction)
    })
    .filter(move |&(at, _)| is_whole || selection.has_stack(&selection.frames.at(at)))
}

impl Executed {
    pub fn new(mut runs: Vec<(Block, Part, Runs)>, mut threads: HashMap<u32, u64>) -> Self {
        threads.retain(|_, &mut instructions| instructions > 0);
        runs.sort_unstable_by_key(|(block, ..)| (block.module, block.address));
        Self { runs, threads }
    }

    /// Each block, with how often it ran. Its `taken` is known only if it was counted with no replay.
    pub fn blocks(&self) -> impl Iterator<Item = (&Block, Part, Runs)> {
        self.runs.iter().map(|(block, part, runs)| (block, *part, *runs))
    }

    /// Visits each selected instruction with its address, and how often it ran.
    pub fn for_each(
        &self,
        selection: &Selection,
        mut visit: impl FnMut(Address, &Instruction, u64),
    ) {
        self.for_each_in(
            selection,
            |_| true,
            |_, at, instruction, runs| visit(at, instruction, runs),
        );
    }

    /// The same in the blocks that are `wanted`, each with its block.
    pub fn for_each_in(
        &self,
        selection: &Selection,
        wanted: impl Fn(&Block) -> bool,
        mut visit: impl FnMut(&Block, Address, &Instruction, u64),
    ) {
        for (block, part, runs) in self.runs.iter().filter(|(block, ..)| wanted(block)) {
            for (at, instruction) in selected_instructions(selection, block, *part) {
                visit(block, at, &instruction, runs.times);
            }
        }
    }

    /// The functions that ran most instructions, the first first.
    pub fn hot_code(&self, selection: &Selection, reach: Reach) -> Vec<Routine> {
        let owner = |at: Address| {
            let page = at.offset & !0xfff;
            Address {
                offset: selection.catalog.function(at).map_or(page, |function| function.start),
                ..at
            }
        };
        let mut sums: BTreeMap<Address, f64> = BTreeMap::new();
        let places = self.places(selection);
        let whole: f64 = places.iter().map(|&(_, count)| count as f64).sum();
        for (at, count) in places.into_iter().filter(|&(at, _)| reach.covers(selection, at)) {
            *sums.entry(owner(at)).or_default() += count as f64;
        }
        let mut hottest = Vec::from_iter(sums);
        hottest.order_by(|a, b| b.1.total_cmp(&a.1));
        hottest.truncate(reach.routines());
        let ranks =
            HashMap::from_iter(hottest.iter().enumerate().map(|(rank, &(start, _))| (start, rank)));
        let rank = |block: &Block| {
            let start = owner(Address { module: block.module, offset: block.address });
            ranks.get(&start).copied()
        };
        let mut spots: BTreeMap<(Option<usize>, u32), BTreeMap<u64, Spot>> = BTreeMap::new();
        self.for_each_in(
            selection,
            |block| rank(block).is_some(),
            |block, at, &instruction, runs| {
                let new = || Spot {
                    blamed: vec![(at.offset, true, 1.0)],
                    ..Spot::new(block.arch, &block.code, block.address, instruction)
                };
                let spot = spots
                    .entry((rank(block), at.module))
                    .or_default()
                    .entry(at.offset)
                    .or_insert_with(new);
                let runs = spot.runs.unwrap_or(0).saturating_add(runs);
                (spot.runs, spot.share) = (Some(runs), runs as f64 / whole.max(1.0));
            },
        );
        let routine = |((_, module), spots): (_, BTreeMap<_, _>)| Routine {
            module,
            spots: spots.into_values().collect(),
        };
        spots.into_iter().map(routine).collect()
    }

    /// How many selected instructions ran where. Without a filter it goes by whole blocks.
    pub fn places(&self, selection: &Selection) -> Vec<(Address, u64)> {
        let mut places = Vec::new();
        if selection.functions.is_some() {
            self.for_each(selection, |at, _, runs| places.push((at, runs)));
            return places;
        }
        for &(Block { module, address, instructions, .. }, _, runs) in &self.runs {
            let count = runs.times.saturating_mul(instructions.into());
            places.push((Address { module, offset: address }, count));
        }
        places.retain(|&(_, count)| count > 0);
        places
    }

    /// A function was called as often as its first instruction ran, less its own jumps to there.
    pub fn calls<'a>(&self, selection: &Selection<'a>) -> HashMap<Named<'a>, u64> {
        let name = |at| selection.frames.function_at(at);
        let is_start = |at: Address| {
            selection.catalog.function(at).is_some_and(|function| function.start == at.offset)
        };
        let mut calls: HashMap<Named, i128> = HashMap::default();
        let holds_start = |block: &Block| {
            let [start, end] = [block.address, block.end().max(block.address)]
                .map(|offset| Address { module: block.module, offset });
            selection.catalog.symbols().range(start..end).next().is_some()
        };
        self.for_each_in(selection, holds_start, |_, at, _, runs| {
            if is_start(at) {
                *calls.entry(name(at)).or_default() += i128::from(runs);
            }
        });
        for &(Block { module, address, arch, ref code, exit, .. }, _, runs) in &self.runs {
            if exit == Exit::Direct
                && runs.taken > 0
                && let Some(last) = coreglass_isa::decode_all(arch, code, address).last()
                && let Flow::Branch(offset) | Flow::Jump(Some(offset)) = last.flow
                && is_start(Address { module, offset })
                && let own = name(Address { module, offset: last.address })
                && own == name(Address { module, offset })
            {
                *calls.entry(own).or_default() -= i128::from(runs.taken);
            }
        }
        calls
            .into_iter()
            .map(|(name, calls)| (name, calls.clamp(0, u64::MAX.into()) as u64))
            .collect()
    }
}
