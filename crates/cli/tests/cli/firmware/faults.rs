//! How a guest's run ends, and what goes wrong around it.

use coreglass_testkit::firmware::Board;
use coreglass_testkit::need;

use super::{Bench, assert_two_tasks};
use crate::support::{Running, eventually};

fn endless() -> Result<Bench, String> {
    Bench::with_tasks(Board::CortexM3, "-DSCENE=1 -DENDLESS")
}

#[test]
fn firmware_that_never_exits_is_ended_by_a_function_a_time_or_a_size() {
    let bench = need!(endless());
    let first = bench.guest("--stop-at finish").report("--view functions");
    assert_eq!(
        (first.value("finish", "calls"), &first),
        (1.0, &bench.guest("--stop-at finish").report("--view functions"))
    );
    assert_two_tasks(bench.guest("--duration 3s"), "");
    // The smaller is full before the code that runs first has been described.
    for limit in [4 << 10, 64 << 10] {
        bench.guest(&format!("--max-size {limit}")).report("").assert_warns("--max-size");
        let size = bench.read("coreglass.rec").len();
        assert!((limit / 2..=limit).contains(&size), "{size} bytes of {limit}");
    }
    let late = bench.guest("--delay 3s --duration 200ms").report("--view functions");
    assert!(
        late.value("a_mid", "calls") == 0.0 && late.value("xPortSysTickHandler", "calls") > 0.0
    );
}

#[test]
fn a_recording_opens_whatever_ends_qemu() {
    let bench = need!(endless());
    for (signal, to_qemu, status) in [("KILL", true, 137), ("ABRT", true, 134), ("INT", false, 0)] {
        bench.run("rm -f coreglass.rec");
        let script = format!(
            "ulimit -c 0; exec ./coreglass guest -q --flush -- {} -pidfile pid",
            bench.qemu
        );
        let mut running = Running::start(&mut bench.shell(&script));
        eventually(|| {
            bench.outcome("./coreglass report --view functions --format csv | grep -q ^finish").0
                == Some(0)
        });
        match to_qemu {
            true => drop(bench.run(&format!("kill -{signal} $(cat pid)"))),
            false => running.signal(signal),
        }
        assert_eq!(running.exit_code(), Some(status));
        assert_two_tasks(&bench, "");
        assert!(!bench.report("").warns("incomplete"));
    }
}

#[test]
fn qemu_runs_on_if_the_recorder_is_killed() {
    let bench = need!(Bench::with_tasks(Board::CortexM3, "-DSCENE=1 -DROUNDS=2000000"));
    bench.write(
        "qemu-late",
        format!("#!/bin/sh\n{} \"$@\"\ncase $* in *log=*) echo $? > status;; esac\n", bench.qemu),
    );
    bench.run("install qemu-late qemu-system-arm");
    let mut running = Running::start(
        &mut bench.shell("exec ./coreglass guest -q --flush --elf app.elf -- ./qemu-system-arm"),
    );
    eventually(|| bench.outcome("./coreglass report --format csv | grep -q a_leaf").0 == Some(0));
    running.signal("KILL");
    running.exit_code();
    eventually(|| std::fs::read(bench.path("status")).is_ok_and(|status| status == b"0\n"));
    assert!(bench.report("").total("instructions") > 0);
}

#[test]
fn a_stripped_or_wrong_elf_gives_one_warning() {
    let bench = need!(Bench::with_tasks(Board::CortexM3, "-DSCENE=1"));
    need!(Board::CortexM3.build_tasks("-DSCENE=2 -O1", &bench.path("other.elf")));
    need!(Board::CortexM3.build_tasks("-DSCENE=1 -s", &bench.path("stripped.elf")));
    let instructions = bench.guest("").report("").total("instructions");
    bench
        .run(&format!("./coreglass guest -q -- {}", bench.qemu.replace("app.elf", "stripped.elf")));
    let tasks = bench.report("--view tasks");
    assert_eq!(
        (tasks.total("instructions"), tasks.0["warnings"].as_array().unwrap().len()),
        (instructions, 1),
        "{}",
        tasks.0
    );
    tasks.assert_warns("stripped");
    assert_eq!(tasks.rows().iter().filter(|row| row["kind"] == "task").count(), 4);
    bench.run(&format!(
        "./coreglass guest -q --elf app.elf -- {}",
        bench.qemu.replace("app.elf", "stripped.elf")
    ));
    assert_two_tasks(&bench, "");
    bench.guest("--elf other.elf").report("").assert_warns("other.elf is not the program that ran");
}

#[test]
fn what_cannot_be_profiled_is_refused_before_it_runs() {
    let bench = need!(endless());
    let qemu = &bench.qemu;
    for (arguments, status, cause) in [
        (format!("--stop-at nowhere -- {qemu}"), 125, "no function named nowhere"),
        (format!("--elf missing.elf -- {qemu}"), 125, "missing.elf"),
        (format!("--elf /bin/sh -- {qemu}"), 125, "not 32-bit Arm"),
        (format!("-- {qemu} -enable-kvm"), 125, "-accel tcg"),
        (format!("--deadline soon -- {qemu}"), 2, "control=2ms"),
        ("-- true".into(), 125, "it is not QEMU"),
        ("-- qemu-system-nothing".into(), 127, "cannot run"),
    ] {
        let (code, error) = bench.outcome(&format!("./coreglass guest {arguments}"));
        assert!(code == Some(status) && error.contains(cause), "{arguments}: {code:?} {error}");
        assert!(!bench.path("coreglass.rec").exists());
    }
}
