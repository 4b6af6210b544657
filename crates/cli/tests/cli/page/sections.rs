//! Findings, tables and charts.

use coreglass_testkit::browser::Browser;
use coreglass_testkit::need;
use serde_json::Value;

use super::{assert_has, list, sections, text, visit};
use crate::support::Lab;

#[test]
fn a_finding_leads_to_its_code_and_a_filter_is_announced() {
    let (lab, browser) = (Lab::with(&[]), need!(Browser::find()));
    lab.build("work", &["-fno-tree-vectorize"]);
    let whole = visit(
        lab.trace("./work sweep 3 1"),
        &browser,
        "report --no-inline",
        &["click .boxes button:text-is('main')", "click .finding code", "see"],
    );
    assert_eq!(
        sections(&whole),
        "Findings, Explore, Threads, Instruction mix, Branches, Call latency"
    );
    assert_has(
        &whole["sections"]["Findings"],
        &["A scalar loop", "work.c:", "See Instruction mix"],
    );
    assert_has(&whole["seen"][0]["tables"], &["into[at] += from[at]", "addss xmm0", "4000000"]);
    let part = visit(&lab, &browser, "report --function sweep --until 1h", &[]);
    assert!(!text(&whole["header"]).contains("only of"));
    assert_has(&part["header"], &["with its findings, is only of what ran under sweep, until"]);
}

#[test]
fn branches_have_the_biases_the_trips_and_the_finding_of_their_view() {
    let (lab, browser) = (Lab::with(&["guesses"]), need!(Browser::find()));
    lab.trace("./guesses");
    for filter in ["", "--function main"] {
        let page = visit(&lab, &browser, &format!("report {filter}"), &[]);
        assert_has(&page["sections"]["Findings"], &["A branch is mispredicted"]);
        assert_has(&page["sections"]["Branches"], &["50.0%", "65536.0"]);
    }
}

#[test]
fn the_last_calls_of_a_crash_leave_the_count_of_instructions_alone() {
    let (lab, browser) = (Lab::with(&[]), need!(Browser::find()));
    lab.compile("crash", "-O0", "int main(void) { *(volatile int *)0 = 1; }");
    lab.run("./coreglass trace -q ./crash; true");
    let count = |view: &str| lab.report(view).0["totals"]["instructions"].as_u64().unwrap();
    assert_eq!(count("--view last-calls"), count("--view mix"));
    let page = visit(&lab, &browser, "report", &[]);
    assert_has(&page["header"], &[&coreglass_model::units::grouped(count("--view mix"))]);
}

#[test]
fn all_rows_are_sorted_and_filtered_and_the_reader_keeps_their_place() {
    let (lab, browser) = (Lab::with(&[]), need!(Browser::find()));
    let leaves = String::from_iter((0..400).map(|at| {
        format!("void leaf{at}(void) {{ for (volatile int n = 0; n < 900 + {at}; n++); }}\n")
    }));
    let calls = String::from_iter((0..400).map(|at| format!("leaf{at}();")));
    lab.compile("app", "-fno-inline", &format!("#include <unistd.h>\n{leaves} void all(void) {{ {calls} }} void outer(void) {{ all(); }} int main(void) {{ outer(), fork(); }}"));
    let latency = "section[data-title='Call latency']";
    let steps = [
        "open #view=functions",
        "click .functions th button:text('total')",
        "see",
        "click .functions th button:text('calls')",
        "press Enter",
        "see",
        &format!("click {latency} input"),
        "see",
        "type leaf0",
        "see",
        "press Control+a Delete",
        &format!("click {latency} button:text('Show more')"),
        &format!("click {latency} button:text('Show fewer')"),
        "see",
        "click section[data-title='Threads'] button:text('tid')",
        "see",
        "press Enter",
        "see",
    ];
    let visit = visit(lab.trace("./app"), &browser, "report", &steps);
    let [by_total, by_calls, unfiltered, filtered, fewer, falling, rising] = list(&visit["seen"])
    else {
        panic!()
    };
    assert_has(&by_total["tables"]["Functions"], &["\"outer\""]);
    assert!(
        list(&by_calls["tables"]["Functions"]).iter().all(|row| row["calls"] == 1),
        "{by_calls}"
    );
    assert_eq!(list(&filtered["tables"]["Calls"]).len(), 1);
    assert_eq!(filtered["focused"]["top"], unfiltered["focused"]["top"]);
    assert!(
        (0.0..900.0).contains(&fewer["focused"]["top"].as_f64().unwrap())
            && list(&fewer["tables"]["Calls"]).len() == 12
    );
    let first_tid = |seen: &Value| seen["tables"]["By thread"][0]["tid"].as_u64().unwrap();
    assert!(first_tid(falling) > first_tid(rising));
}

