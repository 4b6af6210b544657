//! Findings on the time that is spent in the kernel, or off the CPU.

use coreglass_model::caveat::Caveat;
use coreglass_model::event::ModuleKind;
use coreglass_model::units::{counted, duration, percent};

use crate::catalog::Address;
use crate::findings::{Finding, MIN_SAMPLES, NOTABLE, Place, Rule, heaviest};
use crate::tables::off_cpu;
use crate::{Filter, Selection};

/// The kernel's functions through which every page fault goes, on x86-64 and AArch64.
const FAULT_HANDLERS: [&str; 8] = [
    "asm_exc_page_fault",
    "exc_page_fault",
    "page_fault",
    "async_page_fault",
    "do_page_fault",
    "do_user_addr_fault",
    "do_mem_abort",
    "handle_mm_fault",
];
/// No page fault takes less, so they cost at least this much each.
const LEAST_FAULT_NS: f64 = 500.0;
/// Faults are named as the cause if even at that cost they are this much of the kernel's time.
const LEAST_FAULT_SHARE: f64 = 0.1;
const FEWER_FAULTS: &str =
    "Reuse memory rather than map or free it again and again, or give it huge pages.";
/// More threads than CPUs want to run once they ask for this many times what the CPUs have.
const CROWDED: f64 = 1.2;

pub(crate) fn unsampled_kernel(selection: &Selection) -> Option<Finding> {
    let Caveat::KernelUnsampled { share: share @ NOTABLE.., system_ns } =
        selection.unsampled_kernel_time()?
    else {
        return None;
    };
    let faults = selection.profile.finish.as_ref()?.page_faults;
    let faults = faults
        .filter(|&faults| faults as f64 * LEAST_FAULT_NS >= LEAST_FAULT_SHARE * system_ns as f64);
    let (cause, advice) = faults
        .map(|faults| {
            (format!("; it took {}", counted(faults, "page fault")), format!("{FEWER_FAULTS} "))
        })
        .unwrap_or_default();
    Some(Finding {
        rule: Rule::UnsampledKernel,
        claim: format!(
            "{} of the CPU time was in the kernel, and is not in these tables{cause}",
            percent(share)
        ),
        source: None,
        action: format!("{advice}coreglass doctor says how to sample the kernel."),
    })
}

pub(crate) fn kernel(selection: &Selection) -> Option<Finding> {
    let catalog = selection.catalog;
    let is_kernel = |at: &Address| {
        catalog.modules.get(&at.module).is_some_and(|module| module.kind() == ModuleKind::Kernel)
    };
    let is_fault = |at: Address| {
        catalog.function(at).is_some_and(|symbol| FAULT_HANDLERS.contains(&symbol.name.as_str()))
    };
    // Each with whether it is in a fault, and the user code that entered the kernel.
    let entries =
        selection.samples.iter().filter(|(key, _)| is_kernel(&key.leaf)).map(|(key, tally)| {
            let stack = || [key.leaf].into_iter().chain(catalog.stack(key.callers));
            let share = tally.weight / selection.total.weight;
            (stack().take_while(is_kernel).any(is_fault), stack().find(|at| !is_kernel(at)), share)
        });
    let (faults, others): (Vec<_>, Vec<_>) = entries.partition(|&(is_fault, ..)| is_fault);
    let [in_faults, in_others] =
        [&faults, &others].map(|entries| entries.iter().map(|&(.., share)| share).sum::<f64>());
    let share = Some(in_faults + in_others).filter(|&share| share >= NOTABLE)?;
    let usual = |entries: &[(bool, Option<Address>, f64)]| {
        let places = || entries.iter().filter_map(|&(_, at, share)| Some((at?, share)));
        let function = heaviest(places().map(|(at, share)| (catalog.function_id(at), share)))?;
        let own = || places().filter(|&(at, _)| catalog.function_id(at) == function);
        let (at, share) = (heaviest(own())?, own().map(|(_, share)| share).sum::<f64>());
        Some((selection.frames.named(function).name, at, share))
    };
    let (faulter, caller) = (usual(&faults), usual(&others));
    let whole = format!("{} of the time is in the kernel", percent(share));
    Some(match (faulter, caller) {
        _ if in_faults > 2.0 * in_others / 3.0
            && in_faults > caller.map_or(in_others, |(.., share)| share) =>
        {
            Finding {
                rule: Rule::Kernel,
                claim: format!("{whole}, and {} is in page faults", percent(in_faults)),
                source: faulter.map(|(_, at, _)| Place::from(&selection.frames.at(at)[0])),
                action: FEWER_FAULTS.into(),
            }
        }
        (_, Some((name, ..))) => Finding {
            rule: Rule::Kernel,
            claim: format!("{whole}, most of all from {name}"),
            source: None,
            action: format!("--view callers --function {} shows who asks for it.", quoted(name)),
        },
        _ => Finding {
            rule: Rule::Kernel,
            claim: whole,
            source: None,
            action: "--view functions shows what the kernel does.".into(),
        },
    })
}

/// As a shell needs it.
fn quoted(name: &str) -> String {
    let is_plain =
        name.chars().all(|character| character.is_alphanumeric() || "_:.+@".contains(character));
    if is_plain { name.into() } else { format!("'{}'", name.replace('\'', "'\\''")) }
}

/// Threads that idle beside busy ones are normal, so waits are set against the time running.
pub(crate) fn waits(selection: &Selection) -> Vec<Finding> {
    let Some(weight_ns) = selection.weight_ns() else { return Vec::new() };
    // Time in the kernel that was not sampled was not spent waiting either.
    let unsampled_ns = match selection.unsampled_kernel_time() {
        Some(Caveat::KernelUnsampled { system_ns, .. })
            if selection.profile.filter == Filter::default() =>
        {
            system_ns
        }
        _ => 0,
    };
    let running_ns = ((selection.total.weight * weight_ns) as u64).saturating_add(unsampled_ns);
    let off_cpu::Time { blocked_ns, preempted_ns, .. } = off_cpu::total(selection);
    let (elapsed_ns, wanted_ns) =
        (selection.selected_ns(), running_ns.saturating_add(preempted_ns));
    let (running, elapsed, waited) =
        (duration(running_ns), duration(elapsed_ns), duration(preempted_ns));
    let finding =
        |rule, claim, action: &str| Finding { rule, claim, source: None, action: action.into() };
    let blocks = blocked_ns > elapsed_ns / 2 && wanted_ns < elapsed_ns / 2;
    let queues =
        selection.total.count >= MIN_SAMPLES && preempted_ns as f64 >= NOTABLE * wanted_ns as f64;
    let blocked = blocks.then(|| {
        finding(
            Rule::Blocked,
            format!("It mostly waits: about {running} on the CPU in {elapsed}"),
            "--view off-cpu --by stack shows where.",
        )
    });
    let is_crowded =
        wanted_ns as f64 > CROWDED * elapsed_ns as f64 * selection.profile.cpus.len().max(1) as f64;
    let preempted = queues.then(|| match is_crowded {
        true => finding(
            Rule::Preempted,
            format!("Threads waited {waited} for a CPU and ran for about {running}"),
            "It has more busy threads than CPUs: run fewer threads, or give it more CPUs.",
        ),
        false => finding(
            Rule::Preempted,
            format!("It waited {waited} for a CPU and ran for about {running}"),
            "Other programs take its CPUs, or a quota holds it back: look at what else runs there, and at its cgroup's cpu.max.",
        ),
    });
    blocked.into_iter().chain(preempted).collect()
}
