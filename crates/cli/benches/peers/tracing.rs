//! `trace` beside a native run and Callgrind, and its decoder beside libipt's.

use coreglass_testkit::checker;

use crate::bench::{Bench, medians};
use crate::recording::{events, write_for_libipt};

const TRACE: &str = "./coreglass trace -q";
const CALLGRIND: &str = "valgrind -q --tool=callgrind --callgrind-out-file=profile";

const PYTHON: &str = "
import json
def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
data = [{'id': i, 'name': str(i) * 3, 'tags': list(range(i % 9))} for i in range(3000)]
for _ in range(100):
    fib(24); json.loads(json.dumps(data))
";

/// Each takes a second or two alone.
pub const PROGRAMS: [(&str, &str); 4] = [
    ("gzip", "gzip -c input"),
    ("xz", "xz -3 -T1 -c short"),
    ("CPython", "/usr/bin/python3 work.py"),
    ("sha256sum", "sha256sum long"),
];

pub fn prepare(bench: &Bench) {
    std::fs::write(bench.scratch.path("work.py"), PYTHON).unwrap();
    // Source code and machine code, as Debian ships them.
    bench.run(
        "tar -c --sort=name --exclude=__pycache__ /usr/lib/python3.11 /usr/bin/python3.11 /usr/include 2> /dev/null | head -c 40000000 > input
        head -c 8000000 input > short; for n in $(seq 15); do cat input; done > long",
    );
}

fn geometric_mean(values: impl Iterator<Item = f64>) -> f64 {
    let logarithms: Vec<_> = values.map(f64::ln).collect();
    (logarithms.iter().sum::<f64>() / logarithms.len() as f64).exp()
}

fn instructions(bench: &Bench) -> f64 {
    bench.report("--view mix")["totals"]["instructions"].as_f64().unwrap()
}

pub fn slowdown(bench: &Bench) {
    prepare(bench);
    let figures = PROGRAMS.map(|(name, command)| {
        let [native_s, native_cpu_s, counts, flow, cpu_s] = medians(5, || {
            let native = bench.time(command);
            let [counts, flow] =
                ["--counts", ""].map(|mode| bench.time(&format!("{TRACE} {mode} {command}")));
            [
                native.wall_s,
                native.cpu_s,
                counts.wall_s / native.wall_s,
                flow.wall_s / native.wall_s,
                flow.cpu_s,
            ]
        });
        let peer = bench.time(&format!("{CALLGRIND} {command}"));
        let peer_count: f64 = bench.run("sed -n 's/^summary: //p' profile").trim().parse().unwrap();
        let count = instructions(bench);
        let rows = [
            ("seconds alone", native_s, None),
            ("whole flow: wall time against native", flow, Some(peer.wall_s / native_s)),
            (
                "whole flow: CPU time against native",
                cpu_s / native_cpu_s,
                Some(peer.cpu_s / native_cpu_s),
            ),
            ("--counts: wall time against native", counts, None),
            ("thousand million instructions", count / 1e9, Some(peer_count / 1e9)),
            (
                "bytes on disk for 1,000 instructions",
                1e3 * bench.size("coreglass.rec") / count,
                None,
            ),
        ];
        rows.iter()
            .for_each(|&(what, ours, peer)| Bench::row(&format!("{name}: {what}"), ours, peer));
        rows
    });
    for row in 1..=3 {
        let (what, _, peer) = figures[0][row];
        let peer = peer.map(|_| geometric_mean(figures.iter().filter_map(|rows| rows[row].2)));
        Bench::row(
            &format!("geometric mean: {what}"),
            geometric_mean(figures.iter().map(|rows| rows[row].1)),
            peer,
        );
    }
}

/// Ours is all of `report`, from the file; libipt gets the packets unpacked, and only adds them up.
pub fn decoding(bench: &Bench) {
    prepare(bench);
    bench.scratch.build_with(checker("bin/cc-libipt").unwrap(), "libipt.c", &[]);
    for (name, command) in PROGRAMS {
        bench.run(&format!("{TRACE} {command} > /dev/null"));
        write_for_libipt(&events(&bench.scratch.path("coreglass.rec")), &bench.scratch.path(""));
        let theirs: f64 = bench
            .run("./stopwatch libipt.time ./libipt blocks packets code sections")
            .trim()
            .parse()
            .unwrap();
        assert_eq!(instructions(bench), theirs, "libipt counts otherwise");
        let peer = bench.usage("libipt.time");
        let [wall_s, cpu_s] = medians(3, || {
            let usage = bench.time("./coreglass report --view mix");
            [usage.wall_s, usage.cpu_s]
        });
        Bench::row(&format!("{name}: seconds to count"), wall_s, Some(peer.wall_s));
        Bench::row(&format!("{name}: CPU seconds to count"), cpu_s, Some(peer.cpu_s));
    }
}

/// Both read one perf.data, with a time for every call and return.
pub fn call_tree(bench: &Bench) {
    prepare(bench);
    bench.run("head -c 4000000 input > input.part; head -c 1000000 input > short; mv input.part input; sed -i 's/range(100)/range(2)/' work.py");
    for (name, command) in &PROGRAMS[..3] {
        bench.run(&format!(
            "{TRACE} --timed {command} > /dev/null; ./coreglass export --to perf -o out.data"
        ));
        assert!(
            bench.report("out.data --view calls")["rows"][0]["total_ns"].is_u64(),
            "it has no times"
        );
        let [wall_s, cpu_s, peer_wall_s, peer_cpu_s] = medians(3, || {
            let ours = bench.time("./coreglass report out.data --view calls");
            let peer = bench.time("./perf script -i out.data --itrace=cr");
            [ours.wall_s, ours.cpu_s, peer.wall_s, peer.cpu_s]
        });
        Bench::row(&format!("{name}: million instructions"), instructions(bench) / 1e6, None);
        Bench::row(&format!("{name}: seconds to a timed call tree"), wall_s, Some(peer_wall_s));
        Bench::row(&format!("{name}: CPU seconds"), cpu_s, Some(peer_cpu_s));
    }
}

pub fn costs(bench: &Bench) {
    prepare(bench);
    for (length, input) in [("one input", "input"), ("15 times as long", "long")] {
        let recorder = bench.time(&format!("{TRACE} gzip -c {input}")).peak_mib;
        Bench::row(&format!("gzip for {length}: recorder's peak MiB"), recorder, None);
        Bench::row(
            "  the same, to report",
            bench.time("./coreglass report --view functions").peak_mib,
            None,
        );
    }
    for (name, command) in [("true", "true"), ("CPython", "/usr/bin/python3 -c pass")] {
        let [ours, peer] = medians(5, || {
            [TRACE, CALLGRIND].map(|tool| bench.time(&format!("{tool} {command}")).wall_s)
        });
        Bench::row(&format!("seconds to start and end {name}"), ours, Some(peer));
    }
    bench.scratch.build("shapes", &[]);
    let extra_s = |mode: &str, command: &str| {
        medians(3, || {
            [bench.time(&format!("{TRACE} {mode} {command}")).wall_s
                - bench.time(&format!("{TRACE} ./shapes")).wall_s]
        })[0]
    };
    Bench::row(
        "microseconds for each signal that is handled",
        extra_s("", "./shapes signals 10000") * 1e2,
        None,
    );
    let timing_s =
        extra_s("--timed", "./shapes recursion 33") - extra_s("", "./shapes recursion 33");
    Bench::row(
        "nanoseconds that --timed adds to a call and its return",
        timing_s * 1e9 / 11_405_773.0,
        None,
    );
}
