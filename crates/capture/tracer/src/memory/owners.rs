//! Gives the object that owns an address, quickly enough to be asked at every access.

use std::ops::Range;
use std::sync::Arc;

use coreglass_model::allocators::is_wrapper;
use coreglass_symbols::data::{DataSpace, Found, Owner, Site};
use coreglass_symbols::elf::Binary;
use coreglass_symbols::stacks::Frame;
use foldhash::HashMap;

use super::NewMapping;
use super::heap::Change;
use crate::{Shared, lock};

const PAGE: u64 = 4096;
const RECENT: usize = 1 << 12;
/// More wrappers than this are a recursion, and the site is named after the last.
const MAX_WRAPPERS: usize = 32;

/// Whose some addresses are, apart from any small heap blocks among them.
#[derive(Clone, Default)]
struct Answer {
    same: Range<u64>,
    object: u32,
    generation: u32,
}

pub struct Owners {
    shared: Arc<Shared>,
    pub data: DataSpace,
    /// Goes up whenever a range that has been given may have changed its owner.
    pub generation: u32,
    binaries: HashMap<u32, Arc<Binary>>,
    wrappers: HashMap<Frame, bool>,
    sites: HashMap<Vec<Frame>, Site>,
    /// Each site's object, or 0.
    object_of_site: Vec<u32>,
    /// Recent answers: by page if they hold for so much, and else by address.
    by_page: Vec<Answer>,
    by_address: Vec<Answer>,
    /// For pages with small heap blocks, the object of what lies between those.
    between_blocks: Vec<Answer>,
}

impl Owners {
    pub fn new(shared: Arc<Shared>) -> Self {
        let (binaries, wrappers, sites, object_of_site) = Default::default();
        let [by_page, by_address, between_blocks] = [(); 3].map(|()| vec![<_>::default(); RECENT]);
        Self {
            shared,
            data: DataSpace::default(),
            generation: 1,
            binaries,
            wrappers,
            sites,
            object_of_site,
            by_page,
            by_address,
            between_blocks,
        }
    }

    /// The id of the object, which is 0 if none is known, and addresses that have the same.
    #[inline]
    pub fn object(&mut self, address: u64) -> (u32, Range<u64>) {
        let page = (address / PAGE) as usize % RECENT;
        let holds = |answer: &Answer| {
            answer.generation == self.generation && answer.same.contains(&address)
        };
        if holds(&self.by_page[page]) {
            return (self.by_page[page].object, self.by_page[page].same.clone());
        }
        let object = match self.data.heap.small_site(address) {
            None => return self.object_outside_heap(address),
            Some(0) if holds(&self.between_blocks[page]) => self.between_blocks[page].object,
            Some(0) => {
                let Found { owner, same, .. } = self.data.find_beneath_small_blocks(address);
                let object = self.id(owner);
                self.between_blocks[page] = Answer { same, object, generation: self.generation };
                object
            }
            Some(site) => match self.object_of_site.get(usize::from(site)) {
                Some(&object @ 1..) => object,
                _ => self.learn_site(site),
            },
        };
        (object, 0..0)
    }

    #[inline(never)]
    fn object_outside_heap(&mut self, address: u64) -> (u32, Range<u64>) {
        let (index, generation) =
            (((address / 4) ^ (address >> 14)) as usize % RECENT, self.generation);
        let known = &self.by_address[index];
        if known.generation == generation && known.same.contains(&address) {
            return (known.object, known.same.clone());
        }
        let Found { owner, same, .. } = self.data.find(address, 0);
        let answer = Answer { same: same.clone(), object: self.id(owner), generation };
        let place = match same.end - same.start >= PAGE {
            true => &mut self.by_page[(address / PAGE) as usize % RECENT],
            false => &mut self.by_address[index],
        };
        *place = answer;
        (place.object, same)
    }

    fn learn_site(&mut self, site: Site) -> u32 {
        let object = self.id(Some(Owner::Heap { site, is_sampled: false }));
        self.object_of_site.resize(self.object_of_site.len().max(usize::from(site) + 1), 0);
        self.object_of_site[usize::from(site)] = object;
        object
    }

    fn id(&self, owner: Option<Owner>) -> u32 {
        let Some(owner) = owner else { return 0 };
        let (id, event) = lock(&self.shared.simulations).objects.id(&owner);
        event.into_iter().for_each(|event| self.shared.output.write(event));
        id
    }

    fn forget_answers(&mut self) {
        self.generation = self.generation.wrapping_add(1);
    }

    pub fn map(&mut self, mappings: Vec<NewMapping>) {
        if !mappings.is_empty() {
            self.forget_answers();
        }
        for (mapping, _) in &mappings {
            let is_accessible = mapping.readable || mapping.executable;
            let path = mapping.path.to_string_lossy();
            self.data.map(mapping.start..mapping.end, &path, is_accessible);
        }
        for (mapping, (module, binary)) in mappings.into_iter().filter_map(|(a, b)| Some((a, b?))) {
            self.data.load(&binary, mapping.start, mapping.offset);
            self.binaries.insert(module, binary);
        }
    }

    pub fn unmap(&mut self, range: Range<u64>) {
        self.data.unmap(range);
        self.forget_answers();
    }

    pub fn note_stack(&mut self, thread: u32, pointer: u64) {
        if self.data.note_stack(thread, pointer) {
            self.forget_answers();
        }
    }

    /// `callers` are those of the allocator, innermost first.
    pub fn apply(&mut self, change: Change, callers: impl Iterator<Item = Frame>) {
        let generation = self.data.heap.generation;
        self.data.heap.free(change.freed);
        if change.address != 0 {
            let site = self.site(callers);
            self.data.heap.allocate(change.address, change.size, site, false);
        }
        if self.data.heap.generation != generation {
            self.forget_answers();
        }
    }

    fn site(&mut self, callers: impl Iterator<Item = Frame>) -> Site {
        let (mut frames, mut depth) = ([Frame { module: 0, address: 0 }; MAX_WRAPPERS], 0);
        for caller in callers.take(MAX_WRAPPERS) {
            (frames[depth], depth) = (caller, depth + 1);
            let symbol = || self.binaries.get(&caller.module)?.symbol(caller.address);
            let is_one = || symbol().is_some_and(|symbol| is_wrapper(&symbol.name));
            if !*self.wrappers.entry(caller).or_insert_with(is_one) {
                break;
            }
        }
        let frames = &frames[..depth];
        if let Some(&site) = self.sites.get(frames) {
            return site;
        }
        let mut simulations = lock(&self.shared.simulations);
        let (stack, event) = simulations.stacks.intern(frames);
        event.into_iter().for_each(|event| self.shared.output.write(event));
        *self.sites.entry(frames.into()).or_insert(simulations.objects.site(stack, false))
    }
}
