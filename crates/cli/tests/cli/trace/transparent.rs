//! Tiny programs that each check one behaviour of the kernel or the CPU, run traced.

use coreglass_testkit::Scratch;

use crate::support::Lab;

fn lab_with(source: &str) -> Lab {
    let lab = Lab::with(&[]);
    lab.build_with(if source.ends_with(".cpp") { "c++" } else { "cc" }, source, &[]);
    lab
}

/// It passes alone and in each mode, and all of it is traced.
#[track_caller]
fn passes(lab: &Lab, program: &str) {
    assert_eq!(lab.run(&format!("./{program}")), "ok\n");
    for mode in ["", "--counts", "--timed", "--memory"] {
        assert_eq!(
            lab.run(&format!("timeout 100 ./coreglass trace -q {mode} -- ./{program}")),
            "ok\n"
        );
        let report = lab.report("--view functions");
        report.assert_no_gap();
        assert!(report.value("main", "calls") >= 1.0);
    }
}

macro_rules! behaviours {
    ($($name:ident)*) => {$(
        #[test]
        fn $name() {
            passes(&lab_with(concat!("behaviours/", stringify!($name), ".c")), stringify!($name));
        }
    )*};
}

behaviours! {
    aliased_code alignment_check backtrace blocked_calls blocked_fault blocked_traps broken_transfers cancel
    children_of_threads clock descriptors exec_from_thread
    exit_while_busy fault_in_init faults filtered first_thread_ends fork handled_in_mid_call
    ignored_signal instructions job_control many_threads
    patched_copies patched_while_running reprotected_code restart rewritten_code short_transfers signal_storm signals_from_outside sigsuspend special_sends
    protected_while_first_run stack_overflow stop_and_continue system_call_registers timer_bursts vfork
    written_through_proc
}

#[test]
fn exceptions() {
    passes(&lab_with("behaviours/exceptions.cpp"), "exceptions");
}

#[test]
fn reloaded_library() {
    let lab = lab_with("behaviours/reloaded_library.c");
    let build = "cc -O2 -shared -fPIC \"$0\" -DLIBRARY=1 -o first.so && cc -O2 -shared -fPIC \"$0\" -DLIBRARY=2 -o second.so";
    coreglass_testkit::stdout_of(
        lab.shell(build).arg(Scratch::source("behaviours/reloaded_library.c")),
    );
    passes(&lab, "reloaded_library");
    let report = lab.report("--view calls");
    let answers = report.rows().iter().filter(|row| row["name"] == "answer");
    let mut answers: Vec<_> =
        answers.map(|row| format!("{} {}", row["module"], row["calls"])).collect();
    answers.sort();
    assert_eq!(answers, ["\"first.so\" 3", "\"second.so\" 3"]);
}

/// Under the limit its cache is small, and has to be emptied on the way.
#[test]
fn much_code() {
    let lab = lab_with("behaviours/much_code.c");
    for mode in ["", "--counts"] {
        assert_eq!(
            lab.run(&format!("ulimit -v 2000000; ./coreglass trace -q {mode} ./much_code")),
            "ok\n"
        );
        let report = lab.report("--view mix --by mnemonic");
        report.assert_no_gap();
        assert_eq!(report.value("jo", "instructions"), 400_000.0);
    }
}

#[test]
fn static_programs_with_and_without_a_fixed_address() {
    for linking in ["-static", "-static-pie", "-no-pie"] {
        let lab = Lab::with(&[]);
        for name in ["instructions", "faults"] {
            lab.build_with("cc", &format!("behaviours/{name}.c"), &[linking]);
            passes(&lab, name);
        }
    }
}

#[test]
fn what_cannot_be_traced_runs_on_untraced_and_is_named() {
    for (name, reason) in [
        ("address_limit", "ulimit -v"),
        ("breakpoint", "uprobe"),
        ("far_returns", "cannot be translated"),
        ("gs", "GS register"),
        ("late_sequence", "rseq"),
        ("locked_memory", "mlockall"),
        ("ptrace", "traced by"),
        ("seccomp", "seccomp"),
        ("sequences", "rseq"),
        ("signal_chain", "too fast"),
        ("trap_flag", "single-steps"),
        ("unlisted_sequence", "rseq"),
        ("unmaps_strangers", "did not map"),
    ] {
        let lab = lab_with(&format!("untraceable/{name}.c"));
        assert_eq!(
            lab.run(&format!("./coreglass trace -q sh -c './{name} && exec ls coreglass'")),
            "ok\ncoreglass\n"
        );
        let report = lab.report("--view functions --by thread");
        report.assert_warns("ran untraced from");
        report.assert_warns(reason);
        assert!(report.value("ls", "instructions") > 0.0, "its parent is still traced");
    }
}

#[test]
fn a_sequence_is_recognised_by_its_signature_too() {
    let lab = lab_with("untraceable/unlisted_sequence.c");
    assert_eq!(lab.run("./coreglass trace -q ./unlisted_sequence hidden"), "ok\n");
    lab.report("").assert_warns("rseq");
}

#[test]
fn code_behind_a_protection_key_runs_on_untraced() {
    let lab = lab_with("untraceable/protection_keys.c");
    let alone = lab.run("./protection_keys");
    assert_eq!(lab.run("./coreglass trace -q ./protection_keys"), alone);
    assert_eq!(lab.report("").warns("protection keys"), alone == "ok\n");
}

#[test]
fn instructions_that_cannot_be_translated_give_one_warning_with_a_count() {
    let lab = lab_with("untraceable/far_returns.c");
    let report = lab.trace("./far_returns 2500").report("--view functions");
    let warnings =
        report.0["warnings"].as_array().unwrap().iter().map(|warning| warning.as_str().unwrap());
    let relevant: Vec<_> = warnings.filter(|warning| !warning.contains("function name")).collect();
    assert!(
        matches!(relevant[..], [only] if only.starts_with("2,500 instructions could not be translated")),
        "{relevant:?}"
    );
    assert_eq!(report.value("far_return", "calls"), 2500.0);
    assert_eq!(
        lab.folded("").count(|stack| stack.ends_with(";main;far_return")) as f64,
        report.value("far_return", "instructions")
    );
}

#[test]
fn a_signal_during_a_step_in_place_leaves_no_trap_flag() {
    let lab = lab_with("untraceable/interrupt_returns.c");
    assert_eq!(lab.run("./coreglass trace -q ./interrupt_returns"), "ok\n");
    assert!(!lab.report("").warns("single-steps"));
}

/// Whether it gets to run while traced depends on the machine. Either way it must end.
#[test]
fn a_timer_that_outruns_the_tracer_neither_hangs_the_program_nor_overflows_its_stack() {
    let lab = lab_with("untraceable/fast_timer.c");
    for arguments in ["--counts ./fast_timer", "./fast_timer nests"] {
        assert_eq!(lab.run(&format!("timeout 200 ./coreglass trace -q {arguments}")), "ok\n");
    }
}
