//! Follows one buffer through the code, and finds its way back after each gap.

use coreglass_model::flow::{Exit, Gap};

use super::reader::{Item, Reader};
use super::recoder::Recoder;
use super::{Keeper, Setting};
use crate::Code;
use crate::decoder::Decoder;
use crate::graph::Graph;
use crate::packet::find_sync;

/// More than any packet takes.
const LOOKAHEAD: usize = 32;
const VM_ENTRIES: [&[u8]; 2] = [b"\x0f\x01\xc2", b"\x0f\x01\xc3"];

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// Where packets start is unknown until a sync point.
    Unsynced,
    /// Tracing is off, or is on in code that is not followed.
    Away,
    /// It has been put at an address that only a status packet gave, which errata make doubtful.
    Tentative,
    Following,
    /// Before the instruction at this address, by something that the next packet tells.
    Interrupted(u64),
}

/// What following a buffer came to.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    /// Those that were kept.
    pub instructions: u64,
    /// The packets had times.
    pub has_time: bool,
    /// They counted cycles too, or else gave a time for nearly every return.
    pub is_timed: bool,
    /// How often the kernel's code was come to, and left out.
    pub kernel_entries: u64,
}

/// Takes the bytes of one buffer, in order.
pub struct Follower<'g, 'a, K> {
    reader: Reader,
    decoder: Decoder<'g, 'a>,
    recoder: Recoder<K>,
    state: State,
    keeps_kernel: bool,
    /// A gap from before it was known whose flow this is.
    early_gap: Option<Gap>,
    /// The last thing written is a gap, which lasts for as long as no code is known.
    is_in_gap: bool,
    /// Tracing went off at an address filter.
    has_skipped: bool,
    /// An address that the thread is known to have come to, past the decoder's place.
    reached: Option<u64>,
    noted_ticks: Option<u64>,
    times_noted: u64,
    kernel_entries: u64,
}

/// Lets `feed` give a buffer to a follower, and ends it.
pub fn follow<K: Keeper>(
    code: &dyn Code,
    setting: &Setting,
    keeper: K,
    feed: impl FnOnce(&mut Follower<K>),
) -> (K, Totals) {
    let mut graph = Graph::new(code);
    let mut follower = Follower {
        reader: Reader::new(setting),
        decoder: Decoder::of_hardware(&mut graph, setting.compresses_returns),
        recoder: Recoder::new(keeper),
        state: State::Unsynced,
        keeps_kernel: setting.keeps_kernel,
        early_gap: None,
        is_in_gap: false,
        has_skipped: false,
        reached: None,
        noted_ticks: None,
        times_noted: 0,
        kernel_entries: 0,
    };
    feed(&mut follower);
    follower.finish()
}

impl<K: Keeper> Follower<'_, '_, K> {
    /// Gives how many bytes it used, which is all if `is_last`. The rest must be given again.
    pub fn feed(&mut self, bytes: &[u8], is_last: bool) -> usize {
        let (mut offset, end) =
            (0, bytes.len().saturating_sub(if is_last { 0 } else { LOOKAHEAD }));
        while offset < end {
            if self.state == State::Unsynced {
                let sync = find_sync(&bytes[offset..]).map_or(end, |found| end.min(offset + found));
                if bytes[offset..sync].iter().any(|&byte| byte != 0) && !self.is_in_gap {
                    self.lose(Gap::Missing);
                }
                (offset, self.state) =
                    (sync, if sync < end { State::Away } else { State::Unsynced });
                continue;
            }
            let Some((length, item)) = self.reader.read(&bytes[offset..]) else {
                self.skip(Gap::Damaged);
                offset += 1;
                continue;
            };
            offset += length;
            if let Some(Err(gap)) = item.map(|item| self.take(item)) {
                self.lose(gap);
                // The packet that showed the gap may also show the way out of it.
                item.into_iter().for_each(|item| self.take_while_away(item));
            }
        }
        offset
    }

    /// What is given next does not follow on from what was given last.
    pub fn skip(&mut self, gap: Gap) {
        self.lose(gap);
        self.state = State::Unsynced;
    }

