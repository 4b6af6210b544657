//! Shows stretches to a visitor, block by block, with the time where it wants that.

use std::collections::VecDeque;

use coreglass_model::event::Packets;
use coreglass_model::flow::{Block, Exit, Gap, Moment, Stretch, Visitor};
use foldhash::HashMap;

use crate::Image;
use crate::decoder::Sink;
use crate::edges::{Edge, EdgeSink, Edges, Paths};
use crate::packet::TSC_MASK;
use crate::stretch::Unpacker;

pub struct Player<'a> {
    edges: Edges<'a>,
    unpacker: Unpacker,
    timed: bool,
    /// How many blocks the visitor knows.
    defined: usize,
    /// By thread, the rounds of a `rep` instruction that a signal has interrupted.
    unfinished: HashMap<u32, u64>,
}

impl<'a> Player<'a> {
    /// `timed` says that calls and returns have time stamps.
    pub fn new(image: &'a Image, timed: bool) -> Self {
        Self {
            edges: Edges::new(image),
            unpacker: Unpacker::default(),
            timed,
            defined: 0,
            unfinished: HashMap::default(),
        }
    }

    pub fn play(&mut self, stretch: &Packets, after_loss: bool, visitor: &mut dyn Visitor) {
        let opened = self.unpacker.open(self.edges.image, stretch);
        let unpacked = opened.unwrap_or_default();
        let mut clock = Clock::new(stretch, self.timed);
        let time_ns = [stretch.start_ns, stretch.end_ns.max(stretch.start_ns)];
        if visitor.wants_time(time_ns) {
            clock.note(stretch.start_ns);
            match stretch.moment_ns[..] {
                [] => self.edges.decode(stretch, unpacked, &mut clock),
                _ => clock.take_stored(),
            }
            clock.note(stretch.end_ns);
        }
        let mut rounds = Vec::new();
        if visitor.wants_rounds() {
            unpacked.repetitions(|repetition| {
                let made = self.unfinished.entry(stretch.thread).or_default();
                *made = made.saturating_add(repetition.rounds);
                rounds.extend(repetition.is_finished.then(|| std::mem::take(made)));
            });
        }
        visitor.stretch(Stretch {
            thread: stretch.thread,
            sequence: stretch.sequence,
            time_ns,
            moments: &clock.moments,
            rounds: &rounds,
        });
        if after_loss {
            visitor.gap(Gap::Missing);
        }
        stretch.gap.iter().for_each(|_| visitor.gap(stretch.gap()));
        if opened.is_none() {
            visitor.gap(Gap::Damaged);
        }
        let mut sink = ToVisitor { visitor, defined: &mut self.defined };
        self.edges.decode(stretch, unpacked, &mut sink);
    }
}

/// The visitor is `dyn`, so that the decoder is compiled once and not for every measure.
struct ToVisitor<'a> {
    visitor: &'a mut dyn Visitor,
    defined: &'a mut usize,
}

impl ToVisitor<'_> {
    fn define(&mut self, blocks: &[Block]) {
        blocks[*self.defined..].iter().for_each(|block| self.visitor.define(block));
        *self.defined = blocks.len();
    }
}

impl Sink for ToVisitor<'_> {
    #[inline]
    fn run(&mut self, blocks: &[Block], block: u32, _: bool) {
        self.define(blocks);
        self.visitor.run(block);
    }

    fn gap(&mut self, gap: Gap) {
        self.visitor.gap(gap);
    }
}

impl EdgeSink for ToVisitor<'_> {
    /// The note is the visitor's id of the path, plus one.
    #[inline]
    fn cross(&mut self, _: usize, edge: &mut Edge, paths: &Paths, blocks: &[Block]) {
        if edge.note == 0 {
            self.define(blocks);
            let path: Vec<_> = paths.blocks(edge).map(|(block, _)| block).collect();
            // Tokens need not stand for any packet.
            if path.is_empty() {
                return;
            }
            edge.note = self.visitor.define_path(&path) + 1;
        }
        self.visitor.run_path(edge.note - 1);
    }
}

/// Ties each time stamp to the instruction that it was taken at.
struct Clock<'a> {
    stretch: &'a Packets,
    timed: bool,
    instructions: u64,
    waiting: VecDeque<u64>,
    moments: Vec<Moment>,
}

impl<'a> Clock<'a> {
    fn new(stretch: &'a Packets, timed: bool) -> Self {
        Self { stretch, timed, instructions: 0, waiting: VecDeque::new(), moments: Vec::new() }
    }

    fn take_stored(&mut self) {
        let Packets { moment_instructions, moment_ns, .. } = self.stretch;
        let mut start_ns = self.stretch.start_ns;
        for (&instructions, &passed_ns) in moment_instructions.iter().zip(moment_ns) {
            self.instructions = self.instructions.saturating_add(instructions);
            start_ns = start_ns.saturating_add(passed_ns);
            self.note(start_ns);
        }
    }

    fn note(&mut self, time_ns: u64) {
        let earliest = self.moments.last().map_or(0, |moment| moment.time_ns);
        self.moments
            .push(Moment { instructions: self.instructions, time_ns: time_ns.max(earliest) });
    }
}

impl Sink for Clock<'_> {
    #[inline]
    fn run(&mut self, blocks: &[Block], block: u32, _: bool) {
        let block = &blocks[block as usize];
        self.instructions += u64::from(block.instructions);
        let stamped = match block.exit {
            Exit::Kernel => true,
            Exit::Call | Exit::Return => self.timed,
            Exit::Direct | Exit::Computed => false,
        };
        if stamped && let Some(time_ns) = self.waiting.pop_front() {
            self.note(time_ns);
        }
    }

    fn gap(&mut self, _: Gap) {}

    fn stamp(&mut self, ticks: u64) {
        let Packets { start_ns, end_ns, start_ticks, end_ticks, .. } = *self.stretch;
        // A stamp from just before the stretch began is negative.
        let since = ((ticks.wrapping_sub(start_ticks) << 8) as i64 >> 8).max(0) as u64;
        let whole = (end_ticks.wrapping_sub(start_ticks) & TSC_MASK).max(1);
        let length_ns = u128::from(end_ns.saturating_sub(start_ns));
        let passed_ns = length_ns * u128::from(since.min(whole)) / u128::from(whole);
        self.waiting.push_back(start_ns + passed_ns as u64);
    }

    fn caught_up(&mut self) {
        while let Some(time_ns) = self.waiting.pop_front() {
            self.note(time_ns);
        }
    }
}

impl EdgeSink for Clock<'_> {
    #[inline]
    fn cross(&mut self, _: usize, edge: &mut Edge, paths: &Paths, blocks: &[Block]) {
        if self.waiting.is_empty() {
            self.instructions += u64::from(paths.instructions(edge));
        } else {
            paths.blocks(edge).for_each(|(block, taken)| self.run(blocks, block, taken));
        }
    }
}
