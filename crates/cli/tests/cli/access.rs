//! Working within an ordinary user's limits, and what `doctor` says about them.

use coreglass_testkit::{Scratch, need, stdout_of};

use crate::support::{Lab, Report, Running};

fn row<'a>(doctor: &'a Report, name: &str) -> &'a serde_json::Value {
    doctor.rows().iter().find(|row| row["name"] == name).unwrap()
}

#[test]
fn doctor_agrees_with_what_record_does() {
    let lab = Lab::with(&["shares"]);
    let script =
        "PATH=/nowhere; ./coreglass record -q -- ./shares 300 && ./coreglass doctor --format json";
    let doctor = Report::parse(&stdout_of(&mut lab.shell_as(Scratch::ordinary_user(), script)));
    let report = lab.report("--view functions");
    report.assert_within("heavy", "total_share", 0.65..=0.85);
    let has = |name| row(&doctor, name)["available"] == true;
    assert_eq!(has("hardware-counters"), report.method().starts_with("hardware samples"));
    assert_eq!(has("perf-events"), !report.method().starts_with("ptrace samples"));
    if has("perf-events") {
        assert_eq!(has("kernel-samples"), report.method().contains("user and kernel code"));
        assert_eq!(has("hardware-counters"), !report.warns("sampled with the timer, because"));
    }
    for row in doctor.rows() {
        assert_eq!(
            row["available"] == false,
            row["cause"].is_string() && row["fix"].is_string(),
            "{row}"
        );
    }
    if !has("hardware-counters") {
        let (status, errors) = lab.outcome("./coreglass record --sampler hardware -- touch ran");
        assert!(
            status == Some(125) && errors.contains("PMU") && !lab.path("ran").exists(),
            "{errors}"
        );
    }
}

#[test]
fn a_seccomp_filter_is_told_from_a_sysctl_and_sampling_falls_back() {
    let lab = Lab::with(&["shares", "deny_perf"]);
    let doctor = Report::parse(&lab.run("./deny_perf ./coreglass doctor --format json"));
    assert_eq!(row(&doctor, "perf-events")["cause"], "a seccomp filter blocks perf_event_open");
    assert_eq!(row(&doctor, "ptrace")["available"], true);

    let script = "./deny_perf ./coreglass record -q -- ./shares 1600";
    stdout_of(&mut lab.shell_as(Scratch::ordinary_user(), script));
    let report = lab.report("--view functions");
    report.assert_warns("sampled through ptrace");
    report.assert_within("heavy", "total_share", 0.6..=0.9);
    lab.folded("").assert_most(0.7, &["_start", ";main;", ";leaf;inlined_work"]);
}

#[test]
fn a_second_profiler_shrinks_its_rings_or_falls_back_and_names_the_limit() {
    let user = need!(Scratch::ordinary_user().ok_or("a user of its own needs root".to_owned()));
    let lab = Lab::with(&["shares"]);
    let mut first = Running::start(
        &mut lab
            .shell_as(Some(user), "exec ./coreglass record -q -o first -- sh -c 'echo; read line'"),
    );
    first.line();
    let script = "./coreglass record -q -- ./shares 400 && ./coreglass doctor --format json";
    let doctor = Report::parse(&stdout_of(&mut lab.shell_as(Some(user), script)));
    assert!(
        row(&doctor, "ring-buffers")["cause"].as_str().unwrap().contains("ulimit -l at 64 KiB")
    );
    let report = lab.report("--view functions");
    report.assert_warns("ulimit -l at 64 KiB");
    report.assert_within("leaf", "total_share", 0.9..=1.0);
    first.send_byte();
    assert_eq!(first.exit_code(), Some(0));
}

#[test]
fn what_is_lost_while_the_recorder_is_stopped_is_counted() {
    let lab = Lab::with(&["shares"]);
    let target = "sh -c 'kill -STOP $PPID; ./shares 1000; kill -CONT $PPID'";
    let script = format!("./coreglass record -q --sampler timer --no-off-cpu -- {target}");
    stdout_of(&mut lab.shell_as(Scratch::ordinary_user(), &script));
    let report = lab.report("");
    report.assert_warns("ring buffer was full");
    assert!((800..1200).contains(&(report.total("samples") + report.total("lost"))), "{report:?}");
}

#[test]
fn many_busy_threads_are_all_sampled_unless_loss_is_told() {
    let lab = Lab::with(&["threads"]);
    stdout_of(
        &mut lab
            .shell_as(Scratch::ordinary_user(), "./coreglass record -q -- ./threads busy 200 20"),
    );
    let report = lab.report("--view functions --by thread");
    // How much is lost depends on the machine's load, and is the `loss` benchmark's to measure.
    // No thread lives long enough for 40 samples.
    let is_short = report.has_caveat("lost") || report.has_caveat("thinned");
    let least = if is_short { report.total("samples").div_ceil(40) } else { 200 };
    assert!(report.rows().len() as u64 >= least, "{:?}", report.0["totals"]);
    // 100 bytes for each sample that is due. A starved recorder keeps fewer, but as many threads and names.
    assert!(lab.read("coreglass.rec").len() <= 100 * 200 * 20);
}
