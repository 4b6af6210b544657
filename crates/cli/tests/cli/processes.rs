//! The tree of a script whose processes each know their own CPU time.

use serde_json::Value;

use crate::support::{Lab, Report};

const SCRIPT: &str =
    "./spender 300 0; sh -c './spender 150 7; exit 3'; sh -c 'sleep 0.3; kill $$'; true";

fn lab() -> Lab {
    let lab = Lab::with(&["spender"]);
    lab.write("script", SCRIPT);
    lab
}

fn row<'r>(report: &'r Report, command: &str) -> &'r Value {
    report
        .rows()
        .iter()
        .find(|row| row["command"] == command)
        .unwrap_or_else(|| panic!("{command}: {:?}", report.rows()))
}

fn milliseconds(row: &Value, column: &str) -> u64 {
    row[column].as_u64().unwrap() / 1_000_000
}

/// `measures_cpu` if its times do not come from samples.
fn assert_family(lab: &Lab, measures_cpu: bool, knows_statuses: bool) {
    let report = lab.report("--view processes");
    let commands = [
        "sh script",
        "./spender 300 0",
        "sh -c './spender 150 7; exit 3'",
        "./spender 150 7",
        "sh -c 'sleep 0.3; kill $$'",
    ];
    let [top, long, shell, short, killed] = commands.map(|command| row(&report, command));
    assert_eq!([top, long, shell, short], [0, 1, 2, 3].map(|index| &report.rows()[index]));
    assert_eq!(report.rows().len(), 6);
    assert!(
        top["parent_pid"].is_null()
            && long["parent_pid"] == top["pid"]
            && short["parent_pid"] == shell["pid"]
    );
    assert!(short["name"] == "spender" && short["depth"] == 2 && top["status"] == 0);
    assert!(milliseconds(long, "duration_ns") >= 600 && milliseconds(short, "start_ns") >= 600);
    assert!(milliseconds(top, "duration_ns") >= milliseconds(long, "duration_ns") + 600);
    if knows_statuses {
        assert_eq!(
            [long, shell, short, killed].map(|row| row["status"].as_u64()),
            [0, 3, 7, 143].map(Some)
        );
    }
    if measures_cpu {
        // The time that a hypervisor takes away counts between two switches.
        for (row, cpu_ms) in [(long, 300), (short, 150)] {
            let most_ms = milliseconds(row, "duration_ns") - cpu_ms * 9 / 10;
            assert!((cpu_ms * 9 / 10..=most_ms).contains(&milliseconds(row, "cpu_ns")), "{row}");
        }
    }
    assert_eq!(lab.report("--view processes --thread sh").names(), ["sh"; 3]);
    let totals = lab.report("--view processes --by command");
    assert_eq!(totals.names()[0], "spender");
    assert_eq!((totals.value("spender", "processes"), totals.value("sh", "processes")), (2.0, 3.0));
    let cpu_ns = |row: &Value| row["cpu_ns"].as_f64().unwrap();
    assert_eq!(totals.value("spender", "cpu_ns"), cpu_ns(long) + cpu_ns(short));
}

#[test]
fn a_sampled_script_has_its_tree() {
    let lab = lab();
    let release = lab.run("uname -r");
    let version = Vec::from_iter(release.split(['.', '-']).take(2).flat_map(str::parse::<u32>));
    assert_family(lab.record("sh script"), true, version >= vec![6, 15]);
    assert_eq!(lab.report("--view processes --thread spender").names(), ["spender"; 2]);
    assert!(
        lab.outcome("./coreglass report --view processes --function main").1.contains("--function")
    );
}

#[test]
fn the_ptrace_sampler_gives_the_same_tree() {
    assert_family(lab().record("--sampler ptrace sh script"), false, true);
}

#[cfg(target_arch = "x86_64")]
#[test]
fn a_trace_gives_the_same_tree() {
    assert_family(lab().trace("--engine software --counts sh script"), true, true);
}

#[cfg(target_arch = "x86_64")]
#[test]
fn a_trace_keeps_the_time_of_threads_that_an_exec_ends() {
    let lab = Lab::with(&["spender"]);
    let report = lab.trace("--engine software ./spender 150 0 true").report("--view processes");
    assert!(milliseconds(row(&report, "true"), "cpu_ns") >= 150, "{:?}", report.rows());
}

#[test]
fn a_command_line_that_is_cut_says_so() {
    let lab = Lab::with(&[]);
    lab.write("script", "sh -c 'sleep 0.3; true' $(seq 30000); true");
    let report = lab.record("sh script").report("--view processes");
    let mut commands = report.rows().iter().filter_map(|row| row["command"].as_str());
    assert!(
        commands.any(|command| command.len() == (32 << 10) + "…".len() && command.ends_with('…'))
    );
}
