//! Finds the very file that a process has mapped. A file that cannot be shown to be it is never used.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use coreglass_linux::files::{Root, undeleted};
use coreglass_linux::procfs::{Mapping, Procfs};
use coreglass_linux::{error_text, memory};
use coreglass_model::event::{Arch, Module, ModuleKind};
use coreglass_symbols::elf::{Binary, Bytes, loaded};

const LARGEST_VDSO: u64 = 1 << 20;

/// All that is known to tell a mapped file from another that later has its path.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct FileIdentity {
    /// Its path, or a name for memory that has no file.
    pub path: PathBuf,
    /// Its build id; empty if unknown.
    pub build_id: Vec<u8>,
    /// Its inode; 0 if unknown.
    pub inode: u64,
}

impl FileIdentity {
    /// Whether it has this build id. perf keeps at most 20 bytes of one, and older versions pad
    /// shorter ones with zeros.
    pub fn is_build(&self, build_id: &[u8]) -> bool {
        let build_id = &build_id[..build_id.len().min(20)];
        let padding = self.build_id.strip_prefix(build_id).filter(|_| !build_id.is_empty());
        padding.is_some_and(|padding| padding.iter().all(|&byte| byte == 0))
    }

    /// The event for its module, given what was `found` of it.
    pub fn module(&self, id: u32, arch: Arch, found: &Result<Found, String>) -> Module {
        let binary = found.as_ref().ok().map(|found| &found.binary);
        Module {
            id,
            path: undeleted(&self.path).0.to_string_lossy().into_owned(),
            build_id: binary.map_or(&self.build_id[..], |binary| binary.build_id()).to_vec(),
            arch: binary.map_or(arch, |binary| binary.arch()).into(),
            kind: ModuleKind::File.into(),
            unreadable: found.as_ref().err().cloned(),
            toolchain: binary.map_or(0, |binary| binary.toolchain().into()),
            ..Module::default()
        }
    }
}

/// The event for a process's generated code.
pub fn generated_module(id: u32, arch: Arch) -> Module {
    let (arch, kind) = (arch.into(), ModuleKind::Jit.into());
    Module { id, path: "[jit]".into(), arch, kind, ..Module::default() }
}

/// The root directories of containers, each held open once.
#[derive(Default)]
pub struct Roots(BTreeMap<[u64; 3], Weak<Root>>);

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

/// A mapped file.
pub struct Found {
    /// Its contents.
    pub binary: Arc<Binary>,
    /// Where those were read from, unless they were at hand.
    pub file: Option<File>,
}

impl Found {
    /// When it was last modified.
    pub fn modified(&self) -> Option<SystemTime> {
        self.file.as_ref()?.metadata().ok()?.modified().ok()
    }
}

/// The circumstances of a mapping.
pub struct Wanted<'a> {
    /// Which file.
    pub identity: &'a FileIdentity,
    /// Where it is mapped.
    pub range: Range<u64>,
    /// What `/` was to its process.
    pub root: &'a Arc<Root>,
    /// When it was mapped, unless it still is.
    pub mapped_at: Option<SystemTime>,
}

