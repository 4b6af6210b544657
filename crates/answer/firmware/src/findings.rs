//! Starved tasks, deadlocks, priority inversions, and long spans with interrupts masked.

use std::collections::BTreeMap;
use std::ops::Range;

use coreglass_model::order::Order;
use coreglass_model::units::{counted, duration, percent};

use super::blocks::NONE;
use super::lengths::length;
use super::names::function_name;
use super::schedule::is_named;
use crate::Firmware;
use coreglass_analysis::findings::{Finding, NOTABLE, Place, Rule};

/// The longest span with interrupts masked is pointed out from this many instructions.
const NOTABLY_MASKED: u64 = 1000;
/// `--view tasks` counts those of further tasks.
const MOST_INVERSIONS: usize = 3;
/// What a task loses must be this much of the whole run, as one that hardly runs may lose much.
const NOTABLY_STOLEN: f64 = 0.05;
pub const UNRUN_ADVICE: &str = "More urgent tasks leave no time; --view tasks shows which take it.";

impl Firmware<'_, '_> {
    pub(crate) fn source_of(&self, block: u32) -> Option<Place> {
        Some(Place::from(&self.selection.frame_at(self.schedule.blocks.get(block).place())))
    }

    /// That of its own function, which a kernel may call from one that all tasks start in.
    pub(crate) fn source_of_task(&self, task: u32) -> Option<Place> {
        let (schedule, identity) =
            (self.schedule, &self.schedule.outcome.identities[task as usize]);
        let delegate = function_name(self.selection.catalog, &schedule.blocks, identity.delegate);
        let is_delegated = is_named(&schedule.functions[task as usize], &delegate);
        self.source_of(if is_delegated { identity.delegate } else { identity.namesake })
    }

    fn deadlock(&self) -> Option<Finding> {
        let (schedule, jobs) = (self.schedule, &self.schedule.figures.responses.jobs);
        let &(last, .., since_ps) = jobs.deadlocked.iter().max_by_key(|stuck| stuck.3)?;
        let waits = jobs.deadlocked.iter().filter_map(|&(id, mutex, holder, _)| {
            let (waiter, holder) = (schedule.task_name(id)?, schedule.task_name(holder)?);
            Some(format!("{waiter} waits for {}, which {holder} holds", schedule.mutex_name(mutex)))
        });
        Some(Finding {
            rule: Rule::Deadlock,
            claim: format!(
                "There is a deadlock from {} to the end: {}",
                duration(since_ps / 1000),
                Vec::from_iter(waits).join("; ")
            ),
            source: self.source_of_task(jobs.context_of(last)?),
            action: "Have all tasks take those mutexes in one order.".into(),
        })
    }

    /// Such a task has no row, as only one that runs is a thread.
    fn unrun_task(&self) -> Option<Finding> {
        let is_notable = |(name, time_ps): &(&str, Range<u64>)| {
            !name.to_lowercase().contains("idle")
                && length(time_ps) as f64 > NOTABLY_STOLEN * self.schedule.whole_ps()
        };
        let all = Vec::from_iter(self.schedule.unrun().filter(is_notable));
        let (name, time_ps) = all.iter().max_by_key(|(_, time_ps)| length(time_ps))?;
        Some(Finding {
            rule: Rule::StarvedTask,
            claim: format!(
                "{} never ran, though ready; {name} waited longest, for {}",
                counted(all.len() as u64, "task"),
                duration(length(time_ps) / 1000)
            ),
            source: None,
            action: UNRUN_ADVICE.into(),
        })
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

    /// A task's worst, with its rank among the others'.
    fn inversion(&self, task: u32) -> Option<((bool, u64), Finding)> {
        let (schedule, record) = (self.schedule, self.schedule.record(task));
        let (time_ps, inversion) =
            record.worst_inversion.as_ref().filter(|_| self.selection.has_thread(task))?;
        let (holder, mutex) =
            (schedule.task_name(inversion.holder)?, schedule.mutex_name(inversion.mutex));
        let bystander = inversion.bystander.and_then(|id| schedule.task_name(id));
        let finding = Finding {
            rule: Rule::PriorityInversion,
            claim: format!(
                "{} had {}; in the worst it waited {}, from {}, for {mutex}, which {holder} held{}",
                schedule.names[task as usize],
                counted(record.inversions, "priority inversion"),
                duration(length(time_ps) / 1000),
                duration(time_ps.start / 1000),
                bystander.map(|name| format!(" while {name} ran")).unwrap_or_default()
            ),
            source: self.source_of_task(task),
            action: match bystander {
                Some(_) if inversion.is_chained => format!("Nothing bounds such a wait, as {holder} waited for another mutex, whose holder inherited no priority; do not nest them."),
                Some(_) => "Nothing bounds such a wait, so give the mutex priority inheritance; export --to perfetto marks each.".into(),
                None => format!("Have {holder} hold it for less time; export --to perfetto marks each."),
            },
        };
        Some(((bystander.is_some(), length(time_ps)), finding))
    }

    fn longest_mask(&self) -> Option<Finding> {
        let schedule = self.schedule;
        // Boot code runs masked as a matter of course.
        let is_boot = |context: u32| {
            schedule.outcome.identities[context as usize].is_first && schedule.tasks().count() > 1
        };
        let spans = schedule.figures.masks.spans.iter();
        let (ps, start_ps, [block, caller]) = spans
            .filter(|((context, _), _)| {
                self.selection.has_thread(*context)
                    && !is_boot(*context)
                    && !schedule.is_idle(*context)
            })
            .filter_map(|(&(_, block), masked)| {
                masked.longest_ps.as_ref().map(|span| (length(span), span.start, block))
            })
            .max()?;
        let name = |block| function_name(self.selection.catalog, &schedule.blocks, block);
        (ps / schedule.setting.instruction_ps >= NOTABLY_MASKED).then(|| Finding {
            rule: Rule::Masked,
            claim: format!(
                "{}{} kept interrupts masked for {}, from {}",
                name(block),
                if caller == NONE {
                    String::new()
                } else {
                    format!(", called by {},", name(caller))
                },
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
        let others = [self.unrun_task(), self.starved_task(), self.longest_mask()];
        let mut inverted =
            Vec::from_iter(self.schedule.tasks().filter_map(|task| self.inversion(task)));
        inverted.order_by_key(|(rank, _)| std::cmp::Reverse(*rank));
        let inversions = inverted.into_iter().take(MOST_INVERSIONS).map(|(_, finding)| finding);
        self.failures()
            .into_iter()
            .chain(self.deadlock())
            .chain(inversions)
            .chain(others.into_iter().flatten())
            .collect()
    }
}
