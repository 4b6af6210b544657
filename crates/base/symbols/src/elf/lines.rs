//! A binary's source lines and inlined calls, from wherever it has those.

use std::ops::Range;
use std::sync::Arc;

use coreglass_model::event::{Function, Identity};

use super::dwarf::DwarfReader;
use super::go::GoTable;
use super::{Binary, Position, Types};
use crate::SourceRow;

/// A binary's debug information, ready to be asked about addresses.
pub struct LineReader(Source);

enum Source {
    Dwarf(Box<DwarfReader>),
    Go(Arc<GoTable>),
}

impl LineReader {
    /// Unpacks and indexes the debug information, if the binary has any. This is slow.
    pub fn open(binary: &Binary) -> Option<Self> {
        let dwarf = DwarfReader::open(binary).map(|reader| Source::Dwarf(reader.into()));
        dwarf.or_else(|| binary.go_table().cloned().map(Source::Go)).map(Self)
    }

    /// Reads all of the file's types. This is slow.
    pub fn types(&self) -> Types {
        match &self.0 {
            Source::Dwarf(reader) => reader.types(),
            Source::Go(_) => Types::default(),
        }
    }

    /// The rows that cover `range`, in order and cut to it. Code with no line has no row.
    pub fn rows(&mut self, range: Range<u64>) -> Vec<SourceRow> {
        match &mut self.0 {
            Source::Dwarf(reader) => reader.rows(range),
            Source::Go(table) => table.rows(range),
        }
    }

    /// Those of an instruction, innermost first. There are none without DWARF in the file or its debug file.
    pub fn positions(&mut self, address: u64) -> Vec<Position> {
        match &mut self.0 {
            Source::Dwarf(reader) => reader.positions(address),
            Source::Go(_) => Vec::new(),
        }
    }

    /// A function that its symbols have identified, with what more is known here, if anything.
    pub fn complete(&mut self, mut function: Function) -> Option<Function> {
        match &mut self.0 {
            Source::Dwarf(reader) => reader.complete(function),
            Source::Go(table) => {
                let file = table.file_of(function.start)?.to_string();
                function.identity = Some(Identity { file, ..function.identity.take()? });
                Some(function)
            }
        }
    }
}
