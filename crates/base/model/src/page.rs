//! All that a recording shows, for one page.

use crate::graph::Graph;
use crate::table::{Report, Table};

/// Sections under the heading of a report.
#[derive(Clone, Debug, PartialEq)]
pub struct Page {
    /// It has no tables of its own.
    pub heading: Report,
    /// None is empty.
    pub sections: Vec<Section>,
}

impl From<Report> for Page {
    fn from(mut heading: Report) -> Self {
        let section =
            |table: Table| Section { title: table.title.clone(), parts: vec![Part::Table(table)] };
        Self { sections: heading.tables.drain(..).map(section).collect(), heading }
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
    Flame(Flame),
    Code(Box<Code>),
    Chart(Chart),
    Graph(Graph),
}

/// A tree of calls.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Flame {
    /// How it was made.
    pub method: String,
    /// The distinct names.
    pub names: Vec<String>,
    /// Each before its callees, from the root: its depth, its name's index, and its weight with theirs.
    pub nodes: Vec<(u32, u32, u64)>,
    /// Weights are nanoseconds; or else this names them.
    pub counts: Option<String>,
}

/// One function, by source line and by instruction.
#[derive(Clone, Debug, PartialEq)]
pub struct Code {
    /// Its name.
    pub name: String,
    /// Its own part of the whole.
    pub share: f64,
    /// A row with nothing in it stands for lines that are left out.
    pub source: Table,
    /// Likewise.
    pub assembly: Table,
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
    Bytes(&'static str),
}

/// The contents of a chart.
#[derive(Clone, Debug, PartialEq)]
pub enum Marks {
    /// Dots.
    Points(Vec<(u64, u64)>),
    /// Each from one corner to the other, with its strength from 0 to 1.
    Boxes(Vec<([(u64, u64); 2], f64)>),
}
