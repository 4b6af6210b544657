//! Converts a recording for other tools.
//!
//! Each export is given a [`Destination`], which it opens only once it is known that there is something
//! to write. It gives the caveats.

mod binaries;
pub mod callgrind;
mod coverage;
mod enclave;
mod firefox;
mod llvm;
mod optimisers;
mod packets;
mod parquet;
mod stacks;
mod timeline;

use std::io::{self, Write};
use std::path::Path;

use anyhow::{Result, bail};
use coreglass_analysis::{FlowError, Profile};
use coreglass_model::event::Kept;
pub use coverage::coverage;
pub use enclave::{EnclaveFormat, enclave};
pub use firefox::firefox;
pub use optimisers::{Optimiser, for_optimiser};
pub use packets::{packets, write_bundle, write_perf_data};
pub use parquet::parquet;
pub use stacks::{HeapFigure, StackFormat, heap, stacks, waits};
pub use timeline::{timeline, write_slices};

/// Where an export goes.
pub trait Destination {
    /// Has `write` fill a file or a stream.
    fn stream(&self, write: &mut dyn FnMut(&mut dyn Write) -> Result<()>) -> Result<()>;

    /// Has `write` fill a new folder.
    fn folder(&self, write: &mut dyn FnMut(&Path) -> io::Result<()>) -> Result<()>;
}

fn refuse_counts(path: &Path, profile: &Profile) -> Result<()> {
    if profile.tracing().is_some_and(|tracing| tracing.kept() == Kept::Counts) {
        bail!("cannot export {}: {}", path.display(), FlowError::NeedsFlow("an export"));
    }
    Ok(())
}

/// Not wrapped, so that a closed pipe is still seen to be one.
fn plain(error: FlowError) -> anyhow::Error {
    match error {
        FlowError::Io(error) => error.into(),
        other => other.into(),
    }
}
