//! A thread's stretches as one stream, which is how other tools take a trace.

use coreglass_model::event::Packets;
use coreglass_model::flow::{Block, Gap};

use crate::Code;
use crate::decoder::{Decoder, Nobody, Sink};
use crate::graph::{Graph, Node};
use crate::packet::{Address, Packet};
use crate::stretch::begin_in_mode;

/// Joins stretches. It adds the packets that a CPU would have written where they do not follow on.
#[derive(Default)]
pub struct Joiner {
    /// The number of the stretch that would follow on, and where the last one ended.
    last: Option<(u64, Option<u64>)>,
    has_gap: bool,
}

impl Joiner {
    /// Appends a stretch, whose packets are `bytes`.
    pub fn add(&mut self, stretch: &Packets, mut bytes: &[u8], out: &mut Vec<u8>) {
        self.has_gap |=
            stretch.gap.is_some() || self.last.is_some_and(|last| last.0 != stretch.sequence);
        let start = start_of(bytes);
        if let (Some((_, end)), Some(Start { ticks, bits, address, length })) = (self.last, start)
            && (self.has_gap || end != Some(address))
        {
            // The sync point comes while tracing is off, as LLDB stumbles on one that follows at once.
            turn_off(end, out);
            let sync = [Packet::Psb, Packet::Tsc(ticks), Packet::PsbEnd];
            let gap = self.has_gap.then_some(Packet::Overflow);
            let on = [Packet::Mode(bits), Packet::Enable(Address::whole(address))];
            gap.into_iter().chain(sync).chain(on).for_each(|packet| packet.write(out));
            bytes = &bytes[length..];
        }
        let next = stretch.sequence.wrapping_add(1);
        if start.is_some() {
            // Where nothing runs after tracing comes on, the next stretch turns it on instead.
            let idle = stretch.end_address.and_then(|end| last_enable(bytes, end));
            out.extend(&bytes[..idle.unwrap_or(bytes.len())]);
            let end = stretch.end_address.filter(|_| idle.is_none());
            (self.last, self.has_gap) = (Some((next, end)), false);
        } else {
            self.last = self.last.map(|(_, end)| (next, end));
        }
    }

    /// Ends the stream, so that a decoder reports all that ran and no more.
    pub fn finish(self, out: &mut Vec<u8>) {
        turn_off(self.last.and_then(|last| last.1), out);
    }
}

fn turn_off(end: Option<u64>, out: &mut Vec<u8>) {
    if let Some(address) = end {
        Packet::Fup(Address::whole(address)).write(out);
        Packet::Disable(Address::SUPPRESSED).write(out);
    }
}

/// Where the packets begin that end `bytes` by turning tracing on at `end`.
fn last_enable(bytes: &[u8], end: u64) -> Option<usize> {
    let (mut offset, mut mode, mut enable) = (0, None, None);
    while let Some((packet, length)) = Packet::read(&bytes[offset..]) {
        // The bits that a short address leaves out are those of the one before it, which is near.
        let is_at_end = |address: Address| address.expand(&mut { end }) == Some(end);
        (mode, enable) = match packet {
            Packet::Mode(_) => (Some(offset), None),
            Packet::Enable(address) if is_at_end(address) => (None, mode.or(Some(offset))),
            _ => (None, None),
        };
        offset += length;
    }
    enable
}

/// What the sync point at the start of a stretch says, and its length.
#[derive(Clone, Copy, Default)]
struct Start {
    ticks: u64,
    bits: u8,
    address: u64,
    length: usize,
}

fn start_of(bytes: &[u8]) -> Option<Start> {
    let mut start = Start { bits: 64, ..Start::default() };
    loop {
        let (packet, length) = Packet::read(&bytes[start.length..])?;
        start.length += length;
        match packet {
            Packet::Tsc(ticks) => start.ticks = ticks,
            Packet::Mode(bits) => start.bits = bits,
            Packet::Fup(address) => start.address = address.expand(&mut 0)?,
            Packet::PsbEnd => return Some(start),
            _ => {}
        }
    }
}

/// The end of a thread's stream, from a sync point, in at most `size` bytes. `newest_first` are its
/// stretches with their packets.
pub fn tail<B: AsRef<[u8]>>(
    code: &dyn Code,
    newest_first: impl Iterator<Item = (Packets, B)>,
    size: usize,
) -> Vec<u8> {
    /// What joining or cutting a stretch can add.
    const SEAM: usize = 48;
    let (mut room, mut kept) = (size.saturating_sub(SEAM), Vec::new());
    for (stretch, bytes) in newest_first {
        let bytes = bytes.as_ref();
        let Some(rest) = room.checked_sub(bytes.len() + SEAM) else {
            let part = shorten(code, &stretch, bytes, room.saturating_sub(SEAM));
            kept.push((stretch, part));
            break;
        };
        room = rest;
        kept.push((stretch, bytes.to_vec()));
    }
    let (mut joiner, mut out) = (Joiner::default(), Vec::new());
    kept.iter().rev().for_each(|(stretch, bytes)| joiner.add(stretch, bytes, &mut out));
    joiner.finish(&mut out);
    out
}

/// A new sync point, and at most the last `size` bytes of the stretch.
fn shorten(code: &dyn Code, stretch: &Packets, bytes: &[u8], size: usize) -> Vec<u8> {
    let (mut graph, mut offset, mut ticks) = (Graph::new(code), 0, stretch.start_ticks);
    let mut decoder = Decoder::new(&mut graph, stretch);
    while offset < bytes.len() {
        if let Some(node) = decoder.plain_position().filter(|_| bytes.len() - offset <= size) {
            let mut out = Vec::new();
            begin_in_mode(decoder.bits, ticks, decoder.graph.nodes[node as usize].start, &mut out);
            return [&out, &bytes[offset..]].concat();
        }
        if let Some((Packet::Tsc(now), _)) = Packet::read(&bytes[offset..]) {
            ticks = now;
        }
        offset += decoder.step(&bytes[offset..], &mut Nobody);
    }
    Vec::new()
}

/// Where a thread is at the end of a stretch, whose packets are `bytes`.
pub fn end_of(code: &dyn Code, stretch: &Packets, mut bytes: &[u8]) -> Option<u64> {
    struct Here(Option<u64>);
    impl Sink for Here {
        fn run(&mut self, blocks: &[Block], block: u32, _: bool) {
            self.0 = self.0.map(|sum| sum.wrapping_add(blocks[block as usize].code.len() as u64));
        }
        fn gap(&mut self, _: Gap) {}
        fn passed(&mut self, node: &Node, taken: bool) {
            self.0 = Some(if taken { node.target } else { node.end });
        }
    }
    let (mut graph, mut here) = (Graph::new(code), Here(None));
    let mut decoder = Decoder::new(&mut graph, stretch);
    while !bytes.is_empty() && stretch.end_address.is_none() {
        bytes = &bytes[decoder.step(bytes, &mut here)..];
        here.0 = decoder.position().map(|node| decoder.graph.nodes[node as usize].start).or(here.0);
    }
    stretch.end_address.or(here.0)
}
