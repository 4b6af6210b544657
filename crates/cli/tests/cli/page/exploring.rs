//! The linked view: after each selection, its figures are those of `report` under the same filters.

use coreglass_testkit::browser::Browser;
use coreglass_testkit::need;
use serde_json::Value;

use super::{assert_has, list, text, visit};
use crate::support::Lab;

const FUNCTIONS: &str = "click button:text-is('Functions')";

/// Compares a view that has the table of functions, and the chosen one's callers.
#[track_caller]
fn assert_agrees(lab: &Lab, seen: &Value) {
    let filters = text(&seen["filters"]);
    let (report, rows) =
        (lab.report(&format!("--view functions {filters}")), list(&seen["tables"]["Functions"]));
    assert_eq!(
        rows.len(),
        report.rows().iter().filter(|row| row["total_share"] != 0.0).count().min(15),
        "{filters}: {rows:?}"
    );
    let is_near = |ours: &Value, theirs: f64| (ours.as_f64().unwrap_or(0.0) - theirs).abs() < 1e-9;
    for row in rows {
        let theirs = report.rows().iter().find(|other| {
            other["name"] == row["function"]
                && other["module"].as_str().unwrap_or("") == row["module"]
        });
        for (ours, key) in [
            ("self", "self_share"),
            ("total", "total_share"),
            ("self instructions", "instructions"),
            ("calls", "calls"),
        ] {
            assert!(
                is_near(&row[ours], theirs.unwrap()[key].as_f64().unwrap_or(0.0)),
                "{filters}: {row} for {theirs:?}"
            );
        }
    }
    let chosen = text(&seen["chosen"]);
    let (callers, total) = (
        lab.report(&format!("--view callers --function '{chosen}' {filters}")),
        report.value(chosen, "total_share"),
    );
    for row in list(&seen["tables"]["Callers"]) {
        assert!(
            is_near(&row["total"], total * callers.value(text(&row["callers"]), "share")),
            "{filters}: {row} of {chosen}"
        );
    }
}

fn both_kinds(mut check: impl FnMut(&Lab)) {
    let lab = Lab::with(&["phases"]);
    check(lab.record("-- ./phases 5000"));
    check(lab.trace("-- ./phases 1000"));
}

#[test]
fn a_mouse_narrows_it_and_back_and_the_fragment_restore_that() {
    let browser = need!(Browser::find());
    let steps = [
        FUNCTIONS,
        "see",
        "drag 0.3 0.8",
        "see",
        "click .track:has-text('server') input",
        "see",
        "back",
        "see",
        "open",
        "see",
        "click button:text('Select all')",
        "see",
    ];
    both_kinds(|lab| {
        let visit = visit(lab, &browser, "report", &steps);
        let seen @ [whole, range, thread, back, reopened, all] = list(&visit["seen"]) else {
            panic!()
        };
        seen[..3].iter().for_each(|seen| assert_agrees(lab, seen));
        assert_has(&range["filters"], &["--from ", "--until "]);
        assert_has(&thread["filters"], &[text(&range["filters"]), "--thread "]);
        assert_eq!(
            [&back["tables"], &reopened["tables"], &all["tables"]],
            [&range["tables"], &range["tables"], &whole["tables"]]
        );
        assert_eq!(whole["threads"], serde_json::json!(["phases", "server"]));
    });
}

#[test]
fn source_and_assembly_follow_the_selection() {
    let browser = need!(Browser::find());
    let steps = ["see", "drag 0.2 0.7", "see", "click .track:has-text('server') input", "see"];
    both_kinds(|lab| {
        for seen in list(&visit(lab, &browser, "report", &steps)["seen"]) {
            let filters = text(&seen["filters"]);
            let functions = lab.report(&format!("--view functions {filters}"));
            let [total, own] =
                ["total_share", "self_share"].map(|key| functions.value("churn", key));
            let report =
                lab.report(&format!("--view annotate --function churn --top 1000 {filters}"));
            let figure = |value: &Value| value.as_f64().unwrap_or(0.0);
            let mut sums = [0.0; 2];
            for (title, kind, key, column, slack) in [
                ("Source", "source", ["line", "place"], "total", 1e-6),
                // A sample after a jump is shared out by how hot each way there is in the whole page.
                ("Inlined in parse", "instruction", ["address"; 2], "share", 0.02),
                ("Inlined in render", "instruction", ["address"; 2], "share", 0.02),
            ] {
                // A line's total has the interrupts that came in it, and an instruction's share has not.
                let whole = if kind == "source" { total } else { own };
                for row in list(&seen["tables"][title]) {
                    let is_same =
                        |other: &&Value| other["kind"] == kind && other[key[1]] == row[key[0]];
                    let theirs = report.rows().iter().find(is_same).unwrap_or(&Value::Null);
                    assert!(
                        (figure(&row[column]) - whole * figure(&theirs["share"])).abs() < slack,
                        "{filters}: {row} for {theirs}"
                    );
                    assert!(
                        kind == "source" || figure(&row["runs"]) == figure(&theirs["instructions"]),
                        "{filters}: {row} for {theirs}"
                    );
                    sums[usize::from(kind != "source")] += figure(&row[column]);
                }
            }
            assert!(
                (sums[0] - total).abs() < 0.02 && (sums[1] - own).abs() < 0.02,
                "{filters}: {sums:?} for {total} and {own}"
            );
        }
    });
}

