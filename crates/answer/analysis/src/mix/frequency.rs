//! Estimates how often each block ran, from samples that measure time.
//!
//! Time per instruction is far from even: one load that misses can hold more samples than the rest
//! of its loop. So each place in a block is taken as a separate witness of the block's frequency,
//! and what it has beyond the others counts only by its logarithm. The estimates are then pulled
//! towards ones in which as much flows out of each block as flows in.
//!
//! The constants were fitted to exact counts of the programs that `docs/benchmarks.md` names.

use std::ops::Range;

use coreglass_isa::{Category, Flow, Instruction};

use super::{Hit, Listing, Measure};

/// Blocks further than this from any sample are taken never to have run.
const REACH: usize = 6;
/// The rounds in which blocks look only at their own samples, and all rounds.
const ROUNDS: (usize, usize) = (2, 12);
/// What the flow in, and the flow out, each weigh against a plain place.
const FLOW_WEIGHT: f64 = 2.0;
/// So many samples beyond a place's due may be chance, and are hardly discounted.
const CHANCE: f64 = 0.7;
/// The share of a stall that counts in full, as even the longest has a bound.
const STALL_SHARE: f64 = 0.01;
/// A loop of at most so many instructions, with no call, runs at this part of the usual cost.
const TIGHT_LOOP: (usize, f64) = (32, 0.65);

/// A place at which samples can fall: just before one instruction.
#[derive(Clone, Copy)]
struct Place {
    samples: f64,
    /// The samples that it gets each time that its block runs, against a plain place.
    cost: f64,
    /// How far its samples can be trusted to say how often that was.
    trust: f64,
    /// More samples than its due are a stall.
    may_stall: bool,
}

impl Place {
    const PLAIN: Self = Self { samples: 0.0, cost: 1.0, trust: 1.0, may_stall: true };
    const AFTER_ACCESS: Self = Self { cost: 0.1, trust: 0.25, ..Self::PLAIN };
    const AFTER_BRANCH: Self = Self { cost: 2.2, trust: 0.8, ..Self::PLAIN };
    const OTHER_ENTRY: Self = Self { cost: 1.5, ..Self::PLAIN };
    const COUNTED: Self = Self { may_stall: false, ..Self::PLAIN };

    /// After an instruction that is known to be slow.
    fn after_slow(instruction: &Instruction) -> Option<Self> {
        let cost = match instruction.category {
            Category::System => 500.0,
            Category::String if instruction.repeats => 250.0,
            Category::Atomic | Category::Fence => 100.0,
            Category::Gather => 75.0,
            Category::Divide => 50.0,
            _ => return None,
        };
        Some(Self { cost, ..Self::COUNTED })
    }

    fn evidence(&self, frequency: f64) -> f64 {
        if !self.may_stall || self.samples == 0.0 {
            return self.samples;
        }
        let due = frequency * self.cost + CHANCE;
        self.trust * due * (self.samples / due).ln_1p() + STALL_SHARE * self.samples
    }
}

/// A block near a sample.
struct Block {
    number: usize,
    instructions: Range<usize>,
    /// Those of its places that have samples.
    sampled: Vec<Place>,
    /// What its evidence comes to when it runs once.
    exposure: f64,
    /// The weights of its flow in and out; 0 where that may come from or go to anywhere.
    flow_weights: [f64; 2],
    frequency: f64,
}

impl Listing {
    /// Passes on each block's instructions with a number in proportion to how often they ran.
    pub(super) fn frequencies(
        &self,
        hits: &[Hit],
        measure: Measure,
        mut credit: impl FnMut(&[Instruction], f64),
    ) {
        let mut samples = vec![0.0; self.instructions.len()];
        for hit in hits {
            // Precise hardware names the instruction itself, rather than the place after it.
            let is_named = hit.exact && !self.instructions[hit.index].repeats;
            let last = self.block(hit.index).end - 1;
            samples[(hit.index + usize::from(is_named)).min(last)] += hit.samples;
        }
        let mut blocks = self.blocks_near(hits, &samples, measure);
        let edges = self.edges_among(&mut blocks);
        settle(&mut blocks, &edges);
        for block in blocks.into_iter().filter(|block| block.frequency > 0.0) {
            credit(&self.instructions[block.instructions], block.frequency);
        }
    }

    fn blocks_near(&self, hits: &[Hit], samples: &[f64], measure: Measure) -> Vec<Block> {
        let mut is_near = vec![false; self.block_count()];
        for number in hits.iter().map(|hit| self.block_number(hit.index)) {
            let end = (number + REACH + 1).min(is_near.len());
            is_near[number.saturating_sub(REACH)..end].fill(true);
        }
        let is_tight = self.tight_loops(samples);
        let block = |number| {
            let instructions = self.numbered_block(number);
            let place = |index: usize| {
                let Measure::Time = measure else {
                    return Place { samples: samples[index], ..Place::COUNTED };
                };
                let place = self.place(index, index == instructions.start);
                let ease = if is_tight[index] { TIGHT_LOOP.1 } else { 1.0 };
                Place { samples: samples[index], cost: place.cost * ease, ..place }
            };
            let places = instructions.clone().map(place);
            let exposure: f64 = places.clone().map(|place| place.trust * place.cost).sum();
            let sampled: Vec<_> = places.filter(|place| place.samples > 0.0).collect();
            let frequency =
                sampled.iter().map(|place| place.trust * place.samples).sum::<f64>() / exposure;
            Block { number, instructions, sampled, exposure, flow_weights: [0.0; 2], frequency }
        };
        (0..is_near.len()).filter(|&number| is_near[number]).map(block).collect()
    }

