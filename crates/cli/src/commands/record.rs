//! `coreglass record`.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::builder::{PathBufValueParser, TypedValueParser};
use clap::{ArgGroup, Args, ValueEnum};
use coreglass_analysis::{Filter, Selection, View};
use coreglass_model::units::{parse_duration, size};
use coreglass_sampler::{Method, Options};
use coreglass_session::{Error, Listener, Outcome, Target};

use super::DEFAULT_RECORDING;
use crate::destination::Pending;
use crate::input::Input;
use crate::terminal;

const OWN_FAILURE: u8 = 125;
const NOT_EXECUTABLE: u8 = 126;
const NOT_FOUND: u8 = 127;

const EXAMPLES: &str = "\
Examples:
  coreglass record -- make -j8
  coreglass record -p 4242 --duration 10s
  sudo coreglass record --all --duration 5s

It exits with the command's status (128 + signal), or with 125 if coreglass itself fails, 126 if
the command cannot be run and 127 if it is not found.";

#[derive(Args)]
#[command(group = ArgGroup::new("target").required(true), after_help = EXAMPLES)]
#[command(
    override_usage = "coreglass record [OPTIONS] (-- COMMAND... | -p PID | --cgroup PATH | --all)"
)]
pub struct Arguments {
    /// The command to run and record, with all that it starts
    #[arg(group = "target", trailing_var_arg = true)]
    command: Vec<OsString>,
    /// Record running processes, with their threads and children, until they end or Ctrl-C
    #[arg(short, long, group = "target", value_delimiter = ',', value_parser = clap::value_parser!(u32).range(1..))]
    pid: Vec<u32>,
    /// Record a cgroup, such as system.slice/nginx.service
    #[arg(long, group = "target", value_name = "PATH")]
    cgroup: Option<PathBuf>,
    /// Record the whole machine
    #[arg(short, long, group = "target")]
    all: bool,
    /// Where to write; an existing file is kept as FILE.old
    #[arg(short, long, value_name = "FILE", default_value = DEFAULT_RECORDING, value_parser = PathBufValueParser::new().try_map(not_a_dash))]
    output: PathBuf,
    /// Samples a second for each running thread [default: 997, or 241 through ptrace]
    #[arg(short = 'F', long, value_name = "HZ", value_parser = clap::value_parser!(u64).range(1..=100_000))]
    frequency: Option<u64>,
    /// Wait this long before recording, such as 2s
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    delay: Option<u64>,
    /// Stop recording after this long; a command runs on and is waited for
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    duration: Option<u64>,
    /// How to take samples
    #[arg(long, value_enum, default_value_t = Sampler::Auto)]
    sampler: Sampler,
    /// Leave out time off the CPU, which saves space where threads switch very often
    #[arg(long)]
    no_off_cpu: bool,
    /// Accepted from habit: stacks are always recorded
    #[arg(short = 'g', hide = true)]
    _stacks: bool,
    /// Print no summary
    #[arg(short, long)]
    quiet: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Sampler {
    /// The first of the others that works
    Auto,
    /// Hardware counters
    Hardware,
    /// The kernel's timer
    Timer,
    /// ptrace, for a command only
    Ptrace,
}

fn not_a_dash(path: PathBuf) -> Result<PathBuf, &'static str> {
    if path == Path::new("-") {
        Err("standard output belongs to the target; name a file")
    } else {
        Ok(path)
    }
}

impl Arguments {
    fn options(&self) -> Options {
        let target = match &self.cgroup {
            Some(path) => Target::Cgroup(path.clone()),
            None if self.all => Target::Machine,
            None if self.pid.is_empty() => Target::Command(self.command.clone()),
            None => Target::Processes(self.pid.clone()),
        };
        let method = match self.sampler {
            Sampler::Auto => Method::Auto,
            Sampler::Hardware => Method::Hardware,
            Sampler::Timer => Method::Timer,
            Sampler::Ptrace => Method::Ptrace,
        };
        Options {
            target,
            method,
            rate_hz: self.frequency,
            delay_ns: self.delay.unwrap_or(0),
            duration_ns: self.duration,
            off_cpu: !self.no_off_cpu,
        }
    }
}

struct Progress {
    file: Pending,
    /// Nothing else would tell the user that it is working, or how to stop it.
    open_ended: bool,
}

impl Listener for Progress {
    fn started(&mut self) {
        if let Err(error) = self.file.put_in_place(true) {
            terminal::complain(&error);
        }
        if self.open_ended {
            terminal::say("recording; press Ctrl-C to stop");
        }
    }

    fn note(&mut self, text: &str) {
        terminal::say(text);
    }
}

pub fn run(arguments: Arguments) -> ExitCode {
    ExitCode::from(record(&arguments).unwrap_or_else(|error| {
        terminal::complain(&error);
        match error.downcast_ref() {
            Some(Error::Exec { cause, .. }) if cause.kind() == io::ErrorKind::NotFound => NOT_FOUND,
            Some(Error::Exec { .. }) => NOT_EXECUTABLE,
            _ => OWN_FAILURE,
        }
    }))
}

fn record(arguments: &Arguments) -> Result<u8> {
    let (file, output) = Pending::create(&arguments.output, 0o600)?;
    let open_ended =
        arguments.command.is_empty() && arguments.duration.is_none() && !arguments.quiet;
    let mut progress = Progress { file, open_ended };
    let Outcome { exit, write_error } =
        coreglass_sampler::record(&arguments.options(), output, &mut progress)?;
    let status = exit.map_or(0, |exit| exit.code.unwrap_or(128 + exit.signal.unwrap_or(0)) as u8);
    if let Some(error) = write_error {
        let command = if exit.is_some() {
            format!(" (the command's status was {status})")
        } else {
            String::new()
        };
        return Err(error).context(format!(
            "{} holds only the start of the recording{command}",
            arguments.output.display()
        ));
    }
    // The recording is safe by now, so a summary that fails does not change the status.
    if let Some(path) = progress.file.readable_path().filter(|_| !arguments.quiet)
        && let Err(error) = summarise(path, &arguments.output)
    {
        terminal::complain(&error);
    }
    Ok(status)
}

fn summarise(path: &Path, shown_as: &Path) -> Result<()> {
    let profile = Input::open(path, &[])?.profile(Filter::default())?;
    let mut text = b"\n".to_vec();
    let screen = terminal::screen_of(&io::stderr());
    coreglass_render::text::write(
        &Selection::new(&profile)?.report(View::Summary),
        screen,
        &mut text,
    )?;
    let argument = if shown_as == DEFAULT_RECORDING {
        String::new()
    } else {
        format!(" {}", shown_as.display())
    };
    let closing = format!(
        "Wrote {} ({}). Next: coreglass report{argument} --view functions",
        shown_as.display(),
        size(path.metadata()?.len())
    );
    text.push(b'\n');
    screen.paragraph(&mut text, "", &closing)?;
    Ok(io::Write::write_all(&mut io::stderr(), &text)?)
}