    fn finish(mut self) -> (K, Totals) {
        self.catch_up();
        self.recoder.close(self.time_ns());
        self.recoder.context =
            self.recoder.context.or_else(|| self.recoder.keeper.context(None, 0));
        if let Some(gap) = self.early_gap.filter(|_| self.recoder.context.is_some()) {
            self.recoder.mark(gap, 0);
        }
        let (clock, kernel_entries) = (&self.reader.clock, self.kernel_entries);
        let is_timed = clock.is_fine || self.times_noted > self.recoder.returns / 4 * 3;
        let (instructions, has_time) = (self.recoder.total_instructions, clock.ticks().is_some());
        (self.recoder.keeper, Totals { instructions, has_time, is_timed, kernel_entries })
    }

    fn time_ns(&self) -> u64 {
        self.reader.clock.ticks().map_or(0, |ticks| self.recoder.keeper.time_ns(ticks))
    }

    /// Reports all that is known to have run, as no more packets will say how it went on.
    fn catch_up(&mut self) {
        match (self.state, self.decoder.position().zip(self.reached.take())) {
            (State::Interrupted(address), _) => {
                self.recoder.pause(Some(address), None, self.time_ns())
            }
            (State::Following | State::Tentative, Some((node, address)))
                if self
                    .decoder
                    .run_until(node, address, Exit::Direct, &mut self.recoder)
                    .is_ok() =>
            {
                self.recoder.reach(address)
            }
            _ => {}
        }
    }

    fn lose(&mut self, gap: Gap) {
        self.catch_up();
        match self.recoder.context {
            Some(_) => self.recoder.mark(gap, self.time_ns()),
            None => self.early_gap = self.early_gap.or(Some(gap)),
        }
        self.decoder.leave(false);
        (self.state, self.is_in_gap, self.has_skipped) = (State::Away, true, false);
    }

    fn is_left_out(&self, address: u64) -> bool {
        address >> 63 == 1 && !self.keeps_kernel
    }

    #[inline]
    fn take(&mut self, item: Item) -> Result<(), Gap> {
        let (State::Following | State::Tentative, Some(node)) =
            (self.state, self.decoder.position())
        else {
            return self.take_between(item);
        };
        let (bits, reached) = (self.decoder.graph.bits, self.reached.take());
        match item {
            Item::Outcomes(outcomes) => self.decoder.branch(node, outcomes, &mut self.recoder)?,
            Item::Target(Some(address)) if !self.is_left_out(address) => {
                self.decoder.transfer(node, address, &mut self.recoder)?;
            }
            Item::Mode(_) | Item::Written(_) | Item::Overflow => {
                self.reached = reached;
                return self.take_rare(node, item);
            }
            _ => return self.take_rare(node, item),
        }
        self.state = State::Following;
        if self.recoder.has_called && self.reader.clock.ticks() != self.noted_ticks {
            self.noted_ticks = self.reader.clock.ticks();
            self.times_noted += 1;
            self.recoder.note(self.time_ns());
        }
        if bits != self.decoder.graph.bits || self.recoder.is_full() {
            self.recoder.cut(self.decoder.graph.bits, self.time_ns());
        }
        Ok(())
    }

    fn take_rare(&mut self, node: u32, item: Item) -> Result<(), Gap> {
        let errata = self.reader.errata;
        match item {
            Item::Mode(bits) => self.decoder.bits = bits,
            Item::Written(packet) => self.recoder.write(packet),
            Item::Overflow => self.lose(Gap::Overflow),
            Item::Place(address) => {
                self.reached = self.decoder.reaches(node, address).then_some(address)
            }
            Item::Enable(_) | Item::Sync(None)
                if self.state == State::Tentative && (errata.bdm70 || errata.apl12) =>
            {
                self.recoder.close(0);
                self.go_away();
                self.take_while_away(item);
            }
            _ if self.decoder.is_deferring() => return Err(Gap::Damaged),
            Item::Sync(Some(address)) if self.decoder.reaches(node, address) => {
                self.reached = Some(address)
            }
            Item::Sync(_) | Item::Enable(_) => return Err(Gap::Missing),
            Item::Interrupt(address, aborts) => {
                let is_misled = aborts && errata.bdm64 && !self.decoder.reaches(node, address);
                let address =
                    if is_misled { self.decoder.graph.nodes[node as usize].start } else { address };
                self.decoder.run_until(node, address, Exit::Kernel, &mut self.recoder)?;
                self.state = State::Interrupted(address);
            }
            Item::Disable(address) => self.run_out(node, address)?,
            _ => {
                self.kernel_entries += 1;
                self.run_out(node, None)?;
            }
        }
        Ok(())
    }

