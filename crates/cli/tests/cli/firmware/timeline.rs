//! A guest's timeline, as Perfetto's trace processor reads it.

use coreglass_testkit::firmware::Board;
use coreglass_testkit::need;
use coreglass_testkit::perfetto::TraceProcessor;

use super::Bench;

#[test]
fn perfetto_confirms_counts_nesting_and_durations() {
    let (bench, perfetto) =
        (need!(Bench::with_tasks(Board::CortexM3, "-DSCENE=1")), need!(TraceProcessor::find()));
    bench.guest("").run("./coreglass export --to perfetto -o each.pftrace && ./coreglass export --to perfetto --tracks one -o one.pftrace");
    let facts = |file: &str| {
        let sql = "select 'all ' || count(*) from slice \
            union all select 'empty ' || count(*) from slice where dur <= 0 or name is null \
            union all select 'tracks ' || count(distinct track_id) from slice \
            union all select 'time:' || replace(name, ' ', '') || ' ' || sum(dur) from slice group by name \
            union all select 'under:' || s.name || ':' || p.name || ' ' || count(*) \
                from slice s join slice p on s.parent_id = p.id group by s.name, p.name";
        let rows = perfetto.query(&bench.path(file), sql);
        let fact = |row: &String| {
            row.rsplit_once(' ')
                .map(|(key, figure)| (key.to_owned(), figure.parse().unwrap()))
                .unwrap()
        };
        std::collections::BTreeMap::<String, f64>::from_iter(rows.iter().map(fact))
    };
    let (each, one) = (facts("each.pftrace"), facts("one.pftrace"));
    let (tasks, calls) = (bench.report("--view tasks"), bench.report("--view calls"));
    assert_eq!(
        [each["under:a_leaf:a_mid"], each["under:a_mid:task_a"], each["under:b_tail:b_mid"]],
        [4000.0, 2000.0, 2000.0]
    );
    assert_eq!(each["time:a_leaf"], calls.value("a_leaf", "total_ns"));
    assert_eq!(each["time:task:task_b"], tasks.value("task_b", "total_ns"));
    assert_eq!(each["time:worstresponse:task_a"], tasks.value("task_a", "max_ns"));
    assert!(bench.read("each.pftrace").len() as f64 / each["all"] <= 6.0);
    // On one track a call is in pieces, which add up to its own instructions.
    assert_eq!(one["time:a_leaf"], calls.value("a_leaf", "total_instructions") * 32.0);
    assert_eq!(one["tracks"], 1.0);
    for facts in [&each, &one] {
        assert_eq!(
            (facts["empty"], facts["time:[idle]"]),
            (0.0, tasks.value("[idle]", "total_ns"))
        );
        assert_eq!(
            facts
                .keys()
                .filter(|key| key.starts_with("under:a_leaf:") || key.contains("Handler:"))
                .count(),
            1,
            "{facts:?}"
        );
    }
}
