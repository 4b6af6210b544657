//! Where a measure's weights are, more finely than by function, and the series that listings make of that.

use coreglass_model::explorer::Weighed;
use coreglass_model::flow::Block;
use foldhash::HashMap;

use super::weights::Cells;
use crate::Selection;
use crate::catalog::Address;
use crate::flow::{Part, selected_instructions};
use crate::frames::Frame;
use crate::samples::SampleKey;

/// Something that has weights, all of which belong to the same lines.
pub(crate) enum Origin<'a> {
    Sample(SampleKey),
    /// That of waits or of allocations, innermost first.
    Stack(Vec<Frame<'a>>),
    /// Its weights are its runs, which each of its instructions has.
    Block(Block, Part),
}

/// An instruction that has a weight, and whether that is its own rather than the previous one's.
pub(super) type Seen = (Address, bool);

impl<'a> Origin<'a> {
    /// Visits each stack that has its weights.
    pub(super) fn for_each(
        &self,
        selection: &Selection<'a>,
        visit: &mut dyn FnMut(&[Frame<'a>], Option<Seen>),
    ) {
        match self {
            Self::Sample(key) => {
                let mut frames = Vec::new();
                selection.frames.of_sample(key, &mut frames);
                visit(&frames, Some((key.leaf, key.exact)));
            }
            Self::Stack(frames) => visit(frames, None),
            Self::Block(block, part) => selected_instructions(selection, block, *part)
                .for_each(|(at, _)| visit(&selection.frames.at(at), Some((at, true)))),
        }
    }
}

/// Those of one measure.
#[derive(Default)]
pub(crate) struct Origins<'a> {
    pub all: Vec<Origin<'a>>,
    /// Their nodes are indices of those.
    pub cells: Cells,
}

impl<'a> Origins<'a> {
    /// Gives its index.
    pub fn push(&mut self, origin: Origin<'a>) -> u32 {
        self.all.push(origin);
        self.all.len() as u32 - 1
    }
}

/// Origins, each with the factor by which its weights count.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Terms(Vec<(u32, u32)>);

impl Terms {
    pub fn add(&mut self, origin: u32, factor: f32) {
        match self.0.last_mut() {
            Some((last, bits)) if *last == origin => {
                *bits = (f32::from_bits(*bits) + factor).to_bits()
            }
            _ => self.0.push((origin, factor.to_bits())),
        }
    }

    fn iter(&self) -> impl Iterator<Item = (u32, f64)> {
        self.0.iter().map(|&(origin, bits)| (origin, f32::from_bits(bits).into()))
    }
}

impl<'t> FromIterator<&'t Terms> for Terms {
    fn from_iter<All: IntoIterator<Item = &'t Terms>>(all: All) -> Self {
        let mut sum = Self::default();
        all.into_iter()
            .flat_map(|terms| &terms.0)
            .for_each(|&(origin, bits)| sum.add(origin, f32::from_bits(bits)));
        sum
    }
}

/// Adds up [`Terms`] by thread and step. Equal ones, as those of a block's instructions are, share a series.
pub(super) struct Series {
    /// By origin, each of its weights with its place in `sums`.
    weights: Vec<Vec<(u32, u64)>>,
    steps: u32,
    /// By the timeline's row, then by step.
    sums: Vec<f64>,
    numbers: HashMap<Terms, u32>,
    cells: Cells,
    /// That by which the origins' own cells were thinned.
    floor: u64,
}

impl Series {
    /// `rows` has each thread's row of the timeline.
    pub fn new(Origins { all, cells }: Origins, rows: &HashMap<u32, u32>, steps: u32) -> Self {
        let (mut weights, (cells, floor)) =
            (vec![Vec::new(); all.len()], cells.into_list(usize::MAX));
        for Weighed { thread, step, node, weights: [weight, _] } in cells {
            weights[node as usize]
                .extend(rows.get(&thread).map(|row| (row * steps + step, weight)));
        }
        let sums = vec![0.0; rows.len() * steps as usize];
        Self {
            weights,
            steps,
            sums,
            numbers: HashMap::from_iter([(Terms::default(), 0)]),
            cells: Cells::default(),
            floor,
        }
    }

    /// The most that they may have in one thread and step.
    pub fn peak(&self, terms: &Terms) -> f64 {
        let most =
            |origin: u32| self.weights[origin as usize].iter().map(|&(_, weight)| weight).max();
        terms.iter().map(|(origin, factor)| factor * most(origin).unwrap_or(0) as f64).sum()
    }

    pub fn of(&mut self, terms: Terms) -> u32 {
        let node = self.numbers.len() as u32;
        *self.numbers.entry(terms).or_insert_with_key(|terms| {
            let mut places = Vec::new();
            for (origin, factor) in terms.iter() {
                for &(place, weight) in &self.weights[origin as usize] {
                    let sum = &mut self.sums[place as usize];
                    places.extend((*sum == 0.0).then_some(place));
                    *sum += factor * weight as f64;
                }
            }
            for place in places {
                let weights = [std::mem::take(&mut self.sums[place as usize]).round() as u64, 0];
                self.cells.add(Weighed {
                    thread: place / self.steps,
                    step: place % self.steps,
                    node,
                    weights,
                });
            }
            node
        })
    }

    /// Up to `most` cells, and whether they are only a sample.
    pub fn finish(self, most: usize) -> (Vec<Weighed>, bool) {
        let (cells, floor) = self.cells.into_list(most);
        (cells, floor.max(self.floor) > 0)
    }
}
