//! What this machine's Intel PT can do, and the event that asks for it. All bits come from sysfs.

use std::io;

use coreglass_linux::perf::abi::{Attr, flag, sample};
use coreglass_linux::perf::{self, PerfEvent, Ring, Scope};
use coreglass_linux::procfs::Procfs;
use coreglass_linux::sysfs::{Pmu, Sysfs};
use coreglass_model::event::Processor;
use coreglass_recorder::Obstacle;
use coreglass_recorder::access::{self, Need};

/// As perf has them: a sync point every 16 KiB, and an MTC about every third of a microsecond.
const USUAL_PSB_PERIOD: u32 = 3;
const USUAL_MTC_PERIOD: u32 = 3;

/// Which timing packets to ask for. Each kind that the CPU lacks is left out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timing {
    /// None.
    Off,
    /// The time-stamp counter at sync points, which is all that debuggers read.
    Stamps,
    /// The crystal's count too.
    Crystal,
    /// The core's cycles too, with nearly every packet.
    Cycles,
}

/// The `intel_pt` unit.
#[derive(Clone, Debug)]
pub struct Unit {
    pmu: Pmu,
    /// Its conversion of time is known only once a ring has been mapped.
    pub processor: Processor,
}

impl Unit {
    /// The one that sysfs lists.
    pub fn find(sysfs: &Sysfs, procfs: &Procfs) -> Result<Self, Obstacle> {
        let pmu = sysfs.pmus().into_iter().find(|pmu| pmu.name == "intel_pt").ok_or_else(|| {
            Obstacle::new(
                "there is no Intel PT here",
                "use a metal machine with an Intel CPU, as hypervisors hide it",
            )
        })?;
        let number =
            |text: Option<String>| text.and_then(|digits| digits.parse().ok()).unwrap_or(0);
        let ratio = pmu.text("tsc_art_ratio").unwrap_or_default();
        let mut ratio = ratio.split(':').map(str::to_owned);
        let processor = Processor {
            family: number(procfs.cpu_info("cpu family")),
            model: number(procfs.cpu_info("model")),
            stepping: number(procfs.cpu_info("stepping")),
            counter_ticks: number(ratio.next()),
            crystal_ticks: number(ratio.next()),
            nominal_ratio: number(pmu.text("max_nonturbo_ratio")),
            ..Processor::default()
        };
        Ok(Self { pmu, processor })
    }

    /// The same, if this user may open it.
    pub fn usable(sysfs: &Sysfs, procfs: &Procfs) -> Result<Self, Obstacle> {
        let unit = Self::find(sysfs, procfs)?;
        let refusal = |error: io::Error| {
            access::perf_obstacle(procfs, Need::OwnProcesses, &error, perf::is_filtered_or_absent())
        };
        let attr = unit
            .event(Timing::Stamps, None)
            .map_err(|cause| Obstacle::new(cause, "use a newer kernel"))?;
        PerfEvent::open(&attr, Scope::Caller, None).map_err(refusal)?;
        Ok(unit)
    }

    /// A number in `caps`, where they are hexadecimal.
    fn capability(&self, name: &str) -> u32 {
        self.pmu
            .text(&format!("caps/{name}"))
            .and_then(|digits| u32::from_str_radix(&digits, 16).ok())
            .unwrap_or(0)
    }

    /// Of the values in a mask of `caps`, the nearest to `wanted`, and of two the lower.
    fn nearest(&self, name: &str, wanted: u32) -> Option<u32> {
        let mask = self.capability(name);
        (0..16)
            .filter(|value| mask >> value & 1 == 1)
            .min_by_key(|value: &u32| value.abs_diff(wanted))
    }

    /// The period of MTC packets, if they are asked for and can be had.
    pub fn mtc_period(&self, timing: Timing) -> Option<u32> {
        self.nearest("mtc_periods", USUAL_MTC_PERIOD)
            .filter(|_| timing >= Timing::Crystal && self.capability("mtc") == 1)
    }

    /// How many address filters it has.
    pub fn filter_count(&self) -> usize {
        self.capability("num_address_ranges") as usize
            * self.capability("ip_filtering").min(1) as usize
    }

    /// An event for user code, switched off.
    pub fn event(&self, timing: Timing, psb_period: Option<u32>) -> Result<Attr, String> {
        let can_tune = self.capability("psb_cyc") == 1;
        // Before Linux 4.12 there were no such bits, and branches were always traced.
        let mut terms =
            Vec::from_iter(self.pmu.encode("pt,branch").map(|_| "pt,branch".to_owned()));
        terms.extend((timing >= Timing::Stamps).then(|| "tsc".into()));
        terms.extend(self.mtc_period(timing).map(|period| format!("mtc,mtc_period={period}")));
        if timing == Timing::Cycles && can_tune {
            terms.push(format!(
                "cyc,cyc_thresh={}",
                self.nearest("cycle_thresholds", 1).unwrap_or(0)
            ));
        }
        let period = self
            .nearest("psb_periods", psb_period.unwrap_or(USUAL_PSB_PERIOD))
            .filter(|_| can_tune);
        if let Some(wanted) = psb_period.filter(|&wanted| wanted != period.unwrap_or(0)) {
            return Err(format!(
                "this CPU has no PSB period {wanted}; the nearest is {}",
                period.unwrap_or(0)
            ));
        }
        terms.extend(period.map(|period| format!("psb_period={period}")));
        let terms = terms.join(",");
        let event = self
            .pmu
            .encode(&terms)
            .ok_or_else(|| format!("sysfs cannot encode intel_pt/{terms}/"))?;
        Ok(Attr {
            sample_type: sample::TID | sample::TIME,
            flags: flag::DISABLED | flag::EXCLUDE_KERNEL | flag::EXCLUDE_HV | flag::SAMPLE_ID_ALL,
            ..event
        })
    }

    /// Takes the conversion of time from a ring.
    pub fn learn_time(&mut self, ring: &Ring) {
        let processor = &mut self.processor;
        (processor.time_zero, processor.time_multiplier, processor.time_shift) =
            ring.time_conversion().unwrap_or_default();
    }
}
