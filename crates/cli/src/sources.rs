//! The arguments that say where source code is.

use std::path::PathBuf;

use clap::Args;
use coreglass_query::SourceSearch;

#[derive(Args)]
#[command(next_help_heading = "Source code, in a page or --view annotate")]
pub struct SourceOptions {
    /// Look here first, by the longest end of each file's path; repeat it for several
    #[arg(long, value_name = "FOLDER")]
    source: Vec<PathBuf>,
    /// Leave source code out
    #[arg(long, conflicts_with = "source")]
    no_source: bool,
}

impl SourceOptions {
    pub fn search(&self) -> SourceSearch {
        SourceSearch { folders: self.source.clone(), is_off: self.no_source }
    }
}
