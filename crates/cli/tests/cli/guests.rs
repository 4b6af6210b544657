//! What only a machine of our own can show: a real PMU, whole-machine mode, and other sysctls.

use std::path::Path;

use coreglass_testkit::guest::Guest;
use coreglass_testkit::{checker, need};

use crate::support::{Folded, Lab, Report};

const X86_SCRIPT: &str = r#"
report() { show "$1" coreglass report --format json --view functions --by "${2:-function}"; }
echo 2 > /proc/sys/kernel/perf_event_paranoid
threads named inside 60000 & inside=$!
threads named outside 60000 & outside=$!
# Until this file is first written, new cgroups lack even the perf_event controller.
echo +pids > /sys/fs/cgroup/cgroup.subtree_control
mkdir /sys/fs/cgroup/job && echo $inside > /sys/fs/cgroup/job/cgroup.procs
(while [ ! -e stop ]; do shares 200; sleep 0.2; done) &
coreglass record -q -F 499 --all --duration 4s; touch stop; report machine thread
show machine-stacks coreglass export --to folded
coreglass record -q -F 499 --cgroup job --duration 1s; report cgroup thread
kill $inside $outside; rm coreglass.rec*

echo 1 > /proc/sys/kernel/yama/ptrace_scope
su user -c 'exec threads named own 60000' & own=$!
sleep 1; echo $own > /sys/fs/cgroup/job/cgroup.procs
as_user coreglass record -q -F 499 --cgroup /job --duration 1s; report own-cgroup thread; report own-stacks
kill $own
show all-refused as_user coreglass record --all

echo 3 > /proc/sys/kernel/perf_event_paranoid
show doctor as_user coreglass doctor --format json
as_user coreglass record -q -F 199 -- shares 4000; report fallback
echo 2 > /proc/sys/kernel/yama/ptrace_scope
show all-denied as_user coreglass record -- true

mkdir /small && mount -t tmpfs -o size=12k small /small
show full-disk coreglass record -o /small/rec -- sh -c 'shares 4000; echo ran to its end'
show full-disk-report coreglass report /small/rec --format json
"#;

#[test]
fn whole_machine_cgroups_sysctls_and_a_full_disk() {
    let (guest, lab) = (need!(Guest::x86_64()), Lab::with(&[]));
    lab.run("mkdir small && strip -o small/coreglass coreglass");
    guest.install_with_libraries(&lab.path("small/coreglass"));
    for program in ["threads", "shares"] {
        guest.install(&lab.build(program, &["-static"]));
    }
    let shown = guest.run(X86_SCRIPT);
    let report = |name: &str| Report::parse(&shown[name]);

    for thread in ["inside", "outside"] {
        report("machine").assert_within(thread, "self_share", 0.15..=0.6);
    }
    let stacks = Folded::parse(&shown["machine-stacks"]);
    assert!(
        stacks.count(|stack| stack.starts_with("shares;_start") && stack.contains(";heavy;leaf"))
            > 20
    );
    assert!(
        stacks.count(|stack| stack.starts_with("outside;_start") && stack.contains(";main;busy"))
            > 100
    );
    report("cgroup").assert_within("inside", "self_share", 0.95..=1.0);
    assert!(!report("cgroup").warns("moved into"));

    report("own-cgroup").assert_within("own", "self_share", 0.95..=1.0);
    report("own-cgroup").assert_warns("moved into the cgroup after the start are missing, because kernel.perf_event_paranoid is 2");
    report("own-stacks").assert_warns("ptrace_scope is 1");
    assert!(
        shown["all-refused"].contains("paranoid is 2")
            && shown["all-refused"].contains("cap_perfmon")
    );

    assert_eq!(report("doctor").rows()[0]["cause"], "kernel.perf_event_paranoid is 3");
    report("fallback").assert_warns("sampled through ptrace");
    report("fallback").assert_within("heavy", "total_share", 0.6..=0.9);
    assert!(
        shown["all-denied"].contains("paranoid is 3")
            && shown["all-denied"].contains("ptrace_scope is 2")
    );

    assert!(
        shown["full-disk"].contains("ran to its end")
            && shown["full-disk"].contains("No space left on device")
    );
    report("full-disk-report").assert_warns("incomplete");
    assert!(report("full-disk-report").total("samples") > 100);
}

