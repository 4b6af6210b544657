//! Divides a process's work into [regions](Region), at the functions that the user has named and where the
//! program makes Callgrind's or Cachegrind's client requests.
//!
//! Everything is still recorded. At each edge, what has been counted so far is written first, so that a reader
//! can tell on which side it lies.

use std::sync::atomic::Ordering;

use coreglass_model::caveat::Caveat;
use coreglass_model::event::{PartEnd, Region};
use foldhash::{HashMap, HashSet};
use iced_x86::{Decoder, DecoderOptions, FlowControl, OpKind};

use super::Space;
use super::switch::{Entered, Landing, Switch};
use crate::calls::{text_at, word};

const RUNNING_ON_VALGRIND: u64 = 0x1001;
const DUMP: u64 = 0x4354_0000;
const ZERO: u64 = DUMP + 1;
const TOGGLE: u64 = DUMP + 2;
const DUMP_WITH_LABEL: u64 = DUMP + 3;
const START: u64 = DUMP + 4;
const STOP: u64 = DUMP + 5;
const CACHEGRIND_START: u64 = 0x4347_0000;
const CACHEGRIND_STOP: u64 = CACHEGRIND_START + 1;

/// Those of one address space.
#[derive(Default)]
pub struct Regions {
    /// The starts of the named functions.
    pub entries: HashSet<u64>,
    /// Where calls of those have been made from.
    returns: HashSet<u64>,
    /// The instructions that follow loads of the stack pointer.
    landings: HashMap<u64, Landing>,
    /// The process is not instrumented.
    is_off: bool,
    part: u32,
    switches: HashMap<u32, Switch>,
    /// That of the thread that forked the process, until its own first thread has taken it.
    inherited: Option<Switch>,
}

impl Regions {
    pub fn covers(&self, address: u64) -> bool {
        !self.entries.is_empty()
            && (self.entries.contains(&address)
                || self.returns.contains(&address)
                || self.landings.contains_key(&address))
    }

    pub fn forget(&mut self, tid: u32) {
        self.switches.remove(&tid);
    }
}

impl Space {
    /// Those of a process that thread `tid` has just forked.
    pub fn regions_of_child(&self, tid: u32) -> Regions {
        let Regions { returns, landings, is_off, switches, .. } = &self.translator.regions;
        let (returns, landings, inherited) =
            (returns.clone(), landings.clone(), switches.get(&tid).cloned());
        Regions { returns, landings, is_off: *is_off, inherited, ..Regions::default() }
    }

    /// For a process that has no thread yet.
    pub fn inherit_regions(&mut self, regions: Regions) {
        self.translator.regions = regions;
    }

    /// For a thread that has just got its area.
    pub(super) fn begin_region(&mut self, tid: u32) {
        let collection = &self.shared.setup.collection;
        let inherited = self.translator.regions.inherited.take();
        if self.areas_used == 1 && self.translator.regions.switches.is_empty() {
            self.translator.regions.is_off |=
                collection.starts_uninstrumented && inherited.is_none();
            // Callgrind forgets what a process did before it ran its present program.
            if collection.is_valgrind {
                self.next_part();
            }
        }
        let mut switch = inherited.unwrap_or_default();
        switch.told = (0, true);
        self.translator.regions.switches.insert(tid, switch);
        self.tell_regions();
    }

    fn next_part(&mut self) {
        self.translator.regions.part = self.shared.parts.fetch_add(1, Ordering::Relaxed) + 1;
    }

    /// Thread `tid` is about to load its `stack` pointer, by the instruction at `address`.
    pub(super) fn note_stack_load(&mut self, tid: u32, address: u64, stack: u64) {
        let (translator, mut code) = (&mut self.translator, [0; 96]);
        translator.regions.switches.entry(tid).and_modify(|switch| switch.loaded_at = stack);
        let length = translator.code.peek(address, &mut code);
        let mut decoder = Decoder::with_ip(64, &code[..length], address, DecoderOptions::NONE);
        let (load, mut change) = (decoder.decode(), 0);
        let end = decoder.iter().map(|one| (one.flow_control(), one)).find_map(|(flow, one)| {
            if matches!(flow, FlowControl::Next | FlowControl::Return) {
                change += i64::from(one.stack_pointer_increment());
            }
            (flow != FlowControl::Next).then_some(flow)
        });
        let is_switch = match end {
            // Callgrind takes all that runs on a lower stack to have been called.
            _ if self.shared.setup.collection.is_valgrind => false,
            Some(FlowControl::Return | FlowControl::IndirectBranch) => true,
            Some(FlowControl::Call | FlowControl::IndirectCall) => false,
            _ => load.op1_kind() == OpKind::Memory,
        };
        let next = load.next_ip();
        if translator.regions.landings.insert(next, Landing { change, is_switch }).is_none() {
            translator.cache.retire(next..next + 1);
        }
    }

