//! A stretch of decoded code, with its basic blocks and the ways into each instruction.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use coreglass_isa::{Flow, Instruction};
use coreglass_model::event::Arch;
use coreglass_model::order::Order;
use foldhash::HashMap;

use crate::catalog::{Address, Catalog};

/// How far to decode from an address that the stored code's own decoding steps over.
const STRAY_BYTES: usize = 64;

/// Decoded code.
pub struct Listing {
    pub(super) arch: Arch,
    pub(super) instructions: Vec<Instruction>,
    /// The index of each block's first instruction. A call does not end a block, because what
    /// follows it runs just as often.
    block_starts: Vec<usize>,
    /// The direct branches and jumps, as the indices of target and source, in order.
    edges: Vec<(usize, usize)>,
}

impl Listing {
    /// Decodes `bytes`, which start with an instruction at `start`.
    pub fn new(arch: Arch, bytes: &[u8], start: u64) -> Self {
        Self::of(arch, coreglass_isa::decode_all(arch, bytes, start).collect())
    }

    /// Of instructions in order of address, which may have gaps between them.
    pub fn of(arch: Arch, instructions: Vec<Instruction>) -> Self {
        let mut listing = Self { arch, instructions, block_starts: vec![0], edges: Vec::new() };
        for (index, instruction) in listing.instructions.iter().enumerate() {
            if let Flow::Branch(target) | Flow::Jump(Some(target)) = instruction.flow
                && let Some(target) = listing.index_of(target)
            {
                listing.edges.push((target, index));
                listing.block_starts.push(target);
            }
            if !matches!(instruction.flow, Flow::Next | Flow::Call(_)) || !listing.adjoins(index) {
                listing.block_starts.push(index + 1);
            }
        }
        listing.edges.order();
        listing.block_starts.order();
        listing.block_starts.dedup();
        listing.block_starts.retain(|&start| start < listing.instructions.len());
        listing
    }

    /// Whether the next instruction starts where this one ends.
    pub(super) fn adjoins(&self, index: usize) -> bool {
        self.instructions
            .get(index + 1)
            .is_some_and(|next| next.address == self.instructions[index].end())
    }

    /// The position of the instruction that starts at `address`.
    pub fn index_of(&self, address: u64) -> Option<usize> {
        self.instructions.binary_search_by_key(&address, |instruction| instruction.address).ok()
    }

    /// The block that holds an instruction.
    pub(super) fn block(&self, index: usize) -> Range<usize> {
        self.numbered_block(self.block_number(index))
    }

    pub(super) fn block_count(&self) -> usize {
        self.block_starts.len()
    }

    pub(super) fn block_number(&self, index: usize) -> usize {
        self.block_starts.partition_point(|&start| start <= index) - 1
    }

    pub(super) fn numbered_block(&self, number: usize) -> Range<usize> {
        let end = self.block_starts.get(number + 1).copied();
        self.block_starts[number]..end.unwrap_or(self.instructions.len())
    }

    pub(super) fn edges(&self) -> &[(usize, usize)] {
        &self.edges
    }

    /// The instructions here that can run just before this one.
    pub(super) fn predecessors(&self, index: usize) -> impl Iterator<Item = usize> {
        let falls_through = |&before: &usize| {
            matches!(self.instructions[before].flow, Flow::Next | Flow::Branch(_))
                && self.adjoins(before)
        };
        let first_edge = self.edges.partition_point(|&(target, _)| target < index);
        let edges =
            self.edges[first_edge..].iter().take_while(move |&&(target, _)| target == index);
        index
            .checked_sub(1)
            .filter(falls_through)
            .into_iter()
            .chain(edges.map(|&(_, source)| source))
    }
}

/// The listings of a recording's code, each decoded on first use.
pub(crate) struct Listings<'a> {
    catalog: &'a Catalog,
    by_start: RefCell<HashMap<Address, Rc<Listing>>>,
}

impl<'a> Listings<'a> {
    pub fn new(catalog: &'a Catalog) -> Self {
        Self { catalog, by_start: RefCell::default() }
    }

    /// The listing that has an instruction at `at`, with the listing's start and that instruction's index.
    pub fn find(&self, at: Address) -> Option<(Address, Rc<Listing>, usize)> {
        let code = self.catalog.code(at)?;
        let arch = self.catalog.modules.get(&at.module)?.arch();
        let stray = &code.bytes[(at.offset - code.start) as usize..];
        let stray = &stray[..stray.len().min(STRAY_BYTES)];
        [(code.start, &code.bytes[..]), (at.offset, stray)].into_iter().find_map(
            |(offset, bytes)| {
                let start = Address { offset, ..at };
                let mut by_start = self.by_start.borrow_mut();
                let listing = by_start
                    .entry(start)
                    .or_insert_with(|| Rc::new(Listing::new(arch, bytes, offset)));
                Some((start, listing.clone(), listing.index_of(at.offset)?))
            },
        )
    }

    /// The instruction that ran just before the one at `at`, if only one can have.
    pub fn straight_predecessor(&self, at: Address) -> Option<Address> {
        let (_, listing, index) = self.find(at)?;
        let mut predecessors = listing.predecessors(index);
        let only = predecessors
            .next()
            .filter(|_| predecessors.next().is_none() && !listing.instructions[index].repeats)?;
        Some(Address { offset: listing.instructions[only].address, ..at })
    }
}