#[test]
fn a_long_listing_sums_up_the_rest() {
    let (lab, browser) = (Lab::with(&[]), need!(Browser::find()));
    let spin = |turns: u32| format!("for (volatile int n = 0; n < {turns}; n++);\n");
    lab.compile("long", "-O0", &format!("int main(void) {{\n{}}}", spin(100_000).repeat(600)));
    let visit = visit(lab.trace("./long"), &browser, "report", &["see", "drag 0.5 0.9", "see"]);
    for seen in list(&visit["seen"]) {
        let own = lab
            .report(&format!("--view functions {}", text(&seen["filters"])))
            .value("main", "self_share");
        for (title, column, rest) in
            [("Source", "self", "other lines"), ("Assembly", "share", "other instructions")]
        {
            let rows = list(&seen["tables"][title]);
            let sum = rows.iter().filter_map(|row| row[column].as_f64()).sum::<f64>();
            assert!((sum - own).abs() < 1e-3, "{title}: {sum} for {own}");
            assert_has(rows.last().unwrap(), &[rest]);
        }
    }
}

#[test]
fn the_options_that_a_filtered_page_shows_include_its_own() {
    let (lab, browser) = (Lab::with(&["phases"]), need!(Browser::find()));
    let visit = visit(
        lab.record("-- ./phases 5000"),
        &browser,
        "report --from 3ms --thread server --no-inline",
        &[FUNCTIONS, "drag 0 0.7", "see"],
    );
    assert_has(
        &visit["seen"][0]["filters"],
        &["--until ", "--from 3ms --thread server --no-inline"],
    );
    assert_agrees(&lab, &visit["seen"][0]);
}

#[test]
fn keys_alone_narrow_it_and_reach_each_view() {
    let browser = need!(Browser::find());
    let steps = [
        "tab-to .track:has-text('server') input",
        "press Space Tab PageUp Tab PageDown",
        "tab-to button:text-is('Functions')",
        "press Enter",
        "see",
        "open #",
        "tab-to .boxes [tabindex='0']",
        "press ArrowDown ArrowDown ArrowDown",
        "see",
        "press Enter",
        "see",
        "press Escape",
        "see",
        "open #view=bottom-up",
        "tab-to .tree [tabindex='0']",
        "press ArrowRight ArrowDown Enter",
        "see",
        "open #view=top-down",
        "press /",
        "type RENDER",
        "press Enter",
        "see",
    ];
    both_kinds(|lab| {
        let visit = visit(lab, &browser, "report", &steps);
        let [narrowed, moved, zoomed, out, bottom_up, top_down] = list(&visit["seen"]) else {
            panic!()
        };
        assert_has(&narrowed["filters"], &["--from ", "--until ", "--thread "]);
        assert_agrees(lab, narrowed);
        assert!(
            zoomed["focused"]["width"] == "100%"
                && moved["focused"]["width"] != "100%"
                && out["focused"]["width"] == moved["focused"]["width"]
        );
        assert_eq!(zoomed["chosen"], moved["focused"]["text"]);
        for (seen, by, title) in
            [(bottom_up, "callers", "Bottom-up tree"), (top_down, "callees", "Top-down tree")]
        {
            let tree = lab.report(&format!("--view tree --by {by}"));
            let is_there = |row: &Value, other: &Value| {
                other["name"] == row["function"]
                    && (other["total_share"].as_f64().unwrap() - row["total"].as_f64().unwrap())
                        .abs()
                        < 1e-9
            };
            let mut rows =
                list(&seen["tables"][title]).iter().filter(|row| row["total"].is_number());
            assert!(rows.all(|row| tree.rows().iter().any(|other| is_there(row, other))), "{seen}");
        }
        // Which caller has more samples is up to the machine.
        let caller = text(&bottom_up["tables"]["Bottom-up tree"][1]["function"]);
        assert!(
            ["parse", "render"].contains(&caller) && bottom_up["chosen"] == caller,
            "{bottom_up}"
        );
        assert_eq!(top_down["chosen"], "render");
        assert_has(&top_down["tables"]["Top-down tree"], &["render"]);
    });
}

