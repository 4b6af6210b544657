//! Timelines, which read the recording a second time, once all names are known.

use std::io;

use anyhow::{Result, bail};
use coreglass_analysis::timeline::Timeline;
use coreglass_analysis::{Clock, Selection, SliceLimits, Traced};
use coreglass_enclave_analysis::CallTracks;
use coreglass_model::caveat::Caveat;
use coreglass_model::event::Event;
use coreglass_model::recording::Events;
use coreglass_model::timeline::TimelineSink;
use coreglass_render::perfetto;

use super::{Destination, plain, refuse_counts};
use crate::{Input, Keeps, Loaded, Options};

/// Perfetto's viewer needs about 175 bytes a slice, and a browser tab has about 2 GB.
const COMFORTABLE_SLICES: u64 = 5_000_000;

/// A timeline for Perfetto.
pub fn timeline(
    input: &mut Input,
    options: Options,
    limits: SliceLimits,
    destination: &dyn Destination,
) -> Result<Vec<Caveat>> {
    input.select(options, Keeps::LEAST, |loaded, selection, input| {
        let is_sampled = loaded.profile.tracing().is_none();
        let floors_calls = loaded.enclaves.is_recorded()
            && limits.clock == Clock::Wall
            && limits.floor.instructions == 0;
        if is_sampled && limits.are_shaped() && !floors_calls {
            bail!(
                "--clock, --min-duration and --min-instructions need a trace, and this has samples"
            );
        }
        refuse_counts(&input.path, &loaded.profile)?;
        let mut caveats = Vec::new();
        destination.stream(&mut |out| {
            let mut writer = perfetto::Writer::new(out);
            caveats = write_slices(loaded, selection, input, limits, &mut writer)?;
            let slices = writer.finish()?;
            caveats.extend(
                (is_sampled && slices > COMFORTABLE_SLICES)
                    .then_some(Caveat::ManySlices { slices }),
            );
            Ok(())
        })?;
        Ok(caveats)
    })
}

/// Writes the slices of a recording of any kind. Gives the caveats.
pub fn write_slices<'a>(
    loaded: &'a Loaded,
    selection: &Selection<'a>,
    events: &mut dyn Events,
    mut limits: SliceLimits,
    sink: &mut dyn TimelineSink,
) -> Result<Vec<Caveat>> {
    let Some(tracing) = loaded.profile.tracing() else {
        return Ok(write_samples(loaded, selection, events, limits, sink)?);
    };
    let firmware = loaded.schedule.as_ref().map(|schedule| schedule.select(selection));
    let turns =
        firmware.map(|firmware| firmware.write_turns(&mut limits, sink, events)).transpose()?;
    let traced = Traced::new(selection, tracing, loaded.flow(events));
    let caveats = traced.timeline(limits, sink).map_err(plain)?;
    Ok(caveats.into_iter().chain(turns.flatten()).collect())
}

fn write_samples<'a>(
    loaded: &'a Loaded,
    selection: &Selection<'a>,
    events: &mut dyn Events,
    limits: SliceLimits,
    sink: &mut dyn TimelineSink,
) -> io::Result<Vec<Caveat>> {
    let (mut timeline, mut outcome) = (Timeline::new(selection, sink), Ok(()));
    let crossed = loaded.enclaves.select(selection).ok();
    let mut lanes =
        crossed.map(|crossed| CallTracks::new(crossed, limits.floor.time_ns, limits.most));
    let mut add = |event: Event| match (&event, &mut lanes) {
        (Event::Crossings(crossings), Some(lanes)) if selection.has_thread(crossings.thread) => {
            let (parent, sink) = timeline.track_for(crossings.thread)?;
            lanes.add(crossings, parent, sink)
        }
        _ => timeline.add(&event),
    };
    events.read(&mut |event| {
        if outcome.is_ok() {
            outcome = add(event);
        }
    })?;
    outcome.and(timeline.finish())?;
    let mut caveats = selection.caveats(lanes.is_none());
    caveats.extend(lanes.map(|lanes| lanes.finish(sink)).transpose()?.into_iter().flatten());
    Ok(caveats)
}
