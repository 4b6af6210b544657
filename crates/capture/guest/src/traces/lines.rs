//! Splits a text trace into lines, however it was saved.

use std::borrow::Cow;
use std::io::{self, BufRead};

/// A longer line is no trace's, and only its end is kept, in case one of those follows on it.
const LONGEST: usize = 4096;

type Visit<'a> = &'a mut dyn FnMut(&str) -> io::Result<()>;

#[derive(Default)]
pub struct Lines(coreglass_model::text::Lines<LONGEST>);

impl Lines {
    /// Visits each line that `bytes` complete.
    pub fn feed(&mut self, bytes: &[u8], visit: Visit) -> io::Result<()> {
        self.0.feed(bytes, &mut |line| visit(&spaced(line)))
    }
}

/// A trace's own words are ASCII, so a byte that is no text can only stand between them.
fn spaced(line: &str) -> Cow<'_, str> {
    if line.is_ascii() {
        line.into()
    } else {
        line.replace(char::REPLACEMENT_CHARACTER, " ").trim().to_owned().into()
    }
}

/// Visits each whole line. Gives what follows the last, and whether the input broke off.
pub fn for_each(input: &mut impl BufRead, visit: Visit) -> io::Result<(String, bool)> {
    let mut lines = Lines::default();
    let is_cut = loop {
        let bytes = match input.fill_buf() {
            Ok([]) => break false,
            Ok(bytes) => bytes,
            Err(error) if super::is_cut(&error) => break true,
            Err(error) => return Err(error),
        };
        let length = bytes.len();
        lines.feed(bytes, visit)?;
        input.consume(length);
    };
    Ok((spaced(&lines.0.take_rest()).into(), is_cut))
}

/// Digits alone, or after `0x`.
pub fn hex(text: &str) -> Option<u64> {
    let digits = text.strip_prefix("0x").or(text.strip_prefix("0X")).unwrap_or(text);
    u64::from_str_radix(digits, 16).ok().filter(|_| !digits.starts_with('+'))
}

/// The groups of hexadecimal digits that stand before a line's disassembly, each with its bytes' count.
pub fn units(text: &str) -> impl Iterator<Item = (u64, usize)> {
    let groups = text.trim_start().split("  ").next().unwrap_or("").split([' ', '\t']);
    let mut width = None;
    groups.map_while(move |group| {
        let digits =
            group.len() - if group.starts_with("0x") || group.starts_with("0X") { 2 } else { 0 };
        let is_even =
            digits.is_multiple_of(2) && digits <= 16 && *width.get_or_insert(digits) == digits;
        Some((hex(group).filter(|_| is_even)?, digits / 2))
    })
}
