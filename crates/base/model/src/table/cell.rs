//! The values in a table.

use std::fmt;

use crate::text::printable;
use crate::units::{duration, grouped, percent, size};

/// One value, with what it measures.
#[derive(Clone, Debug, PartialEq)]
pub enum Cell {
    /// Not measured, which is never the same as zero.
    Missing,
    /// Text, which may come from the target.
    Text(String),
    /// A call stack from its root to its leaf.
    Stack(Vec<StackName>),
    /// A fraction from 0 to 1.
    Share(f64),
    /// A count.
    Count(u64),
    /// The mean of some counts.
    Mean(f64),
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

/// One function of a [`Cell::Stack`].
#[derive(Clone, Debug, PartialEq)]
pub struct StackName {
    /// Its name.
    pub name: String,
    /// It is the user's own, and so is kept where there is no room for all.
    pub is_own: bool,
}

impl AsRef<str> for StackName {
    fn as_ref(&self) -> &str {
        &self.name
    }
}

impl Cell {
    /// Its value, if it is a quantity.
    pub fn number(&self) -> Option<f64> {
        match *self {
            Self::Share(value) | Self::Mean(value) => Some(value),
            Self::Count(it) | Self::Nanoseconds(it) | Self::Bytes(it) => Some(it as f64),
            Self::Change(falls, ref size) => {
                size.number().map(|amount| if falls { -amount } else { amount })
            }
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

/// As people read it, with any text made [`printable`].
impl fmt::Display for Cell {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&match self {
            Self::Missing => "-".into(),
            Self::Text(text) => printable(text).into_owned(),
            Self::Stack(names) => names
                .iter()
                .rev()
                .map(|frame| printable(&frame.name))
                .collect::<Vec<_>>()
                .join(" < "),
            Self::Share(share) => percent(*share),
            Self::Mean(mean) => format!("{mean:.1}"),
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
