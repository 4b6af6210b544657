//! Who allocates memory, and who keeps it.

use coreglass_testkit::{checker, need};

use crate::support::{Lab, Report};

const MIB: f64 = (1 << 20) as f64;

fn lab() -> Lab {
    let lab = Lab::with(&[]);
    let source = coreglass_testkit::Scratch::source("memory/keeper.c");
    lab.run(&format!("cc -O2 -g -Wall -Wextra -Werror -pthread {} -o keeper", source.display()));
    lab
}

/// A function's allocations, their bytes, and its bytes at the peak and at the end.
fn figures(report: &Report, function: &str) -> [f64; 4] {
    let is_it = |name: &str| name.starts_with(&format!("{function} ("));
    ["allocations", "allocated_bytes", "peak_bytes", "live_bytes"]
        .map(|column| report.sum(is_it, column))
}

#[test]
fn every_block_is_counted_up_to_an_abort() {
    let lab = lab();
    let command = "./coreglass record -q --heap --allocations all -- ./keeper 2000 abort";
    assert_eq!(lab.outcome(command).0, Some(128 + 6));
    let report = lab.report("--view heap");
    for (function, expected) in [
        ("leak", [2000.0, 2e6, 1001e3, 2e6]),
        ("churn", [2e5, 2e7, 0.0, 0.0]),
        ("spike", [1.0, 8.0 * MIB, 8.0 * MIB, 0.0]),
        ("resize", [17.0, 131071.0, 65536.0, 65536.0]),
        ("map", [1.0, 3.0 * MIB, 2.0 * MIB, 2.0 * MIB]),
        ("hand_over", [1.0, 5000.0, 0.0, 0.0]),
    ] {
        assert_eq!(figures(&report, function), expected, "{function}");
    }
    let live = lab.folded("--heap=live");
    assert_eq!(live.having(&[&format!(";in_thread;{}deep", "deep;".repeat(40))]), 777, "{live:#?}");
    assert_eq!(live.having(&["[cut"]) + live.having(&["coreglass"]), 0, "{live:#?}");
    let sizes = lab.report("--view heap --by time");
    let highest = sizes.rows().iter().map(|row| row["bytes"].as_f64().unwrap()).fold(0.0, f64::max);
    assert_eq!(highest, report.sum(|_| true, "peak_bytes"));
    assert_eq!(lab.report("--view heap --function spike").names().len(), 1);
}

#[test]
fn sampled_figures_are_near_and_growth_and_churn_are_found() {
    let lab = lab();
    let report = lab.record("--heap -- ./keeper 200000").report("--view heap");
    let ([.., leaked], [blocks, ..]) = (figures(&report, "leak"), figures(&report, "churn"));
    let error = report.sum(|name| name.starts_with("leak"), "live_error_bytes");
    assert!(error > 0.0 && (leaked - 2e8).abs() < 3.0 * error, "{leaked} within {error}");
    assert!(
        (blocks / 2e7 - 1.0).abs() < 0.1 && figures(&report, "spike")[1] == 8.0 * MIB,
        "{blocks}"
    );
    let summary = lab.report("");
    assert!(summary.claim("heap-churn").starts_with("churn ("));
    let source = "#include <stdlib.h>
        #include <unistd.h>
        int main(void) { for (int i = 0; i < 1000; i++) malloc(5000), usleep(1500); }";
    lab.compile("slow", "-w", source);
    let summary = lab.record("--heap -- ./slow").report("");
    assert!(summary.finding("heap-growth").is_some() && summary.finding("heap-churn").is_none());
}

#[test]
fn mappings_count_while_they_can_be_used_and_idle_threads_get_no_arena() {
    let source = "#define _GNU_SOURCE
        #include <malloc.h>
        #include <pthread.h>
        #include <sys/mman.h>
        #include <sys/resource.h>
        #include <unistd.h>
        enum { MIB = 1 << 20 };
        char *reserve(int protection) { return mmap(0, 8 * MIB, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); }
        void commit(char *start) { mprotect(start, 5 * MIB, PROT_WRITE), mprotect(start, MIB, PROT_NONE); }
        void *paged(void) { return pvalloc(3 * MIB); }
        void *rest(void *_) { return pause(), _; }
        int main(void) {
            pthread_t thread;
            commit(reserve(PROT_NONE)), munmap(reserve(PROT_WRITE), 1ul << 62), paged();
            for (int count = 0; count < 12; count++) pthread_create(&thread, 0, rest, 0);
            usleep(100000), setrlimit(RLIMIT_AS, &(struct rlimit){600 * MIB, 600 * MIB});
            return !malloc(300 * MIB);
        }";
    let lab = Lab::with(&[]);
    lab.compile("mapper", "-w -pthread", source);
    let report = lab.record("--heap --allocations all -- ./mapper").report("--view heap");
    assert_eq!(
        ["commit", "reserve", "paged"].map(|function| figures(&report, function)[3] / MIB),
        [4.0, 8.0, 3.0]
    );
}

