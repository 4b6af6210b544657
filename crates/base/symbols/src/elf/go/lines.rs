//! A Go function's source lines and inlined calls.

use std::ops::Range;
use std::sync::Arc;

use coreglass_model::event::Identity;

use super::{Field, GoFunction, GoTable};
use crate::demangle::bounded_name;
use crate::{Callee, InlinedCall, SourceLine, SourceRow};

/// Which of a function's tables has the index of the inlined call, and which of its further data those calls.
const INLINED_RUNS: usize = 2;
const INLINED_CALLS: usize = 3;
const DEEPEST_INLINING: usize = 128;
/// So many functions are tried, to tell whether their further data are from some place.
const WITNESSES: usize = 16;

/// A function's tables of files, lines and inlined calls.
struct Tables([Vec<(u64, i32)>; 3]);

impl Tables {
    fn at(&self, address: u64) -> [Option<usize>; 3] {
        self.0.each_ref().map(|runs| {
            usize::try_from(runs.get(runs.partition_point(|&(end, _)| end <= address))?.1).ok()
        })
    }
}

impl GoTable {
    /// Where a function's inlined calls are, from where its further data are.
    fn inlined_calls(&self, function: &GoFunction) -> Option<usize> {
        let (tail, run_count) = (self.tail(function), self.field(function, Field::RunCount)?);
        let offset = self
            .u32(tail + 4 + 4 * (run_count + INLINED_CALLS))
            .filter(|&offset| offset != u32::MAX)?;
        (usize::from(*self.bytes.get(tail + 3)?) > INLINED_CALLS && run_count > INLINED_RUNS)
            .then_some(offset as usize)
    }

    /// The callee's name, and an address in the line that calls it.
    fn inlined_call(
        &self,
        function: &GoFunction,
        base: usize,
        index: usize,
    ) -> Option<(&[u8], u64)> {
        let (size, name) = if self.has_start_lines { (16, 4) } else { (20, 12) };
        let at = base + self.inlined_calls(function)? + size * index + name;
        let (name, site) = (
            self.names + self.u32(at)? as usize,
            function.range.start + u64::from(self.u32(at + 4)?),
        );
        let starts_name = (self.names + 1..self.units).contains(&name) && self.bytes[name - 1] == 0;
        Some((self.text_at(name).filter(|_| starts_name && function.range.contains(&site))?, site))
    }

    pub(super) fn has_inlined_calls_from(&self, base: usize) -> bool {
        let witnesses =
            self.functions_from(0).filter(|function| self.inlined_calls(function).is_some());
        witnesses.take(WITNESSES).all(|function| self.inlined_call(&function, base, 0).is_some())
    }

    fn tables(&self, function: &GoFunction) -> Tables {
        let inlined = self
            .inlined_calls(function)
            .and_then(|_| self.u32(self.tail(function) + 4 + 4 * INLINED_RUNS));
        let tables = [
            self.field(function, Field::Files),
            self.field(function, Field::Lines),
            inlined.map(|offset| offset as usize),
        ];
        Tables(tables.map(|table| self.runs(function, table).collect()))
    }

    fn line(
        &self,
        function: &GoFunction,
        [file, line, _]: [Option<usize>; 3],
    ) -> Option<SourceLine> {
        let file = self.u32(self.units + 4 * (self.field(function, Field::Unit)? + file?))?;
        Some(SourceLine {
            file: bounded_name(self.text_at(self.files + file as usize)?).into(),
            line: line? as u32,
        })
    }

    /// The file in which the function at `address` starts.
    pub fn file_of(&self, address: u64) -> Option<Arc<str>> {
        let function = self.functions_from(address).next()?;
        Some(self.line(&function, self.tables(&function).at(function.range.start))?.file)
    }

    /// As [`LineReader::rows`](crate::elf::LineReader::rows).
    pub fn rows(&self, range: Range<u64>) -> Vec<SourceRow> {
        let mut rows = Vec::new();
        for function in
            self.functions_from(range.start).take_while(|function| function.range.start < range.end)
        {
            let tables = self.tables(&function);
            let mut ends = Vec::from_iter(
                tables
                    .0
                    .iter()
                    .flatten()
                    .map(|&(end, _)| end.min(range.end).min(function.range.end)),
            );
            ends.sort_unstable();
            let mut start = range
                .start
                .max(function.range.start)
                .max(rows.last().map_or(0, |row: &SourceRow| row.range.end));
            for end in ends {
                rows.extend(
                    (start < end).then(|| self.row(&function, &tables, start..end)).flatten(),
                );
                start = start.max(end);
            }
        }
        rows
    }

    fn row(&self, function: &GoFunction, tables: &Tables, range: Range<u64>) -> Option<SourceRow> {
        let mut place = tables.at(range.start);
        let (source, mut inlined) = (self.line(function, place)?, Vec::<InlinedCall>::new());
        while let (Some(base), [.., Some(index)], ..DEEPEST_INLINING) =
            (self.data, place, inlined.len())
        {
            let (name, site) = self.inlined_call(function, base, index)?;
            let file = inlined.last().map_or(&source, |inner| &inner.site).file.to_string();
            let callee = Callee {
                name: bounded_name(name),
                identity: Identity { file, ..Identity::default() },
            };
            place = tables.at(site);
            inlined
                .push(InlinedCall { callee: Arc::new(callee), site: self.line(function, place)? });
        }
        inlined.reverse();
        Some(SourceRow { range, source, inlined })
    }
}
