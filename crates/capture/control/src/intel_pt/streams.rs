//! The open events of a recording by Intel PT, and the emptying of their rings.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, AsRawFd};

use coreglass_linux::perf::abi::{Attr, config, flag, kind};
use coreglass_linux::perf::{PerfEvent, Ring, Scope};
use coreglass_linux::system::{Watchlist, monotonic_ns, page_size, time_stamp};
use coreglass_model::event::{Arch, Kept, LossCause, Processor};
use coreglass_perf::convert::Buffers;
use coreglass_perf::journal::SAMPLE_TYPE;
use coreglass_perf::record::{Body, Record};
use coreglass_perf::{Decoded, Decoder};
use coreglass_pt::hardware::Setting;
use coreglass_pt::packet::find_sync;

use super::{Timing, Unit};
use crate::Owner;

/// For the kernel's records. It is small, so that packets get most of an ordinary user's share.
const RECORDS_SIZE: usize = 64 << 10;
const EXECUTE_BREAKPOINT: u32 = 4;
const REVIVAL_INTERVAL_NS: u64 = 10_000_000;

struct Place {
    /// It belongs to the first event for packets.
    ring: Ring,
    /// Those of other threads on the same CPU.
    more: Vec<PerfEvent>,
    /// Those for records and triggers, which stay on.
    others: Vec<PerfEvent>,
    /// Once it has been near full, when it was last switched on. The kernel may have switched an
    /// event off without a record, or the record may have been lost.
    suspect_since_ns: Option<u64>,
}

impl Place {
    fn set_enabled(&self, enabled: bool) -> io::Result<()> {
        [self.ring.event()]
            .into_iter()
            .chain(&self.more)
            .try_for_each(|event| event.set_enabled(enabled))
    }
}

pub struct Streams {
    pub buffers: Buffers,
    pub decoder: Decoder,
    /// It is readable when a ring wants emptying.
    pub watchlist: Watchlist,
    /// The bytes of each buffer, which shrink to what may be locked.
    pub size: usize,
    packets: Attr,
    /// Those that have a buffer each; with none, threads have.
    cpus: Option<Vec<u32>>,
    places: BTreeMap<Owner, Place>,
}

impl Streams {
    /// With `overwrites`, only the last packets are kept.
    pub fn new(
        unit: &Unit,
        timing: Timing,
        cpus: Option<Vec<u32>>,
        size: usize,
        overwrites: bool,
    ) -> io::Result<Self> {
        let packets = unit.event(timing, None).map_err(io::Error::other)?;
        let processor =
            Processor { mtc_period: unit.mtc_period(timing).unwrap_or(0), ..unit.processor };
        let recent_ticks = time_stamp();
        let mut buffers = Buffers::new(Setting {
            processor,
            compresses_returns: true,
            keeps_kernel: false,
            recent_ticks,
        })?;
        buffers.kept = if overwrites { Kept::LastStretch } else { Kept::Whole };
        let inherit = if cpus.is_some() { flag::INHERIT } else { 0 };
        // All events lay their records out alike, so that one description serves.
        let packets = Attr { sample_type: SAMPLE_TYPE, flags: packets.flags | inherit, ..packets };
        let mut decoder = Decoder::new(Arch::X86_64);
        decoder.add_event(packets, 1);
        if buffers.kept == Kept::Whole {
            decoder.expect_flow();
        } else {
            decoder.expect_recent_flow();
        }
        Ok(Self {
            buffers,
            decoder,
            watchlist: Watchlist::new()?,
            size,
            packets,
            cpus,
            places: BTreeMap::new(),
        })
    }

    pub fn is_per_thread(&self) -> bool {
        self.cpus.is_none()
    }

    pub fn any_ring(&self) -> Option<&Ring> {
        self.places.values().next().map(|place| &place.ring)
    }

