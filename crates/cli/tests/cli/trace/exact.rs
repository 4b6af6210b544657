//! The flow is exactly what ran, as the CPU, libipt and Callgrind tell it.

use coreglass_model::flow::{Block, Flow, Gap, Stretch, Visitor};
use coreglass_pt::{Image, Trace};
use coreglass_testkit::{checker, installed, need};

use super::recording::{events, write_for_libipt};
use crate::support::Lab;

/// Programs that take the same path each time, once addresses are not random. Those with a number
/// run long enough to be translated again as hot.
const COMMANDS: [&str; 9] = [
    "./shapes recursion 17",
    "./shapes tail 2500",
    "./shapes longjmp",
    "./shapes contexts",
    "./shapes signals",
    "./shapes spin 3000",
    "./shapes crash",
    "./instructions",
    "./system_call_registers",
];

#[derive(Default)]
struct Addresses {
    /// Unless it is empty, no others are kept.
    wanted: Vec<u64>,
    blocks: Vec<Vec<u64>>,
    ran: Vec<u64>,
    paths: Vec<Vec<u32>>,
}

impl Visitor for Addresses {
    fn wants_time(&self, _: [u64; 2]) -> bool {
        false
    }

    fn define(&mut self, block: &Block) {
        let instructions = coreglass_isa::decode_all(block.arch, &block.code, block.address);
        let is_wanted = |address: &u64| self.wanted.is_empty() || self.wanted.contains(address);
        self.blocks
            .push(instructions.map(|instruction| instruction.address).filter(is_wanted).collect());
    }

    fn stretch(&mut self, _: Stretch) {}

    fn run(&mut self, block: u32) {
        self.ran.extend(&self.blocks[block as usize]);
    }

    fn define_path(&mut self, blocks: &[u32]) -> u32 {
        self.paths.push(blocks.to_vec());
        self.paths.len() as u32 - 1
    }

    fn run_path(&mut self, path: u32) {
        self.paths[path as usize].clone().into_iter().for_each(|block| self.run(block));
    }

    fn gap(&mut self, gap: Gap) {
        panic!("{gap:?}");
    }
}

/// A static program's addresses in its module are those at which it runs.
fn traced_addresses(lab: &Lab) -> Vec<u64> {
    traced_among(lab, Vec::new())
}

fn traced_among(lab: &Lab, wanted: Vec<u64>) -> Vec<u64> {
    let mut image = Image::default();
    let mut rest: Vec<_> = events(&lab.path("coreglass.rec"))
        .into_iter()
        .filter_map(|event| image.take(event))
        .collect();
    let mut addresses = Addresses { wanted, ..Addresses::default() };
    Trace::new(&mut rest, &image, false).replay(&|_| true, &mut addresses).unwrap();
    addresses.ran
}

fn parse(lines: &str) -> Vec<u64> {
    lines.lines().map(|line| u64::from_str_radix(line, 16).unwrap()).collect()
}

#[track_caller]
fn assert_same(ours: &[u64], theirs: &[u64], what: &str) {
    let same = ours.iter().zip(theirs).take_while(|(a, b)| a == b).count();
    let around =
        |all: &[u64]| format!("{:x?}", &all[same.saturating_sub(3)..all.len().min(same + 3)]);
    assert!(ours == theirs, "{what} parts at {same}: {} against {}", around(ours), around(theirs));
}

fn static_programs() -> Lab {
    let lab = Lab::with(&["stepper"]);
    for source in [
        "shapes.c",
        "behaviours/instructions.c",
        "behaviours/system_call_registers.c",
        "behaviours/signal_storm.c",
    ] {
        lab.build_with("cc", source, &["-static", "-DSTATIC"]);
    }
    lab
}

#[test]
fn the_addresses_are_those_that_single_stepping_gives() {
    let lab = static_programs();
    for command in COMMANDS {
        let fixed = "env -i setarch -R";
        lab.run(&format!("ulimit -c 0; {fixed} ./stepper steps {command}"));
        let stepped = parse(&String::from_utf8(lab.read("steps")).unwrap());
        for mode in ["--counts", "--timed", ""] {
            lab.outcome(&format!("ulimit -c 0; {fixed} ./coreglass trace -q {mode} {command}"));
            if mode != "--counts" {
                assert_same(&traced_addresses(&lab), &stepped, command);
            }
            assert_eq!(
                lab.report("--view mix").total("instructions"),
                stepped.len() as u64,
                "{mode} {command}"
            );
        }
    }
}

#[test]
fn libipt_decodes_the_packets_to_the_same_addresses() {
    let (compiler, lab) = (need!(checker("bin/cc-libipt")), static_programs());
    lab.build_with(compiler, "libipt.c", &[]);
    for command in COMMANDS.into_iter().chain(["--timed ./shapes signals", "./shapes recursion 26"])
    {
        lab.outcome(&format!("ulimit -c 0; ./coreglass trace -q {command}"));
        write_for_libipt(&events(&lab.path("coreglass.rec")), &lab.path(""));
        assert_same(
            &traced_addresses(&lab),
            &parse(&lab.run("./libipt instructions packets code sections")),
            command,
        );
    }
    // Its signals land anywhere, inside added code too.
    lab.outcome("./coreglass trace -q ./signal_storm");
    write_for_libipt(&events(&lab.path("coreglass.rec")), &lab.path(""));
    let theirs: u64 = lab.run("./libipt blocks packets code sections").trim().parse().unwrap();
    assert_eq!(lab.report("--view mix").total("instructions"), theirs);
}

