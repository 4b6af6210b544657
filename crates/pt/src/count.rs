//! Counts blocks without visiting them.
//!
//! A node and the packets that follow always lead through the same blocks to the same node. Each
//! such edge is decoded once; after that a packet costs one look-up and one increment.

use coreglass_model::event::{Counts, Packets};
use coreglass_model::flow::{Block, Exit, Gap, Runs, Tallies};

use crate::Image;
use crate::decoder::{Decoder, Sink};
use crate::graph::{Graph, Last, Lifetime};
use crate::packet::{Packet, WHOLE_TIP};
use crate::stretch::Unpacker;

const FIRST_SLOTS: usize = 1 << 12;
/// The table is emptied rather than grown past this.
const MOST_SLOTS: usize = 1 << 21;

#[derive(Clone, Copy, Default)]
#[repr(align(32))]
struct Edge {
    /// The packets, which are never all zeros. That marks a free slot.
    packets: u64,
    from: u32,
    to: u32,
    lifetime: Lifetime,
    /// Since the last harvest. A stretch is too short to overflow it.
    times: u32,
    /// Where its blocks start in `Edges::paths`.
    path: u32,
}

struct Edges {
    slots: Vec<Edge>,
    used: usize,
    /// For each edge, its number of blocks, then each block's id doubled, plus one if taken.
    paths: Vec<u32>,
    /// The slots whose count is not zero.
    touched: Vec<u32>,
}

/// The counts of the thread at hand, and the gaps of all.
#[derive(Default)]
struct Ledger {
    thread: u32,
    runs: Vec<Runs>,
    touched: Vec<u32>,
    tallies: Tallies,
    /// The blocks since it was last cleared, in the form of `Edges::paths`.
    path: Vec<u32>,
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
        self.path.push(block << 1 | u32::from(taken));
    }

    fn gap(&mut self, gap: Gap) {
        *self.tallies.gaps.entry(gap).or_default() += 1;
    }
}

/// The packets at the start of `word` that make one edge, and their length.
#[inline]
fn edge_packets(word: u64) -> Option<(u64, usize)> {
    let [first, second, ..] = word.to_le_bytes();
    let is_tnt = first & 1 == 0 && first > 2;
    match (is_tnt, second == WHOLE_TIP) {
        (true, false) => Some((word & 0xff, 1)),
        (true, true) => Some((word, 8)),
        (false, _) => (first == WHOLE_TIP).then_some((word << 8 >> 8, 7)),
    }
}

impl Edges {
    fn new(slots: usize) -> Self {
        Self {
            slots: vec![Edge::default(); slots],
            used: 0,
            paths: Vec::new(),
            touched: Vec::new(),
        }
    }

    /// The node comes in last and by a mere addition, because each look-up waits for it.
    #[inline]
    fn first_slot(from: u32, packets: u64) -> usize {
        let scattered = (packets ^ packets >> 29).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
        scattered as usize + from as usize * 5
    }

    /// Follows known edges from `offset`, and gives the node and offset where they end.
    #[inline(never)]
    fn follow(
        &mut self,
        bytes: &[u8],
        mut offset: usize,
        mut node: u32,
        decoder: &mut Decoder,
    ) -> (u32, usize) {
        let (epoch, mut last_tip) = (decoder.graph.epoch, 0);
        let slots = &mut self.slots[..];
        let mask = slots.len() - 1;
        'packets: while let Some(word) = bytes.get(offset..).and_then(<[u8]>::first_chunk)
            && let Some((packets, length)) = edge_packets(u64::from_le_bytes(*word))
        {
            let mut slot = Self::first_slot(node, packets) & mask;
            let edge = loop {
                let edge = &mut slots[slot];
                if edge.packets == packets && edge.from == node && edge.lifetime.contains(epoch) {
                    break edge;
                } else if edge.packets == 0 {
                    break 'packets;
                }
                slot = (slot + 1) & mask;
            };
            if edge.times == 0 {
                self.touched.push(slot as u32);
            }
            edge.times += 1;
            (node, offset) = (edge.to, offset + length);
            if length > 1 {
                last_tip = offset - 7;
            }
        }
        // A stretch starts with a sync point, so no TIP is at offset 0.
        if let Some((Packet::Tip(address), _)) = Packet::read(&bytes[last_tip..]) {
            address.expand(&mut decoder.last_address);
        }
        (node, offset)
    }

    fn add(&mut self, mut edge: Edge, ledger: &mut Ledger) {
        if self.used * 4 >= self.slots.len() {
            self.harvest(ledger);
            let old = std::mem::replace(self, Self::new((self.slots.len() * 2).min(MOST_SLOTS)));
            if old.slots.len() < MOST_SLOTS {
                self.paths = old.paths;
                old.slots.into_iter().filter(|e| e.packets != 0).for_each(|e| self.place(e));
            }
        }
        edge.path = self.paths.len() as u32;
        self.paths.push(ledger.path.len() as u32);
        self.paths.extend(&ledger.path);
        self.place(edge);
    }

