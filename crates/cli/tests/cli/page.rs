//! `report --format html`, in Chromium.

use coreglass_testkit::browser::Browser;
use coreglass_testkit::need;
use serde_json::{Value, json};

use crate::support::{Lab, Report};

/// Whatever the page shows, it must be quiet, fit a narrow window, and have two themes.
#[track_caller]
fn visit(lab: &Lab, browser: &Browser, command: &str) -> Value {
    lab.run(&format!("./coreglass {command} --format html -o page.html"));
    let seen = Report::parse(&browser.visit(&lab.path("page.html"))).0;
    assert_eq!([&seen["complaints"], &seen["foreign"]], [&json!([]), &json!(0)], "{command}");
    assert!(
        seen["looks"].as_object().unwrap().values().all(|look| look["overflow"] == 0),
        "{}",
        seen["looks"]
    );
    assert_ne!(seen["looks"]["light"]["background"], seen["looks"]["dark"]["background"]);
    seen
}

fn sections(seen: &Value) -> String {
    Vec::from_iter(seen["sections"].as_object().unwrap().keys().cloned()).join(", ")
}

#[track_caller]
fn assert_shows(seen: &Value, section: &str, parts: &[&str]) {
    let text = seen["sections"][section].as_str().unwrap();
    assert!(parts.iter().all(|part| text.contains(part)), "not all of {parts:?} in {text}");
}

#[test]
fn a_trace_has_findings_a_flame_graph_that_keys_reach_and_its_code() {
    let (lab, browser) = (Lab::with(&[]), need!(Browser::find()));
    lab.build("work", &["-fno-tree-vectorize"]);
    let seen = visit(lab.trace("./work sweep 3 1"), &browser, "report --no-inline");
    assert_eq!(
        sections(&seen),
        "Findings, Flame graph, Functions, Instruction mix, Source and assembly, Call latency"
    );
    assert_shows(&seen, "Findings", &["A scalar loop", "work.c:"]);
    assert_shows(
        &seen,
        "Source and assembly",
        &["into[at] += from[at]", "addss xmm0", "4,000,000"],
    );
    let (flame, functions) = (&seen["flame"], lab.report("--view functions --no-inline"));
    let total =
        |name| coreglass_model::units::grouped(functions.value(name, "total_instructions") as u64);
    let path =
        Vec::from_iter(flame["path"].as_array().unwrap().iter().map(|step| step.as_str().unwrap()));
    assert!(
        path.iter().any(|step| step.ends_with(&format!("{} instructions: first", total("first")))),
        "{path:?}"
    );
    assert!(path[0].starts_with("100.0%") && path[12].ends_with(": sweep"), "{path:?}");
    assert!(
        flame["matched"].as_str().unwrap().starts_with("matches hold 9")
            && flame["marked"].as_u64() >= Some(1)
    );
    let widths = flame["widths"].as_array().unwrap();
    assert!(widths[0] == widths[2] && widths[1] == "100%" && widths[0] != widths[1], "{widths:?}");
    assert!(seen["sorted"][0].as_f64() > Some(0.9) && seen["sorted"][1].as_f64() < Some(0.001));
}

#[test]
fn data_enclaves_guests_and_comparisons_have_their_sections() {
    let (lab, browser) = (Lab::with(&[]), need!(Browser::find()));
    lab.run(&format!("cp {}/tests/recordings/*.rec .", env!("CARGO_MANIFEST_DIR")));
    let has_chart = |seen: &Value, title: &str| {
        seen["charts"]
            .as_array()
            .unwrap()
            .iter()
            .any(|entry| entry[0] == title && entry[1].as_u64() > Some(1))
    };
    let memory = visit(&lab, &browser, "report version-1-memory.rec");
    assert!(
        sections(&memory).contains("Memory, Contended lines, Working set")
            && !sections(&memory).contains("Enclave")
    );
    assert!(
        has_chart(&memory, "counters") && has_chart(&memory, "Working set over time"),
        "{}",
        memory["charts"]
    );
    let enclave = visit(&lab, &browser, "report version-1-enclave.rec");
    for title in ["Which call leads to which", "Lengths of ecall_lock", "Runs of ecall_lock"] {
        assert!(has_chart(&enclave, title), "{title}: {}", enclave["charts"]);
    }
    let guest = visit(&lab, &browser, "report version-1-guest.rec");
    assert_shows(&guest, "Interrupts", &["on_tick"]);
    assert_shows(&guest, "Source and assembly", &["ldrb"]);
    let changes = visit(&lab, &browser, "diff version-1-counts.rec version-1-trace.rec --view mix");
    assert_shows(&changes, "Instruction mix", &["before", "branch"]);
}

