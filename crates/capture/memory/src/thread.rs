//! Samples the accesses of single threads with no recorder, for the libraries.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use coreglass_isa::Registers;
use coreglass_isa::access::{State, Suspect};
use coreglass_linux::perf::abi::{
    Attr, REGS_ABI_64, aux, config, flag, kind, misc, record, sample,
};
use coreglass_linux::perf::{PerfEvent, Ring, Scope};
use coreglass_linux::sysfs::Sysfs;
use coreglass_linux::{memory, system};
use coreglass_model::bytes::Cursor;
use coreglass_model::event::{AddressOrigin, Arch, Level};
use coreglass_model::units::SECOND;
use foldhash::HashMap;

use crate::DataSource;
use crate::events::{self, Chooser, MemoryEvent, Pace, Unit, Wish};
use crate::spe::buffer::{self, Handover};
use crate::spe::{self, Sources};

const LARGEST_RING: usize = 128 << 10;
const STACK_COPY: u32 = 256;
/// On the timer, a wish for every so many accesses takes each to be worth this much time.
const NS_AN_ACCESS: u64 = 100;
/// A timer interrupt costs some 20 us in a VM.
const SHORTEST_PERIOD_NS: u64 = 250_000;
const MAX_SUSPECTS: usize = 1 << 14;

/// One load or store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sample {
    /// When, on the clock that was asked for.
    pub time_ns: u64,
    /// The process.
    pub pid: u32,
    /// The thread.
    pub tid: u32,
    /// The CPU; SPE does not say.
    pub cpu: Option<u32>,
    /// How many events, or on the timer nanoseconds, it stands for.
    pub period: u64,
    /// The instruction that made the access.
    pub instruction: u64,
    /// The data's address.
    pub address: u64,
    /// What it was and what served it.
    pub source: DataSource,
    /// How long it took, where the hardware says.
    pub latency_cycles: Option<u32>,
}

/// How threads are sampled on this machine.
#[derive(Clone, Debug)]
pub struct Method {
    /// The hardware, or why it is the timer.
    pub unit: Result<Unit, String>,
    /// Each with the leader that it needs.
    events: Vec<(Option<Attr>, Attr)>,
    wish: Wish,
    clock: i32,
    sources: Sources,
}

impl Method {
    /// The best that there is. Times are on the POSIX `clock`.
    pub fn choose(sysfs: &Sysfs, wish: Wish, clock: i32) -> Self {
        let common = common_attr(clock);
        let probe = |leader: Option<&Attr>, attr: &Attr, _| {
            events::open(leader, attr, Scope::Caller, None).map(drop)
        };
        let (pmus, cpus) = (sysfs.pmus(), sysfs.online_cpus());
        let chosen = Chooser { pmus: &pmus, cpus: &cpus, common, wish, probe: &probe }.choose();
        let pair = |event: &MemoryEvent| (event.leader, event.attr);
        let sampled_cpus = chosen.iter().flatten().flat_map(|event| &event.cpus);
        let sources = Sources::of_all(sampled_cpus.filter_map(|&cpu| sysfs.arm_cpu_id(cpu)));
        Self {
            events: chosen.as_ref().map_or(vec![(None, timer(common, wish.pace))], |events| {
                events.iter().map(pair).collect()
            }),
            unit: chosen.map(|events| events[0].unit),
            wish,
            clock,
            sources,
        }
    }

    /// Changes to the timer if the hardware is taken on one of these threads, as SPE can be.
    pub fn usable_on(self, tids: &[u32]) -> Self {
        let is_busy = |&tid: &u32| {
            let opened = events::open(None, &self.events[0].1, Scope::Thread(tid), None);
            opened.is_err_and(|error| error.raw_os_error() == Some(libc::EBUSY))
        };
        if self.unit != Ok(Unit::Spe) || !tids.iter().any(is_busy) {
            return self;
        }
        let events = vec![(None, timer(common_attr(self.clock), self.wish.pace))];
        Self { events, unit: Err("another measurement has the thread's SPE".into()), ..self }
    }

    /// Makes samplers keep the kernel's records of new code, new threads and exits.
    pub fn with_side_records(mut self) -> Self {
        self.events[0].1.flags |= flag::MMAP | flag::TASK;
        self
    }

    /// Opens the events on a thread, switched off.
    pub fn open(&self, tid: u32) -> io::Result<ThreadSampler> {
        let (mut streams, page_size) = (Vec::new(), system::page_size());
        let (largest, smallest) = match self.unit {
            Ok(Unit::Spe) => (buffer::usual_size(page_size), buffer::smallest_size(page_size)),
            _ => (LARGEST_RING, 2 * page_size),
        };
        for (leader, attr) in &self.events {
            let mut size = largest;
            // What may be locked is limited, and shared by all of a user's rings.
            streams.push(loop {
                match self.stream(leader.as_ref(), attr, tid, size) {
                    Err(error) if error.raw_os_error() == Some(libc::EPERM) && size > smallest => {
                        size /= 2;
                    }
                    outcome => break outcome?,
                }
            });
        }
        let (pid, suspects) = (std::process::id(), HashMap::default());
        Ok(ThreadSampler {
            method: self.clone(),
            pid,
            tid,
            streams,
            suspects,
            is_enabled: false,
            was_stopped: false,
            handover: Handover::default(),
            drained: Drained::default(),
        })
    }

