//! The buffers that Arm's SPE writes its packets to, one for each CPU.

use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};

use coreglass_linux::error_text;
use coreglass_linux::perf::{PerfEvent, Ring, Scope};
use coreglass_linux::sysfs::Sysfs;
use coreglass_linux::system::{monotonic_ns, page_size};
use coreglass_memory::events::{MemoryEvent, Unit};
use coreglass_memory::spe::buffer::{self, Handover};
use coreglass_memory::spe::{Clock, Sources};
use coreglass_model::event::LossCause;
use coreglass_perf::record::Body;
use coreglass_perf::{Decoded, Decoder, Sorter, SpePackets};

use super::descriptors::{Descriptors, Role};
use crate::Target;

const RECORDS_SIZE: usize = 64 << 10;

#[derive(Default)]
pub struct Spe {
    /// The buffers' own events take the samples. The kernel lets SPE have events on threads or on
    /// CPUs but not both, and only one on each.
    is_machine_wide: bool,
    /// Each with all that is known of its packets beforehand.
    buffers: Vec<(Ring, SpePackets<'static>)>,
    handover: Handover,
}

impl Spe {
    /// Maps the buffers for those of `events` that are SPE's, or says in a few words why not.
    pub fn map(events: &[MemoryEvent], sysfs: &Sysfs, target: &Target) -> Result<Self, String> {
        let is_machine_wide = *target == Target::Machine;
        let scope = if is_machine_wide { Scope::Machine } else { Scope::Caller };
        let map = |(event, cpu): (&MemoryEvent, u32)| {
            if matches!(target, Target::Cgroup(_)) {
                return Err(io::Error::other("it cannot follow a cgroup"));
            }
            // Only an event of the same unit can own it.
            let owner = PerfEvent::open(&event.attr, scope, Some(cpu))?;
            let ring = Ring::map(owner, RECORDS_SIZE.max(page_size()))?
                .with_aux(buffer::usual_size(page_size()))?;
            let packets = SpePackets {
                bytes: &[],
                source: 0,
                period: event.attr.period,
                cpu: Some(cpu),
                tid: None,
                clock: None,
                sources: Sources::of_all(sysfs.arm_cpu_id(cpu)),
            };
            Ok((ring, packets))
        };
        let events = events.iter().filter(|event| event.unit == Unit::Spe);
        let places = events.flat_map(|event| event.cpus.iter().map(move |&cpu| (event, cpu)));
        let buffers = places.map(map).collect::<io::Result<_>>();
        let buffers =
            buffers.map_err(|error| format!("SPE cannot be used ({})", error_text(&error)))?;
        Ok(Self { is_machine_wide, buffers, handover: Handover::default() })
    }

    pub fn is_used(&self) -> bool {
        !self.buffers.is_empty()
    }

    /// Makes the kernel hand over its packets if that is due, and gives the time up to which it has.
    /// Later records must be held back, to stay in order with those yet to come.
    pub fn hand_over(&mut self, descriptors: &mut Descriptors) -> Option<u64> {
        if !self.is_used() {
            return None;
        }
        let mut handover = std::mem::take(&mut self.handover);
        handover.force_if_due(monotonic_ns, || {
            for enabled in [false, true] {
                // Switching fails only for an event that is gone, which has handed over all it had.
                let _ = match self.is_machine_wide {
                    true => self.set_enabled(enabled),
                    false => descriptors.set_enabled(Role::Precise, enabled),
                };
            }
        });
        self.handover = handover;
        Some(self.handover.complete_ns())
    }

    /// Names an event's samples, and gives each CPU that it must be opened on with its buffer.
    pub fn assign(&mut self, event: &MemoryEvent, source: u32) -> Vec<(u32, RawFd)> {
        let mut rings = Vec::new();
        for (ring, packets) in &mut self.buffers {
            let Some(cpu) = packets.cpu.filter(|cpu| event.cpus.contains(cpu)) else { continue };
            packets.source = source;
            rings.extend((!self.is_machine_wide).then(|| (cpu, ring.as_fd().as_raw_fd())));
        }
        rings
    }

    /// The events that take samples without being opened on the target, each with its source.
    fn own_events(&self) -> impl Iterator<Item = (&PerfEvent, u32)> {
        let buffers = self.buffers.iter().filter(|_| self.is_machine_wide);
        buffers.map(|(ring, packets)| (ring.event(), packets.source))
    }

    /// `sources` has the source of each of the decoder's events.
    pub fn introduce(&self, decoder: &mut Decoder, sources: &[u32]) {
        if self.is_used() {
            decoder.expect_spe();
        }
        for (event, source) in self.own_events() {
            if let (Ok(id), Some(layout)) =
                (event.id(), sources.iter().position(|&other| other == source))
            {
                decoder.add_id(id, layout);
            }
        }
    }

    pub fn set_enabled(&self, enabled: bool) -> io::Result<()> {
        self.own_events().try_for_each(|(event, _)| event.set_enabled(enabled))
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
