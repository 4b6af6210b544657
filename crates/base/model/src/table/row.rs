//! A table's rows, and what each is about.

use super::Cell;
use crate::stacks::FunctionId;

/// One row's cells, in the order of its table's columns.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Row {
    /// What it is about, in terms that hold from run to run. It is empty if there are none, as for
    /// an address or a moment.
    pub key: Vec<KeyPart>,
    /// What is shown.
    pub cells: Vec<Cell>,
}

/// Part of what a row is about.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum KeyPart {
    /// All that is selected.
    Whole,
    /// Something that has only its name to go by, such as a thread, a variable or a mnemonic.
    Name(String),
    /// A function.
    Function(FunctionId),
    /// Functions from the root to the leaf.
    Stack(Vec<FunctionId>),
    /// What a function allocates in a source file. Its line would move with every edit above it.
    Heap(FunctionId, String),
    /// Anonymous mappings of this size, as it is written. Their addresses differ in every run.
    Anonymous(String),
}

impl Row {
    /// A row that can be matched with one of another run.
    pub fn keyed(key: impl Into<Vec<KeyPart>>, cells: Vec<Cell>) -> Self {
        Self { key: key.into(), cells }
    }

    /// The function that it is about, if there is one.
    pub fn function(&self) -> Option<FunctionId> {
        self.key.iter().find_map(|part| match part {
            KeyPart::Function(id) | KeyPart::Heap(id, _) => Some(*id),
            _ => None,
        })
    }
}

impl From<Vec<Cell>> for Row {
    fn from(cells: Vec<Cell>) -> Self {
        Self { key: Vec::new(), cells }
    }
}

impl std::ops::Deref for Row {
    type Target = [Cell];

    fn deref(&self) -> &[Cell] {
        &self.cells
    }
}

impl From<&str> for KeyPart {
    fn from(name: &str) -> Self {
        Self::Name(name.into())
    }
}

impl From<FunctionId> for KeyPart {
    fn from(function: FunctionId) -> Self {
        Self::Function(function)
    }
}
