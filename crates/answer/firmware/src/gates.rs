//! Judges deadlines and stack limits, or says why they cannot be judged.

use coreglass_analysis::findings::{Finding, Rule};
use coreglass_model::caveat::{Caveat, Effect, Kind};
use coreglass_model::units::{counted, duration, grouped};

use crate::findings::UNRUN_ADVICE;
use crate::lengths::length;
use crate::responses::Basis;
use crate::{Firmware, Schedule};

/// Why an option cannot do its work.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)] // The messages say what each is.
pub enum Unchecked {
    #[error("{0} needs a whole recording, as the rest may hold a miss")]
    NotWhole(&'static str, #[source] Caveat),
    #[error("--stack-limit needs a recording with stacks; use coreglass guest --stack")]
    NoStacks,
    #[error(
        "--stack-limit needs a recording from the start, as --delay leaves out the frames that were made before"
    )]
    Delayed,
    #[error(
        "--stack-limit cannot be checked for {0}, as nothing shows how far its stack pointer went; QEMU 9 or later shows more"
    )]
    UnseenFrame(String),
    #[error("--deadline cannot be checked for {0}, which --thread leaves out")]
    TaskLeftOut(String),
    #[error(
        "--deadline cannot be checked for {0}, whose responses are only estimated; say what releases it with --release '{0}=FUNCTION'"
    )]
    Estimated(String, #[source] Option<Caveat>),
    #[error(
        "--deadline cannot be checked for {0}, as the CPU slept during a response for a time that nothing tells; name the tick with --tick, or have it spin"
    )]
    Understated(String),
    #[error("--deadline cannot be checked for {0}, which was never released")]
    NoResponse(String),
    #[error(
        "{0} names {1}, and no such function ran; it may be inlined, and --view functions lists those that did"
    )]
    NoSuchFunction(&'static str, String),
    #[error("--release names {0}, and there is no such task; --view tasks lists them")]
    NoSuchTask(String),
}

impl Schedule {
    /// Whether the functions and tasks that describe the firmware are in it.
    pub fn check_names(&self) -> Result<(), Unchecked> {
        if let Some((option, name)) = self.setting.marks.unknown.clone() {
            return Err(Unchecked::NoSuchFunction(option, name));
        }
        let mut names = self.options.releases.iter().map(|(task, _)| task);
        let unknown = names.find(|name| !self.tasks().any(|task| self.answers_to(task, name)));
        unknown.map_or(Ok(()), |name| Err(Unchecked::NoSuchTask(name.clone())))
    }
}

impl Firmware<'_, '_> {
    /// A deadline is met only if all of its task's responses were seen. `caveats` are the report's.
    pub fn check_gates(&self, caveats: &[Caveat]) -> Result<(), Unchecked> {
        let schedule = self.schedule;
        let Some(option) = schedule.options.any_gate() else { return Ok(()) };
        let first_where = |is_so: &dyn Fn(u32) -> bool| {
            let mut tasks =
                schedule.tasks().filter(|&task| schedule.record(task).terms.deadline_ps.is_some());
            tasks.find(|&task| is_so(task)).map(|task| schedule.names[task as usize].clone())
        };
        let is_limited = |task| {
            schedule.options.stack_limits.iter().any(|(name, _)| schedule.answers_to(task, name))
        };
        if !schedule.options.stack_limits.is_empty() && schedule.figures.stacks.is_none() {
            return Err(Unchecked::NoStacks);
        } else if !schedule.options.stack_limits.is_empty() && schedule.setting.is_delayed {
            return Err(Unchecked::Delayed);
        } else if let Some(task) =
            first_where(&|task| schedule.record(task).basis() == Basis::Estimated)
        {
            let cause = caveats.iter().find(|caveat| caveat.kind() == Kind::KernelUnread);
            return Err(Unchecked::Estimated(task, cause.cloned()));
        } else if !self.failures().is_empty() {
            return Ok(());
        } else if let Some(task) = first_where(&|task| !self.selection.has_thread(task)) {
            return Err(Unchecked::TaskLeftOut(task));
        } else if let Some(task) =
            schedule.tasks().find(|&task| is_limited(task) && schedule.may_be_deeper(task))
        {
            return Err(Unchecked::UnseenFrame(schedule.names[task as usize].clone()));
        } else if let Some(task) = first_where(&|task| schedule.record(task).is_understated) {
            return Err(Unchecked::Understated(task));
        }
        // A few instructions more or less at a trap lose no response.
        let loses_responses = |caveat: &&Caveat| {
            caveat.effect() == Effect::CountsIncomplete
                && !matches!(caveat.kind(), Kind::TrapsOmitted | Kind::BlockEndsUnknown)
                || caveat.kind() == Kind::WindowEmpty
        };
        if let Some(caveat) = caveats.iter().find(loses_responses) {
            return Err(Unchecked::NotWhole(option, caveat.clone()));
        }
        first_where(&|task| schedule.record(task).lengths.count == 0)
            .map_or(Ok(()), |task| Err(Unchecked::NoResponse(task)))
    }

