//! A profile for the Firefox Profiler.

use anyhow::Result;
use coreglass_analysis::Selection;
use coreglass_analysis::timeline::track;
use coreglass_analysis::waits::{OpenWaits, span_within};
use coreglass_model::caveat::Caveat;
use coreglass_model::event::{Event, Wait};
use coreglass_model::explorer::Explorer;
use coreglass_model::recording::Events;
use coreglass_model::timeline::Track;
use coreglass_model::units::MILLISECOND;
use coreglass_render::firefox::Writer;

use super::{Destination, plain, refuse_counts};
use crate::{Input, Keeps, Options, SourceSearch};

/// Samples keep their times. A trace has a sample for each stack in each step of time, which weighs its instructions.
pub fn firefox(
    input: &mut Input,
    options: Options,
    destination: &dyn Destination,
) -> Result<Vec<Caveat>> {
    let path = input.path.clone();
    input.study((options, Keeps::LEAST), &SourceSearch::default(), |study| {
        let (selection, session, grid) =
            (study.selection, &study.selection.profile.session, study.selection.grid());
        refuse_counts(&path, selection.profile)?;
        let sample_ns = selection.weight_ns().map(|ns| (ns * selection.usual_weight()) as u64);
        let interval_ns =
            if study.traced.is_some() { grid.step_ns } else { sample_ns.unwrap_or(MILLISECOND) };
        let mut writer =
            Writer::new(&session.target, session.started_unix_ns.unwrap_or(0), interval_ns);
        let caveats = if let Some(events) = &mut study.events {
            add_samples(selection, *events, &mut writer)?;
            selection.caveats(true)
        } else {
            study.use_grid(grid);
            let explorer = study.explore(grid).map_err(plain)?.finish();
            let floor = explorer.map_or(0, |explorer| add_steps(&explorer, &mut writer));
            let thinned = (floor > 0).then_some(Caveat::StacksThinned { instructions: floor });
            study.trace()?.caveats().into_iter().chain(thinned).collect()
        };
        destination.stream(&mut |out| Ok(writer.write(out)?))?;
        Ok(caveats)
    })
}

fn add_samples(
    selection: &Selection,
    events: &mut dyn Events,
    writer: &mut Writer,
) -> std::io::Result<()> {
    let (usual, weight_ns, mut frames) =
        (selection.usual_weight(), selection.weight_ns().unwrap_or(0.0), Vec::new());
    // The format's weights are whole numbers, so unequal ones are given in hundredths.
    let unit = if selection.has_equal_weights() { usual } else { usual / 100.0 };
    let add_wait = |writer: &mut Writer, wait: Wait| {
        let span_ns = span_within(&wait, &selection.profile.filter.window_ns);
        writer.add_wait(track(selection.catalog, wait.thread), span_ns, wait.preempted);
    };
    let mut open = OpenWaits::default();
    events.read(&mut |event| match event {
        Event::Sample(sample) if selection.stack_of(&sample, &mut frames).is_some() => {
            let (weight, stack) = (
                sample.weight.max(1) as f64,
                frames.iter().rev().map(|frame| (frame.name, frame.module)),
            );
            writer.add_sample(
                track(selection.catalog, sample.thread),
                sample.time_ns,
                stack,
                weight / unit,
                (weight * weight_ns) as u64,
            );
        }
        Event::Wait(wait) if selection.has_thread(wait.thread) => {
            open.push(wait).into_iter().for_each(|wait| add_wait(writer, wait));
        }
        _ => {}
    })?;
    open.close_all(selection.profile.end_ns).into_iter().for_each(|wait| add_wait(writer, wait));
    Ok(())
}

/// Gives the weight below which stacks were thinned.
fn add_steps(
    Explorer { functions, grid, threads, measures, .. }: &Explorer,
    writer: &mut Writer,
) -> u64 {
    let (stacks, parents) = (&measures[0].stacks, measures[0].stacks.parents());
    for cells in stacks.cells.chunk_by(|a, b| (a.thread, a.step) == (b.thread, b.step)) {
        let (thread, mut done) = (&threads[cells[0].thread as usize], 0.0);
        let track = Track {
            id: 0,
            pid: thread.pid,
            tid: thread.tid,
            process_name: &thread.process,
            thread_name: &thread.name,
            parent: None,
        };
        let ns_each =
            grid.step_ns as f64 / cells.iter().map(|cell| cell.weights[0] as f64).sum::<f64>();
        for cell in cells.iter().filter(|cell| cell.weights[0] > 0) {
            let nodes = Vec::from_iter(
                std::iter::successors(Some(cell.node as usize), |&node| {
                    Some(parents[node] as usize)
                })
                .take_while(|&node| node > 0),
            );
            let stack = nodes
                .iter()
                .rev()
                .map(|&node| &functions[&stacks.nodes[node].1])
                .map(|(name, module)| (name.as_str(), module.as_deref()));
            let (time_ns, weight) = (
                grid.start_ns(cell.step).saturating_add((done * ns_each) as u64),
                cell.weights[0] as f64,
            );
            writer.add_sample(track, time_ns, stack, weight, (weight * ns_each) as u64);
            done += weight;
        }
    }
    stacks.floor
}
