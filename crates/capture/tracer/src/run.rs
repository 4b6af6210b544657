//! The translator as a source of a run: refusing or taking hold of the target, and letting it go.

use std::fs::File;
use std::os::fd::BorrowedFd;

use coreglass_linux::error_text;
use coreglass_linux::procfs::Procfs;
use coreglass_linux::system::{self, monotonic_ns, wait_readable};
use coreglass_model::caveat::Caveat;
use coreglass_model::event::{self, Caches, Finish, Kept, Tracing};
use coreglass_model::units::{MILLISECOND, SECOND};
use coreglass_recorder::threads::{Home, Interest};
use coreglass_recorder::{
    Error, Listener, Obstacle, Outcome, Plan, Run, Source, Stop, Target, access,
};

use crate::{Engine, Limits, Mode, Output, Setup, admission};

/// Packets wait at most twice this long.
const FLUSH_INTERVAL_NS: u64 = 300 * MILLISECOND;
const CHECK_INTERVAL_NS: u64 = 20 * MILLISECOND;
/// How long a child that a command leaves behind gets to end in the recording.
const GRACE_NS: u64 = 100 * MILLISECOND;
/// How long to wait for threads to be let go. The guardian needs nothing from us for the rest.
const PATIENCE_NS: u64 = 5 * SECOND;
const INSTEAD: &str = "coreglass record can sample it";

/// What to trace, and how.
#[derive(Clone, Debug)]
pub struct Options {
    /// A command or running processes, and for how long.
    pub plan: Plan,
    /// What to take note of.
    pub mode: Mode,
    /// What else to do.
    pub setup: Setup,
    /// How much to keep.
    pub limits: Limits,
}

/// Traces into `file`. See [`Run::record`].
pub fn trace(options: &Options, file: File, listener: &mut dyn Listener) -> Result<Outcome, Error> {
    let Setup { is_repeatable, cpu, collection, .. } = &options.setup;
    // Before the command is forked, which inherits it.
    let fixed = if *is_repeatable { system::fix_addresses() } else { Ok(()) };
    let mut run = Run::new(&options.plan, &[], file, listener)?;
    if let Err(error) = fixed {
        let cause =
            format!("its addresses cannot be kept from being random ({})", error_text(&error));
        return Err(run.blocked(
            "trace",
            Obstacle::new(cause, "let the container's seccomp filter allow personality"),
        ));
    } else if let Some((level, feature)) =
        cpu.and_then(|level| Some((level.name(), level.missing_feature(&run.procfs)?)))
    {
        let cause = format!("this CPU lacks {feature}, which {level} has");
        return Err(run.blocked("trace", Obstacle::new(cause, "name a lower level with --cpu")));
    }
    check(&run.plan.target, &run.procfs).map_err(|obstacle| run.blocked("trace", obstacle))?;
    let kept = match options.limits.ring_size {
        _ if matches!(options.mode, Mode::Counts | Mode::Memory(_)) => Kept::Counts,
        Some(_) => Kept::LastStretch,
        None => Kept::Whole,
    };
    run.recording.write(run.session());
    let is_within = !collection.is_valgrind && !collection.functions.is_empty();
    if is_within {
        run.recording.write(Caveat::Within { functions: collection.functions.join(", ") });
    }
    run.recording.write(Tracing {
        engine: event::Engine::Software.into(),
        kept: kept.into(),
        timed: options.mode == Mode::TimedFlow,
        counts_rounds: true,
        is_within,
        cpu_level: cpu.map_or(0, |level| level as u32 + 2),
        is_repeatable: *is_repeatable,
    });
    if let Mode::Memory(geometry) = options.mode {
        run.recording.write(Caches::from(geometry));
        if options.plan.delay_ns > 0 || run.supervisor.child_pid().is_none() {
            let cause = "they are from before the trace began".into();
            run.recording.write(Caveat::HeapUnfollowed { cause });
        }
    }
    let output = Output::new(run.recording.clone(), options.limits.ring_size);
    let engine = Engine::new(Home::Process, output, options.mode, options.setup.clone())
        .map_err(Error::while_trying("start the tracer"))?;
    engine.ptrace.pass_signals();
    let mut tracer =
        Tracer { options, engine, stage: Stage::Waiting, flushed_ns: 0, doubted_trigger: false };
    // Before the clock starts and threads are stopped, as reading symbols takes long.
    if let Target::Processes(_) = run.plan.target {
        let members = run.plan.target.members(&run.procfs);
        tracer.check_trigger(&mut run, &members);
    }
    run.record(vec![Box::new(tracer)])
}

