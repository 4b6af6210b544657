//! Names the owners of data as a programmer knows them.

use coreglass_model::allocators::{is_library_source, is_wrapper};
use coreglass_model::event::{AddressOrigin, ObjectKind};
use coreglass_model::table::KeyPart;
use coreglass_model::text::base_name;
use coreglass_model::units::size;

use crate::Selection;

/// Objects with the same one are a single row, such as the stacks of a pool of threads.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct ObjectName<'a> {
    pub text: String,
    /// `None` for the remainder.
    pub kind: Option<&'static str>,
    /// A global's file.
    pub module: Option<&'a str>,
    /// What matches it with an object of another run.
    pub key: KeyPart,
}

impl Default for ObjectName<'_> {
    fn default() -> Self {
        Self::remainder("")
    }
}

impl ObjectName<'_> {
    fn remainder(text: &str) -> Self {
        Self { text: text.into(), kind: None, module: None, key: text.into() }
    }
}

impl<'a> Selection<'a> {
    pub(crate) fn object_name(&self, object: u32, origin: AddressOrigin) -> ObjectName<'a> {
        let Some(object) = self.catalog.objects.get(&object) else {
            let is_lost = origin == AddressOrigin::Unrecoverable;
            let text = if is_lost { "[address not recoverable]" } else { "[unattributed]" };
            return ObjectName::remainder(text);
        };
        let mut key = object.anonymous_bytes.map(|bytes| KeyPart::Anonymous(size(bytes)));
        let (text, kind) = match object.kind() {
            ObjectKind::Mapping => (object.name.clone(), "mapping"),
            ObjectKind::Global => (object.name.clone(), "global"),
            ObjectKind::Heap => {
                let text;
                (text, key) = self.site(object.stack).unzip();
                (format!("heap: {}", text.as_deref().unwrap_or("[unknown]")), "heap")
            }
            ObjectKind::Stack => {
                (format!("stack: {}", self.catalog.thread_name(object.thread)), "stack")
            }
        };
        let module = Some(base_name(&object.path)).filter(|name| !name.is_empty());
        ObjectName {
            key: key.unwrap_or_else(|| text.as_str().into()),
            text,
            kind: Some(kind),
            module,
        }
    }

    /// A stack's first function that is no allocator's wrapper, or failing that the last that is known.
    pub(crate) fn site(&self, stack: u32) -> Option<(String, KeyPart)> {
        let mut found = None;
        'stack: for address in self.catalog.stack(stack) {
            for &frame in self.frames.at(address).iter() {
                found = Some((address, frame));
                let name = &self.catalog.functions().get(frame.function).name;
                if !is_wrapper(name) && !is_library_source(frame.line.file) {
                    break 'stack;
                }
            }
        }
        let (address, frame) = found?;
        let (place, file) = match (frame.line.file, frame.module.unwrap_or_default()) {
            ("", module) => (format!("{module}+{:#x}", address.offset), module),
            (file, _) => (frame.line.to_string(), base_name(file)),
        };
        Some((format!("{} ({place})", frame.name), KeyPart::Heap(frame.function, file.into())))
    }
}
