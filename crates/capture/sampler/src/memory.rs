//! What the views of memory need beside samples: the heap, the nodes and the controllers.

use coreglass_heap::{LIBRARY, LOG_VARIABLE, Log, NAME, Purpose};
use coreglass_linux::error_text;
use coreglass_linux::sysfs::Sysfs;
use coreglass_linux::system::page_size;
use coreglass_memory::controllers::Counting;
use coreglass_model::caveat::Caveat;
use coreglass_model::event::{Event, Node, Topology, Traffic};
use coreglass_model::units::SECOND;
use coreglass_perf::convert::{MemoryOptions, Placement};
use coreglass_recorder::preload::Preload;
use coreglass_recorder::{Error, Recording, Run, Source, Stop};

use crate::{Options, Target};

const TRAFFIC_INTERVAL_NS: u64 = SECOND / 4;

/// How to record which data is accessed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Memory {
    /// Hardware is to sample only loads that take at least so many cycles.
    pub min_latency: Option<u32>,
}

/// Which of a command's heap blocks are followed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Allocations {
    /// No hook is loaded.
    None,
    /// Small ones are sampled while a thread allocates very often.
    Sampled,
    /// Every one.
    All,
}

/// The log of the target's allocations, or why there is none if a view will miss that.
pub fn prepare_heap(options: &Options, preload: &mut Preload) -> Result<Option<Log>, Caveat> {
    let purpose = match options {
        Options { heap: true, .. } => Purpose::Census,
        Options { memory: Some(_), .. } => Purpose::Sites,
        Options { working_set_interval_ns: Some(_), .. } => Purpose::LargeSites,
        _ => return Ok(None),
    };
    let log = match (options.allocations, &options.target) {
        (Allocations::None, _) => Err("allocations were not followed".into()),
        (allocations, Target::Command(_)) => Log::create(purpose, allocations == Allocations::All)
            .and_then(|(log, file)| preload.add(NAME, LIBRARY, LOG_VARIABLE, file).map(|()| log))
            .map_err(|error| {
                format!("the allocation hook could not be set up ({})", error_text(&error))
            }),
        _ => {
            Err("the allocation hook can only be loaded into a command that coreglass starts"
                .into())
        }
    };
    log.map(Some).map_err(|cause| Caveat::HeapUnfollowed { cause })
}

/// What the converter needs. It adds what the recording must say to `opening`.
pub fn follow(sysfs: &Sysfs, has_accesses: bool, opening: &mut Vec<Event>) -> MemoryOptions {
    let nodes: Vec<_> = sysfs.nodes().into_iter().map(|(id, cpus)| Node { id, cpus }).collect();
    let placement = match &nodes[..] {
        [only] => Placement::OneNode(only.id),
        _ => Placement::Ask,
    };
    let line_size = sysfs.caches().first().and_then(|cache| cache.line_size).unwrap_or(0);
    opening.push(Topology { nodes, line_size, page_size: page_size() as u32 }.into());
    MemoryOptions { computes: !has_accesses, placement }
}

/// The memory controllers, each with its counts when it was last read.
pub struct Controllers {
    all: Vec<(Counting, [u64; 2])>,
    /// Unset until the recording has begun.
    last_ns: Option<u64>,
}

impl Controllers {
    /// `None` where there are none, or we may not count them. `doctor` says which.
    pub fn start(sysfs: &Sysfs) -> Option<Self> {
        let all = Counting::start_all(sysfs)
            .ok()?
            .into_iter()
            .map(|counting| (counting, [0; 2]))
            .collect();
        Some(Self { all, last_ns: None })
    }

    fn read(&mut self, recording: &Recording) {
        let time_ns = recording.now_ns();
        let traffic = |(counting, last): &mut (Counting, [u64; 2])| {
            let now = counting.read().ok()?;
            let before = std::mem::replace(last, now);
            Some(Event::from(Traffic {
                time_ns,
                name: counting.controller.name.clone(),
                cpu: counting.controller.cpu,
                reads: now[0].wrapping_sub(before[0]),
                writes: now[1].wrapping_sub(before[1]),
            }))
        };
        let events = Vec::from_iter(self.all.iter_mut().filter_map(traffic));
        if self.last_ns.replace(time_ns).is_some() {
            recording.write_all(events);
        }
    }
}

impl Source for Controllers {
    fn attend(&mut self, run: &mut Run) -> Result<(), Error> {
        let is_due = |last_ns| run.recording.now_ns() >= last_ns + TRAFFIC_INTERVAL_NS;
        if self.last_ns.map_or(run.is_past_delay(), is_due) {
            self.read(&run.recording);
        }
        Ok(())
    }

    fn stop(&mut self, run: &mut Run, _: Stop) {
        self.read(&run.recording);
    }
}
