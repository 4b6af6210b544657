//! Tracing a process that is already running, and leaving it as it was.

use std::fs;

use coreglass_testkit::guest::Guest;
use coreglass_testkit::{Scratch, need};

use crate::support::{Lab, Running, eventually, outcome};

pub fn start_service(lab: &Lab) -> Running {
    let mut service = Running::start(&mut lab.command("./service"));
    assert_eq!(service.line(), "ready");
    service
}

pub fn is_traced(pid: u32) -> bool {
    !fs::read_to_string(format!("/proc/{pid}/status")).unwrap().contains("TracerPid:\t0\n")
}

pub fn has_arena(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/maps")).unwrap().contains("memfd:")
}

#[track_caller]
pub fn assert_ends_well(mut service: Running) {
    drop(service.0.stdin.take());
    assert_eq!((service.line(), service.exit_code()), ("ok".into(), Some(0)));
}

#[test]
fn a_busy_process_is_traced_and_left_as_it_was() {
    let lab = Lab::with(&["service"]);
    let service = start_service(&lab);
    let pid = service.0.id();
    let state = || {
        lab.run(&format!("ls /proc/{pid}/fd; grep -E 'SigBlk|SigIgn|SigCgt' /proc/{pid}/status"))
    };
    let before = state();
    let report = lab.trace(&format!("-p {pid} --duration 400ms")).report("--view functions");
    report.assert_no_gap();
    assert!(report.value("request", "calls") > 10.0 && report.value("on_signal", "calls") > 0.0);
    assert!(report.value("serve", "total_share") > 0.5, "its callers are found from returns");
    assert!(!is_traced(pid) && !has_arena(pid));
    assert_eq!(state(), before);
    assert_ends_well(service);
}

#[test]
fn a_stopped_process_stays_stopped() {
    let lab = Lab::with(&[]);
    lab.build("service", &["-DGETS_STOPPED"]);
    let service = start_service(&lab);
    let is_stopped = || {
        lab.run(&format!("cat /proc/{}/task/*/stat", service.0.id()))
            .lines()
            .all(|line| line.contains(") T "))
    };
    service.signal("STOP");
    eventually(is_stopped);
    lab.trace(&format!("-p {} --duration 50ms", service.0.id()))
        .report("")
        .assert_warns("no instruction was traced");
    eventually(is_stopped);
    service.signal("CONT");
    let mut tracer =
        Running::start(&mut lab.shell(&format!("exec ./coreglass trace -q -p {}", service.0.id())));
    eventually(|| has_arena(service.0.id()));
    service.signal("STOP");
    std::thread::sleep(std::time::Duration::from_millis(100));
    tracer.signal("TERM");
    assert_eq!(tracer.exit_code(), Some(0));
    eventually(is_stopped);
    assert!(!has_arena(service.0.id()));
    service.signal("CONT");
    assert_ends_well(service);
}

#[test]
fn what_cannot_be_traced_is_refused_by_name_and_not_touched() {
    let lab = Lab::with(&["service"]);
    for source in ["untraceable/seccomp.c", "untraceable/sequences.c"] {
        lab.build_with("cc", source, &[]);
    }
    let mut sandboxed = Running::start(&mut lab.shell("exec ./seccomp wait"));
    assert_eq!(sandboxed.line(), "ok");
    let mut header = lab.read("service");
    header[4] = 1;
    lab.write("narrow", header);
    lab.run("chmod +x narrow");
    let service = start_service(&lab);
    let _first = Running::start(
        &mut lab.shell(&format!("exec ./coreglass trace -o first.rec -p {}", service.0.id())),
    );
    eventually(|| is_traced(service.0.id()));
    for (target, reason) in [
        (format!("-p {}", sandboxed.0.id()), "seccomp filter"),
        (format!("-p {}", service.0.id()), "traced by"),
        ("./sequences".into(), "rseq"),
        ("./narrow".into(), "32-bit"),
    ] {
        let (code, complaint) = lab.outcome(&format!("./coreglass trace {target}"));
        assert!(code == Some(125) && complaint.contains(reason), "{complaint}");
    }
    assert!(!lab.path("coreglass.rec").exists());
    drop(sandboxed.0.stdin.take());
    assert_eq!(sandboxed.exit_code(), Some(0));
}

