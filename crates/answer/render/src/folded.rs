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
    let mut joined = String::new();
    for (index, name) in names.iter().enumerate() {
        joined.extend((index > 0).then_some(';'));
        match printable(name.as_ref()) {
            name if name.contains(';') => joined += &name.replace(';', ":"),
            name => joined += &name,
        }
    }
    joined
}
