//! Finds the addresses and offsets of what a description names, in one ELF file.

use std::ops::Range;

use coreglass_model::event::KernelObjectKind;
use coreglass_symbols::elf::{Binary, Type, Types};

use super::description::{self, Description, Test, alternatives, condition};

/// How deep in a variable's members, and how far into an array, objects are looked for.
const DEEPEST_MEMBER: usize = 4;
const MOST_ELEMENTS: u64 = 256;

/// A member of a structure, or with an `offset` from 0 a variable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field {
    pub offset: u64,
    pub size: u64,
    pub is_array: bool,
    pub is_signed: bool,
    /// The structure is the mutex that a task waits on.
    pub is_of_mutex: bool,
}

/// Another field is given by its offset.
pub struct Condition(pub Field, pub Test<Range<u64>, u64>);

/// Where a kernel keeps its tasks.
pub struct Layout {
    /// The pointer to the task that runs.
    pub running: Field,
    pub created: Option<Field>,
    pub name: Option<Field>,
    pub priority: Option<Field>,
    pub state: Field,
    pub waits_on: Option<Field>,
    pub ready: Vec<Condition>,
    pub passing: Option<Condition>,
    pub reset: Option<Condition>,
    /// The variables that count the ticks, and those that are put off.
    pub ticks: [Option<Field>; 2],
    /// How far into a mutex a waiter's `waits_on` points.
    pub in_mutex: u64,
    pub holder: Option<Field>,
    pub mutex_name: Option<Field>,
    pub locking: Option<Condition>,
    pub gauges: Vec<Gauge>,
    /// The global variables, and their members, that are objects of the kernel's.
    pub objects: Vec<Place>,
    /// Those that point to one.
    pub handles: Vec<Place>,
}

/// Where one sort of queue, heap or pool says how full it is.
pub struct Gauge {
    pub kind: KernelObjectKind,
    pub level: Field,
    pub counts_free: bool,
    pub size: Size,
    pub name: Option<Field>,
    pub marks: Vec<Condition>,
    /// The addresses of those that are there from the start.
    pub fixed: Vec<u64>,
}

#[derive(Clone, Copy)]
pub enum Size {
    Field(Field),
    /// That of a variable.
    Bytes(u64),
    /// The most that has been free.
    Unknown,
}

pub struct Place {
    pub address: u64,
    /// As C would write it.
    pub name: String,
    /// The structure's.
    tag: String,
}

struct Resolver<'a> {
    description: &'a Description,
    binary: &'a Binary,
    types: &'a Types,
    mutex: Option<Type>,
}

fn variable(binary: &Binary, name: &str) -> Option<Range<u64>> {
    let found = binary.variables().find(|variable| variable.name == name)?;
    Some(found.start..found.start.saturating_add(found.size))
}

/// The offset and the type of a member of a member, and so on.
fn follow(types: &Types, whole: Type, path: &str) -> Option<(u64, Type)> {
    let mut names = path.split('.').filter(|name| !name.is_empty());
    names.try_fold((0u64, whole), |(start, whole), name| {
        types.member(whole, name).map(|(offset, member)| (start.wrapping_add(offset), member))
    })
}

fn head_and_rest(path: &str) -> (&str, &str) {
    path.split_once('.').unwrap_or((path, ""))
}

impl Layout {
    /// Whether the file seems to have this kernel in it.
    pub fn applies(description: &Description, binary: &Binary) -> bool {
        description.words("running").any(|path| variable(binary, head_and_rest(path).0).is_some())
    }

    /// An error says what the file lacks.
    pub fn resolve(
        description: &Description,
        binary: &Binary,
        types: &Types,
    ) -> Result<Self, String> {
        let lacks = |key| {
            let value = description.value(key).unwrap_or(key);
            format!("its debug information does not fit \"{key} = {value}\"")
        };
        let mutex = description.words("mutex").find_map(|path| {
            let (name, rest) = head_and_rest(path);
            let mutex = types.structure(name)?;
            Some((mutex, follow(types, mutex, rest)?.0))
        });
        let resolver = Resolver { description, binary, types, mutex: mutex.map(|found| found.0) };
        let running = description.words("running").find_map(|path| {
            let (field, pointer) = resolver.variable(path)?;
            Some((field, types.pointee(pointer)?))
        });
        let (running, task) = running.ok_or_else(|| lacks("running"))?;
        let field = |key| resolver.field(task, description.value(key)?);
        let conditions = |key| {
            let all = description.values(key).map(|text| resolver.condition(task, text));
            all.collect::<Option<Vec<_>>>().ok_or_else(|| lacks(key))
        };
        // A kernel that was built without mutexes lacks their fields.
        let has_mutexes = field("holder").is_some() || description.value("holder").is_none();
        let [objects, handles] = resolver.places();
        let gauge = |(kind, gauge)| resolver.gauge(kind, &gauge, &objects);
        Ok(Self {
            running,
            created: field("created"),
            name: field("name"),
            priority: field("priority"),
            state: field("state").ok_or_else(|| lacks("state"))?,
            waits_on: field("waits-on"),
            ready: conditions("ready")?,
            passing: conditions("passing")?.pop(),
            reset: conditions("reset")?.pop(),
            ticks: ["ticks", "owed-ticks"].map(|key| {
                description.words(key).find_map(|path| Some(resolver.variable(path)?.0))
            }),
            in_mutex: mutex.map_or(0, |found| found.1),
            holder: field("holder"),
            mutex_name: field("mutex-name"),
            locking: conditions("locking").unwrap_or_default().pop().filter(|_| has_mutexes),
            gauges: description.gauges().filter_map(gauge).collect(),
            objects,
            handles,
        })
    }
}

