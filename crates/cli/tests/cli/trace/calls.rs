//! Calls, stacks and totals of programs whose calls are known.

use crate::support::{Folded, Lab};

/// The distinct stacks that end in `leaf`, from `main` on where they pass through it.
fn stacks_of(folded: &Folded, leaf: &str) -> Vec<String> {
    let ending = folded
        .0
        .iter()
        .map(|(stack, _)| stack)
        .filter(|stack| stack.rsplit(';').next() == Some(leaf));
    ending
        .map(|stack| stack.split_once(";main;").map_or(&**stack, |(_, rest)| rest).to_owned())
        .collect()
}

#[test]
fn a_recursion_is_counted_once_in_totals_and_each_time_in_calls() {
    let lab = Lab::with_shapes();
    let functions = lab.trace("./shapes recursion 20").report("--view functions");
    let own = functions.value("fibonacci", "instructions");
    assert_eq!(functions.value("fibonacci", "calls"), 21_891.0);
    assert_eq!(functions.value("fibonacci", "total_instructions"), own);
    assert!(functions.value("main", "total_instructions") > own);
    assert_eq!(functions.sum(|_| true, "instructions"), functions.total("instructions") as f64);
    let calls = lab.report("--view calls");
    assert_eq!(
        ["calls", "total_instructions", "max_instructions"]
            .map(|key| calls.value("fibonacci", key)),
        [21_891.0, own, own]
    );
    // Just over half of the calls end the recursion at once.
    calls.assert_within("fibonacci", "p50_instructions", 2.0..=12.0);
    assert!(calls.rows().iter().all(|row| row["p50_ns"].is_null()));
    let folded = lab.folded("");
    assert_eq!(folded.count(|_| true), functions.total("instructions"));
    assert_eq!(
        stacks_of(&folded, "fibonacci").iter().map(|stack| stack.split(';').count()).max(),
        Some(20)
    );

    let lines = lab.report("--view functions --by line --function fibonacci");
    assert_eq!(lines.sum(|line| line.starts_with("shapes.c:"), "instructions"), own);
    assert_eq!(lab.report("--view mix --function fibonacci").sum(|_| true, "instructions"), own);
    assert_eq!(
        lab.report("--view mix --by mnemonic --function fibonacci").value("ret", "instructions"),
        21_891.0
    );
    assert_eq!(
        lab.report("--view callers --function fibonacci").value("main", "instructions"),
        own
    );
}

#[test]
fn a_tail_call_takes_its_callers_place() {
    let lab = Lab::with_shapes();
    let calls = lab.trace("./shapes tail 5000").report("--view calls");
    assert_eq!(
        ["even", "odd", "leaf"].map(|name| calls.value(name, "calls")),
        [5001.0, 5000.0, 1.0]
    );
    let folded = lab.folded("");
    assert_eq!(
        ["even", "odd", "leaf"].map(|name| stacks_of(&folded, name).join(" ")),
        ["even", "odd", "leaf"]
    );
}

#[test]
fn longjmp_ends_the_calls_that_it_skips() {
    let lab = Lab::with_shapes();
    let calls = lab.trace("./shapes longjmp").report("--view calls");
    assert_eq!(
        ["catcher", "dive", "leaf"].map(|name| calls.value(name, "calls")),
        [10.0, 40.0, 10.0]
    );
    assert_eq!(stacks_of(&lab.folded(""), "leaf"), ["catcher;leaf"]);
    assert!(!calls.warns("uncertain"));
}

#[test]
fn an_exception_ends_the_calls_that_it_skips() {
    let lab = Lab::with(&[]);
    lab.build_with("c++", "behaviours/exceptions.cpp", &[]);
    let calls = lab.trace("./exceptions").report("--view calls");
    assert_eq!(
        ["rethrower", "guarded", "thrower", "afterwards"].map(|name| calls.value(name, "calls")),
        [20.0; 4]
    );
    let folded = lab.folded("--no-inline");
    assert_eq!(stacks_of(&folded, "afterwards"), ["afterwards"]);
    assert_eq!(stacks_of(&folded, "guarded"), ["rethrower;guarded"]);
}

