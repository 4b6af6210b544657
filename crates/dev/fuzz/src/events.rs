//! Recordings without checksums or compression, which would turn every mutation into plain damage.

use std::io;

use coreglass_model::event::{Event, Packets, Steps};
use coreglass_model::recording::{MAGIC, Reader, Writer};
use coreglass_query::{Loaded, Options, PAGE_KEEPS, SourceSearch, Study, page};

const FILE_HEADER: usize = 12;
const CHUNK_HEADER: usize = 20;

pub fn read(file: &[u8]) -> Vec<Event> {
    let Ok(mut reader) = Reader::new(file) else { return Vec::new() };
    std::iter::from_fn(|| reader.next_event().ok().flatten()).collect()
}

fn repack(mut event: Event, change: impl Fn(&[u8]) -> io::Result<Vec<u8>>) -> Event {
    if let Event::Packets(Packets { packed, .. }) | Event::Steps(Steps { packed, .. }) = &mut event
    {
        *packed = change(packed).unwrap();
    }
    event
}

/// A recording's records, in the open.
pub fn unpack(file: &[u8]) -> Vec<u8> {
    let mut writer = Writer::new(Vec::new()).unwrap();
    for event in read(file) {
        writer.write(&repack(event, |packed| zstd::decode_all(packed))).unwrap();
    }
    let (file, mut records) = (writer.finish().unwrap(), Vec::new());
    let mut rest = &file[FILE_HEADER..];
    while let Some((header, after)) = rest.split_first_chunk::<CHUNK_HEADER>() {
        let words = header.as_chunks().0;
        let stored;
        (stored, rest) = after.split_at(u32::from_le_bytes(words[1]) as usize);
        records.extend(if words[1] == words[2] {
            stored.into()
        } else {
            zstd::decode_all(stored).unwrap()
        });
    }
    records
}

/// The reverse.
pub fn pack(records: &[u8]) -> Vec<Event> {
    let size = (records.len() as u32).to_le_bytes();
    let header = [*b"\xc6CHK", size, size, crc32fast::hash(records).to_le_bytes()].concat();
    let file = [
        &MAGIC[..],
        &1u32.to_le_bytes(),
        &header,
        &crc32fast::hash(&header).to_le_bytes(),
        records,
    ];
    read(&file.concat())
        .into_iter()
        .map(|event| repack(event, |bytes| zstd::bulk::compress(bytes, 1)))
        .collect()
}

/// Makes the page, which has nearly every view.
pub fn analyse(mut events: Vec<Event>) {
    let loaded = Loaded::read(&mut events, Options::default(), PAGE_KEEPS).unwrap();
    let (selection, search) =
        (loaded.select().unwrap(), SourceSearch { is_off: true, folders: Vec::new() });
    if let Ok(page) = page(&mut Study::new(&loaded, &selection, &mut events, &search)) {
        coreglass_render::html::write(&page, &mut io::sink()).unwrap();
    }
}
