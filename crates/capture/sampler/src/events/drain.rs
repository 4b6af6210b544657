//! Empties the rings while the target runs.
//!
//! This thread competes with the target for the CPU, and the rings fill while it waits. So it does
//! the least that it can: copy each record out, and steer which events run.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use coreglass_linux::perf::Ring;
use coreglass_linux::system::{self, monotonic_ns};
use coreglass_model::event::{self, Event, LossCause};
use coreglass_model::text::base_name;
use coreglass_model::units::MILLISECOND;
use coreglass_perf::convert::IN_BURST;
use coreglass_perf::record::{Body, Record};
use coreglass_perf::{Decoded, Decoder, Sorter, describe_running};
use coreglass_recorder::{Error, Run, Source, Stop};
use coreglass_runtimes::Runtime;

use super::burst::Bursts;
use super::descriptors::{Burst, Descriptors, FOR_INTERPRETERS, Role};
use super::duplicates::Duplicates;
use super::lookout::Lookout;
use super::pauses::Pauses;
use super::readers::{Demand, Readers};
use super::rings::Rings;
use super::sample_ring::SampleRing;
use super::spawners::Spawners;
use super::spe::Spe;
use super::thinning::Thinning;
use crate::pipeline::{BATCH_INTERVAL_NS, batch_gap_ns};
use crate::session::Setting;
use crate::stack_size::StackSizer;

/// A record is in its ring at most this long after the time that it bears.
pub const WRITE_MARGIN_NS: u64 = 2 * MILLISECOND;
/// Each of our wake-ups takes a CPU from a busy target, for 50 us or so in a VM. Promptness matters
/// only for new mappings, blocked stacks and a change of stack size, so without those for a while
/// batches are this far apart.
const QUIET_INTERVAL_NS: u64 = 100 * MILLISECOND;
const QUIET_AFTER_NS: u64 = 250 * MILLISECOND;
/// They are this close while an interpreter starts, so that it is recognised before its script runs.
const HURRIED_INTERVAL_NS: u64 = 2 * MILLISECOND;
const HURRIED_FOR_NS: u64 = 12 * MILLISECOND;
const MANY_EXITS: u64 = 4;
/// A ring that overflows while it is being emptied is found at least this full, then or the next time.
const NEAR_OVERFLOW: f64 = 0.4;

/// What opening the events has made.
pub(super) struct Parts {
    pub descriptors: Descriptors,
    pub spe: Spe,
    pub decoder: Decoder,
    pub sizer: StackSizer,
    pub duplicates: Duplicates,
    pub bursts: Option<Bursts>,
    pub spawners: Spawners,
    pub lookout: Option<Lookout>,
    /// The time between samples: as a rule, and while interpreters are read.
    pub periods_ns: [u64; 2],
    /// How many timers share the second of those, and so its weight.
    pub reading_timers: u64,
    /// The sources of time at the second of those.
    pub slower: Vec<event::Source>,
}

pub struct PerfCapture<'a> {
    setting: &'a Setting<'a>,
    parts: Parts,
    rings: Vec<Ring>,
    /// Each with its CPU.
    sample_rings: Vec<(u32, SampleRing)>,
    /// For each of those, what to wait on and how its samples are weighed.
    sample_descriptors: Vec<OwnedFd>,
    thinnings: Vec<Thinning>,
    sorter: Sorter,
    demand: Demand,
    readers: Option<Readers>,
    pauses: Pauses,
    /// How many samples were taken at each of the two periods.
    taken: [u64; 2],
    /// So many threads have ended.
    exits: u64,
    /// The index of the events of time that run; `None` before sampling starts.
    running: Option<usize>,
    /// A thread born during a change of those may miss it, so each change is made twice.
    change_to_repeat: bool,
    start_ns: u64,
    next_batch_ns: u64,
    /// When something last called for promptness.
    active_ns: u64,
    hurried_until_ns: u64,
    /// The losses that the rings for samples have told of, and the others.
    lost: [u64; 2],
    /// How full any of the others has ever been found.
    fullest: f64,
}

impl<'a> PerfCapture<'a> {
    pub(super) fn new(
        setting: &'a Setting<'a>,
        parts: Parts,
        cpus: &[u32],
        rings: Rings,
    ) -> io::Result<Self> {
        let descriptors = rings.samples.iter().map(|ring| ring.as_fd().try_clone_to_owned());
        let sample_descriptors = descriptors.collect::<io::Result<_>>()?;
        let shared =
            rings.samples.into_iter().map(|ring| SampleRing::new(ring, parts.decoder.sibling()));
        Ok(Self {
            setting,
            rings: rings.others,
            sample_rings: cpus.iter().copied().zip(shared).collect(),
            sample_descriptors,
            thinnings: cpus.iter().map(|_| Thinning::default()).collect(),
            parts,
            sorter: Sorter::default(),
            demand: Demand::default(),
            readers: None,
            pauses: Pauses::default(),
            taken: [0; 2],
            exits: 0,
            running: None,
            change_to_repeat: false,
            start_ns: 0,
            next_batch_ns: 0,
            active_ns: monotonic_ns(),
            hurried_until_ns: 0,
            lost: [0; 2],
            fullest: 0.0,
        })
    }

