//! `record` and `report`, beside `perf record --call-graph dwarf` and `perf report`.

use coreglass_testkit::Scratch;

use crate::bench::{Bench, medians, total_share};

const RECORD: &str = "./coreglass record -q --sampler timer";
const PERF_RECORD: &str = "./perf record -q -e cpu-clock -F 997 --call-graph dwarf";
/// What the kernel's interrupts cost, which no sampler at this rate can go below.
pub const BARE_TIMER: &str = "./perf record -q -e cpu-clock -F 997";
const PERF_REPORT: &str = "./perf report --stdio";

/// Recursion, JSON and regular expressions, for ten seconds of CPU time.
const PYTHON: &str = "
import json, re, time
def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
data = [{'id': i, 'name': str(i) * 3, 'tags': list(range(i % 9))} for i in range(3000)]
while time.process_time() < 10.1:
    fib(22); text = json.dumps(data); json.loads(text); sorted(re.findall(r'\\d+', text))
";

fn cpus() -> usize {
    std::thread::available_parallelism().unwrap().get()
}

/// The target's own wall time under a profiler, against its time alone in the same round.
pub fn slowdowns<const N: usize>(
    bench: &Bench,
    rounds: usize,
    profilers: [&str; N],
    target: &str,
) -> [f64; N] {
    let wall_s = |profiler: &str| {
        bench.run(&format!("{profiler} ./stopwatch inner {target} > /dev/null"));
        bench.usage("inner").wall_s
    };
    medians(rounds, || {
        let alone = wall_s("");
        profilers.map(|profiler| wall_s(profiler) / alone)
    })
}

fn slowdown_rows(bench: &Bench, what: &str, target: &str) {
    let [ours, peer, floor] = slowdowns(bench, 15, [RECORD, PERF_RECORD, BARE_TIMER], target);
    Bench::row(&format!("{what}: time against unprofiled"), ours, Some(peer));
    Bench::row("  the same, beside the bare timer with no stacks", ours, Some(floor));
}

pub fn slowdown(bench: &Bench) {
    slowdown_rows(bench, "one busy thread", "./threads work 1 6000");
    slowdown_rows(bench, "every core busy", &format!("./threads work {} 6000", cpus()));
}

pub fn slowdown_of_xz(bench: &Bench) {
    bench.run("head -c 3000000 coreglass > input");
    let target = format!("sh -c 'for n in $(seq {}); do xz -c input input & done; wait'", cpus());
    slowdown_rows(bench, "xz on every core", &target);
}

/// 200 busy threads whose shares are known, with little locked memory.
pub fn crowd(bench: &Bench) {
    bench.scratch.build("crowd", &[]);
    let measure = |profiler: &str| {
        bench.run("rm -f crowd.out");
        bench.run_unprivileged(
            Scratch::ordinary_user(),
            &format!("{profiler} -o crowd.out ./crowd 200"),
        );
        let report = bench.report("crowd.out --view functions");
        let [cut, all] =
            ["cut_stacks", "samples"].map(|key| report["totals"][key].as_f64().unwrap());
        let error = |(name, truth): (&str, f64)| {
            (total_share(&report, |found| found == name) - truth).abs()
        };
        let errors = [("parse", 0.6), ("greet", 0.2), ("alone", 0.2)].map(error);
        [100.0 * (1.0 - cut / all), 100.0 * errors.into_iter().fold(0.0, f64::max)]
    };
    let perf =
        PERF_RECORD.replace("clock", "clock:u --user-callchains").replace("dwarf", "dwarf,32768");
    let [ours, peer] = [RECORD, &perf].map(|profiler| medians(5, || measure(profiler)));
    Bench::row("% of stacks that are whole", ours[0], Some(peer[0]));
    Bench::row("the worst share's error, in points", ours[1], Some(peer[1]));
}

pub fn cost(bench: &Bench) {
    std::fs::write(bench.scratch.path("work.py"), PYTHON).unwrap();
    let xz = "sh -c 'while cat coreglass; do :; done | timeout 10.2 xz -0e; true'";
    for (what, target) in [("xz", xz), ("CPython", "python3 work.py")] {
        let measure = |record: &str, report: &str, file: &str| {
            let recording = bench.time(&format!("{record} ./stopwatch inner {target}"));
            let recorder_s = recording.cpu_s - bench.usage("inner").cpu_s;
            let [wall_s, cpu_s] = medians(3, || {
                let usage = bench.time(report);
                [usage.wall_s, usage.cpu_s]
            });
            let samples = bench.report(file)["totals"]["samples"].as_f64().unwrap();
            [samples, bench.size(file) / samples, wall_s, recorder_s + cpu_s]
        };
        let ours = measure(RECORD, "./coreglass report --view functions", "coreglass.rec");
        let peer = measure(PERF_RECORD, PERF_REPORT, "perf.data");
        let names =
            ["samples", "bytes a sample", "seconds to report", "CPU seconds to record and report"];
        for (index, name) in names.into_iter().enumerate() {
            Bench::row(&format!("{what}: {name}"), ours[index], Some(peer[index]));
        }
    }
}

pub fn memory(bench: &Bench) {
    let peak_mib = |profiler: &str, ms: u32| {
        bench.time(&format!("{profiler} ./threads busy {} {ms}", cpus())).peak_mib
    };
    let [short, long] = [4_000, 40_000].map(|ms| (peak_mib(RECORD, ms), peak_mib(PERF_RECORD, ms)));
    Bench::row("recorder's peak MiB, 4 s", short.0, Some(short.1));
    Bench::row("recorder's peak MiB, 40 s", long.0, Some(long.1));
}

/// The peer is the sampled instruction counted as it stands, as perf and Process Watch count it.
pub fn mix(bench: &Bench) {
    let divide = if cfg!(target_arch = "aarch64") { "fdiv" } else { "vdivpd" };
    bench.run(&format!(
        "{RECORD} ./loops divide 3000 && {BARE_TIMER} -o perf.data ./loops divide 3000"
    ));
    let report = bench.report("--view mix --by mnemonic");
    let row = report["rows"].as_array().unwrap().iter().find(|row| row["name"] == divide).unwrap();
    // perf gives each sample's place as an offset into the function.
    let disassembly = bench.run("objdump --no-show-raw-insn --disassemble=divide_loop loops");
    let address_of = |part: &str| {
        let line = disassembly.lines().find(|line| line.contains(part)).unwrap();
        u64::from_str_radix(line.trim().split([':', ' ']).next().unwrap(), 16).unwrap()
    };
    let place = format!("divide_loop+{:#x}", address_of(divide) - address_of("<divide_loop>:"));
    let places = bench.run("./perf script -i perf.data -G -F ip,sym,symoff");
    let hits = places.lines().filter(|line| line.ends_with(&place)).count();
    let peer = Some(100.0 * hits as f64 / places.lines().count() as f64);
    Bench::row(
        "one divide in ten instructions: its % of the time",
        100.0 * row["time_share"].as_f64().unwrap(),
        peer,
    );
    Bench::row("its % of the instructions", 100.0 * row["share"].as_f64().unwrap(), peer);
}

pub fn ptrace(bench: &Bench) {
    let profiler = "./coreglass record -q --sampler ptrace";
    let [busy] = slowdowns(bench, 7, [profiler], "./threads work 1 6000");
    Bench::row("one busy thread: time against unprofiled", busy, None);
    let [burst] = slowdowns(bench, 3, [profiler], "sh -c 'find /usr -name none; true' 2>&1");
    Bench::row("find, which is mostly system calls: time against unprofiled", burst, None);
}
