//! Timelines, which read the recording a second time, once all names are known.

use anyhow::{Context, Result, bail};
use coreglass_analysis::{Clock, Filter, Selection, SliceLimits, Timeline};
use coreglass_model::caveat::Caveat;
use coreglass_render::perfetto;

use super::{Destination, plain, refuse_counts};
use crate::Input;

/// Perfetto's viewer needs about 175 bytes a slice, and a browser tab has about 2 GB.
const COMFORTABLE_SLICES: u64 = 5_000_000;

/// A timeline for Perfetto.
pub fn timeline(
    input: &mut Input,
    filter: Filter,
    mut limits: SliceLimits,
    destination: &impl Destination,
) -> Result<Vec<Caveat>> {
    let (profile, image) = input.profile(filter)?;
    let selection = Selection::new(&profile).with_context(|| input.cannot_read())?;
    let mut caveats = Vec::new();
    let has_enclaves = selection.crossed().is_ok();
    let floors_calls =
        has_enclaves && limits.clock == Clock::Wall && limits.floor.instructions == 0;
    if profile.tracing().is_none() && limits.are_shaped() && !floors_calls {
        bail!("--clock, --min-duration and --min-instructions need a trace, and this has samples");
    }
    refuse_counts(&input.path, &profile)?;
    destination.stream(|out| {
        match profile.tracing() {
            Some(tracing) => {
                let mut writer = perfetto::Writer::new(out);
                let turns = selection.write_turns(&mut limits, &mut writer, input)?;
                let traced = input.traced(&selection, tracing, &image);
                let (writer, notes) = traced.timeline(limits, writer).map_err(plain)?;
                writer.finish()?;
                caveats = notes.into_iter().chain(turns).collect();
            }
            None => {
                let mut timeline = Timeline::new(&selection, perfetto::Writer::new(out))
                    .with_enclave_calls(limits.floor.time_ns, limits.most);
                input.for_each_event(|event| timeline.add(&event))?;
                let (writer, notes) = timeline.finish()?;
                caveats = [selection.caveats(!has_enclaves), notes].concat();
                let slices = writer.finish()?;
                if slices > COMFORTABLE_SLICES {
                    caveats.push(Caveat::ManySlices { slices });
                }
            }
        }
        Ok(())
    })?;
    Ok(caveats)
}
