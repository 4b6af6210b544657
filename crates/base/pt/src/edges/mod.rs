//! Decodes a packet or a token only the first time that it is met at a node.
//!
//! A node and the packets that follow always lead through the same blocks to the same node. After
//! the first time, such an *edge* costs one look-up, and no branch that depends on the trace.
//! Edges that often follow one another are joined into [phrases](coreglass_model::phrases).

mod table;

use coreglass_model::event::Packets;
use coreglass_model::flow::{Block, Gap};
use foldhash::HashMap;
use table::{Cursor, Form, Table};
pub use table::{Edge, EdgeSink, Paths};

use crate::Image;
use crate::decoder::{Decoder, Sink};
use crate::graph::{Graph, Lifetime};
use crate::packet::{Packet, WHOLE_TIP, WHOLE_TIP_SIZE};
use crate::stretch::Unpacked;
use crate::tokens::{self, Part, WIDE, read_token};

/// The graph starts again once address spaces that have ended have this many nodes, and most of them.
const MOST_STALE_NODES: usize = 1 << 14;
/// Set beside a node's id after a token that ends in a computed branch, whose target the next one gives.
const AWAITS_TARGET: u32 = 1 << 31;

#[derive(Clone, Copy)]
struct OfPackets;

impl Form for OfPackets {
    fn id(self) -> u32 {
        0
    }

    /// A short TNT, a whole TIP, or the one and then the other.
    #[inline(always)]
    fn key(self, bytes: &[u8]) -> Option<(u64, usize)> {
        let eight @ [first, second, ..] = *bytes.first_chunk::<8>()?;
        let (word, is_tnt) = (u64::from_le_bytes(eight), first & 1 == 0 && first > 2);
        match (is_tnt, second == WHOLE_TIP) {
            (true, false) => Some((word & 0xff, 1)),
            (true, true) => Some((word, 8)),
            (false, _) => (first == WHOLE_TIP).then_some((word << 8 >> 8, WHOLE_TIP_SIZE)),
        }
    }
}

/// With the id of their table.
#[derive(Clone, Copy)]
struct OfTokens(u32);

impl Form for OfTokens {
    fn id(self) -> u32 {
        self.0
    }

    /// Three words of tokens, with which reports were quickest. The table's id is scattered over them, so
    /// that two keys of one state are the same by chance only once in 2^64.
    #[inline(always)]
    fn key(self, bytes: &[u8]) -> Option<(u64, usize)> {
        let (words, size) = match bytes.first_chunk().copied().map(u64::from_le_bytes) {
            Some(words) if (words >> 32) as u16 & WIDE == 0 => (words << 16, 6),
            // The third is the first half of a wide token.
            Some(words) => (words << 32 | 1, 4),
            None => read_token(bytes).map(|(number, size)| ((number as u64) << 16 | 2, size))?,
        };
        Some((words ^ u64::from(self.0).wrapping_mul(0x9e37_79b9_7f4a_7c15), size))
    }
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

/// A decoder that remembers.
pub struct Edges<'a> {
    pub graph: Graph<'a>,
    table: Table,
    pub image: &'a Image,
    /// How many nodes each address space has.
    sizes: HashMap<u32, usize>,
    /// How many of the graph's nodes are counted there.
    sized: usize,
}

impl<'a> Edges<'a> {
    pub fn new(image: &'a Image) -> Self {
        Self {
            graph: Graph::new(image),
            table: Table::new(),
            image,
            sizes: HashMap::default(),
            sized: 0,
        }
    }

    /// Has the sink take its notes out of the edges.
    pub fn settle(&mut self, sink: &mut impl EdgeSink) {
        self.table.settle(sink);
    }

    /// Prepares for code of this space and epoch, which runs at `time_ns`. If the graph has grown too
    /// large, or is mostly of spaces that have ended, all but its blocks is forgotten.
    pub fn turn_to(&mut self, (space, epoch): (u32, u32), time_ns: u64, sink: &mut impl EdgeSink) {
        let count = self.graph.nodes.len();
        *self.sizes.entry(self.graph.space).or_default() +=
            count - std::mem::replace(&mut self.sized, count);
        let has_ended =
            |&(&other, _): &(&u32, _)| other != space && self.image.end_ns(other) <= time_ns;
        let stale: usize = self.sizes.iter().filter(has_ended).map(|(_, size)| size).sum();
        if self.graph.is_full() || stale > MOST_STALE_NODES.max(count / 2) {
            self.table.clear(sink);
            self.graph.clear();
            (self.sizes, self.sized) = Default::default();
        } else if (space, epoch) != (self.graph.space, self.graph.epoch) {
            self.settle(sink);
        }
    }

