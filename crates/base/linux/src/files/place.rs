//! Follows a path one name at a time, so that no other user's link decides where it ends.
//!
//! The kernel's own protection is often off, and covers only sticky folders. Each folder is held
//! open while the next name is looked up in it, so a link that is swapped in later changes nothing.

use std::ffi::{OsStr, OsString};
use std::fs::{File, Metadata};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, PROC_SUPER_MAGIC};
use rustix::io::Errno;

use super::{Planted, READ, Root, identity};

/// The kernel's limit.
const MOST_LINKS: u32 = 40;

/// What to do about a folder on the way that does not exist.
#[derive(Clone, Copy, Debug)]
pub enum Missing {
    /// Fail.
    Fail,
    /// Make it with this mode, less the umask.
    Make(u32),
}

/// A name in a folder that is held open. There need be nothing of that name.
#[derive(Debug)]
pub struct Place {
    folder: File,
    name: OsString,
    /// The folder's path when it was found.
    folder_path: PathBuf,
    is_descriptor: bool,
}

impl Place {
    /// Where a path ends. A link on the way that is another user's gives a [`Planted`] error.
    pub fn find(path: &Path, missing: Missing) -> io::Result<Self> {
        Self::find_in(&Root::default(), &std::path::absolute(path)?, missing, None)
    }

    /// The same below `root`, where the links of the user `also` are followed too.
    pub(super) fn find_in(
        root: &Root,
        path: &Path,
        missing: Missing,
        also: Option<u32>,
    ) -> io::Result<Self> {
        let top = match &root.0 {
            Some(top) => top.try_clone()?.into(),
            None => open_at(rustix::fs::CWD, "/".as_ref(), OFlags::PATH)?,
        };
        let (mut folder, mut folder_path) = (top.try_clone()?, PathBuf::from("/"));
        let (mut names, mut links) = (last_first(path), 0);
        while let Some(name) = names.pop() {
            // The top of a container is its own parent, as `/` is.
            if name == "/"
                || name == ".." && identity(&folder.metadata()?) == identity(&top.metadata()?)
            {
                (folder, folder_path) = (top.try_clone()?, "/".into());
                continue;
            }
            let is_last = names.is_empty();
            let mut entry =
                match look_up(&folder, &name, if is_last { Missing::Fail } else { missing }) {
                    Err(error) if is_last && error.kind() == io::ErrorKind::NotFound => {
                        return Ok(Self { folder, name, folder_path, is_descriptor: false });
                    }
                    entry => entry?,
                };
            let metadata = entry.metadata()?;
            // The links of `/proc` are the kernel's, and their text may be no path, as for a pipe.
            let is_descriptor = metadata.is_symlink()
                && root.0.is_none()
                && rustix::fs::fstatfs(&folder)?.f_type == PROC_SUPER_MAGIC;
            if metadata.is_symlink() && !is_descriptor {
                if !is_systems(&metadata, &folder.metadata()?, &top.metadata()?) {
                    Planted::check(&folder_path.join(&name), &metadata, also)?;
                }
                links += 1;
                if links > MOST_LINKS {
                    return Err(Errno::LOOP.into());
                }
                let target = rustix::fs::readlinkat(&entry, "", Vec::new())?;
                names.extend(last_first(OsStr::from_bytes(target.as_bytes()).as_ref()));
                continue;
            } else if is_last {
                return Ok(Self { folder, name, folder_path, is_descriptor });
            } else if is_descriptor {
                entry = open_at(&folder, &name, OFlags::PATH)?;
            }
            folder = entry;
            folder_path.push(name);
        }
        Err(Errno::ISDIR.into())
    }

    /// The place beside it whose name has this extension added.
    pub fn with_added_extension(&self, extension: &str) -> io::Result<Self> {
        Ok(Self {
            folder: self.folder.try_clone()?,
            name: Path::new(&self.name).with_added_extension(extension).into(),
            folder_path: self.folder_path.clone(),
            is_descriptor: false,
        })
    }

    /// Whether it stands for a file that is open already, as `/dev/stdout` does.
    pub fn is_descriptor(&self) -> bool {
        self.is_descriptor
    }

