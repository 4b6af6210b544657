//! Findings in code. Those on data, enclaves and guests are tested beside their views.

use crate::memory::line_of;
use crate::support::Lab;

const RULES: [&str; 3] = ["scalar-loop", "atomic", "divide"];

/// The rules that fire for the recording, each with its line.
fn found(lab: &Lab) -> Vec<(&'static str, String)> {
    let summary = lab.report("");
    let line = |rule| Some((rule, summary.finding(rule)?.split(' ').next()?.to_owned()));
    RULES.into_iter().filter_map(line).collect()
}

#[test]
fn each_rule_fires_for_its_own_loop_and_for_no_other() {
    let lab = Lab::with(&[]);
    lab.build("work", &["-fno-tree-vectorize"]);
    for (arguments, rule, marker) in [
        ("sweep 900 0", "scalar-loop", "the sweep"),
        ("atomic 150 0", "atomic", "the atomic"),
        ("divide 100 0", "divide", "the divide"),
    ] {
        lab.record(&format!("--sampler timer -F 2999 ./work {arguments}"));
        let mut found = found(&lab);
        // On AArch64 the atomic operation is in a function of the compiler's.
        found
            .iter_mut()
            .filter(|expected| expected.0 == "atomic" && cfg!(target_arch = "aarch64"))
            .for_each(|expected| expected.1 = line_of("../work.c", marker));
        assert_eq!(found, [(rule, line_of("../work.c", marker))]);
    }
    assert_eq!(found(lab.record("--sampler timer -F 2999 ./work hash 200 0")), []);
    lab.build("work", &["-O3"]);
    assert_eq!(found(lab.record("--sampler timer -F 2999 ./work sweep 2000 0")), []);
}

#[cfg(target_arch = "x86_64")]
#[test]
fn a_trace_finds_the_scalar_loop_too_unless_the_cpu_is_unknown() {
    let lab = Lab::with(&[]);
    lab.build("work", &["-fno-tree-vectorize"]);
    assert_eq!(
        found(lab.trace("./work sweep 2 0")),
        [("scalar-loop", line_of("../work.c", "the sweep"))]
    );
    let text = lab.run("./coreglass report");
    assert!(text.contains("in sweep)") && text.contains("next: Build with"), "{text}");
    crate::diff::change_features(&lab, "coreglass.rec", &[]);
    assert_eq!(found(&lab), []);
}

#[cfg(target_arch = "x86_64")]
#[test]
fn a_function_that_starts_with_a_branch_is_no_loop() {
    let lab = Lab::with(&[]);
    let source = r#"
        __attribute__((naked, noinline)) void branch(void) { __asm("jz 1f; nop; 1: ret"); }
        int main(void) { for (int round = 0; round < 500000; round++) branch(); }"#;
    lab.compile("branch", "-O2", source);
    assert_eq!(lab.trace("./branch").report("--view functions").value("branch", "calls"), 5e5);
    assert_eq!(found(&lab), []);
}

#[test]
fn an_object_is_waited_on_only_if_its_accesses_hold_the_time() {
    let lab = Lab::with(&["memory/objects", "work"]);
    let summary = lab.record("--memory --sampler timer ./objects chase 400").report("");
    assert!(summary.finding("waits-on-object").unwrap().starts_with("objects.c:"), "{summary:?}");
    assert_eq!(summary.finding("remote-pages"), None);
    let summary = lab.record("--memory --sampler timer ./work divide 60 0").report("");
    assert_eq!(summary.finding("waits-on-object"), None);
}
