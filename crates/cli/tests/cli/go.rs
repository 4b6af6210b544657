//! Go programs, stripped or not, across the runtime's changes of stack.

use coreglass_testkit::{checker, need};

use crate::support::Lab;

const SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../dev/testkit/programs/switching.go");

fn build(lab: &Lab, go: &str, flags: &str) -> Result<(), String> {
    lab.run(&format!("{} build {flags} -o app {SOURCE}", checker(go)?.display()));
    Ok(())
}

#[test]
fn a_stripped_program_has_the_names_lines_and_inlined_calls_that_dwarf_gives() {
    let lab = Lab::with(&[]);
    let stir = include_str!("../../../dev/testkit/programs/switching.go")
        .lines()
        .position(|line| line.starts_with("func stir("));
    for go in ["bin/go", "bin/newest-go"] {
        for flags in ["", "-ldflags='-s -w'", "-buildmode=pie -ldflags='-s -w'"] {
            need!(build(&lab, go, flags));
            let stacks = lab.record("-- ./app plain").folded("");
            stacks.assert_most(0.9, &[";runtime.main;main.main;main.repeat;main.plain"]);
            stacks.assert_most(0.1, &[";main.plain;main.stirTwice;main.stir"]);
            let lines = lab.report("--view functions --by line");
            assert!(
                lines.names()[..2]
                    .iter()
                    .any(|line| line.contains(&format!("switching.go:{}", stir.unwrap() + 1))),
                "{go} {flags}: {}",
                lines.0
            );
        }
    }
}

#[test]
fn work_on_a_threads_own_stack_is_under_the_goroutine_that_asked_for_it() {
    let lab = Lab::with(&[]);
    for go in ["bin/go", "bin/newest-go"] {
        need!(build(&lab, go, "-ldflags='-s -w'"));
        for work in ["system", "clock"] {
            let stacks = lab.record(&format!("-- ./app {work}")).folded("");
            stacks.assert_most(0.9, &[&format!(";runtime.main;main.main;main.repeat;main.{work}")]);
        }
        let stacks = lab.record("-- ./app yield").folded("");
        stacks.assert_most(0.4, &["app;runtime.mcall;"]);
        assert_eq!(
            stacks
                .count(|stack| stack.contains("main.yield") && stack.contains("runtime.schedule")),
            0
        );
        assert!(
            stacks.count(|stack| stack.contains("[cut")) * 20 < stacks.count(|_| true),
            "{go}: {stacks:?}"
        );
    }
}
