//! All that a recording shows, for one page.

use std::ops::Range;

use crate::explorer::Explorer;
use crate::graph::Graph;
use crate::stacks::FunctionId;
use crate::table::{Report, Table};

/// Sections under the heading of a report.
#[derive(Clone, Debug, PartialEq)]
pub struct Page {
    /// It has no tables of its own.
    pub heading: Report,
    /// Which part of the recording it is of, in words, unless that is the whole.
    pub scope: Option<String>,
    /// The time that its charts cover.
    pub span_ns: Range<u64>,
    /// None is empty.
    pub sections: Vec<Section>,
}

impl From<Report> for Page {
    fn from(mut heading: Report) -> Self {
        let section =
            |table: Table| Section { title: table.title.clone(), parts: vec![Part::Table(table)] };
        let sections = heading.tables.drain(..).map(section).collect();
        Self { sections, scope: None, span_ns: 0..0, heading }
    }
}

/// The answer to one question.
#[derive(Clone, Debug, PartialEq)]
pub struct Section {
    /// A word or two.
    pub title: String,
    /// What it shows, in order.
    pub parts: Vec<Part>,
}

/// One thing to look at.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)] // Each is what its type says.
pub enum Part {
    Note(String),
    Table(Table),
    Finding(Finding),
    Changes(Changes),
    Explorer(Box<Explorer>),
    Chart(Chart),
    Graph(Graph),
}

/// Something that stands out, and where its evidence is.
#[derive(Clone, Debug, PartialEq)]
pub struct Finding {
    /// What was found.
    pub claim: String,
    /// Where in the program.
    pub source: Option<String>,
    /// The function of that place.
    pub function: Option<FunctionId>,
    /// What to do next.
    pub action: String,
    /// The title of the section that has its figures.
    pub section: Option<String>,
}

/// The largest changes in one direction.
#[derive(Clone, Debug, PartialEq)]
pub struct Changes {
    /// Which direction.
    pub are_worse: bool,
    /// The largest of each figure come first.
    pub rows: Vec<Change>,
}

/// How one row's figure has changed.
#[derive(Clone, Debug, PartialEq)]
pub struct Change {
    /// The row's name.
    pub name: String,
    /// Its function in the explorer, if it is one.
    pub function: Option<FunctionId>,
    /// The title of the section that has its row.
    pub section: String,
    /// By how much, and of what.
    pub amount: String,
    /// Its part of the largest change of that figure.
    pub size: f64,
}

/// Numbers against two axes.
#[derive(Clone, Debug, PartialEq)]
pub struct Chart {
    /// It may come from the target.
    pub title: String,
    /// What is drawn.
    pub method: String,
    /// Across, then up.
    pub axes: [Axis; 2],
    /// What is on them.
    pub marks: Marks,
}

/// What an axis is called, and how its numbers are written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)] // Each is a unit, with a label.
pub enum Axis {
    Count(&'static str),
    Nanoseconds(&'static str),
    /// Since the recording began. All such axes cover the page's span.
    Time(&'static str),
    Bytes(&'static str),
}

/// The contents of a chart.
#[derive(Clone, Debug, PartialEq)]
pub enum Marks {
    /// Dots.
    Points(Vec<(u64, u64)>),
    /// Each from one corner to the other.
    Bars(Vec<[(u64, u64); 2]>),
    /// The same, each with a count of what this names.
    Heat(&'static str, Vec<([(u64, u64); 2], u64)>),
}