    /// Its path for messages.
    pub fn shown(&self) -> PathBuf {
        self.folder_path.join(&self.name)
    }

    /// A path of its folder that holds for as long as this lives, whatever is renamed.
    pub fn folder(&self) -> PathBuf {
        let held = PathBuf::from(format!("/proc/self/fd/{}", self.folder.as_raw_fd()));
        // A sandbox may have no `/proc`.
        if held.exists() { held } else { self.folder_path.clone() }
    }

    /// Its path in [`Self::folder`].
    pub fn path(&self) -> PathBuf {
        self.folder().join(&self.name)
    }

    /// What is there, if anything.
    pub fn metadata(&self) -> io::Result<Option<Metadata>> {
        match self.open(OFlags::PATH) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            entry => entry?.metadata().map(Some),
        }
    }

    /// Opens what is there for reading.
    pub fn read(&self) -> io::Result<File> {
        self.open(READ)
    }

    /// Opens what is there for writing at its end.
    pub fn append(&self) -> io::Result<File> {
        self.open(OFlags::WRONLY | OFlags::APPEND | OFlags::NOCTTY)
    }

    fn open(&self, flags: OFlags) -> io::Result<File> {
        let flags = if self.is_descriptor { flags } else { flags | OFlags::NOFOLLOW };
        open_at(&self.folder, &self.name, flags)
    }
}

fn open_at(folder: impl std::os::fd::AsFd, name: &OsStr, flags: OFlags) -> io::Result<File> {
    Ok(rustix::fs::openat(folder, name, flags | OFlags::CLOEXEC, Mode::empty())?.into())
}

fn last_first(path: &Path) -> Vec<OsString> {
    path.iter().rev().filter(|&name| name != ".").map(Into::into).collect()
}

/// The entry itself, even if it is a link.
fn look_up(folder: &File, name: &OsStr, missing: Missing) -> io::Result<File> {
    let open = || open_at(folder, name, OFlags::PATH | OFlags::NOFOLLOW);
    match (open(), missing) {
        (Err(error), Missing::Make(mode)) if error.kind() == io::ErrorKind::NotFound => {
            match rustix::fs::mkdirat(folder, name, Mode::from_raw_mode(mode)) {
                Ok(()) | Err(Errno::EXIST) => open(),
                Err(error) => Err(error.into()),
            }
        }
        (entry, _) => entry,
    }
}

/// In a user namespace, root's links such as `/dev/stdout` have another id: that of `/`.
fn is_systems(link: &Metadata, folder: &Metadata, top: &Metadata) -> bool {
    link.uid() == top.uid() && folder.uid() == top.uid() && folder.mode() & 0o022 == 0
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn own_links_lead_where_the_kernel_would_go() {
        let scratch = tempfile::tempdir().unwrap();
        let top = scratch.path().canonicalize().unwrap();
        fs::create_dir_all(top.join("a/b")).unwrap();
        symlink("a/b", top.join("folder")).unwrap();
        symlink(top.join("folder/../absent"), top.join("dangling")).unwrap();
        symlink("round", top.join("round")).unwrap();
        let find = |name, missing| Place::find(&top.join(name), missing);

        fs::write(find("dangling", Missing::Fail).unwrap().path(), "").unwrap();
        assert!(top.join("a/absent").exists());
        assert_eq!(find("round", Missing::Fail).unwrap_err().raw_os_error(), Some(libc::ELOOP));
        assert_eq!(find("folder/c/d", Missing::Fail).unwrap_err().kind(), io::ErrorKind::NotFound);
        assert_eq!(find("folder/c/d", Missing::Make(0o700)).unwrap().shown(), top.join("a/b/c/d"));
    }

    #[test]
    fn a_place_stays_in_its_folder_when_a_link_takes_that_name() {
        let scratch = tempfile::tempdir().unwrap();
        let path = |name| scratch.path().join(name);
        let place = Place::find(&path("folder/file"), Missing::Make(0o700)).unwrap();
        fs::rename(path("folder"), path("moved")).unwrap();
        symlink(".", path("folder")).unwrap();
        fs::write(place.path(), "").unwrap();
        assert!(path("moved/file").exists() && !path("file").exists());
    }
}
