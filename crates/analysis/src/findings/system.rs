//! Findings on the time that is spent in the kernel, or off the CPU.

use coreglass_model::event::ModuleKind;
use coreglass_model::units::{SECOND, duration, percent};

use super::{Finding, MIN_SAMPLES, NOTABLE, heaviest};
use crate::Selection;
use crate::mix::Mix;
use crate::views::off_cpu;

pub(crate) fn unsampled_kernel(selection: &Selection) -> Option<Finding> {
    let (share, _) = selection.unsampled_kernel_time().filter(|&(share, _)| share >= NOTABLE)?;
    Some(Finding {
        rule: "unsampled-kernel",
        claim: format!(
            "{} of the CPU time was in the kernel, and is not in these tables",
            percent(share)
        ),
        source: None,
        action: "coreglass doctor says how to sample the kernel.".into(),
    })
}

pub(crate) fn kernel(selection: &Selection, mix: &Mix) -> Option<Finding> {
    let share = mix.groups.get("[kernel]").map(|shares| shares.time).filter(|&it| it >= NOTABLE)?;
    let mut entries = Vec::new();
    selection.for_each_stack(|key, frames, tally| {
        let module = selection.catalog.modules.get(&key.leaf.module);
        if module.is_some_and(|module| module.kind() == ModuleKind::Kernel)
            && let Some(user) =
                frames.iter().find(|frame| frame.module != frames[0].module && !frame.inlined)
        {
            entries.push((user.name, tally.weight));
        }
    });
    let entry = heaviest(entries);
    Some(Finding {
        rule: "kernel",
        claim: format!(
            "{} of the time is in the kernel{}",
            percent(share),
            entry.map(|name| format!(", most of all from {name}")).unwrap_or_default()
        ),
        source: None,
        action: match entry {
            Some(name) => format!("--view callers --function {name} shows who asks for it."),
            None => "--view functions shows what the kernel does.".into(),
        },
    })
}

/// Threads that idle beside busy ones are normal, so waits are set against the time running.
pub(crate) fn waits(selection: &Selection) -> Vec<Finding> {
    let rate_hz = selection.sources.first().map_or(0, |source| source.rate_hz);
    let Some(running_ns) = selection.total.count.saturating_mul(SECOND).checked_div(rate_hz) else {
        return Vec::new();
    };
    let off_cpu::Time { blocked_ns, preempted_ns, .. } = off_cpu::total(selection);
    let elapsed_ns = selection.selected_ns();
    let (running, elapsed, waited) =
        (duration(running_ns), duration(elapsed_ns), duration(preempted_ns));
    let finding =
        |rule, claim, action: &str| Finding { rule, claim, source: None, action: action.into() };
    let blocks =
        blocked_ns > elapsed_ns / 2 && running_ns.saturating_add(preempted_ns) < elapsed_ns / 2;
    let queues = selection.total.count >= MIN_SAMPLES
        && preempted_ns as f64 >= NOTABLE * (preempted_ns as f64 + running_ns as f64);
    let blocked = blocks.then(|| {
        finding(
            "blocked",
            format!("It mostly waits: about {running} sampled on the CPU in {elapsed}"),
            "--view off-cpu --by stack shows where.",
        )
    });
    let preempted = queues.then(|| {
        finding(
            "preempted",
            format!("Threads waited {waited} for a CPU and ran for about {running}"),
            "There is more work than CPUs, or a quota: run fewer threads, or give it more CPUs.",
        )
    });
    blocked.into_iter().chain(preempted).collect()
}
