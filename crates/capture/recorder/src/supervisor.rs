//! Starts the command, passes signals on to it, and waits for it.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use coreglass_linux::launch::{Child, Exit};
use coreglass_linux::signals::{self, Request, Signals};
use coreglass_linux::system::{self, monotonic_ns};
use coreglass_model::caveat::Caveat;
use coreglass_model::event::{Event, Finish};
use coreglass_model::units::MILLISECOND;

use crate::{Error, Target};

/// A traced command needs us in order to handle Ctrl-Z, as an editor does to restore the terminal.
const SUSPEND_DELAY_NS: u64 = 150 * MILLISECOND;

/// Hears how a recording is going.
pub trait Listener: Send {
    /// The target is running, and the output holds the start of a recording.
    fn started(&mut self);
    /// Something that the user should know now.
    fn note(&mut self, text: &str);
    /// Something that the recording's reports will say too, and that should not wait for them.
    fn caveat(&mut self, caveat: &Caveat);
    /// The user has asked for the working set so far, which these events hold.
    fn show_working_set(&mut self, _events: Vec<Event>) {}
}

/// How a recording ended.
#[derive(Debug)]
pub struct Outcome {
    /// How the command ended, if one was launched.
    pub exit: Option<Exit>,
    /// Why the recording stops short, if writing it failed.
    pub write_error: Option<io::Error>,
}

/// Looks after this process's signals and its child while a recording runs.
pub struct Supervisor<'a> {
    /// Who hears how it is going.
    pub listener: &'a mut dyn Listener,
    signals: Signals,
    /// The command, and its first word.
    child: Option<(Child, String)>,
    started: bool,
    exit: Option<Exit>,
    signalled: bool,
    /// Whether SIGUSR1 has come, if it is ours rather than the command's.
    marked: Option<bool>,
    suspend_ns: u64,
}

impl<'a> Supervisor<'a> {
    /// Forks a command, which waits for [`Self::release`]. Call this before starting any thread.
    /// It gets `variables` on top of our own environment.
    pub(crate) fn new(
        target: &Target,
        variables: &[(OsString, OsString)],
        listener: &'a mut dyn Listener,
    ) -> Result<Self, Error> {
        let signals = Signals::take_over().map_err(Error::while_trying("take over signals"))?;
        let child = match target {
            Target::Command(words) => {
                let child = Child::suspended(words, variables, &signals)
                    .map_err(Error::while_trying("start a process"))?;
                Some((child, words[0].to_string_lossy().into_owned()))
            }
            _ => None,
        };
        let suspend_ns = u64::MAX;
        Ok(Self {
            listener,
            signals,
            child,
            started: false,
            exit: None,
            signalled: false,
            marked: None,
            suspend_ns,
        })
    }

    /// The command's process id.
    pub fn child_pid(&self) -> Option<u32> {
        self.child.as_ref().map(|(child, _)| child.pid())
    }

    /// Lets the command start.
    pub(crate) fn release(&mut self) -> Result<(), Error> {
        let released = self.child.as_mut().map_or(Ok(()), |(child, _)| child.release());
        released.map_err(Error::while_trying("start the command"))
    }

    /// Whether the command has ended.
    pub fn has_ended(&self) -> bool {
        self.exit.is_some()
    }

    /// Whether there is a command, and it has not.
    pub fn command_runs(&self) -> bool {
        self.child.is_some() && !self.has_ended()
    }

    /// Whether Ctrl-C, `kill` or a hang-up has come. The command has then been told too.
    pub fn was_signalled(&self) -> bool {
        self.signalled
    }

    /// Whether the target runs.
    pub fn has_started(&self) -> bool {
        self.started
    }

    /// Whether SIGUSR1 has come since the last call. Until the first, it goes to the command.
    pub fn take_mark(&mut self) -> bool {
        self.marked.replace(false) == Some(true)
    }

    /// Sends a signal to the command, unless it has ended.
    pub fn pass_on(&self, signal: i32) {
        if let Some(pid) = self.child_pid().filter(|_| !self.has_ended()) {
            let _ = signals::send(pid, signal);
        }
    }

    /// Whether Ctrl-Z has come, and we have yet to stop.
    pub(crate) fn is_asked_to_suspend(&self) -> bool {
        self.suspend_ns < u64::MAX
    }

    pub(crate) fn suspend_if_due(&mut self) {
        if monotonic_ns() >= self.suspend_ns {
            self.suspend();
        }
    }

    fn suspend(&mut self) {
        self.suspend_ns = u64::MAX;
        self.signals.suspend();
    }

    /// Deals with signals, with the command's end, and with the outcome of `exec`.
    pub(crate) fn attend(&mut self) -> Result<(), Error> {
        while let Some(request) = self.signals.next_request() {
            match request {
                Request::Suspend => self.suspend_ns = monotonic_ns() + SUSPEND_DELAY_NS,
                Request::Continue => self.suspend_ns = u64::MAX,
                Request::End { signal, from_terminal } => {
                    self.signalled = true;
                    // The command decides what a signal means. The terminal has told it already.
                    if !from_terminal {
                        self.pass_on(signal);
                    }
                }
                Request::Mark if self.marked.is_some() => self.marked = Some(true),
                Request::Mark => self.pass_on(libc::SIGUSR1),
            }
        }
        self.exit = self.exit.or_else(|| self.child.as_ref()?.0.poll_exit());
        if self.started {
            return Ok(());
        }
        if let Some((child, program)) = &mut self.child {
            let Some(outcome) = child.exec_outcome() else { return Ok(()) };
            outcome.map_err(|cause| Error::Exec { program: program.clone(), cause })?;
        }
        self.started = true;
        self.listener.started();
        Ok(())
    }

    /// The last event, as far as the command's end tells.
    pub fn finish(&self) -> Finish {
        Finish {
            exit_code: self.exit.and_then(|exit| exit.code),
            signal: self.exit.and_then(|exit| exit.signal),
            user_ns: self.exit.map(|exit| exit.user_ns),
            system_ns: self.exit.map(|exit| exit.system_ns),
            page_faults: self.exit.map(|exit| exit.page_faults),
            is_partial: self.exit.is_none() || self.was_signalled(),
            ..Finish::default()
        }
    }

    /// Waits for a command that outlives the recording.
    pub(crate) fn conclude(mut self, write_error: Option<io::Error>) -> Result<Outcome, Error> {
        self.attend()?;
        if self.is_asked_to_suspend() && self.child.is_none() {
            self.listener.note("recording has ended, and the target runs on");
            self.suspend();
        } else if self.command_runs() {
            let ending = match &write_error {
                Some(error) => {
                    format!("recording has stopped ({})", coreglass_linux::error_text(error))
                }
                None => "recording has ended".into(),
            };
            self.listener.note(&format!("{ending}; the command runs on"));
        }
        while self.command_runs() {
            system::wait_readable(&[self.as_fd()], SUSPEND_DELAY_NS)
                .map_err(Error::while_trying("wait for the command"))?;
            self.attend()?;
            self.suspend_if_due();
        }
        Ok(Outcome { exit: self.exit, write_error })
    }
}

/// It is readable when there is something to attend to.
impl AsFd for Supervisor<'_> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.signals.as_fd()
    }
}
