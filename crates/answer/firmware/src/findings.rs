//! Missed deadlines, starved tasks, and long spans with interrupts masked.

use std::collections::BTreeMap;

use coreglass_model::caveat::{Caveat, Effect, Kind};
use coreglass_model::units::{counted, duration, grouped, percent};

use super::lengths::length;
use super::names::function_name;
use crate::Firmware;
use coreglass_analysis::findings::{Finding, NOTABLE, Place, Rule};

/// The longest span with interrupts masked is pointed out from this many instructions.
const NOTABLY_MASKED: u64 = 1000;
/// What a task loses must be this much of the whole run, as one that hardly runs may lose much.
const NOTABLY_STOLEN: f64 = 0.05;

/// Why a deadline or a limit is not known to be met.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)] // The messages say what each is.
pub enum Unchecked {
    #[error("{0} needs a whole recording, as the rest may hold a miss")]
    NotWhole(&'static str, #[source] Caveat),
    #[error("--stack-limit needs a recording with stacks; use coreglass guest --stack")]
    NoStacks,
    #[error("--deadline cannot be checked for {0}, which --thread leaves out")]
    TaskLeftOut(String),
}

impl Firmware<'_, '_> {
    fn source_of(&self, block: u32) -> Option<Place> {
        Some(Place::from(&self.selection.frame_at(self.schedule.blocks.get(block).place())))
    }