impl Resolver<'_> {
    fn typed(&self, offset: u64, own: Type, is_of_mutex: bool) -> Option<Field> {
        let size = self.types.size(own).filter(|size| (1..=8).contains(size))?;
        let (is_array, is_signed) = (self.types.is_array(own), self.types.is_signed(own));
        Some(Field { offset, size, is_array, is_signed, is_of_mutex })
    }

    fn variable(&self, path: &str) -> Option<(Field, Type)> {
        let (name, rest) = head_and_rest(path);
        let (offset, own) = follow(self.types, self.types.of_variable(name)?, rest)?;
        Some((
            self.typed(variable(self.binary, name)?.start.wrapping_add(offset), own, false)?,
            own,
        ))
    }

    /// The first of the alternatives in `text` that exists.
    fn field(&self, whole: Type, text: &str) -> Option<Field> {
        alternatives(text).find_map(|path| {
            let (is_of_mutex, whole, path) = match path.strip_prefix("mutex.") {
                Some(rest) => (true, self.mutex?, rest),
                None => (false, whole, path),
            };
            let (offset, own) = follow(self.types, whole, path)?;
            self.typed(offset, own, is_of_mutex)
        })
    }

    fn condition(&self, whole: Type, text: &str) -> Option<Condition> {
        let (field, test) = condition(text)?;
        let field = match field {
            "state" | "waits-on" => self.description.value(field)?,
            path => path,
        };
        let test = match test {
            Test::Is(value) => Test::Is(value),
            Test::Has(bits) => Test::Has(bits),
            Test::In(name) => Test::In(variable(self.binary, name)?),
            Test::Equals(path) => Test::Equals(follow(self.types, whole, path)?.0),
            Test::At(path) => Test::At(follow(self.types, whole, path)?.0),
        };
        Some(Condition(self.field(whole, field)?, test))
    }

    /// There is none if the kernel was built without such objects.
    fn gauge(
        &self,
        kind: KernelObjectKind,
        gauge: &description::Gauge,
        objects: &[Place],
    ) -> Option<Gauge> {
        let &description::Gauge { structure, level, counts_free, size, name, ref marks } = gauge;
        let Some(tag) = structure else {
            let level = alternatives(level).find_map(|path| self.variable(path))?.0;
            let size = alternatives(size).find_map(|name| variable(self.binary, name));
            let size = size.map_or(Size::Unknown, |range| Size::Bytes(range.end - range.start));
            return Some(Gauge {
                kind,
                level,
                counts_free,
                size,
                name: None,
                marks: Vec::new(),
                fixed: vec![0],
            });
        };
        let whole = self.types.structure(tag)?;
        let fixed = objects.iter().filter(|place| place.tag == tag && marks.is_empty());
        Some(Gauge {
            kind,
            level: self.field(whole, level)?,
            counts_free,
            size: Size::Field(self.field(whole, size)?),
            name: self.field(whole, name),
            marks: marks.iter().map(|text| self.condition(whole, text)).collect::<Option<_>>()?,
            fixed: fixed.map(|place| place.address).collect(),
        })
    }

    /// [`Layout::objects`] and [`Layout::handles`].
    fn places(&self) -> [Vec<Place>; 2] {
        let Self { description, types, .. } = self;
        let mutexes = description.words("mutex").map(|path| head_and_rest(path).0);
        let tags = Vec::from_iter(
            description.gauges().filter_map(|(_, gauge)| gauge.structure).chain(mutexes),
        );
        let (mut pending, mut found) = (Vec::new(), [Vec::new(), Vec::new()]);
        for variable in self.binary.variables() {
            let Some(own) = types.of_variable(&variable.name) else { continue };
            let step = types.size(own).unwrap_or(u64::MAX).max(1);
            let has_parts = types.members(own).next().is_some() || types.pointee(own).is_some();
            for index in (0..(variable.size / step).min(MOST_ELEMENTS)).filter(|_| has_parts) {
                let suffix = if types.is_array(own) { format!("[{index}]") } else { String::new() };
                pending.push((
                    variable.start.wrapping_add(index * step),
                    own,
                    variable.name.clone() + &suffix,
                    0,
                ));
            }
        }
        while let Some((address, own, name, depth)) = pending.pop() {
            let pointee = types.pointee(own);
            if let Some(tag) = types.tag(pointee.unwrap_or(own)).filter(|tag| tags.contains(tag)) {
                found[usize::from(pointee.is_some())].push(Place {
                    address,
                    name,
                    tag: tag.into(),
                });
            } else if depth < DEEPEST_MEMBER {
                pending.extend(types.members(own).map(|(member, offset, of_member)| {
                    let name =
                        member.map_or_else(|| name.clone(), |member| format!("{name}.{member}"));
                    (address.wrapping_add(offset), of_member, name, depth + 1)
                }));
            }
        }
        found
    }
}
