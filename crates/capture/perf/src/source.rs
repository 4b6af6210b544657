//! Says what a perf event counts.

use coreglass_linux::perf::abi::{Attr, config, flag, kind};
use coreglass_model::event::{Counted, Mechanism, Source};
use coreglass_model::units::SECOND;

/// The generic hardware events, in the order of their numbers.
const HARDWARE_NAMES: [&str; 10] = [
    "cycles",
    "instructions",
    "cache-references",
    "cache-misses",
    "branches",
    "branch-misses",
    "bus-cycles",
    "stalled-cycles-frontend",
    "stalled-cycles-backend",
    "ref-cycles",
];

/// The source for an event. A PMU's own events can only be told by their `name`.
pub fn describe_event(id: u32, attr: &Attr, name: Option<&str>) -> Source {
    let number = attr.config & u64::from(u32::MAX);
    let name = name.map(str::to_owned).unwrap_or_else(|| match (attr.kind, number) {
        (kind::SOFTWARE, config::SW_CPU_CLOCK) => "cpu-clock".into(),
        (kind::SOFTWARE, config::SW_TASK_CLOCK) => "task-clock".into(),
        (kind::HARDWARE, 0..10) => HARDWARE_NAMES[number as usize].into(),
        _ => format!("event {}:{:#x}", attr.kind, attr.config),
    });
    let named = |wanted: &[&str]| name.split(['/', ':', ',']).any(|part| wanted.contains(&part));
    let (counted, mechanism) = match (attr.kind, number) {
        (kind::SOFTWARE, config::SW_CPU_CLOCK | config::SW_TASK_CLOCK) => {
            (Counted::Nanoseconds, Mechanism::Timer)
        }
        (kind::SOFTWARE | kind::TRACEPOINT | kind::BREAKPOINT, _) => {
            (Counted::Other, Mechanism::KernelEvent)
        }
        (kind::HARDWARE, config::HW_CPU_CYCLES | config::HW_REF_CPU_CYCLES) => {
            (Counted::Cycles, Mechanism::Hardware)
        }
        (kind::HARDWARE, config::HW_INSTRUCTIONS) => (Counted::Instructions, Mechanism::Hardware),
        // A threshold leaves only slow loads.
        _ if name.contains("ldlat") => (Counted::Other, Mechanism::Hardware),
        _ if named(&["ibs_op"]) && named(&["cnt_ctl=1"]) => {
            (Counted::Operations, Mechanism::Hardware)
        }
        _ if named(&["cycles", "cpu-cycles", "cpu_cycles", "ibs_op"]) => {
            (Counted::Cycles, Mechanism::Hardware)
        }
        _ if named(&[
            "instructions",
            "inst_retired",
            "inst_retired.any",
            "inst_retired.prec_dist",
        ]) =>
        {
            (Counted::Instructions, Mechanism::Hardware)
        }
        _ => (Counted::Other, Mechanism::Hardware),
    };
    let rate_hz = match counted {
        _ if attr.has(flag::FREQ) => attr.period,
        Counted::Nanoseconds => SECOND.checked_div(attr.period).unwrap_or(0),
        _ => 0,
    };
    Source {
        id,
        name,
        counted: counted.into(),
        mechanism: mechanism.into(),
        rate_hz,
        includes_kernel: !attr.has(flag::EXCLUDE_KERNEL),
    }
}
