//! Finds the very file that a process mapped. A file that cannot be shown to be it is never used.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use coreglass_linux::error_text;
use coreglass_linux::files::{Root, undeleted};
use coreglass_linux::procfs::Procfs;
use coreglass_model::bytes::hex;
use coreglass_model::event::Arch;
use coreglass_symbols::elf::{Binary, Bytes};
use foldhash::HashMap;

use super::{Context, FileOrigin, Origin};
use crate::record::{FileIdentity, Map};

/// The root directories of containers, each held open once.
#[derive(Default)]
pub struct Roots(HashMap<[u64; 3], Weak<Root>>);

impl Roots {
    /// What `/` is to a thread now; `None` if the thread is gone or may not be inspected.
    pub fn of(&mut self, procfs: &Procfs, tid: u32) -> Option<Arc<Root>> {
        let path = procfs.path(tid, "root");
        let directory = path.metadata().ok()?;
        let mounts = procfs.path(tid, "ns/mnt").metadata().map_or(0, |namespace| namespace.ino());
        let key = [directory.dev(), directory.ino(), mounts];
        self.0.get(&key).and_then(Weak::upgrade).or_else(|| {
            let root = Arc::new(Root::at(&path).ok()?);
            self.0.retain(|_, held| held.strong_count() > 0);
            self.0.insert(key, Arc::downgrade(&root));
            Some(root)
        })
    }
}

/// The circumstances of a mapping.
pub(super) struct Wanted<'a> {
    pub context: &'a Context,
    pub map: &'a Map,
    pub identity: &'a FileIdentity,
    pub tid: u32,
    pub root: &'a Arc<Root>,
    pub time_ns: u64,
}

/// A mapped file.
pub struct Found {
    /// Its contents.
    pub binary: Arc<Binary>,
    /// Where those were read from, unless they were at hand.
    pub file: Option<File>,
}

impl Found {
    pub(super) fn modified(&self) -> Option<SystemTime> {
        self.file.as_ref()?.metadata().ok()?.modified().ok()
    }
}

/// The file that a thread of this machine mapped at `time_ns`, when `root` was its `/`.
pub fn find_mapped_file(
    procfs: &Procfs,
    (time_ns, tid, map): (u64, u32, &Map),
    root: &Arc<Root>,
) -> Result<Found, String> {
    let origin = Origin::Live { start_ns: 0 };
    let context = &Context { origin, procfs: procfs.clone(), arch: Arch::host() };
    Wanted { context, map, identity: &map.file, tid, root, time_ns }.find()
}

/// A place where the file may be.
enum Candidate {
    /// At its path, in the process's own file system.
    InProcessRoot,
    /// At a path in ours, which may hold an unrelated file.
    Here(PathBuf),
}

