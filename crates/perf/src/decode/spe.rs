//! Turns SPE's records into samples. They seldom name their thread, so the kernel's records tell.

use std::collections::VecDeque;

use coreglass_memory::spe::{self, Clock};
use coreglass_model::event::{Cut, LossCause};
use foldhash::HashMap;

use crate::record::{Body, RawAccess, RawSample, Record};

/// How many turns on a CPU are remembered while their packets have not come.
const MAX_TURNS: usize = 1 << 16;

/// A process and a thread.
type Task = (u32, u32);

/// One buffer's worth of packets.
pub struct Packets<'a> {
    /// The bytes.
    pub bytes: &'a [u8],
    /// The id of their source.
    pub source: u32,
    /// How many operations a record stands for.
    pub period: u64,
    /// The CPU, if the buffer is a CPU's.
    pub cpu: Option<u32>,
    /// The thread, if nothing else says.
    pub tid: Option<u32>,
    /// How to read their times.
    pub clock: Option<Clock>,
    /// See [`spe::has_common_sources`].
    pub has_common_sources: bool,
}

#[derive(Default)]
struct Turns {
    /// Who was on the CPU until when.
    ended: VecDeque<(u64, Task)>,
    current: Option<Task>,
}

/// Who ran where.
#[derive(Default)]
pub struct Occupancy {
    cpus: HashMap<u32, Turns>,
    process_of: HashMap<u32, u32>,
}

impl Occupancy {
    /// The record's thread was on `cpu` from its time, or else until then.
    pub fn note_turn(&mut self, cpu: u32, record: &Record, begins: bool) {
        let (turns, task) = (self.cpus.entry(cpu).or_default(), (record.pid, record.tid));
        turns.current = Some(task);
        if !begins {
            if turns.ended.len() == MAX_TURNS {
                turns.ended.pop_front();
            }
            let at = turns.ended.partition_point(|&(time_ns, _)| time_ns <= record.time_ns);
            turns.ended.insert(at, (record.time_ns, task));
        }
        self.note_thread(record);
    }

    pub fn note_thread(&mut self, record: &Record) {
        self.process_of.insert(record.tid, record.pid);
    }

    fn task(&self, packets: &Packets, named: Option<u32>, time_ns: u64) -> Task {
        let of_thread = |tid| (self.process_of.get(&tid).copied().unwrap_or(tid), tid);
        let on_cpu = || {
            let Turns { ended, current } = self.cpus.get(&packets.cpu?)?;
            let turn = ended.get(ended.partition_point(|&(end_ns, _)| end_ns < time_ns));
            turn.map(|&(_, task)| task).or(*current)
        };
        named.map(of_thread).or_else(on_cpu).or(packets.tid.map(of_thread)).unwrap_or_default()
    }

    /// A record with no time of its own gets `latest_ns`.
    pub fn decode(&self, packets: &Packets, latest_ns: u64, mut visit: impl FnMut(Record)) {
        let lost = spe::decode(packets.bytes, |record| {
            let time = packets.clock.zip(record.ticks).map(|(clock, ticks)| clock.time_ns(ticks));
            let time_ns = time.unwrap_or(latest_ns);
            let (pid, tid) = self.task(packets, record.tid, time_ns);
            let access = RawAccess {
                address: record.address.unwrap_or(0),
                source: record.data_source(packets.has_common_sources),
                latency_cycles: record.latency_cycles.unwrap_or(0),
                physical_address: record.physical_address.unwrap_or(0),
            };
            let sample = RawSample {
                source: packets.source,
                address: record.instruction,
                in_kernel: record.in_kernel,
                exact: true,
                weight: packets.period,
                cpu: packets.cpu,
                without_snapshot: Cut::NotRecorded,
                access: Some(access),
                ..RawSample::default()
            };
            visit(Record { time_ns, pid, tid, body: Body::Sample(Box::new(sample)) });
        });
        if lost > 0 {
            let body = Body::Lost { count: lost, cause: LossCause::Malformed };
            visit(Record { time_ns: latest_ns, pid: 0, tid: 0, body });
        }
    }
}
