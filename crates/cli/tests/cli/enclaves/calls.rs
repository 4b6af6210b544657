//! Counts, names, nesting, threads and signals.

use coreglass_testkit::need;

use super::{KNOWN, assert_known, lab};

#[test]
fn every_call_is_counted_under_its_caller() {
    let lab = need!(lab());
    let calls = lab.play(KNOWN).report("--view enclave");
    assert_known(&calls);
    assert!(calls.method().contains("in simulation") && calls.total("lost") == 0);
    calls.assert_warns("AEX and paging are not measured: a simulated enclave has none");
    assert!(calls.rows().iter().all(|row| row["aex"].is_null() && row["open"] == 0));
    assert_eq!(
        lab.report("--view enclave --by caller --min-ecalls 51")
            .lines(&["name", "caller", "calls"]),
        [
            "ecall_a [no call] 1000",
            "ecall_b [no call] 100",
            "ecall_c [no call] 400",
            "ecall_c ocall_y 50",
            "ocall_x ecall_b 500",
            "ocall_x ecall_private 50",
            "ocall_y ecall_unchecked 50"
        ]
    );
    assert_eq!(
        lab.report("--view enclave --min-calls 500").lines(&["name"]),
        ["ecall_a", "ocall_x"]
    );
    assert_eq!(lab.report("--view enclave --function ocall_y").names(), ["ocall_y"]);
    assert_eq!(lab.report("").value("ecall_a", "calls"), 1000.0);
}

#[test]
fn lengths_are_those_of_the_calls_and_samples_have_the_enclaves_names() {
    let lab = need!(lab());
    let calls = lab.play("C 200*a(w1000 x(w300)) 200*b").report("--view enclave");
    calls.assert_within("ecall_a", "shortest_ns", 1.3e6..=1.5e6);
    calls.assert_within("ocall_x", "p50_ns", 3e5..=4e5);
    calls.assert_within("ecall_b", "under_10us_share", 0.9..=1.0);
    let [total, own] = ["total_ns", "own_ns"].map(|key| calls.value("ecall_a", key));
    assert_eq!(total - own, calls.value("ocall_x", "total_ns"));
    assert_eq!(lab.report("--view enclave --by histogram").value("ecall_a", "calls"), 200.0);
    assert_eq!(lab.report("--view enclave --by scatter").value("ecall_a", "duration_ns"), total);
    lab.report("--view functions").assert_within("enclave_burn_cpu", "self_share", 0.3..=0.9);
    assert!(!lab.report("").warns("loads and stores"));
}

#[test]
fn enclaves_are_told_apart_however_and_wherever_they_are_made() {
    let lab = need!(lab());
    lab.play("C0 C1 C2 C3 E0 a E1 2*a(x) E2 3*a E3 4*a(y(E0 b E3)) D C0 5*c F(C1 6*a(x))");
    let enclaves = lab.report("--view enclave --by enclave");
    assert_eq!(
        enclaves.lines(&["enclave", "name", "ecalls", "ocalls", "distinct_ocalls", "bytes"]),
        [
            "1 enclave 5 0 0",
            "2 enclave 2 2 1",
            "3 enclave 3 0 0",
            "4 [enclave 4] 4 4 1",
            "5 enclave 5 0 0",
            "6 enclave 6 6 1"
        ]
        .map(|line| format!("{line} 33554432"))
    );
    assert_ne!(enclaves.rows()[0]["pid"], enclaves.rows()[5]["pid"]);
}

#[test]
fn switchless_calls_and_the_sdks_own_are_marked() {
    let lab = need!(lab());
    assert_eq!(
        lab.play("C i 30*s a(20*z x)").report("--view enclave").lines(&[
            "name",
            "calls",
            "switchless",
            "internal"
        ]),
        [
            "ecall_a 1 0 false",
            "ecall_switchless 30 30 false",
            "ocall_x 1 0 false",
            "ocall_z 20 20 false",
            "sl_init_switchless 1 0 true"
        ]
    );
}

#[test]
fn threads_have_their_names_and_each_wait_its_waker() {
    let lab = need!(lab());
    lab.play("C T(a(200*(q0 v1))) b(200*(v0 q1)) J 4*T(25*c) J");
    let threads =
        lab.report("--view enclave --by thread").lines(&["name", "ecalls", "waits", "function"]);
    assert_eq!(threads[..3], ["app 1 200 null", "worker-0 1 200 worker", "worker-1 25 0 worker"]);
    assert_eq!(threads.len(), 6);
    assert_eq!(
        lab.report("--view enclave --by wait").lines(&["name", "thread", "waker", "waits"]),
        ["ecall_a worker-0 app 200", "ecall_b app worker-0 200"]
    );
    assert_eq!(
        lab.report("--view enclave --thread worker-3").lines(&["name", "calls"]),
        ["ecall_c 25"]
    );
}

#[test]
fn handled_signals_are_logged() {
    let lab = need!(lab());
    let signals = lab.play("C 3*a(x(g))").report("--view enclave --by signal");
    assert_eq!(signals.lines(&["name", "count", "thread", "fatal"]), ["SIGHUP 3 app false"]);
}

#[test]
fn stripped_files_take_their_names_from_the_edl() {
    let lab = need!(lab());
    lab.run("strip app enclave && sed /ocall_z/d app.edl > old.edl");
    let unnamed = lab.play(KNOWN).report("--view enclave");
    assert_eq!(unnamed.value("[ecall 0]", "calls"), 1000.0);
    unnamed.assert_warns("--edl FILE names them");
    assert_known(&lab.report("--view enclave --edl app.edl"));
    lab.report("--view enclave --edl old.edl").assert_warns("it has 4 ocalls, and enclave 1 has 5");
}

#[test]
fn the_hook_works_alone_and_beside_the_heaps() {
    let lab = need!(lab());
    lab.run(&format!("LD_PRELOAD=$(./coreglass hook) ./app '{KNOWN}'"));
    let alone = lab.report("--view enclave out-*.enclave");
    assert_known(&alone);
    assert!(!alone.warns("no end"));
    let both = lab.record(&format!("--enclave --memory ./app '{KNOWN}'")).report("--view enclave");
    assert_known(&both);
    assert!(!both.warns("heap blocks"));
}

#[test]
fn a_delay_leaves_out_earlier_calls_and_advice_that_would_miss_them() {
    let lab = need!(lab());
    lab.record("--enclave --delay 1s ./app 'C 50*b a(x(w2000000) 50*y) 50*c'");
    let calls = lab.report("--view enclave");
    assert_eq!(
        [calls.value("ecall_c", "calls"), calls.value("ocall_y", "switchless")],
        [50.0, 0.0]
    );
    assert!(!lab.report("--view advice").lines(&["rule"]).contains(&"unused".into()));
}
