//! Counts blocks without visiting them: an edge is only counted, until its stretch is over.

use coreglass_model::event::{Counts, Packets};
use coreglass_model::flow::{Block, Exit, Gap, Runs, Tallies};

use crate::Image;
use crate::decoder::Sink;
use crate::edges::{Edge, EdgeSink, Edges, Paths};
use crate::graph::Last;
use crate::stretch::Unpacker;

/// The counts of the thread at hand, and the gaps of all.
#[derive(Default)]
struct Ledger {
    thread: u32,
    runs: Vec<Runs>,
    touched: Vec<u32>,
    tallies: Tallies,
    /// The slots of the edges that have been followed. Each one's note is how often, which a
    /// stretch is too short to overflow.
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
        runs.times = runs.times.saturating_add(times);
        runs.taken = runs.taken.saturating_add(if taken { times } else { 0 });
    }

    fn turn_to(&mut self, thread: u32) {
        for block in self.touched.drain(..) {
            let Runs { times, taken } = std::mem::take(&mut self.runs[block as usize]);
            let total = self.tallies.runs.entry((self.thread, block)).or_default();
            total.times = total.times.saturating_add(times);
            total.taken = total.taken.saturating_add(taken);
        }
        self.thread = thread;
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
}

impl<'a> Counter<'a> {
    pub fn new(image: &'a Image) -> Self {
        Self { edges: Edges::new(image), ledger: Ledger::default(), unpacker: Unpacker::default() }
    }

    fn turn_to(&mut self, thread: u32) {
        if thread != self.ledger.thread {
            self.ledger.turn_to(thread);
        }
    }

    pub fn add_packets(&mut self, stretch: &Packets) {
        self.turn_to(stretch.thread);
        stretch.gap.iter().for_each(|_| self.ledger.gap(stretch.gap()));
        match self.unpacker.unpack(&stretch.packed) {
            Some(bytes) => self.edges.decode(stretch, bytes, &mut self.ledger),
            None => self.ledger.gap(Gap::Damaged),
        }
    }

    pub fn add_counts(&mut self, counts: &Counts) {
        self.turn_to(counts.thread);
        self.edges.trim();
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
        self.ledger.turn_to(0);
        Tallies { blocks: self.edges.graph.blocks, ..self.ledger.tallies }
    }
}