fn check(target: &Target, procfs: &Procfs) -> Result<(), Obstacle> {
    if !cfg!(target_arch = "x86_64") {
        return Err(Obstacle::new("the software engine needs an x86-64 machine", INSTEAD));
    }
    let checked = match target {
        Target::Command(words) => admission::check_program(procfs, &words[0]),
        Target::Processes(pids) => {
            pids.iter().try_for_each(|&pid| admission::check_process(procfs, pid))
        }
        Target::Cgroup(_) | Target::Machine => Ok(()),
    };
    checked.map_err(|reason| Obstacle::new(reason.to_string(), INSTEAD))
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// The delay is not over.
    Waiting,
    Tracing,
    /// The file is full, or there is nothing left to trace.
    Done,
    /// The command has ended, and its children may do so too until this time.
    Lingering(u64),
    /// Threads are being let go, which is waited for until this time.
    Leaving(u64),
}

struct Tracer<'a> {
    options: &'a Options,
    engine: Engine,
    stage: Stage,
    flushed_ns: u64,
    doubted_trigger: bool,
}

impl Tracer<'_> {
    /// Says at once that the trigger is not found. A library that is loaded later may still have it.
    fn check_trigger(&mut self, run: &mut Run, pids: &[u32]) {
        if let Some(trigger) = self.options.setup.trigger.as_ref().filter(|_| !self.doubted_trigger)
            && !self.engine.knows_trigger(pids)
        {
            self.doubted_trigger = true;
            let function = trigger.function.clone();
            run.supervisor.listener.caveat(&Caveat::TriggerUnknown { function });
        }
    }

    /// To the named processes, which must work, and to their descendants, which may fail.
    fn attach(&mut self, run: &Run) -> Result<(), Error> {
        self.stage = Stage::Tracing;
        let named = match &run.plan.target {
            Target::Processes(pids) => pids.clone(),
            _ => Vec::from_iter(run.supervisor.child_pid()),
        };
        for pid in Target::Processes(named.clone()).members(&run.procfs) {
            let is_named = named.contains(&pid);
            let checked =
                if is_named { Ok(()) } else { admission::check_process(&run.procfs, pid) };
            let cause = match checked.map(|()| self.engine.attach(pid)) {
                Ok(Ok(())) => continue,
                Ok(Err(_)) if Target::Processes(vec![pid]).is_gone(&run.procfs) => continue,
                Ok(Err(error)) if is_named => {
                    return Err(
                        run.blocked("trace", access::attach_obstacle(&run.procfs, pid, &error))
                    );
                }
                Ok(Err(error)) => access::attach_obstacle(&run.procfs, pid, &error).cause,
                Err(reason) => reason.to_string(),
            };
            run.recording.write(Caveat::Untraced { name: None, pid, from_ns: None, cause });
        }
        // What shows only once a thread has stopped is still a refusal, if no thread is traced.
        let give_up_ns = monotonic_ns() + GRACE_NS;
        while !self.engine.has_traced() && !self.engine.is_idle() && monotonic_ns() < give_up_ns {
            let _ = wait_readable(&self.descriptors(), CHECK_INTERVAL_NS);
            self.engine.poll();
        }
        match self
            .engine
            .first_reason()
            .filter(|_| !self.engine.has_traced() && self.engine.is_idle())
        {
            Some(reason) if run.supervisor.child_pid().is_none() => {
                Err(run.blocked("trace", Obstacle::new(reason.to_string(), INSTEAD)))
            }
            _ => Ok(()),
        }
    }

    fn leave(&mut self) {
        self.engine.leave();
        self.stage = Stage::Leaving(monotonic_ns() + PATIENCE_NS);
    }
}

