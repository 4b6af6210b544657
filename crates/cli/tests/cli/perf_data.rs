//! perf.data as input, with perf as the second reader.

use std::collections::BTreeMap;

use coreglass_testkit::{checker, is_root, need, shared};

use crate::support::Lab;

#[test]
fn every_public_file_gives_its_known_sample_count() {
    let (folder, lab) = (need!(shared("data/perf")), Lab::with(&[]));
    let index = std::fs::read_to_string(folder.join("INDEX.tsv")).unwrap();
    let files: Vec<Vec<&str>> =
        index.lines().skip(1).map(|line| line.split('\t').collect()).collect();
    assert!(files.len() >= 19);
    for fields in files {
        let path = folder.join(fields[0]).display().to_string();
        let report = lab.report(&path);
        assert_eq!(report.total("samples").to_string(), fields[1], "{path}");
        assert!(
            !report.warns("damaged") && !report.warns("is cut") && !report.warns("unknown record"),
            "{report:?}"
        );
        assert_eq!(
            report.total("lost"),
            if fields[0] == "lost-samples.data" { 2 } else { 0 },
            "{path}"
        );
    }
    let six_events = folder.join("armv7.data").display().to_string();
    let by_event =
        ["cycles", "instructions", "cache-references", "cache-misses", "branches", "branch-misses"]
            .map(|event| {
                lab.report(&format!("{six_events} --event {event}")).total("selected_samples")
            });
    assert_eq!(by_event.iter().sum::<u64>(), 3893);
}

fn lab_with_perf() -> Result<Lab, String> {
    let (perf, lab) = (checker("bin/perf")?, Lab::with(&["shares"]));
    std::os::unix::fs::symlink(perf, lab.path("perf")).unwrap();
    Ok(lab)
}

#[test]
fn samples_fall_in_the_same_functions_and_stacks_as_perf_finds() {
    let lab = need!(lab_with_perf());
    lab.run(
        "./perf record -q -o perf.data -e cpu-clock:u -F 997 --call-graph dwarf -- ./shares 500",
    );
    let mut by_perf: BTreeMap<Vec<&str>, u64> = BTreeMap::new();
    let script = lab.run("./perf script -i perf.data --no-inline -F ip,sym");
    // Only the program's own functions, as perf picks other aliases for the C library's.
    fn own<'a>(names: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
        names.filter(|name| ["main", "heavy", "light", "leaf"].contains(name)).collect()
    }
    for sample in script.split("\n\n").filter(|sample| !sample.trim().is_empty()) {
        *by_perf.entry(own(sample.split_whitespace().rev())).or_default() += 1;
    }
    let folded = lab.folded("perf.data --no-inline");
    let mut ours: BTreeMap<Vec<&str>, u64> = BTreeMap::new();
    folded
        .0
        .iter()
        .for_each(|(stack, count)| *ours.entry(own(stack.split(';'))).or_default() += count);
    assert!(ours[&vec!["main", "heavy", "leaf"]] > 300);
    assert_eq!(ours, by_perf);
    assert!(lab.report("perf.data --view mix").value("scalar", "share") > 0.5);
}

#[test]
fn pipes_zstd_groups_and_switches_are_read() {
    let lab = need!(lab_with_perf());
    lab.build("shares", &["-fno-omit-frame-pointer"]);
    for options in [
        "-e cpu-clock:u -g -o - > perf.data",
        "-e cpu-clock:u -g -z",
        "-e '{cpu-clock,task-clock}:uS' -g",
        "-e cpu-clock:u -g --switch-events",
    ] {
        lab.run(&format!(
            "./perf record -q -o perf.data -F 997 {options} -- sh -c 'sleep 0.2; exec ./shares 200'"
        ));
        lab.folded("perf.data").assert_most(0.6, &[";main;heavy;leaf;inlined_work"]);
        let written = lab.run("./perf script -i perf.data -G -F event | grep -c clock");
        assert_eq!(
            lab.report("perf.data").total("samples").to_string(),
            written.trim(),
            "{options}"
        );
    }
    lab.report("perf.data --view off-cpu").assert_within("sleep", "blocked_ns", 1.9e8..=5e9);
}

