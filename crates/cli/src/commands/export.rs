//! `coreglass export`.

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::{Args, ValueEnum};
use coreglass_analysis::{Clock, Filter, SliceLimits};
use coreglass_model::caveat::Caveat;
use coreglass_model::flow::Moment;
use coreglass_model::units::parse_duration;
use coreglass_perf::file::is_perf_data;
use coreglass_query::export::{
    self, Destination, EnclaveFormat, HeapFigure, Optimiser, StackFormat,
};
use coreglass_query::{Input, Options};

use super::DEFAULT_RECORDING;
use crate::destination::{self, Content};
use crate::filters::Filters;
use crate::{terminal, wrong_call};

const EXAMPLES: &str = "\
Examples:
  coreglass export --to perfetto -o trace.pftrace
  coreglass export --to perfetto --clock instructions --from 1.2s --until 1.3s -o part.pftrace
  coreglass export --to firefox -o profile.json
  coreglass export --to pprof -o cpu.pb.gz
  coreglass export --to pprof --heap=live -o heap.pb.gz
  coreglass export --to callgrind -o callgrind.out
  coreglass export --to lcov -o coverage.info
  coreglass export --to llvm-profile -o app.prof
  coreglass export --to parquet -o fleet/$(hostname)
  coreglass export --to lldb -o bundle
  coreglass export --to dot | dot -Tsvg > calls.svg
  coreglass export --to folded | inferno-flamegraph > flame.svg";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// A recording, a perf.data file, an emulator's trace or an sgx-perf database, gzipped or not; - is standard input
    #[arg(default_value = DEFAULT_RECORDING)]
    file: PathBuf,
    /// The format to write
    #[arg(long, value_enum, value_name = "FORMAT")]
    to: Format,
    /// Where to write [default: standard output]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// For parquet: the host to name, in place of the recording's
    #[arg(long, value_name = "NAME")]
    host: Option<String>,
    /// For folded and pprof: the time that threads were blocked or preempted, in place of CPU time
    #[arg(long)]
    off_cpu: bool,
    /// For folded and pprof: the heap of record --heap, in place of CPU time [default: peak]
    #[arg(long, value_enum, value_name = "FIGURE", num_args = 0..=1, require_equals = true, default_missing_value = "peak", conflicts_with = "off_cpu")]
    heap: Option<Heap>,
    /// For lcov, bolt and llvm-profile: the program or library, by name or path; repeat it for several [default: all but the system's]
    #[arg(long, value_name = "NAME")]
    module: Vec<String>,
    #[command(flatten)]
    slices: Slices,
    #[command(flatten)]
    filters: Filters,
}

#[derive(Args)]
#[command(next_help_heading = "The timeline of a trace, or of enclave calls")]
struct Slices {
    /// What the horizontal axis is
    #[arg(long, value_enum, default_value_t = ClockName::Wall)]
    clock: ClockName,
    /// Leave out calls that are shorter than this, such as 10us
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    min_duration: Option<u64>,
    /// Leave out calls of fewer instructions than this
    #[arg(long, value_name = "N")]
    min_instructions: Option<u64>,
    /// Leave out the shortest calls until there are no more than this
    #[arg(long, value_name = "N", default_value_t = 2_000_000, value_parser = clap::value_parser!(u64).range(1..))]
    max_slices: u64,
    /// What a guest's calls have a track for
    #[arg(long, value_enum, default_value_t = Tracks::Context)]
    tracks: Tracks,
}

