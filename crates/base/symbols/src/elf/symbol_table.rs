//! The named functions or variables of a binary, from all of its symbol tables.

use coreglass_model::event::Function;
use std::ops::Range;

use foldhash::HashSet;
use object::{Object, ObjectSection, ObjectSymbol, SectionKind, SymbolKind};

use super::{Binary, Bytes, debug_file, folded, labels, plt};
use crate::Symbol;
use crate::demangle::{Piece, identity, piece, readable_name};

/// Names stay in the mapped file and are demangled on demand, so a symbol costs 32 bytes.
#[derive(Clone, Copy, Default)]
struct Entry {
    start: u64,
    name_offset: u64,
    size: u32,
    name_length: u16,
    /// Which of the table's files has the name.
    file: u8,
    /// Among names for one address, the lowest wins.
    rank: u8,
    /// For a local symbol, the number of its source file among [`SymbolTable::units`], from 1.
    unit: u32,
    is_local: bool,
    is_weak: bool,
}

pub struct SymbolTable {
    files: Vec<Bytes>,
    entries: Vec<Entry>,
    /// The other symbols at the addresses of those, in order.
    aliases: Vec<Entry>,
    /// The name of each object file's source, as far as the tables give those.
    units: Vec<String>,
    stubs: Vec<Symbol>,
}

impl SymbolTable {
    pub fn of_functions(binary: &Binary) -> Self {
        // Assembly often leaves the type out.
        let (mut table, code_ranges) = Self::load(binary, &[SymbolKind::Text, SymbolKind::Unknown]);
        size_labels(&mut table.entries, &code_ranges, binary);
        table.stubs = plt::stubs(binary, |address| table.find(address).map(|symbol| symbol.name));
        table
    }

    pub fn of_variables(binary: &Binary) -> Self {
        // GCC for Arm gives some static variables a size and no type.
        let (mut table, _) = Self::load(binary, &[SymbolKind::Data, SymbolKind::Unknown]);
        table.entries.retain(|entry| entry.size > 0);
        table
    }

    /// Gives the bounds of the sections of code too.
    fn load(binary: &Binary, kinds: &[SymbolKind]) -> (Self, Vec<Range<u64>>) {
        let more = binary.debug_file().map(|debug_file| debug_file.bytes.clone());
        let more = more.or_else(|| debug_file::embedded_symbols(binary));
        let files: Vec<Bytes> = [binary.bytes.clone()].into_iter().chain(more).collect();
        let mut entries = Vec::new();
        let (mut code_ranges, mut units) = (Vec::new(), Vec::new());
        for (index, bytes) in (0..).zip(&files) {
            let Ok(file) = object::File::parse(&**bytes) else { continue };
            let code = file.sections().filter(|section| section.kind() == SectionKind::Text);
            code_ranges.extend(code.map(|s| s.address()..s.address().saturating_add(s.size())));
            let is_untyped_code = |symbol: &object::Symbol| {
                symbol.kind() == SymbolKind::Unknown
                    && code_ranges.iter().any(|code| code.contains(&symbol.address()))
            };
            // An object file's local symbols follow the one that names its source.
            let mut unit = 0;
            for symbol in file.symbols().chain(file.dynamic_symbols()) {
                if symbol.kind() == SymbolKind::File {
                    let name = symbol.name().ok().filter(|name| !name.starts_with('<'));
                    units.push(name.unwrap_or_default().to_owned());
                    unit = units.len() as u32;
                } else if kinds.contains(&symbol.kind())
                    && (kinds.contains(&SymbolKind::Text) || !is_untyped_code(&symbol))
                {
                    entries.extend(entry(&symbol, bytes, index, unit));
                }
            }
        }
        if let Some(table) = binary.go_table().filter(|_| kinds.contains(&SymbolKind::Text)) {
            // Where Go's own symbols are left, they are the more exact in their sizes.
            let known = HashSet::from_iter(entries.iter().map(|entry| entry.start));
            let missing =
                table.functions_from(0).filter(|function| !known.contains(&function.range.start));
            entries.extend(missing.filter_map(|function| {
                let name = table.name(&function)?;
                Some(Entry {
                    start: function.range.start,
                    name_offset: binary.bytes.element_offset(name.first()?)? as u64,
                    size: u32::try_from(function.range.end.checked_sub(function.range.start)?)
                        .ok()?,
                    name_length: u16::try_from(name.len()).ok()?,
                    ..Entry::default()
                })
            }));
        }
        entries.sort_unstable_by_key(|e| (e.start, e.size == 0, e.rank, e.name_length));
        let mut aliases = Vec::new();
        entries.dedup_by(|alias, first| {
            aliases
                .extend((alias.start == first.start && alias.size == first.size).then_some(*alias));
            alias.start == first.start
        });
        (Self { files, entries, aliases, units, stubs: Vec::new() }, code_ranges)
    }

