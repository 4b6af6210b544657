//! Executables and shared libraries. Addresses here are the file's own virtual addresses.

mod debug_file;
mod declarations;
mod dwarf;
mod folded;
mod go;
mod labels;
mod lines;
pub mod loaded;
mod plt;
mod positions;
mod probes;
mod split;
mod symbol_table;
mod thumb;
mod types;

use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use coreglass_linux::files::CacheFile;
use coreglass_linux::files::{MappedFile, Root};
use coreglass_model::bytes::hex;
use coreglass_model::event::{Arch, Function, Toolchain};
pub use debug_file::downloaded_path;
pub(crate) use go::GoFrame;
use go::GoTable;
pub use lines::LineReader;
use object::{Architecture, Object, ObjectSection, ObjectSegment, ObjectSymbol};
pub use positions::Position;
pub use probes::{Probe, Probed};
use symbol_table::SymbolTable;
pub use types::{Type, Types};

use crate::demangle::{identity, piece};
use crate::unwind::UnwindTables;
use crate::{Piece, Symbol};

/// A file's bytes, mapped or in memory.
#[derive(Clone)]
pub struct Bytes(Arc<dyn AsRef<[u8]> + Send + Sync>);

impl Bytes {
    /// Maps a file.
    pub fn map(file: &std::fs::File) -> std::io::Result<Self> {
        Ok(Self(Arc::new(MappedFile::new(file)?)))
    }
}

impl From<Vec<u8>> for Bytes {
    fn from(bytes: Vec<u8>) -> Self {
        Self(Arc::new(bytes))
    }
}

impl std::ops::Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        (*self.0).as_ref()
    }
}

/// The bytes are not those of an ELF file.
#[derive(Debug, thiserror::Error)]
#[error("not an ELF file that can be read")]
pub struct NotElf;

struct Segment {
    address: u64,
    size: u64,
    in_file: Range<u64>,
    executable: bool,
}

/// An ELF file. Only its headers are read until more is asked for.
pub struct Binary {
    bytes: Bytes,
    /// Where the target had it, and in which file system: its debug file may be near.
    path: PathBuf,
    root: Arc<Root>,
    arch: Arch,
    build_id: Vec<u8>,
    entry: u64,
    segments: Vec<Segment>,
    debug_file: OnceLock<Option<debug_file::DebugFile>>,
    symbols: OnceLock<SymbolTable>,
    variables: OnceLock<SymbolTable>,
    unwind_tables: OnceLock<UnwindTables>,
    encodings: OnceLock<Vec<thumb::Encoding>>,
    go_table: OnceLock<Option<Arc<GoTable>>>,
}

impl Binary {
    /// Reads the headers.
    pub fn parse(bytes: Bytes, path: PathBuf, root: Arc<Root>) -> Result<Self, NotElf> {
        let file = object::File::parse(&*bytes).map_err(|_| NotElf)?;
        let segments = file.segments().map(|segment| {
            let (offset, size) = segment.file_range();
            Segment {
                address: segment.address(),
                size: segment.size(),
                in_file: offset..offset.saturating_add(size),
                executable: segment.permissions().executable(),
            }
        });
        Ok(Self {
            arch: match file.architecture() {
                Architecture::X86_64 => Arch::X86_64,
                Architecture::I386 => Arch::X86,
                Architecture::Aarch64 if file.is_little_endian() => Arch::Aarch64,
                Architecture::Arm if file.is_little_endian() && file.entry() & 1 == 1 => {
                    Arch::Thumb
                }
                Architecture::Arm if file.is_little_endian() => Arch::Arm,
                Architecture::Riscv32 => Arch::Riscv32,
                Architecture::Riscv64 => Arch::Riscv64,
                _ => Arch::Other,
            },
            build_id: build_id(&file).to_vec(),
            entry: file.entry(),
            segments: segments.collect(),
            bytes: bytes.clone(),
            path,
            root,
            debug_file: OnceLock::new(),
            symbols: OnceLock::new(),
            variables: OnceLock::new(),
            unwind_tables: OnceLock::new(),
            encodings: OnceLock::new(),
            go_table: OnceLock::new(),
        })
    }

