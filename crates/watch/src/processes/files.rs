//! Opens the file behind a mapping when a sample first falls in it, once for all processes.

use std::cell::OnceCell;
use std::rc::Rc;

use coreglass_linux::procfs::Procfs;
use coreglass_perf::convert::{Roots, find_mapped_file};
use coreglass_perf::record::{FileIdentity, Map};
use foldhash::HashMap;

use crate::code::CodeFile;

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

/// Each with whether it has been asked for since the last sweep.
#[derive(Default)]
pub struct Files(HashMap<FileIdentity, (Rc<CodeFile>, bool)>);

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
            if let Some((file, is_wanted)) = self.0.get_mut(&map.file) {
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
            let file = Rc::new(CodeFile::new(found));
            // Only a build id is sure to mean the same file to another process.
            if !map.file.build_id.is_empty() {
                self.0.insert(map.file.clone(), (file.clone(), true));
            }
            Some(file)
        };
        Some((file.get_or_init(open).clone()?, (address - map.start).checked_add(map.offset)?))
    }

    /// Closes those that are out of use, as an open file keeps its container's file system mounted.
    pub fn sweep(&mut self) {
        self.0
            .retain(|_, (file, is_wanted)| std::mem::take(is_wanted) || Rc::strong_count(file) > 1);
    }
}
