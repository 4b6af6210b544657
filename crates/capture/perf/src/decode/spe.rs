//! Turns SPE's records into samples. They seldom name their thread, so the kernel's records tell.

use coreglass_memory::spe::{self, Clock, Sources};
use coreglass_model::event::{Cut, LossCause};

use super::occupancy::{Occupancy, Task};
use crate::record::{Body, RawAccess, RawSample, Record};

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
    /// How to read their source codes.
    pub sources: Sources,
}

impl Occupancy {
    fn task(&self, packets: &Packets, named: Option<u32>, time_ns: u64) -> Task {
        let of_thread = |tid| self.of_thread(tid);
        let on_cpu = || self.on_cpu(packets.cpu?, time_ns);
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
                source: record.data_source(packets.sources),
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
