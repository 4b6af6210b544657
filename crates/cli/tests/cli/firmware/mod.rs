//! `coreglass guest`, and the traces of emulators.

mod embedded;
mod faults;
mod imports;
mod kernels;
mod machines;
mod mishaps;
mod objects;
mod processes;
mod releases;
mod rtos;
mod timeline;

use coreglass_testkit::firmware::Board;

use crate::support::{Folded, Lab, Report};

const ICOUNT: &str = "-icount shift=5,sleep=off";

/// A lab with `app.elf` in it, and the command that runs that.
struct Bench {
    lab: Lab,
    qemu: String,
}

impl std::ops::Deref for Bench {
    type Target = Lab;

    fn deref(&self) -> &Lab {
        &self.lab
    }
}

impl Bench {
    fn with_tasks(board: Board, flags: &str) -> Result<Self, String> {
        let lab = Lab::with(&[]);
        board.build_tasks(flags, &lab.path("app.elf"))?;
        Ok(Self { lab, qemu: format!("{} {ICOUNT} -kernel app.elf", board.qemu()?) })
    }

    /// Its console is the file `console`.
    fn with_freertos(board: Board, source: &str, flags: &str) -> Result<Self, String> {
        let lab = Lab::with(&[]);
        board.build_with_freertos(source, flags, &lab.path("app.elf"))?;
        let qemu = board.qemu()?.replace("-serial none", "-serial file:console");
        Ok(Self { lab, qemu: format!("{qemu} {ICOUNT} -kernel app.elf") })
    }

    fn alone(board: Board, source: &str, flags: &str) -> Result<Self, String> {
        let lab = Lab::with(&[]);
        board.build_alone(source, flags, &lab.path("app.elf"))?;
        Ok(Self { lab, qemu: format!("{} {ICOUNT} -kernel app.elf", board.qemu()?) })
    }

    /// `own_scheduler.c`, in which `middle` does this part of its usual work. `ours.txt` describes it.
    fn own_scheduler(percent: u32) -> Result<Self, String> {
        let bench =
            Self::alone(Board::Riscv64, "own_scheduler.c", &format!("-DPERCENT={percent}"))?;
        let description = "kernel = Ours\nsources = own_\nrunning = current\nname = label\npriority = rank\nurgent = low\n\
            state = flags\nready = state has 0x80\npassing = state is 0\n\
            waits-on = awaited\nmutex = lock.waiters\nholder = mutex.owner\nlocking = mutex.count has 0xff\n";
        bench.write("ours.txt", description);
        Ok(bench)
    }

    /// QEMU 7 gives no stack pointer, and has another name for one option.
    fn is_qemu_7(&self) -> bool {
        self.run(&format!("{} --version", self.qemu)).contains("version 7.")
    }

    /// A command that logs each instruction to `file`.
    fn single_steps(&self, file: &str) -> String {
        let option = if self.is_qemu_7() { "-singlestep" } else { "-accel tcg,one-insn-per-tb=on" };
        format!("{} {option} -d exec,nochain -D {file}", self.qemu)
    }

    /// The numbers that the firmware has printed.
    fn printed(&self) -> Vec<f64> {
        let text = String::from_utf8(self.read("console")).unwrap();
        text.split_whitespace().map(|word| word.parse().unwrap()).collect()
    }

    #[track_caller]
    fn guest(&self, options: &str) -> &Self {
        self.run(&format!("./coreglass guest -q {options} -- {}", self.qemu));
        self
    }
}

#[track_caller]
fn assert_calls(functions: &Report, expected: &[(&str, u32)]) {
    let found = Vec::from_iter(
        expected.iter().map(|&(name, _)| (name, functions.value(name, "calls") as u32)),
    );
    assert_eq!(found, expected, "{:#}", functions.0["warnings"]);
}

/// Every stack that has one of these functions on top starts as that one's chains do.
#[track_caller]
fn assert_chains(folded: &Folded, chains: &[&str]) {
    let leaf = |stack: &str| stack.rsplit(';').next().unwrap().to_owned();
    let watched = Vec::from_iter(chains.iter().map(|chain| leaf(chain)));
    let mut found = Vec::from_iter(
        folded.0.iter().map(|line| line.0.as_str()).filter(|stack| watched.contains(&leaf(stack))),
    );
    let mut chains = chains.to_vec();
    found.sort_unstable();
    chains.sort_unstable();
    assert_eq!(found, chains);
}

/// What two tasks that preempt one another must show, in our firmware and in the shared one.
#[track_caller]
fn assert_two_tasks(lab: &Lab, file: &str) {
    let calls =
        [("a_mid", 2000), ("a_leaf", 4000), ("b_mid", 2000), ("b_tail", 2000), ("b_leaf", 2000)];
    assert_calls(&lab.report(&format!("{file} --view functions")), &calls);
    assert_chains(
        &lab.folded(file),
        &[
            "task_a;task_a",
            "task_a;task_a;a_mid",
            "task_a;task_a;a_mid;a_leaf",
            "task_b;task_b",
            "task_b;task_b;b_mid",
            "task_b;task_b;b_mid;b_tail",
            "task_b;task_b;b_mid;b_leaf",
        ],
    );
}
