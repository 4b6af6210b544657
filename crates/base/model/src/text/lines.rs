//! Splits text that comes in pieces into plain lines.

use std::borrow::Cow;
use std::io;

use encoding_rs::{Decoder, UTF_8};

const LINE_ENDS: [char; 2] = ['\n', '\r'];
/// Editors, and the joining of files, leave these in text, where they take no room.
const INVISIBLE: [char; 3] = ['\u{200b}', '\u{2060}', '\u{feff}'];

/// The lines of a log, decoded as by [`decode`](super::decode). Each is as a terminal or an editor
/// shows it: with no colour codes or invisible characters, plain spaces, and trimmed. Of a line of
/// more than `LONGEST` bytes only the end is kept.
pub struct Lines<const LONGEST: usize> {
    decoder: Decoder,
    /// What follows the last line end.
    rest: String,
}

impl<const LONGEST: usize> Default for Lines<LONGEST> {
    fn default() -> Self {
        Self { decoder: UTF_8.new_decoder(), rest: String::new() }
    }
}

impl<const LONGEST: usize> Lines<LONGEST> {
    /// Visits each line that `bytes` complete, unless it is empty.
    pub fn feed(
        &mut self,
        bytes: &[u8],
        visit: &mut dyn FnMut(&str) -> io::Result<()>,
    ) -> io::Result<()> {
        let known = self.rest.len();
        self.rest.reserve(self.decoder.max_utf8_buffer_length(bytes.len()).unwrap_or(usize::MAX));
        // With that much room it takes every byte.
        let _ = self.decoder.decode_to_string(bytes, &mut self.rest, false);
        let complete = self.rest[known..].rfind(LINE_ENDS).map_or(0, |last| known + last + 1);
        let visited = self.rest[..complete].split(LINE_ENDS).try_for_each(|line| {
            match plain(&line[Self::excess(line)..]).trim() {
                "" => Ok(()),
                line => visit(line),
            }
        });
        self.rest.drain(..complete + Self::excess(&self.rest[complete..]));
        visited
    }

    /// Takes what follows the last line end.
    pub fn take_rest(&mut self) -> String {
        plain(&std::mem::take(&mut self.rest)).trim().into()
    }

    /// Whether the line that has yet to end is as long as is kept.
    pub fn is_full(&self) -> bool {
        self.rest.len() >= LONGEST
    }

    fn excess(line: &str) -> usize {
        line.floor_char_boundary(line.len().saturating_sub(LONGEST))
    }
}

fn plain(line: &str) -> Cow<'_, str> {
    if line.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
        return line.into();
    }
    let shown = anstream::adapter::strip_str(line).flat_map(str::chars);
    let shown = shown.filter(|character| !INVISIBLE.contains(character));
    shown.map(|character| if character.is_whitespace() { ' ' } else { character }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(pieces: [&[u8]; 2]) -> Vec<String> {
        let (mut lines, mut seen) = (Lines::<24>::default(), Vec::new());
        for piece in pieces {
            let mut visit = |line: &str| {
                seen.push(line.to_owned());
                Ok(())
            };
            lines.feed(piece, &mut visit).unwrap();
        }
        seen.push(lines.take_rest());
        seen
    }

    #[test]
    fn lines_are_the_same_however_they_are_saved_and_wherever_they_are_split() {
        let text = "\u{feff}größe\u{a0}1 \r\n\n\x1b[1;32mtwo\x1b[0m\u{200b}\r\
            only the end of this long line is kept\nlast";
        let wide = |unit: fn(u16) -> [u8; 2]| Vec::from_iter(text.encode_utf16().flat_map(unit));
        for bytes in [text.into(), wide(u16::to_le_bytes), wide(u16::to_be_bytes)] {
            for split in 0..bytes.len() {
                let expected = ["größe 1", "two", "f this long line is kept", "last"];
                assert_eq!(lines(bytes.split_at(split).into()), expected);
            }
        }
    }
}
