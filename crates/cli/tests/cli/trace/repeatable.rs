//! Counts that are the same in every run, and on every machine.

use std::collections::BTreeSet;

use coreglass_testkit::{installed, need};

use crate::support::Lab;

const IN_C: &str = r#"
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/auxv.h>
#include <sys/random.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>
int main(void) {
    unsigned short words[3] = {*(unsigned short *)getauxval(AT_RANDOM)};
    if (fork()) wait(NULL);
    if (getrandom(words + 1, 2, 0) + read(open("/dev/urandom", O_RDONLY), words + 2, 2) != 4) return 1;
    long turns = words[0] + words[1] + words[2] + ((long)malloc(1) >> 12) % 1000 + ((long)words >> 12) % 1000;
    struct timespec now;
    for (volatile long turn = 0; turn < turns; turn++) if (turn % 1000 == 0) clock_gettime(CLOCK_MONOTONIC, &now);
    printf("%ld\n", turns);
}"#;

const IN_RUST: &str = r#"
fn main() {
    let words: std::collections::HashSet<String> = (0..3000).map(|number| format!("w{number}")).collect();
    println!("{:?}", words.iter().next());
}"#;

const IN_PYTHON: &str = "import random; print({str(random.random()) for _ in range(300)}.pop())";

#[test]
fn ten_runs_of_c_rust_and_python_have_one_count_and_other_runs_do_not() {
    let lab = Lab::with(&[]);
    lab.compile("in_c", "-O1", IN_C);
    lab.write("in_rust.rs", IN_RUST);
    lab.write("in_python.py", IN_PYTHON);
    lab.run(&format!(
        "HOME={} {} -O in_rust.rs",
        std::env::var("HOME").unwrap(),
        need!(installed("rustc")).display()
    ));
    for command in ["./in_c", "./in_rust", "/usr/bin/python3 in_python.py"] {
        let distinct = |options: &str, runs| {
            let run = |_| {
                (
                    lab.run(&format!("./coreglass trace -q --counts {options} {command}")),
                    lab.report("--view mix").total("instructions"),
                )
            };
            BTreeSet::from_iter((0..runs).map(run))
        };
        let repeated = distinct("--repeatable", 10);
        assert_eq!(repeated.len(), 1, "{command}: {repeated:?}");
        assert!(distinct("", 3).len() > 1, "{command}");
    }
    let drawn = lab.run("./coreglass trace -q --repeatable ./in_c");
    assert_eq!(BTreeSet::from_iter(drawn.lines()).len(), 2, "a child must draw other numbers");
}

/// It loops once for each bit that is set in what three leaves of `cpuid` give, by the sum of their counts.
const DISPATCHING: &str = r#"
__asm(".intel_syntax noprefix; .global _start; _start: xor esi, esi\n"
      ".irp leaf, 0, 1, 7; mov eax, \\leaf; xor ecx, ecx; cpuid\n"
      ".irp word, ebx, ecx, edx; popcnt edi, \\word; add esi, edi; .endr; .endr\n"
      "1: dec esi; jnz 1b; mov eax, 60; xor edi, edi; syscall; .att_syntax");"#;

const ASKING: &str = r#"
#include <stdio.h>
#include <unistd.h>
#define HAS(feature) !!__builtin_cpu_supports(feature)
int main(void) {
    printf("%d%d%d%d%d%d", HAS("x86-64-v2"), HAS("avx"), HAS("x86-64-v3"), HAS("avx512f"), HAS("x86-64-v4"), HAS("aes"));
    printf(" %ld %ld %ld", sysconf(_SC_LEVEL1_DCACHE_SIZE), sysconf(_SC_LEVEL2_CACHE_SIZE), sysconf(_SC_LEVEL3_CACHE_SIZE));
}"#;

