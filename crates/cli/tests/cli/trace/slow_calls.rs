//! `--slower-than` and `--count`, on calls whose cause is known.

use coreglass_model::event::{Event, SlowCall};
use coreglass_testkit::{Scratch, checker, need, stdout_of};
use serde_json::Value;

use crate::support::{Lab, Report};

fn slow_rows(report: &Report) -> Vec<&Value> {
    report.rows().iter().filter(|row| row["view"] == "slow-call").collect()
}

fn number(row: &Value, column: &str) -> u64 {
    row[column].as_u64().unwrap()
}

fn only_call(lab: &Lab) -> SlowCall {
    let events = super::recording::events(&lab.path("coreglass.rec"));
    let calls = Vec::from_iter(events.iter().filter_map(|event| match event {
        Event::SlowCall(call) => Some(call),
        _ => None,
    }));
    let [call] = calls[..] else { panic!("{calls:?}") };
    call.clone()
}

#[test]
fn a_call_that_outgrows_the_ring_keeps_its_early_callees() {
    let lab = Lab::with(&["requests"]);
    for timed in ["", "--timed"] {
        let options = format!("--trigger handle_request --slower-than 1ms --ring 1M {timed}");
        let report = lab.trace(&format!("{options} ./requests long")).report("");
        report.assert_no_gap();
        let rows = slow_rows(&report);
        assert!(rows[0]["name"] == "handle_request" && rows[1]["name"] == "scan", "{rows:?}");
        assert!(rows[2]["name"] == "step" && number(rows[2], "calls") == 3_000_000);
        assert!(rows.iter().all(|row| row["name"] != "reply"));
    }
}

#[test]
fn translating_is_no_part_of_a_call() {
    let lab = Lab::with(&["requests"]);
    lab.trace("--trigger handle_request --count 1 ./requests cold");
    // Whatever else the machine does may preempt it, but cannot make it run.
    let call = only_call(&lab);
    assert!(call.own_ns > call.running_ns.unwrap(), "{call:?}");
    assert!(slow_rows(&lab.report("")).iter().any(|row| row["name"] == "match"));
}

#[test]
fn the_slowest_calls_are_kept_in_order_and_told_to_be_blocked() {
    let lab = Lab::with(&["requests"]);
    let report = lab
        .trace("--trigger handle_request --count 3 --ring 1M ./requests many")
        .report("--view last-calls");
    let calls = Vec::from_iter(
        slow_rows(&report).into_iter().filter(|row| row["name"] == "handle_request"),
    );
    assert_eq!(Vec::from_iter(calls.iter().map(|row| number(row, "call"))), [1, 2, 3]);
    for (row, rest_ms) in calls.iter().zip([1200, 800, 400]) {
        let [whole, running, blocked, preempted] =
            ["duration_ns", "running_ns", "blocked_ns", "preempted_ns"]
                .map(|field| number(row, field));
        assert!(blocked > rest_ms * 900_000 && running < whole / 10, "{row}");
        assert_eq!(running + blocked + preempted, whole);
    }
    // Each step is a few instructions, so their number tells the calls apart.
    let instructions = Vec::from_iter(calls.iter().map(|row| number(row, "instructions")));
    assert!(instructions[1] > instructions[0], "{instructions:?}");
    assert_eq!(slow_rows(&report).iter().filter(|row| row["name"] == "rest").count(), 3);
    assert!(lab.report("").names()[0].contains("blocked"));
}

#[test]
fn the_stops_of_a_signal_are_no_part_of_a_call() {
    let lab = Lab::with(&["requests"]);
    lab.trace("--trigger handle_request --count 1 --timed ./requests signals");
    // Only the way into the first of a signal's stops cannot be measured.
    let call = only_call(&lab);
    assert!(call.own_ns > call.duration_ns, "{call:?}");
    lab.report("").assert_no_gap();
}

#[test]
fn a_call_that_was_jumped_out_of_hides_no_later_one() {
    let lab = Lab::with(&["requests"]);
    lab.trace("--trigger handle_request --count 1 ./requests jump");
    assert!(only_call(&lab).duration_ns > 90_000_000);
}

#[test]
fn a_call_is_timed_though_go_moves_its_stack() {
    let (go, lab) = (need!(checker("bin/go")), Lab::with(&[]));
    stdout_of(lab.command(go).arg("build").arg(Scratch::source("growing.go")));
    lab.trace("--trigger main.handle --slower-than 20ms ./growing");
    assert_eq!(only_call(&lab).function, "main.handle");
}

#[test]
fn a_goroutine_is_timed_across_threads() {
    let (go, lab) = (need!(checker("bin/go")), Lab::with(&[]));
    stdout_of(lab.command(go).arg("build").arg(Scratch::source("moving.go")));
    let report = lab.trace("--trigger main.handle --count 10 ./moving").report("--view last-calls");
    let rows = slow_rows(&report);
    let moved = rows.iter().find(|row| row["depth"].is_null()).unwrap();
    assert!(moved["name"] == "main.handle" && number(moved, "duration_ns") >= 40_000_000);
}
