//! Opening and mapping files, which may live in a container, change under us or be another user's.

mod cache;
mod inputs;
mod owners;
mod place;

use std::fs::{File, Metadata};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Once;
use std::sync::atomic::{AtomicUsize, Ordering};

pub use cache::{CacheFile, cache_folder};
pub use inputs::{identity, is_input, open_input};
pub use owners::{Planted, is_own_user};
pub use place::{Missing, Place};
use rustix::fs::{Mode, OFlags, ResolveFlags};

use crate::system::user_id;

/// Not blocking, because the path may name a FIFO.
const READ: OFlags = OFlags::NONBLOCK.union(OFlags::NOCTTY).union(OFlags::CLOEXEC);

/// The directory that is `/` to some process. The default is our own.
#[derive(Debug, Default)]
pub struct Root(Option<OwnedFd>);

impl Root {
    /// Holds a directory, such as `/proc/PID/root`, which then outlives that process.
    pub fn at(directory: &Path) -> io::Result<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        Ok(Self(Some(rustix::fs::open(directory, flags, Mode::empty())?)))
    }

    /// Opens a regular file for reading. Symbolic links resolve as they would for the process.
    pub fn open(&self, path: &Path) -> io::Result<File> {
        let open = |flags| match &self.0 {
            None => rustix::fs::open(path, flags, Mode::empty()),
            Some(root) => {
                match rustix::fs::openat2(root, path, flags, Mode::empty(), ResolveFlags::IN_ROOT) {
                    // Before Linux 5.6, or under a filter that predates it.
                    Err(rustix::io::Errno::NOSYS | rustix::io::Errno::PERM) => {
                        let relative = path.strip_prefix("/").unwrap_or(path);
                        rustix::fs::openat(root, relative, flags, Mode::empty())
                    }
                    opened => opened,
                }
            }
        };
        // Looked at first, because merely opening a device can act on it.
        inputs::note(&regular(File::from(open(OFlags::PATH | OFlags::CLOEXEC)?).metadata()?)?);
        Ok(open(READ)?.into())
    }

    /// The same where anyone may have put a file. It gives a [`Planted`] error unless the file and
    /// each link on the way are our own user's, root's or those of the user `also`.
    pub fn open_trusted(&self, path: &Path, also: Option<u32>) -> io::Result<File> {
        let place = Place::find_in(self, path, Missing::Fail, also)?;
        let check = |metadata: Metadata| {
            Planted::check(&place.shown(), &metadata, also)?;
            // Nothing tells who made a hard link.
            if metadata.nlink() > 1 {
                return Err(io::ErrorKind::TooManyLinks.into());
            }
            regular(metadata)
        };
        check(place.metadata()?.ok_or(io::ErrorKind::NotFound)?)?;
        let file = place.read()?;
        inputs::note(&check(file.metadata()?)?);
        Ok(file)
    }
}

fn regular(metadata: Metadata) -> io::Result<Metadata> {
    if metadata.is_file() { Ok(metadata) } else { Err(io::Error::other("not a regular file")) }
}

/// The path without the mark that the kernel adds once a file is deleted, and whether it had one.
pub fn undeleted(path: &Path) -> (&Path, bool) {
    match path.as_os_str().as_bytes().strip_suffix(b" (deleted)") {
        Some(rest) => (Path::new(std::ffi::OsStr::from_bytes(rest)), true),
        None => (path, false),
    }
}

/// Whether running the program would raise our privileges: it is set-uid or set-gid to another
/// owner, or has capabilities.
pub fn gains_privileges(program: &Path) -> bool {
    let Ok(metadata) = program.metadata() else { return false };
    let sets = |bit, owner, own| metadata.mode() & bit != 0 && owner != own;
    sets(libc::S_ISUID, metadata.uid(), user_id())
        || sets(libc::S_ISGID, metadata.gid(), rustix::process::getegid().as_raw())
        || rustix::fs::getxattr(program, "security.capability", &mut [0u8; 64]).is_ok()
}

/// A file's bytes, paged in on demand. If the file shrinks, the part that went reads as zeros.
pub struct MappedFile(memmap2::Mmap);

impl MappedFile {
    /// Maps the whole file, which can then be closed.
    pub fn new(file: &File) -> io::Result<Self> {
        static GUARD: Once = Once::new();
        GUARD.call_once(survive_truncation);
        // SAFETY: this cannot promise that nobody rewrites the file. Its readers check every
        // offset, so changed bytes should give wrong names at worst, and truncation is survived.
        Ok(Self(unsafe { memmap2::Mmap::map(file) }?))
    }
}

impl AsRef<[u8]> for MappedFile {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

static PAGE_SIZE: AtomicUsize = AtomicUsize::new(0);

/// Touching a mapped page past a file's new end raises SIGBUS, which would lose the recording.
fn survive_truncation() {
    PAGE_SIZE.store(crate::system::page_size(), Ordering::Relaxed);
    // SAFETY: a zeroed action is valid, and the handler has the signature that SA_SIGINFO needs.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = replace_lost_page as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &raw const action, std::ptr::null_mut());
    }
}

extern "C" fn replace_lost_page(signal: i32, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
    let size = PAGE_SIZE.load(Ordering::Relaxed);
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
    // SAFETY: the kernel passes a valid `info`. BUS_ADRERR means that the page has no file behind
    // it any more, so mapping over it destroys nothing. These are bare system calls.
    unsafe {
        let page = ((*info).si_addr() as usize & !(size - 1)) as *mut libc::c_void;
        if (*info).si_code != libc::BUS_ADRERR
            || libc::mmap(page, size, libc::PROT_READ, flags, -1, 0) == libc::MAP_FAILED
        {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        }
    }
}

/// Whether the file system of a path lets code be run from it.
pub fn may_execute_from(path: &Path) -> bool {
    use rustix::fs::{StatVfsMountFlags, statvfs};
    statvfs(path).is_ok_and(|mount| !mount.f_flag.contains(StatVfsMountFlags::NOEXEC))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_file_that_shrinks_reads_as_zeros() {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&[7; 1 << 18]).unwrap();
        let mapped = MappedFile::new(&file).unwrap();
        assert_eq!(std::hint::black_box(mapped.as_ref())[200_000], 7);
        file.set_len(0).unwrap();
        assert_eq!(std::hint::black_box(mapped.as_ref())[200_000], 0);
    }

    #[test]
    fn links_stay_inside_a_root_and_only_regular_files_open() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("inner"), "inside").unwrap();
        std::os::unix::fs::symlink("/inner", folder.path().join("link")).unwrap();
        let root = Root::at(folder.path()).unwrap();
        assert_eq!(io::read_to_string(root.open(Path::new("/link")).unwrap()).unwrap(), "inside");
        let trusted = root.open_trusted(Path::new("/../link"), None).unwrap();
        assert_eq!(io::read_to_string(trusted).unwrap(), "inside");
        assert!(Root::default().open(Path::new("/dev/null")).is_err());
    }
}
