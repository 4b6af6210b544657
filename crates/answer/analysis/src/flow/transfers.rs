//! How often each block led to each other, which is what optimisers learn from.

use std::collections::BTreeMap;

use coreglass_model::flow::{Block, Exit, Gap, Moment, Runs};
use foldhash::HashMap;

use super::follow::{Context, Measure};
use super::places::{Lazily, Part, Places};
use super::{FlowError, Traced};
use crate::call_stack::Frame;
use crate::catalog::Address;

/// A block, with one way out of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Transfer {
    /// Its first instruction.
    pub start: Address,
    /// Its last, in the same module.
    pub last: u64,
    /// Where the thread went on, unless that was not the block's doing, as with a signal.
    pub to: Option<Address>,
    /// That was by a branch, a jump, a call or a return.
    pub is_taken: bool,
    /// It was by a return.
    pub is_return: bool,
}

#[derive(Default)]
struct Pairing {
    /// By span: its runs, and the span that has followed it lately with how often.
    spans: Lazily<(u64, u32, u64)>,
    /// How often the second span followed the first, otherwise.
    pairs: HashMap<(u32, u32), u64>,
    last: Option<u32>,
    /// The thread at hand, and the last spans of the others.
    thread: u32,
    others: HashMap<u32, u32>,
}

impl<'a> Measure<'a> for Pairing {
    fn turn(&mut self, context: &mut Context<'a>, _: &[Frame], _: &[Frame]) {
        let old = std::mem::replace(&mut self.thread, context.at.thread);
        self.others.extend(self.last.map(|span| (old, span)));
        self.last = self.others.remove(&self.thread);
    }

    fn open(&mut self, _: &mut Context<'a>, _: &Frame, _: u64) {}

    fn close(&mut self, _: &mut Context<'a>, _: &Frame, _: Option<Moment>) {}

    fn doubt(&mut self, _: &mut Context<'a>, gap: Option<Gap>) {
        self.last.take_if(|_| gap.is_some());
    }

    #[inline]
    fn run(&mut self, _: &mut Context<'a>, span: u32, _: Part, _: u64) {
        self.spans.get(span, Default::default).0 += 1;
        let Some(last) = self.last.replace(span) else { return };
        let (_, next, times) = self.spans.get(last, Default::default);
        if *next != span {
            *self.pairs.entry((last, std::mem::replace(next, span))).or_default() +=
                std::mem::take(times);
        }
        *times += 1;
    }
}

impl Pairing {
    fn finish(mut self, places: &Places) -> Vec<(Transfer, u64)> {
        let (spans, mut pairs) = (&places.spans.all, HashMap::<(u32, u32), u64>::default());
        for (span, blocks) in (0..).zip(spans) {
            let &mut (runs, next, times) = self.spans.get(span, Default::default);
            *self.pairs.entry((span, next)).or_default() += times;
            blocks
                .array_windows()
                .for_each(|&[from, to]| *pairs.entry((from, to)).or_default() += runs);
        }
        for ((from, to), times) in self.pairs {
            let ends =
                spans[from as usize].last().copied().zip(spans[to as usize].first().copied());
            ends.into_iter().for_each(|pair| *pairs.entry(pair).or_default() += times);
        }
        let transfer = |((from, to), times): ((u32, u32), u64)| {
            let [from, next] = [from, to].map(|id| &places.blocks[id as usize]);
            let last =
                coreglass_isa::decode_all(from.arch, &from.code, from.address).last()?.address;
            let [start, to] =
                [from, next].map(|block| Address { module: block.module, offset: block.address });
            let runs_on = to == Address { offset: from.end(), ..start };
            let is_taken = match from.exit {
                Exit::Direct => !runs_on,
                exit => exit != Exit::Kernel,
            };
            let to = Some(to).filter(|_| is_taken || runs_on);
            Some((
                Transfer { start, last, to, is_taken, is_return: from.exit == Exit::Return },
                times,
            ))
        };
        pairs.into_iter().filter(|&(_, times)| times > 0).filter_map(transfer).collect()
    }
}

impl Traced<'_, '_> {
    /// How often each was made, by the selected threads in the window of time.
    pub fn transfers(&mut self) -> Result<BTreeMap<Transfer, u64>, FlowError> {
        self.need_flow("a profile for an optimiser")?;
        let (parts, _) = self
            .follow(&|_| true, None, Pairing::default, |pairing, places| pairing.finish(&places))?;
        let mut all = BTreeMap::new();
        parts
            .into_iter()
            .flatten()
            .for_each(|(transfer, times)| *all.entry(transfer).or_default() += times);
        Ok(all)
    }

    /// Each block of the selected threads, with its runs and how many of those took its branch.
    pub fn block_runs(&mut self) -> Result<Vec<(Block, Runs)>, FlowError> {
        let counted = self.counted_with_taken()?;
        Ok(counted.executed.blocks().map(|(block, _, runs)| (block.clone(), runs)).collect())
    }
}
