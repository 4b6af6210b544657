//! What PEBS, IBS and SPE give, from a real file and constructed ones, with perf as second reader.

use coreglass_testkit::perf_data::{Access, BLOCK, CODE, HEAP, PID, PerfData};
use coreglass_testkit::{checker, need, shared};

use crate::support::Lab;

pub const LOAD: u64 = 2;
pub const STORE: u64 = 4;
pub const HIT: u64 = 1 << 6;
const MISS: u64 = 1 << 7;
const NO_SNOOP: u64 = 1 << 20;
pub const HITM: u64 = 1 << 23;
const REMOTE: u64 = 1 << 37;
pub const OLD_L1: u64 = 1 << 8;
pub const OLD_L3: u64 = 1 << 11;
pub const OLD_RAM: u64 = 1 << 12;
pub const OLD_REMOTE_RAM: u64 = 1 << 13;

pub const INTEL: [(&str, u64, u64); 2] =
    [("cpu/mem-loads,ldlat=30/P", 4, 0x1cd), ("cpu/mem-stores/P", 4, 0x82d0)];

const fn number(level: u64) -> u64 {
    level << 33
}

const fn hops(count: u64) -> u64 {
    count << 43
}

/// What both readers must say of a sample. Addresses are in hexadecimal.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Sample {
    address: String,
    tid: u64,
    operation: String,
    level: String,
    latency: u64,
    is_contended: bool,
}

/// Our name for the level that perf spells out, from both the old and the new fields.
fn level_in(text: &str) -> &'static str {
    const NAMES: [(&str, &str); 15] = [
        ("L1 miss", "L1 miss"),
        ("Remote L3 miss", "remote"),
        ("L3 miss", "L3 miss"),
        ("L1", "L1"),
        ("LFB", "LFB"),
        ("L2", "L2"),
        ("Remote RAM", "remote RAM"),
        ("Remote node, same socket RAM", "remote RAM"),
        ("Remote core, same node", "peer cache"),
        ("Remote Any cache", "remote cache"),
        ("Remote node, same socket Any cache", "remote cache"),
        ("Remote", "remote"),
        ("L3", "L3"),
        ("RAM", "local RAM"),
        ("N/A", "unknown"),
    ];
    NAMES.iter().find(|(theirs, _)| text.contains(theirs)).unwrap_or_else(|| panic!("{text}")).1
}

/// Reads `perf script -F tid,addr,data_src,weight,ip`.
fn perf_s_samples(script: &str) -> Vec<Sample> {
    let sample = |line: &str| {
        let words: Vec<_> = line.split_whitespace().collect();
        let part =
            |name| line.split('|').find_map(|field| field.strip_prefix(name)).unwrap().trim();
        let operation = part("OP ").to_lowercase();
        (operation != "n/a").then(|| Sample {
            address: format!("0x{}", words[1]),
            tid: words[0].parse().unwrap(),
            operation,
            level: level_in(part("LVL ")).into(),
            latency: words[words.len() - 2].parse().unwrap(),
            is_contended: part("SNP ").contains("HitM") || part("SNP ").contains("Peer"),
        })
    };
    let mut samples: Vec<_> = script.lines().filter_map(sample).collect();
    samples.sort();
    samples
}

fn our_samples(lab: &Lab, file: &str) -> Vec<Sample> {
    let report = lab.report(&format!("{file} --view memory --by sample"));
    let sample = |row: &serde_json::Value| {
        let text = |key: &str| row[key].as_str().unwrap().to_owned();
        Sample {
            address: text("address"),
            tid: row["tid"].as_u64().unwrap(),
            operation: text("operation"),
            level: text("level"),
            latency: row["latency_cycles"].as_u64().unwrap_or(0),
            is_contended: row["contended"] == true,
        }
    };
    let mut samples: Vec<_> = report.rows().iter().map(sample).collect();
    samples.sort();
    samples
}

