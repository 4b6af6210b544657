//! `coreglass diff`, and its gate.

use coreglass_model::event::Event;
use coreglass_model::recording::{Reader, Writer};
use serde_json::Value;

use crate::support::{Lab, Report};

fn diff(lab: &Lab, arguments: &str) -> Report {
    Report::parse(&lab.run(&format!("./coreglass diff --format json {arguments}")))
}

/// Makes it a recording from another CPU.
pub fn change_features(lab: &Lab, file: &str, features: &[&str]) {
    let bytes = lab.read(file);
    let (mut reader, mut writer) =
        (Reader::new(&bytes[..]).unwrap(), Writer::new(Vec::new()).unwrap());
    while let Some(mut event) = reader.next_event().unwrap() {
        if let Event::Session(session) = &mut event {
            session.features = features.iter().map(|&feature| feature.into()).collect();
        }
        writer.write(&event).unwrap();
    }
    lab.write(file, writer.finish().unwrap());
}

#[test]
fn doubled_work_comes_first_and_the_rest_is_noise_at_any_rate() {
    let lab = Lab::with(&["work"]);
    lab.record("-F 1999 -o old ./work hash 150 150").record("-F 2999 -o new ./work hash 150 450");
    // A neighbour can halve this machine's speed.
    let changes = diff(&lab, "old new --view functions --no-inline --drift 80%");
    assert_eq!([&changes.rows()[0]["name"], &changes.rows()[0]["verdict"]], ["second", "more"]);
    assert!(
        changes.rows()[1..].iter().all(|row| row["verdict"] == "noise" || row["verdict"] == "same"),
        "{changes:?}"
    );
    changes.assert_within("second", "change_share", 0.8..=5.0);
    assert!(diff(&lab, "new old --view functions --no-inline").value("second", "change") < 0.0);
}

#[test]
fn two_parts_of_one_run_differ_only_by_noise() {
    let lab = Lab::with(&["work"]);
    lab.record("--sampler timer -F 2999 ./work hash 300 150");
    // Every second sample, so that sampling is the only difference.
    for (half, name) in ["even", "odd"].into_iter().enumerate() {
        let (bytes, mut count) = (lab.read("coreglass.rec"), 0);
        let (mut reader, mut writer) =
            (Reader::new(&bytes[..]).unwrap(), Writer::new(Vec::new()).unwrap());
        while let Some(event) = reader.next_event().unwrap() {
            count += usize::from(matches!(event, Event::Sample(_)));
            if !matches!(event, Event::Sample(_)) || count % 2 == half {
                writer.write(&event).unwrap();
            }
        }
        lab.write(name, writer.finish().unwrap());
    }
    for view in ["functions --by line", "mix --by mnemonic", "callers --function work"] {
        let changes = diff(&lab, &format!("even odd --drift 0 --view {view}"));
        assert!(
            changes.rows().len() > 1
                && changes
                    .rows()
                    .iter()
                    .all(|row| row["noise"].as_f64() >= row["change"].as_f64().map(f64::abs)),
            "{changes:?}"
        );
    }
}

#[test]
fn the_gate_holds_in_all_by_function_and_for_vectors() {
    let lab = Lab::with(&[]);
    lab.build("work", &["-O3"]);
    lab.trace("-o old ./work sweep 9 1")
        .trace("-o new ./work sweep 8 2")
        .trace("-o more ./work sweep 9 2");
    lab.trace("--counts -o hash ./work hash 9 1").trace("--counts -o moved ./work hash 8 2");
    lab.build("work", &["-fno-tree-vectorize"]);
    lab.trace("--counts -o scalar ./work sweep 1 0");
    for (arguments, status, words) in [
        ("old new --fail-above 2%", 0, ""),
        ("old more --fail-above 2%", 3, "instructions rose from"),
        ("old more --fail-above 11%", 0, ""),
        ("more old --fail-above 0", 0, ""),
        (
            "old new --fail-above 2% --function first --function second",
            3,
            "instructions of second rose",
        ),
        ("old new --fail-above 2% --function first", 0, ""),
        (
            "hash moved --fail-above 2% --gate functions --no-inline",
            3,
            "instructions of second rose",
        ),
        ("hash moved --fail-above 2% --function second", 3, "instructions of second rose"),
        ("old scalar --fail-above 10%", 0, ""),
        (
            "old scalar --fail-above 10% --gate vector --function sweep",
            3,
            "the vector share of sweep fell",
        ),
        ("old new --fail-above 1% --gate vector", 0, ""),
        ("old new --fail-above 2% --function seco", 1, "is named seco"),
        ("old new --fail-above 2% --thread nobody", 1, "nothing to gate"),
        ("old new --fail-above 2", 2, "such as 2%"),
        ("old new --gate vector", 2, "--fail-above"),
    ] {
        let (code, error) = lab.outcome(&format!("./coreglass diff {arguments}"));
        assert!(code == Some(status) && error.contains(words), "{arguments}: {code:?} {error}");
    }
    let changes = diff(&lab, "old more --view functions");
    let calls = changes.rows().iter().find(|row| row["figure"] == "calls").unwrap();
    assert_eq!(
        [&calls["name"], &calls["before"], &calls["change"]],
        [&Value::from("sweep"), &10_000.into(), &1000.into()]
    );
    assert!(!changes.warns("features"));
    change_features(&lab, "more", &["avx2", "avx9000"]);
    diff(&lab, "old more").assert_warns("only that of more has avx9000");
}