    /// A deadline is met only if all of its task's responses were seen. `caveats` are the report's.
    pub fn check_gates(&self, caveats: &[Caveat]) -> Result<(), Unchecked> {
        let schedule = self.schedule;
        let deadlines = &self.schedule.options.deadlines;
        let has_limits = !schedule.options.stack_limits.is_empty();
        if has_limits && schedule.figures.stacks.is_none() {
            return Err(Unchecked::NoStacks);
        } else if deadlines.is_empty() && !has_limits || !self.failures().is_empty() {
            return Ok(());
        }
        let option = if deadlines.is_empty() { "--stack-limit" } else { "--deadline" };
        let has_deadline =
            |task: &u32| schedule.figures.usages[*task as usize].deadline_ps.is_some();
        if let Some(task) =
            schedule.tasks().filter(has_deadline).find(|&task| !self.selection.has_thread(task))
        {
            return Err(Unchecked::TaskLeftOut(schedule.names[task as usize].clone()));
        }
        // A few instructions more or less at a trap lose no response.
        let loses_responses = |caveat: &&Caveat| {
            caveat.effect() == Effect::CountsIncomplete
                && !matches!(caveat.kind(), Kind::TrapsOmitted | Kind::BlockEndsUnknown)
                || caveat.kind() == Kind::WindowEmpty
        };
        caveats
            .iter()
            .find(loses_responses)
            .map_or(Ok(()), |caveat| Err(Unchecked::NotWhole(option, caveat.clone())))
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
                    source: self.source_of(schedule.outcome.identities[task as usize].namesake),
                    action: "Give it a larger stack; --view tree shows its deepest calls.".into(),
                },
            ));
        }
        findings
    }

    fn missed_deadlines(&self) -> Vec<Finding> {
        let schedule = self.schedule;
        let missed = |task: u32| {
            let usage =
                schedule.figures.usages.get(task as usize).filter(|usage| usage.misses > 0)?;
            let worst = usage.responses.longest_ps.as_ref()?;
            Some(Finding {
                rule: Rule::MissedDeadline,
                claim: format!(
                    "{} missed its deadline of {} in {} of {}; the worst took {}, from {}",
                    schedule.names[task as usize],
                    duration(usage.deadline_ps? / 1000),
                    grouped(usage.misses),
                    counted(usage.responses.count, "response"),
                    duration(length(worst) / 1000),
                    duration(worst.start / 1000)
                ),
                source: self.source_of(schedule.outcome.identities[task as usize].namesake),
                action: "export --to perfetto marks that response, and shows what ran during it."
                    .into(),
            })
        };
        let is_unknown =
            |task: &&String| !schedule.tasks().any(|context| schedule.answers_to(context, task));
        let unknown =
            self.schedule.options.deadlines.iter().map(|(task, _)| task).filter(is_unknown);
        let unknown = unknown.map(|task| Finding {
            rule: Rule::MissedDeadline,
            claim: format!("no task is named {task}, so its deadline cannot be checked"),
            source: None,
            action: "--view tasks lists the names of all tasks.".into(),
        });
        schedule
            .tasks()
            .filter(|&task| self.selection.has_thread(task))
            .filter_map(missed)
            .chain(unknown)
            .collect()
    }

    fn starved_task(&self) -> Option<Finding> {
        let schedule = self.schedule;
        // A handler has a context for each level at which it nests.
        let mut stolen: BTreeMap<(u32, &str), (f64, u32)> = BTreeMap::new();
        for (&(task, handler), &ps) in &schedule.figures.stolen_ps {
            let entry = schedule.outcome.identities.get(handler as usize)?.entry;
            let sum =
                stolen.entry((task, &schedule.names[handler as usize])).or_insert((0.0, entry));
            *sum = (sum.0 + ps as f64, sum.1.min(entry));
        }
        // A kernel that is not known marks its idle task only by what it calls its function.
        let is_idle = |task: u32| {
            let start = schedule.blocks.get(schedule.outcome.identities[task as usize].namesake);
            let symbol = self.selection.catalog.function(start.place());
            schedule.is_idle(task)
                || symbol.is_some_and(|symbol| symbol.name.to_lowercase().contains("idle"))
        };
        let starves = |&(&(task, _), &(ps, _)): &(&(u32, &str), &(f64, u32))| {
            let own_ps = schedule.figures.usages[task as usize].time_ps as f64;
            self.selection.has_thread(task)
                && !is_idle(task)
                && ps > NOTABLE * (ps + own_ps)
                && ps >= NOTABLY_STOLEN * schedule.whole_ps()
        };
        let (&(task, handler), &(ps, entry)) =
            stolen.iter().filter(starves).max_by(|a, b| a.1.0.total_cmp(&b.1.0))?;
        let own_ps = schedule.figures.usages[task as usize].time_ps;
        Some(Finding {
            rule: Rule::StarvedTask,
            claim: format!(
                "The interrupt {handler} starves {}: it takes {} of the time in which that would run, {} against {}",
                schedule.names[task as usize],
                percent(ps / (ps + own_ps as f64)),
                duration(ps as u64 / 1000),
                duration(own_ps / 1000)
            ),
            source: self.source_of(entry),
            action: format!(
                "Move its work to a task, or let it fire less often; --view functions --thread 'interrupt: {handler}' shows that work."
            ),
        })
    }

    fn longest_mask(&self) -> Option<Finding> {
        let schedule = self.schedule;
        // Boot code runs masked as a matter of course.
        let is_boot = |context: u32| {
            schedule.outcome.identities[context as usize].is_first && schedule.tasks().count() > 1
        };
        let spans = schedule.figures.masks.spans.iter();
        let (ps, start_ps, block) = spans
            .filter(|((context, _), _)| self.selection.has_thread(*context) && !is_boot(*context))
            .filter_map(|(&(_, block), masked)| {
                masked.longest_ps.as_ref().map(|span| (length(span), span.start, block))
            })
            .max()?;
        (ps / schedule.instruction_ps >= NOTABLY_MASKED).then(|| Finding {
            rule: Rule::Masked,
            claim: format!(
                "{} kept interrupts masked for {}, from {}",
                function_name(self.selection.catalog, &schedule.blocks, block),
                duration(ps / 1000),
                duration(start_ps / 1000)
            ),
            source: self.source_of(block),
            action: "Shorten that critical section; --view interrupts --by masked lists them all."
                .into(),
        })
    }

    /// All that stands out.
    pub fn findings(&self) -> Vec<Finding> {
        let others = [self.starved_task(), self.longest_mask()];
        self.failures().into_iter().chain(others.into_iter().flatten()).collect()
    }
}