/// A lab with the file as `perf.data`, whose `count` accesses both readers agree on.
fn agreed(file: &PerfData, count: usize) -> Result<Lab, String> {
    let (perf, lab) = (checker("bin/perf")?, Lab::with(&[]));
    std::os::unix::fs::symlink(perf, lab.path("perf")).unwrap();
    lab.write("perf.data", file.bytes());
    let script = lab.run("./perf script --itrace=M -F tid,addr,data_src,weight,ip");
    let ours = our_samples(&lab, "perf.data");
    assert_eq!(ours, perf_s_samples(&script), "{script}");
    assert_eq!(ours.len(), count);
    Ok(lab)
}

/// A sample for each source, a line apart, with latencies of 100, 200 and so on for loads that miss.
fn each(file: &mut PerfData, has_store_event: bool, sources: &[u64]) {
    for (index, &source) in (0..).zip(sources) {
        let (event, is_timed) =
            (u64::from(has_store_event && source & STORE != 0), source & (LOAD | OLD_L1) == LOAD);
        let latency = if is_timed { 100 * (index + 1) } else { 0 };
        file.sample(Access {
            event,
            address: HEAP + 64 * index,
            latency,
            source,
            ..Access::default()
        });
    }
}

#[test]
fn a_real_skylake_file_gives_perf_s_values_sample_by_sample() {
    let (folder, lab) = (need!(shared("data/perf")), Lab::with(&[]));
    let file = folder.join("mem-skylake-weightstruct.data");
    let script = std::fs::read_to_string(file.with_extension("perf-script.txt")).unwrap();
    let file = file.display().to_string();
    assert_eq!(our_samples(&lab, &file), perf_s_samples(&script));
    let listing = lab.report(&format!("{file} --view memory --by sample"));
    assert_eq!(listing.rows().len(), 14);
    for row in listing.rows() {
        let hex = |key: &str| &row[key].as_str().unwrap()[2..];
        let is_same = |line: &str| {
            line.split_whitespace().skip(1).take(2).eq([hex("address"), hex("data_source")])
        };
        assert!(script.lines().any(is_same), "{row}");
    }
    let levels = lab.report(&format!("{file} --view memory --by level"));
    levels.assert_within("LFB", "share", 0.42..=0.43);
    levels.assert_within("LFB", "count_share", 0.35..=0.36);
    assert_eq!(levels.sum(|_| true, "total_latency_cycles"), 1725.0);
}

#[test]
fn intel_s_stores_and_remote_ram_agree_with_perf() {
    let mut file = PerfData::new("x86_64", "GenuineIntel,6,85,4", &INTEL);
    let sources = [
        LOAD | HIT | OLD_RAM | number(13) | NO_SNOOP,
        LOAD | HIT | REMOTE | number(13) | NO_SNOOP,
        LOAD | HIT | OLD_REMOTE_RAM | REMOTE | number(3) | NO_SNOOP,
        LOAD | HIT | OLD_REMOTE_RAM | NO_SNOOP,
        STORE | HIT | OLD_L1,
        STORE | MISS | OLD_L1,
    ];
    each(&mut file, true, &sources);
    let lab = need!(agreed(&file, sources.len()));
    let objects = lab.report("perf.data --view memory");
    let figures = ["loads", "stores", "latency_cycles", "remote_share"];
    assert_eq!(figures.map(|key| objects.value("[heap]", key)), [4.0, 2.0, 250.0, 0.75]);
    objects.assert_warns("perf.data has no allocations");
    let levels = lab.report("perf.data --view memory --by level");
    levels.assert_within("remote RAM", "count_share", 0.75..=0.75);
}

