//! Divides a process's work into [regions](Region), at the functions that the user has named and where the
//! program makes Callgrind's or Cachegrind's client requests.
//!
//! Everything is still recorded. At each edge, what has been counted so far is written first, so that a reader
//! can tell on which side it lies.

use std::sync::atomic::Ordering;

use coreglass_model::caveat::Caveat;
use coreglass_model::event::{PartEnd, Region};
use foldhash::{HashMap, HashSet};

use super::Space;
use crate::calls::{text_at, word};
use crate::setup::Collection;

const RUNNING_ON_VALGRIND: u64 = 0x1001;
const DUMP: u64 = 0x4354_0000;
const ZERO: u64 = DUMP + 1;
const TOGGLE: u64 = DUMP + 2;
const DUMP_WITH_LABEL: u64 = DUMP + 3;
const START: u64 = DUMP + 4;
const STOP: u64 = DUMP + 5;
const CACHEGRIND_START: u64 = 0x4347_0000;
const CACHEGRIND_STOP: u64 = CACHEGRIND_START + 1;

#[derive(Default)]
struct Switch {
    /// It has been flipped an odd number of times.
    is_flipped: bool,
    /// For the outermost call of each named function that has not returned, the function and the stack pointer
    /// on entry.
    calls: Vec<(u64, u64)>,
    /// The last part and state that the recording has been told of.
    told: (u32, bool),
}

/// Those of one address space.
#[derive(Default)]
pub struct Regions {
    /// The starts of the named functions.
    pub entries: HashSet<u64>,
    /// Where calls of those have been made from.
    returns: HashSet<u64>,
    /// The process is not instrumented.
    is_off: bool,
    part: u32,
    switches: HashMap<u32, Switch>,
}

impl Regions {
    pub fn covers(&self, address: u64) -> bool {
        !self.entries.is_empty()
            && (self.entries.contains(&address) || self.returns.contains(&address))
    }

    pub fn forget(&mut self, tid: u32) {
        self.switches.remove(&tid);
    }
}

impl Switch {
    fn is_on(&self, collection: &Collection) -> bool {
        let is_within = match collection.is_valgrind {
            true => self.calls.len() % 2 == 1,
            false => !self.calls.is_empty(),
        };
        !collection.starts_off ^ self.is_flipped ^ is_within
    }
}

impl Space {
    /// For a thread that has just got its area.
    pub(super) fn begin_region(&mut self, tid: u32) {
        let collection = &self.shared.setup.collection;
        if self.areas_used == 1 && self.translator.regions.switches.is_empty() {
            self.translator.regions.is_off = collection.starts_uninstrumented;
            // Callgrind forgets what a process did before it ran its present program.
            if collection.is_valgrind {
                self.next_part();
            }
        }
        self.translator
            .regions
            .switches
            .insert(tid, Switch { told: (0, true), ..Switch::default() });
        self.tell_regions();
    }

    fn next_part(&mut self) {
        self.translator.regions.part = self.shared.parts.fetch_add(1, Ordering::Relaxed) + 1;
    }

    /// Thread `tid` is at `address`, with this `stack` pointer.
    pub(super) fn follow_calls(&mut self, tid: u32, address: u64, stack: u64) {
        let (translator, collection) = (&mut self.translator, &self.shared.setup.collection);
        let regions = &mut translator.regions;
        let is_covered = regions.covers(address);
        let Some(switch) = regions.switches.get_mut(&tid).filter(|_| is_covered) else { return };
        // A jump back to a function's start, or to another's, is no further call.
        let is_entry = regions.entries.contains(&address);
        switch.calls.retain(|&(_, entered)| entered > stack || entered == stack && !is_entry);
        let is_outermost =
            is_entry && switch.calls.iter().all(|&(function, _)| function != address);
        if is_outermost
            && let Some(back) = word(&|at, bytes| translator.code.peek(at, bytes), stack)
        {
            switch.calls.push((address, stack));
            if regions.returns.insert(back) {
                translator.cache.retire(back..back.saturating_add(1));
            }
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
        self.translator.feed.iter_mut().for_each(|feed| feed.settle(empties_caches));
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
