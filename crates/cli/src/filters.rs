//! The arguments that `report` and `export` share.

use std::path::PathBuf;

use clap::Args;
use coreglass_analysis::Filter;
use coreglass_enclave::edl;
use coreglass_model::units::{parse_duration, parse_size};
use coreglass_query::{EnclaveOptions, GuestOptions, Options};

use crate::wrong_call;

const USUAL_SDK: &str = "/opt/intel/sgxsdk";

#[derive(Args)]
#[command(next_help_heading = "Filters")]
pub struct Filters {
    /// Start this long after the recording began, such as 1.5s or 200ms
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    from: Option<u64>,
    /// Stop this long after the recording began
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    until: Option<u64>,
    /// Only this region, of those that the program marks by Callgrind's client requests: its label or its number
    #[arg(long, value_name = "REGION", conflicts_with_all = ["from", "until"])]
    region: Option<String>,
    /// Only this thread, by id or name; repeat it or use commas for several
    #[arg(long, value_name = "THREAD", value_delimiter = ',')]
    thread: Vec<String>,
    /// Only stacks that pass through this function, or only this ecall or ocall; repeat it for several
    #[arg(long, value_name = "NAME")]
    pub function: Vec<String>,
    /// The event to use, where a perf.data file has several
    #[arg(long, value_name = "NAME")]
    event: Option<String>,
    /// Count an inlined function as part of the function that holds it
    #[arg(long)]
    no_inline: bool,
    /// Keep the Python interpreter's own functions in stacks
    #[arg(long)]
    interpreter: bool,
    /// Take names from this binary or debug file, matched by build id, or from a guest's program; repeat it for several
    #[arg(long, value_name = "FILE")]
    pub elf: Vec<PathBuf>,
    #[command(flatten)]
    pub enclaves: Enclaves,
    #[command(flatten)]
    pub guests: Guests,
}

#[derive(Args)]
#[command(next_help_heading = "Guests")]
pub struct Guests {
    /// Millions of instructions in a second of virtual time [default: that of -icount, or 100]
    #[arg(long, value_name = "N", value_parser = parse_mips)]
    mips: Option<u64>,
    /// How long a task may take to respond, such as control=2ms; repeat it for several
    #[arg(long, value_name = "TASK=TIME", value_parser = parse_named_time)]
    pub deadline: Vec<(String, u64)>,
    /// How many bytes of stack a task may take, such as control=512; repeat it for several
    #[arg(long, value_name = "TASK=BYTES", value_parser = parse_named_size)]
    stack_limit: Vec<(String, u64)>,
    /// The function or handler whose every run releases a task, such as control=timer_handler; repeat it for several
    #[arg(long, value_name = "TASK=FUNCTION", value_parser = parse_release)]
    release: Vec<(String, String)>,
    /// A function that spins while there is nothing to do; repeat it for several
    #[arg(long, value_name = "FUNCTION")]
    idle: Vec<String>,
    /// The handler that ends each sleep, and its period, such as SysTick_Handler=1ms [default: estimated]
    #[arg(long, value_name = "HANDLER=PERIOD", value_parser = parse_named_time)]
    tick: Option<(String, u64)>,
    /// End the profile once more interrupts than this are nested
    #[arg(long, value_name = "N")]
    max_nesting: Option<u32>,
}

/// Gives an instruction's picoseconds.
fn parse_mips(text: &str) -> Result<u64, &'static str> {
    let mips = text.trim().parse().ok().filter(|mips| (0.001..=100_000.0).contains(mips));
    mips.map(|mips: f64| (1e6 / mips).round() as u64).ok_or("write a number from 0.001 to 100000")
}

/// Reads `NAME=VALUE`. `wanted` says what that should be.
fn parse_named<T>(
    text: &str,
    wanted: &str,
    parse: impl Fn(&str) -> Result<T, String>,
) -> Result<(String, T), String> {
    let parts = text
        .rsplit_once('=')
        .filter(|(name, value)| !name.trim().is_empty() && !value.trim().is_empty());
    let (name, value) = parts.ok_or(format!("write a name and {wanted}"))?;
    Ok((name.trim().into(), parse(value.trim())?))
}

