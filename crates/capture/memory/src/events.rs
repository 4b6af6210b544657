//! Chooses the events that sample loads and stores, from what sysfs lists and the kernel opens.

use std::io;

use coreglass_linux::error_text;
use coreglass_linux::perf::abi::{Attr, flag, sample};
use coreglass_linux::perf::{PerfEvent, Scope};
use coreglass_linux::sysfs::Pmu;

/// perf's choice. A lower one floods the samples with L1 hits, whose latency is mostly queueing.
pub const USUAL_MIN_LATENCY: u32 = 30;
/// The highest precision is for one counter of a core, which several events would take turns at.
pub const SHARED_PRECISION: u64 = 2;
/// Roughly the operations that a busy core runs in a second, for SPE, which takes no frequency.
const OPERATIONS_A_SECOND: u64 = 2_000_000_000;
/// IBS and SPE pick any operation, and about one in this many is a load or a store.
const OPERATIONS_AN_ACCESS: u64 = 3;

/// How often to sample.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pace {
    /// About so many times a second.
    Hertz(u64),
    /// After about so many accesses.
    Every(u64),
}

/// What to sample.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wish {
    /// Loads.
    pub loads: bool,
    /// Stores.
    pub stores: bool,
    /// Only loads that take at least so many cycles. `None` is all, but on Intel
    /// [`USUAL_MIN_LATENCY`].
    pub min_latency: Option<u32>,
    /// How often.
    pub pace: Pace,
}

/// The sorts of hardware.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    /// Intel's precise event-based sampling.
    Pebs,
    /// AMD's instruction-based sampling, which also samples operations that are no access.
    Ibs,
    /// Arm's statistical profiling extension, which writes packets to an AUX area.
    Spe,
}

/// One event to open.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MemoryEvent {
    /// Its name, as perf would spell it.
    pub name: String,
    /// Whose it is.
    pub unit: Unit,
    /// The event.
    pub attr: Attr,
    /// An event that must lead its group, or the data source would be wrong.
    pub leader: Option<Attr>,
    /// The CPUs that have it.
    pub cpus: Vec<u32>,
}

/// Tries whether an event opens on a CPU, under a leader if it has one.
pub type Probe<'a> = &'a dyn Fn(Option<&Attr>, &Attr, u32) -> io::Result<()>;

/// Opens an event, and gives it after its leader.
pub fn open(
    leader: Option<&Attr>,
    attr: &Attr,
    scope: Scope,
    cpu: Option<u32>,
) -> io::Result<(Option<PerfEvent>, PerfEvent)> {
    let leader = leader.map(|leader| PerfEvent::open(leader, scope, cpu)).transpose()?;
    let event = PerfEvent::open_under(leader.as_ref(), attr, scope, cpu)?;
    Ok((leader, event))
}

/// What a choice is made from.
pub struct Chooser<'a> {
    /// All that sysfs lists.
    pub pmus: &'a [Pmu],
    /// Those that are online.
    pub cpus: &'a [u32],
    /// The flags, clock and sample fields that every event gets.
    pub common: Attr,
    /// What to sample.
    pub wish: Wish,
    /// The kernel.
    pub probe: Probe<'a>,
}

