//! Gives blocks their functions, and says which of their instructions the filters select.

use std::hash::Hash;
use std::ops::Range;
use std::rc::Rc;

use coreglass_isa::Category;
use coreglass_model::explorer::Grid;
use coreglass_model::flow::{Block, Exit};
use coreglass_model::order::Order;
use coreglass_model::stacks::{FunctionId, ReturnAddress};
use foldhash::{HashMap, HashSet};

use crate::call_stack::{Caller, Numbered, Place, Position};
use crate::catalog::{Address, Catalog};
use crate::frames::{Frame, Frames, Named};

/// Those that start or resume a coroutine by a jump, which would otherwise look like a tail call.
const SWITCHERS: [&str; 5] =
    ["gogo", "runtime.gogo", "runtime.gogo.abi0", "jump_fcontext", "ontop_fcontext"];

/// What a replay looks at. Unlike a selection, it can be shared among threads.
#[derive(Clone)]
pub struct Scope<'a> {
    pub catalog: &'a Catalog,
    pub inlined: bool,
    pub functions: Option<HashSet<FunctionId>>,
    /// A stack passes through one of those even after that has made a tail call.
    pub tail_calls: bool,
    pub window_ns: Range<u64>,
    /// The steps of time that stacks are counted in, if they are.
    pub grid: Option<Grid>,
}

/// How much of a stretch is within the window of time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Overlap {
    None,
    Some,
    All,
}

impl Scope<'_> {
    pub fn has_window(&self) -> bool {
        self.window_ns != (0..u64::MAX)
    }

    pub fn step_at(&self, time_ns: u64) -> u32 {
        self.grid.map_or(0, |grid| grid.step_at(time_ns))
    }

    pub fn overlap(&self, [start_ns, end_ns]: [u64; 2]) -> Overlap {
        let window_ns = &self.window_ns;
        match window_ns.contains(&start_ns) && (end_ns < window_ns.end || window_ns.end == u64::MAX)
        {
            true => Overlap::All,
            false if end_ns < window_ns.start || start_ns >= window_ns.end => Overlap::None,
            false => Overlap::Some,
        }
    }
}

/// Numbers things in the order in which they are first seen.
pub struct Numbering<T> {
    pub all: Vec<T>,
    ids: HashMap<T, u32>,
}

impl<T> Default for Numbering<T> {
    fn default() -> Self {
        Self { all: Vec::new(), ids: HashMap::default() }
    }
}

impl<T: Clone + Eq + Hash> Numbering<T> {
    pub fn id(&mut self, thing: T) -> u32 {
        *self.ids.entry(thing).or_insert_with_key(|thing| {
            self.all.push(thing.clone());
            self.all.len() as u32 - 1
        })
    }
}

impl Numbering<Rc<[u32]>> {
    /// It makes no copy of what has a number already.
    pub fn id_of(&mut self, blocks: &[u32]) -> u32 {
        self.ids.get(blocks).copied().unwrap_or_else(|| self.id(blocks.into()))
    }
}

/// Which of a span's instructions are selected, in one run of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Part {
    Whole = 0,
    /// Those that are themselves in a wanted function, as no caller is.
    Matching = 1,
}

pub struct Places<'a> {
    pub scope: Scope<'a>,
    pub frames: Frames<'a>,
    pub blocks: Vec<Block>,
    /// The blocks of each of the [spans](super::spans).
    pub spans: Numbering<Rc<[u32]>>,
    pub functions: Numbering<Named<'a>>,
    /// An address in each of them.
    function_addresses: Vec<Address>,
    /// Addresses within calls.
    pub sites: Numbering<Address>,
    /// Whether each site is in a wanted function.
    pub wanted_sites: Vec<bool>,
    /// Sets of wanted functions that have made tail calls, each in order. The first is empty.
    pub tail_callers: Numbering<Vec<FunctionId>>,
}

impl<'a> Places<'a> {
    pub fn new(scope: Scope<'a>) -> Self {
        let (blocks, spans, functions, sites, wanted_sites) = Default::default();
        let mut tail_callers = Numbering::default();
        tail_callers.id(Vec::new());
        Self {
            tail_callers,
            frames: Frames::new(scope.catalog, scope.inlined),
            scope,
            blocks,
            spans,
            functions,
            function_addresses: Vec::new(),
            sites,
            wanted_sites,
        }
    }

