//! Decodes a packet only the first time that it is met at a node.
//!
//! A node and the packets that follow always lead through the same blocks to the same node. After
//! the first time, such an *edge* costs one look-up, and no branch that depends on the trace.

use coreglass_model::event::Packets;
use coreglass_model::flow::{Block, Gap};

use crate::Image;
use crate::decoder::{Decoder, Sink};
use crate::graph::{Graph, Lifetime};
use crate::packet::{Packet, WHOLE_TIP};

const FIRST_SLOTS: usize = 1 << 12;
/// The table is emptied rather than grown past this.
const MOST_SLOTS: usize = 1 << 21;

#[derive(Clone, Copy, Default)]
#[repr(align(32))]
pub struct Edge {
    /// The packets, which are never all zeros. That marks a free slot.
    packets: u64,
    from: u32,
    to: u32,
    lifetime: Lifetime,
    /// For the sink's own use. It starts as 0.
    pub note: u32,
    /// Where it is in `Table::paths`.
    path: u32,
}

struct Table {
    slots: Vec<Edge>,
    used: usize,
    paths: Paths,
}

/// For each edge: its number of blocks, its number of instructions, and then each block's id
/// doubled, plus one if it takes its branch.
#[derive(Default)]
pub struct Paths(Vec<u32>);

impl Paths {
    #[inline]
    pub fn instructions(&self, edge: &Edge) -> u32 {
        self.0[edge.path as usize + 1]
    }

    /// Each block, and whether it takes its branch.
    pub fn blocks(&self, edge: &Edge) -> impl Iterator<Item = (u32, bool)> {
        let path = &self.0[edge.path as usize..];
        path[2..2 + path[0] as usize].iter().map(|step| (step >> 1, step & 1 == 1))
    }
}

/// Takes whole edges as well as single blocks.
pub trait EdgeSink: Sink {
    /// The edge in this slot was followed.
    fn cross(&mut self, slot: usize, edge: &mut Edge, paths: &Paths, blocks: &[Block]);
    /// The edges are about to change slots, or the stretch is over.
    fn settle(&mut self, _slots: &mut [Edge], _paths: &Paths) {}
}

/// Passes blocks on, and keeps them in the form of [`Paths`].
struct Recorder<'a, S> {
    sink: &'a mut S,
    path: &'a mut Vec<u32>,
}

impl<S: Sink> Sink for Recorder<'_, S> {
    fn run(&mut self, blocks: &[Block], block: u32, taken: bool) {
        self.path[0] += 1;
        self.path[1] = self.path[1].saturating_add(blocks[block as usize].instructions);
        self.path.push(block << 1 | u32::from(taken));
        self.sink.run(blocks, block, taken);
    }

    fn gap(&mut self, gap: Gap) {
        self.sink.gap(gap);
    }
}

/// The packets at the start of `bytes` that make one edge, and their length.
#[inline]
fn edge_packets(bytes: &[u8]) -> Option<(u64, usize)> {
    let eight @ [first, second, ..] = *bytes.first_chunk::<8>()?;
    let (word, is_tnt) = (u64::from_le_bytes(eight), first & 1 == 0 && first > 2);
    match (is_tnt, second == WHOLE_TIP) {
        (true, false) => Some((word & 0xff, 1)),
        (true, true) => Some((word, 8)),
        (false, _) => (first == WHOLE_TIP).then_some((word << 8 >> 8, 7)),
    }
}

impl Table {
    fn new(slots: usize) -> Self {
        Self { slots: vec![Edge::default(); slots], used: 0, paths: Paths::default() }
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
        (mut node, mut offset): (u32, usize),
        decoder: &mut Decoder,
        sink: &mut impl EdgeSink,
    ) -> (u32, usize) {
        let (slots, epoch, mut last_tip) = (&mut self.slots[..], decoder.graph.epoch, 0);
        let mask = slots.len() - 1;
        'packets: while let Some((packets, length)) = edge_packets(&bytes[offset..]) {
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
            (node, offset) = (edge.to, offset + length);
            sink.cross(slot, edge, &self.paths, &decoder.graph.blocks);
            if length > 1 {
                last_tip = offset - 7;
            }
        }
        // A stretch starts with a sync point, so no TIP is at offset 0.
        if last_tip > 0
            && let Some((Packet::Tip(address), _)) = Packet::read(&bytes[last_tip..])
        {
            address.expand(&mut decoder.last_address);
        }
        (node, offset)
    }

    fn add(&mut self, mut edge: Edge, path: &[u32], sink: &mut impl EdgeSink) {
        if self.used * 4 >= self.slots.len() {
            sink.settle(&mut self.slots, &self.paths);
            let old = std::mem::replace(self, Self::new((self.slots.len() * 2).min(MOST_SLOTS)));
            if old.slots.len() < MOST_SLOTS {
                self.paths = old.paths;
                old.slots
                    .into_iter()
                    .filter(|edge| edge.packets != 0)
                    .for_each(|edge| self.place(edge));
            }
        }
        edge.path = self.paths.0.len() as u32;
        self.paths.0.extend(path);
        self.place(edge);
    }

    /// It replaces the same edge of another epoch, which this stretch cannot have followed.
    fn place(&mut self, edge: Edge) {
        let mask = self.slots.len() - 1;
        let mut slot = Self::first_slot(edge.from, edge.packets) & mask;
        let is_same = |old: &Edge| (old.packets, old.from) == (edge.packets, edge.from);
        while self.slots[slot].packets != 0 && !is_same(&self.slots[slot]) {
            slot = (slot + 1) & mask;
        }
        self.slots[slot] = edge;
        self.used += 1;
    }
}

/// A decoder that remembers.
pub struct Edges<'a> {
    pub graph: Graph<'a>,
    table: Table,
}

impl<'a> Edges<'a> {
    pub fn new(image: &'a Image) -> Self {
        Self { graph: Graph::new(image), table: Table::new(FIRST_SLOTS) }
    }

    /// Forgets everything but the blocks, if it has grown too large.
    pub fn trim(&mut self) {
        if self.graph.trim() {
            self.table = Table::new(FIRST_SLOTS);
        }
    }

    /// Decodes a stretch, whose packets are `bytes`.
    pub fn decode(&mut self, stretch: &Packets, bytes: &[u8], sink: &mut impl EdgeSink) {
        self.trim();
        let (mut decoder, mut offset, mut path) =
            (Decoder::new(&mut self.graph, stretch), 0, Vec::new());
        while offset < bytes.len() {
            if let Some(node) = decoder.plain_position() {
                let from;
                (from, offset) = self.table.follow(bytes, (node, offset), &mut decoder, sink);
                decoder.move_to(from);
                if let Some((packets, length)) = edge_packets(&bytes[offset..]) {
                    path.splice(.., [0, 0]);
                    decoder.lifetime = Lifetime::ALWAYS;
                    let end = offset + length;
                    while offset < end {
                        offset +=
                            decoder.step(&bytes[offset..], &mut Recorder { sink, path: &mut path });
                    }
                    if let Some(to) = decoder.plain_position() {
                        let lifetime =
                            decoder.lifetime.within(decoder.graph.nodes[to as usize].lifetime);
                        self.table.add(
                            Edge { packets, from, to, lifetime, note: 0, path: 0 },
                            &path,
                            sink,
                        );
                    }
                    continue;
                }
            }
            if offset < bytes.len() {
                offset += decoder.step(&bytes[offset..], sink);
            }
        }
        decoder.finish(stretch.end_address, sink);
        sink.settle(&mut self.table.slots, &self.table.paths);
    }
}
