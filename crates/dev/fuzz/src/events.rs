//! Recordings without checksums or compression, which would turn every mutation into plain damage.

use std::io;

use coreglass_analysis::{Filter, GuestFlow, Profile, Selection, Sources, Study};
use coreglass_model::event::{Event, Packets, Steps};
use coreglass_model::flow::Flow;
use coreglass_model::recording::{MAGIC, Reader, Writer};
use coreglass_pt::{Image, Trace};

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
        writer.write(&repack(event, |it| zstd::decode_all(it))).unwrap();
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
        .map(|event| repack(event, |it| zstd::bulk::compress(it, 1)))
        .collect()
}

struct NoSources;

impl Sources for NoSources {
    fn lines(&mut self, _: &str) -> Result<&[String], &str> {
        Err("none")
    }
}

fn draw(selection: &Selection, flow: impl Flow) {
    if let Ok(page) = Study::new(selection, flow).page(&mut NoSources) {
        coreglass_render::html::write(&page, &mut io::sink()).unwrap();
    }
}

/// Makes the page, which has nearly every view.
pub fn analyse(mut events: Vec<Event>) {
    let (mut profile, mut image) = (Profile::new(Filter::default()), Image::default());
    profile.prepare_for_page();
    events
        .iter()
        .filter_map(|event| image.take(event.clone()))
        .for_each(|event| profile.add(event));
    profile.close();
    profile.follow_guest(&mut events).unwrap();
    let selection = Selection::new(&profile).unwrap();
    match GuestFlow::new(&profile, &mut events) {
        Ok(flow) => draw(&selection, flow),
        Err(events) => draw(
            &selection,
            Trace::new(events, &image, profile.tracing().is_some_and(|it| it.timed)),
        ),
    }
}
