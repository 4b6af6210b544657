//! Names that JIT compilers publish for the code they generate, in files that grow as they run.

mod jitdump;
mod perf_map;
mod publisher;

use std::fs::File;
use std::io::{Read, Seek};

use coreglass_model::event::{Function, NameOrigin};
pub use publisher::Publisher;

use crate::describe::{self, Request};
use crate::{SourceRow, Symbol};

/// A record or line that is longer than this ends the reading of its file.
const MAX_RECORD_SIZE: usize = 64 << 20;
/// How much is read at a time.
const READ_SIZE: u64 = 1 << 20;

/// A function that was generated.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JitFunction {
    /// Its name and run-time addresses.
    pub symbol: Symbol,
    /// When it appeared, on `CLOCK_MONOTONIC`; 0 if unknown.
    pub time_ns: u64,
    /// Its code; empty if the file does not carry it.
    pub code: Vec<u8>,
    /// Its source lines.
    pub rows: Vec<SourceRow>,
    /// Its `.eh_frame`, as it would lie after its code; empty if it has none.
    pub unwind_table: Vec<u8>,
}

impl From<Symbol> for JitFunction {
    fn from(symbol: Symbol) -> Self {
        Self { symbol, time_ns: 0, code: Vec::new(), rows: Vec::new(), unwind_table: Vec::new() }
    }
}

impl JitFunction {
    /// Its event as a function of `module`, and the request for its lines if it has any.
    pub fn describe(&self, module: u32) -> (Function, Option<Request>) {
        let lines =
            (!self.rows.is_empty()).then(|| Request::Lines { module, rows: self.rows.clone() });
        (describe::function(module, self.symbol.clone(), NameOrigin::Symbol), lines)
    }
}

enum Format {
    PerfMap(perf_map::Parser),
    Jitdump(jitdump::Parser),
}

/// A perf map or jitdump file, read as far as it has been written. It need not stay open.
pub struct JitFile {
    format: Format,
    read_to: u64,
    /// Bytes of a record whose end has not been written yet.
    unparsed: Vec<u8>,
}

impl JitFile {
    /// For a `/tmp/perf-PID.map`.
    pub fn perf_map() -> Self {
        Self { format: Format::PerfMap(Default::default()), read_to: 0, unparsed: Vec::new() }
    }

    /// For a `jit-PID.dump`.
    pub fn jitdump() -> Self {
        Self { format: Format::Jitdump(jitdump::Parser::default()), ..Self::perf_map() }
    }

    /// The functions added since the last call. `finished` says that nothing more will be written.
    pub fn read_new(&mut self, mut file: &File, finished: bool) -> Vec<JitFunction> {
        let mut functions = Vec::new();
        // The JVM writes its map anew each time that it is asked for one.
        if matches!(self.format, Format::PerfMap(_))
            && file.metadata().is_ok_and(|metadata| metadata.len() < self.read_to)
        {
            *self = Self::perf_map();
        }
        if file.seek(std::io::SeekFrom::Start(self.read_to)).is_err() {
            return functions;
        }
        while !self.is_stuck()
            && let Ok(added @ 1..) = file.take(READ_SIZE).read_to_end(&mut self.unparsed)
        {
            self.read_to += added as u64;
            self.parse(&mut functions);
        }
        if finished && let Format::PerfMap(parser) = &mut self.format {
            functions.extend(parser.finish());
        }
        functions
            .retain(|f| f.symbol.size > 0 && f.symbol.start.checked_add(f.symbol.size).is_some());
        functions
    }

    fn is_stuck(&self) -> bool {
        match &self.format {
            Format::PerfMap(parser) => parser.is_full(),
            Format::Jitdump(_) => self.unparsed.len() > MAX_RECORD_SIZE,
        }
    }

    fn parse(&mut self, functions: &mut Vec<JitFunction>) {
        let parsed = match &mut self.format {
            Format::PerfMap(parser) => {
                parser.feed(&self.unparsed, functions);
                self.unparsed.len()
            }
            Format::Jitdump(parser) => parser.parse(&self.unparsed, functions),
        };
        self.unparsed.drain(..parsed);
    }
}