#[test]
fn a_program_that_dispatches_on_cpuid_has_one_count_on_any_machine() {
    let lab = Lab::with(&[]);
    lab.compile("dispatching", "-nostdlib -static", DISPATCHING);
    lab.compile("asking", "", ASKING);
    let has_v4 = std::fs::read_to_string("/proc/cpuinfo").unwrap().contains(" avx512vl");
    // "GenuineIntel" has 51 bits, leaf 1 has 11 and then 6 or 12 features, and leaf 7 has 0, 3 or 8.
    for (level, bits, features) in [(2, 68, "100000"), (3, 77, "111000"), (4, 82, "111110")] {
        let cpu = format!("--cpu x86-64-v{level}");
        if level == 4 && !has_v4 {
            let (code, complaint) = lab.outcome(&format!("./coreglass trace {cpu} ./asking"));
            assert!(code == Some(125) && complaint.contains("lacks avx512"), "{complaint}");
            continue;
        }
        for mode in ["", "--counts", "--memory"] {
            let report = lab.trace(&format!("{cpu} {mode} ./dispatching")).report("--view mix");
            assert_eq!(report.total("instructions"), 1 + 3 * 9 + 2 * bits + 3, "{cpu} {mode}");
        }
        assert_eq!(
            lab.run(&format!("./coreglass trace -q {cpu} ./asking")),
            format!("{features} 32768 262144 8388608")
        );
    }
    assert_eq!(
        lab.run("./coreglass trace -q --repeatable --cpu host ./asking"),
        lab.run("./asking")
    );
}

/// `main` works as long as its second argument says, and `outer` has a callee work as long as the first does.
const NESTED: &str = r#"
#include <stdlib.h>
__attribute__((noipa)) void spin(long turns) { for (volatile long turn = 0; turn < turns; turn++) continue; }
__attribute__((noipa)) long outer(long turns, int depth) { return depth ? outer(turns, depth - 1) + 1 : (spin(turns), 0); }
int main(int count, char **words) { spin(atol(words[2])); outer(atol(words[1]), 3); spin(atol(words[2])); return count - 3; }"#;

#[test]
fn counts_gate_a_function_with_all_that_it_calls() {
    let lab = Lab::with(&[]);
    lab.compile("nested", "-O1", NESTED);
    for (name, arguments) in
        [("old", "10000 1000"), ("outside", "10000 9000"), ("inside", "11000 1000")]
    {
        lab.trace(&format!("--counts --within outer -o {name} ./nested {arguments}"));
    }
    let flow = lab.trace("./nested 10000 1000").report("--view functions --function outer");
    assert_eq!(
        lab.report("old --view functions").total("instructions"),
        flow.total("selected_instructions")
    );
    let gate =
        |after: &str| lab.outcome(&format!("./coreglass diff old {after} --fail-above 0%")).0;
    assert_eq!(["outside", "inside", "coreglass.rec"].map(gate), [Some(0), Some(3), Some(1)]);
}

#[test]
fn several_runs_a_side_tell_a_change_from_their_spread() {
    let lab = Lab::with(&[]);
    lab.compile("nested", "-O1", NESTED);
    for (side, runs) in
        [("old", [100, 104, 110]), ("same", [103, 109, 111]), ("more", [125, 130, 134])]
    {
        for (index, thousands) in runs.into_iter().enumerate() {
            lab.trace(&format!("--counts --repeatable -o {side}{index} ./nested {thousands}000 0"));
        }
    }
    for gate in ["instructions", "functions"] {
        let status = |sides: &str| {
            lab.outcome(&format!("./coreglass diff {sides} --fail-above 2% --gate {gate}")).0
        };
        assert_eq!(
            ["old1 same1", "old? --versus same?", "old? --versus more?", "old0 old1 more0"]
                .map(status),
            [3, 0, 3, 2].map(Some)
        );
    }
    for (side, verdict) in [("same", "noise"), ("more", "more")] {
        let table = lab.run(&format!("./coreglass diff old? --versus {side}? --view functions --format csv | grep spin | head -1"));
        assert!(table.contains(verdict), "{table}");
    }
}