    /// Takes the conversion of time from a ring. Gives what turns the kernel's times into the monotonic
    /// clock's, as no other clock goes with Intel PT.
    pub fn learn_time(&mut self) -> u64 {
        let Some(conversion) = self.any_ring().and_then(Ring::time_conversion) else { return 0 };
        let processor = &mut self.buffers.setting.processor;
        (processor.time_zero, processor.time_multiplier, processor.time_shift) = conversion;
        let shift_ns = monotonic_ns().wrapping_sub(processor.time_ns(time_stamp()));
        processor.time_zero = processor.time_zero.wrapping_add(shift_ns);
        self.decoder.shift_times(shift_ns);
        shift_ns
    }

    fn owners_for(&self, tid: u32) -> Vec<(Owner, Option<u32>)> {
        let of_cpus =
            |cpus: &Vec<u32>| cpus.iter().map(|&cpu| (Owner::Cpu(cpu), Some(cpu))).collect();
        self.cpus.as_ref().map_or(vec![(Owner::Thread(tid), None)], of_cpus)
    }

    /// Opens a thread's events, with the packets switched off. With `at_exec` its records start with
    /// its `exec`, and if that holds true then so do its packets.
    pub fn open(&mut self, tid: u32, at_exec: Option<bool>) -> io::Result<()> {
        let on_exec = |wanted: bool| if wanted { flag::ENABLE_ON_EXEC } else { 0 };
        let packets =
            Attr { flags: self.packets.flags | on_exec(at_exec == Some(true)), ..self.packets };
        let wanted = flag::MMAP
            | flag::MMAP2
            | flag::COMM
            | flag::COMM_EXEC
            | flag::TASK
            | on_exec(at_exec.is_some());
        let switches = if self.is_per_thread() { 0 } else { flag::CONTEXT_SWITCH };
        let records = Attr {
            kind: kind::SOFTWARE,
            config: config::SW_DUMMY,
            flags: self.packets.flags | wanted | switches,
            ..self.packets
        };
        let filters =
            Vec::from_iter(self.buffers.filters.iter().map(ToString::to_string)).join(",");
        let open_packets = |cpu| {
            let event = PerfEvent::open(&packets, Scope::Thread(tid), cpu)?;
            if filters.is_empty() { Ok(event) } else { event.set_filter(&filters).map(|()| event) }
        };
        let owners = self.owners_for(tid);
        if owners.iter().all(|owner| !self.places.contains_key(&owner.0)) {
            for (ring, &(owner, _)) in self.map_all(&owners, open_packets)?.into_iter().zip(&owners)
            {
                self.watchlist.add(ring.as_fd())?;
                let (more, others, suspect_since_ns) = Default::default();
                self.places.insert(owner, Place { ring, more, others, suspect_since_ns });
            }
        } else {
            for (owner, cpu) in &owners {
                let Some(place) = self.places.get_mut(owner) else { continue };
                let event = open_packets(*cpu)?;
                event.redirect_to(place.ring.as_fd().as_raw_fd())?;
                place.more.push(event);
            }
        }
        owners
            .into_iter()
            .try_for_each(|place| self.add_other(&records, tid, place, at_exec.is_none()))
    }

    pub fn has_buffer(&self, tid: u32) -> bool {
        self.places.contains_key(&Owner::Thread(tid))
    }

    /// All shrink together, or the first would take the locked memory that the last need.
    fn map_all(
        &mut self,
        owners: &[(Owner, Option<u32>)],
        open: impl Fn(Option<u32>) -> io::Result<PerfEvent>,
    ) -> io::Result<Vec<Ring>> {
        loop {
            let events =
                owners.iter().map(|owner| open(owner.1)).collect::<io::Result<Vec<_>>>()?;
            let map = |event| {
                let ring = Ring::map(event, RECORDS_SIZE.max(page_size()))?;
                if self.buffers.kept == Kept::Whole {
                    ring.with_aux(self.size)
                } else {
                    ring.with_overwritten_aux(self.size)
                }
            };
            match events.into_iter().map(map).collect::<io::Result<_>>() {
                Err(error) if !matches!(error.raw_os_error(), Some(libc::EPERM | libc::ENOMEM)) => {
                    return Err(error);
                }
                Err(_) if self.size > 2 * page_size() => self.size /= 2,
                Err(_) => {
                    return Err(io::Error::other(
                        "no locked memory is left for a buffer; raise ulimit -l",
                    ));
                }
                rings => return rings,
            }
        }
    }

