//! The files that this process has read, so that no output takes the place of one.
//!
//! Inputs lead to further inputs: debug files, imports, sources, a bundle's buffers. Only their
//! readers know those, so each is noted as it is opened, and by inode, which sees through links.

use std::collections::BTreeSet;
use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

fn inputs() -> MutexGuard<'static, BTreeSet<(u64, u64)>> {
    static INPUTS: Mutex<BTreeSet<(u64, u64)>> = Mutex::new(BTreeSet::new());
    INPUTS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What tells a file from every other that exists now.
pub fn identity(metadata: &Metadata) -> (u64, u64) {
    (metadata.dev(), metadata.ino())
}

pub(super) fn note(metadata: &Metadata) {
    // A terminal or a socket may well be both read and written.
    if metadata.is_file() {
        inputs().insert(identity(metadata));
    }
}

/// Opens a file of any type for reading, and notes it as an input.
pub fn open_input(path: &Path) -> io::Result<File> {
    let file = File::open(path)?;
    note(&file.metadata()?);
    Ok(file)
}

/// Whether [`open_input`] or [`Root::open`](super::Root::open) has opened this file.
pub fn is_input(metadata: &Metadata) -> bool {
    inputs().contains(&identity(metadata))
}
