//! Says who owns an address of data: a heap block's site, a global, a thread's stack or a mapping.

mod heap;
mod objects;

use std::ops::Range;
use std::sync::Arc;

use coreglass_model::text::base_name;
pub use heap::{Heap, LARGE_BLOCK, Site};
pub use objects::{MappingName, Objects, Owner};

use crate::AddressSpace;
use crate::elf::Binary;

/// Where a thread's stack has merged with the mapping above, it is taken to be this large.
const USUAL_STACK: u64 = 8 << 20;
const LARGEST_GUARD: u64 = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
enum Kind {
    Anonymous,
    /// It cannot be accessed, as the page below a thread's stack cannot.
    Guard,
    /// The first thread's stack.
    Stack,
    Named,
}

#[derive(Clone)]
struct Mapping {
    kind: Kind,
    name: MappingName,
}

/// An ELF file as it is loaded, with its zeroed data.
#[derive(Clone)]
struct Image {
    binary: Arc<Binary>,
    bias: u64,
    /// The part that comes from the file.
    from_file: Range<u64>,
    whole: Range<u64>,
}

/// The owner of an address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Found {
    /// Who; `None` if nothing is known to be mapped there.
    pub owner: Option<Owner>,
    /// How far into a global or a large block the address is.
    pub offset: Option<u64>,
    /// Addresses that have the same owner, until a mapping or [`Heap::generation`] changes.
    pub same: Range<u64>,
}

/// One process's data.
#[derive(Clone, Default)]
pub struct DataSpace {
    /// Its heap blocks.
    pub heap: Heap,
    mappings: AddressSpace<Mapping>,
    images: AddressSpace<Image>,
    /// Each with its thread's id in the recording.
    stacks: AddressSpace<u32>,
}

/// Whether a mapping of this name has no file behind it.
pub fn is_anonymous(path: &str) -> bool {
    path.is_empty()
        || ["//anon", "/dev/zero", "/anon_hugepage"].iter().any(|name| path.starts_with(name))
}

impl DataSpace {
    /// Takes a mapping. The kernel reports one that has merged with its neighbours as a whole.
    pub fn map(&mut self, mut range: Range<u64>, path: &str, is_accessible: bool) {
        if range.is_empty() {
            return;
        }
        let displaced = self.images.overlapping(range.clone()).map(|(_, image)| image);
        let is_other = |image: &&Image| {
            image.from_file.start < range.end
                && range.start < image.from_file.end
                && !path.starts_with(&*image.binary.path().to_string_lossy())
        };
        for whole in Vec::from_iter(displaced.filter(is_other).map(|image| image.whole.clone())) {
            self.images.remove(whole);
        }
        let (kind, name) = if is_anonymous(path) && is_accessible {
            range = self.without_neighbours(range);
            if range.is_empty() {
                return;
            }
            self.stacks.remove(range.clone());
            (Kind::Anonymous, MappingName::Anonymous(range.clone()))
        } else if is_anonymous(path) {
            self.stacks.remove(range.clone());
            self.heap.forget(range.clone());
            (Kind::Guard, MappingName::Anonymous(range.clone()))
        } else if path.starts_with('[') {
            (if path.starts_with("[stack") { Kind::Stack } else { Kind::Named }, path.into())
        } else {
            self.stacks.remove(range.clone());
            self.heap.forget(range.clone());
            (Kind::Named, base_name(path).into())
        };
        self.mappings.insert(range, Mapping { kind, name });
    }

    /// Takes the end of all that was in `range`. An image goes only whole, as its loader maps over parts.
    pub fn unmap(&mut self, range: Range<u64>) {
        if !range.is_empty() {
            self.heap.forget(range.clone());
            self.stacks.remove(range.clone());
            self.mappings.remove(range.clone());
            let images = self.images.overlapping(range.clone()).map(|(bounds, _)| bounds);
            let gone = images.filter(|image| range.start <= image.start && image.end <= range.end);
            Vec::from_iter(gone).into_iter().for_each(|bounds| self.images.remove(bounds));
        }
    }

    /// The new part of an anonymous mapping, without the known ones at its two ends.
    fn without_neighbours(&self, mut range: Range<u64>) -> Range<u64> {
        let anonymous = |address| {
            let mut bounds = 0..u64::MAX;
            self.mappings
                .find(address, &mut bounds)
                .filter(|mapping| mapping.kind == Kind::Anonymous)
                .map(|_| bounds)
        };
        while let Some(last) = anonymous(range.end.wrapping_sub(1))
            .filter(|last| last.end == range.end && last.start >= range.start)
        {
            range.end = last.start;
        }
        while let Some(first) = anonymous(range.start)
            .filter(|first| first.start == range.start && first.end <= range.end)
        {
            range.start = first.end;
        }
        range
    }

