//! Debian's LLDB, live and with bundles.

use coreglass_testkit::{checker, need};

use super::{assert_has, listed};
use crate::support::Lab;

const FLAGS: &str = "--no-lldbinit --batch --source commands";
const DUMP: &str = "thread trace dump instructions --raw --forwards --all";

#[test]
fn it_traces_a_live_process_and_saves_a_bundle_that_we_read() {
    let (lldb, lab) = (need!(checker("bin/lldb")), Lab::with_history());
    let ours = lab.trace_history("");
    let (mut server, address) = lab.serve("--engine software -- ./history");
    let text = lab.debug(&lldb, FLAGS, &format!(
        "target create history\ngdb-remote {address}\nbreakpoint set -K false -n work -n done\ncontinue
        process trace start\ncontinue\n{DUMP}\nthread trace dump function-calls\ntrace save saved\nprocess trace stop\ncontinue"
    ));
    assert_eq!(listed(&text), lab.work_in(ours.addresses(1)));
    assert_has(&text, &["stop reason = breakpoint", "history`fib", "exited with status = 83"]);
    assert_eq!(server.exit_code(), Some(0));

    assert_eq!(lab.listing("saved/trace.json").addresses(1), listed(&text));
    assert_eq!(lab.report("saved --view calls").value("twice", "calls"), 5.0);
}

#[test]
fn it_loads_our_bundle_with_or_without_the_program() {
    let (lldb, lab) = (need!(checker("bin/lldb")), Lab::with_history());
    let ours = lab.trace_history("threads");
    for (bundle, before) in [("whole", "true"), ("made", "rm history")] {
        lab.run(&format!("{before}; ./coreglass export --to lldb -o {bundle}"));
        let dumps = String::from_iter((1..=3).map(|index| format!("{DUMP} {index}\n")));
        let text = lab.debug(
            &lldb,
            FLAGS,
            &format!("trace load {bundle}/trace.json\n{dumps}thread trace dump function-calls 2"),
        );
        assert_eq!(listed(&text), Vec::from_iter(ours.threads.values().flatten().copied()));
        assert_has(&text, &["history`fib"]);
        assert!(lab.listing(&format!("{bundle}/trace.json")).threads == ours.threads);
    }
}

#[test]
fn its_usual_small_buffer_decodes_without_an_error() {
    let (lldb, lab) = (need!(checker("bin/lldb")), Lab::with(&[]));
    let (_server, address) =
        lab.serve("--engine software -- /usr/bin/python3 -S -c 'import os; os.getppid()'");
    let text = lab.debug(&lldb, FLAGS, &format!(
        "target create /usr/bin/python3\ngdb-remote {address}\nprocess trace start\nbreakpoint set -n getppid\ncontinue\n{DUMP} --events\nkill"
    ));
    assert!(listed(&text).len() > 1000 && !text.contains("(error)"), "{text}");
}
