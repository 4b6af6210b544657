//! Counts blocks without visiting them: an edge is only counted, until its thread changes.

use coreglass_model::event::{Counts, Packets};
use coreglass_model::flow::{Block, Exit, Gap, Runs, Tallies, Weigh};

use crate::Image;
use crate::decoder::Sink;
use crate::edges::{Edge, EdgeSink, Edges, Paths};
use crate::graph::Last;
use crate::stretch::{MAX_SIZE, Unpacker};

/// So many stretches are too few to overflow a note.
const MOST_UNSETTLED: u32 = u32::MAX / MAX_SIZE as u32;

/// Runs by block: those of the thread at hand, and those of all the others.
#[derive(Default)]
struct Ledger {
    thread: u32,
    runs: Vec<Runs>,
    touched: Vec<u32>,
    /// With each block's weight.
    earlier: Vec<(Runs, u32)>,
    tallies: Tallies,
    /// The slots of the edges that have been followed. Each one's note is how often.
    crossed: Vec<usize>,
}

impl Ledger {
    fn add(&mut self, block: u32, taken: bool, times: u64) {
        if self.runs.len() <= block as usize {
            self.runs.resize(block as usize + 1, Runs::default());
        }
        let runs = &mut self.runs[block as usize];
        if runs.times == 0 {
            self.touched.push(block);
        }
        *runs += Runs { times, taken: if taken { times } else { 0 } };
    }

    fn turn_to(&mut self, thread: u32, blocks: &[Block], weigh: Weigh) {
        let new = blocks[self.earlier.len()..].iter();
        self.earlier.extend(new.map(|block| (Runs::default(), weigh(block))));
        let mut sum = 0u64;
        for block in self.touched.drain(..) {
            let runs = std::mem::take(&mut self.runs[block as usize]);
            let (earlier, weight) = &mut self.earlier[block as usize];
            *earlier += runs;
            sum = sum.saturating_add(runs.times.saturating_mul((*weight).into()));
        }
        self.tallies.add_weight(std::mem::replace(&mut self.thread, thread), sum);
    }
}

impl Sink for Ledger {
    fn run(&mut self, _: &[Block], block: u32, taken: bool) {
        self.add(block, taken, 1);
    }

    fn gap(&mut self, gap: Gap) {
        *self.tallies.gaps.entry(gap).or_default() += 1;
    }
}

impl EdgeSink for Ledger {
    fn is_cheap(&self) -> bool {
        true
    }

    #[inline]
    fn cross(&mut self, slot: usize, edge: &mut Edge, _: &Paths, _: &[Block]) {
        if edge.note == 0 {
            self.crossed.push(slot);
        }
        edge.note += 1;
    }

    fn settle(&mut self, slots: &mut [Edge], paths: &Paths) {
        while let Some(slot) = self.crossed.pop() {
            let times = std::mem::take(&mut slots[slot].note).into();
            paths.blocks(&slots[slot]).for_each(|(block, taken)| self.add(block, taken, times));
        }
    }
}

/// Adds up stretches, which may come in any order.
pub struct Counter<'a> {
    edges: Edges<'a>,
    ledger: Ledger,
    unpacker: Unpacker,
    weigh: Weigh<'a>,
    stretches: u32,
}

impl<'a> Counter<'a> {
    pub fn new(image: &'a Image, weigh: Weigh<'a>) -> Self {
        Self {
            edges: Edges::new(image),
            ledger: Ledger::default(),
            unpacker: Unpacker::default(),
            weigh,
            stretches: 0,
        }
    }

    fn turn_to(&mut self, thread: u32) {
        self.stretches = (self.stretches + 1) % MOST_UNSETTLED;
        if thread != self.ledger.thread || self.stretches == 0 {
            self.edges.settle(&mut self.ledger);
            self.ledger.turn_to(thread, &self.edges.graph.blocks, self.weigh);
        }
    }

    pub fn add_packets(&mut self, stretch: &Packets) {
        self.turn_to(stretch.thread);
        stretch.gap.iter().for_each(|_| self.ledger.gap(stretch.gap()));
        match self.unpacker.open(self.edges.image, stretch) {
            Some(unpacked) => self.edges.decode(stretch, unpacked, &mut self.ledger),
            None => self.ledger.gap(Gap::Damaged),
        }
    }

    pub fn add_counts(&mut self, counts: &Counts) {
        self.turn_to(counts.thread);
        self.edges.turn_to((counts.space, 0), counts.time_ns, &mut self.ledger);
        self.edges.graph.space = counts.space;
        let places = counts.start_steps.iter().zip(&counts.sizes).zip(&counts.epochs);
        let mut start = 0u64;
        for (((&step, &size), &epoch), (&taken, &times)) in
            places.zip(counts.taken.iter().zip(&counts.times))
        {
            start = start.wrapping_add_signed(step);
            self.edges.graph.epoch = epoch;
            if self.add_run(start, start.saturating_add(size.into()), taken, times).is_none() {
                self.ledger.gap(Gap::NoCode);
            }
        }
    }

    fn add_run(&mut self, mut start: u64, end: u64, taken: bool, times: u64) -> Option<()> {
        while start < end && times > 0 {
            let id = self.edges.graph.node_at(start);
            let node = self.edges.graph.nodes[id as usize];
            let block = match node.last {
                Last::NoCode => return None,
                _ if node.end > end => self.edges.graph.part(&node, end, Exit::Direct)?,
                _ => node.block,
            };
            self.ledger.add(block, taken && node.end == end, times);
            start = node.end.max(start + 1);
        }
        Some(())
    }

    pub fn finish(mut self) -> Tallies {
        self.edges.settle(&mut self.ledger);
        self.ledger.turn_to(0, &self.edges.graph.blocks, self.weigh);
        let runs = self.ledger.earlier.into_iter().map(|(runs, _)| runs);
        let ran = self.edges.graph.blocks.into_iter().zip(runs).filter(|(_, runs)| runs.times > 0);
        Tallies { runs: ran.collect(), ..self.ledger.tallies }
    }
}
