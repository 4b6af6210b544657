//! Reads a recording, saving what it can of a cut or damaged one.

use std::io::{self, BufReader, Read};

use prost::encoding::decode_varint;

use super::chunk::Header;
use super::{MAGIC, VERSION};
use crate::bytes::Cursor;
use crate::caveat::Caveat;
use crate::event::{Event, TALLY};

/// Why a file cannot be read as a recording at all.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    /// The magic number is wrong.
    #[error("it is not a coreglass recording")]
    NotARecording,
    /// The file ends before its first chunk could begin.
    #[error("it ends inside its header, so nothing was recorded; record again")]
    CutHeader,
    /// The format version is not one that this program knows.
    #[error(
        "its format version is {0} and this coreglass reads version {VERSION}; upgrade coreglass"
    )]
    UnknownVersion(u32),
    /// Reading failed.
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// What a [`Reader`] had to pass over.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Damage {
    /// Bytes in or between chunks that failed their checksum.
    pub damaged_bytes: u64,
    /// Bytes of an incomplete last chunk.
    pub cut_bytes: u64,
    /// Records of kinds that this version does not know.
    pub unknown_records: u64,
    /// Records of known kinds that could not be decoded.
    pub malformed_records: u64,
    /// How many records were written and how many were found, if those differ.
    pub miscount: Option<(u64, u64)>,
}

impl Damage {
    /// One for each sort of damage found.
    pub fn caveats(&self) -> Vec<Caveat> {
        let some = |count: u64| Some(count).filter(|&count| count > 0);
        let found = [
            some(self.damaged_bytes).map(|bytes| Caveat::DamagedBytes { bytes }),
            some(self.cut_bytes).map(|bytes| Caveat::CutBytes { bytes }),
            some(self.unknown_records).map(|records| Caveat::UnknownRecords { records }),
            some(self.malformed_records).map(|records| Caveat::MalformedRecords { records }),
        ];
        let mut caveats = Vec::from_iter(found.into_iter().flatten());
        if caveats.is_empty() {
            caveats
                .extend(self.miscount.map(|(written, read)| Caveat::Miscounted { written, read }));
        }
        caveats
    }
}

/// Yields a recording's events in order, holding one chunk in memory at a time.
pub struct Reader<R> {
    input: BufReader<R>,
    chunk: Vec<u8>,
    position: usize,
    records: u64,
    decompressor: zstd::bulk::Decompressor<'static>,
    damage: Damage,
}

impl<R: Read> Reader<R> {
    /// Checks the file's header.
    pub fn new(input: R) -> Result<Self, OpenError> {
        let mut input = BufReader::new(input);
        let header = read_up_to(&mut input, MAGIC.len() + 4)?;
        let (magic, version) = header.split_at(header.len().min(MAGIC.len()));
        if !MAGIC.starts_with(magic) {
            return Err(OpenError::NotARecording);
        }
        match Cursor(version).u32() {
            None => Err(OpenError::CutHeader),
            Some(VERSION) => Ok(Self {
                input,
                chunk: Vec::new(),
                position: 0,
                records: 0,
                decompressor: zstd::bulk::Decompressor::new()?,
                damage: Damage::default(),
            }),
            Some(version) => Err(OpenError::UnknownVersion(version)),
        }
    }

    /// The next event, or `None` at the end. Only a failing device is an error.
    pub fn next_event(&mut self) -> io::Result<Option<Event>> {
        loop {
            while self.position == self.chunk.len() {
                if !self.load_chunk()? {
                    return Ok(None);
                }
            }
            let mut rest = &self.chunk[self.position..];
            let Some((kind, fields)) = split_record(&mut rest) else {
                self.damage.malformed_records += 1;
                self.position = self.chunk.len();
                continue;
            };
            self.position = self.chunk.len() - rest.len();
            if kind == TALLY {
                let counts = (Cursor(fields).varint().unwrap_or(0), self.records);
                self.damage.miscount =
                    self.damage.miscount.or((counts.0 != counts.1).then_some(counts));
                continue;
            }
            self.records += 1;
            match Event::decode(kind, fields) {
                Ok(Some(event)) => return Ok(Some(event)),
                Ok(None) => self.damage.unknown_records += 1,
                Err(_) => self.damage.malformed_records += 1,
            }
        }
    }

    /// What has been passed over so far.
    pub fn damage(&self) -> &Damage {
        &self.damage
    }

    /// Loads the next chunk, which is left empty if it is damaged. False at the end of the file.
    fn load_chunk(&mut self) -> io::Result<bool> {
        self.chunk.clear();
        self.position = 0;
        let Some(header) = self.find_header()? else { return Ok(false) };
        let stored = read_up_to(&mut self.input, header.stored_size)?;
        let size_in_file = (Header::SIZE + stored.len()) as u64;
        if stored.len() < header.stored_size {
            self.damage.cut_bytes += size_in_file;
            return Ok(false);
        }
        let raw = if crc32fast::hash(&stored) != header.checksum {
            None
        } else if header.raw_size == header.stored_size {
            Some(stored)
        } else {
            self.decompressor.decompress(&stored, header.raw_size).ok()
        };
        match raw {
            Some(raw) => self.chunk = raw,
            None => self.damage.damaged_bytes += size_in_file,
        }
        Ok(true)
    }

    /// Slides forward a byte at a time until an intact chunk header is found.
    fn find_header(&mut self) -> io::Result<Option<Header>> {
        let first = read_up_to(&mut self.input, Header::SIZE)?;
        let Ok(mut window) = <[u8; Header::SIZE]>::try_from(&first[..]) else {
            self.damage.cut_bytes += first.len() as u64;
            return Ok(None);
        };
        let mut following = (&mut self.input).bytes();
        loop {
            if let Some(header) = Header::decode(&window) {
                return Ok(Some(header));
            }
            let Some(byte) = following.next().transpose()? else {
                self.damage.damaged_bytes += Header::SIZE as u64;
                return Ok(None);
            };
            self.damage.damaged_bytes += 1;
            window.copy_within(1.., 0);
            window[Header::SIZE - 1] = byte;
        }
    }
}

/// Grows with the bytes that are really there, not with `limit`.
fn read_up_to(input: &mut impl Read, limit: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    input.take(limit as u64).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn split_record<'a>(rest: &mut &'a [u8]) -> Option<(u64, &'a [u8])> {
    let kind = decode_varint(rest).ok()?;
    let length = usize::try_from(decode_varint(rest).ok()?).ok()?;
    Some((kind, rest.split_off(..length)?))
}
