//! One process's fragments: finding them, linking them to one another, and retiring them.
//!
//! Code is only ever appended, and links change by single stores, so threads may run throughout.
//! A retired fragment stays in place for any thread that is still inside.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use foldhash::HashMap;

use super::PAGE;
use super::heat::Heat;
use crate::arena::{Arena, CODE, JUMP_TABLE};
use crate::translate::Counted;
use crate::translate::gate::{self, Gate};
use crate::translate::{
    Emitted, Landing, Mode, Passed, Path, Plan, Point, Script, Setting, Step, Tier, emit,
    emit_landing,
};

/// More than any one request can add.
const CODE_MARGIN: usize = 2 << 20;
const POINT_MARGIN: usize = 1 << 18;
/// Code gets memory in steps of this size.
const CODE_STEP: usize = 64 << 10;
const COUNTER_MARGIN: usize = 4096;

pub struct Fragment {
    base: usize,
    pub entry: usize,
    pub around_call: (usize, usize),
    pub steps: Box<[Step]>,
    pub changeable: bool,
    /// The epoch of its code.
    pub epoch: u32,
    links: Range<usize>,
    /// The offset of its words of heat, if it is cold.
    heat: Option<usize>,
    single: bool,
    live: bool,
}

impl Fragment {
    pub fn path(&self, Passed { steps, turned }: Passed) -> Path<'_> {
        Path { steps: &self.steps[..steps.into()], turned }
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
    fragment: Option<u32>,
    /// Links to the address lead to that fragment, and not to the gate.
    is_open: bool,
    /// The latest of those links.
    link: Option<u32>,
}

/// A direct way out.
struct Link {
    /// The arena's offset of its displacement.
    at: u32,
    fragment: u32,
    target: u64,
    /// The one before it that has the same target.
    earlier: Option<u32>,
}

pub struct Cache {
    arena: Arc<Arena>,
    mode: Mode,
    pub gate: Gate,
    end: usize,
    pub heat: Heat,
    /// In order of address. The gate and separate landings are fragments with no steps.
    pub fragments: Vec<Fragment>,
    /// The fragment of each counter, and what it counts there.
    pub counters: Vec<(u32, Counted)>,
    /// By original address.
    places: HashMap<u64, Place>,
    singles: HashMap<u64, u32>,
    /// Those of all fragments, in order.
    links: Vec<Link>,
    /// The last code, for its buffers.
    emitted: Emitted,
    /// The offset up to which code has memory.
    prepared: usize,
    /// The chain at each place of the jump table, last first.
    landings: HashMap<u16, Vec<Landing>>,
    by_page: BTreeMap<u64, Vec<u32>>,
}

