//! Which events a recording gets, from what was asked for and what the planner finds.

use coreglass_linux::perf::abi::{flag, sample};
use coreglass_memory::events::{MemoryEvent, Unit};
use coreglass_model::caveat::Caveat;

use super::plan::{Kernel, Planned, Planner};
use super::spe::Spe;
use crate::session::Setting;
use crate::{Error, Method, Obstacle, Options};

/// All that take samples.
#[derive(Default)]
pub struct Events {
    pub time: Vec<Planned>,
    pub instructions: Vec<Planned>,
    pub accesses: Vec<MemoryEvent>,
    pub spe: Spe,
}

impl Events {
    pub fn choose(
        planner: &Planner,
        kernel: &Kernel,
        Setting { options, sysfs, target, .. }: &Setting,
        rate_hz: u64,
        caveats: &mut Vec<Caveat>,
    ) -> Result<Self, Error> {
        let mut events = Self { time: vec![planner.timer(rate_hz)], ..Self::default() };
        if options.method == Method::Timer {
            return Ok(events);
        }
        let insists = options.method == Method::Hardware;
        let blocked = |action: &str, obstacle| Error::Blocked { action: action.into(), obstacle };
        let cycles = planner.cycles(rate_hz, kernel);
        if let (Err(obstacle), true) = (&cycles, insists) {
            return Err(blocked("use hardware counters", obstacle.clone()));
        }
        let accesses =
            options.memory.map(|memory| planner.accesses(rate_hz, memory.min_latency, kernel));
        let with_buffers = |accesses: Vec<_>| Ok((Spe::map(&accesses, sysfs, target)?, accesses));
        match accesses.unwrap_or(Ok(Vec::new())).and_then(with_buffers) {
            Ok(found) => (events.spe, events.accesses) = found,
            Err(cause) if insists => {
                return Err(blocked("sample memory in hardware", accesses_obstacle(cause)));
            }
            // Addresses are computed for the instruction before the sampled one, as suits the timer.
            Err(cause) => {
                caveats.push(Caveat::ComputedAddresses { cause });
                return Ok(events);
            }
        }
        match cycles {
            Ok(cycles) => events.time = cycles,
            Err(Obstacle { cause, .. }) => {
                caveats.push(Caveat::Timer { cause });
                return Ok(events);
            }
        }
        // There is one IBS unit, and its samples of accesses are of instructions too.
        if !events.has(Unit::Ibs) {
            events.instructions = planner.instructions(rate_hz, kernel).unwrap_or_default();
        }
        Ok(events)
    }

    fn has(&self, unit: Unit) -> bool {
        self.accesses.iter().any(|event| event.unit == unit)
    }

    /// The event that reports what the target does between samples.
    pub fn context(&self, planner: &Planner, options: &Options) -> Planned {
        // SPE's records name no thread, so it must be known who ran on which CPU.
        let mut context = planner.context(options.off_cpu || self.has(Unit::Spe));
        context.attr.sample_type |= if self.has(Unit::Spe) { sample::CPU } else { 0 };
        context.attr.flags |= if options.memory.is_some() { flag::MMAP_DATA } else { 0 };
        context
    }
}

/// Why hardware cannot sample loads and stores, with where it can.
pub fn accesses_obstacle(cause: String) -> Obstacle {
    Obstacle::new(cause, "use a metal machine with PEBS (Intel), IBS (AMD) or SPE (Arm)")
}
