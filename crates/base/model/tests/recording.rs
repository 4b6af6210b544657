//! The recording file keeps its promises for any events, cut or damaged anywhere.
#![allow(clippy::unwrap_used)]

use coreglass_model::caveat::{Caveat, Kind};
use coreglass_model::event::{Code, Event, Sample};
use coreglass_model::recording::{Damage, OpenError, Reader, Writer};
use proptest::prelude::*;

const FILE_HEADER: usize = 12;

fn event() -> impl Strategy<Value = Event> {
    prop_oneof![
        (any::<u64>(), any::<u32>(), any::<Option<u32>>()).prop_map(|(time_ns, thread, cpu)| {
            Sample { time_ns, thread, cpu, ..Sample::default() }.into()
        }),
        ".{0,40}".prop_map(|cause| Caveat::Timer { cause }.into()),
        // Some of these compress further than a reader accepts.
        (0..30_000usize)
            .prop_map(|length| Code { bytes: vec![0x90; length], ..Code::default() }.into()),
    ]
}

fn chunks() -> impl Strategy<Value = Vec<Vec<Event>>> {
    prop::collection::vec(prop::collection::vec(event(), 1..8), 1..6)
}

fn write(chunks: &[Vec<Event>]) -> Vec<u8> {
    let mut writer = Writer::new(Vec::new()).unwrap();
    for chunk in chunks {
        chunk.iter().for_each(|event| writer.write(event).unwrap());
        writer.flush().unwrap();
    }
    writer.finish().unwrap()
}

fn read(bytes: &[u8]) -> Result<(Vec<Event>, Damage), OpenError> {
    let mut reader = Reader::new(bytes)?;
    let events = std::iter::from_fn(|| reader.next_event().unwrap()).collect();
    Ok((events, reader.damage().clone()))
}

/// A chunk as `docs/recording-format.md` describes it, with any claim for its unpacked size.
fn chunk(stored: &[u8], raw_size: u32) -> Vec<u8> {
    let fields = [stored.len() as u32, raw_size, crc32fast::hash(stored)].map(u32::to_le_bytes);
    let header = [&b"\xc6CHK"[..], fields.as_flattened()].concat();
    [&header[..], &crc32fast::hash(&header).to_le_bytes(), stored].concat()
}

proptest! {
    #![proptest_config(coreglass_testkit::seeded(200))]

    #[test]
    fn a_file_cut_anywhere_gives_exactly_its_whole_chunks(chunks in chunks(), place: prop::sample::Index) {
        let bytes = write(&chunks);
        prop_assert_eq!(read(&bytes).unwrap(), (chunks.concat(), Damage::default()));
        let length = FILE_HEADER + place.index(bytes.len() - FILE_HEADER);
        let whole = (0..chunks.len()).rfind(|&count| write(&chunks[..count]).len() <= length).unwrap();
        let cut_bytes = (length - write(&chunks[..whole]).len()) as u64;
        prop_assert_eq!(read(&bytes[..length]).unwrap(), (chunks[..whole].concat(), Damage { cut_bytes, ..Damage::default() }));
    }

    #[test]
    fn a_flipped_bit_costs_its_own_chunk_and_no_other(mut chunks in chunks(), place: prop::sample::Index, bit in 0..8u8) {
        let mut bytes = write(&chunks);
        let at = FILE_HEADER + place.index(bytes.len() - FILE_HEADER);
        bytes[at] ^= 1 << bit;
        chunks.remove((0..chunks.len()).rfind(|&count| write(&chunks[..count]).len() <= at).unwrap());
        let (events, damage) = read(&bytes).unwrap();
        prop_assert_eq!(events, chunks.concat());
        prop_assert_eq!(damage.caveats().len(), 1);
    }

    #[test]
    fn no_damage_invents_an_event(chunks in chunks(), damages: [(u8, u32, u8); 3]) {
        let mut bytes = write(&chunks);
        damages.into_iter().for_each(|damage| coreglass_testkit::damage(&mut bytes, damage));
        let written = chunks.concat();
        prop_assert!(read(&bytes).unwrap_or_default().0.iter().all(|event| written.contains(event)));
    }

    #[test]
    fn a_chunk_of_anything_leaves_the_next_one_readable(stored: Vec<u8>, claim in prop_oneof![Just(None), any::<u32>().prop_map(Some)]) {
        let last: Event = Caveat::NoSamples.into();
        let good = write(&[vec![last.clone()]]);
        let bad = chunk(&stored, claim.unwrap_or(stored.len() as u32));
        let (events, _) = read(&[&good[..FILE_HEADER], &bad, &good[FILE_HEADER..]].concat()).unwrap();
        prop_assert_eq!(events.last(), Some(&last));
    }
}

#[test]
fn unknown_records_are_counted_and_unknown_fields_ignored() {
    // Kind 99 with three bytes, then a notice "hi" that also has field 15.
    let records = b"\x63\x03abc\x0d\x06\x0a\x02hi\x78\x01";
    let (events, damage) =
        read(&[write(&[]), chunk(records, records.len() as u32)].concat()).unwrap();
    assert_eq!(events, [Caveat::Worded { kind: Kind::Unknown, text: "hi".into() }.into()]);
    assert_eq!(damage, Damage { unknown_records: 1, ..Damage::default() });
}

/// Add a line for each caveat that a recorder begins to store, and never change one.
#[test]
fn every_caveat_that_has_been_stored_still_reads() {
    for line in include_str!("stored-caveats.jsonl").lines() {
        let record = [&[40, line.len() as u8], line.as_bytes()].concat();
        let (events, damage) =
            read(&[write(&[]), chunk(&record, record.len() as u32)].concat()).unwrap();
        let [Event::Caveat(caveat)] = &events[..] else { panic!("{line}: {damage:?}") };
        assert_eq!(serde_json::to_string(caveat).unwrap(), line);
    }
}
