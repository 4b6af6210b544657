//! One recording from start to end: choosing a method, starting the target, and knowing when to stop.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use coreglass_linux::launch::{self, Change, Child, Exit};
use coreglass_linux::procfs::Procfs;
use coreglass_linux::signals::{self, Request, Signals};
use coreglass_linux::sysfs::Sysfs;
use coreglass_linux::system::{self, monotonic_ns};
use coreglass_model::event::{Event, Finish, Notice, Session, Source, WaitMethod};
use coreglass_model::units::{MILLISECOND, SECOND};

use crate::events::PerfCapture;
use crate::pipeline::{BATCH_INTERVAL_NS, Pipeline};
use crate::ptrace::PtraceCapture;
use crate::{Error, Method, Options, Target};

const LIVENESS_INTERVAL_NS: u64 = 50 * MILLISECOND;
/// A traced command needs us in order to handle Ctrl-Z, as an editor does to restore the terminal.
const SUSPEND_DELAY_NS: u64 = 150 * MILLISECOND;

/// Hears how a recording is going.
pub trait Listener: Send {
    /// The target is running, and the output holds the start of a recording.
    fn started(&mut self);
    /// Something that the user should know now.
    fn note(&mut self, text: &str);
}

/// How a recording ended.
#[derive(Debug)]
pub struct Outcome {
    /// How the command ended, if one was launched.
    pub exit: Option<Exit>,
    /// Why the recording stops short, if writing it failed.
    pub write_error: Option<io::Error>,
}

/// The machine and the request, as the parts of a recorder need them.
pub struct Setting<'a> {
    pub options: &'a Options,
    pub target: Target,
    pub child_pid: Option<u32>,
    pub procfs: Procfs,
    pub sysfs: Sysfs,
}

/// What a recording says of the way in which it is captured.
pub struct Manner {
    pub sources: Vec<Source>,
    pub wait_method: WaitMethod,
    /// Fallbacks and limits, which every report repeats.
    pub notices: Vec<String>,
}

/// A way of getting records from a target.
pub trait Capture {
    /// Starts to follow the target. Samples are wanted from `start_ns`.
    fn begin(&mut self, start_ns: u64) -> io::Result<()>;
    /// Sleeps until there is work, `also` is readable, or it is `until_ns`.
    fn wait(&self, also: BorrowedFd, until_ns: u64) -> io::Result<()>;
    /// A child or a traced thread stopped or ended.
    fn changed(&mut self, _tid: u32, _change: Change) {}
    /// Does the work that is due.
    fn collect(&mut self, pipeline: &Pipeline);
    /// Stops sampling, and gives whether the target can be left alone now.
    fn wind_down(&mut self) -> bool;
    /// Hands over the last records.
    fn flush(&mut self, pipeline: &Pipeline);
}

/// Records into `output` until the target ends, the time is up or a signal asks to stop.
///
/// A command that outlives the recording is waited for. Call this before starting any thread.
pub fn record(
    options: &Options,
    output: File,
    listener: &mut dyn Listener,
) -> Result<Outcome, Error> {
    let (procfs, sysfs) = (Procfs::default(), Sysfs::default());
    let target = options.target.resolve(&procfs, &sysfs)?;
    let signals = Signals::take_over().map_err(Error::while_trying("take over signals"))?;
    let child = match &target {
        Target::Command(words) => Some(
            Child::suspended(words, &signals).map_err(Error::while_trying("start a process"))?,
        ),
        _ => None,
    };
    let setting =
        Setting { options, target, child_pid: child.as_ref().map(Child::pid), procfs, sysfs };
    let mut run = Run {
        setting: &setting,
        signals,
        child,
        started: false,
        exit: None,
        asked_to_stop: false,
        suspend_ns: u64::MAX,
        listener,
    };

    // On a thread of its own, because ending that thread is the one way to let go of traced
    // threads without interrupting them.
    let captured = std::thread::scope(|scope| scope.spawn(|| run.capture(output)).join());
    let (pipeline, end_ns) = captured.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
    let finish = Finish {
        exit_code: run.exit.and_then(|exit| exit.code),
        signal: run.exit.and_then(|exit| exit.signal),
        user_ns: run.exit.map(|exit| exit.user_ns),
        system_ns: run.exit.map(|exit| exit.system_ns),
        ..Finish::default()
    };
    let write_error = pipeline.finish(end_ns, finish).err();
    run.wait_for_command(write_error.as_ref())?;
    Ok(Outcome { exit: run.exit, write_error })
}

struct Run<'a> {
    setting: &'a Setting<'a>,
    signals: Signals,
    child: Option<Child>,
    started: bool,
    exit: Option<Exit>,
    asked_to_stop: bool,
    /// When to act on Ctrl-Z.
    suspend_ns: u64,
    listener: &'a mut dyn Listener,
}

