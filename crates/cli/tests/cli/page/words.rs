//! What a page may hold of source code, and that names stay text.

use coreglass_testkit::browser::Browser;
use coreglass_testkit::need;

use super::{assert_has, visit};
use crate::support::Lab;

/// Prints the page with its data unpacked.
const UNPACK: &str =
    "cat page.html; sed -n '/<script id=\"data\"/{n;p}' page.html | base64 -d | gunzip";

#[test]
fn source_is_shown_only_if_it_is_source_and_as_it_was() {
    let lab = Lab::with(&[]);
    let program = "int main(void) { for (volatile int secret = 0; secret < 999999; secret++); }\n";
    let page =
        |options: &str| lab.run(&format!("./coreglass report -o page.html {options} && {UNPACK}"));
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
    let markup = "<img src=x onerror=alert(1)>";
    let fields = [
        "from", "until", "threads", "measure", "view", "function", "module", "search", "zoom", "at",
    ];
    let hostile = format!("open #{}", fields.map(|field| format!("{field}={markup}")).join("&"));
    let steps = [
        "see",
        "click .boxes button:has-text('</script>')",
        "open",
        "see",
        "open #function=%3Dcmd()",
        "see",
        &hostile,
        "see",
    ];
    let seen = visit(&lab, &browser, "report", &steps)["seen"].take();
    assert_has(&seen[0]["boxes"], &[r"u{1b}[2J"]);
    assert_eq!(seen[1]["chosen"], "</script><img/src=x/onerror=alert(1)>");
    assert_has(&seen[2]["tables"]["Source"], &["=cmd().c:1"]);
    assert_has(&seen[3]["matched"], &["Nothing"]);
    visit(&lab, &browser, "diff coreglass.rec coreglass.rec --view functions", &[]);
    visit(&lab, &browser, "diff coreglass.rec coreglass.rec", &[]);
    lab.run(
        "./coreglass export --to parquet -o tables; ./coreglass export --to pprof | gunzip > pprof",
    );
    let mut outputs =
        vec![lab.read("pprof"), lab.read("tables/functions.parquet"), lab.run(UNPACK).into()];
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
