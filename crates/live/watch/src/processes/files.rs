//! Opens the file behind a mapping when a sample first falls in it, once for all processes.

use std::cell::OnceCell;
use std::rc::Rc;

use coreglass_linux::procfs::Procfs;
use coreglass_perf::convert::find_mapped_file;
use coreglass_perf::record::{FileIdentity, Map};
use coreglass_recorder::modules::Roots;
use foldhash::HashMap;

use crate::code::{CodeFile, Stamp};

/// Mapped code.
pub struct Mapped {
    map: Map,
    time_ns: u64,
    file: OnceCell<Option<Rc<CodeFile>>>,
}

impl Mapped {
    pub fn new(map: Map, time_ns: u64) -> Self {
        Self { map, time_ns, file: OnceCell::new() }
    }
}

#[derive(Default)]
pub struct Files {
    /// Those with a build id, which alone is sure to mean the same file to another process.
    by_identity: HashMap<FileIdentity, Option<Stamp>>,
    /// Each with whether it has been asked for since the last sweep.
    open: HashMap<Option<Stamp>, (Rc<CodeFile>, bool)>,
}

impl Files {
    /// The file and the offset in it of `address`, for the first of `relatives`.
    pub fn locate(
        &mut self,
        procfs: &Procfs,
        relatives: &[u32],
        Mapped { map, time_ns, file }: &Mapped,
        address: u64,
    ) -> Option<(Rc<CodeFile>, u64)> {
        let open = || {
            let known = self.by_identity.get(&map.file).and_then(|stamp| self.open.get_mut(stamp));
            if let Some((file, is_wanted)) = known.filter(|known| known.0.is_unchanged()) {
                *is_wanted = true;
                return Some(file.clone());
            }
            let path = map.file.path.as_os_str();
            let has_file = path == "[vdso]"
                || matches!(path.as_encoded_bytes(), [b'/', next, ..] if *next != b'/');
            let mut roots = relatives.iter().filter_map(|&id| Roots::default().of(procfs, id));
            let root = has_file.then(|| roots.next().unwrap_or_default())?;
            let found =
                find_mapped_file(procfs, (*time_ns, *relatives.first()?, map), &root).ok()?;
            let file = CodeFile::new(found);
            self.by_identity
                .extend((!map.file.build_id.is_empty()).then(|| (map.file.clone(), file.stamp)));
            Some(self.open.entry(file.stamp).or_insert((Rc::new(file), true)).0.clone())
        };
        Some((file.get_or_init(open).clone()?, (address - map.start).checked_add(map.offset)?))
    }

    /// Closes those that are out of use, as an open file keeps its container's file system mounted.
    pub fn sweep(&mut self) {
        self.open
            .retain(|_, (file, is_wanted)| std::mem::take(is_wanted) || Rc::strong_count(file) > 1);
        self.by_identity.retain(|_, stamp| self.open.contains_key(stamp));
    }
}