    /// Opens a file that the user named.
    pub fn open(path: &std::path::Path) -> std::io::Result<Self> {
        let root = Arc::new(Root::default());
        let bytes = Bytes::map(&root.open(path)?)?;
        Self::parse(bytes, std::path::absolute(path)?, root).map_err(std::io::Error::other)
    }

    /// Where the target had it.
    pub fn path(&self) -> &std::path::Path {
        &self.path
    }

    /// Its instruction set.
    pub fn arch(&self) -> Arch {
        self.arch
    }

    /// Its GNU build id; empty if it has none.
    pub fn build_id(&self) -> &[u8] {
        &self.build_id
    }

    /// Whether a file is one of the system's own, and not a program that the user builds.
    pub fn is_system(path: &std::path::Path) -> bool {
        [
            "/usr/lib",
            "/usr/lib64",
            "/usr/lib32",
            "/usr/libexec",
            "/usr/bin",
            "/usr/sbin",
            "/lib",
            "/lib32",
            "/lib64",
            "/bin",
            "/sbin",
        ]
        .iter()
        .any(|folder| path.starts_with(folder))
    }

    /// All functions that have a name, in order of address.
    pub fn functions(&self) -> impl Iterator<Item = Symbol> {
        self.symbols.get_or_init(|| SymbolTable::of_functions(self)).all()
    }

    /// Where to keep some `kind` of what has been learnt of it. A user's own programs have no such place, as they
    /// change with every build and would only fill the cache.
    pub fn cache_file(&self, kind: &str) -> Option<CacheFile> {
        ((Self::is_system(&self.path) || self.path().starts_with("/usr"))
            && !self.build_id.is_empty())
        .then(|| CacheFile::named(&format!("{kind}-{}", hex(&self.build_id))))?
    }

    /// The address at which a process starts to run it.
    pub fn entry(&self) -> u64 {
        self.entry
    }

    /// The address of the byte at `offset` in the file.
    ///
    /// Linkers differ in how segments share pages, so only the segment itself can tell.
    pub fn address_of_offset(&self, offset: u64) -> Option<u64> {
        let holders = self.segments.iter().filter(|segment| segment.in_file.contains(&offset));
        let segment = holders.max_by_key(|segment| segment.executable)?;
        segment.address.checked_add(offset - segment.in_file.start)
    }

    /// What loading has added to its addresses, if its code is mapped from `offset` at `start`.
    pub fn bias(&self, start: u64, offset: u64) -> Option<u64> {
        let code = self
            .segments
            .iter()
            .find(|segment| segment.executable && segment.in_file.end > offset)?;
        Some(start.wrapping_sub(offset).wrapping_add(code.in_file.start).wrapping_sub(code.address))
    }

    /// The addresses that come from the file, and the end of the zeroed data after them.
    pub fn extent(&self) -> (Range<u64>, u64) {
        let end = |size: fn(&Segment) -> u64| {
            self.segments
                .iter()
                .map(|segment| segment.address.saturating_add(size(segment)))
                .max()
                .unwrap_or(0)
        };
        let start = self.segments.iter().map(|segment| segment.address).min().unwrap_or(0);
        (
            start..end(|segment| segment.in_file.end - segment.in_file.start),
            end(|segment| segment.size),
        )
    }

    /// The name of the variable that holds `address`, and its bounds or those of the gap there.
    pub fn variable(&self, address: u64) -> (Option<String>, Range<u64>) {
        let table = self.variables.get_or_init(|| SymbolTable::of_variables(self));
        match table.find(address) {
            Some(Symbol { start, size, name }) => (Some(name), start..start.saturating_add(size)),
            None => (None, table.gap(address)),
        }
    }

    /// All variables that have a name and a size, in order of address.
    pub fn variables(&self) -> impl Iterator<Item = Symbol> {
        self.variables.get_or_init(|| SymbolTable::of_variables(self)).all()
    }

