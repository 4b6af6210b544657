//! Each instruction set, with several CPUs, in user mode, and where QEMU takes no plugin.

use coreglass_testkit::firmware::Board;
use coreglass_testkit::{checker, need};

use super::{Bench, ICOUNT, assert_calls, assert_chains, assert_two_tasks};
use crate::support::Lab;

fn take_turns(board: Board, cpus: u32, flags: &str) {
    let lab = Lab::with(&[]);
    need!(board.build_bare(cpus, &lab.path("app.elf")));
    let image = if board == Board::X86_64 { "app.elf.bin" } else { "app.elf" };
    let qemu = need!(board.qemu());
    lab.run(&format!("./coreglass guest -q --elf app.elf --stop-at finish -- {qemu} {flags} -smp {cpus} -kernel {image}"));
    let calls = [
        ("ping_step", 50),
        ("pong_step", 50),
        ("serve", 50),
        ("fib", 50 * 15 + (cpus - 1) * 177),
        ("finish", 1),
    ];
    assert_calls(&lab.report("--view functions"), &calls);
    let chains = [
        "ping;ping;ping_step;yield;swap",
        "pong;pong;pong_step;yield;swap",
        "reset;reset;main;swap",
        "interrupt: trap;trap;serve",
    ];
    assert_chains(&lab.folded(""), &chains);
    let interrupts = lab.report("--view interrupts");
    assert_eq!(
        (interrupts.names(), interrupts.value("trap", "system_calls")),
        (vec!["trap"], 50.0)
    );
    assert!(!interrupts.warns("resume"), "{board:?}: {}", interrupts.0);
}

#[test]
fn tasks_that_switch_by_their_own_code_are_found_on_every_instruction_set() {
    for board in [Board::CortexA15, Board::Aarch64, Board::Riscv64, Board::X86_64] {
        take_turns(board, 1, "");
    }
}

#[test]
fn several_cpus_are_followed_in_turn_or_side_by_side() {
    for board in [Board::Aarch64, Board::Riscv64] {
        take_turns(board, 2, "-accel tcg,thread=multi");
        take_turns(board, 2, ICOUNT);
    }
}

/// Stands in for a QEMU that was built without plugins, as Debian's static ones are.
fn without_plugins(lab: &Lab, qemu: &str) -> String {
    let (program, arguments) = qemu.split_once(' ').unwrap_or((qemu, ""));
    let name = program.rsplit('/').next().unwrap();
    lab.write(
        "script",
        format!("#!/bin/sh\n[ \"$1\" = -plugin ] && exit 1\nexec {program} \"$@\"\n"),
    );
    lab.run(&format!("install script {name}"));
    format!("./{name} {arguments}")
}

#[test]
fn without_plugins_the_log_gives_the_same_and_says_so() {
    let bench = need!(Bench::with_tasks(Board::CortexM3, "-DSCENE=1"));
    // The log cannot give the kernel's name for its idle task.
    let as_logged = |(stack, count): (String, u64)| (stack.replace("IDLE;", "prvIdleTask;"), count);
    let mut by_plugin = Vec::from_iter(bench.guest("").folded("").0.into_iter().map(as_logged));
    by_plugin.sort_unstable();
    let (code, error) =
        bench.outcome(&format!("./coreglass guest -- {}", without_plugins(&bench, &bench.qemu)));
    assert!(
        code == Some(0) && error.contains("no plugin support, so its execution log"),
        "{error}"
    );
    assert!(bench.report("").method().contains("by its log"));
    assert_two_tasks(&bench, "");
    assert_eq!(bench.folded("").0, by_plugin);
}

#[cfg(target_arch = "x86_64")]
#[test]
fn a_process_is_followed_through_libraries_threads_and_signals() {
    let (lab, qemu) = (Lab::with(&[]), need!(checker("bin/qemu-x86_64")).display().to_string());
    lab.build("firmware/process", &[]);
    for (qemu, has_libraries) in [(qemu.clone(), true), (without_plugins(&lab, &qemu), false)] {
        assert_eq!(lab.outcome(&format!("./coreglass guest -q -- {qemu} ./process")).0, Some(7));
        let functions = lab.report("--view functions");
        assert_calls(
            &functions,
            &[("work", 3000), ("on_signal", 5), ("main", 1), ("after_jump", 1)],
        );
        assert_eq!(functions.value("qsort", "calls") > 0.0, has_libraries);
        assert_eq!(lab.report("--view interrupts").value("on_signal", "runs"), 5.0);
        let folded = lab.folded("");
        assert!(folded.0.iter().all(
            |(stack, _)| !stack.ends_with("after_jump") || stack.ends_with(";main;after_jump")
        ));
        assert_eq!(
            folded.0.iter().filter(|(stack, _)| stack.ends_with(";worker;work")).count(),
            2,
            "{folded:?}"
        );
    }
}

