//! Names the owners of data as a programmer knows them.

use coreglass_model::allocators::{is_library_source, is_wrapper};
use coreglass_model::event::{AddressOrigin, Object, ObjectKind};
use coreglass_model::text::base_name;

use crate::Selection;

/// Objects with the same one are a single row, such as the stacks of a pool of threads.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct ObjectName<'a> {
    pub text: String,
    /// `None` for the remainder.
    pub kind: Option<&'static str>,
    /// A global's file.
    pub module: Option<&'a str>,
}

impl<'a> Selection<'a> {
    pub(crate) fn object_name(&self, object: u32, origin: AddressOrigin) -> ObjectName<'a> {
        let Some(object) = self.catalog.objects.get(&object) else {
            let is_lost = origin == AddressOrigin::Unrecoverable;
            let text = if is_lost { "[address not recoverable]" } else { "[unattributed]" };
            return ObjectName { text: text.into(), ..ObjectName::default() };
        };
        let (text, kind) = match object.kind() {
            ObjectKind::Mapping => (object.name.clone(), "mapping"),
            ObjectKind::Global => (object.name.clone(), "global"),
            ObjectKind::Heap => (format!("heap: {}", self.site(object)), "heap"),
            ObjectKind::Stack => {
                (format!("stack: {}", self.catalog.thread_name(object.thread)), "stack")
            }
        };
        let module = Some(base_name(&object.path)).filter(|name| !name.is_empty());
        ObjectName { text, kind: Some(kind), module }
    }

    /// The first function that is no allocator's wrapper, or failing that the last that is known.
    fn site(&self, object: &Object) -> String {
        let mut found = None;
        'stack: for address in self.catalog.stack(object.stack) {
            for &frame in self.frames.at(address).iter() {
                found = Some((address, frame));
                if !is_wrapper(frame.name) && !is_library_source(frame.line.file) {
                    break 'stack;
                }
            }
        }
        match found {
            None => "[unknown]".into(),
            Some((address, frame)) if frame.line.file.is_empty() => {
                format!(
                    "{} ({}+{:#x})",
                    frame.name,
                    frame.module.unwrap_or_default(),
                    address.offset
                )
            }
            Some((_, frame)) => format!("{} ({})", frame.name, frame.line),
        }
    }
}