#[test]
fn a_node_is_found_from_the_physical_address() {
    let mut file = PerfData::new("x86_64", "GenuineIntel,6,85,4", &INTEL);
    let access =
        Access { address: HEAP, latency: 50, source: LOAD | HIT | OLD_L3, ..Access::default() };
    for (thread, block) in [(0, 0), (0, 1), (1, 1), (1, 1)] {
        file.sample(Access { thread, physical: block * BLOCK + 64, ..access });
    }
    let lab = need!(agreed(&file, 4));
    let nodes = lab.report("perf.data --view memory --by node");
    assert_eq!(["node 0", "node 1"].map(|node| nodes.value(node, "loads")), [1.0, 3.0]);
    nodes.assert_within("node 1", "remote_share", 0.33..=0.34);
}

#[test]
fn lines_with_hitm_are_those_that_perf_c2c_finds() {
    let mut file = PerfData::new("x86_64", "GenuineIntel,6,85,4", &INTEL);
    let (local, remote) = (LOAD | HIT | OLD_L3 | number(3), LOAD | HIT | REMOTE | number(11));
    // Each line, how far apart the threads' counters are, its loads and their number.
    let lines = [(0, 8, local | HITM, 5), (64, 0, remote | HITM, 3), (128, 8, local | NO_SNOOP, 9)];
    for (line, apart, source, count) in lines {
        for thread in [0, 1].repeat(count) {
            let access =
                Access { thread, address: HEAP + line + apart * thread, ..Access::default() };
            file.sample(Access { latency: 200, source, ..access });
            file.sample(Access { event: 1, source: STORE | MISS | OLD_L1, ..access });
        }
    }
    let lab = need!(agreed(&file, 68));
    let report = lab.report("perf.data --view sharing");
    let ours = report
        .rows()
        .iter()
        .map(|row| format!("{} {}\n", row["line"].as_str().unwrap(), row["contended_samples"]));
    let c2c = "./perf c2c report --stdio --no-source | awk '/Shared Cache Line Distribution/ { exit } $2 ~ /^0x/ { print $2, $6 }'";
    assert_eq!(ours.collect::<String>(), lab.run(c2c));
    let verdicts = report.rows().iter().map(|row| [&row["kind"], &row["confidence"]]);
    assert_eq!(verdicts.collect::<Vec<_>>(), [["false", "measured"], ["true", "measured"]]);
}

#[test]
fn ibs_agrees_with_perf_and_other_operations_are_left_out() {
    let mut file = PerfData::new("x86_64", "AuthenticAMD,25,17,1", &[("ibs_op//", 11, 0)]);
    let sources = [
        LOAD | HIT | OLD_L1 | number(1),
        LOAD | HIT | 1 << 10 | number(2),
        LOAD | HIT | 1 << 15 | REMOTE | number(11) | hops(1) | HITM,
        LOAD | HIT | 1 << 16 | REMOTE | number(11) | hops(2),
        LOAD | HIT | OLD_REMOTE_RAM | REMOTE | number(13) | hops(2),
        STORE | HIT | OLD_RAM | number(13),
        1 | 1 << 5 | number(15),
    ];
    each(&mut file, false, &sources);
    let lab = need!(agreed(&file, sources.len() - 1));
    let levels = lab.report("perf.data --view memory --by level");
    assert!(levels.rows().iter().any(|row| row["name"] == "L1" && row["latency_cycles"].is_null()));
    assert_eq!(levels.value("peer cache", "remote_share"), 0.0, "it is on the same node");
}

/// Each access is whether it stores, its events and its source. They begin at 5 us.
fn spe_records(accesses: &[(u64, u64, u64)]) -> Vec<u8> {
    let packet = |header: u8, value: u64| {
        [&[header], &value.to_le_bytes()[..1 << (header >> 4 & 3)]].concat()
    };
    let records = (0..).zip(accesses).flat_map(|(index, &(stores, events, source))| {
        let packets = [
            (0xb0, 1 << 63 | CODE),
            (0x65, PID),
            (0x49, stores),
            (0x52, events),
            (0x98, 10 + index),
            (0xb2, HEAP + 64 * index),
            (0x43, source),
            (0x71, 5000 + index),
        ];
        packets.into_iter().flat_map(|(header, value)| packet(header, value))
    });
    records.collect()
}

