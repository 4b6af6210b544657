//! Stands in for `valgrind --tool=callgrind` and `--tool=cachegrind`, through a link of that name.
//!
//! It makes a repeatable trace in a file with no name, and turns that into those tools' files.

mod files;
mod options;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use coreglass_linux::procfs::Procfs;
use coreglass_model::caveat::Caveat;
use coreglass_query::Input;
use coreglass_query::export::callgrind::{Conventions, with_costs};
use coreglass_recorder::{Listener, Outcome, Plan, Target};
use coreglass_tracer::{Level, Limits, Mode, Setup};
use options::{Options, Tool, file_name};

use super::capture::{failure_status, status_of};
use super::trace::Cpu;
use crate::terminal;

/// Caveats go into the log, once they are all known.
struct Silent;

impl Listener for Silent {
    fn started(&mut self) {}

    fn note(&mut self, _: &str) {}

    fn caveat(&mut self, _: &Caveat) {}
}

pub fn run(words: Vec<OsString>) -> ExitCode {
    let outcome =
        Options::parse(words).and_then(|options| options.as_ref().map_or(Ok(0), stand_in));
    ExitCode::from(outcome.unwrap_or_else(|error| {
        terminal::complain(&error);
        failure_status(&error).unwrap_or(1)
    }))
}

fn stand_in(options: &Options) -> Result<u8> {
    // Before the run, which may be long.
    for pattern in [&options.out_file].into_iter().chain(&options.log_file) {
        let path = std::path::absolute(file_name(pattern, 0)?)?;
        let folder = path.parent().unwrap_or(Path::new("/"));
        folder.metadata().with_context(|| format!("cannot write in {}", folder.display()))?;
    }
    let usual = || {
        [Level::V3, Level::V2]
            .into_iter()
            .find(|level| level.missing_feature(&Procfs::default()).is_none())
    };
    let tracing = coreglass_tracer::Options {
        plan: Plan {
            target: Target::Command(options.command.clone()),
            delay_ns: 0,
            duration_ns: None,
        },
        mode: match options.wants_calls() {
            _ if options.simulates() => Mode::Memory(options.geometry()?),
            true => Mode::Flow,
            false => Mode::Counts,
        },
        setup: Setup {
            trigger: None,
            is_repeatable: true,
            cpu: options.cpu.map_or_else(usual, Cpu::level),
            collection: options.collection.clone(),
            simulates_calls: options.simulates() && options.wants_calls(),
            omits_branches: !options.simulates_branches,
            omits_objects: true,
        },
        limits: Limits { file_size: u64::MAX, ring_size: None },
    };
    let file = tempfile::tempfile().context("cannot make a temporary file")?;
    let Outcome { exit, write_error } =
        coreglass_tracer::trace(&tracing, file.try_clone()?, &mut Silent)?;
    write_error.map_or(Ok(()), Err).context("cannot keep the trace in a temporary file")?;
    let input = &mut Input::of(file, Path::new("the trace"));
    let conventions = Conventions {
        modifying_is_writing: options.tool == Tool::Callgrind,
        separates_threads: options.separates_threads,
    };
    with_costs(input, Default::default(), conventions, |costs| files::write(options, costs))?;
    Ok(exit.map_or(0, status_of))
}
