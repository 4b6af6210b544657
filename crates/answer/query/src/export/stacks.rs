//! Folded stacks and pprof.

use std::collections::BTreeMap;

use std::io::Write;

use anyhow::{Context, Result, ensure};
use coreglass_analysis::heap::{Figures, HeapKey, HeapStack};
use coreglass_analysis::tables::off_cpu::{OffCpuKey, Waiting};
use coreglass_analysis::{FunctionKey, Selection, Sum};
use coreglass_model::caveat::Caveat;
use coreglass_model::event::{Toolchain, WaitMethod};
use coreglass_model::stacks::Stack;
use coreglass_model::table::FoldedStack;
use coreglass_model::text::base_name;
use coreglass_model::units::MICROSECOND;
use coreglass_render::{folded, pprof};

use super::{Destination, plain, refuse_counts};
use crate::views::{heap, mix, off_cpu};
use crate::{Input, Keeps, Options, SourceSearch, Study};

/// A format that holds stacks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StackFormat {
    /// A line for each.
    Folded,
    /// pprof's protocol buffer.
    Pprof,
}

/// The stacks that ran.
pub fn stacks(
    input: &mut Input,
    options: Options,
    format: StackFormat,
    destination: &dyn Destination,
) -> Result<Vec<Caveat>> {
    let (path, mut caveats) = (input.path.clone(), Vec::new());
    input.study((options, Keeps::LEAST), &SourceSearch::default(), |study| {
        refuse_counts(&path, study.selection.profile)?;
        destination.stream(&mut |out| {
            caveats = match format {
                StackFormat::Folded => {
                    study.folded(&mut |stack| folded::write(&[stack], out)).map_err(plain)?
                }
                StackFormat::Pprof => write_pprof(study, out)?,
            };
            Ok(())
        })
    })?;
    Ok(caveats)
}

fn write_pprof(study: &mut Study, out: &mut dyn Write) -> Result<Vec<Caveat>> {
    let (selection, weight) = (study.selection, study.selection.weight());
    study.traced.iter_mut().for_each(|traced| traced.stacks_have_lines = true);
    study.foresee([Sum::Totals(FunctionKey::Module), Sum::Stacks])?;
    let mut heading = mix::VIEW.question().ask(study)?;
    let mut writer = pprof::Writer::new(out, pprof::Values::Ran(&weight), program(selection));
    writer.start_line =
        Box::new(|function| selection.catalog.functions().get(function).identity.line);
    if study.traced.is_some()
        && selection.catalog.modules.values().any(|module| module.toolchain() == Toolchain::Go)
    {
        writer.add_samples();
    }
    heading.caveats = study.stacks(&mut |stack| writer.add(stack)).map_err(plain)?;
    writer.finish(&heading, selection.profile.session.started_unix_ns, selection.selected_ns())?;
    Ok(heading.caveats)
}

/// The stacks that waited.
pub fn waits(
    input: &mut Input,
    options: Options,
    format: StackFormat,
    destination: &dyn Destination,
) -> Result<Vec<Caveat>> {
    let cannot = format!("cannot export that of {}", input.path.display());
    input.study((options, Keeps::LEAST), &SourceSearch::default(), |study| {
        let (selection, session) = (study.selection, &study.selection.profile.session);
        let heading = off_cpu::answer(study, OffCpuKey::Stack).and_then(|heading| {
            let is_measured = session.wait_method() != WaitMethod::NotMeasured;
            ensure!(
                is_measured,
                "it has no context switches, so its time off the CPU is not known"
            );
            Ok(heading)
        });
        let (heading, waits) =
            (heading.context(cannot)?, coreglass_analysis::tables::off_cpu::waits(selection));
        destination.stream(&mut |out| {
            if format == StackFormat::Folded {
                return Ok(folded::write(&fold(waits.iter().map(stack_of), MICROSECOND), out)?);
            }
            let mut writer = pprof::Writer::new(out, pprof::Values::Waited, program(selection));
            waits.iter().try_for_each(|wait| writer.add(stack_of(wait)))?;
            Ok(writer.finish(&heading, session.started_unix_ns, selection.selected_ns())?)
        })?;
        Ok(heading.caveats)
    })
}

/// Which of a heap's figures a stack weighs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum HeapFigure {
    /// The bytes that it held at the peak.
    Peak,
    /// Those that it held at the end.
    Live,
    /// Those that it allocated.
    Allocated,
    /// The number of its blocks.
    Allocations,
}

/// The stacks that allocated. pprof's format has all of their figures, and shows this one first.
pub fn heap(
    input: &mut Input,
    options: Options,
    (format, figure): (StackFormat, HeapFigure),
    destination: &dyn Destination,
) -> Result<Vec<Caveat>> {
    let cannot = format!("cannot export that of {}", input.path.display());
    let values = |Figures { allocated, peak, live }| {
        [allocated.blocks, allocated.bytes, live.blocks, live.bytes, peak.bytes]
            .map(|value| value.round() as u64)
    };
    let shown = match figure {
        HeapFigure::Allocations => 0,
        HeapFigure::Allocated => 1,
        HeapFigure::Live => 3,
        HeapFigure::Peak => 4,
    };
    input.study((options, Keeps::LEAST), &SourceSearch::default(), |study| {
        let (selection, heading) =
            (study.selection, heap::answer(study, HeapKey::Site).context(cannot)?);
        let all = coreglass_analysis::heap::stacks(selection);
        let stacks = all.iter().map(|HeapStack { thread, frames, figures, .. }| {
            (
                Stack { thread, frames, samples: None, weight: values(*figures)[shown] },
                values(*figures),
            )
        });
        destination.stream(&mut |out| {
            if format == StackFormat::Folded {
                return Ok(folded::write(&fold(stacks.clone().map(|(stack, _)| stack), 1), out)?);
            }
            let mut writer =
                pprof::Writer::new(out, pprof::Values::Allocated { shown }, program(selection));
            stacks.clone().try_for_each(|(stack, values)| writer.add_values(stack, &values))?;
            Ok(writer.finish(
                &heading,
                selection.profile.session.started_unix_ns,
                selection.selected_ns(),
            )?)
        })?;
        Ok(heading.caveats)
    })
}

fn program<'a>(selection: &Selection<'a>) -> &'a str {
    base_name(selection.profile.session.target.split(' ').next().unwrap_or(""))
}

fn stack_of<'s, 'a>(wait: &'s Waiting<'a>) -> Stack<'s, 'a> {
    Stack { thread: wait.thread, frames: &wait.frames, samples: None, weight: wait.duration_ns }
}

/// Counts are weights in this `unit`.
fn fold<'s, 'a: 's>(
    stacks: impl Iterator<Item = Stack<'s, 'a>>,
    unit: u64,
) -> Vec<FoldedStack<'a>> {
    let mut sums: BTreeMap<Vec<&str>, u64> = BTreeMap::new();
    for stack in stacks.filter(|stack| stack.weight > 0) {
        let sum = sums.entry(stack.names().collect()).or_default();
        *sum = sum.saturating_add(stack.weight);
    }
    let folded = |(frames, sum): (_, u64)| FoldedStack { frames, count: sum.div_ceil(unit) };
    sums.into_iter().map(folded).collect()
}
