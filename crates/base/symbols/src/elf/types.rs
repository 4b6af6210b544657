//! The types of a program's global variables and structures, from DWARF.

use foldhash::HashMap;
use gimli::{AttributeValue, DwTag};

use super::declarations::Slice;

/// A chain of references in a sound file is far shorter.
const MOST_STEPS: usize = 16;

/// One type of a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Type(usize);

struct Entry {
    tag: DwTag,
    name: Option<String>,
    /// What it points to, is an array of, or is another name for.
    target: Option<Type>,
    size: Option<u64>,
    is_signed: bool,
    /// Each with its name, unless it is an anonymous structure or union, and its offset.
    members: Vec<(Option<String>, u64, Type)>,
}

/// All of them.
#[derive(Default)]
pub struct Types {
    entries: HashMap<Type, Entry>,
    variables: HashMap<String, Type>,
    /// Those that are defined, and not only declared.
    structures: HashMap<String, Type>,
}

impl Types {
    /// Reads as far as each unit is sound.
    pub(super) fn read(dwarf: &gimli::Dwarf<Slice>) -> Self {
        let (mut types, mut headers) = (Self::default(), dwarf.units());
        while let Ok(Some(header)) = headers.next() {
            dwarf.unit(header).iter().for_each(|unit| types.read_unit(dwarf, unit));
        }
        types
    }

    fn read_unit(&mut self, dwarf: &gimli::Dwarf<Slice>, unit: &gimli::Unit<Slice>) {
        let (mut entries, mut parents) = (unit.entries(), Vec::new());
        let id_of = |offset: gimli::UnitOffset| Type(unit.header.offset().0 + offset.0);
        while let Ok(Some(entry)) = entries.next_dfs() {
            let (id, tag) = (id_of(entry.offset()), entry.tag());
            parents.truncate(entry.depth() as usize);
            let parent = parents.last().copied();
            parents.push(id);
            let number = |name| entry.attr_value(name)?.udata_value();
            let name = || {
                let text = dwarf.attr_string(unit, entry.attr_value(gimli::DW_AT_name)?).ok()?;
                Some(text.to_string_lossy().into_owned())
            };
            let target = match entry.attr_value(gimli::DW_AT_type) {
                Some(AttributeValue::UnitRef(offset)) => Some(id_of(offset)),
                Some(AttributeValue::DebugInfoRef(offset)) => Some(Type(offset.0)),
                _ => None,
            };
            match tag {
                gimli::DW_TAG_variable if parents.len() == 2 => {
                    self.variables.extend(name().zip(target));
                }
                // A bit field has no address, and a member of a union no offset.
                gimli::DW_TAG_member if number(gimli::DW_AT_bit_size).is_none() => {
                    let offset = match entry.attr_value(gimli::DW_AT_data_member_location) {
                        Some(value) => value.udata_value(),
                        None => Some(0),
                    };
                    let whole = parent.and_then(|parent| self.entries.get_mut(&parent));
                    if let (Some(whole), Some(offset), Some(own)) = (whole, offset, target) {
                        whole.members.push((name(), offset, own));
                    }
                }
                _ if is_alias(tag) || is_proper(tag) => {
                    let is_pointer = tag == gimli::DW_TAG_pointer_type;
                    let size = number(gimli::DW_AT_byte_size)
                        .or(is_pointer.then_some(unit.header.address_size().into()));
                    if tag == gimli::DW_TAG_structure_type && size.is_some() {
                        self.structures.extend(name().map(|name| (name, id)));
                    }
                    let members = Vec::new();
                    let is_signed = matches!(
                        entry.attr_value(gimli::DW_AT_encoding),
                        Some(AttributeValue::Encoding(
                            gimli::DW_ATE_signed | gimli::DW_ATE_signed_char
                        ))
                    );
                    self.entries
                        .insert(id, Entry { tag, name: name(), target, size, is_signed, members });
                }
                _ => {}
            }
        }
    }

    /// What lies behind typedefs, qualifiers and declarations, and with `of_element` behind arrays.
    fn entry(&self, mut id: Type, of_element: bool) -> Option<&Entry> {
        for _ in 0..MOST_STEPS {
            id = match self.entries.get(&id)? {
                entry if is_alias(entry.tag) => entry.target?,
                entry if of_element && entry.tag == gimli::DW_TAG_array_type => entry.target?,
                Entry { tag: gimli::DW_TAG_structure_type, size: None, name, .. } => {
                    self.structure(name.as_ref()?)?
                }
                entry => return Some(entry),
            };
        }
        None
    }

    /// That of a variable outside any function.
    pub fn of_variable(&self, name: &str) -> Option<Type> {
        self.variables.get(name).copied()
    }

    /// The structure that has this tag.
    pub fn structure(&self, name: &str) -> Option<Type> {
        self.structures.get(name).copied()
    }

    /// The tag of a structure, or of an array's elements.
    pub fn tag(&self, id: Type) -> Option<&str> {
        let entry = self.entry(id, true).filter(|entry| entry.tag == gimli::DW_TAG_structure_type);
        entry?.name.as_deref()
    }

    /// Whether it is an integer that may be negative.
    pub fn is_signed(&self, id: Type) -> bool {
        self.entry(id, true).is_some_and(|entry| entry.is_signed)
    }

    /// The name, offset and type of each member of a structure, or of an array's first element.
    pub fn members(&self, whole: Type) -> impl Iterator<Item = (Option<&str>, u64, Type)> {
        let members = self.entry(whole, true).into_iter().flat_map(|entry| &entry.members);
        members.map(|(name, offset, member)| (name.as_deref(), *offset, *member))
    }

    /// What a pointer points to.
    pub fn pointee(&self, pointer: Type) -> Option<Type> {
        self.entry(pointer, true).filter(|entry| entry.tag == gimli::DW_TAG_pointer_type)?.target
    }

    /// Whether it is an array.
    pub fn is_array(&self, id: Type) -> bool {
        self.entry(id, false).is_some_and(|entry| entry.tag == gimli::DW_TAG_array_type)
    }

    /// Its bytes, or for an array those of one element.
    pub fn size(&self, id: Type) -> Option<u64> {
        self.entry(id, true)?.size
    }

    /// A member's offset and type. For an array, it is that of the first element.
    pub fn member(&self, whole: Type, name: &str) -> Option<(u64, Type)> {
        let mut pending = vec![(0u64, whole)];
        for _ in 0..MOST_STEPS {
            let (start, whole) = pending.pop()?;
            for (own, offset, member) in self.members(whole) {
                let found = (start.wrapping_add(offset), member);
                match own {
                    Some(own) if own == name => return Some(found),
                    Some(_) => {}
                    None => pending.push(found),
                }
            }
        }
        None
    }
}

fn is_alias(tag: DwTag) -> bool {
    use gimli::{DW_TAG_atomic_type, DW_TAG_const_type, DW_TAG_typedef, DW_TAG_volatile_type};
    [DW_TAG_typedef, DW_TAG_const_type, DW_TAG_volatile_type, DW_TAG_atomic_type].contains(&tag)
}

fn is_proper(tag: DwTag) -> bool {
    [
        gimli::DW_TAG_base_type,
        gimli::DW_TAG_enumeration_type,
        gimli::DW_TAG_pointer_type,
        gimli::DW_TAG_array_type,
        gimli::DW_TAG_structure_type,
        gimli::DW_TAG_union_type,
    ]
    .contains(&tag)
}
