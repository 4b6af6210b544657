//! Pages touched, for programs that keep a known number hot.

use coreglass_testkit::need;
use serde_json::Value;

use crate::support::{Lab, Report, Running};

const RECORD: &str = "./coreglass record -q --working-set --interval 200ms";

/// The program prints its region's address.
fn region<'a>(report: &'a Report, address: &str) -> &'a Value {
    let found = report.rows().iter().find(|row| row["address"] == address.trim());
    found.unwrap_or_else(|| panic!("no region at {address}: {report:?}"))
}

#[test]
fn hot_pages_are_counted_within_two_percent() {
    let lab = Lab::with(&["memory/pages"]);
    for (count, mode) in [(64, ""), (1000, ""), (25_000, ""), (1000, "sparse")] {
        let address = lab.run(&format!("{RECORD} ./pages {count} 1000 {mode}"));
        let report = lab.report("--view working-set");
        let region = region(&report, &address);
        assert!(region["pages"].as_u64().unwrap().abs_diff(count) <= count / 50, "{region}");
        assert_eq!(region["upper_bound"], false);
    }
    assert!(lab.report("--view working-set --by interval").rows().len() >= 4);
}

#[test]
fn huge_pages_are_an_upper_bound() {
    let setting = std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled");
    let setting = setting.ok().filter(|modes| !modes.contains("[never]"));
    need!(setting.ok_or("transparent huge pages are off".to_owned()));
    let lab = Lab::with(&["memory/pages"]);
    let address = lab.run(&format!("{RECORD} ./pages 8 500 huge"));
    let report = lab.report("--view working-set");
    assert_eq!(region(&report, &address)["upper_bound"], true);
    report.assert_warns("upper bound");
}

#[test]
fn sigusr1_prints_and_leaves_out_the_warm_up() {
    let lab = Lab::with(&["memory/pages"]);
    let mut recorder =
        Running::start(&mut lab.shell(&format!("exec {RECORD} ./pages 64 700 warm")));
    let address = recorder.line();
    recorder.send_byte();
    assert_eq!(recorder.line(), "warm");
    recorder.signal("USR1");
    let lines = std::iter::repeat_with(|| recorder.error_line());
    let printed: String = lines.take_while(|line| !line.contains("starts afresh")).collect();
    assert!(printed.contains(" anonymous 78.1 MiB at "), "{printed}");
    recorder.send_byte();
    assert_eq!(recorder.exit_code(), Some(0), "the target got no signal");

    let report = lab.report("--view working-set");
    assert_eq!(region(&report, &address)["pages"], 64);
    assert!(report.sum(|_| true, "peak_pages") < 1000.0, "{report:?}");
    assert!(report.method().contains("since the last reset"));
}

#[test]
fn a_run_shorter_than_an_interval_is_marked() {
    let lab = Lab::with(&["memory/pages"]);
    lab.record("--working-set --interval 100s ./pages 64 100");
    lab.report("--view working-set").assert_warns("shorter than half an interval");
}
