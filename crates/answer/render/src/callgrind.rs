//! Callgrind's format, and Cachegrind's, which is the part of it that has no calls or objects.

use std::io::{self, Write};

use coreglass_model::costs::{Costs, Counter, Routine, Sheet, Spot};
use coreglass_model::text::printable;

/// What is the same in all parts of a file.
#[derive(Clone, Default)]
pub struct Heading {
    /// The process, if it is of just one.
    pub pid: Option<u32>,
    /// Its command line.
    pub command: String,
    /// Lines of the form `What: text`.
    pub descriptions: Vec<String>,
    /// The columns.
    pub counters: Vec<Counter>,
    /// The name of the first, if that is not instructions.
    pub weight: Option<String>,
    /// Places have addresses.
    pub has_addresses: bool,
}

/// One dump.
pub struct Part<'s, 'a> {
    /// It counts from 1.
    pub number: u32,
    /// So does this, if threads are kept apart.
    pub thread: Option<u32>,
    /// What caused it.
    pub trigger: &'s str,
    /// Its costs.
    pub sheet: &'s Sheet<'a>,
}

/// A reader takes a name that starts so for the number of an earlier one.
fn name(text: &str) -> String {
    match text.as_bytes() {
        [] => "???".into(),
        [b'(', b'0'..=b'9', ..] => format!("_{}", printable(text)),
        _ => printable(text).into(),
    }
}

impl Heading {
    fn events(&self) -> String {
        let mut names = Vec::from_iter(self.counters.iter().map(|counter| format!("{counter:?}")));
        if let Some((first, weight)) = names.first_mut().zip(self.weight.as_ref()) {
            *first = weight.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
        }
        names.join(" ")
    }

    fn values(&self, costs: &Costs) -> String {
        Vec::from_iter(self.counters.iter().map(|&counter| costs[counter].to_string())).join(" ")
    }

    fn position(&self, Spot { line, address, .. }: Spot) -> String {
        if self.has_addresses { format!("{address:#x} {line}") } else { line.to_string() }
    }

    fn describe(&self, out: &mut dyn Write) -> io::Result<()> {
        self.descriptions.iter().try_for_each(|text| writeln!(out, "desc: {}", printable(text)))
    }

    /// Writes a file of Callgrind's.
    pub fn write(&self, parts: &[Part], out: &mut dyn Write) -> io::Result<()> {
        writeln!(
            out,
            "# callgrind format\nversion: 1\ncreator: coreglass-{}",
            env!("CARGO_PKG_VERSION")
        )?;
        self.pid.iter().try_for_each(|pid| writeln!(out, "pid: {pid}"))?;
        writeln!(out, "cmd:  {}", printable(&self.command))?;
        for Part { number, thread, trigger, sheet } in parts {
            writeln!(out, "part: {number}")?;
            thread.iter().try_for_each(|thread| writeln!(out, "thread: {thread}"))?;
            self.describe(out)?;
            let (positions, totals) = (
                if self.has_addresses { "instr line" } else { "line" },
                self.values(&sheet.totals()),
            );
            writeln!(out, "desc: Trigger: {}\n\npositions: {positions}", printable(trigger))?;
            writeln!(out, "events: {}\nsummary: {totals}\n", self.events())?;
            self.write_functions(sheet, out)?;
            writeln!(out, "totals: {totals}\n")?;
        }
        Ok(())
    }

    fn write_functions(&self, sheet: &Sheet, out: &mut dyn Write) -> io::Result<()> {
        for (&Routine { object, file, name: own_name, .. }, body) in &sheet.0 {
            writeln!(out, "ob={}\nfl={}\nfn={}", name(object), name(file), name(own_name))?;
            let own = body.own.iter().map(|(&spot, costs)| (spot, Ok(costs)));
            let calls =
                body.calls.iter().map(|((spot, callee), calls)| (*spot, Err((callee, calls))));
            let mut present = file;
            for (spot, entry) in own.chain(calls) {
                if std::mem::replace(&mut present, spot.file) != spot.file {
                    writeln!(
                        out,
                        "{}={}",
                        if spot.file == file { "fe" } else { "fi" },
                        name(spot.file)
                    )?;
                }
                match entry {
                    Ok(costs) => writeln!(out, "{} {}", self.position(spot), self.values(costs))?,
                    Err((callee, calls)) => {
                        let others =
                            [("cob", callee.object, object), ("cfi", callee.file, present)];
                        for (key, other, _) in
                            others.into_iter().filter(|(_, other, own)| other != own)
                        {
                            writeln!(out, "{key}={}", name(other))?;
                        }
                        writeln!(out, "cfn={}", name(callee.name))?;
                        let line = callee.line;
                        // With a count of 0, readers would add the cost to the caller's own.
                        writeln!(
                            out,
                            "calls={} {}",
                            calls.count.max(1),
                            self.position(Spot { line, ..Spot::default() })
                        )?;
                        writeln!(out, "{} {}", self.position(spot), self.values(&calls.inclusive))?;
                    }
                }
            }
            writeln!(out)?;
        }
        Ok(())
    }

    /// Writes a file of Cachegrind's.
    pub fn write_flat(&self, sheet: &Sheet, out: &mut dyn Write) -> io::Result<()> {
        self.describe(out)?;
        writeln!(out, "cmd: {}\nevents: {}", printable(&self.command), self.events())?;
        for (routine, body) in &sheet.0 {
            let mut present = None;
            for (spot, costs) in &body.own {
                if present.replace(spot.file) != Some(spot.file) {
                    writeln!(out, "fl={}\nfn={}", name(spot.file), name(routine.name))?;
                }
                writeln!(out, "{} {}", spot.line, self.values(costs))?;
            }
        }
        writeln!(out, "summary: {}", self.values(&sheet.totals()))
    }
}
