//! `coreglass trace`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::builder::{NonEmptyStringValueParser, PathBufValueParser, TypedValueParser};
use clap::{ArgGroup, Args, ValueEnum};
use coreglass_control::intel_pt::{self, Request, Unit};
use coreglass_linux::procfs::Procfs;
use coreglass_linux::sysfs::Sysfs;
use coreglass_model::units::{parse_duration, parse_size};
use coreglass_recorder::{Error, Obstacle, Plan, Target};
use coreglass_tracer::{Collection, Geometry, Level, Limits, Mode, Options, Setup, Trigger};

use super::DEFAULT_RECORDING;
use super::capture::{Capture, not_a_dash};

const LEAST_RING: u64 = 1 << 20;
const DEFAULT_RING: u64 = 4 << 20;

const EXAMPLES: &str = "\
Examples:
  coreglass trace -- gzip -k big.tar
  coreglass trace --counts -- python3 job.py
  coreglass trace --counts --repeatable --within parse -- ./bench
  coreglass trace --memory --cache 32K:8,1M:16 -- ./solver
  coreglass trace -p 4242 --duration 100ms --timed
  coreglass trace -p 4242 --trigger handle_request --slower-than 20ms
  coreglass trace -p 4242 --trigger handle_request --count 5 --duration 30s

It exits with the command's status (128 + signal), or with 125 if coreglass itself fails or
refuses the target, 126 if the command cannot be run, 127 if it is not found, and 2 for a wrong call.";

