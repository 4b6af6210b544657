//! Tells the user of each binary that they gave and that supplied no names, with the reason.

use std::sync::Arc;

use coreglass_model::caveat::{Caveat, Unused};
use coreglass_model::event::{Event, Module};
use coreglass_model::text::base_name;

use crate::elf::Binary;

/// Watches the modules of a recording go by, for those that the user's binaries stand for.
pub struct Supplied {
    /// Each with why it is unused so far.
    files: Vec<(Arc<Binary>, Option<Unused>)>,
}

impl Supplied {
    /// Starts with all of them unused.
    pub fn new(files: &[Arc<Binary>]) -> Self {
        let unused = |file: &Arc<Binary>| {
            let why = if file.build_id().is_empty() { Unused::NoBuildId } else { Unused::NoModule };
            (file.clone(), Some(why))
        };
        Self { files: files.iter().map(unused).collect() }
    }

    /// Takes the next event.
    pub fn see(&mut self, event: &Event) {
        let Event::Module(Module { path, build_id, unreadable, read_from, .. }) = event else {
            return;
        };
        for (file, unused) in self.files.iter_mut().filter(|(_, unused)| unused.is_some()) {
            let has_name = file.path().file_name().is_some_and(|name| name == base_name(path));
            if *read_from == file.path().to_string_lossy() {
                *unused = None;
            } else if !build_id.is_empty() && build_id == file.build_id() {
                *unused = unreadable.as_ref().map(|_| Unused::Unplaced);
            } else if has_name && *unused == Some(Unused::NoModule) {
                *unused = Some(Unused::OtherBuild);
            }
        }
    }

    /// One for each file that no module was read from.
    pub fn caveats(self) -> impl Iterator<Item = Caveat> {
        self.files.into_iter().filter_map(|(file, unused)| {
            Some(Caveat::ElfUnused { path: file.path().display().to_string(), why: unused? })
        })
    }
}
