//! Takes samples, and hands each interval to a viewer until it is time to stop.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use coreglass_linux::procfs::Procfs;
use coreglass_linux::signals::{self, Request, Signals};
use coreglass_linux::sysfs::Sysfs;
use coreglass_linux::system::{monotonic_ns, unix_ns};
use coreglass_model::units::MILLISECOND;
use coreglass_recorder::{Error, Target};
use coreglass_sampler::stream::{Setup, Stream};

use crate::interval::{Interval, Row};
use crate::processes::Processes;

/// How long a sample waits in its ring, and so how soon generated code is read.
const DRAIN_INTERVAL_NS: u64 = 50 * MILLISECOND;

/// What to watch, and how.
#[derive(Clone, Debug)]
pub struct Options {
    /// With their descendants. With none it is all that this user may see.
    pub pids: Vec<u32>,
    /// The length of an interval.
    pub interval_ns: u64,
    /// How many to show, at most.
    pub intervals: Option<u64>,
    /// See [`Stream::open`].
    pub period: Option<u64>,
    /// Whether to leave hardware counters alone.
    pub timer_only: bool,
}

/// What a viewer wants to happen next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Control {
    /// More of the same.
    GoOn,
    /// What Ctrl-Z does.
    Suspend,
    /// The end.
    Quit,
}

/// Something that shows intervals.
pub trait Viewer {
    /// Takes the one that has just ended.
    fn show(&mut self, interval: Interval) -> io::Result<()>;

    /// Whether rows should keep what is needed to find their functions.
    fn wants_functions(&self) -> bool {
        false
    }

    /// What, when it is readable, calls for [`Self::attend`].
    fn input(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Is called often.
    fn attend(&mut self) -> io::Result<Control> {
        Ok(Control::GoOn)
    }

    /// Is told before the process is stopped, and after.
    fn set_suspended(&mut self, _is_suspended: bool) -> io::Result<()> {
        Ok(())
    }
}

/// Why watching ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// It was asked to, or had shown enough.
    Asked,
    /// The processes have.
    TargetGone,
}

/// Sampling that has begun.
pub struct Watch {
    options: Options,
    procfs: Procfs,
    target: Target,
    signals: Signals,
    stream: Stream,
}

impl Watch {
    /// Call it before starting any thread.
    pub fn start(options: Options) -> Result<Self, Error> {
        let signals = Signals::take_over().map_err(Error::while_trying("handle signals"))?;
        let procfs = Procfs::default();
        let pids = options.pids.clone();
        let target = if pids.is_empty() { Target::Machine } else { Target::Processes(pids) };
        let target = target.resolve(&procfs, &Sysfs::default()).map_err(|error| match error {
            Error::Blocked { obstacle, .. } => {
                Error::Blocked { action: format!("watch {}", target.name()), obstacle }
            }
            other => other,
        })?;
        let stream = Stream::open(&target, options.period, options.timer_only)?;
        Ok(Self { options, procfs, target, signals, stream })
    }

    /// How it samples.
    pub fn setup(&self) -> &Setup {
        &self.stream.setup
    }

    /// If it is cut short, the last interval is shown as far as it got.
    pub fn run(mut self, viewer: &mut dyn Viewer) -> io::Result<Ending> {
        let mut processes = Processes::new(self.procfs.clone(), self.setup());
        let mut began_ns = monotonic_ns();
        let mut due_ns = began_ns + self.options.interval_ns;
        for number in 0..self.options.intervals.unwrap_or(u64::MAX) {
            self.stream.take_attached().into_iter().for_each(|pid| processes.adopt(pid, began_ns));
            let ending = self.collect(&mut processes, viewer, due_ns)?;
            let now_ns = monotonic_ns();
            self.stream.look_for_newcomers();
            let (rows, scale) = processes.take_rows(now_ns, viewer.wants_functions());
            if ending.is_none() || !rows.is_empty() {
                viewer.show(Interval {
                    number,
                    end_unix_ns: unix_ns(),
                    duration_ns: now_ns - began_ns,
                    lost: std::mem::take(&mut processes.lost),
                    ring_fullness: self.stream.take_fullness(),
                    scale,
                    all: Row::sum(&rows),
                    rows,
                })?;
            }
            if let Some(ending) = ending {
                return Ok(ending);
            }
            // Intervals keep their rhythm, unless we have been held up for long.
            let is_late = monotonic_ns() > due_ns + self.options.interval_ns / 2;
            due_ns = if is_late { monotonic_ns() } else { due_ns } + self.options.interval_ns;
            began_ns = now_ns;
        }
        Ok(Ending::Asked)
    }

    fn collect(
        &mut self,
        processes: &mut Processes,
        viewer: &mut dyn Viewer,
        due_ns: u64,
    ) -> io::Result<Option<Ending>> {
        loop {
            let also = Vec::from_iter([self.signals.as_fd()].into_iter().chain(viewer.input()));
            self.stream.wait(&also, due_ns.min(monotonic_ns() + DRAIN_INTERVAL_NS))?;
            let control = match self.signals.next_request() {
                Some(Request::End { .. }) => Control::Quit,
                Some(Request::Suspend) => Control::Suspend,
                _ => viewer.attend()?,
            };
            if control == Control::Suspend {
                viewer.set_suspended(true)?;
                self.signals.suspend();
                // `kill` continues a stopped job in the background, where the terminal is not ours.
                if signals::is_end_pending() {
                    return Ok(Some(Ending::Asked));
                }
                viewer.set_suspended(false)?;
            }
            let ending = match control {
                Control::Quit => Some(Ending::Asked),
                _ => self.target.is_gone(&self.procfs).then_some(Ending::TargetGone),
            };
            let now_ns = monotonic_ns();
            processes.follow(self.stream.drain(ending.is_some()), now_ns);
            if ending.is_some() || now_ns >= due_ns {
                return Ok(ending);
            }
        }
    }
}