impl Cache {
    /// No thread may be in the arena's code.
    pub fn new(arena: Arc<Arena>, mode: Mode, has_rdtscp: bool) -> Self {
        let (gate, code) = gate::build(&arena, has_rdtscp);
        arena.clear_points();
        arena.fill_jump_table(gate.miss);
        let (fragments, counters, places, singles, links, emitted, landings, by_page) =
            Default::default();
        let mut cache = Self {
            heat: Heat::new(arena.clone()),
            arena,
            mode,
            gate,
            end: CODE,
            fragments,
            counters,
            places,
            singles,
            links,
            emitted,
            prepared: CODE,
            landings,
            by_page,
        };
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
            self.places.get(&address)?.fragment
        }
    }

    /// The fragment and point at a target's address, if that is in translated code.
    pub fn locate(&self, address: u64) -> Option<(u32, Point)> {
        let offset = Some(self.arena.offset(address)).filter(|at| (CODE..self.end).contains(at))?;
        let id = self.fragments.partition_point(|fragment| fragment.base <= offset) - 1;
        Some((id as u32, Point::find(&self.arena, address)?))
    }

    /// Translates the plan. Gives `None` if it cannot be.
    pub fn add(&mut self, plan: &Plan, script: Option<&Script>, order: Order) -> Option<u32> {
        let (start, id) = (plan.steps[0].address, self.fragments.len() as u32);
        let single = order.tier == Tier::Single;
        let linked = !single && !order.barred;
        let heat = (order.tier == Tier::Cold && linked && !plan.changeable)
            .then(|| self.heat.allot(&plan.steps));
        let setting = Setting {
            arena: &self.arena,
            gate: self.gate,
            mode: self.mode,
            base: self.end,
            script: script.map(|script| (id, script)),
            first_counter: self.counters.len(),
            least_epoch: if order.guarded { order.epoch } else { 0 },
            with_landing: order.with_landing && linked,
            with_loop: order.with_loop,
            single,
            heat,
        };
        let emitted = emit(plan, &setting, &mut self.emitted)?;
        self.counters.extend(emitted.counters.iter().map(|&counted| (id, counted)));
        let (landing, mut last_page) = (emitted.landing, None);
        for page in
            plan.steps.iter().flat_map(|step| [step.address / PAGE, (step.end() - 1) / PAGE])
        {
            if last_page.replace(page) != Some(page) {
                let ids = self.by_page.entry(page).or_default();
                ids.extend(Some(id).filter(|id| ids.last() != Some(id)));
            }
        }
        let fragment = self.append(emitted);
        (fragment.steps, fragment.changeable) = (plan.steps[..].into(), plan.changeable);
        (fragment.epoch, fragment.single, fragment.heat) = (order.epoch, single, heat);
        if single {
            self.singles.insert(start, id);
            return Some(id);
        }
        for index in fragment.links.clone() {
            let place = self.places.entry(self.links[index].target).or_default();
            self.links[index].earlier = place.link.replace(index as u32);
            let place = *place;
            if let entry @ Some(_) = self.entry(place) {
                self.links[index].lead(&self.arena, entry);
            }
        }
        self.lead(start, Some(id), linked);
        landing.into_iter().for_each(|landing| self.chain(landing));
        Some(id)
    }

    /// The original addresses that a fragment's ways out lead to.
    pub fn targets(&self, id: u32) -> impl Iterator<Item = u64> {
        self.links[self.fragments[id as usize].links.clone()].iter().map(|link| link.target)
    }

    /// Lets computed branches reach the fragment at `target`, unless it is barred.
    pub fn ensure_landing(&mut self, target: u64) {
        if let Some(entry) = self.places.get(&target).and_then(|&place| self.entry(place))
            && !self.has_landing(target)
        {
            let emitted = emit_landing(self.end, target, entry, &mut self.emitted);
            let landing = emitted.landing;
            self.append(emitted);
            landing.into_iter().for_each(|landing| self.chain(landing));
        }
    }

    fn has_landing(&self, target: u64) -> bool {
        self.landings
            .get(&(target as u16))
            .into_iter()
            .flatten()
            .any(|landing| landing.target == target)
    }

    /// Retires a cold fragment if it has become hot, and then gives whether it had a landing.
    pub fn retire_if_hot(&mut self, id: u32) -> Option<bool> {
        let fragment = &mut self.fragments[id as usize];
        fragment.heat.filter(|&words| self.heat.is_hot(words))?;
        fragment.live = false;
        let start = fragment.steps[0].address;
        let had_landing = self.has_landing(start);
        self.unlink(id);
        Some(had_landing)
    }

    /// Retires every fragment that has an instruction in `range`.
    pub fn retire(&mut self, range: Range<u64>) {
        let overlaps = |step: &Step| step.address < range.end && range.start < step.end();
        let mut retired = Vec::new();
        for (_, ids) in self.by_page.range_mut(range.start / PAGE..range.end.div_ceil(PAGE)) {
            ids.retain(|&id| {
                let fragment = &mut self.fragments[id as usize];
                if fragment.live && fragment.steps.iter().any(overlaps) {
                    fragment.live = false;
                    retired.push(id);
                }
                fragment.live
            });
        }
        retired.into_iter().for_each(|id| self.unlink(id));
    }

    fn unlink(&mut self, id: u32) {
        let fragment = &self.fragments[id as usize];
        let (start, single) = (fragment.steps[0].address, fragment.single);
        self.links[fragment.links.clone()].iter().for_each(|link| link.lead(&self.arena, None));
        if single {
            self.singles.remove(&start);
            return;
        }
        self.lead(start, None, false);
        let Some(chain) = self.landings.get_mut(&(start as u16)) else { return };
        let Some(index) = chain.iter().position(|landing| landing.target == start) else { return };
        chain.remove(index);
        let next = index.checked_sub(1).map_or(self.gate.miss, |next| chain[next].start);
        match chain.get(index) {
            Some(before) => redirect(&self.arena, before.next_link, next),
            None => self.set_first_landing(start, next),
        }
    }

    /// Where the links to a place lead, if not to the gate.
    fn entry(&self, place: Place) -> Option<usize> {
        place.fragment.filter(|_| place.is_open).map(|id| self.fragments[id as usize].entry)
    }

    /// Gives an original address this fragment, and makes the links to it lead there if that `is_open`.
    fn lead(&mut self, address: u64, fragment: Option<u32>, is_open: bool) {
        let place = self.places.entry(address).or_default();
        let entry = fragment.filter(|_| is_open).map(|id| self.fragments[id as usize].entry);
        // The list is made anew, without the links of fragments that have been retired.
        let mut next = std::mem::replace(place, Place { fragment, is_open, link: None }).link;
        while let Some(index) = next {
            let link = &mut self.links[index as usize];
            next = link.earlier;
            if self.fragments[link.fragment as usize].live {
                link.earlier = place.link.replace(index);
                link.lead(&self.arena, entry);
            }
        }
    }

    /// The newest goes first, because a program's start-up comes before its hot code.
    fn chain(&mut self, landing: Landing) {
        let Landing { target, start, .. } = landing;
        let chain = self.landings.entry(target as u16).or_default();
        redirect(
            &self.arena,
            landing.next_link,
            chain.last().map_or(self.gate.miss, |next| next.start),
        );
        chain.push(landing);
        self.set_first_landing(target, start);
    }

    fn set_first_landing(&self, target: u64, offset: usize) {
        let place = self.arena.word(JUMP_TABLE + 8 * usize::from(target as u16));
        place.store(self.arena.address(offset), Ordering::Release);
    }

    fn append(&mut self, emitted: Emitted) -> &mut Fragment {
        let base = self.end;
        if base + emitted.bytes.len() > self.prepared {
            self.arena.prepare(self.prepared, CODE_STEP);
            self.prepared += CODE_STEP;
        }
        self.arena.write(base, &emitted.bytes);
        self.arena.add_points(emitted.points.iter().copied());
        self.end = (base + emitted.bytes.len()).next_multiple_of(16);
        let (index, first_link) = (self.fragments.len(), self.links.len());
        let link = |&(at, target): &(usize, u64)| Link {
            at: at as u32,
            fragment: index as u32,
            target,
            earlier: None,
        };
        self.links.extend(emitted.links.iter().map(link));
        self.fragments.push(Fragment {
            base,
            entry: emitted.entry,
            around_call: emitted.around_call,
            steps: Box::default(),
            changeable: false,
            epoch: 0,
            links: first_link..self.links.len(),
            heat: None,
            single: false,
            live: true,
        });
        self.emitted = emitted;
        &mut self.fragments[index]
    }
}

impl Link {
    /// Makes it lead to an entry, or else to the gate.
    fn lead(&self, arena: &Arena, entry: Option<usize>) {
        redirect(arena, self.at as usize, entry.unwrap_or(self.at as usize + 4));
    }
}

/// Points the jump whose displacement is at `link` to the offset `target`.
fn redirect(arena: &Arena, link: usize, target: usize) {
    let (word, shift) = (arena.word(link & !7), link % 8 * 8);
    let distance = u64::from(target.wrapping_sub(link + 4) as u32);
    let others = word.load(Ordering::Relaxed) & !(u64::from(u32::MAX) << shift);
    word.store(others | distance << shift, Ordering::Release);
}
