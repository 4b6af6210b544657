//! `coreglass guest`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Args;
use clap::builder::{NonEmptyStringValueParser, PathBufValueParser, TypedValueParser};
use coreglass_model::units::{parse_duration, parse_size};

use super::DEFAULT_RECORDING;
use super::capture::{Capture, not_a_dash};
use crate::filters::Guests;

const EXAMPLES: &str = "\
Examples:
  coreglass guest --duration 2s -- qemu-system-arm -M mps2-an385 -display none -kernel app.elf
  coreglass guest --stop-at finish --deadline control=2ms -- \\
      qemu-system-riscv32 -M virt -bios none -icount shift=5,sleep=off -nographic -kernel app.elf
  coreglass guest -- qemu-aarch64 ./program

It exits with QEMU's status (128 + signal), or with 0 if it has ended the run itself; with 125 if
coreglass fails, 126 if QEMU cannot be run, 127 if it is not found, and 2 for a wrong call.";

#[derive(Args)]
#[command(after_help = EXAMPLES, override_usage = "coreglass guest [OPTIONS] -- QEMU...")]
pub struct Arguments {
    /// An ordinary QEMU command, in system or user mode
    #[arg(required = true, trailing_var_arg = true, value_name = "QEMU")]
    command: Vec<OsString>,
    /// Where to write; an earlier recording is kept as FILE.old
    #[arg(short, long, value_name = "FILE", default_value = DEFAULT_RECORDING, value_parser = PathBufValueParser::new().try_map(not_a_dash))]
    output: PathBuf,
    /// The guest's program, if the command does not name it as an ELF file; repeat it for several
    #[arg(long, value_name = "FILE")]
    elf: Vec<PathBuf>,
    /// A description of where the guest's kernel keeps its tasks [default: FreeRTOS, ThreadX or uC/OS-III]
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// End the run when the guest reaches this function
    #[arg(long, value_name = "FUNCTION", value_parser = NonEmptyStringValueParser::new())]
    stop_at: Option<String>,
    /// Let the guest run unrecorded for this long first, by the host's clock
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    delay: Option<u64>,
    /// End the run after this long, by the host's clock
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    duration: Option<u64>,
    /// End the profile once the file is this large
    #[arg(long, value_name = "SIZE", default_value = "4G", value_parser = parse_size)]
    max_size: u64,
    /// Write to the file at once, and not twice a second
    #[arg(long)]
    flush: bool,
    /// Keep every load and store, for the memory view
    #[arg(long)]
    memory: bool,
    /// Measure each task's deepest stack; this keeps loads and stores too
    #[arg(long)]
    stack: bool,
    /// Print no summary
    #[arg(short, long)]
    quiet: bool,
    #[command(flatten)]
    guests: Guests,
}

pub fn run(arguments: &Arguments) -> ExitCode {
    let guest = arguments.guests.options();
    let options = coreglass_guest::Options {
        command: arguments.command.clone(),
        elf_files: arguments.elf.clone(),
        kernel: arguments.kernel.clone(),
        stop_at: arguments.stop_at.clone(),
        delay_ns: arguments.delay.unwrap_or(0),
        duration_ns: arguments.duration,
        max_size: arguments.max_size,
        flushes: arguments.flush,
        memory: arguments.memory,
        stack: arguments.stack || !guest.stack_limits.is_empty(),
        instruction_ps: guest.instruction_ps,
        max_nesting: guest.max_nesting,
    };
    let asked = coreglass_query::Options { guest, ..Default::default() };
    let capture = Capture {
        output: &arguments.output,
        quiet: arguments.quiet,
        greeting: None,
        options: asked,
    };
    capture.run(|file, listener| coreglass_guest::record(&options, file, listener))
}
