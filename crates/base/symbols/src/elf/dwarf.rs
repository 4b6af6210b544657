//! Source lines and inlined calls, from DWARF.

use coreglass_model::event::{Function, Identity};
use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;
use gimli::{DwarfSections, EndianSlice, LittleEndian, SectionId};

use super::debug_file::{self, DebugFile};
use super::declarations::{Declarations, Place, Slice};
use super::{Binary, Bytes, Types, section};
use crate::demangle::{bounded_name, readable_name};
use crate::{Callee, InlinedCall, SourceLine, SourceRow};

type Context<'a> = addr2line::Context<Slice<'a>>;
type Readers<'a> = (Context<'a>, Declarations<'a>);

struct Sections {
    own: DwarfSections<Bytes>,
    supplement: Option<DwarfSections<Bytes>>,
}

self_cell::self_cell!(
    struct Parsed {
        owner: Sections,
        #[not_covariant]
        dependent: Readers,
    }
);

/// A binary's debug information, ready to be asked about addresses.
pub struct LineReader {
    parsed: Parsed,
    names: Names,
}

/// Each file and function name is converted once, as one function has thousands of rows.
#[derive(Default)]
struct Names {
    files: HashMap<Box<str>, Arc<str>>,
    callees: HashMap<CalleeKey, Arc<Callee>>,
}

/// A callee's abstract entry, and the file of its code where it has no declaration.
type CalleeKey = (Option<Place>, Option<Arc<str>>);

impl LineReader {
    /// Unpacks and indexes the debug information, if the binary has any. This is slow.
    pub fn open(binary: &Binary) -> Option<Self> {
        let own = DebugFile { bytes: binary.bytes.clone(), path: binary.path.clone() };
        let has_dwarf = |file: &&DebugFile| {
            use object::Object;
            object::File::parse(&*file.bytes).is_ok_and(|file| file.has_debug_symbols())
        };
        let file =
            Some(&own).filter(has_dwarf).or_else(|| binary.debug_file().filter(has_dwarf))?;
        let supplement = debug_file::find_supplement(&binary.root, file);
        let sections = Sections {
            own: load(&file.bytes),
            supplement: supplement.map(|file| load(&file.bytes)),
        };
        let parsed = Parsed::try_new(sections, |Sections { own, supplement }| {
            let dwarf = own.borrow_with_sup(supplement.as_ref(), |bytes| {
                EndianSlice::new(bytes, LittleEndian)
            });
            let dwarf = Arc::new(dwarf);
            Context::from_arc_dwarf(dwarf.clone())
                .map(|context| (context, Declarations::new(dwarf)))
        });
        Some(Self { parsed: parsed.ok()?, names: Names::default() })
    }

    /// Reads all of the file's types. This is slow.
    pub fn types(&self) -> Types {
        self.parsed.with_dependent(|_, (_, declarations)| Types::read(&declarations.dwarf))
    }

    /// The rows that cover `range`, in order and cut to it. Code with no line has no row.
    pub fn rows(&mut self, range: Range<u64>) -> Vec<SourceRow> {
        let names = &mut self.names;
        self.parsed.with_dependent_mut(|_, (context, declarations)| {
            let mut rows: Vec<SourceRow> = Vec::new();
            let found = context.find_location_range(range.start, range.end).into_iter().flatten();
            for (address, length, location) in found {
                let start = address.max(rows.last().map_or(range.start, |row| row.range.end));
                let end = address.saturating_add(length).min(range.end);
                if start >= end {
                    continue;
                }
                let source = names.line(Some(&location));
                let inlined = names.inlined_calls(context, declarations, start);
                match rows.last_mut() {
                    Some(last)
                        if last.range.end == start
                            && (&last.source, &last.inlined) == (&source, &inlined) =>
                    {
                        last.range.end = end;
                    }
                    _ => rows.push(SourceRow { range: start..end, source, inlined }),
                }
            }
            rows
        })
    }

