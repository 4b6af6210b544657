//! Keeps a run's Intel PT packets in a temporary file, until all else about the run is known.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use coreglass_model::event::Kept;
use coreglass_model::flow::Gap;
use coreglass_pt::hardware::{Follower, Keeper, Setting};

use crate::journal::Journal;

/// How much is read back at a time.
const WINDOW: u64 = 1 << 20;

/// Whose a buffer is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Owner {
    /// It has one thread's packets.
    Thread(u32),
    /// It has those of all threads that ran on a CPU.
    Cpu(u32),
}

/// Code that is traced while all else is not.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Filter {
    /// Its file.
    pub path: PathBuf,
    /// Its offsets there.
    pub range: Range<u64>,
}

impl Filter {
    /// Those in the kernel's syntax, such as `filter 0x10/0x20@/bin/ls`, with commas between.
    pub fn parse_all(text: &str) -> Vec<Self> {
        let parse = |part: &str| {
            let (numbers, path) = part.trim().strip_prefix("filter")?.split_once('@')?;
            let number = |text: &str| u64::from_str_radix(text.trim().strip_prefix("0x")?, 16).ok();
            let (start, size) = numbers
                .split_once('/')
                .and_then(|halves| number(halves.0).zip(number(halves.1)))?;
            Some(Self { path: path.into(), range: start..start.checked_add(size)? })
        };
        text.split(',').filter_map(parse).collect()
    }
}

impl std::fmt::Display for Filter {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Range { start, end } = self.range;
        write!(out, "filter {start:#x}/{:#x}@{}", end - start, self.path.display())
    }
}

/// A file that is only added to.
pub(super) struct Spool(File, u64);

impl Spool {
    pub fn new() -> io::Result<Self> {
        Ok(Self(tempfile::tempfile()?, 0))
    }

    pub fn add(&mut self, bytes: &[u8]) -> io::Result<Range<u64>> {
        self.0.write_all_at(bytes, self.1)?;
        self.1 += bytes.len() as u64;
        Ok(self.1 - bytes.len() as u64..self.1)
    }

    pub fn read(&self, range: Range<u64>, out: &mut Vec<u8>) -> io::Result<()> {
        let start = out.len();
        out.resize(start + (range.end - range.start) as usize, 0);
        self.0.read_exact_at(&mut out[start..], range.start)
    }
}

/// The buffers of a run.
pub struct Buffers {
    /// How they were made.
    pub setting: Setting,
    /// How much of the run they hold.
    pub kept: Kept,
    /// None if everything was traced.
    pub filters: Vec<Filter>,
    /// When a trigger fired, in which thread, and what that did. What comes after is left out.
    pub trigger: Option<(u64, u32, String)>,
    /// Set if all that is added is to be recorded as it comes.
    pub journal: Option<Journal>,
    spool: Spool,
    /// Where each piece is in the spool. `None` is where packets were lost.
    pieces: BTreeMap<Owner, Vec<Option<Range<u64>>>>,
}

impl Buffers {
    /// Starts empty.
    pub fn new(setting: Setting) -> io::Result<Self> {
        Ok(Self {
            setting,
            kept: Kept::Whole,
            filters: Vec::new(),
            trigger: None,
            journal: None,
            spool: Spool::new()?,
            pieces: BTreeMap::new(),
        })
    }

    /// Adds to the end of a buffer.
    pub fn add(&mut self, owner: Owner, bytes: &[u8]) -> io::Result<()> {
        self.journal.iter_mut().for_each(|journal| journal.add_packets(owner, Some(bytes)));
        let piece = (!bytes.is_empty()).then(|| self.spool.add(bytes)).transpose()?;
        self.pieces.entry(owner).or_default().extend(piece.map(Some));
        Ok(())
    }

    /// Takes so many bytes off the end of a buffer's last piece.
    pub fn shorten(&mut self, owner: Owner, count: u64) {
        if let Some(Some(piece)) = self.pieces.get_mut(&owner).and_then(|pieces| pieces.last_mut())
        {
            piece.end = piece.end.saturating_sub(count).max(piece.start);
        }
    }

    /// Notes that packets were lost after those that a buffer has.
    pub fn note_loss(&mut self, owner: Owner) {
        self.journal.iter_mut().for_each(|journal| journal.add_packets(owner, None));
        self.pieces.entry(owner).or_default().push(None);
    }

    /// The bytes of all together.
    pub fn size(&self) -> u64 {
        self.spool.1
    }

    pub(super) fn owners(&self) -> impl Iterator<Item = Owner> {
        self.pieces.keys().copied()
    }

    pub(super) fn feed(
        &self,
        owner: Owner,
        follower: &mut Follower<impl Keeper>,
    ) -> io::Result<()> {
        let mut bytes = Vec::new();
        for piece in &self.pieces[&owner] {
            let Some(piece) = piece else {
                follower.feed(&std::mem::take(&mut bytes), true);
                follower.skip(Gap::Missing);
                continue;
            };
            for start in piece.clone().step_by(WINDOW as usize) {
                self.spool.read(start..piece.end.min(start + WINDOW), &mut bytes)?;
                bytes.drain(..follower.feed(&bytes, false));
            }
        }
        follower.feed(&bytes, true);
        Ok(())
    }
}
