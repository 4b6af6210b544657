//! The guest's ELF files: gives each block its module, its instruction set and its names.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use coreglass_model::event::{Arch, Event, GuestBlock, Module, ModuleKind, Variable};
use coreglass_model::text::base_name;
use coreglass_model::units::grouped;
use coreglass_symbols::AddressSpace;
use coreglass_symbols::describe::{Describer, Request};
use coreglass_symbols::elf::Binary;
use foldhash::HashMap;

use crate::instruction_set::Translated;

/// The module of code that no file has. Files come after it.
const OUTSIDE: u32 = 1;

/// Code that moves itself does so by whole pages.
const PAGE: u64 = 4096;
/// Moved code is known by so many bytes, and by one more for each doubling of the places that it could be.
const FEWEST_TELLING_BYTES: u32 = 8;
const MOST_MOVES: usize = 64;

/// A file, and what loading has added to its addresses.
#[derive(Clone, Copy)]
struct Placed {
    file: usize,
    bias: u64,
}

struct File {
    binary: Arc<Binary>,
    is_introduced: bool,
    /// Those that ran at its addresses, and those of them that it has other bytes for.
    blocks: u64,
    different: u64,
}

impl File {
    fn new(binary: Arc<Binary>) -> Self {
        Self { binary, is_introduced: false, blocks: 0, different: 0 }
    }

    fn name(&self) -> String {
        base_name(&self.binary.path().to_string_lossy()).into()
    }
}

/// Some kernels patch themselves, so a few blocks may differ.
fn difference(blocks: u64, different: u64) -> Option<String> {
    (different * 3 > blocks)
        .then(|| format!("{} of {} blocks have other code", grouped(different), grouped(blocks)))
}

pub struct Program {
    arch: Arch,
    files: Vec<File>,
    /// How many of them the user has given. Those are at their own addresses, unless mapped.
    given: usize,
    mapped: AddressSpace<Option<Placed>>,
    /// Copies of given files that the guest has made.
    moved: Vec<Placed>,
    opened: HashMap<PathBuf, Option<usize>>,
    describer: Describer,
    /// Blocks in all, in a file, and in one that has other bytes there.
    counts: [u64; 3],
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
            opened: HashMap::default(),
            describer: Describer::default(),
            counts: [0; 3],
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

    /// Where the guest has put a copy of a file that has exactly this code at `start`. Such a copy may
    /// be partial, or be replaced later, so every block is compared.
    fn find_moved(&mut self, start: u64, code: &[u8]) -> Option<Placed> {
        let files = &self.files[..self.given];
        let has_it = |&Placed { file, bias }: &Placed| {
            let address = start.wrapping_sub(bias);
            !code.is_empty()
                && files[file].binary.code(address..address.saturating_add(code.len() as u64))
                    == code
        };
        if let Some(known) = self.moved.iter().copied().rfind(has_it) {
            return Some(known);
        }
        let places = files.iter().enumerate().flat_map(|(file, File { binary, .. })| {
            let segments = binary
                .code_segments()
                .map(|(own, _)| own.start..own.start.saturating_add(binary.code(own).len() as u64));
            let addresses = segments.flat_map(|own| {
                own.clone()
                    .skip((start.wrapping_sub(own.start) % PAGE) as usize)
                    .step_by(PAGE as usize)
            });
            addresses.map(move |address| Placed { file, bias: start.wrapping_sub(address) })
        });
        let (mut count, mut fits) = (0u64, Vec::new());
        fits.extend(places.inspect(|_| count += 1).filter(has_it));
        let is_telling = code.len() >= (FEWEST_TELLING_BYTES + count.checked_ilog2()?) as usize;
        let [found] = fits[..] else { return None };
        (is_telling && self.moved.len() < MOST_MOVES)
            .then(|| self.moved.push(found))
            .map(|()| found)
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
        let holders = Vec::from_iter(self.holders(start, code.len().max(1) as u64));
        let exact = holders.iter().find(|(_, bytes)| *bytes == code);
        let (is_exact, placed) =
            (exact.is_some(), exact.or(holders.first()).map(|holder| holder.0));
        let verdicts =
            Vec::from_iter(holders.iter().map(|(holder, bytes)| (holder.file, *bytes != code)));
        for (file, differs) in verdicts {
            self.files[file].blocks += 1;
            self.files[file].different += u64::from(differs);
        }
        let moved =
            (!is_exact && self.follows_moves).then(|| self.find_moved(start, code)).flatten();
        let (is_exact, placed) = (is_exact || moved.is_some(), moved.or(placed));
        let counts = [true, placed.is_some(), placed.is_some() && !is_exact];
        self.counts.iter_mut().zip(counts).for_each(|(total, one)| *total += u64::from(one));
        let address = start.wrapping_sub(placed.map_or(0, |placed| placed.bias));
        let by_file =
            placed.and_then(|placement| self.files[placement.file].binary.arch_at(address));
        let arch =
            arch.unwrap_or_else(|| block.instruction_set(by_file.filter(|_| is_exact), self.arch));
        let module = placed.map_or(OUTSIDE, |placed| {
            self.describe(placed, address..address.saturating_add(code.len() as u64))
        });
        let (arch, code) = (arch.into(), code.to_vec());
        self.events.push(GuestBlock { id, start, module, address, arch, code, calls: None }.into());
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

    pub fn names(&self) -> String {
        Vec::from_iter(self.files[..self.given].iter().map(File::name)).join(" and ")
    }

    /// Why the files that were given cannot be the guest's, if they cannot.
    pub fn misfit(&self) -> Option<String> {
        let [all, inside, different] = self.counts;
        let cause = match () {
            _ if self.given == 0 || all == 0 => return None,
            _ if inside == 0 => "the guest ran no address of it".into(),
            _ => difference(inside, different)?,
        };
        Some(format!("{} is not the program that ran: {cause}", self.names()))
    }

    /// The same of any one of them.
    pub fn odd_one_out(&self) -> Option<String> {
        self.files[..self.given].iter().find_map(|file| {
            let cause = difference(file.blocks, file.different)?;
            Some(format!("{} is not the program that ran: {cause}", file.name()))
        })
    }
}