    fn place(&self, index: usize, starts_block: bool) -> Place {
        let own = &self.instructions[index];
        if let Some(place) = Place::after_slow(own).filter(|_| own.repeats) {
            return place;
        } else if starts_block {
            let jumps = |source: usize| self.instructions[source].flow != Flow::Next;
            let is_target = self.predecessors(index).any(jumps);
            return if is_target { Place::AFTER_BRANCH } else { Place::OTHER_ENTRY };
        }
        match &self.instructions[index - 1] {
            Instruction { flow: Flow::Call(_), .. } => Place::OTHER_ENTRY,
            Instruction { repeats: true, .. } => Place::PLAIN,
            before if before.has_memory_operand => {
                Place::after_slow(before).unwrap_or(Place::AFTER_ACCESS)
            }
            before => Place::after_slow(before).unwrap_or(Place::PLAIN),
        }
    }

    /// For each instruction, whether it is in a short loop that has samples at both ends.
    fn tight_loops(&self, samples: &[f64]) -> Vec<bool> {
        let mut is_tight = vec![false; samples.len()];
        let is_sampled = |index| samples[self.block(index)].iter().any(|&count| count > 0.0);
        let leaves =
            |instruction: &Instruction| matches!(instruction.flow, Flow::Call(_) | Flow::Return);
        for &(head, end) in self.edges() {
            if (head..head + TIGHT_LOOP.0).contains(&end)
                && is_sampled(head)
                && is_sampled(end)
                && !self.instructions[head..end].iter().any(leaves)
            {
                is_tight[head..=end].fill(true);
            }
        }
        is_tight
    }

    /// Each edge as the positions of its source and its target. It sets the blocks' flow weights.
    fn edges_among(&self, blocks: &mut [Block]) -> Vec<[usize; 2]> {
        let mut edges = Vec::new();
        for target in 0..blocks.len() {
            let Range { start, end } = blocks[target].instructions;
            let mut is_entered = false;
            for source in self
                .predecessors(start)
                .chain(self.call_before(start))
                .filter(|&source| !self.is_padding(source))
            {
                let found =
                    blocks.binary_search_by_key(&self.block_number(source), |block| block.number);
                edges.extend(found.map(|source| [source, target]));
                is_entered = start > 0;
            }
            let goes_on = self.adjoins(end - 1);
            let is_left = match self.instructions[end - 1].flow {
                Flow::Next | Flow::Call(_) => goes_on,
                Flow::Branch(to) => goes_on && self.index_of(to).is_some(),
                Flow::Jump(to) => to.and_then(|to| self.index_of(to)).is_some(),
                Flow::Return | Flow::Trap => false,
            };
            blocks[target].flow_weights =
                [is_entered, is_left].map(|is_so| f64::from(is_so) * FLOW_WEIGHT);
        }
        edges
    }

    /// The call that returns to an instruction.
    fn call_before(&self, index: usize) -> Option<usize> {
        let is_call = |&index: &usize| matches!(self.instructions[index].flow, Flow::Call(_));
        index.checked_sub(1).filter(|before| is_call(before) && self.adjoins(*before))
    }

    /// No-ops after a jump seem to fall through, but never run.
    fn is_padding(&self, index: usize) -> bool {
        let block = self.block(index);
        self.instructions[block.clone()]
            .iter()
            .all(|instruction| instruction.category == Category::Nop)
            && self.predecessors(block.start).next().is_none()
    }
}

/// Alternates between scaling the edges to fit their blocks, and the blocks to fit all evidence.
fn settle(blocks: &mut [Block], edges: &[[usize; 2]]) {
    /// What an edge of a block with no samples starts from, and what keeps it from vanishing.
    const SEEDS: (f64, f64) = (0.1, 1e-3);
    let own_evidence =
        |block: &Block| block.sampled.iter().map(|at| at.evidence(block.frequency)).sum::<f64>();
    for _ in 0..ROUNDS.0 {
        blocks.iter_mut().for_each(|block| block.frequency = own_evidence(block) / block.exposure);
    }
    let seed = |ends: &[usize; 2]| ends.map(|end| blocks[end].frequency + SEEDS.0);
    let mut flows: Vec<f64> = edges.iter().map(seed).map(|[from, to]| (from * to).sqrt()).collect();
    let mut sums = vec![[0.0; 2]; blocks.len()];
    let add_up = |flows: &[f64], sums: &mut [[f64; 2]]| {
        sums.fill([0.0; 2]);
        for (&[source, target], flow) in edges.iter().zip(flows) {
            sums[target][0] += flow;
            sums[source][1] += flow;
        }
    };
    add_up(&flows, &mut sums);
    for _ in ROUNDS.0..ROUNDS.1 {
        for (&[source, target], flow) in edges.iter().zip(&mut flows) {
            let lack =
                |end: usize, side: usize| (blocks[end].frequency + SEEDS.1) / sums[end][side];
            *flow = (*flow * (lack(source, 1) * lack(target, 0)).sqrt()).max(f64::EPSILON);
        }
        add_up(&flows, &mut sums);
        for (block, [inward, outward]) in blocks.iter_mut().zip(&sums) {
            let [a, b] = block.flow_weights;
            block.frequency =
                (own_evidence(block) + a * inward + b * outward) / (block.exposure + a + b);
        }
    }
}