    fn is_reading(&self) -> bool {
        self.running == Some(FOR_INTERPRETERS)
    }

    fn threads_per_cpu(&self) -> usize {
        self.setting.procfs.runnable_threads().unwrap_or(0) / self.rings.len()
    }

    fn drain_samples(&mut self, index: usize) {
        let (interpreters, is_reading) = (&self.setting.pipeline.interpreters, self.is_reading());
        let now_ns = monotonic_ns();
        let (mut records, was_full) =
            self.sample_rings[index].1.take(is_reading.then_some(interpreters));
        let Parts { duplicates, decoder, bursts, periods_ns, reading_timers, .. } = &mut self.parts;
        for Record { body, .. } in &mut records {
            if let Body::Sample(sample) = body
                && duplicates.role(decoder, sample) == Some(Role::Time(FOR_INTERPRETERS))
            {
                sample.weight /= *reading_timers;
            }
        }
        records.retain(|record| match &record.body {
            Body::Sample(sample) if !duplicates.keeps(decoder, record, sample) => false,
            Body::Sample(sample) => {
                match bursts {
                    Some(bursts) if sample.source & IN_BURST != 0 => bursts.note_sample(index),
                    _ => self.taken[usize::from(is_reading)] += 1,
                }
                self.demand.note_sample(interpreters.get(record.pid).is_some());
                true
            }
            &Body::Lost { count, cause: LossCause::RingFull } => {
                self.lost[0] += count;
                true
            }
            _ => true,
        });
        let (mut thinning, period_ns) =
            (std::mem::take(&mut self.thinnings[index]), periods_ns[usize::from(is_reading)]);
        thinning.weigh(&mut records, was_full.then_some(now_ns), period_ns, || {
            self.threads_per_cpu() as u64
        });
        self.thinnings[index] = thinning;
        records.into_iter().for_each(|record| self.sorter.push(record));
    }

    fn drain(&mut self) {
        (0..self.sample_rings.len()).for_each(|index| self.drain_samples(index));
        let (mut new_threads, exits) = (false, self.exits);
        let is_churning = self.setting.pipeline.wants_bursts();
        let Parts { duplicates, decoder, lookout, spawners, spe, .. } = &mut self.parts;
        for ring in &mut self.rings {
            let waiting = ring.drain(|bytes| {
                let Decoded::Record(record) = decoder.decode(bytes) else { return };
                match &record.body {
                    Body::Sample(sample) if !duplicates.keeps(decoder, &record, sample) => return,
                    Body::Lost { count, cause: LossCause::RingFull } => self.lost[1] += count,
                    &Body::Fork { parent_pid, .. } => {
                        new_threads = true;
                        self.setting.pipeline.inherit_interpreter(record.pid, parent_pid);
                    }
                    Body::Map(map)
                        if Runtime::is_likely_interpreter(base_name(
                            &map.file.path.to_string_lossy(),
                        )) =>
                    {
                        self.hurried_until_ns = record.time_ns + HURRIED_FOR_NS;
                    }
                    Body::Exit => {
                        self.exits += 1;
                        if self.setting.pipeline.interpreters.get(record.pid).is_some() {
                            self.demand.note_exit(record.time_ns);
                        }
                        duplicates.forget(record.tid);
                    }
                    _ => {}
                }
                if matches!(
                    record.body,
                    Body::Map(_) | Body::Fork { .. } | Body::SwitchOut { preempted: false }
                ) {
                    self.active_ns = record.time_ns.max(self.active_ns);
                }
                lookout.iter_mut().for_each(|lookout| lookout.see(&record));
                spawners.see(&record, is_churning);
                self.sorter.push(record);
            });
            self.fullest = self.fullest.max(waiting as f64 / ring.size() as f64);
        }
        if let Some(lookout) = lookout {
            lookout.attend(&self.setting.procfs, &mut self.sorter);
        }
        if spe.drain(decoder, &mut self.sorter) && self.running.is_some() {
            // If it fails, the loss has been recorded all the same.
            let _ = self.start_precise_events();
        }
        if exits < MANY_EXITS && self.exits >= MANY_EXITS {
            // Without them, samples stay as they are.
            let _ = self.parts.descriptors.set_enabled(Role::Switches, true);
        }
        if new_threads {
            let crowd = self.threads_per_cpu();
            self.parts.sizer.note_crowding(crowd);
        }
    }

