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
