//! The arguments that `report` and `export` share.

use std::path::PathBuf;

use clap::Args;
use coreglass_analysis::Filter;
use coreglass_model::units::parse_duration;

use crate::wrong_call;

#[derive(Args)]
#[command(next_help_heading = "Filters")]
pub struct Filters {
    /// Start this long after the recording began, such as 1.5s or 200ms
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    from: Option<u64>,
    /// Stop this long after the recording began
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    until: Option<u64>,
    /// Only this thread, by id or name; repeat it or use commas for several
    #[arg(long, value_name = "THREAD", value_delimiter = ',')]
    thread: Vec<String>,
    /// Only stacks that pass through this function; repeat it for several
    #[arg(long, value_name = "NAME")]
    pub function: Vec<String>,
    /// The event to use, where a perf.data file has several
    #[arg(long, value_name = "NAME")]
    event: Option<String>,
    /// Count an inlined function as part of the function that holds it
    #[arg(long)]
    no_inline: bool,
    /// Take names from this binary or debug file, matched by build id; repeat it for several
    #[arg(long, value_name = "FILE")]
    pub elf: Vec<PathBuf>,
}

impl Filters {
    pub fn to_filter(&self) -> anyhow::Result<Filter> {
        let window_ns = self.from.unwrap_or(0)..self.until.unwrap_or(u64::MAX);
        if window_ns.is_empty() {
            return Err(wrong_call("--until must be later than --from"));
        }
        Ok(Filter {
            window_ns,
            threads: self.thread.clone(),
            functions: self.function.clone(),
            event: self.event.clone(),
            inlined: !self.no_inline,
        })
    }
}
