//! Follows packets through the code.
//!
//! The decoder lags: it stands at a block that has not been reported, until a packet shows that
//! the thread went past it.

use std::collections::VecDeque;

use coreglass_model::event::Packets;
use coreglass_model::flow::{Block, Exit, Gap};

use crate::graph::{Graph, Last, Lifetime, Node};
use crate::packet::{Packet, find_sync};

/// How many calls the CPU remembers in order to compress their returns.
const RETURN_STACK: usize = 64;

/// Receives what a decoder finds.
pub trait Sink {
    /// `blocks[block]` ran. `taken` says that it took its direct branch.
    fn run(&mut self, blocks: &[Block], block: u32, taken: bool);
    fn gap(&mut self, gap: Gap);
    /// A time stamp, which belongs to something that has not been reported yet.
    fn stamp(&mut self, _ticks: u64) {}
    /// Everything before now has been reported.
    fn caught_up(&mut self) {}
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    /// Nothing is known until a sync point.
    Lost,
    Off,
    /// The next packet says where the interrupt leads.
    Interrupted,
    At(u32),
}

pub struct Decoder<'g, 'a> {
    pub graph: &'g mut Graph<'a>,
    pub last_address: u64,
    /// The epochs in which every node that was passed is the same. The caller resets it.
    pub lifetime: Lifetime,
    place: Place,
    in_sync_point: bool,
    returns: Option<VecDeque<u64>>,
}

impl<'g, 'a> Decoder<'g, 'a> {
    pub fn new(graph: &'g mut Graph<'a>, stretch: &Packets) -> Self {
        (graph.space, graph.epoch) = (stretch.space, stretch.epoch);
        Self {
            graph,
            last_address: 0,
            lifetime: Lifetime::ALWAYS,
            place: Place::Lost,
            in_sync_point: false,
            returns: stretch.compresses_returns.then(VecDeque::new),
        }
    }

    /// The node that it stands at, if that is all of its state that branches depend on.
    pub fn plain_position(&self) -> Option<u32> {
        match self.place {
            Place::At(node) if !self.in_sync_point && self.returns.is_none() => Some(node),
            _ => None,
        }
    }

    pub fn move_to(&mut self, node: u32) {
        self.place = Place::At(node);
    }

    /// Takes the first packet and gives its length, or after an error that of all that is unusable.
    #[inline]
    pub fn step(&mut self, bytes: &[u8], sink: &mut impl Sink) -> usize {
        let outcome = Packet::read(bytes)
            .ok_or(Gap::Damaged)
            .and_then(|(packet, length)| self.take(packet, sink).map(|()| length));
        outcome.unwrap_or_else(|gap| {
            sink.gap(gap);
            self.place = Place::Lost;
            find_sync(&bytes[1..]).map_or(bytes.len(), |offset| offset + 1)
        })
    }

    /// Reports what ran between the last packet and the `end` of the stretch.
    pub fn finish(mut self, end: Option<u64>, sink: &mut impl Sink) {
        if let (Place::At(node), Some(end)) = (self.place, end)
            && let Err(gap) = self.run_until(node, end, Exit::Direct, sink)
        {
            sink.gap(gap);
        }
        sink.caught_up();
    }

    #[inline]
    fn take(&mut self, packet: Packet, sink: &mut impl Sink) -> Result<(), Gap> {
        match (packet, self.place) {
            (Packet::Tnt(outcomes), Place::At(mut node)) => {
                for taken in outcomes.iter() {
                    node = self.branch(node, taken, sink)?;
                }
                self.move_to(node);
            }
            (Packet::Tip(address), Place::At(node)) => {
                let address = address.expand(&mut self.last_address).ok_or(Gap::Damaged)?;
                let (id, node) = self.run_direct(node, |_| false, sink)?;
                if node.last == Last::Branch {
                    return Err(Gap::Damaged);
                }
                self.pass(&node, false, sink);
                self.place = Place::At(self.graph.successor(id, true, address));
            }
            _ => return self.take_rare(packet, sink),
        }
        Ok(())
    }

