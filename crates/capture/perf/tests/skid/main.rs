//! Precise samples, whose stacks the kernel takes some instructions late.
//!
//! A real program is single-stepped. Each instruction then becomes a sample with each of several
//! later moments as its interrupt, and its stack must be the one that it really had, or say it is cut.
#![cfg(target_arch = "x86_64")]
#![allow(clippy::unwrap_used)]

mod file;
mod unreadable;

use std::collections::HashMap;
use std::time::SystemTime;

use coreglass_model::event::{Cut, Event};
use coreglass_perf::file::{ImportOptions, import};
use coreglass_symbols::elf::Binary;
use coreglass_testkit::{Scratch, checker, installed, need, stdout_of};
use file::{File, Moment, Parts, Stacks};

const SKIDS: [usize; 7] = [1, 2, 3, 5, 8, 13, 30];

/// Each sample's addresses in their files, innermost first.
fn stacks_in(events: &[Event]) -> Vec<(Vec<u64>, Cut)> {
    let (mut nodes, mut stacks) = (HashMap::new(), Vec::new());
    for event in events {
        if let Event::Stack(new) = event {
            let parents = [new.parent].into_iter().chain(new.first_id..);
            nodes.extend((new.first_id..).zip(new.addresses.iter().copied().zip(parents)));
        } else if let Event::Sample(sample) = event {
            let leaf = Some((sample.address, sample.callers));
            let frames = std::iter::successors(leaf, |(_, parent)| nodes.get(parent).copied());
            stacks.push((frames.map(|(address, _)| address).collect(), sample.cut()));
        }
    }
    stacks
}

fn stacks_of(file: &File) -> Vec<(Vec<u64>, Cut)> {
    let options = ImportOptions { written: Some(SystemTime::now()), ..ImportOptions::default() };
    let mut events = Vec::new();
    let mut take = |event: &Event| {
        events.push(event.clone());
        Ok(())
    };
    import(std::io::Cursor::new(&file.bytes), options, &mut take).unwrap();
    stacks_in(&events)
}

struct Run {
    /// It holds the program, which importing reads.
    _scratch: Scratch,
    binary: Binary,
    mappings: String,
    moments: Vec<Moment>,
    /// The stack at each moment.
    truth: Vec<Vec<u64>>,
}

impl Run {
    /// The program must be at a fixed address, which tells its frames from its libraries'.
    fn of(scratch: Scratch, function: &str) -> Self {
        let program = &scratch.path("brief");
        let binary = Binary::open(program).unwrap();
        let mut stepper = scratch.command(scratch.build("skid/moments", &[]));
        stepper.arg("steps").arg(binary.functions_named(function)[0].to_string()).arg(program);
        let mappings = stdout_of(stepper.env("GODEBUG", "asyncpreemptoff=1"));
        let moments = Moment::read_all(&std::fs::read(scratch.path("steps")).unwrap());
        let mut file = File::new(&mappings, Stacks::Copy, false);
        for now in &moments {
            file.add(Parts { sampled: now, registers: now, interrupt: now, open_calls: &[] });
        }
        let (truth, cuts): (Vec<_>, Vec<_>) = stacks_of(&file).into_iter().unzip();
        assert!(truth.len() > 100 && cuts.iter().all(|&cut| cut == Cut::Whole), "{cuts:?}");
        Self { _scratch: scratch, binary, mappings, moments, truth }
    }

    fn names(&self, frames: &[u64]) -> Vec<String> {
        let name = |&at: &u64| self.binary.symbol(at).map_or("library".into(), |found| found.name);
        frames.iter().map(name).collect()
    }

    /// Each sampled moment with its interrupt's. No sample can show that its function was entered
    /// anew in between, so those pairs are left out.
    fn pairs(&self) -> Vec<(usize, usize)> {
        let all = (0..self.moments.len()).flat_map(|at| SKIDS.map(|skid| (at, at + skid)));
        let is_telling = |&(sampled, interrupt): &(usize, usize)| {
            let start = self.binary.symbol(self.truth[sampled][0]).map(|symbol| symbol.start);
            let between = self.moments.get(sampled + 1..=interrupt);
            between.is_some_and(|all| all.iter().all(|now| Some(now.instruction()) != start))
        };
        all.filter(is_telling).collect()
    }

