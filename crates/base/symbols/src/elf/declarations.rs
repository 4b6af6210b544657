//! What DWARF says a function is: its scopes, its parameters and where it is declared.

use std::path::{Component, PathBuf};
use std::sync::Arc;

use coreglass_model::event::Identity;
use foldhash::{HashMap, HashSet};
use gimli::{AttributeValue, DebugInfoOffset, DwAt, DwTag, EndianSlice, LittleEndian, UnitOffset};

use crate::demangle::{bounded_name, cpp_signature, readable_name};

pub type Slice<'a> = EndianSlice<'a, LittleEndian>;
type Entry<'a> = gimli::DebuggingInformationEntry<Slice<'a>>;

/// A chain of references in a sound file is far shorter.
const MOST_STEPS: usize = 16;
/// Units are parsed again once so many are held.
const MOST_UNITS: usize = 256;
const CLOSURE: &str = "{{closure}}";

/// An entry, by whether it is in the supplementary file and by its offset there.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Place(pub bool, pub usize);

struct Unit<'a> {
    unit: gimli::Unit<Slice<'a>>,
    is_supplement: bool,
    /// The scope that each function, type and namespace is in. It is made when first needed.
    parents: std::sync::OnceLock<HashMap<UnitOffset, UnitOffset>>,
}

/// An entry with its unit.
type Found<'a> = (Arc<Unit<'a>>, Entry<'a>);

pub struct Declarations<'a> {
    pub dwarf: Arc<gimli::Dwarf<Slice<'a>>>,
    /// Where each unit starts, in the file itself and in the supplement.
    starts: [Vec<usize>; 2],
    units: HashMap<Place, Option<Arc<Unit<'a>>>>,
    /// The names of all functions that are defined. It is made when first needed.
    defined: Option<HashSet<&'a [u8]>>,
}

impl<'a> Declarations<'a> {
    pub fn new(dwarf: Arc<gimli::Dwarf<Slice<'a>>>) -> Self {
        let starts = [Some(&*dwarf), dwarf.sup()].map(|file| {
            let mut headers = file.map(|file| file.units());
            std::iter::from_fn(|| headers.as_mut()?.next().ok()?)
                .map(|header| header.offset().0)
                .collect()
        });
        Self { dwarf, starts, units: HashMap::default(), defined: None }
    }

    /// The entry that an inlined call or a copy of a function is an instance of.
    pub fn origin(&mut self, place: Place) -> Place {
        let found = self.find(place);
        found.and_then(|found| reference(&found, gimli::DW_AT_abstract_origin)).unwrap_or(place)
    }

    /// The line of a function's declaration, and if it is inlined the discriminator of its call.
    pub fn line_and_discriminator(&mut self, place: Place) -> [u32; 2] {
        let number =
            |(_, entry): &Found<'a>, name| Some(entry.attr_value(name)?.udata_value()? as u32);
        let line = self.chain(place).iter().find_map(|found| number(found, gimli::DW_AT_decl_line));
        let discriminator =
            self.find(place).and_then(|call| number(&call, gimli::DW_AT_GNU_discriminator));
        [line, discriminator].map(Option::unwrap_or_default)
    }

