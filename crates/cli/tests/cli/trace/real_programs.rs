//! Programs that we did not write give the same output and status, traced or not.

use coreglass_testkit::{Scratch, checker, installed, need, stdout_of};

use crate::support::{Lab, Report};

/// Gives the report by module.
#[track_caller]
fn same_traced(lab: &Lab, command: &str) -> Report {
    let run = |prefix: &str| {
        let output =
            lab.shell(&format!("{prefix} {command}")).env("PATH", path()).output().unwrap();
        (
            output.status.code(),
            String::from_utf8_lossy(&output.stdout).into_owned(),
            String::from_utf8_lossy(&output.stderr).into_owned(),
        )
    };
    let alone = run("");
    assert!(!alone.1.is_empty(), "{alone:?}");
    assert_eq!(run("./coreglass trace -q --counts --"), alone);
    lab.report("--view mix").assert_no_gap();
    assert_eq!(run("./coreglass trace -q --"), alone);
    let report = lab.report("--view functions --by module");
    report.assert_no_gap();
    report
}

/// With the system's own programs first, and not the scripts of a version manager.
fn path() -> String {
    format!("/usr/bin:{}", std::env::var("PATH").unwrap())
}

#[test]
fn bash() {
    let (_, lab) = (need!(installed("bash")), Lab::with(&[]));
    lab.write("script", "trap 'echo trapped' USR1; kill -USR1 $$\nf() { (($1 < 2)) && echo 1 || echo $(($1 * $(f $(($1 - 1))))); }\nf 6 | rev; sleep 9 & kill -9 $!; wait $! 2> /dev/null; echo $?; cat <(echo done); exit 3");
    assert!(same_traced(&lab, "bash script").total("threads") > 8);
}

#[test]
fn perl() {
    let (_, lab) = (need!(installed("perl")), Lab::with(&[]));
    lab.write("script", r#"use POSIX; my %seen; $seen{$_ % 97} .= $_ for 1 .. 20000; $SIG{ALRM} = sub { die "alarm\n" };
        eval { alarm 1; 1 while select(undef, undef, undef, 0.05) >= 0 }; print $@, floor(length(join '', values %seen) / 7), "\n";
        exit 4 unless fork; wait; exit $? >> 8"#);
    same_traced(&lab, "perl script");
}

#[test]
fn git() {
    let (_, lab) = (need!(installed("git")), Lab::with(&[]));
    lab.write("script", "set -e; rm -rf repo; git init -q -b main repo; cd repo; seq 9000 > numbers; git add .
        GIT_AUTHOR_DATE=2001-01-01T00:00Z GIT_COMMITTER_DATE=2001-01-01T00:00Z git -c user.name=n -c user.email=n@example.org commit -qm first
        sed -i 's/77/x/' numbers; git repack -qad; git diff --stat; git log --format=%H");
    same_traced(&lab, "sh script");
}

#[test]
fn cpython_with_threads() {
    let (_, lab) = (need!(installed("python3")), Lab::with(&[]));
    lab.write("script.py", "import hashlib, threading, zlib
results = [None] * 4
def work(index): results[index] = hashlib.sha1(zlib.compress(str([n * index for n in range(40000)]).encode())).hexdigest()
threads = [threading.Thread(target=work, args=(index,)) for index in range(4)]
[thread.start() for thread in threads]; [thread.join() for thread in threads]
print(results); raise SystemExit(5)");
    assert!(same_traced(&lab, "python3 script.py").total("threads") >= 5);
}

#[test]
fn node() {
    let (_, lab) = (need!(installed("node")), Lab::with(&[]));
    lab.write("script.js", "function hotLoop(n) { let sum = 0; for (let i = 0; i < n; i++) sum = (sum * 31 + i) | 0; return sum; }
        let all = []; for (let i = 0; i < 3000; i++) all.push({ value: hotLoop(10000 + i) });
        setTimeout(() => console.log(JSON.stringify(all).length, hotLoop('12')), 10);");
    let modules = same_traced(&lab, "node --perf-basic-prof --no-logfile-per-isolate script.js");
    assert!(modules.value("[jit]", "instructions") > 1e7);
    let threads = lab.report("--view functions --by thread");
    assert!(lab.report("").sum(|name| name.contains("hotLoop"), "instructions") > 1e7);
    let _ = std::fs::remove_file(format!("/tmp/perf-{}.map", threads.rows()[0]["pid"]));
}

#[test]
fn java() {
    let (compiler, lab) = (need!(installed("javac")), Lab::with(&[]));
    stdout_of(
        lab.command(compiler)
            .args(["-Xlint:all", "-Werror", "-d", "."])
            .arg(Scratch::source("Hot.java")),
    );
    assert!(same_traced(&lab, "java -XX:-UsePerfData Hot").value("[jit]", "instructions") > 1e7);
}

#[test]
fn go() {
    let (go, lab) = (need!(checker("bin/go")), Lab::with(&[]));
    stdout_of(lab.command(go).arg("build").arg(Scratch::source("workers.go")));
    same_traced(&lab, "./workers");
    let functions = lab.report("--view functions --function main.fibonacci");
    // Each of 15 to 22 takes twice its successor's Fibonacci number of calls, less one.
    let calls = 2.0 * f64::from(987 + 1597 + 2584 + 4181 + 6765 + 10946 + 17711 + 28657) - 8.0;
    // A call that finds its stack too small, or is to be preempted, starts again.
    functions.assert_within("main.fibonacci", "calls", calls..=calls + 500.0);
}

#[test]
fn rustc() {
    let lab = Lab::with(&[]);
    let compiler = stdout_of(std::process::Command::new("rustc").args(["--print", "sysroot"]));
    lab.write(
        "source.rs",
        "pub fn sum(values: &[u32]) -> u32 { let unused = 1; values.iter().sum() }",
    );
    same_traced(
        &lab,
        &format!("{}/bin/rustc -O --crate-type lib --emit asm=- source.rs", compiler.trim()),
    );
}

#[test]
fn stress_ng() {
    let (program, lab) = (need!(checker("bin/stress-ng")), Lab::with(&[]));
    let stressors = [
        "cpu 1 --cpu-ops 20",
        "fork 1 --fork-ops 20",
        "vfork 1 --vfork-ops 20",
        "pthread 1 --pthread-ops 100",
        "signal 1 --signal-ops 200",
        "sigfpe 1 --sigfpe-ops 200",
        "longjmp 1 --longjmp-ops 5",
        "context 1 --context-ops 5",
        "icache 1 --icache-ops 1",
        "mprotect 1 --mprotect-ops 200",
        "timer 1 --timer-ops 100 --timer-freq 500",
    ];
    let options: String = stressors.iter().map(|stressor| format!(" --{stressor}")).collect();
    lab.write(
        "script",
        format!("{} --quiet --verify --timeout 60 {options}; echo status $?", program.display()),
    );
    same_traced(&lab, "sh script");
    assert_eq!(lab.run("sh script"), "status 0\n");
}
