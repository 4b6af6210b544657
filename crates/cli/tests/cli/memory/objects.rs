//! Whose data a sampled program waits on.

use coreglass_testkit::{Scratch, installed, need, stdout_of};

use super::{heap, line_of};
use crate::support::{Lab, Running};

#[test]
fn three_objects_get_their_known_shares() {
    let lab = Lab::with(&["memory/objects"]);
    let report = lab.objects("./objects three 1500");
    let names =
        ["table".into(), heap("three", "objects.c", "first"), heap("three", "objects.c", "second")];
    for (name, share) in names.iter().zip([0.5, 0.3, 0.2]) {
        report.assert_within(name, "share", share - 0.1..=share + 0.1);
    }
    assert!(report.sum(|name| names.iter().any(|wanted| wanted == name), "share") >= 0.9);
    assert!(report.method().contains("level and latency not measured"));
    assert!(report.rows().iter().all(|row| row["latency_cycles"].is_null()));

    let by = |key: &str| lab.report(&format!("--view memory --by {key}"));
    by("function").assert_within("gather", "share", 0.9..=1.0);
    by("thread").assert_within("objects", "share", 0.99..=1.01);
    assert_eq!(by("level").names(), ["not measured"]);
    assert_eq!(by("sample").rows().len() as f64, report.sum(|_| true, "samples"));
}

#[test]
fn a_pointer_chase_is_attributed_although_it_overwrites_its_address() {
    let lab = Lab::with(&["memory/objects"]);
    let nodes = heap("chase", "objects.c", "nodes");
    lab.objects("./objects chase 500").assert_within(&nodes, "share", 0.9..=1.0);
}

#[test]
fn sampled_small_blocks_are_labelled_and_replace_those_before_them() {
    let report = Lab::with(&["memory/objects"]).objects("./objects churn 500");
    report.assert_within(&heap("chase", "objects.c", "nodes"), "share", 0.5..=1.0);
    assert_eq!(report.rows()[0]["sampled"], true);
}

#[test]
fn a_reused_address_belongs_to_each_site_in_its_time() {
    let lab = Lab::with(&["memory/objects"]);
    let command = "./coreglass record -q --memory --sampler timer -F 4999 ./objects reuse 600";
    assert_eq!(lab.run(command), "reused\n");
    let report = lab.report("--view memory");
    for site in ["before", "after"] {
        report.assert_within(&heap("reuse", "objects.c", site), "share", 0.3..=0.7);
    }
}

#[test]
fn stacks_and_files_are_named() {
    let report = Lab::with(&["memory/objects"]).objects("./objects others 800");
    for name in ["stack: worker", "words.bin"] {
        report.assert_within(name, "share", 0.3..=0.7);
    }
}

#[test]
fn sites_in_cpp_and_rust_are_those_outside_the_standard_library() {
    let lab = Lab::with(&[]);
    lab.build_with("c++", "memory/tree.cpp", &[]);
    let tree = lab.objects("./tree 300000 3");
    let site = line_of("tree.cpp", "site: tree");
    assert!(tree.sum(|name| name.contains(&site), "share") > 0.5, "{tree:?}");
    tree.assert_warns("estimated from sampled allocations");

    let mut rustc = std::process::Command::new(need!(installed("rustc")));
    rustc.args(["-O", "-g", "-o"]).arg(lab.path("vectors"));
    stdout_of(rustc.arg(Scratch::source("memory/vectors.rs")));
    let vector = heap("vectors::build", "vectors.rs", "vector");
    lab.objects("./vectors").assert_within(&vector, "share", 0.8..=1.0);
}

#[test]
fn a_running_process_has_its_globals_and_says_why_not_its_heap() {
    let lab = Lab::with(&["memory/objects"]);
    let target = Running::start(lab.command("./objects").args(["three", "200000"]));
    let report = lab.objects(&format!("--delay 0.5s --duration 1s -p {}", target.0.id()));
    report.assert_within("table", "share", 0.8..=1.0);
    report.assert_warns("only be loaded into a command that coreglass starts");
}

#[test]
fn ptrace_samples_have_addresses_too() {
    let lab = Lab::with(&["memory/objects"]);
    let report =
        lab.record("--memory --sampler ptrace ./objects three 1000").report("--view memory");
    report.assert_within("table", "share", 0.3..=0.7);
    report.assert_within(&heap("three", "objects.c", "first"), "share", 0.1..=0.5);
}

#[test]
fn a_recording_without_accesses_says_how_to_get_them() {
    let lab = Lab::with(&[]);
    lab.record("true");
    for (view, flag) in
        [("memory", "--memory"), ("sharing", "--memory"), ("working-set", "--working-set")]
    {
        let (code, error) = lab.outcome(&format!("./coreglass report --view {view}"));
        assert!(code == Some(1) && error.contains(flag), "{error}");
    }
}
