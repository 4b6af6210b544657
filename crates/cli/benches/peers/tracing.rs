//! `trace` beside a native run, qemu-user, DynamoRIO and Callgrind, and its decoder beside libipt's.

use coreglass_testkit::{checker, installed};

use crate::bench::{Bench, medians};
use crate::recording::{events, write_for_libipt};
use crate::workloads::{HELD_OUT, OTHERS, PROGRAMS, TUNED_ON, prepare};

const TRACE: &str = "./coreglass trace -q";
const CALLGRIND: &str = "valgrind -q --tool=callgrind --callgrind-out-file=profile";

const QEMU: &str = "./qemu-x86_64";

fn geometric_mean(values: impl Iterator<Item = f64>) -> f64 {
    let logarithms: Vec<_> = values.map(f64::ln).collect();
    (logarithms.iter().sum::<f64>() / logarithms.len() as f64).exp()
}

fn instructions(bench: &Bench) -> f64 {
    bench.report("--view mix")["totals"]["instructions"].as_f64().unwrap()
}

/// The command with its program's whole path, which QEMU needs. `None` if that is not installed.
fn located(name: &str, command: &str) -> Option<String> {
    let (program, arguments) = command.split_once(' ').unwrap_or((command, ""));
    let found = if program.starts_with('/') { Ok(program.into()) } else { installed(program) };
    let path = found.inspect_err(|reason| println!("  {name}: skipped, as {reason}")).ok()?;
    Some(format!("{} {arguments}", path.display()))
}

/// The times of a command in each way of tracing, as multiples of its own, and its own in seconds.
fn ratios(bench: &Bench, rounds: usize, command: &str) -> [f64; 4] {
    medians(rounds, || {
        let native = bench.time(command);
        let [counts, flow] =
            ["--counts", ""].map(|mode| bench.time(&format!("{TRACE} {mode} {command}")));
        [
            flow.wall_s / native.wall_s,
            flow.cpu_s / native.cpu_s,
            counts.wall_s / native.wall_s,
            native.wall_s,
        ]
    })
}

pub fn slowdown(bench: &Bench) {
    prepare(bench);
    let dynamorio =
        installed("drrun").inspect_err(|reason| println!("  DynamoRIO: skipped, as {reason}"));
    let measure = |&(name, command): &(&str, &str)| {
        let command = located(name, command)?;
        let [flow, cpu, counts, native_s] = ratios(bench, 3, &command);
        let peer = |tool: &str| bench.time(&format!("{tool} {command}")).wall_s / native_s;
        let mut rows = vec![
            ("whole flow, wall time, beside qemu-user", flow, Some(peer(QEMU))),
            ("whole flow, CPU time, beside Callgrind", cpu, Some(peer(CALLGRIND))),
            (
                "--counts, wall time, beside DynamoRIO",
                counts,
                dynamorio.is_ok().then(|| peer("drrun --")),
            ),
        ];
        let (count, peer_count) = (
            instructions(bench),
            bench.run("sed -n 's/^summary: //p' profile").trim().parse::<f64>().unwrap(),
        );
        rows.extend([
            ("seconds alone", native_s, None),
            ("thousand million instructions", count / 1e9, Some(peer_count / 1e9)),
            (
                "bytes on disk for 1,000 instructions",
                1e3 * bench.size("coreglass.rec") / count,
                None,
            ),
        ]);
        rows.iter()
            .for_each(|&(what, ours, peer)| Bench::row(&format!("{name}: {what}"), ours, peer));
        Some(rows)
    };
    for (group, programs) in [("tuned on", &TUNED_ON[..]), ("held out", &HELD_OUT)] {
        let figures = Vec::from_iter(programs.iter().filter_map(measure));
        for (row, &(what, _, peer)) in figures.first().into_iter().flatten().enumerate().take(3) {
            let peer = peer.map(|_| geometric_mean(figures.iter().filter_map(|rows| rows[row].2)));
            Bench::row(
                &format!("mean of {} {group}: {what}", figures.len()),
                geometric_mean(figures.iter().map(|rows| rows[row].1)),
                peer,
            );
        }
    }
}