    /// It has no `line` if the function's declaration is not described.
    pub fn identity(&mut self, place: Place) -> Identity {
        let chain = self.chain(place);
        let number =
            |name| chain.iter().find_map(|(_, entry)| entry.attr_value(name)?.udata_value());
        let linkage = self
            .text(&chain, gimli::DW_AT_linkage_name)
            .or_else(|| self.text(&chain, gimli::DW_AT_MIPS_linkage_name));
        let name = self.text(&chain, gimli::DW_AT_name).unwrap_or_default();
        let (path, arguments) = match (
            linkage.as_deref().map(|raw| (raw, cpp_signature(raw))),
            chain.first().and_then(language),
        ) {
            (Some((_, Some(signature))), _) => signature,
            (linkage, Some(gimli::DW_LANG_Rust)) => {
                self.rust_signature(&chain, linkage.map(|(raw, _)| raw), &name)
            }
            (None, Some(language)) if is_cpp(language) => {
                ([self.scopes(&chain), vec![name]].concat().join("::"), self.parameters(&chain))
            }
            _ => (name, String::new()),
        };
        // GCC says where a lambda is only of its type.
        let declared = match number(gimli::DW_AT_decl_line) {
            Some(_) => chain.clone(),
            None => Vec::from_iter(self.parent(&chain).filter(|(_, entry)| is_type(entry.tag()))),
        };
        let number =
            |name| declared.iter().find_map(|(_, entry)| entry.attr_value(name)?.udata_value());
        Identity {
            path: bounded_name(path.as_bytes()),
            arguments: bounded_name(arguments.as_bytes()),
            file: declared.iter().find_map(|found| self.file(found)).unwrap_or_default(),
            line: number(gimli::DW_AT_decl_line).unwrap_or(0) as u32,
            column: number(gimli::DW_AT_decl_column).unwrap_or(0) as u32,
            instance: 0,
        }
    }

    /// Whether a function of this plain name is defined, rather than being another's alias.
    pub fn defines(&mut self, name: &str) -> bool {
        let dwarf = &self.dwarf;
        let defined =
            self.defined.get_or_insert_with(|| {
                let (mut names, mut headers) = (HashSet::default(), dwarf.units());
                while let Ok(Some(header)) = headers.next() {
                    let Ok(unit) = dwarf.unit(header) else { continue };
                    let mut entries = unit.entries();
                    while let Ok(Some(entry)) = entries.next_dfs() {
                        if entry.tag() == gimli::DW_TAG_subprogram
                            && !entry.has_attr(gimli::DW_AT_declaration)
                        {
                            let name = entry.attr_value(gimli::DW_AT_name);
                            names.extend(name.and_then(|name| {
                                Some(dwarf.attr_string(&unit, name).ok()?.slice())
                            }));
                        }
                    }
                }
                names
            });
        defined.contains(name.as_bytes())
    }