    /// No stack has a wrong caller, and at least this share get as far as the stepped function.
    #[track_caller]
    fn check(&self, stacks: Stacks, least_share: f64) {
        let stepped = &self.names(&self.truth[0])[0];
        for has_own_registers in [false, true] {
            let (pairs, mut file) = (self.pairs(), File::new(&self.mappings, stacks, true));
            for &(sampled, interrupt) in &pairs {
                let registers = if has_own_registers { sampled + 1 } else { interrupt };
                let calls = &self.truth[interrupt][1..];
                let in_program = calls.iter().take_while(|&&at| self.binary.symbol(at).is_some());
                file.add(Parts {
                    sampled: &self.moments[sampled],
                    registers: &self.moments[registers],
                    interrupt: &self.moments[interrupt],
                    open_calls: &Vec::from_iter(in_program.copied()),
                });
            }
            let (found, mut complete, mut with_gap) = (stacks_of(&file), 0, 0);
            let case = format!("{stacks:?}, own registers: {has_own_registers}");
            assert_eq!(found.len(), pairs.len());
            for (&(sampled, interrupt), (frames, cut)) in pairs.iter().zip(found) {
                let (mut ours, mut truth) = (self.names(&frames), self.names(&self.truth[sampled]));
                let later = self.names(&self.truth[interrupt]);
                let story = format!("{case}: {frames:x?}, {ours:?} for {truth:?}, then {later:?}");
                let mut callers = truth.iter();
                assert!(ours.iter().all(|name| callers.any(|real| real == name)), "{story}");
                // Calls of itself that returned during the skid leave no trace.
                ours.dedup();
                truth.dedup();
                // With no chain, nothing says that a call through a pointer went elsewhere.
                let may_have_gap =
                    stacks == Stacks::Branches || stacks == Stacks::Copy && !has_own_registers;
                let is_complete = ours.contains(stepped);
                let is_right = truth.starts_with(&ours) && (is_complete || cut != Cut::Whole);
                assert!(is_right || may_have_gap, "{story}");
                complete += u32::from(is_complete);
                with_gap += u32::from(!is_right);
            }
            let [complete, with_gap] =
                [complete, with_gap].map(|count| f64::from(count) / pairs.len() as f64);
            assert!(complete >= least_share && with_gap < 0.02, "{case}: {complete}, {with_gap}");
        }
    }

    #[track_caller]
    fn check_with_frame_pointers(&self) {
        self.check(Stacks::Chain, 0.5);
        self.check(Stacks::Both, 0.6);
        self.check(Stacks::Copy, 0.5);
    }
}

fn c_program(compiler: &str, flags: &[&str]) -> Run {
    let scratch = Scratch::default();
    scratch.build_with(compiler, "skid/brief.c", &[&["-no-pie"], flags].concat());
    Run::of(scratch, "work")
}

#[test]
fn c_with_frame_pointers() {
    c_program("cc", &["-O0", "-fno-omit-frame-pointer"]).check_with_frame_pointers();
}

#[test]
fn c_with_tail_calls_and_leaves_that_have_no_frame() {
    c_program("cc", &["-fno-omit-frame-pointer"]).check_with_frame_pointers();
}

#[test]
fn clang() {
    need!(installed("clang"));
    c_program("clang", &["-fno-omit-frame-pointer"]).check_with_frame_pointers();
}

#[test]
fn c_without_frame_pointers() {
    let run = c_program("cc", &[]);
    run.check(Stacks::Copy, 0.4);
    run.check(Stacks::Both, 0.4);
    run.check(Stacks::Branches, 0.4);
    run.check(Stacks::Chain, 0.1);
}

#[test]
fn rust() {
    let (scratch, mut compiler) = (Scratch::default(), std::process::Command::new("rustc"));
    compiler.args(["-O", "--edition=2024", "-Crelocation-model=static", "-o"]);
    stdout_of(compiler.arg(scratch.path("brief")).arg(Scratch::source("skid/brief.rs")));
    let run = Run::of(scratch, "work");
    run.check(Stacks::Copy, 0.4);
    run.check(Stacks::Both, 0.4);
}

#[test]
fn go() {
    let (scratch, go) = (Scratch::default(), need!(checker("bin/go")));
    stdout_of(scratch.command(go).arg("build").arg(Scratch::source("skid/brief.go")));
    Run::of(scratch, "main.work").check_with_frame_pointers();
}