#[test]
fn peaks_and_leaks_equal_heaptracks() {
    let (heaptrack, lab) = (need!(checker("bin/heaptrack")), Lab::with(&[]));
    let source = r#"#include <stdlib.h>
        static void *blocks[5000];
        void small(int at) { blocks[at] = realloc(blocks[at], 1 + rand() % 300); }
        void large(int at) { free(blocks[at]); blocks[at] = calloc(1, rand() % 40000); }
        int main(void) { for (int i = 0; i < 100000; i++) (rand() % 9 ? small : large)(rand() % 5000); }"#;
    lab.compile("mixed", "", source);
    let ours = lab.record("--heap --allocations all -- ./mixed").report("--view heap");
    lab.run(&format!("{} -o theirs ./mixed 2>&1", heaptrack.display()));
    for (cost, index) in [("allocations", 0), ("peak", 2), ("leaked", 3)] {
        let print = format!(
            "{}_print theirs.* --flamegraph-cost-type {cost} -F stacks",
            heaptrack.display()
        );
        let theirs =
            crate::support::Folded::parse(&lab.run(&format!("{print} > /dev/null; cat stacks")));
        for function in ["small", "large"] {
            assert_eq!(
                figures(&ours, function)[index],
                theirs.having(&[function]) as f64,
                "{cost} of {function}"
            );
        }
    }
}

#[test]
fn pprof_reads_the_heaps_types_and_diff_compares_them() {
    let (go, lab) = (need!(checker("bin/go")), lab());
    lab.record("--heap --allocations all -o old.rec -- ./keeper 100");
    lab.record("--heap --allocations all -- ./keeper 300")
        .run("./coreglass export --to pprof --heap=live -o heap.pb.gz");
    let top = |options: &str| {
        lab.run(&format!(
            "{} tool pprof -top -unit=B -nodefraction=0 {options} heap.pb.gz",
            go.display()
        ))
    };
    for (options, kind, amount, function) in [
        ("", "inuse_space", "300000B", "leak"),
        ("-alloc_objects", "alloc_objects", "30000", "churn"),
    ] {
        let text = top(options);
        let has_row =
            text.lines().any(|line| line.trim().starts_with(amount) && line.ends_with(function));
        assert!(text.contains(kind) && has_row, "{text}");
    }
    let changes = lab.run("./coreglass diff old.rec coreglass.rec --view heap");
    assert!(
        changes.lines().any(|line| line.contains("leak (keeper.c") && line.contains("+195 KiB")),
        "{changes}"
    );
}

#[test]
fn the_working_set_names_regions_after_their_objects() {
    let source = "#include <stdlib.h>
        #include <string.h>
        #include <unistd.h>
        char table[8 << 20];
        char *make_index(void) { return malloc(16 << 20); }
        int main(void) { char *index = make_index(); for (int i = 0; i < 30; i++) memset(index, i, 16 << 20), memset(table, i, sizeof table), usleep(20000); }";
    let lab = Lab::with(&[]);
    lab.compile("toucher", "", source);
    let report = lab.record("--working-set -- ./toucher").report("--view working-set");
    assert_eq!(report.names()[..2], ["heap: make_index (toucher.c:5)", "table"]);
    assert_eq!(report.rows()[1]["mapping"], "toucher");
}

#[test]
fn a_recording_with_no_heap_says_why() {
    let lab = Lab::with(&[]);
    lab.compile("alone", "-static", "int main(void) { return 0; }");
    let (status, complaint) =
        lab.record("--heap -- ./alone").outcome("./coreglass report --view heap");
    assert!(status == Some(1) && complaint.contains("static"), "{complaint}");
    assert_eq!(lab.outcome("./coreglass record --heap -p $$").0, Some(2));
}