    pub fn define(&mut self, block: &Block) -> Place {
        self.blocks.push(block.clone());
        let start = Address { module: block.module, offset: block.address };
        let last = Address { offset: block.last_byte(), ..start };
        let function = self.function(start);
        let position = match self.scope.catalog.function(start) {
            Some(function) if function.start == block.address => Position::Start,
            Some(_) => Position::Inside,
            None => Position::Unknown,
        };
        Place {
            start: key(start),
            end: key(Address { offset: block.end(), ..start }),
            function,
            position,
            exit: block.exit,
            is_interrupted: block.exit == Exit::Kernel
                && coreglass_isa::decode_all(block.arch, &block.code, block.address)
                    .last()
                    .is_none_or(|last| last.category != Category::System),
            switches: self
                .scope
                .catalog
                .function(start)
                .is_some_and(|symbol| SWITCHERS.contains(&symbol.name.as_str())),
            site: self.site(last),
        }
    }

    /// The caller that a return to this address shows.
    pub fn caller(&mut self, module: u32, address: ReturnAddress) -> Caller {
        let site = self.site(Address { module, offset: address.call() });
        let returns_to = Address { module, offset: address.0 };
        Caller { function: self.function(returns_to), site, returns_to: key(returns_to) }
    }

    fn function(&mut self, at: Address) -> u32 {
        let function = self.functions.id(self.frames.function_at(at));
        if function as usize == self.function_addresses.len() {
            self.function_addresses.push(at);
        }
        function
    }

    /// An address for which [`Self::id_at`] gives the same function or site in any replay.
    pub fn address_of(&self, kind: Numbered, id: u32) -> Address {
        match kind {
            Numbered::Function => self.function_addresses[id as usize],
            Numbered::Site => self.sites.all[id as usize],
        }
    }

    pub fn id_at(&mut self, kind: Numbered, at: Address) -> u32 {
        match kind {
            Numbered::Function => self.function(at),
            Numbered::Site => self.site(at),
        }
    }

    fn site(&mut self, at: Address) -> u32 {
        let site = self.sites.id(at);
        if site as usize == self.wanted_sites.len() {
            self.wanted_sites
                .push(self.scope.functions.is_some() && self.is_wanted(&self.frames.at(at)));
        }
        site
    }

    /// Whether the function filter, if there is one, passes any of the frames.
    pub fn is_wanted(&self, frames: &[Frame]) -> bool {
        self.scope
            .functions
            .as_ref()
            .is_none_or(|wanted| frames.iter().any(|frame| wanted.contains(&frame.function)))
    }

    /// The set that is `earlier` with the wanted functions at a site.
    pub fn with_tail_callers(&mut self, earlier: u32, site: u32) -> u32 {
        let mut all = self.tail_callers.all[earlier as usize].clone();
        all.extend(
            self.at_site(site)
                .iter()
                .filter(|&&frame| self.is_wanted(&[frame]))
                .map(|frame| frame.function),
        );
        all.order();
        all.dedup();
        self.tail_callers.id(all)
    }

    /// The frames at a site, innermost first.
    pub fn at_site(&self, site: u32) -> Rc<[Frame<'a>]> {
        self.frames.at(self.sites.all[site as usize])
    }

    pub fn blocks_of(&self, span: u32) -> impl DoubleEndedIterator<Item = &Block> {
        let ids = self.spans.all.get(span as usize).map_or(&[][..], |ids| ids);
        ids.iter().map(|&block| &self.blocks[block as usize])
    }

    /// The frames of each selected instruction of a span, innermost first.
    pub fn instructions(&self, span: u32, part: Part) -> impl Iterator<Item = Rc<[Frame<'a>]>> {
        let frames = self.blocks_of(span).flat_map(
            move |&Block { module, address, arch, ref code, .. }| {
                let all = coreglass_isa::decode_all(arch, code, address);
                all.map(move |instruction| {
                    self.frames.at(Address { module, offset: instruction.address })
                })
            },
        );
        frames.filter(move |frames| part == Part::Whole || self.is_wanted(frames))
    }
}

/// Modules are far apart in this numbering, whatever their addresses are.
fn key(Address { module, offset }: Address) -> u64 {
    offset.wrapping_add((u64::from(module) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15))
}

/// Something about each span and [`Part`], or each site, that is worked out when first needed.
pub struct Lazily<T>(Vec<Option<T>>);

impl<T> Default for Lazily<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Lazily<T> {
    #[inline]
    pub fn get(&mut self, index: u32, make: impl FnOnce() -> T) -> &mut T {
        if self.0.len() <= index as usize {
            self.0.resize_with(index as usize + 1, || None);
        }
        self.0[index as usize].get_or_insert_with(make)
    }

    #[inline]
    pub fn of_span(&mut self, span: u32, part: Part, make: impl FnOnce() -> T) -> &mut T {
        self.get(span * 2 + part as u32, make)
    }

    /// All that [`Self::of_span`] has made.
    pub fn by_span(&self) -> impl Iterator<Item = (u32, Part, &T)> {
        let parts = [Part::Whole, Part::Matching];
        (0..).zip(&self.0).filter_map(move |(index, made): (u32, _)| {
            Some((index / 2, parts[index as usize % 2], made.as_ref()?))
        })
    }
}