#[derive(Clone, Copy, ValueEnum)]
enum Heap {
    /// The bytes held at the peak
    Peak,
    /// The bytes that were never freed
    Live,
    /// All bytes allocated
    Allocated,
    /// The number of blocks allocated
    Allocations,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Tracks {
    /// Each task and interrupt, beside one that says which of them ran
    Context,
    /// All of them together, on one track for each CPU
    One,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum ClockName {
    /// The time under tracing, which is not native time
    Wall,
    /// Each thread's own instructions, one to a nanosecond
    Instructions,
}

impl Slices {
    fn limits(&self) -> SliceLimits {
        SliceLimits {
            clock: match self.clock {
                ClockName::Wall => Clock::Wall,
                ClockName::Instructions => Clock::Instructions,
            },
            floor: Moment {
                instructions: self.min_instructions.unwrap_or(0),
                time_ns: self.min_duration.unwrap_or(0),
            },
            most: self.max_slices,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Format {
    /// A timeline for ui.perfetto.dev, with a track for each thread
    Perfetto,
    /// Samples or a trace's stacks over time, for profiler.firefox.com
    Firefox,
    /// Stacks with counts of samples or instructions, for flame graph tools and speedscope
    Folded,
    /// Stacks for go tool pprof
    Pprof,
    /// Lines and calls with their costs, for KCachegrind, callgrind_annotate and gprof2dot
    Callgrind,
    /// A trace's coverage of lines, functions and branches, for genhtml
    Lcov,
    /// A trace's branches, for llvm-bolt --pa
    Bolt,
    /// A trace as a sample profile, for Clang's and rustc's profile-sample-use
    LlvmProfile,
    /// Tables for DuckDB or Spark, in the folder that -o names
    Parquet,
    /// A trace as a perf.data file with Intel PT, for perf script
    Perf,
    /// A trace as a bundle for LLDB's trace load, in the folder that -o names
    Lldb,
    /// Enclave calls as a graph for Graphviz
    Dot,
    /// Histograms and scatter data of enclave calls, in the folder that -o names
    Plots,
    /// The --edl file, narrowed to what the run used
    Edl,
    /// Enclave calls as sgx-perf's SQLite database
    SgxPerf,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let is_binary = matches!(arguments.to, Format::Perfetto | Format::Pprof);
    if is_binary && arguments.output.is_none() && io::stdout().is_terminal() {
        return Err(wrong_call("that format is binary; name a file with -o"));
    } else if arguments.host.is_some() && arguments.to != Format::Parquet {
        return Err(wrong_call("--host goes with --to parquet"));
    } else if arguments.off_cpu && !matches!(arguments.to, Format::Folded | Format::Pprof) {
        return Err(wrong_call("--off-cpu goes with --to folded or pprof"));
    } else if arguments.heap.is_some() && !matches!(arguments.to, Format::Folded | Format::Pprof) {
        return Err(wrong_call("--heap goes with --to folded or pprof"));
    } else if !arguments.module.is_empty()
        && !matches!(arguments.to, Format::Lcov | Format::Bolt | Format::LlvmProfile)
    {
        return Err(wrong_call("--module goes with --to lcov, bolt or llvm-profile"));
    }
    if arguments.slices.limits().are_shaped() && arguments.to != Format::Perfetto {
        return Err(wrong_call(
            "--clock, --min-duration and --min-instructions go with --to perfetto",
        ));
    }
    let mut options = arguments.filters.options()?;
    if arguments.to != Format::Perfetto
        && (arguments.slices.tracks == Tracks::One || !options.guest.deadlines.is_empty())
    {
        return Err(wrong_call(
            "--tracks and --deadline go with --to perfetto; report checks deadlines",
        ));
    }
    if !options.guest.stack_limits.is_empty() {
        return Err(wrong_call("export does not check --stack-limit; give that to report"));
    }
    options.guest.one_track = arguments.slices.tracks == Tracks::One;
    arguments.check_needs(&options)?;
    let input = &mut Input::open(&arguments.file, &arguments.filters.elf)?;
    let caveats = match arguments.to {
        Format::Dot => export::enclave(input, options, EnclaveFormat::Dot, arguments),
        Format::Plots => export::enclave(input, options, EnclaveFormat::Plots, arguments),
        Format::Edl => export::enclave(input, options, EnclaveFormat::Edl, arguments),
        Format::SgxPerf => export::enclave(input, options, EnclaveFormat::SgxPerf, arguments),
        Format::Parquet => export::parquet(input, options, arguments.host.as_deref(), arguments),
        Format::Perf | Format::Lldb => export_packets(input, options, arguments),
        Format::Callgrind => export::callgrind::export(input, options, arguments),
        Format::Lcov => export::coverage(input, options, &arguments.module, arguments),
        Format::Bolt => {
            export::for_optimiser(input, options, (Optimiser::Bolt, &arguments.module), arguments)
        }
        Format::LlvmProfile => {
            export::for_optimiser(input, options, (Optimiser::Llvm, &arguments.module), arguments)
        }
        Format::Firefox => export::firefox(input, options, arguments),
        Format::Folded => export_stacks(input, options, StackFormat::Folded, arguments),
        Format::Pprof => export_stacks(input, options, StackFormat::Pprof, arguments),
        Format::Perfetto => export::timeline(input, options, arguments.slices.limits(), arguments),
    };
    terminal::say_caveats(&caveats?);
    Ok(())
}

impl Arguments {
    /// What `-o` names, for a format that cannot go to standard output.
    fn named_output(&self) -> Result<&Path> {
        self.output.as_deref().filter(|&path| path != "-").ok_or_else(|| {
            wrong_call(match self.to {
                Format::Parquet => "--to parquet needs -o FOLDER",
                Format::Perf | Format::Lldb => "--to perf and --to lldb need -o",
                _ => "--to plots and --to sgx-perf need -o",
            })
        })
    }

    /// Refuses a wrong call before any work is done.
    fn check_needs(&self, Options { filter, enclaves, .. }: &Options) -> Result<()> {
        let is_whole = filter.window_ns == Filter::default().window_ns
            && filter.functions.is_empty()
            && filter.region.is_none()
            && enclaves.min_ecalls.or(enclaves.min_ocalls).is_none();
        Err(wrong_call(match self.to {
            Format::Edl if self.filters.enclaves.edl.len() != 1 => "--to edl needs one --edl FILE",
            Format::SgxPerf if !is_whole => {
                "--to sgx-perf writes every call, and heeds no filter but --thread"
            }
            Format::Lcov if !is_whole => "--to lcov heeds no filter but --thread",
            Format::Bolt | Format::LlvmProfile if !filter.functions.is_empty() => {
                "--to bolt and --to llvm-profile cannot heed --function"
            }
            Format::Perf | Format::Lldb if !filter.functions.is_empty() => {
                "--to perf and --to lldb cannot heed --function"
            }
            Format::Plots | Format::SgxPerf | Format::Parquet | Format::Perf | Format::Lldb => {
                return self.named_output().map(drop);
            }
            _ => return Ok(()),
        }))
    }
}

impl Destination for Arguments {
    fn stream(&self, write: &mut dyn FnMut(&mut dyn Write) -> Result<()>) -> Result<()> {
        if self.to == Format::SgxPerf {
            let content = Content::Converted(|start| start == coreglass_enclave::sgx_perf::MAGIC);
            return destination::write_file(self.named_output()?, content, write);
        }
        destination::write_to(self.output.as_deref(), write)
    }

    fn folder(&self, write: &mut dyn FnMut(&Path) -> io::Result<()>) -> Result<()> {
        destination::write_folder(self.named_output()?, write)
    }
}

fn export_stacks(
    input: &mut Input,
    options: Options,
    format: StackFormat,
    arguments: &Arguments,
) -> Result<Vec<Caveat>> {
    let figure = match arguments.heap {
        None if arguments.off_cpu => return export::waits(input, options, format, arguments),
        None => return export::stacks(input, options, format, arguments),
        Some(Heap::Peak) => HeapFigure::Peak,
        Some(Heap::Live) => HeapFigure::Live,
        Some(Heap::Allocated) => HeapFigure::Allocated,
        Some(Heap::Allocations) => HeapFigure::Allocations,
    };
    export::heap(input, options, (format, figure), arguments)
}

fn export_packets(
    input: &mut Input,
    options: Options,
    arguments: &Arguments,
) -> Result<Vec<Caveat>> {
    let (path, trace) = (arguments.named_output()?, export::packets(input, options)?);
    if arguments.to == Format::Lldb {
        destination::write_folder(path, |folder| export::write_bundle(&trace, folder))?;
    } else {
        let folder = std::path::absolute(path.with_added_extension("files"))?;
        let store = |place: &Path, bytes: &[u8]| {
            let write = |out: &mut dyn Write| Ok(out.write_all(bytes)?);
            destination::write_file(place, Content::SideFile, write).map_err(io::Error::other)
        };
        destination::write_file(path, Content::Converted(is_perf_data), |out| {
            Ok(export::write_perf_data(&trace, &folder, &store, out)?)
        })?;
    }
    Ok(trace.caveats)
}
