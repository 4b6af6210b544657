//! One process's fragments: finding them, linking them to one another, and retiring them.
//!
//! Code is only ever appended, and links change by single stores, so threads may run throughout.
//! A retired fragment stays in place for any thread that is still inside.

mod links;
mod tiers;

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;

use super::heat::Heat;
use super::landings::Landings;
use super::places::ByAddress;
use super::tuning::Tuning;
use crate::arena::{Arena, CODE};
use crate::tokens::Meanings;
use crate::translate::Counted;
use crate::translate::gate::{self, Gate};
use crate::translate::{
    Emitted, Mode, Passed, Path, Plan, Point, Question, Script, Setting, Site, Step, StepKind,
    Template, Tier, emit, emit_landing,
};

/// More than any one request can add.
const CODE_MARGIN: usize = 2 << 20;
const POINT_MARGIN: usize = 1 << 18;
/// Code gets memory in steps of this size.
const CODE_STEP: usize = 64 << 10;
/// About as many as a small program has. Tables start with room for those.
const USUAL_FRAGMENTS: usize = 4096;
const COUNTER_MARGIN: usize = 4096;

pub struct Fragment {
    base: u32,
    entry: u32,
    around_call: [u32; 2],
    steps: Range<u32>,
    pub changeable: bool,
    pub question: Option<Question>,
    /// The epoch of its code.
    pub epoch: u32,
    links: Range<u32>,
    /// The offset of its words of heat, if it is cold or warm.
    heat: Option<NonZeroU32>,
    tier: Tier,
    live: bool,
    /// It has had a landing.
    is_computed: bool,
}

impl Fragment {
    pub fn entry(&self) -> usize {
        self.entry as usize
    }

    /// See [`Emitted::around_call`].
    pub fn around_call(&self) -> [usize; 2] {
        self.around_call.map(|offset| offset as usize)
    }

    fn heat(&self) -> Option<usize> {
        self.heat.map(|words| words.get() as usize)
    }

    fn links(&self) -> Range<usize> {
        self.links.start as usize..self.links.end as usize
    }

    /// Its part of `all` fragments' steps.
    fn steps<'a>(&self, all: &'a [Step]) -> &'a [Step] {
        &all[self.steps.start as usize..self.steps.end as usize]
    }
}

/// How a fragment is wanted.
#[derive(Clone, Copy)]
pub struct Order {
    pub epoch: u32,
    /// Some thread may be in an earlier epoch.
    pub guarded: bool,
    pub with_landing: bool,
    pub with_loop: bool,
    /// One that is for a single step is never linked.
    pub tier: Tier,
    /// Threads must come to the gate to enter it.
    pub barred: bool,
}

/// What there is for an original address.
#[derive(Clone, Copy, Default)]
struct Place {
    fragment: Option<NonZeroU32>,
    /// Where links to the address lead, unless it is to the gate.
    entry: Option<NonZeroU32>,
    /// The latest of those links.
    link: Option<NonZeroU32>,
    /// Its last cold fragment, which may have been retired.
    cold: Option<NonZeroU32>,
}

/// A direct way out.
#[derive(Default)]
struct Link {
    /// The arena's offset of its displacement.
    at: u32,
    fragment: u32,
    target: u64,
    /// The one before it that has the same target.
    earlier: Option<NonZeroU32>,
}

pub struct Cache {
    arena: Arc<Arena>,
    mode: Mode,
    pub gate: Gate,
    end: usize,
    heat: Heat,
    tuning: Tuning,
    /// In order of address. The gate and separate landings are fragments with no steps.
    pub fragments: Vec<Fragment>,
    /// Those of all fragments, in order.
    steps: Vec<Step>,
    /// The fragment of each counter or stored token, and what it counts there.
    pub counters: Vec<(u32, Counted)>,
    places: ByAddress<Place>,
    singles: HashMap<u64, u32>,
    /// The last warm fragment at each address, which may have been retired.
    warm: ByAddress<u32>,
    pub meanings: Meanings,
    /// Those of all fragments, in order. The first is only there so that none has the number 0.
    links: Vec<Link>,
    /// The last code, for its buffers.
    emitted: Emitted,
    /// The offset up to which code has memory.
    prepared: usize,
    landings: Landings,
    /// The first so many fragments, by the pages of their original code. Most programs never need it.
    by_page: (usize, BTreeMap<u64, Vec<u32>>),
}

