//! What a table's columns hold, how well that is known, and how two runs are compared by it.

use serde::Serialize;

use super::Cell;

/// One column of a [`Table`](super::Table).
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Column {
    /// Its name in JSON, CSV and Parquet, which never changes.
    pub key: &'static str,
    /// Its heading in text, unless text leaves it out for lack of room.
    pub heading: Option<&'static str>,
    /// What its cells hold.
    pub unit: Unit,
    /// How its quantities are known. Names, ids and flags have none.
    pub exactness: Option<Exactness>,
    /// Set if `diff` compares it.
    pub figure: Option<Figure>,
}

/// What a column's cells hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Unit {
    /// A name, or a few words.
    Text,
    /// Sentences, which text puts under their row.
    Sentence,
    /// A call stack.
    Stack,
    /// Yes or no.
    Flag,
    /// A number that names something.
    Id,
    /// A number of things.
    Count,
    /// The mean of some numbers of things.
    Mean,
    /// A fraction of some whole.
    Share,
    /// A length of time.
    Nanoseconds,
    /// A size.
    Bytes,
    /// A CPU's cycles.
    Cycles,
    /// A moment, in nanoseconds since 1970.
    UnixTime,
    /// In a comparison of several figures: that of the row's figure.
    Mixed,
}

/// What programs keep a cell in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[allow(missing_docs)] // Each is what it says.
pub enum Type {
    Text,
    Boolean,
    Integer,
    Float,
    Timestamp,
}

/// How a quantity is known, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Exactness {
    /// By counting, so that the same run gives the same figure.
    Exact,
    /// By a clock or by looking, so that it drifts from run to run.
    Measured,
    /// By a model of the hardware.
    Simulated,
    /// From samples.
    Sampled,
    /// By inference from other figures.
    Estimated,
}

/// How two runs are compared by a column.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Figure {
    /// Its place among its table's figures, from 0.
    pub rank: u8,
    /// What it is, in a few words.
    pub words: &'static str,
    /// What becomes of rows that have one key.
    pub pooling: Pooling,
    /// What moves it between two runs of one program, besides drift.
    pub jitter: Jitter,
}

/// What becomes of rows that have one key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pooling {
    /// They add up.
    Sum,
    /// The largest stands for all.
    Largest,
    /// So too, and as it is a rate it means nothing where a run lacks the row.
    Rate,
}

/// What moves a figure between two runs of one program, besides drift.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Jitter {
    /// Nothing.
    None,
    /// Starting and ending take a while.
    Start,
    /// Any run has some waits that another lacks, the more the longer it is.
    Waits,
    /// Which lines meet in a cache depends on where the kernel has put things.
    Placement,
}

impl Unit {
    /// What programs keep it in.
    pub fn stored_as(self) -> Type {
        match self {
            Self::Text | Self::Sentence | Self::Stack => Type::Text,
            Self::Flag => Type::Boolean,
            Self::Id | Self::Count | Self::Nanoseconds | Self::Bytes | Self::Cycles => {
                Type::Integer
            }
            Self::Share | Self::Mean | Self::Mixed => Type::Float,
            Self::UnixTime => Type::Timestamp,
        }
    }

    /// A quantity in this unit.
    pub fn cell(self, value: f64) -> Cell {
        match self {
            Self::Share => Cell::Share(value),
            Self::Mean => Cell::Mean(value),
            Self::Nanoseconds => Cell::Nanoseconds(value.round() as u64),
            Self::Bytes => Cell::Bytes(value.round() as u64),
            _ => Cell::Count(value.round() as u64),
        }
    }

    /// Whether a column in this unit may hold the cell.
    pub fn admits(self, cell: &Cell) -> bool {
        match cell {
            Cell::Missing => true,
            Cell::Text(_) => matches!(self, Self::Text | Self::Sentence),
            Cell::Stack(_) => self == Self::Stack,
            Cell::Share(_) => self == Self::Share,
            Cell::Mean(_) => self == Self::Mean,
            Cell::Count(_) => matches!(self, Self::Count | Self::Cycles | Self::Id),
            Cell::Id(_) => self == Self::Id,
            Cell::Nanoseconds(_) => matches!(self, Self::Nanoseconds | Self::UnixTime),
            Cell::Bytes(_) => self == Self::Bytes,
            Cell::Flag(_) => self == Self::Flag,
            Cell::Change(_, size) => self.admits(size),
        }
    }
}

impl Column {
    /// A column that holds no quantity. Text leaves it out, unless it is [`Self::shown`].
    pub const fn of(key: &'static str, unit: Unit) -> Self {
        Self { key, heading: None, unit, exactness: None, figure: None }
    }

    /// One of names.
    pub const fn text(key: &'static str) -> Self {
        Self::of(key, Unit::Text)
    }

    /// One of numbers that name things.
    pub const fn id(key: &'static str) -> Self {
        Self::of(key, Unit::Id)
    }

    /// One of yes and no.
    pub const fn flag(key: &'static str) -> Self {
        Self::of(key, Unit::Flag)
    }

    /// One of counts.
    pub const fn count(key: &'static str, exactness: Exactness) -> Self {
        Self::of(key, Unit::Count).known(exactness)
    }

    /// One of fractions.
    pub const fn share(key: &'static str, exactness: Exactness) -> Self {
        Self::of(key, Unit::Share).known(exactness)
    }

    /// One of nanoseconds.
    pub const fn time(key: &'static str, exactness: Exactness) -> Self {
        Self::of(key, Unit::Nanoseconds).known(exactness)
    }

    /// One of sizes.
    pub const fn bytes(key: &'static str, exactness: Exactness) -> Self {
        Self::of(key, Unit::Bytes).known(exactness)
    }

    /// Says how its quantities are known.
    pub const fn known(self, exactness: Exactness) -> Self {
        Self { exactness: Some(exactness), ..self }
    }

    /// Has text show it, under this heading.
    pub const fn shown(self, heading: &'static str) -> Self {
        Self { heading: Some(heading), ..self }
    }

    /// The same, where it says something.
    pub const fn shown_if(self, is_shown: bool, heading: &'static str) -> Self {
        if is_shown { self.shown(heading) } else { self }
    }

    /// Has `diff` compare it, adding up the rows of one key.
    pub const fn compared(self, rank: u8, words: &'static str) -> Self {
        self.compared_as(Figure::amount(rank, words))
    }

    /// The same for an extreme or a percentile, which do not add up.
    pub const fn compared_by_largest(self, rank: u8, words: &'static str) -> Self {
        self.compared_as(Figure { pooling: Pooling::Largest, ..Figure::amount(rank, words) })
    }

    /// The same for an amount that has some jitter.
    pub const fn compared_with(self, rank: u8, words: &'static str, jitter: Jitter) -> Self {
        self.compared_as(Figure { jitter, ..Figure::amount(rank, words) })
    }

    /// The same in any way.
    pub const fn compared_as(self, figure: Figure) -> Self {
        Self { figure: Some(figure), ..self }
    }

    /// Whether its cells line up as numbers do.
    pub fn is_numeric(&self) -> bool {
        self.unit.stored_as() != Type::Text
    }
}

impl Figure {
    /// One whose rows add up, and that has no jitter.
    pub const fn amount(rank: u8, words: &'static str) -> Self {
        Self { rank, words, pooling: Pooling::Sum, jitter: Jitter::None }
    }
}
