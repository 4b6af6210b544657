//! Empties the rings while the target runs.
//!
//! This thread competes with the target for the CPU, and the rings fill while it waits. So it does
//! the least that it can: copy each record out, and steer the size of the stack copy.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use coreglass_linux::perf::Ring;
use coreglass_linux::system::{self, monotonic_ns};
use coreglass_model::event::LossCause;
use coreglass_model::units::MILLISECOND;
use coreglass_perf::record::{Body, RawSample, Record};
use coreglass_perf::{Decoded, Decoder, Sorter};
use foldhash::HashMap;

use super::attach::describe_running;
use super::descriptors::{Descriptors, Role};
use crate::pipeline::{BATCH_INTERVAL_NS, Pipeline};
use crate::session::{Capture, Setting};
use crate::stack_size::{SIZES, StackSizer};

/// A record is in its ring at most this long after the time that it bears.
const WRITE_MARGIN_NS: u64 = 2 * MILLISECOND;

pub struct PerfCapture<'a> {
    setting: &'a Setting<'a>,
    descriptors: Descriptors,
    rings: Vec<Ring>,
    decoder: Decoder,
    sorter: Sorter,
    sizer: StackSizer,
    duplicates: Duplicates,
    /// The stack size whose events run; `None` before sampling starts.
    running_size: Option<usize>,
    /// A thread born during a change of size may miss it, so each change is made twice.
    change_to_repeat: bool,
    start_ns: u64,
    next_batch_ns: u64,
    lost: u64,
}

/// Tells the samples that two events took of the same stretch of time.
struct Duplicates {
    /// The role of each of the decoder's events.
    roles: Vec<Role>,
    /// For each size, the time from which its samples no longer count, as another size has begun.
    replaced_ns: [u64; SIZES.len()],
    /// For each size, the time from which they do.
    begun_ns: [u64; SIZES.len()],
    /// A thread born while we attach may both inherit events and get its own. For each thread, CPU
    /// and role, the first to be heard from is kept.
    first_heard: Option<HashMap<u32, HashMap<(Option<u32>, Role), u64>>>,
}

impl Duplicates {
    fn keeps(&mut self, decoder: &Decoder, record: &Record, sample: &RawSample) -> bool {
        let Some(role) = decoder.event_of(sample.event_id).map(|event| self.roles[event]) else {
            return true;
        };
        let current = match role {
            Role::Time(size) => {
                (self.begun_ns[size]..self.replaced_ns[size]).contains(&record.time_ns)
            }
            _ => true,
        };
        current
            && self.first_heard.as_mut().is_none_or(|first| {
                let events = first.entry(record.tid).or_default();
                *events.entry((sample.cpu, role)).or_insert(sample.event_id) == sample.event_id
            })
    }
}

impl<'a> PerfCapture<'a> {
    pub(super) fn new(
        setting: &'a Setting<'a>,
        descriptors: Descriptors,
        rings: Vec<Ring>,
        (decoder, roles): (Decoder, Vec<Role>),
        sizer: StackSizer,
        by_thread: bool,
    ) -> Self {
        Self {
            setting,
            descriptors,
            rings,
            decoder,
            sorter: Sorter::default(),
            sizer,
            duplicates: Duplicates {
                roles,
                replaced_ns: [u64::MAX; _],
                begun_ns: [0; _],
                first_heard: by_thread.then(HashMap::default),
            },
            running_size: None,
            change_to_repeat: false,
            start_ns: 0,
            next_batch_ns: 0,
            lost: 0,
        }
    }

    /// Gives how full the fullest ring was.
    fn drain(&mut self) -> f64 {
        let mut fullness: f64 = 0.0;
        for ring in &mut self.rings {
            let waiting = ring.drain(|bytes| {
                let Decoded::Record(record) = self.decoder.decode(bytes) else { return };
                match &record.body {
                    Body::Sample(sample)
                        if !self.duplicates.keeps(&self.decoder, &record, sample) =>
                    {
                        return;
                    }
                    Body::Lost { count, cause: LossCause::RingFull } => self.lost += count,
                    Body::Exit => drop(
                        self.duplicates.first_heard.as_mut().map(|first| first.remove(&record.tid)),
                    ),
                    _ => {}
                }
                self.sorter.push(record);
            });
            fullness = fullness.max(waiting as f64 / ring.size() as f64);
        }
        fullness
    }

