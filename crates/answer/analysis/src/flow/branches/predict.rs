//! Runs the branches of a replay through a predictor for each thread.

use coreglass_isa::Flow;
use coreglass_isa::predictor::Predictor;
use coreglass_model::flow::{Block, Gap, Moment, Runs};
use foldhash::HashMap;

use super::last_instruction;
use crate::call_stack::Frame;
use crate::flow::follow::{Context, Measure};
use crate::flow::places::{Lazily, Part, Places};

/// A block, with the way that its branch went.
#[derive(Clone, Copy)]
struct Passage {
    block: u32,
    /// That of the branch. Its low bits are the same at run time.
    address: u64,
    way: Way,
}

#[derive(Clone, Copy)]
enum Way {
    Taken(bool),
    /// A number for the place that a computed branch led to.
    To(u64),
}

/// The branch that ends a block.
#[derive(Clone, Copy)]
struct Ending {
    block: u32,
    address: u64,
    /// The number for the target of a conditional one.
    target: Option<u64>,
}

impl Ending {
    fn of(places: &Places, id: u32) -> Option<Self> {
        let block = &places.blocks[id as usize];
        let last = last_instruction(block)?;
        let target = match last.flow {
            Flow::Branch(target) => Some(number(block.module, target)),
            Flow::Jump(None) | Flow::Call(None) => None,
            _ => return None,
        };
        Some(Self { block: id, address: last.address, target })
    }

    #[inline]
    fn towards(self, next: u64) -> Passage {
        let way = self.target.map_or(Way::To(next), |target| Way::Taken(target == next));
        Passage { block: self.block, address: self.address, way }
    }
}

/// Addresses have 48 bits.
fn number(module: u32, address: u64) -> u64 {
    address ^ u64::from(module).rotate_right(16)
}

struct Span {
    start: u64,
    passages: Box<[Passage]>,
    last: Option<Ending>,
}

#[derive(Default)]
struct Thread {
    predictor: Predictor,
    /// The branch that it has just run, whose way the next span shows.
    open: Option<(Ending, Part)>,
}

#[derive(Default)]
pub struct Predicting {
    spans: Lazily<Span>,
    /// By span and [`Part`].
    times: Vec<[u64; 2]>,
    /// By block and part: how often its branch was taken, and how often mispredicted.
    counts: Vec<[[u64; 2]; 2]>,
    present: (u32, Thread),
    others: HashMap<u32, Thread>,
}

impl Predicting {
    /// Each block, with its runs and mispredictions.
    pub fn finish(self, places: &Places) -> Vec<(Block, Part, Runs, u64)> {
        let mut times = vec![[0; 2]; places.blocks.len()];
        for (blocks, [whole, matching]) in places.spans.all.iter().zip(self.times) {
            for &block in blocks.iter() {
                let [all_whole, all_matching] = &mut times[block as usize];
                (*all_whole, *all_matching) = (*all_whole + whole, *all_matching + matching);
            }
        }
        let mut all = Vec::new();
        for ((block, times), counts) in places.blocks.iter().zip(times).zip(self.counts) {
            for part in
                [Part::Whole, Part::Matching].into_iter().filter(|&part| times[part as usize] > 0)
            {
                let [taken, wrong] = counts[part as usize];
                all.push((block.clone(), part, Runs { times: times[part as usize], taken }, wrong));
            }
        }
        all
    }
}

impl<'a> Measure<'a> for Predicting {
    fn turn(&mut self, context: &mut Context<'a>, _: &[Frame], _: &[Frame]) {
        let next = (context.at.thread, self.others.remove(&context.at.thread).unwrap_or_default());
        self.others.extend([std::mem::replace(&mut self.present, next)]);
    }

    fn open(&mut self, _: &mut Context<'a>, _: &Frame, _: u64) {}

    fn close(&mut self, _: &mut Context<'a>, _: &Frame, _: Option<Moment>) {}

    fn doubt(&mut self, _: &mut Context<'a>, gap: Option<Gap>) {
        self.present.1.open.take_if(|_| gap.is_some());
    }

    #[inline]
    fn run(&mut self, Context { places, .. }: &mut Context<'a>, id: u32, part: Part, _: u64) {
        let span = self.spans.get(id, || {
            self.times.resize(places.spans.all.len(), [0; 2]);
            self.counts.resize(places.blocks.len(), [[0; 2]; 2]);
            let blocks = &places.spans.all[id as usize];
            let start = |block: u32| {
                number(places.blocks[block as usize].module, places.blocks[block as usize].address)
            };
            let passage =
                |&[block, next]: &[u32; 2]| Some(Ending::of(places, block)?.towards(start(next)));
            Span {
                start: blocks.first().map_or(0, |&first| start(first)),
                passages: blocks.array_windows().filter_map(passage).collect(),
                last: blocks.last().and_then(|&last| Ending::of(places, last)),
            }
        });
        self.times[id as usize][part as usize] += 1;
        let Thread { predictor, open } = &mut self.present.1;
        let mut pass = |Passage { block, address, way }, part: Part| {
            let [taken, wrong] = &mut self.counts[block as usize][part as usize];
            *wrong += u64::from(match way {
                Way::Taken(was) => {
                    *taken += u64::from(was);
                    predictor.branch(address, was)
                }
                Way::To(target) => predictor.computed(address, target),
            });
        };
        if let Some((ending, its_part)) =
            std::mem::replace(open, span.last.map(|last| (last, part)))
        {
            pass(ending.towards(span.start), its_part);
        }
        span.passages.iter().for_each(|&passage| pass(passage, part));
    }
}
