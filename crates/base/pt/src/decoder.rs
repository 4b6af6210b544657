//! Follows packets through the code.
//!
//! The decoder lags: it stands at a block that has not been reported, until a packet shows that
//! the thread went past it.

use std::collections::VecDeque;

use coreglass_model::event::Packets;
use coreglass_model::flow::{Block, Exit, Gap};

use crate::graph::{Graph, Last, Lifetime, Node};
use crate::packet::{Outcomes, Packet, find_sync};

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
    /// The node that has just run leads on with tracing still on. `taken` is as for `run`.
    fn passed(&mut self, _node: &Node, _taken: bool) {}
    /// The computed branch that was just passed went here.
    fn arrived(&mut self, _address: u64) {}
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
    /// The width of the code at the next address that a packet gives.
    pub bits: u8,
    place: Place,
    in_sync_point: bool,
    returns: Option<VecDeque<u64>>,
    /// Where a CPU may hold a TIP back: the outcomes that came before it, and are of what follows.
    deferred: Option<Outcomes>,
}

impl<'g, 'a> Decoder<'g, 'a> {
    pub fn new(graph: &'g mut Graph<'a>, stretch: &Packets) -> Self {
        (graph.space, graph.epoch) = (stretch.space, stretch.epoch);
        Self {
            graph,
            last_address: 0,
            lifetime: Lifetime::ALWAYS,
            bits: 64,
            place: Place::Lost,
            in_sync_point: false,
            returns: stretch.compresses_returns.then(VecDeque::new),
            deferred: None,
        }
    }

    /// For a CPU's own packets, which the caller reads and passes on through the other methods.
    pub fn of_hardware(graph: &'g mut Graph<'a>, compresses_returns: bool) -> Self {
        let stretch = Packets { compresses_returns, ..Packets::default() };
        Self { deferred: Some(Outcomes::NONE), ..Self::new(graph, &stretch) }
    }

    /// The node that it stands at.
    pub fn position(&self) -> Option<u32> {
        if let Place::At(node) = self.place { Some(node) } else { None }
    }

    /// The same, if that is all of its state that branches depend on.
    pub fn plain_position(&self) -> Option<u32> {
        self.position().filter(|_| !self.in_sync_point && self.returns.is_none())
    }

    /// Whether outcomes wait for a TIP.
    pub fn is_deferring(&self) -> bool {
        self.deferred.is_some_and(|outcomes| outcomes != Outcomes::NONE)
    }

    /// Puts it at an address, and gives whether there is code.
    pub fn enter(&mut self, address: u64) -> bool {
        self.graph.bits = self.bits;
        let node = self.graph.node_at(address);
        self.move_to(node);
        self.graph.nodes[node as usize].last != Last::NoCode
    }

    /// Forgets where it is, and the calls that led there unless they `still_hold`.
    pub fn leave(&mut self, still_hold: bool) {
        self.place = Place::Off;
        self.deferred = self.deferred.and(Some(Outcomes::NONE));
        self.returns.iter_mut().filter(|_| !still_hold).for_each(VecDeque::clear);
    }

    pub fn move_to(&mut self, node: u32) {
        self.place = Place::At(node);
    }

    pub fn is_lost(&self) -> bool {
        self.place == Place::Lost
    }

    /// Reports a gap, after which it needs a sync point.
    pub fn lose(&mut self, gap: Gap, sink: &mut impl Sink) {
        sink.gap(gap);
        self.place = Place::Lost;
    }

    /// Takes the first packet and gives its length, or after an error that of all that is unusable.
    #[inline]
    pub fn step(&mut self, bytes: &[u8], sink: &mut impl Sink) -> usize {
        let outcome = Packet::read(bytes)
            .ok_or(Gap::Damaged)
            .and_then(|(packet, length)| self.take(packet, sink).map(|()| length));
        outcome.unwrap_or_else(|gap| {
            self.lose(gap, sink);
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
            (Packet::Tnt(outcomes), Place::At(node)) => self.branch(node, outcomes, sink),
            (Packet::Tip(address), Place::At(node)) => {
                let address = address.expand(&mut self.last_address).ok_or(Gap::Damaged)?;
                self.transfer(node, address, sink)
            }
            _ => self.take_rare(packet, sink),
        }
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
            (Packet::Mode(bits), _) => self.bits = bits,
            (Packet::Other | Packet::Written(..), _) => {}
            (Packet::Overflow, _) => {
                sink.gap(Gap::Untraced);
                self.leave(false);
                self.in_sync_point = false;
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
                self.enter(address);
                sink.caught_up();
            }
            (Packet::Disable(address), Place::At(_) | Place::Interrupted) => {
                let address = address.expand(&mut self.last_address);
                if let Place::At(node) = self.place {
                    self.run_out(node, address, |_| false, sink)?;
                }
                self.place = Place::Off;
            }
            _ => return Err(Gap::Damaged),
        }
        Ok(())
    }