#[test]
fn a_foreign_process_is_named_and_stopped_at_a_function() {
    let (lab, qemu) = (Lab::with(&[]), need!(checker("bin/qemu-aarch64")));
    lab.build_with(need!(checker("bin/aarch64-cc")), "firmware/process.c", &["-static"]);
    lab.run(&format!(
        "./coreglass guest -q --stop-at on_signal -- {} ./process || true",
        qemu.display()
    ));
    assert_calls(
        &lab.report("--view functions"),
        &[("work", 3000), ("on_signal", 1), ("after_jump", 0)],
    );
}

fn main_loop(flags: &str) -> Result<Bench, String> {
    let bench = Bench::alone(Board::CortexM3, "loop.c", flags)?;
    bench.guest("--stop-at finish");
    Ok(bench)
}

#[test]
fn an_interrupt_just_after_an_odd_return_starts_no_task() {
    let bench = need!(main_loop("-mcpu=cortex-m0 -Os"));
    let tasks = bench.report("--view tasks");
    assert_eq!(tasks.rows().iter().filter(|row| row["kind"] == "task").count(), 1, "{}", tasks.0);
    assert!(tasks.value("[interrupts]", "runs") > 2000.0);
    assert_chains(
        &bench.folded(""),
        &["reset;reset;choose;work", "reset;reset;add", "reset;reset;attempt;escape"],
    );
}

#[test]
fn a_named_tick_times_sleep_and_a_threshold_outlasts_the_mask() {
    let bench = need!(main_loop("-DSLEEPY"));
    assert!(bench.report("--view tasks").method().contains("--tick"));
    bench.report("--view tasks --tick tick=1ms").assert_within("[idle]", "total_ns", 48e6..=50e6);
    bench.report("--tick tock=1ms").assert_warns("no handler is named tock");
    bench.report("--view interrupts --by masked").assert_within(
        "sections",
        "max_ns",
        1.2e5..=2.5e5,
    );
}

#[test]
fn a_threshold_from_a_register_masks_until_the_outer_section_ends() {
    let masked = need!(main_loop("-DSLEEPY")).report("--view interrupts --by masked");
    let step_ns = masked.value("sections", "max_ns") / 1000.0;
    masked.assert_within("raise", "max_ns", 1990.0 * step_ns..=2020.0 * step_ns);
    assert_eq!(masked.rows()[0]["max_caller"], "nested");
    assert!(!masked.0.to_string().contains("unknown value"), "{}", masked.0);
}

#[test]
fn a_store_to_a_device_is_of_its_own_instruction_and_of_no_stack() {
    let bench = need!(main_loop("-DSLEEPY"));
    let memory = bench.guest("--stop-at finish --stack").report("--view memory --function poke");
    assert_eq!(
        [memory.value("page 0xe000e000", "stores"), memory.value("stack: reset", "stores")],
        [1.0, 2.0]
    );
}

#[test]
fn code_that_copies_itself_keeps_its_names_and_qemus_start_is_no_sleep() {
    let (lab, qemu) = (Lab::with(&[]), need!(Board::Riscv64.qemu()));
    need!(Board::Riscv64.build_alone("moves.c", "", &lab.path("app.elf")));
    lab.run(&format!("./coreglass guest -q -- {qemu} -kernel app.elf"));
    assert_calls(&lab.report("--view functions"), &[("step", 301), ("in_the_copy", 1)]);
    // The program does sleep at its end, for as long as QEMU takes to turn off.
    let tasks = lab.report("--view tasks");
    assert_eq!(["max_at_ns", "runs"].map(|key| tasks.value("reset", key)), [0.0, 1.0]);
}
