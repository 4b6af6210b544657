//! Handling names and files that come from the target or the user, which may hold anything.

mod lines;

use std::borrow::Cow;

pub use lines::Lines;

/// Whether a character could act on a terminal, break a line or reorder the text around it.
pub fn is_active(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{061c}' | '\u{200e}' | '\u{200f}')
        || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Spells out each [active](is_active) character, as in `\u{1b}` or `\n`.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(is_active) {
        return text.into();
    }
    let mut safe = String::new();
    for character in text.chars() {
        if is_active(character) {
            safe.extend(character.escape_default());
        } else {
            safe.push(character);
        }
    }
    safe.into()
}

/// A file's text. It is UTF-8 unless a byte order mark says UTF-16, and a bad byte becomes U+FFFD.
pub fn decode(bytes: &[u8]) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}

/// The same with every line ending in `\n`. C compilers end a line at a lone carriage return too.
pub fn decode_source(bytes: &[u8]) -> String {
    decode(bytes).replace("\r\n", "\n").replace('\r', "\n")
}

/// The last part of a path.
pub fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// The name of a mapping that has no file.
pub fn anonymous_name(range: &std::ops::Range<u64>) -> String {
    let size = crate::units::size(range.end.saturating_sub(range.start));
    format!("anonymous {size} at {:#x}", range.start)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn active_characters_are_spelled_out_and_others_kept() {
        assert_eq!(printable("a\x1b[2J\n\u{9b}\u{202e}"), r"a\u{1b}[2J\n\u{9b}\u{202e}");
        assert_eq!(printable("größe<T>::計算"), "größe<T>::計算");
    }
}
