//! Reads a CPU's packets for what they say of flow: it keeps the time, expands addresses, and
//! tells the FUP of an interrupt from those that only say where something was.

use super::Setting;
use super::clock::Clock;
use super::errata::Errata;
use crate::packet::{Outcomes, Packet};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Item {
    Outcomes(Outcomes),
    /// Of a computed branch, or of the interrupt just before.
    Target(Option<u64>),
    Enable(Option<u64>),
    Disable(Option<u64>),
    /// Before the instruction at the address, and whether by aborting a transaction.
    Interrupt(u64, bool),
    /// Tracing is on, and the thread is here.
    Place(u64),
    /// The same, at a sync point, or else that tracing is off.
    Sync(Option<u64>),
    Mode(u8),
    Written(Packet),
    Overflow,
}

/// What the next FUP is for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Next {
    Interrupt,
    Abort,
    Place,
    /// With the address that it has given so far.
    Sync(Option<u64>),
}

pub struct Reader {
    pub clock: Clock,
    pub errata: Errata,
    last_address: u64,
    next: Next,
    /// The size of an item, within a block of them.
    item_size: Option<u8>,
}

impl Reader {
    pub fn new(setting: &Setting) -> Self {
        Self {
            clock: Clock::new(setting.processor, setting.recent_ticks),
            errata: Errata::of(&setting.processor),
            last_address: 0,
            next: Next::Interrupt,
            item_size: None,
        }
    }

    /// The first packet's length, and what it means for flow. `None` if it is no packet.
    #[inline]
    pub fn read(&mut self, bytes: &[u8]) -> Option<(usize, Option<Item>)> {
        let (packet, length) = match (self.item_size, bytes) {
            (Some(size), [first, ..]) if first & 7 == 4 => (Packet::Other, 1 + usize::from(size)),
            (_, [first, 2, 0xf3, ..]) if first & 7 == 7 && self.errata.skd007 => (Packet::Other, 1),
            _ => Packet::read(bytes)?,
        };
        let length = length + usize::from(self.errata.skz84 && packet == Packet::Tma(None));
        (length <= bytes.len()).then(|| (length, self.take(packet)))
    }

    #[inline]
    fn take(&mut self, packet: Packet) -> Option<Item> {
        let last = &mut self.last_address;
        let item = match packet {
            Packet::Tnt(outcomes) => Item::Outcomes(outcomes),
            Packet::Tip(address) => Item::Target(address.expand(last)),
            Packet::Enable(address) => Item::Enable(address.expand(last)),
            Packet::Disable(address) => Item::Disable(address.expand(last)),
            Packet::Cyc(cycles) => {
                self.clock.count(cycles);
                return None;
            }
            Packet::Other => return None,
            _ => return self.take_rare(packet),
        };
        (self.next, self.item_size) = (Next::Interrupt, None);
        Some(item)
    }

    fn take_rare(&mut self, packet: Packet) -> Option<Item> {
        match packet {
            Packet::Tsc(ticks) => self.clock.read(ticks, matches!(self.next, Next::Sync(_))),
            Packet::Tma(Some((crystal, ticks))) => self.clock.align(crystal, ticks),
            Packet::Mtc(count) => self.clock.tick(count),
            Packet::Cbr(ratio) => self.clock.set_core_ratio(ratio),
            Packet::Psb => {
                (self.last_address, self.next, self.item_size) = (0, Next::Sync(None), None);
                if self.errata.skl168 {
                    self.clock.distrust_cycles();
                }
            }
            Packet::PsbEnd => {
                let Next::Sync(address) = std::mem::replace(&mut self.next, Next::Interrupt) else {
                    return None;
                };
                return Some(Item::Sync(address));
            }
            Packet::Overflow => {
                (self.next, self.item_size) = (Next::Place, None);
                self.clock.distrust_cycles();
                return Some(Item::Overflow);
            }
            Packet::Fup(address) => {
                let address = address.expand(&mut self.last_address);
                match std::mem::replace(&mut self.next, Next::Interrupt) {
                    Next::Sync(_) => self.next = Next::Sync(address),
                    Next::Place => return address.map(Item::Place),
                    next => return Some(Item::Interrupt(address?, next == Next::Abort)),
                }
            }
            Packet::Mode(bits) => {
                self.expect(Next::Place);
                return Some(Item::Mode(bits));
            }
            Packet::Transaction(aborts) => {
                self.expect(if aborts { Next::Abort } else { Next::Place })
            }
            Packet::Written(.., is_placed) => {
                self.expect(if is_placed { Next::Place } else { self.next });
                return Some(Item::Written(packet));
            }
            Packet::Block(size) => self.item_size = Some(size),
            Packet::BlockEnd(is_placed) => {
                self.item_size = None;
                self.expect(if is_placed { Next::Place } else { self.next });
            }
            Packet::Placed => self.expect(Next::Place),
            _ => {}
        }
        None
    }

    fn expect(&mut self, next: Next) {
        if !matches!(self.next, Next::Sync(_)) {
            self.next = next;
        }
    }
}
