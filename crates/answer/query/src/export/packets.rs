//! A trace's packets, for perf and for LLDB.

use std::io::{self, Write};
use std::path::Path;

use anyhow::Result;
use coreglass_model::caveat::Kind;
use coreglass_model::event::Kept;
use coreglass_perf::export::{Copies, Exported, Gatherer, Loaded, perf_data};

use crate::{Input, Keeps, Options};

/// The threads and the time that the filter wants of a trace.
pub fn packets(input: &mut Input, options: Options) -> Result<Exported> {
    input.select(options, Keeps::LEAST, |_, selection, input| {
        let (profile, caveats, path) = (selection.profile, selection.caveats(false), input.path.display().to_string());
        let refusal = |kind: Kind, message: String| match caveats.iter().find(|caveat| caveat.kind() == kind) {
            Some(caveat) => anyhow::Error::new(caveat.clone()).context(message),
            None => anyhow::Error::msg(message),
        };
        if profile.is_emulated() || profile.tracing().is_none_or(|tracing| tracing.kept() == Kept::Counts) {
            let message = format!(
                "{path} has no Intel PT packets that can be used; use coreglass trace, without --counts or --memory"
            );
            return Err(refusal(Kind::CodeMissing, message));
        }
        let mut gatherer = Gatherer::default();
        input.for_each_event(|event| {
            gatherer.add(event, &profile.filter.window_ns);
            Ok(())
        })?;
        let mut trace = gatherer.finish(|thread| selection.has_thread(thread.id));
        if trace.processes.is_empty() {
            let message = format!("no thread of {path} has packets that the filters let through");
            return Err(refusal(Kind::NoSuchThread, message));
        }
        trace.caveats.extend(caveats);
        Ok(trace)
    })
}

/// Fills a folder with a bundle for LLDB's `trace load`.
pub fn write_bundle(trace: &Exported, folder: &Path) -> io::Result<()> {
    coreglass_remote::bundle::export(trace, folder)
}

/// Writes a perf.data file. perf reads code from files by their paths, so code that no file holds as
/// it ran is given to `store`, for files under `folder`.
pub fn write_perf_data(
    trace: &Exported,
    folder: &Path,
    store: &dyn Fn(&Path, &[u8]) -> io::Result<()>,
    out: &mut dyn Write,
) -> io::Result<()> {
    let mut copies = Copies::default();
    let place = |file: &Loaded| match file.is_original {
        true => Ok(file.path.clone().into()),
        false => Ok(folder.join(
            copies.place(file, |place: &Path, bytes: &[u8]| store(&folder.join(place), bytes))?,
        )),
    };
    perf_data::write(trace, place, out)
}
