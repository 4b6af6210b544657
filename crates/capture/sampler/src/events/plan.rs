//! Chooses what to sample with, by asking sysfs what exists and the kernel what it will open.

use std::io;

use coreglass_linux::perf::abi::{Attr, config, flag, format, kind, sample};
use coreglass_linux::perf::{PerfEvent, Scope};
use coreglass_linux::sysfs::{Pmu, Sysfs};
use coreglass_linux::{error_text, system};
use coreglass_memory::events::{self, Chooser, MemoryEvent, Pace, Unit, Wish};
use coreglass_model::event::Arch;
use coreglass_model::units::SECOND;
use coreglass_symbols::unwind::Registers;

use crate::Obstacle;

/// Tries events out.
pub trait Probe {
    /// Whether the event can be opened on `cpu`, or with none for a thread of our own.
    fn open(&self, attr: &Attr, cpu: Option<u32>) -> io::Result<()> {
        self.open_under(None, attr, cpu)
    }
    /// The same, in the group of `leader`.
    fn open_under(&self, leader: Option<&Attr>, attr: &Attr, cpu: Option<u32>) -> io::Result<()>;
    /// Whether any of these counters advances. Some hypervisors offer counters that never do.
    fn any_counts(&self, counters: &[Attr]) -> bool;
    /// The kernel's release, such as `6.1.0-13-amd64`.
    fn release(&self) -> String;
}

/// The running kernel. Events on a CPU are tried for this scope, as before Linux 6.2 IBS opens only
/// for the whole machine.
pub struct Kernel(pub Scope);

impl Probe for Kernel {
    fn open_under(&self, leader: Option<&Attr>, attr: &Attr, cpu: Option<u32>) -> io::Result<()> {
        events::open(leader, attr, cpu.map_or(Scope::Caller, |_| self.0), cpu).map(drop)
    }

    fn any_counts(&self, counters: &[Attr]) -> bool {
        let open = |attr: &Attr| PerfEvent::open(attr, Scope::Caller, None).ok();
        let events: Vec<_> = counters.iter().filter_map(open).collect();
        let until_ns = system::thread_cpu_ns() + 100_000;
        while system::thread_cpu_ns() < until_ns {}
        events.iter().any(|event| event.read().is_ok_and(|[count, _]| count > 0))
    }

    fn release(&self) -> String {
        system::kernel_release()
    }
}

/// One event, and the CPUs to open it on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Planned {
    pub name: String,
    pub attr: Attr,
    pub cpus: Vec<u32>,
}

/// What the kernel lets this process ask for.
#[derive(Debug)]
pub struct Planner {
    cpus: Vec<u32>,
    pmus: Vec<Pmu>,
    /// The flags that every event gets.
    common: Attr,
    /// Why time in the kernel cannot be sampled.
    pub kernel_refusal: Option<io::Error>,
    has_build_ids: bool,
    /// For instructions.
    pub max_precision: u64,
}

impl Planner {
    /// Fails if there are no perf events for us at all.
    pub fn new(sysfs: &Sysfs, probe: &impl Probe) -> io::Result<Self> {
        let user_only = flag::EXCLUDE_KERNEL | flag::EXCLUDE_HV | flag::EXCLUDE_CALLCHAIN_KERNEL;
        let mut common = Attr {
            kind: kind::SOFTWARE,
            config: config::SW_DUMMY,
            sample_type: sample::IDENTIFIER | sample::TID | sample::TIME,
            flags: flag::DISABLED | flag::SAMPLE_ID_ALL | flag::USE_CLOCKID | user_only,
            clockid: libc::CLOCK_MONOTONIC,
            ..Attr::default()
        };
        probe.open(&common, None)?;
        let kernel_refusal =
            probe.open(&Attr { flags: common.flags & !user_only, ..common }, None).err();
        if kernel_refusal.is_none() {
            common.flags &= !user_only;
        }
        // These two came with Linux 6.0 and 5.12.
        if probe.open(&Attr { read_format: format::LOST, ..common }, None).is_ok() {
            common.read_format = format::LOST;
        }
        let has_build_ids =
            probe.open(&Attr { flags: common.flags | flag::BUILD_ID, ..common }, None).is_ok();
        Ok(Self {
            cpus: sysfs.online_cpus(),
            pmus: sysfs.pmus(),
            common,
            kernel_refusal,
            has_build_ids,
            max_precision: 3,
        })
    }

    pub fn cpus(&self) -> &[u32] {
        &self.cpus
    }

    /// An event that takes no samples, for rings to belong to.
    pub fn idle_event(&self) -> Attr {
        self.common
    }

