//! Makes the fragment that a thread needs, and those that it will probably need next.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use coreglass_symbols::describe::Request;
use coreglass_symbols::stacks::Frame;
use foldhash::HashSet;

use super::cache::{Cache, Order};
use super::code::Code;
use super::{Need, PAGE};
use crate::Shared;
use crate::memory::{Description, Feed};
use crate::translate::{Plan, Role, Script, Source, Tier, Untranslatable, is_call, plan};
use crate::trigger::Watch;

/// Unless both sides spin, a visit to the gate costs about as much as making a few fragments.
const GUESSES: usize = 3;

/// How a thread arrives at an address.
#[derive(Clone, Copy, Default)]
pub struct Arrival {
    pub computed: bool,
    pub single: bool,
    /// The earliest epoch that any other thread is in.
    pub others_epoch: u32,
}

pub struct Translator {
    shared: Arc<Shared>,
    pub code: Code,
    pub cache: Cache,
    pub breakpoints: HashSet<u64>,
    pub watch: Watch,
    /// Code that has been translated, and whose names have not been asked for yet.
    pub unnamed: Vec<Request>,
    /// Set if accesses are simulated.
    pub feed: Option<Feed>,
    /// Threads get their answers so quickly that to guess what they need next would not pay.
    pub is_prompt: bool,
    /// The last one, for its buffers.
    plan: Plan,
}

impl Source for Translator {
    fn fetch(&mut self, address: u64, bytes: &mut [u8]) -> (usize, bool) {
        self.code.fetch(address, bytes)
    }

    fn peek(&self, address: u64, bytes: &mut [u8]) -> usize {
        self.code.peek(address, bytes)
    }

    fn signature(&self) -> u32 {
        self.shared.signature.load(Ordering::Relaxed)
    }

    fn is_barrier(&self, address: u64) -> bool {
        self.breakpoints.contains(&address) || self.watch.covers(address)
    }

    fn in_file(&self, code: u64, address: u64) -> &[u8] {
        let bytes = self.code.region(code).and_then(|region| {
            let start = address.wrapping_sub(region.bias);
            Some(region.file.as_ref()?.binary.code(start..start.saturating_add(8)))
        });
        bytes.unwrap_or_default()
    }

    fn is_mostly_taken(&self, address: u64) -> Option<bool> {
        self.cache.heat.is_mostly_taken(address)
    }
}

impl Translator {
    pub fn new(shared: Arc<Shared>, code: Code, cache: Cache, feed: Option<Feed>) -> Self {
        let (breakpoints, watch, unnamed, plan) = Default::default();
        Self { shared, code, cache, breakpoints, watch, unnamed, feed, is_prompt: false, plan }
    }

    /// The mappings in `range` may no longer be what they were.
    pub fn forget(&mut self, range: Range<u64>) {
        self.watch.entries.retain(|address| !range.contains(address));
        self.cache.retire(range.clone());
        self.code.forget(range);
    }

    /// Gets to know the region at `address`, and the next if an instruction there may reach into it.
    pub fn discover(&mut self, address: u64) -> Result<(), Need> {
        self.code.discover(address);
        if self.code.region(address).is_some_and(|region| region.range.end - address < 15) {
            self.code.discover(address.next_multiple_of(PAGE));
        }
        for region in std::mem::take(&mut self.code.found) {
            if let Some(reason) = &region.obstacle {
                self.code.forget(region.range.clone());
                return Err(Need::Leave(reason.clone()));
            }
            let Some(file) = &region.file else { continue };
            let triggers = file.triggers.iter().map(|trigger| trigger.wrapping_add(region.bias));
            self.watch.entries.extend(triggers.filter(|address| region.range.contains(address)));
        }
        Ok(())
    }