    /// The bytes of `range`, as far as the segment in which it starts has them.
    pub fn code(&self, range: Range<u64>) -> &[u8] {
        let bytes = self.segments.iter().find_map(|segment| {
            let start =
                segment.in_file.start.checked_add(range.start.checked_sub(segment.address)?)?;
            let end = start.saturating_add(range.end.saturating_sub(range.start));
            let end = end.min(segment.in_file.end);
            self.bytes.get(start as usize..end as usize).filter(|bytes| !bytes.is_empty())
        });
        bytes.unwrap_or_default()
    }

    /// The whole file.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The addresses of each segment of code, with where in the file it starts.
    pub fn code_segments(&self) -> impl Iterator<Item = (Range<u64>, u64)> {
        let code = self.segments.iter().filter(|segment| segment.executable);
        code.map(|segment| {
            (segment.address..segment.address.saturating_add(segment.size), segment.in_file.start)
        })
    }

    /// The address of a section that is loaded.
    pub fn section_address(&self, name: &str) -> Option<u64> {
        Some(self.section(name, false)?.0)
    }

    /// The named function that holds `address`.
    pub fn symbol(&self, address: u64) -> Option<Symbol> {
        self.symbols.get_or_init(|| SymbolTable::of_functions(self)).find(address)
    }

    /// Adds what a function's symbols tell of it. False if it has none, or is a stub.
    pub fn identify(&self, function: &mut Function) -> bool {
        self.symbols.get_or_init(|| SymbolTable::of_functions(self)).identify(function)
    }

    /// What built it. Programs in other languages have GCC's start-up code too.
    pub fn toolchain(&self) -> Toolchain {
        let comment = self.section(".comment", false).map(|(_, bytes)| bytes.to_vec());
        let comment = String::from_utf8_lossy(comment.as_deref().unwrap_or_default());
        let signs =
            [("rustc", Toolchain::Rust), ("clang", Toolchain::Clang), ("GCC", Toolchain::Gcc)];
        match signs.into_iter().find(|(sign, _)| comment.contains(sign)) {
            _ if self.has_section(".go.buildinfo") => Toolchain::Go,
            Some((_, toolchain)) => toolchain,
            None => Toolchain::Unknown,
        }
    }

    /// The addresses at which functions of this name start.
    pub fn functions_named(&self, name: &str) -> Vec<u64> {
        self.symbols.get_or_init(|| SymbolTable::of_functions(self)).starts_of(name)
    }

    /// Which piece of a function the symbol at `start` is, unless it has the function's entry.
    pub fn piece(&self, start: u64) -> Option<Piece> {
        piece(&self.linker_name(start)?)
    }

    /// Those of the C++ function at `start`, in their brackets; nothing in other languages.
    pub fn parameters(&self, start: u64) -> String {
        self.linker_name(start)
            .map(|raw| identity(&raw, start, false, None).arguments)
            .unwrap_or_default()
    }