    /// Takes a file whose byte at `offset` has been mapped as code at `start`.
    pub fn load(&mut self, binary: &Arc<Binary>, start: u64, offset: u64) {
        let Some(bias) = binary.bias(start, offset) else { return };
        let (from_file, end) = binary.extent();
        let from_file = from_file.start.wrapping_add(bias)..from_file.end.wrapping_add(bias);
        let whole = from_file.start..end.wrapping_add(bias);
        self.images.insert(whole.clone(), Image { binary: binary.clone(), bias, from_file, whole });
    }

    /// Notes where a thread's stack pointer is, and gives whether that is news. A stack that is
    /// only part of a mapping, as a goroutine's is, stays with the mapping.
    pub fn note_stack(&mut self, thread: u32, pointer: u64) -> bool {
        let mut bounds = 0..u64::MAX;
        let Some(mapping) = self.mappings.find(pointer, &mut bounds) else { return false };
        let mut guard = 0..u64::MAX;
        let below = self.mappings.find(bounds.start.wrapping_sub(1), &mut guard);
        let is_guarded = below.is_some_and(|mapping| mapping.kind == Kind::Guard)
            && guard.end - guard.start <= LARGEST_GUARD;
        match mapping.kind {
            _ if self.stacks.get(pointer) == Some(&thread) => return false,
            // It grows downwards by itself.
            Kind::Stack => {
                let mut free = 0..u64::MAX;
                self.mappings.find(bounds.start.wrapping_sub(1), &mut free);
                bounds.start = free.start.max(bounds.start.saturating_sub(1 << 30));
            }
            Kind::Anonymous if is_guarded => {
                bounds.end = bounds.end.min(
                    bounds.start.saturating_add(USUAL_STACK).max(pointer.saturating_add(1 << 16)),
                );
            }
            _ => return false,
        }
        self.stacks.insert(bounds, thread);
        true
    }

    /// Whether there is known to be data at `address`.
    pub fn is_mapped(&self, address: u64) -> bool {
        self.mappings.get(address).is_some_and(|mapping| mapping.kind != Kind::Guard)
            || self.images.get(address).is_some()
            || self.stacks.get(address).is_some()
    }

    /// The owner of `address`. `first_thread` is the process's, for a stack that is not yet known.
    pub fn find(&self, address: u64, first_thread: u32) -> Found {
        self.find_with(Heap::find, address, first_thread)
    }

    /// The same, as if there were no small heap blocks.
    pub fn find_beneath_small_blocks(&self, address: u64) -> Found {
        self.find_with(Heap::find_large, address, 0)
    }

    fn find_with(
        &self,
        find_block: fn(&Heap, u64, &mut Range<u64>) -> Option<heap::Block>,
        address: u64,
        first_thread: u32,
    ) -> Found {
        let mut same = 0..u64::MAX;
        let (owner, offset) = if let Some(image) = self.images.find(address, &mut same) {
            image.find(address, &mut same)
        } else if let Some(block) = find_block(&self.heap, address, &mut same) {
            let owner = Owner::Heap { site: block.site, is_sampled: block.is_sampled };
            (Some(owner), block.start.map(|start| address - start))
        } else if let Some(&thread) = self.stacks.find(address, &mut same) {
            (Some(Owner::Stack(thread)), None)
        } else {
            let owner = self.mappings.find(address, &mut same).map(|mapping| match mapping.kind {
                Kind::Stack if first_thread != 0 => Owner::Stack(first_thread),
                _ => Owner::Mapping(mapping.name.clone()),
            });
            (owner, None)
        };
        Found { owner, offset, same }
    }
}

impl Image {
    fn find(&self, address: u64, same: &mut Range<u64>) -> (Option<Owner>, Option<u64>) {
        let path = self.binary.path().to_string_lossy();
        let (variable, bounds) = self.binary.variable(address.wrapping_sub(self.bias));
        let (start, end) =
            (bounds.start.wrapping_add(self.bias), bounds.end.saturating_add(self.bias));
        *same = same.start.max(start)..same.end.min(end);
        match variable {
            Some(name) => (
                Some(Owner::Global { path: path.into(), start: bounds.start, name }),
                Some(address - start),
            ),
            None => (Some(Owner::Mapping(base_name(&path).into())), None),
        }
    }
}
