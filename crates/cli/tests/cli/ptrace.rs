//! Sampling through ptrace must not change what the target does.

use std::os::unix::process::CommandExt;

use crate::support::{Lab, Running, eventually};

#[test]
fn system_calls_signals_and_job_control_are_undisturbed() {
    let lab = Lab::with(&["calls"]);
    lab.record("--sampler ptrace -F 5000 -- ./calls check 2000");
    lab.folded("").assert_most(0.3, &["_start", ";main;", "[kernel]"]);
}

#[test]
fn calls_that_are_interrupted_in_a_burst_are_repeated() {
    let lab = Lab::with(&["calls"]);
    assert!(
        lab.record("--sampler ptrace -F 5000 -- ./calls poll 300").report("").total("samples") > 0
    );
}

#[cfg(target_arch = "x86_64")]
#[test]
fn transfers_are_whole_and_timeouts_are_kept() {
    let lab = Lab::with(&["behaviours/blocked_calls", "behaviours/handled_in_mid_call"]);
    for arguments in
        ["./blocked_calls", "--duration 2.2s ./blocked_calls 4000", "./handled_in_mid_call"]
    {
        let said =
            lab.run(&format!("timeout 100 ./coreglass record -q --sampler ptrace {arguments}"));
        assert!(said.ends_with("ok\n"));
    }
}

#[cfg(target_arch = "x86_64")]
#[test]
fn errors_and_children_end_calls_as_they_would() {
    for program in [
        "broken_transfers",
        "children_of_threads",
        "short_transfers",
        "signals_from_outside",
        "special_sends",
        "streamed_batches",
    ] {
        let lab = Lab::with(&[&format!("behaviours/{program}")]);
        let said =
            lab.run(&format!("timeout 100 ./coreglass record -q --sampler ptrace ./{program}"));
        assert_eq!(said, "ok\n");
    }
}

#[test]
fn code_that_makes_a_call_every_microsecond_keeps_its_share() {
    let lab = Lab::with(&[]);
    let source = "#include <unistd.h>\nstatic volatile long sink; \
        __attribute__((noipa)) void quiet(void) { for (int i = 0; i < 5000000; i++) sink = sink * 3 + 1; } \
        __attribute__((noipa)) void chatty(void) { for (int i = 0; i < 5000000; i++) { sink = sink * 3 + 1; if (i % 1024 == 0) getppid(); } } \
        int main(void) { for (int i = 0; i < 200; i++) quiet(), chatty(); }";
    lab.compile("talker", "-O2", source);
    let report = lab.record("--sampler ptrace -F 1000 ./talker").report("--view functions");
    report.assert_within("chatty", "total_share", 0.42..=0.95);
    report.assert_within("chatty", "self_share", 0.2..=0.6);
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
fn an_ignored_signal_at_the_moment_of_letting_go_is_not_noticed() {
    let lab = Lab::with(&["calls"]);
    for duration_ms in 20..60 {
        lab.record(&format!("--sampler ptrace --duration {duration_ms}ms -- ./calls pestered 80"));
    }
}

#[test]
fn threads_and_children_are_followed_and_weighed_by_their_cpu_time() {
    let lab = Lab::with(&["threads", "shares"]);
    let report = lab
        .record("--sampler ptrace -- sh -c './shares 300 & ./threads busy 6 150; wait'")
        .report("--view functions");
    report.assert_within("busy", "total_share", 0.6..=0.9);
    report.assert_within("leaf", "total_share", 0.1..=0.4);
    assert!(report.total("cut_stacks") * 20 < report.total("samples"), "{report:?}");
}

#[test]
fn a_target_in_its_own_sandbox_survives() {
    let lab = Lab::with(&["calls"]);
    assert!(
        lab.record("--sampler ptrace -F 5000 -- ./calls sandbox 2000000")
            .report("")
            .total("samples")
            > 0
    );
}

#[test]
fn many_threads_that_make_calls_cannot_keep_the_recorder_from_its_deadline() {
    let lab = Lab::with(&["calls"]);
    let target = "sh -c 'for n in 1 2 3 4 5 6 7 8; do ./calls storm 2000000 & done; wait'";
    let report = lab.record(&format!("--sampler ptrace --duration 0.3 -- {target}")).report("");
    assert!(
        report.total("duration_ns") < 10_000_000_000 && report.total("samples") > 0,
        "{report:?}"
    );
}

#[test]
fn ctrl_z_reaches_the_target_and_stops_the_recorder_until_fg() {
    let lab = Lab::with(&[]);
    let target = "sh -c 'trap \"echo handled\" TSTP; echo ready; until read line; do :; done'";
    let script =
        format!("exec env --default-signal ./coreglass record -q --sampler ptrace -- {target}");
    let mut recorder = Running::start(lab.shell(&script).process_group(0));
    assert_eq!(recorder.line(), "ready");
    let id = recorder.0.id();
    lab.run(&format!("kill -TSTP -{id}"));
    eventually(|| lab.run(&format!("cat /proc/{id}/stat")).contains(") T "));
    // On a loaded machine the handler may not be done before the recorder stops.
    lab.run(&format!("kill -CONT -{id}"));
    assert_eq!(recorder.line(), "handled");
    recorder.send_byte();
    assert_eq!(recorder.exit_code(), Some(0));
}

#[test]
fn the_time_of_page_faults_is_not_given_to_later_system_calls() {
    let lab = Lab::with(&["page_faults"]);
    let report = lab.record("--sampler ptrace -- ./page_faults 1000").report("--view functions");
    report.assert_within("faults", "total_share", 0.35..=0.65);
}
