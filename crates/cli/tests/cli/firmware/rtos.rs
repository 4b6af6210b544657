//! FreeRTOS under QEMU: the right stack for every task and interrupt, and what follows from that.

use coreglass_testkit::firmware::Board;
use coreglass_testkit::need;

use super::{Bench, assert_calls, assert_chains, assert_two_tasks};

const BOARDS: [Board; 3] = [Board::CortexM3, Board::Riscv32, Board::Riscv64];
/// With `-icount shift=5`.
const INSTRUCTION_NS: f64 = 32.0;

#[test]
fn two_tasks_keep_their_own_stacks_and_two_runs_report_the_same() {
    for board in BOARDS {
        let bench = need!(Bench::with_tasks(board, "-DSCENE=1"));
        assert_two_tasks(bench.guest(""), "");
        let tasks = bench.report("--view tasks");
        assert!(tasks.value("task_a", "runs") > 3.0 && !tasks.warns("resume"), "{}", tasks.0);
        assert!((tasks.sum(|_| true, "share") - 1.0).abs() < 1e-6);
        let reports = "for view in summary tasks interrupts functions calls mix; do ./coreglass report --view $view; done";
        let first = bench.run(reports);
        assert_eq!(first, bench.guest("").run(reports));
    }
}

#[test]
fn every_instruction_that_qemu_logs_is_counted_once() {
    for board in BOARDS {
        let bench = need!(Bench::with_tasks(board, "-DSCENE=1 -DROUNDS=300"));
        bench.run(&bench.single_steps("single.log"));
        let log = String::from_utf8(bench.read("single.log")).unwrap();
        let count = |text| log.lines().filter(|line| line.contains(text)).count() as u64;
        let ran = count("Trace") - count("Stopped execution") - count("rewound");
        // The block that turns the power off may end with an instruction that never ran.
        let (reset_rom, unrun) = if board == Board::CortexM3 { (0, 0) } else { (6, 1) };
        let counted = bench.guest("").report("").total("instructions") + reset_rom;
        assert!((ran..=ran + unrun).contains(&counted), "{board:?}: {counted} of {ran}");
    }
}

fn assert_shared_functions(bench: &Bench, file: &str) {
    let calls = [
        ("by_the_left", 10),
        ("by_the_right", 10),
        ("a_mid", 9000),
        ("deep", 20),
        ("inner_work", 25),
        ("outer_work", 25),
    ];
    assert_calls(&bench.report(&format!("{file} --view functions")), &calls);
    assert_chains(
        &bench.folded(file),
        &[
            "left;left;by_the_left;crunch",
            "right;right;by_the_right;crunch",
            "control;control;crunch",
            "control;control;hold_off;crunch",
            "control;control;deep;a_leaf",
            "twin;twin;a_mid;a_leaf",
            "twin #2;twin;a_mid;a_leaf",
        ],
    );
    let inner = bench.folded(file).0.into_iter().filter(|line| line.0.ends_with("inner_work"));
    assert!(inner.map(|line| line.0).all(|stack| stack.starts_with("interrupt: inner_handler;")));
}

#[test]
fn tasks_that_run_the_same_function_are_told_apart() {
    for board in BOARDS {
        let bench = need!(Bench::with_tasks(board, "-DSCENE=2"));
        assert_shared_functions(bench.guest(""), "");
        let calls = |task| {
            bench.report(&format!("--view functions --thread '{task}'")).value("a_mid", "calls")
        };
        let mut twins = [calls("twin"), calls("twin #2")];
        twins.sort_by(f64::total_cmp);
        assert_eq!(twins, [3000.0, 6000.0], "{board:?}");
        let crunch = |task| {
            bench.folded(&format!("--thread {task}")).count(|stack| stack.ends_with("crunch"))
                as f64
        };
        assert!((crunch("right") / crunch("left") - 1.4).abs() < 1e-4, "{board:?}");
        assert!(!bench.report("").warns("resume"));
    }
}

#[test]
fn from_addresses_alone_no_task_gets_anothers_frames_and_doubts_are_counted() {
    for board in BOARDS {
        let bench = need!(Bench::with_tasks(board, "-DSCENE=2"));
        bench.run(&format!("{} -d in_asm,exec,nochain -D qemu.log", bench.qemu));
        assert_shared_functions(&bench, "qemu.log --elf app.elf");
        bench.report("qemu.log --elf app.elf").assert_warns("could be of more than one task");
    }
}

