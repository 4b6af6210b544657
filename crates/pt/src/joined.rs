//! A thread's stretches as one stream, which is how other tools take a trace.

use coreglass_model::event::Packets;

use crate::Code;
use crate::decoder::{Decoder, Nobody};
use crate::graph::Graph;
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
    pub fn add(&mut self, stretch: &Packets, bytes: &[u8], out: &mut Vec<u8>) {
        self.has_gap |=
            stretch.gap.is_some() || self.last.is_some_and(|it| it.0 != stretch.sequence);
        let start = start_of(bytes);
        if let (Some((_, end)), Some((bits, start))) = (self.last, start)
            && (self.has_gap || end != Some(start))
        {
            turn_off(end, out);
            let gap = self.has_gap.then_some(Packet::Overflow);
            let on = [Packet::Mode(bits), Packet::Enable(Address::whole(start))];
            gap.into_iter().chain(on).for_each(|packet| packet.write(out));
        }
        let next = stretch.sequence.wrapping_add(1);
        if start.is_some() {
            out.extend(bytes);
            (self.last, self.has_gap) = (Some((next, stretch.end_address)), false);
        } else {
            self.last = self.last.map(|(_, end)| (next, end));
        }
    }

    /// Ends the stream, so that a decoder reports all that ran and no more.
    pub fn finish(self, out: &mut Vec<u8>) {
        turn_off(self.last.and_then(|it| it.1), out);
    }
}

fn turn_off(end: Option<u64>, out: &mut Vec<u8>) {
    if let Some(address) = end {
        Packet::Fup(Address::whole(address)).write(out);
        Packet::Disable(Address::SUPPRESSED).write(out);
    }
}

/// The width and the address of a stretch's first instruction.
fn start_of(mut bytes: &[u8]) -> Option<(u8, u64)> {
    let mut bits = 64;
    loop {
        let (packet, length) = Packet::read(bytes)?;
        match packet {
            Packet::Mode(own) => bits = own,
            Packet::Fup(address) => return Some((bits, address.expand(&mut 0)?)),
            _ => {}
        }
        bytes = &bytes[length..];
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

/// The last address that a stream gives.
pub fn last_address(mut bytes: &[u8]) -> Option<u64> {
    let (mut last, mut found) = (0, None);
    while let Some((packet, length)) = Packet::read(bytes) {
        if let Packet::Tip(it) | Packet::Enable(it) | Packet::Fup(it) = packet {
            found = it.expand(&mut last).or(found);
        }
        bytes = &bytes[length..];
    }
    found
}
