//! The edges that are known, and the loop that follows them.

use coreglass_model::flow::Block;
use coreglass_model::phrases::{Phrases, Reader};

use crate::decoder::Sink;
use crate::graph::{Graph, Lifetime};

/// In blocks. A window of conditional branches alone has thousands.
const LONGEST_PHRASE: usize = 1024;
const FIRST_SLOTS: usize = 1 << 12;
/// The table is emptied rather than grown past this.
const MOST_SLOTS: usize = 1 << 21;

/// How bytes are divided into edges.
pub trait Form: Copy {
    /// The same bytes mean the same in two forms that have the same id.
    fn id(self) -> u32;
    /// What tells the edge at the start of `bytes` from the others of its state, and its length.
    fn key(self, bytes: &[u8]) -> Option<(u64, usize)>;
}

#[derive(Clone, Copy, Default)]
#[repr(align(32))]
pub struct Edge {
    /// It is 0 only in a free slot.
    key: u64,
    /// States, each of which is a node's id and any flags of the form's.
    from: u32,
    to: u32,
    lifetime: Lifetime,
    /// For the sink's own use. It starts as 0.
    pub note: u32,
    /// Where it is in `Table::paths`.
    path: u32,
}

impl Edge {
    pub fn new(from: u32, key: u64, to: u32, lifetime: Lifetime) -> Self {
        Self { key, from, to, lifetime, note: 0, path: 0 }
    }
}

/// How far some bytes have been followed.
#[derive(Clone, Copy)]
pub struct Cursor {
    pub state: u32,
    pub offset: usize,
    /// Among packets: where the last TIP that was passed ends, or 0.
    pub after_tip: usize,
}

impl Cursor {
    /// Moves over an edge. Among packets, all but the shortest end with a TIP.
    #[inline(always)]
    fn advance(&mut self, to: u32, length: usize) {
        (self.state, self.offset) = (to, self.offset + length);
        if length > 1 {
            self.after_tip = self.offset;
        }
    }
}

pub struct Table {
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

impl Table {
    pub fn new() -> Self {
        let (slots, (paths, phrases)) = (vec![Edge::default(); FIRST_SLOTS], Default::default());
        Self { slots, size: FIRST_SLOTS, used: 0, paths, phrases }
    }

    /// Has the sink take its notes out of the edges.
    pub fn settle(&mut self, sink: &mut impl EdgeSink) {
        sink.settle(&mut self.slots, &self.paths);
    }

    /// Forgets every edge.
    pub fn clear(&mut self, sink: &mut impl EdgeSink) {
        self.settle(sink);
        self.phrases.clear();
        (self.slots, self.size, self.used) = (vec![Edge::default(); FIRST_SLOTS], FIRST_SLOTS, 0);
        self.paths.0.clear();
    }

    /// The state comes in last and by a mere addition, because each look-up waits for it.
    #[inline]
    fn first_slot(from: u32, key: u64) -> usize {
        let scattered = (key ^ key >> 29).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
        scattered as usize + from as usize * 5
    }

    #[inline(always)]
    fn find(slots: &[Edge], from: u32, key: u64, epoch: u32) -> Option<usize> {
        let mask = slots.len() - 1;
        let mut slot = Self::first_slot(from, key) & mask;
        loop {
            let edge = &slots[slot];
            if edge.key == key && edge.from == from && edge.lifetime.contains(epoch) {
                return Some(slot);
            } else if edge.key == 0 {
                return None;
            }
            slot = (slot + 1) & mask;
        }
    }

