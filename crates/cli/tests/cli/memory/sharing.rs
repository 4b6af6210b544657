//! Contended lines, as the timer finds them.

use coreglass_testkit::need;

use super::line_of;
use crate::support::{Lab, Report, SIDE_BY_SIDE};

fn lab_with_two_cpus() -> Result<Lab, String> {
    let has_two = std::thread::available_parallelism().unwrap().get() >= 2;
    has_two.then(|| Lab::with(&["memory/sharing"])).ok_or("it needs two CPUs".into())
}

fn sharing(lab: &Lab, layout: &str, write: &str) -> Report {
    let _alone = SIDE_BY_SIDE.lock();
    let command = format!("--memory --sampler timer -F 4999 ./sharing {layout} {write} 100");
    lab.record(&command).report("--view sharing")
}

#[test]
fn false_sharing_is_told_from_true_for_plain_and_atomic_writes() {
    let lab = need!(lab_with_two_cpus());
    for (kind, offsets) in [("false", "0, 8"), ("true", "0")] {
        for write in ["plain", "atomic"] {
            let report = sharing(&lab, kind, write);
            let [line] = report.rows() else { panic!("{kind} {write}: {report:?}") };
            let text = |key: &str| line[key].as_str().unwrap();
            assert_eq!(
                ["name", "kind", "confidence", "offsets"].map(text),
                ["counters", kind, "suspected", offsets]
            );
            assert_eq!(line["threads"], 2);
            let source = line_of("sharing.c", &format!("the {write} write"));
            assert!(text("sources").starts_with(&source), "{line}");
            let findings = lab.report("").names().concat().to_lowercase();
            assert!(findings.contains(&format!("{kind} sharing (suspected)")), "{findings}");
            assert!(
                lab.report("").finding(&format!("{kind}-sharing")).unwrap().starts_with(&source)
            );
        }
    }
}

#[test]
fn padding_reading_and_taking_turns_are_not_reported() {
    let lab = need!(lab_with_two_cpus());
    for (layout, write) in [
        ("padded", "plain"),
        ("padded", "atomic"),
        ("read", "plain"),
        ("turns", "plain"),
        ("turns", "atomic"),
    ] {
        let report = sharing(&lab, layout, write);
        assert!(report.rows().is_empty(), "{layout} {write}: {report:?}");
        assert_eq!(lab.report("").finding("false-sharing"), None);
        assert!(
            lab.report("--view memory").value("counters", "samples") > 20.0,
            "{layout} {write}"
        );
    }
}
