//! Empties the rings while the target runs.
//!
//! This thread competes with the target for the CPU, and the rings fill while it waits. So it does
//! the least that it can: copy each record out, and steer the size of the stack copy.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use coreglass_linux::perf::Ring;
use coreglass_linux::system::monotonic_ns;
use coreglass_model::event::LossCause;
use coreglass_model::units::MILLISECOND;
use coreglass_perf::convert::IN_BURST;
use coreglass_perf::record::{Body, Record};
use coreglass_perf::{Decoded, Decoder, Sorter, describe_running};
use coreglass_recorder::{Error, Run, Source, Stop};

use super::burst::Bursts;
use super::descriptors::{Descriptors, Role};
use super::duplicates::Duplicates;
use super::lookout::Lookout;
use super::spe::Spe;
use crate::pipeline::BATCH_INTERVAL_NS;
use crate::session::Setting;
use crate::stack_size::{SIZES, StackSizer};

/// A record is in its ring at most this long after the time that it bears.
pub const WRITE_MARGIN_NS: u64 = 2 * MILLISECOND;
/// Each of our wake-ups takes a CPU from a busy target, for 50 us or so in a VM. Promptness matters
/// only for new mappings, blocked stacks and a change of stack size, so without those for a while
/// batches are this far apart.
const QUIET_INTERVAL_NS: u64 = 100 * MILLISECOND;
const QUIET_AFTER_NS: u64 = 250 * MILLISECOND;
const MANY_EXITS: u64 = 4;
/// A ring that overflows while it is being emptied is found at least this full, then or the next time.
const NEAR_OVERFLOW: f64 = 0.4;

pub struct PerfCapture<'a> {
    setting: &'a Setting<'a>,
    descriptors: Descriptors,
    rings: Vec<Ring>,
    spe: Spe,
    decoder: Decoder,
    sorter: Sorter,
    sizer: StackSizer,
    duplicates: Duplicates,
    pub(super) bursts: Option<Bursts>,
    pub(super) lookout: Option<Lookout>,
    /// So many threads have ended.
    exits: u64,
    /// The stack size whose events run; `None` before sampling starts.
    running_size: Option<usize>,
    /// A thread born during a change of size may miss it, so each change is made twice.
    change_to_repeat: bool,
    start_ns: u64,
    next_batch_ns: u64,
    /// When something last called for promptness.
    active_ns: u64,
    lost: u64,
    /// How full any ring has ever been found.
    fullest: f64,
}

impl<'a> PerfCapture<'a> {
    pub(super) fn new(
        setting: &'a Setting<'a>,
        descriptors: Descriptors,
        rings: Vec<Ring>,
        spe: Spe,
        decoder: Decoder,
        sizer: StackSizer,
        duplicates: Duplicates,
    ) -> Self {
        Self {
            setting,
            descriptors,
            rings,
            spe,
            decoder,
            sorter: Sorter::default(),
            sizer,
            duplicates,
            bursts: None,
            lookout: None,
            exits: 0,
            running_size: None,
            change_to_repeat: false,
            start_ns: 0,
            next_batch_ns: 0,
            active_ns: monotonic_ns(),
            lost: 0,
            fullest: 0.0,
        }
    }

    /// Gives how full the fullest ring was.
    fn drain(&mut self) -> f64 {
        let (mut fullness, mut new_threads) = (0.0f64, false);
        let exits = self.exits;
        for (index, ring) in self.rings.iter_mut().enumerate() {
            let waiting = ring.drain(|bytes| {
                let Decoded::Record(record) = self.decoder.decode(bytes) else { return };
                match &record.body {
                    Body::Sample(sample)
                        if !self.duplicates.keeps(&self.decoder, &record, sample) =>
                    {
                        return;
                    }
                    Body::Sample(sample) if sample.source & IN_BURST != 0 => {
                        self.bursts.iter_mut().for_each(|bursts| bursts.note_sample(index));
                    }
                    Body::Lost { count, cause: LossCause::RingFull } => self.lost += count,
                    Body::Fork { .. } => new_threads = true,
                    Body::Exit => {
                        self.exits += 1;
                        self.duplicates.forget(record.tid);
                    }
                    _ => {}
                }
                if matches!(
                    record.body,
                    Body::Map(_) | Body::Fork { .. } | Body::SwitchOut { preempted: false }
                ) {
                    self.active_ns = record.time_ns.max(self.active_ns);
                }
                self.lookout.iter_mut().for_each(|lookout| lookout.see(&record));
                self.sorter.push(record);
            });
            fullness = fullness.max(waiting as f64 / ring.size() as f64);
        }
        self.fullest = self.fullest.max(fullness);
        if let Some(lookout) = &mut self.lookout {
            lookout.attend(&self.setting.procfs, &mut self.sorter);
        }
        if self.spe.drain(&mut self.decoder, &mut self.sorter) && self.running_size.is_some() {
            // If it fails, the loss has been recorded all the same.
            let _ = self.start_precise_events();
        }
        if exits < MANY_EXITS && self.exits >= MANY_EXITS {
            // Without them, samples stay as they are.
            let _ = self.descriptors.set_enabled(Role::Switches, true);
        }
        if new_threads && let Some(runnable) = self.setting.procfs.runnable_threads() {
            self.sizer.note_crowding((runnable / self.rings.len()) as u64, monotonic_ns());
        }
        fullness
    }

    fn steer_bursts(&mut self, is_wanted: bool) {
        let change =
            self.bursts.as_mut().and_then(|bursts| bursts.steer(&mut self.descriptors, is_wanted));
        change.into_iter().for_each(|record| self.sorter.push(record));
    }

