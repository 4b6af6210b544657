//! Decodes a packet only the first time that it is met at a node.
//!
//! A node and the packets that follow always lead through the same blocks to the same node. After
//! the first time, such an *edge* costs one look-up, and no branch that depends on the trace.
//! Edges that often follow one another are joined into [phrases](coreglass_model::phrases).

use coreglass_model::event::Packets;
use coreglass_model::flow::{Block, Gap};
use coreglass_model::phrases::{Phrases, Reader};
use foldhash::HashMap;

use crate::Image;
use crate::decoder::{Decoder, Sink};
use crate::graph::{Graph, Lifetime};
use crate::packet::{Packet, WHOLE_TIP};

const TIP_LENGTH: usize = 7;
/// In blocks. A window of conditional branches alone has thousands.
const LONGEST_PHRASE: usize = 1024;
const FIRST_SLOTS: usize = 1 << 12;
/// The table is emptied rather than grown past this.
const MOST_SLOTS: usize = 1 << 21;
/// The graph starts again once address spaces that have ended have this many nodes, and most of them.
const MOST_STALE_NODES: usize = 1 << 14;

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

/// How far a stretch has been followed.
#[derive(Clone, Copy)]
struct Cursor {
    node: u32,
    offset: usize,
    /// Where the last TIP that was passed ends, or 0.
    after_tip: usize,
}

impl Cursor {
    /// Moves over an edge. All but the shortest end with a TIP.
    #[inline(always)]
    fn advance(&mut self, to: u32, length: usize) {
        (self.node, self.offset) = (to, self.offset + length);
        if length > 1 {
            self.after_tip = self.offset;
        }
    }
}

struct Table {
    /// A hash table of `size` slots, and after that the edges of phrases.
    slots: Vec<Edge>,
    size: usize,
    used: usize,
    paths: Paths,
    phrases: Phrases<Joined>,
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

    fn steps(&self, edge: &Edge) -> &[u32] {
        let path = &self.0[edge.path as usize..];
        &path[2..2 + path[0] as usize]
    }

    /// Each block, and whether it takes its branch.
    pub fn blocks(&self, edge: &Edge) -> impl Iterator<Item = (u32, bool)> {
        self.steps(edge).iter().map(|step| (step >> 1, step & 1 == 1))
    }
}

/// Takes whole edges as well as single blocks.
pub trait EdgeSink: Sink {
    /// Whether it only counts edges.
    fn is_cheap(&self) -> bool {
        false
    }
    /// The edge in this slot was followed.
    fn cross(&mut self, slot: usize, edge: &mut Edge, paths: &Paths, blocks: &[Block]);
    /// The edges are about to change slots.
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
    fn new() -> Self {
        let (slots, (paths, phrases)) = (vec![Edge::default(); FIRST_SLOTS], Default::default());
        Self { slots, size: FIRST_SLOTS, used: 0, paths, phrases }
    }

    /// Forgets every edge.
    fn clear(&mut self, sink: &mut impl EdgeSink) {
        sink.settle(&mut self.slots, &self.paths);
        self.phrases.clear();
        (self.slots, self.size, self.used) = (vec![Edge::default(); FIRST_SLOTS], FIRST_SLOTS, 0);
        self.paths.0.clear();
    }

    /// The node comes in last and by a mere addition, because each look-up waits for it.
    #[inline]
    fn first_slot(from: u32, packets: u64) -> usize {
        let scattered = (packets ^ packets >> 29).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
        scattered as usize + from as usize * 5
    }

    #[inline(always)]
    fn find(slots: &[Edge], from: u32, packets: u64, epoch: u32) -> Option<usize> {
        let mask = slots.len() - 1;
        let mut slot = Self::first_slot(from, packets) & mask;
        loop {
            let edge = &slots[slot];
            if edge.packets == packets && edge.from == from && edge.lifetime.contains(epoch) {
                return Some(slot);
            } else if edge.packets == 0 {
                return None;
            }
            slot = (slot + 1) & mask;
        }
    }

    /// Follows known edges and phrases, and gives where they end.
    fn follow(
        &mut self,
        bytes: &[u8],
        mut at: Cursor,
        decoder: &mut Decoder,
        sink: &mut impl EdgeSink,
    ) -> Cursor {
        loop {
            let most = loop {
                let Self { slots, size, paths, phrases, .. } = self;
                let joiner = &mut Joiner {
                    slots,
                    size: *size,
                    paths,
                    from: at.node,
                    epoch: decoder.graph.epoch,
                    is_sink_cheap: sink.is_cheap(),
                };
                let (slot, Joined { to, length, after_tip, .. }) =
                    match phrases.find(at.node, &bytes[at.offset..], joiner) {
                        Ok(phrase) => (*size + phrase as usize, phrases[phrase]),
                        Err(pause) => break pause,
                    };
                if after_tip > 0 {
                    at.after_tip = at.offset + usize::from(after_tip);
                }
                (at.node, at.offset) = (to, at.offset + usize::from(length));
                sink.cross(slot, &mut slots[slot], paths, &decoder.graph.blocks);
            };
            if !self.follow_edges(bytes, most, &mut at, decoder.graph, sink) {
                break;
            }
        }
        if let Some(start) = at.after_tip.checked_sub(TIP_LENGTH)
            && let Some((Packet::Tip(address), _)) = Packet::read(&bytes[start..])
        {
            address.expand(&mut decoder.last_address);
        }
        at
    }