    fn steer_bursts(&mut self, is_wanted: bool) {
        let period_ns = self.parts.periods_ns[usize::from(self.is_reading())];
        let is_read = self.is_reading() && self.demand.has_brief_threads(monotonic_ns());
        let Parts { bursts, descriptors, sizer, .. } = &mut self.parts;
        let change = bursts.as_mut().and_then(|bursts| {
            bursts.steer(descriptors, is_wanted, period_ns, sizer.likely_need(), is_read)
        });
        change.into_iter().for_each(|record| self.sorter.push(record));
    }

    fn start_precise_events(&mut self) -> io::Result<()> {
        self.parts.spe.set_enabled(true)?;
        self.parts.descriptors.set_enabled(Role::Precise, true)
    }

    /// The index of the events of time that should run.
    fn choice(&mut self) -> usize {
        match self.demand.is_there(self.setting.pipeline.interpreters.pids()) {
            true => FOR_INTERPRETERS,
            false => self.parts.sizer.choice(),
        }
    }

    fn start_readers(&mut self) -> io::Result<()> {
        let readers = self
            .readers
            .insert(Readers::start(&self.sample_rings, &self.setting.pipeline.interpreters));
        self.parts.descriptors.set_enabled(Role::Switches, true)?;
        [Role::Time(FOR_INTERPRETERS), Role::Burst(Burst::Read)]
            .into_iter()
            .try_for_each(|role| self.parts.descriptors.nudge(role, &readers.tids))
    }

    /// Starts the chosen events of time before stopping the others, so that there is no gap.
    fn apply(&mut self, choice: usize) -> io::Result<()> {
        if choice == FOR_INTERPRETERS && self.readers.is_none() {
            self.start_readers()?;
        }
        self.parts.descriptors.set_enabled(Role::Time(choice), true)?;
        let Parts { periods_ns: [usual_ns, reading_ns], reading_timers, .. } = self.parts;
        let period_ns =
            if choice == FOR_INTERPRETERS { reading_ns * reading_timers } else { usual_ns };
        self.sorter.push(Record {
            time_ns: monotonic_ns(),
            pid: 0,
            tid: 0,
            body: Body::Timer { period_ns },
        });
        match self.running.replace(choice) {
            None => self.start_precise_events()?,
            Some(old) if old != choice => {
                self.parts.duplicates.replace_size(old, choice, monotonic_ns())
            }
            Some(_) => {}
        }
        let mut others = (0..=FOR_INTERPRETERS).filter(|&other| other != choice);
        others.try_for_each(|other| self.parts.descriptors.set_enabled(Role::Time(other), false))
    }

    fn start(&mut self, start_ns: u64) -> io::Result<()> {
        let Setting { options, target, procfs, child_pid, .. } = self.setting;
        self.start_ns = start_ns;
        self.next_batch_ns = monotonic_ns() + BATCH_INTERVAL_NS;
        if child_pid.is_some() {
            // The command's `exec` switches its events on.
            self.running = (options.delay_ns == 0).then(|| self.parts.sizer.choice());
            return Ok(());
        }
        self.parts.descriptors.set_enabled(Role::Context, true)?;
        let members = target.members(procfs);
        if let Some(lookout) = &mut self.parts.lookout {
            members.iter().for_each(|&pid| lookout.add(pid));
        }
        describe_running(procfs, &members, options.off_cpu, |record| self.sorter.push(record));
        self.hurried_until_ns = monotonic_ns() + HURRIED_FOR_NS;
        self.change_to_repeat = options.delay_ns == 0;
        if options.delay_ns == 0 { self.apply(self.parts.sizer.choice()) } else { Ok(()) }
    }

    /// The kernel reports a loss with the next record that fits, and there may have been none.
    fn settle_losses(&mut self, records: &mut Vec<Record>, time_ns: u64) {
        let descriptors = &mut self.parts.descriptors;
        let others = descriptors.lost(|role| !role.samples_time()).saturating_sub(self.lost[1]);
        let untold = descriptors.lost(Role::samples_time).saturating_sub(self.lost[0]);
        let mut samples =
            untold.saturating_add_signed(self.thinnings.iter().map(Thinning::owed).sum());
        let mut last =
            Vec::from_iter(records.iter_mut().filter_map(|record| match &mut record.body {
                Body::Sample(sample)
                    if sample.snapshot.is_some() && sample.source & IN_BURST == 0 =>
                {
                    Some(sample)
                }
                _ => None,
            }));
        // No sample follows these, so the last ones stand for them.
        if !last.is_empty() && self.thinnings.iter().any(|thinning| thinning.is_recent(time_ns)) {
            let usual = last.iter().map(|sample| sample.weight).min().unwrap_or(0);
            let each = usual * std::mem::take(&mut samples) / last.len() as u64;
            last.iter_mut().for_each(|sample| sample.weight += each);
        }
        let fullest =
            self.sample_rings.iter().map(|(_, ring)| ring.fullest()).fold(self.fullest, f64::max);
        // Some kernels also count samples that they drop while the ring has room.
        let cause = if fullest > NEAR_OVERFLOW { LossCause::RingFull } else { LossCause::Hardware };
        if let count @ 1.. = samples + others {
            records.push(Record { time_ns, pid: 0, tid: 0, body: Body::Lost { count, cause } });
        }
    }
}

