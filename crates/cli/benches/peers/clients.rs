//! What Callgrind's clients and compilers gain from a trace.

use coreglass_testkit::{Scratch, checker};

use crate::bench::{Bench, medians};
use crate::workloads::prepare;

/// The peer is Valgrind.
pub fn gungraun(bench: &Bench) {
    let runner = checker("gungraun/bin/gungraun-runner").unwrap();
    let home = std::env::var("HOME").unwrap();
    let cargo = format!(
        "HOME={home} GUNGRAUN_RUNNER={} {} bench -q --locked",
        runner.display(),
        env!("CARGO")
    );
    bench.run(&format!(
        "cp -r {}/. .; {cargo} --no-run; mkdir link; ln -s ../coreglass link/valgrind",
        Scratch::source("suite").display()
    ));
    for simulated in ["yes", "no"] {
        let [ours, theirs] = medians(3, || {
            ["$PWD/link:$PATH", "$PATH"].map(|path| {
                let log = bench.run(&format!(
                    "PATH={path} {cargo} -- '*plain*' --callgrind-args=--cache-sim={simulated}"
                ));
                log.trim_end().trim_end_matches('s').rsplit(' ').next().unwrap().parse().unwrap()
            })
        });
        Bench::row(
            &format!("seconds for the suite, with --cache-sim={simulated}"),
            ours,
            Some(theirs),
        );
    }
}

const RUNS_SQL: &str = r#"
#include <stdio.h>
#include "sqlite3.h"
int main(void) {
    static char text[1 << 16];
    sqlite3 *database;
    fread(text, 1, sizeof text - 1, fopen("work.sql", "r"));
    return sqlite3_open(":memory:", &database) || sqlite3_exec(database, text, 0, 0, 0);
}"#;

/// Each peer is the same optimiser with a profile from its own instrumented build.
pub fn optimisers(bench: &Bench) {
    prepare(bench);
    std::fs::write(bench.scratch.path("main.c"), RUNS_SQL).unwrap();
    let clang = "clang-19 -O2 -w -Wl,-q -DSQLITE_OMIT_LOAD_EXTENSION main.c sqlite3.c";
    let (lines, probes) = ("-g -fdebug-info-for-profiling", "-g -fpseudo-probe-for-profiling");
    let sampled = "-fprofile-sample-accurate -fsample-profile-use-profi -fprofile-sample-use";
    let bolt = "/usr/lib/llvm-19/bin/llvm-bolt plain";
    let layout = "-reorder-blocks=ext-tsp -reorder-functions=cdsort -split-functions -split-all-cold -dyno-stats";
    let home =
        std::env::var("CARGO_HOME").unwrap_or_else(|_| std::env::var("HOME").unwrap() + "/.cargo");
    bench.run(&format!(
        "set -e; for folder in {home}/registry/src/*/libsqlite3-sys-*; do cp $folder/sqlite3/sqlite3.[ch] .; done
        profile() {{ ./coreglass trace -q -o $1.rec ./$1; ./coreglass export $1.rec --to llvm-profile -o $1.prof; }}
        ({clang} -fprofile-generate -o counting; LLVM_PROFILE_FILE=own.raw ./counting
         llvm-profdata-19 merge own.raw -o own.data; {clang} -fprofile-use=own.data -o clang-own) &
        ({clang} {lines} -o plain; profile plain; {clang} {lines} {sampled}=plain.prof -o by-lines) &
        {clang} {probes} -o probed; profile probed; {clang} {probes} {sampled}=probed.prof -o by-probes; wait
        ./coreglass export plain.rec --to bolt -o sqlite.bolt
        {bolt} -instrument -instrumentation-file=$PWD/own.fdata -o counting; ./counting"
    ));
    let [fewer_own, fewer] =
        ["-data own.fdata -o bolt-own", "--pa -p sqlite.bolt -o bolt"].map(|arguments| {
            let change = bench.run(&format!(
                "{bolt} {layout} {arguments} | sed -n 's/.*: taken branches (\\(.*\\)%)/\\1/p'"
            ));
            -change.trim().parse::<f64>().unwrap()
        });
    // The least of many, as the differences are smaller than a shared machine's noise.
    let programs = ["plain", "clang-own", "by-probes", "by-lines", "bolt-own", "bolt"];
    let rounds =
        (0..31).map(|_| programs.map(|program| bench.time(&format!("./{program}")).wall_s));
    let least = rounds.fold([f64::MAX; 6], |least, round| {
        std::array::from_fn(|index| least[index].min(round[index]))
    });
    let [_, clang_own, by_probes, by_lines, bolt_own, bolt] =
        least.map(|seconds| 100.0 * (least[0] / seconds - 1.0));
    Bench::row("SQLite: percent faster by Clang, with pseudo probes", by_probes, Some(clang_own));
    Bench::row("the same, with source lines", by_lines, Some(clang_own));
    Bench::row("SQLite: percent faster by BOLT", bolt, Some(bolt_own));
    Bench::row("percent fewer taken branches, by BOLT's count", fewer, Some(fewer_own));
}
