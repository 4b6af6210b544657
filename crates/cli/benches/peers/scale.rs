//! How reports, comparisons and exports grow with their input.

use coreglass_model::event::{Event, Sample, Stack};
use coreglass_model::recording::{Reader, Writer};
use coreglass_testkit::browser::Browser;
use coreglass_testkit::firmware::Board;
use coreglass_testkit::{checker, enclave};

use crate::bench::{Bench, medians};

/// Writes `count` samples that are made from those of a compiler at work. One in five gets a stack of its
/// own, spliced from two real ones, so that there is more to a long recording than to a short one.
fn stretch(bench: &Bench, name: &str, count: u32) {
    if !bench.scratch.path("seed").exists() {
        bench.run("echo '#include <regex>\nstd::regex pattern(\"a\");' > a.cc; ./coreglass record -q -o seed c++ -O2 -c a.cc");
    }
    let bytes = std::fs::read(bench.scratch.path("seed")).unwrap();
    let (mut reader, mut writer) =
        (Reader::new(&bytes[..]).unwrap(), Writer::new(Vec::new()).unwrap());
    let mut samples = Vec::new();
    while let Some(event) = reader.next_event().unwrap() {
        match event {
            Event::Sample(sample) => samples.push(sample),
            other => writer.write(&other).unwrap(),
        }
    }
    for index in 0..count {
        let pick = |salt: u64| {
            samples[((u64::from(index) + 1).wrapping_mul(salt) >> 32) as usize % samples.len()]
        };
        let (mut sample, other) = (pick(0x9e37_79b9_7f4a_7c15), pick(0xc2b2_ae3d_27d4_eb4f));
        if index % 5 == 0 {
            let first_id = (1 << 24) + index;
            let node = Stack {
                first_id,
                parent: sample.callers,
                modules: vec![other.module],
                addresses: vec![other.address],
            };
            writer.write(&node.into()).unwrap();
            sample.callers = first_id;
        }
        writer.write(&Sample { time_ns: u64::from(index) * 1_000_000, ..sample }.into()).unwrap();
    }
    std::fs::write(bench.scratch.path(name), writer.finish().unwrap()).unwrap();
}

pub fn page(bench: &Bench) {
    stretch(bench, "samples", 1_000_000);
    // This program has many more distinct stacks.
    let source = "#include <stdlib.h>\n#define F(a, b, c) int b(int); int c(int); int a(int n) { return n ? (rand() & 1 ? b : c)(n - 1) + 1 : rand(); }\n\
        F(f, g, h) F(g, h, f) F(h, f, g) int main(void) { for (int i = 0; i < 1 << 30; i++) f(24); }";
    std::fs::write(bench.scratch.path("maze.c"), source).unwrap();
    bench.run("cc -g maze.c -o maze; ./coreglass record -q -F 20000 -o maze.rec -- timeout 55 ./maze || true");
    bench.run("./coreglass trace -q -o trace.rec -- /usr/bin/python3 -c 'import ast, inspect; text = inspect.getsource(inspect); [ast.unparse(ast.parse(text)) for _ in range(42)]'");
    for (file, what) in [
        ("samples", "a million samples"),
        ("maze.rec", "nearly every stack distinct"),
        ("trace.rec", "CPython's trace"),
    ] {
        let written = bench.time(&format!("./coreglass report {file} -o page.html"));
        println!("{what}: {}", bench.run(&format!("./coreglass report {file} | sed -n 2p")).trim());
        Bench::row("  seconds to write the page", written.wall_s, None);
        Bench::row("  its MB", bench.size("page.html") / 1e6, None);
        let steps = [
            "time #from=100ms",
            "time #from=200ms&view=bottom-up",
            "time #from=300ms&view=functions",
            "time #from=400ms&view=top-down",
        ];
        let [open_ms, answer_ms] = medians(3, || {
            let seen = Browser::find().unwrap().visit(&bench.scratch.path("page.html"), &steps);
            let seen = serde_json::from_str::<serde_json::Value>(&seen).unwrap();
            let answers_ms = seen["seen"].as_array().unwrap().iter().map(|ms| ms.as_f64().unwrap());
            [seen["openMs"].as_f64().unwrap(), answers_ms.fold(0.0, f64::max)]
        });
        Bench::row("  seconds until Chromium has drawn it", open_ms / 1000.0, None);
        Bench::row("  ms for a new selection, in the slowest view", answer_ms, None);
    }
}

/// The peer is the same command on a tenth of the input.
pub fn growth(bench: &Bench) {
    let compare = |command: &str| {
        let [small, large] = [1, 10].map(|times| {
            bench.run("rm -rf out");
            bench.time(&format!(
                "./coreglass {} 2> /dev/null",
                command.replace('#', &times.to_string())
            ))
        });
        let name = command.split(" -- ").next().unwrap();
        Bench::row(&format!("{name}: CPU s"), large.cpu_s, Some(small.cpu_s));
        Bench::row("  peak MiB", large.peak_mib, Some(small.peak_mib));
    };
    for times in [1, 10] {
        stretch(bench, &format!("samples{times}"), times * 100_000);
        // Copies of one piece, so that gzip has ten times the work.
        bench.run(&format!(
            "for _ in $(seq {times}); do head -c 1000000 coreglass; done > input{times}"
        ));
        let flags = format!("-DSCENE=1 -DROUNDS={times}00000");
        Board::CortexM3.build_tasks(&flags, &bench.scratch.path(&format!("app{times}"))).unwrap();
    }
    compare("record -q --memory --working-set -o memory# -- gzip -9c input#");
    compare("trace -q -o trace# -- gzip -c input#");
    compare(&format!(
        "guest -q -o guest# -- {} -icount 5,sleep=off -kernel app#",
        Board::CortexM3.qemu().unwrap()
    ));
    enclave::build(&bench.scratch, &checker("sgx/include").unwrap());
    compare("record -q --enclave -o enclave# -- ./app 'C #00000*a(w1 x)'");
    let of_code = "functions, callers --function main, tree, tree --by callers, annotate --function main, mix";
    for (file, views) in [
        ("samples#", format!("{of_code}, processes, off-cpu")),
        ("trace#", format!("{of_code}, processes, calls, last-calls")),
        ("guest#", format!("{of_code}, calls, last-calls, tasks, interrupts")),
        ("memory#", "memory, sharing, working-set".into()),
        ("enclave#", "enclave, advice".into()),
    ] {
        views.split(", ").for_each(|view| compare(&format!("report --view {view} {file}")));
    }
    for format in ["sgx-perf", "dot", "plots", "edl --edl app.edl"] {
        compare(&format!("export --to {format} -o out enclave#"));
    }
    for format in ["perf", "lldb"] {
        compare(&format!("export --to {format} -o out trace#"));
    }
    for file in ["samples#", "trace#", "guest#"] {
        for command in ["report", "report -o out.html", &format!("diff {file}")] {
            compare(&format!("{command} {file}"));
        }
        for format in ["folded", "perfetto", "pprof", "parquet"] {
            compare(&format!("export --to {format} -o out {file}"));
        }
    }
}
