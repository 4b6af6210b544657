//! Puts names to the threads and the code that last wrote somewhere.

use std::collections::BTreeMap;
use std::ops::Range;

use coreglass_model::text::base_name;
use coreglass_symbols::SourceLine;
use coreglass_symbols::elf::LineReader;

use super::Space;
use crate::memory::{Found, Write};

/// One function of a stack.
#[derive(Clone, Debug)]
pub struct Place {
    /// That of the instruction.
    pub address: u64,
    /// Its name, or else its file's.
    pub function: String,
    /// Its line there, if that is known.
    pub source: Option<SourceLine>,
}

/// A store.
#[derive(Clone, Debug)]
pub struct Writer {
    /// The thread that made it.
    pub tid: u32,
    /// That thread's name.
    pub name: String,
    /// The thread has ended since.
    pub has_ended: bool,
    /// All that it wrote.
    pub bytes: Range<u64>,
    /// The kernel made it, in this system call.
    pub call: Option<&'static str>,
    /// Innermost first, with inlined functions.
    pub stack: Vec<Place>,
}

/// Who last wrote to some bytes.
#[derive(Clone, Debug)]
pub struct LastWrite {
    /// The stores that no other is known to follow. Several race.
    pub writers: Vec<Writer>,
    /// What may have written there since, but does not say where it writes.
    pub suspects: Vec<Writer>,
    /// A store that has left its thread's ring may be later than those.
    pub may_be_lost: bool,
}

impl Space {
    pub(super) fn name_of(&self, tid: u32) -> String {
        self.shared.procfs.stat(tid).map(|stat| stat.name).unwrap_or_default()
    }

    /// All threads must be halted. `None` if stores are not kept.
    pub fn last_write(&mut self, range: Range<u64>) -> Option<LastWrite> {
        self.drain_accesses();
        let Found { last, suspects, may_be_lost } =
            self.translator.feed.as_mut()?.last_write(range)?;
        let mut readers = BTreeMap::new();
        let mut writer = |Write { thread, stack, bytes, call, .. }| {
            let living = self
                .areas
                .iter()
                .find(|(_, area)| area.thread == thread)
                .map(|(&tid, _)| (tid, self.name_of(tid)));
            let has_ended = living.is_none();
            let (tid, name) =
                living.or_else(|| self.ended.get(&thread).cloned()).unwrap_or_default();
            let stack =
                stack.into_iter().flat_map(|address| self.places(address, &mut readers)).collect();
            Writer { tid, name, has_ended, bytes, call, stack }
        };
        let [writers, suspects] =
            [last, suspects].map(|all| all.into_iter().map(&mut writer).collect());
        Some(LastWrite { writers, suspects, may_be_lost })
    }

    /// Innermost first. `readers` are by module.
    fn places(&self, address: u64, readers: &mut BTreeMap<u32, Option<LineReader>>) -> Vec<Place> {
        let region = self.translator.code.region(address);
        let Some((region, file)) = region.and_then(|region| Some((region, region.file.as_ref()?)))
        else {
            return vec![Place { address, function: "[unknown]".into(), source: None }];
        };
        let (binary, own) = (&file.binary, address.wrapping_sub(region.bias));
        let unnamed = || format!("{}+{own:#x}", base_name(&binary.path().to_string_lossy()));
        let mut function = binary.symbol(own).map_or_else(unnamed, |symbol| symbol.name);
        let reader = readers.entry(region.module).or_insert_with(|| LineReader::open(binary));
        let Some(row) = reader.as_mut().and_then(|reader| reader.rows(own..own + 1).pop()) else {
            return vec![Place { address, function, source: None }];
        };
        let mut places = Vec::from_iter(row.inlined.into_iter().map(|call| {
            let function = std::mem::replace(&mut function, call.callee.name.clone());
            Place { address, function, source: Some(call.site) }
        }));
        places.push(Place { address, function, source: Some(row.source) });
        places.into_iter().rev().collect()
    }
}
