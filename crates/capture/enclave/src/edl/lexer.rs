//! Splits a file, as people save it, into C's tokens.

use std::io::{self, Read};
use std::path::Path;
use std::rc::Rc;

use coreglass_linux::error_text;
use coreglass_linux::files::open_input;
use coreglass_model::text::decode_source;

use super::{Error, Place, Result};

const MAX_SIZE: u64 = 4 << 20;
const PAIRS: [&str; 9] = ["&&", "||", "==", "!=", "<=", ">=", "<<", ">>", "##"];

#[derive(Clone, Debug)]
pub struct Token {
    pub text: Rc<str>,
    pub place: Place,
    pub starts_line: bool,
    pub follows_space: bool,
}

impl Token {
    pub fn is(&self, text: &str) -> bool {
        *self.text == *text
    }

    pub fn is_name(&self) -> bool {
        self.text.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_')
    }

    /// What is between its quotes.
    pub fn string(&self) -> Option<&str> {
        self.text.strip_prefix('"')?.strip_suffix('"')
    }
}

/// Tokens on one line, spaced as they were.
pub fn spell(tokens: &[Token]) -> String {
    let spaced = |(index, token): (usize, &Token)| {
        format!("{}{}", if index > 0 && token.follows_space { " " } else { "" }, token.text)
    };
    tokens.iter().enumerate().map(spaced).collect()
}

pub fn read(path: &Path) -> Result<Vec<Token>> {
    let text = read_text(path)
        .map_err(|error| Error { place: path.display().to_string(), cause: error_text(&error) })?;
    split(text.trim_end_matches('\0'), path.into())
}

fn read_text(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    if open_input(path)?.take(MAX_SIZE + 1).read_to_end(&mut bytes)? as u64 > MAX_SIZE {
        return Err(io::Error::other("it is larger than 4 MiB"));
    }
    Ok(decode_source(&bytes))
}

pub fn split(mut text: &str, file: Rc<Path>) -> Result<Vec<Token>> {
    let (mut tokens, mut place) = (Vec::new(), Place { file, line: 1 });
    let (mut starts_line, mut follows_space) = (true, false);
    while let Some(first) = text.chars().next() {
        if matches!(first, '\0' | char::REPLACEMENT_CHARACTER) {
            return Err(place.error("this line is not UTF-8 text; save the file as UTF-8"));
        }
        let gap =
            gap_length(text, first).ok_or_else(|| place.error("this comment is never closed"))?;
        let (part, rest) = text.split_at(if gap > 0 { gap } else { token_length(text, first) });
        if gap > 0 {
            place.line += part.matches('\n').count() as u32;
            starts_line |= first == '\n';
        } else {
            let (text, place) = (part.into(), place.clone());
            tokens.push(Token { text, place, starts_line, follows_space });
            starts_line = false;
        }
        (text, follows_space) = (rest, gap > 0);
    }
    Ok(tokens)
}

/// The space, comment or joining of lines that comes first, if any.
fn gap_length(text: &str, first: char) -> Option<usize> {
    let line = || text.find('\n').unwrap_or(text.len());
    let after_blanks =
        |text: &str| text.find(|letter| letter != ' ' && letter != '\t').unwrap_or(0);
    Some(match first {
        '/' if text.starts_with("/*") => text[2..].find("*/")? + 4,
        '/' if text.starts_with("//") => line(),
        '\\' if text[1 + after_blanks(&text[1..])..].starts_with('\n') => line() + 1,
        _ if first.is_whitespace() || "\u{feff}\u{200b}\u{1a}".contains(first) => first.len_utf8(),
        _ => 0,
    })
}

fn token_length(text: &str, first: char) -> usize {
    let is_in_word = |letter: char| letter.is_ascii_alphanumeric() || letter == '_';
    match first {
        // A lone quote may be in text that a condition leaves out.
        '"' => text[1..]
            .find(['"', '\n'])
            .filter(|&at| text[1 + at..].starts_with('"'))
            .map_or(1, |at| at + 2),
        _ if is_in_word(first) => text.find(|letter| !is_in_word(letter)).unwrap_or(text.len()),
        _ if PAIRS.iter().any(|pair| text.starts_with(pair)) => 2,
        _ => first.len_utf8(),
    }
}