fn parse_named_time(text: &str) -> Result<(String, u64), String> {
    parse_named(text, "a time, such as control=2ms", parse_duration)
}

fn parse_named_size(text: &str) -> Result<(String, u64), String> {
    parse_named(text, "a size, such as control=512", parse_size)
}

fn parse_release(text: &str) -> Result<(String, String), String> {
    parse_named(text, "a function, such as control=timer_handler", |name| Ok(name.into()))
}

impl Guests {
    pub fn options(&self) -> GuestOptions {
        let deadlines = self.deadline.clone();
        GuestOptions {
            instruction_ps: self.mips,
            max_nesting: self.max_nesting,
            deadlines,
            stack_limits: self.stack_limit.clone(),
            releases: self.release.clone(),
            idle_functions: self.idle.iter().map(|name| name.trim().into()).collect(),
            tick: self.tick.clone(),
            one_track: false,
        }
    }
}

#[derive(Args)]
#[command(next_help_heading = "Enclaves")]
pub struct Enclaves {
    /// An enclave's EDL file, for names and for advice on its interface; repeat it for several
    #[arg(long, value_name = "FILE")]
    pub edl: Vec<PathBuf>,
    /// Where else imports are; $SGX_SDK/include and /opt/intel/sgxsdk/include come last
    #[arg(short = 'I', long, value_name = "FOLDER", value_delimiter = ':', requires = "edl")]
    search_path: Vec<PathBuf>,
    /// A macro for the EDL's preprocessor lines
    #[arg(short = 'D', long, value_name = "NAME[=VALUE]", requires = "edl")]
    define: Vec<String>,
    /// Leave out calls that were made less often [default: none, and 30 for advice]
    #[arg(long, value_name = "N")]
    min_calls: Option<u64>,
    /// The same for ecalls alone
    #[arg(long, value_name = "N")]
    min_ecalls: Option<u64>,
    /// The same for ocalls alone
    #[arg(long, value_name = "N")]
    min_ocalls: Option<u64>,
    /// The EPC to set the working set against, such as 93M [default: the recording machine's]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    epc: Option<u64>,
    /// What a crossing and its return cost, for advice [default: 4us, or a faster ecall on hardware]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    crossing_cost: Option<u64>,
}

impl Enclaves {
    fn options(&self) -> anyhow::Result<EnclaveOptions> {
        let sdks =
            std::env::var_os("SGX_SDK").map(PathBuf::from).into_iter().chain([USUAL_SDK.into()]);
        let search_paths =
            self.search_path.iter().cloned().chain(sdks.map(|sdk| sdk.join("include")));
        let setup =
            edl::Setup { search_paths: search_paths.collect(), defines: self.define.clone() };
        Ok(EnclaveOptions {
            interfaces: self
                .edl
                .iter()
                .map(|path| edl::read(path, &setup))
                .collect::<Result<_, _>>()?,
            min_ecalls: self.min_ecalls.or(self.min_calls),
            min_ocalls: self.min_ocalls.or(self.min_calls),
            epc_bytes: self.epc,
            crossing_ns: self.crossing_cost,
        })
    }
}

impl Filters {
    pub fn options(&self) -> anyhow::Result<Options> {
        let window_ns = self.from.unwrap_or(0)..self.until.unwrap_or(u64::MAX);
        if window_ns.is_empty() {
            return Err(wrong_call("--until must be later than --from"));
        }
        let filter = Filter {
            window_ns,
            threads: self.thread.clone(),
            functions: self.function.clone(),
            event: self.event.clone(),
            inlined: !self.no_inline,
            interpreter: self.interpreter,
            region: self.region.clone(),
            ..Filter::default()
        };
        Ok(Options { filter, enclaves: self.enclaves.options()?, guest: self.guests.options() })
    }
}
