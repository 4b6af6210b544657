//! Capture through perf events.

mod attach;
mod descriptors;
mod drain;
mod duplicates;
pub mod plan;
pub mod rings;

use attach::{Attacher, Blueprint};
use coreglass_linux::perf;
use coreglass_linux::perf::abi::{Attr, flag};
use coreglass_model::event::{Arch, WaitMethod};
use coreglass_model::units::size;
use coreglass_perf::{Decoder, describe_event};
use descriptors::{Descriptors, Role};
pub use drain::PerfCapture;
use duplicates::Duplicates;
use plan::{Kernel, Planned, Planner};

use crate::access::{self, Need};
use crate::session::{Manner, Setting};
use crate::stack_size::{SIZES, StackSizer};
use crate::{Error, Method, Obstacle, Target};

/// Prime, so that sampling does not fall into step with a program's own timers.
pub const DEFAULT_RATE_HZ: u64 = 997;

impl<'a> PerfCapture<'a> {
    /// Opens every event, switched off. Nothing has touched the target if it fails.
    pub fn open(setting: &'a Setting) -> Result<(Self, Manner), Error> {
        let Setting { options, procfs, .. } = setting;
        let blocked = |obstacle| Error::Blocked { action: "use perf events".into(), obstacle };
        let whole_machine = setting.target == Target::Machine;
        let kernel =
            &Kernel(if whole_machine { perf::Scope::Machine } else { perf::Scope::Caller });
        let planner = Planner::new(&setting.sysfs, kernel).map_err(|error| {
            blocked(access::perf_obstacle(
                procfs,
                Need::OwnProcesses,
                &error,
                perf::is_filtered_or_absent(),
            ))
        })?;
        let mut notices = Vec::new();
        let rate_hz = allowed_rate(setting, &mut notices);
        let (time, instructions) =
            choose_events(&planner, kernel, options.method, rate_hz, &mut notices)?;
        let mut descriptors = Descriptors::new();
        let rings = rings::map(&planner).map_err(blocked)?;
        let ring_size = rings.first().map_or(0, perf::Ring::size);
        if ring_size < rings::USUAL {
            let Obstacle { cause, fix } = rings::locked_memory_obstacle();
            notices.push(format!(
                "ring buffers were shrunk to {}, because {cause}; {fix}",
                size(ring_size as u64)
            ));
        }
        let sizer = StackSizer::new(ring_size, rate_hz);

        let (mut decoder, mut blueprints, mut sources) =
            (Decoder::new(Arch::host()), Vec::new(), Vec::new());
        let mut add = |event: &Planned, mut attr: Attr, role: Role, source: u32| {
            let sampling_at_once = options.delay_ns == 0
                && [Role::Instructions, Role::Time(sizer.choice())].contains(&role);
            if setting.child_pid.is_some() && (role == Role::Context || sampling_at_once) {
                attr.flags |= flag::ENABLE_ON_EXEC;
            }
            decoder.add_event(attr, source);
            blueprints.push(Blueprint { attr, role, cpus: event.cpus.clone() });
        };
        let context = planner.context(options.off_cpu);
        add(&context, context.attr, Role::Context, 0);
        for (id, event) in (1..).zip(time.iter().chain(&instructions)) {
            sources.push(describe_event(id, &event.attr, Some(&event.name)));
            if instructions.contains(event) {
                add(event, event.attr, Role::Instructions, id);
                continue;
            }
            for (index, sample_stack_user) in SIZES.into_iter().enumerate() {
                add(event, Attr { sample_stack_user, ..event.attr }, Role::Time(index), id);
            }
        }

        let by_thread = Attacher {
            setting,
            blueprints: &blueprints,
            rings: planner.cpus().iter().copied().zip(&rings).collect(),
            descriptors: &mut descriptors,
            decoder: &mut decoder,
            notices: &mut notices,
        }
        .attach()?;
        let roles = blueprints.iter().map(|blueprint| blueprint.role).collect();
        let capture = Self::new(
            setting,
            descriptors,
            rings,
            decoder,
            sizer,
            Duplicates::new(roles, by_thread),
        );
        Ok((capture, Manner { sources, wait_method: WaitMethod::SwitchRecords, notices }))
    }
}

fn allowed_rate(setting: &Setting, notices: &mut Vec<String>) -> u64 {
    let wanted = setting.options.rate_hz.unwrap_or(DEFAULT_RATE_HZ);
    let limit = setting
        .procfs
        .sysctl("kernel/perf_event_max_sample_rate")
        .map_or(u64::MAX, |limit| limit.max(1) as u64);
    if wanted > limit {
        notices.push(format!(
            "the rate was lowered to {limit} Hz, which is kernel.perf_event_max_sample_rate"
        ));
    }
    wanted.min(limit)
}

/// The events that measure time, and those that count instructions.
fn choose_events(
    planner: &Planner,
    kernel: &Kernel,
    method: Method,
    rate_hz: u64,
    notices: &mut Vec<String>,
) -> Result<(Vec<Planned>, Vec<Planned>), Error> {
    if method != Method::Timer {
        match planner.cycles(rate_hz, kernel) {
            Ok(cycles) => {
                return Ok((cycles, planner.instructions(rate_hz, kernel).unwrap_or_default()));
            }
            Err(obstacle) if method == Method::Hardware => {
                return Err(Error::Blocked { action: "use hardware counters".into(), obstacle });
            }
            Err(obstacle) => {
                notices.push(format!("sampled with the timer, because {}", obstacle.cause))
            }
        }
    }
    Ok((vec![planner.timer(rate_hz)], Vec::new()))
}