    /// The event that reports mappings, threads and, if wanted, context switches.
    pub fn context(&self, switches: bool) -> Planned {
        let mut attr = self.common;
        attr.flags |= flag::MMAP | flag::MMAP2 | flag::COMM | flag::COMM_EXEC | flag::TASK;
        attr.flags |= if self.has_build_ids { flag::BUILD_ID } else { 0 };
        attr.flags |= if switches { flag::CONTEXT_SWITCH } else { 0 };
        Planned { name: "dummy".into(), attr, cpus: self.cpus.clone() }
    }

    pub fn timer(&self, rate_hz: u64) -> Planned {
        let timer = self.bare_timer(SECOND / rate_hz);
        Planned { attr: with_stacks(timer.attr), ..timer }
    }

    /// The timer without stacks.
    pub fn bare_timer(&self, period_ns: u64) -> Planned {
        let event = Attr { kind: kind::SOFTWARE, config: config::SW_CPU_CLOCK, ..Attr::default() };
        let mut attr = self.sampling(&event, period_ns);
        attr.flags = attr.flags & !flag::FREQ | flag::EXCLUDE_IDLE;
        Planned { name: "cpu-clock".into(), attr, cpus: self.cpus.clone() }
    }

    /// Cycles on every CPU, with stacks: one event for each kind of core.
    ///
    /// They are never precise. The kernel takes a stack at the interrupt, and a precise sample names
    /// an earlier instruction, which may be in a function that has returned by then.
    pub fn cycles(&self, rate_hz: u64, probe: &impl Probe) -> Result<Vec<Planned>, Obstacle> {
        let wanted = ("cycles", ["cpu-cycles", "cpu_cycles"], config::HW_CPU_CYCLES);
        let events = self
            .on_each_core(wanted, 0, probe, |event| with_stacks(self.sampling(event, rate_hz)))?;
        let counter = |Planned { attr, .. }: &Planned| Attr {
            flags: attr.flags & (flag::EXCLUDE_KERNEL | flag::EXCLUDE_HV | flag::EXCLUDE_GUEST),
            ..Attr {
                kind: attr.kind,
                config: attr.config,
                config1: attr.config1,
                ..Attr::default()
            }
        };
        if probe.any_counts(&events.iter().map(counter).collect::<Vec<_>>()) {
            Ok(events)
        } else {
            Err(Obstacle::new(
                "the cycle counter opens but never counts",
                "enable the virtual PMU in the hypervisor",
            ))
        }
    }

    /// Instructions on every CPU, without stacks: IBS where it may be used, else the cores' counters.
    pub fn instructions(&self, rate_hz: u64, probe: &impl Probe) -> Result<Vec<Planned>, Obstacle> {
        if let Some(ibs) = self.ibs(rate_hz, probe) {
            return Ok(vec![ibs]);
        }
        let wanted = ("instructions", ["instructions", "inst_retired"], config::HW_INSTRUCTIONS);
        self.on_each_core(wanted, self.max_precision, probe, |event| self.sampling(event, rate_hz))
    }

    /// Loads and stores, or in a few words why hardware cannot sample them.
    pub fn accesses(
        &self,
        rate_hz: u64,
        min_latency: Option<u32>,
        probe: &impl Probe,
    ) -> Result<Vec<MemoryEvent>, String> {
        let wish = Wish { loads: true, stores: true, min_latency, pace: Pace::Hertz(rate_hz) };
        let opens =
            &|leader: Option<&Attr>, attr: &Attr, cpu| probe.open_under(leader, attr, Some(cpu));
        let (pmus, cpus, common) = (&self.pmus, &self.cpus, self.common);
        let events = Chooser { pmus, cpus, common, wish, probe: opens }.choose()?;
        if events.iter().any(|event| event.unit == Unit::Ibs && !ibs_has_data(&event.attr, probe)) {
            return Err("IBS reports no addresses before Linux 6.1".into());
        }
        Ok(events)
    }

    fn ibs(&self, rate_hz: u64, probe: &impl Probe) -> Option<Planned> {
        // IBS cannot leave the kernel out by itself; newer kernels filter its samples in software.
        let terms = if self.kernel_refusal.is_some() { "cnt_ctl=1,swfilt=1" } else { "cnt_ctl=1" };
        let attr = self.sampling(&self.pmu("ibs_op")?.encode(terms)?, rate_hz);
        probe.open(&attr, self.cpus.first().copied()).ok()?;
        Some(Planned { name: format!("ibs_op/{terms}/"), attr, cpus: self.cpus.clone() })
    }