#[test]
fn data_enclaves_guests_and_comparisons_have_their_sections() {
    let (lab, browser) = (Lab::with(&[]), need!(Browser::find()));
    lab.run(&format!("cp {}/tests/recordings/*.rec .", env!("CARGO_MANIFEST_DIR")));
    let chart = |visit: &Value, title: &str| {
        let chart =
            list(&visit["charts"]).iter().find(|chart| chart["title"] == title).expect(title);
        let repeats =
            |labels: &Value| list(labels).array_windows().any(|[one, other]| one == other);
        assert!(
            chart["marks"].as_u64() > Some(1)
                && !repeats(&chart["across"])
                && !repeats(&chart["up"]),
            "{chart}"
        );
        chart.clone()
    };
    let memory = visit(&lab, &browser, "report version-1-memory.rec", &[]);
    assert!(
        sections(&memory).contains("Memory, Contended lines, Working set")
            && !sections(&memory).contains("Enclave")
    );
    let (heat, sizes) = (chart(&memory, "counters"), chart(&memory, "Working set over time"));
    assert!(
        heat["across"] == sizes["across"] && !sizes["up"].to_string().contains('.'),
        "{heat} {sizes}"
    );
    assert_has(&heat["scale"], &["sampled accesses"]);
    assert_has(&heat["words"], &["offset", "sampled accesses"]);
    let enclave = visit(&lab, &browser, "report version-1-enclave.rec", &[]);
    for title in ["Which call leads to which", "Lengths of ecall_lock", "Runs of ecall_lock"] {
        chart(&enclave, title);
    }
    let guest = visit(&lab, &browser, "report version-1-guest.rec", &["see"]);
    assert_has(&guest["sections"]["Interrupts"], &["on_tick"]);
    assert_has(&guest["seen"][0]["threads"], &["interrupt: on_tick"]);
    let counts = visit(&lab, &browser, "report version-1-counts.rec", &["see"]);
    assert!(
        counts["seen"][0]["tables"]["Functions"][0]["calls"].is_number()
            && counts["seen"][0]["tables"]["Assembly"].is_array(),
        "{counts}"
    );
    let changes =
        visit(&lab, &browser, "diff version-1-counts.rec version-1-trace.rec --view mix", &[]);
    assert_has(&changes["sections"]["Instruction mix"], &["before", "branch"]);
}

#[test]
fn open_hands_the_page_to_the_desktop() {
    let lab = Lab::with(&["work"]);
    lab.record("./work sweep 1 1")
        .write("xdg-open", "#!/bin/sh\ncp \"$1\" copy && mv copy opened\n");
    lab.run("chmod +x xdg-open; PATH=$PWD:$PATH ./coreglass report --open");
    crate::support::eventually(|| lab.path("opened").exists());
    assert!(
        lab.read("opened").starts_with(b"<!DOCTYPE html>")
            && lab.read("opened") == lab.read("coreglass.html")
    );
    let (status, complaint) = lab.outcome("PATH=/nowhere ./coreglass report --open -o other.html");
    assert!(
        status == Some(1)
            && complaint.contains("open that file yourself")
            && lab.path("other.html").exists(),
        "{complaint}"
    );
    assert_eq!(lab.outcome("./coreglass report --open --format json").0, Some(2));
}