    fn start_precise_events(&mut self) -> io::Result<()> {
        self.spe.set_enabled(true)?;
        self.descriptors.set_enabled(Role::Precise, true)
    }

    /// Starts the events of the chosen size before stopping the others, so that there is no gap.
    fn apply_size(&mut self) -> io::Result<()> {
        let size = self.sizer.choice();
        self.descriptors.set_enabled(Role::Time(size), true)?;
        match self.running_size.replace(size) {
            None => self.start_precise_events()?,
            Some(old) if old != size => self.duplicates.replace_size(old, size, monotonic_ns()),
            Some(_) => {}
        }
        let mut others = (0..SIZES.len()).filter(|&other| other != size);
        others.try_for_each(|other| self.descriptors.set_enabled(Role::Time(other), false))
    }

    fn start(&mut self, start_ns: u64) -> io::Result<()> {
        let Setting { options, target, procfs, child_pid, .. } = self.setting;
        self.start_ns = start_ns;
        self.next_batch_ns = monotonic_ns() + BATCH_INTERVAL_NS;
        if child_pid.is_some() {
            // The command's `exec` switches its events on.
            self.running_size = (options.delay_ns == 0).then(|| self.sizer.choice());
            return Ok(());
        }
        self.descriptors.set_enabled(Role::Context, true)?;
        let members = target.members(procfs);
        self.lookout
            .iter_mut()
            .for_each(|lookout| members.iter().for_each(|&pid| lookout.add(pid)));
        describe_running(procfs, &members, options.off_cpu, |record| self.sorter.push(record));
        self.change_to_repeat = options.delay_ns == 0;
        if options.delay_ns == 0 { self.apply_size() } else { Ok(()) }
    }
}

impl Source for PerfCapture<'_> {
    fn begin(&mut self, run: &mut Run) -> Result<(), Error> {
        self.start(run.recording.start_ns()).map_err(Error::while_trying("start sampling"))
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        // They stay readable while they are not emptied.
        let doorbells = self.lookout.iter().flat_map(Lookout::descriptors);
        self.rings
            .iter()
            .map(Ring::as_fd)
            .chain(doorbells)
            .filter(|_| !self.setting.pipeline.is_full())
            .collect()
    }

    fn due_ns(&self) -> u64 {
        let retry_ns = self
            .lookout
            .as_ref()
            .filter(|_| !self.setting.pipeline.is_full())
            .map_or(u64::MAX, Lookout::due_ns);
        self.bursts.as_ref().map_or(u64::MAX, Bursts::due_ns).min(self.next_batch_ns).min(retry_ns)
    }

    fn attend(&mut self, _: &mut Run) -> Result<(), Error> {
        let (now_ns, pipeline) = (monotonic_ns(), &self.setting.pipeline);
        let batch_due = now_ns >= self.next_batch_ns;
        if pipeline.is_full() {
            self.steer_bursts(false);
            self.next_batch_ns = now_ns + BATCH_INTERVAL_NS;
            return Ok(());
        }
        let is_sampling = batch_due && self.running_size.is_some();
        let packets_ns = is_sampling.then(|| self.spe.hand_over(&mut self.descriptors)).flatten();
        let fullness = self.drain();
        self.sizer.note_pressure(fullness, now_ns);
        self.steer_bursts(self.running_size.is_some() && pipeline.wants_bursts());
        pipeline.stack_needs().for_each(|needs| self.sizer.note_needs(needs));
        let changed = now_ns >= self.start_ns && self.running_size != Some(self.sizer.choice());
        if changed || (batch_due && self.change_to_repeat) {
            self.change_to_repeat = self.apply_size().is_err() || changed;
        }
        if changed {
            self.active_ns = now_ns;
        }
        let quiet = now_ns.saturating_sub(self.active_ns) > QUIET_AFTER_NS;
        let next_ns = now_ns + if quiet { QUIET_INTERVAL_NS } else { BATCH_INTERVAL_NS };
        self.next_batch_ns = if batch_due { next_ns } else { next_ns.min(self.next_batch_ns) };
        if batch_due {
            let complete_ns = packets_ns.unwrap_or(now_ns).saturating_sub(WRITE_MARGIN_NS);
            pipeline.send(self.sorter.release_until(complete_ns), complete_ns);
        }
        Ok(())
    }

    fn stop(&mut self, _: &mut Run, _: Stop) {
        (self.running_size, self.start_ns, self.change_to_repeat) = (None, u64::MAX, false);
        self.steer_bursts(false);
        let _ = self.spe.set_enabled(false);
        for role in
            (0..SIZES.len()).map(Role::Time).chain([Role::Precise, Role::Switches, Role::Context])
        {
            // An event that will not stop is closed in a moment anyway.
            let _ = self.descriptors.set_enabled(role, false);
        }
        self.drain();
        let time_ns = monotonic_ns();
        // The kernel reports a loss with the next record that fits, and there may have been none.
        if let count @ 1.. = self.descriptors.lost().saturating_sub(self.lost) {
            // Some kernels also count samples that they drop while the ring has room.
            let cause = if self.fullest > NEAR_OVERFLOW {
                LossCause::RingFull
            } else {
                LossCause::Hardware
            };
            self.sorter.push(Record { time_ns, pid: 0, tid: 0, body: Body::Lost { count, cause } });
        }
        self.setting.pipeline.send(self.sorter.release_until(u64::MAX), time_ns);
    }
}