    /// An edge of another epoch gives way, once its count has been harvested.
    fn place(&mut self, edge: Edge) {
        let mask = self.slots.len() - 1;
        let mut slot = Self::first_slot(edge.from, edge.packets) & mask;
        let outdated =
            |old: &Edge| (old.packets, old.from, old.times) == (edge.packets, edge.from, 0);
        while self.slots[slot].packets != 0 && !outdated(&self.slots[slot]) {
            slot = (slot + 1) & mask;
        }
        self.slots[slot] = edge;
        self.used += 1;
    }

    fn harvest(&mut self, ledger: &mut Ledger) {
        for slot in self.touched.drain(..) {
            let edge = &mut self.slots[slot as usize];
            let (&length, path) =
                self.paths[edge.path as usize..].split_first().unwrap_or((&0, &[]));
            for step in &path[..length as usize] {
                ledger.add(step >> 1, step & 1 == 1, edge.times.into());
            }
            edge.times = 0;
        }
    }
}

/// Adds up stretches, which may come in any order.
pub struct Counter<'a> {
    graph: Graph<'a>,
    edges: Edges,
    ledger: Ledger,
    unpacker: Unpacker,
}

impl<'a> Counter<'a> {
    pub fn new(image: &'a Image) -> Self {
        let (ledger, unpacker) = Default::default();
        Self { graph: Graph::new(image), edges: Edges::new(FIRST_SLOTS), ledger, unpacker }
    }

    fn begin(&mut self, thread: u32) {
        if thread != self.ledger.thread {
            self.ledger.turn_to(thread);
        }
        if self.graph.trim() {
            self.edges = Edges::new(FIRST_SLOTS);
        }
    }

    pub fn add_packets(&mut self, stretch: &Packets) {
        self.begin(stretch.thread);
        let Self { graph, edges, ledger, unpacker } = self;
        let Some(bytes) = unpacker.unpack(&stretch.packed) else { return ledger.gap(Gap::Damaged) };
        let mut decoder = Decoder::new(graph, stretch);
        let mut offset = 0;
        while offset < bytes.len() {
            ledger.path.clear();
            let Some(node) = decoder.plain_position() else {
                offset += decoder.step(&bytes[offset..], ledger);
                continue;
            };
            let from;
            (from, offset) = edges.follow(bytes, offset, node, &mut decoder);
            decoder.move_to(from);
            let word = bytes[offset..].first_chunk().map(|word| u64::from_le_bytes(*word));
            let new_edge = word.and_then(edge_packets);
            let end = offset + new_edge.map_or(1, |(_, length)| length);
            decoder.lifetime = Lifetime::ALWAYS;
            while offset < end.min(bytes.len()) {
                offset += decoder.step(&bytes[offset..], ledger);
            }
            if let (Some((packets, _)), Some(to)) = (new_edge, decoder.plain_position()) {
                let lifetime = decoder.lifetime.within(decoder.graph.nodes[to as usize].lifetime);
                edges.add(Edge { packets, from, to, lifetime, times: 0, path: 0 }, ledger);
            }
        }
        decoder.finish(stretch.end_address, ledger);
        edges.harvest(ledger);
    }

    pub fn add_counts(&mut self, counts: &Counts) {
        self.begin(counts.thread);
        self.graph.space = counts.space;
        let places = counts.start_steps.iter().zip(&counts.sizes).zip(&counts.epochs);
        let mut start = 0u64;
        for (((&step, &size), &epoch), (&taken, &times)) in
            places.zip(counts.taken.iter().zip(&counts.times))
        {
            start = start.wrapping_add_signed(step);
            self.graph.epoch = epoch;
            if self.add_run(start, start.saturating_add(size.into()), taken, times).is_none() {
                self.ledger.gap(Gap::NoCode);
            }
        }
    }

    fn add_run(&mut self, mut start: u64, end: u64, taken: bool, times: u64) -> Option<()> {
        while start < end && times > 0 {
            let id = self.graph.node_at(start);
            let node = self.graph.nodes[id as usize];
            let block = match node.last {
                Last::NoCode => return None,
                _ if node.end > end => self.graph.part(&node, end, Exit::Direct)?,
                _ => node.block,
            };
            self.ledger.add(block, taken && node.end == end, times);
            start = node.end.max(start + 1);
        }
        Some(())
    }

    pub fn finish(mut self) -> Tallies {
        self.ledger.turn_to(0);
        Tallies { blocks: self.graph.blocks, ..self.ledger.tallies }
    }
}
