//! Python beside `py-spy --native`, and how much of Java, Node and Go is named.

use coreglass_testkit::{Scratch, checker};

use crate::bench::{Bench, medians, total_share};

const RECORD: &str = "./coreglass record -q --sampler timer";

fn copy(bench: &Bench, sources: &[&str]) {
    for source in sources {
        bench.run(&format!("cp {} .", Scratch::source(source).display()));
    }
}

pub fn python(bench: &Bench) {
    let [python, spy] =
        ["runtimes/numpy/bin/python3", "py-spy/py-spy"].map(|name| checker(name).unwrap());
    let spy = format!("{} record --native --rate 211 --format raw -o spy.txt --", spy.display());
    copy(bench, &["runtimes/shares.py", "runtimes/gaps.py", "runtimes/turns.c"]);
    bench.run("cc -O2 -shared -fPIC turns.c -o libturns.so");
    // Unlike the wall time of the others, this does not drift with the machine's speed.
    let [ours, peer] = medians(9, || {
        let lost = |profiler: &str| {
            let output = bench.run(&format!("{profiler} {} gaps.py; true", python.display()));
            output.lines().find_map(|line| line.parse::<f64>().ok()).unwrap()
        };
        let alone = lost("");
        [RECORD, &spy].map(|profiler| 100.0 * (lost(profiler) - alone))
    });
    Bench::row("% of the time that a busy thread is kept from running", ours, Some(peer));
    for way in ["pure", "arrays", "threads", "tasks", "alternating"] {
        // The CPU time of `first` and of `second`, and the wall time. py-spy can fail once its target has ended.
        let run = |profiler: &str, rounds: u32| {
            let output = bench
                .run(&format!("{profiler} {} shares.py {way} {rounds}; true", python.display()));
            let line =
                output.lines().find(|line| line.starts_with(|first: char| first.is_ascii_digit()));
            Vec::from_iter(line.unwrap().split(' ').map(|word| word.parse::<f64>().unwrap()))
        };
        let [ours, peer] = medians(9, || {
            let alone = run("", 200)[2];
            [RECORD, &spy].map(|profiler| run(profiler, 200)[2] / alone)
        });
        Bench::row(&format!("{way}: time against unprofiled"), ours, Some(peer));
        let spent = run(RECORD, 600);
        let report = bench.report("--view functions");
        let [first, second] = ["first", "second"]
            .map(|wanted| total_share(&report, |name| name.rsplit('.').next() == Some(wanted)));
        let error = first / (first + second) - spent[0] / (spent[0] + spent[1]);
        Bench::row("  the error of a share, in points", 100.0 * error.abs(), None);
    }
}

pub fn named(bench: &Bench) {
    copy(bench, &["runtimes/Shop.java", "runtimes/shop.js", "workers.go"]);
    bench.run(&format!(
        "javac Shop.java; {} build -ldflags='-s -w' workers.go",
        checker("bin/newest-go").unwrap().display()
    ));
    for command in ["java Shop 3000", "node shop.js 3000", "./workers"] {
        bench.run(&format!("{RECORD} {command}"));
        let totals = &bench.report("--view functions")["totals"];
        let [cut, unnamed, all] =
            ["cut_stacks", "unnamed_samples", "samples"].map(|key| totals[key].as_f64().unwrap());
        Bench::row(
            &format!("{command}: % that are named and whole, at least"),
            100.0 * (1.0 - (cut + unnamed) / all),
            None,
        );
    }
}
