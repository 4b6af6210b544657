//! Drops one of two samples that different events took of the same stretch of time.

use std::ops::Range;

use coreglass_perf::Decoder;
use coreglass_perf::record::{RawSample, Record};
use foldhash::HashMap;

use super::descriptors::{FOR_INTERPRETERS, Role};

/// For each CPU and each of the decoder's events, the id of the first copy that was heard from.
type FirstHeard = HashMap<(Option<u32>, usize), u64>;

pub struct Duplicates {
    /// The role of each of the decoder's events.
    roles: Vec<Role>,
    /// When the samples of each stack size count. Two sizes run at once during a change.
    current_ns: [Range<u64>; FOR_INTERPRETERS + 1],
    /// By thread. One that is born while we attach may both inherit events and get its own.
    first_heard: Option<HashMap<u32, FirstHeard>>,
}

impl Duplicates {
    /// `by_thread` says that events were opened one by one on running threads.
    pub fn new(roles: Vec<Role>, by_thread: bool) -> Self {
        Self {
            roles,
            current_ns: [const { 0..u64::MAX }; _],
            first_heard: by_thread.then(HashMap::default),
        }
    }

    pub fn replace_size(&mut self, old: usize, new: usize, time_ns: u64) {
        self.current_ns[old].end = time_ns;
        self.current_ns[new] = time_ns..u64::MAX;
    }

    pub fn forget(&mut self, tid: u32) {
        if let Some(first_heard) = &mut self.first_heard {
            first_heard.remove(&tid);
        }
    }

    pub fn role(&self, decoder: &Decoder, sample: &RawSample) -> Option<Role> {
        decoder.event_of(sample.event_id).map(|event| self.roles[event])
    }

    pub fn keeps(&mut self, decoder: &Decoder, record: &Record, sample: &RawSample) -> bool {
        let Some(event) = decoder.event_of(sample.event_id) else { return true };
        !matches!(self.roles[event], Role::Time(size) if !self.current_ns[size].contains(&record.time_ns))
            && self.first_heard.as_mut().is_none_or(|first| {
                let events = first.entry(record.tid).or_default();
                *events.entry((sample.cpu, event)).or_insert(sample.event_id) == sample.event_id
            })
    }
}
