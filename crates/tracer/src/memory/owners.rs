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
const PAGES: usize = 1 << 12;
const ADDRESSES: usize = 1 << 14;
const WIDE_RANGES: usize = 8;
/// In place of an object, for a page that has several: with small heap blocks, and without.
const HEAP: u32 = u32::MAX;
const MIXED: u32 = u32::MAX - 1;
const NO_PAGE: (u64, u32) = (u64::MAX, 0);
/// More wrappers than this are a recursion, and the site is named after the last.
const MAX_WRAPPERS: usize = 32;

pub struct Owners {
    shared: Arc<Shared>,
    pub data: DataSpace,
    binaries: HashMap<u32, Arc<Binary>>,
    wrappers: HashMap<Frame, bool>,
    sites: HashMap<Vec<Frame>, Site>,
    /// Each site's object, or 0.
    object_of_site: Vec<u32>,
    /// Recent answers. For pages; for addresses in pages that have several objects, each with the
    /// generation that it holds in; and for ranges of whole pages.
    pages: Box<[(u64, u32); PAGES]>,
    addresses: Vec<(u64, u32, u32)>,
    wide: Vec<(Range<u64>, u32)>,
    generation: u32,
}

impl Owners {
    pub fn new(shared: Arc<Shared>, data: DataSpace) -> Self {
        let (binaries, wrappers, sites, object_of_site, wide) = Default::default();
        let (pages, addresses) = (Box::new([NO_PAGE; _]), vec![(0, 0, 0); ADDRESSES]);
        Self {
            shared,
            data,
            binaries,
            wrappers,
            sites,
            object_of_site,
            pages,
            addresses,
            wide,
            generation: 1,
        }
    }

    /// The id of the object; 0 if none is known.
    #[inline]
    pub fn object(&mut self, address: u64) -> u32 {
        match self.pages[(address / PAGE) as usize % PAGES] {
            (page, object) if page == address / PAGE && object < MIXED => object,
            (page, kind) if page == address / PAGE => self.object_among_several(address, kind),
            _ => self.object_in_new_page(address),
        }
    }

    fn object_among_several(&mut self, address: u64, kind: u32) -> u32 {
        if kind == HEAP
            && let site @ 1.. = self.data.heap.small_site(address)
        {
            return match self.object_of_site.get(usize::from(site)) {
                Some(&object @ 1..) => object,
                _ => self.learn_site(site),
            };
        }
        let index = (address ^ address >> 14) as usize % ADDRESSES;
        let (known, object, generation) = self.addresses[index];
        if (known, generation) == (address, self.generation) {
            return object;
        }
        let object = self.id(self.data.find(address, 0).owner);
        self.addresses[index] = (address, object, self.generation);
        object
    }

    fn learn_site(&mut self, site: Site) -> u32 {
        let object = self.id(Some(Owner::Heap { site, is_sampled: false }));
        self.object_of_site.resize(self.object_of_site.len().max(usize::from(site) + 1), 0);
        self.object_of_site[usize::from(site)] = object;
        object
    }

    fn object_in_new_page(&mut self, address: u64) -> u32 {
        let page = address / PAGE;
        let known = self.wide.iter().find(|(pages, _)| pages.contains(&page)).map(|it| it.1);
        let object = known.unwrap_or_else(|| {
            if self.data.heap.has_small_blocks_around(address) {
                return HEAP;
            }
            let Found { owner, same, .. } = self.data.find(address, 0);
            let pages = same.start.div_ceil(PAGE)..same.end / PAGE;
            if !pages.contains(&page) {
                return MIXED;
            }
            let object = self.id(owner);
            self.wide.truncate(WIDE_RANGES - 1);
            self.wide.insert(0, (pages, object));
            object
        });
        self.pages[page as usize % PAGES] = (page, object);
        self.object(address)
    }

    fn id(&self, owner: Option<Owner>) -> u32 {
        let Some(owner) = owner else { return 0 };
        let (id, event) = lock(&self.shared.simulations).objects.id(&owner);
        event.into_iter().for_each(|event| self.shared.output.write(event));
        id
    }

    fn forget_answers(&mut self, range: Range<u64>) {
        self.generation = self.generation.wrapping_add(1);
        self.wide.clear();
        for page in (range.start / PAGE..range.end.div_ceil(PAGE)).take(PAGES) {
            self.pages[page as usize % PAGES] = NO_PAGE;
        }
    }

    pub fn map(&mut self, mappings: Vec<NewMapping>) {
        for (mapping, _) in &mappings {
            let is_accessible = mapping.readable || mapping.executable;
            let path = mapping.path.to_string_lossy();
            self.data.map(mapping.start..mapping.end, &path, is_accessible);
            self.forget_answers(mapping.start..mapping.end);
        }
        for (mapping, (module, binary)) in mappings.into_iter().filter_map(|(a, b)| Some((a, b?))) {
            self.data.load(&binary, mapping.start, mapping.offset);
            self.binaries.insert(module, binary);
            self.forget_answers(0..u64::MAX);
        }
    }

    pub fn unmap(&mut self, range: Range<u64>) {
        self.data.unmap(range.clone());
        self.forget_answers(range);
    }

    pub fn note_stack(&mut self, thread: u32, pointer: u64) {
        if self.data.note_stack(thread, pointer) {
            self.forget_answers(0..u64::MAX);
        }
    }

    /// `callers` are those of the allocator, innermost first.
    pub fn apply(&mut self, change: Change, callers: impl Iterator<Item = Frame>) {
        if let Some(range) = self.data.heap.free(change.freed) {
            self.forget_answers(range);
        }
        let Change { address: start @ 1.., size, .. } = change else { return };
        let (site, generation) = (self.site(callers), self.data.heap.generation);
        self.data.heap.allocate(start, size, site, false);
        // A small block in a page that had some already is found without any answer of ours.
        if self.data.heap.generation != generation {
            self.forget_answers(start..start.saturating_add(size.max(1)));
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