impl Source for Tracer<'_> {
    fn begin(&mut self, run: &mut Run) -> Result<(), Error> {
        let held = match run.supervisor.child_pid() {
            Some(pid) if run.plan.delay_ns == 0 => {
                self.stage = Stage::Tracing;
                self.engine.adopt(pid)
            }
            // Yama will not let the guardian attach later, as it is not the command's parent.
            Some(pid) if access::inspection_obstacle(&run.procfs).is_some() => {
                self.engine.ptrace.seize(pid, Interest::Samples).map(drop)
            }
            None if run.plan.delay_ns == 0 => return self.attach(run),
            _ => Ok(()),
        };
        held.map_err(|error| run.blocked("trace", access::ptrace_obstacle(&run.procfs, &error)))
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        Vec::from_iter(self.engine.ptrace.descriptor())
    }

    fn due_ns(&self) -> u64 {
        if self.engine.has_work() { 0 } else { monotonic_ns() + CHECK_INTERVAL_NS }
    }

    fn attend(&mut self, run: &mut Run) -> Result<(), Error> {
        self.engine.poll();
        let (now_ns, is_attached) = (run.recording.now_ns(), run.supervisor.child_pid().is_none());
        match self.stage {
            Stage::Waiting if run.is_past_delay() && !run.supervisor.has_ended() => {
                self.attach(run)?;
            }
            Stage::Tracing if run.recording.size() >= self.options.limits.file_size => {
                run.warn(Caveat::SizeLimit {
                    bytes: self.options.limits.file_size,
                    at_ns: Some(now_ns),
                });
                self.stage = Stage::Done;
            }
            Stage::Tracing
                if self.engine.is_leaving() || (is_attached && self.engine.is_idle()) =>
            {
                self.stage = Stage::Done;
            }
            Stage::Lingering(until_ns) if monotonic_ns() >= until_ns => {
                let running = self.engine.processes();
                if let Some(&pid) = running.first() {
                    let name = run.procfs.stat(pid).map(|stat| stat.name).unwrap_or_default();
                    run.recording.write(Caveat::Outlived {
                        name,
                        pid,
                        others: running.len() as u64 - 1,
                    });
                }
                self.leave();
            }
            _ => {}
        }
        if let Some(caveat) = self.engine.take_abandonment() {
            run.warn(caveat);
        }
        if now_ns >= self.flushed_ns + FLUSH_INTERVAL_NS {
            self.engine.flush(now_ns - FLUSH_INTERVAL_NS / 2);
            self.engine.ptrace.heartbeat();
            run.recording.reach(now_ns);
            self.flushed_ns = now_ns;
        }
        Ok(())
    }

    fn is_done(&self) -> bool {
        self.stage == Stage::Done
    }

    fn holds_target(&self) -> bool {
        !self.engine.is_idle()
            && !matches!(self.stage, Stage::Leaving(until_ns) if monotonic_ns() > until_ns)
    }

    fn stop(&mut self, run: &mut Run, why: Stop) {
        if self.stage == Stage::Waiting {
            run.recording.write(Caveat::DelayNotOver);
        }
        match why {
            Stop::TargetEnded if !self.engine.is_leaving() => {
                self.stage = Stage::Lingering(monotonic_ns() + GRACE_NS);
            }
            _ => self.leave(),
        }
    }

    fn finish(mut self: Box<Self>, run: &mut Run, finish: &mut Finish) {
        self.check_trigger(run, &[]);
        finish.time_ns = finish.time_ns.max(self.engine.last_report_ns());
        finish.recorder_ns = Some(self.engine.finish());
    }
}