    /// Decodes a stretch, whose contents are `unpacked`.
    pub fn decode(&mut self, stretch: &Packets, unpacked: Unpacked, sink: &mut impl EdgeSink) {
        self.turn_to((stretch.space, stretch.epoch), stretch.start_ns, sink);
        let decoder = Decoder::new(&mut self.graph, stretch);
        let mut walk = Walk { decoder, table: &mut self.table, path: Vec::new(), sink };
        for part in unpacked.parts() {
            match part {
                Part::Packets(bytes) => walk.packets(&bytes),
                Part::Tokens(table, bytes) => {
                    walk.tokens(OfTokens(stretch.token_table), table, bytes)
                }
            }
            // A stretch with tokens has no second sync point.
            if walk.decoder.is_lost() {
                break;
            }
        }
        walk.decoder.finish(stretch.end_address, walk.sink);
    }
}

/// The way through one stretch.
struct Walk<'w, 'a, S> {
    decoder: Decoder<'w, 'a>,
    table: &'w mut Table,
    /// That of the edge that is being made.
    path: Vec<u32>,
    sink: &'w mut S,
}

impl<S: EdgeSink> Walk<'_, '_, S> {
    fn packets(&mut self, bytes: &[u8]) {
        let mut offset = 0;
        while offset < bytes.len() {
            if let Some(state) = self.decoder.plain_position() {
                let start = Cursor { state, offset, after_tip: 0 };
                let at = self.table.follow(OfPackets, bytes, start, self.decoder.graph, self.sink);
                if let Some(start) = at.after_tip.checked_sub(WHOLE_TIP_SIZE)
                    && let Some((Packet::Tip(address), _)) = Packet::read(&bytes[start..])
                {
                    address.expand(&mut self.decoder.last_address);
                }
                self.decoder.move_to(at.state);
                offset = at.offset;
                if let Some((key, length)) = OfPackets.key(&bytes[offset..]) {
                    offset += self.make_edge((at.state, key), &bytes[offset..], length, 0);
                    continue;
                }
            }
            if offset < bytes.len() {
                offset += self.decoder.step(&bytes[offset..], self.sink);
            }
        }
    }

    fn tokens(&mut self, form: OfTokens, table: &tokens::Table, bytes: &[u8]) {
        let (mut offset, mut awaits, mut packets) = (0, 0, Vec::new());
        while offset < bytes.len() && !self.decoder.is_lost() {
            let Some(node) = self.decoder.plain_position() else {
                return self.decoder.lose(Gap::Damaged, self.sink);
            };
            let start = Cursor { state: node | awaits, offset, after_tip: 0 };
            let at = self.table.follow(form, bytes, start, self.decoder.graph, self.sink);
            self.decoder.move_to(at.state & !AWAITS_TARGET);
            let rest = &bytes[at.offset..];
            let Some((key, size)) = form.key(rest) else { return };
            packets.clear();
            let ends_computed =
                table.expand(&rest[..size], at.state & AWAITS_TARGET != 0, &mut packets);
            (offset, awaits) =
                (at.offset + size, if ends_computed == Some(true) { AWAITS_TARGET } else { 0 });
            self.make_edge((at.state, key), &packets, packets.len(), awaits);
        }
    }

    /// Decodes the first `length` bytes, and keeps them as an edge to the node that it comes to, with
    /// `flags` set. Gives how many bytes it took, which is more if it lost its way.
    fn make_edge(
        &mut self,
        (from, key): (u32, u64),
        bytes: &[u8],
        length: usize,
        flags: u32,
    ) -> usize {
        let (Self { decoder, table, path, sink }, mut offset) = (self, 0);
        path.splice(.., [0, 0]);
        decoder.lifetime = Lifetime::ALWAYS;
        while offset < length {
            offset += decoder.step(&bytes[offset..], &mut Recorder { sink: *sink, path });
        }
        if let Some(to) = decoder.plain_position() {
            let lifetime = decoder.lifetime.within(decoder.graph.nodes[to as usize].lifetime);
            table.add(Edge::new(from, key, to | flags, lifetime), path, *sink);
        }
        offset
    }
}