    /// Follows conditional branches and compressed returns.
    #[inline]
    pub fn branch(
        &mut self,
        mut from: u32,
        mut outcomes: Outcomes,
        sink: &mut impl Sink,
    ) -> Result<(), Gap> {
        if self.is_deferring() {
            return Err(Gap::Damaged);
        }
        while let Some((taken, rest)) = outcomes.split_first() {
            let (id, node) = self.run_direct(from, |_| false, sink)?;
            let address = match (node.last, &self.returns) {
                (Last::Branch, _) if taken => node.target,
                (Last::Branch, _) => node.end,
                (Last::Return, Some(calls)) => {
                    *calls.back().filter(|_| taken).ok_or(Gap::Damaged)?
                }
                _ => {
                    *self.deferred.as_mut().ok_or(Gap::Damaged)? = outcomes;
                    from = id;
                    break;
                }
            };
            self.pass(&node, taken && node.last == Last::Branch, sink);
            if node.last == Last::Return {
                sink.arrived(address);
            }
            (from, outcomes) = (self.graph.successor(id, taken, address), rest);
        }
        self.move_to(from);
        Ok(())
    }

    /// Follows the next computed branch to `address`.
    #[inline]
    pub fn transfer(&mut self, from: u32, address: u64, sink: &mut impl Sink) -> Result<(), Gap> {
        let (id, node) = self.run_direct(from, |_| false, sink)?;
        if node.last == Last::Branch {
            return Err(Gap::Damaged);
        }
        self.pass(&node, false, sink);
        sink.arrived(address);
        self.graph.bits = self.bits;
        let next = self.graph.successor(id, true, address);
        self.move_to(next);
        match self.deferred.as_mut().map(|outcomes| std::mem::replace(outcomes, Outcomes::NONE)) {
            None | Some(Outcomes::NONE) => Ok(()),
            Some(outcomes) => self.branch(next, outcomes, sink),
        }
    }

    /// Follows the branch that turns tracing off: that to `address`, or one to where tracing
    /// `is_off`, or else the next that needs a packet. Gives its target, if it is a direct one.
    pub fn run_out(
        &mut self,
        from: u32,
        address: Option<u64>,
        is_off: impl Fn(u64) -> bool,
        sink: &mut impl Sink,
    ) -> Result<Option<u64>, Gap> {
        let leads_out = |node: &Node| match node.last {
            Last::Jump | Last::Call | Last::Branch => {
                address.map_or(is_off(node.target), |told| told == node.target)
            }
            _ => false,
        };
        let stops =
            |node: &Node| leads_out(node) || (node.last == Last::Switch && address.is_none());
        let (_, node) = self.run_direct(from, stops, sink)?;
        self.note_calls(&node);
        sink.run(&self.graph.blocks, node.block, leads_out(&node));
        Ok(leads_out(&node).then_some(node.target))
    }

    /// Whether `address` can be come to with no packet. Code that is unknown may lead anywhere.
    pub fn reaches(&mut self, from: u32, address: u64) -> bool {
        let (returns, lifetime) = (self.returns.take(), self.lifetime);
        let outcome = self.run_until(from, address, Exit::Direct, &mut Nobody);
        (self.returns, self.lifetime) = (returns, lifetime);
        outcome != Err(Gap::Damaged)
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
                Last::Straight | Last::Switch => (false, node.end),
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

    /// Reports what ran before the instruction at `end`.
    pub fn run_until(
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
        self.note_calls(node);
        sink.run(&self.graph.blocks, node.block, taken);
        sink.passed(node, taken);
    }

    #[inline]
    fn note_calls(&mut self, node: &Node) {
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
    }
}

/// A sink that drops everything.
pub struct Nobody;

impl Sink for Nobody {
    fn run(&mut self, _: &[Block], _: u32, _: bool) {}
    fn gap(&mut self, _: Gap) {}
}
