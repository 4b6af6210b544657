//! Reads the text that says where a kernel keeps its tasks. docs/guests.md has the format.

use std::path::Path;

use coreglass_linux::error_text;
use coreglass_model::event::KernelObjectKind;
use coreglass_model::text::{decode_source, printable};

const BUILT_IN: [&str; 4] = [
    include_str!("../../kernels/freertos.txt"),
    include_str!("../../kernels/threadx.txt"),
    include_str!("../../kernels/ucos-iii.txt"),
    include_str!("../../kernels/zephyr.txt"),
];
const REQUIRED: [&str; 5] = ["kernel", "sources", "running", "state", "ready"];
const OPTIONAL: [&str; 15] = [
    "created",
    "name",
    "priority",
    "urgent",
    "idle",
    "waits-on",
    "passing",
    "mutex",
    "holder",
    "mutex-name",
    "locking",
    "makers",
    "reset",
    "ticks",
    "owed-ticks",
];
const CONDITIONS: [&str; 4] = ["ready", "passing", "locking", "reset"];
const GAUGES: [(&str, KernelObjectKind); 3] = [
    ("queue", KernelObjectKind::Queue),
    ("heap", KernelObjectKind::Heap),
    ("pool", KernelObjectKind::Pool),
];

/// What a condition asks of a field.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Test<Variable, Field> {
    Is(u64),
    /// Any of these bits is set.
    Has(u64),
    /// It points into a variable.
    In(Variable),
    /// It has the value of another field.
    Equals(Field),
    /// It points to another field.
    At(Field),
}

/// A line on one sort of queue, heap or pool. Its parts are fields, or without a `structure` variables.
#[derive(Default)]
pub struct Gauge<'a> {
    pub structure: Option<&'a str>,
    pub level: &'a str,
    /// The level is of what is not in use.
    pub counts_free: bool,
    pub size: &'a str,
    pub name: &'a str,
    /// The conditions by which a new one is known.
    pub marks: Vec<&'a str>,
}

impl<'a> Gauge<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let mut gauge = Self::default();
        for part in text.split(';').map(str::trim).filter(|part| !part.is_empty()) {
            match part.split_once(char::is_whitespace) {
                None if gauge.structure.is_none() => gauge.structure = Some(part),
                Some((word @ ("used" | "free"), level)) => {
                    (gauge.level, gauge.counts_free) = (level, word == "free")
                }
                Some(("size", size)) => gauge.size = size,
                Some(("name", name)) => gauge.name = name,
                Some(("if", mark)) => gauge.marks.push(condition(mark).map(|_| mark)?),
                _ => return None,
            }
        }
        (!gauge.level.is_empty() && !gauge.size.is_empty()).then_some(gauge)
    }
}

/// Its keys and values, in order.
#[derive(Clone, Debug, Default)]
pub struct Description(Vec<(String, String)>);

impl Description {
    pub fn built_in() -> impl Iterator<Item = Self> {
        BUILT_IN.into_iter().map(|text| Self::parse(text).expect("a test has read it"))
    }

    pub fn open(path: &Path) -> Result<Self, String> {
        let bytes = std::fs::read(path).map_err(|error| error_text(&error));
        let description = bytes.and_then(|bytes| Self::parse(&decode_source(&bytes)));
        description.map_err(|cause| format!("cannot read {}: {cause}", path.display()))
    }

    fn parse(text: &str) -> Result<Self, String> {
        let mut description = Self(Vec::new());
        for (number, line) in (1..).zip(text.lines()) {
            let line = line.split('#').next().unwrap_or_default().trim();
            if line.is_empty() {
                continue;
            }
            let wrong = |cause: &str| Err(format!("line {number} {cause}"));
            let (key, value) = line.split_once('=').unwrap_or_default();
            let (key, value) = (key.trim(), value.trim());
            let is_gauge = GAUGES.iter().any(|gauge| gauge.0 == key);
            if key.is_empty() || value.is_empty() {
                return wrong("is not KEY = VALUE");
            } else if !REQUIRED.contains(&key) && !OPTIONAL.contains(&key) && !is_gauge {
                return wrong(&format!("has the unknown key {}", printable(key)));
            } else if key != "ready" && !is_gauge && description.value(key).is_some() {
                return wrong(&format!("gives {key} again"));
            } else if CONDITIONS.contains(&key) && condition(value).is_none() {
                return wrong("is not FIELD is NUMBER, FIELD has BITS or FIELD in VARIABLE");
            } else if is_gauge && Gauge::parse(value).is_none() {
                return wrong("is not like STRUCTURE; used FIELD; size FIELD");
            } else if key == "urgent" && !["high", "low"].contains(&value) {
                return wrong("is neither urgent = high nor urgent = low");
            }
            description.0.push((key.into(), value.into()));
        }
        match REQUIRED.into_iter().find(|key| description.value(key).is_none()) {
            Some(key) => Err(format!("it has no line for {key}")),
            None => Ok(description),
        }
    }

    pub fn name(&self) -> &str {
        self.value("kernel").unwrap_or_default()
    }

    pub fn idle_functions(&self) -> Vec<String> {
        self.words("idle").map(Into::into).collect()
    }

    pub fn values(&self, wanted: &str) -> impl Iterator<Item = &str> {
        self.0.iter().filter(move |(key, _)| key == wanted).map(|(_, value)| value.as_str())
    }

    pub fn value(&self, key: &str) -> Option<&str> {
        self.values(key).next()
    }

    /// The words of a key's value, which for a field are its alternatives.
    pub fn words(&self, key: &str) -> impl Iterator<Item = &str> {
        self.values(key).flat_map(alternatives)
    }

    pub fn gauges(&self) -> impl Iterator<Item = (KernelObjectKind, Gauge<'_>)> {
        GAUGES.into_iter().flat_map(|(key, kind)| {
            self.values(key).filter_map(Gauge::parse).map(move |gauge| (kind, gauge))
        })
    }
}

/// Those of `a or b`.
pub fn alternatives(text: &str) -> impl Iterator<Item = &str> {
    text.split_whitespace().filter(|&word| word != "or")
}

/// A condition's field, and what is asked of that.
pub fn condition(text: &str) -> Option<(&str, Test<&str, &str>)> {
    let number = |word: &str| match word.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16).ok(),
        None => word.parse().ok(),
    };
    Some(match Vec::from_iter(text.split_whitespace())[..] {
        [field, "is", other] if other.starts_with(char::is_alphabetic) => {
            (field, Test::Equals(other))
        }
        [field, "is", value] => (field, Test::Is(number(value)?)),
        [field, "at", other] => (field, Test::At(other)),
        [field, "has", bits] => (field, Test::Has(number(bits)?)),
        [field, "in", variable] => (field, Test::In(variable)),
        _ => return None,
    })
}
