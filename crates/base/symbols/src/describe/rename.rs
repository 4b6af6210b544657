//! Names a finished recording anew from better copies of its binaries, such as unstripped ones.

use std::sync::Arc;

use coreglass_model::event::Event;
use foldhash::{HashMap, HashSet};

use super::{Describer, Request};
use crate::elf::Binary;

/// Above any id that a recorder gives out.
const FIRST_TEXT_ID: u32 = 1 << 31;

/// Passes events through, replacing the names and lines of modules whose build id it has a file for.
pub struct Renamer {
    files: Vec<Arc<Binary>>,
    modules: HashMap<u32, Arc<Binary>>,
    requested: HashSet<(u32, u64, bool)>,
    /// Of a trace's pieces of code, by id.
    sizes: HashMap<u32, u64>,
    describer: Describer,
}

impl Renamer {
    /// Takes the files to read names from.
    pub fn new(files: Vec<Arc<Binary>>) -> Self {
        let mut describer = Describer::default();
        describer.source_maps.first_text_id = FIRST_TEXT_ID;
        let (modules, requested, sizes) = Default::default();
        Self { files, modules, requested, sizes, describer }
    }

    /// Adds `event`, or what replaces it, to `out`.
    pub fn pass(&mut self, event: Event, out: &mut Vec<Event>) {
        match &event {
            // An unreadable module's addresses are file offsets, which a debug file cannot place.
            Event::Module(module) if module.unreadable.is_none() && !module.build_id.is_empty() => {
                let same = self.files.iter().find(|file| file.build_id() == module.build_id);
                self.modules.extend(same.map(|file| (module.id, file.clone())));
            }
            // A debug file has no stubs to name.
            Event::Function(function) if function.name.ends_with("@plt") => {}
            Event::Function(function) if self.modules.contains_key(&function.module) => return,
            Event::SourceMap(map) if self.modules.contains_key(&map.module) => return,
            Event::Sample(sample) => self.request(sample.module, sample.address, true, out),
            Event::Content(content) => {
                _ = self.sizes.insert(content.id, content.bytes.len() as u64)
            }
            Event::Mapped(mapped) => {
                if let (Some(binary), Some(&size)) =
                    (self.modules.get(&mapped.module), self.sizes.get(&mapped.content))
                {
                    let range = mapped.address..mapped.address.saturating_add(size);
                    self.describer.request(
                        Request::Range { module: mapped.module, binary: binary.clone(), range },
                        out,
                    );
                }
            }
            Event::Stack(stack) => {
                for (&module, &address) in stack.modules.iter().zip(&stack.addresses) {
                    self.request(module, address, false, out);
                }
            }
            _ => {}
        }
        out.push(event);
    }

    /// Adds the remaining events to `out`.
    pub fn finish(mut self, out: &mut Vec<Event>) {
        while self.describer.has_slow_work() {
            self.describer.work(out);
        }
    }

    fn request(&mut self, module: u32, address: u64, running: bool, out: &mut Vec<Event>) {
        if let Some(binary) = self.modules.get(&module).cloned()
            && self.requested.insert((module, address, running))
        {
            let mut described = Vec::new();
            self.describer
                .request(Request::File { module, binary, address, running }, &mut described);
            // The recording has the code already, and a debug file has none.
            out.extend(described.into_iter().filter(|event| !matches!(event, Event::Code(_))));
        }
    }
}
