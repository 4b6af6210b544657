//! Reads keys from a terminal's bytes. Crossterm's reader would spin for good on one that hangs up.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Key {
    Character(char),
    Up,
    Down,
    Left,
    Right,
    PageUp,
    PageDown,
    Home,
    End,
    Enter,
    Escape,
    Backspace,
    Interrupt,
    Suspend,
    Redraw,
}

/// Sequences that mean nothing here are dropped whole.
pub fn parse(bytes: &[u8]) -> Vec<Key> {
    let text = String::from_utf8_lossy(bytes);
    let (mut rest, mut keys) = (text.chars().peekable(), Vec::new());
    while let Some(character) = rest.next() {
        keys.extend(match character {
            '\x1b' if rest.next_if(|letter| "[O".contains(*letter)).is_some() => {
                let number = String::from_iter(std::iter::from_fn(|| {
                    rest.next_if(|letter| ('0'..='?').contains(letter))
                }));
                match (number.as_str(), rest.next()) {
                    (_, Some('A')) => Some(Key::Up),
                    (_, Some('B')) => Some(Key::Down),
                    (_, Some('C')) => Some(Key::Right),
                    (_, Some('D')) => Some(Key::Left),
                    (_, Some('H')) | ("1" | "7", Some('~')) => Some(Key::Home),
                    (_, Some('F')) | ("4" | "8", Some('~')) => Some(Key::End),
                    ("5", Some('~')) => Some(Key::PageUp),
                    ("6", Some('~')) => Some(Key::PageDown),
                    _ => None,
                }
            }
            '\x1b' => Some(Key::Escape),
            '\r' | '\n' => Some(Key::Enter),
            '\x7f' | '\x08' => Some(Key::Backspace),
            '\x03' | '\x1c' => Some(Key::Interrupt),
            '\x1a' => Some(Key::Suspend),
            '\x0c' => Some(Key::Redraw),
            _ => (!character.is_control()).then_some(Key::Character(character)),
        });
    }
    keys
}

#[cfg(test)]
mod tests {
    use super::Key::*;

    #[test]
    fn both_cursor_modes_are_read_and_unknown_sequences_dropped() {
        let keys = super::parse("\x1b[A\x1bOB\x1b[1;5C\x1b[15~é\x1b[6~\x1b".as_bytes());
        assert_eq!(keys, [Up, Down, Right, Character('é'), PageDown, Escape]);
    }
}