    /// Starts the events of the chosen size before stopping the others, so that there is no gap.
    fn apply_size(&mut self) -> io::Result<()> {
        let size = self.sizer.choice();
        self.descriptors.set_enabled(Role::Time(size), true)?;
        match self.running_size.replace(size) {
            None => self.descriptors.set_enabled(Role::Instructions, true)?,
            Some(old) if old != size => {
                let now_ns = monotonic_ns();
                self.duplicates.replaced_ns[old] = now_ns;
                (self.duplicates.begun_ns[size], self.duplicates.replaced_ns[size]) =
                    (now_ns, u64::MAX);
            }
            Some(_) => {}
        }
        let mut others = (0..SIZES.len()).filter(|&other| other != size);
        others.try_for_each(|other| self.descriptors.set_enabled(Role::Time(other), false))
    }
}

impl Capture for PerfCapture<'_> {
    fn begin(&mut self, start_ns: u64) -> io::Result<()> {
        let Setting { options, target, procfs, child_pid, .. } = self.setting;
        self.start_ns = start_ns;
        self.next_batch_ns = monotonic_ns() + BATCH_INTERVAL_NS;
        if child_pid.is_some() {
            // The command's `exec` switches its events on.
            self.running_size = (options.delay_ns == 0).then(|| self.sizer.choice());
            return Ok(());
        }
        self.descriptors.set_enabled(Role::Context, true)?;
        describe_running(procfs, &target.members(procfs), options.off_cpu, |record| {
            self.sorter.push(record)
        });
        self.change_to_repeat = true;
        if options.delay_ns == 0 { self.apply_size() } else { Ok(()) }
    }

    fn wait(&self, also: BorrowedFd, until_ns: u64) -> io::Result<()> {
        let fds: Vec<_> = self.rings.iter().map(Ring::as_fd).chain([also]).collect();
        system::wait_readable(&fds, until_ns.min(self.next_batch_ns).saturating_sub(monotonic_ns()))
    }

    fn collect(&mut self, pipeline: &Pipeline) {
        let now_ns = monotonic_ns();
        let batch_due = now_ns >= self.next_batch_ns;
        if batch_due {
            self.next_batch_ns = now_ns + BATCH_INTERVAL_NS;
        }
        if pipeline.is_full() {
            return;
        }
        let fullness = self.drain();
        self.sizer.note_pressure(fullness, now_ns);
        pipeline.stack_needs().for_each(|needs| self.sizer.note_needs(needs));
        let changed = self.running_size != Some(self.sizer.choice());
        if now_ns >= self.start_ns && (changed || (batch_due && self.change_to_repeat)) {
            self.change_to_repeat = self.apply_size().is_err() || changed;
        }
        if batch_due {
            let complete_ns = now_ns.saturating_sub(WRITE_MARGIN_NS);
            pipeline.send(self.sorter.release_until(complete_ns), complete_ns);
        }
    }

    fn wind_down(&mut self) -> bool {
        for role in (0..SIZES.len()).map(Role::Time).chain([Role::Instructions, Role::Context]) {
            // An event that will not stop is closed in a moment anyway.
            let _ = self.descriptors.set_enabled(role, false);
        }
        true
    }

    fn flush(&mut self, pipeline: &Pipeline) {
        self.drain();
        let time_ns = monotonic_ns();
        // The kernel reports a loss with the next record that fits, and there may have been none.
        if let count @ 1.. = self.descriptors.lost().saturating_sub(self.lost) {
            self.sorter.push(Record {
                time_ns,
                pid: 0,
                tid: 0,
                body: Body::Lost { count, cause: LossCause::RingFull },
            });
        }
        pipeline.send(self.sorter.release_until(u64::MAX), time_ns);
    }
}
