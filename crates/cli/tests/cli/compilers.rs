//! Coverage, and profiles for optimisers, as the tools that read those take them.

use std::collections::BTreeMap;

use coreglass_testkit::{Scratch, checker, installed, need};

use crate::support::Lab;

const PARTLY_RUN: &str = r#"
volatile int sink;
int never(int number) {
    if (number > 3)
        sink = 1;
    return number;
}
static inline int classify(int number) {
    switch (number % 4) {
    case 0:
        return 10;
    case 1:
        sink++;
        break;
    case 7:
        sink--;
    }
    return 0;
}
int main(int count, char **words) {
    for (int number = 0; number < 100; number++) {
        if (number % 10 == 0) /* one in ten */
            sink += classify(number + sink % 1);
        else if (number > 1000)
            sink = never(words[0][0]);
        else
            sink += classify(number);
    }
    return count - 1;
}
"#;

/// The fields of the lines that start with `key`, of the file whose name ends so.
fn records<'a>(coverage: &'a str, file: &str, key: &str) -> Vec<Vec<&'a str>> {
    let own = coverage
        .split("end_of_record")
        .find(|record| record.contains(&format!("{file}\n")))
        .expect(coverage);
    own.lines().filter_map(|line| Some(line.strip_prefix(key)?.split(',').collect())).collect()
}

#[test]
fn coverage_has_gcovs_lines_and_counts_and_genhtml_reads_it() {
    let (_, lab) = (need!(installed("genhtml")), Lab::with(&[]));
    lab.compile("partly", "-O0 --coverage", PARTLY_RUN);
    let gcov = lab.run("./partly; gcov -t partly.c");
    let line = |text: &str| {
        let mut fields = text.split(':').map(str::trim);
        let count =
            fields.next()?.trim_end_matches('*').replace("#####", "0").parse::<u64>().ok()?;
        let number = fields.next()?.to_owned();
        // A label has a counter there, and no code.
        (!fields.next()?.starts_with("case")).then_some((number, count))
    };
    let theirs = BTreeMap::from_iter(gcov.lines().filter_map(line));
    assert!(theirs.len() > 15, "{gcov}");
    lab.compile("partly", "-O0", PARTLY_RUN);
    for mode in ["--counts", ""] {
        let coverage = lab
            .trace(&format!("{mode} ./partly"))
            .run("./coreglass export --to lcov | tee out.info");
        let lines = records(&coverage, "partly.c", "DA:");
        let ours = BTreeMap::from_iter(
            lines.iter().map(|fields| (fields[0].to_owned(), fields[1].parse::<u64>().unwrap())),
        );
        assert!(
            theirs.iter().all(|(line, count)| ours.get(line) == Some(count)),
            "{ours:?} for {theirs:?}"
        );
        assert_eq!(
            records(&coverage, "partly.c", "FNDA:"),
            [["100", "classify"], ["1", "main"], ["0", "never"]]
        );
        let branches = records(&coverage, "partly.c", "BRDA:");
        let at = |line: &str| {
            Vec::from_iter(
                branches.iter().filter(|fields| fields[0] == line).map(|fields| fields[3]),
            )
        };
        assert_eq!([at("4"), at("22")], [["-", "-"], ["10", "90"]]);
        assert_eq!(coverage.matches("SF:").count(), 1, "the C library is no part of it");
    }
    assert!(lab.run("genhtml --branch-coverage out.info -o pages").contains("(2 of 3 functions)"));
    lab.compile("partly", "-O2", PARTLY_RUN);
    assert!(lab.outcome("./coreglass export --to lcov").1.contains("has been rebuilt"));
    let optimised = lab.trace("--counts ./partly").run("./coreglass export --to lcov");
    assert!(
        records(&optimised, "partly.c", "FNDA:")
            .iter()
            .all(|fields| (fields[0] == "0") == (fields[1] == "never")),
        "{optimised}"
    );
}

#[test]
fn namesakes_stay_apart_and_rusts_own_library_is_left_out() {
    let (_, lab) = (need!(installed("genhtml")), Lab::with(&[]));
    lab.write(
        "names.cc",
        "struct Shape { virtual ~Shape() {} };
template <class One, class Other> int pair(One, Other) { return 0; }
int twin(int) { return 0; } int twin(double) { return 0; }
int main() { delete new Shape; return pair(1, 2) + pair(1, 2.0) + twin(1); }",
    );
    lab.run("g++ -g names.cc");
    let coverage = lab
        .trace("--counts ./a.out")
        .run("./coreglass export --to lcov -o out.info; lcov -q -a out.info");
    let calls = records(&coverage, "names.cc", "FNDA:");
    for expected in [
        ["1", "Shape::~Shape()"],
        ["1", "Shape::~Shape [deleting]()"],
        ["1", "pair<int; double>(int; double)"],
        ["1", "twin(int)"],
        ["0", "twin(double)"],
    ] {
        assert!(calls.contains(&expected.to_vec()), "{expected:?}: {calls:?}");
    }
    lab.write("own.rs", "fn main() { println!(\"{}\", std::env::args().count()); }");
    lab.run(&format!(
        "HOME={} {} -g own.rs",
        std::env::var("HOME").unwrap(),
        need!(installed("rustc")).display()
    ));
    let coverage = lab
        .trace("--counts ./own")
        .run("./coreglass export --to lcov | tee out.info; genhtml -q out.info -o pages");
    assert!(coverage.contains("/own.rs\n") && !coverage.contains("SF:/rustc"), "{coverage}");
}