    fn run_out(&mut self, node: u32, address: Option<u64>) -> Result<(), Gap> {
        let has_no_target = self.reader.errata.skl014 && address.is_none();
        let filters = if has_no_target {
            self.recoder.keeper.filters(self.decoder.graph.space)
        } else {
            Vec::new()
        };
        let is_off =
            |target| !filters.is_empty() && !filters.iter().any(|range| range.contains(&target));
        let target = self.decoder.run_out(node, address, is_off, &mut self.recoder)?.or(address);
        self.recoder.pause(None, target, self.time_ns());
        self.has_skipped = target.is_some_and(|target| target >> 63 == 0);
        self.go_away();
        Ok(())
    }

    fn go_away(&mut self) {
        self.decoder.leave(true);
        self.state = State::Away;
    }

    fn take_between(&mut self, item: Item) -> Result<(), Gap> {
        if let State::Interrupted(address) = self.state {
            match item {
                Item::Mode(_) | Item::Place(_) | Item::Overflow => {}
                Item::Target(_) | Item::Disable(_) => {
                    self.kernel_entries +=
                        u64::from(matches!(item, Item::Target(Some(it)) if self.is_left_out(it)));
                    self.recoder.pause(Some(address), None, self.time_ns());
                    self.go_away();
                    if matches!(item, Item::Disable(_)) && self.reader.errata.skd022 {
                        return self.enter_guest_at(address);
                    }
                }
                _ => return Err(Gap::Damaged),
            }
        }
        self.take_while_away(item);
        Ok(())
    }

    /// If the instruction that seemed interrupted enters a virtual machine, it did run.
    fn enter_guest_at(&mut self, address: u64) -> Result<(), Gap> {
        let node = self.decoder.graph.node_at(address);
        let graph = &self.decoder.graph;
        if VM_ENTRIES.contains(&&*graph.blocks[graph.nodes[node as usize].block as usize].code) {
            self.resume(address, State::Following);
            self.run_out(node, None)?;
        }
        Ok(())
    }

    fn take_while_away(&mut self, item: Item) {
        match item {
            Item::Mode(bits) => self.decoder.bits = bits,
            Item::Overflow => self.lose(Gap::Overflow),
            _ if self.state != State::Away => {}
            Item::Target(Some(address)) | Item::Enable(Some(address)) => {
                self.resume(address, State::Following)
            }
            Item::Place(address) | Item::Sync(Some(address)) => {
                self.resume(address, State::Tentative)
            }
            _ => {}
        }
    }

    fn resume(&mut self, address: u64, state: State) {
        if self.is_left_out(address) {
            return;
        }
        let time_ns = self.time_ns();
        let Some(context) = self.recoder.keeper.context(self.reader.clock.ticks(), address) else {
            return self.decoder.leave(false);
        };
        if let Some(gap) = self.early_gap.take() {
            self.recoder.context = Some(context);
            self.recoder.mark(gap, time_ns);
        }
        if self.decoder.graph.is_full() {
            self.decoder.graph.clear();
        }
        (self.decoder.graph.space, self.decoder.graph.epoch) = (context.space, context.epoch);
        if self.decoder.enter(address) || !self.is_in_gap {
            let skipped = std::mem::take(&mut self.has_skipped);
            self.recoder.resume(context, self.decoder.bits, address, time_ns, skipped);
            (self.state, self.is_in_gap) = (state, false);
        } else {
            self.decoder.leave(false);
        }
    }
}
