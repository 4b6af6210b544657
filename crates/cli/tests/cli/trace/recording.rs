//! A trace's events, for the tests and benchmarks that hand them to other tools.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use coreglass_model::event::Event;
use coreglass_model::recording::Reader;
use coreglass_pt::Image;
use coreglass_pt::stretch::Unpacker;

pub fn events(path: &Path) -> Vec<Event> {
    let mut reader = Reader::new(File::open(path).unwrap()).unwrap();
    std::iter::from_fn(|| reader.next_event().unwrap()).collect()
}

pub fn image_of(events: &[Event]) -> Image {
    let mut image = Image::default();
    events.iter().for_each(|event| drop(image.take(event.clone())));
    image
}

/// Writes the first thread as `packets`, `code` and `sections`, which is what `./libipt` reads.
pub fn write_for_libipt(events: &[Event], folder: &Path) {
    let mut packets = File::create(folder.join("packets")).unwrap();
    let (mut contents, mut pages, mut unpacker) =
        (BTreeMap::new(), BTreeMap::new(), Unpacker::default());
    let image = image_of(events);
    for event in events {
        match event {
            Event::Content(content) => _ = contents.insert(content.id, &content.bytes),
            Event::Mapped(mapped) => {
                assert_eq!(pages.insert(mapped.start, contents[&mapped.content]), None)
            }
            Event::Packets(stretch) if stretch.thread == 1 => {
                packets.write_all(unpacker.unpack(&image, stretch).unwrap()).unwrap()
            }
            _ => {}
        }
    }
    // Pages that are near one another make one section, as in the file, or libipt would be slowed.
    let (mut code, mut sections) = (Vec::new(), Vec::<(u64, usize, usize)>::new());
    for (start, bytes) in pages {
        if sections.last().is_none_or(|&(first, size, _)| start - first > size as u64 + (4 << 20)) {
            sections.push((start, 0, code.len()));
        }
        let (first, size, offset) = sections.last_mut().unwrap();
        code.resize(*offset + (start - *first) as usize, 0);
        code.extend(bytes);
        *size = code.len() - *offset;
    }
    fs::write(folder.join("code"), code).unwrap();
    let lines = sections.iter().map(|(start, size, offset)| format!("{start} {size} {offset}\n"));
    fs::write(folder.join("sections"), lines.collect::<String>()).unwrap();
}
