//! The one run loop: it starts the target, serves the sources, and knows when to stop.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};

use coreglass_linux::procfs::Procfs;
use coreglass_linux::sysfs::Sysfs;
use coreglass_linux::system::{self, monotonic_ns};
use coreglass_model::caveat::Caveat;
use coreglass_model::event::{Finish, Session};
use coreglass_model::units::MILLISECOND;

use crate::{Error, Listener, Obstacle, Outcome, Recording, Supervisor, Target};

const LIVENESS_INTERVAL_NS: u64 = 50 * MILLISECOND;
const LONGEST_WAIT_NS: u64 = 100 * MILLISECOND;
/// How long a command that has been signalled gets to end in the recording.
const GRACE_NS: u64 = 100 * MILLISECOND;

/// What to record, and for how long.
#[derive(Clone, Debug)]
pub struct Plan {
    /// What to record.
    pub target: Target,
    /// How long it runs unrecorded first.
    pub delay_ns: u64,
    /// How long to record, at most.
    pub duration_ns: Option<u64>,
}

/// Why a run stops.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// The target has ended.
    TargetEnded,
    /// The plan's duration is over.
    TimeUp,
    /// The user has asked for it.
    Signalled,
    /// A source has all that it wants.
    SourceDone,
    /// Writing, or a source, has failed.
    Failed,
}

/// Something that yields events. All sources of a run are served in turn by one thread.
pub trait Source {
    /// The clock is set, and a command is about to start.
    fn begin(&mut self, _run: &mut Run) -> Result<(), Error> {
        Ok(())
    }
    /// Those that are readable when it has work.
    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }
    /// When it has work in any case, on the monotonic clock.
    fn due_ns(&self) -> u64 {
        u64::MAX
    }
    /// Does the work that is due. It is still called after [`Self::stop`].
    fn attend(&mut self, _run: &mut Run) -> Result<(), Error> {
        Ok(())
    }
    /// Whether the run should stop.
    fn is_done(&self) -> bool {
        false
    }
    /// Whether threads depend on it, or it still has work from them. The run then outlives a running
    /// target, ends rather than being suspended, and after stopping waits until that is over.
    fn holds_target(&self) -> bool {
        false
    }
    /// The run stops.
    fn stop(&mut self, _run: &mut Run, _why: Stop) {}
    /// Writes its last events, and adds what it knows to the very last.
    fn finish(self: Box<Self>, _run: &mut Run, _finish: &mut Finish) {}
}

/// One recording from start to end.
pub struct Run<'a> {
    /// With its target resolved.
    pub plan: Plan,
    /// Where `/proc` is.
    pub procfs: Procfs,
    /// Where `/sys` is.
    pub sysfs: Sysfs,
    /// The command and our signals.
    pub supervisor: Supervisor<'a>,
    /// What the sources write to.
    pub recording: Recording,
    /// A command that is signalled is recorded for as long as it chooses to go on.
    pub outlasts_signals: bool,
}

impl<'a> Run<'a> {
    /// Forks a command, which gets `variables` and waits for [`Self::record`]. Call this before
    /// starting any thread.
    pub fn new(
        plan: &Plan,
        variables: &[(OsString, OsString)],
        file: File,
        listener: &'a mut dyn Listener,
    ) -> Result<Self, Error> {
        let (procfs, sysfs) = (Procfs::default(), Sysfs::default());
        let plan = Plan { target: plan.target.resolve(&procfs, &sysfs)?, ..*plan };
        let supervisor = Supervisor::new(&plan.target, variables, listener)?;
        system::raise_open_file_limit();
        let recording =
            Recording::create(file).map_err(Error::while_trying("write the recording"))?;
        Ok(Self { plan, procfs, sysfs, supervisor, recording, outlasts_signals: false })
    }

    /// The recording's first event.
    pub fn session(&self) -> Session {
        self.plan.target.session(&self.procfs, self.plan.delay_ns)
    }

    /// The error for a target to which this cannot be done.
    pub fn blocked(&self, verb: &str, obstacle: Obstacle) -> Error {
        Error::Blocked { action: format!("{verb} {}", self.plan.target.name()), obstacle }
    }

    /// Whether the plan's delay is over.
    pub fn is_past_delay(&self) -> bool {
        monotonic_ns() >= self.recording.start_ns()
    }

