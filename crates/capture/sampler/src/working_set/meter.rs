//! Reads and clears the accessed bits of a target's processes.

use std::collections::BTreeMap;
use std::io;

use coreglass_linux::error_text;
use coreglass_linux::procfs::Procfs;
use coreglass_linux::smaps::Usage;
use coreglass_linux::system::{monotonic_ns, page_size};
use coreglass_model::caveat::{self, Caveat};
use coreglass_model::event::{Event, Touched, TouchedRegion};

use crate::Target;

/// What has been seen of one process in this interval.
#[derive(Default)]
struct Seen {
    /// A thread that was alive.
    tid: u32,
    name: String,
    time_ns: u64,
    regions: Vec<TouchedRegion>,
}

pub struct Meter {
    procfs: Procfs,
    target: Target,
    /// The recording's time zero.
    zero_ns: u64,
    pub interval_ns: u64,
    pub resets: u32,
    began_ns: u64,
    processes: BTreeMap<u32, Seen>,
    /// Each with whether it has been recorded.
    caveats: Vec<Caveat>,
    /// How many of those are in the recording.
    recorded_caveats: usize,
}

impl Meter {
    pub fn new(procfs: Procfs, target: Target, zero_ns: u64, interval_ns: u64) -> Self {
        let (processes, caveats) = Default::default();
        Self {
            procfs,
            target,
            zero_ns,
            interval_ns,
            resets: 0,
            began_ns: zero_ns,
            processes,
            caveats,
            recorded_caveats: 0,
        }
    }

    /// When the interval ends.
    pub fn due_ns(&self) -> u64 {
        self.began_ns + self.interval_ns
    }

    /// Reads the bits, and leaves them as they are.
    pub fn look(&mut self) {
        for pid in self.target.members(&self.procfs) {
            // The first thread may have ended before the others.
            let read = |tid| Some((tid, self.procfs.page_usage(tid)));
            let has_answer = |(_, usage): &(u32, io::Result<Vec<Usage>>)| match usage {
                Ok(mappings) => !mappings.is_empty(),
                Err(error) => error.kind() == io::ErrorKind::PermissionDenied,
            };
            let others = || self.procfs.threads(pid).into_iter().filter_map(read).find(has_answer);
            match read(pid).filter(has_answer).or_else(others) {
                Some((tid, Ok(mappings))) => self.take(pid, tid, &mappings),
                Some((_, Err(error))) => self.note_refusal(&error),
                None => {}
            }
        }
    }

    fn take(&mut self, pid: u32, tid: u32, mappings: &[Usage]) {
        let seen = self.processes.entry(pid).or_default();
        let name = self.procfs.stat(pid).map_or(seen.name.clone(), |stat| stat.name);
        // What has been unmapped since the last look was still touched, unless by another program.
        seen.regions.retain(|region| {
            let next = mappings.partition_point(|usage| usage.mapping.end <= region.start);
            let is_gone = mappings
                .get(next)
                .is_none_or(|later| later.mapping.start >= region.start + region.size);
            is_gone && name == seen.name
        });
        seen.regions.extend(regions(mappings));
        (seen.tid, seen.name, seen.time_ns) = (tid, name, monotonic_ns());
    }

    /// The interval, as far as it has been looked at.
    pub fn events(&mut self) -> Vec<Event> {
        let touched = |(&pid, seen): (&u32, &Seen)| Touched {
            start_ns: self.began_ns.saturating_sub(self.zero_ns),
            end_ns: seen.time_ns.saturating_sub(self.zero_ns),
            pid,
            process: seen.name.clone(),
            page_size: page_size() as u32,
            regions: seen.regions.clone(),
            resets: self.resets,
            short: seen.time_ns.saturating_sub(self.began_ns) < self.interval_ns / 2,
        };
        let mut events: Vec<_> = self.processes.iter().map(touched).map(Event::from).collect();
        let recorded = std::mem::replace(&mut self.recorded_caveats, self.caveats.len());
        events.extend(self.caveats[recorded..].iter().cloned().map(Event::from));
        events
    }

    /// Clears the bits of the processes that have been seen.
    pub fn begin_interval(&mut self) {
        for Seen { tid, .. } in std::mem::take(&mut self.processes).into_values() {
            let mut outcome = self.procfs.clear_accessed_bits(tid);
            if self.procfs.uses_soft_dirty_bits(tid) {
                caveat::merge(&mut self.caveats, [Caveat::SoftDirtyBits]);
            } else {
                outcome = outcome.and_then(|()| self.procfs.flush_translations(tid));
            }
            // Any other failure is that of a process which has ended.
            if let Err(error) = outcome
                && self.procfs.stat(tid).is_some_and(|stat| !"ZX".contains(stat.state))
            {
                self.note_refusal(&error);
            }
        }
        self.began_ns = monotonic_ns();
    }

    fn note_refusal(&mut self, error: &io::Error) {
        caveat::merge(&mut self.caveats, [Caveat::PagesUnreadable { cause: error_text(error) }]);
    }
}

fn regions(mappings: &[Usage]) -> impl Iterator<Item = TouchedRegion> {
    let page = page_size() as u64;
    let region = move |(index, usage): (usize, &Usage)| {
        let Usage { mapping, touched, resident, huge } = usage;
        // A file's zeroed variables follow its others, with no name of their own.
        let before = index.checked_sub(1).map(|index| &mappings[index].mapping);
        let file = before.filter(|earlier| {
            earlier.changeable && earlier.inode != 0 && earlier.end == mapping.start
        });
        let path = &file.filter(|_| mapping.path.as_os_str().is_empty()).unwrap_or(mapping).path;
        TouchedRegion {
            path: path.to_string_lossy().into_owned(),
            start: mapping.start,
            size: mapping.end - mapping.start,
            pages: touched / page,
            resident_pages: resident / page,
            huge: *huge,
        }
    };
    let all = mappings.iter().enumerate().filter(|(_, usage)| usage.touched > 0).map(region);
    all.filter(|region| {
        ![coreglass_heap::NAME, coreglass_enclave::NAME]
            .iter()
            .any(|name| region.path.contains(name))
    })
}