impl Cache {
    /// No thread may be in the arena's code.
    pub fn new(arena: Arc<Arena>, mode: Mode, has_rdtscp: bool) -> Self {
        let (gate, code) = gate::build(&arena, has_rdtscp);
        arena.clear_points();
        let (counters, singles, warm, meanings, emitted, by_page) = Default::default();
        let mut cache = Self {
            tuning: Tuning::default(),
            heat: Heat::new(arena.clone()),
            landings: Landings::new(arena.clone(), gate),
            arena,
            mode,
            gate,
            end: CODE,
            fragments: Vec::with_capacity(USUAL_FRAGMENTS),
            steps: Vec::with_capacity(10 * USUAL_FRAGMENTS),
            counters,
            places: ByAddress::with_capacity_and_hasher(USUAL_FRAGMENTS, <_>::default()),
            singles,
            warm,
            meanings,
            links: Vec::with_capacity(3 * USUAL_FRAGMENTS),
            emitted,
            prepared: CODE,
            by_page,
        };
        cache.links.push(Link::default());
        cache.append(code);
        cache
    }

    pub fn is_full(&self) -> bool {
        let shape = self.arena.shape;
        self.heat.is_full()
            || self.end + CODE_MARGIN > CODE + shape.code
            || self.arena.point_count() + POINT_MARGIN > shape.points()
            || self.counters.len() + COUNTER_MARGIN > shape.counters()
    }

    pub fn find(&self, address: u64, single: bool) -> Option<u32> {
        if single {
            self.singles.get(&address).copied()
        } else {
            self.places.get(&address)?.fragment.map(u32::from)
        }
    }

    pub fn steps(&self, id: u32) -> &[Step] {
        self.fragments[id as usize].steps(&self.steps)
    }

