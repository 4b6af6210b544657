//! The estimated mix beside exact counts, and what `watch` costs.

use std::collections::BTreeMap;

use coreglass_testkit::Scratch;
use serde_json::Value;

use crate::bench::Bench;
use crate::workloads::{PROGRAMS, prepare};

const SAMPLES: f64 = 10_000.0;
/// The estimator's constants were never fitted to these.
const HELD_OUT: [(&str, &str); 4] = [
    ("bzip2", "bzip2 -c short"),
    ("perl", "perl words.pl input"),
    ("sqlite3", "sqlite3 :memory: '.read work.sql'"),
    ("cc1", "$(cc -print-prog-name=cc1) -quiet -O2 work.c -o /dev/null"),
];
const PERL: &str = r"while (<>) { $count{lc $_}++ for /[A-Za-z_]\w+/g } print scalar(keys %count)";
const SQL: &str = "
create table t as with recursive n(i) as (select 1 union all select i + 1 from n limit 600000)
    select i, i * 7919 % 100003 as k, printf('%x', i * 31) as s from n;
create index by_k on t(k);
select count(*), max(b.s) from t a join t b on a.i = b.k where a.s like '%a%' group by a.k % 10;";

type Shares = BTreeMap<String, f64>;

fn shares_of(report: &Value) -> Shares {
    let share = |row: &Value| Some((row["name"].as_str()?.into(), row["share"].as_f64()?));
    report["rows"].as_array().unwrap().iter().filter_map(share).collect()
}

/// In percent: how much would have to move for the shares to be the exact ones.
fn misassigned(exact: &Shares, estimate: &Shares) -> f64 {
    let common = |(name, share): (&String, &f64)| share.min(*estimate.get(name).unwrap_or(&0.0));
    100.0 * (1.0 - exact.iter().map(common).sum::<f64>())
}

/// Each script is run with the watcher attached from its start.
fn watched(watcher: &str, script: &str) -> String {
    format!(
        "rm -f gate; mkfifo gate; (read _ < gate; {script}) > /dev/null &
        {watcher} -p $! 2>&1 > watched | {{ read _; echo > gate; cat > /dev/null; }}"
    )
}

pub fn accuracy(bench: &Bench) {
    prepare(bench);
    let function = |row| {
        format!(
            "int f{row}(int *p, int n) {{ int s = {row}; for (int i = 0; i < n; i++) switch (p[i] % 5) {{ case 0: s += p[i] * {row}; break; case 1: s ^= i; default: p[i] = s / (i + {row} + 1); }} return s; }}\n"
        )
    };
    for (name, text) in [
        ("words.pl", PERL),
        ("work.sql", SQL),
        ("work.c", &String::from_iter((0..700).map(function))),
    ] {
        std::fs::write(bench.scratch.path(name), text).unwrap();
    }
    let errors = Vec::from_iter(PROGRAMS.into_iter().chain(HELD_OUT).map(|(name, command)| {
        let rate_hz = (SAMPLES / bench.time(command).cpu_s) as u64;
        let mix_by = |how: &str| {
            bench.run(&format!("./coreglass {how} -q {command} > /dev/null"));
            shares_of(&bench.report("--view mix --by mnemonic"))
        };
        let exact = mix_by("trace --counts");
        let recorded = mix_by(&format!("record --sampler timer -F {rate_hz}"));
        // The machine's speed drifts, so the period is corrected until the count is about right.
        let (mut period_ns, mut all) = (1e9 / rate_hz as f64, Value::Null);
        for _ in 0..4 {
            let watcher =
                format!("./coreglass watch --timer --json --by mnemonic -i 1000 -s {period_ns:.0}");
            let line =
                bench.run(&(watched(&watcher, &format!("exec {command}")) + "; cat watched"));
            all = serde_json::from_str::<Value>(&line).unwrap()["all"].take();
            let excess = all["samples"].as_f64().unwrap() / SAMPLES;
            if (0.9..1.1).contains(&excess) {
                break;
            }
            period_ns *= excess;
        }
        let errors = [serde_json::from_value(all["mix"].clone()).unwrap(), recorded]
            .map(|shares| misassigned(&exact, &shares));
        Bench::row(
            &format!("{name}: % misassigned by watch, of {} samples", all["samples"]),
            errors[0],
            None,
        );
        Bench::row(&format!("{name}: % misassigned by report"), errors[1], None);
        errors
    }));
    for (index, tool) in ["watch", "report"].into_iter().enumerate() {
        let mean = errors.iter().map(|error| error[index]).sum::<f64>() / errors.len() as f64;
        Bench::row(&format!("mean: % misassigned by {tool}"), mean, None);
    }
}

/// As a user who has no other processes, so that it watches all that it may see.
pub fn cost(bench: &Bench) {
    prepare(bench);
    let twice = |command| {
        format!(
            "for n in 1 2; do timeout 20 sh -c 'while :; do {command}; done' & done > /dev/null; sleep 20"
        )
    };
    let flood =
        "for n in $(seq 10000); do /bin/true; done; sleep 3; grep VmRSS /proc/$(cat pid)/status";
    for (name, script) in [
        ("idle", "sleep 10".into()),
        ("gzip on every core", twice("gzip -c input")),
        ("CPython on every core", twice("/usr/bin/python3 work.py")),
        ("30,000 short processes", format!("for round in 1 2 3; do {flood}; done")),
    ] {
        let watcher =
            "./stopwatch usage sh -c 'echo $$ > pid; exec ./coreglass watch' > /dev/null 2>&1";
        let script = format!("{watcher} & sleep 1; {script}; kill $(cat pid); wait; rm pid");
        let sizes = bench.run_unprivileged(Scratch::ordinary_user(), &format!("true; {script}"));
        let usage = bench.usage("usage");
        Bench::row(&format!("{name}: % of a core"), 100.0 * usage.cpu_s / usage.wall_s, None);
        Bench::row(&format!("{name}: peak MiB"), usage.peak_mib, None);
        for (round, kib) in
            sizes.split_whitespace().filter_map(|size| size.parse::<f64>().ok()).enumerate()
        {
            Bench::row(&format!("  MiB after {}0,000", round + 1), kib / 1024.0, None);
        }
    }
}