    pub fn pmu(&self, name: &str) -> Option<&Pmu> {
        self.pmus.iter().find(|pmu| pmu.name == name)
    }

    fn sampling(&self, event: &Attr, rate_hz: u64) -> Attr {
        Attr {
            kind: event.kind,
            config: event.config,
            config1: event.config1,
            config2: event.config2,
            period: rate_hz,
            sample_type: self.common.sample_type | sample::IP | sample::CPU | sample::PERIOD,
            flags: self.common.flags | flag::FREQ,
            ..self.common
        }
    }

    /// `wanted` is the event's name, its aliases in sysfs, and its generic number.
    fn on_each_core(
        &self,
        (name, aliases, generic): (&str, [&str; 2], u64),
        max_precision: u64,
        probe: &impl Probe,
        complete: impl Fn(&Attr) -> Attr,
    ) -> Result<Vec<Planned>, Obstacle> {
        let cores: Vec<&Pmu> = self.pmus.iter().filter(|pmu| pmu.is_core()).collect();
        let mut uncovered = self.cpus.clone();
        let mut events = Vec::new();
        for pmu in &cores {
            let has = |cpu: &mut u32| pmu.cpus.as_ref().is_none_or(|cpus| cpus.contains(cpu));
            let cpus: Vec<u32> = uncovered.extract_if(.., has).collect();
            let Some(&first) = cpus.first() else { continue };
            let hybrid = cores.len() > 1;
            let event = aliases
                .iter()
                .find_map(|alias| pmu.event(alias))
                .filter(|_| hybrid)
                .unwrap_or(Attr {
                    kind: kind::HARDWARE,
                    config: generic
                        | if hybrid { u64::from(pmu.kind) << config::PMU_TYPE_SHIFT } else { 0 },
                    ..Attr::default()
                });
            let attr = most_precise(
                complete(&event),
                max_precision.min(pmu.max_precision()),
                first,
                probe,
            )
            .map_err(|error| {
                Obstacle::new(
                    format!("the PMU {} cannot sample {name} ({})", pmu.name, error_text(&error)),
                    "in a VM, enable the virtual PMU in the hypervisor",
                )
            })?;
            let name = if hybrid { format!("{}/{name}/", pmu.name) } else { name.to_owned() };
            let precision = "p".repeat(attr.precision() as usize);
            let separator = if precision.is_empty() || hybrid { "" } else { ":" };
            events.push(Planned { name: format!("{name}{separator}{precision}"), attr, cpus });
        }
        if uncovered.is_empty() && !events.is_empty() {
            Ok(events)
        } else {
            Err(Obstacle::new(
                if cores.is_empty() { "the kernel sees no PMU" } else { "some CPUs have no PMU" },
                "in a VM, enable the virtual PMU in the hypervisor, or use a metal instance",
            ))
        }
    }
}

/// An older kernel opens the event and leaves its samples' data fields empty. Opening IBS on a thread
/// came a release after those, so it vouches for a distribution's kernel with an older number.
fn ibs_has_data(attr: &Attr, probe: &impl Probe) -> bool {
    let release = probe.release();
    let numbers = release.split(|letter: char| !letter.is_ascii_digit());
    numbers.map_while(|number| number.parse::<u32>().ok()).ge([6, 1])
        || probe.open(attr, None).is_ok()
}

/// The copy's size is filled in when the event is opened.
fn with_stacks(mut attr: Attr) -> Attr {
    attr.sample_type |= sample::CALLCHAIN;
    attr.sample_regs_user = Registers::perf_mask(Arch::host());
    if attr.sample_regs_user != 0 {
        attr.sample_type |= sample::REGS_USER | sample::STACK_USER;
        attr.sample_stack_user = crate::stack_size::SIZES[0];
    }
    attr
}

/// Tries each precision downwards. Some PMUs insist on leaving out virtual machines' guests.
fn most_precise(attr: Attr, max_precision: u64, cpu: u32, probe: &impl Probe) -> io::Result<Attr> {
    let mut outcome = Err(io::ErrorKind::Unsupported.into());
    for precision in (0..=max_precision).rev() {
        for guests in [0, flag::EXCLUDE_GUEST] {
            let attr =
                Attr { flags: attr.flags | guests | precision << flag::PRECISE_SHIFT, ..attr };
            outcome = probe.open(&attr, Some(cpu)).map(|()| attr);
            if outcome.is_ok() {
                return outcome;
            }
        }
    }
    outcome
}

#[cfg(test)]
#[path = "plan_tests.rs"]
mod tests;
