//! Folded stacks and pprof.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use coreglass_analysis::mix::Grouping;
use coreglass_analysis::{Filter, Profile, View};
use coreglass_model::caveat::Caveat;
use coreglass_model::stacks::Stack;
use coreglass_model::table::FoldedStack;
use coreglass_model::text::base_name;
use coreglass_render::{folded, pprof};

use super::{Destination, plain, refuse_counts};
use crate::Input;

const MICROSECOND: u64 = 1000;

/// A format that holds stacks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StackFormat {
    /// A line for each.
    Folded,
    /// pprof's protocol buffer.
    Pprof,
}

/// The stacks that ran, or with `off_cpu` those that waited.
pub fn stacks(
    input: &mut Input,
    filter: Filter,
    (format, off_cpu): (StackFormat, bool),
    destination: &impl Destination,
) -> Result<Vec<Caveat>> {
    let (path, mut caveats) = (input.path.clone(), Vec::new());
    input.study(Profile::new(filter), |selection, study| {
        refuse_counts(&path, selection.profile())?;
        let waits = off_cpu.then(|| study.waits()).transpose();
        let waits = waits.with_context(|| format!("cannot export that of {}", path.display()))?;
        destination.stream(|out| {
            let (mut heading, stacks) = match (waits, format) {
                (None, StackFormat::Folded) => {
                    caveats = study.folded(|stack| folded::write(&[stack], out)).map_err(plain)?;
                    return Ok(());
                }
                (None, _) => (study.report(View::Mix(Grouping::Class)).map_err(plain)?, None),
                (Some((heading, stacks)), _) => (heading, Some(stacks)),
            };
            let waits = stacks.iter().flatten().map(|wait| Stack {
                thread: wait.thread,
                frames: &wait.frames,
                samples: None,
                weight: wait.duration_ns,
            });
            caveats = heading.caveats.clone();
            if format == StackFormat::Folded {
                return Ok(folded::write(&in_microseconds(waits), out)?);
            }
            let session = selection.profile().session();
            let program = base_name(session.target.split(' ').next().unwrap_or(""));
            let weight = Some(selection.weight()).filter(|_| !off_cpu);
            let mut writer = pprof::Writer::new(out, weight.as_ref(), program);
            if off_cpu {
                waits.into_iter().try_for_each(|stack| writer.add(stack))?;
            } else {
                caveats = study.stacks(&mut |stack| writer.add(stack)).map_err(plain)?;
                heading.caveats = caveats.clone();
            }
            Ok(writer.finish(&heading, session.started_unix_ns, selection.selected_ns())?)
        })
    })?;
    Ok(caveats)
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