impl Run<'_> {
    /// Gives the pipeline with all records handed over, and when the recording ended.
    fn capture(&mut self, output: File) -> Result<(Pipeline, u64), Error> {
        let Setting { options, target, procfs, .. } = self.setting;
        let (mut capture, manner) = choose_capture(self.setting)?;
        let start_ns = monotonic_ns() + options.delay_ns;
        let pipeline =
            Pipeline::start(output, &opening(self.setting, manner), start_ns, procfs.clone())
                .map_err(Error::while_trying("write the recording"))?;
        system::prefer_prompt_wakeups();
        capture.begin(start_ns).map_err(Error::while_trying("start sampling"))?;
        if let Some(child) = &mut self.child {
            child.release().map_err(Error::while_trying("start the command"))?;
        }

        let deadline_ns =
            options.duration_ns.map_or(u64::MAX, |duration_ns| start_ns + duration_ns);
        let mut next_check_ns = 0;
        loop {
            let mut now_ns = monotonic_ns();
            let wake_ns = deadline_ns.min(self.suspend_ns).min(if now_ns < start_ns {
                start_ns
            } else {
                u64::MAX
            });
            capture
                .wait(self.signals.as_fd(), wake_ns)
                .map_err(Error::while_trying("wait for samples"))?;
            self.attend(|tid, change| capture.changed(tid, change))?;
            capture.collect(&pipeline);
            now_ns = monotonic_ns();
            let check = now_ns >= next_check_ns;
            if check {
                next_check_ns = now_ns + LIVENESS_INTERVAL_NS;
            }
            let over =
                self.exit.is_some() || self.asked_to_stop || (check && target.is_gone(procfs));
            if over || now_ns >= deadline_ns || pipeline.has_stopped() {
                break;
            }
        }
        let give_up_ns = monotonic_ns() + 2 * SECOND;
        while !capture.wind_down() && monotonic_ns() < give_up_ns {
            let _ = system::wait_readable(&[self.signals.as_fd()], BATCH_INTERVAL_NS);
            self.attend(|tid, change| capture.changed(tid, change))?;
        }
        let end_ns = monotonic_ns();
        capture.flush(&pipeline);
        Ok((pipeline, end_ns))
    }

    /// Deals with signals, with changes of children, and with the outcome of `exec`.
    fn attend(&mut self, mut changed: impl FnMut(u32, Change)) -> Result<(), Error> {
        while let Some(request) = self.signals.next_request() {
            match (request, self.setting.child_pid) {
                (Request::Suspend, _) => self.suspend_ns = monotonic_ns() + SUSPEND_DELAY_NS,
                (Request::Continue, _) => self.suspend_ns = u64::MAX,
                (Request::End { .. }, None) => self.asked_to_stop = true,
                // The command decides what a signal means. The terminal has told it already.
                (Request::End { signal, from_terminal: false }, Some(pid))
                    if self.exit.is_none() =>
                {
                    let _ = signals::send(pid, signal);
                }
                (Request::End { .. }, Some(_)) => {}
            }
        }
        if monotonic_ns() >= self.suspend_ns {
            self.suspend_ns = u64::MAX;
            self.signals.suspend();
        }
        // All are fetched before any is resumed, or busy threads could keep us here for ever.
        for (tid, change) in std::iter::from_fn(launch::next_change).collect::<Vec<_>>() {
            if let Change::Ended(exit) = change
                && Some(tid) == self.setting.child_pid
            {
                self.exit = Some(exit);
            }
            changed(tid, change);
        }
        if !self.started {
            match self.child.as_mut().map_or(Some(Ok(())), Child::exec_outcome) {
                Some(Ok(())) => {
                    self.started = true;
                    self.listener.started();
                }
                Some(Err(cause)) => {
                    let program = match &self.setting.target {
                        Target::Command(words) => words[0].to_string_lossy().into_owned(),
                        other => other.name(),
                    };
                    return Err(Error::Exec { program, cause });
                }
                None => {}
            }
        }
        Ok(())
    }

    fn wait_for_command(&mut self, write_error: Option<&io::Error>) -> Result<(), Error> {
        self.attend(|_, _| {})?;
        if self.child.is_some() && self.exit.is_none() {
            let ending = match write_error {
                Some(error) => {
                    format!("recording has stopped ({})", coreglass_linux::error_text(error))
                }
                None => "the recording is complete".into(),
            };
            self.listener.note(&format!("{ending}; the command runs on"));
        }
        while self.child.is_some() && self.exit.is_none() {
            system::wait_readable(&[self.signals.as_fd()], SUSPEND_DELAY_NS)
                .map_err(Error::while_trying("wait for the command"))?;
            self.attend(|_, _| {})?;
        }
        Ok(())
    }
}

fn choose_capture<'a>(setting: &'a Setting) -> Result<(Box<dyn Capture + 'a>, Manner), Error> {
    let method = setting.options.method;
    let mut fallback = None;
    if method != Method::Ptrace {
        match PerfCapture::open(setting) {
            Ok((capture, manner)) => return Ok((Box::new(capture), manner)),
            Err(Error::Blocked { obstacle, .. })
                if method == Method::Auto && setting.child_pid.is_some() =>
            {
                fallback = Some(obstacle);
            }
            Err(error) => return Err(error),
        }
    }
    let (capture, manner) = PtraceCapture::seize(setting, fallback)?;
    Ok((Box::new(capture), manner))
}

fn opening(Setting { options, target, procfs, .. }: &Setting, manner: Manner) -> Vec<Event> {
    let wait_method = if options.off_cpu { manner.wait_method } else { WaitMethod::NotMeasured };
    let session = Session {
        recorder: concat!("coreglass ", env!("CARGO_PKG_VERSION")).into(),
        target: target.description(procfs),
        host: system::host_name(),
        kernel: system::kernel_release(),
        cpu: procfs.cpu_info("model name").unwrap_or_default(),
        started_unix_ns: Some(system::unix_ns() + options.delay_ns),
        wait_method: wait_method.into(),
        look_interval_ns: BATCH_INTERVAL_NS,
    };
    let sources = manner.sources.into_iter().map(Event::from);
    let notices = manner.notices.into_iter().map(|text| Notice { text }.into());
    [session.into()].into_iter().chain(sources).chain(notices).collect()
}