    /// Follows known edges and phrases, and gives where they end.
    pub fn follow(
        &mut self,
        form: impl Form,
        bytes: &[u8],
        mut at: Cursor,
        graph: &Graph,
        sink: &mut impl EdgeSink,
    ) -> Cursor {
        loop {
            let most = loop {
                let Self { slots, size, paths, phrases, .. } = self;
                let joiner = &mut Joiner {
                    slots,
                    size: *size,
                    paths,
                    form,
                    from: at.state,
                    epoch: graph.epoch,
                    is_sink_cheap: sink.is_cheap(),
                };
                let state = u64::from(form.id()) << 32 | u64::from(at.state);
                let (slot, Joined { to, length, after_tip, .. }) =
                    match phrases.find(state, &bytes[at.offset..], joiner) {
                        Ok(phrase) => (*size + phrase as usize, phrases[phrase]),
                        Err(pause) => break pause,
                    };
                if after_tip > 0 {
                    at.after_tip = at.offset + usize::from(after_tip);
                }
                (at.state, at.offset) = (to, at.offset + usize::from(length));
                sink.cross(slot, &mut slots[slot], paths, &graph.blocks);
            };
            if !self.follow_edges(form, bytes, most, &mut at, graph, sink) {
                return at;
            }
        }
    }

    /// Gives whether it has followed `most` of them.
    #[inline(never)]
    fn follow_edges(
        &mut self,
        form: impl Form,
        bytes: &[u8],
        most: u32,
        cursor: &mut Cursor,
        graph: &Graph,
        sink: &mut impl EdgeSink,
    ) -> bool {
        let (slots, epoch, mut at, mut left) =
            (&mut self.slots[..self.size], graph.epoch, *cursor, most);
        while left > 0
            && let Some((key, length)) = form.key(&bytes[at.offset..])
            && let Some(slot) = Self::find(slots, at.state, key, epoch)
        {
            at.advance(slots[slot].to, length);
            sink.cross(slot, &mut slots[slot], &self.paths, &graph.blocks);
            left -= 1;
        }
        *cursor = at;
        left == 0
    }

    pub fn add(&mut self, mut edge: Edge, path: &[u32], sink: &mut impl EdgeSink) {
        if self.used * 4 >= self.size && self.size == MOST_SLOTS {
            self.clear(sink);
        } else if self.used * 4 >= self.size {
            sink.settle(&mut self.slots, &self.paths);
            let old = std::mem::replace(&mut self.slots, vec![Edge::default(); self.size * 2]);
            let (single, of_phrases) = old.split_at(self.size);
            (self.size, self.used) = (self.size * 2, 0);
            single.iter().filter(|edge| edge.key != 0).for_each(|&edge| self.place(edge));
            self.slots.extend(of_phrases);
        }
        edge.path = self.paths.0.len() as u32;
        self.paths.0.extend(path);
        self.place(edge);
    }

    /// It replaces the same edge of another epoch. The sink has settled since that was followed.
    fn place(&mut self, edge: Edge) {
        let mask = self.size - 1;
        let mut slot = Self::first_slot(edge.from, edge.key) & mask;
        let is_same = |old: &Edge| (old.key, old.from) == (edge.key, edge.from);
        while self.slots[slot].key != 0 && !is_same(&self.slots[slot]) {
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
    /// The state that it leads to. The next search need not wait for the edge to be fetched.
    to: u32,
    /// How many of the window's bytes it takes.
    length: u16,
    /// Where its last TIP ends, or 0.
    after_tip: u16,
}

/// Makes one edge of the known edges in a window, and appends that to the slots.
struct Joiner<'t, F> {
    form: F,
    slots: &'t mut Vec<Edge>,
    size: usize,
    paths: &'t mut Paths,
    from: u32,
    epoch: u32,
    is_sink_cheap: bool,
}

impl<F: Form> Reader<Joined> for Joiner<'_, F> {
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
            (Cursor { state: self.from, offset: 0, after_tip: 0 }, Lifetime::ALWAYS);
        let (mut path, mut instructions) = (Vec::new(), 0u32);
        while path.len() < LONGEST_PHRASE
            && let Some((key, length)) = self.form.key(&window[at.offset..])
            && let Some(slot) = Table::find(&self.slots[..self.size], at.state, key, self.epoch)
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
                    to: at.state,
                    length: at.offset as u16,
                    after_tip: at.after_tip as u16,
                },
                blocks,
            )
        })
    }
}
