//! Counts, times, triggers, rings and limits.

use crate::support::{Lab, Running};

#[test]
fn counts_give_the_same_figures_and_say_what_they_cannot() {
    let lab = Lab::with_shapes();
    let figures = |mode: &str| {
        let report = lab.trace(&format!("{mode} ./shapes longjmp 50")).report("--view functions");
        ["catcher", "dive", "leaf"]
            .map(|name| (report.value(name, "calls"), report.value(name, "instructions")))
    };
    assert_eq!(figures(""), figures("--counts"));
    assert!(lab.report("--view functions").rows().iter().all(|row| row["total_share"].is_null()));
    assert_eq!(lab.report("--view calls").value("dive", "calls"), 200.0);
    for question in [
        "export --to folded",
        "export --to perfetto -o out",
        "report --view last-calls",
        "report --until 1s",
    ] {
        let (code, complaint) = lab.outcome(&format!("./coreglass {question}"));
        assert!(code == Some(1) && complaint.contains("trace without --counts"), "{complaint}");
    }
}

#[test]
fn views_that_need_the_other_kind_of_recording_say_so() {
    let lab = Lab::with(&[]);
    assert!(
        lab.trace("true")
            .outcome("./coreglass report --view off-cpu")
            .1
            .contains("use coreglass record")
    );
    assert!(
        lab.record("true")
            .outcome("./coreglass report --view calls")
            .1
            .contains("use coreglass trace")
    );
}

#[test]
fn the_engine_and_its_cost_are_announced_in_one_line() {
    let lab = Lab::with(&[]);
    let (code, said) = lab.outcome("./coreglass trace sh -c 'exit 3'");
    let first = said.lines().next().unwrap();
    assert!(
        code == Some(3)
            && first.contains("tracing by translation")
            && first.contains("times slower"),
        "{said}"
    );
    assert!(lab.report("").method().starts_with("exact, by binary translation"));
    assert!(!lab.outcome("./coreglass trace --engine software true").1.contains("slower"));
    assert_eq!(lab.outcome("./coreglass trace ./missing").0, Some(127));
}

#[test]
fn timed_calls_have_lengths_and_a_window_selects_by_them() {
    let lab = Lab::with(&["service"]);
    let calls = lab
        .run("(echo; sleep 1) | ./coreglass trace -q --timed ./service")
        .contains("ok")
        .then(|| lab.report("--view calls"))
        .unwrap();
    calls.assert_within("slow_path", "calls", 1.0..=1.0);
    calls.assert_within("usleep", "max_ns", 4.49e8..=3e10);
    assert!(calls.value("request", "p50_ns") < 1e8 && calls.value("mix_step", "p50_ns") < 1e5);
    let mix =
        |window: &str| lab.report(&format!("--view mix {window}")).sum(|_| true, "instructions");
    let (early, late) = (mix("--until 0.5s"), mix("--from 0.5s"));
    assert!(early > 0.0 && late > 0.0 && early + late == mix(""));
}

#[test]
fn a_trigger_keeps_the_last_stretch_and_lets_the_target_go() {
    let lab = Lab::with(&["service"]);
    let mut traced = Running::start(
        &mut lab.shell("exec ./coreglass trace -q --trigger slow_path --ring 1M ./service"),
    );
    assert_eq!(traced.line(), "ready");
    std::thread::sleep(std::time::Duration::from_millis(500));
    traced.send_byte();
    assert!(traced.error_line().contains("the command runs on"));
    drop(traced.0.stdin.take());
    assert_eq!((traced.line(), traced.exit_code()), ("ok".into(), Some(0)));
    assert!(lab.report("").names()[0].ends_with("reached slow_path"));
    assert_eq!(lab.report("--view last-calls").names()[..3], ["slow_path", "request", "main"]);
}

