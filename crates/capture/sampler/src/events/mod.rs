//! Capture through perf events.

mod attach;
mod burst;
pub mod choice;
mod descriptors;
mod drain;
mod duplicates;
mod lookout;
mod pauses;
pub mod plan;
mod readers;
pub mod rings;
mod sample_ring;
mod spawners;
mod spe;
pub mod stream;
mod thinning;

use std::os::fd::{AsFd, AsRawFd};

use attach::{Attacher, Blueprint};
use burst::Bursts;
use choice::Events;
use coreglass_linux::perf;
use coreglass_linux::perf::abi::{Attr, flag};
use coreglass_memory::events::{MemoryEvent, SHARED_PRECISION, Unit};
use coreglass_model::caveat::Caveat;
use coreglass_model::event::{Arch, Counted, Source, WaitMethod};
use coreglass_model::units::SECOND;
use coreglass_perf::convert::{IN_BURST, Timing};
use coreglass_perf::{Decoder, describe_event};
use descriptors::{Descriptors, FOR_INTERPRETERS, Role};
use drain::Parts;
pub use drain::PerfCapture;
use duplicates::Duplicates;
use lookout::Lookout;
use plan::{Kernel, Planned, Planner};
use spawners::Spawners;

use crate::access::{self, Need};
use crate::session::{Setting, Setup};
use crate::stack_size::{SIZES, StackSizer};
use crate::{Error, Obstacle, Target};

/// Prime, so that sampling does not fall into step with a program's own timers.
pub const DEFAULT_RATE_HZ: u64 = 997;

