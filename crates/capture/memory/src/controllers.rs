//! Counts what the memory controllers read and write. They serve the whole machine.

use std::io;

use coreglass_linux::perf::abi::Attr;
use coreglass_linux::perf::{PerfEvent, Scope};
use coreglass_linux::sysfs::{Pmu, Sysfs};

/// What Intel calls its events for reading and writing a line. A controller lists one pair, or one
/// for each sub-channel.
const INTEL_EVENTS: [[&str; 2]; 6] = [
    ["cas_count_read", "cas_count_write"],
    ["cas_count_read_sch0", "cas_count_write_sch0"],
    ["cas_count_read_sch1", "cas_count_write_sch1"],
    ["data_read", "data_write"],
    ["data_reads", "data_writes"],
    ["read", "write"],
];
/// AMD lists none.
const AMD_EVENTS: [&str; 2] = ["event=0x0a,rdwrmask=1", "event=0x0a,rdwrmask=2"];

/// One memory controller of one socket.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Controller {
    /// Its PMU.
    pub name: String,
    /// The CPU that stands for its socket.
    pub cpu: u32,
    /// Pairs of events, for reads and for writes.
    pub events: Vec<[Attr; 2]>,
}

impl Controller {
    /// The node of its CPU, among [`Sysfs::nodes`].
    pub fn node(&self, nodes: &[(u32, Vec<u32>)]) -> Option<u32> {
        nodes.iter().find(|(_, cpus)| cpus.contains(&self.cpu)).map(|&(id, _)| id)
    }
}

/// All that sysfs lists.
pub fn list(sysfs: &Sysfs) -> Vec<Controller> {
    let mut pmus = sysfs.pmus();
    pmus.retain(|pmu| !events(pmu).is_empty());
    // Free-running counters count the same traffic over again.
    let is_free_running = |pmu: &Pmu| pmu.name.contains("free_running");
    if !pmus.iter().all(is_free_running) {
        pmus.retain(|pmu| !is_free_running(pmu));
    }
    let of_pmu = |pmu: Pmu| {
        let cpus = pmu.cpumask.clone().unwrap_or(vec![0]).into_iter();
        cpus.map(move |cpu| Controller { name: pmu.name.clone(), cpu, events: events(&pmu) })
    };
    pmus.into_iter().flat_map(of_pmu).collect()
}

fn events(pmu: &Pmu) -> Vec<[Attr; 2]> {
    if pmu.name.starts_with("amd_umc") {
        Vec::from_iter(pmu.encode(AMD_EVENTS[0]).zip(pmu.encode(AMD_EVENTS[1])).map(Into::into))
    } else if pmu.name.starts_with("uncore_imc") {
        let pair = |[read, write]: &[&str; 2]| Some([pmu.event(read)?, pmu.event(write)?]);
        INTEL_EVENTS.iter().filter_map(pair).collect()
    } else {
        Vec::new()
    }
}

/// A controller that is counting.
#[derive(Debug)]
pub struct Counting {
    /// Which.
    pub controller: Controller,
    events: Vec<[PerfEvent; 2]>,
}

impl Counting {
    /// Starts every controller. It fails with `NotFound` if there is none.
    pub fn start_all(sysfs: &Sysfs) -> io::Result<Vec<Self>> {
        let start = |controller: Controller| {
            let open = |attr| PerfEvent::open(attr, Scope::Machine, Some(controller.cpu));
            let events =
                controller.events.iter().map(|[read, write]| Ok([open(read)?, open(write)?]));
            Ok(Self { events: events.collect::<io::Result<_>>()?, controller })
        };
        match list(sysfs) {
            none if none.is_empty() => Err(io::Error::new(
                io::ErrorKind::NotFound,
                "the kernel lists no memory controller",
            )),
            all => all.into_iter().map(start).collect(),
        }
    }

    /// The 64-byte lines that it has read, and written, since the start.
    pub fn read(&self) -> io::Result<[u64; 2]> {
        self.events.iter().try_fold([0; 2], |[reads, writes], [read, write]| {
            Ok([reads + read.read()?[0], writes + write.read()?[0]])
        })
    }
}
