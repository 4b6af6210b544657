//! What goes wrong in firmware must fail its gate, or have the gate refused.

use coreglass_testkit::firmware::Board;
use coreglass_testkit::need;

use super::Bench;

impl Bench {
    fn mishap(board: Board, flags: &str) -> Result<Self, String> {
        let bench = Self::with_freertos(board, "mishaps.c", flags)?;
        bench.guest("--stack");
        Ok(bench)
    }

    fn gate(&self, option: &str) -> (Option<i32>, String) {
        self.outcome(&format!("./coreglass report {option}"))
    }
}

#[test]
fn a_sleep_with_the_tick_off_lasts_as_many_ticks_as_the_kernel_counts() {
    let bench = need!(Bench::mishap(Board::CortexM3, "-DconfigUSE_TICKLESS_IDLE=1"));
    let tasks = bench.report("--view tasks");
    // It waits from tick 25 to tick 66.
    tasks.assert_within("high", "max_ns", 40.5e6..=41.5e6);
    tasks.assert_within("low", "share", 0.058..=0.064);
    assert_eq!(bench.gate("--deadline high=10ms").0, Some(3));
}

#[test]
fn a_task_is_late_from_the_tick_that_the_kernel_put_off() {
    for (board, flags) in [
        (Board::CortexM3, "-DSUSPENDS"),
        (Board::CortexM3, "-DSUSPENDS -O0"),
        (Board::Riscv32, "-DSUSPENDS"),
    ] {
        let bench = need!(Bench::mishap(board, flags));
        let worst_ns = bench.printed()[0];
        assert!(worst_ns > 4e6);
        bench.report("--view tasks").assert_within("high", "max_ns", worst_ns..=worst_ns * 1.02);
    }
}

#[test]
fn a_task_that_never_runs_misses_its_deadline() {
    let bench = need!(Bench::mishap(Board::CortexM3, "-DSTARVES"));
    let (code, error) = bench.gate("--deadline low=80ms");
    assert!(code == Some(3) && error.contains("was ready for 90"), "{error}");
    assert_eq!(bench.gate("--deadline low=95ms").0, Some(0));
    assert!(bench.run("./coreglass report").contains("1 task never ran"));
}

#[test]
fn an_inversion_is_by_the_priorities_of_its_time() {
    let bench = need!(Bench::mishap(Board::CortexM3, "-DRISES"));
    assert_eq!(bench.report("--view locks").value("first", "waits"), 2.0);
    assert_eq!(bench.report("--view tasks").value("high", "inversions"), 1.0);
}

#[test]
fn a_deadlock_is_called_one() {
    let bench = need!(Bench::mishap(Board::CortexM3, "-DDEADLOCKS"));
    let summary = bench.report("");
    assert!(summary.finding("deadlock").is_some_and(|source| source.ends_with("in high")));
    let finding = summary.0.to_string();
    assert!(
        finding.contains(
            "high waits for second, which low holds; low waits for first, which high holds"
        ),
        "{finding}"
    );
    assert_eq!(summary.finding("priority-inversion"), None);
}

#[test]
fn a_queue_in_the_memory_of_a_deleted_one_is_another() {
    let objects = need!(Bench::mishap(Board::CortexM3, "-DREMAKES")).report("--view objects");
    let levels = ["early", "late"].map(|name| ["peak", "last"].map(|key| objects.value(name, key)));
    assert_eq!(levels, [[9.0, 0.0], [2.0, 2.0]]);
}

#[test]
fn a_frame_that_is_used_through_another_register_counts_or_the_gate_is_refused() {
    for (board, flags) in [
        (Board::CortexM3, ""),
        (Board::CortexM3, "-O0"),
        (Board::Riscv32, ""),
        (Board::Riscv32, "-O0"),
    ] {
        let bench = need!(Bench::mishap(board, flags));
        let painted = bench.printed()[1];
        assert!(painted > 600.0);
        bench.report("--view tasks").assert_within("high", "stack_bytes", painted..=painted + 32.0);
        assert_eq!(bench.gate("--stack-limit high=1000").0, Some(0), "{board:?} {flags}");
        let (code, error) = bench.gate("--stack-limit low=500");
        let is_refused = code == Some(1) && error.contains("how far its stack pointer went");
        assert!(code == Some(3) || is_refused, "{board:?} {flags} {error}");
    }
}

#[test]
fn a_recording_that_began_late_has_its_tasks_apart_and_no_stack_limit() {
    let bench = need!(Bench::with_freertos(Board::CortexM3, "mishaps.c", "-DENDLESS"));
    let (code, error) =
        bench.guest("--stack --delay 500ms --max-size 100K").gate("--stack-limit high=2000");
    assert!(code == Some(1) && error.contains("from the start"), "{error}");
    let tasks = bench.report("--view tasks");
    assert_eq!(["high", "low"].map(|name| tasks.value(name, "priority")), [2.0, 1.0]);
}
