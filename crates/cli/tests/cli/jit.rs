//! Generated code.

use coreglass_testkit::{installed, need};

use crate::support::Lab;

/// Records, and then removes the file of names, which the recording must not need.
fn record(mode: &str) -> Lab {
    let lab = Lab::with(&["jit"]);
    lab.run(&format!("rm -f $(./coreglass record -q --sampler timer -- ./jit {mode} 1000)"));
    lab
}

#[test]
fn perf_maps_and_jitdump_name_each_function_that_an_address_held() {
    for mode in ["map", "dump"] {
        let lab = record(mode);
        let functions = lab.report("--view functions");
        functions.assert_within("JS:*first a.js:1", "self_share", 0.6..=0.9);
        functions.assert_within("JS:*second b.js:2", "self_share", 0.1..=0.4);
        lab.folded("").assert_most(0.9, &["_start", ";main;run_generated;JS:"]);
        lab.report("--view mix --by category").assert_within("multiply", "share", 0.3..=0.36);
        if mode == "dump" {
            assert_eq!(lab.report("--view functions --by line").names()[0], "script.js:42");
        }
    }
}

#[test]
fn a_map_that_is_written_at_exit_still_counts() {
    record("late-map").report("--view functions").assert_within(
        "named at exit",
        "self_share",
        0.9..=1.0,
    );
}

#[test]
fn unnamed_code_is_labelled_and_still_has_a_mix() {
    let lab = record("silent");
    let functions = lab.report("--view functions");
    functions.assert_within("[jit]", "self_share", 0.9..=1.0);
    functions.assert_warns("wrote no perf map or jitdump");
    lab.report("--view mix --by category").assert_within("multiply", "share", 0.3..=0.36);
}

#[test]
fn node_is_named_in_both_ways() {
    let node = need!(installed("node"));
    let lab = Lab::with(&[]);
    let script = "function crunch(n) { let x = 1; for (let i = 0; i < n; i++) x = (x * 31 + i) | 0; return x }
        while (process.cpuUsage().user < 1e6) crunch(5e6); console.log(`/tmp/perf-${process.pid}.map`)";
    lab.write("work.js", script);
    for flag in ["--perf-basic-prof", "--perf-prof"] {
        lab.run(&format!(
            "rm -f $(./coreglass record -q -- {} {flag} --no-turbo-inlining work.js)",
            node.display()
        ));
        lab.folded("").assert_most(0.6, &["node::Start", "crunch"]);
    }
}
