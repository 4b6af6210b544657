//! What a guest's kernel says of its tasks, against what the firmware measures of itself.

use coreglass_testkit::firmware::Board;
use coreglass_testkit::need;

use super::Bench;
use crate::support::Report;

const NAMES: [&str; 4] = ["alpha", "beta", "gamma", "delta"];

impl Bench {
    fn periodic(board: Board, flags: &str) -> Result<Self, String> {
        Self::with_freertos(board, "periodic.c", flags)
    }

    /// For each task: its priority, deadline, responses, misses, near misses, worst response and painted stack.
    fn truth(&self) -> [[f64; 7]; 4] {
        self.printed().as_chunks().0.try_into().unwrap()
    }
}

#[test]
fn misses_worst_responses_and_stacks_are_those_that_the_firmware_measures() {
    let (mut misses, mut blocked_ns) = (0.0, 0.0);
    for (board, seed) in
        [Board::CortexM3, Board::CortexM4f, Board::Riscv32].into_iter().cycle().zip(1..=6)
    {
        let bench = need!(Bench::periodic(board, &format!("-DSEED={seed}")));
        let truth = bench.guest("--stack").truth();
        let deadlines =
            NAMES.iter().zip(truth).map(|(name, own)| format!("--deadline {name}={}ns ", own[1]));
        let command = format!(
            "./coreglass report --view tasks --format json {}",
            String::from_iter(deadlines)
        );
        let tasks = Report::parse(&bench.run(&format!("{command} || test $? = 3")));
        for (name, [priority, _, responses, missed, nearly_missed, worst_ns, painted]) in
            NAMES.into_iter().zip(truth)
        {
            let found = ["priority", "responses"].map(|key| tasks.value(name, key));
            // The firmware does not count the job in which a task starts.
            assert_eq!(found, [priority, responses + 1.0], "{board:?} {seed} {name}");
            tasks.assert_within(name, "missed", missed..=missed + nearly_missed);
            // The paint does not show a frame that nothing writes to, but the stack pointer does.
            let deepest =
                if name == "beta" && !bench.is_qemu_7() { painted.max(768.0) } else { painted };
            tasks.assert_within(name, "stack_bytes", painted..=deepest + 32.0);
            tasks.assert_within(name, "max_ns", worst_ns..=worst_ns * 1.02);
            (misses, blocked_ns) = (misses + missed, blocked_ns + tasks.value(name, "blocked_ns"));
        }
        assert_eq!(tasks.value("delta", "blocked_ns"), 0.0);
        let idle = tasks.rows().iter().find(|row| row["kind"] == "idle").unwrap();
        assert!(idle["name"] == "IDLE" && idle["share"].as_f64() > Some(0.3), "{idle}");
    }
    assert!(misses > 0.0 && blocked_ns > 0.0);
}

#[test]
fn a_kernel_that_cannot_be_followed_gives_the_answer_from_addresses_and_a_note() {
    let bench = need!(Bench::periodic(Board::CortexM3, "-DSEED=1"));
    let freertos = include_str!("../../../../capture/guest/kernels/freertos.txt");
    let with = |old: &str, new: &str| {
        std::fs::write(bench.path("own.txt"), freertos.replace(old, new)).unwrap();
        bench.guest("--kernel own.txt").report("--view tasks")
    };
    let assert_estimated = |tasks: Report, note: &str| {
        tasks.assert_warns(note);
        assert!(tasks.value("periodic #4", "runs") > 10.0);
        let (code, error) = bench.outcome("./coreglass report --deadline periodic=1s");
        assert!(
            code == Some(1) && error.contains("only estimated") && error.contains(note),
            "{error}"
        );
        assert!(
            tasks.rows().iter().all(|row| row["basis"] != "kernel" && row["priority"].is_null())
        );
    };
    assert_eq!(
        with("FreeRTOS", "Ours").rows().iter().filter(|row| row["basis"] == "kernel").count(),
        5
    );
    assert_estimated(with("xStateListItem", "xNewerItem"), "does not fit \"state = xNewerItem");
    assert_estimated(with("in pxReadyTasksLists", "in xDelayedTaskList1"), "contradict");
    need!(Board::CortexM3.build_with_freertos(
        "periodic.c",
        "-DSEED=1 -g0",
        &bench.path("app.elf")
    ));
    assert_estimated(bench.guest("").report("--view tasks"), "build it with -g");

    std::fs::write(bench.path("own.txt"), "kernel = Ours\nredy = state is 0\n").unwrap();
    let (code, error) =
        bench.outcome(&format!("./coreglass guest --kernel own.txt -- {}", bench.qemu));
    assert!(code == Some(125) && error.contains("line 2 has the unknown key redy"), "{error}");
}

