//! `record --memory` beside an unprofiled run, and `trace --memory` beside Cachegrind.

use crate::bench::Bench;
use crate::sampling::{BARE_TIMER, slowdowns};
use crate::workloads::{PROGRAMS, prepare};

const RECORD: &str = "./coreglass record -q --sampler timer --memory";
const TRACE: &str =
    "env PYTHONHASHSEED=0 ./coreglass trace -q --memory --cache 32K:8,1M:16,i1=32K:8";
const CACHEGRIND: &str = "env PYTHONHASHSEED=0 valgrind -q --tool=cachegrind --cache-sim=yes --branch-sim=yes --I1=32768,8,64 --D1=32768,8,64 \
    --LL=1048576,16,64 --cachegrind-out-file=profile 2> /dev/null";

/// The peer is the bare timer, which no sampler at this rate can beat.
pub fn slowdown(bench: &Bench) {
    prepare(bench);
    bench.scratch.build_with("c++", "memory/tree.cpp", &[]);
    let maps =
        [("std::map of 200,000", "./tree 200000 6"), ("std::map of 1,000", "./tree 1000 15000")];
    for (name, command) in PROGRAMS.into_iter().chain(maps) {
        let [ours, floor] = slowdowns(bench, 9, [RECORD, BARE_TIMER], command);
        Bench::row(&format!("{name}: time against unprofiled"), ours, Some(floor));
    }
}

pub fn simulation(bench: &Bench) {
    prepare(bench);
    bench.scratch.build_with("c++", "memory/tree.cpp", &[]);
    bench.run("truncate -s 8M input; truncate -s 3M short; truncate -s 100M long; sed -i 's/range(100)/range(25)/' work.py");
    for (name, command) in PROGRAMS.into_iter().chain([("std::map", "./tree 200000 2")]) {
        let [native, traced, peer] =
            ["", TRACE, CACHEGRIND].map(|tool| bench.time(&format!("{tool} {command}")));
        let branches = bench.report("--view branches")["rows"].take();
        let wrong: f64 = branches
            .as_array()
            .unwrap()
            .iter()
            .map(|row| row["mispredictions"].as_f64().unwrap())
            .sum();
        let summary = bench.run("sed -n 's/^summary: //p' profile");
        let theirs: Vec<f64> =
            summary.split_whitespace().map(|figure| figure.parse().unwrap()).collect();
        let rows = bench.report("--view memory --by thread")["rows"].take();
        let ours = |key: &str| -> f64 {
            rows.as_array().unwrap().iter().map(|row| row[key].as_f64().unwrap()).sum()
        };
        // Its columns are instructions, reads and writes, each with its misses of both levels, and then
        // conditional and computed branches, each with its mispredictions.
        for (what, ours, peer) in [
            (
                "wall time against native",
                traced.wall_s / native.wall_s,
                peer.wall_s / native.wall_s,
            ),
            ("CPU seconds", traced.cpu_s, peer.cpu_s),
            ("million accesses", ours("accesses") / 1e6, (theirs[3] + theirs[6]) / 1e6),
            ("thousand L1 misses", ours("l1_misses") / 1e3, (theirs[4] + theirs[7]) / 1e3),
            ("thousand L2 misses", ours("last_level_misses") / 1e3, (theirs[5] + theirs[8]) / 1e3),
            ("thousand I1 misses", ours("instruction_misses") / 1e3, theirs[1] / 1e3),
            ("thousand mispredictions", wrong / 1e3, (theirs[10] + theirs[12]) / 1e3),
        ] {
            Bench::row(&format!("{name}: {what}"), ours, Some(peer));
        }
    }
}
