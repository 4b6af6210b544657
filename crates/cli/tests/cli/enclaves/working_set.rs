//! The pages that an enclave touches.

use coreglass_testkit::need;

use super::lab;
use crate::support::Running;

#[test]
fn touched_pages_are_counted_in_simulation_and_by_faults() {
    let lab = need!(lab());
    for (mode, count) in [("", 100.0), ("", 5000.0), ("STAND_IN_HARDWARE=1", 1000.0)] {
        lab.run(&format!(
            "{mode} ./coreglass record -q --enclave --working-set ./app 'C 2*a(t{count})'"
        ));
        let report = lab.report("--view working-set --epc 40M");
        report.assert_within("enclave", "pages", count..=count + 16.0);
        assert_eq!(
            report.value("enclave", "epc_share"),
            report.value("enclave", "pages") / 10240.0
        );
    }
}

#[test]
fn sigusr1_prints_and_resets_with_or_without_a_recorder() {
    let lab = need!(lab());
    lab.write(".sgxperf", "WorkingSet=true");
    for (start, word, file) in [
        ("./coreglass record -q --enclave --working-set", "starts afresh", ""),
        ("env LD_PRELOAD=$(./coreglass hook)", "has touched", "out-*.enclave"),
    ] {
        let mut program =
            Running::start(&mut lab.shell(&format!("exec {start} ./app 'C a(t3000) r a(t200)'")));
        program.line();
        program.signal("USR1");
        while !program.error_line().contains(word) {}
        program.send_byte();
        assert_eq!(program.exit_code(), Some(0));
        lab.report(&format!("--view working-set {file}")).assert_within(
            "enclave",
            "pages",
            200.0..=250.0,
        );
        lab.report(&format!("--view working-set --by interval {file}")).assert_within(
            "enclave",
            "pages",
            3200.0..=3270.0,
        );
    }
}

#[test]
fn another_runtime_says_where_its_enclave_is() {
    let lab = need!(lab());
    assert_eq!(lab.play("W700").report("--view working-set").value("[enclave 1]", "pages"), 700.0);
}