#[test]
fn a_chain_through_code_without_frame_pointers_is_marked() {
    let lab = need!(lab_with_perf());
    lab.run("./perf record -q -o perf.data -e cpu-clock:u -g -- ./shares 200");
    lab.folded("perf.data").assert_most(0.9, &["shares;[cut: frame pointers end];"]);
    lab.report("perf.data").assert_warns("--call-graph dwarf");
}

#[test]
fn a_rebuilt_binary_is_never_used_but_the_right_one_can_be_supplied() {
    let lab = need!(lab_with_perf());
    lab.run(
        "./perf record -q -o perf.data -N -e cpu-clock:u -- ./shares 200 && mv shares original",
    );
    lab.build("shares", &["-O1"]);
    let report = lab.report("perf.data --view functions");
    report.assert_warns("the file here is another build");
    assert_eq!(report.names()[0], "[unknown]");
    assert_eq!(lab.report("perf.data --view functions --elf original").names()[0], "inlined_work");
}

#[test]
fn a_cut_or_unclosed_file_gives_its_samples_with_a_warning() {
    let lab = need!(lab_with_perf());
    lab.run("./perf record -q -o perf.data -e cpu-clock:u -- ./shares 500");
    let (whole, mut bytes) = (lab.report("perf.data").total("samples"), lab.read("perf.data"));
    let field = |at: usize| u64::from_le_bytes(bytes[at..at + 8].try_into().unwrap()) as usize;
    let (start, size) = (field(40), field(48));
    lab.write("cut.data", &bytes[..start + size / 2]);
    let cut = lab.report("cut.data");
    cut.assert_warns("is cut");
    assert!((whole * 4 / 10..whole * 6 / 10).contains(&cut.total("samples")));

    bytes[48..56].fill(0);
    lab.write("killed.data", &bytes[..start + size]);
    let killed = lab.report("killed.data");
    killed.assert_warns("perf did not close this file");
    assert_eq!(killed.total("samples"), whole);
}

#[test]
fn a_folder_of_several_threads_has_the_samples_that_perf_finds() {
    let lab = need!(lab_with_perf());
    for (folder, packing) in [("plain", ""), ("packed", "-z")] {
        lab.run(&format!("./perf record -q --threads {packing} -o {folder} -e cpu-clock:u -F 997 --call-graph dwarf -- \
                          sh -c './shares 200 & ./shares 200; wait'"));
        let by_perf =
            lab.run(&format!("./perf script -i {folder} -G -F tid")).lines().count() as u64;
        let report = lab.report(&format!("{folder} --view functions"));
        assert!(by_perf > 100 && report.value("main", "total_share") > 0.9, "{report:?}");
        assert_eq!(
            [report.total("samples"), lab.report(&format!("{folder}/data")).total("samples")],
            [by_perf; 2]
        );
    }
    let (code, error) = lab.outcome("cp plain/data alone && ./coreglass report alone");
    assert!(code == Some(1) && error.contains("name the folder"), "{error}");
}

#[test]
fn each_member_of_a_group_has_the_samples_that_perf_gives_it() {
    let lab = need!(lab_with_perf());
    lab.run(
        "./perf record -q -o perf.data -e '{cpu-clock:u,page-faults:u}:S' -F 997 -- ./shares 200",
    );
    let script = lab.run("./perf script -i perf.data -F event");
    for event in ["cpu-clock", "page-faults"] {
        let by_perf = script.lines().filter(|line| line.contains(event)).count() as u64;
        assert!(by_perf > 0);
        assert_eq!(
            lab.report(&format!("perf.data --event {event}")).total("selected_samples"),
            by_perf,
            "{event}"
        );
    }
}

#[test]
fn a_sample_of_a_switch_gives_its_stack_to_the_wait() {
    let lab = need!(lab_with_perf());
    need!(is_root().then_some(()).ok_or("switches are the kernel's events, which need root"));
    lab.build("threads", &[]);
    lab.run("./perf record -q -o perf.data -e context-switches -c 1 --switch-events --call-graph dwarf -- ./threads lock 500");
    let stacks = lab.report("perf.data --view off-cpu --by stack");
    let blocked_in = |part| stacks.sum(|stack| stack.contains(part), "blocked_ns");
    assert!(
        blocked_in(";main;hold_lock;") > 0.45e9 && blocked_in(";wait_for_lock;") > 0.2e9,
        "{stacks:?}"
    );
}