    /// One finding for each deadline or limit that was not kept, or that names no task.
    pub fn failures(&self) -> Vec<Finding> {
        self.missed_deadlines().into_iter().chain(self.exceeded_stacks()).collect()
    }

    /// It takes no notice of filters, as a stack that is too small is so for the whole run.
    fn exceeded_stacks(&self) -> Vec<Finding> {
        let (schedule, mut findings) = (self.schedule, Vec::new());
        for (wanted, most) in &schedule.options.stack_limits {
            let tasks = schedule.tasks().filter(|&task| schedule.answers_to(task, wanted));
            let depths =
                Vec::from_iter(tasks.filter_map(|task| Some((task, schedule.stack_bytes(task)?))));
            if depths.is_empty() {
                findings.push(Finding {
                    rule: Rule::StackLimit,
                    claim: format!(
                        "no task named {wanted} used a stack, so its limit cannot be checked"
                    ),
                    source: None,
                    action: "--view tasks lists the names of all tasks.".into(),
                });
            }
            findings.extend(depths.into_iter().filter(|(_, bytes)| bytes > most).map(
                |(task, bytes)| Finding {
                    rule: Rule::StackLimit,
                    claim: format!(
                        "{} took {} bytes of stack, and its limit is {}",
                        schedule.names[task as usize],
                        grouped(bytes),
                        grouped(*most)
                    ),
                    source: self.source_of_task(task),
                    action: "Give it a larger stack; --view tree shows its deepest calls.".into(),
                },
            ));
        }
        findings
    }

    fn missed_deadlines(&self) -> Vec<Finding> {
        let schedule = self.schedule;
        let missed = |task: u32| {
            let record = Some(schedule.record(task)).filter(|record| record.misses > 0)?;
            let worst = record.lengths.longest_ps.as_ref()?;
            let parts = record.worst_delays.map(|delays| {
                let words = ["running", "waiting to run", "preempted", "blocked"];
                let parts = delays.parts_of(worst).into_iter().zip(words).filter(|&(ps, _)| ps > 0);
                format!(
                    ": {}",
                    Vec::from_iter(
                        parts.map(|(ps, what)| format!("{} {what}", duration(ps / 1000)))
                    )
                    .join(", ")
                )
            });
            Some(Finding {
                rule: Rule::MissedDeadline,
                claim: format!(
                    "{} missed its deadline of {} in {} of {}; the worst took {}, from {}{}",
                    schedule.names[task as usize],
                    duration(record.terms.deadline_ps? / 1000),
                    grouped(record.misses),
                    counted(record.lengths.count, "response"),
                    duration(length(worst) / 1000),
                    duration(worst.start / 1000),
                    parts.unwrap_or_default()
                ),
                source: self.source_of_task(task),
                action: "export --to perfetto marks that response, and shows what ran during it."
                    .into(),
            })
        };
        let is_unknown =
            |task: &&String| !schedule.tasks().any(|context| schedule.answers_to(context, task));
        let unrun = schedule.options.deadlines.iter().filter_map(|(wanted, most_ns)| {
            let waits = schedule.unrun().filter(|(name, _)| name == wanted);
            let waited_ns = waits.map(|(_, time_ps)| length(&time_ps) / 1000).max().filter(|ns| ns > most_ns)?;
            Some(Finding {
                rule: Rule::MissedDeadline,
                claim: format!("{wanted} missed its deadline of {}: a task of that name was ready for {} and never ran", duration(*most_ns), duration(waited_ns)),
                source: None,
                action: UNRUN_ADVICE.into(),
            })
        });
        let unknown =
            self.schedule.options.deadlines.iter().map(|(task, _)| task).filter(is_unknown);
        let unknown = unknown.map(|task| Finding {
            rule: Rule::MissedDeadline,
            claim: format!("no task that ran is named {task}, so its deadline cannot be checked"),
            source: None,
            action: "--view tasks lists the names of all tasks.".into(),
        });
        schedule
            .tasks()
            .filter(|&task| self.selection.has_thread(task))
            .filter_map(missed)
            .chain(unrun)
            .chain(unknown)
            .collect()
    }
}