#[test]
fn blocked_calls_last_across_attaching_and_letting_go() {
    let lab = Lab::with(&["behaviours/blocked_calls"]);
    let mut target = Running::start(&mut lab.shell("exec ./blocked_calls 4000 2>&1"));
    assert_eq!(target.line(), "ready");
    lab.trace(&format!("-p {} --duration 300ms", target.0.id()));
    assert_eq!((target.line(), target.exit_code()), ("ok".into(), Some(0)));
}

#[test]
fn a_guardian_that_stays_for_a_timeout_makes_way_for_the_next() {
    let lab = Lab::with(&[]);
    let source = "#include <signal.h>\n#include <stdio.h>\nint main(void) { sigset_t none; sigemptyset(&none); puts(\"ready\"); fflush(stdout); \
        return sigtimedwait(&none, 0, &(struct timespec){1000, 0}); }";
    lab.compile("waiter", "", source);
    let mut target = Running::start(&mut lab.command("./waiter"));
    assert_eq!(target.line(), "ready");
    let pid = target.0.id();
    eventually(|| lab.run(&format!("cat /proc/{pid}/stat")).contains(") S "));
    for _ in 0..2 {
        lab.trace(&format!("-p {pid} --duration 20ms"));
        assert!(is_traced(pid) && !has_arena(pid));
    }
    assert!(target.0.try_wait().unwrap().is_none());
}

#[test]
fn a_service_whose_filter_allows_our_calls_is_traced() {
    need!(
        coreglass_testkit::is_root().then_some(()).ok_or("only root may read a filter".to_owned())
    );
    let lab = Lab::with(&["service", "behaviours/filtered"]);
    let mut service = Running::start(&mut lab.shell("exec ./filtered ./service"));
    assert_eq!(service.line(), "ready");
    let report =
        lab.trace(&format!("-p {} --duration 200ms", service.0.id())).report("--view functions");
    report.assert_no_gap();
    assert!(report.value("request", "calls") > 0.0);
    assert_ends_well(service);
}

#[test]
fn a_set_uid_program_keeps_its_privileges() {
    let user =
        need!(Scratch::ordinary_user().ok_or("only root can make a set-uid program".to_owned()));
    let lab = Lab::with(&[]);
    lab.run("cp /usr/bin/id raised && chmod 4755 raised");
    let as_user = |script: &str| outcome(&mut lab.shell_as(Some(user), script));
    let alone = as_user("./raised -u >&2").1;
    assert_eq!(as_user("./coreglass trace -q sh -c './raised -u; true' >&2").1, alone);
    lab.report("").assert_warns("set-uid");
    assert!(as_user("./coreglass trace ./raised").1.contains("set-uid"));
}

#[test]
fn under_yama_a_launch_works_and_a_refused_attach_names_the_setting() {
    let (guest, lab) = (need!(Guest::x86_64()), Lab::with(&[]));
    lab.run("mkdir small && strip -o small/coreglass coreglass");
    guest.install_with_libraries(&lab.path("small/coreglass"));
    guest.install(&lab.build("shapes", &["-static", "-DSTATIC"]));
    guest.install(&lab.build_with("cc", "behaviours/faults.c", &["-static"]));
    let shown = guest.run(
        "echo 1 > /proc/sys/kernel/yama/ptrace_scope
        as_user coreglass trace -q shapes recursion 15; show launched coreglass report --format json
        show delayed as_user coreglass trace --delay 100ms sleep 5
        show faults as_user coreglass trace -q faults
        su user -c 'exec sleep 600' & sleep 1
        show refused as_user coreglass trace -p $!",
    );
    assert_eq!(
        crate::support::Report::parse(&shown["launched"]).value("fibonacci", "calls"),
        1973.0
    );
    assert!(shown["delayed"].contains("Wrote coreglass.rec"), "{}", shown["delayed"]);
    assert_eq!(shown["faults"], "ok\n");
    assert!(shown["refused"].contains("kernel.yama.ptrace_scope is 1"), "{}", shown["refused"]);
}

#[test]
fn attaching_to_a_process_that_is_in_exec_does_not_hang() {
    let lab = Lab::with(&["reexec"]);
    let mut target = Running::start(&mut lab.command("./reexec"));
    for _ in 0..40 {
        let (code, said) = lab.outcome(&format!(
            "timeout -s KILL 60 ./coreglass trace -q --counts --duration 2ms -p {}",
            target.0.id()
        ));
        assert!(matches!(code, Some(0 | 125)), "{code:?} {said}");
    }
    assert!(target.0.try_wait().unwrap().is_none() && !is_traced(target.0.id()));
}
