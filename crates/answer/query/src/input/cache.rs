//! Keeps the checkpoints of long traces from one command to the next. Losing them costs only time.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use coreglass_analysis::Checkpoints;
use coreglass_linux::files::cache_folder;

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

    fn path(&self) -> Option<PathBuf> {
        Some(cache_folder()?.join(format!("checkpoints-{}", crc32fast::hash(&self.key) % SLOTS)))
    }

    pub fn load(&self) -> Option<Checkpoints> {
        let bytes = fs::read(self.path()?).ok()?;
        let (checksum, body) = bytes.strip_prefix(&self.key[..])?.split_first_chunk()?;
        (*checksum == crc32fast::hash(body).to_le_bytes())
            .then(|| postcard::from_bytes(body).ok())?
    }

    pub fn save(&self, checkpoints: &Checkpoints) -> Option<()> {
        let path = (checkpoints.count() >= LEAST_WORTH_KEEPING).then(|| self.path())??;
        let body = postcard::to_stdvec(checkpoints).ok()?;
        let mut file = tempfile::NamedTempFile::new_in(path.parent()?).ok()?;
        file.write_all(&[&self.key, &crc32fast::hash(&body).to_le_bytes()[..], &body].concat())
            .ok()?;
        file.persist(path).ok().map(drop)
    }
}
