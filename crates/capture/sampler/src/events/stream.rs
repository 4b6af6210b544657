//! Samples without stacks, for as long as is wanted and in little memory.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use coreglass_linux::perf::abi::{Attr, flag};
use coreglass_linux::perf::{self, Ring, Scope};
use coreglass_linux::procfs::Procfs;
use coreglass_linux::sysfs::Sysfs;
use coreglass_linux::system::{self, monotonic_ns};
use coreglass_model::caveat::Caveat;
use coreglass_model::event::Arch;
use coreglass_model::units::{SECOND, grouped};
use coreglass_perf::record::{Body, Record};
use coreglass_perf::{Decoded, Decoder, Sorter};
use foldhash::HashSet;

use super::attach::MAX_PASSES;
use super::descriptors::{Descriptors, Opening, Role};
use super::drain::WRITE_MARGIN_NS;
use super::duplicates::Duplicates;
use super::plan::{Kernel, Planned, Planner};
use super::rings;
use crate::access::{self, Need};
use crate::{Error, Obstacle, Target};

/// The source of the timer's samples. Any other counts instructions.
pub const TIMER: u32 = 1;
const ALL_RINGS: usize = 4 << 20;
const RING_SIZES: (usize, usize) = (32 << 10, 256 << 10);
/// Primes, of which the largest is taken that keeps all CPUs together within the total.
const RATES_HZ: [u64; 5] = [251, 127, 61, 31, 19];
const TOTAL_RATE_HZ: u64 = 1024;
/// The kernel's timer goes no faster.
const SHORTEST_PERIOD_NS: u64 = 10_000;

/// How a [`Stream`] samples.
#[derive(Clone, Debug, Default)]
pub struct Setup {
    /// What is watched, in a few words.
    pub subject: String,
    /// The events, in a few words.
    pub method: String,
    /// Hardware samples instructions, beside the timer.
    pub counts_instructions: bool,
    /// The kernel's code is sampled too.
    pub sees_kernel: bool,
    /// Fallbacks and limits.
    pub caveats: Vec<Caveat>,
}

/// Open events, and their rings.
pub struct Stream {
    /// How it samples.
    pub setup: Setup,
    procfs: Procfs,
    events: Vec<Planned>,
    cpus: Vec<u32>,
    descriptors: Descriptors,
    rings: Vec<Ring>,
    decoder: Decoder,
    sorter: Sorter,
    duplicates: Duplicates,
    /// Where it follows all of this user's processes, those that have the events.
    own: Option<HashSet<u32>>,
    fullness: f64,
    attached: Vec<u32>,
}

impl Stream {
    /// Starts on running processes, or on as much of the machine as this user may see.
    ///
    /// `period` is in instructions where hardware counts them, and otherwise in nanoseconds.
    pub fn open(target: &Target, period: Option<u64>, timer_only: bool) -> Result<Self, Error> {
        let (procfs, sysfs) = (Procfs::default(), Sysfs::default());
        let refusal = |need, error: &io::Error| {
            access::perf_obstacle(&procfs, need, error, perf::is_filtered_or_absent())
        };
        let blocked = |obstacle| Error::Blocked { action: "use perf events".into(), obstacle };
        let planner = Planner::new(&sysfs, &Kernel(Scope::Caller))
            .map_err(|error| blocked(refusal(Need::OwnProcesses, &error)))?;
        let cpus = planner.cpus().to_vec();
        let mut setup = Setup { subject: target.name(), ..Setup::default() };
        let mut scope = Scope::Caller;
        if *target == Target::Machine {
            match perf::PerfEvent::open(
                &planner.idle_event(),
                Scope::Machine,
                cpus.first().copied(),
            ) {
                Ok(_) => scope = Scope::Machine,
                Err(error) => {
                    let Obstacle { cause, fix } = refusal(Need::Machine, &error);
                    setup.subject = "your processes".into();
                    setup.caveats.push(Caveat::OwnProcessesOnly { cause, fix });
                }
            }
        }
        setup.sees_kernel = planner.kernel_refusal.is_none();
        let events =
            choose(&planner, &procfs, (!timer_only).then_some(&Kernel(scope)), period, &mut setup);
        let mut decoder = Decoder::new(Arch::host());
        (TIMER..)
            .zip(&events)
            .for_each(|(source, event)| _ = decoder.add_event(event.attr, source));
        let size = (ALL_RINGS / cpus.len().max(1)).clamp(RING_SIZES.0, RING_SIZES.1);
        let mut stream = Self {
            descriptors: Descriptors::new(),
            rings: rings::map_up_to(&planner, size.max(system::page_size())).map_err(blocked)?,
            duplicates: Duplicates::new(vec![Role::Precise; events.len()], scope != Scope::Machine),
            own: (*target == Target::Machine && scope != Scope::Machine).then(HashSet::default),
            sorter: Sorter::default(),
            fullness: 0.0,
            attached: Vec::new(),
            setup,
            procfs,
            events,
            cpus,
            decoder,
        };
        match target {
            Target::Processes(pids) => stream.attach_family(target, pids)?,
            _ if scope == Scope::Machine => {
                stream.attach(scope).map_err(Error::while_trying("open a perf event"))?;
            }
            _ => stream.look_for_newcomers(),
        }
        Ok(stream)
    }

