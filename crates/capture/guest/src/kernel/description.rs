//! Reads the text that says where a kernel keeps its tasks. docs/guests.md has the format.

use std::path::Path;

use coreglass_linux::error_text;
use coreglass_model::text::{decode_source, printable};

const BUILT_IN: [&str; 3] = [
    include_str!("../../kernels/freertos.txt"),
    include_str!("../../kernels/threadx.txt"),
    include_str!("../../kernels/ucos-iii.txt"),
];
const REQUIRED: [&str; 5] = ["kernel", "sources", "running", "state", "ready"];
const OPTIONAL: [&str; 8] =
    ["name", "priority", "idle", "waits-on", "passing", "mutex", "holder", "locking"];
const CONDITIONS: [&str; 3] = ["ready", "passing", "locking"];

/// What a condition asks of a field.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Test<Variable> {
    Is(u64),
    /// Any of these bits is set.
    Has(u64),
    /// It points into a variable.
    In(Variable),
}

/// Its keys and values, in order.
#[derive(Clone, Debug)]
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
            if key.is_empty() || value.is_empty() {
                return wrong("is not KEY = VALUE");
            } else if !REQUIRED.contains(&key) && !OPTIONAL.contains(&key) {
                return wrong(&format!("has the unknown key {}", printable(key)));
            } else if key != "ready" && description.value(key).is_some() {
                return wrong(&format!("gives {key} again"));
            } else if CONDITIONS.contains(&key) && condition(value).is_none() {
                return wrong("is not FIELD is NUMBER, FIELD has BITS or FIELD in VARIABLE");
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

    pub fn values(&self, wanted: &str) -> impl Iterator<Item = &str> {
        self.0.iter().filter(move |(key, _)| key == wanted).map(|(_, value)| value.as_str())
    }

    pub fn value(&self, key: &str) -> Option<&str> {
        self.values(key).next()
    }

    /// The words of a key's value, which for a field are its alternatives.
    pub fn words(&self, key: &str) -> impl Iterator<Item = &str> {
        self.values(key).flat_map(str::split_whitespace).filter(|&word| word != "or")
    }
}

/// A condition's field, and what is asked of that.
pub fn condition(text: &str) -> Option<(&str, Test<&str>)> {
    let number = |word: &str| match word.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16).ok(),
        None => word.parse().ok(),
    };
    Some(match Vec::from_iter(text.split_whitespace())[..] {
        [field, "is", value] => (field, Test::Is(number(value)?)),
        [field, "has", bits] => (field, Test::Has(number(bits)?)),
        [field, "in", variable] => (field, Test::In(variable)),
        _ => return None,
    })
}
