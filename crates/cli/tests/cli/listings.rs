//! The call tree, annotated code and the stacks of waits, on a program whose counts are known.

use serde_json::Value;

use crate::support::{Lab, Report};

fn outline(report: &Report) -> Vec<String> {
    let line =
        |row: &Value| format!("{} {} {}", row["depth"], row["name"], row["calls"]).replace('"', "");
    report.rows().iter().map(line).collect()
}

fn sum<'a>(rows: impl Iterator<Item = &'a Value>, column: &str) -> f64 {
    rows.map(|row| row[column].as_f64().unwrap()).sum()
}

fn of_kind<'a>(report: &'a Report, kind: &'a str) -> impl Iterator<Item = &'a Value> {
    report.rows().iter().filter(move |row| row["kind"] == kind)
}

#[cfg(target_arch = "x86_64")]
#[test]
fn a_traces_tree_has_each_paths_calls() {
    let lab = Lab::with(&["branches"]);
    let down = lab.trace("./branches").report("--view tree --function trunk --no-inline");
    assert_eq!(outline(&down), ["0 trunk 1", "1 left 3", "2 leaf 30", "1 right 2", "2 leaf 10"]);
    down.assert_within("left", "total_share", 0.7499..=0.7501);
    assert!((sum(down.rows().iter(), "self_share") - 1.0).abs() < 1e-9);
    let up = lab.report("--view tree --by callers --function leaf");
    assert_eq!(outline(&up)[..4], ["0 leaf 40", "1 left 30", "2 trunk 30", "3 main 30"]);
    up.assert_within("right", "total_share", 0.25..=0.25);
    let text = lab.run("./coreglass report --view tree --function trunk --no-inline --top 3");
    assert!(text.contains("only under trunk") && text.contains("and 2 more rows"), "{text}");
    assert!(text.contains("    leaf") && !text.contains("right"), "{text}");
    assert!(text.contains(" selected)"), "{text}");
}

#[cfg(target_arch = "x86_64")]
#[test]
fn a_stack_that_is_too_deep_keeps_its_innermost_function_and_that_ones_caller() {
    let lab = Lab::with(&[]);
    let source = "volatile int sink; void leaf(void) { for (int i = 0; i < 100000; i++) sink++; } \
        void last(void) { leaf(); leaf(); } void down(int n) { if (n) down(n - 1); else last(); } \
        int main(void) { down(3000); }";
    lab.compile("deep", "-O0", source);
    let up = lab.trace("./deep").report("--view tree --by callers --function leaf");
    assert_eq!(
        outline(&up)[..4],
        ["0 leaf 2", "1 last 2", "2 [cut: too many frames] 2", "3 down 2"]
    );
    up.assert_within("leaf", "self_share", 1.0..=1.0);
    assert_eq!(outline(&lab.report("--view tree --function last")), ["0 last 1", "1 leaf 2"]);
    assert_eq!(lab.report("--view callers --function last").names(), ["down"]);
    assert_eq!(lab.report("--view callers --function leaf").names(), ["last"]);
    let own = lab.report("--view functions").value("leaf", "instructions") as u64;
    assert_eq!(lab.folded("").count(|stack| stack.ends_with(";last;leaf")), own);
}

#[cfg(target_arch = "x86_64")]
#[test]
fn a_traces_listing_has_each_instructions_runs() {
    let lab = Lab::with(&["branches"]);
    let report = lab.trace("./branches").report("--view annotate --function leaf");
    assert_eq!(of_kind(&report, "instruction").next().unwrap()["instructions"], 40_000_000);
    let returns = of_kind(&report, "instruction").find(|row| row["name"] == "ret");
    assert_eq!(returns.unwrap()["instructions"], 40);
    let functions = lab.report("--view functions");
    let whole = functions.rows().iter().find(|row| row["name"] == "leaf").unwrap();
    for kind in ["source", "instruction"] {
        assert_eq!(sum(of_kind(&report, kind), "instructions"), whole["total_instructions"]);
    }
    // What a function calls is no part of its listing.
    let caller = lab.report("--view annotate --function left");
    assert!(sum(of_kind(&caller, "instruction"), "instructions") < 1000.0);
    let inlined = lab.report("--view annotate --function tally");
    assert!(inlined.rows()[0]["name"].as_str().unwrap().ends_with("// the sum"));
}

#[test]
fn samples_give_trees_and_listings_too() {
    let lab = Lab::with(&["branches"]);
    lab.record("-F 5000 sh -c 'for round in 1 2 3 4 5 6 7 8; do ./branches; done'");
    let tree = lab.report("--view tree --function trunk --no-inline");
    assert_eq!(outline(&tree)[..3], ["0 trunk null", "1 left null", "2 leaf null"]);
    tree.assert_within("left", "total_share", 0.6..=0.9);
    let listing = lab.report("--view annotate --function leaf");
    assert!((sum(of_kind(&listing, "source"), "share") - 1.0).abs() < 1e-9);
    let text = lab.run("./coreglass report --view annotate --function leaf");
    assert!(text.find("for (long i").unwrap() < text.find("// the work").unwrap(), "{text}");
    assert!(
        !lab.run("./coreglass report --view annotate --function leaf --no-source")
            .contains("the work")
    );
    assert_eq!(lab.outcome("./coreglass report --view annotate").0, Some(2));
}

#[test]
fn waits_are_exported_with_their_stacks() {
    let lab = Lab::with(&["branches"]);
    let view = lab.record("./branches doze").report("--view off-cpu --by stack --function doze");
    let folded = lab.run("./coreglass export --to folded --off-cpu --function doze");
    let line = folded.lines().find(|line| line.contains(";[blocked] ")).unwrap();
    let (stack, microseconds) = line.rsplit_once(' ').unwrap();
    assert!(stack.starts_with("branches;") && stack.contains(";main;doze;"), "{stack}");
    let blocked_ns = view.rows()[0]["blocked_ns"].as_u64().unwrap();
    assert!(blocked_ns > 400_000_000 && microseconds.parse() == Ok(blocked_ns.div_ceil(1000)));
}

#[cfg(target_arch = "x86_64")]
#[test]
fn stacks_that_a_filter_rejects_do_not_crowd_out_the_rest() {
    let lab = Lab::with(&["many_stacks"]);
    let report = lab.trace("./many_stacks").report("--view tree --function late");
    assert_eq!(report.names(), ["late", "inner"]);
    assert_eq!(report.value("inner", "calls"), 1.0);
}
