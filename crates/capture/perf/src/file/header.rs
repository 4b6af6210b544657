//! The start of a perf.data file, and the sections that it points to.

use std::io::{self, Read, Seek, SeekFrom};

use coreglass_linux::perf::abi::Attr;
use coreglass_model::bytes::Cursor;
use coreglass_model::caveat::Caveat;

use super::ImportError;
use super::metadata::{MAX_EVENTS, Metadata, feature};

pub const MAGIC: &[u8; 8] = b"PERFILE2";
pub const SWAPPED_MAGIC: &[u8; 8] = b"2ELIFREP";
pub const OLD_MAGIC: &[u8; 8] = b"PERFFILE";
const PIPE_HEADER_SIZE: u64 = 16;
const FILE_HEADER_SIZE: u64 = 104;
/// Of a section only so much is read.
pub const MAX_SECTION_SIZE: u64 = 64 << 20;

/// The records, at whose start the input is left.
pub struct Data {
    pub size: u64,
    /// Something wrong that does not stop them being read.
    pub flaw: Option<Caveat>,
    /// More are in the other files of its folder.
    pub has_parts: bool,
}

#[derive(Clone, Copy)]
struct Section {
    offset: u64,
    size: u64,
}

impl Section {
    fn parse(fields: &mut Cursor) -> Option<Self> {
        Some(Self { offset: fields.u64()?, size: fields.u64()? })
    }

    /// As much of it as the file really has.
    fn read(self, input: &mut (impl Read + Seek), file_size: u64) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        input.seek(SeekFrom::Start(self.offset.min(file_size)))?;
        input.take(self.size.min(MAX_SECTION_SIZE)).read_to_end(&mut bytes)?;
        Ok(bytes)
    }
}

pub fn read(input: &mut (impl Read + Seek), metadata: &mut Metadata) -> Result<Data, ImportError> {
    const CUT: ImportError = ImportError::Damaged("it ends inside its header");
    let file_size = input.seek(SeekFrom::End(0))?;
    let header = Section { offset: 0, size: FILE_HEADER_SIZE }.read(input, file_size)?;
    let mut fields = Cursor(&header);
    match fields.take(8).ok_or(CUT)? {
        magic if magic == SWAPPED_MAGIC => return Err(ImportError::BigEndian),
        magic if magic == OLD_MAGIC => return Err(ImportError::TooOld),
        _ => {}
    }
    if fields.u64().ok_or(CUT)? == PIPE_HEADER_SIZE {
        input.seek(SeekFrom::Start(PIPE_HEADER_SIZE))?;
        return Ok(Data { size: u64::MAX, flaw: None, has_parts: false });
    }
    let entry_size = fields.u64().ok_or(CUT)?;
    let mut section = || Section::parse(&mut fields).ok_or(CUT);
    let (events, data, _event_types) = (section()?, section()?, section()?);
    let features: Vec<u64> = fields.u64s(4).ok_or(CUT)?.collect();
    let has_parts = features[0] >> feature::DIRECTORY & 1 == 1;
    read_events(input, file_size, events, entry_size, metadata)?;

    let data_end = data.offset.saturating_add(data.size);
    // perf fills in the size last, so it is zero if perf was killed.
    let flaw = if data.size == 0 {
        Some(Caveat::PerfDataUnclosed)
    } else if data_end > file_size {
        Some(Caveat::PerfDataCut)
    } else {
        let whole = read_features(input, file_size, &features, data_end, metadata)?;
        (!whole).then_some(Caveat::PerfDataHeaderCut)
    };
    input.seek(SeekFrom::Start(data.offset.min(file_size)))?;
    Ok(Data { size: if data.size == 0 { u64::MAX } else { data.size }, flaw, has_parts })
}

fn read_events(
    input: &mut (impl Read + Seek),
    file_size: u64,
    events: Section,
    entry_size: u64,
    metadata: &mut Metadata,
) -> Result<(), ImportError> {
    const DAMAGED: ImportError = ImportError::Damaged("its list of events is cut or damaged");
    if !(80..=4096).contains(&entry_size) || events.size / entry_size > MAX_EVENTS as u64 {
        return Err(DAMAGED);
    }
    let table = events.read(input, file_size)?;
    if table.len() as u64 != events.size {
        return Err(DAMAGED);
    }
    // The lists of ids do not overlap, so together they fit in the file.
    let mut budget = file_size.min(MAX_SECTION_SIZE);
    for entry in table.chunks_exact(entry_size as usize) {
        let (attr, ids) = entry.split_at(entry.len() - 16);
        let ids = Section::parse(&mut Cursor(ids)).ok_or(DAMAGED)?;
        budget = budget.checked_sub(ids.size).ok_or(DAMAGED)?;
        metadata.add_event(Attr::from_bytes(attr), &ids.read(input, file_size)?);
    }
    Ok(())
}

/// A table after the records has a section for each feature bit that is set. False if any is bad.
fn read_features(
    input: &mut (impl Read + Seek),
    file_size: u64,
    bits: &[u64],
    table_offset: u64,
    metadata: &mut Metadata,
) -> io::Result<bool> {
    let table = Section { offset: table_offset, size: 256 * 16 }.read(input, file_size)?;
    let mut table = Cursor(&table);
    let mut whole = true;
    for number in (0..256).filter(|&number| bits[number as usize / 64] >> (number % 64) & 1 == 1) {
        let Some(section) = Section::parse(&mut table) else { return Ok(false) };
        whole &= section.offset.saturating_add(section.size) <= file_size;
        if feature::USED.contains(&number) {
            whole &=
                metadata.read_feature(number, Cursor(&section.read(input, file_size)?)).is_some();
        }
    }
    Ok(whole)
}