#[test]
fn a_function_has_its_code_also_where_it_is_inlined_and_a_search_goes_to_it() {
    let (lab, browser) = (Lab::with(&["phases"]), need!(Browser::find()));
    let steps = [
        "see",
        "wheel .boxes",
        "click button:text('Show deeper calls')",
        "see",
        "click .boxes button:text-is('descend')",
        "see",
        "open #search=libc.so",
        "see",
        "open #search=nowhere",
        "see",
        "open #",
        "press /",
        "type pthread_join",
        "press Enter",
        "see",
    ];
    let visit = visit(lab.trace("-- ./phases 100"), &browser, "report", &steps);
    let [first, deeper, recursive, module, miss, rare] = list(&visit["seen"]) else { panic!() };
    assert_eq!(first["chosen"], "churn");
    assert_has(&first["tables"]["Source"], &["sink = sink * 31"]);
    assert_has(&first["tables"]["Inlined in render"], &["6000000"]);
    assert_has(&first["tables"]["Inlined in parse"], &["4000000"]);
    assert_eq!(first["costliestInSight"], serde_json::json!([true, true, true]));
    assert_eq!(list(&deeper["boxes"]).len(), list(&first["boxes"]).len() + 24);
    assert!(
        recursive["tables"]["Callers"][0]["callers"] == "serve"
            && recursive["tables"]["Callees"][0]["callees"] == "parse",
        "{recursive}"
    );
    assert_has(&module["matched"], &["functions match, with 9"]);
    assert_has(&miss["matched"], &["Nothing"]);
    assert_has(&rare["pointed"], &["<0.1%", "pthread_join"]);
    assert_has(&rare["boxes"], &["pthread_join"]);
}

#[test]
fn waits_locks_and_the_heap_are_measures_and_a_finding_leads_to_its_evidence() {
    let (lab, browser) = (Lab::with(&["locks/three"]), need!(Browser::find()));
    let steps = [
        "open #view=functions&measure=locks",
        "see",
        "open #view=functions&measure=live&until=100ms",
        "see",
        "click section[data-title='Heap'] a:has-text('make_cache')",
        "see",
        "open #",
        "click a:text('See Locks')",
        "see",
    ];
    let visit = visit(lab.record("--heap -- ./three 300000 3"), &browser, "report", &steps);
    let [locks, heap, site, evidence] = list(&visit["seen"]) else { panic!() };
    let own = |seen: &Value, name: &str, column: &str| {
        list(&seen["tables"]["Functions"])
            .iter()
            .find(|row| row["function"] == name)
            .map(|row| row[column].as_f64().unwrap())
    };
    let waited_ns = lab.report("--view locks --by lock").value("journal", "waited_ns");
    assert!(
        (own(locks, "[lock journal]", "self time waiting for locks").unwrap() / waited_ns - 1.0)
            .abs()
            < 1e-4,
        "{locks}"
    );
    assert_eq!(own(heap, "make_cache", "self heap at the end"), Some(40.0), "{heap}");
    assert!(
        evidence["focused"]["text"] == "Locks"
            && evidence["focused"]["top"].as_f64() < Some(900.0)
            && evidence["scrollY"].as_f64() > Some(0.0)
    );
    assert_has(&heap["selected"], &["in all"]);
    assert_has(&site["tables"]["Source"], &["malloc(sizeof *lock)"]);
    assert_has(&visit["sections"]["Heap"], &["Heap over time", "make_cache"]);
}

#[test]
fn a_comparison_says_what_got_worse_and_colours_it() {
    let (lab, browser) = (Lab::with(&[]), need!(Browser::find()));
    let source = "#define SPIN(name, turns) void name(void) { for (volatile int n = 0; n < turns; n++); }
        SPIN(grows, 100000 * N) SPIN(stays, 200000) SPIN(GONE, 300000) int main(void) { grows(), stays(), GONE(); }";
    lab.compile("app", "-DN=1 -DGONE=old", source);
    lab.trace("-o old.rec ./app").compile("app", "-DN=3 -DGONE=new", source);
    let visit = visit(
        lab.trace("./app"),
        &browser,
        "diff old.rec coreglass.rec",
        &["see", FUNCTIONS, "click .changes code:text('grows')", "see"],
    );
    let (worse, better) = text(&visit["sections"]["At a glance"]).split_once("Better").unwrap();
    assert!(
        worse.contains("grows")
            && worse.contains("new")
            && better.contains("old")
            && !(worse.to_owned() + better).contains("stays"),
        "{visit}"
    );
    assert_has(&visit["sections"]["By function"], &["name\tchange\tby\tbefore\tafter"]);
    let threads =
        self::visit(&lab, &browser, "diff old.rec coreglass.rec --view functions --by thread", &[]);
    assert_has(&threads["sections"]["At a glance"], &["app By thread"]);
    let [flame, table] = list(&visit["seen"]) else { panic!() };
    for (name, colour) in [
        (": grows", "--hue:4;--strength:0.77"),
        (": old", "--hue:212;--strength:1.00"),
        (": stays", "--strength:0.00"),
    ] {
        assert_has(
            &list(&flame["boxes"]).iter().find(|pair| text(&pair[0]).contains(name)).unwrap()[1],
            &[colour],
        );
    }
    let change = crate::support::Report::parse(
        &lab.run("./coreglass diff old.rec coreglass.rec --format json"),
    );
    let row =
        list(&table["tables"]["Functions"]).iter().find(|row| row["function"] == "grows").unwrap();
    assert!(
        table["chosen"] == "grows" && row["change"] == change.value("grows", "change"),
        "{row}"
    );
}
