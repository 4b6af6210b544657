//! What `/sys` says about NUMA nodes and caches.

use std::fs;
use std::path::Path;

use crate::sysfs::{Sysfs, read_cpu_list, read_trimmed};

/// One level of a CPU's caches for data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cache {
    /// 1 for the nearest.
    pub level: u32,
    /// Its bytes.
    pub size: u64,
    /// The lines of a set, where the firmware says.
    pub ways: Option<u32>,
    /// The bytes of a line, likewise.
    pub line_size: Option<u32>,
}

impl Sysfs {
    /// Each node's id and CPUs, in order. Ids may have gaps, and a node may have no CPU. A kernel
    /// without NUMA has one node.
    pub fn nodes(&self) -> Vec<(u32, Vec<u32>)> {
        let entries = fs::read_dir(self.0.join("devices/system/node")).into_iter().flatten();
        let node = |entry: fs::DirEntry| {
            let id = entry.file_name().to_str()?.strip_prefix("node")?.parse().ok()?;
            let listed = read_cpu_list(&entry.path().join("cpulist"));
            Some((
                id,
                listed.or_else(|| read_cpu_map(&entry.path().join("cpumap"))).unwrap_or_default(),
            ))
        };
        let mut nodes: Vec<_> = entries.flatten().filter_map(node).collect();
        nodes.sort();
        if nodes.is_empty() { vec![(0, self.online_cpus())] } else { nodes }
    }

    /// The data caches of the first CPU that is online, nearest first.
    pub fn caches(&self) -> Vec<Cache> {
        self.caches_for(false)
    }

    /// Its nearest cache for instructions alone.
    pub fn instruction_cache(&self) -> Option<Cache> {
        self.caches_for(true).into_iter().next()
    }

    fn caches_for(&self, instructions: bool) -> Vec<Cache> {
        let cpu = self.online_cpus().first().copied().unwrap_or(0);
        let entries = fs::read_dir(self.0.join(format!("devices/system/cpu/cpu{cpu}/cache")));
        let mut caches: Vec<_> = entries
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|entry| cache(&entry.path(), instructions))
            .collect();
        caches.sort_by_key(|cache| cache.level);
        caches
    }

    /// The identity of an Arm CPU, which says how to read its SPE records.
    pub fn arm_cpu_id(&self, cpu: u32) -> Option<u64> {
        let path = format!("devices/system/cpu/cpu{cpu}/regs/identification/midr_el1");
        u64::from_str_radix(read_trimmed(&self.0.join(path))?.strip_prefix("0x")?, 16).ok()
    }
}

fn cache(folder: &Path, instructions: bool) -> Option<Cache> {
    let text = |name| read_trimmed(&folder.join(name));
    let number = |name| text(name)?.parse().ok().filter(|&number| number > 0);
    text("type").filter(|kind| (kind == "Instruction") == instructions)?;
    Some(Cache {
        level: number("level")?,
        size: text("size")?.strip_suffix('K')?.parse::<u64>().ok()?.checked_mul(1024)?,
        ways: number("ways_of_associativity"),
        line_size: number("coherency_line_size"),
    })
}

/// Reads a bit mask such as `ff,00000000`.
fn read_cpu_map(path: &Path) -> Option<Vec<u32>> {
    let mut cpus = Vec::new();
    for (first, word) in (0..).step_by(32).zip(read_trimmed(path)?.rsplit(',')) {
        let word = u32::from_str_radix(word, 16).ok()?;
        cpus.extend((0..32).filter(|bit| word >> bit & 1 == 1).map(|bit| first + bit));
    }
    Some(cpus)
}