#[test]
fn an_idle_task_that_spins_hides_no_regression_from_the_gate() {
    let bench = need!(Bench::periodic(Board::CortexM3, "-DSEED=1"));
    bench.guest("-o usual.rec");
    let flags = "-DSEED=1 -DPERCENT=110";
    need!(Board::CortexM3.build_with_freertos("periodic.c", flags, &bench.path("app.elf")));
    let status =
        |new| bench.outcome(&format!("./coreglass diff usual.rec {new} --fail-above 5%")).0;
    bench.guest("-o slower.rec");
    assert_eq!(["usual.rec", "slower.rec"].map(status), [Some(0), Some(3)]);
}

#[test]
fn a_users_own_kernel_is_followed_and_its_spinning_in_a_handler_is_idle() {
    for flags in ["", "-DADOPTED"] {
        let lab = need!(Bench::alone(Board::CortexM3, "own_kernel.c", flags));
        let description = "\u{feff}kernel = Ours\r\nsources = own_\r\nrunning = current # A pointer.\r\n\
                           name = label\r\npriority = rank\r\nstate = waits\r\nready = state is 0";
        lab.write("ours.txt", description);
        let tasks = lab.guest("--kernel ours.txt --stop-at finish --stack").report("--view tasks");
        assert_eq!(["high", "low"].map(|name| tasks.value(name, "priority")), [7.0, 3.0]);
        assert_eq!(["high", "low"].map(|name| tasks.value(name, "responses")), [11.0, 41.0]);
        // Ten times, `low` waits for 9,400 instructions of `high` before its own 3,120.
        tasks.assert_within("low", "max_ns", 400e3..=408e3);
        tasks.assert_within("low", "max_running_ns", 99e3..=102e3);
        tasks.assert_within("low", "max_waiting_ns", 300e3..=306e3);
        tasks.assert_within("low", "ready_ns", 3.0e6..=3.2e6);
        tasks.assert_within("low", "stack_bytes", 64.0..=96.0);
        tasks.assert_within("[idle]", "share", 0.81..=0.83);
        assert_eq!(tasks.value("reset", "runs"), 1.0);
        lab.report("--view interrupts").assert_within("switch_tasks", "max_ns", 500.0..=2e3);
        let (code, error) = lab.outcome("./coreglass report --deadline low=200us");
        assert!(code == Some(3) && error.contains("in 10 of 41 responses"), "{error}");
        assert_eq!(lab.report("").finding("starved-task"), None);
    }
}

#[test]
fn a_handler_that_jumps_to_a_scheduler_is_over_and_the_scheduler_is_idle() {
    let bench = need!(Bench::own_scheduler(100));
    for (options, names) in [("--kernel ours.txt", "kernel"), ("", "estimated")] {
        let tasks = bench.guest(&format!("{options} --stack")).report("--view tasks");
        assert_eq!(tasks.names(), ["low", "[idle]", "middle", "high", "[interrupts]", "reset"]);
        assert_eq!(tasks.rows()[0]["basis"], names);
        assert_eq!(tasks.value("[interrupts]", "runs"), 40.0);
        tasks.assert_within("[idle]", "total_ns", 14.6e6..=15e6);
        // A frame of 256 bytes, under those of two functions.
        tasks.assert_within("low", "stack_bytes", 272.0..=368.0);
        assert_eq!(bench.report("").finding("masked"), None);
        assert_eq!(tasks.0["warnings"], serde_json::json!([]));
    }
}

#[test]
fn a_scheduler_that_spins_hides_no_regression_from_the_gate() {
    let (usual, slower) = (need!(Bench::own_scheduler(100)), need!(Bench::own_scheduler(125)));
    let baseline = usual.guest("").path("coreglass.rec");
    let status = |bench: &Bench, limit| {
        bench
            .outcome(&format!(
                "./coreglass diff {} coreglass.rec --fail-above {limit}",
                baseline.display()
            ))
            .0
    };
    // It is a quarter of 1 ms in every 2.6 ms of work.
    assert_eq!(
        [status(&usual, "1%"), status(slower.guest(""), "9%"), status(&slower, "10%")],
        [Some(0), Some(3), Some(0)]
    );
}