#[test]
fn each_context_keeps_its_own_stack() {
    let lab = Lab::with_shapes();
    let calls = lab.trace("./shapes contexts").report("--view calls");
    assert_eq!(
        ["produce", "consume", "leaf", "fibonacci"].map(|name| calls.value(name, "calls")),
        [1.0, 1.0, 10.0, 10.0]
    );
    let folded = lab.folded("");
    assert_eq!(stacks_of(&folded, "leaf"), ["shapes;produce;leaf"]);
    assert_eq!(stacks_of(&folded, "fibonacci"), ["shapes;consume;fibonacci"]);
    assert_eq!(stacks_of(&folded, "schedule"), ["schedule"]);
    assert_eq!(
        folded.count(|stack| stack.contains(";exit") && !stack.contains(";__libc_start_main")),
        0
    );
}

#[test]
fn a_handler_runs_on_top_of_what_it_interrupts() {
    let lab = Lab::with_shapes();
    assert_eq!(
        lab.trace("./shapes signals").report("--view calls").value("on_signal", "calls"),
        10.0
    );
    let folded = lab.folded("");
    let stacks = stacks_of(&folded, "leaf");
    assert!(
        matches!(&stacks[..], [only] if only.starts_with("signaller;") && only.ends_with(";on_signal;leaf")),
        "{stacks:?}"
    );
    assert_eq!(stacks_of(&folded, "signaller"), ["signaller"]);
}

#[test]
fn signals_that_follow_each_other_at_once_add_no_calls_and_lose_no_callers() {
    let lab = Lab::with(&["signal_trains"]);
    let leaves: f64 = lab.trace("./signal_trains > said").run("cat said").trim().parse().unwrap();
    let calls = lab.report("--view calls");
    assert_eq!(["touch", "on_fault"].map(|name| calls.value(name, "calls")), [100.0; 2]);
    assert_eq!(calls.sum(|name| name == "leaf", "calls"), leaves);
    let folded = lab.folded("");
    assert_eq!(stacks_of(&folded, "touch"), ["touch"]);
    assert_eq!(folded.count(|stack| stack.contains("on_tick") && !stack.contains(";main;")), 0);
}

#[test]
fn a_handler_s_time_has_none_of_the_wait_that_it_ends() {
    let lab = Lab::with(&[]);
    lab.build_with("cc", "behaviours/timer_bursts.c", &[]);
    let calls = lab.trace("--timed ./timer_bursts").report("--view calls");
    let [handler, wait] = ["on_wake", "pause"].map(|name| calls.value(name, "p50_ns"));
    assert!(handler < wait / 2.0, "{calls:?}");
}

#[test]
fn calls_through_stubs_reach_libc_and_a_library_that_is_loaded_later() {
    let lab = Lab::with_shapes();
    let calls = lab.trace("./shapes library").report("--view calls");
    assert_eq!(["getppid@plt", "getppid"].map(|name| calls.value(name, "calls")), [10.0; 2]);
    assert_eq!(calls.sum(|name| name.starts_with("cbrt"), "calls"), 10.0);
    assert_eq!(stacks_of(&lab.folded(""), "getppid"), ["getppid"]);
}

#[test]
fn a_forked_child_has_the_callers_that_it_returns_to() {
    let lab = Lab::with(&[]);
    lab.build_with("cc", "behaviours/descriptors.c", &[]);
    let threads = lab.trace("./descriptors").report("--view functions --by thread");
    let folded = lab.folded(&format!("--no-inline --thread {}", threads.rows()[1]["tid"]));
    folded.assert_most(1.0, &["descriptors;main"]);
    assert!(folded.count(|stack| stack.contains("main;fork;_Fork")) > 0, "{folded:?}");
}

#[test]
fn threads_that_swap_cpus_keep_their_own_counts() {
    let lab = Lab::with_shapes();
    let swap = "for cpu in 0 1 0 1 0 1; do taskset -pc $cpu $a; taskset -pc $((1 - cpu)) $b; done > /dev/null 2>&1";
    lab.trace(&format!(
        "sh -c './shapes recursion 33 & a=$!; ./shapes recursion 32 & b=$!; {swap}; wait'"
    ));
    let threads = lab.report("--view functions --by thread");
    let calls = |row: usize| {
        lab.report(&format!("--thread {}", threads.rows()[row]["tid"])).value("fibonacci", "calls")
    };
    assert_eq!([calls(0), calls(1)], [11_405_773.0, 7_049_155.0]);
}