#[test]
fn slower_than_passes_over_quick_calls() {
    let lab = Lab::with(&["service"]);
    lab.run("(sleep 1; echo; sleep 1) | ./coreglass trace -q --trigger request --slower-than 440ms ./service");
    let summary = lab.report("");
    assert!(summary.names()[0].contains("returned from request after"), "{:?}", summary.names());
    assert!(lab.report("--view calls").value("request", "calls") > 10.0);
    let slow = lab.report("--view last-calls");
    assert_eq!(slow.names()[..2], ["request", "usleep"]);
    assert!(slow.rows()[1]["duration_ns"].as_u64().unwrap() > 440_000_000);
    assert!(lab.report("--view last-calls --function slow_path").names().contains(&"slow_path"));
}

#[test]
fn a_ring_is_bounded_and_is_saved_at_exit() {
    let lab = Lab::with_shapes();
    let whole = lab.trace("./shapes recursion 32").report("").total("instructions");
    let last =
        lab.trace("--trigger crash --ring 1M ./shapes recursion 32").report("--view functions");
    last.assert_warns("the trigger did not fire");
    assert!((100_000..whole / 5).contains(&last.total("instructions")));
    // The trace starts deep in the recursion, and the returns show what was below.
    assert!(last.value("main", "total_share") > 0.99 && last.value("exit", "calls") == 1.0);
    assert!(
        lab.outcome("./coreglass trace -q --trigger no_such_thing ./shapes")
            .1
            .contains("cannot fire")
    );
    lab.trace("--trigger no_such_thing ./shapes")
        .report("")
        .assert_warns("has a function named no_such_thing");
}

#[test]
fn a_size_limit_or_a_duration_stops_the_tracing_and_not_the_target() {
    let lab = Lab::with(&[]);
    lab.run("head -c 20000000 coreglass > input; gzip -nc input > expected");
    let whole = lab.trace("--counts gzip -nc input > /dev/null").report("").total("instructions");
    for limit in ["--duration 100ms", "--delay 50ms --duration 50ms", "--max-size 1M"] {
        lab.run(&format!(
            "./coreglass trace -q {limit} gzip -nc input > output && cmp output expected"
        ));
        assert!((1..whole / 2).contains(&lab.report("").total("instructions")), "{limit}");
    }
    lab.report("").assert_warns("at the size limit of 1.0 MiB");
    assert!(lab.read("coreglass.rec").len() < 5 << 20);
}

#[test]
fn a_trigger_may_leave_out_its_namespace() {
    let lab = Lab::with(&[]);
    lab.write("deep.cpp", "namespace outer { template <class T> __attribute__((noipa)) T twice(T x) { return 2 * x; } }\nint main() { return outer::twice(0); }");
    lab.run("c++ deep.cpp -o deep");
    for name in [
        "twice",
        "outer::twice",
        "outer::twice<int>",
        "outer::twice<int>(int)",
        "_ZN5outer5twiceIiEET_S1_",
    ] {
        assert_eq!(
            lab.trace(&format!("--trigger '{name}' ./deep")).report("--view last-calls").names()[0],
            "outer::twice<int>"
        );
    }
    lab.trace("--trigger ice ./deep").report("").assert_warns("cannot fire");
}

#[test]
fn lines_of_the_c_library_are_the_same_from_the_cache_and_after_damage_to_it() {
    let lab = Lab::with(&[]);
    let lines = || {
        lab.run("./coreglass trace -q true");
        let report = lab.report("--view functions --by line --function __libc_start_main");
        let mut names = Vec::from_iter(report.rows().iter().map(|row| row["name"].to_string()));
        names.sort();
        names
    };
    let (first, cached) = (lines(), ".cache/coreglass/lines-*");
    assert!(first.iter().any(|name| name.contains("libc-start.c:")), "{first:?}");
    let files = lab.run(&format!("stat -c '%a %i' {cached}"));
    assert!(files.starts_with("600 "), "{files}");
    assert_eq!(lines(), first);
    lab.run(&format!("sed -i s/libc-start/libc-wrong/ {cached}"));
    assert_eq!(lines(), first);
}
