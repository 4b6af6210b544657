//! Callgrind's files, and the link that stands in for it, against Valgrind and its clients.

use coreglass_testkit::{Scratch, checker, installed, need};

use crate::support::Lab;

/// It has `./valgrind` and `./marked`.
fn linked() -> Result<Lab, String> {
    installed("valgrind")?;
    let lab = Lab::with(&["marked"]);
    lab.run("ln -s coreglass valgrind");
    Ok(lab)
}

/// Each file that a run leaves, with the numbers of its lines that start with `key`.
fn figures(lab: &Lab, command: &str, key: &str) -> Vec<(String, Vec<u64>)> {
    let lines = lab.run(&format!("rm -f out*; {command} > /dev/null 2>&1; grep -H '^{key}' out*"));
    let parse = |line: &str| {
        let (file, rest) = line.split_once(':').unwrap();
        (file.into(), rest.split(' ').filter_map(|word| word.parse().ok()).collect())
    };
    lines.lines().map(parse).collect()
}

/// What callgrind_annotate gives for a function, with its callees.
fn inclusive(lab: &Lab, file: &str, function: &str) -> u64 {
    let listing =
        lab.run(&format!("callgrind_annotate --inclusive=yes --threshold=100 --auto=no {file}"));
    let line = listing.lines().find(|line| line.contains(&format!(":{function} [")));
    line.expect(&listing).split_whitespace().next().unwrap().replace(',', "").parse().unwrap()
}

#[test]
fn a_function_has_exactly_callgrinds_instructions_accesses_and_calls() {
    let lab = need!(linked());
    let run = |tool: &str, options: &str| {
        let command =
            format!("{tool} --tool=callgrind --callgrind-out-file=out {options} ./marked");
        figures(&lab, &command, "totals").remove(0).1
    };
    for options in ["--toggle-collect=work", "'--toggle-collect=c*r' --toggle-collect=fibonacci"] {
        let theirs = run("valgrind", options)[0];
        for own in ["", "--calls=no", "--cache-sim=yes"] {
            assert_eq!(
                run("./valgrind", &format!("{options} {own}"))[0],
                theirs,
                "{options} {own}"
            );
        }
    }
    let [ours, theirs] = ["./valgrind", "valgrind"].map(|tool| {
        let accesses = run(tool, "--toggle-collect=work --cache-sim=yes")[1..3].to_vec();
        let calls = ["", "--cache-sim=yes"].map(|options| {
            run(tool, options);
            ["work", "clear"].map(|function| inclusive(&lab, "out", function))
        });
        (accesses, calls)
    });
    assert_eq!(ours, theirs);
}

#[test]
fn a_repeated_comparison_costs_what_it_does_in_callgrind_however_it_ends() {
    let lab = need!(linked());
    let source = r#"#define COMPARE(how, count) { const char *a = "abcdefgh", *b = "abcdXfgh"; long left = count; \
            asm volatile("cmp %4, %%rsp; " how : "+S"(a), "+D"(b), "+c"(left) : "a"('X'), "r"(flags) : "cc"); }
        __attribute__((noinline)) void compare(long count, long flags) {
            COMPARE("repe cmpsb", count) COMPARE("repne scasb", count) COMPARE("repe scasb", count) COMPARE("repe cmpsw", count / 2)
        }
        int main(void) { for (long turn = 0; turn < 9000; turn++) compare(turn % 9, turn); }"#;
    lab.compile("strings", "-O1", source);
    let run = |tool: &str, options: &str| {
        let usual = "--tool=callgrind --callgrind-out-file=out --toggle-collect=compare";
        let total = figures(&lab, &format!("{tool} {usual} {options} ./strings"), "totals")[0].1[0];
        [total, inclusive(&lab, "out", "compare")]
    };
    let theirs = run("valgrind", "");
    for options in ["", "--calls=no", "--cache-sim=yes"] {
        assert_eq!(run("./valgrind", options), theirs, "{options}");
    }
}

#[test]
fn a_simulated_call_costs_all_that_is_counted_within_it() {
    let lab = need!(linked());
    let options = "--tool=callgrind --callgrind-out-file=out --cache-sim=yes --branch-sim=yes";
    let command = format!("./valgrind {options} --D1=1024,2,64 --toggle-collect=main ./marked");
    let totals = figures(&lab, &command, "totals").remove(0).1;
    let call = lab.run("grep -A2 -x cfn=main out | tail -1");
    let costs =
        Vec::from_iter(call.split_whitespace().skip(1).map(|word| word.parse::<u64>().unwrap()));
    assert!(totals.len() == 13 && totals.iter().all(|&total| total > 0), "{totals:?}");
    // A call's costs lack the few system calls that are made in place.
    assert!(totals[0] - costs[0] < 5 && costs[1..] == totals[1..], "{costs:?} for {totals:?}");
}

