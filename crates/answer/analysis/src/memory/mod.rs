//! Adds up which data a recording's threads accessed, from samples or from a simulation.

mod latency;
pub(crate) mod sharing;
pub(crate) mod touches;
pub(crate) mod working_set;

use std::collections::{BTreeMap, BTreeSet};

use coreglass_model::event::{
    Access, AddressOrigin, Caches, Level, Mispredicted, Sample, Served, Simulated, Topology,
    Traffic,
};
use foldhash::HashMap;
pub(crate) use latency::Latency;

use touches::Touch;

use crate::catalog::Address;
use crate::samples::SampleKey;

const USUAL_PAGE: u32 = 4096;
/// No machine has more levels of cache.
const MAX_LEVELS: usize = 8;

/// What is kept beyond the sums that most views need, as it grows with the run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Extra {
    /// Only those sums.
    #[default]
    Nothing,
    /// Who touched which cache line.
    Lines,
    /// The sums by page, in place of by instruction.
    Pages,
    /// Every sample.
    Samples,
}

/// All that tells one sampled access from another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct AccessKey {
    /// Its leaf is the very instruction that made the access.
    pub sample: SampleKey,
    pub origin: AddressOrigin,
    pub object: u32,
    pub level: Option<Level>,
    pub node: Option<u32>,
    pub is_remote: Option<bool>,
    pub page: Option<u64>,
    pub reads: bool,
    pub writes: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct AccessTally {
    pub count: u64,
    pub weight: f64,
    /// How many accesses the samples stand for.
    pub accesses: f64,
    pub latency: Latency,
}

/// Simulated accesses: the thread, and a row without its counts.
type SimulatedKey = (u32, Address, u32, bool, bool);

#[derive(Default)]
pub(crate) struct Memory {
    pub extra: Extra,
    /// Set if memory was recorded by sampling, even if no sample came of it.
    pub topology: Option<Topology>,
    node_of_cpu: HashMap<u32, u32>,
    /// Those whose samples have accesses.
    pub sources: BTreeSet<u32>,
    /// For each source of hardware samples, whether it has had loads, and stores.
    operations: BTreeMap<u32, (bool, bool)>,
    pub sampled: HashMap<AccessKey, AccessTally>,
    pub listed: Vec<Sample>,
    pub touches: Option<touches::Touches>,
    pub lines: sharing::Lines,
    pub caches: Option<Caches>,
    /// By instruction, or for [`Extra::Pages`] by page.
    pub simulated: HashMap<SimulatedKey, [u64; MAX_LEVELS + 1]>,
    /// Fetches of instructions that missed, by thread and instruction.
    pub fetches: HashMap<(u32, Address), [u64; MAX_LEVELS + 1]>,
    /// Likewise.
    pub mispredicted: HashMap<(u32, Address), u64>,
    /// Lines read and written, by controller and socket's CPU.
    pub traffic: BTreeMap<(String, u32), [u64; 2]>,
}

/// The sample, moved to the instruction that made its access.
pub(crate) fn accessing(sample: &Sample, access: &Access) -> SampleKey {
    let key = SampleKey::from(sample);
    let offset = key.leaf.offset.wrapping_add_signed(access.instruction_step.into());
    SampleKey { leaf: Address { offset, ..key.leaf }, exact: true, ..key }
}

impl Memory {
    pub fn is_recorded(&self) -> bool {
        self.topology.is_some() || self.caches.is_some() || !self.sources.is_empty()
    }

    pub fn page_size(&self) -> u64 {
        let size = self.topology.as_ref().map(|topology| topology.page_size);
        size.filter(|&size| size > 0).unwrap_or(USUAL_PAGE).into()
    }

    pub fn set_topology(&mut self, topology: Topology) {
        let cpus =
            topology.nodes.iter().flat_map(|node| node.cpus.iter().map(|&cpu| (cpu, node.id)));
        self.node_of_cpu = cpus.collect();
        self.lines.set_line_size(topology.line_size);
        self.topology = Some(topology);
    }

    /// Whether loads and stores are separate events among these sources, as on Intel. There the one
    /// counts a random part of the slow loads and the other every store, so they have no common scale.
    pub fn has_stores_apart(&self, is_wanted: impl Fn(u32) -> bool) -> bool {
        let has_only = |operation| {
            self.operations.iter().any(|(&source, &seen)| seen == operation && is_wanted(source))
        };
        has_only((true, false)) && has_only((false, true))
    }