const ARM_SCRIPT: &str = r#"
echo 2 > /proc/sys/kernel/perf_event_paranoid
show doctor coreglass doctor --format json
as_user coreglass record -q -- shares 400
show functions coreglass report --format json --view functions
show stacks coreglass export --to folded
coreglass record -q -- loops fma 300
show mix coreglass report --format json --view mix
loops fma 60000 & show watch coreglass watch -c -i 0.3 -n 1 -s 1000000; kill $!
coreglass record -q -- frames signal 100
show signal coreglass export --to folded
coreglass record -q -- frames two-large 100
show large coreglass export --to folded
coreglass record -q -- jit dump 100
show jit coreglass export --to folded
coreglass record -q -- threads lock 300
show waits coreglass report --format json --view off-cpu --by stack
coreglass record -q --memory -- objects three 600
show objects coreglass report --format json --view memory
coreglass record -q --memory -- objects chase 300
show chase coreglass report --format json --view memory
show calls coreglass record -q --sampler ptrace -F 5000 -- calls check 200
coreglass record -q --sampler ptrace -- shares 200
show ptrace coreglass export --to folded
"#;

#[test]
fn aarch64_samples_with_a_real_pmu() {
    let (guest, compiler) = (need!(Guest::aarch64()), need!(checker("bin/aarch64-cc")));
    let binary = std::env::var("COREGLASS_AARCH64").ok().filter(|path| !path.is_empty());
    guest.install(Path::new(&need!(
        binary.ok_or("the AArch64 build comes with scripts/test".to_owned())
    )));
    let lab = Lab::with(&[]);
    for program in ["shares", "loops", "frames", "threads", "calls", "jit", "memory/objects"] {
        let frames =
            if ["frames", "jit"].contains(&program) { "-fno-omit-frame-pointer" } else { "-O2" };
        guest.install(&lab.build_with(&compiler, &format!("{program}.c"), &["-static", frames]));
    }
    let shown = guest.run(ARM_SCRIPT);
    let (report, stacks) =
        (|name: &str| Report::parse(&shown[name]), |name: &str| Folded::parse(&shown[name]));

    assert_eq!(report("doctor").0["verdict"], "record will sample with hardware counters (cycles)");
    let functions = report("functions");
    assert!(functions.method().starts_with("hardware samples (cycles) at 997 Hz, user code only"));
    functions.assert_within("heavy", "total_share", 0.7..=0.8);
    assert!((300..600).contains(&functions.total("selected_samples")), "{functions:?}");
    stacks("stacks").assert_most(0.85, &["shares;_start", ";main;", ";leaf;inlined_work"]);

    assert!(report("mix").method().contains("hardware samples (instructions)"));
    report("mix").assert_within("128-bit vector", "share", 0.7..=0.83);
    let watched = &shown["watch"];
    assert!(
        watched.contains("one in 1,000,000 instructions")
            && watched.contains(",HasFPARMv8,HasNEON,HasSVE,")
    );
    let neon = watched.split(",loops,").nth(1).and_then(|row| row.split(',').nth(1)?.parse().ok());
    assert!(neon.is_some_and(|percent| (57.0..63.0).contains(&percent)), "{watched}");
    stacks("signal").assert_most(0.6, &["_start", ";main;interrupted;", ";handler;leaf"]);
    stacks("large").assert_most(0.6, &[";main;large;large;leaf"]);
    stacks("jit").assert_most(0.6, &["_start", ";main;run_generated;JS:"]);
    assert!(report("waits").sum(|stack| stack.contains(";main;hold_lock;"), "blocked_ns") > 2.5e8);
    report("objects").assert_within("table", "share", 0.3..=0.7);
    assert!(report("objects").value("[address not recoverable]", "share") < 0.1);
    report("chase").assert_within("[heap]", "share", 0.8..=1.0);
    assert_eq!(shown["calls"], "");
    stacks("ptrace").assert_most(0.8, &["_start", ";main;", ";leaf;inlined_work"]);
}

#[test]
fn a_linux_boot_is_profiled_by_the_symbols_of_another_boot() {
    let (lab, guest) = (Lab::with(&[]), need!(Guest::x86_64()));
    lab.write("System.map", &guest.run("show map grep ' [tT] ' /proc/kallsyms")["map"]);
    let [coreglass, map, recording] =
        ["coreglass", "System.map", "coreglass.rec"].map(|name| lab.path(name));
    let wrapper = [
        coreglass.as_ref(),
        "guest".as_ref(),
        "--elf".as_ref(),
        map.as_ref(),
        "-o".as_ref(),
        recording.as_ref(),
        "--".as_ref(),
    ];
    guest.run_under(&wrapper, "for name in a b c d e; do hostname $name & wait; done");
    let (tree, threads) = (
        lab.report("--view tree --by callers --function __x64_sys_sethostname"),
        lab.report("--view tasks"),
    );
    assert_eq!(tree.value("__x64_sys_sethostname", "calls"), 5.0);
    assert_eq!(tree.value("do_syscall_64", "total_share"), 1.0, "{}", tree.0);
    let names = threads.names();
    assert!(
        ["kthreadd", "worker_thread", "process #6"].iter().all(|name| names.contains(name))
            && names.len() < 150,
        "{names:?}"
    );
}
