//! Reads the code around samples. Files are read and not mapped, as mapped pages would stay ours.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::sync::Arc;

use coreglass_linux::files::{Root, undeleted};
use coreglass_model::event::Arch;
use coreglass_recorder::modules::Found;
use coreglass_symbols::elf::{Binary, Bytes};

/// Something that code is read from, by an offset of its own.
pub trait Code {
    /// The stretch of `range` that is known around `anchor`, with where it starts.
    fn read(&self, range: Range<u64>, anchor: u64) -> (u64, Vec<u8>);
}

/// A program or library.
pub struct CodeFile {
    pub arch: Arch,
    pub path: PathBuf,
    /// The vDSO has no file.
    contents: Result<File, Arc<Binary>>,
    /// As it was when it was opened.
    pub stamp: Option<Stamp>,
}

/// A file's device, inode, size and time of modification.
pub type Stamp = (u64, u64, u64, i64, i64);

fn stamp_of(file: &File) -> Option<Stamp> {
    file.metadata()
        .ok()
        .map(|stat| (stat.dev(), stat.ino(), stat.size(), stat.mtime(), stat.mtime_nsec()))
}

impl CodeFile {
    pub fn new(Found { binary, file }: Found) -> Self {
        let path = undeleted(binary.path()).0.into();
        Self {
            arch: binary.arch(),
            path,
            stamp: file.as_ref().and_then(stamp_of),
            contents: file.ok_or(binary),
        }
    }

    /// `cp` writes a new program into the very file that held the old one.
    pub fn is_unchanged(&self) -> bool {
        self.contents.as_ref().ok().and_then(stamp_of) == self.stamp
    }

    /// For its symbols.
    pub fn binary(&self) -> Option<Arc<Binary>> {
        let parse = |file| {
            Binary::parse(Bytes::map(file).ok()?, self.path.clone(), Arc::<Root>::default()).ok()
        };
        self.contents
            .as_ref()
            .map_or_else(|held| Some(held.clone()), |file| parse(file).map(Arc::new))
    }
}

impl Code for CodeFile {
    fn read(&self, range: Range<u64>, _: u64) -> (u64, Vec<u8>) {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        match &self.contents {
            Ok(file) => {
                let length = file.read_at(&mut bytes, range.start).unwrap_or(0);
                bytes.truncate(length);
            }
            Err(binary) => {
                let start = binary.address_of_offset(range.start).unwrap_or(range.start);
                bytes = binary.code(start..start + bytes.len() as u64).into();
            }
        }
        (range.start, bytes)
    }
}

/// Copies of a process's memory, for code that has no file.
#[derive(Default)]
pub struct Snapshot(BTreeMap<u64, Vec<u8>>);

impl Snapshot {
    /// Each piece lies within one page, and so is read whole or not at all.
    pub const PIECE: u64 = 256;

    /// The pieces that `addresses` are in or next to, as thread `tid` has them now.
    pub fn take(tid: u32, addresses: impl Iterator<Item = u64>) -> Self {
        let mut pieces = BTreeMap::new();
        for own in addresses.map(|address| address - address % Self::PIECE) {
            for start in [own.wrapping_sub(Self::PIECE), own, own.wrapping_add(Self::PIECE)] {
                let read = || coreglass_linux::memory::read(tid, start, Self::PIECE as usize);
                pieces.entry(start).or_insert_with(read);
            }
        }
        pieces.retain(|_, bytes: &mut Vec<u8>| bytes.len() as u64 == Self::PIECE);
        Self(pieces)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn agrees_with(&self, newer: &Self) -> bool {
        newer.0.iter().all(|(start, bytes)| self.0.get(start).is_none_or(|old| old == bytes))
    }

    pub fn absorb(&mut self, newer: Self) {
        self.0.extend(newer.0);
    }
}

impl Code for Snapshot {
    fn read(&self, range: Range<u64>, anchor: u64) -> (u64, Vec<u8>) {
        let mut start = anchor - anchor % Self::PIECE;
        while start > range.start && self.0.contains_key(&(start - Self::PIECE)) {
            start -= Self::PIECE;
        }
        let pieces =
            (start..range.end).step_by(Self::PIECE as usize).map_while(|at| self.0.get(&at));
        let bytes = pieces.flatten().copied().take((range.end - start) as usize);
        (start.max(range.start), bytes.skip(range.start.saturating_sub(start) as usize).collect())
    }
}
