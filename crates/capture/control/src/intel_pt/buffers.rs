//! Buffers that the CPU overwrites until a debugger or a library asks for them.

use std::collections::{BTreeMap, VecDeque};

use coreglass_linux::perf::abi::{Attr, flag, record};
use coreglass_linux::perf::{PerfEvent, Ring, Scope};
use coreglass_model::bytes::Cursor;
use coreglass_model::event::Processor;

use super::{Timing, Unit};
use crate::{Config, Error, Owner, Part};

/// Switches come far more often than a thread's mappings.
const LEAST_FOR_SWITCHES: usize = 256 << 10;

struct Buffer {
    ring: Ring,
    /// The kernel's newest records, as many as its ring would hold.
    records: VecDeque<Vec<u8>>,
    records_size: usize,
}

pub struct Hardware {
    unit: Unit,
    buffers: BTreeMap<Owner, Buffer>,
}

impl Hardware {
    pub fn new(unit: Unit) -> Self {
        Self { unit, buffers: BTreeMap::new() }
    }

    pub fn processor(&self) -> Processor {
        self.unit.processor
    }

    pub fn start(&mut self, owner: Owner, config: &Config) -> Result<(), Error> {
        // A CPU's packets can be shared out among threads only by their times.
        let timing = if config.timestamps || config.per_cpu { Timing::Stamps } else { Timing::Off };
        // A ring that has wrapped can be read only from a sync point, so small ones need many.
        let period = config.psb_period.or((config.buffer_size <= 64 << 10).then_some(0));
        let attr = self.unit.event(timing, period).map_err(Error::Unsupported)?;
        let (records, scope, cpu, size) = match owner {
            Owner::Thread(tid) => (
                flag::MMAP | flag::MMAP2 | flag::COMM,
                Scope::Thread(tid),
                None,
                config.metadata_size,
            ),
            Owner::Cpu(cpu) => (
                flag::CONTEXT_SWITCH,
                Scope::Machine,
                Some(cpu),
                config.metadata_size.max(LEAST_FOR_SWITCHES),
            ),
        };
        let event = PerfEvent::open(&Attr { flags: attr.flags | records, ..attr }, scope, cpu)?;
        let ring =
            Ring::map(event, size).and_then(|ring| ring.with_overwritten_aux(config.buffer_size));
        let ring = ring.map_err(|error| match error.raw_os_error() {
            Some(libc::EPERM) => Error::Unsupported(
                "the buffer passes this user's locked memory; make it smaller, or raise ulimit -l"
                    .into(),
            ),
            _ => error.into(),
        })?;
        ring.event().set_enabled(matches!(owner, Owner::Thread(_)))?;
        self.unit.learn_time(&ring);
        self.buffers.insert(owner, Buffer { ring, records: VecDeque::new(), records_size: 0 });
        Ok(())
    }

    /// Buffers for CPUs are on only while the process runs.
    pub fn set_running(&self, is_running: bool) {
        for (_, buffer) in self.buffers.range(Owner::Cpu(0)..) {
            // It fails only for a descriptor that is no event's.
            let _ = buffer.ring.event().set_enabled(is_running);
        }
    }

    pub fn stop(&mut self, owner: Owner) {
        self.buffers.remove(&owner);
    }

    /// Takes the kernel's records, which it would otherwise stop writing.
    pub fn gather(&mut self) {
        for Buffer { ring, records, records_size } in self.buffers.values_mut() {
            ring.drain(|bytes| {
                if !matches!(Cursor(bytes).u32(), Some(record::AUX | record::ITRACE_START)) {
                    *records_size += bytes.len();
                    records.push_back(bytes.into());
                }
            });
            while let Some(oldest) = records.pop_front_if(|_| *records_size > ring.size()) {
                *records_size -= oldest.len();
            }
        }
    }

    pub fn read(&mut self, owner: Owner, part: Part) -> Result<Vec<u8>, Error> {
        self.gather();
        let Some(Buffer { ring, records, .. }) = self.buffers.get(&owner) else {
            return Ok(Vec::new());
        };
        if part == Part::Metadata {
            return Ok(records.iter().flatten().copied().collect());
        }
        // Until then the CPU may hold packets back, and the head is stale.
        ring.event().set_enabled(false)?;
        let packets = ring.copy_aux();
        ring.event().set_enabled(matches!(owner, Owner::Thread(_)))?;
        Ok(packets)
    }
}
