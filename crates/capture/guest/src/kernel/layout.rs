//! Finds the addresses and offsets of what a description names, in one ELF file.

use std::ops::Range;

use coreglass_model::order::Order;
use coreglass_symbols::elf::{Binary, LineReader, Type, Types};

use super::description::{Description, Test, condition};

/// A field of a task, or of the mutex that it waits on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field {
    pub offset: u64,
    pub size: u64,
    pub is_array: bool,
    pub is_of_mutex: bool,
}

pub struct Condition(pub Field, pub Test<Range<u64>>);

pub struct Layout {
    /// The address and the size of the pointer to the task that runs.
    pub running: (u64, u64),
    pub name: Option<Field>,
    pub priority: Option<Field>,
    pub state: Field,
    pub waits_on: Option<Field>,
    pub ready: Vec<Condition>,
    pub passing: Option<Condition>,
    /// How far into a mutex a waiter's `waits_on` points.
    pub in_mutex: u64,
    pub holder: Option<Field>,
    pub locking: Option<Condition>,
    /// The code that may store to any of that, in order.
    pub code: Vec<Range<u64>>,
}

struct Resolver<'a> {
    description: &'a Description,
    binary: &'a Binary,
    types: &'a Types,
    task: Type,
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
    pub fn resolve(description: &Description, binary: &Binary) -> Result<Self, String> {
        let mut reader =
            LineReader::open(binary).ok_or("it has no debug information; build it with -g")?;
        let types = &reader.types();
        let lacks = |key| {
            let value = description.value(key).unwrap_or(key);
            format!("its debug information does not fit \"{key} = {value}\"")
        };
        let running = description.words("running").find_map(|path| {
            let (name, rest) = head_and_rest(path);
            let (offset, pointer) = follow(types, types.of_variable(name)?, rest)?;
            let address = variable(binary, name)?.start.wrapping_add(offset);
            Some(((address, types.size(pointer)?), types.pointee(pointer)?))
        });
        let (running, task) = running.ok_or_else(|| lacks("running"))?;
        let mutex = description.words("mutex").find_map(|path| {
            let (name, rest) = head_and_rest(path);
            let mutex = types.structure(name)?;
            Some((mutex, follow(types, mutex, rest)?.0))
        });
        let resolver =
            Resolver { description, binary, types, task, mutex: mutex.map(|found| found.0) };
        let conditions = |key| {
            let all = description.values(key).map(|text| resolver.condition(text));
            all.collect::<Option<Vec<_>>>().ok_or_else(|| lacks(key))
        };
        let holder = resolver.field_for("holder");
        // A kernel that was built without mutexes lacks their fields.
        let has_mutexes = holder.is_some() || description.value("holder").is_none();
        Ok(Self {
            running,
            name: resolver.field_for("name"),
            priority: resolver.field_for("priority"),
            state: resolver.field_for("state").ok_or_else(|| lacks("state"))?,
            waits_on: resolver.field_for("waits-on"),
            ready: conditions("ready")?,
            passing: conditions("passing")?.pop(),
            in_mutex: mutex.map_or(0, |found| found.1),
            holder,
            locking: conditions("locking").unwrap_or_default().pop().filter(|_| has_mutexes),
            code: code(description, binary, &mut reader),
        })
    }
}

impl Resolver<'_> {
    fn field_for(&self, key: &str) -> Option<Field> {
        self.description.words(key).find_map(|path| self.field(path))
    }

    fn field(&self, path: &str) -> Option<Field> {
        let (is_of_mutex, whole, path) = match path.strip_prefix("mutex.") {
            Some(rest) => (true, self.mutex?, rest),
            None => (false, self.task, path),
        };
        let (offset, own) = follow(self.types, whole, path)?;
        let size = self.types.size(own).filter(|size| (1..=8).contains(size))?;
        Some(Field { offset, size, is_array: self.types.is_array(own), is_of_mutex })
    }

    fn condition(&self, text: &str) -> Option<Condition> {
        let (field, test) = condition(text)?;
        let field = match field {
            "state" | "waits-on" => self.field_for(field),
            path => self.field(path),
        };
        let test = match test {
            Test::Is(value) => Test::Is(value),
            Test::Has(bits) => Test::Has(bits),
            Test::In(name) => Test::In(variable(self.binary, name)?),
        };
        Some(Condition(field?, test))
    }
}

/// All code but that which is known not to be the kernel's. Assembly may have no lines, and the
/// kernel's functions may be inlined anywhere.
fn code(description: &Description, binary: &Binary, reader: &mut LineReader) -> Vec<Range<u64>> {
    let sources = Vec::from_iter(description.words("sources").map(|start| format!("/{start}")));
    let is_kernels = |file: &str| {
        let path = format!("/{file}");
        file.is_empty() || sources.iter().any(|start| path.contains(start))
    };
    // These often have no lines either, and may make most of a program's stores.
    let is_bulk = |name: &str| name.trim_start_matches("__aeabi_").starts_with("mem").then_some(());
    let bulk = binary.functions_where(is_bulk);
    let mut code = Vec::new();
    for (segment, _) in binary.code_segments() {
        let rows = reader.rows(segment.clone()).into_iter();
        let others = rows.filter(|row| !is_kernels(&row.source.file)).map(|row| row.range);
        let bulk = bulk.iter().map(|(_, range)| range.clone());
        let mut others =
            Vec::from_iter(others.chain(bulk.filter(|range| segment.contains(&range.start))));
        others.order_by_key(|range| range.start);
        let mut start = segment.start;
        for other in others.into_iter().chain(Some(segment.end..segment.end)) {
            code.extend((start < other.start).then_some(start..other.start));
            start = start.max(other.end);
        }
    }
    code.order_by_key(|range| range.start);
    code
}