    pub fn path(&self, id: u32, Passed { steps, turned }: Passed) -> Path<'_> {
        Path { steps: &self.steps(id)[..steps.into()], turned }
    }

    /// The fragment and point at a target's address, if that is in translated code.
    pub fn locate(&self, address: u64) -> Option<(u32, Point)> {
        let offset = Some(self.arena.offset(address)).filter(|at| (CODE..self.end).contains(at))?;
        let id = self.fragments.partition_point(|fragment| fragment.base as usize <= offset) - 1;
        let (mut point, mut further) = Point::find(&self.arena, address)?;
        while further > 0 {
            let step = self.steps(id as u32).get(usize::from(point.passed.steps))?;
            (further, point.passed.steps) =
                (further.saturating_sub(step.length.into()), point.passed.steps + 1);
        }
        Some((id as u32, point))
    }

    /// Translates the plan. Gives `None` if it cannot be.
    pub fn add(&mut self, plan: &Plan, script: Option<&Script>, order: Order) -> Option<u32> {
        let id = self.fragments.len() as u32;
        let linked = order.tier != Tier::Single && !order.barred;
        let heat = match order.tier {
            _ if !linked => None,
            Tier::Cold => Some(self.heat.allot(&plan.steps)),
            Tier::Warm => Some(self.heat.allot_ring()),
            _ => None,
        };
        if order.tier == Tier::Hot {
            self.end = self.end.next_multiple_of(32);
            // It has no next tier, and would have to go through both tables later.
            if plan.steps.iter().any(|step| step.kind == StepKind::Computed) {
                self.landings.grow();
            }
        }
        let first_counter = self.next_counter();
        let setting = Setting {
            arena: &self.arena,
            gate: self.gate,
            table: self.landings.table,
            mode: self.mode,
            base: self.end,
            script: script.map(|script| (id, script)),
            first_counter,
            least_epoch: if order.guarded { order.epoch } else { 0 },
            with_landing: order.with_landing && linked,
            with_loop: order.with_loop,
            tier: order.tier,
            heat,
        };
        let emitted = emit(plan, &setting, &mut self.meanings, &mut self.emitted)?;
        self.install(emitted, &plan.steps, (order.epoch, order.tier), linked);
        let fragment = &mut self.fragments[id as usize];
        (fragment.changeable, fragment.question) = (plan.changeable, plan.question);
        Some(id)
    }

    /// Adds a cold fragment with these `steps`, which are the template's. Gives `None` if that does not fit here.
    pub fn add_copy(&mut self, template: &Template, steps: &[Step], epoch: u32) -> Option<u32> {
        self.end = template.base_from(self.end);
        let site = Site {
            start: steps[0].address,
            arena: self.arena.address(0),
            table: self.landings.table,
            base: self.end,
            heat: self.heat.allot(steps),
            first_counter: self.next_counter(),
        };
        let emitted = template.copy(site, &mut self.meanings, &mut self.emitted)?;
        Some(self.install(emitted, steps, (epoch, Tier::Cold), true))
    }

    /// That of the fragment or the landing that was added last.
    pub fn last_code(&self) -> &Emitted {
        &self.emitted
    }

    /// How many bytes of code there are.
    pub fn size(&self) -> usize {
        self.end - CODE
    }

    fn next_counter(&mut self) -> usize {
        // A fragment that could not be finished has used up some tokens.
        let next = self.counters.len().max(self.meanings.stored_count());
        self.counters.resize(next, (0, Counted::Rounds(0)));
        next
    }

    /// Makes new code the fragment at its address. Unless it is `linked`, threads come to it only by the gate.
    fn install(
        &mut self,
        emitted: Emitted,
        steps: &[Step],
        (epoch, tier): (u32, Tier),
        linked: bool,
    ) -> u32 {
        let (start, id) = (steps[0].address, self.fragments.len() as u32);
        self.counters.extend(emitted.counters.iter().map(|&counted| (id, counted)));
        let (landing, heat) = (emitted.landing, NonZeroU32::new(emitted.site.heat as u32));
        let first = self.steps.len() as u32;
        self.steps.extend_from_slice(steps);
        let fragment = self.append(emitted);
        fragment.steps = first..first + steps.len() as u32;
        (fragment.epoch, fragment.tier, fragment.heat) = (epoch, tier, heat);
        if tier == Tier::Single {
            self.singles.insert(start, id);
            return id;
        }
        let entry = NonZeroU32::new(fragment.entry).filter(|_| linked);
        for index in fragment.links() {
            let link = &mut self.links[index];
            let place = self.places.entry(link.target).or_default();
            link.earlier = std::mem::replace(&mut place.link, NonZeroU32::new(index as u32));
            if place.entry.is_some() {
                link.lead(&self.arena, place.entry);
            }
        }
        let place = self.lead(start, entry);
        place.fragment = NonZeroU32::new(id);
        match (heat, tier) {
            (Some(_), Tier::Cold) => place.cold = place.fragment,
            (Some(_), _) => _ = self.warm.insert(start, id),
            (None, _) => {}
        }
        landing.into_iter().for_each(|landing| self.landings.add(landing));
        id
    }

    /// The original addresses that a fragment's ways out lead to.
    pub fn targets(&self, id: u32) -> impl Iterator<Item = u64> {
        self.links[self.fragments[id as usize].links()].iter().map(|link| link.target)
    }

    /// Lets computed branches reach the fragment at `target`, unless it is barred.
    pub fn ensure_landing(&mut self, target: u64) {
        if let Some(&Place { entry: Some(entry), fragment: Some(id), .. }) =
            self.places.get(&target)
            && !std::mem::replace(&mut self.fragments[id.get() as usize].is_computed, true)
        {
            let emitted = emit_landing(self.end, target, entry.get() as usize, &mut self.emitted);
            let landing = emitted.landing;
            self.append(emitted);
            landing.into_iter().for_each(|landing| self.landings.add(landing));
        }
    }

    fn append(&mut self, emitted: Emitted) -> &mut Fragment {
        let base = self.end;
        self.end += emitted.bytes.len();
        while self.end > self.prepared {
            self.arena.prepare(self.prepared, CODE_STEP);
            self.prepared += CODE_STEP;
        }
        self.arena.write(base, &emitted.bytes);
        self.arena.add_points(&emitted.points);
        let (index, first_link) = (self.fragments.len(), self.links.len());
        let link = |&(at, target): &(usize, u64)| Link {
            at: at as u32,
            fragment: index as u32,
            target,
            earlier: None,
        };
        self.links.extend(emitted.links.iter().map(link));
        self.fragments.push(Fragment {
            base: base as u32,
            entry: emitted.entry as u32,
            around_call: emitted.around_call.map(|offset| offset as u32),
            steps: 0..0,
            changeable: false,
            question: None,
            epoch: 0,
            links: first_link as u32..self.links.len() as u32,
            heat: None,
            tier: Tier::Hot,
            live: true,
            is_computed: emitted.landing.is_some(),
        });
        self.emitted = emitted;
        &mut self.fragments[index]
    }
}