#[derive(Args)]
#[command(group = ArgGroup::new("target").required(true), after_help = EXAMPLES)]
#[command(group = ArgGroup::new("counting").multiple(true))]
#[command(override_usage = "coreglass trace [OPTIONS] (-- COMMAND... | -p PID)")]
pub struct Arguments {
    /// The command to run and trace, with all that it starts
    #[arg(group = "target", trailing_var_arg = true)]
    command: Vec<OsString>,
    /// Trace running processes, with their threads and children, until they end or Ctrl-C
    #[arg(short, long, group = "target", value_delimiter = ',', value_parser = clap::value_parser!(u32).range(1..))]
    pid: Vec<u32>,
    /// Where to write; an earlier recording is kept as FILE.old
    #[arg(short, long, value_name = "FILE", default_value = DEFAULT_RECORDING, value_parser = PathBufValueParser::new().try_map(not_a_dash))]
    output: PathBuf,
    /// Keep only how often each instruction ran: fastest and smallest, but with no stacks
    #[arg(long, group = "counting", conflicts_with_all = ["timed", "trigger", "ring"])]
    counts: bool,
    /// Count as --counts does, and simulate caches and a branch predictor
    #[arg(long, group = "counting", conflicts_with_all = ["timed", "trigger", "ring"])]
    memory: bool,
    /// Also add up what each call costs, for `export --to callgrind`
    #[arg(long, requires = "memory")]
    calls: bool,
    /// The caches to simulate, nearest first, such as 32K:8,1M:16,i1=32K:8,line=64 [default: this machine's]
    #[arg(long, value_name = "SIZE:WAYS,...", requires = "memory")]
    cache: Option<Geometry>,
    /// With --counts or --memory, count only within this function and all that it calls; * and ? match, and it may be repeated
    #[arg(long, value_name = "FUNCTION", requires = "counting", value_parser = NonEmptyStringValueParser::new())]
    within: Vec<String>,
    /// Make counts repeat: no random addresses, the same random bytes in every run, and a fixed CPU and caches
    #[arg(long, conflicts_with_all = ["pid", "delay"])]
    repeatable: bool,
    /// The CPU that the command is told of [default: host, or with --repeatable x86-64-v3]
    #[arg(long, value_enum, conflicts_with_all = ["pid", "delay"])]
    cpu: Option<Cpu>,
    /// Take the time at every call and return, which costs some tens of nanoseconds each
    #[arg(long)]
    timed: bool,
    /// Keep only the last stretch, and stop when any thread reaches this function
    #[arg(long, value_name = "FUNCTION", value_parser = NonEmptyStringValueParser::new())]
    trigger: Option<String>,
    /// Stop only when a call of the --trigger function returns after at least this long
    #[arg(long, value_name = "TIME", requires = "trigger", value_parser = parse_duration)]
    slower_than: Option<u64>,
    /// Go on tracing, and keep this many of the slowest calls of the --trigger function
    #[arg(long, value_name = "N", requires = "trigger", value_parser = clap::value_parser!(u16).range(1..=1000))]
    count: Option<u16>,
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
    /// Whether each CPU or each thread has a buffer [default: cpu]
    #[arg(long, help_heading = "Intel PT", value_enum, value_name = "OWNER")]
    buffers: Option<BufferOwner>,
    /// The size of each, rounded up to a power of two [default: 4M]
    #[arg(long, help_heading = "Intel PT", value_name = "SIZE", value_parser = parse_size, conflicts_with_all = ["ring", "trigger"])]
    buffer_size: Option<u64>,
    /// Trace only this code, by the CPU's address filters; may be repeated
    #[arg(long, help_heading = "Intel PT", value_name = "[FUNCTION][@FILE]", value_parser = NonEmptyStringValueParser::new())]
    only: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Engine {
    /// Intel PT if it passes a trial and can do what is asked, and otherwise software
    Auto,
    /// Intel PT
    Pt,
    /// Binary translation, on any x86-64 machine
    Software,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Cpu {
    /// With SSE4.2
    #[value(name = "x86-64-v2")]
    V2,
    /// With AVX2
    #[value(name = "x86-64-v3")]
    V3,
    /// With AVX-512
    #[value(name = "x86-64-v4")]
    V4,
    /// This machine's own
    Host,
}

impl Cpu {
    pub fn level(self) -> Option<Level> {
        [Level::V2, Level::V3, Level::V4].get(self as usize).copied()
    }
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum BufferOwner {
    /// New threads are traced from their first instruction
    Cpu,
    /// A busy thread cannot push out the packets of another
    Thread,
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
            slower_than_ns: self.slower_than.or(self.count.map(|_| 0)),
            count: self.count.map(usize::from),
        };
        Options {
            plan: Plan {
                delay_ns: self.delay.unwrap_or(0),
                duration_ns: self.duration,
                target: match self.pid[..] {
                    [] => Target::Command(self.command.clone()),
                    _ => Target::Processes(self.pid.clone()),
                },
            },
            mode: match (self.counts, self.timed) {
                _ if self.memory => Mode::Memory(self.geometry()),
                (true, _) => Mode::Counts,
                (false, true) => Mode::TimedFlow,
                (false, false) => Mode::Flow,
            },
            setup: Setup {
                trigger: self.trigger.as_ref().map(trigger),
                is_repeatable: self.repeatable,
                cpu: self.level(),
                simulates_calls: self.calls,
                collection: Collection {
                    functions: self.within.clone(),
                    starts_off: !self.within.is_empty(),
                    ..Collection::default()
                },
                ..Setup::default()
            },
            limits: Limits {
                file_size: self.max_size,
                ring_size: self.ring.or(self.trigger.as_ref().map(|_| DEFAULT_RING)),
            },
        }
    }

    fn level(&self) -> Option<Level> {
        self.cpu.or(self.repeatable.then_some(Cpu::V3))?.level()
    }

    fn geometry(&self) -> Geometry {
        let own = || match self.level() {
            Some(_) => Level::CACHES.parse().ok(),
            None => Geometry::of_machine(&Sysfs::default()),
        };
        self.cache.or_else(own).unwrap_or_else(Geometry::usual)
    }

    /// Intel PT's unit, or why the translator is used; `None` if that was asked for.
    fn unit(&self) -> Result<Unit, Option<Obstacle>> {
        let translators = [
            (self.counts, "--counts"),
            (self.memory, "--memory"),
            (self.repeatable, "--repeatable"),
            (self.cpu.is_some(), "--cpu"),
            (self.slower_than.is_some(), "--slower-than"),
            (self.count.is_some(), "--count"),
        ];
        match translators.into_iter().find(|translator| translator.0) {
            _ if self.engine == Engine::Software => Err(None),
            Some((_, flag)) => Err(Some(Obstacle::new(
                format!("Intel PT cannot do {flag}"),
                "use --engine software",
            ))),
            None => Unit::usable(&Sysfs::default(), &Procfs::default()).map_err(Some),
        }
    }

    fn greeting(&self, unit: &Result<Unit, Option<Obstacle>>) -> Option<String> {
        let engine = match unit {
            Ok(_) => Some("tracing by Intel PT".into()),
            Err(None) => None,
            Err(_) if self.memory => Some("tracing by translation: every access is simulated, so the target runs 5 to 25 times slower".into()),
            Err(Some(Obstacle { cause, .. })) => Some(format!(
                "{cause}, so tracing by translation: counts are exact, but hot code runs 1.1 to 3 times slower, and start-up far slower"
            )),
        };
        let open_ended = self.command.is_empty() && self.duration.is_none();
        if open_ended {
            Some(format!("{}; press Ctrl-C to stop", engine.unwrap_or("tracing".into())))
        } else {
            engine
        }
    }
}

pub fn run(arguments: &Arguments) -> ExitCode {
    let Arguments { buffers, buffer_size, only, .. } = arguments;
    let request = Request {
        per_thread: *buffers == Some(BufferOwner::Thread),
        buffer_size: *buffer_size,
        only: only.clone(),
    };
    let needs_pt = arguments.engine == Engine::Pt
        || buffers.is_some()
        || buffer_size.is_some()
        || !only.is_empty();
    let options = arguments.options();
    let unit = arguments.unit().and_then(|unit| match needs_pt {
        true => Ok(unit),
        false => Ok(unit.prove(Some(intel_pt::buffer_size(&options, &request))).map(|()| unit)?),
    });
    let capture = Capture {
        output: &arguments.output,
        quiet: arguments.quiet,
        greeting: arguments.greeting(&unit),
        options: Default::default(),
    };
    capture.run(|file, listener| match unit {
        Ok(unit) => intel_pt::trace(unit, &options, &request, file, listener),
        Err(why) if needs_pt => {
            let obstacle = why.unwrap_or_else(|| {
                Obstacle::new(
                    "--only and the options for buffers need it",
                    "leave out --engine software",
                )
            });
            Err(Error::Blocked { action: "use Intel PT".into(), obstacle })
        }
        Err(_) => coreglass_tracer::trace(&options, file, listener),
    })
}