    fn raw_name(&self, entry: &Entry) -> &[u8] {
        let rest = self.files[usize::from(entry.file)].get(entry.name_offset as usize..);
        rest.and_then(|rest| rest.get(..entry.name_length.into())).unwrap_or_default()
    }

    pub fn linker_name(&self, start: u64) -> Option<std::borrow::Cow<'_, str>> {
        let at = self.entries.binary_search_by_key(&start, |entry| entry.start).ok()?;
        Some(String::from_utf8_lossy(self.raw_name(&self.entries[at])))
    }

    pub fn identify(&self, function: &mut Function) -> bool {
        let found = self.entries.binary_search_by_key(&function.start, |entry| entry.start);
        let is_stub = self.stubs.binary_search_by_key(&function.start, |stub| stub.start).is_ok();
        let Some(entry) = found.ok().filter(|_| !is_stub).map(|at| &self.entries[at]) else {
            return false;
        };
        let name = |entry| String::from_utf8_lossy(self.raw_name(entry));
        let unit = entry.unit.checked_sub(1).map(|at| (at, self.units[at as usize].as_str()));
        function.identity = Some(identity(&name(entry), entry.start, entry.is_local, unit));
        let aliases = self.aliases
            [self.aliases.partition_point(|alias| alias.start < entry.start)..]
            .iter()
            .take_while(|alias| alias.start == entry.start && alias.size > 0);
        function.owners =
            folded::owners([entry].into_iter().chain(aliases).map(|one| (name(one), one.is_weak)));
        true
    }

    /// From the end of the symbol before `address` to the start of the next.
    pub fn gap(&self, address: u64) -> Range<u64> {
        let (before, after) =
            self.entries.split_at(self.entries.partition_point(|entry| entry.start <= address));
        let start = before.last().map_or(0, |entry| entry.start.saturating_add(entry.size.into()));
        start..after.first().map_or(u64::MAX, |entry| entry.start)
    }

    pub fn all(&self) -> impl Iterator<Item = Symbol> {
        self.entries.iter().filter_map(|entry| self.find(entry.start))
    }

    pub fn find(&self, address: u64) -> Option<Symbol> {
        let stub = self.stubs[..self.stubs.partition_point(|stub| stub.start <= address)].last();
        if let Some(stub) = stub.filter(|stub| address - stub.start < stub.size) {
            return Some(stub.clone());
        }
        let before = &self.entries[..self.entries.partition_point(|entry| entry.start <= address)];
        let entry = before.last().filter(|entry| address - entry.start < entry.size.into())?;
        let name = readable_name(self.raw_name(entry));
        Some(Symbol { start: entry.start, size: entry.size.into(), name })
    }

    /// A function's namespace and template arguments may be left out, and its parameters given. Any
    /// of its aliases counts, and so the files' own tables are searched.
    pub fn starts_of(&self, wanted: &str) -> Vec<u64> {
        let bare = |name: &str| {
            name.split(['<', '(']).next().filter(|bare| !bare.is_empty()).unwrap_or(name).to_owned()
        };
        let wanted_bare = bare(wanted);
        // Demangling is slow, and every mangling keeps the function's own identifier as it is.
        let word = wanted_bare
            .rsplit(|c: char| !c.is_ascii_alphanumeric() && c != '_')
            .next()
            .unwrap_or("");
        let word = if wanted.contains("operator") { "" } else { word };
        let is_it = |raw: &str| {
            raw == wanted
                || raw.contains(word) && piece(raw) != Some(Piece::Cold) && {
                    let name = readable_name(raw.as_bytes());
                    let without_arguments = wanted
                        .split('(')
                        .next()
                        .filter(|short| !short.is_empty())
                        .unwrap_or(wanted);
                    let ends_path = |name: &str| {
                        name.strip_suffix(without_arguments)
                            .is_some_and(|path| path.is_empty() || path.ends_with("::"))
                    };
                    name == wanted
                        || ends_path(&name)
                        || name.ends_with('>') && ends_path(&bare(&name))
                }
        };
        let mut starts = Vec::new();
        for file in self.files.iter().filter_map(|bytes| object::File::parse(&**bytes).ok()) {
            let symbols = file.symbols().chain(file.dynamic_symbols());
            let defined =
                symbols.filter(|s| s.section_index().is_some() && s.kind() != SymbolKind::Data);
            starts.extend(defined.filter(|s| s.name().is_ok_and(is_it)).map(|s| s.address()));
        }
        // A stripped Go program has its names elsewhere.
        let unlisted = self
            .entries
            .iter()
            .filter(|entry| starts.is_empty() && self.raw_name(entry) == wanted.as_bytes());
        starts.extend(Vec::from_iter(unlisted.map(|entry| entry.start)));
        starts
    }
}

