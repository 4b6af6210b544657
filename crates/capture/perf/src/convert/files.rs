//! Finds the file behind a mapping record, on this machine or among those that came with a file.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use coreglass_linux::files::{Root, undeleted};
use coreglass_linux::procfs::Procfs;
use coreglass_linux::system::wall_time;
use coreglass_model::bytes::hex;
use coreglass_recorder::modules::{FileIdentity, Found, Wanted};
use coreglass_symbols::elf::Binary;

use super::FileOrigin;
use crate::record::Map;

/// The file that a thread of this machine mapped at `time_ns`, when `root` was its `/`.
pub fn find_mapped_file(
    procfs: &Procfs,
    (time_ns, tid, map): (u64, u32, &Map),
    root: &Arc<Root>,
) -> Result<Found, String> {
    let (identity, range) = (&map.file, map.start..map.end);
    Wanted { identity, range, root, mapped_at: wall_time(time_ns) }.find(procfs, tid)
}

impl FileOrigin {
    /// The file, or in a few words why there is none.
    pub(super) fn find(&self, wanted: &Wanted) -> Result<Found, String> {
        let (identity, (path, is_deleted)) = (wanted.identity, undeleted(&wanted.identity.path));
        if let Some(binary) = self.supplied(identity, path) {
            return Ok(Found { binary, file: None });
        } else if path == "[vdso]" && !identity.build_id.is_empty() {
            return wanted.own_vdso();
        }
        let is_plausible = |has_inode| match identity.inode {
            0 => self.same_host == Some(true),
            _ => has_inode && self.same_host != Some(false),
        };
        let read = |path: &Path| wanted.read(Root::default().open(path), is_plausible);
        read(path).or_else(|why| {
            let cached = in_perfs_cache(identity).and_then(|path| read(&path).ok());
            cached.ok_or(if is_deleted { "the file was deleted".into() } else { why })
        })
    }

    fn supplied(&self, identity: &FileIdentity, path: &Path) -> Option<Arc<Binary>> {
        let matches = |binary: &&Arc<Binary>| match identity.build_id.is_empty() {
            true => binary.path().file_name() == path.file_name(),
            false => identity.is_build(binary.build_id()),
        };
        self.bundled.get(identity).or_else(|| self.supplied.iter().find(matches)).cloned()
    }
}

/// `perf record` keeps a copy of each binary that it sampled.
fn in_perfs_cache(identity: &FileIdentity) -> Option<PathBuf> {
    let (first, rest) = identity.build_id.split_first()?;
    Some(std::env::home_dir()?.join(format!(".debug/.build-id/{first:02x}/{}/elf", hex(rest))))
}
