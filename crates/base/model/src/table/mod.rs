//! The one shape of result behind text, JSON, CSV and HTML.

mod cell;
mod column;
mod row;

pub use cell::{Cell, StackName};
pub use column::{Column, Exactness, Figure, Jitter, Pooling, Type, Unit};
pub use row::{KeyPart, Row};

use crate::caveat::Caveat;
use crate::stacks::Weight;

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
    pub caveats: Vec<Caveat>,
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

/// The view of a table whose rows are a tree, depth first, each with its `depth` and `total_share`.
pub const TREE: &str = "tree";

/// The column by which people read a table whose rows are the lines of a listing.
pub const POSITION: Column = Column::id("position");

/// The view of a table of findings.
pub const FINDING: &str = "finding";

/// The view of a comparison's table whose figures are among its facts, so that text leaves it out.
pub const TOTAL: &str = "total";

/// The view of a comparison, whose tables all have the same columns.
pub const DIFF: &str = "diff";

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
    pub rows: Vec<Row>,
    /// What its sampled shares are of, if it has any.
    pub sampling: Option<Sampling>,
}

/// The samples that a table's shares are of.
#[derive(Clone, Debug, PartialEq)]
pub struct Sampling {
    /// What their weights measure.
    pub weight: Weight,
    /// How many they are.
    pub samples: u64,
    /// The sum of their weights.
    pub total: f64,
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

/// A distinct call stack, and its part of the whole.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FoldedStack<'a> {
    /// The thread, then each function from the root to the leaf.
    pub frames: Vec<&'a str>,
    /// In instructions, or in samples of the mean weight.
    pub count: u64,
}
