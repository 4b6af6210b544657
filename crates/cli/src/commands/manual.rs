//! `coreglass completions` and `coreglass manual`, both made from the definitions behind `--help`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, Command};
use clap_complete::Shell;

use crate::destination;

#[derive(Args)]
#[command(
    after_help = "Examples:\n  source <(coreglass completions bash)\n  coreglass completions fish > ~/.config/fish/completions/coreglass.fish"
)]
pub struct Completions {
    /// The shell that is to read them
    shell: Shell,
}

#[derive(Args)]
#[command(after_help = "Examples:\n  coreglass manual ~/.local/share/man/man1")]
pub struct Pages {
    /// Where to put a page for each command
    folder: PathBuf,
}

pub fn completions(arguments: &Completions, mut command: Command) -> Result<()> {
    // Through memory, because the library panics on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(arguments.shell, &mut command, "coreglass", &mut script);
    destination::write_to(None, |out| Ok(out.write_all(&script)?))
}

pub fn pages(Pages { folder }: &Pages, command: Command) -> Result<()> {
    std::fs::create_dir_all(folder)
        .and_then(|()| clap_mangen::generate_to(command, folder))
        .with_context(|| format!("cannot write {}", folder.display()))
}
