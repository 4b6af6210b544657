//! How often each block ran in each thread and step of time.

use coreglass_model::explorer::Weighed;

use super::places::{Part, Places};
use crate::page::origins::{Origin, Origins};
use crate::page::weights::Cells;

/// Counts of things that are numbered closely, each [`Part`] apart.
#[derive(Default)]
struct Counts {
    all: Vec<u64>,
    /// The indices of those that are not 0.
    used: Vec<u32>,
}

impl Counts {
    #[inline]
    fn add(&mut self, index: u32, times: u64) {
        if index as usize >= self.all.len() {
            self.all.resize(index as usize + 1, 0);
        }
        if self.all[index as usize] == 0 {
            self.used.push(index);
        }
        self.all[index as usize] += times;
    }

    fn drain(&mut self) -> impl Iterator<Item = (u32, u64)> {
        self.used.drain(..).map(|index| (index, std::mem::take(&mut self.all[index as usize])))
    }
}

#[derive(Default)]
pub struct BlockSteps {
    /// The thread and the step that the counts are of.
    at: (u32, u32),
    spans: Counts,
    blocks: Counts,
    cells: Cells,
}

impl BlockSteps {
    #[inline]
    pub fn run(&mut self, places: &Places, at: (u32, u32), (span, part): (u32, Part), times: u64) {
        if at != self.at {
            self.settle(places);
            self.at = at;
        }
        self.spans.add(2 * span + part as u32, times);
    }

    #[cold]
    fn settle(&mut self, places: &Places) {
        for (index, times) in self.spans.drain() {
            places.spans.all[index as usize / 2]
                .iter()
                .for_each(|block| self.blocks.add(2 * block + index % 2, times));
        }
        let (thread, step) = self.at;
        self.blocks.drain().for_each(|(node, times)| {
            self.cells.add(Weighed { thread, step, node, weights: [times, 0] })
        });
    }

    pub(crate) fn finish<'a>(mut self, places: &Places) -> Origins<'a> {
        self.settle(places);
        let mut origins = Origins::default();
        let origin = |index: u32| match self.cells.sum(index) {
            0 => 0,
            _ => origins.push(Origin::Block(
                places.blocks[index as usize / 2].clone(),
                [Part::Whole, Part::Matching][index as usize % 2],
            )),
        };
        let numbers = Vec::from_iter((0..self.blocks.all.len() as u32).map(origin));
        Origins { cells: self.cells.moved(&numbers), ..origins }
    }
}
