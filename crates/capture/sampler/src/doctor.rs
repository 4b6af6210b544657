//! What this machine lets coreglass do, found by trying each thing as a recording would.

use std::io;

use coreglass_linux::launch::Child;
use coreglass_linux::perf::{self, PerfEvent, Scope};
use coreglass_linux::procfs::Procfs;
use coreglass_linux::signals::Signals;
use coreglass_linux::sysfs::Sysfs;
use coreglass_memory::controllers::Counting;
use coreglass_model::units::{counted, size};
use coreglass_recorder::threads::{Home, Interest, Threads};

use crate::Obstacle;
use crate::access::{self, Need};
use crate::events::choice::accesses_obstacle;
use crate::events::plan::{Kernel, Planned, Planner};
use crate::events::{DEFAULT_RATE_HZ, rings};

/// One thing that a machine may or may not allow.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Capability {
    /// Its name in JSON and CSV, which never changes.
    pub name: &'static str,
    /// What it gives the user.
    pub purpose: &'static str,
    /// Any detail of what the machine has, or what is in the way.
    pub status: Result<String, Obstacle>,
}

/// The outcome of all checks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Diagnosis {
    /// What `record` would do for a command, in one sentence.
    pub verdict: String,
    /// Each check.
    pub capabilities: Vec<Capability>,
}

/// Runs the checks. They touch no process but this one and a child that runs nothing.
pub fn diagnose() -> Diagnosis {
    let procfs = Procfs::default();
    let ptrace = trace_a_child()
        .map(|()| String::new())
        .map_err(|error| access::ptrace_obstacle(&procfs, &error));
    let refusal = |need, error: &io::Error| {
        access::perf_obstacle(&procfs, need, error, perf::is_filtered_or_absent())
    };
    let planner = Planner::new(&Sysfs::default(), &Kernel(Scope::Caller))
        .map_err(|error| refusal(Need::OwnProcesses, &error));
    let with_perf = |check: &dyn Fn(&Planner) -> Result<String, Obstacle>| {
        check(planner.as_ref().map_err(Clone::clone)?)
    };

    let timer = with_perf(&|_| Ok(String::new()));
    let cycles = with_perf(&|planner| {
        planner.cycles(DEFAULT_RATE_HZ, &Kernel(Scope::Caller)).map(|events| names(&events))
    });
    let rings = with_perf(&ring_buffers);
    let verdict = match (&cycles, &timer, &ptrace) {
        (Ok(events), ..) => format!("record will sample with hardware counters ({events})"),
        (_, Ok(_), _) => {
            "record will sample with the kernel's timer, which gives every view".into()
        }
        (.., Ok(_)) => {
            "record will sample a command through ptrace; -p, --cgroup and --all need perf events"
                .into()
        }
        _ => "record cannot work here until perf events or ptrace are allowed".into(),
    };
    let kernel = with_perf(&|planner| match &planner.kernel_refusal {
        Some(error) => Err(refusal(Need::Kernel, error)),
        None => Ok(String::new()),
    });
    let machine = with_perf(&|planner| {
        let opened =
            PerfEvent::open(&planner.idle_event(), Scope::Machine, planner.cpus().first().copied());
        opened.map(|_| String::new()).map_err(|error| refusal(Need::Machine, &error))
    });
    let inspection = access::inspection_obstacle(&procfs).map_or(Ok(String::new()), Err);
    let accesses = with_perf(&|planner| {
        let events = planner.accesses(DEFAULT_RATE_HZ, None, &Kernel(Scope::Caller));
        let names = events.map_err(accesses_obstacle)?.into_iter().map(|event| event.name);
        Ok(names.collect::<Vec<_>>().join(", "))
    });
    let controllers = with_perf(&|_| match Counting::start_all(&Sysfs::default()) {
        Ok(all) => Ok(counted(all.len() as u64, "controller")),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Err(Obstacle::new(
            "the kernel lists no memory controller",
            "use a metal machine with an Intel CPU, or an AMD one from Zen 4 on",
        )),
        Err(error) => Err(refusal(Need::Machine, &error)),
    });
    let capabilities = [
        ("perf-events", "timer samples and exact off-CPU time", timer),
        ("hardware-counters", "samples by cycles and by instructions", cycles),
        ("precise-samples", "the very instruction, by PEBS or IBS", with_perf(&precise_samples)),
        ("kernel-samples", "time and stacks in the kernel", kernel),
        ("kernel-symbols", "names of kernel functions", kernel_symbols(&procfs)),
        ("whole-machine", "--all, and all of a --cgroup", machine),
        ("ring-buffers", "room for samples with deep stacks", rings),
        ("ptrace", "trace, and sampling where perf events are denied", ptrace),
        ("inspect-running", "trace -p; blocked stacks and JIT code with record -p", inspection),
        ("memory-samples", "level and latency with --memory; addresses need no hardware", accesses),
        ("memory-controllers", "reads and writes of each memory controller", controllers),
        ("numa-nodes", "local and remote shares with --memory", Ok(nodes(&Sysfs::default()))),
        ("sgx", "AEX and paging with --enclave; calls need no hardware", sgx()),
    ];
    let capabilities =
        capabilities.map(|(name, purpose, status)| Capability { name, purpose, status });
    Diagnosis { verdict, capabilities: capabilities.into() }
}

