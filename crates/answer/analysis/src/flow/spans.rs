//! Joins the blocks of paths into *spans*: blocks that run one after another in one function, with no
//! call between them. Measures deal in spans, as there are several times fewer of them to go through.

use coreglass_model::flow::Block;
use foldhash::HashMap;

use super::places::Places;
use crate::call_stack::{Place, Plain};

/// One span.
#[derive(Clone, Copy)]
pub struct Span {
    pub place: Place,
    pub instructions: u32,
}

/// The spans of [`Places::spans`], and the paths that are made of them.
#[derive(Default)]
pub struct Spans {
    all: Vec<Span>,
    /// The span of each block alone.
    of_blocks: Vec<u32>,
    /// Each path's number of spans, its number of instructions, and its spans. Its id is where that starts.
    paths: Vec<u32>,
    path_ids: HashMap<Box<[u32]>, u32>,
}

impl std::ops::Index<u32> for Spans {
    type Output = Span;

    #[inline]
    fn index(&self, span: u32) -> &Span {
        &self.all[span as usize]
    }
}

impl Spans {
    /// Gives the block's id.
    pub fn define_block(&mut self, places: &mut Places, block: &Block) -> u32 {
        let id = self.of_blocks.len() as u32;
        self.all.push(Span { place: places.define(block), instructions: block.instructions });
        self.of_blocks.push(places.spans.id([id].into()));
        id
    }

    #[inline]
    pub fn of_block(&self, block: u32) -> u32 {
        self.of_blocks[block as usize]
    }

    /// The span of these blocks, of which there is at least one.
    pub fn define_span(&mut self, places: &mut Places, blocks: &[u32]) -> u32 {
        let id = places.spans.id_of(blocks);
        if id as usize == self.all.len() {
            let alone = |&block: &u32| self[self.of_block(block)];
            let [first, last] = [0, blocks.len() - 1].map(|index| alone(&blocks[index]).place);
            let instructions = blocks.iter().map(|block| alone(block).instructions).sum();
            let place = Place { start: first.start, position: first.position, ..last };
            self.all.push(Span { place, instructions });
        }
        id
    }

    pub fn define_path(&mut self, places: &mut Places, blocks: &[u32]) -> u32 {
        if let Some(&id) = self.path_ids.get(blocks) {
            return id;
        }
        let place = |&block: &u32| &self[self.of_block(block)].place;
        let runs =
            Vec::from_iter(blocks.chunk_by(|one, next| place(one).runs_on_into(place(next))));
        let span = |run: &[u32]| {
            if let &[block] = run { self.of_block(block) } else { self.define_span(places, run) }
        };
        let spans = Vec::from_iter(runs.into_iter().map(span));
        let id = self.add_path(&spans);
        self.path_ids.insert(blocks.into(), id);
        id
    }

    fn add_path(&mut self, spans: &[u32]) -> u32 {
        let instructions =
            spans.iter().fold(0, |sum: u32, &span| sum.saturating_add(self[span].instructions));
        let id = self.paths.len() as u32;
        self.paths.extend([spans.len() as u32, instructions].iter().chain(spans));
        id
    }

    /// Cuts a path in two, so that the second part is as long as it can be with only plain transfers,
    /// and no return from the frame that the first part ends in.
    pub fn split_at_lowest(&mut self, path: u32) -> (u32, Option<u32>) {
        let (spans, mut cut, mut depth) = (self.of_path(path).to_vec(), 1, 0);
        for (index, pair) in spans.windows(2).enumerate() {
            match self[pair[0]].place.plain_transfer(&self[pair[1]].place) {
                Some(Plain::Call { .. }) => depth += 1,
                Some(Plain::Return) if depth > 0 => depth -= 1,
                Some(Plain::Stay | Plain::Jump { .. }) => {}
                Some(Plain::Return) | None => (cut, depth) = (index + 2, 0),
            }
        }
        match spans.split_at(cut) {
            (_, []) => (path, None),
            (head, tail) => (self.add_path(head), Some(self.add_path(tail))),
        }
    }

    /// A path's spans, of which there is at least one.
    #[inline]
    pub fn of_path(&self, path: u32) -> &[u32] {
        &self.paths[path as usize + 2..][..self.paths[path as usize] as usize]
    }

    #[inline]
    pub fn instructions_of(&self, path: u32) -> u32 {
        self.paths[path as usize + 1]
    }

    pub fn last_of(&self, path: u32) -> u32 {
        self.of_path(path).last().copied().unwrap_or_default()
    }
}
