//! Whatever happens to coreglass, its target runs on.
//!
//! `COREGLASS_KILLS` says how often each way of recording is killed over each program. With
//! `COREGLASS_KILL_GUARDIAN` the guardian is killed too, and what is harmed is only counted.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::sync::mpsc;
use std::time::Duration;

use coreglass_testkit::{Scratch, checker, installed, need, stdout_of};

use crate::support::{Lab, Running, eventually};
use crate::trace::attach::{assert_ends_well, has_arena, is_traced, start_service};

const SHELL_LOOP: &str =
    "echo ready; until [ -e stop ]; do [ \"$(echo a | tr a b)\" = b ] || exit 9; done; echo ok";

fn packet(text: &str) -> String {
    format!("+${text}#{:02x}", text.bytes().fold(0, u8::wrapping_add))
}

fn guardian_of(lab: &Lab, recorder: &Running) -> String {
    let pid = recorder.0.id();
    let children = format!("$(cat /proc/{pid}/task/{pid}/children)");
    lab.run(&format!(
        "for it in {children}; do grep -qs cg- /proc/$it/comm && echo $it; done; true"
    ))
}

/// Kills coreglass at a moment that the `round` decides.
fn kill(lab: &Lab, recorder: &mut Running, round: u64) {
    let scattered = round.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
    // Most of what is delicate happens early.
    std::thread::sleep(Duration::from_micros(
        scattered % if round.is_multiple_of(2) { 60_000 } else { 600_000 },
    ));
    if std::env::var_os("COREGLASS_KILL_GUARDIAN").is_some() {
        // Both are stopped first, or one would see the other go.
        let both = format!("{} {}", guardian_of(lab, recorder).trim(), recorder.0.id());
        lab.run(&format!("kill -STOP {both}; kill -9 {both}"));
    }
    recorder.0.kill().unwrap();
    assert_eq!(recorder.exit_code(), None, "{}", recorder.error_line());
    if lab.path("coreglass.rec").exists() {
        lab.report("--view mix").assert_warns("incomplete");
    }
    lab.run("rm -f coreglass.rec");
}

/// Whether the program that writes to this process's output ends well once it is told to.
fn ends_well(lab: &Lab, running: &mut Running) -> bool {
    lab.write("stop", "");
    let (mut output, (tell, told)) = (running.0.stdout.take().unwrap(), mpsc::channel());
    std::thread::spawn(move || tell.send(std::io::read_to_string(&mut output).unwrap()));
    let said = told.recv_timeout(Duration::from_secs(60)).unwrap_or_default();
    lab.run("rm stop");
    said.ends_with("ok\n")
}

fn survives_kills(lab: &Lab, program: &str) {
    let rounds = std::env::var("COREGLASS_KILLS").map_or(2, |text| text.parse().unwrap());
    let start =
        |command: &str| Running::start(&mut lab.shell(&format!("ulimit -c 0; exec {command}")));
    for (way, seed) in
        ["trace -q -p", "serve -p", "trace -q --", "record -q --sampler ptrace -F 2000 --"]
            .into_iter()
            .zip(1..)
    {
        let mut harmed = Vec::new();
        for round in seed * 1000..seed * 1000 + rounds {
            let mut target = if way.ends_with("--") {
                let mut recorder = start(&format!("./coreglass {way} {program}"));
                while !lab.path("coreglass.rec").exists() {
                    std::thread::sleep(Duration::from_millis(1));
                }
                kill(lab, &mut recorder, round);
                recorder
            } else {
                let mut target = start(program);
                assert_eq!(target.line(), "ready");
                let mut recorder = start(&format!("./coreglass {way} {}", target.0.id()));
                let passed = Vec::from_iter((1..=64).map(|signal| format!("{signal:x}"))).join(";");
                let orders = packet(&format!("QPassSignals:{passed}")) + &packet("vCont;c");
                recorder.0.stdin.as_mut().unwrap().write_all(orders.as_bytes()).unwrap();
                kill(lab, &mut recorder, round);
                target
            };
            harmed.extend((!ends_well(lab, &mut target)).then_some(round));
        }
        println!("{way} {program}: {} of {rounds} harmed", harmed.len());
        assert!(
            harmed.is_empty() || std::env::var_os("COREGLASS_KILL_GUARDIAN").is_some(),
            "{way}: {harmed:?}"
        );
    }
}

#[test]
fn threaded_c_survives_kills() {
    survives_kills(&Lab::with(&["survivors/courier"]), "./courier");
}

#[test]
fn a_threaded_parent_of_many_children_survives_kills() {
    survives_kills(&Lab::with(&["survivors/parent"]), "./parent");
}

#[test]
fn a_forking_shell_survives_kills() {
    let lab = Lab::with(&[]);
    lab.write("loop", SHELL_LOOP);
    survives_kills(&lab, "sh loop");
}

