//! `export`, checked by Perfetto's own trace processor.

use coreglass_model::event::{
    Counted, Event, Finish, Function, Mechanism, Module, Sample, Source, Stack, Thread, Wait,
};
use coreglass_model::recording::Writer;
use coreglass_testkit::need;
use coreglass_testkit::perfetto::TraceProcessor;

use crate::support::Lab;

const MS: u64 = 1_000_000;
const FUNCTIONS: [&str; 4] = ["main", "parse", "solve", "a\"<b>'; drop table slice"];
const SLICES: &str = "select printf('%s %d %s %d+%d', thread.name, depth, slice.name, ts / 1000, dur / 1000) \
    from slice join thread_track on track_id = thread_track.id join thread using (utid) order by tid, ts, depth";

/// A recording at 1 kHz, in which stack node 1 is `main` and node 2 is `solve` under it.
fn write_recording(lab: &Lab, happenings: impl IntoIterator<Item = Event>) {
    let source = Source {
        id: 1,
        counted: Counted::Nanoseconds.into(),
        mechanism: Mechanism::Timer.into(),
        rate_hz: 1000,
        ..Source::default()
    };
    let thread = |id, name: &str| Thread { id, pid: 10, tid: 9 + id, name: name.into() }.into();
    let function = |(start, name): (u64, &str)| {
        Function { module: 1, start, size: 1, name: name.into(), ..Function::default() }.into()
    };
    let opening = [
        source.into(),
        thread(1, "first"),
        thread(2, "second"),
        Module { id: 1, ..Module::default() }.into(),
        Stack { first_id: 1, parent: 0, modules: vec![1, 1], addresses: vec![0, 2] }.into(),
    ];
    let mut writer = Writer::new(Vec::new()).unwrap();
    for event in opening.into_iter().chain((0..).zip(FUNCTIONS).map(function)).chain(happenings) {
        writer.write(&event).unwrap();
    }
    lab.write("coreglass.rec", writer.finish().unwrap());
}

fn sample(thread: u32, ms: u64, function: u64) -> Event {
    Sample {
        time_ns: ms * MS,
        thread,
        source: 1,
        weight: MS,
        module: 1,
        address: function,
        callers: 1,
        ..Sample::default()
    }
    .into()
}

#[test]
fn slices_have_exactly_the_expected_names_times_and_nesting() {
    let (processor, lab) = (need!(TraceProcessor::find()), Lab::with(&[]));
    let wait = |thread, start_ms, ms: Option<u64>, preempted, stack| {
        Wait {
            start_ns: start_ms * MS,
            duration_ns: ms.map(|ms| ms * MS),
            thread,
            preempted,
            stack,
            ..Wait::default()
        }
        .into()
    };
    write_recording(
        &lab,
        [
            sample(1, 1, 1),
            sample(1, 2, 1),
            // It overlaps the first thread's slices without nesting in them.
            sample(2, 2, 3),
            sample(2, 3, 3),
            // The recorder writes waits at once, and samples when it has weighed them.
            wait(1, 4, Some(5), true, 0),
            wait(1, 10, Some(20), false, 2),
            sample(1, 3, 2),
            sample(1, 9, 2),
            wait(2, 4, None, false, 0),
            sample(1, 50, 1),
            Finish { time_ns: 60 * MS, ..Finish::default() }.into(),
        ],
    );
    lab.run("./coreglass export --to perfetto -o trace");
    let expected = [
        "first 0 main 1000+29000",
        "first 1 parse 1000+2000",
        "first 1 solve 3000+27000",
        "first 2 [preempted] 4000+5000",
        "first 2 [blocked] 10000+20000",
        "first 0 main 50000+1000",
        "first 1 parse 50000+1000",
        "second 0 main 2000+2000",
        "second 1 a\"<b>'; drop table slice 2000+2000",
        "second 0 [blocked] 4000+56000",
    ];
    assert_eq!(processor.query(&lab.path("trace"), SLICES), expected);

    lab.run("./coreglass export --to perfetto -o trace --thread second --from 3ms --until 10ms");
    let expected = [
        "second 0 main 3000+1000",
        "second 1 a\"<b>'; drop table slice 3000+1000",
        "second 0 [blocked] 4000+6000",
    ];
    assert_eq!(processor.query(&lab.path("trace"), SLICES), expected);
    assert_eq!(
        lab.run("./coreglass export --to folded --thread first"),
        "first;main;parse 3\nfirst;main;solve 2\n"
    );
}

#[test]
fn a_long_trace_spans_many_compressed_packets_and_stays_small() {
    let (processor, lab) = (need!(TraceProcessor::find()), Lab::with(&[]));
    write_recording(&lab, (0..200_000).map(|ms| sample(1, ms, 1 + ms % 2)));
    lab.run("./coreglass export --to perfetto -o trace");
    let totals = "select printf('%s %d %d', name, count(*), sum(dur) / 1000000) from slice group by name order by name";
    assert_eq!(
        processor.query(&lab.path("trace"), totals),
        ["main 1 200000", "parse 100000 100000", "solve 100000 100000"]
    );
    assert!(lab.read("trace").len() < 200_000 * 6);
}

#[test]
fn a_real_recording_has_a_track_for_each_thread_and_the_reported_waits() {
    let (processor, lab) = (need!(TraceProcessor::find()), Lab::with(&["threads"]));
    lab.record("-- sh -c './threads busy 3 100; exec ./threads lock 300'");
    lab.run("./coreglass export --to perfetto -o trace");
    let off_cpu = lab.report("--view off-cpu");
    let sql = "select printf('%d %d %d %d', (select count(distinct track_id) from slice), \
        (select sum(dur) from slice where name = '[blocked]'), (select sum(dur) from slice where name = '[preempted]'), \
        (select count(*) from slice where dur < 0 or name is null))";
    let [blocked, preempted] =
        ["blocked_ns", "preempted_ns"].map(|column| off_cpu.sum(|_| true, column));
    assert_eq!(
        processor.query(&lab.path("trace"), sql),
        [format!("{} {blocked} {preempted} 0", off_cpu.total("threads"))]
    );
    assert_eq!(lab.folded("").count(|_| true), off_cpu.total("selected_samples"));
}
