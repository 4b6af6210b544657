//! The guest's ELF files: gives each block its module, its instruction set and its names.

mod misfit;
mod pages;
mod placing;
mod symbol_map;

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use coreglass_isa::Flow;
use coreglass_model::event::{Arch, Event, GuestBlock, Module, ModuleKind, Variable};
use coreglass_symbols::AddressSpace;
use coreglass_symbols::describe::{Describer, Request};
use coreglass_symbols::elf::Binary;
use foldhash::HashMap;
use misfit::Tally;
use pages::Page;
pub use symbol_map::SymbolMap;

use crate::instruction_set::Translated;

/// The module of code that no file has. Files come after it.
const OUTSIDE: u32 = 1;

/// That of a list of symbols.
const LISTED: u32 = 1 << 24;

/// A file, and what loading has added to its addresses.
#[derive(Clone, Copy, PartialEq)]
struct Placed {
    file: usize,
    bias: u64,
}

struct File {
    binary: Arc<Binary>,
    is_introduced: bool,
    /// It is Linux.
    patches_itself: bool,
}

impl File {
    fn new(binary: Arc<Binary>) -> Self {
        let patches_itself =
            binary.has_section(".altinstructions") || binary.has_section("__ex_table");
        Self { binary, patches_itself, is_introduced: false }
    }
}

pub struct Program {
    arch: Arch,
    files: Vec<File>,
    /// How many of them the user has given. Those are at their own addresses, unless mapped.
    given: usize,
    mapped: AddressSpace<Option<Placed>>,
    /// Copies of given files that the guest has made.
    moved: Vec<Placed>,
    /// By their digests, and that of the one that the next block is in.
    pages: HashMap<u64, Page>,
    next_page: Option<u64>,
    pub symbol_map: Option<SymbolMap>,
    opened: HashMap<PathBuf, Option<usize>>,
    describer: Describer,
    tally: Tally,
    pub wants_variables: bool,
    /// The guest is a machine, whose code may copy itself elsewhere.
    pub follows_moves: bool,
    /// What has yet to be written.
    pub events: Vec<Event>,
}

impl Program {
    /// `arch` is that of code that no file has.
    pub fn new(arch: Arch, binaries: &[Arc<Binary>]) -> Self {
        let outside = Module {
            id: OUTSIDE,
            path: "[no ELF file]".into(),
            arch: arch.into(),
            kind: ModuleKind::Jit.into(),
            unreadable: Some("give the file that has this code with --elf".into()),
            ..Module::default()
        };
        Self {
            arch,
            files: binaries.iter().cloned().map(File::new).collect(),
            given: binaries.len(),
            mapped: AddressSpace::default(),
            moved: Vec::new(),
            pages: HashMap::default(),
            next_page: None,
            symbol_map: None,
            opened: HashMap::default(),
            describer: Describer::default(),
            tally: Tally::default(),
            wants_variables: false,
            follows_moves: false,
            events: vec![outside.into()],
        }
    }

    pub fn arch(&self) -> Arch {
        self.arch
    }

    pub fn vectors(&self) -> Vec<u64> {
        let tables = self.files.iter().map(|file| file.binary.vectors());
        tables.max_by_key(Vec::len).unwrap_or_default()
    }

    /// A process has `path` at `range`, from `offset` on.
    pub fn map(&mut self, range: Range<u64>, offset: u64, path: &Path) {
        let files = &mut self.files;
        let file = *self.opened.entry(path.into()).or_insert_with(|| {
            let binary = Arc::new(Binary::open(path).ok().filter(|_| path.is_absolute())?);
            // The user may have given a copy that has more symbols.
            let is_copy = |known: &File| match binary.build_id() {
                [] => {
                    known.binary.entry() == binary.entry()
                        && known.binary.extent() == binary.extent()
                }
                id => known.binary.build_id() == id,
            };
            files.iter().position(is_copy).or_else(|| {
                files.push(File::new(binary));
                Some(files.len() - 1)
            })
        });
        let place = |file: usize| {
            Some(Placed { file, bias: self.files[file].binary.bias(range.start, offset)? })
        };
        if !range.is_empty() {
            self.mapped.insert(range.clone(), file.and_then(place));
        }
    }

