//! Makes the fragment that a thread needs.

mod foresight;
mod reuse;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use coreglass_model::order::Order as _;
use coreglass_symbols::describe::Request;
use coreglass_symbols::stacks::Frame;
use foldhash::{HashMap, HashSet};
use foresight::Foresight;

use super::cache::{Cache, Order};
use super::code::Code;
use super::questions::MOST_IDLE_REQUESTS;
use super::regions::Regions;
use super::{Need, PAGE};
use crate::Shared;
use crate::memory::{Description, Feed};
use crate::translate::{
    Mode, Plan, Question, Role, Script, Source, Step, Tier, Untranslatable, is_return, plan,
};
use crate::trigger::Watch;

/// How a thread arrives at an address.
#[derive(Clone, Copy, Default)]
pub struct Arrival {
    pub computed: bool,
    pub single: bool,
    /// No thread is there yet.
    pub is_guess: bool,
    /// The earliest epoch that any other thread is in.
    pub others_epoch: u32,
}

pub struct Translator {
    shared: Arc<Shared>,
    pub code: Code,
    pub cache: Cache,
    pub breakpoints: HashSet<u64>,
    pub watch: Watch,
    pub regions: Regions,
    /// By address, how many client requests in a row have been of no concern.
    pub idle_requests: HashMap<u64, u32>,
    /// The fragments whose names have not been asked for.
    unnamed: Vec<u32>,
    foresight: Foresight,
    /// Set if accesses are simulated.
    pub feed: Option<Feed>,
    /// The server has a CPU to itself, so that threads get their answers quickly and run while it works.
    pub is_prompt: bool,
    /// How many fragments have been copied from other address spaces.
    pub reused: usize,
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
        self.breakpoints.contains(&address)
            || self.watch.covers(address)
            || self.regions.covers(address)
    }

    fn begins_function(&self, address: u64) -> Option<bool> {
        self.shared.setup.simulates_calls.then(|| {
            let file = self.code.region(address).and_then(|region| {
                Some((&region.file.as_ref()?.binary, address.wrapping_sub(region.bias)))
            });
            file.is_some_and(|(binary, address)| match binary.symbol(address) {
                Some(symbol) => symbol.start == address && binary.piece(address).is_none(),
                None => binary.function_bounds(address).is_some_and(|range| range.start == address),
            })
        })
    }

    fn answers(&self, question: Question, address: u64) -> bool {
        match question {
            Question::Cpuid | Question::Xgetbv => self.shared.setup.cpu.is_some(),
            Question::StackLoad => !self.shared.setup.collection.functions.is_empty(),
            _ if self.shared.output.is_in_memory() => false,
            Question::Request => {
                self.idle_requests.get(&address).is_none_or(|&idle| idle < MOST_IDLE_REQUESTS)
            }
        }
    }

    fn in_file(&self, code: u64, address: u64) -> &[u8] {
        let bytes = self.code.region(code).and_then(|region| {
            let start = address.wrapping_sub(region.bias);
            Some(region.file.as_ref()?.binary.code(start..start.saturating_add(8)))
        });
        bytes.unwrap_or_default()
    }

    fn is_mostly_taken(&self, path: &[Step], address: u64) -> Option<bool> {
        self.cache.is_mostly_taken(path, address)
    }

    fn usual_target(&self, path: &[Step]) -> Option<u64> {
        self.cache.usual_target(path)
    }
}

impl Translator {
    pub fn new(shared: Arc<Shared>, code: Code, cache: Cache, feed: Option<Feed>) -> Self {
        let (breakpoints, watch, regions, idle_requests, unnamed, foresight, plan) =
            Default::default();
        Self {
            shared,
            code,
            cache,
            breakpoints,
            watch,
            regions,
            idle_requests,
            unnamed,
            foresight,
            feed,
            is_prompt: false,
            reused: 0,
            plan,
        }
    }

    /// The names for the old one must have been asked for.
    pub fn replace_cache(&mut self, cache: Cache) {
        (self.cache, self.unnamed, self.foresight) = (cache, Vec::new(), Foresight::default());
    }

    /// For all new code that may have run, or that a thread may still run `within` a range. A name can cost a tenth of a
    /// second, if it is the first that needs debug information.
    pub fn ask_for_names(&mut self, within: Range<u64>) {
        let steps = |id: u32| self.cache.steps(id);
        let new = self.unnamed.extract_if(.., |&mut id| {
            !self.cache.is_unused(id) || within.contains(&steps(id)[0].address)
        });
        let runs = new.flat_map(|id| steps(id).chunk_by(|step, next| step.end() == next.address));
        let mut runs = Vec::from_iter(runs.map(|run| (run[0].address, run[run.len() - 1].end())));
        runs.order();
        runs.dedup_by(|(start, end), (_, joined)| {
            // The next page may be another file's.
            let joins = *start <= *joined && *start % PAGE != 0;
            *joined = if joins { *end.max(joined) } else { *joined };
            joins
        });
        let request = |(start, end): (u64, u64)| {
            let region = self.code.region(start)?;
            let range = start.wrapping_sub(region.bias)..end.wrapping_sub(region.bias);
            Some(Request::Range {
                module: region.module,
                binary: region.file.as_ref()?.binary.clone(),
                range,
            })
        };
        self.shared.output.recording.describe(runs.into_iter().filter_map(request).collect());
    }