    fn attach_family(&mut self, target: &Target, named: &[u32]) -> Result<(), Error> {
        for pid in target.members(&self.procfs) {
            let Err(cause) = self.attach_process(pid) else { continue };
            if cause.kind() != io::ErrorKind::PermissionDenied {
                return Err(Error::System { action: "open a perf event", cause });
            }
            let obstacle = access::process_obstacle(&self.procfs, pid);
            if named.contains(&pid) {
                return Err(Error::Blocked { action: format!("watch process {pid}"), obstacle });
            }
            self.setup.caveats.push(Caveat::ProcessLeftOut { pid, cause: obstacle.cause });
        }
        Ok(())
    }

    fn attach_process(&mut self, pid: u32) -> io::Result<()> {
        self.attached.push(pid);
        let mut seen = HashSet::default();
        for _ in 0..MAX_PASSES {
            let mut threads = self.procfs.threads(pid);
            threads.retain(|&tid| seen.insert(tid));
            if threads.is_empty() {
                break;
            }
            for tid in threads {
                match self.attach(Scope::Thread(tid)) {
                    Err(error) if error.raw_os_error() != Some(libc::ESRCH) => return Err(error),
                    _ => {}
                }
            }
        }
        Ok(())
    }

    fn attach(&mut self, scope: Scope) -> io::Result<()> {
        let inherit = if scope == Scope::Machine { 0 } else { flag::INHERIT };
        for (layout, event) in self.events.iter().enumerate() {
            let attr = Attr { flags: event.attr.flags & !flag::DISABLED | inherit, ..event.attr };
            let rings =
                self.cpus.iter().zip(&self.rings).filter(|(cpu, _)| event.cpus.contains(cpu));
            for (&cpu, ring) in rings {
                let ring: RawFd = ring.as_fd().as_raw_fd();
                let opening = Opening { attr, leader: None, role: Role::Precise, scope, cpu, ring };
                self.decoder.add_id(self.descriptors.open(opening)?, layout);
            }
        }
        Ok(())
    }

    /// Attaches to this user's processes that did not inherit the events, such as a new login.
    pub fn look_for_newcomers(&mut self) {
        let Some(known) = self.own.take() else { return };
        let mut attached = HashSet::default();
        let mut has_newcomers = false;
        for pid in self.procfs.processes() {
            let is_new = !known.contains(&pid) && self.procfs.owner(pid) == Some(system::user_id());
            has_newcomers |= is_new;
            // One that refuses us is not tried again.
            if is_new {
                let _ = self.attach_process(pid);
            }
            attached.extend((is_new || known.contains(&pid)).then_some(pid));
        }
        if has_newcomers {
            self.descriptors.close_finished();
        }
        self.own = Some(attached);
    }

