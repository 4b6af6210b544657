//! Folded stacks and pprof.

use std::collections::BTreeMap;

use std::io::Write;

use anyhow::{Context, Result, ensure};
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
use crate::views::{mix, off_cpu};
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
    let mut writer = pprof::Writer::new(out, Some(&weight), program(selection));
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
                return Ok(folded::write(&in_microseconds(waits.iter().map(stack_of)), out)?);
            }
            let mut writer = pprof::Writer::new(out, None, program(selection));
            waits.iter().try_for_each(|wait| writer.add(stack_of(wait)))?;
            Ok(writer.finish(&heading, session.started_unix_ns, selection.selected_ns())?)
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

fn in_microseconds<'s, 'a: 's>(waits: impl Iterator<Item = Stack<'s, 'a>>) -> Vec<FoldedStack<'a>> {
    let mut sums: BTreeMap<Vec<&str>, u64> = BTreeMap::new();
    for wait in waits {
        let sum_ns = sums.entry(wait.names().collect()).or_default();
        *sum_ns = sum_ns.saturating_add(wait.weight);
    }
    let folded = |(frames, ns): (_, u64)| FoldedStack { frames, count: ns.div_ceil(MICROSECOND) };
    sums.into_iter().map(folded).collect()
}
