//! What a view declares of itself. Text, JSON, CSV, the page, `diff` and Parquet all follow from that.

use anyhow::Result;
use coreglass_analysis::Sum;
use coreglass_model::table::{Column, Report};

use crate::loaded::Keeps;
use crate::study::Study;

/// One choice of `--view`.
pub struct View {
    /// As it is typed.
    pub name: &'static str,
    /// Its line in `--help`.
    pub about: &'static str,
    /// It is about the functions that `--function` names.
    pub needs_function: bool,
    /// Each choice of `--by`, the default first. A view that has no choice has one with no name.
    pub(crate) keys: &'static [Key],
}

/// One choice of `--by`.
pub struct Key {
    name: &'static str,
    answer: fn(&mut Study) -> Result<Report>,
    /// What the first pass must keep for it.
    pub keeps: Keeps,
    /// How `diff` matches its rows.
    pub matching: Matching,
    /// What it needs of a trace's replay, so that one replay can serve several views.
    pub(crate) sum: Option<Sum>,
    /// The section of the page that has its tables.
    pub(crate) section: Option<&'static str>,
    /// Its name among the Parquet tables, and the columns that it has there whatever was recorded.
    pub(crate) exported: Option<(&'static str, &'static [Column])>,
}

/// How `diff` matches the rows of two recordings.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Matching {
    /// By their keys.
    Keys,
    /// By keys that hold the numbers of source lines, which an edit moves.
    Lines,
    /// It cannot.
    Never,
}

impl Key {
    pub(crate) const fn new(name: &'static str, answer: fn(&mut Study) -> Result<Report>) -> Self {
        let (keeps, matching) = (Keeps::LEAST, Matching::Keys);
        Self { name, answer, keeps, matching, sum: None, section: None, exported: None }
    }

    pub(crate) const fn keeping(self, keeps: Keeps) -> Self {
        Self { keeps, ..self }
    }

    pub(crate) const fn matched(self, matching: Matching) -> Self {
        Self { matching, ..self }
    }

    pub(crate) const fn summing(self, sum: Sum) -> Self {
        Self { sum: Some(sum), ..self }
    }

    pub(crate) const fn on_page(self, section: &'static str) -> Self {
        Self { section: Some(section), ..self }
    }

    pub(crate) const fn exported(self, table: &'static str, columns: &'static [Column]) -> Self {
        Self { exported: Some((table, columns)), ..self }
    }
}

/// A view with one of its keys.
#[derive(Clone, Copy)]
pub struct Question {
    /// The view.
    pub view: &'static View,
    /// The key.
    pub key: &'static Key,
}

impl View {
    /// The choices of `--by`, the default first.
    pub fn keys(&self) -> Vec<&'static str> {
        self.keys.iter().map(|key| key.name).filter(|name| !name.is_empty()).collect()
    }

    /// With each of its keys.
    pub fn questions(&'static self) -> impl Iterator<Item = Question> {
        self.keys.iter().map(move |key| Question { view: self, key })
    }

    /// With its default key.
    pub const fn question(&'static self) -> Question {
        Question { view: self, key: &self.keys[0] }
    }

    /// With this key, if it has that.
    pub fn by(&'static self, wanted: &str) -> Option<Question> {
        self.questions().find(|question| wanted.eq_ignore_ascii_case(question.key.name))
    }
}

impl Question {
    /// The recording must have been loaded with what the key keeps.
    pub fn ask(self, study: &mut Study) -> Result<Report> {
        Ok(Report { view: self.view.name, ..(self.key.answer)(study)? })
    }
}