    /// Thread `tid` is at `address`, with this `stack` pointer.
    pub(super) fn follow_calls(&mut self, tid: u32, address: u64, stack: u64) {
        let (translator, collection) = (&mut self.translator, &self.shared.setup.collection);
        let regions = &mut translator.regions;
        let is_covered = regions.covers(address);
        let Some(switch) = regions.switches.get_mut(&tid).filter(|_| is_covered) else { return };
        let word = |at| word(&|at, bytes| translator.code.peek(at, bytes), at);
        if let Some(&landing) = regions.landings.get(&address) {
            switch.land(stack, landing, word);
        }
        // A jump back to a function's start, or to another's, is no further call.
        let is_entry = regions.entries.contains(&address);
        switch.unwind(stack.saturating_add(is_entry.into()));
        if let Some(back) = is_entry.then(|| word(stack)).flatten()
            && switch.enter(Entered { function: address, stack, back })
            && regions.returns.insert(back)
        {
            translator.cache.retire(back..back.saturating_add(1));
        }
        if switch.told.1 != (switch.is_on(collection) && !regions.is_off) {
            self.close_account(tid, address, false);
            self.tell_regions();
        }
    }

    /// Thread `tid` is at `address`, and makes the client request whose words are at `request`. Gives `None` if
    /// that is of no concern, and else any answer to it.
    pub(super) fn obey(&mut self, tid: u32, address: u64, request: u64) -> Option<Option<u64>> {
        let peek = &|at, bytes: &mut [u8]| self.translator.code.peek(at, bytes);
        let (code, thread) = (word(peek, request)?, self.areas.get(&tid)?.thread);
        let label = match code {
            RUNNING_ON_VALGRIND => {
                return self.shared.setup.collection.is_valgrind.then_some(Some(1));
            }
            DUMP_WITH_LABEL => text_at(peek, word(peek, request.wrapping_add(8))?),
            DUMP..=STOP | CACHEGRIND_START | CACHEGRIND_STOP => Vec::new(),
            _ => return None,
        };
        if !self.shared.setup.collection.is_valgrind
            && !self.shared.has_regions.swap(true, Ordering::Relaxed)
        {
            self.shared.output.write(Caveat::RegionsMarked);
        }
        self.close_account(tid, address, code == START && self.translator.regions.is_off);
        let regions = &mut self.translator.regions;
        match code {
            START | CACHEGRIND_START => regions.is_off = false,
            STOP | CACHEGRIND_STOP => regions.is_off = true,
            TOGGLE => regions.switches.get_mut(&tid)?.is_flipped ^= true,
            _ => {
                let (output, label) = (&self.shared.output, String::from_utf8_lossy(&label));
                let label = (code != ZERO).then(|| label.into());
                output.write(PartEnd {
                    thread,
                    time_ns: output.now_ns(),
                    part: regions.part,
                    label,
                });
                self.next_part();
            }
        }
        // A start shows where a region begins even if the process was instrumented already.
        if let START | CACHEGRIND_START = code {
            self.translator.regions.switches.get_mut(&tid)?.told = (u32::MAX, false);
        }
        self.tell_regions();
        Some(None)
    }

    /// Writes all that has been counted. Thread `tid`, which is at `address`, begins a stretch.
    fn close_account(&mut self, tid: u32, address: u64, empties_caches: bool) {
        let (cache, epoch) = (&self.translator.cache, self.translator.code.epoch);
        for (&other, area) in &mut self.areas {
            match other == tid && area.open_stretch().is_some() {
                true => _ = area.start_stretch(address, epoch, cache),
                false => area.flush(cache, u64::MAX),
            }
        }
        self.drain_accesses();
        if let Some(feed) = &mut self.translator.feed {
            self.areas
                .get(&tid)
                .into_iter()
                .for_each(|area| feed.note_reached(area.thread, address));
            feed.settle(empties_caches);
        }
    }

    /// Writes the regions that have begun.
    fn tell_regions(&mut self) {
        let Regions { is_off, part, switches, .. } = &mut self.translator.regions;
        for (tid, switch) in switches {
            let now = (*part, switch.is_on(&self.shared.setup.collection) && !*is_off);
            if let Some(area) =
                self.areas.get_mut(tid).filter(|_| std::mem::replace(&mut switch.told, now) != now)
            {
                let (output, (part, is_collected)) = (&self.shared.output, now);
                let (first_stretch, time_ns) = area.open_stretch().unwrap_or((0, output.now_ns()));
                output.write(Region {
                    thread: area.thread,
                    time_ns,
                    first_stretch,
                    part,
                    is_collected,
                });
            }
        }
    }
}
