//! A recording of each format version, which must open whole for ever.

use crate::support::Lab;

/// It is of `sh -c './shares 300; ./threads lock 400'`, on x86-64.
#[test]
fn version_1_opens_whole() {
    let lab = Lab::with(&[]);
    lab.write("coreglass.rec", include_bytes!("../recordings/version-1.rec"));
    assert_eq!(
        lab.run("./coreglass export --to folded"),
        include_str!("../recordings/version-1.folded")
    );
    let lines = lab.report("--view functions --by line");
    assert_eq!(lines.names()[0], "shares.c:7");
    assert!(!lines.warns("skipped") && !lines.warns("incomplete"));
    lab.report("--view mix --by mnemonic").assert_within("imul", "share", 0.19..=0.21);
    let waits = lab.report("--view off-cpu --by stack");
    assert!(waits.sum(|stack| stack.contains("wait_for_lock"), "blocked_ns") > 3.9e8);
}
