//! LLVM's sample profile in its text form, for Clang's and rustc's `profile-sample-use`.

use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, Write};

use coreglass_model::text::printable;

/// A place in a function.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Location {
    /// Its line, less that of the function's declaration; or the index of its pseudo probe.
    pub offset: u32,
    /// It tells the blocks of one line apart.
    pub discriminator: u32,
}

impl fmt::Display for Location {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self.discriminator {
            0 => write!(out, "{}", self.offset),
            discriminator => write!(out, "{}.{discriminator}", self.offset),
        }
    }
}

/// Those of a function, or of one place at which it is inlined. Names are the linker's.
#[derive(Default)]
pub struct Samples {
    /// How often it was entered, if it is not inlined.
    pub entries: u64,
    /// Its weight with all that is inlined in it, by which the compiler finds it hot.
    pub total: u64,
    /// How often each place ran, and called each function.
    pub body: BTreeMap<Location, (u64, BTreeMap<String, u64>)>,
    /// That of its graph, if places are pseudo probes.
    pub checksum: Option<u64>,
    /// What is inlined in it.
    pub inlined: BTreeMap<(Location, String), Samples>,
}

/// Writes those of the functions with these names.
pub fn write(functions: &BTreeMap<String, Samples>, out: &mut dyn Write) -> io::Result<()> {
    for (name, samples) in functions {
        writeln!(out, "{}:{}:{}", printable(name), samples.total, samples.entries)?;
        write_body(samples, " ", out)?;
    }
    Ok(())
}

fn write_body(samples: &Samples, indent: &str, out: &mut dyn Write) -> io::Result<()> {
    for (location, (count, callees)) in &samples.body {
        write!(out, "{indent}{location}: {count}")?;
        callees.iter().try_for_each(|(name, calls)| write!(out, " {}:{calls}", printable(name)))?;
        writeln!(out)?;
    }
    for ((location, name), inner) in &samples.inlined {
        writeln!(out, "{indent}{location}: {}:{}", printable(name), inner.total)?;
        write_body(inner, &format!("{indent} "), out)?;
    }
    samples
        .checksum
        .iter()
        .try_for_each(|checksum| writeln!(out, "{indent}!CFGChecksum: {checksum}"))
}
