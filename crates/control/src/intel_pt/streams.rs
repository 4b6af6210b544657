//! The open events of a recording by Intel PT, and the emptying of their rings.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, AsRawFd};

use coreglass_linux::perf::abi::{Attr, config, flag, kind, sample};
use coreglass_linux::perf::{PerfEvent, Ring, Scope};
use coreglass_linux::system::{Watchlist, page_size};
use coreglass_model::event::{Arch, Kept, LossCause};
use coreglass_perf::convert::Buffers;
use coreglass_perf::record::{Body, Record};
use coreglass_perf::{Decoded, Decoder};
use coreglass_pt::packet::find_sync;

use crate::Owner;

/// For the kernel's records. It is small, so that packets get most of an ordinary user's share.
const RECORDS_SIZE: usize = 64 << 10;
const EXECUTE_BREAKPOINT: u32 = 4;

struct Place {
    /// It belongs to the first event for packets.
    ring: Ring,
    /// Those of other threads on the same CPU.
    more: Vec<PerfEvent>,
    /// Those for records and triggers, which stay on.
    others: Vec<PerfEvent>,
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
    pub fn new(
        packets: Attr,
        cpus: Option<Vec<u32>>,
        size: usize,
        buffers: Buffers,
    ) -> io::Result<Self> {
        let inherit = if cpus.is_some() { flag::INHERIT } else { 0 };
        // All events lay their records out alike, so that one description serves.
        let sample_type = packets.sample_type | sample::IP | sample::CPU;
        let packets = Attr { sample_type, flags: packets.flags | inherit, ..packets };
        let mut decoder = Decoder::new(Arch::X86_64);
        decoder.add_event(packets, 1);
        decoder.expect_flow();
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
        for (owner, cpu) in self.owners_for(tid) {
            match self.places.get_mut(&owner) {
                Some(place) => {
                    let event = open_packets(cpu)?;
                    event.redirect_to(place.ring.as_fd().as_raw_fd())?;
                    place.more.push(event);
                }
                None => {
                    let ring = self.map(|| open_packets(cpu))?;
                    self.watchlist.add(ring.as_fd())?;
                    self.places.insert(owner, Place { ring, more: Vec::new(), others: Vec::new() });
                }
            }
            self.add_other(&records, tid, (owner, cpu), at_exec.is_none())?;
        }
        Ok(())
    }

    fn map(&mut self, open: impl Fn() -> io::Result<PerfEvent>) -> io::Result<Ring> {
        loop {
            let ring = Ring::map(open()?, RECORDS_SIZE.max(page_size()))?;
            let mapped = if self.buffers.kept == Kept::Whole {
                ring.with_aux(self.size)
            } else {
                ring.with_overwritten_aux(self.size)
            };
            match mapped {
                Err(error)
                    if matches!(error.raw_os_error(), Some(libc::EPERM | libc::ENOMEM))
                        && self.size > 2 * page_size() =>
                {
                    self.size /= 2
                }
                outcome => return outcome,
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
        self.owners_for(tid)
            .into_iter()
            .try_for_each(|place| self.add_other(&attr, tid, place, true))
    }

    pub fn set_enabled(&self, enabled: bool) -> io::Result<()> {
        self.places.values().try_for_each(|place| place.set_enabled(enabled))
    }

    /// Passes on the kernel's records, and stores the packets of rings that are not overwritten.
    pub fn drain(&mut self, is_running: bool, mut visit: impl FnMut(Record)) -> io::Result<()> {
        for (&owner, place) in &mut self.places {
            let mut ran_full = false;
            place.ring.drain(|bytes| {
                let Decoded::Record(record) = self.decoder.decode(bytes) else { return };
                match record.body {
                    Body::Lost { cause: LossCause::Hardware, .. } => ran_full = true,
                    Body::SwitchIn | Body::SwitchOut { .. } => {}
                    _ => visit(record),
                }
            });
            if self.buffers.kept == Kept::Whole {
                self.buffers.add(owner, &place.ring.take_aux())?;
            }
            // The kernel has switched the event off, so all that was just taken came before the loss.
            if ran_full {
                self.buffers.note_loss(owner);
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
