//! Source lines and inlined calls, from DWARF.

use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;
use gimli::{DwarfSections, EndianSlice, LittleEndian, SectionId};

use super::debug_file::{self, DebugFile};
use super::{Binary, Bytes, section};
use crate::demangle::{bounded_name, readable_name};
use crate::{InlinedCall, SourceLine, SourceRow};

type Context<'a> = addr2line::Context<EndianSlice<'a, LittleEndian>>;

struct Sections {
    own: DwarfSections<Bytes>,
    supplement: Option<DwarfSections<Bytes>>,
}

self_cell::self_cell!(
    struct Parsed {
        owner: Sections,
        #[not_covariant]
        dependent: Context,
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
    functions: HashMap<Box<[u8]>, Arc<str>>,
}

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
            Context::from_dwarf(dwarf)
        });
        Some(Self { parsed: parsed.ok()?, names: Names::default() })
    }

    /// The rows that cover `range`, in order and cut to it. Code with no line has no row.
    pub fn rows(&mut self, range: Range<u64>) -> Vec<SourceRow> {
        let names = &mut self.names;
        self.parsed.with_dependent(|_, context| {
            let mut rows: Vec<SourceRow> = Vec::new();
            let found = context.find_location_range(range.start, range.end).into_iter().flatten();
            for (address, length, location) in found {
                let start = address.max(rows.last().map_or(range.start, |row| row.range.end));
                let end = address.saturating_add(length).min(range.end);
                if start >= end {
                    continue;
                }
                let source = names.line(Some(&location));
                let inlined = names.inlined_calls(context, start);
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

    fn function(&mut self, raw: &[u8]) -> Arc<str> {
        self.functions.get(raw).cloned().unwrap_or_else(|| {
            let name: Arc<str> = readable_name(raw).into();
            self.functions.insert(raw.into(), name.clone());
            name
        })
    }

    fn inlined_calls(&mut self, context: &Context, address: u64) -> Vec<InlinedCall> {
        let mut calls = Vec::new();
        let Ok(mut frames) = context.find_frames(address).skip_all_loads() else { return calls };
        // Frames come innermost first, and each one's location is where it calls the one before.
        let mut callee = None;
        while let Ok(Some(frame)) = frames.next() {
            if let Some(name) = callee {
                calls.push(InlinedCall { name, site: self.line(frame.location.as_ref()) });
            }
            callee = Some(self.function(frame.function.map_or(b"[unnamed]", |f| f.name.slice())));
        }
        calls.reverse();
        calls
    }
}
