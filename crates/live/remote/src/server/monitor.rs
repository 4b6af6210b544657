//! The commands that a user types after `monitor`, or in LLDB also after `process plugin packet monitor`.

use std::fmt::Write;

use coreglass_control::{LastWrite, Place, Writer};
use coreglass_model::text::printable;
use coreglass_model::units::counted;

use super::{Reply, Server, needed, ok};
use crate::wire::from_hex;

const HELP: &str = "\
last-write ADDRESS [LENGTH]
    Names the thread, line and stack that last wrote to that byte, or to any of LENGTH bytes.
    ADDRESS is a number, such as 0x7ffff7dd0290. The server must have been started with --stores.
";
const LONGEST: u64 = 1 << 20;
const MOST_FRAMES: usize = 64;

fn parse_number(text: &str) -> Option<u64> {
    text.to_lowercase()
        .strip_prefix("0x")
        .map_or(text.parse(), |digits| u64::from_str_radix(digits, 16))
        .ok()
}

impl Server {
    pub(super) fn monitor(&mut self, digits: &str) -> Reply {
        let command = String::from_utf8_lossy(&needed(from_hex(digits))?).into_owned();
        let text = match Vec::from_iter(command.split_whitespace())[..] {
            ["last-write", address] => self.last_write(address, "1"),
            ["last-write", address, length] => self.last_write(address, length),
            _ => None,
        };
        self.console.extend(text.as_deref().unwrap_or(HELP).bytes());
        Ok(ok(()))
    }

    fn last_write(&mut self, address: &str, length: &str) -> Option<String> {
        let (address, length) = (
            parse_number(address)?,
            parse_number(length).filter(|length| (1..=LONGEST).contains(length))?,
        );
        let range = address..address.checked_add(length)?;
        let Some(LastWrite { writers, suspects, may_be_lost }) =
            self.subject.session().ok().and_then(|session| session.last_write(range))
        else {
            return Some("Stores are not kept; start coreglass serve with --stores.\n".into());
        };
        let mut text = match (writers.len(), may_be_lost) {
            (0, false) if !suspects.is_empty() => {
                format!("No thread is known to have written to {address:#x}.\n")
            }
            (0, false) => format!(
                "No thread has written to {address:#x} since coreglass took hold of the program.\n"
            ),
            (0, true) => format!(
                "The ring of stores does not reach back to the last write to {address:#x}.\n"
            ),
            (_, true) => format!(
                "The ring of stores may not reach back to the last write to {address:#x}. The last that it has:\n"
            ),
            (1, false) if !suspects.is_empty() => {
                format!("The last write that is known to be to {address:#x}:\n")
            }
            (1, false) => format!("The last write to {address:#x}:\n"),
            (count, false) => {
                format!("{count} stores to {address:#x} race, and coreglass cannot order them:\n")
            }
        };
        for writer @ Writer { bytes, .. } in &writers {
            describe(
                writer,
                &format!(
                    "wrote {} at {:#x}",
                    counted(bytes.end - bytes.start, "byte"),
                    bytes.start
                ),
                &mut text,
            );
        }
        suspects
            .iter()
            .for_each(|suspect| describe(suspect, "may have written there since", &mut text));
        Some(text)
    }
}

fn describe(
    Writer { tid, name, has_ended, call, stack, .. }: &Writer,
    deed: &str,
    text: &mut String,
) {
    let ended = if *has_ended { ", which has ended," } else { "" };
    let how = call.map(|name| format!(", by the system call {name}")).unwrap_or_default();
    // Writing to a string cannot fail.
    let _ = writeln!(text, "Thread {tid} \"{}\"{ended} {deed}{how}", printable(name));
    for (depth, Place { address, function, source }) in stack.iter().enumerate().take(MOST_FRAMES) {
        let line = source
            .as_ref()
            .map(|source| format!(" at {}:{}", printable(&source.file), source.line));
        let _ = writeln!(
            text,
            "#{depth:<2} {address:#018x} in {}{}",
            printable(function),
            line.unwrap_or_default()
        );
    }
    if stack.len() > MOST_FRAMES {
        let _ = writeln!(text, "({} more)", stack.len() - MOST_FRAMES);
    }
}
