//! Gives ids to the owners of data, and writes each to the recording on first use.

use std::ops::Range;
use std::sync::Arc;

use coreglass_model::event::{Object, ObjectKind};
use coreglass_model::text::anonymous_name;
use foldhash::HashMap;

use super::Site;

/// Whose an address is.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Owner {
    /// A variable.
    Global {
        /// Its file.
        path: Arc<str>,
        /// Its address there.
        start: u64,
        /// Its name.
        name: String,
    },
    /// A heap block.
    Heap {
        /// Where it was allocated.
        site: Site,
        /// That is an estimate.
        is_sampled: bool,
    },
    /// The stack of the thread with this id in the recording.
    Stack(u32),
    /// Memory of which only its mapping is known.
    Mapping(MappingName),
}

/// What a mapping is called.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum MappingName {
    /// Its file's name, or the kernel's for it.
    Named(Arc<str>),
    /// It has neither, and is at these addresses.
    Anonymous(Range<u64>),
}

impl From<&str> for MappingName {
    fn from(name: &str) -> Self {
        Self::Named(name.into())
    }
}

/// The owners and allocation sites of all processes.
#[derive(Default)]
pub struct Objects {
    ids: HashMap<Owner, u32>,
    /// Each site's stack, and whether that was taken for other blocks.
    sites: Vec<(u32, bool)>,
    site_of: HashMap<(u32, bool), Site>,
}

impl Objects {
    /// The site for a stack node. Once all numbers are taken, new ones share the last, which has
    /// no stack.
    pub fn site(&mut self, stack: u32, is_sampled: bool) -> Site {
        if let Some(&site) = self.site_of.get(&(stack, is_sampled)) {
            return site;
        } else if self.sites.len() + 1 >= usize::from(Site::MAX) {
            return Site::MAX;
        }
        self.sites.push((stack, is_sampled));
        *self.site_of.entry((stack, is_sampled)).or_insert(self.sites.len() as Site)
    }

    /// The owner's id, and the event that defines it if it is new.
    pub fn id(&mut self, owner: &Owner) -> (u32, Option<Object>) {
        if let Some(&id) = self.ids.get(owner) {
            return (id, None);
        }
        let id = self.ids.len() as u32 + 1;
        self.ids.insert(owner.clone(), id);
        let of_kind = |kind: ObjectKind| Object { id, kind: kind.into(), ..Object::default() };
        let object = match owner {
            Owner::Global { path, name, .. } => {
                Object { name: name.clone(), path: path.to_string(), ..of_kind(ObjectKind::Global) }
            }
            Owner::Heap { site, is_sampled } => {
                let index = usize::from(*site).wrapping_sub(1);
                let (stack, is_inferred) = self.sites.get(index).copied().unwrap_or_default();
                Object { stack, sampled: *is_sampled || is_inferred, ..of_kind(ObjectKind::Heap) }
            }
            Owner::Stack(thread) => Object { thread: *thread, ..of_kind(ObjectKind::Stack) },
            Owner::Mapping(MappingName::Anonymous(range)) => Object {
                name: anonymous_name(range),
                anonymous_bytes: Some(range.end - range.start),
                ..of_kind(ObjectKind::Mapping)
            },
            Owner::Mapping(MappingName::Named(name)) => {
                Object { name: name.to_string(), ..of_kind(ObjectKind::Mapping) }
            }
        };
        (id, Some(object))
    }
}
