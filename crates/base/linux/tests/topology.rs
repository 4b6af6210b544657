//! Copies of sysfs from real machines.
#![allow(clippy::unwrap_used)]

use std::fs;

use coreglass_linux::sysfs::{Sysfs, parse_list};
use coreglass_testkit::{Scratch, installed, need, shared, stdout_of};

/// The start of each file's name, its nodes' numbers of CPUs, and its data caches in KiB.
const MACHINES: [(&str, &[usize], &[u64]); 8] = [
    ("128arm", &[32; 4], &[64, 512, 32768]),
    ("20em64t-hybrid", &[20], &[48, 1280, 24576]),
    ("48amd64", &[6; 8], &[64, 512, 5118]),
    ("64amd64", &[8; 8], &[16, 2048, 6144]),
    ("40intel64", &[10; 4], &[32, 256, 30720]),
    ("memorysidecaches", &[20; 4], &[32, 1024, 28160]),
    ("nvidiagpunumanodes", &[88, 88, 0, 0, 0, 0, 0, 0], &[32, 512, 10240]),
    ("256ppc", &[32; 8], &[32, 256, 4096]),
];

#[test]
fn every_tree_gives_its_nodes_cpus_and_caches() {
    let (folder, _) = (need!(shared("data/topology")), need!(installed("bzip2")));
    let index = fs::read_to_string(folder.join("INDEX.tsv")).unwrap();
    let trees: Vec<_> =
        index.lines().filter_map(|line| line.split_once("\tsysfs topology copy, nodes ")).collect();
    assert_eq!(trees.len(), MACHINES.len());
    for (file, holds) in trees {
        let scratch = Scratch::default();
        let unpack = "tar xjf \"$0\" --strip-components 1 --wildcards '*/sys/devices/system'";
        stdout_of(scratch.shell(unpack).arg(folder.join(file)));
        let sysfs = Sysfs(scratch.path("sys"));
        let (_, cpu_counts, caches) =
            MACHINES.iter().find(|machine| file.starts_with(machine.0)).unwrap();

        let (ids, cpus): (Vec<_>, Vec<_>) = sysfs.nodes().into_iter().unzip();
        assert_eq!(Some(&ids), parse_list(holds.split(';').next().unwrap()).as_ref(), "{file}");
        assert_eq!(Vec::from_iter(cpus.iter().map(Vec::len)), *cpu_counts, "{file}");
        let mut all = cpus.concat();
        all.sort_unstable();
        assert!(all.iter().copied().eq(0..all.len() as u32), "{file}: each CPU is on one node");
        // Newer kernels also link each CPU to its node.
        for (id, cpu) in
            ids.iter().zip(&cpus).flat_map(|(id, cpus)| cpus.iter().map(move |cpu| (id, cpu)))
        {
            let is_linked =
                |id| sysfs.0.join(format!("devices/system/cpu/cpu{cpu}/node{id}")).is_symlink();
            assert!(is_linked(id) || !ids.iter().any(is_linked), "{file}: CPU {cpu}");
        }
        assert_eq!(
            Vec::from_iter(sysfs.caches().iter().map(|cache| cache.size >> 10)),
            *caches,
            "{file}"
        );
    }
}

#[test]
fn a_real_pmu_s_events_are_listed_and_encoded() {
    let (archive, scratch) = (need!(shared("data/topology/pmu-intel-cpu.tar")), Scratch::default());
    let unpack =
        "mkdir -p bus/event_source/devices/cpu && tar xf \"$0\" -C bus/event_source/devices/cpu";
    stdout_of(scratch.shell(unpack).arg(archive));
    let [pmu] = &Sysfs(scratch.path("")).pmus()[..] else { panic!("there is one PMU") };
    assert_eq!(pmu.event_names(), ["cpu-cycles", "mem-stores"]);
    assert_eq!(pmu.event("mem-stores").map(|attr| (attr.kind, attr.config)), Some((4, 0x82d0)));
    assert_eq!(pmu.encode("event=0xcd,umask=1,ldlat=30").map(|attr| attr.config1), Some(30));
}