#[test]
fn firmware_has_coverage_too() {
    use coreglass_testkit::firmware::Board;
    let lab = Lab::with(&[]);
    for board in [Board::CortexM3, Board::Riscv32] {
        need!(board.build_tasks("-DSCENE=1 -DROUNDS=20", &lab.path("app.elf")));
        lab.run(&format!(
            "./coreglass guest -q -- {} -icount shift=5,sleep=off -kernel app.elf",
            need!(board.qemu())
        ));
        let coverage = lab.run("./coreglass export --to lcov | tee out.info");
        let (functions, calls) =
            (records(&coverage, "/tasks.c", "FNDA:"), lab.report("--view calls"));
        let count = |name: &str| {
            functions.iter().find(|fields| fields[1] == name).expect(name)[0]
                .parse::<f64>()
                .unwrap()
        };
        assert_eq!(count("vTaskSwitchContext"), calls.value("vTaskSwitchContext", "calls"));
        assert!(
            count("vTaskSwitchContext") > 0.0
                && records(&coverage, "/tasks.c", "DA:").iter().any(|fields| fields[1] == "0")
        );
        let ways = records(&coverage, "/tasks.c", "BRDA:");
        let is_both =
            |pair: &[Vec<&str>]| pair.iter().all(|fields| !["0", "-"].contains(&fields[3]));
        assert!(ways.chunks(2).any(is_both), "{coverage}");
        lab.run("genhtml -q --branch-coverage out.info -o pages");
    }
}

const BIASED: &str = r#"
volatile long sink;
__attribute__((noinline)) void rare(long number) { sink ^= number; }
__attribute__((noinline)) void usual(long number) { sink += number; }
void (*volatile chosen)(long) = usual;
static void step(long number) {
    if (number % 100 == 0)
        rare(number);
    else
        chosen(number);
}
int main(void) {
#pragma nounroll
    for (long number = 0; number < 100000; number++) step(number);
}
"#;

#[test]
fn clang_takes_the_weights_of_branches_and_the_targets_of_calls() {
    let (_, lab) = (need!(installed("clang-19")), Lab::with(&[]));
    lab.write("biased.c", BIASED);
    for places in ["-g -fdebug-info-for-profiling", "-g -fpseudo-probe-for-profiling"] {
        let clang = format!("clang-19 -O2 {places} -Werror biased.c");
        let profile = lab.run(&format!("{clang} && ./coreglass trace -q ./a.out && ./coreglass export --to llvm-profile | tee out.prof"));
        assert!(
            profile.contains(": 1000 rare:1000\n") && profile.contains(": 99000 usual:99000\n"),
            "{profile}"
        );
        let code = lab.run(&format!("{clang} -fprofile-sample-use=out.prof -S -emit-llvm -o -"));
        assert!(
            code.contains("!\"function_entry_count\", i64 9900") && code.contains("icmp eq ptr"),
            "{code}"
        );
        let weights = code.lines().filter_map(|line| {
            line.split_once("\"branch_weights\", i32 ")?
                .1
                .trim_end_matches('}')
                .split_once(", i32 ")
        });
        let ratio = |(one, other): (&str, &str)| {
            one.parse::<f64>().unwrap() / other.parse::<f64>().unwrap()
        };
        assert!(
            weights.map(ratio).any(|ratio| (ratio.max(1.0 / ratio) - 99.0).abs() < 5.0),
            "{code}"
        );
    }
}

#[test]
fn bolt_matches_every_record_and_its_program_still_runs() {
    let (_, lab) = (need!(installed("llvm-bolt-19")), Lab::with(&[]));
    for placing in ["-no-pie", "-pie"] {
        lab.compile("biased", &format!("-O2 -Wl,-q {placing}"), BIASED);
        lab.trace("./biased").run("./coreglass export --to bolt -o out.bolt");
        let log = lab.run("llvm-bolt-19 biased --pa -p out.bolt -o faster -reorder-blocks=ext-tsp -print-cfg -print-only=usual 2>&1");
        for line in [
            " (0.0%)\nPERF2BOLT: Out of range",
            "unknown regions: 0",
            "Exec Count  : 99000",
            "Profile Acc : 100.0%",
        ] {
            assert!(log.contains(line), "{line}: {log}");
        }
        lab.run("./faster");
    }
    lab.trace("--counts ./biased");
    assert!(lab.outcome("./coreglass export --to bolt").1.contains("trace without --counts"));
}

#[test]
fn gos_compiler_finds_the_hot_call_in_a_pprof_of_samples_or_of_a_trace() {
    let (go, lab) = (need!(checker("bin/newest-go")), Lab::with(&[]));
    let build = |flags: &str| {
        format!(
            "{} build {flags} -o app {} 2>&1",
            go.display(),
            Scratch::source("optimised.go").display()
        )
    };
    lab.run(&build(""));
    for recorder in ["record -q ./app 300", "trace -q ./app 3"] {
        lab.run(&format!("./coreglass {recorder}; ./coreglass export --to pprof -o out.pprof"));
        let log = lab.run(&build("-pgo=out.pprof -gcflags=-m").replace("-o app", "-o faster"));
        assert!(
            log.contains("PGO devirtualizing interface call shape.area to square.area"),
            "{recorder}: {log}"
        );
    }
}
