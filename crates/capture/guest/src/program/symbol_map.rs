//! Names code by a list of symbols, such as Linux's System.map, wherever the guest has put it.
//!
//! A list has no bytes to compare. But direct calls lead to where functions start, so the *slide* is the
//! one distance by which nearly all recent targets are symbols.

use std::collections::VecDeque;
use std::io;
use std::path::{Path, PathBuf};

use coreglass_model::event::{Arch, Event, Function, GuestBlock, Module};
use coreglass_model::text::decode_source;
use coreglass_symbols::kernel::KernelSymbols;
use foldhash::{HashMap, HashSet};

/// A kernel slides by multiples of this at least.
const ALIGNMENT: u64 = 1 << 16;
/// So many of the last so many distinct targets must agree.
const MAJORITY: usize = 48;
const VOTERS: usize = 64;
/// No kernel's list is nearly as large.
const LARGEST_FILE: u64 = 64 << 20;
/// So many blocks wait for the slide to be known.
const MOST_HELD: usize = 1 << 18;

pub struct SymbolMap {
    pub path: PathBuf,
    symbols: KernelSymbols,
    /// The functions' starts, by what is left of each after [`ALIGNMENT`].
    by_offset: HashMap<u64, Vec<u64>>,
    targets: VecDeque<u64>,
    pub slide: Option<u64>,
    held: Vec<GuestBlock>,
    named: HashSet<u64>,
}

impl SymbolMap {
    /// There is none if the file lists no function.
    pub fn open(path: &Path) -> io::Result<Option<Self>> {
        if path.metadata().is_ok_and(|file| !file.is_file() || file.len() > LARGEST_FILE) {
            return Ok(None);
        }
        let symbols = KernelSymbols::read(decode_source(&std::fs::read(path)?).as_bytes())?;
        let mut by_offset: HashMap<u64, Vec<u64>> = HashMap::default();
        symbols
            .starts()
            .for_each(|start| by_offset.entry(start % ALIGNMENT).or_default().push(start));
        let (path, (targets, slide, held, named)) =
            (std::path::absolute(path)?, Default::default());
        Ok((!by_offset.is_empty()).then_some(Self {
            path,
            symbols,
            by_offset,
            targets,
            slide,
            held,
            named,
        }))
    }

    /// Takes a block that no ELF file has, which may call `target`. Adds it to `events` as one of
    /// `module` if the list has it, and so the earlier ones once the slide is known.
    pub fn claim(
        &mut self,
        module: u32,
        block: &GuestBlock,
        target: Option<u64>,
        events: &mut Vec<Event>,
    ) {
        if self.held.len() < MOST_HELD || self.slide.is_some() {
            self.held.push(block.clone());
        }
        self.slide = self.slide.or_else(|| self.vote(target?));
        let Some(slide) = self.slide else { return };
        for block in std::mem::take(&mut self.held) {
            let address = block.start.wrapping_sub(slide);
            let Some(function) = self.symbols.find(address) else { continue };
            if self.named.is_empty() {
                events.push(self.module(module, block.arch()).into());
            }
            if self.named.insert(function.start) {
                events.push(Function { module, ..function }.into());
            }
            events.push(GuestBlock { module, address, ..block }.into());
        }
    }

    fn module(&self, id: u32, arch: Arch) -> Module {
        Module {
            id,
            path: self.path.to_string_lossy().into(),
            arch: arch.into(),
            ..Module::default()
        }
    }

    fn vote(&mut self, target: u64) -> Option<u64> {
        if self.targets.contains(&target) {
            return None;
        }
        self.targets.truncate(VOTERS - 1);
        self.targets.push_front(target);
        let starts =
            |target: u64| self.by_offset.get(&(target % ALIGNMENT)).map_or(&[][..], Vec::as_slice);
        let votes = |slide: u64| {
            let fits =
                |&&target: &&u64| starts(target).binary_search(&target.wrapping_sub(slide)).is_ok();
            self.targets.iter().filter(fits).count()
        };
        starts(target)
            .iter()
            .map(|&start| target.wrapping_sub(start))
            .find(|&slide| votes(slide) >= MAJORITY)
    }
}