    fn stream(
        &self,
        leader: Option<&Attr>,
        attr: &Attr,
        tid: u32,
        size: usize,
    ) -> io::Result<Stream> {
        let attr = Attr { flags: attr.flags | flag::WATERMARK, wakeup: size as u32 / 4, ..*attr };
        let (leader, event) = events::open(leader, &attr, Scope::Thread(tid), None)?;
        let ring = match self.unit {
            Ok(Unit::Spe) => Ring::map(event, system::page_size())?.with_aux(size)?,
            _ => Ring::map(event, size)?,
        };
        Ok(Stream { leader, ring, attr })
    }
}

fn common_attr(clock: i32) -> Attr {
    Attr {
        sample_type: sample::IDENTIFIER | sample::TID | sample::TIME,
        flags: flag::DISABLED | flag::USE_CLOCKID | flag::EXCLUDE_KERNEL | flag::EXCLUDE_HV,
        clockid: clock,
        ..Attr::default()
    }
}

fn timer(common: Attr, pace: Pace) -> Attr {
    let period = match pace {
        Pace::Hertz(rate) => SECOND / rate.max(1),
        Pace::Every(count) => count.saturating_mul(NS_AN_ACCESS).min(SECOND),
    };
    let fields = sample::IP | sample::CPU | sample::PERIOD | sample::REGS_USER | sample::STACK_USER;
    Attr {
        kind: kind::SOFTWARE,
        config: config::SW_CPU_CLOCK,
        period: period.max(SHORTEST_PERIOD_NS),
        sample_type: common.sample_type | fields,
        sample_regs_user: Registers::perf_mask(Arch::host()),
        sample_stack_user: STACK_COPY,
        ..common
    }
}

struct Stream {
    leader: Option<PerfEvent>,
    ring: Ring,
    attr: Attr,
}

impl Stream {
    fn set_enabled(&self, enabled: bool) -> io::Result<()> {
        let mut events = [self.ring.event()].into_iter().chain(&self.leader);
        events.try_for_each(|event| event.set_enabled(enabled))
    }
}

/// What has come of one thread since the last time.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Drained {
    /// In order of time.
    pub samples: Vec<Sample>,
    /// See [`Method::with_side_records`].
    pub side_records: Vec<Vec<u8>>,
    /// Samples that the kernel or the hardware dropped.
    pub lost: u64,
    /// Samples of accesses whose address could not be recovered.
    pub without_address: u64,
}

/// The open events of one thread.
pub struct ThreadSampler {
    method: Method,
    pid: u32,
    tid: u32,
    streams: Vec<Stream>,
    suspects: HashMap<u64, Suspect>,
    is_enabled: bool,
    was_stopped: bool,
    handover: Handover,
    drained: Drained,
}

impl ThreadSampler {
    /// Starts or stops sampling.
    pub fn set_enabled(&mut self, enabled: bool) -> io::Result<()> {
        self.is_enabled = enabled;
        self.streams.iter().try_for_each(|stream| stream.set_enabled(enabled))
    }