fn entry(symbol: &object::Symbol, bytes: &[u8], file: u8, unit: u32) -> Option<Entry> {
    let name = symbol.name_bytes().ok()?;
    // `$x` and `.L1` only mark places.
    if symbol.section_index().is_none() || matches!(name, [] | [b'$' | b'.', ..]) {
        return None;
    }
    // `malloc` is what people call `__GI___libc_malloc`.
    let underscores = name.iter().take(3).take_while(|&&byte| byte == b'_').count() as u8;
    let thumb_bit = u64::from(bytes.get(18..20) == Some(&[40, 0]));
    Some(Entry {
        start: symbol.address() & !thumb_bit,
        name_offset: (name.as_ptr().addr().checked_sub(bytes.as_ptr().addr())?) as u64,
        size: u32::try_from(symbol.size()).unwrap_or(u32::MAX),
        name_length: u16::try_from(name.len()).unwrap_or(u16::MAX),
        file,
        rank: underscores * 2 + u8::from(symbol.is_local()),
        unit: if symbol.is_local() { unit } else { 0 },
        is_local: symbol.is_local(),
        is_weak: symbol.is_weak(),
    })
}

/// Drops labels that lie inside a function or outside code, and gives the others a size.
fn size_labels(entries: &mut Vec<Entry>, code_ranges: &[Range<u64>], binary: &Binary) {
    let section_of = |address| code_ranges.iter().find(|range| range.contains(&address));
    let mut covered_to = 0;
    entries.retain(|entry| {
        let keep =
            entry.size > 0 || (entry.start >= covered_to && section_of(entry.start).is_some());
        covered_to = covered_to.max(entry.start.saturating_add(entry.size.into()));
        keep
    });
    let is_stripped = !entries.iter().any(|entry| entry.is_local);
    let mut next_start = u64::MAX;
    for entry in entries.iter_mut().rev() {
        if entry.size == 0 {
            // The unwind table stops a label from claiming the stripped functions after it.
            let function_end = binary.function_bounds(entry.start).map(|bounds| bounds.end);
            let end = function_end.or(section_of(entry.start).map(|section| section.end));
            let mut end = end.unwrap_or(entry.start).min(next_start);
            if function_end.is_none() {
                end = labels::end(binary, entry.start..end, is_stripped);
            }
            let size = end.saturating_sub(entry.start);
            entry.size = u32::try_from(size).unwrap_or(u32::MAX);
        }
        next_start = entry.start;
    }
}