impl Wanted<'_> {
    /// The file that thread `tid` of this machine has mapped, or in a few words why there is none.
    pub fn find(&self, procfs: &Procfs, tid: u32) -> Result<Found, String> {
        let (path, is_deleted) = undeleted(&self.identity.path);
        if path == "[vdso]" {
            // A 32-bit process has another, which is whole in its memory.
            let theirs = || {
                memory::read(
                    tid,
                    self.range.start,
                    (self.range.end - self.range.start).min(LARGEST_VDSO) as usize,
                )
            };
            return self.own_vdso().or_else(|why| self.in_memory(Some(theirs())).ok_or(why));
        }
        let ours = |path: &Path| self.read(Root::default().open(path), |is_same| is_same);
        let at_path = || match is_deleted {
            true => Err("the file was deleted".to_owned()),
            // Overlay file systems report one inode to perf and another to stat.
            false => {
                self.read(self.root.open(path), |_| true).or_else(|why| ours(path).or(Err(why)))
            }
        };
        // This link needs privileges.
        ours(&procfs.path(tid, &format!("map_files/{:x}-{:x}", self.range.start, self.range.end)))
            .or_else(|_| at_path())
            .or_else(|why| ours(&procfs.path(tid, "exe")).or(Err(why)))
            .or_else(|why| self.open_in(procfs, tid).find_map(|path| ours(&path).ok()).ok_or(why))
            .or_else(|why| self.in_memory(self.loaded_in(procfs, tid)).ok_or(why))
    }

    /// The file may have been deleted since it was mapped.
    fn has_path(&self, path: &Path) -> bool {
        undeleted(path).0 == undeleted(&self.identity.path).0
    }

    /// The descriptors by which a process still has the file open, as it may a memfd.
    fn open_in(&self, procfs: &Procfs, tid: u32) -> impl Iterator<Item = PathBuf> {
        let descriptors = procfs.path(tid, "fd").read_dir().into_iter().flatten().flatten();
        descriptors
            .map(|entry| entry.path())
            .filter(|path| path.read_link().is_ok_and(|target| self.has_path(&target)))
    }

    /// The file as far as a process still has it loaded.
    fn loaded_in(&self, procfs: &Procfs, tid: u32) -> Option<Vec<u8>> {
        let mappings = procfs.maps(tid).ok()?;
        let wanted = mappings
            .iter()
            .find(|mapping| mapping.start == self.range.start && self.has_path(&mapping.path))?;
        let is_head = |other: &&Mapping| {
            (other.offset, other.inode, &other.path) == (0, wanted.inode, &wanted.path)
                && other.start <= wanted.start
        };
        loaded::rebuild(mappings.iter().rfind(is_head)?.start, |address, length| {
            memory::read(tid, address, length)
        })
    }

    fn in_memory(&self, bytes: Option<Vec<u8>>) -> Option<Found> {
        Some(Found { binary: self.parse(bytes?.into()).ok()?, file: None })
    }

    /// When the file at the path was last modified, if it has the wanted inode.
    pub fn modified(&self) -> Option<SystemTime> {
        let metadata = self.root.open(&self.identity.path).ok()?.metadata().ok()?;
        metadata.modified().ok().filter(|_| metadata.ino() == self.identity.inode)
    }

    /// Checks a candidate. Where there is no build id, `is_plausible` is told whether it has the
    /// wanted inode.
    pub fn read(
        &self,
        file: io::Result<File>,
        is_plausible: impl Fn(bool) -> bool,
    ) -> Result<Found, String> {
        let describe = |error: io::Error| match error.kind() {
            io::ErrorKind::NotFound => "the file is not on this machine".to_owned(),
            _ => error_text(&error),
        };
        let file = file.map_err(describe)?;
        if self.identity.build_id.is_empty() {
            let metadata = file.metadata().map_err(describe)?;
            let is_same = metadata.ino() == self.identity.inode;
            let changed =
                Duration::new(metadata.ctime().max(0) as u64, metadata.ctime_nsec() as u32);
            let changed = SystemTime::UNIX_EPOCH + changed;
            // Renaming it or changing its mode does no harm.
            let changed =
                metadata.modified().ok().filter(|_| is_same).unwrap_or(changed).min(changed);
            if !is_plausible(is_same) {
                return Err("it has no build id, and the file here may be another".into());
            } else if self.mapped_at.is_some_and(|mapped_at| changed > mapped_at) {
                return Err("the file has changed since it was run".into());
            }
        }
        Ok(Found { binary: self.parse(Bytes::map(&file).map_err(describe)?)?, file: Some(file) })
    }

    /// Our own vDSO, if it is the wanted one.
    pub fn own_vdso(&self) -> Result<Found, String> {
        let is_64_bit = self.range.start > u32::MAX.into();
        let bytes = memory::own_vdso().filter(|_| is_64_bit);
        Ok(Found {
            binary: self.parse(bytes.ok_or("no copy of it is at hand")?.into())?,
            file: None,
        })
    }

    fn parse(&self, bytes: Bytes) -> Result<Arc<Binary>, String> {
        let binary =
            Binary::parse(bytes, undeleted(&self.identity.path).0.into(), self.root.clone())
                .map_err(|error| error.to_string())?;
        match self.identity.build_id.is_empty() || self.identity.is_build(binary.build_id()) {
            true => Ok(Arc::new(binary)),
            false => Err("the file here is another build".into()),
        }
    }
}