    /// Sleeps until a ring wants emptying, one of `also` is readable, or it is `until_ns`.
    pub fn wait(&self, also: &[BorrowedFd], until_ns: u64) -> io::Result<()> {
        let fds: Vec<_> = self.rings.iter().map(Ring::as_fd).chain(also.iter().copied()).collect();
        system::wait_readable(&fds, until_ns.saturating_sub(monotonic_ns()))
    }

    /// The new records, in order of time. Unless `is_last`, the very newest are held back.
    pub fn drain(&mut self, is_last: bool) -> Vec<Record> {
        let complete_ns = if is_last { u64::MAX } else { monotonic_ns() - WRITE_MARGIN_NS };
        for ring in &mut self.rings {
            let waiting = ring.drain(|bytes| {
                let Decoded::Record(record) = self.decoder.decode(bytes) else { return };
                match (&record.body, &mut self.own) {
                    (Body::Sample(it), _) if !self.duplicates.keeps(&self.decoder, &record, it) => {
                        return;
                    }
                    (Body::Exit, _) => self.duplicates.forget(record.tid),
                    (Body::Fork { .. }, Some(own)) => _ = own.insert(record.pid),
                    _ => {}
                }
                self.sorter.push(record);
            });
            self.fullness = self.fullness.max(waiting as f64 / ring.size() as f64);
        }
        self.sorter.release_until(complete_ns)
    }

    /// The processes that it has attached to one by one since the last call.
    pub fn take_attached(&mut self) -> Vec<u32> {
        std::mem::take(&mut self.attached)
    }

    /// How full the fullest ring has been since the last call, from 0 to 1.
    pub fn take_fullness(&mut self) -> f64 {
        std::mem::take(&mut self.fullness)
    }
}

/// The timer, which also reports processes and mappings, and then any events for instructions.
fn choose(
    planner: &Planner,
    procfs: &Procfs,
    hardware: Option<&Kernel>,
    period: Option<u64>,
    setup: &mut Setup,
) -> Vec<Planned> {
    let fits = |rate: &u64| rate * planner.cpus().len() as u64 <= TOTAL_RATE_HZ;
    let rate_hz = RATES_HZ.into_iter().find(fits).unwrap_or(RATES_HZ[RATES_HZ.len() - 1]);
    // Cycles only show that the counters advance.
    let counters = hardware.map(|with_kernel| {
        planner
            .cycles(rate_hz, with_kernel)
            .and_then(|_| planner.instructions(rate_hz, with_kernel))
    });
    let mut events = match counters {
        Some(Err(Obstacle { cause, .. })) => {
            setup.caveats.push(Caveat::MixFromTimer { cause });
            Vec::new()
        }
        counters => counters.and_then(Result::ok).unwrap_or_default(),
    };
    let mut period_ns = SECOND / rate_hz;
    setup.counts_instructions = !events.is_empty();
    if let (Some(period), Some(first)) = (period, events.first()) {
        // IBS takes multiples of 16, from 144.
        let period = if first.name.starts_with("ibs") { period.max(144) & !15 } else { period };
        setup.method = format!("hardware samples, one in {} instructions", grouped(period));
        for Planned { attr, .. } in &mut events {
            (attr.period, attr.flags) = (period, attr.flags & !flag::FREQ);
        }
    } else if let Some(first) = events.first() {
        setup.method = format!("hardware samples ({}) at {rate_hz} Hz", first.name);
    } else {
        let limit_hz = procfs.sysctl("kernel/perf_event_max_sample_rate").unwrap_or(i64::MAX);
        let shortest_ns = SHORTEST_PERIOD_NS.max(SECOND / limit_hz.max(1) as u64);
        period_ns = period.unwrap_or(period_ns);
        if period_ns < shortest_ns {
            period_ns = shortest_ns;
            setup.caveats.push(Caveat::PeriodRaised { period_ns });
        }
        setup.method = format!("timer samples at {:.0} Hz", SECOND as f64 / period_ns as f64);
    }
    let mut timer = planner.bare_timer(period_ns);
    timer.attr.flags |= planner.context(false).attr.flags;
    events.insert(0, timer);
    events
}