#[test]
fn a_gate_refuses_what_could_pass_it_wrongly() {
    let lab = Lab::with(&["work"]);
    lab.trace("-o whole ./work hash 1 1").record("-o sampled ./work hash 1 1");
    lab.trace("--trigger second -o ring ./work hash 1 1").run("head -c -5 whole > cut");
    lab.trace("--duration 100ms -o brief sleep 1").trace("--delay 100ms -o late sleep 1");
    lab.trace("--counts -o counts ./work hash 1 1")
        .run("! ./coreglass trace -o failed ./work 2>&1");
    for (arguments, words) in [
        ("sampled sampled", "needs exact counts"),
        ("whole sampled", "record both in the same way"),
        ("whole cut", "needs whole recordings"),
        ("whole ring", "last stretch"),
        ("whole brief", "did not last as long"),
        ("whole late", "--delay"),
        ("whole failed", "failed ended with status 2"),
        ("whole counts --function main", "main calls other functions"),
        ("whole whole --gate vector --function first", "could never fail"),
    ] {
        let (code, error) = lab.outcome(&format!("./coreglass diff {arguments} --fail-above 2%"));
        assert!(code == Some(1) && error.contains(words), "{arguments}: {error}");
    }
}

#[test]
fn every_view_of_a_recording_is_the_same_as_itself() {
    let lab = Lab::with(&[]);
    lab.run(&format!("cp {}/tests/recordings/*.rec .", env!("CARGO_MANIFEST_DIR")));
    for (file, views) in [
        (
            "1",
            "summary,functions,functions --by thread,mix,off-cpu,off-cpu --by stack,callers --function leaf",
        ),
        ("1-trace", "summary,functions --by line,calls,last-calls,mix --by width"),
        ("1-memory", "summary,memory,memory --by line,sharing,sharing --by offset,working-set"),
        ("1-simulated", "summary,memory,memory --by level"),
        ("1-enclave", "summary,enclave,enclave --by thread,enclave --by wait,advice,working-set"),
        ("1-guest", "summary,tasks,interrupts,interrupts --by callee"),
    ] {
        for view in views.split(',') {
            let changes =
                diff(&lab, &format!("version-{file}.rec version-{file}.rec --view {view}"));
            let is_same = |row: &Value| row["verdict"] == "same" && row["before"] == row["after"];
            assert!(
                changes.sum(|_| true, "after") > 0.0 && changes.rows().iter().all(is_same),
                "{file} {view}: {changes:?}"
            );
        }
    }
}

#[test]
fn functions_of_two_stripped_builds_are_not_matched_by_address() {
    let lab = Lab::with(&[]);
    for (name, flags) in [("old", ["-s", "-O2"]), ("new", ["-s", "-falign-functions=256"])] {
        lab.build("work", &flags);
        lab.trace(&format!("--counts -o {name} ./work hash 2 1"));
    }
    assert!(
        diff(&lab, "old new --fail-above 2% --gate functions --view functions")
            .value("[unnamed]", "after")
            > 1e7
    );
    assert!(
        diff(&lab, "old old --view functions")
            .names()
            .iter()
            .any(|name| name.starts_with("work+0x"))
    );
}