    /// The first file's code has been loaded at `start`.
    pub fn load_first_at(&mut self, start: u64) {
        let segment = self.files.first().and_then(|file| file.binary.code_segments().next());
        if let Some((own, _)) = segment.filter(|(own, _)| !own.is_empty()) {
            let placed = Placed { file: 0, bias: start.wrapping_sub(own.start) };
            self.mapped.insert(start..start.saturating_add(own.end - own.start), Some(placed));
        }
    }

    /// Each file that has code at `start`, and its bytes from there.
    fn holders(&self, start: u64, length: u64) -> impl Iterator<Item = (Placed, &[u8])> {
        let mapped = self.mapped.get(start).copied().flatten();
        let unmoved = (0..self.given).map(|file| Placed { file, bias: 0 });
        mapped.into_iter().chain(unmoved).filter_map(move |placed| {
            let address = start.wrapping_sub(placed.bias);
            let bytes =
                self.files[placed.file].binary.code(address..address.saturating_add(length));
            (!bytes.is_empty()).then_some((placed, bytes))
        })
    }

    /// The code at `start` and its instruction set, if a file has any.
    pub fn code_at(&self, start: u64, length: u64) -> Option<(Arch, &[u8])> {
        let (placed, bytes) = self.holders(start, length).next()?;
        let binary = &self.files[placed.file].binary;
        Some((binary.arch_at(start.wrapping_sub(placed.bias)).unwrap_or(binary.arch()), bytes))
    }

    /// Whether a function starts at `start`, and is named `name` if that is given.
    pub fn starts_function(&self, start: u64, name: Option<&str>) -> bool {
        self.holders(start, 1).any(|(Placed { file, bias }, _)| {
            let (binary, address) = (&self.files[file].binary, start.wrapping_sub(bias));
            binary.symbol(address).is_some_and(|function| {
                function.start == address && name.is_none_or(|name| function.name == name)
            })
        })
    }

    /// Adds the events for a block. `arch` and `count` are what the emulator says of it.
    pub fn define(
        &mut self,
        id: u32,
        start: u64,
        code: &[u8],
        arch: Option<Arch>,
        count: Option<usize>,
    ) {
        let by_file = self.code_at(start, 1).map(|found| found.0);
        let block = Translated { start, code, count }.without_lookahead(by_file, self.arch);
        let code = block.code;
        let found = self.place(start, code);
        let (placed, is_exact) = (found.map(|found| found.0), found.is_some_and(|found| found.1));
        let address = start.wrapping_sub(placed.map_or(0, |placed| placed.bias));
        let by_file =
            placed.and_then(|placement| self.files[placement.file].binary.arch_at(address));
        let arch =
            arch.unwrap_or_else(|| block.instruction_set(by_file.filter(|_| is_exact), self.arch));
        let module = placed.map_or(OUTSIDE, |placed| {
            self.describe(placed, address..address.saturating_add(code.len() as u64))
        });
        let block = GuestBlock {
            id,
            start,
            module,
            address,
            arch: arch.into(),
            code: code.to_vec(),
            calls: None,
        };
        self.events.push(block.clone().into());
        if let Some(map) = self.symbol_map.as_mut().filter(|_| placed.is_none()) {
            let flow = coreglass_isa::decode_all(arch, code, start).last().map(|last| last.flow);
            let target = if let Some(Flow::Call(target)) = flow { target } else { None };
            map.claim(LISTED, &block, target, &mut self.events);
        }
    }

    fn describe(&mut self, Placed { file, bias }: Placed, range: Range<u64>) -> u32 {
        let module = OUTSIDE + 1 + file as u32;
        let File { binary, is_introduced, .. } = &mut self.files[file];
        if !std::mem::replace(is_introduced, true) {
            let (path, build_id) =
                (binary.path().to_string_lossy().into_owned(), binary.build_id().into());
            let (read_from, toolchain) = (path.clone(), binary.toolchain().into());
            let arch = binary.arch().into();
            self.events.push(
                Module {
                    id: module,
                    path,
                    build_id,
                    arch,
                    read_from,
                    toolchain,
                    ..Module::default()
                }
                .into(),
            );
            let variables = self.wants_variables.then(|| binary.variables()).into_iter().flatten();
            self.events.extend(variables.map(|variable| {
                Variable {
                    module,
                    start: variable.start.wrapping_add(bias),
                    size: variable.size,
                    name: variable.name,
                }
                .into()
            }));
        }
        self.describer
            .request(Request::Range { module, binary: binary.clone(), range }, &mut self.events);
        while self.describer.has_slow_work() {
            self.describer.work(&mut self.events);
        }
        module
    }
}
