//! `record --memory` beside an unprofiled run, and `trace --memory` beside Cachegrind.

use crate::bench::{Bench, medians};
use crate::sampling::{BARE_TIMER, slowdowns};
use crate::tracing::{PROGRAMS, prepare};

const RECORD: &str = "./coreglass record -q --sampler timer --memory";
const TRACE: &str = "env PYTHONHASHSEED=0 ./coreglass trace -q --memory --cache 32K:8,1M:16";
const CACHEGRIND: &str = "env PYTHONHASHSEED=0 valgrind -q --tool=cachegrind --cache-sim=yes --D1=32768,8,64 \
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
    for (name, command) in PROGRAMS.into_iter().chain([("std::map", "./tree 200000 3")]) {
        let [native_s, wall_s, cpu_s] = medians(3, || {
            let (native, traced) = (bench.time(command), bench.time(&format!("{TRACE} {command}")));
            [native.wall_s, traced.wall_s, traced.cpu_s]
        });
        let peer = bench.time(&format!("{CACHEGRIND} {command}"));
        let summary = bench.run("sed -n 's/^summary: //p' profile");
        let theirs: Vec<f64> =
            summary.split_whitespace().map(|figure| figure.parse().unwrap()).collect();
        let rows = bench.report("--view memory --by thread")["rows"].take();
        let ours = |key: &str| -> f64 {
            rows.as_array().unwrap().iter().map(|row| row[key].as_f64().unwrap()).sum()
        };
        // Its columns are instructions, reads and writes, each with its misses of both levels.
        for (what, ours, peer) in [
            ("wall time against native", wall_s / native_s, peer.wall_s / native_s),
            ("CPU seconds", cpu_s, peer.cpu_s),
            ("million accesses", ours("accesses") / 1e6, (theirs[3] + theirs[6]) / 1e6),
            ("thousand L1 misses", ours("l1_misses") / 1e3, (theirs[4] + theirs[7]) / 1e3),
            ("thousand L2 misses", ours("last_level_misses") / 1e3, (theirs[5] + theirs[8]) / 1e3),
        ] {
            Bench::row(&format!("{name}: {what}"), ours, Some(peer));
        }
    }
}
