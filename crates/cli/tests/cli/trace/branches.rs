//! `--view branches`, and the finding of a branch that is mispredicted.

use coreglass_testkit::{Scratch, installed, need};
use serde_json::Value;

use crate::support::Lab;

/// The rows of the branches on the line with this comment, the one that ran most first.
fn rows_at(lab: &Lab, filter: &str, comment: &str) -> Vec<Value> {
    let source = std::fs::read_to_string(Scratch::source("guesses.c")).unwrap();
    let line = 1 + source.lines().position(|line| line.contains(comment)).unwrap();
    let report: Value = serde_json::from_str(
        &lab.run(&format!("./coreglass report --view branches --format json {filter}")),
    )
    .unwrap();
    let is_there = |row: &&Value| {
        row["line"] == line && row["file"].as_str().is_some_and(|file| file.ends_with("guesses.c"))
    };
    let mut rows =
        Vec::from_iter(report["rows"].as_array().unwrap().iter().filter(is_there).cloned());
    rows.sort_by_key(|row| std::cmp::Reverse(row["runs"].as_u64()));
    rows
}

#[test]
fn runs_biases_and_trips_are_exact_in_every_mode_however_the_loops_are_laid_out() {
    let lab = Lab::with(&[]);
    for level in ["-O0", "-O2"] {
        lab.build("guesses", &[level]);
        for (mode, filter) in
            [("", ""), ("", "--function main"), ("--counts", ""), ("--memory", "")]
        {
            lab.trace(&format!("{mode} ./guesses sorted"));
            let guess = &rows_at(&lab, filter, "the guess")[0];
            assert_eq!(
                (&guess["name"], &guess["runs"], &guess["taken_share"]),
                (&"count_large".into(), &6_553_600.into(), &0.5.into())
            );
            assert_eq!(
                guess["mispredictions"].as_u64().map(|count| count < 5000),
                (mode != "--counts").then_some(true)
            );
            assert_eq!(guess["mean_trips"], Value::Null);
            for (comment, trips) in [
                ("the rows", 10.0),
                ("the columns", 20.5),
                ("round a switch", 700.0),
                ("a call in the test", 10.0),
                ("two tests at the top", 10.0),
                ("two tests at the end", 10.0),
                ("a break at the end", 10.0),
                ("as the caller says", 16.5),
            ] {
                let all = Vec::from_iter(
                    rows_at(&lab, filter, comment)
                        .iter()
                        .filter_map(|row| row["mean_trips"].as_f64()),
                );
                assert_eq!(all, [trips], "{level} {mode} {comment}");
            }
        }
    }
}

#[test]
fn trips_are_those_of_the_calls_that_a_filter_passes() {
    let lab = Lab::with(&["guesses"]);
    let rows = rows_at(lab.trace("./guesses sorted"), "--function few", "as the caller says");
    assert_eq!(rows[0]["mean_trips"], 3.0);
}

#[test]
fn a_finding_has_the_rate_of_the_whole_run_whichever_phase_is_random() {
    let lab = Lab::with(&[]);
    let source = "volatile long sum; unsigned long state = 88172645463325252;
        __attribute__((noipa)) void guess(int mask) {
            for (long turn = 0; turn < 20000000; turn++) {
                state ^= state << 13, state ^= state >> 7, state ^= state << 17;
                if (state & mask) sum++;
            }
        }
        int main(int count, char **words) { guess(count > 1 ? 256 : 0), guess(count > 1 ? 0 : 256); }";
    lab.compile("phases", "-O1", source);
    for order in ["", "first"] {
        let summary = lab.trace(&format!("./phases {order}")).run("./coreglass report");
        let (_, rest) = summary.split_once("mispredicted in about ").expect(&summary);
        let percent: f64 = rest.split('%').next().unwrap().parse().unwrap();
        assert!((percent - 25.0).abs() < 3.0, "{summary}");
    }
}

#[test]
fn a_branch_on_random_data_is_a_finding_and_one_on_sorted_data_is_not() {
    let lab = Lab::with(&["guesses"]);
    for mode in ["", "--memory"] {
        let summary = lab.trace(&format!("{mode} ./guesses")).run("./coreglass report");
        assert!(
            summary.contains("A branch is mispredicted") && summary.contains("guesses.c:9"),
            "{summary}"
        );
        assert!(
            !lab.trace(&format!("{mode} ./guesses sorted"))
                .run("./coreglass report")
                .contains("mispredicted")
        );
    }
}

#[test]
fn mispredictions_are_within_two_percent_of_cachegrind_s() {
    let (_, lab) = (need!(installed("valgrind")), Lab::with(&["guesses"]));
    lab.run("head -c 600000 coreglass > input");
    for command in ["./guesses", "bzip2 -c input"] {
        lab.run(&format!("valgrind -q --tool=cachegrind --cache-sim=no --branch-sim=yes --cachegrind-out-file=profile {command} > /dev/null"));
        // Its columns are instructions, and conditional and computed branches, each with its mispredictions.
        let theirs: f64 =
            lab.run("awk '/^summary:/ { print $4 + $6 }' profile").trim().parse().unwrap();
        for mode in ["", "--memory"] {
            let ours = lab
                .trace(&format!("{mode} {command} > /dev/null"))
                .report("--view branches")
                .sum(|_| true, "mispredictions");
            assert!(
                (ours / theirs - 1.0).abs() < 0.02,
                "{mode} {command}: {ours} against {theirs}"
            );
        }
    }
}