/// QEMU would run only the first process of a compile or a script.
pub fn others(bench: &Bench) {
    prepare(bench);
    bench.run("javac Work.java");
    for (name, command) in OTHERS {
        let Some(command) = located(name, command) else { continue };
        let first_s = bench
            .time(&format!("env XDG_CACHE_HOME=$(mktemp -d -p $PWD) {TRACE} {command}"))
            .wall_s;
        bench.run(&format!("{TRACE} {command} > /dev/null"));
        let [flow, cpu, _, native_s] = ratios(bench, 5, &command);
        let is_single = !["compile", "script"].contains(&name);
        let peer_s =
            is_single.then(|| medians(3, || [bench.time(&format!("{QEMU} {command}")).wall_s])[0]);
        Bench::row(
            &format!("{name}: ms, beside qemu-user"),
            1e3 * flow * native_s,
            peer_s.map(|seconds| 1e3 * seconds),
        );
        Bench::row(&format!("{name}: ms with an empty cache"), 1e3 * first_s, None);
        Bench::row(&format!("{name}: wall time against native"), flow, None);
        Bench::row(&format!("{name}: CPU time against native"), cpu, None);
    }
}

/// Redis with two I/O threads, under its own benchmark. The peer is the same server with nobody attached.
pub fn server(bench: &Bench) {
    if located("Redis", "redis-server").is_none() {
        return;
    }
    let run = |meanwhile: &str| {
        let output = bench.run(&format!(
            "redis-server --port 0 --unixsocket socket --save '' --io-threads 2 > /dev/null & server=$!
            until redis-cli -s socket ping > /dev/null 2>&1; do sleep 0.1; done
            (sleep 0.3; {meanwhile}) & redis-benchmark -s socket -c 2 -t set -n 200000 --csv | tail -1 | tr -d '\"'
            kill $server; wait"
        ));
        let fields = Vec::from_iter(
            output.trim().split(',').skip(1).map(|field| field.parse::<f64>().unwrap()),
        );
        [fields[0], fields[6]]
    };
    let [rate, longest_ms, own_rate, own_longest_ms] = medians(5, || {
        let ([rate, longest_ms], [own_rate, own_longest_ms]) =
            (run(&format!("{TRACE} -p $server")), run(":"));
        [rate, longest_ms, own_rate, own_longest_ms]
    });
    Bench::row("thousand requests a second", rate / 1e3, Some(own_rate / 1e3));
    Bench::row("ms of the longest request, with the attaching", longest_ms, Some(own_longest_ms));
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
    for (length, input) in [("one input", "input"), ("10 times as long", "long")] {
        let recorder = bench.time(&format!("{TRACE} gzip -c {input}")).peak_mib;
        Bench::row(&format!("gzip for {length}: recorder's peak MiB"), recorder, None);
        Bench::row(
            "  the same, to report",
            bench.time("./coreglass report --view functions").peak_mib,
            None,
        );
    }
    bench.scratch.build("shapes", &[]);
    let extra_s = |mode: &str, command: &str| {
        medians(3, || {
            [bench.time(&format!("{TRACE} {mode} {command}")).wall_s
                - bench.time(&format!("{TRACE} ./shapes")).wall_s]
        })[0]
    };
    bench.scratch.build("relay", &[]);
    let signals = "./shapes signals 10000";
    let [relayed_s] = medians(3, || {
        [bench.time(&format!("./relay {signals}")).wall_s - bench.time(signals).wall_s]
    });
    Bench::row(
        "microseconds for a handled signal, beside one bare ptrace stop",
        extra_s("", signals) * 1e2,
        Some(relayed_s * 1e2),
    );
    let timing_s =
        extra_s("--timed", "./shapes recursion 33") - extra_s("", "./shapes recursion 33");
    Bench::row(
        "nanoseconds that --timed adds to a call and its return",
        timing_s * 1e9 / 11_405_773.0,
        None,
    );
}