    /// A function that its symbols have identified, with what more is known here, if anything.
    pub fn complete(&mut self, mut function: Function) -> Option<Function> {
        let names = &mut self.names;
        self.parsed.with_dependent_mut(|_, (context, declarations)| {
            let (place, _, line) = names.frames(context, function.start).pop()?;
            let from_symbol = function.identity.take()?;
            let is_plain = |name: &str| from_symbol.path.is_empty() && !name.contains("::");
            // An alias in C has no definition of its own, and a function that was folded has one.
            function.owners.retain(|owner| !is_plain(owner) || declarations.defines(owner));
            function.owners.truncate(if function.owners.len() > 1 { usize::MAX } else { 0 });
            let declared = place
                .map(|place| declarations.identity(place))
                .filter(|identity| identity.line > 0);
            function.identity = Some(match declared {
                Some(declared) => Identity { instance: from_symbol.instance, ..declared },
                None if line.file.is_empty() => from_symbol,
                None => Identity { file: line.file.to_string(), ..from_symbol },
            });
            Some(function)
        })
    }
}

fn load(file: &Bytes) -> DwarfSections<Bytes> {
    use SectionId as S;
    let Ok(sections) = DwarfSections::load(|id| {
        // Large, often compressed, and of no use for lines.
        let skipped = matches!(
            id,
            S::DebugLoc | S::DebugLocLists | S::DebugMacinfo | S::DebugMacro | S::DebugTypes
        );
        let found = if skipped { None } else { section(file, id.name()) };
        Ok::<_, std::convert::Infallible>(
            found.map_or_else(|| Vec::new().into(), |(_, bytes)| bytes),
        )
    });
    sections
}

impl Names {
    fn line(&mut self, location: Option<&addr2line::Location>) -> SourceLine {
        let Some(addr2line::Location { file: Some(path), line, .. }) = location else {
            return SourceLine::default();
        };
        let file = self.files.get(*path).cloned().unwrap_or_else(|| {
            let file: Arc<str> = bounded_name(path.as_bytes()).into();
            self.files.insert((*path).into(), file.clone());
            file
        });
        SourceLine { file, line: line.unwrap_or(0) }
    }

    /// The functions at an address, innermost first: each one's entry and raw name, and its line.
    fn frames<'a>(
        &mut self,
        context: &Context<'a>,
        address: u64,
    ) -> Vec<(Option<Place>, &'a [u8], SourceLine)> {
        let unit = context.find_dwarf_and_unit(address).skip_all_loads();
        let unit_start = unit.map(|unit| unit.header.offset().0);
        let (mut all, mut frames) = (Vec::new(), context.find_frames(address).skip_all_loads());
        while let Ok(Ok(Some(frame))) = frames.as_mut().map(|frames| frames.next()) {
            let place = unit_start
                .zip(frame.dw_die_offset)
                .map(|(start, offset)| Place(false, start + offset.0));
            let raw = frame.function.map_or(&b"[unnamed]"[..], |function| function.name.slice());
            all.push((place, raw, self.line(frame.location.as_ref())));
        }
        all
    }

    fn inlined_calls<'a>(
        &mut self,
        context: &Context<'a>,
        declarations: &mut Declarations<'a>,
        address: u64,
    ) -> Vec<InlinedCall> {
        let frames = self.frames(context, address);
        // Each frame's line is where it calls the one before.
        let call = |[(place, raw, own), (.., site)]: &[(Option<Place>, &[u8], SourceLine); 2]| {
            let place = place.map(|place| declarations.origin(place));
            let declared = self.callees.entry((place, None)).or_insert_with(|| {
                let identity = place.map(|place| declarations.identity(place)).unwrap_or_default();
                Arc::new(Callee { name: readable_name(raw), identity })
            });
            let mut callee = declared.clone();
            if callee.identity.line == 0 {
                let with_file = || {
                    let identity =
                        Identity { file: own.file.to_string(), ..callee.identity.clone() };
                    Arc::new(Callee { name: callee.name.clone(), identity })
                };
                callee = self
                    .callees
                    .entry((place, Some(own.file.clone())))
                    .or_insert_with(with_file)
                    .clone();
            }
            InlinedCall { callee, site: site.clone() }
        };
        frames.array_windows().rev().map(call).collect()
    }
}
