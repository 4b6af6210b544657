//! The buffers that Arm's SPE writes its packets to, one for each CPU.

use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};

use coreglass_linux::perf::{PerfEvent, Ring, Scope};
use coreglass_linux::sysfs::Sysfs;
use coreglass_linux::system::{monotonic_ns, page_size};
use coreglass_memory::events::MemoryEvent;
use coreglass_memory::spe::{Clock, has_common_sources};
use coreglass_model::event::LossCause;
use coreglass_model::units::MILLISECOND;
use coreglass_perf::record::Body;
use coreglass_perf::{Decoded, Decoder, Sorter, SpePackets};

/// Two seconds of records at the usual rate.
const PACKETS_SIZE: usize = 128 << 10;
const RECORDS_SIZE: usize = 64 << 10;
/// Packets are handed over a page at a time, which at the usual rate takes about this long.
const DELAY_NS: u64 = 60 * MILLISECOND;

pub struct Spe {
    sysfs: Sysfs,
    /// Each with all that is known of its packets beforehand.
    buffers: Vec<(Ring, SpePackets<'static>)>,
}

impl Spe {
    pub fn new(sysfs: &Sysfs) -> Self {
        Self { sysfs: sysfs.clone(), buffers: Vec::new() }
    }

    pub fn is_used(&self) -> bool {
        !self.buffers.is_empty()
    }

    /// How long other records must be held back, to stay in order with these.
    pub fn delay_ns(&self) -> u64 {
        if self.is_used() { DELAY_NS } else { 0 }
    }

    /// Maps the buffers for an event, and gives each CPU's.
    pub fn add(&mut self, event: &MemoryEvent, source: u32) -> io::Result<Vec<(u32, RawFd)>> {
        let map = |&cpu: &u32| {
            // Only an event of the same unit can own it. This one is never switched on.
            let owner = PerfEvent::open(&event.attr, Scope::Caller, Some(cpu))?;
            let ring = Ring::map(owner, RECORDS_SIZE.max(page_size()))?.with_aux(PACKETS_SIZE)?;
            let descriptor = ring.as_fd().as_raw_fd();
            let packets = SpePackets {
                bytes: &[],
                source,
                period: event.attr.period,
                cpu: Some(cpu),
                tid: None,
                clock: None,
                has_common_sources: self.sysfs.arm_cpu_id(cpu).is_some_and(has_common_sources),
            };
            self.buffers.push((ring, packets));
            Ok((cpu, descriptor))
        };
        event.cpus.iter().map(map).collect()
    }

    /// Gives whether a buffer ran full, for which the kernel switches its event off.
    pub fn drain(&mut self, decoder: &mut Decoder, sorter: &mut Sorter) -> bool {
        let mut ran_full = false;
        for (ring, packets) in &mut self.buffers {
            // First, so that the records which say whose they are have been written.
            let bytes = &ring.take_aux();
            ring.drain(|bytes| {
                if let Decoded::Record(record) = decoder.decode(bytes) {
                    ran_full |=
                        matches!(record.body, Body::Lost { cause: LossCause::Hardware, .. });
                    sorter.push(record);
                }
            });
            let clock = Clock::of_this_machine(monotonic_ns());
            decoder
                .decode_spe(&SpePackets { bytes, clock, ..*packets }, |record| sorter.push(record));
        }
        ran_full
    }
}