#[test]
fn go_survives_kills() {
    let (go, lab) = (need!(checker("bin/go")), Lab::with(&[]));
    stdout_of(lab.command(go).arg("build").arg(Scratch::source("survivors/gophers.go")));
    survives_kills(&lab, "./gophers");
}

#[test]
fn the_jvm_survives_kills() {
    let (compiler, lab) = (need!(installed("javac")), Lab::with(&[]));
    stdout_of(lab.command(compiler).args(["-d", "."]).arg(Scratch::source("Sorters.java")));
    survives_kills(&lab, "java -XX:-UsePerfData -Xmx64m Sorters");
}

fn attach(lab: &Lab, service: &Running) -> Running {
    let script = format!("exec env --default-signal ./coreglass trace -q -p {}", service.0.id());
    let tracer = Running::start(lab.shell(&script).process_group(0));
    eventually(|| has_arena(service.0.id()));
    tracer
}

fn is_left_as_it_was(service: &Running) -> bool {
    !is_traced(service.0.id()) && !has_arena(service.0.id())
}

#[test]
fn a_tracer_that_is_suspended_lets_go_and_says_so() {
    let lab = Lab::with(&["service"]);
    let service = start_service(&lab);
    for (signal, said) in [("STOP", "coreglass was suspended"), ("TSTP", "the target runs on")] {
        let mut tracer = attach(&lab, &service);
        tracer.signal(signal);
        eventually(|| is_left_as_it_was(&service));
        eventually(|| lab.run(&format!("cat /proc/{}/stat", tracer.0.id())).contains(") T "));
        tracer.signal("CONT");
        assert!(tracer.error_line().contains(said));
        assert_eq!(tracer.exit_code(), Some(0));
        assert_eq!(lab.report("").has_caveat("abandoned"), signal == "STOP");
    }
    assert_ends_well(service);
}

#[test]
fn a_guardian_that_is_told_to_end_lets_go_first() {
    let lab = Lab::with(&["service"]);
    let service = start_service(&lab);
    let mut tracer = attach(&lab, &service);
    lab.run(&format!("kill {}", guardian_of(&lab, &tracer)));
    assert_eq!(tracer.exit_code(), Some(0));
    assert!(is_left_as_it_was(&service));
    lab.report("").assert_warns("guardian process was told to end");
    assert_ends_well(service);
}

#[test]
fn a_tracer_that_runs_out_of_memory_leaves_its_command_running() {
    let lab = Lab::with(&[]);
    lab.write("loop", SHELL_LOOP);
    let mut tracer =
        Running::start(&mut lab.shell("ulimit -c 0; exec ./coreglass trace -q sh loop"));
    assert_eq!(tracer.line(), "ready");
    lab.run(&format!("prlimit --pid {} --as=1000000", tracer.0.id()));
    std::thread::sleep(Duration::from_millis(500));
    assert!(ends_well(&lab, &mut tracer));
}

#[test]
fn a_killed_server_leaves_no_breakpoint_behind() {
    let lab = Lab::with(&[]);
    lab.build("service", &["-no-pie"]);
    let address = lab.run("nm service | grep ' mix$'")[..16].to_owned();
    let service = start_service(&lab);
    for engine in ["none", "software"] {
        let script = format!("exec ./coreglass serve --engine {engine} -p {}", service.0.id());
        let mut server = Running::start(&mut lab.shell(&script));
        let orders = [format!("Z0,{address},1"), "QPassSignals:e".into(), "vCont;c".into()];
        server
            .0
            .stdin
            .as_mut()
            .unwrap()
            .write_all(orders.map(|order| packet(&order)).concat().as_bytes())
            .unwrap();
        let mut replies =
            BufReader::new(server.0.stdout.take().unwrap()).split(b'#').map(Result::unwrap);
        let stop = String::from_utf8(replies.nth(2).unwrap()).unwrap();
        assert!(stop.contains("$T05"), "{stop}");
        drop(server);
        eventually(|| is_left_as_it_was(&service));
    }
    assert_ends_well(service);
}

#[test]
fn children_that_a_debugger_lets_go_cut_no_call_short() {
    let lab = Lab::with(&["behaviours/children_of_threads"]);
    for engine in ["none", "software"] {
        let script = format!("exec ./coreglass serve --engine {engine} -- ./children_of_threads");
        let mut server = Running::start(&mut lab.shell(&script));
        let orders = packet("QPassSignals:14;1c") + &packet("vCont;c");
        server.0.stdin.as_mut().unwrap().write_all(orders.as_bytes()).unwrap();
        let mut replies = BufReader::new(server.0.stdout.take().unwrap()).split(b'#');
        let end = String::from_utf8(replies.nth(1).unwrap().unwrap()).unwrap();
        assert!(end.contains("$W00"), "{end}");
    }
}
