//! Gives a decoder the code that was mapped, and notes which of it the recording must hold.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use coreglass_model::event::{Arch, Content, Mapped, Module};
use coreglass_pt::{Code, Window};
use coreglass_recorder::modules::generated_module;
use coreglass_symbols::describe::Request;
use foldhash::{HashMap, HashSet};

use super::history::History;
use crate::convert::output::Output;
use crate::convert::tasks::Region;

const PAGE: u64 = 4096;

/// A space, the first epoch of a mapping, and an address.
type Place = (u32, u32, u64);

pub struct Library<'a> {
    history: &'a History,
    /// The processes may still be there to read generated code from.
    is_live: bool,
    generated: RefCell<HashMap<Place, Vec<u8>>>,
    /// Where each block that was decoded ends.
    decoded: RefCell<BTreeMap<Place, u64>>,
}

impl<'a> Library<'a> {
    pub fn new(history: &'a History, is_live: bool) -> Self {
        Self { history, is_live, generated: RefCell::default(), decoded: RefCell::default() }
    }

    /// Shows the page that starts at `start`, which is empty if it is unknown.
    fn with_page<T>(&self, (space, epoch, start): Place, visit: impl FnOnce(&[u8]) -> T) -> T {
        let own = &self.history.spaces[space as usize];
        // A bundle's mappings need not start at a page.
        let mapping = own.at(epoch, start).or_else(|| own.at(epoch, start + (PAGE - 1)));
        match mapping.map(|mapping| (&mapping.region, mapping.epoch)) {
            Some((Region::File { module, to_offset }, _)) => {
                let file = module.binary.as_ref().map_or(&[][..], |binary| binary.bytes());
                let rest = file.get(start.wrapping_add(*to_offset) as usize..).unwrap_or_default();
                visit(&rest[..rest.len().min(PAGE as usize)])
            }
            Some((Region::Generated, epoch)) if self.is_live => {
                let read = || coreglass_linux::memory::read(own.pid, start, PAGE as usize);
                visit(self.generated.borrow_mut().entry((space, epoch, start)).or_insert_with(read))
            }
            _ => visit(&[]),
        }
    }

    /// Writes the code that was decoded, and asks for its names. Gives the files that were missed.
    pub fn write(&self, output: &mut Output) -> Vec<String> {
        let (mut pages, mut contents, mut modules) =
            (HashSet::default(), HashMap::default(), HashSet::default());
        let (mut generated, mut missed) = (HashMap::default(), Vec::new());
        for (&(space, epoch, start), &end) in self.decoded.borrow().iter() {
            let Some(mapping) = self.history.spaces[space as usize].at(epoch, start) else {
                continue;
            };
            let (module, address) = match &mapping.region {
                Region::File { module, to_offset } => {
                    let Module { id, path, unreadable, .. } = &module.description;
                    let is_new = modules.insert(*id);
                    let Some((binary, address)) = module.locate(start.wrapping_add(*to_offset))
                    else {
                        missed.extend(
                            unreadable
                                .iter()
                                .filter(|_| is_new)
                                .map(|cause| format!("{path} ({cause})")),
                        );
                        continue;
                    };
                    output.announce(&module.description);
                    let range = address..address.saturating_add(end - start);
                    output.request(Request::Range {
                        module: *id,
                        binary: Arc::clone(binary),
                        range,
                    });
                    (*id, address)
                }
                Region::Generated => {
                    (*generated.entry(space).or_insert_with(|| add_generated(output)), start)
                }
            };
            for page in (start / PAGE..end.div_ceil(PAGE)).map(|number| number * PAGE) {
                if pages.insert((space, epoch, page)) {
                    let (bytes, next) = (
                        self.with_page((space, epoch, page), <[u8]>::to_vec),
                        contents.len() as u32 + 1,
                    );
                    let content = *contents.entry(bytes).or_insert_with_key(|bytes: &Vec<u8>| {
                        output.push(Content { id: next, bytes: bytes.clone() });
                        next
                    });
                    let address = address.wrapping_add(page).wrapping_sub(start);
                    output.push(Mapped { space, epoch, start: page, module, address, content });
                }
            }
        }
        missed
    }
}

fn add_generated(output: &mut Output) -> u32 {
    let id = output.recording.new_module_id();
    output.push(generated_module(id, Arch::X86_64));
    id
}

impl Code for Library<'_> {
    fn read(&self, space: u32, epoch: u32, start: u64, most: usize) -> Window {
        let mut bytes = Vec::new();
        // The recording can have no page that lies in the kernel's half.
        while bytes.len() < most && start >> 63 == 0 {
            let (at, before) = (start + bytes.len() as u64, bytes.len());
            self.with_page((space, epoch, at - at % PAGE), |page| {
                bytes.extend(page.iter().skip((at % PAGE) as usize).take(most - before));
            });
            if bytes.len() == before {
                break;
            }
        }
        Window { module: 0, address: start, bytes }
    }

    fn lifetime(&self, space: u32, epoch: u32, range: Range<u64>) -> RangeInclusive<u32> {
        let mappings = self.history.spaces[space as usize].mappings.iter();
        let epochs = mappings
            .filter(|mapping| mapping.range.start < range.end && range.start < mapping.range.end)
            .map(|mapping| mapping.epoch);
        let first = epochs.clone().filter(|&change| change <= epoch).max().unwrap_or(0);
        self.decoded.borrow_mut().insert((space, first, range.start), range.end);
        first..=epochs.filter(|&change| change > epoch).min().map_or(u32::MAX, |next| next - 1)
    }
}
