//! Coverage in lcov's tracefile format, which `genhtml` and most coverage services read.

use std::collections::BTreeMap;
use std::io::{self, Write};

use coreglass_model::text::printable;

/// The coverage of one source file.
#[derive(Default)]
pub struct Covered {
    /// By name, each function's line and its calls.
    pub functions: BTreeMap<String, (u32, u64)>,
    /// How often each line that has code ran.
    pub lines: BTreeMap<u32, u64>,
    /// By line and by number within that, how often a branch was not taken, and how often it was.
    pub branches: BTreeMap<(u32, u32), [u64; 2]>,
}

impl Covered {
    /// Adds more of the same file.
    pub fn merge(&mut self, other: Self) {
        for (name, (line, calls)) in other.functions {
            self.functions.entry(name).or_insert((line, 0)).1 += calls;
        }
        other
            .lines
            .into_iter()
            .for_each(|(line, times)| *self.lines.entry(line).or_default() += times);
        for (key, ways) in other.branches {
            self.branches
                .entry(key)
                .or_default()
                .iter_mut()
                .zip(ways)
                .for_each(|(sum, times)| *sum += times);
        }
    }
}

/// lcov ends a name at a comma.
fn field(name: &str) -> String {
    printable(name).replace(',', ";")
}

/// Writes those of the files with these paths.
pub fn write(files: &BTreeMap<String, Covered>, out: &mut dyn Write) -> io::Result<()> {
    for (path, Covered { functions, lines, branches }) in files {
        writeln!(out, "TN:\nSF:{}", printable(path))?;
        for (name, (line, _)) in functions {
            writeln!(out, "FN:{line},{}", field(name))?;
        }
        for (name, (_, calls)) in functions {
            writeln!(out, "FNDA:{calls},{}", field(name))?;
        }
        totals("FNF", "FNH", functions.values().map(|&(_, calls)| calls), out)?;
        for (&(line, number), ways) in branches {
            for (way, times) in (2 * number..).zip(ways) {
                let times = if *ways == [0; 2] { "-".into() } else { times.to_string() };
                writeln!(out, "BRDA:{line},0,{way},{times}")?;
            }
        }
        totals("BRF", "BRH", branches.values().flatten().copied(), out)?;
        lines.iter().try_for_each(|(line, times)| writeln!(out, "DA:{line},{times}"))?;
        totals("LF", "LH", lines.values().copied(), out)?;
        writeln!(out, "end_of_record")?;
    }
    Ok(())
}

fn totals(
    found: &str,
    hit: &str,
    counts: impl Iterator<Item = u64> + Clone,
    out: &mut dyn Write,
) -> io::Result<()> {
    writeln!(
        out,
        "{found}:{}\n{hit}:{}",
        counts.clone().count(),
        counts.filter(|&count| count > 0).count()
    )
}
