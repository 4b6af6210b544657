//! What the user declares of a kernel that is not known: releases, and idle functions.

use coreglass_testkit::firmware::Board;
use coreglass_testkit::need;

use super::Bench;
use crate::support::Report;

#[test]
fn a_deadline_is_judged_by_declared_releases_and_never_by_an_estimate() {
    let bench = need!(Bench::own_scheduler(100));
    let truth_ns = bench.guest("--kernel ours.txt").report("--view tasks").value("high", "max_ns");
    bench.guest("").run(&format!("{} -d in_asm,exec,nochain -D qemu.log", bench.qemu));
    for input in ["coreglass.rec", "qemu.log --elf app.elf --mips 31.25"] {
        let outcome =
            |options: &str| bench.outcome(&format!("./coreglass report {input} {options}"));
        for deadline in ["1us", "1s"] {
            let (code, error) = outcome(&format!("--deadline high={deadline}"));
            assert!(code == Some(1) && error.contains("--release 'high=FUNCTION'"), "{error}");
        }
        // Its wait for the mutex, early in each job, does not end that.
        let tasks = bench.report(&format!("{input} --view tasks --release high=wake_high"));
        assert_eq!(
            (tasks.value("high", "responses"), &tasks.rows()[3]["basis"]),
            (10.0, &"declared".into())
        );
        tasks.assert_within("high", "max_ns", truth_ns..=truth_ns * 1.01);
        let (code, error) = outcome("--release high=wake_high --deadline high=1.5ms");
        assert!(code == Some(3) && error.contains("in 10 of 10 responses"), "{error}");
        assert_eq!(outcome("--release high=wake_high --deadline high=1.7ms").0, Some(0));
        for (options, cause) in [
            ("--release high=nothing", "no such function ran"),
            ("--release nobody=tick", "no such task"),
            ("--idle nothing", "no such function ran"),
        ] {
            let (code, error) = outcome(options);
            assert!(code == Some(1) && error.contains(cause), "{error}");
        }
    }
}

#[test]
fn a_handler_may_release_a_task_and_may_be_the_idle_function() {
    let bench = need!(Bench::alone(Board::CortexM3, "own_kernel.c", ""));
    let options = "--view tasks --release 'work #2=tick' --idle choose --deadline 'work #2=200us' --format json";
    let tasks = Report::parse(
        &bench
            .guest("--stop-at finish")
            .run(&format!("./coreglass report {options} || test $? = 3")),
    );
    assert_eq!(["responses", "missed"].map(|key| tasks.value("work #2", key)), [41.0, 10.0]);
    tasks.assert_within("work #2", "max_ns", 400e3..=408e3);
    tasks.assert_within("[idle]", "share", 0.81..=0.83);
    bench.report("--view tasks").assert_within("[interrupts]", "share", 0.81..=0.84);
}

#[test]
fn a_response_that_spans_a_sleep_is_judged_only_if_that_has_a_length() {
    let bench = need!(Bench::alone(Board::CortexM3, "loop.c", "-DSLEEPY -DNAPS"));
    bench.guest("--stop-at finish");
    let outcome =
        |options| bench.outcome(&format!("./coreglass report --release reset=release {options}"));
    let (code, error) = outcome("--deadline reset=1s");
    assert!(code == Some(1) && error.contains("the CPU slept during a response"), "{error}");
    let codes =
        ["--tick tick=1ms --deadline reset=0.9ms", "--tick tick=1ms --deadline reset=1.1ms"]
            .map(|options| outcome(options).0);
    assert_eq!(codes, [Some(3), Some(0)]);
}
