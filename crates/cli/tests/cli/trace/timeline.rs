//! The timeline of a trace, read back by Perfetto's own trace processor.

use coreglass_testkit::need;
use coreglass_testkit::perfetto::TraceProcessor;

use crate::support::Lab;

const FLAWS: &str = "select (select count(*) from slice where dur < 0)
    + (select count(*) from slice child join slice parent on child.parent_id = parent.id where child.ts + child.dur > parent.ts + parent.dur)";

/// Exports, and gives what coreglass said and the one value of each query.
fn export<const N: usize>(
    lab: &Lab,
    processor: &TraceProcessor,
    options: &str,
    queries: [&str; N],
) -> (String, [f64; N]) {
    let (code, said) = lab.outcome(&format!("./coreglass export --to perfetto -o trace {options}"));
    assert_eq!(code, Some(0), "{said}");
    let sql = format!("select '' || ({})", [&[FLAWS], &queries[..]].concat().join(") || ' ' || ("));
    let row = processor.query(&lab.path("trace"), &sql).remove(0);
    let mut answers = row.split(' ').map(|value| value.parse().unwrap());
    assert_eq!(answers.next(), Some(0.0));
    (said, std::array::from_fn(|_| answers.next().unwrap()))
}

#[test]
fn every_call_is_a_slice_as_long_as_its_instructions() {
    let (processor, lab) = (need!(TraceProcessor::find()), Lab::with_shapes());
    let own = lab
        .trace("sh -c 'exec ./shapes recursion 15'")
        .report("")
        .value("fibonacci", "instructions");
    let queries = ["count(*)", "max(dur)", "max(depth) - min(depth)"]
        .map(|value| format!("select {value} from slice where name = 'fibonacci'"));
    let queries = queries.each_ref().map(String::as_str);
    let (said, answers) = export(&lab, &processor, "--clock instructions", queries);
    assert!(said.contains("own instructions") && !said.contains("left out"), "{said}");
    assert_eq!(answers, [1973.0, own, 14.0]);
    let (said, [count, ..]) = export(&lab, &processor, "", queries);
    assert!(said.contains("the clock is the time under tracing") && count == 1973.0, "{said}");
    let (said, [count, ..]) =
        export(&lab, &processor, &format!("--min-instructions {}", own as u64 / 2), queries);
    assert!(said.contains("calls shorter than") && count == 2.0, "{said}");
}

#[test]
fn switches_signals_and_gaps_nest_strictly() {
    let (processor, lab) = (need!(TraceProcessor::find()), Lab::with_shapes());
    lab.build_with("cc", "untraceable/far_returns.c", &[]);
    lab.trace("--timed sh -c 'for shape in contexts signals longjmp; do ./shapes $shape; done; ./far_returns 7'");
    let queries = [
        "select count(*) from slice where name = 'leaf'",
        "select count(*) from slice where name = '[gap: ran untraced]'",
    ];
    assert_eq!(export(&lab, &processor, "", queries).1, [30.0, 7.0]);
}

#[test]
fn ten_million_calls_keep_within_the_budget_and_say_what_was_left_out() {
    let (processor, lab) = (need!(TraceProcessor::find()), Lab::with_shapes());
    let report = lab.trace("./shapes recursion 33").report("");
    assert!(report.value("fibonacci", "calls") > 1e7);
    let (said, [slices]) =
        export(&lab, &processor, "--max-slices 200000", ["select count(*) from slice"]);
    assert!(
        said.contains("left out 11,") && said.contains("to keep within 200,000 slices"),
        "{said}"
    );
    assert!(
        (100_000.0..=200_000.0).contains(&slices) && lab.read("trace").len() < 3 << 20,
        "{slices}"
    );

    let middle_us = report.total("duration_ns") * 3 / 4000;
    let window = format!("--from {middle_us}us --until {}us", middle_us + 200);
    let (said, [first_ns, last_ns]) = export(
        &lab,
        &processor,
        &window,
        ["select min(ts) from slice", "select max(ts + dur) from slice"],
    );
    assert!(!said.contains("left out"), "{said}");
    assert!(first_ns >= (middle_us - 1) as f64 * 1e3 && last_ns <= (middle_us + 201) as f64 * 1e3);
}

#[test]
fn a_window_has_the_same_figures_whatever_the_cache_holds() {
    let lab = Lab::with_shapes();
    let middle_us = lab.trace("./shapes recursion 38").report("").total("duration_ns") * 3 / 4000;
    let window = format!("--from {middle_us}us --until {}us", middle_us + 2000);
    let figures = |before: &str| {
        ["functions", "calls"].map(|view| {
            lab.run(&format!("{before}; ./coreglass report --view {view} {window} --format json"))
        })
    };
    let cached = ".cache/coreglass/checkpoints-*";
    let whole = figures(&format!("rm -f {cached}"));
    assert!(whole.iter().all(|json| json.contains("fibonacci")));
    assert_eq!(lab.run(&format!("stat -c %a {cached}")), "600\n");
    assert_eq!(figures("true"), whole);
    assert_eq!(figures(&format!("truncate -s -9 {cached}")), whole);

    // Another recording under the same name must not take them for its own.
    lab.run("./coreglass trace -q -o other ./shapes recursion 37; cat other > coreglass.rec");
    assert_eq!(figures("true"), figures(&format!("rm -f {cached}")));
}

#[test]
fn a_call_that_blocks_across_an_edge_of_the_window_is_cut_there() {
    let (processor, lab) = (need!(TraceProcessor::find()), Lab::with(&[]));
    lab.trace("sleep 1");
    let longest = "from slice where name like '%nanosleep%' order by dur desc limit 1";
    let (start, end) = (format!("select ts {longest}"), format!("select ts + dur {longest}"));
    let edges = |window: &str| export(&lab, &processor, window, [&start, &end]).1;
    let [start_ns, end_ns] = edges("");
    let [from_ns, until_ns] = [start_ns + 3e8, start_ns + 6e8];
    assert_eq!(edges(&format!("--until {until_ns}ns")), [start_ns, until_ns]);
    assert_eq!(edges(&format!("--from {from_ns}ns")), [from_ns, end_ns]);
    assert_eq!(edges(&format!("--from {from_ns}ns --until {until_ns}ns")), [from_ns, until_ns]);
}
