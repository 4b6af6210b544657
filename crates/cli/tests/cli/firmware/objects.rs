//! A kernel's mutexes, queues and heap, and the priority inversions that follow.

use coreglass_testkit::firmware::Board;
use coreglass_testkit::need;
use coreglass_testkit::perfetto::TraceProcessor;

use super::Bench;

#[test]
fn queues_heap_and_mutexes_are_as_the_kernel_itself_says() {
    for board in [Board::CortexM3, Board::Riscv64] {
        let bench = need!(Bench::with_freertos(board, "sharing.c", ""));
        let [deepest, most_used, used, contended] = bench.guest("").printed().try_into().unwrap();
        let objects = bench.report("--view objects");
        assert_eq!(objects.names(), ["sensor.samples", "heap"], "{board:?}");
        assert_eq!(
            ["peak", "capacity", "last"].map(|key| objects.value("sensor.samples", key)),
            [deepest, 8.0, 0.0]
        );
        assert_eq!(
            ["peak", "capacity", "last"].map(|key| objects.value("heap", key)),
            [most_used, 32768.0, used]
        );

        let (locks, tasks) = (bench.report("--view locks"), bench.report("--view tasks"));
        let [row] = locks.rows() else { panic!("{}", locks.0) };
        assert_eq!(
            ["name", "waiter", "holder"].map(|key| row[key].as_str().unwrap()),
            ["bus", "urgent", "lazy"]
        );
        assert!(contended > 3.0);
        assert_eq!(
            [locks.value("bus", "waits"), tasks.value("urgent", "inversions")],
            [contended; 2]
        );
        assert_eq!(locks.value("bus", "waited_ns"), tasks.value("urgent", "blocked_ns"));
        assert_eq!(tasks.value("lazy", "priority"), 1.0);
        // Each lives for a tick, though nothing says that it waits before its memory is used again.
        assert_eq!(tasks.value("helper #12", "responses"), 1.0);
        tasks.assert_within("helper #5", "max_ns", 1e3..=1.1e6);
        assert!(!bench.run("./coreglass report").contains("Nothing bounds"));
    }
}

#[test]
fn an_unbounded_inversion_is_found_and_drawn_with_spans_and_arrows() {
    let (bench, perfetto) = (need!(Bench::own_scheduler(100)), need!(TraceProcessor::find()));
    let tasks = bench.guest("--kernel ours.txt").report("--view tasks");
    assert_eq!(
        ["priority", "responses", "inversions"].map(|key| tasks.value("high", key)),
        [-2.0, 11.0, 10.0]
    );
    // It waits for the 1 ms of `middle` and the 0.5 ms that `low` has left.
    tasks.assert_within("high", "max_blocked_ns", 1.5e6..=1.53e6);
    tasks.assert_within("high", "max_ns", 1.6e6..=1.64e6);
    let summary = bench.run("./coreglass report").split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(
        summary.contains("high had 10 priority inversions")
            && summary.contains("for bus, which low held while middle ran"),
        "{summary}"
    );

    bench.run("./coreglass export --to perfetto -o trace");
    let query = |sql: &str| perfetto.query(&bench.path("trace"), sql);
    let sums = query(
        "select t.name || ' / ' || s.name || ' ' || sum(dur) from slice s join track t on track_id = t.id \
         where t.name like '%: high' and t.name not like 'worst%' and s.name != 'preempted' group by t.name, s.name order by 1",
    );
    let (blocked_ns, ready_ns) = (
        tasks.value("high", "blocked_ns"),
        tasks.value("high", "ready_ns") - tasks.value("high", "preempted_ns"),
    );
    let expected = [
        format!("inversions: high / priority inversion on bus, held by low {blocked_ns}"),
        format!("state: high / blocked on bus, held by low {blocked_ns}"),
        format!("state: high / ready {ready_ns}"),
    ];
    assert_eq!(sums, expected);
    let arrows = query(
        "select a.name || ' > ' || b.name || ' ' || count(*) from flow \
         join slice a on slice_out = a.id join slice b on slice_in = b.id where b.ts > a.ts group by a.name, b.name order by 1",
    );
    assert_eq!(
        arrows,
        ["high", "low", "middle"].map(|task| format!("interrupt: trap > task: {task} 10"))
    );
}

#[test]
fn levels_are_counters_on_the_timeline() {
    let (bench, perfetto) = (
        need!(Bench::with_freertos(Board::CortexM3, "sharing.c", "")),
        need!(TraceProcessor::find()),
    );
    let printed = bench.guest("").printed();
    bench.run("./coreglass export --to perfetto -o trace");
    let sql = "select name || ' ' || cast(max(value) as int) from counter join counter_track t on track_id = t.id group by name order by 1";
    let expected = [
        format!("heap: heap (bytes) {}", printed[1]),
        format!("queue: sensor.samples (messages) {}", printed[0]),
    ];
    assert_eq!(perfetto.query(&bench.path("trace"), sql), expected);
}
