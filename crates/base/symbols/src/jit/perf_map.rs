//! perf's map files: a line of `START SIZE NAME` for each function, the numbers in hexadecimal.

use coreglass_model::text::Lines;

use super::{JitFunction, MAX_RECORD_SIZE};
use crate::Symbol;
use crate::demangle::bounded_name;

#[derive(Default)]
pub struct Parser(Lines<MAX_RECORD_SIZE>);

impl Parser {
    /// Reads each line that `bytes` complete, skipping those that are no entry.
    pub fn feed(&mut self, bytes: &[u8], functions: &mut Vec<JitFunction>) {
        // Only the visitor could fail.
        let _ = self.0.feed(bytes, &mut |line| {
            functions.extend(parse(line));
            Ok(())
        });
    }

    /// Reads a last line that has no end.
    pub fn finish(&mut self) -> Option<JitFunction> {
        parse(&self.0.take_rest())
    }

    pub fn is_full(&self) -> bool {
        self.0.is_full()
    }
}

fn parse(mut line: &str) -> Option<JitFunction> {
    // The numbers are ASCII, so a byte that is no text can only stand between them.
    let gaps = [' ', char::REPLACEMENT_CHARACTER];
    let mut number = || {
        let (word, after) = line.trim_start_matches(gaps).split_once(gaps)?;
        line = after.trim_start();
        let digits = word.strip_prefix("0x").or(word.strip_prefix("0X")).unwrap_or(word);
        u64::from_str_radix(digits, 16).ok()
    };
    let symbol = Symbol { start: number()?, size: number()?, name: bounded_name(line.as_bytes()) };
    Some(symbol.into())
}
