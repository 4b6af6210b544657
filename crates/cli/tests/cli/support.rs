//! A folder with `./coreglass` in it, and ways to read what that prints.

use std::fs;
use std::io::{BufRead, BufReader};
use std::ops::Deref;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use coreglass_testkit::{Scratch, stdout_of};
use serde_json::Value;

/// Held for a program whose threads must run at once. Two such would keep each other's apart.
pub static SIDE_BY_SIDE: std::sync::Mutex<()> = std::sync::Mutex::new(());

pub struct Lab(Scratch);

impl Deref for Lab {
    type Target = Scratch;

    fn deref(&self) -> &Scratch {
        &self.0
    }
}

impl Lab {
    /// With these test programs built.
    pub fn with(programs: &[&str]) -> Self {
        let lab = Self(Scratch::default());
        // A copy, as the build folder may be closed to other users. `cp` makes it, because a file
        // that this process has open for writing cannot be run while another test forks.
        let link_or_copy = "ln \"$0\" coreglass 2> /dev/null || cp \"$0\" coreglass";
        stdout_of(lab.shell(link_or_copy).arg(env!("CARGO_BIN_EXE_coreglass")));
        programs.iter().for_each(|program| drop(lab.build(program, &[])));
        lab
    }

    /// Runs a script that must succeed.
    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        stdout_of(&mut self.shell(script))
    }

    /// Runs a script, and gives its exit code and standard error.
    pub fn outcome(&self, script: &str) -> (Option<i32>, String) {
        outcome(&mut self.shell(script))
    }

    #[track_caller]
    pub fn record(&self, arguments: &str) -> &Self {
        self.run(&format!("./coreglass record -q {arguments}"));
        self
    }

    #[track_caller]
    pub fn trace(&self, arguments: &str) -> &Self {
        self.run(&format!("./coreglass trace -q {arguments}"));
        self
    }

    #[track_caller]
    pub fn report(&self, arguments: &str) -> Report {
        Report::parse(&self.run(&format!("./coreglass report --format json {arguments}")))
    }

    #[track_caller]
    pub fn folded(&self, arguments: &str) -> Folded {
        Folded::parse(&self.run(&format!("./coreglass export --to folded {arguments}")))
    }

    /// Builds a C program from its text.
    #[track_caller]
    pub fn compile(&self, name: &str, flags: &str, source: &str) {
        self.write(&format!("{name}.c"), source);
        self.run(&format!("cc -g {flags} {name}.c -o {name}"));
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }
}

pub fn outcome(command: &mut Command) -> (Option<i32>, String) {
    let output = command.output().unwrap();
    (output.status.code(), String::from_utf8_lossy(&output.stderr).into_owned())
}

#[derive(Debug, PartialEq)]
pub struct Report(pub Value);

impl Report {
    #[track_caller]
    pub fn parse(json: &str) -> Self {
        Self(serde_json::from_str(json).unwrap_or_else(|error| panic!("{error}: {json}")))
    }

    pub fn rows(&self) -> &[Value] {
        self.0["rows"].as_array().unwrap()
    }

    pub fn names(&self) -> Vec<&str> {
        self.rows().iter().map(|row| row["name"].as_str().unwrap()).collect()
    }

    /// A column, added up over the rows with this name.
    pub fn value(&self, name: &str, column: &str) -> f64 {
        self.sum(|row| row == name, column)
    }

    pub fn sum(&self, wanted: impl Fn(&str) -> bool, column: &str) -> f64 {
        let rows = self.rows().iter().filter(|row| wanted(row["name"].as_str().unwrap()));
        rows.filter_map(|row| row[column].as_f64()).sum()
    }

    /// The source of a summary's finding, if it has that finding.
    pub fn finding(&self, rule: &str) -> Option<&str> {
        let row = self.rows().iter().find(|row| row["rule"] == rule)?;
        assert!(row["action"].as_str().unwrap().len() > 20, "{row}");
        Some(row["source"].as_str().unwrap_or(""))
    }

    /// The words of a rule's finding, or nothing.
    pub fn claim(&self, rule: &str) -> &str {
        self.rows()
            .iter()
            .find(|row| row["rule"] == rule)
            .map_or("", |row| row["name"].as_str().unwrap())
    }

