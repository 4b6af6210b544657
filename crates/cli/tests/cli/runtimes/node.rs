//! Node with its default options.

use coreglass_testkit::{checker, installed, need};

use super::{lab_with, share};
use crate::support::Lab;

#[track_caller]
fn assert_whole_and_named(lab: &Lab) {
    let folded = lab.folded("");
    assert!(share(&folded, "[cut") + share(&folded, ";[jit]") < 0.05, "{folded:#?}");
    folded.assert_count(100, &["node::", "serve ", "shop.js"]);
    lab.report("--view functions").assert_warns("--no-runtime-options");
}

#[test]
fn a_program_and_its_children_are_named_and_see_no_change() {
    for node in [installed("node"), checker("runtimes/node/bin/node")] {
        let (command, lab) =
            (format!("{} shop.js 500 family", need!(node).display()), lab_with(&["shop.js"]));
        assert_eq!(
            lab.run(&format!("./coreglass record -q {command} 2>&1")),
            lab.run(&format!("{command} 2>&1"))
        );
        assert_whole_and_named(&lab);
        assert_eq!(lab.run("ls"), "coreglass\ncoreglass.rec\nshop.js\n");
        let processes = lab.report("--view processes");
        assert_eq!((processes.rows().len(), &processes.rows()[0]["command"]), (2, &command.into()));
        for process in processes.rows() {
            lab.run(&format!("test ! -e /tmp/perf-{}.map", process["pid"]));
        }
    }
}

#[test]
fn a_child_that_is_waited_for_is_named_and_its_failure_reads_the_same() {
    let lab = lab_with(&["shop.js"]);
    lab.write(
        "waits.js",
        "const { execSync, execFileSync } = require('child_process');
         console.log(`${execFileSync(process.execPath, ['shop.js', '500'])}`);
         try { execSync('node -e process.exitCode=3'); } catch (error) { console.log(error.message); }",
    );
    for node in [installed("node"), checker("runtimes/node/bin/node")] {
        let node = need!(node);
        for option in ["--pending-deprecation", ""] {
            let command = format!("{} {option} waits.js 2>&1", node.display());
            assert_eq!(lab.run(&format!("./coreglass record -q {command}")), lab.run(&command));
        }
        assert_whole_and_named(&lab);
    }
}

#[test]
fn it_is_found_behind_a_wrapper_a_shell_a_first_line_and_npm() {
    let lab = lab_with(&["shop.js"]);
    need!(installed("npm"));
    lab.write("package.json", r#"{"scripts": {"start": "node shop.js 900"}}"#);
    lab.run("(echo '#!/usr/bin/env node'; cat shop.js) > run-shop.js; chmod +x run-shop.js");
    for command in [
        "env A=1 nice -n 1 node shop.js 500",
        "sh -c 'node shop.js 500; true'",
        "./run-shop.js 500",
        "npm start --offline --no-update-notifier",
    ] {
        assert_whole_and_named(lab.record(command));
    }
}

#[test]
fn otherwise_it_is_left_alone_and_the_note_gives_the_options() {
    let lab = lab_with(&["shop.js"]);
    need!(installed("node"));
    let report = lab.record("--no-runtime-options node shop.js 400").report("--view functions");
    report.assert_warns("node --perf-basic-prof --interpreted-frames-native-stack");
    assert!(!report.has_caveat("runtime-asked"));
    lab.run("cp /bin/echo node");
    assert_eq!(
        lab.run("./coreglass record -q ./node one; ./coreglass record -q env echo node two"),
        "one\nnode two\n"
    );
    lab.record("node --jitless -e 0");
    lab.write(
        "namesake.js",
        "const options = { env: { PATH: __dirname }, stdio: 'inherit' };
         require('child_process').spawn('node', ['three'], options);",
    );
    assert_eq!(lab.run("./coreglass record -q node namesake.js"), "three\n");
}

#[test]
fn what_v8_writes_in_place_of_a_files_name_is_not_shown_as_one() {
    let lab = lab_with(&["shop.js"]);
    need!(installed("node"));
    // With the second option a function has a name whether or not V8 gets round to compiling it.
    let command = "node --perf-prof --interpreted-frames-native-stack shop.js 700";
    let lines = lab.record(command).report("--view functions --by line");
    let files = Vec::from_iter(lines.rows().iter().filter_map(|row| row["file"].as_str()));
    assert!(
        files.iter().all(|file| file.chars().all(|letter| letter.is_ascii_graphic())),
        "{files:?}"
    );
    lab.folded("").assert_count(100, &["serve "]);
}
