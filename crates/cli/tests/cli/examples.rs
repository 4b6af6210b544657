//! The worked examples: each command of their pages, and what the page says that it prints.

use coreglass_testkit::{checker, installed, need};

use crate::support::{Lab, SIDE_BY_SIDE};

fn follow(name: &str) {
    let (lab, tools) = (Lab::with(&[]), need!(checker("bin")));
    lab.run(&format!("cp {}/../../examples/{name}/* .", env!("CARGO_MANIFEST_DIR")));
    let page = String::from_utf8(lab.read("README.md")).unwrap();
    let script = String::from_iter(
        page.split("```sh\n").skip(1).map(|block| block.split("```").next().unwrap()),
    );
    let echoed = script.lines().map(|line| {
        if line.starts_with("#> ") { format!("echo '{line}'\n") } else { format!("{line}\n") }
    });
    let path = format!("$PWD:{}:$PATH", tools.display());
    let printed = lab.run(&format!(
        "exec 2>&1; set -e; export PATH={path} COLUMNS=400\n{}",
        String::from_iter(echoed)
    ));
    let (mut output, mut is_checked, mut checks) = (String::new(), false, 0);
    for line in printed.lines() {
        if let Some(expected) = line.strip_prefix("#> ") {
            let squeezed = |text: &str| Vec::from_iter(text.split_whitespace()).join(" ");
            assert!(
                squeezed(&output).contains(&squeezed(expected)),
                "no {expected:?} in:\n{output}"
            );
            (is_checked, checks) = (true, checks + 1);
            continue;
        } else if std::mem::take(&mut is_checked) {
            output.clear();
        }
        output += &format!("{line}\n");
    }
    assert!(checks >= 4 && checks == page.matches("\n#> ").count());
}

#[test]
fn the_walk_through() {
    follow("walk-through");
}

#[test]
fn a_loop_that_was_not_vectorised() {
    follow("scalar-loop");
}

#[test]
fn false_sharing() {
    let _alone = SIDE_BY_SIDE.lock();
    follow("false-sharing");
}

#[test]
fn a_firmware_regression() {
    follow("firmware-regression");
}

#[test]
fn from_a_trace_to_a_faster_binary() {
    need!(installed("clang-19"));
    follow("faster-binary");
}
