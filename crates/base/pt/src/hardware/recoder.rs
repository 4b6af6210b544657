//! Writes what a decoder finds as stretches, in the form that the translator gives them.

use coreglass_model::event::Packets;
use coreglass_model::flow::{Block, Gap, Moment};

use super::{Context, Keeper};
use crate::decoder::Sink;
use crate::graph::{Last, Node};
use crate::packet::{Address, Outcomes, Packet};
use crate::stretch::begin_in_mode;

const STRETCH_TARGET: usize = 512 << 10;
const MOST_MOMENTS: usize = 1 << 17;

pub struct Recoder<K> {
    pub keeper: K,
    /// Of the open stretch, or else of the last.
    pub context: Option<Context>,
    header: Packets,
    /// It is empty while no stretch is open.
    packets: Vec<u8>,
    outcomes: Outcomes,
    /// The next instruction, unless tracing is off.
    next: Option<u64>,
    bits: u8,
    /// Within the stretch: what has run, and the last moment that was noted.
    instructions: u64,
    noted: Moment,
    /// Since that moment. Only calls and returns need the time.
    pub has_called: bool,
    pub total_instructions: u64,
    pub returns: u64,
}

impl<K: Keeper> Recoder<K> {
    pub fn new(keeper: K) -> Self {
        Self {
            keeper,
            context: None,
            header: Packets::default(),
            packets: Vec::new(),
            outcomes: Outcomes::NONE,
            next: None,
            bits: 64,
            instructions: 0,
            noted: Moment::default(),
            has_called: false,
            total_instructions: 0,
            returns: 0,
        }
    }

    pub fn write(&mut self, packet: Packet) {
        if !self.packets.is_empty() {
            Packet::Tnt(std::mem::replace(&mut self.outcomes, Outcomes::NONE))
                .write(&mut self.packets);
            packet.write(&mut self.packets);
        }
    }

    /// All that has been reported had run by then.
    pub fn note(&mut self, time_ns: u64) {
        let now =
            Moment { instructions: self.instructions, time_ns: time_ns.max(self.noted.time_ns) };
        let passed = now.since(std::mem::replace(&mut self.noted, now));
        self.header.moment_instructions.push(passed.instructions);
        self.header.moment_ns.push(passed.time_ns);
        self.has_called = false;
    }

    /// Tracing comes on. `skipped` says that the thread has run something since it went off.
    pub fn resume(
        &mut self,
        context: Context,
        bits: u8,
        address: u64,
        time_ns: u64,
        skipped: bool,
    ) {
        let has_gap = skipped && self.context.is_some_and(|last| last.thread == context.thread);
        let is_same = self.context == Some(context);
        let mut packets = vec![Packet::Tsc(time_ns), Packet::Enable(Address::whole(address))];
        if is_same && bits == self.bits && !self.packets.is_empty() && !self.is_full() {
            self.note(time_ns);
        } else {
            self.close(self.noted.time_ns);
            (self.context, self.bits) = (Some(context), bits);
            self.open(address, time_ns);
            packets.retain(|_| has_gap);
        }
        self.next = Some(address);
        let gap = has_gap.then_some(Packet::Overflow);
        gap.into_iter().chain(packets).for_each(|packet| self.write(packet));
    }

    /// Tracing goes off: before the instruction at `interrupted`, or by a branch to `target`.
    pub fn pause(&mut self, interrupted: Option<u64>, target: Option<u64>, time_ns: u64) {
        self.note(time_ns);
        self.write(Packet::Tsc(self.noted.time_ns));
        interrupted
            .into_iter()
            .for_each(|address| self.write(Packet::Fup(Address::whole(address))));
        self.write(Packet::Disable(target.map_or(Address::SUPPRESSED, Address::whole)));
        self.next = None;
    }

    /// What was just reported ends before the instruction at `address`.
    pub fn reach(&mut self, address: u64) {
        self.next = Some(address);
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.packets.len() >= STRETCH_TARGET || self.header.moment_ns.len() >= MOST_MOMENTS
    }

    /// Goes on in a new stretch, whose code has so many `bits`.
    pub fn cut(&mut self, bits: u8, time_ns: u64) {
        if let Some(address) = self.next {
            self.close(time_ns);
            (self.bits, self.next) = (bits, Some(address));
            self.open(address, self.noted.time_ns);
        }
    }

    fn header_at(&self, time_ns: u64) -> Packets {
        let Context { thread, space, epoch, .. } = self.context.unwrap_or_default();
        let (start_ns, end_ns, start_ticks, end_ticks) = (time_ns, time_ns, time_ns, time_ns);
        Packets {
            thread,
            space,
            epoch,
            start_ns,
            end_ns,
            start_ticks,
            end_ticks,
            ..Packets::default()
        }
    }

    fn open(&mut self, address: u64, time_ns: u64) {
        (self.header, self.noted) = (self.header_at(time_ns), Moment { instructions: 0, time_ns });
        begin_in_mode(self.bits, time_ns, address, &mut self.packets);
    }

    pub fn close(&mut self, time_ns: u64) {
        if !self.packets.is_empty() {
            self.note(if self.next.is_some() { time_ns } else { 0 });
            self.write(Packet::Tnt(Outcomes::NONE));
            let (end_ns, header) = (self.noted.time_ns, std::mem::take(&mut self.header));
            self.keeper.keep(
                Packets { end_ns, end_ticks: end_ns, end_address: self.next, ..header },
                &self.packets,
            );
            self.packets.clear();
        }
        self.total_instructions += std::mem::take(&mut self.instructions);
        self.next = None;
    }

    /// A gap is a stretch of its own, with no packets.
    pub fn mark(&mut self, gap: Gap, time_ns: u64) {
        self.close(time_ns);
        let header = self.header_at(time_ns.max(self.noted.time_ns));
        self.keeper.keep(Packets { gap: Some(gap.into()), ..header }, &[]);
    }
}

impl<K: Keeper> Sink for Recoder<K> {
    #[inline]
    fn run(&mut self, blocks: &[Block], block: u32, _: bool) {
        self.instructions += u64::from(blocks[block as usize].instructions);
    }

    /// The follower hears of gaps as errors.
    fn gap(&mut self, _: Gap) {}

    #[inline]
    fn passed(&mut self, node: &Node, taken: bool) {
        self.next = Some(if taken { node.target } else { node.end });
        self.has_called |= matches!(node.last, Last::Call | Last::ComputedCall | Last::Return);
        self.returns += u64::from(node.last == Last::Return);
        if node.last == Last::Branch {
            self.outcomes = self.outcomes.then(taken);
            if self.outcomes.count() == 6 {
                self.write(Packet::Tnt(Outcomes::NONE));
            }
        }
    }

    #[inline]
    fn arrived(&mut self, address: u64) {
        self.next = Some(address);
        self.write(Packet::Tip(Address::whole(address)));
    }
}
