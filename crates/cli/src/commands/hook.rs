//! `coreglass hook`.

use std::io::{self, IsTerminal};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use coreglass_linux::files::open_input;
use coreglass_recorder::preload::cached_library;

use crate::destination::{self, Content};
use crate::wrong_call;

const EXAMPLES: &str = "\
Examples:
  LD_PRELOAD=$(coreglass hook) ./app     writes out-PID.enclave, which report reads
  coreglass hook -o hook.so              a copy for a container or another machine";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Write the library here instead
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let library = coreglass_enclave::library().context("there is no enclave hook")?;
    match arguments.output.as_deref() {
        Some(path) if path == "-" && io::stdout().is_terminal() => {
            Err(wrong_call("the hook is binary; name a file"))
        }
        Some(path) if path == "-" => destination::write_to(None, |out| Ok(out.write_all(library)?)),
        Some(path) => {
            // The hook is read from our own program, which must not be replaced by it.
            let _ = std::env::current_exe().and_then(|program| open_input(&program));
            destination::write_file(path, Content::Public, |out| Ok(out.write_all(library)?))
        }
        None => {
            let path = cached_library(coreglass_enclave::NAME, library)
                .context("no folder for caches can hold the hook; name a file with -o")?;
            destination::write_to(None, |out| {
                Ok(out.write_all(&[path.as_os_str().as_bytes(), b"\n"].concat())?)
            })
        }
    }
}
