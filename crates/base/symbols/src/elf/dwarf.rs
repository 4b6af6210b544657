//! Source lines and inlined calls, from DWARF.

use coreglass_model::event::{Function, Identity};
use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;
use gimli::{DwarfSections, EndianSlice, LittleEndian, SectionId};

use super::debug_file::{self, DebugFile};
use super::declarations::{Declarations, Place, Slice};
use super::positions::{Position, discriminators};
use super::split::SplitUnits;
use super::{Binary, Bytes, Types, section};
use crate::demangle::{bounded_name, identity, readable_name};
use crate::{Callee, InlinedCall, SourceLine, SourceRow};

struct Context<'a> {
    lookups: addr2line::Context<Slice<'a>>,
    split: &'a SplitUnits,
}

type Readers<'a> = (Context<'a>, Declarations<'a>);

struct Sections {
    own: DwarfSections<Bytes>,
    supplement: Option<DwarfSections<Bytes>>,
    split: SplitUnits,
}

self_cell::self_cell!(
    struct Parsed {
        owner: Sections,
        #[not_covariant]
        dependent: Readers,
    }
);

/// [`LineReader`](super::LineReader) says what each of its methods does.
pub struct DwarfReader {
    parsed: Parsed,
    names: Names,
    /// They are read when first needed.
    discriminators: Option<Vec<(u64, u32)>>,
}

/// Each file and function name is converted once, as one function has thousands of rows.
#[derive(Default)]
struct Names {
    files: HashMap<Box<str>, Arc<str>>,
    callees: HashMap<CalleeKey, Arc<Callee>>,
}

/// A callee's abstract entry or else its raw name, and the file of its code where it has no declaration.
type CalleeKey = (Result<Place, Box<[u8]>>, Option<Arc<str>>);

impl DwarfReader {
    pub fn open(binary: &Binary) -> Option<Self> {
        let own = DebugFile { bytes: binary.bytes.clone(), path: binary.path.clone() };
        let has_dwarf = |file: &&DebugFile| {
            use object::Object;
            object::File::parse(&*file.bytes).is_ok_and(|file| file.has_debug_symbols())
        };
        let file =
            Some(&own).filter(has_dwarf).or_else(|| binary.debug_file().filter(has_dwarf))?;
        let supplement = debug_file::find_supplement(&binary.root, file);
        let own = load(&file.bytes);
        let mut headers = own.borrow(|bytes| EndianSlice::new(bytes, LittleEndian)).units();
        let split = SplitUnits::new(binary, std::iter::from_fn(|| headers.next().ok()?).count());
        let sections =
            Sections { own, split, supplement: supplement.map(|file| load(&file.bytes)) };
        let parsed = Parsed::try_new(sections, |Sections { own, supplement, split }| {
            let dwarf = own.borrow_with_sup(supplement.as_ref(), |bytes| {
                EndianSlice::new(bytes, LittleEndian)
            });
            let dwarf = Arc::new(dwarf);
            addr2line::Context::from_arc_dwarf(dwarf.clone())
                .map(|lookups| (Context { lookups, split }, Declarations::new(dwarf)))
        });
        Some(Self { parsed: parsed.ok()?, names: Names::default(), discriminators: None })
    }

    pub fn types(&self) -> Types {
        self.parsed.with_dependent(|_, (_, declarations)| Types::read(&declarations.dwarf))
    }

    pub fn rows(&mut self, range: Range<u64>) -> Vec<SourceRow> {
        let names = &mut self.names;
        self.parsed.with_dependent_mut(|_, (context, declarations)| {
            let mut rows: Vec<SourceRow> = Vec::new();
            let found =
                context.lookups.find_location_range(range.start, range.end).into_iter().flatten();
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

    pub fn positions(&mut self, address: u64) -> Vec<Position> {
        let Self { parsed, names, discriminators: rows } = self;
        parsed.with_dependent_mut(|_, (context, declarations)| {
            let rows = rows.get_or_insert_with(|| discriminators(&declarations.dwarf));
            let row = rows[..rows.partition_point(|&(start, _)| start <= address)].last();
            let mut inner = row.map_or(0, |&(_, discriminator)| discriminator);
            let position = |(place, raw, source): (Option<Place>, &[u8], SourceLine)| {
                let [first_line, of_call] = declarations.line_and_discriminator(place?);
                let (function, line) = (String::from_utf8_lossy(raw).into(), source.line);
                Some(Position {
                    function,
                    first_line,
                    line,
                    discriminator: std::mem::replace(&mut inner, of_call),
                })
            };
            names
                .frames(context, address)
                .into_iter()
                .map(position)
                .collect::<Option<_>>()
                .unwrap_or_default()
        })
    }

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
        let Context { lookups, split } = context;
        // The entries of a split unit are in another file, where declarations are not read.
        let unit = split
            .resolve(lookups.find_dwarf_and_unit(address))
            .filter(|unit| unit.dwo_id.is_none());
        let unit_start = unit.map(|unit| unit.header.offset().0);
        let (mut all, mut frames) = (Vec::new(), split.resolve(lookups.find_frames(address)));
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
            let key = place.ok_or_else(|| Box::from(*raw));
            let declared = self.callees.entry((key.clone(), None)).or_insert_with(|| {
                let by_name = || identity(&String::from_utf8_lossy(raw), 0, false, None);
                let identity = place.map_or_else(by_name, |place| declarations.identity(place));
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
                    .entry((key, Some(own.file.clone())))
                    .or_insert_with(with_file)
                    .clone();
            }
            InlinedCall { callee, site: site.clone() }
        };
        frames.array_windows().rev().map(call).collect()
    }
}
