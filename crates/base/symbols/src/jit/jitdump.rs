//! perf's jitdump files, which carry each function's name, code, lines and time of creation.

use coreglass_model::bytes::Cursor;
use coreglass_model::order::Order;
use foldhash::HashMap;

use super::JitFunction;
use crate::demangle::bounded_name;
use crate::{SourceLine, SourceRow, Symbol};

const MAGIC: u32 = 0x4a69_5444;
const FILE_HEADER_SIZE: u64 = 40;
const RECORD_HEADER_SIZE: u64 = 16;
/// Times are the CPU's own counter rather than `CLOCK_MONOTONIC`.
const FLAG_ARCH_TIMESTAMP: u64 = 1;
/// V8 signs its files so, and adds the size of the ELF header that perf once put before the code.
const V8_PADDING: u32 = 0xdead_beef;
const V8_LINE_OFFSET: u64 = 64;
const CODE_LOAD: u32 = 0;
const CODE_MOVE: u32 = 1;
const DEBUG_INFO: u32 = 2;
const UNWINDING_INFO: u32 = 4;

#[derive(Default)]
pub struct Parser {
    state: State,
    /// What has been added to the addresses of lines.
    line_offset: u64,
    /// Lines come before the function that they describe: its address, and where each line starts.
    lines: (u64, Vec<(u64, SourceLine)>),
    /// So does its unwind table.
    unwind_table: Vec<u8>,
    /// A move gives only the index that its function was loaded with.
    names: HashMap<u64, String>,
}

#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    BeforeHeader,
    Records {
        monotonic: bool,
    },
    /// There is no way to find the next record after a bad one.
    Broken,
}

impl Parser {
    /// Reads every complete record, and gives how many bytes it used.
    pub fn parse(&mut self, bytes: &[u8], functions: &mut Vec<JitFunction>) -> usize {
        let mut rest = Cursor(bytes);
        while let Some(after) = self.parse_one(rest, functions) {
            rest = after;
        }
        if matches!(self.state, State::Broken) { bytes.len() } else { bytes.len() - rest.0.len() }
    }

    /// Gives what follows the record, or `None` if it is incomplete.
    fn parse_one<'a>(
        &mut self,
        mut rest: Cursor<'a>,
        out: &mut Vec<JitFunction>,
    ) -> Option<Cursor<'a>> {
        let mut header = rest;
        match self.state {
            State::BeforeHeader => {
                let (magic, _version, size) = (header.u32()?, header.u32()?, header.u32()?.into());
                let (_machine, padding) = (header.u32()?, header.u32()?);
                self.line_offset = if padding == V8_PADDING { V8_LINE_OFFSET } else { 0 };
                header.take(12)?;
                let monotonic = header.u64()? & FLAG_ARCH_TIMESTAMP == 0;
                if magic == MAGIC && size >= FILE_HEADER_SIZE {
                    rest.take(size)?;
                    self.state = State::Records { monotonic };
                } else {
                    self.state = State::Broken;
                }
            }
            State::Records { monotonic } => {
                let (kind, size, time_ns) =
                    (header.u32()?, u64::from(header.u32()?), header.u64()?);
                if size < RECORD_HEADER_SIZE {
                    self.state = State::Broken;
                } else {
                    let body = Cursor(&rest.take(size)?[RECORD_HEADER_SIZE as usize..]);
                    out.extend(self.record(kind, body, if monotonic { time_ns } else { 0 }));
                }
            }
            State::Broken => return None,
        }
        Some(rest)
    }

    fn record(&mut self, kind: u32, mut body: Cursor, time_ns: u64) -> Option<JitFunction> {
        if kind == DEBUG_INFO {
            self.lines = (body.u64()?, read_lines(body, self.line_offset)?);
            return None;
        } else if kind == UNWINDING_INFO {
            // The table's index follows it, and is of no use for one function.
            let (size, index_size, _mapped_size) = (body.u64()?, body.u64()?, body.u64()?);
            self.unwind_table = body.take(size.checked_sub(index_size)?)?.to_vec();
            return None;
        }
        // The process, the thread, and an address that repeats the code's.
        body.take(16)?;
        match kind {
            CODE_LOAD => {
                let (start, size, index) = (body.u64()?, body.u64()?, body.u64()?);
                let name = bounded_name(body.until_nul());
                self.names.insert(index, name.clone());
                let code = body.take(size).unwrap_or_default().to_vec();
                let (described, lines) = std::mem::take(&mut self.lines);
                let is_damaged = self.line_offset == V8_LINE_OFFSET
                    && lines.iter().any(|(_, source)| may_be_pointer(&source.file, &name));
                let lines = if described == start && !is_damaged { lines } else { Vec::new() };
                let rows = rows(lines, start..start.saturating_add(size));
                let (symbol, unwind_table) =
                    (Symbol { start, size, name }, std::mem::take(&mut self.unwind_table));
                Some(JitFunction { symbol, time_ns, code, rows, unwind_table })
            }
            CODE_MOVE => {
                let (_old_start, start, size) = (body.u64()?, body.u64()?, body.u64()?);
                let symbol = Symbol { start, size, name: self.names.get(&body.u64()?)?.clone() };
                Some(JitFunction { time_ns, ..symbol.into() })
            }
            _ => None,
        }
    }
}

fn read_lines(mut body: Cursor, offset: u64) -> Option<Vec<(u64, SourceLine)>> {
    let mut lines: Vec<(u64, SourceLine)> = Vec::new();
    for _ in 0..body.u64()? {
        let (address, line, _column) = (body.u64()?, body.u32()?, body.u32()?);
        let file = match (body.until_nul(), lines.last()) {
            // This byte stands for the file of the entry before.
            ([0xff], Some((_, previous))) => previous.file.clone(),
            // V8 writes the bytes of a string's header where the string is not flat. What follows
            // those cannot be trusted either.
            (name, _) if !str::from_utf8(name).is_ok_and(is_file_name) => return Some(Vec::new()),
            (name, _) => bounded_name(name).into(),
        };
        lines.push((address.wrapping_sub(offset), SourceLine { file, line }));
    }
    Some(lines)
}

fn is_file_name(text: &str) -> bool {
    !text.is_empty() && !text.contains(char::is_control)
}

/// The stray bytes that V8 writes are of a pointer, and now and then read as text. So a file's name that is no
/// longer than a pointer counts only if the function's name has it too, as in `JS:*f a.js:7:1`.
fn may_be_pointer(file: &str, function: &str) -> bool {
    file.len() <= 8 && !function.contains(&format!(" {file}:"))
}

fn rows(mut lines: Vec<(u64, SourceLine)>, function: std::ops::Range<u64>) -> Vec<SourceRow> {
    lines.retain(|(address, _)| function.contains(address));
    lines.order_by_key(|&(address, _)| address);
    let ends = lines.iter().skip(1).map(|&(address, _)| address).chain([function.end]);
    let rows = lines.iter().zip(ends).map(|((start, source), end)| SourceRow {
        range: *start..end,
        source: source.clone(),
        inlined: Vec::new(),
    });
    rows.filter(|row| !row.range.is_empty()).collect()
}
