//! What is kept from run to run only to save time, and may be deleted or damaged at any moment.

use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::{Missing, Place};
use crate::system::user_id;

/// Our folder in the user's cache, which is made if need be. There is none that another user owns.
pub fn cache_folder() -> Option<PathBuf> {
    let caches = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    // Root's home is closed to the programs that its command starts as other users.
    let caches = caches
        .filter(|path| path.is_absolute())
        .or_else(|| (user_id() == 0).then(|| "/var/cache".into()))
        .or_else(|| Some(std::env::home_dir()?.join(".cache")))?;
    let is_ours = |path: &Path| path.metadata().is_ok_and(|metadata| metadata.uid() == user_id());
    // Under sudo the home may be another user's, who must not choose what we load.
    caches.ancestors().find(|path| path.exists()).filter(|path| is_ours(path))?;
    let folder = caches.join("coreglass");
    Place::find(&folder.join("file"), Missing::Make(0o777)).ok()?;
    is_ours(&folder).then_some(folder)
}

/// A file in that folder, which ends in its checksum.
pub struct CacheFile(PathBuf);

impl CacheFile {
    /// It need not exist.
    pub fn named(name: &str) -> Option<Self> {
        Some(Self(cache_folder()?.join(name)))
    }

    /// What was last saved, if that is whole.
    pub fn load(&self) -> Option<Vec<u8>> {
        let mut bytes = std::fs::read(&self.0).ok()?;
        let sum = bytes.split_off(bytes.len().checked_sub(4)?);
        (crc32fast::hash(&bytes).to_le_bytes()[..] == sum).then_some(bytes)
    }

    /// Replaces it in one step. If that fails, the next run only does the work again.
    pub fn save(&self, bytes: &[u8]) {
        let attempt = || {
            let mut file = tempfile::NamedTempFile::new_in(self.0.parent()?).ok()?;
            file.write_all(&[bytes, &crc32fast::hash(bytes).to_le_bytes()].concat()).ok()?;
            file.persist(&self.0).ok()
        };
        attempt();
    }
}
