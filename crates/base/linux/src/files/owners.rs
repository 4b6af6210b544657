//! Whose links and files are trusted.

use std::fmt;
use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::system::user_id;

/// Whether this is the user that we run as, or the one who started us through `sudo`.
pub fn is_own_user(user: u32) -> bool {
    let through_sudo = || std::env::var("SUDO_UID").is_ok_and(|id| id.parse() == Ok(user));
    user == user_id() || user_id() == 0 && through_sudo()
}

/// A link or a file that another user may have put in our way.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Planted {
    /// Where it is.
    pub path: PathBuf,
    /// Whose it is.
    pub owner: u32,
}

impl Planted {
    /// Fails unless what is at `path` is our own user's, root's or that of the user `also`.
    pub fn check(path: &Path, metadata: &Metadata, also: Option<u32>) -> io::Result<()> {
        match metadata.uid() {
            owner if owner == 0 || is_own_user(owner) || Some(owner) == also => Ok(()),
            owner => {
                let planted = Self { path: path.into(), owner };
                Err(io::Error::new(io::ErrorKind::PermissionDenied, planted))
            }
        }
    }
}

impl fmt::Display for Planted {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (path, owner) = (self.path.display(), self.owner);
        write!(out, "{path} belongs to another user ({owner}), who would choose where it leads")
    }
}

impl std::error::Error for Planted {}
