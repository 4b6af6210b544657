//! Writes a recording.

use std::io::{self, Write};

use super::chunk::{Header, MAX_RATIO, MAX_RAW_SIZE};
use super::{MAGIC, VERSION};
use crate::event::{Event, TALLY, encode_record};

/// A chunk is closed once it holds this much.
const CHUNK_TARGET: usize = 1 << 20;
const ZSTD_LEVEL: i32 = 3;
/// For machine code, which a traced thread waits for. The other takes half as long again, and saves a ninth.
const QUICK_ZSTD_LEVEL: i32 = 1;
/// Smaller stretches of a trace resemble one another, and gain from being compressed again.
const WELL_PACKED: usize = 2048;

/// Appends events to a recording. Nothing is stored until a chunk fills or is flushed.
pub struct Writer<W> {
    out: W,
    pending: Vec<u8>,
    /// How much of that is not worth compressing.
    packed: usize,
    /// How much of it is machine code.
    code: usize,
    records: u64,
    compressor: zstd::bulk::Compressor<'static>,
}

impl<W: Write> Writer<W> {
    /// Writes the file's header.
    pub fn new(mut out: W) -> io::Result<Self> {
        out.write_all(&[&MAGIC[..], &VERSION.to_le_bytes()].concat())?;
        Ok(Self {
            out,
            pending: Vec::new(),
            packed: 0,
            code: 0,
            records: 0,
            compressor: zstd::bulk::Compressor::new(ZSTD_LEVEL)?,
        })
    }

    /// Adds an event.
    pub fn write(&mut self, event: &Event) -> io::Result<()> {
        let before = self.pending.len();
        if let Event::Finish(_) = event {
            // Each chunk stands alone, so nothing else would show that a whole one is gone.
            let mut tally = Vec::new();
            prost::encoding::encode_varint(self.records, &mut tally);
            encode_record(TALLY, &tally, &mut self.pending);
        }
        event.encode(&mut self.pending);
        if self.pending.len() > MAX_RAW_SIZE {
            self.pending.truncate(before);
            return Err(io::Error::other("an event is larger than a chunk may be"));
        }
        self.records += 1;
        if let Event::Content(content) = event {
            self.code += content.bytes.len();
        }
        self.packed += match event {
            Event::Packets(stretch) if stretch.packed.len() >= WELL_PACKED => stretch.packed.len(),
            // They come too fast to be compressed, and are soon replaced.
            Event::Undecoded(piece) => piece.packets.len(),
            _ => 0,
        };
        if self.pending.len() >= CHUNK_TARGET { self.flush() } else { Ok(()) }
    }

    /// How many events it has had.
    pub fn count(&self) -> u64 {
        self.records
    }

    /// Forgets all events after the first `count`, which were flushed. Gives the output, to be cut too.
    pub fn rewind(&mut self, count: u64) -> &mut W {
        (self.records, self.packed, self.code) = (count, 0, 0);
        self.pending.clear();
        &mut self.out
    }

    /// The most that a flush would add to the file.
    pub fn unflushed(&self) -> usize {
        self.pending.len() + Header::SIZE
    }

    /// Hands all events so far to the operating system, as one chunk in one write.
    pub fn flush(&mut self) -> io::Result<()> {
        if self.pending.is_empty() {
            return Ok(());
        }
        let raw_size = self.pending.len();
        let mostly_packed = std::mem::take(&mut self.packed) > raw_size / 4 * 3;
        let is_code = std::mem::take(&mut self.code) > raw_size / 4;
        self.compressor.set_compression_level(if is_code {
            QUICK_ZSTD_LEVEL
        } else {
            ZSTD_LEVEL
        })?;
        let packed =
            if mostly_packed { Vec::new() } else { self.compressor.compress(&self.pending)? };
        let worthwhile = packed.len() < raw_size && packed.len() * MAX_RATIO >= raw_size;
        let stored = if worthwhile { &packed } else { &self.pending };
        let mut chunk = Vec::with_capacity(Header::SIZE + stored.len());
        Header { stored_size: stored.len(), raw_size, checksum: crc32fast::hash(stored) }
            .encode(&mut chunk);
        chunk.extend_from_slice(stored);
        self.pending.clear();
        self.out.write_all(&chunk)?;
        self.out.flush()
    }

    /// Flushes, and gives the output back.
    pub fn finish(mut self) -> io::Result<W> {
        self.flush()?;
        Ok(self.out)
    }
}
