//! perf.data that this machine's hardware cannot produce, and real files that are damaged.
#![allow(clippy::unwrap_used)]

use coreglass_linux::perf::abi::{Attr, branch, context, flag, format, misc, record, sample};
use coreglass_model::caveat::Caveat;
use coreglass_model::event::{Event, LossCause, Sample};
use coreglass_perf::file::{ImportError, ImportOptions, import};
use coreglass_testkit::{need, shared};
use proptest::prelude::*;
use proptest::test_runner::TestRunner;

const THREAD: u64 = 7 << 32 | 7;
const BASICS: u64 = sample::IP | sample::TID | sample::TIME;

fn events_of(bytes: &[u8]) -> Result<Vec<Event>, ImportError> {
    let mut events = Vec::new();
    import(std::io::Cursor::new(bytes), ImportOptions::default(), &mut |event| {
        events.push(event.clone());
        Ok(())
    })?;
    Ok(events)
}

fn samples(events: &[Event]) -> Vec<Sample> {
    events
        .iter()
        .filter_map(|event| if let Event::Sample(sample) = event { Some(*sample) } else { None })
        .collect()
}

fn encode(kind: u32, flags: u16, words: &[u64]) -> Vec<u8> {
    let header = u64::from(kind) | u64::from(flags) << 32 | (8 + 8 * words.len() as u64) << 48;
    [header].iter().chain(words).flat_map(|word| word.to_le_bytes()).collect()
}

/// A file in pipe mode with one event, in which thread 7 has `/nowhere` mapped from 0x1000.
fn pipe(attr: Attr, records: &[Vec<u8>]) -> Vec<u8> {
    let attr =
        Attr { size: size_of::<Attr>() as u32, flags: flag::SAMPLE_ID_ALL, period: 100, ..attr };
    let map = [THREAD, 0x1000, 0x1000, 0, u64::from_le_bytes(*b"/nowhere"), 0, THREAD, 1];
    let opening = [
        b"PERFILE2\x10\0\0\0\0\0\0\0".to_vec(),
        encode(64, 0, &bytemuck::cast::<_, [u64; 16]>(attr)),
        encode(record::MMAP, misc::USER, &map),
    ];
    [opening.concat(), records.concat()].concat()
}

/// The addresses of the first stack that was stored, outermost first.
fn first_stack(events: &[Event]) -> &[u64] {
    events
        .iter()
        .find_map(
            |event| if let Event::Stack(stack) = event { Some(&stack.addresses) } else { None },
        )
        .unwrap()
}

#[test]
fn a_precise_sample_keeps_its_address_past_a_group_read_with_lost_counts() {
    let read_format = format::GROUP | format::ID | format::LOST | format::TOTAL_TIME_ENABLED;
    let attr = Attr {
        sample_type: BASICS | sample::READ | sample::CALLCHAIN,
        read_format,
        ..Attr::default()
    };
    // The chain starts a little after the precise address, where the interrupt was taken.
    let words = [0x1100, THREAD, 5, 2, 99, 1, 1, 0, 2, 2, 0, 3, context::USER, 0x1108, 0x1201];
    let events =
        events_of(&pipe(attr, &[encode(record::SAMPLE, misc::USER | misc::EXACT_IP, &words)]))
            .unwrap();
    let sample = samples(&events)[0];
    assert_eq!((sample.address, sample.exact, sample.weight), (0x100, true, 100));
    assert_eq!(first_stack(&events), [0x200]);
}

#[test]
fn a_branch_record_of_open_calls_serves_as_the_stack() {
    let branch_sample_type = branch::CALL_STACK | branch::HW_INDEX;
    let attr =
        Attr { sample_type: BASICS | sample::BRANCH_STACK, branch_sample_type, ..Attr::default() };
    let words = [0x1100, THREAD, 5, 2, 0, 0x1210, 0x10f0, 0, 0x1310, 0x1200, 0];
    assert_eq!(
        first_stack(
            &events_of(&pipe(attr, &[encode(record::SAMPLE, misc::USER, &words)])).unwrap()
        ),
        [0x310, 0x210]
    );
}

#[test]
fn unknown_and_malformed_records_are_counted_and_the_rest_is_put_in_order() {
    let sample = |time| encode(record::SAMPLE, misc::USER, &[0x1100, THREAD, time]);
    let records = [
        sample(31),
        encode(200, 0, &[1]),
        encode(record::SAMPLE, misc::USER, &[0x1100]),
        sample(11),
    ];
    let events =
        events_of(&pipe(Attr { sample_type: BASICS, ..Attr::default() }, &records)).unwrap();
    assert_eq!(samples(&events).iter().map(|sample| sample.time_ns).collect::<Vec<_>>(), [10, 30]);
    assert!(
        events.iter().any(
            |event| matches!(event, Event::Loss(loss) if loss.cause() == LossCause::Malformed)
        )
    );
    assert!(events.contains(&Caveat::UnknownRecords { records: 1 }.into()));
}

proptest! {
    #![proptest_config(coreglass_testkit::seeded(500))]

    #[test]
    fn any_records_of_any_layout_give_a_finished_recording(
        (sample_type, read_format, branch_sample_type, sample_regs_user) in any::<(u64, u64, u64, u64)>(),
        records in prop::collection::vec(
            (1..17u32, any::<u16>(), prop::collection::vec(prop_oneof![0..4u64, Just(THREAD), Just(u64::MAX), any::<u64>()], 0..40)),
            0..20,
        ),
    ) {
        let attr = Attr { sample_type, read_format, branch_sample_type, sample_regs_user, ..Attr::default() };
        let encoded: Vec<_> = records.iter().map(|(kind, flags, words)| encode(*kind, *flags, words)).collect();
        let events = events_of(&pipe(attr, &encoded)).unwrap();
        prop_assert!(samples(&events).len() <= records.iter().filter(|(kind, ..)| *kind == record::SAMPLE).count());
        prop_assert!(matches!(events.last(), Some(Event::Finish(_))));
    }
}

#[test]
fn real_files_that_are_damaged_give_an_error_or_a_finished_recording() {
    let folder = need!(shared("data/perf"));
    for name in [
        "perf-6.16",
        "zstd2",
        "zstd-pipe",
        "pipe-6.12",
        "lbr-skylake",
        "lost-samples",
        "ctxsw-namespaces",
        "intel-pt-pipe",
    ] {
        let original = std::fs::read(folder.join(name).with_added_extension("data")).unwrap();
        let outcome = TestRunner::new(coreglass_testkit::seeded(300)).run(
            &any::<[(u8, u32, u8); 2]>(),
            |[anywhere, early]| {
                let mut bytes = original.clone();
                coreglass_testkit::damage(&mut bytes, anywhere);
                // The header and the events are a small part of the file, and the part most trusted.
                coreglass_testkit::damage(&mut bytes, (early.0, early.1 >> (early.2 % 8), early.2));
                match events_of(&bytes) {
                    Ok(events) => prop_assert!(matches!(events.last(), Some(Event::Finish(_)))),
                    Err(error) => prop_assert!(!matches!(error, ImportError::Io(_)), "{error}"),
                }
                Ok(())
            },
        );
        outcome.unwrap_or_else(|error| panic!("{name}: {error}"));
    }
}
