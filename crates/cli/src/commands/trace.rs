//! `coreglass trace`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::builder::{NonEmptyStringValueParser, PathBufValueParser, TypedValueParser};
use clap::{ArgGroup, Args, ValueEnum};
use coreglass_linux::sysfs::Sysfs;
use coreglass_model::units::{parse_duration, parse_size};
use coreglass_session::Target;
use coreglass_tracer::{Geometry, Limits, Mode, Options, Trigger};

use super::DEFAULT_RECORDING;
use super::capture::{Capture, not_a_dash};

const LEAST_RING: u64 = 1 << 20;
const DEFAULT_RING: u64 = 4 << 20;

const EXAMPLES: &str = "\
Examples:
  coreglass trace -- gzip -k big.tar
  coreglass trace --counts -- python3 job.py
  coreglass trace --memory --cache 32K:8,1M:16 -- ./solver
  coreglass trace -p 4242 --duration 100ms --timed
  coreglass trace -p 4242 --trigger handle_request --slower-than 20ms

It exits with the command's status (128 + signal), or with 125 if coreglass itself fails or
refuses the target, 126 if the command cannot be run, 127 if it is not found, and 2 for a wrong call.";

#[derive(Args)]
#[command(group = ArgGroup::new("target").required(true), after_help = EXAMPLES)]
#[command(override_usage = "coreglass trace [OPTIONS] (-- COMMAND... | -p PID)")]
pub struct Arguments {
    /// The command to run and trace, with all that it starts
    #[arg(group = "target", trailing_var_arg = true)]
    command: Vec<OsString>,
    /// Trace running processes, with their threads and children, until they end or Ctrl-C
    #[arg(short, long, group = "target", value_delimiter = ',', value_parser = clap::value_parser!(u32).range(1..))]
    pid: Vec<u32>,
    /// Where to write; an existing file is kept as FILE.old
    #[arg(short, long, value_name = "FILE", default_value = DEFAULT_RECORDING, value_parser = PathBufValueParser::new().try_map(not_a_dash))]
    output: PathBuf,
    /// Keep only how often each instruction ran: fastest and smallest, but with no stacks
    #[arg(long, conflicts_with_all = ["timed", "trigger", "ring"])]
    counts: bool,
    /// Count as --counts does, and run every load and store through simulated caches
    #[arg(long, conflicts_with_all = ["timed", "trigger", "ring"])]
    memory: bool,
    /// The caches to simulate, nearest first, such as 32K:8,1M:16,line=64 [default: this machine's]
    #[arg(long, value_name = "SIZE:WAYS,...", requires = "memory")]
    cache: Option<Geometry>,
    /// Take the time at every call and return, which costs some tens of nanoseconds each
    #[arg(long)]
    timed: bool,
    /// Keep only the last stretch, and stop when any thread reaches this function
    #[arg(long, value_name = "FUNCTION", value_parser = NonEmptyStringValueParser::new())]
    trigger: Option<String>,
    /// Stop only when a call of the --trigger function returns after at least this long
    #[arg(long, value_name = "TIME", requires = "trigger", value_parser = parse_duration)]
    slower_than: Option<u64>,
    /// Keep only this much of each thread's last packets [default with --trigger: 4M]
    #[arg(long, value_name = "SIZE", value_parser = parse_ring)]
    ring: Option<u64>,
    /// Stop tracing once the file is this large; the target runs on
    #[arg(long, value_name = "SIZE", default_value = "4G", value_parser = parse_size)]
    max_size: u64,
    /// Let the target run untraced for this long first, such as 2s
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    delay: Option<u64>,
    /// Stop tracing after this long; the target runs on at full speed
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    duration: Option<u64>,
    /// How to trace
    #[arg(long, value_enum, default_value_t = Engine::Auto)]
    engine: Engine,
    /// Print no summary
    #[arg(short, long)]
    quiet: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Engine {
    /// The best that this machine offers
    Auto,
    /// Binary translation, on any x86-64 machine
    Software,
}

fn parse_ring(text: &str) -> Result<u64, String> {
    let size = parse_size(text)?;
    if size < LEAST_RING {
        Err("a ring holds whole logs, and so at least 1M".into())
    } else {
        Ok(size)
    }
}

impl Arguments {
    fn options(&self) -> Options {
        let trigger = |function: &String| Trigger {
            function: function.trim().into(),
            slower_than_ns: self.slower_than,
        };
        Options {
            target: match self.pid[..] {
                [] => Target::Command(self.command.clone()),
                _ => Target::Processes(self.pid.clone()),
            },
            mode: match (self.counts, self.timed) {
                _ if self.memory => Mode::Memory(self.geometry()),
                (true, _) => Mode::Counts,
                (false, true) => Mode::TimedFlow,
                (false, false) => Mode::Flow,
            },
            trigger: self.trigger.as_ref().map(trigger),
            limits: Limits {
                file_size: self.max_size,
                ring_size: self.ring.or(self.trigger.as_ref().map(|_| DEFAULT_RING)),
            },
            delay_ns: self.delay.unwrap_or(0),
            duration_ns: self.duration,
        }
    }

    fn geometry(&self) -> Geometry {
        let own = || Geometry::of_machine(&Sysfs::default());
        self.cache.or_else(own).unwrap_or_else(Geometry::usual)
    }

    fn greeting(&self) -> Option<String> {
        let has_pt = Sysfs::default().0.join("bus/event_source/devices/intel_pt").exists();
        let why = if has_pt { "" } else { "there is no Intel PT here, so " };
        let engine = match self.memory {
            true => "tracing by translation: every access is simulated, so the target runs 5 to 25 times slower".into(),
            false => format!(
                "{why}tracing by translation: counts are exact, but hot code runs 1.1 to 3 times slower, and start-up far slower"
            ),
        };
        let open_ended = self.command.is_empty() && self.duration.is_none();
        match (self.engine, open_ended) {
            (Engine::Auto, true) => Some(format!("{engine}; press Ctrl-C to stop")),
            (Engine::Auto, false) => Some(engine),
            (Engine::Software, _) => open_ended.then(|| "tracing; press Ctrl-C to stop".into()),
        }
    }
}

pub fn run(arguments: &Arguments) -> ExitCode {
    Capture { output: &arguments.output, quiet: arguments.quiet, greeting: arguments.greeting() }
        .run(|file, listener| coreglass_tracer::trace(&arguments.options(), file, listener))
}