/// It runs for long enough to fill logs, to have its computed branches followed, and to have that undone.
#[test]
fn an_interpreter_comes_to_the_same_result_by_the_operations_that_it_was_given() {
    let lab = Lab::with(&[]);
    for layout in ["-static", "-static-pie"] {
        lab.build("interpreter", &[layout]);
        let (result, starts) = (
            lab.run("./interpreter"),
            parse(&lab.run("nm interpreter | awk '/ op[0-5]$/ { print $1 }'")),
        );
        let given = Vec::from_iter(
            lab.read("operations").repeat(2).into_iter().map(|kind| starts[usize::from(kind)]),
        );
        for mode in ["", "--ring 1G", "--counts", "--memory"] {
            assert_eq!(
                lab.run(&format!("./coreglass trace -q {mode} ./interpreter")),
                result,
                "{layout} {mode}"
            );
            if matches!(mode, "--counts" | "--memory") {
                let runs = given.iter().filter(|&&start| start == starts[1]).count();
                assert_eq!(
                    lab.report("--view functions").value("op1", "calls"),
                    runs as f64,
                    "{layout} {mode}"
                );
            } else {
                assert_same(&traced_among(&lab, starts.clone()), &given, mode);
            }
        }
    }
}

/// From the third on, a process runs fragments that were made for another, at other addresses.
#[test]
fn processes_that_share_translations_each_run_what_single_stepping_gives() {
    let lab = Lab::with(&["stepper"]);
    lab.build_with("cc", "shapes.c", &["-static-pie", "-DSTATIC"]);
    let command = "env -i ./shapes signals";
    lab.run("env -i ./stepper steps ./shapes signals");
    let stepped = String::from_utf8(lab.read("steps")).unwrap().lines().count() as f64;
    for mode in ["", "--counts", "--timed"] {
        let log = lab.run(&format!(
            "COREGLASS_LOG=debug ./coreglass trace -q {mode} sh -c '{}' 2>&1",
            [command; 6].join("; ")
        ));
        let is_many = |line: &&str| {
            line.split(' ').rev().nth(2).and_then(|count| count.parse().ok()) > Some(200)
        };
        let copiers = log.lines().filter(|line| line.ends_with("were copied")).filter(is_many);
        assert!(copiers.count() >= 6, "{log}");
        let report = lab.report("--view functions");
        let rows = report.rows().iter().filter(|row| row["module"] == "shapes");
        let total: f64 = rows.map(|row| row["instructions"].as_f64().unwrap()).sum();
        // A few depend on where the stack is.
        assert!((total / 6.0 / stepped - 1.0).abs() < 0.01, "{mode}: {total} against {stepped}");
        assert_eq!(report.value("on_signal", "calls"), 60.0, "{mode}");
    }
}

/// Each call of `mix` runs the same instructions, however often it is interrupted.
#[test]
fn no_instruction_is_lost_or_doubled_at_a_signal() {
    let lab = Lab::with(&[]);
    lab.build_with("cc", "behaviours/signal_storm.c", &[]);
    let per_call = |mode: &str| {
        let report = lab.trace(&format!("{mode} ./signal_storm")).report("--view functions");
        assert!(report.value("on_alarm", "calls") >= 400.0);
        report.sum(|name| name.starts_with("mix"), "instructions") / report.value("mix", "calls")
    };
    let counted = per_call("--counts");
    assert!(counted.fract() == 0.0 && counted > 20_000.0 * 20.0, "{counted}");
    for mode in ["--timed", ""] {
        assert_eq!(per_call(mode), counted);
    }
}

#[test]
fn few_signals_wait_for_the_recorder() {
    let lab = Lab::with_shapes();
    for mode in ["", "--counts"] {
        let command = format!("./coreglass trace -q {mode} ./shapes signals 1000");
        let stops =
            lab.run(&format!("COREGLASS_LOG=trace {command} 2>&1 | grep -c 'cause: Signal'"));
        assert!((1..100).contains(&stops.trim().parse::<u32>().unwrap()), "{mode}: {stops}");
        assert_eq!(lab.report("--view functions").value("on_signal", "calls"), 1000.0);
    }
}

#[test]
fn totals_agree_with_callgrind() {
    let (_, lab) = (need!(installed("valgrind")), Lab::with_shapes());
    lab.run("head -c 300000 coreglass > input");
    for command in ["gzip -c input", "./shapes recursion 27"] {
        lab.run(&format!(
            "valgrind --tool=callgrind --callgrind-out-file=profile {command} > /dev/null"
        ));
        let theirs: f64 = lab.run("sed -n 's/^summary: //p' profile").trim().parse().unwrap();
        let ours =
            lab.trace(&format!("{command} > /dev/null")).report("--view mix").total("instructions");
        assert!((ours as f64 / theirs - 1.0).abs() < 0.01, "{command}: {ours} against {theirs}");
    }
    let own = lab.run("callgrind_annotate --auto=no --threshold=100 profile | awk '/:fibonacci/ { gsub(\",\", \"\"); sum += $1 } END { print sum }'");
    assert_eq!(
        lab.report("--view functions").value("fibonacci", "instructions"),
        own.trim().parse::<f64>().unwrap()
    );
}
