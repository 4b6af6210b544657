//! The views, filters and formats of `report`.

use coreglass_testkit::{Scratch, installed, need};
use serde_json::Value;

use crate::support::Lab;

#[test]
fn time_is_shared_out_by_function_line_module_and_caller() {
    let lab = Lab::with(&["shares"]);
    let functions = lab.record("-- ./shares 800").report("--view functions");
    functions.assert_within("heavy", "total_share", 0.65..=0.85);
    functions.assert_within("light", "total_share", 0.15..=0.35);
    functions.assert_within("heavy", "self_share", 0.0..=0.02);
    assert_eq!(
        (functions.names()[0], &functions.rows()[0]["inlined"]),
        ("inlined_work", &Value::Bool(true))
    );
    assert_eq!(lab.report("--view functions --no-inline").names()[0], "leaf");
    assert_eq!(functions.0["totals"]["instructions"], Value::Null);

    let source = std::fs::read_to_string(Scratch::source("shares.c")).unwrap();
    let hot_line = source.lines().position(|line| line.contains("the hot line")).unwrap() + 1;
    lab.report("--view functions --by line").assert_within(
        &format!("shares.c:{hot_line}"),
        "self_share",
        0.9..=1.0,
    );
    lab.report("--view functions --by module").assert_within("shares", "self_share", 0.9..=1.0);

    let callers = lab.report("--view callers --function leaf");
    assert_eq!(callers.names(), ["heavy", "light"]);
    callers.assert_within("heavy", "share", 0.65..=0.85);
}

#[test]
fn a_program_of_the_system_gets_hot_functions_a_mix_and_whole_stacks() {
    need!(installed("xz"));
    let lab = Lab::with(&[]);
    let (status, summary) =
        lab.outcome("head -c 3000000 coreglass > input && ./coreglass record -- xz -k input");
    assert!(
        status == Some(0) && summary.contains("liblzma") && summary.contains("scalar"),
        "{summary}"
    );
    lab.run("xz -dc input.xz | cmp - input");
    let functions = lab.report("--view functions");
    functions.assert_within("lzma_code", "total_share", 0.7..=1.0);
    assert!(functions.total("cut_stacks") * 50 <= functions.total("samples"));
}

#[test]
fn filters_narrow_every_view() {
    let lab = Lab::with(&["shares", "threads"]);
    lab.record("-- sh -c './threads named first 200; sleep 0.5; ./shares 400'");
    let by_thread = lab.report("--view functions --by thread --thread first,shares");
    by_thread.assert_within("first", "self_share", 0.23..=0.43);
    let tid = &by_thread.rows()[1]["tid"];
    assert_eq!(lab.report(&format!("--view functions --thread {tid}")).names()[0], "busy");
    lab.report("--view functions --function light").assert_within(
        "light",
        "total_share",
        1.0..=1.0,
    );
    lab.report("--view functions --function light --function heavy").assert_within(
        "light",
        "total_share",
        0.15..=0.35,
    );
    lab.report("--view functions --function HEAV").assert_warns("so heavy was taken");
    lab.report("--view mix --thread nobody").assert_warns("no thread has the id or name nobody");

    // Any time splits the samples in two, with the first program before the second.
    let middle = by_thread.total("duration_ns") / 2;
    let [before, after] =
        ["until", "from"].map(|edge| lab.report(&format!("--view functions --{edge} {middle}ns")));
    assert_eq!(
        before.total("selected_samples") + after.total("selected_samples"),
        lab.report("").total("selected_samples")
    );
    assert!(before.value("busy", "self_share") > after.value("busy", "self_share"));
    assert!(before.value("light", "total_share") < after.value("light", "total_share"));
}