impl Chooser<'_> {
    /// The events, or in a few words why there are none.
    pub fn choose(&self) -> Result<Vec<MemoryEvent>, String> {
        let named = |prefix: &str| -> Vec<&Pmu> {
            self.pmus.iter().filter(|pmu| pmu.name.starts_with(prefix)).collect()
        };
        let has_alias = |pmu: &&Pmu| pmu.terms("mem-loads").or(pmu.terms("mem-stores")).is_some();
        let cores: Vec<_> = self.pmus.iter().filter(|pmu| pmu.is_core()).collect();
        let mut events = Vec::new();
        if let [ibs, ..] = named("ibs_op")[..] {
            events.push(self.ibs(ibs)?);
        } else if let units @ [_, ..] = &named("arm_spe")[..] {
            events = units.iter().map(|unit| self.spe(unit)).collect::<Result<_, _>>()?;
        } else if cores.is_empty() {
            return Err("the kernel sees no PMU".into());
        } else {
            for core in cores.into_iter().filter(has_alias) {
                events.extend(self.pebs(core)?);
            }
        }
        events.retain(|event| !event.cpus.is_empty());
        if events.is_empty() {
            return Err(
                "the PMU has no PEBS, IBS or SPE for these accesses, or a hypervisor hides it"
                    .into(),
            );
        }
        Ok(events)
    }

    fn cpus_among(&self, listed: Option<&Vec<u32>>) -> Vec<u32> {
        let has = |cpu: &u32| listed.is_none_or(|listed| listed.contains(cpu));
        self.cpus.iter().copied().filter(has).collect()
    }

    fn complete(&self, event: Attr, pace: Pace) -> Attr {
        let Attr { kind, config, config1, config2, .. } = event;
        let (period, is_frequency) = match pace {
            Pace::Hertz(rate) => (rate, flag::FREQ),
            Pace::Every(count) => (count, 0),
        };
        let fields = sample::IP | sample::ADDR | sample::CPU | sample::PERIOD | sample::DATA_SRC;
        let (sample_type, flags) =
            (self.common.sample_type | fields, self.common.flags | is_frequency);
        Attr { kind, config, config1, config2, period, sample_type, flags, ..self.common }
    }

    /// The event, with the first of the `variants` that opens.
    fn first_to_open(
        &self,
        event: MemoryEvent,
        variants: impl Iterator<Item = Attr>,
    ) -> Result<MemoryEvent, String> {
        let Some(&cpu) = event.cpus.first() else { return Ok(event) };
        let mut refusal = io::ErrorKind::Unsupported.into();
        // The newer field keeps the access's own latency apart from its instruction's.
        let weighed = |attr: Attr| {
            [sample::WEIGHT_STRUCT, sample::WEIGHT]
                .map(|weight| Attr { sample_type: attr.sample_type | weight, ..attr })
        };
        for attr in variants.flat_map(weighed) {
            match (self.probe)(event.leader.as_ref(), &attr, cpu) {
                Ok(()) => return Ok(MemoryEvent { attr, ..event }),
                Err(error) => refusal = error,
            }
        }
        Err(format!("the kernel refuses {} ({})", event.name, error_text(&refusal)))
    }

    fn pebs(&self, pmu: &Pmu) -> Result<Vec<MemoryEvent>, String> {
        let latency = self.wish.min_latency.unwrap_or(USUAL_MIN_LATENCY).clamp(3, 0xffff);
        let wanted = [
            ("mem-loads", format!(",ldlat={latency}"), self.wish.loads),
            ("mem-stores", String::new(), self.wish.stores),
        ];
        let mut events = Vec::new();
        for (alias, more, _) in wanted.into_iter().filter(|&(.., wanted)| wanted) {
            let Some(terms) = pmu.terms(alias) else { continue };
            let name = format!("{}/{alias}{more}/", pmu.name);
            let attr = pmu
                .encode(&(terms + &more))
                .ok_or_else(|| format!("sysfs cannot encode {name}"))?;
            let attr = self.complete(attr, self.wish.pace);
            let leader = pmu.event("mem-loads-aux").filter(|_| alias == "mem-loads");
            let leader =
                leader.map(|Attr { kind, config, .. }| Attr { kind, config, ..self.common });
            let cpus = self.cpus_among(pmu.cpus.as_ref());
            let precise =
                |level: u64| Attr { flags: attr.flags | level << flag::PRECISE_SHIFT, ..attr };
            let event = MemoryEvent { name, unit: Unit::Pebs, attr, leader, cpus };
            events.push(self.first_to_open(event, (1..=SHARED_PRECISION).rev().map(precise))?);
        }
        Ok(events)
    }

    fn ibs(&self, pmu: &Pmu) -> Result<MemoryEvent, String> {
        let mut terms = String::from("cnt_ctl=1");
        if let Some(latency) = self.wish.min_latency.filter(|_| pmu.capability("ldlat") == Some(1))
        {
            terms += &format!(",ldlat={}", latency.clamp(128, 2048) / 128 * 128);
        }
        // IBS cannot leave the kernel out by itself; newer kernels filter its samples in software.
        let is_filtered = self.common.has(flag::EXCLUDE_KERNEL) && pmu.encode("swfilt=1").is_some();
        if is_filtered {
            terms += ",swfilt=1";
        }
        let name = format!("ibs_op/{terms}/");
        let pace = match self.wish.pace {
            Pace::Hertz(rate) => Pace::Hertz(rate * OPERATIONS_AN_ACCESS),
            Pace::Every(count) => {
                Pace::Every((count * OPERATIONS_AN_ACCESS).max(0x90).next_multiple_of(16))
            }
        };
        let attr = pmu.encode(&terms).ok_or_else(|| format!("sysfs cannot encode {name}"))?;
        let mut attr = self.complete(attr, pace);
        attr.flags &=
            !if is_filtered { flag::EXCLUDE_HV } else { flag::EXCLUDE_HV | flag::EXCLUDE_KERNEL };
        let event =
            MemoryEvent { name, unit: Unit::Ibs, attr, leader: None, cpus: self.cpus.to_vec() };
        self.first_to_open(event, [attr].into_iter())
    }

    fn spe(&self, pmu: &Pmu) -> Result<MemoryEvent, String> {
        let (loads, stores) = (u8::from(self.wish.loads), u8::from(self.wish.stores));
        let mut terms = format!("ts_enable=1,jitter=1,load_filter={loads},store_filter={stores}");
        if let Some(latency) = self.wish.min_latency {
            terms += &format!(",min_latency={}", latency.min(0xfff));
        }
        let name = format!("{}/{terms}/", pmu.name);
        let period = match self.wish.pace {
            Pace::Hertz(rate) => OPERATIONS_A_SECOND / (rate * OPERATIONS_AN_ACCESS).max(1),
            Pace::Every(count) => count * OPERATIONS_AN_ACCESS,
        };
        let period = period.max(pmu.capability("min_interval").unwrap_or(0));
        let attr = pmu.encode(&terms).ok_or_else(|| format!("sysfs cannot encode {name}"))?;
        // Its records are handed over a few dozen at a time, so that they are not long delayed.
        let attr = Attr { aux_watermark: 4096, ..self.complete(attr, Pace::Every(period)) };
        let cpus = self.cpus_among(pmu.cpumask.as_ref());
        let event = MemoryEvent { name, unit: Unit::Spe, attr, leader: None, cpus };
        self.first_to_open(event, [attr].into_iter())
    }
}
