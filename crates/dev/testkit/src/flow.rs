//! Flow as a plain list of instructions, which is how other decoders give it.

use std::collections::BTreeMap;

use coreglass_model::flow::{Block, Gap, Stretch, Visitor};

/// Takes flow. Addresses are those within modules, and places count all threads' instructions.
#[derive(Debug, Default)]
pub struct Listing {
    /// By the thread's id in the recording.
    pub threads: BTreeMap<u32, Vec<u64>>,
    /// Each with its place.
    pub gaps: Vec<(usize, Gap)>,
    /// Places with their times.
    pub moments: Vec<(usize, u64)>,
    blocks: Vec<Vec<u64>>,
    paths: Vec<Vec<u32>>,
    thread: u32,
    count: usize,
}

impl Listing {
    /// Those of one thread.
    pub fn addresses(&self, thread: u32) -> &[u64] {
        self.threads.get(&thread).map_or(&[], Vec::as_slice)
    }
}

impl Visitor for Listing {
    fn wants_time(&self, _: [u64; 2]) -> bool {
        true
    }

    fn define(&mut self, block: &Block) {
        self.blocks.push(
            coreglass_isa::decode_all(block.arch, &block.code, block.address)
                .map(|instruction| instruction.address)
                .collect(),
        );
    }

    fn stretch(&mut self, stretch: Stretch) {
        self.thread = stretch.thread;
        self.moments.extend(
            stretch
                .moments
                .iter()
                .map(|moment| (self.count + moment.instructions as usize, moment.time_ns)),
        );
    }

    fn run(&mut self, block: u32) {
        self.count += self.blocks[block as usize].len();
        self.threads.entry(self.thread).or_default().extend(&self.blocks[block as usize]);
    }

    fn define_path(&mut self, blocks: &[u32]) -> u32 {
        self.paths.push(blocks.into());
        self.paths.len() as u32 - 1
    }

    fn run_path(&mut self, path: u32) {
        self.paths[path as usize].clone().into_iter().for_each(|block| self.run(block));
    }

    fn gap(&mut self, gap: Gap) {
        self.gaps.push((self.count, gap));
    }
}
