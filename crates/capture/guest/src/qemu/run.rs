//! Follows a running QEMU, and ends it when the recording is over: firmware never exits.

use std::cell::Cell;
use std::io;

use coreglass_linux::system::monotonic_ns;
use coreglass_model::caveat::Caveat;
use coreglass_model::event::{Finish, Guest, GuestKind};
use coreglass_model::units::{MILLISECOND, SECOND};
use coreglass_recorder::{Error, Run, Source};

use super::Options;
use super::feed::Feed;
use super::output::{End, Output};

/// The plugin's ring holds some times as much as a guest can fill in this.
const POLL_NS: u64 = 2 * MILLISECOND;
/// How long QEMU has to end by itself once it is asked to.
const GRACE_NS: u64 = 3 * SECOND;

pub struct Follower<'a> {
    options: &'a Options,
    guest: Guest,
    feed: Feed,
    output: Output,
    steps: Vec<u8>,
    /// More steps may be waiting.
    has_more: bool,
    /// No more steps are stored.
    end: Option<End>,
    is_running: bool,
    /// When we asked QEMU to end.
    asked_ns: &'a Cell<Option<u64>>,
}

impl Source for Follower<'_> {
    fn due_ns(&self) -> u64 {
        if self.has_more { 0 } else { monotonic_ns() + POLL_NS }
    }

    fn attend(&mut self, run: &mut Run) -> Result<(), Error> {
        self.take_steps(run);
        self.end_if_due(run);
        self.is_running = run.supervisor.command_runs();
        Ok(())
    }

    /// QEMU waits for us to take its steps, whether or not they are stored.
    fn holds_target(&self) -> bool {
        self.is_running
    }

    fn finish(mut self: Box<Self>, run: &mut Run, finish: &mut Finish) {
        self.take_steps(run);
        while self.has_more {
            self.take_steps(run);
        }
        self.write_last(run).unwrap_or_else(|error| run.recording.fail(error));
        // Nothing of the host's is kept, so that the same run gives the same report.
        let Finish { exit_code, signal, is_partial, .. } = run.supervisor.finish();
        *finish = match self.asked_ns.get() {
            Some(_) => Finish { is_partial: self.end != Some(End::Reached), ..Finish::default() },
            None => Finish { exit_code, signal, is_partial, ..Finish::default() },
        };
    }
}

impl<'a> Follower<'a> {
    pub fn new(
        options: &'a Options,
        guest: Guest,
        feed: Feed,
        output: Output,
        asked_ns: &'a Cell<Option<u64>>,
    ) -> Self {
        let (steps, has_more, end) = Default::default();
        Self { options, guest, feed, output, steps, has_more, end, is_running: true, asked_ns }
    }

    fn take_steps(&mut self, run: &Run) {
        self.has_more = false;
        if self.end.is_some() || run.recording.is_closed() {
            self.feed.discard();
        } else if let Err(error) = self.store_steps(run) {
            run.recording.fail(error);
        }
    }

    fn store_steps(&mut self, run: &Run) -> io::Result<()> {
        self.has_more = self.feed.read(&mut self.steps)?;
        if !self.guest.marks_cuts
            && self.feed.shared().is_some_and(|shared| shared.marks_cuts() == Some(true))
        {
            self.guest.marks_cuts = true;
            run.recording.write(self.guest.clone());
        }
        self.end = self.output.describe(self.feed.program());
        if self.end.is_none() && run.is_past_delay() {
            self.end = self.output.store(&self.steps)?;
        } else {
            self.output.skip(&self.steps);
        }
        if self.options.flushes {
            run.recording.flush();
        }
        Ok(())
    }

    fn end_if_due(&mut self, Run { recording, supervisor, .. }: &Run) {
        let now_ns = monotonic_ns();
        let has_stopped = self.end.is_some()
            || recording.is_closed()
            || self.feed.shared().is_some_and(|shared| shared.limit().is_some());
        // A process comes to an end by itself, and a limit of ours is no reason to kill it.
        let is_due = self.end == Some(End::Reached)
            || has_stopped && self.guest.kind() == GuestKind::System
            || self
                .options
                .duration_ns
                .is_some_and(|duration_ns| recording.now_ns() >= duration_ns.max(1));
        let signal = match self.asked_ns.get() {
            _ if supervisor.has_ended() || !supervisor.has_started() => return,
            None if is_due => libc::SIGTERM,
            Some(asked_ns) if now_ns - asked_ns >= GRACE_NS => libc::SIGKILL,
            _ => return,
        };
        self.asked_ns.set(Some(now_ns));
        supervisor.pass_on(signal);
    }

    fn write_last(&mut self, run: &Run) -> io::Result<()> {
        let leftovers = if self.end.is_none() && run.is_past_delay() {
            self.feed.leftovers()?
        } else {
            Vec::new()
        };
        self.end = self.end.or_else(|| self.output.describe(self.feed.program()));
        for steps in leftovers {
            self.end = self.end.map_or_else(|| self.output.store(&steps), |end| Ok(Some(end)))?;
        }
        let (forks, limit) =
            self.feed.shared().map_or((0, None), |shared| (shared.forks(), shared.limit()));
        let missed = self.options.stop_at.as_ref().filter(|_| self.end.is_none());
        let program = self.feed.program();
        let misfit = program.misfit().or_else(|| program.odd_one_out());
        let caveats = [
            (self.end == Some(End::Full))
                .then_some(Caveat::SizeLimit { bytes: self.options.max_size, at_ns: None }),
            limit,
            missed.map(|function| Caveat::StopNotReached { function: function.clone() }),
            (forks > 0 && self.guest.kind() == GuestKind::User)
                .then_some(Caveat::GuestForked { forks: forks.into() }),
            misfit.map(|cause| Caveat::WrongProgram { cause }),
        ];
        caveats.into_iter().flatten().for_each(|caveat| run.recording.write(caveat));
        Ok(())
    }
}
