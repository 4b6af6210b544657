//! `guest` beside the same QEMU with no plugin.

use coreglass_testkit::firmware::Board;

use crate::bench::{Bench, medians};

pub fn cost(bench: &Bench) {
    for board in [Board::CortexM3, Board::Riscv32] {
        let build = |rounds| {
            let flags = format!("-DSCENE=1 -DROUNDS={rounds}");
            board.build_tasks(&flags, &bench.scratch.path("app.elf")).unwrap();
        };
        let qemu = format!("{} -icount shift=5,sleep=off -kernel app.elf", board.qemu().unwrap());
        let row = |what: &str, ours, peer| Bench::row(&format!("{board:?}: {what}"), ours, peer);
        build(2_500_000);
        let [wall_s, bare_wall_s, cpu_s, bare_cpu_s] = medians(7, || {
            let (bare, ours) =
                (bench.time(&qemu), bench.time(&format!("./coreglass guest -q -- {qemu}")));
            [ours.wall_s, bare.wall_s, ours.cpu_s, bare.cpu_s]
        });
        row("wall seconds, beside bare QEMU", wall_s, Some(bare_wall_s));
        row("CPU seconds, with the recorder's", cpu_s, Some(bare_cpu_s));
        let instructions = bench.report("--view tasks")["totals"]["instructions"].as_f64().unwrap();
        row("millions of instructions", instructions / 1e6, None);
        row("MB recorded", bench.size("coreglass.rec") / 1e6, None);
        build(40_000);
        let usage = bench.time(&format!("./coreglass guest -q --stack -- {qemu}"));
        row(
            "wall seconds with --stack, on a short run",
            usage.wall_s,
            Some(bench.time(&qemu).wall_s),
        );
        bench.run("./coreglass export --to perfetto -o trace 2> /dev/null");
        let calls = bench.report("--view calls");
        let slices: f64 =
            calls["rows"].as_array().unwrap().iter().filter_map(|row| row["calls"].as_f64()).sum();
        row("bytes of Perfetto a call", bench.size("trace") / slices, None);
    }
}