    /// The name of the function at `start`, as the file has it.
    pub fn linker_name(&self, start: u64) -> Option<std::borrow::Cow<'_, str>> {
        self.symbols.get_or_init(|| SymbolTable::of_functions(self)).linker_name(start)
    }

    /// The bounds of each function whose name, as the linker has it, `wanted` gives a value for.
    pub fn functions_where<T>(&self, wanted: impl Fn(&str) -> Option<T>) -> Vec<(T, Range<u64>)> {
        let Ok(file) = object::File::parse(&*self.bytes) else { return Vec::new() };
        let symbols = file.symbols().chain(file.dynamic_symbols());
        let defined = symbols
            .filter(|symbol| symbol.is_definition() && symbol.kind() == object::SymbolKind::Text);
        let bounds = |symbol: &object::Symbol| {
            symbol.address()..symbol.address().saturating_add(symbol.size())
        };
        defined.filter_map(|symbol| Some((wanted(symbol.name().ok()?)?, bounds(&symbol)))).collect()
    }

    /// The bounds of what it defines under each of these names, for other files or else in any way.
    pub fn globals<const COUNT: usize>(
        &self,
        names: [&str; COUNT],
        with_hidden: bool,
    ) -> [Option<Range<u64>>; COUNT] {
        let mut found = [const { None }; COUNT];
        let Ok(file) = object::File::parse(&*self.bytes) else { return found };
        let symbols = file.dynamic_symbols().chain(file.symbols().take_while(|_| with_hidden));
        for symbol in symbols.filter(|symbol| symbol.is_definition()) {
            let name = symbol.name_bytes().unwrap_or_default();
            if let Some(index) = names.iter().position(|wanted| wanted.as_bytes() == name) {
                found[index] =
                    Some(symbol.address()..symbol.address().saturating_add(symbol.size()));
            }
        }
        found
    }

    /// Whether it exports or imports this name.
    pub fn links(&self, name: &str) -> bool {
        let file = object::File::parse(&*self.bytes);
        file.is_ok_and(|file| file.dynamic_symbols().any(|symbol| symbol.name() == Ok(name)))
    }

    /// Whether it has a section of this name that is not empty.
    pub fn has_section(&self, name: &str) -> bool {
        self.section(name, false).is_some()
    }

    /// The bounds of the function that holds `address`, which even a stripped file gives.
    pub fn function_bounds(&self, address: u64) -> Option<Range<u64>> {
        self.unwind_tables().function_bounds(address)
    }

    /// Where in the file the byte at `address` is.
    fn offset_of(&self, address: u64) -> Option<usize> {
        let byte = self.code(address..address.saturating_add(1)).first()?;
        self.bytes.element_offset(byte)
    }

    fn go_table(&self) -> Option<&Arc<GoTable>> {
        self.go_table.get_or_init(|| GoTable::find(self).map(Arc::new)).as_ref()
    }

    /// The frame at an address, if that is in a function of Go's.
    pub(crate) fn go_frame(&self, address: u64) -> Option<GoFrame> {
        self.go_table()?.frame(address)
    }

    pub(crate) fn unwind_tables(&self) -> &UnwindTables {
        self.unwind_tables.get_or_init(|| UnwindTables::new(self))
    }

    /// A section of this file or else of its debug file, unpacked, with its address.
    pub(crate) fn section(&self, name: &str, try_debug_file: bool) -> Option<(u64, Bytes)> {
        let debug_file = || self.debug_file().filter(|_| try_debug_file);
        section(&self.bytes, name).or_else(|| section(&debug_file()?.bytes, name))
    }

    /// The build id of the file into which `dwz` has moved a part of its debug information.
    pub fn supplement_id(&self) -> Option<&[u8]> {
        Some(object::File::parse(&*self.bytes).ok()?.gnu_debugaltlink().ok()??.1)
    }

    /// The size of its separate debug file, if it has one.
    pub fn debug_file_size(&self) -> Option<usize> {
        Some(self.debug_file()?.bytes.len())
    }

    fn debug_file(&self) -> Option<&debug_file::DebugFile> {
        self.debug_file.get_or_init(|| debug_file::find(self)).as_ref()
    }
}

fn build_id<'a>(file: &object::File<'a>) -> &'a [u8] {
    file.build_id().ok().flatten().unwrap_or_default()
}

/// The most that a compressed section may claim to grow. zlib cannot pass 1,032 times.
const MAX_EXPANSION: u64 = 1032;

fn section(bytes: &Bytes, name: &str) -> Option<(u64, Bytes)> {
    struct Part(Bytes, Range<usize>);
    impl AsRef<[u8]> for Part {
        fn as_ref(&self) -> &[u8] {
            &self.0[self.1.clone()]
        }
    }

    let file = object::File::parse(&**bytes).ok()?;
    let section = file.section_by_name(name)?;
    let range = section.compressed_file_range().ok().filter(|range| range.compressed_size > 0)?;
    let stored = range.data(&**bytes).ok()?;
    let data = if range.format == object::CompressionFormat::None {
        let start = range.offset as usize;
        Bytes(Arc::new(Part(bytes.clone(), start..start + stored.data.len())))
    } else if range.uncompressed_size / MAX_EXPANSION <= range.compressed_size {
        stored.decompress().ok()?.into_owned().into()
    } else {
        return None;
    };
    Some((section.address(), data))
}