    fn take_rare(&mut self, packet: Packet, sink: &mut impl Sink) -> Result<(), Gap> {
        match (packet, self.place) {
            (Packet::Psb, place) => {
                (self.in_sync_point, self.last_address) = (true, 0);
                self.returns.iter_mut().for_each(VecDeque::clear);
                if place == Place::Lost {
                    self.place = Place::Off;
                }
            }
            (_, Place::Lost) => return Err(Gap::Damaged),
            (Packet::PsbEnd, _) => self.in_sync_point = false,
            (Packet::Tsc(ticks), _) => sink.stamp(ticks),
            (Packet::Mode64 | Packet::Other, _) => {}
            (Packet::Overflow, _) => {
                sink.gap(Gap::Untraced);
                self.returns.iter_mut().for_each(VecDeque::clear);
                (self.place, self.in_sync_point) = (Place::Off, false);
            }
            (Packet::Fup(address), Place::At(node)) => {
                let address = address.expand(&mut self.last_address).ok_or(Gap::Damaged)?;
                if !self.in_sync_point {
                    self.run_until(node, address, Exit::Kernel, sink)?;
                    self.place = Place::Interrupted;
                }
            }
            (Packet::Fup(address) | Packet::Enable(address), Place::Off)
            | (Packet::Tip(address), Place::Interrupted) => {
                let address = address.expand(&mut self.last_address).ok_or(Gap::Damaged)?;
                self.place = Place::At(self.graph.node_at(address));
                sink.caught_up();
            }
            (Packet::Disable(address), Place::At(_) | Place::Interrupted) => {
                let address = address.expand(&mut self.last_address);
                if let Place::At(node) = self.place {
                    let leads_there =
                        |node: &Node| node.last != Last::Straight && Some(node.target) == address;
                    let (_, node) = self.run_direct(node, leads_there, sink)?;
                    self.pass(&node, leads_there(&node), sink);
                }
                self.place = Place::Off;
            }
            _ => return Err(Gap::Damaged),
        }
        Ok(())
    }

    #[inline]
    fn branch(&mut self, from: u32, taken: bool, sink: &mut impl Sink) -> Result<u32, Gap> {
        let (id, node) = self.run_direct(from, |_| false, sink)?;
        let address = match node.last {
            Last::Branch if taken => node.target,
            Last::Branch => node.end,
            Last::Return if taken => {
                self.returns.as_ref().and_then(|calls| calls.back().copied()).ok_or(Gap::Damaged)?
            }
            _ => return Err(Gap::Damaged),
        };
        self.pass(&node, taken && node.last == Last::Branch, sink);
        Ok(self.graph.successor(id, taken, address))
    }

    /// Goes through what needs no packet, and gives the first node that needs one or that `stops`.
    #[inline]
    fn run_direct(
        &mut self,
        mut id: u32,
        stops: impl Fn(&Node) -> bool,
        sink: &mut impl Sink,
    ) -> Result<(u32, Node), Gap> {
        // Brent's test: a loop with no packet in it can only come from a wrong turn.
        let (mut marked, mut steps) = (id, 0u32);
        loop {
            let node = self.graph.nodes[id as usize];
            self.lifetime = self.lifetime.within(node.lifetime);
            let (taken, address) = match node.last {
                _ if stops(&node) => return Ok((id, node)),
                Last::Straight => (false, node.end),
                Last::Jump | Last::Call => (true, node.target),
                Last::NoCode => return Err(Gap::NoCode),
                _ => return Ok((id, node)),
            };
            self.pass(&node, taken, sink);
            id = self.graph.successor(id, taken, address);
            if id == marked && !stops(&self.graph.nodes[id as usize]) {
                return Err(Gap::Damaged);
            }
            steps += 1;
            if steps.is_power_of_two() {
                marked = id;
            }
        }
    }

    fn run_until(
        &mut self,
        from: u32,
        end: u64,
        exit: Exit,
        sink: &mut impl Sink,
    ) -> Result<(), Gap> {
        let holds = |node: &Node| node.start == end || (node.start..node.end).contains(&end);
        let (_, node) = self.run_direct(from, holds, sink)?;
        if !holds(&node) {
            return Err(Gap::Damaged);
        }
        if node.start != end || exit == Exit::Kernel {
            let block = self.graph.part(&node, end, exit).ok_or(Gap::Damaged)?;
            sink.run(&self.graph.blocks, block, false);
        }
        Ok(())
    }

    #[inline]
    fn pass(&mut self, node: &Node, taken: bool, sink: &mut impl Sink) {
        if let Some(returns) = &mut self.returns {
            match node.last {
                Last::Call | Last::ComputedCall => {
                    if returns.len() == RETURN_STACK {
                        returns.pop_front();
                    }
                    returns.push_back(node.end);
                }
                Last::Return => drop(returns.pop_back()),
                _ => {}
            }
        }
        sink.run(&self.graph.blocks, node.block, taken);
    }
}
