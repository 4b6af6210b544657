//! `coreglass record`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::builder::{PathBufValueParser, TypedValueParser};
use clap::{ArgGroup, Args, ValueEnum};
use coreglass_model::units::{MILLISECOND, parse_duration};
use coreglass_recorder::Target;
use coreglass_sampler::{Allocations, Enclaves, Exits, Memory, Method, Options};

use super::DEFAULT_RECORDING;
use super::capture::{Capture, not_a_dash};

const DEFAULT_INTERVAL_NS: u64 = 500 * MILLISECOND;
const SHORTEST_INTERVAL_NS: u64 = 10 * MILLISECOND;

const EXAMPLES: &str = "\
Examples:
  coreglass record -- make -j8
  coreglass record -p 4242 --duration 10s
  coreglass record --heap -- ./server
  coreglass record --memory -- ./server
  coreglass record --working-set -p 4242
  coreglass record --enclave -- ./app
  sudo coreglass record --all --duration 5s

It exits with the command's status (128 + signal), or with 125 if coreglass itself fails, 126 if
the command cannot be run and 127 if it is not found.";

#[derive(Args)]
#[command(group = ArgGroup::new("target").required(true), after_help = EXAMPLES)]
#[command(group = ArgGroup::new("data").multiple(true))]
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
    /// Where to write; an earlier recording is kept as FILE.old
    #[arg(short, long, value_name = "FILE", default_value = DEFAULT_RECORDING, value_parser = PathBufValueParser::new().try_map(not_a_dash))]
    output: PathBuf,
    /// Samples a second for each running thread [default: 997, 211 while Python runs, 241 through ptrace]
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
    /// Start Node as it is, without the options that make it name its code
    #[arg(long)]
    no_runtime_options: bool,
    /// Accepted from habit: stacks are always recorded
    #[arg(short = 'g', hide = true)]
    _stacks: bool,
    /// Print no summary
    #[arg(short, long)]
    quiet: bool,
    /// Record which data is loaded and stored, for the memory and sharing views
    #[arg(long, help_heading = "Memory", group = "data")]
    memory: bool,
    /// Where hardware samples loads, take only those this slow [default: 30 on Intel, else all]
    #[arg(long, help_heading = "Memory", value_name = "CYCLES", requires = "memory")]
    min_latency: Option<u32>,
    /// Record which stacks of a command allocate and keep memory, for the heap view
    #[arg(long, help_heading = "Memory", group = "data", conflicts_with_all = ["pid", "cgroup", "all"])]
    heap: bool,
    /// Which of a command's heap blocks to follow [default: sampled]
    #[arg(long, help_heading = "Memory", value_enum, value_name = "WHICH", requires = "data")]
    allocations: Option<Blocks>,
    /// Count the pages that are touched; SIGUSR1 to coreglass prints the count and resets it
    #[arg(long, help_heading = "Memory", group = "data", conflicts_with = "all")]
    working_set: bool,
    /// How often to count them [default: 500ms]
    #[arg(long, help_heading = "Memory", value_name = "TIME", requires = "working_set", value_parser = parse_interval)]
    interval: Option<u64>,
    /// Log every ecall and ocall of a command's SGX enclaves; --working-set is then theirs
    #[arg(long, help_heading = "Enclaves", conflicts_with_all = ["pid", "cgroup", "all", "interval"])]
    enclave: bool,
    /// On SGX hardware, also measure asynchronous exits
    #[arg(long, help_heading = "Enclaves", value_enum, value_name = "HOW", requires = "enclave")]
    aex: Option<Aex>,
    /// On SGX hardware, also follow pages out of and into the EPC; needs root
    #[arg(long, help_heading = "Enclaves", requires = "enclave")]
    paging: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Aex {
    /// A count for each ecall
    Count,
    /// The time of each, for the timeline
    Trace,
}

#[derive(Clone, Copy, ValueEnum)]
enum Blocks {
    /// All, but they are sampled while the command allocates very often
    Sampled,
    /// All, whatever that costs
    All,
    /// None, so that nothing is loaded into the command
    None,
}

fn parse_interval(text: &str) -> Result<u64, String> {
    let interval_ns = parse_duration(text)?;
    if interval_ns < SHORTEST_INTERVAL_NS {
        Err("counting takes time too, so an interval is at least 10ms".into())
    } else {
        Ok(interval_ns)
    }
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
        let allocations = match self.allocations {
            None | Some(Blocks::Sampled) => Allocations::Sampled,
            Some(Blocks::All) => Allocations::All,
            Some(Blocks::None) => Allocations::None,
        };
        Options {
            target,
            method,
            rate_hz: self.frequency,
            delay_ns: self.delay.unwrap_or(0),
            duration_ns: self.duration,
            off_cpu: !self.no_off_cpu,
            asks_runtimes: !self.no_runtime_options,
            memory: self.memory.then_some(Memory { min_latency: self.min_latency }),
            heap: self.heap,
            allocations,
            working_set_interval_ns: (self.working_set && !self.enclave)
                .then(|| self.interval.unwrap_or(DEFAULT_INTERVAL_NS)),
            enclaves: self.enclave.then_some(Enclaves {
                exits: self.aex.map(|how| match how {
                    Aex::Count => Exits::Count,
                    Aex::Trace => Exits::Trace,
                }),
                paging: self.paging,
                working_set: self.working_set,
            }),
        }
    }
}

pub fn run(arguments: &Arguments) -> ExitCode {
    let open_ended = arguments.command.is_empty() && arguments.duration.is_none();
    let greeting = open_ended.then(|| "recording; press Ctrl-C to stop".into());
    Capture {
        output: &arguments.output,
        quiet: arguments.quiet,
        greeting,
        options: Default::default(),
    }
    .run(|file, listener| coreglass_sampler::record(&arguments.options(), file, listener))
}