    /// The memory in a range may no longer be what it was.
    pub fn forget(&mut self, Range { start, end }: Range<u64>) {
        // Code is read a page at a time, and would be read from a part that is still known without our knowing the rest.
        let range = start / PAGE * PAGE..end.checked_next_multiple_of(PAGE).unwrap_or(u64::MAX);
        if !self.code.overlaps(&range) {
            return;
        }
        self.ask_for_names(range.clone());
        self.watch.entries.retain(|address| !range.contains(address));
        self.regions.entries.retain(|address| !range.contains(address));
        self.cache.retire(range.clone());
        self.code.forget(range);
    }

    /// Gets to know the region at `address`, and the next if an instruction there may reach into it.
    pub fn discover(&mut self, address: u64) -> Result<(), Need> {
        self.code.discover(address);
        if PAGE - address % PAGE < 15 && self.code.region(address).is_some() {
            self.code.discover((address + 1).next_multiple_of(PAGE));
        }
        for region in std::mem::take(&mut self.code.found) {
            if let Some(reason) = &region.obstacle {
                self.code.forget(region.range.clone());
                return Err(Need::Leave(reason.clone()));
            }
            let Some(file) = &region.file else { continue };
            for (own, all) in [
                (&file.triggers, &mut self.watch.entries),
                (&file.collected, &mut self.regions.entries),
            ] {
                let loaded = own.iter().map(|address| address.wrapping_add(region.bias));
                all.extend(loaded.filter(|address| region.range.contains(address)));
            }
        }
        Ok(())
    }

    /// The fragment at `address`, whose region must have been discovered.
    pub fn fragment(&mut self, address: u64, mut arrival: Arrival) -> Result<u32, Need> {
        self.code.look_again();
        if let Some(id) = self.cache.find(address, arrival.single)
            && self.cache.fragments[id as usize].changeable
            && let Some(last) = self.cache.steps(id).last()
        {
            self.code.record(address..last.end());
            self.retire_changed();
        }
        if self.cache.is_full() {
            return Err(Need::Room);
        }
        let mut tier = if arrival.single { Tier::Single } else { Tier::Cold };
        if let Some(id) = self.cache.find(address, arrival.single) {
            let Some((next, had_landing)) = self.cache.retire_if_hot(id) else {
                if arrival.computed {
                    self.cache.ensure_landing(address);
                }
                return Ok(id);
            };
            (tier, arrival.computed) = (next, arrival.computed || had_landing);
        }
        let id = self.translate(address, tier, arrival).map_err(|why| match why {
            Untranslatable::InPlace => Need::RunInPlace,
            Untranslatable::Fatal(reason) => Need::Leave(reason),
        })?;
        if tier == Tier::Cold {
            self.foresee(id, arrival.others_epoch);
        }
        Ok(id)
    }

    fn translate(
        &mut self,
        address: u64,
        tier: Tier,
        arrival: Arrival,
    ) -> Result<u32, Untranslatable> {
        let branches = match (tier == Tier::Cold).then(|| self.reuse(address, arrival)) {
            Some(Ok(id)) => return Ok(id),
            Some(Err(branches)) => branches,
            None => 0,
        };
        let mode = self.shared.mode;
        let done = std::mem::take(&mut self.plan);
        let planned = plan(self, address, (mode, tier), branches, done);
        if let Ok(Plan { steps, changeable: true, .. }) = &planned {
            self.code.record(address..steps.last().map_or(address, |last| last.end()));
        }
        self.retire_changed();
        let plan = planned?;
        if plan.depends_on_data && arrival.is_guess {
            self.plan = plan;
            return Err(Untranslatable::InPlace);
        }
        let has_more_to_learn = plan.ends_computed() && mode.follows_computed() && !plan.changeable;
        let tier = if tier == Tier::Warm && !has_more_to_learn { Tier::Hot } else { tier };
        let epoch = self.code.latest_epoch(&plan.steps);
        let order = Order {
            epoch,
            guarded: epoch > arrival.others_epoch,
            with_landing: arrival.computed,
            with_loop: self.shared.is_amd && tier == Tier::Hot,
            tier,
            barred: self.is_barrier(address) || plan.question.is_some(),
        };
        let script = match mode {
            Mode::Memory(caches) => {
                Some(Script::write(&plan, caches.line_bits(), |address| self.role(address)))
            }
            Mode::Stores => Some(Script::of_stores(&plan)),
            _ => None,
        };
        let id = self.cache.add(&plan, script.as_ref(), order).ok_or(Untranslatable::InPlace)?;
        if let Some(script) = script {
            self.describe(id, script, &plan);
        } else if tier == Tier::Cold
            && !(order.guarded || order.barred || plan.changeable || plan.depends_on_data)
        {
            self.keep(&plan.steps, arrival.computed);
        }
        self.unnamed.push(id);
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

    fn describe(&mut self, id: u32, script: Script, plan: &Plan) {
        let fragment = &self.cache.fragments[id as usize];
        let place = |address: u64| {
            let (module, bias) =
                self.code.region(address).map_or((0, 0), |region| (region.module, region.bias));
            Frame { module, address: address.wrapping_sub(bias) }
        };
        let places = plan.steps.iter().map(|step| place(step.address)).collect();
        let (epoch, steps) = (fragment.epoch, plan.steps.clone());
        let is_predicted = plan.ends_computed()
            && plan.instructions.last().is_some_and(|last| !is_return(&last.instruction));
        if let Some(feed) = &mut self.feed {
            feed.describe(Description { id, epoch, steps, places, script, is_predicted });
        }
    }

    fn retire_changed(&mut self) {
        self.code.changed.drain(..).for_each(|range| self.cache.retire(range));
    }
}
