//! Puts the hook where the dynamic loader can find it.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;

use coreglass_linux::files::may_execute_from;
use coreglass_linux::shared::memory_file;
use coreglass_linux::system::user_id;

use crate::{Log, NAME};

const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/hook.so"));

/// The hook, which programs can load for as long as this lives.
pub struct Hook {
    /// What to set in their environment.
    pub variables: Vec<(OsString, OsString)>,
    _files: Vec<File>,
}

impl Hook {
    /// With `logs_all`, small blocks are never sampled, whatever that costs.
    pub fn install(logs_all: bool) -> io::Result<(Self, Log)> {
        let (log, log_file) = Log::create(logs_all)?;
        let setting = format!("{}:{}", log_file.metadata()?.ino(), path_of(&log_file).display());
        let mut files = vec![log_file];
        let library = match cached_library() {
            Some(path) => path,
            None => {
                let mut file = memory_file(NAME)?;
                file.write_all(LIBRARY)?;
                let path = path_of(&file);
                files.push(file);
                path
            }
        };
        let variables = vec![
            ("COREGLASS_HEAP_LOG".into(), setting.into()),
            // First, so that it passes calls on to any allocator that the user preloads.
            in_front("LD_PRELOAD", library.into()),
            // AddressSanitizer would refuse to run after another library.
            in_front("ASAN_OPTIONS", "verify_asan_link_order=0".into()),
        ];
        Ok((Self { variables, _files: files }, log))
    }
}

fn path_of(file: &File) -> PathBuf {
    format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd()).into()
}

fn in_front(name: &str, first: OsString) -> (OsString, OsString) {
    let rest = std::env::var_os(name).filter(|rest| !rest.is_empty());
    (name.into(), Vec::from_iter([first].into_iter().chain(rest)).join(":".as_ref()))
}

/// A file that outlasts us, because the loader complains if a daemon that the command leaves behind
/// starts a program when the library is gone.
fn cached_library() -> Option<PathBuf> {
    let caches = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    // Root's home is closed to the programs that its command starts as other users.
    let caches = caches
        .filter(|path| path.is_absolute())
        .or_else(|| (user_id() == 0).then(|| "/var/cache".into()))
        .or_else(|| Some(std::env::home_dir()?.join(".cache")))?;
    let is_ours = |path: &std::path::Path| path.metadata().is_ok_and(|it| it.uid() == user_id());
    // Under sudo the home may be another user's, who must not choose what we load.
    caches.ancestors().find(|path| path.exists()).filter(|path| is_ours(path))?;
    let folder = caches.join("coreglass");
    let path = folder.join(format!("{NAME}-{:08x}.so", crc32fast::hash(LIBRARY)));
    fs::create_dir_all(&folder).ok()?;
    let has_separator = path.as_os_str().as_bytes().iter().any(|byte| b": $".contains(byte));
    if has_separator || !is_ours(&folder) || !may_execute_from(&folder) {
        return None;
    }
    if !fs::read(&path).is_ok_and(|bytes| bytes == LIBRARY) {
        let mut file = tempfile::NamedTempFile::new_in(&folder).ok()?;
        file.write_all(LIBRARY).ok()?;
        file.as_file().set_permissions(fs::Permissions::from_mode(0o644)).ok()?;
        file.persist(&path).ok()?;
    }
    Some(path)
}
