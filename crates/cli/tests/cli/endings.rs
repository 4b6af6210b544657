//! However a run ends, the target's status and the recording survive.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;

use crate::support::{Lab, Report, Running, eventually};

const SAMPLERS: [&str; 2] = ["auto", "ptrace"];

fn samples_so_far(lab: &Lab) -> u64 {
    let output = lab.shell("./coreglass report --format json").output().unwrap();
    if output.status.success() {
        Report::parse(&String::from_utf8_lossy(&output.stdout)).total("samples")
    } else {
        0
    }
}

#[test]
fn a_failing_or_aborting_target_keeps_its_status_and_its_recording() {
    let lab = Lab::with(&["shares"]);
    for sampler in SAMPLERS {
        for (ending, status, words) in
            [("3", 3, "exit status 3"), ("abort", 134, "killed by signal 6")]
        {
            let (code, summary) = lab.outcome(&format!(
                "ulimit -c 0; ./coreglass record --sampler {sampler} -- ./shares 200 {ending}"
            ));
            assert!(
                code == Some(status) && summary.contains(words) && summary.contains("inlined_work"),
                "{summary}"
            );
            assert!(!lab.report("").warns("incomplete"));
        }
    }
}

#[test]
fn ctrl_c_and_kill_reach_the_target_and_keep_the_recording() {
    for (sampler, group, signal, status) in
        [("auto", "-", "INT", 130), ("auto", "", "TERM", 143), ("ptrace", "-", "INT", 130)]
    {
        let lab = Lab::with(&["shares"]);
        let script = format!(
            "exec env --default-signal ./coreglass record -q --sampler {sampler} -- ./shares 200000"
        );
        let mut recorder = Running::start(lab.shell(&script).process_group(0));
        eventually(|| samples_so_far(&lab) > 50);
        lab.run(&format!("kill -{signal} {group}{}", recorder.0.id()));
        assert_eq!(recorder.exit_code(), Some(status));
        let report = lab.report("--view functions");
        assert!(report.names()[0] == "inlined_work" && !report.warns("incomplete"), "{report:?}");
    }
}

#[test]
fn after_kill_9_the_file_opens_and_the_target_runs_on() {
    for sampler in SAMPLERS {
        let lab = Lab::with(&["shares"]);
        let target =
            "sh -c './shares 500; sleep 2; kill -9 $PPID; sleep 0.2; ./shares 50 && echo survived'";
        let output =
            lab.run(&format!("./coreglass record -q --sampler {sampler} -- {target} | cat"));
        assert_eq!(output, "survived\n");
        let report = lab.report("--view functions");
        report.assert_warns("the recording is incomplete");
        report.assert_within("heavy", "total_share", 0.6..=0.9);
        report.assert_within("light", "total_share", 0.1..=0.4);
        // The sleep had not ended when the last chunk was written.
        lab.report("--view off-cpu").assert_within("sleep", "blocked_ns", 0.9e9..=1e10);
    }
}

#[test]
fn when_the_file_can_grow_no_more_it_opens_and_the_target_runs_on() {
    let lab = Lab::with(&["shares"]);
    let (status, errors) = lab.outcome(
        "ulimit -f 32; ./coreglass record -- sh -c './shares 4000; touch finished; exit 4'",
    );
    assert!(
        status == Some(125) && errors.contains("File too large") && errors.contains("status was 4"),
        "{errors}"
    );
    assert!(lab.path("finished").exists());
    let report = lab.report("--view functions --no-inline");
    report.assert_warns("the file is cut");
    assert_eq!(report.names()[0], "leaf");
}

#[test]
fn a_command_that_cannot_run_leaves_earlier_recordings_alone() {
    let lab = Lab::with(&[]);
    lab.record("-- true").record("-- sleep 0");
    let files =
        || [lab.read("coreglass.rec"), lab.read("coreglass.rec.old"), lab.run("ls -A").into()];
    let before = files();
    for sampler in SAMPLERS {
        for (command, status, cause) in
            [("./absent", 127, "No such file"), ("./coreglass.rec", 126, "Permission denied")]
        {
            let (code, errors) =
                lab.outcome(&format!("./coreglass record --sampler {sampler} -- {command}"));
            assert!(code == Some(status) && errors.contains(cause), "{errors}");
        }
    }
    let (code, errors) = lab.outcome("./coreglass record -o no/such/folder -- touch ran");
    assert!(code == Some(125) && errors.contains("cannot write no/such/folder"), "{errors}");
    let (code, errors) = lab.outcome("./coreglass report -o coreglass.rec");
    assert!(code == Some(1) && errors.contains("would be lost"), "{errors}");
    assert_eq!(files(), before);
    assert_eq!(lab.report("coreglass.rec.old").0["target"], "true");
    assert_eq!(lab.path("coreglass.rec").metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn the_target_gets_its_streams_descriptors_signals_and_limits_unchanged() {
    let lab = Lab::with(&[]);
    let probe = "sh -c 'cat; ls /proc/self/fd; grep -E \"^Sig(Blk|Ign)\" /proc/self/status; ulimit -Sn; ulimit -Sl'";
    let run = |prefix: &str| {
        lab.run(&format!(
            "ulimit -Sn 500; ulimit -Sl 32; trap '' HUP PIPE; echo input | {prefix} {probe}"
        ))
    };
    for sampler in SAMPLERS {
        assert_eq!(run(&format!("./coreglass record --sampler {sampler} --")), run(""));
    }
}

#[test]
fn delay_and_duration_choose_a_stretch_and_the_command_runs_to_its_end() {
    let lab = Lab::with(&["threads"]);
    let wait_for = |seconds| {
        format!("while [ $(($(date +%s%N) - start)) -lt {seconds}000000000 ]; do sleep 0.05; done")
    };
    let script = format!(
        "start=$(date +%s%N); ./threads named before 50; {}; ./threads named during 100; {}; ./threads named after 50; exit 5",
        wait_for(2),
        wait_for(5)
    );
    for sampler in SAMPLERS {
        let (status, errors) = lab.outcome(&format!("./coreglass record -q --sampler {sampler} --delay 1.5s --duration 2.5 -- sh -c '{script}'"));
        assert!(status == Some(5) && errors.contains("the command runs on"), "{errors}");
        let report = lab.report("--view functions --by thread");
        assert_eq!(
            ["before", "during", "after"].map(|name| report.names().contains(&name)),
            [false, true, false]
        );
    }
}