    /// Writes a caveat, and tells the user of it at once.
    pub fn warn(&mut self, caveat: Caveat) {
        self.supervisor.listener.caveat(&caveat);
        self.recording.write(caveat);
    }

    /// Records until the target ends, a limit is reached or a signal asks to stop. A command that
    /// outlives the recording is waited for.
    pub fn record(mut self, mut sources: Vec<Box<dyn Source + '_>>) -> Result<Outcome, Error> {
        let followed = self.follow(&mut sources);
        let why = *followed.as_ref().unwrap_or(&Stop::Failed);
        log::debug!("stopping: {followed:?}");
        sources.iter_mut().for_each(|source| source.stop(&mut self, why));
        let (time_ns, mut finish) = (self.recording.now_ns(), self.supervisor.finish());
        followed?;
        while sources.iter().any(|source| source.holds_target()) {
            self.turn(&mut sources, u64::MAX)?;
        }
        if why == Stop::Signalled {
            let give_up_ns = monotonic_ns() + GRACE_NS;
            while self.supervisor.command_runs() && monotonic_ns() < give_up_ns {
                self.turn(&mut [], give_up_ns)?;
            }
            finish = self.supervisor.finish();
        }
        (finish.time_ns, finish.recorder_ns) = (time_ns, Some(0));
        sources.into_iter().for_each(|source| source.finish(&mut self, &mut finish));
        // Reading debug information can take long, and must not put the rest at risk.
        self.recording.flush();
        self.recording.finish_names();
        finish.recorder_ns = finish.recorder_ns.map(|more_ns| system::process_cpu_ns() + more_ns);
        let write_error = self.recording.finish(finish).err();
        self.supervisor.conclude(write_error)
    }

    fn follow(&mut self, sources: &mut [Box<dyn Source + '_>]) -> Result<Stop, Error> {
        let start_ns = monotonic_ns() + self.plan.delay_ns;
        self.recording.start(start_ns).map_err(Error::while_trying("write the recording"))?;
        system::volunteer_for_oom_kill();
        sources.iter_mut().try_for_each(|source| source.begin(self))?;
        // Only now, or the sources' own threads would inherit it.
        system::prefer_prompt_wakeups();
        self.supervisor.release()?;
        let end_ns = start_ns.saturating_add(self.plan.duration_ns.unwrap_or(u64::MAX));
        let (is_command, mut check_ns) = (self.supervisor.child_pid().is_some(), 0);
        loop {
            self.turn(sources, if self.is_past_delay() { end_ns } else { start_ns })?;
            let (now_ns, supervisor) = (monotonic_ns(), &self.supervisor);
            let is_held = sources.iter().any(|source| source.holds_target());
            let is_check_due = now_ns >= check_ns && !is_held;
            if is_check_due {
                check_ns = now_ns + LIVENESS_INTERVAL_NS;
            }
            if supervisor.has_ended() || (is_check_due && self.plan.target.is_gone(&self.procfs)) {
                return Ok(Stop::TargetEnded);
            } else if (supervisor.was_signalled() && !(is_command && self.outlasts_signals))
                || (supervisor.is_asked_to_suspend() && !is_command && is_held)
            {
                return Ok(Stop::Signalled);
            } else if self.recording.is_closed() {
                return Ok(Stop::Failed);
            } else if sources.iter().any(|source| source.is_done()) {
                return Ok(Stop::SourceDone);
            } else if now_ns >= end_ns {
                return Ok(Stop::TimeUp);
            }
            self.supervisor.suspend_if_due();
        }
    }

    /// Waits, at most until `until_ns`, and does all that is due.
    fn turn(&mut self, sources: &mut [Box<dyn Source + '_>], until_ns: u64) -> Result<(), Error> {
        let due_ns = sources.iter().map(|source| source.due_ns()).fold(until_ns, u64::min);
        let descriptors = sources.iter().flat_map(|source| source.descriptors());
        let descriptors = Vec::from_iter(descriptors.chain([self.supervisor.as_fd()]));
        let wait_ns = due_ns.saturating_sub(monotonic_ns()).min(LONGEST_WAIT_NS);
        system::wait_readable(&descriptors, wait_ns)
            .map_err(Error::while_trying("wait for the target"))?;
        self.supervisor.attend()?;
        sources.iter_mut().try_for_each(|source| source.attend(self))
    }
}