impl<'a> PerfCapture<'a> {
    /// Opens every event, switched off. Nothing has touched the target if it fails.
    pub fn open(setting: &'a Setting) -> Result<(Self, Setup), Error> {
        let Setting { options, procfs, .. } = setting;
        let blocked = |obstacle| Error::Blocked { action: "use perf events".into(), obstacle };
        let whole_machine = setting.target == Target::Machine;
        let kernel =
            &Kernel(if whole_machine { perf::Scope::Machine } else { perf::Scope::Caller });
        let mut planner = Planner::new(&setting.sysfs, kernel).map_err(|error| {
            blocked(access::perf_obstacle(
                procfs,
                Need::OwnProcesses,
                &error,
                perf::is_filtered_or_absent(),
            ))
        })?;
        if options.memory.is_some() {
            planner.max_precision = SHARED_PRECISION;
        }
        let mut caveats = Vec::new();
        let most_hz = procfs
            .sysctl("kernel/perf_event_max_sample_rate")
            .map_or(u64::MAX, |limit| limit.max(1) as u64);
        let rate_hz = allowed_rate(setting, most_hz, &mut caveats);
        let mut events = Events::choose(&planner, kernel, setting, rate_hz, &mut caveats)?;
        let mut descriptors = Descriptors::new();
        let rings = rings::map(&planner).map_err(blocked)?;
        let ring_size = rings.samples.first().map_or(0, perf::Ring::size);
        if ring_size < rings::USUAL {
            let Obstacle { cause, fix } = rings::locked_memory_obstacle();
            caveats.push(Caveat::BuffersShrunk { bytes: ring_size as u64, cause, fix });
        }
        let sizer = StackSizer::new(ring_size);

        let mut spe = std::mem::take(&mut events.spe);
        let plain_rings = |cpus: &[u32], role: Role| -> Vec<_> {
            let rings = if role.samples_time() { &rings.samples } else { &rings.others };
            let all = planner.cpus().iter().zip(rings).filter(|(cpu, _)| cpus.contains(cpu));
            all.map(|(&cpu, ring)| (cpu, ring.as_fd().as_raw_fd())).collect()
        };
        let plain = |event: &Planned, attr, role| Blueprint {
            attr,
            leader: None,
            role,
            rings: plain_rings(&event.cpus, role),
        };
        let context = events.context(&planner, options);
        let mut blueprints = vec![(0, plain(&context, context.attr, Role::Context))];
        if context.attr.flags & flag::CONTEXT_SWITCH == 0 {
            let attr = Attr {
                flags: planner.idle_event().flags | flag::CONTEXT_SWITCH,
                ..planner.idle_event()
            };
            blueprints.push((0, plain(&context, attr, Role::Switches)));
        }
        // The command lines of a whole machine are other people's, and may hold their secrets.
        let lookout = (!whole_machine).then(|| Lookout::new(&planner));
        if let Some((attr, rings)) = lookout.as_ref().map(|lookout| lookout.event(&planner)) {
            blueprints.push((0, Blueprint { attr, leader: None, role: Role::Context, rings }));
        }
        let period_ns = SECOND / rate_hz;
        let reading_hz =
            if options.rate_hz.is_some() { rate_hz } else { rate_hz.min(readers::DEFAULT_RATE_HZ) };
        // Each interrupt throws a thread out of an enclave, which is what is being counted then.
        let burst_period_ns =
            burst::period_ns(period_ns, most_hz, ring_size).filter(|_| options.enclaves.is_none());
        let counts_cycles = describe_event(0, &events.time[0].attr, Some(&events.time[0].name))
            .counted()
            == Counted::Cycles;
        // The kernel keeps changing the period of cycles, which has the same effect as a second timer.
        let reading_timers_hz = match options.rate_hz {
            None if !counts_cycles && reading_hz == readers::DEFAULT_RATE_HZ => {
                &readers::TIMERS_HZ[..]
            }
            _ => &[reading_hz],
        };
        let (mut sources, mut bursts) = (Vec::new(), None);
        let mut source = |attr: &Attr, name: &str| {
            sources.push(describe_event(sources.len() as u32 + 1, attr, Some(name)));
            sources.len() as u32
        };
        for event in &events.time {
            let id = source(&event.attr, &event.name);
            for (index, sample_stack_user) in SIZES.into_iter().enumerate() {
                let attr = Attr { sample_stack_user, ..event.attr };
                blueprints.push((id, plain(event, attr, Role::Time(index))));
            }
            for &timer_hz in reading_timers_hz {
                let period = if event.attr.has(flag::FREQ) { timer_hz } else { SECOND / timer_hz };
                let attr = Attr { sample_stack_user: SIZES[sizer.largest()], period, ..event.attr };
                blueprints.push((id, plain(event, attr, Role::Time(FOR_INTERPRETERS))));
            }
            if let Some(burst_period_ns) = burst_period_ns {
                let kinds = burst::events(
                    event.attr,
                    counts_cycles,
                    burst_period_ns,
                    ring_size,
                    SIZES[sizer.largest()],
                );
                for (kind, attr) in kinds {
                    blueprints.push((id | IN_BURST, plain(event, attr, Role::Burst(kind))));
                }
                bursts = Some(Bursts::new(&kinds[0].1, burst_period_ns, planner.cpus().len()));
            }
        }
        for event in &events.instructions {
            let id = source(&event.attr, &event.name);
            blueprints.push((id, plain(event, event.attr, Role::Precise)));
        }
        for event @ &MemoryEvent { attr, leader, .. } in &events.accesses {
            let id = source(&attr, &event.name);
            let rings = match event.unit {
                Unit::Spe => spe.assign(event, id),
                _ => plain_rings(&event.cpus, Role::Precise),
            };
            blueprints.push((id, Blueprint { attr, leader, role: Role::Precise, rings }));
        }

        let mut decoder = Decoder::new(Arch::host());
        let source_ids = Vec::from_iter(blueprints.iter().map(|&(source, _)| source));
        let ready = |(source, mut blueprint): (u32, Blueprint)| {
            let sampling_at_once = options.delay_ns == 0
                && [Role::Precise, Role::Time(sizer.choice())].contains(&blueprint.role);
            if setting.child_pid.is_some() && (blueprint.role == Role::Context || sampling_at_once)
            {
                let attrs = [&mut blueprint.attr].into_iter().chain(&mut blueprint.leader);
                attrs.for_each(|attr| attr.flags |= flag::ENABLE_ON_EXEC);
            }
            decoder.add_event(blueprint.attr, source);
            blueprint
        };
        let blueprints: Vec<_> = blueprints.into_iter().map(ready).collect();
        spe.introduce(&mut decoder, &source_ids);
        let by_thread = Attacher {
            setting,
            blueprints: &blueprints,
            descriptors: &mut descriptors,
            decoder: &mut decoder,
            caveats: &mut caveats,
        }
        .attach()?;
        let roles = blueprints.iter().map(|blueprint| blueprint.role).collect();
        let (duplicates, cpus) = (Duplicates::new(roles, by_thread), planner.cpus());
        let slower = Vec::from_iter(
            sources
                .iter()
                .take(events.time.len())
                .map(|source| Source { rate_hz: reading_hz, ..source.clone() }),
        );
        let periods_ns = [period_ns, SECOND / reading_hz];
        let parts = Parts {
            descriptors,
            spe,
            decoder,
            sizer,
            duplicates,
            bursts,
            spawners: Spawners::new(events.time[0].attr),
            lookout,
            periods_ns,
            reading_timers: reading_timers_hz.len() as u64,
            slower,
        };
        let capture = Self::new(setting, parts, cpus, rings)
            .map_err(Error::while_trying("open a perf event"))?;
        // An event for a whole CPU runs on from thread to thread, and so misses none.
        let timing = (by_thread || setting.child_pid.is_some()).then(|| Timing {
            sources: (1..=events.time.len() as u32).collect(),
            counts_cycles,
            includes_kernel: sources[0].includes_kernel,
            period_ns,
            burst_period_ns: burst_period_ns.unwrap_or(period_ns),
            keeps_waits: options.off_cpu,
        });
        let (wait_method, has_accesses) = (WaitMethod::SwitchRecords, !events.accesses.is_empty());
        Ok((capture, Setup { sources, wait_method, has_accesses, timing, caveats }))
    }
}

fn allowed_rate(setting: &Setting, limit: u64, caveats: &mut Vec<Caveat>) -> u64 {
    let wanted = setting.options.rate_hz.unwrap_or(DEFAULT_RATE_HZ);
    if wanted > limit {
        caveats.push(Caveat::RateLowered { rate_hz: limit });
    }
    wanted.min(limit)
}
