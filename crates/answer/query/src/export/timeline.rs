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
use crate::flow::AnyFlow;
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
            let writer;
            (writer, caveats) =
                write_slices(loaded, selection, input, limits, perfetto::Writer::new(out))?;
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

/// Writes the slices of a recording of any kind. Gives the sink back, with the caveats.
pub fn write_slices<'a, S: TimelineSink>(
    loaded: &'a Loaded,
    selection: &Selection<'a>,
    events: &mut dyn Events,
    mut limits: SliceLimits,
    mut sink: S,
) -> Result<(S, Vec<Caveat>)> {
    let Some(tracing) = loaded.profile.tracing() else {
        return Ok(write_samples(loaded, selection, events, limits, sink)?);
    };
    let firmware = loaded.schedule.as_ref().map(|schedule| schedule.select(selection));
    let turns = firmware
        .map(|firmware| firmware.write_turns(&mut limits, &mut sink, events))
        .transpose()?;
    let traced = Traced::new(selection, tracing, AnyFlow::new(loaded, events));
    let (sink, caveats) = traced.timeline(limits, sink).map_err(plain)?;
    Ok((sink, caveats.into_iter().chain(turns.flatten()).collect()))
}

fn write_samples<'a, S: TimelineSink>(
    loaded: &'a Loaded,
    selection: &Selection<'a>,
    events: &mut dyn Events,
    limits: SliceLimits,
    sink: S,
) -> io::Result<(S, Vec<Caveat>)> {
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
    let (mut sink, mut caveats) =
        (outcome.and(timeline.finish())?, selection.caveats(lanes.is_none()));
    caveats.extend(lanes.map(|lanes| lanes.finish(&mut sink)).transpose()?.into_iter().flatten());
    Ok((sink, caveats))
}
