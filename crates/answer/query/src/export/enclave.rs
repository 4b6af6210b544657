//! The formats that hold enclave calls alone.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result};
use coreglass_analysis::Selection;
use coreglass_enclave::sgx_perf::Exporter;
use coreglass_enclave_analysis::Plot;
use coreglass_model::caveat::Caveat;
use coreglass_model::crossing::FIRST_THREAD;
use coreglass_model::interface::Definitions;
use coreglass_model::text::printable;
use coreglass_render::dot;

use super::Destination;
use crate::input::formats::named_temporary_file;
use crate::{Input, Keeps, Options};

/// A format for enclave calls.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum EnclaveFormat {
    /// A graph for Graphviz.
    Dot,
    /// A folder of histograms and scatter data.
    Plots,
    /// The interface, narrowed to what the run used.
    Edl,
    /// sgx-perf's SQLite database.
    SgxPerf,
}

/// Enclave calls.
pub fn enclave(
    input: &mut Input,
    options: Options,
    format: EnclaveFormat,
    destination: &dyn Destination,
) -> Result<Vec<Caveat>> {
    let keeps = if format == EnclaveFormat::Plots { Keeps::ENCLAVE_POINTS } else { Keeps::LEAST };
    input.select(options, keeps, |loaded, selection, input| {
        let cannot = || format!("cannot export that of {}", input.path.display());
        let crossed = loaded.enclaves.select(selection).with_context(cannot)?;
        match format {
            EnclaveFormat::Dot => {
                destination.stream(&mut |out| Ok(dot::write(&crossed.graph(), out)?))
            }
            EnclaveFormat::Plots => destination.folder(&mut |folder| {
                crossed.plots().try_for_each(|plot| write_plot(&plot, folder))
            }),
            EnclaveFormat::Edl => {
                let lines = crossed.narrowed_interface().with_context(cannot)?;
                destination.stream(&mut |out| {
                    Ok(lines.iter().try_for_each(|line| writeln!(out, "{}", printable(line)))?)
                })
            }
            EnclaveFormat::SgxPerf => {
                write_database(input, &loaded.enclaves.definitions, selection, destination)
            }
        }?;
        Ok(crossed.caveats())
    })
}

fn write_plot(plot: &Plot, folder: &Path) -> io::Result<()> {
    let mut out = BufWriter::new(File::create_new(folder.join(&plot.name))?);
    plot.points.iter().try_for_each(|(x, y)| writeln!(out, "{x},{y}"))?;
    out.flush()
}

fn write_database(
    input: &mut Input,
    definitions: &Definitions,
    selection: &Selection,
    destination: &dyn Destination,
) -> Result<()> {
    let threads = selection.catalog.threads.range(FIRST_THREAD..).map(|(_, thread)| thread);
    let threads = Vec::from_iter(threads.filter(|thread| selection.has_thread(thread.id)));
    destination.stream(&mut |out| {
        // SQLite needs a file that it can seek in.
        let mut database = named_temporary_file()?;
        let mut exporter = Exporter::new(database.path(), definitions, &threads)?;
        input.for_each_event(|event| exporter.add(&event).map_err(io::Error::other))?;
        exporter.finish()?;
        Ok(io::copy(&mut database, out).map(drop)?)
    })
}