#[test]
fn nested_interrupts_are_counted_and_timed() {
    for (board, outer) in
        [(Board::CortexM3, "outer_handler"), (Board::Riscv32, "freertos_risc_v_trap_handler")]
    {
        let bench = need!(Bench::with_tasks(board, "-DSCENE=2"));
        let interrupts = bench.guest("").report("--view interrupts");
        assert_eq!(interrupts.value("inner_handler", "runs"), 25.0);
        let own = bench.folded("").count(|stack| stack.starts_with("interrupt: inner_handler;"));
        assert_eq!(interrupts.value("inner_handler", "max_ns"), own as f64 / 25.0 * INSTRUCTION_NS);
        assert!(interrupts.value(outer, "max_ns") > interrupts.value("inner_handler", "max_ns"));
        assert!(
            bench
                .report("--view interrupts --by callee")
                .names()
                .iter()
                .any(|line| line.contains(" > "))
        );
        let cut = bench.report("--view interrupts --max-nesting 1");
        cut.assert_warns("more than 1 interrupt");
        assert!(cut.total("instructions") < interrupts.total("instructions") / 10);
    }
}

#[test]
fn responses_deadlines_masks_and_sleep_are_measured() {
    for board in [Board::CortexM3, Board::Riscv32] {
        let bench = need!(Bench::with_tasks(board, "-DSCENE=2"));
        let tasks = bench.guest("").report("--view tasks");
        let step_ns = bench.folded("").count(|stack| stack.contains("hold_off;crunch")) as f64
            / 1500.0
            * INSTRUCTION_NS;
        tasks.assert_within("control", "max_ns", 10_000.0 * step_ns..=11_000.0 * step_ns);
        tasks.assert_within("control", "p50_ns", 1_000.0 * step_ns..=1_600.0 * step_ns);
        let boot_ns = tasks.value("reset", "total_ns");
        tasks.assert_within("control", "max_at_ns", boot_ns + 38.5e6..=boot_ns + 39.5e6);
        // The last task waits for five ticks, and those before it for fewer.
        tasks.assert_within("[idle]", "total_ns", 3.9e6..=25e6);
        let masked = bench.report("--view interrupts --by masked --thread control");
        assert!(
            (1500.0 * step_ns..1550.0 * step_ns)
                .contains(&masked.rows()[0]["max_ns"].as_f64().unwrap()),
            "{}",
            masked.0
        );
        assert_eq!(
            bench.outcome("./coreglass report --view tasks --deadline control=2ms").0,
            Some(0)
        );
        let (code, error) =
            bench.outcome("./coreglass report --view tasks --deadline control=400us");
        assert!(
            code == Some(3) && error.contains("control missed its deadline of 400.0 us in 1 of"),
            "{error}"
        );
        let (code, error) = bench.outcome("./coreglass report --deadline nobody=1ms");
        assert!(code == Some(3) && error.contains("no task that ran is named nobody"), "{error}");
        let slower = bench.report("--view tasks --mips 15.625");
        assert_eq!(slower.value("left", "total_ns"), 2.0 * tasks.value("left", "total_ns"));
    }
}

#[test]
fn stacks_and_memory_are_shown_on_request() {
    for board in [Board::CortexM3, Board::Riscv32] {
        let bench = need!(Bench::with_tasks(board, "-DSCENE=2"));
        assert!(
            bench
                .guest("")
                .outcome("./coreglass report --view memory")
                .1
                .contains("guest --memory")
        );
        assert!(bench.report("--view tasks").rows().iter().all(|row| row["stack_bytes"].is_null()));
        let (code, error) = bench.outcome("./coreglass report --stack-limit control=1K");
        assert!(code == Some(1) && error.contains("guest --stack"), "{error}");
        let tasks = bench.guest("--stack").report("--view tasks");
        tasks.assert_within("control", "stack_bytes", 400.0..=520.0);
        // `left` is preempted two small frames deep, and all its registers are saved under those.
        let saved = if board == Board::CortexM3 { 64.0 } else { 124.0 };
        tasks.assert_within("left", "stack_bytes", saved + 8.0..=saved + 48.0);
        let bytes = tasks.value("control", "stack_bytes");
        let limited =
            |most| bench.outcome(&format!("./coreglass report --stack-limit control={most}")).0;
        assert_eq!([bytes, bytes - 1.0].map(limited), [Some(0), Some(3)]);
        let memory = bench.report("--view memory --thread left");
        assert_eq!([memory.value("sink", "loads"), memory.value("sink", "stores")], [10.0; 2]);
        assert!(memory.value("stack: left", "stores") >= 10.0, "{}", memory.0);
        assert!(bench.report("--view mix").value("branch", "share") > 0.1);
    }
}

#[test]
fn a_long_handler_is_found_to_starve_a_task_and_a_short_one_is_not() {
    for (steps, source) in [(100, None), (6000, Some("in xPortSysTickHandler"))] {
        let bench =
            need!(Bench::with_tasks(Board::CortexM3, &format!("-DSCENE=1 -DTICK_STEPS={steps}")));
        let summary = bench.guest("").report("");
        let found = summary.finding("starved-task").map(|claim| claim.split_once(' ').unwrap().1);
        assert_eq!(found, source, "{:?}", summary.names());
    }
}
