//! The `coreglass` command.
#![forbid(unsafe_code)]

mod address;
mod commands;
mod destination;
mod filters;
mod output;
mod sources;
mod terminal;
mod views;

use std::io;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use commands::{diff, doctor, export, guest, hook, manual, record, report, serve, trace, watch};

/// See what the CPU really did: which functions and instructions ran, and where threads waited.
#[derive(Parser)]
#[command(name = "coreglass", version, after_help = EXAMPLES, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

const EXAMPLES: &str = "\
Examples:
  coreglass record -- xz -k big.tar     profile a command and print a summary
  coreglass trace -- gzip -k big.tar    count every instruction and call
  coreglass guest -- qemu-system-arm …  profile firmware by task and interrupt
  coreglass watch                       the instruction mix of every process, live
  coreglass report --view mix           which instructions ran
  coreglass report --format html -o report.html
  coreglass diff old.rec new.rec        what has changed
  coreglass export --to perfetto -o trace.pftrace
  coreglass doctor                      what this machine offers";

#[derive(Subcommand)]
enum Command {
    /// Sample a command, running processes, a cgroup or the whole machine
    Record(record::Arguments),
    /// Record every instruction and call of a command or of running processes
    Trace(trace::Arguments),
    /// Record firmware or a program under QEMU, with a stack for each task and interrupt
    Guest(guest::Arguments),
    /// Show the instruction mix of every process, live
    Watch(watch::Arguments),
    /// Show a recording, a perf.data file, an emulator's trace or another tool's profile as a table or a page
    Report(report::Arguments),
    /// Compare two recordings, and fail if instructions have grown
    Diff(diff::Arguments),
    /// Convert a recording or a perf.data file for another tool
    Export(export::Arguments),
    /// Let GDB or LLDB debug a process with its instruction history, or look through a trace
    Serve(serve::Arguments),
    /// Print the path of the enclave hook, for LD_PRELOAD
    Hook(hook::Arguments),
    /// Say what this machine offers, why the rest is missing, and the fix
    Doctor(doctor::Arguments),
    /// Print completions for a shell
    Completions(manual::Completions),
    /// Write the manual pages
    Manual(manual::Pages),
}

fn main() -> ExitCode {
    env_logger::Builder::from_env(env_logger::Env::new().filter_or("COREGLASS_LOG", "off")).init();
    let name = std::path::PathBuf::from(std::env::args_os().next().unwrap_or_default());
    if name.file_name().is_some_and(|name| name == "valgrind") {
        return commands::valgrind::run(std::env::args_os().skip(1).collect());
    }
    let is_process_watch = name.file_name().is_some_and(|name| name == "processwatch");
    let command =
        if is_process_watch { Command::Watch(Parser::parse()) } else { Cli::parse().command };
    let outcome = match command {
        Command::Watch(arguments) => watch::run(&arguments, is_process_watch),
        Command::Record(arguments) => return record::run(&arguments),
        Command::Trace(arguments) => return trace::run(&arguments),
        Command::Guest(arguments) => return guest::run(&arguments),
        Command::Report(arguments) => report::run(&arguments),
        Command::Diff(arguments) => diff::run(&arguments),
        Command::Completions(arguments) => manual::completions(&arguments, Cli::command()),
        Command::Manual(arguments) => manual::pages(&arguments, Cli::command()),
        Command::Export(arguments) => export::run(&arguments),
        Command::Serve(arguments) => serve::run(&arguments),
        Command::Hook(arguments) => hook::run(&arguments),
        Command::Doctor(arguments) => doctor::run(&arguments),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    if let Some(wrong_call) = error.downcast_ref::<clap::Error>() {
        wrong_call.exit();
    }
    if is_closed_pipe(&error) {
        return ExitCode::SUCCESS;
    }
    terminal::complain(&error);
    if error.is::<FailedGate>() { ExitCode::from(FAILED_GATE) } else { ExitCode::FAILURE }
}

/// Whoever closed it has all that they wanted.
fn is_closed_pipe(error: &anyhow::Error) -> bool {
    let mut causes = error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>());
    causes.any(|cause| cause.kind() == io::ErrorKind::BrokenPipe)
}

const FAILED_GATE: u8 = 3;

/// The answer was given, and is past a limit that the user has set.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct FailedGate(String);

/// An error that exits 2, as those that clap finds itself do.
fn wrong_call(message: &str) -> anyhow::Error {
    clap::Error::raw(clap::error::ErrorKind::ArgumentConflict, format!("{message}\n")).into()
}
