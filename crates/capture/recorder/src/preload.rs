//! Puts hooks where the dynamic loader can find them.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;

use coreglass_linux::files::{cache_folder, may_execute_from};
use coreglass_linux::shared::memory_file;

/// Hooks and their logs, which programs can load for as long as this lives.
#[derive(Default)]
pub struct Preload {
    libraries: Vec<OsString>,
    settings: Vec<(OsString, OsString)>,
    files: Vec<File>,
}

impl Preload {
    /// Adds a hook, which finds its `log` through `variable`.
    pub fn add(&mut self, name: &str, library: &[u8], variable: &str, log: File) -> io::Result<()> {
        let setting = format!("{}:{}", log.metadata()?.ino(), path_of(&log).display());
        let path = match cached_library(name, library) {
            Some(path) => path,
            None => {
                let mut file = memory_file(name)?;
                file.write_all(library)?;
                let path = path_of(&file);
                self.files.push(file);
                path
            }
        };
        self.libraries.push(path.into());
        self.files.push(log);
        self.set(variable, &setting);
        Ok(())
    }

    /// Tells the hooks something through the environment.
    pub fn set(&mut self, variable: &str, value: &str) {
        self.settings.push((variable.into(), value.into()));
    }

    /// What to set in a command's environment.
    pub fn variables(&self) -> Vec<(OsString, OsString)> {
        let mut variables = self.settings.clone();
        if !self.libraries.is_empty() {
            // First, so that they pass calls on to anything that the user preloads.
            variables.push(in_front("LD_PRELOAD", self.libraries.join(":".as_ref())));
            // AddressSanitizer would refuse to run after another library.
            variables.push(in_front("ASAN_OPTIONS", "verify_asan_link_order=0".into()));
        }
        variables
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
pub fn cached_library(name: &str, library: &[u8]) -> Option<PathBuf> {
    let has_separator =
        |path: &PathBuf| path.as_os_str().as_bytes().iter().any(|byte| b": $".contains(byte));
    may_execute_from(&cache_folder()?)
        .then(|| cached_file(name, "so", library))?
        .filter(|path| !has_separator(path))
}

/// A file with these bytes in our cache.
pub fn cached_file(name: &str, extension: &str, bytes: &[u8]) -> Option<PathBuf> {
    let folder = cache_folder()?;
    let path = folder.join(format!("{name}-{:08x}.{extension}", crc32fast::hash(bytes)));
    if !fs::read(&path).is_ok_and(|known| known == bytes) {
        let mut file = tempfile::NamedTempFile::new_in(&folder).ok()?;
        file.write_all(bytes).ok()?;
        file.as_file().set_permissions(fs::Permissions::from_mode(0o644)).ok()?;
        file.persist(&path).ok()?;
    }
    Some(path)
}
