//! Sampling through ptrace must not change what the target does.

use crate::support::Lab;

#[test]
fn system_calls_signals_and_job_control_are_undisturbed() {
    let lab = Lab::with(&["calls"]);
    lab.record("--sampler ptrace -F 5000 -- ./calls check 2000");
    lab.folded("").assert_most(0.3, &["_start", ";main;", "[kernel]"]);
}

#[test]
fn letting_go_in_mid_run_is_not_noticed() {
    let lab = Lab::with(&["calls"]);
    for duration_ms in [50, 200, 230, 260, 290] {
        let (status, errors) = lab.outcome(&format!("./coreglass record -q --sampler ptrace -F 5000 --duration {duration_ms}ms -- ./calls check 300"));
        assert_eq!(status, Some(0), "{errors}");
    }
}

#[test]
fn threads_and_children_are_followed_and_weighed_by_their_cpu_time() {
    let lab = Lab::with(&["threads", "shares"]);
    let report = lab
        .record("--sampler ptrace -- sh -c './shares 300 & ./threads busy 6 150; wait'")
        .report("--view functions");
    report.assert_within("busy", "total_share", 0.65..=0.85);
    report.assert_within("leaf", "total_share", 0.15..=0.35);
    assert!(report.total("cut_stacks") * 20 < report.total("samples"), "{report:?}");
}