fn names(events: &[Planned]) -> String {
    events.iter().map(|event| event.name.as_str()).collect::<Vec<_>>().join(", ")
}

fn nodes(sysfs: &Sysfs) -> String {
    let described = sysfs.nodes().into_iter().map(|(id, cpus)| match cpus.len() {
        0 => format!("node {id} with no CPU"),
        count => format!("node {id} with {}", counted(count as u64, "CPU")),
    });
    described.collect::<Vec<_>>().join(", ")
}

fn sgx() -> Result<String, Obstacle> {
    let devices = ["/dev/sgx_enclave", "/dev/sgx/enclave", "/dev/isgx"];
    let device = devices.into_iter().find(|device| std::path::Path::new(device).exists());
    device.map(String::from).ok_or_else(|| {
        Obstacle::new(
            "there is no /dev/sgx_enclave",
            "use an Intel CPU with SGX switched on, and Linux 5.11 or later",
        )
    })
}

fn precise_samples(planner: &Planner) -> Result<String, Obstacle> {
    let events = planner.instructions(DEFAULT_RATE_HZ, &Kernel(Scope::Caller))?;
    let ibs = planner.pmu("ibs_op").map(|pmu| pmu.kind);
    if events.iter().all(|event| event.attr.precision() > 0 || Some(event.attr.kind) == ibs) {
        Ok(names(&events))
    } else if ibs.is_some() {
        Err(Obstacle::new(
            "this kernel opens IBS only with privileges, or not for one process",
            "use sudo on Linux 6.2 or later, or a kernel whose ibs_op has the swfilt option",
        ))
    } else {
        Err(Obstacle::new(
            "the PMU has no precise mode, or the hypervisor hides it",
            "use an Intel or AMD metal machine",
        ))
    }
}

fn ring_buffers(planner: &Planner) -> Result<String, Obstacle> {
    match rings::map(planner)?.samples.first().map_or(0, perf::Ring::size) {
        ring_size @ rings::USUAL.. => Ok(format!("{} a CPU", size(ring_size as u64))),
        _ => Err(rings::locked_memory_obstacle()),
    }
}

fn kernel_symbols(procfs: &Procfs) -> Result<String, Obstacle> {
    let Err(error) = coreglass_symbols::kernel::address_of(procfs, "_stext") else {
        return Ok(String::new());
    };
    Err(match procfs.sysctl("kernel/kptr_restrict") {
        _ if error.kind() == io::ErrorKind::NotFound => {
            Obstacle::new("there is no /proc/kallsyms", "use a kernel built with CONFIG_KALLSYMS")
        }
        Some(2) => Obstacle::new(
            "kernel.kptr_restrict is 2",
            "run: sudo sysctl kernel.kptr_restrict=1, and use sudo",
        ),
        _ => Obstacle::new(
            "/proc/kallsyms hides its addresses from this user",
            "use sudo, or grant cap_syslog",
        ),
    })
}

/// The child is never released, so it ends without running anything.
fn trace_a_child() -> io::Result<()> {
    let signals = Signals::take_over()?;
    let child = Child::suspended(&["true".into()], &[], &signals)?;
    Threads::start(Home::Process, None)?.seize(child.pid(), Interest::Samples).map(drop)
}