#[test]
fn csv_and_json_hold_the_same_rows_and_columns_and_text_the_first_of_them() {
    let lab = Lab::with(&["shares"]);
    lab.record("-- sh -c './shares 200; sleep 0.1'");
    for view in [
        "summary",
        "functions --by line",
        "callers --function leaf",
        "off-cpu --by stack",
        "mix --function heavy",
    ] {
        let json = lab.report(&format!("--view {view}"));
        let text = lab.run(&format!("./coreglass report --view {view} --format csv"));
        let mut csv = csv::Reader::from_reader(text.as_bytes());
        let header: Vec<String> = csv.headers().unwrap().iter().map(str::to_owned).collect();
        let records: Vec<_> = csv.records().map(Result::unwrap).collect();
        assert!(!records.is_empty() && records.len() == json.rows().len(), "{view}");
        for (record, row) in records.iter().zip(json.rows()) {
            assert!(row.as_object().unwrap().keys().eq(&header));
            for (field, key) in record.iter().zip(&header) {
                match &row[key] {
                    Value::Null => assert_eq!(field, ""),
                    Value::String(text) => assert_eq!(field, text),
                    Value::Number(number) => assert!(
                        (field.parse::<f64>().unwrap() - number.as_f64().unwrap()).abs() < 1e-9
                    ),
                    other => assert_eq!(field, other.to_string()),
                }
            }
        }
    }
    let text = lab.run("./coreglass report --view functions --top 2");
    assert!(
        text.contains("inlined_work") && text.contains("more rows; --top 0 shows all"),
        "{text}"
    );
}

#[test]
fn names_from_the_target_stay_text() {
    let lab = Lab::with(&["threads"]);
    lab.record(r#"-- ./threads named "$(printf '=c(),"\033[2J\n;@x')" 100"#);
    assert!(lab.report("--view functions --by thread").names().contains(&"=c(),\"\x1b[2J\n;@x"));
    for command in [
        "report --view functions --by thread",
        "report --format json",
        "export --to folded",
        "report --format csv",
    ] {
        assert!(!lab.run(&format!("./coreglass {command} 2>&1")).contains('\x1b'), "{command}");
    }
    let csv = lab.run("./coreglass report --view functions --by thread --format csv");
    assert!(csv.lines().nth(1).unwrap().starts_with(r#""'=c(),""\u{1b}[2J\n;'@x","#), "{csv}");
    lab.folded("").assert_most(0.9, &[r"[2J\n:@x;", ";busy"]);
}

#[test]
fn a_very_short_stripped_program_is_reported_as_such() {
    let lab = Lab::with(&[]);
    lab.build("shares", &["-s"]);
    let (status, summary) = lab.outcome("./coreglass record -F 4000 -- ./shares 5");
    assert_eq!(status, Some(0));
    assert!(
        summary.contains("so shares are rough") && summary.contains("recorder's CPU time"),
        "{summary}"
    );
    lab.report("").assert_warns("no function name in shares: it is stripped");
}

#[test]
fn thousands_of_short_processes_share_their_modules() {
    let lab = Lab::with(&[]);
    let report = lab
        .record("-- sh -c 'for n in $(seq 2000); do /bin/true; done'")
        .report("--view functions --by module");
    assert!(report.total("threads") >= 200, "{:?}", report.0["totals"]);
    // The kernel drops about one sample in a hundred here, as it does for perf.
    assert!(report.total("lost") < report.total("samples") / 4, "{:?}", report.0["totals"]);
    assert!(report.value("[unknown]", "self_share") < 0.01);
    let modules = lab.run("./coreglass report --view functions --by module --format csv | wc -l");
    assert!(modules.trim().parse::<u32>().unwrap() < 12);
    assert!(lab.read("coreglass.rec").len() < 1 << 20);
}

#[test]
fn a_closed_pipe_ends_it_quietly_and_wrong_calls_exit_2() {
    let lab = Lab::with(&["shares"]);
    lab.record("-- ./shares 50");
    for command in ["report", "report --format csv", "export --to perfetto"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let (status, errors) =
            crate::support::outcome(lab.shell(&format!("./coreglass {command}")).stdout(writer));
        assert!(status == Some(0) && !errors.contains("pipe"), "{command}: {errors}");
    }
    for (call, cause) in [
        ("report --view callers", "needs --function"),
        ("report --view mix --by line", "class, width"),
        ("report --from 2 --until 1", "later than"),
        ("report --from 2weeks", "not a unit"),
        ("record", "required"),
        ("record -o - -- true", "belongs to the target"),
        ("record -p 1 -- true", "cannot be used with"),
        ("record -F 0 -- true", "not in 1..="),
    ] {
        let (status, errors) = lab.outcome(&format!("./coreglass {call}"));
        assert!(status == Some(2) && errors.contains(cause), "{call}: {errors}");
    }
}