    fn add_other(
        &mut self,
        attr: &Attr,
        tid: u32,
        (owner, cpu): (Owner, Option<u32>),
        is_on: bool,
    ) -> io::Result<()> {
        let Some(place) = self.places.get_mut(&owner) else { return Ok(()) };
        let event = PerfEvent::open(attr, Scope::Thread(tid), cpu)?;
        event.redirect_to(place.ring.as_fd().as_raw_fd())?;
        event.set_enabled(is_on)?;
        place.others.push(event);
        Ok(())
    }

    /// Makes the thread give a sample when it comes to `address`.
    pub fn set_trigger(&mut self, tid: u32, address: u64) -> io::Result<()> {
        let Attr { sample_type, flags, .. } = self.packets;
        let (bp_type, config1, config2) = (EXECUTE_BREAKPOINT, address, size_of::<u64>() as u64);
        let attr = Attr {
            kind: kind::BREAKPOINT,
            bp_type,
            config1,
            config2,
            period: 1,
            wakeup: 1,
            sample_type,
            flags,
            ..Attr::default()
        };
        // The address means nothing after an `exec`, but only Linux 5.13 and later take the flag.
        let fleeting = Attr { flags: flags | flag::REMOVE_ON_EXEC, ..attr };
        self.owners_for(tid).into_iter().try_for_each(|place| {
            self.add_other(&fleeting, tid, place, true)
                .or_else(|_| self.add_other(&attr, tid, place, true))
        })
    }

    pub fn set_enabled(&self, enabled: bool) -> io::Result<()> {
        self.places.values().try_for_each(|place| place.set_enabled(enabled))
    }

    /// Passes on the kernel's records, and stores the packets of rings that are not overwritten.
    pub fn drain(&mut self, is_running: bool, mut visit: impl FnMut(Record)) -> io::Result<()> {
        for (&owner, place) in &mut self.places {
            let mut ran_full = false;
            place.ring.drain(|bytes| {
                self.buffers.journal.iter_mut().for_each(|journal| journal.add_record(bytes));
                let Decoded::Record(record) = self.decoder.decode(bytes) else { return };
                match record.body {
                    Body::Lost { cause: LossCause::Hardware, .. } => ran_full = true,
                    Body::SwitchIn | Body::SwitchOut { .. } => {}
                    _ => visit(record),
                }
            });
            let packets =
                if self.buffers.kept == Kept::Whole { place.ring.take_aux() } else { Vec::new() };
            self.buffers.add(owner, &packets)?;
            if ran_full {
                self.buffers.note_loss(owner);
            }
            let is_due = place
                .suspect_since_ns
                .is_some_and(|since_ns| monotonic_ns() > since_ns + REVIVAL_INTERVAL_NS);
            if ran_full || is_due || packets.len() > self.size / 4 * 3 {
                place.suspect_since_ns = Some(monotonic_ns());
                place.set_enabled(is_running)?;
            }
        }
        Ok(())
    }

    /// Stores what is left in a buffer, and closes it.
    pub fn close(&mut self, owner: Owner) -> io::Result<()> {
        let Some(mut place) = self.places.remove(&owner) else { return Ok(()) };
        place.set_enabled(false)?;
        if self.buffers.kept == Kept::Whole {
            return self.buffers.add(owner, &place.ring.take_aux());
        }
        let packets = place.ring.copy_aux();
        self.buffers.add(owner, &packets[find_sync(&packets).unwrap_or(packets.len())..])
    }

    pub fn close_all(&mut self) -> io::Result<()> {
        Vec::from_iter(self.places.keys().copied())
            .into_iter()
            .try_for_each(|owner| self.close(owner))
    }
}