#[test]
fn a_simulated_call_ends_with_a_jump_or_a_handler_and_has_no_part_of_the_branch_to_it() {
    let lab = need!(linked());
    let source = "#include <setjmp.h>
        #include <signal.h>
        jmp_buf place;
        void fails(void) { __builtin_longjmp((void **)place, 1); }
        void handles(int number) {}
        void other(void) {}
        void (*targets[])() = {other, handles};
        int main(void) {
            if (!__builtin_setjmp((void **)place)) fails();
            for (int turn = 0; turn < 100000; turn++);
            signal(SIGTRAP, handles);
            asm(\"int3\");
            for (int turn = 0; turn < 100000; turn++);
            for (int turn = 0; turn < 100; turn++) targets[turn % 2]();
        }";
    lab.compile("leaps", "-w -O0 -static", source);
    let run = |options: &str| {
        let command =
            format!("./valgrind --tool=callgrind --callgrind-out-file=out {options} ./leaps");
        figures(&lab, &command, "totals").remove(0).1
    };
    let [replayed, simulated] = ["", "--branch-sim=yes"].map(|options| {
        run(options);
        ["fails", "__restore_rt"].map(|function| inclusive(&lab, "out", function))
    });
    assert!(
        simulated == replayed && replayed.iter().all(|&cost| cost < 20),
        "{simulated:?} for {replayed:?}"
    );
    let mispredicted = lab.run("grep -A2 -x cfn=fails out | tail -1");
    assert!(mispredicted.trim().ends_with(" 1 1"), "{mispredicted}");
    let totals = run("--branch-sim=yes --toggle-collect=other");
    let call = lab.run("grep -A2 -x cfn=main out | tail -1");
    let costs =
        Vec::from_iter(call.split_whitespace().skip(1).map(|word| word.parse::<u64>().unwrap()));
    assert_eq!(costs.iter().sum::<u64>(), totals.iter().sum::<u64>(), "{costs:?} for {totals:?}");
}

#[test]
fn a_separate_thread_dumps_and_zeroes_only_its_own_costs() {
    let lab = need!(linked());
    let source = "#include <pthread.h>
        #include <valgrind/callgrind.h>
        static void *work(void *units) { for (volatile long i = 0; i < 1000000 * (long)units; i++); return 0; }
        static void *dumps(void *_) { work((void *)1); CALLGRIND_ZERO_STATS; work((void *)2); CALLGRIND_DUMP_STATS; return _; }
        int main(void) { pthread_t thread; work((void *)4); pthread_create(&thread, 0, dumps, 0); return pthread_join(thread, 0); }";
    lab.compile("apart", "-O1 -pthread", source);
    let [ours, theirs] = ["./valgrind", "valgrind"].map(|tool| {
        let options = "--tool=callgrind --callgrind-out-file=out --separate-threads=yes";
        let files = figures(&lab, &format!("{tool} {options} ./apart"), "totals").into_iter();
        let millions = files.map(|(name, totals)| (name, totals[0] / 1_000_000));
        Vec::from_iter(millions.filter(|&(_, millions)| millions > 0))
    });
    assert!(ours.len() == 2 && ours == theirs, "{ours:?} for {theirs:?}");
}

#[test]
fn client_requests_start_stop_zero_and_dump_as_they_do_under_callgrind() {
    let lab = need!(linked());
    let options =
        "--tool=callgrind --callgrind-out-file=out --instr-atstart=no --separate-threads=yes";
    let theirs = figures(&lab, &format!("valgrind {options} ./marked 1"), "totals");
    for own in ["", "--calls=no", "--cache-sim=yes"] {
        let ours = figures(&lab, &format!("./valgrind {options} {own} ./marked 1"), "totals");
        assert_eq!(
            Vec::from_iter(ours.iter().map(|file| &file.0)),
            ["out-01", "out-02", "out.1-01"]
        );
        // A request itself is 5 instructions here and 1 there, and threads start in the C library.
        for ((name, ours), ((_, theirs), most)) in
            ours.iter().zip(theirs.iter().zip([2000, 100, 20]))
        {
            assert!(ours[0].abs_diff(theirs[0]) < most, "{own} {name}: {ours:?} for {theirs:?}");
        }
        lab.run("grep -q '^desc: Trigger: Client Request: first$' out.1-01");
    }
    let outcome = lab.run(&format!(
        "./valgrind -q {options} --combine-dumps=yes ./marked 1 2>&1; echo $?; grep -c ^part out"
    ));
    assert_eq!(outcome, "1\n3\n3\n");
}

#[test]
fn they_mark_regions_in_any_trace_and_change_nothing() {
    let lab = need!(linked());
    let counts = ["", "--counts", "--memory"].map(|mode| {
        assert_eq!(lab.run(&format!("./coreglass trace -q {mode} ./marked 1; echo $?")), "0\n3\n");
        lab.report("").assert_warns("--region");
        let (_, complaint) = lab.outcome("./coreglass report --region second");
        assert!(complaint.contains("1 first, 2"), "{complaint}");
        ["first", "1"].map(|region| {
            lab.report(&format!("--view functions --region {region}"))
                .value("fibonacci", "instructions")
        })
    });
    lab.run("./coreglass export --to callgrind -o out; grep -q 'Client Request: first' out");
    lab.run("./coreglass trace -q --counts --within work ./marked; true");
    let alone = lab.report("--view functions").value("fibonacci", "instructions");
    // The work grows as the numbers do, 11.09 times in five steps.
    assert!(
        counts
            .as_flattened()
            .iter()
            .all(|&count| count == counts[0][0] && (alone / count - 11.09).abs() < 0.05),
        "{counts:?} {alone}"
    );
}

#[test]
fn cachegrinds_file_and_log_have_its_figures() {
    let lab = need!(linked());
    let options = "--tool=cachegrind --cache-sim=yes --branch-sim=yes --I1=32768,8,64 --D1=32768,8,64 --LL=8388608,16,64";
    let [ours, theirs] = ["./valgrind", "valgrind"].map(|tool| {
        lab.run(&format!("NAME=log {tool} {options} --cachegrind-out-file=out --log-file=%q{{NAME}}.%% ./marked; true"));
        lab.run("grep -q 'Command: ./marked' log.% && grep -q 'D1  misses:' log.%");
        let listing = lab.run("cg_annotate --show=Ir,Dr,Dw,Bc --show-percs=no --auto=no out | grep :fibonacci");
        Vec::from_iter(listing.split_whitespace().take(4).map(String::from))
    });
    assert_eq!(ours, theirs);
}

#[test]
fn children_get_files_only_if_they_are_asked_for() {
    let lab = need!(linked());
    for (options, count) in [
        ("", "0"),
        ("--trace-children=yes", "2"),
        ("--trace-children=yes '--trace-children-skip=*/marked'", "0"),
    ] {
        let command = format!(
            "./valgrind -q --tool=callgrind {options} sh -c './marked; ./marked; true' > /dev/null"
        );
        let found = lab.run(&format!("rm -f callgrind.out.*; {command}; cat callgrind.out.* | grep -c '^cmd: *./marked'; true"));
        assert_eq!(found.trim(), count, "{options}");
    }
}

#[test]
fn another_tool_or_an_unknown_flag_is_refused_before_anything_runs() {
    let lab = need!(linked());
    for (options, cause) in [
        ("", "not for memcheck"),
        ("--tool=massif", "not for massif"),
        ("--tool=callgrind --collect-jumps=yes", "--collect-jumps=yes"),
        ("--tool=cachegrind --toggle-collect=main", "--toggle-collect=main"),
        ("--tool=callgrind --cache-sim=maybe", "yes or no"),
        ("--tool=callgrind --callgrind-out-file=%z", "must be followed"),
        ("--tool=callgrind --callgrind-out-file=no/out", "cannot write in"),
    ] {
        let (code, complaint) = lab.outcome(&format!("./valgrind {options} touch ran"));
        assert!(
            code == Some(1) && complaint.contains(cause) && !lab.path("ran").exists(),
            "{complaint}"
        );
    }
    assert_eq!(lab.outcome("./valgrind --tool=callgrind ./missing").0, Some(127));
}

#[test]
fn callgrind_annotate_and_gprof2dot_read_exports_of_traces_and_samples() {
    let (lab, gprof2dot) = (need!(linked()), need!(checker("gprof2dot/gprof2dot.py")));
    let graph = || {
        lab.run(&format!(
            "./coreglass export --to callgrind -o out; python3 {} -f callgrind out",
            gprof2dot.display()
        ))
    };
    lab.run("./coreglass trace -q ./marked; true");
    assert!(graph().contains("work -> fibonacci"));
    let functions = lab.report("--view functions");
    let total = functions.value("work", "total_share") * functions.total("instructions") as f64;
    // `clear` has 100 rounds of a `rep` instruction.
    assert_eq!(inclusive(&lab, "out", "work"), total.round() as u64 + 100);
    lab.build("shares", &[]);
    lab.record("./shares 300");
    assert!(graph().contains("heavy -> leaf"));
    assert!(lab.run("callgrind_annotate out").contains("shares.c:leaf"));
}

#[test]
fn an_unchanged_gungraun_suite_runs_and_flags_a_regression() {
    let (lab, runner) = (need!(linked()), need!(checker("gungraun/bin/gungraun-runner")));
    lab.run(&format!("cp -r {}/. suite", Scratch::source("suite").display()));
    let bench = |variables: &str, arguments: &str| {
        let paths = format!(
            "PATH=$PWD:$PATH GUNGRAUN_RUNNER={} CARGO_TARGET_DIR=$PWD/target",
            runner.display()
        );
        let cargo = format!("{} bench -q --locked --manifest-path suite/Cargo.toml", env!("CARGO"));
        let home = std::env::var("HOME").unwrap();
        lab.run(&format!(
            "HOME={home} {paths} {variables} {cargo} -- {arguments} 2>&1; echo status $?"
        ))
    };
    assert!(bench("", "'*short*'").ends_with("status 0\n"));
    let same = bench("", "'*short*' --callgrind-limits=ir=0%");
    assert!(same.ends_with("status 0\n") && same.matches("(No change)").count() == 18, "{same}");
    let wide = bench("", "'*vectors*'");
    assert!(wide.ends_with("status 0\n") && wide.contains("Instructions:"), "{wide}");
    let slower = bench("SLOWER=1", "'*short*' --callgrind-limits=ir=20%");
    assert!(slower.ends_with("status 3\n") && slower.contains("1 regressed"), "{slower}");
}

/// It has `./valgrind` and `./leaving`.
fn leaving() -> Result<Lab, String> {
    let lab = linked()?;
    lab.run(&format!(
        "g++ -O2 -g -Wall -Wextra -Werror {} -o leaving",
        Scratch::source("leaving.cpp").display()
    ));
    Ok(lab)
}

#[test]
fn collection_ends_with_a_throw_or_a_jump_and_follows_coroutines_and_children() {
    let lab = need!(leaving());
    let within = |function: &str| {
        lab.trace(&format!("--counts --within '{function}' ./leaving"))
            .report("--view functions")
            .value("work", "instructions")
    };
    let unit = within("ends_in_call");
    for (function, units) in [
        ("throws", 1.0),
        ("jumps", 1.0),
        ("yields", 2.0),
        ("passes_on", 2.0),
        ("forks", 2.0),
        ("overloaded", 3.0),
        ("overloaded(int)", 1.0),
    ] {
        assert!((within(function) / unit - units).abs() < 0.001, "{function}");
    }
    for pattern in ["throws", "jumps", "forks", "*ed(double)", "int generic<int>(int)"] {
        let [ours, theirs] = ["./valgrind", "valgrind"].map(|tool| {
            let command = format!("{tool} --tool=callgrind --callgrind-out-file=out%p '--toggle-collect={pattern}' ./leaving");
            let counts = figures(&lab, &command, "totals").into_iter().map(|(_, totals)| (totals[0] as f64 / unit).round());
            counts.fold(0.0, f64::max)
        });
        // Callgrind's child also has what its parent did before the fork.
        assert!(
            theirs > 0.0 && ours == if pattern == "forks" { 1.0 } else { theirs },
            "{pattern}: {ours} for {theirs}"
        );
    }
}

#[test]
fn a_tail_call_is_a_call_from_the_function_that_makes_it() {
    let lab = need!(leaving());
    let [ours, theirs] = ["./valgrind", "valgrind"].map(|tool| {
        lab.run(&format!("{tool} -q --tool=callgrind --callgrind-out-file=out ./leaving"));
        let tree = lab.run("callgrind_annotate --inclusive=yes --tree=calling --threshold=100 --auto=no --show-percs=no out | grep -A1 '[*] .*:ends_in_call .*leaving]'");
        assert!(tree.contains(":work (1x)"), "{tool}: {tree}");
        Vec::from_iter(tree.lines().map(|line| line.split_whitespace().next().unwrap().to_owned()))
    });
    assert_eq!(ours, theirs);
}