    fn file_of(&self, unit: &Unit) -> &gimli::Dwarf<Slice<'a>> {
        self.dwarf.sup().filter(|_| unit.is_supplement).unwrap_or(&self.dwarf)
    }

    fn find(&mut self, Place(is_supplement, offset): Place) -> Option<Found<'a>> {
        let starts = &self.starts[usize::from(is_supplement)];
        let start = *starts[..starts.partition_point(|&start| start <= offset)].last()?;
        if self.units.len() >= MOST_UNITS {
            self.units.clear();
        }
        let unit = self.units.entry(Place(is_supplement, start)).or_insert_with(|| {
            let file = if is_supplement { self.dwarf.sup()? } else { &self.dwarf };
            let unit =
                file.unit(file.debug_info.header_from_offset(DebugInfoOffset(start)).ok()?).ok()?;
            Some(Arc::new(Unit { unit, is_supplement, parents: Default::default() }))
        });
        let unit = unit.clone()?;
        let entry = unit.unit.entry(UnitOffset(offset - start)).ok()?;
        Some((unit, entry))
    }

    /// An entry, then the abstract function that it is a copy of, then that one's declaration.
    fn chain(&mut self, place: Place) -> Vec<Found<'a>> {
        let first = self.find(place);
        let next = |found: &Found<'a>| {
            let place = reference(found, gimli::DW_AT_abstract_origin);
            self.find(place.or_else(|| reference(found, gimli::DW_AT_specification))?)
        };
        let mut chain = Vec::from_iter(std::iter::successors(first, next).take(MOST_STEPS));
        // Link-time optimisation puts copies in units of its own, which know no language.
        chain.drain(
            ..chain
                .iter()
                .take_while(|found| reference(found, gimli::DW_AT_abstract_origin).is_some())
                .count()
                .min(chain.len().saturating_sub(1)),
        );
        chain
    }

    fn text(&self, chain: &[Found<'a>], name: DwAt) -> Option<String> {
        chain.iter().find_map(|(unit, entry)| {
            Some(bounded_name(
                self.file_of(unit).attr_string(&unit.unit, entry.attr_value(name)?).ok()?.slice(),
            ))
        })
    }

    /// Spelled in one way, as units reach one header by different paths.
    fn file(&self, (unit, entry): &Found<'a>) -> Option<String> {
        let AttributeValue::FileIndex(index) = entry.attr_value(gimli::DW_AT_decl_file)? else {
            return None;
        };
        let header = unit.unit.line_program.as_ref()?.header();
        let file = header.file(index)?;
        let named = [file.directory(header), Some(file.path_name())].into_iter().flatten();
        let named =
            named.filter_map(|value| self.file_of(unit).attr_string(&unit.unit, value).ok());
        let whole = PathBuf::from_iter(
            unit.unit.comp_dir.into_iter().chain(named).map(|part| bounded_name(part.slice())),
        );
        let mut path = PathBuf::new();
        for component in whole.components().filter(|&component| component != Component::CurDir) {
            if component != Component::ParentDir || !path.pop() {
                path.push(component);
            }
        }
        Some(path.to_string_lossy().into_owned())
    }

    /// The scope that a chain's declaration is in.
    fn parent(&self, chain: &[Found<'a>]) -> Option<Found<'a>> {
        let (unit, entry) = chain.last()?;
        let parent = *unit.parents.get_or_init(|| parents(&unit.unit)).get(&entry.offset())?;
        Some((unit.clone(), unit.unit.entry(parent).ok()?))
    }

    /// The names of the scopes around a declaration, outermost first.
    fn scopes(&mut self, chain: &[Found<'a>]) -> Vec<String> {
        let (mut scopes, mut chain) = (Vec::new(), chain.to_vec());
        while let Some((unit, entry)) = self.parent(&chain).filter(|_| scopes.len() < MOST_STEPS) {
            chain = self
                .chain(Place(unit.is_supplement, unit.unit.header.offset().0 + entry.offset().0));
            scopes.push(self.text(&chain, gimli::DW_AT_name).unwrap_or_else(
                || match entry.tag() {
                    gimli::DW_TAG_namespace => "(anonymous namespace)".into(),
                    _ => "{lambda}".into(),
                },
            ));
        }
        scopes.reverse();
        scopes
    }

    /// A symbol calls every closure the same and has no type arguments, and DWARF has both.
    fn rust_signature(
        &mut self,
        chain: &[Found<'a>],
        linkage: Option<&str>,
        name: &str,
    ) -> (String, String) {
        let (bare, arguments) = name.split_at(name.find('<').unwrap_or(name.len()));
        let Some(linkage) = linkage else {
            return ([self.scopes(chain), vec![bare.into()]].concat().join("::"), arguments.into());
        };
        let mut path = readable_name(linkage.as_bytes());
        if linkage.starts_with("_R") {
            return (path, String::new());
        } else if path.contains(CLOSURE) {
            let scopes = [self.scopes(chain), vec![bare.into()]].concat();
            for closure in
                scopes.iter().filter(|scope| scope.starts_with('{') && !scope.starts_with("{impl"))
            {
                path = path.replacen(CLOSURE, closure, 1);
            }
        }
        (path, arguments.into())
    }

    /// Those of a C++ function that has no linkage name to tell them.
    fn parameters(&mut self, chain: &[Found<'a>]) -> String {
        let Some((unit, declaration)) = chain.last() else { return String::new() };
        let (mut types, mut qualifier) = (Vec::new(), "");
        if let Ok(mut tree) = unit.unit.entries_tree(Some(declaration.offset()))
            && let Ok(root) = tree.root()
        {
            let mut children = root.children();
            while let Ok(Some(child)) = children.next() {
                if child.entry().tag() != gimli::DW_TAG_formal_parameter {
                    continue;
                }
                let name = self.type_name(&(unit.clone(), child.entry().clone()), MOST_STEPS);
                match child.entry().has_attr(gimli::DW_AT_artificial) {
                    true if name.contains(" const*") => qualifier = " const",
                    true => {}
                    false => {
                        types.push(name.strip_suffix(" const").map_or(name.clone(), Into::into))
                    }
                }
            }
        }
        format!("({}){qualifier}", types.join(", "))
    }

    /// The type that an entry has or modifies.
    fn type_name(&mut self, typed: &Found<'a>, steps: usize) -> String {
        let found = reference(typed, gimli::DW_AT_type)
            .filter(|_| steps > 0)
            .and_then(|place| self.find(place));
        let Some(found) = found else { return "void".into() };
        let suffix = match found.1.tag() {
            gimli::DW_TAG_pointer_type => "*",
            gimli::DW_TAG_reference_type => "&",
            gimli::DW_TAG_rvalue_reference_type => "&&",
            gimli::DW_TAG_const_type => " const",
            gimli::DW_TAG_volatile_type => " volatile",
            gimli::DW_TAG_restrict_type => "",
            gimli::DW_TAG_array_type => "[]",
            gimli::DW_TAG_subroutine_type => "()",
            _ => return self.text(&[found], gimli::DW_AT_name).unwrap_or("{unnamed}".into()),
        };
        self.type_name(&found, steps - 1) + suffix
    }
}

fn reference((unit, entry): &Found, name: DwAt) -> Option<Place> {
    Some(match entry.attr_value(name)? {
        AttributeValue::UnitRef(offset) => {
            Place(unit.is_supplement, unit.unit.header.offset().0.checked_add(offset.0)?)
        }
        AttributeValue::DebugInfoRef(offset) => Place(unit.is_supplement, offset.0),
        AttributeValue::DebugInfoRefSup(offset) => Place(true, offset.0),
        _ => return None,
    })
}

fn language((unit, _): &Found) -> Option<gimli::DwLang> {
    let root = unit.unit.entry(unit.unit.header.root_offset()).ok()?;
    match root.attr_value(gimli::DW_AT_language)? {
        AttributeValue::Language(language) => Some(language),
        _ => None,
    }
}

fn is_cpp(language: gimli::DwLang) -> bool {
    language.static_string().is_some_and(|name| name.contains("C_plus_plus"))
}

fn is_type(tag: DwTag) -> bool {
    matches!(
        tag,
        gimli::DW_TAG_structure_type
            | gimli::DW_TAG_class_type
            | gimli::DW_TAG_union_type
            | gimli::DW_TAG_enumeration_type
    )
}

/// For each function, type and namespace, the nearest of those that it is in.
fn parents(unit: &gimli::Unit<Slice>) -> HashMap<UnitOffset, UnitOffset> {
    let (mut parents, mut open) = (HashMap::default(), Vec::<(isize, UnitOffset)>::new());
    let Ok(mut entries) = unit.entries_raw(None) else { return parents };
    while !entries.is_empty() {
        let (depth, offset) = (entries.next_depth(), entries.next_offset());
        let Ok(abbreviation) = entries.read_abbreviation() else { break };
        let Some(abbreviation) = abbreviation else { continue };
        if entries.skip_attributes(abbreviation.attributes()).is_err() {
            break;
        }
        open.truncate(open.partition_point(|&(outer, _)| outer < depth));
        let tag = abbreviation.tag();
        if is_type(tag) || matches!(tag, gimli::DW_TAG_namespace | gimli::DW_TAG_subprogram) {
            parents.extend(open.last().map(|&(_, parent)| (offset, parent)));
            open.push((depth, offset));
        }
    }
    parents
}