    /// Each is readable when its ring should be drained, and for good once the thread has ended.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.streams.iter().map(|stream| stream.ring.as_fd())
    }

    /// Takes all that waits.
    pub fn drain(&mut self) -> Drained {
        if self.method.unit == Ok(Unit::Spe) && self.is_enabled {
            self.handover.force_if_due(system::monotonic_ns, || {
                for stream in &self.streams {
                    // It fails only if the thread has ended.
                    let _ = stream.set_enabled(false).and(stream.set_enabled(true));
                }
            });
        }
        let (mut streams, mut samples) = (std::mem::take(&mut self.streams), Vec::new());
        for Stream { ring, attr, .. } in &mut streams {
            ring.drain(|bytes| samples.extend(self.take_record(attr, Cursor(bytes))));
            self.take_packets(attr, &ring.take_aux(), &mut samples);
        }
        self.streams = streams;
        if std::mem::take(&mut self.was_stopped) && self.is_enabled {
            // It fails only if the thread has ended.
            let _ = self.set_enabled(true);
        }
        let Wish { loads, stores, .. } = self.method.wish;
        samples.retain(|Sample { source, .. }| {
            (loads && source.reads()) || (stores && source.writes())
        });
        samples.sort_by_key(|sample| sample.time_ns);
        Drained { samples, ..std::mem::take(&mut self.drained) }
    }

    fn take_packets(&mut self, attr: &Attr, packets: &[u8], samples: &mut Vec<Sample>) {
        if packets.is_empty() {
            return;
        }
        let now_ns = system::posix_clock_ns(self.method.clock);
        let clock = spe::Clock::of_this_machine(now_ns);
        self.drained.lost += spe::decode(packets, |record| {
            samples.extend(record.address.map(|address| Sample {
                time_ns:
                    clock.zip(record.ticks).map_or(now_ns, |(clock, ticks)| clock.time_ns(ticks)),
                pid: self.pid,
                tid: self.tid,
                cpu: None,
                period: attr.period,
                instruction: record.instruction,
                address,
                source: record.data_source(self.method.sources),
                latency_cycles: record.latency_cycles,
            }));
        });
    }

    fn take_record(&mut self, attr: &Attr, mut fields: Cursor) -> Option<Sample> {
        let whole = fields.0;
        let (kind, flags, _size) = (fields.u32()?, fields.u16()?, fields.u16()?);
        match kind {
            record::SAMPLE if flags & misc::CPUMODE_MASK == misc::USER => {}
            record::LOST | record::LOST_SAMPLES => {
                self.drained.lost +=
                    fields.u64s(if kind == record::LOST { 2 } else { 1 })?.last()?;
                return None;
            }
            record::MMAP | record::FORK | record::EXIT => {
                self.drained.side_records.push(whole.into());
                return None;
            }
            // The kernel stops SPE when its buffer is full.
            record::AUX if fields.u64s(3)?.last()? & aux::TRUNCATED != 0 => {
                (self.drained.lost, self.was_stopped) = (self.drained.lost + 1, true);
                return None;
            }
            _ => return None,
        }
        let (_id, instruction, pid, tid) =
            (fields.u64()?, fields.u64()?, fields.u32()?, fields.u32()?);
        let time_ns = fields.u64()?;
        let address = if self.method.unit.is_ok() { fields.u64()? } else { 0 };
        let (cpu, period) = (Some(fields.u64()? as u32), fields.u64()?);
        let source = DataSource(0);
        let sample = Sample {
            time_ns,
            pid,
            tid,
            cpu,
            period,
            instruction,
            address,
            source,
            latency_cycles: None,
        };
        if self.method.unit.is_err() {
            return self.compute(attr, fields, sample);
        }
        let latency = fields.u64()? as u32;
        let source = DataSource::of_sample(fields.u64()?, attr, Arch::host());
        let is_access = source.reads() || source.writes();
        self.drained.without_address += u64::from(is_access && address == 0);
        let latency_cycles = Some(latency).filter(|&cycles| cycles > 0);
        (address != 0).then_some(Sample { source, latency_cycles, ..sample })
    }

    fn compute(&mut self, attr: &Attr, mut fields: Cursor, sample: Sample) -> Option<Sample> {
        fields.u64().filter(|&abi| abi == REGS_ABI_64)?;
        let values = fields.u64s(attr.sample_regs_user.count_ones().into())?;
        let registers = Registers::from_perf(Arch::host(), attr.sample_regs_user, values)?;
        let size = fields.u64()?;
        let copy = fields.take(size)?;
        let stack = copy.get(..fields.u64().unwrap_or(0) as usize)?;
        // Our own threads may have ended by now, but their memory is ours.
        let reader = if sample.pid == self.pid { system::thread_id() } else { sample.tid };
        let read_later = &|address, length| memory::read(reader, address, length);
        let is_mapped = &|address| !read_later(address, 1).is_empty();
        if self.suspects.len() >= MAX_SUSPECTS {
            self.suspects.clear();
        }
        let suspect = self.suspects.entry(sample.instruction);
        let suspect =
            suspect.or_insert_with(|| Suspect::at(Arch::host(), sample.instruction, read_later));
        let found =
            suspect.locate(&State { registers: &registers, stack, read_later, is_mapped })?;
        let is_real = matches!(found.origin, AddressOrigin::Computed | AddressOrigin::NextRound);
        self.drained.without_address += u64::from(!is_real);
        let address = found.address.filter(|_| is_real)?;
        // A store retires before it is done, so the time of `x += 1` is all on its load.
        let writes = found.writes || found.stored_nearby >> (address % 64) & 1 == 1;
        let source = DataSource::new(found.reads, writes, Level::Unknown, None);
        Some(Sample { instruction: found.instruction, address, source, ..sample })
    }
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;

    #[test]
    fn an_e_core_s_store_is_a_store_although_the_kernel_calls_it_a_load() {
        let wish = Wish { loads: false, stores: true, min_latency: None, pace: Pace::Every(1000) };
        let (unit, sources) = (Ok(Unit::Pebs), Sources::Unknown);
        let method = Method { unit, events: Vec::new(), wish, clock: 0, sources };
        let mem_stores =
            Attr { kind: 10, config: 0x6d0, flags: 2 << flag::PRECISE_SHIFT, ..Attr::default() };
        let header = u64::from(record::SAMPLE) | u64::from(misc::USER) << 32;
        let load = DataSource::new(true, false, Level::L2, None);
        let words = [header, 1, 0x40_1000, 7 << 32 | 7, 99, 0x5000, 3, 1000, 20, load.0];
        let bytes = words.map(u64::to_le_bytes).concat();
        let sample = method.open(7).unwrap().take_record(&mem_stores, Cursor(&bytes)).unwrap();
        let Sample { address, source, .. } = sample;
        assert_eq!((address, source.level()), (0x5000, Level::L2));
        assert!(source.writes() && !source.reads());
    }
}
