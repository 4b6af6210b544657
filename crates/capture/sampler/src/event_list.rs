//! The events that this machine's kernel names, each tried as this user.

use std::io;

use coreglass_linux::error_text;
use coreglass_linux::perf::abi::{Attr, config, flag, kind};
use coreglass_linux::perf::{PerfEvent, Scope};
use coreglass_linux::sysfs::{Pmu, Sysfs};

/// The kernel's clocks, which sysfs does not name.
const CLOCKS: [(&str, u64); 2] =
    [("cpu-clock", config::SW_CPU_CLOCK), ("task-clock", config::SW_TASK_CLOCK)];

/// One event.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listed {
    /// Its PMU.
    pub pmu: String,
    /// Its name there.
    pub name: String,
    /// What the name stands for, such as `event=0xcd,umask=0x1`.
    pub terms: String,
    /// Why it does not open.
    pub refusal: Option<String>,
}

/// All events, by PMU and name. They are opened switched off, so nothing is counted.
pub fn list(sysfs: &Sysfs) -> Vec<Listed> {
    let clock = |(name, config): (&str, u64)| Listed {
        pmu: "software".into(),
        name: name.into(),
        terms: format!("config={config}"),
        refusal: refusal(Attr { kind: kind::SOFTWARE, config, ..Attr::default() }, None),
    };
    let pmus = sysfs.pmus();
    let named =
        pmus.iter().flat_map(|pmu| pmu.event_names().into_iter().map(|name| tried(pmu, name)));
    CLOCKS.into_iter().map(clock).chain(named).collect()
}

fn tried(pmu: &Pmu, name: String) -> Listed {
    let terms = pmu.terms(&name).unwrap_or_default();
    let refusal = match pmu.encode(&terms) {
        Some(attr) => refusal(attr, Some(pmu)),
        None if terms.contains('?') => Some("it needs a value for each ?".into()),
        None => Some("sysfs does not say how to encode it".into()),
    };
    Listed { pmu: pmu.name.clone(), name, terms, refusal }
}

fn refusal(attr: Attr, pmu: Option<&Pmu>) -> Option<String> {
    let first = |cpus: &Option<Vec<u32>>| cpus.as_ref()?.first().copied();
    // What is not a core's own can only be counted for the whole machine.
    let (scope, cpu) = match pmu.and_then(|pmu| first(&pmu.cpumask)) {
        Some(cpu) => (Scope::Machine, Some(cpu)),
        None => (Scope::Caller, pmu.and_then(|pmu| first(&pmu.cpus))),
    };
    let open = |flags| PerfEvent::open(&Attr { flags: flag::DISABLED | flags, ..attr }, scope, cpu);
    let plain = open(0).err()?;
    // An ordinary user must leave the kernel out, and Intel's memory events must be precise.
    let user_only = flag::EXCLUDE_KERNEL | flag::EXCLUDE_HV;
    let precise = Attr { period: 10_000, ..attr };
    let precise = Attr { flags: flag::DISABLED | user_only | 1 << flag::PRECISE_SHIFT, ..precise };
    open(user_only).or_else(|_| PerfEvent::open(&precise, scope, cpu)).err()?;
    Some(match plain.kind() {
        io::ErrorKind::PermissionDenied => "it needs privileges".into(),
        _ => format!("the kernel refuses it ({})", error_text(&plain)),
    })
}
