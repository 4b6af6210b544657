//! What is at an output's place already, and whether it may go.
//!
//! A recorder holds an exclusive lock on its file from before that has its name until the summary is
//! printed. The lock ends with the process, so a recorder that was killed leaves none.

use std::fs::{self, File, Metadata, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use anyhow::{Context, Result, bail, ensure};
use coreglass_linux::files::{Place, Planted, identity, is_input};
use coreglass_model::recording::MAGIC;
use coreglass_query::{ELF_MAGIC, is_profile};
use flate2::read::MultiGzDecoder;

use super::Content;

const IN_USE: &str = "another coreglass is still recording into it; name another file with -o";

/// A regular file that is no input and no live recording.
pub struct Occupant {
    file: File,
    metadata: Metadata,
    head: Vec<u8>,
}

pub fn refuse_input(metadata: &Metadata) -> Result<()> {
    ensure!(
        !is_input(metadata),
        "it is an input of this command and would be lost; name another file"
    );
    Ok(())
}

/// Fails unless `content` may be written straight into this device, pipe or open file.
pub fn check_stream(place: &Place, metadata: &Metadata, content: Content) -> Result<()> {
    refuse_input(metadata)?;
    ensure!(!metadata.file_type().is_block_device(), "it is a disk, whose data would be lost");
    if metadata.file_type().is_fifo() && !place.is_descriptor() {
        Planted::check(&place.shown(), metadata, None)?;
    } else if metadata.is_file() && content.keeps_old() {
        ensure!(metadata.len() == 0, "it is open on a file that is not empty; name a file with -o");
    }
    Ok(())
}

impl Occupant {
    /// The file at `place`, if there is one. It fails unless `content` may take its place.
    pub fn make_way_for(content: Content, place: &Place) -> Result<Option<Self>> {
        let Some(occupant) = Self::at(place)? else { return Ok(None) };
        let is_program =
            occupant.head.starts_with(ELF_MAGIC) && occupant.metadata.mode() & 0o111 != 0;
        match content {
            _ if occupant.is_older(content) => {}
            Content::Recording => bail!(
                "it holds something other than a coreglass recording; remove it, or name another file with -o"
            ),
            _ if occupant.holds_a_profile() => bail!(
                "it is a recording and would be lost; -o names the output, and the input comes without a flag"
            ),
            Content::Report | Content::Converted(_) if is_program => {
                bail!("it is a program and would be lost; -o names the output")
            }
            _ => {}
        }
        if content.keeps_old() && !occupant.head.is_empty() {
            let old = place.with_added_extension("old")?;
            Self::check_old(&old, content)
                .with_context(|| format!("it cannot be kept as {}", old.shown().display()))?;
        }
        Ok(Some(occupant))
    }

    /// Its permission bits.
    pub fn mode(&self) -> u32 {
        self.metadata.mode() & 0o777
    }

    /// Frees `place`. What it holds gets `.old` added to its name.
    pub fn set_aside(self, place: &Place) -> Result<()> {
        // Of two recorders that have both come this far, only one gets the lock. Without it, the
        // slower would set aside the new file of the faster.
        let is_same = |place: &Place| {
            let found = place.metadata()?.map(|metadata| identity(&metadata));
            io::Result::Ok(found == Some(identity(&self.metadata)))
        };
        ensure!(!is_refused(self.file.try_lock()) && is_same(place)?, IN_USE);
        let old = place.with_added_extension("old")?;
        // Renaming does nothing where both names are links to one file.
        if self.head.is_empty() || is_same(&old)? {
            Ok(fs::remove_file(place.path())?)
        } else {
            Ok(fs::rename(place.path(), old.path())?)
        }
    }

    fn at(place: &Place) -> Result<Option<Self>> {
        let Some(metadata) = place.metadata()? else { return Ok(None) };
        ensure!(
            metadata.is_file(),
            "it is not a regular file; remove it, or name another file with -o"
        );
        refuse_input(&metadata)?;
        let file = place.read().context(
            "it may hold a recording, as it cannot be read; remove it, or name another file with -o",
        )?;
        ensure!(!is_refused(file.try_lock_shared()), IN_USE);
        // Failing to unlock only keeps others away until the file is closed.
        let _ = file.unlock();
        let mut head = Vec::new();
        (&file).take(coreglass_guest::HEAD as u64).read_to_end(&mut head)?;
        Ok(Some(Self { metadata: file.metadata()?, file, head }))
    }

    fn check_old(old: &Place, content: Content) -> Result<()> {
        ensure!(
            Self::at(old)?.is_none_or(|older| older.is_older(content)),
            "that holds something else, which would be lost; remove it, or name another file with -o"
        );
        Ok(())
    }

    /// Whether it is empty, or what an earlier run of the same command would have left.
    fn is_older(&self, content: Content) -> bool {
        match content {
            Content::Recording => MAGIC.starts_with(start(&self.head)),
            Content::Converted(is_of_format) if is_of_format(start(&self.head)) => true,
            _ => self.head.is_empty(),
        }
    }

    /// An input that came through a pipe is known only by this.
    fn holds_a_profile(&self) -> bool {
        let mut unpacked = Vec::new();
        // It fails where the head ends, or at once if this is no gzip file.
        let _ = MultiGzDecoder::new(&self.head[..])
            .take(coreglass_guest::HEAD as u64)
            .read_to_end(&mut unpacked);
        [&self.head, &unpacked]
            .iter()
            .any(|head| is_profile(start(head)) || coreglass_guest::Format::of(head).is_some())
    }
}

fn start(head: &[u8]) -> &[u8] {
    &head[..head.len().min(MAGIC.len())]
}

/// Any other error means a file system without locks, where the check at a run's end must do.
fn is_refused(locking: Result<(), TryLockError>) -> bool {
    matches!(locking, Err(TryLockError::WouldBlock))
}
