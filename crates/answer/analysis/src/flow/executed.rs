//! How often each instruction ran, and what follows from that alone.

use std::collections::BTreeMap;

use coreglass_isa::{Flow, Instruction};
use coreglass_model::flow::{Block, Exit, Runs, Tallies};
use foldhash::HashMap;

use super::places::Part;
use crate::Selection;
use crate::catalog::Address;
use crate::frames::Named;
use crate::hot_code::{Reach, Routine, Spot};

/// Blocks, and how often threads ran them.
#[derive(Default)]
pub struct Executed {
    blocks: Vec<Block>,
    /// By index in `blocks` and by [`Part`], each thread's runs.
    runs: HashMap<(u32, bool), Vec<(u32, Runs)>>,
}

impl Executed {
    /// Without stacks, a function filter can only select the function's own instructions.
    pub fn add(&mut self, tallies: Tallies, part_of: impl Fn(u32) -> (u32, Part)) {
        let first = self.blocks.len() as u32;
        self.blocks.extend(tallies.blocks);
        for ((thread, id), runs) in tallies.runs {
            let (block, part) = part_of(id);
            self.runs.entry((first + block, part == Part::Whole)).or_default().push((thread, runs));
        }
    }

    /// Visits each selected instruction with its address, and each thread's runs of it.
    pub fn for_each(
        &self,
        selection: &Selection,
        mut visit: impl FnMut(Address, &Instruction, &[(u32, Runs)]),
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
        mut visit: impl FnMut(&Block, Address, &Instruction, &[(u32, Runs)]),
    ) {
        let all =
            self.runs.iter().map(|(&(id, whole), runs)| (&self.blocks[id as usize], whole, runs));
        for (block, whole, runs) in all.filter(|(block, ..)| wanted(block)) {
            for instruction in coreglass_isa::decode_all(block.arch, &block.code, block.address) {
                let at = Address { module: block.module, offset: instruction.address };
                if whole
                    || selection.functions.is_none()
                    || selection.has_stack(&selection.frames.at(at))
                {
                    visit(block, at, &instruction, runs);
                }
            }
        }
    }

    /// The functions that ran most instructions, the first first.
    pub fn hot_code(&self, selection: &Selection, reach: Reach) -> Vec<Routine> {
        let owner = |at: Address| {
            let page = at.offset & !0xfff;
            Address { offset: selection.catalog.function(at).map_or(page, |it| it.start), ..at }
        };
        let mut sums: BTreeMap<Address, f64> = BTreeMap::new();
        let places = self.places(selection).into_iter();
        for (at, count) in places.filter(|&(at, _)| reach.covers(selection, at)) {
            *sums.entry(owner(at)).or_default() += count as f64;
        }
        let whole: f64 = sums.values().sum();
        let mut hottest = Vec::from_iter(sums);
        hottest.sort_by(|a, b| b.1.total_cmp(&a.1));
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
                let new = || Spot::new(block.arch, &block.code, block.address, instruction);
                let spot = spots
                    .entry((rank(block), at.module))
                    .or_default()
                    .entry(at.offset)
                    .or_insert_with(new);
                let runs = spot.runs.unwrap_or(0).saturating_add(times(runs));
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
            self.for_each(selection, |at, _, runs| places.push((at, times(runs))));
            return places;
        }
        for (&(block, _), runs) in &self.runs {
            let Block { module, address, instructions, .. } = self.blocks[block as usize];
            places.push((
                Address { module, offset: address },
                times(runs).saturating_mul(instructions.into()),
            ));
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
        self.for_each(selection, |at, _, runs| {
            if is_start(at) {
                *calls.entry(name(at)).or_default() += i128::from(times(runs));
            }
        });
        for (&(block, _), runs) in &self.runs {
            let Block { module, address, arch, ref code, exit, .. } = self.blocks[block as usize];
            if let Some(last) = coreglass_isa::decode_all(arch, code, address)
                .last()
                .filter(|_| exit == Exit::Direct)
                && let Flow::Branch(offset) | Flow::Jump(Some(offset)) = last.flow
                && is_start(Address { module, offset })
                && let own = name(Address { module, offset: last.address })
                && own == name(Address { module, offset })
            {
                *calls.entry(own).or_default() -=
                    runs.iter().map(|(_, runs)| i128::from(runs.taken)).sum::<i128>();
            }
        }
        calls
            .into_iter()
            .map(|(name, calls)| (name, calls.clamp(0, u64::MAX.into()) as u64))
            .collect()
    }
}

pub fn times(runs: &[(u32, Runs)]) -> u64 {
    runs.iter().fold(0, |sum, (_, runs)| sum.saturating_add(runs.times))
}