/// `first_cpu` is the `MIDR_EL1` in the header, and `cpus` are those that SPE's own record lists.
fn spe_file(first_cpu: &'static str, cpus: &[u64]) -> PerfData {
    let mut file = PerfData::new("aarch64", first_cpu, &[("arm_spe_0/ts_enable=1/", 8, 1)]);
    file.announce_spe(cpus);
    file
}

pub fn lab_with(file: &PerfData) -> Lab {
    let lab = Lab::with(&[]);
    lab.write("perf.data", file.bytes());
    lab
}

#[test]
fn spe_packets_agree_with_perf() {
    let accesses = [
        (0, 0x06, 0),
        (0, 0x0e, 8),
        (0, 0x0e, 9),
        (0, 0x10e, 11),
        (0, 0x70e, 13),
        (0, 0x30e, 14),
        (1, 0x06, 0),
        (1, 0x0e, 0),
        (0, 0x10e, 10),
    ];
    // Neoverse N1 has the common source codes; of the other core only the events are understood.
    for cpu_id in ["0x00000000410fd0c0", "0x00000000480fd010"] {
        let mut file = spe_file(cpu_id, &[]);
        file.spe(&spe_records(&accesses));
        need!(agreed(&file, accesses.len()));
    }
}

#[test]
fn spe_s_source_codes_are_those_of_the_cpu_that_wrote_them() {
    // The codes for its own L2, a peer's cache, and RAM.
    let common = [8, 9, 14];
    for (name, cpu_id, codes) in [
        ("Cortex-A715", 0x411f_d4d0, common),
        ("Cortex-A78C", 0x410f_d4b1, common),
        ("Cortex-X1", 0x411f_d440, common),
        ("Cortex-A720AE", 0x410f_d890, common),
        ("Olympus", 0x4e0f_0100, common),
        ("Cobalt 100", 0x6d0f_d490, common),
        ("AmpereOne", 0xc00f_ac40, [9, 0, 7]),
        ("HIP12", 0x480f_d060, [16, 1, 8]),
    ] {
        // The other core is a Cortex-A520, which has no SPE.
        let mut file = spe_file("0x00000000410fd801", &[cpu_id, 0x410f_d801]);
        file.spe(&spe_records(&codes.map(|code| (0, 0x0e, code))));
        let samples = our_samples(&lab_with(&file), "perf.data");
        let found = Vec::from_iter(samples.iter().map(|load| (&*load.level, load.is_contended)));
        assert_eq!(found, [("L2", false), ("L2", true), ("local RAM", false)], "{name}");
    }
}

#[test]
fn late_spe_packets_belong_to_what_had_the_address_at_their_time() {
    let mut file = spe_file("0x00000000410fd0c0", &[]);
    file.end_round();
    file.map_data("/mapped/later");
    (0..3).for_each(|_| file.end_round());
    file.spe(&spe_records(&[(0, 0x06, 0)]));
    assert_eq!(lab_with(&file).report("perf.data --view memory").names(), ["[heap]"]);
}

#[test]
fn an_e_core_s_stores_are_stores_whatever_the_kernel_calls_them() {
    for name in ["cpu_atom/mem-stores/P", "cpu_atom/mem_uops_retired.store_latency/P"] {
        let events = [("cpu_atom/mem-loads,ldlat=30/P", 10, 0x5d0), (name, 10, 0x6d0)];
        let mut file = PerfData::new("x86_64", "GenuineIntel,6,151,2", &events);
        for event in [0, 1] {
            let (address, source) = (HEAP + event, LOAD | HIT | OLD_L1 | number(1));
            file.sample(Access { event, address, source, latency: 40, ..Access::default() });
        }
        let samples = our_samples(&lab_with(&file), "perf.data");
        assert_eq!(
            Vec::from_iter(samples.iter().map(|access| &*access.operation)),
            ["load", "store"]
        );
    }
}
