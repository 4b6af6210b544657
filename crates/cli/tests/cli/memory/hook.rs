//! The allocation hook must leave its program alone, and say when it is not there.

use std::os::unix::process::CommandExt;

use coreglass_testkit::{Scratch, checker, need};

use super::heap;
use crate::support::{Lab, outcome};

#[track_caller]
fn allocates_as_promised(lab: &Lab, environment: &str) {
    for allocations in ["sampled", "all"] {
        let record = format!("./coreglass record -q --memory --allocations {allocations}");
        assert_eq!(lab.run(&format!("{environment} timeout 100 {record} ./allocator")), "ok\n");
        assert!(!lab.report("--view memory").warns("could not be loaded"));
    }
}

#[test]
fn threads_forks_and_signals_allocate_as_they_would() {
    allocates_as_promised(&Lab::with(&["memory/allocator"]), "");
}

#[test]
fn a_preloaded_jemalloc_stays_the_allocator_and_has_its_sites() {
    let preload = format!("LD_PRELOAD={}", need!(checker("bin/libjemalloc.so")).display());
    let lab = Lab::with(&["memory/allocator", "memory/objects"]);
    allocates_as_promised(&lab, &preload);
    let record = "./coreglass record -q --memory --sampler timer";
    lab.run(&format!("{preload} {record} ./objects three 600"));
    let report = lab.report("--view memory");
    report.assert_within(&heap("three", "objects.c", "first"), "share", 0.15..=0.45);
    let functions = lab.run(&format!(
        "{preload} {record} ./allocator && ./coreglass report --view functions --by module"
    ));
    assert!(functions.contains("libjemalloc"), "{functions}");
}

#[test]
fn a_program_under_address_sanitizer_runs() {
    let lab = Lab::with(&[]);
    lab.build("memory/objects", &["-fsanitize=address"]);
    // Its runtime can collide with a mapping where addresses are as random as new kernels make them.
    let report = lab.objects("setarch -R ./objects three 300");
    assert!(report.value(&heap("three", "objects.c", "first"), "samples") > 0.0, "{report:?}");
}

#[test]
fn a_static_program_falls_back_to_mappings_and_says_so() {
    let lab = Lab::with(&[]);
    lab.build("memory/objects", &["-static"]);
    let report = lab.objects("./objects three 600");
    report.assert_warns("heap blocks are shown by their mappings");
    report.assert_within("table", "share", 0.35..=0.65);
    assert!(report.sum(|name| name.starts_with("anonymous"), "share") > 0.35, "{report:?}");
}

#[test]
fn a_daemon_that_outlives_the_recorder_starts_programs_quietly() {
    let lab = Lab::with(&[]);
    let daemon = "(while [ ! -e go ]; do sleep 0.05; done; ls go) &";
    let script = format!("exec 2>&1; ./coreglass record -q --memory sh -c '{daemon}'; touch go");
    assert_eq!(lab.run(&script), "go\n");
}

#[test]
fn sandboxes_limits_and_stacks_that_come_and_go_are_left_alone() {
    let lab = Lab::with(&["memory/confined"]);
    for case in ["seccomp", "children", "limited", "raw-limited", "coroutines"] {
        assert_eq!(lab.run(&format!("./coreglass record -q --memory ./confined {case}")), "ok\n");
    }
}

#[test]
fn an_ordinary_user_can_still_lock_all_memory() {
    let lab = Lab::with(&["memory/confined"]);
    let run = |script: &str| {
        let mut command = lab.shell(&format!("ulimit -l 8192 && {script} ./confined locked"));
        Scratch::ordinary_user().map(|user| command.uid(user).gid(user));
        outcome(&mut command)
    };
    let (status, complaint) = run("");
    need!((status == Some(0)).then_some(()).ok_or(format!("it fails alone too: {complaint}")));
    assert_eq!(run("./coreglass record -q --memory"), (Some(0), String::new()));
}
