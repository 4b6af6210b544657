//! Running, timing and printing.

use std::fs;
use std::path::Path;

use coreglass_testkit::{Scratch, checker, stdout_of};
use serde_json::Value;

/// What a command and its children used.
#[derive(Clone, Copy)]
pub struct Usage {
    pub wall_s: f64,
    pub cpu_s: f64,
    pub peak_mib: f64,
}

/// A folder that holds `./coreglass`, `./perf` and the test programs, for any user to run.
pub struct Bench {
    pub scratch: Scratch,
}

impl Bench {
    pub fn new() -> Result<Self, String> {
        let scratch = Scratch::default();
        fs::copy(env!("CARGO_BIN_EXE_coreglass"), scratch.path("coreglass")).unwrap();
        fs::copy(checker("debian/root/usr/bin/perf")?, scratch.path("perf")).unwrap();
        let libraries = checker("debian/root/usr/lib/x86_64-linux-gnu")?;
        // The cache may be in a home folder that other users cannot enter.
        stdout_of(
            scratch
                .shell("mkdir lib && find \"$0\" -maxdepth 1 -name '*.so*' -exec cp -a {} lib ';'")
                .arg(libraries),
        );
        for program in ["stopwatch", "threads", "loops", "calls"] {
            scratch.build(program, &[]);
        }
        Ok(Self { scratch })
    }

    /// Runs a script as the user who runs the benchmarks.
    pub fn run(&self, script: &str) -> String {
        stdout_of(self.scratch.shell(script).env("LD_LIBRARY_PATH", self.scratch.path("lib")))
    }

    /// Runs a script as an ordinary user under `ulimit -l 64`.
    pub fn run_unprivileged(&self, user: Option<u32>, script: &str) -> String {
        stdout_of(
            self.scratch.shell_as(user, script).env("LD_LIBRARY_PATH", self.scratch.path("lib")),
        )
    }

    pub fn time(&self, command: &str) -> Usage {
        self.run(&format!("./stopwatch outer {command} > /dev/null"));
        self.usage("outer")
    }

    /// What `./stopwatch FILE` wrote.
    pub fn usage(&self, file: &str) -> Usage {
        let text = fs::read_to_string(self.scratch.path(file)).unwrap();
        let numbers: Vec<f64> = text.split_whitespace().map(|word| word.parse().unwrap()).collect();
        fs::remove_file(self.scratch.path(file)).unwrap();
        Usage { wall_s: numbers[0], cpu_s: numbers[1] + numbers[2], peak_mib: numbers[3] / 1024.0 }
    }

    pub fn report(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.run(&format!("./coreglass report --format json {arguments}")))
            .unwrap()
    }

    pub fn size(&self, file: impl AsRef<Path>) -> f64 {
        self.scratch.path("").join(file).metadata().unwrap().len() as f64
    }

    pub fn heading(name: &str) {
        println!("\n{name:<62} {:>10} {:>10} {:>8}", "coreglass", "peer", "ratio");
    }

    /// One figure. The ratio is ours to the peer's.
    pub fn row(what: &str, ours: f64, peer: Option<f64>) {
        let ratio = peer.map(|peer| ours / peer).filter(|ratio| ratio.is_finite());
        let text = |value: Option<f64>| value.map_or("-".into(), |value| format!("{value:.3}"));
        println!("  {what:<60} {ours:>10.3} {:>10} {:>8}", text(peer), text(ratio));
    }
}

/// The median of each figure over several rounds. Each round measures all, so that drift in the
/// machine's speed affects them alike.
pub fn medians<const N: usize>(rounds: usize, mut measure: impl FnMut() -> [f64; N]) -> [f64; N] {
    let rounds: Vec<_> = (0..rounds).map(|_| measure()).collect();
    std::array::from_fn(|figure| {
        let mut values: Vec<_> = rounds.iter().map(|round| round[figure]).collect();
        values.sort_by(f64::total_cmp);
        values[values.len() / 2]
    })
}

/// Of the functions with such names, in a report of functions.
pub fn total_share(report: &Value, is_wanted: impl Fn(&str) -> bool) -> f64 {
    let rows = report["rows"].as_array().unwrap().iter();
    let wanted = rows.filter(|row| is_wanted(row["name"].as_str().unwrap()));
    wanted.map(|row| row["total_share"].as_f64().unwrap()).sum()
}
