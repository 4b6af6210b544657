//! Says where large objects lie, so that the regions of a working set can be named after them.

use coreglass_heap::Entry;
use coreglass_model::event::Placed;
use coreglass_symbols::data::{Owner, Site};
use coreglass_symbols::elf::Binary;
use foldhash::HashSet;

use super::Converter;

const LEAST_SIZE: u64 = 128 << 10;
const MOST_REMEMBERED: usize = 1 << 14;

/// What has been said, as a block may come and go at one place a million times.
#[derive(Default)]
pub struct Places(HashSet<(u32, u32, u64, u64)>);

impl Converter {
    /// Makes it say that, from before the first record.
    pub fn place_objects(&mut self) {
        self.places = Some(Places::default());
    }

    pub(super) fn place_block(&mut self, entry: &Entry, site: Site) {
        self.place(
            entry.pid,
            || Owner::Heap { site, is_sampled: false },
            entry.address,
            entry.size,
        );
    }

    pub(super) fn place_globals(&mut self, pid: u32, binary: &Binary, bias: u64) {
        for variable in self.places.as_ref().map(|_| binary.variables()).into_iter().flatten() {
            let (start, path) = (variable.start, binary.path().to_string_lossy());
            let owner = || Owner::Global { path: path.into(), start, name: variable.name };
            self.place(pid, owner, start.wrapping_add(bias), variable.size);
        }
    }

    fn place(&mut self, pid: u32, owner: impl FnOnce() -> Owner, start: u64, size: u64) {
        if self.places.is_none() || size < LEAST_SIZE {
            return;
        }
        let object = self.object_id(&owner());
        let Some(Places(said)) = &mut self.places else { return };
        if said.len() > MOST_REMEMBERED {
            said.clear();
        }
        if said.insert((pid, object, start, size)) {
            self.output.push(Placed { pid, object, start, size });
        }
    }

    /// Its id in the recording, where it is written on first use.
    pub(super) fn object_id(&mut self, owner: &Owner) -> u32 {
        let (id, object) = self.objects.id(owner);
        object.into_iter().for_each(|object| self.output.push(object));
        id
    }
}
