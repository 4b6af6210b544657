//! The one shape of result behind text, JSON, CSV and HTML.

use std::fmt;

use crate::text::printable;
use crate::units::{duration, grouped, percent, size};

/// The answer to one `report` command.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Report {
    /// The view's name on the command line.
    pub view: &'static str,
    /// What was recorded.
    pub target: String,
    /// One line on the run: its length, its samples and how it ended.
    pub facts: String,
    /// How the samples were taken.
    pub method: String,
    /// What is missing or doubtful, each with its cause.
    pub warnings: Vec<String>,
    /// Each limit of the user's that is passed, such as a deadline.
    pub failures: Vec<String>,
    /// Counts for the whole recording.
    pub totals: Totals,
    /// One table, or several in a summary.
    pub tables: Vec<Table>,
}

/// Counts for the whole recording. `None` means not measured.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Totals {
    /// Sample records read, before any filter.
    pub samples: u64,
    /// Samples that passed the filters and belong to the event reported on.
    pub selected_samples: u64,
    /// Instructions executed, where that is known exactly.
    pub instructions: Option<u64>,
    /// Those of them that passed the filters, where they were counted.
    pub selected_instructions: Option<u64>,
    /// Records that never reached the recording.
    pub lost: u64,
    /// Threads that were seen.
    pub threads: u64,
    /// Selected samples whose stack stops short.
    pub cut_stacks: u64,
    /// Selected samples in code that has no name.
    pub unnamed_samples: u64,
    /// The length of the recording.
    pub duration_ns: u64,
}

/// The view of a table that spells out a row of another for people. Only text has it.
pub const DETAIL: &str = "detail";

/// The view of a table of findings.
pub const FINDING: &str = "finding";

/// The view of a comparison's table whose figures are among its facts, so that text leaves it out.
pub const TOTAL: &str = "total";

/// The view of a comparison, whose tables all have the same columns.
pub const DIFF: &str = "diff";

/// The keys of columns that hold sentences. Text has those under their row.
pub const EXPLANATIONS: [&str; 2] = ["evidence", "action"];

/// Rows under named columns, largest first.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Table {
    /// The view that it belongs to.
    pub view: &'static str,
    /// A heading.
    pub title: String,
    /// How the numbers were derived.
    pub method: String,
    /// What the numbers measure.
    pub unit: String,
    /// The columns, in the order of each row's cells.
    pub columns: Vec<Column>,
    /// The rows.
    pub rows: Vec<Vec<Cell>>,
}

impl Table {
    /// Where the column with this key is.
    pub fn position(&self, key: &str) -> Option<usize> {
        self.columns.iter().position(|column| column.key == key)
    }

    /// A row's cell, which is missing if there is no such column.
    pub fn cell<'r>(&self, row: &'r [Cell], key: &str) -> &'r Cell {
        self.position(key).map_or(&Cell::Missing, |index| &row[index])
    }
}

/// One column of a [`Table`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Column {
    /// Its name in JSON and CSV, which never changes.
    pub key: &'static str,
    /// Its heading in text, if it is shown there.
    pub heading: Option<&'static str>,
}

impl Column {
    /// A column of every format.
    pub const fn shown(key: &'static str, heading: &'static str) -> Self {
        Self { key, heading: Some(heading) }
    }

    /// A column that text leaves out for lack of room.
    pub const fn detail(key: &'static str) -> Self {
        Self { key, heading: None }
    }
}

/// One value, with what it measures.
#[derive(Clone, Debug, PartialEq)]
pub enum Cell {
    /// Not measured, which is never the same as zero.
    Missing,
    /// Text, which may come from the target.
    Text(String),
    /// A call stack from its root to its leaf.
    Stack(Vec<String>),
    /// A fraction from 0 to 1.
    Share(f64),
    /// A count.
    Count(u64),
    /// A number that names something, such as a thread or a line.
    Id(u32),
    /// A length of time.
    Nanoseconds(u64),
    /// A size.
    Bytes(u64),
    /// Yes or no.
    Flag(bool),
    /// A change: whether it is a fall, and its size.
    Change(bool, Box<Cell>),
}

impl Cell {
    /// Its value, if it is a quantity.
    pub fn number(&self) -> Option<f64> {
        match *self {
            Self::Share(share) => Some(share),
            Self::Count(it) | Self::Nanoseconds(it) | Self::Bytes(it) => Some(it as f64),
            Self::Change(falls, ref size) => size.number().map(|it| if falls { -it } else { it }),
            _ => None,
        }
    }

    /// `part / whole`, which is missing if there is no whole.
    pub fn share(part: f64, whole: f64) -> Self {
        if whole > 0.0 { Self::Share((part / whole).min(1.0)) } else { Self::Missing }
    }
}

impl From<&str> for Cell {
    fn from(text: &str) -> Self {
        Self::Text(text.to_owned())
    }
}

impl<T: Into<Cell>> From<Option<T>> for Cell {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Missing, Into::into)
    }
}

/// A distinct call stack and how many samples had it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FoldedStack<'a> {
    /// The thread, then each function from the root to the leaf.
    pub frames: Vec<&'a str>,
    /// How many samples.
    pub count: u64,
}

/// As people read it, with any text made [`printable`].
impl fmt::Display for Cell {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&match self {
            Self::Missing => "-".into(),
            Self::Text(text) => printable(text).into_owned(),
            Self::Stack(names) => {
                names.iter().rev().map(|name| printable(name)).collect::<Vec<_>>().join(" < ")
            }
            Self::Share(share) => percent(*share),
            Self::Count(count) => grouped(*count),
            Self::Id(id) => id.to_string(),
            Self::Nanoseconds(ns) => duration(*ns),
            Self::Bytes(bytes) => size(*bytes),
            Self::Flag(flag) => if *flag { "yes" } else { "no" }.into(),
            Self::Change(_, size) if size.number() == Some(0.0) => size.to_string(),
            Self::Change(falls, size) => format!("{}{size}", if *falls { '-' } else { '+' }),
        })
    }
}
