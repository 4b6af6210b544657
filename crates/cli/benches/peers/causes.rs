//! Locks beside a program's own clock, the heap beside heaptrack, and the cost of keeping stores.

use std::collections::BTreeMap;

use coreglass_testkit::{Scratch, checker};

use crate::bench::{Bench, medians};
use crate::sampling::{BARE_TIMER, slowdowns};
use crate::workloads::{TUNED_ON, prepare};

/// Real programs that allocate alike in every run.
const ALLOCATING: [(&str, &str); 3] = [
    ("sqlite3", "sqlite3 :memory: '.read work.sql'"),
    (
        "CPython",
        "/usr/bin/python3 -c 'import ast, inspect; text = inspect.getsource(inspect); kept = [ast.parse(text) for _ in range(40)]'",
    ),
    (
        "perl",
        "perl -e 'my %all = map { (\"word$_\", [1 .. $_ % 9]) } 1 .. 600000; our $kept = \\%all'",
    ),
];

pub fn locks(bench: &Bench) {
    for (compiler, ending) in
        [("cc -O2 -pthread", "c"), ("g++ -O2 -pthread", "cpp"), ("rustc --edition 2024 -O", "rs")]
    {
        bench.run(&format!(
            "{compiler} -g {} -o three",
            Scratch::source(&format!("locks/three.{ending}")).display()
        ));
        for (hold_us, rounds) in [(50_000, 80), (3000, 1300)] {
            let [error, holder] = medians(3, || {
                let truth =
                    bench.run(&format!("./coreglass record -q -- ./three {hold_us} {rounds}"));
                let report = bench.report("--view locks");
                let waited_ns = |waiter: &str, holder: &str| -> f64 {
                    let has = |row: &serde_json::Value, key: &str, part| {
                        row[key].as_str().unwrap().contains(part)
                    };
                    let rows = report["rows"]
                        .as_array()
                        .unwrap()
                        .iter()
                        .filter(|row| has(row, "waiter", waiter) && has(row, "holder", holder));
                    rows.map(|row| row["waited_ns"].as_f64().unwrap()).sum()
                };
                let each = [("append", "flush"), ("look_up", "evict"), ("route", "reload")]
                    .into_iter()
                    .map(|(waiter, holder)| {
                        // Threads print as they end.
                        let ns = truth
                            .lines()
                            .find_map(|line| line.strip_prefix(waiter))
                            .unwrap()
                            .trim();
                        [
                            (waited_ns(waiter, "") / ns.parse::<f64>().unwrap() - 1.0).abs(),
                            waited_ns(waiter, holder) / waited_ns(waiter, ""),
                        ]
                    });
                each.fold([0.0, 1.0], |[error, holder]: [f64; 2], own| {
                    [error.max(own[0]), holder.min(own[1])]
                })
            });
            Bench::row(
                &format!("three.{ending}, held for {hold_us} us: worst error of a wait"),
                error,
                None,
            );
            Bench::row("  least share of the right holder", holder, None);
        }
    }
    let source = "#include <pthread.h>\npthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;\n\
        void *work(void *_) { for (int i = 0; i < 16000; i++) { pthread_mutex_lock(&lock); for (volatile int n = 0; n < 60000; n++); \
        pthread_mutex_unlock(&lock); for (volatile int n = 0; n < 60000; n++); } return _; }\n\
        int main(void) { pthread_t all[4]; for (int i = 0; i < 4; i++) pthread_create(all + i, 0, work, 0); for (int i = 0; i < 4; i++) pthread_join(all[i], 0); }";
    std::fs::write(bench.scratch.path("contend.c"), source).unwrap();
    bench.run("cc -O2 -g -pthread contend.c -o contend");
    let [ours, floor] = slowdowns(bench, 11, ["./coreglass record -q --", BARE_TIMER], "./contend");
    Bench::row("four threads on one lock: time against unprofiled", ours, Some(floor));
}

/// Bytes by the innermost function of folded stacks, or by its module if it has no name.
fn by_site(folded: &str) -> BTreeMap<String, f64> {
    let mut sites = BTreeMap::new();
    for (stack, bytes) in folded.lines().filter_map(|line| line.rsplit_once(' ')) {
        let name =
            stack.trim_end_matches(';').rsplit(';').next().unwrap().split(" (").next().unwrap();
        let name = name.trim_start_matches("__GI_").trim_start_matches('_');
        let is_named = !name.contains("0x") && name != "??";
        *sites.entry(if is_named { name } else { "" }.to_owned()).or_default() +=
            bytes.parse::<f64>().unwrap();
    }
    sites
}

pub fn heap(bench: &Bench) {
    prepare(bench);
    let (heaptrack, steady) = (
        checker("bin/heaptrack").unwrap(),
        "env PYTHONMALLOC=malloc PYTHONHASHSEED=0 PERL_HASH_SEED=0",
    );
    let heaptrack = heaptrack.display();
    for (name, command) in ALLOCATING {
        let tools = [
            "",
            "./coreglass record -q --heap -o sampled --",
            "./coreglass record -q --heap --allocations all -o all --",
            &format!("{heaptrack} -o theirs"),
        ];
        let [alone, sampled, all, peer] = medians(3, || {
            tools.map(|tool| bench.time(&format!("{steady} {tool} {command} 2> /dev/null")).wall_s)
        });
        Bench::row(&format!("{name}: slowdown"), sampled / alone - 1.0, Some(peer / alone - 1.0));
        Bench::row("  with --allocations all", all / alone - 1.0, Some(peer / alone - 1.0));
        for (figure, cost) in [("peak", "peak"), ("live", "leaked")] {
            let theirs = by_site(&bench.run(&format!("{heaptrack}_print theirs.* --disable-builtin-suppressions --flamegraph-cost-type {cost} -F stacks > /dev/null; cat stacks")));
            let whole = theirs.values().sum::<f64>();
            for file in ["sampled", "all"] {
                let ours = by_site(&bench.run(&format!(
                    "./coreglass export {file} --to folded --heap={figure} 2> /dev/null"
                )));
                let large =
                    theirs.iter().filter(|&(_, &bytes)| bytes >= 0.05 * whole && bytes > 0.0);
                let errors =
                    large.map(|(site, bytes)| (ours.get(site).unwrap_or(&0.0) / bytes - 1.0).abs());
                Bench::row(
                    &format!("  {file}: {cost} MB"),
                    ours.values().sum::<f64>() / 1e6,
                    Some(whole / 1e6),
                );
                Bench::row(
                    "    worst error of a site with 5% of that",
                    errors.fold(0.0, f64::max),
                    None,
                );
            }
        }
    }
}

pub fn stores(bench: &Bench) {
    prepare(bench);
    let gdb = checker("bin/gdb").unwrap();
    for (name, command) in TUNED_ON {
        let debugged = |options: &str| {
            let script = format!(
                "set sysroot /\ntarget remote | ./coreglass serve {options} -- {command} 2> /dev/null\ncontinue\n"
            );
            std::fs::write(bench.scratch.path("commands"), script).unwrap();
            bench
                .time(&format!("{} -nx -batch -readnever -x commands 2> /dev/null", gdb.display()))
                .wall_s
        };
        let [alone, kept] = [bench.time(command).wall_s, debugged("--stores")];
        Bench::row(
            &format!("{name}: time under GDB and --stores, against native"),
            kept / alone,
            None,
        );
    }
}