#[test]
fn source_is_shown_only_if_it_is_source_and_as_it_was() {
    let lab = Lab::with(&[]);
    let program = "int main(void) { for (volatile int secret = 0; secret < 999999; secret++); }\n";
    let page = |options: &str| lab.run(&format!("./coreglass report --format html {options}"));
    lab.compile("app", "", program);
    lab.trace("./app");
    assert!(page("").contains("secret") && !page("--no-source").contains("secret"));
    lab.run("mkdir elsewhere; cp app.c elsewhere; touch -d tomorrow app.c");
    assert!(page("").contains("app.c has changed") && !page("").contains("secret"));
    lab.run("rm app.c");
    assert!(
        page("").contains("app.c was not found") && page("--source elsewhere").contains("secret")
    );
    lab.write("key", "secret");
    lab.run("ln -s key app.c");
    assert!(page("").contains("not named like source") && !page("").contains("secret"));
}

const NAMES: [&str; 3] = ["</script><img src=x onerror=alert(1)>", "=cmd()", "\x1b[2J\x1b]0;x\x07"];

#[test]
fn hostile_functions_files_and_threads_stay_text_in_every_output() {
    let (lab, browser) = (Lab::with(&[]), need!(Browser::find()));
    let functions = (0..).zip(NAMES).map(|(at, name)| format!(
        "#line 1 \"{name}.c\"\nvoid f{at}(void) {{ prctl(PR_SET_NAME, \"<img onerror=>\"); for (volatile int n = 0; n < 99999; n++); }}\n"
    ));
    let main = "int main(void) { f0(); f1(); f2(); }";
    lab.compile(
        "app",
        "",
        &format!("#include <sys/prctl.h>\n{}{main}", String::from_iter(functions)),
    );
    for (at, name) in NAMES.iter().enumerate() {
        let mut objcopy = lab.command("objcopy");
        lab.write("names", format!("f{at} {}\n", name.replace(' ', "/")));
        coreglass_testkit::stdout_of(objcopy.args(["--redefine-syms=names", "app"]));
    }
    lab.trace("./app '</title><img onerror=x>'");
    assert!(lab.report("--view functions").names().contains(&"=cmd()"));
    let seen = visit(&lab, &browser, "report");
    for name in ["</script><img/src=x/onerror=alert(1)>", "=cmd().c:1", r"\u{1b}[2J"] {
        assert_shows(&seen, "Source and assembly", &[name]);
    }
    visit(&lab, &browser, "diff coreglass.rec coreglass.rec --view functions");
    lab.run(
        "./coreglass export --to parquet -o tables; ./coreglass export --to pprof | gunzip > pprof",
    );
    let mut outputs =
        vec![lab.read("pprof"), lab.read("tables/functions.parquet"), lab.read("page.html")];
    for command in ["report", "diff coreglass.rec coreglass.rec"] {
        for format in ["text", "json", "csv"] {
            let text = lab.run(&format!(
                "./coreglass {command} --view functions --by line --top 0 --format {format} 2>&1"
            ));
            assert!(
                text.contains("=cmd()")
                    && !(format == "csv"
                        && [",=", "\n=", "\"="].iter().any(|start| text.contains(start))),
                "{text}"
            );
            outputs.push(text.into());
        }
    }
    outputs.push(lab.run("./coreglass export --to folded").into());
    assert!(outputs.iter().all(|bytes| !bytes.windows(4).any(|window| window == b"\x1b[2J")));
}
