//! perf's map files: a line of `START SIZE NAME` for each function, the numbers in hexadecimal.

use coreglass_model::bytes::Cursor;

use super::JitFunction;
use crate::Symbol;
use crate::demangle::bounded_name;

/// Reads every complete line, skipping those that are no entry, and gives how many bytes it used.
pub fn parse(bytes: &[u8], functions: &mut Vec<JitFunction>) -> usize {
    let is_line_end = |byte: &u8| matches!(byte, b'\n' | b'\r');
    let complete = bytes.iter().rposition(is_line_end).map_or(0, |last| last + 1);
    let symbols = bytes[..complete].split(is_line_end).filter_map(parse_line);
    let function = |symbol| JitFunction { symbol, time_ns: 0, code: Vec::new(), rows: Vec::new() };
    functions.extend(symbols.map(function));
    complete
}

fn parse_line(line: &[u8]) -> Option<Symbol> {
    let mut rest = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii();
    let mut number = || {
        let (word, after) = rest.split_at(rest.iter().position(u8::is_ascii_whitespace)?);
        rest = after.trim_ascii_start();
        let digits = str::from_utf8(word).ok()?.to_ascii_lowercase();
        u64::from_str_radix(digits.strip_prefix("0x").unwrap_or(&digits), 16).ok()
    };
    Some(Symbol { start: number()?, size: number()?, name: bounded_name(Cursor(rest).until_nul()) })
}
