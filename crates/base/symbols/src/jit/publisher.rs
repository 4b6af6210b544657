//! Finds the files of names that a process has written. Anyone can write to `/tmp`, and a file there
//! may be left from an earlier holder of the process id.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use coreglass_linux::files::{Planted, Root};
use coreglass_linux::procfs::Procfs;
use coreglass_model::caveat::Caveat;

use super::{Format, JitFile, JitFunction};

/// File times come from a coarser clock, and some file systems keep whole seconds.
const TIME_SLACK: Duration = Duration::from_secs(1);

/// A process that may have published names.
pub struct Publisher {
    /// Its user. Where that is not known, only our own user's files and root's are read.
    owner: Option<u32>,
    /// When it started.
    born: Option<SystemTime>,
    perf_map: (PathBuf, JitFile),
    dumps: Vec<(PathBuf, JitFile)>,
    /// Whether a file has been refused. That is said only once.
    has_refused: bool,
}

impl Publisher {
    /// `pid` is the id that the process knows itself by.
    pub fn new(pid: u32, owner: Option<u32>, born: Option<SystemTime>) -> Self {
        let perf_map = (format!("/tmp/perf-{pid}.map").into(), JitFile::perf_map());
        Self { owner, born, perf_map, dumps: Vec::new(), has_refused: false }
    }

    /// The process of a thread that is running.
    pub fn of_thread(procfs: &Procfs, tid: u32, born: Option<SystemTime>) -> Option<Self> {
        Some(Self::new(
            procfs.status_number(tid, "NStgid")?,
            procfs.status_number(tid, "Uid"),
            born,
        ))
    }

    /// Whether a mapped file is a jitdump, which a compiler announces by mapping it.
    pub fn is_dump(path: &Path) -> bool {
        let name = path.file_name().unwrap_or_default().as_encoded_bytes();
        name.starts_with(b"jit-") && name.ends_with(b".dump")
    }

    /// The process has mapped this file.
    pub fn note_mapping(&mut self, path: &Path) {
        if Self::is_dump(path) && self.dumps.iter().all(|(known, _)| known != path) {
            self.dumps.push((path.into(), JitFile::jitdump()));
        }
    }

    /// Makes the next read start its perf map from the top, as the JVM rewrites that.
    pub fn rewind(&mut self) {
        self.perf_map.1 = JitFile::perf_map();
    }

    /// [`Self::read_new`], for the process of a thread that is running.
    pub fn read_running(
        &mut self,
        procfs: &Procfs,
        tid: u32,
        finished: bool,
    ) -> (Vec<JitFunction>, Option<Caveat>) {
        procfs.maps(tid).iter().flatten().for_each(|mapping| self.note_mapping(&mapping.path));
        let root = Root::at(&procfs.path(tid, "root"));
        root.map(|root| self.read_new(&root, finished)).unwrap_or_default()
    }

    /// The functions that have been published since the last call, and a caveat if another user may
    /// have planted a file. `finished` says that nothing more will be written.
    pub fn read_new(&mut self, root: &Root, finished: bool) -> (Vec<JitFunction>, Option<Caveat>) {
        let (mut functions, mut caveat) = (Vec::new(), None);
        // A jitdump file says all that a map would, and says when.
        let perf_map = self.dumps.is_empty().then_some(&mut self.perf_map);
        for (path, reader) in self.dumps.iter_mut().chain(perf_map) {
            let file = match root.open_trusted(path, self.owner).map_err(|error| error.downcast()) {
                Ok(file) => file,
                Err(Ok(Planted { path, owner })) if !self.has_refused => {
                    let path = path.display().to_string();
                    (caveat, self.has_refused) =
                        (Some(Caveat::NamesDistrusted { path, owner }), true);
                    continue;
                }
                Err(_) => continue,
            };
            let written = file.metadata().and_then(|metadata| metadata.modified()).ok();
            // A jitdump is never left over, as it is known only from the process's mapping of it.
            let is_stale = matches!(reader.format, Format::PerfMap(_))
                && self
                    .born
                    .zip(written)
                    .is_some_and(|(born, written)| written + TIME_SLACK < born);
            if !is_stale {
                functions.extend(reader.read_new(&file, finished));
            }
        }
        (functions, caveat)
    }
}
