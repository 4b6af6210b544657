//! Folded stacks, which flame graph tools read: `thread;outer;inner COUNT` on each line.

use std::io::{self, Write};

use coreglass_model::table::FoldedStack;
use coreglass_model::text::printable;

/// Writes the stacks.
pub fn write(stacks: &[FoldedStack], out: &mut dyn Write) -> io::Result<()> {
    stacks.iter().try_for_each(|stack| writeln!(out, "{} {}", join(&stack.frames), stack.count))
}

/// The format cannot escape a semicolon, as in Rust's `[u8; 4]`, so that becomes a colon.
pub fn join(names: &[impl AsRef<str>]) -> String {
    names
        .iter()
        .map(|name| printable(name.as_ref()).replace(';', ":"))
        .collect::<Vec<_>>()
        .join(";")
}