    pub fn total(&self, key: &str) -> u64 {
        self.0["totals"][key].as_u64().unwrap()
    }

    pub fn method(&self) -> &str {
        self.0["method"].as_str().unwrap()
    }

    pub fn warns(&self, text: &str) -> bool {
        self.0["warnings"]
            .as_array()
            .unwrap()
            .iter()
            .any(|warning| warning.as_str().unwrap().contains(text))
    }

    pub fn has_caveat(&self, kind: &str) -> bool {
        self.0["caveats"].as_array().unwrap().iter().any(|caveat| caveat["kind"] == kind)
    }

    #[track_caller]
    pub fn assert_warns(&self, text: &str) {
        assert!(self.warns(text), "nothing about {text:?} in {:#}", self.0["warnings"]);
    }

    #[track_caller]
    pub fn assert_no_gap(&self) {
        assert!(!self.warns("gap") && !self.warns("untraced"), "{:#}", self.0["warnings"]);
    }

    #[track_caller]
    pub fn assert_within(&self, name: &str, column: &str, range: std::ops::RangeInclusive<f64>) {
        let value = self.value(name, column);
        assert!(
            range.contains(&value),
            "{column} of {name} is {value}, not in {range:?}: {}",
            self.0
        );
    }
}

#[derive(Debug)]
pub struct Folded(pub Vec<(String, u64)>);

impl Folded {
    pub fn parse(text: &str) -> Self {
        let line = |line: &str| {
            line.rsplit_once(' ')
                .and_then(|(stack, count)| Some((stack.to_owned(), count.parse().ok()?)))
        };
        Self(
            text.lines()
                .filter(|line| !line.starts_with("coreglass: "))
                .map(|text| line(text).unwrap())
                .collect(),
        )
    }

    pub fn count(&self, wanted: impl Fn(&str) -> bool) -> u64 {
        self.0.iter().filter(|(stack, _)| wanted(stack)).map(|(_, count)| count).sum()
    }

    /// The count of the stacks that hold these parts, in this order.
    pub fn having(&self, parts: &[&str]) -> u64 {
        self.count(|stack| {
            parts.iter().try_fold(stack, |rest, part| Some(rest.split_once(part)?.1)).is_some()
        })
    }

    /// For where the rest depends on the machine, as a runtime's start and the waits of idle threads do.
    #[track_caller]
    pub fn assert_count(&self, least: u64, parts: &[&str]) {
        let found = self.having(parts);
        assert!(found >= least, "{found} have {parts:?}: {:#?}", self.0);
    }

    /// At least `share` of the samples have a stack that holds these parts, in this order.
    #[track_caller]
    pub fn assert_most(&self, share: f64, parts: &[&str]) {
        let (found, all) = (self.having(parts), self.having(&[]));
        assert!(
            all > 0 && found as f64 >= share * all as f64,
            "{found} of {all} have {parts:?}: {:#?}",
            self.0
        );
    }
}

/// A process that is killed if the test ends first.
pub struct Running(pub Child);

impl Running {
    pub fn start(command: &mut Command) -> Self {
        Self(
            command
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .stderr(Stdio::piped())
                .spawn()
                .unwrap(),
        )
    }

    /// A byte at a time, so that nothing is taken from the next line.
    fn read_line(stream: impl std::io::Read) -> String {
        BufReader::with_capacity(1, stream).lines().next().expect("the stream closed").unwrap()
    }

    pub fn line(&mut self) -> String {
        Self::read_line(self.0.stdout.as_mut().unwrap())
    }

    pub fn error_line(&mut self) -> String {
        Self::read_line(self.0.stderr.as_mut().unwrap())
    }

    pub fn send_byte(&mut self) {
        std::io::Write::write_all(self.0.stdin.as_mut().unwrap(), b"\n").unwrap();
    }

    pub fn signal(&self, name: &str) {
        stdout_of(Command::new("sh").args(["-c", &format!("kill -{name} {}", self.0.id())]));
    }

    pub fn exit_code(&mut self) -> Option<i32> {
        self.0.wait().unwrap().code()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < Duration::from_secs(120), "it never happened");
        std::thread::sleep(Duration::from_millis(50));
    }
}
