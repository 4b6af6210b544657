//! Splits the data of a perf.data file into records, unpacking those that are compressed.

use std::io::{self, Read};

use coreglass_linux::perf::abi::record::HEADER_SIZE;
use coreglass_model::bytes::Cursor;
use zstd::stream::raw::{Decoder, InBuffer, Operation, OutBuffer};

/// Kinds of record that perf adds to the kernel's.
pub mod kind {
    pub const ATTR: u32 = 64;
    pub const TRACING_DATA: u32 = 66;
    pub const BUILD_ID: u32 = 67;
    pub const FINISHED_ROUND: u32 = 68;
    pub const AUXTRACE_INFO: u32 = 70;
    pub const AUXTRACE: u32 = 71;
    pub const STAT: u32 = 76;
    pub const EVENT_UPDATE: u32 = 78;
    pub const TIME_CONV: u32 = 79;
    pub const FEATURE: u32 = 80;
    pub const COMPRESSED: u32 = 81;
    pub const COMPRESSED2: u32 = 83;
    pub const LAST_KNOWN: u32 = 84;
}

/// How the records ended, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ending {
    Clean,
    Cut,
    /// Records have no marker to find the next one by.
    Damaged,
}

/// Passes on each record, header included, with any data that is attached to it.
pub fn for_each_record(
    input: impl Read,
    mut visit: impl FnMut(&[u8], &mut dyn Read) -> io::Result<()>,
) -> io::Result<Ending> {
    let mut records = Records::new(input)?;
    loop {
        if let Some(ending) = records.step(&mut visit)? {
            return Ok(ending);
        }
    }
}

/// The same, a little at a time.
pub struct Records<R> {
    input: R,
    unpacker: Unpacker,
    record: Vec<u8>,
}

impl<R: Read> Records<R> {
    pub fn new(input: R) -> io::Result<Self> {
        let unpacker = Unpacker { decoder: Decoder::new()?, unpacked: Vec::new() };
        Ok(Self { input, unpacker, record: Vec::new() })
    }

    /// Passes on the next record, or all that this packs. Gives the ending if there is none.
    pub fn step(
        &mut self,
        visit: &mut impl FnMut(&[u8], &mut dyn Read) -> io::Result<()>,
    ) -> io::Result<Option<Ending>> {
        let Self { input, unpacker, record } = self;
        record.clear();
        match input.by_ref().take(HEADER_SIZE as u64).read_to_end(record)? {
            0 if unpacker.unpacked.is_empty() => return Ok(Some(Ending::Clean)),
            HEADER_SIZE => {}
            _ => return Ok(Some(Ending::Cut)),
        }
        let Some((record_kind, size)) = parse_header(record) else {
            return Ok(Some(Ending::Damaged));
        };
        input.by_ref().take((size - HEADER_SIZE) as u64).read_to_end(record)?;
        if record.len() < size {
            return Ok(Some(Ending::Cut));
        }
        let mut body = Cursor(&record[HEADER_SIZE..]);
        if let kind::COMPRESSED | kind::COMPRESSED2 = record_kind {
            // The second form is padded, and so gives its real length first.
            let length = if record_kind == kind::COMPRESSED {
                Some(body.0.len() as u64)
            } else {
                body.u64()
            };
            match length.and_then(|length| body.take(length)) {
                Some(packed) if unpacker.feed(packed, visit)? => return Ok(None),
                _ => return Ok(Some(Ending::Damaged)),
            }
        }
        // These two are followed by data that their size does not count.
        let attached = match record_kind {
            kind::AUXTRACE => body.u64().unwrap_or(0),
            kind::TRACING_DATA => body.u32().unwrap_or(0).into(),
            _ => 0,
        };
        let mut attached = input.by_ref().take(attached);
        visit(record, &mut attached)?;
        if attached.limit() > 0 && attached.limit() > io::copy(&mut attached, &mut io::sink())? {
            return Ok(Some(Ending::Cut));
        }
        Ok(None)
    }
}

/// A record's kind and size, unless no record could have them.
fn parse_header(bytes: &[u8]) -> Option<(u32, usize)> {
    let mut header = Cursor(bytes);
    let (record_kind, _flags, size) = (header.u32()?, header.u16()?, usize::from(header.u16()?));
    (size >= HEADER_SIZE && (1..256).contains(&record_kind)).then_some((record_kind, size))
}

/// All compressed records form one zstd stream, and a record inside may span several of them.
struct Unpacker {
    decoder: Decoder<'static>,
    unpacked: Vec<u8>,
}

impl Unpacker {
    /// False if the stream is damaged. Memory stays small however much it expands.
    fn feed(
        &mut self,
        packed: &[u8],
        visit: &mut impl FnMut(&[u8], &mut dyn Read) -> io::Result<()>,
    ) -> io::Result<bool> {
        let mut input = InBuffer::around(packed);
        loop {
            self.unpacked.reserve(1 << 17);
            let filled = self.unpacked.len();
            if self
                .decoder
                .run(&mut input, &mut OutBuffer::around_pos(&mut self.unpacked, filled))
                .is_err()
            {
                return Ok(false);
            }
            let more_may_come = self.unpacked.len() == self.unpacked.capacity();
            let mut rest = &self.unpacked[..];
            while rest.len() >= HEADER_SIZE {
                let Some((_, size)) = parse_header(rest) else { return Ok(false) };
                let Some(record) = rest.split_off(..size) else { break };
                visit(record, &mut io::empty())?;
            }
            self.unpacked.drain(..self.unpacked.len() - rest.len());
            if input.pos() == packed.len() && !more_may_come {
                return Ok(true);
            }
        }
    }
}