    /// The fragment at `address`, whose region must have been discovered.
    pub fn fragment(&mut self, address: u64, mut arrival: Arrival) -> Result<u32, Need> {
        self.code.look_again();
        if let Some(fragment) =
            self.cache.find(address, arrival.single).map(|id| &self.cache.fragments[id as usize])
            && let Some(last) = fragment.steps.last().filter(|_| fragment.changeable)
        {
            self.code.record(address..last.end());
            self.retire_changed();
        }
        if self.cache.is_full() {
            return Err(Need::Room);
        }
        let mut tier = if arrival.single { Tier::Single } else { Tier::Cold };
        if let Some(id) = self.cache.find(address, arrival.single) {
            let Some(had_landing) = self.cache.retire_if_hot(id) else {
                if arrival.computed {
                    self.cache.ensure_landing(address);
                }
                return Ok(id);
            };
            (tier, arrival.computed) = (Tier::Hot, arrival.computed || had_landing);
        }
        let mut likely = VecDeque::with_capacity(32);
        let id = self.translate(address, tier, arrival, &mut likely).map_err(|why| match why {
            Untranslatable::InPlace => Need::RunInPlace,
            Untranslatable::Fatal(reason) => Need::Leave(reason),
        })?;
        let mut guesses = if tier == Tier::Cold && !self.is_prompt { GUESSES } else { 0 };
        while guesses > 0
            && let Some((address, computed)) = likely.pop_front()
        {
            // What follows in changeable memory may not be code yet.
            let is_fixed = self.code.region(address).is_some_and(|region| !region.changeable);
            if is_fixed && self.cache.find(address, false).is_none() {
                let _ = self.translate(address, tier, Arrival { computed, ..arrival }, &mut likely);
                guesses -= 1;
            }
        }
        Ok(id)
    }

    /// Adds to `likely` where a thread may go afterwards, and whether by a computed branch.
    fn translate(
        &mut self,
        address: u64,
        tier: Tier,
        arrival: Arrival,
        likely: &mut VecDeque<(u64, bool)>,
    ) -> Result<u32, Untranslatable> {
        let mode = self.shared.mode;
        let done = std::mem::take(&mut self.plan);
        let planned = plan(self, address, mode, tier, done);
        if let Ok(Plan { steps, changeable: true, .. }) = &planned {
            self.code.record(address..steps.last().map_or(address, |last| last.end()));
        }
        self.retire_changed();
        let plan = planned?;
        let mut epoch = 0;
        for run in plan.steps.chunk_by(|step, next| step.end() == next.address) {
            let range = run[0].address..run[run.len() - 1].end();
            epoch =
                epoch.max(self.code.epoch_at(range.start)).max(self.code.epoch_at(range.end - 1));
            if let Some(region) = self.code.region(range.start)
                && let Some(file) = &region.file
            {
                let range =
                    range.start.wrapping_sub(region.bias)..range.end.wrapping_sub(region.bias);
                self.unnamed.push(Request::Range {
                    module: region.module,
                    binary: file.binary.clone(),
                    range,
                });
            }
        }
        let calls = plan.instructions.iter().map(|planned| &planned.instruction).rev();
        let calls = calls.filter(|call| is_call(call));
        likely.extend(calls.map(|call| (call.next_ip(), true)));
        let order = Order {
            epoch,
            guarded: epoch > arrival.others_epoch,
            with_landing: arrival.computed,
            with_loop: self.shared.is_amd && tier == Tier::Hot,
            tier,
            barred: self.is_barrier(address),
        };
        let script = self.feed.as_ref().map(|_| Script::write(&plan, |address| self.role(address)));
        let id = self.cache.add(&plan, script.as_ref(), order).ok_or(Untranslatable::InPlace)?;
        script.into_iter().for_each(|script| self.describe(id, script));
        likely.extend(self.cache.targets(id).map(|target| (target, false)));
        self.plan = plan;
        Ok(id)
    }

    fn role(&self, address: u64) -> Role {
        let region = self.code.region(address);
        let role = region.and_then(|region| {
            Some(region.file.as_ref()?.allocators.role(address.wrapping_sub(region.bias)))
        });
        role.unwrap_or_default()
    }

    fn describe(&mut self, id: u32, script: Script) {
        let fragment = &self.cache.fragments[id as usize];
        let place = |address: u64| {
            let (module, bias) =
                self.code.region(address).map_or((0, 0), |region| (region.module, region.bias));
            Frame { module, address: address.wrapping_sub(bias) }
        };
        let places = fragment.steps.iter().map(|step| place(step.address)).collect();
        let (epoch, steps) = (fragment.epoch, fragment.steps.to_vec());
        if let Some(feed) = &mut self.feed {
            feed.describe(Description { id, epoch, steps, places, script });
        }
    }

    fn retire_changed(&mut self) {
        self.code.changed.drain(..).for_each(|range| self.cache.retire(range));
    }
}
