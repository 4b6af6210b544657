//! `coreglass report`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use coreglass_query::Input;

use super::DEFAULT_RECORDING;
use crate::filters::Filters;
use crate::output::Output;
use crate::sources::SourceOptions;
use crate::views::Views;

const EXAMPLES: &str = "\
Examples:
  coreglass report --open
  coreglass report -o report.html
  coreglass report --view functions --by line
  coreglass report --view mix --by mnemonic --function deflate
  coreglass report --view tree --by callers
  coreglass report --view annotate --function deflate
  coreglass report --view callers --function malloc
  coreglass report --view memory --by line
  coreglass report --view advice --edl Enclave.edl
  coreglass report trace.bin.gz --elf app.elf --view tasks --deadline control=2ms
  coreglass report perf.data --view functions --format csv";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// A recording, a perf.data file, an emulator's trace or an sgx-perf database, gzipped or not; - is standard input
    #[arg(default_value = DEFAULT_RECORDING)]
    file: PathBuf,
    #[command(flatten)]
    views: Views,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    sources: SourceOptions,
    #[command(flatten)]
    filters: Filters,
}

pub fn run(Arguments { file, views, output, sources, filters }: &Arguments) -> Result<()> {
    let (question, options, is_page) =
        (views.chosen(filters)?, filters.options()?, output.is_page()?);
    let mut input = Input::open(file, &filters.elf)?;
    if is_page && question.is_summary() {
        return output.write_page(&input.page(options, &sources.search())?);
    }
    output.write(input.report(options, question, &sources.search())?, question.is_summary())
}
