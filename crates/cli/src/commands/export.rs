//! `coreglass export`.

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use coreglass_analysis::{Selection, Timeline};
use coreglass_model::units::counted;
use coreglass_render::{folded, perfetto};

use super::DEFAULT_RECORDING;
use crate::filters::Filters;
use crate::input::Input;
use crate::{destination, terminal, wrong_call};

/// Perfetto's viewer needs about 175 bytes a slice, and a browser tab has about 2 GB.
const COMFORTABLE_SLICES: u64 = 5_000_000;

const EXAMPLES: &str = "\
Examples:
  coreglass export --to perfetto -o trace.pftrace
  coreglass export --to folded | inferno-flamegraph > flame.svg";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// A recording or a perf.data file, gzipped or not; - is standard input
    #[arg(default_value = DEFAULT_RECORDING)]
    file: PathBuf,
    /// The format to write
    #[arg(long, value_enum, value_name = "FORMAT")]
    to: Format,
    /// Where to write [default: standard output]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    filters: Filters,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Format {
    /// A timeline for ui.perfetto.dev, with a track for each thread
    Perfetto,
    /// Stacks with sample counts, for flame graph tools and speedscope
    Folded,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    if arguments.to == Format::Perfetto && arguments.output.is_none() && io::stdout().is_terminal()
    {
        return Err(wrong_call("a Perfetto trace is binary; name a file with -o"));
    }
    let filter = arguments.filters.to_filter()?;
    let mut input = Input::open(&arguments.file, &arguments.filters.elf)?;
    let profile = input.profile(filter)?;
    let selection = Selection::new(&profile).with_context(|| input.cannot_read())?;
    let mut warnings = selection.warnings(true);
    destination::write_to(arguments.output.as_deref(), |out| match arguments.to {
        Format::Folded => Ok(folded::write(&selection.folded(), out)?),
        Format::Perfetto => {
            let mut timeline = Timeline::new(&selection, perfetto::Writer::new(out));
            input.for_each_event(|event| timeline.add(&event))?;
            let slices = timeline.finish()?.finish()?;
            if slices > COMFORTABLE_SLICES {
                let slices = counted(slices, "slice");
                warnings.push(format!("{slices} may be more than the viewer opens; narrow it with --from, --until or --thread"));
            }
            Ok(())
        }
    })?;
    warnings.iter().for_each(|warning| terminal::say(warning));
    Ok(())
}