impl Wanted<'_> {
    /// The file, or in a few words why there is none.
    pub fn find(&self) -> Result<Found, String> {
        let (path, deleted) = undeleted(&self.identity.path);
        let mut candidates = Vec::new();
        match &self.context.origin {
            Origin::Live { .. } => {
                if path == "[vdso]" {
                    return self.own_vdso();
                }
                let range = format!("map_files/{:x}-{:x}", self.map.start, self.map.end);
                candidates.extend((!deleted).then_some(Candidate::InProcessRoot));
                candidates.extend((!deleted).then(|| Candidate::Here(path.into())));
                let links = [&range, "exe"].map(|link| self.context.procfs.path(self.tid, link));
                candidates.extend(links.map(Candidate::Here));
            }
            Origin::File(origin) => {
                if let Some(supplied) = self.supplied(origin, path) {
                    return Ok(Found { binary: supplied, file: None });
                }
                if path == "[vdso]" && !self.identity.build_id.is_empty() {
                    return self.own_vdso();
                }
                candidates.push(Candidate::Here(path.into()));
                candidates.extend(self.in_perfs_cache().map(Candidate::Here));
            }
        }
        let mut first_failure = deleted.then(|| "the file was deleted".to_owned());
        for candidate in candidates {
            match self.try_candidate(&candidate, path) {
                Ok(found) => return Ok(found),
                Err(cause) => first_failure = first_failure.or(Some(cause)),
            }
        }
        Err(first_failure.unwrap_or_default())
    }

    /// When the file at the path was last modified, if it has the wanted inode.
    pub fn modified(&self) -> Option<SystemTime> {
        let metadata = self.root.open(&self.identity.path).ok()?.metadata().ok()?;
        metadata.modified().ok().filter(|_| metadata.ino() == self.identity.inode)
    }

    fn try_candidate(&self, candidate: &Candidate, path: &Path) -> Result<Found, String> {
        let describe = |error: io::Error| match error.kind() {
            io::ErrorKind::NotFound => "the file is not on this machine".to_owned(),
            _ => error_text(&error),
        };
        let file = match candidate {
            Candidate::InProcessRoot => self.root.open(path),
            Candidate::Here(path) => Root::default().open(path),
        };
        let file = file.map_err(describe)?;
        if self.identity.build_id.is_empty() {
            self.check_without_build_id(&file, matches!(candidate, Candidate::InProcessRoot))?;
        }
        let binary = self.parse(Bytes::map(&file).map_err(describe)?, path)?;
        Ok(Found { binary, file: Some(file) })
    }

    fn parse(&self, bytes: Bytes, path: &Path) -> Result<Arc<Binary>, String> {
        let binary = Binary::parse(bytes, path.into(), self.root.clone())
            .map_err(|error| error.to_string())?;
        if self.identity.build_id.is_empty()
            || same_build(&self.identity.build_id, binary.build_id())
        {
            Ok(Arc::new(binary))
        } else {
            Err("the file here is another build".into())
        }
    }

    fn check_without_build_id(&self, file: &File, in_process_root: bool) -> Result<(), String> {
        let metadata = file.metadata().map_err(|error| error_text(&error))?;
        let same_inode = metadata.ino() == self.identity.inode;
        let plausible = match &self.context.origin {
            // Overlay file systems report one inode to perf and another to stat.
            Origin::Live { .. } => same_inode || in_process_root,
            Origin::File(origin) if self.identity.inode == 0 => origin.same_host == Some(true),
            Origin::File(origin) => same_inode && origin.same_host != Some(false),
        };
        if !plausible {
            return Err("it has no build id, and the file here may be another".into());
        }
        let changed = Duration::new(metadata.ctime().max(0) as u64, metadata.ctime_nsec() as u32);
        let mut changed = SystemTime::UNIX_EPOCH + changed;
        if same_inode {
            // Renaming it or changing its mode does no harm.
            changed = changed.min(metadata.modified().unwrap_or(changed));
        }
        match self.context.wall_time(self.time_ns) {
            Some(mapped) if changed > mapped => Err("the file has changed since it was run".into()),
            _ => Ok(()),
        }
    }

    fn own_vdso(&self) -> Result<Found, String> {
        let is_64_bit = self.map.start > u32::MAX.into();
        let bytes = coreglass_linux::memory::own_vdso().filter(|_| is_64_bit);
        let binary =
            self.parse(bytes.ok_or("no copy of it is at hand")?.into(), Path::new("[vdso]"))?;
        Ok(Found { binary, file: None })
    }

    fn supplied(&self, origin: &FileOrigin, path: &Path) -> Option<Arc<Binary>> {
        let matches = |binary: &&Arc<Binary>| match &self.identity.build_id[..] {
            [] => binary.path().file_name() == path.file_name(),
            wanted => same_build(wanted, binary.build_id()),
        };
        origin.bundled.get(self.identity).or_else(|| origin.supplied.iter().find(matches)).cloned()
    }

    /// `perf record` keeps a copy of each binary that it sampled.
    fn in_perfs_cache(&self) -> Option<PathBuf> {
        let (first, rest) = self.identity.build_id.split_first()?;
        Some(std::env::home_dir()?.join(format!(".debug/.build-id/{first:02x}/{}/elf", hex(rest))))
    }
}

/// perf keeps at most 20 bytes of a build id, and older versions pad shorter ones with zeros.
fn same_build(recorded: &[u8], actual: &[u8]) -> bool {
    let actual = &actual[..actual.len().min(20)];
    !actual.is_empty()
        && recorded
            .strip_prefix(actual)
            .is_some_and(|padding| padding.iter().all(|&byte| byte == 0))
}
