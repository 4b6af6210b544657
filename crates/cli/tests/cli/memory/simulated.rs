//! `trace --memory`: exact accesses, and misses beside Cachegrind's.

use coreglass_testkit::{installed, need};

use super::heap;
use crate::support::Lab;

#[test]
fn each_object_has_its_exact_loads_and_stores() {
    for linking in ["-pie", "-static"] {
        let lab = Lab::with(&[]);
        lab.build("memory/counted", &[linking]);
        let report = lab.trace("--memory ./counted").report(
            "--view memory --function load --function store --function update --function repeat",
        );
        let site = |name| heap("main", "counted.c", name);
        for (name, expected) in [
            ("global".to_owned(), [1000.0, 0.0]),
            ("source".to_owned(), [512.0, 0.0]),
            ("copy".to_owned(), [0.0, 512.0]),
            (site("aligned"), [0.0, 2000.0]),
            (site("grown"), [3000.0, 3000.0]),
            (site("child"), [500.0, 0.0]),
        ] {
            let found = ["loads", "stores"].map(|key| report.value(&name, key));
            assert_eq!(found, expected, "{linking} {name}: {report:?}");
        }
        assert!(report.method().contains("simulated"));
    }
}

#[test]
fn each_element_of_an_interrupted_sweep_a_gather_and_a_scatter_counts_once() {
    let lab = Lab::with(&["memory/wide"]);
    let accesses = |arguments: &str, function: &str, names: [&str; 2]| {
        let report = lab
            .trace(&format!("--memory ./wide {arguments}"))
            .report(&format!("--view memory --function {function}"));
        [report.value(names[0], "loads"), report.value(names[1], "stores")]
    };
    assert_eq!(accesses("sweep 64", "sweep", ["source", "target"]), [64.0 * 512.0; 2]);
    assert_eq!(accesses("avx2", "avx2", ["table", "scattered"]), [7000.0, 0.0]);
    // The encoding is tested by itself for CPUs that cannot run this.
    if is_x86_feature_detected!("avx512f") {
        assert_eq!(accesses("avx512", "avx512", ["table", "scattered"]), [11_000.0, 3000.0]);
    }
}

#[test]
fn misses_are_within_five_percent_of_cachegrind_s() {
    need!(installed("valgrind"));
    let lab = Lab::with(&[]);
    lab.build_with("c++", "memory/tree.cpp", &[]);
    lab.run("seq 1 40000 > numbers");
    for (command, ours, theirs) in [
        (
            "./tree 30000 2",
            "32K:8,1M:16,i1=1K:2",
            "--I1=1024,2,64 --D1=32768,8,64 --LL=1048576,16,64",
        ),
        (
            "xz -1 -c numbers",
            "16K:4,256K:8,i1=2K:2,line=32",
            "--I1=2048,2,32 --D1=16384,4,32 --LL=262144,8,32",
        ),
    ] {
        lab.run(&format!(
            "valgrind -q --tool=cachegrind --cache-sim=yes {theirs} --cachegrind-out-file=profile {command}"
        ));
        // Its columns are instructions, reads and writes, each with its misses of both levels.
        let summary = lab.run("sed -n 's/^summary: //p' profile");
        let theirs: Vec<f64> =
            summary.split_whitespace().map(|figure| figure.parse().unwrap()).collect();
        let report = lab
            .trace(&format!("--memory --cache {ours} {command}"))
            .report("--view memory --by thread");
        let data = |column: usize| theirs[column] + theirs[column + 3];
        for (key, misses) in [
            ("l1_misses", data(4)),
            ("last_level_misses", data(5)),
            ("instruction_misses", theirs[1]),
        ] {
            let ratio = report.sum(|_| true, key) / misses;
            assert!((0.95..=1.05).contains(&ratio), "{command}: {key} are {ratio} of Cachegrind's");
        }
    }
}

#[test]
fn what_a_simulation_cannot_say_is_refused_with_the_way_to_get_it() {
    let lab = Lab::with(&[]);
    let (code, error) = lab.trace("--memory true").outcome("./coreglass report --view sharing");
    assert!(code == Some(1) && error.contains("record --memory"), "{error}");
    let (code, error) = lab.outcome("./coreglass trace --memory --cache 32K:0 true");
    assert!(code == Some(2) && error.contains("ways"), "{error}");
}
