//! Gives samples to the members of a group, which `perf record -e '{leader,member}:S'` only reads at each
//! sample of the leader.

use coreglass_linux::perf::abi::flag;
use foldhash::HashMap;

use super::metadata::Metadata;
use crate::record::{Body, RawSample, Record};

/// The last count of each event's id. Each thread that has inherited an event has its own.
#[derive(Default)]
pub struct Groups(HashMap<(u64, u32), u64>);

impl Groups {
    /// A sample for each other member that has counted since the last, with that as its weight.
    pub fn members(&mut self, metadata: &Metadata, record: &mut Record) -> Vec<Record> {
        let Body::Sample(leader) = &mut record.body else { return Vec::new() };
        let counts = std::mem::take(&mut leader.counts);
        let member = |(event_id, count): (u64, u64)| {
            let index = metadata.decoder.event_of(event_id)?;
            let tid = if metadata.events.get(index)?.0.has(flag::INHERIT) { record.tid } else { 0 };
            let last = self.0.insert((event_id, tid), count).unwrap_or(0);
            // A thread's id may come again, and then counts from nothing.
            let (source, weight) = (index as u32 + 1, count.checked_sub(last).unwrap_or(count));
            (source != leader.source && weight > 0).then(|| {
                let sample = RawSample {
                    source,
                    event_id,
                    weight,
                    exact: false,
                    access: None,
                    ..(**leader).clone()
                };
                Record {
                    time_ns: record.time_ns,
                    pid: record.pid,
                    tid: record.tid,
                    body: Body::Sample(sample.into()),
                }
            })
        };
        counts.into_iter().filter_map(member).collect()
    }
}