impl Source for PerfCapture<'_> {
    fn begin(&mut self, run: &mut Run) -> Result<(), Error> {
        // The gaps that a full ring leaves are long enough to hide a phase of a crowd's work.
        system::prefer_cpu_time();
        self.start(run.recording.start_ns()).map_err(Error::while_trying("start sampling"))
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        // They stay readable while they are not emptied. Readers empty their own, but each sample
        // would wake us too.
        let doorbells = self.parts.lookout.iter().flat_map(Lookout::descriptors);
        let samples =
            self.sample_descriptors.iter().map(OwnedFd::as_fd).filter(|_| !self.is_reading());
        let all = self.rings.iter().map(Ring::as_fd).chain(samples).chain(doorbells);
        all.filter(|_| !self.setting.pipeline.is_full()).collect()
    }

    fn due_ns(&self) -> u64 {
        let Parts { lookout, bursts, .. } = &self.parts;
        let lookout = lookout.as_ref().filter(|_| !self.setting.pipeline.is_full());
        let retry_ns = lookout.map_or(u64::MAX, Lookout::due_ns);
        bursts.as_ref().map_or(u64::MAX, Bursts::due_ns).min(self.next_batch_ns).min(retry_ns)
    }

    fn attend(&mut self, _: &mut Run) -> Result<(), Error> {
        let (now_ns, pipeline) = (monotonic_ns(), &self.setting.pipeline);
        let batch_due = now_ns >= self.next_batch_ns;
        if pipeline.is_full() {
            self.steer_bursts(false);
            self.next_batch_ns = now_ns + BATCH_INTERVAL_NS;
            return Ok(());
        }
        let Parts { spe, descriptors, .. } = &mut self.parts;
        let packets_ns =
            (batch_due && self.running.is_some()).then(|| spe.hand_over(descriptors)).flatten();
        self.drain();
        self.steer_bursts(self.running.is_some() && pipeline.wants_bursts());
        pipeline.stack_needs().for_each(|needs| self.parts.sizer.note_needs(needs));
        let choice = self.choice();
        let changed = now_ns >= self.start_ns && self.running != Some(choice);
        if changed || (batch_due && self.change_to_repeat) {
            self.change_to_repeat = self.apply(choice).is_err() || changed;
        }
        if changed {
            self.active_ns = now_ns;
        }
        let next_ns = now_ns
            + match now_ns.saturating_sub(self.active_ns) {
                _ if now_ns < self.hurried_until_ns => HURRIED_INTERVAL_NS,
                ..QUIET_AFTER_NS => batch_gap_ns(now_ns),
                _ => QUIET_INTERVAL_NS,
            };
        self.next_batch_ns = if batch_due { next_ns } else { next_ns.min(self.next_batch_ns) };
        if batch_due {
            let complete_ns = packets_ns.unwrap_or(now_ns).saturating_sub(WRITE_MARGIN_NS);
            let (records, complete_ns) =
                self.pauses.check(self.sorter.release_until(complete_ns), complete_ns);
            pipeline.send(records, complete_ns);
        }
        Ok(())
    }

    fn stop(&mut self, run: &mut Run, _: Stop) {
        self.steer_bursts(false);
        let _ = self.parts.spe.set_enabled(false);
        // An event that will not stop is closed in a moment anyway.
        let mut switch_off = |role| drop(self.parts.descriptors.set_enabled(role, false));
        (0..=FOR_INTERPRETERS).map(Role::Time).chain([Role::Precise]).for_each(&mut switch_off);
        self.readers = None;
        [Role::Switches, Role::Context].into_iter().for_each(switch_off);
        (self.running, self.start_ns, self.change_to_repeat) = (None, u64::MAX, false);
        self.drain();
        let time_ns = monotonic_ns();
        let (mut records, _) = self.pauses.check(self.sorter.release_until(u64::MAX), u64::MAX);
        self.settle_losses(&mut records, time_ns);
        self.setting.pipeline.send(records, time_ns);
        // A source has one rate, which is to be that of most of its time.
        let [usual_ns, slower_ns] =
            [0, 1].map(|index| self.taken[index] * self.parts.periods_ns[index]);
        if slower_ns > usual_ns {
            run.recording.write_all(self.parts.slower.drain(..).map(Event::from));
        }
    }
}