    /// By where the thread and the page were, or else by what the hardware says.
    pub fn is_remote(&self, sample: &Sample, access: &Access) -> Option<bool> {
        let by_level = access.level().is_remote();
        if self.topology.as_ref().is_some_and(|topology| topology.nodes.len() == 1) {
            // AMD calls the caches of other dies remote, whatever the nodes are.
            return (access.node.is_some() || by_level.is_some()).then_some(false);
        }
        let own = sample.cpu.and_then(|cpu| self.node_of_cpu.get(&cpu).copied());
        let by_placement = own.zip(access.node).map(|(own, other)| own != other);
        match access.level() {
            // The page's node is asked later, when it may have moved.
            Level::RemoteRam | Level::RemotePersistent | Level::RemoteCxl => by_level,
            _ => by_placement.or(by_level),
        }
    }

    /// `pid` is that of the sample's thread.
    pub fn add_sample(&mut self, sample: &Sample, access: &Access, pid: u32) {
        let page_size = self.page_size();
        let page = access.address.map(|address| address - address % page_size);
        let key = AccessKey {
            sample: accessing(sample, access),
            origin: access.origin(),
            object: access.object,
            level: access.level.map(|_| access.level()),
            node: access.node,
            is_remote: self.is_remote(sample, access),
            page: page.filter(|_| self.extra == Extra::Pages),
            reads: access.reads,
            writes: access.writes,
        };
        let tally = self.sampled.entry(key).or_default();
        tally.count += 1;
        tally.weight += weight(sample, access);
        // The timer's weights are time, and say nothing of how many accesses there were.
        let accesses = if key.level.is_some() { sample.weight.max(1) as f64 } else { 1.0 };
        tally.accesses += accesses;
        tally.latency += Latency::of(access, accesses);
        if key.level.is_some() {
            let (loads, stores) = self.operations.entry(sample.source).or_default();
            (*loads, *stores) = (*loads || access.reads, *stores || access.writes);
        }
        if let Some((touches, address)) = self.touches.as_mut().zip(access.address)
            && key.origin != AddressOrigin::ObjectOnly
        {
            let Sample { time_ns, thread, .. } = *sample;
            touches.add(Touch {
                time_ns,
                address,
                object: key.object,
                thread,
                sample: Some(key.sample),
                count: 1,
            });
        }
        match self.extra {
            Extra::Lines => self.lines.add(sample, access, pid),
            Extra::Samples if access.origin() != AddressOrigin::NoAccess => {
                self.listed.push(*sample)
            }
            _ => {}
        }
    }

    pub fn add_simulated(&mut self, simulated: &Simulated) {
        let Simulated { thread, by_instruction, by_page, fetches, mispredicted, .. } = simulated;
        for &Served { module, address, ref counts, .. } in fetches {
            let totals =
                self.fetches.entry((*thread, Address { module, offset: address })).or_default();
            totals
                .iter_mut()
                .zip(counts)
                .for_each(|(total, count)| *total = total.saturating_add(*count));
        }
        for &Mispredicted { module, address, times } in mispredicted {
            let total = self
                .mispredicted
                .entry((*thread, Address { module, offset: address }))
                .or_default();
            *total = total.saturating_add(times);
        }
        if let Some(touches) = &mut self.touches {
            for &Served { address, object, ref counts, .. } in by_page {
                let count = counts.iter().fold(0, |sum: u64, &count| sum.saturating_add(count));
                touches.add(Touch {
                    time_ns: simulated.time_ns,
                    address,
                    object,
                    thread: *thread,
                    sample: None,
                    count,
                });
            }
        }
        let rows = if self.extra == Extra::Pages { by_page } else { by_instruction };
        for &Served { module, address, object, reads, writes, ref counts } in rows {
            let key = (*thread, Address { module, offset: address }, object, reads, writes);
            for (total, count) in self.simulated.entry(key).or_default().iter_mut().zip(counts) {
                *total = total.saturating_add(*count);
            }
        }
    }

    pub fn add_traffic(&mut self, Traffic { name, cpu, reads, writes, .. }: Traffic) {
        let total = self.traffic.entry((name, cpu)).or_default();
        *total = [total[0].saturating_add(reads), total[1].saturating_add(writes)];
    }
}

/// The time that a sample stands for: on the timer its own, and from hardware the latency of all
/// the accesses that it was picked from. An access with no latency was too quick to be given one.
fn weight(sample: &Sample, access: &Access) -> f64 {
    sample.weight.max(1) as f64 * f64::from(access.latency_cycles.unwrap_or(1).max(1))
}
