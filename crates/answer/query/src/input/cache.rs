//! Keeps the checkpoints of long traces from one command to the next. Losing them costs only time.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;

use coreglass_analysis::Checkpoints;
use coreglass_linux::files::CacheFile;

/// Recordings share so many files, which keeps the cache from growing.
const SLOTS: u32 = 64;
/// A trace with fewer checkpoints is replayed whole in a moment.
const LEAST_WORTH_KEEPING: usize = 4;

/// The place in the cache for one recording.
pub struct Slot {
    /// What tells this state of the recording, and this build of coreglass, from all others.
    key: Vec<u8>,
}

impl Slot {
    /// There is none for a temporary file, as an import is.
    pub fn of(recording: &File) -> Option<Self> {
        let recording = recording.metadata().ok().filter(|file| file.nlink() > 0)?;
        let identity = |file: fs::Metadata| {
            [file.dev(), file.ino(), file.size(), file.ctime() as u64, file.ctime_nsec() as u64]
        };
        let words = [recording, fs::metadata("/proc/self/exe").ok()?].map(identity);
        Some(Self {
            key: words.as_flattened().iter().flat_map(|word| word.to_le_bytes()).collect(),
        })
    }

    fn file(&self) -> Option<CacheFile> {
        CacheFile::named(&format!("checkpoints-{}", crc32fast::hash(&self.key) % SLOTS))
    }

    pub fn load(&self) -> Option<Checkpoints> {
        postcard::from_bytes(self.file()?.load()?.strip_prefix(&self.key[..])?).ok()
    }

    pub fn save(&self, checkpoints: &Checkpoints) -> Option<()> {
        let file = (checkpoints.count() >= LEAST_WORTH_KEEPING).then(|| self.file())??;
        postcard::to_extend(checkpoints, self.key.clone()).ok().map(|bytes| file.save(&bytes))
    }
}