    /// Gives whether it has followed `most` of them.
    #[inline(never)]
    fn follow_edges(
        &mut self,
        bytes: &[u8],
        most: u32,
        cursor: &mut Cursor,
        graph: &Graph,
        sink: &mut impl EdgeSink,
    ) -> bool {
        let (slots, epoch, mut at, mut left) =
            (&mut self.slots[..self.size], graph.epoch, *cursor, most);
        while left > 0
            && let Some((packets, length)) = edge_packets(&bytes[at.offset..])
            && let Some(slot) = Self::find(slots, at.node, packets, epoch)
        {
            at.advance(slots[slot].to, length);
            sink.cross(slot, &mut slots[slot], &self.paths, &graph.blocks);
            left -= 1;
        }
        *cursor = at;
        left == 0
    }

    fn add(&mut self, mut edge: Edge, path: &[u32], sink: &mut impl EdgeSink) {
        if self.used * 4 >= self.size && self.size == MOST_SLOTS {
            self.clear(sink);
        } else if self.used * 4 >= self.size {
            sink.settle(&mut self.slots, &self.paths);
            let old = std::mem::replace(&mut self.slots, vec![Edge::default(); self.size * 2]);
            let (single, of_phrases) = old.split_at(self.size);
            (self.size, self.used) = (self.size * 2, 0);
            single.iter().filter(|edge| edge.packets != 0).for_each(|&edge| self.place(edge));
            self.slots.extend(of_phrases);
        }
        edge.path = self.paths.0.len() as u32;
        self.paths.0.extend(path);
        self.place(edge);
    }

    /// It replaces the same edge of another epoch. The sink has settled since that was followed.
    fn place(&mut self, edge: Edge) {
        let mask = self.size - 1;
        let mut slot = Self::first_slot(edge.from, edge.packets) & mask;
        let is_same = |old: &Edge| (old.packets, old.from) == (edge.packets, edge.from);
        while self.slots[slot].packets != 0 && !is_same(&self.slots[slot]) {
            slot = (slot + 1) & mask;
        }
        self.slots[slot] = edge;
        self.used += 1;
    }
}

/// What a phrase means, besides its edge.
#[derive(Clone, Copy)]
struct Joined {
    lifetime: Lifetime,
    /// The node that it leads to. The next search need not wait for the edge to be fetched.
    to: u32,
    /// How many of the window's bytes it takes.
    length: u16,
    /// Where its last TIP ends, or 0.
    after_tip: u16,
}

/// Makes one edge of the known edges in a window, and appends that to the slots.
struct Joiner<'t> {
    slots: &'t mut Vec<Edge>,
    size: usize,
    paths: &'t mut Paths,
    from: u32,
    epoch: u32,
    is_sink_cheap: bool,
}

impl Reader<Joined> for Joiner<'_> {
    #[inline]
    fn has_cheap_steps(&self) -> bool {
        self.is_sink_cheap
    }

    #[inline]
    fn still_holds(&self, joined: &Joined) -> bool {
        joined.lifetime.contains(self.epoch)
    }

    #[cold]
    fn read(&mut self, window: &[u8]) -> Option<(Joined, usize)> {
        let (mut at, mut lifetime) =
            (Cursor { node: self.from, offset: 0, after_tip: 0 }, Lifetime::ALWAYS);
        let (mut path, mut instructions) = (Vec::new(), 0u32);
        while path.len() < LONGEST_PHRASE
            && let Some((packets, length)) = edge_packets(&window[at.offset..])
            && let Some(slot) = Table::find(&self.slots[..self.size], at.node, packets, self.epoch)
        {
            let edge = &self.slots[slot];
            path.extend(self.paths.steps(edge));
            lifetime = lifetime.within(edge.lifetime);
            instructions = instructions.checked_add(self.paths.instructions(edge))?;
            at.advance(edge.to, length);
        }
        let blocks = path.len();
        (at.offset >= window.len() / 2 || blocks >= LONGEST_PHRASE).then(|| {
            self.slots.push(Edge { path: self.paths.0.len() as u32, ..Edge::default() });
            self.paths.0.extend([blocks as u32, instructions].into_iter().chain(path));
            (
                Joined {
                    lifetime,
                    to: at.node,
                    length: at.offset as u16,
                    after_tip: at.after_tip as u16,
                },
                blocks,
            )
        })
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
        sink.settle(&mut self.table.slots, &self.table.paths);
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

    /// Decodes a stretch, whose packets are `bytes`.
    pub fn decode(&mut self, stretch: &Packets, bytes: &[u8], sink: &mut impl EdgeSink) {
        self.turn_to((stretch.space, stretch.epoch), stretch.start_ns, sink);
        let (mut decoder, mut offset, mut path) =
            (Decoder::new(&mut self.graph, stretch), 0, Vec::new());
        while offset < bytes.len() {
            if let Some(node) = decoder.plain_position() {
                let from;
                Cursor { node: from, offset, .. } = self.table.follow(
                    bytes,
                    Cursor { node, offset, after_tip: 0 },
                    &mut decoder,
                    sink,
                );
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
    }
}
