//! One program in one process: its mappings, and its samples of this interval.

use std::rc::Rc;

use coreglass_linux::procfs::Procfs;
use coreglass_linux::system::monotonic_ns;
use coreglass_model::units::SECOND;
use coreglass_perf::record::{Map, RawSample};
use coreglass_symbols::AddressSpace;

use super::files::Mapped;
use crate::code::{CodeFile, Snapshot};
use crate::evidence::{Evidence, Origin};
use crate::interval::Row;

/// For samples that the kernel names no process for, or whose process was gone when we looked.
const UNKNOWN: &str = "[unknown]";

#[derive(Default)]
pub struct Process {
    pub row: Row,
    pub parent: u32,
    pub active_ns: u64,
    /// It has mappings that no record has told us of.
    pub is_stale: bool,
    /// Shared with its parent until either maps more.
    space: Rc<AddressSpace<Rc<Mapped>>>,
    read_maps_ns: u64,
    /// Samples of code that has no file, each with its weight and exactness, and a thread of theirs.
    unread: (Vec<(u64, u64, bool)>, u32),
    /// The kernel's own count of its time there, as last read.
    system_ns: Option<u64>,
}

impl Process {
    /// One that was running before we looked.
    pub fn load(procfs: &Procfs, serial: u64, pid: u32, time_ns: u64) -> Self {
        let stat = procfs.process_stat(pid);
        let name = stat.as_ref().map_or(UNKNOWN.into(), |stat| stat.name.clone());
        Self {
            row: Row { serial, pid, name, ..Row::default() },
            parent: stat.as_ref().map_or(0, |stat| stat.parent),
            system_ns: stat.map(|stat| stat.system_ns),
            active_ns: time_ns,
            is_stale: true,
            ..Self::default()
        }
    }

    /// `tid` is the thread that has forked.
    pub fn forked(
        &mut self,
        procfs: &Procfs,
        tid: u32,
        (serial, pid): (u64, u32),
        time_ns: u64,
    ) -> Self {
        if self.is_stale {
            self.read_maps(procfs, tid);
        }
        Self {
            row: Row { serial, pid, name: self.row.name.clone(), ..Row::default() },
            parent: self.row.pid,
            space: self.space.clone(),
            system_ns: Some(0),
            active_ns: time_ns,
            ..Self::default()
        }
    }

    pub fn executed(&self, serial: u64, name: String, time_ns: u64) -> Self {
        Self {
            row: Row { serial, pid: self.row.pid, name, ..Row::default() },
            parent: self.parent,
            system_ns: self.system_ns,
            active_ns: time_ns,
            ..Self::default()
        }
    }

    pub fn map(&mut self, map: Map, time_ns: u64) {
        Rc::make_mut(&mut self.space)
            .insert(map.start..map.end, Rc::new(Mapped::new(map, time_ns)));
    }

    fn read_maps(&mut self, procfs: &Procfs, tid: u32) {
        (self.read_maps_ns, self.is_stale) = (monotonic_ns(), false);
        for mapping in coreglass_recorder::moved_text::code_maps(procfs, tid) {
            self.map(mapping.into(), self.read_maps_ns);
        }
    }

    pub fn mapped_at(
        &mut self,
        procfs: &Procfs,
        tid: u32,
        address: u64,
        time_ns: u64,
    ) -> Option<Rc<Mapped>> {
        // `mremap` moves code without a record.
        let is_doubtful = self.is_stale || self.space.get(address).is_none();
        if is_doubtful && time_ns > self.read_maps_ns + SECOND {
            self.read_maps(procfs, tid);
        }
        self.space.get(address).cloned()
    }

    /// Gives whether it is the first to wait for [`Self::read_generated_code`].
    pub fn add(
        &mut self,
        tid: u32,
        place: Option<(Rc<CodeFile>, u64)>,
        sample: &RawSample,
    ) -> bool {
        let Some((file, offset)) = place else {
            self.unread.0.push((sample.address, sample.weight, sample.exact));
            self.unread.1 = tid;
            return self.unread.0.len() == 1;
        };
        let all = &mut self.row.evidence;
        let is_of_file = |evidence: &Evidence| matches!(&evidence.origin, Origin::File(known) if Rc::ptr_eq(known, &file));
        let index = all.iter().position(is_of_file).unwrap_or(all.len());
        all.extend((index == all.len()).then(|| Evidence::new(Origin::File(file))));
        all[index].add(offset, sample.weight, sample.exact);
        false
    }

    /// Copies the code of the waiting samples. Where it has changed, they start new evidence.
    pub fn read_generated_code(&mut self) {
        let (samples, tid) = std::mem::take(&mut self.unread);
        let read = |id| Snapshot::take(id, samples.iter().map(|sample| sample.0));
        // The sampled thread may have ended, and so may the first.
        let newer = [tid, self.row.pid]
            .into_iter()
            .map(read)
            .find(|snapshot| !snapshot.is_empty())
            .unwrap_or_default();
        let all = &mut self.row.evidence;
        let latest = all.iter().rposition(|mapping| matches!(mapping.origin, Origin::Memory(_)));
        let index = match latest.map(|index| (index, &mut all[index].origin)) {
            Some((index, Origin::Memory(older))) if older.agrees_with(&newer) => {
                older.absorb(newer);
                index
            }
            _ => {
                all.push(Evidence::new(Origin::Memory(newer)));
                all.len() - 1
            }
        };
        samples
            .into_iter()
            .for_each(|(address, weight, exact)| all[index].add(address, weight, exact));
    }

    /// For where the kernel may not be sampled. Gives whether the process is still there.
    pub fn count_kernel_time(&mut self, procfs: &Procfs) -> bool {
        let now_ns = procfs.process_stat(self.row.pid).map(|stat| stat.system_ns);
        self.row.kernel_ns +=
            now_ns.zip(self.system_ns).map_or(0, |(now, then)| now.saturating_sub(then));
        self.system_ns = now_ns;
        now_ns.is_some()
    }

    /// What it has done since the last time, if anything.
    pub fn take_row(&mut self) -> Option<Row> {
        // Its memory is another program's by now.
        self.row.undecoded_samples += self.unread.0.drain(..).len() as u64;
        (self.row.samples > 0 || self.row.cpu_ns() > 0).then(|| {
            let Row { serial, pid, .. } = self.row;
            let fresh = Row { serial, pid, name: self.row.name.clone(), ..Row::default() };
            std::mem::replace(&mut self.row, fresh)
        })
    }
}
