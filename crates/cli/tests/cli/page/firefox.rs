//! `export --to firefox`, as the Firefox Profiler's own command line reads it.

use coreglass_testkit::{checker, need};

use super::{assert_has, list};
use crate::support::{Lab, Report};

#[test]
fn the_firefox_profiler_gives_the_shares_of_samples_and_the_counts_of_a_trace() {
    let (node, client) = (
        need!(checker("runtimes/node/bin/node")),
        need!(checker("node-tools/node_modules/.bin/profiler-cli")),
    );
    let lab = Lab::with(&["phases"]);
    for (command, column) in [("record --sampler timer", "samples"), ("trace", "instructions")] {
        lab.run(&format!("./coreglass {command} -q -- ./phases 3000; ./coreglass export --to firefox --no-inline --thread server -o profile.json"));
        let ask = format!(
            "HOME=$PWD PROFILER_CLI_SESSION_DIR=$PWD/sessions {} {}",
            node.display(),
            client.display()
        );
        lab.run(&format!(
            "trap '{ask} stop --all' EXIT; {ask} load profile.json && {ask} thread functions --limit 1000 --json > functions && {ask} thread markers --json > markers"
        ));
        let (theirs, ours) = (
            Report::parse(&lab.run("cat functions")).0,
            lab.report("--view functions --no-inline --thread server"),
        );
        for name in ["parse", "render", "descend"] {
            let row = list(&theirs["functions"]).iter().find(|row| row["name"] == name).unwrap();
            assert!(
                (row["totalPercentage"].as_f64().unwrap()
                    - 100.0 * ours.value(name, "total_share"))
                .abs()
                    < 2.0,
                "{row}"
            );
            assert!(column == "samples" || row["selfSamples"] == ours.value(name, column), "{row}");
        }
        if column == "samples" {
            assert_has(&lab.run("cat markers").into(), &["Blocked"]);
        }
    }
}

#[test]
fn a_wait_that_never_ends_lasts_until_the_end() {
    let lab = Lab::with(&[]);
    lab.run("./coreglass record -q --duration 500ms -- sleep 2; ./coreglass export --to firefox -o profile.json");
    let profile = Report::parse(&lab.run("cat profile.json")).0;
    let markers = &profile["threads"][0]["markers"];
    let spans = list(&markers["startTime"]).iter().zip(list(&markers["endTime"]));
    let longest_ms = spans
        .map(|(start, end)| end.as_f64().unwrap() - start.as_f64().unwrap())
        .fold(0.0, f64::max);
    let blocked_ms = lab.report("--view off-cpu").value("sleep", "blocked_ns") / 1e6;
    assert!(
        longest_ms > 0.5 * blocked_ms && longest_ms < blocked_ms + 1.0,
        "{longest_ms} for {blocked_ms}"
    );
}
