//! Adds up each task's responses, on the best basis that there is for it.

use std::ops::Range;

use coreglass_model::steps::TaskChange;
use foldhash::HashMap;

use super::context::NOBODY;
use super::declared::Declared;
use super::jobs::{Delays, Inversion, Jobs, Spell};
use super::lengths::{Lengths, length, overlap};
use super::watcher::{Episode, Now};

/// What says when a task's jobs begin.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Basis {
    Declared,
    Kernel,
    /// The interrupt or the task that is taken to have woken it.
    Estimated,
}

/// What a pass must know of a task beforehand.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Terms {
    pub deadline_ps: Option<u64>,
    /// Where the functions start that release it.
    pub releases: Vec<u64>,
    /// See [`Declared::rests`].
    pub rests: Vec<u64>,
}

/// One task's figures.
#[derive(Clone, Default)]
pub struct Record {
    pub terms: Terms,
    pub lengths: Lengths,
    pub misses: u64,
    /// Its longest job was not over when the trace ended.
    pub is_unfinished: bool,
    /// A job has spanned a sleep of unknown length, and so took longer than it seems.
    pub is_understated: bool,
    /// Its kernel's id for it. Only with one are its delays and inversions known.
    pub task: Option<u32>,
    pub delays: Delays,
    /// Those of its longest job.
    pub worst_delays: Option<Delays>,
    pub inversions: u64,
    /// The longest of those that nothing bounds, or else of all.
    pub worst_inversion: Option<(Range<u64>, Inversion)>,
    pub declared: Declared,
    /// For an estimate: when its job began, when the last one ended, and when it last had a CPU.
    released_ps: Option<u64>,
    blocked_ps: u64,
    left_ps: u64,
    /// While it is idle, when whatever last gave it the CPU began.
    woken_ps: Option<u64>,
    is_first: bool,
}

/// One task's waits for a mutex while another held it.
#[derive(Default)]
pub struct Waits {
    pub count: u64,
    pub total_ps: u64,
    pub lengths: Lengths,
}

#[derive(Default)]
pub struct Responses {
    window_ps: Range<u64>,
    /// By context.
    pub records: Vec<Record>,
    /// By mutex, the waiter's context and the kernel's id of the holder.
    pub waits: HashMap<(u32, u32, u32), Waits>,
    pub jobs: Jobs,
    has_deadlines: bool,
}

impl Record {
    pub fn basis(&self) -> Basis {
        match (&self.terms.releases[..], self.task) {
            ([_, ..], _) => Basis::Declared,
            (_, Some(_)) => Basis::Kernel,
            _ => Basis::Estimated,
        }
    }
}

impl Responses {
    pub fn new(window_ps: Range<u64>, terms: &[Terms], jobs: Jobs) -> Self {
        let records =
            terms.iter().map(|terms| Record { terms: terms.clone(), ..Record::default() });
        let has_deadlines = terms.iter().any(|terms| terms.deadline_ps.is_some());
        Self { window_ps, records: records.collect(), jobs, has_deadlines, ..Self::default() }
    }

    fn record(&mut self, context: u32) -> &mut Record {
        self.records.resize_with(self.records.len().max(context as usize + 1), Record::default);
        &mut self.records[context as usize]
    }

    /// Whether a task is in the midst of a job.
    pub fn is_open(&mut self, context: u32) -> bool {
        let record = self.record(context);
        match (record.basis(), record.task) {
            (Basis::Declared, _) => record.declared.is_open(),
            (_, Some(task)) => self.jobs.is_open(task),
            _ => record.released_ps.is_some(),
        }
    }

    fn add_job(
        &mut self,
        context: u32,
        time_ps: Range<u64>,
        delays: Option<Delays>,
        is_unfinished: bool,
    ) {
        if self.window_ps.contains(&time_ps.start) {
            let record = self.record(context);
            record.misses +=
                u64::from(record.terms.deadline_ps.is_some_and(|most| length(&time_ps) > most));
            record.lengths.add(time_ps.clone());
            if record.lengths.longest_ps == Some(time_ps) {
                (record.worst_delays, record.is_unfinished) = (delays, is_unfinished);
            }
        }
    }

    /// Adds what [`Self::jobs`] has found.
    fn take_spells(&mut self) {
        while let Some((context, time_ps, spell)) = self.jobs.spells.pop() {
            let (within_ps, begins_within) =
                (overlap(&time_ps, &self.window_ps), self.window_ps.contains(&time_ps.start));
            let record = self.record(context);
            record.delays.add(spell, length(&within_ps));
            match spell {
                Spell::Job { delays, is_unfinished } if record.basis() == Basis::Kernel => {
                    self.add_job(context, time_ps, Some(delays), is_unfinished);
                }
                Spell::Inversion(inversion) if begins_within => {
                    let rank = |(time_ps, inversion): &(_, Inversion)| {
                        (inversion.bystander.is_some(), length(time_ps))
                    };
                    record.inversions += 1;
                    record.worst_inversion = [(time_ps, inversion)]
                        .into_iter()
                        .chain(record.worst_inversion.take())
                        .max_by_key(rank);
                }
                Spell::Blocked { mutex, holder, is_first } if !within_ps.is_empty() => {
                    let waits = self.waits.entry((mutex, context, holder)).or_default();
                    waits.count += u64::from(is_first && begins_within);
                    waits.total_ps = waits.total_ps.saturating_add(length(&within_ps));
                    waits.lengths.add(within_ps);
                }
                _ => {}
            }
        }
    }

    /// A task is taken to block. Gives when its job is taken to have begun.
    pub fn end_estimate(&mut self, context: u32, end_ps: u64) -> Option<u64> {
        let record = self.record(context);
        let start_ps = record.released_ps.take()?;
        record.blocked_ps = end_ps;
        if record.basis() == Basis::Estimated {
            self.add_job(context, start_ps..end_ps, None, false);
        }
        Some(start_ps)
    }

    pub fn lost_time(&mut self) {
        for context in 0..if self.has_deadlines { self.records.len() as u32 } else { 0 } {
            let is_open = self.is_open(context);
            self.record(context).is_understated |= is_open;
        }
    }

    pub fn leave(&mut self, context: u32, now_ps: u64) {
        self.record(context).left_ps = now_ps;
        self.jobs.leave(context, now_ps);
    }

    pub fn scheduled(&mut self, now: Now, before: u32, episode: Option<Episode>) {
        let mut cause_ps = episode.map_or(now.time_ps, |episode| episode.start_ps);
        self.record(now.context).is_first |= before == NOBODY;
        // A task that gets the CPU as another blocks has waited since that one was woken.
        if before != now.context && episode.is_none_or(|episode| episode.is_requested) {
            let woken_ps =
                self.end_estimate(before, cause_ps).or(self.record(before).woken_ps.take());
            cause_ps = woken_ps.filter(|_| !self.record(before).is_first).unwrap_or(cause_ps);
        }
        self.record(now.context).woken_ps = Some(cause_ps);
        if !now.is_idle {
            self.go_on(now);
        }
        self.jobs.resume(now.context, now.time_ps);
        self.take_spells();
    }

    /// A task has work to do.
    fn go_on(&mut self, now: Now) {
        let record = self.record(now.context);
        let cause_ps = record.woken_ps.take().unwrap_or(now.time_ps);
        record.released_ps.get_or_insert(cause_ps.max(record.blocked_ps));
        if record.task.is_none() {
            record.declared.resume();
        }
    }

    /// A task has begun or ceased to be idle.
    pub fn idled(&mut self, now: Now) {
        if now.is_idle { _ = self.end_estimate(now.context, now.time_ps) } else { self.go_on(now) }
    }

    pub fn bound(&mut self, now: Now, task: u32) {
        self.record(now.context).task = Some(task);
        self.jobs.bind(now.context, task, now.time_ps);
    }

    pub fn task_changed(&mut self, now: Now, task: u32, change: TaskChange, cause_ps: u64) {
        self.jobs.change(task, change, cause_ps, now.time_ps);
        self.take_spells();
        let Some(context) = self.jobs.context_of(task) else { return };
        let declared = &mut self.record(context).declared;
        match change {
            TaskChange::Runs | TaskChange::Priority(_) => {}
            TaskChange::Ready => declared.resume(),
            TaskChange::Waits => declared.wait(now.time_ps, 0, true),
            TaskChange::WaitsForMutex(_) => declared.take_back(),
        }
    }

    pub fn released(&mut self, now: Now, start: u64, cause_ps: u64) {
        for context in 0..self.records.len() as u32 {
            let record = self.record(context);
            let over = record
                .terms
                .releases
                .contains(&start)
                .then(|| record.declared.release(cause_ps, context == now.context));
            over.into_iter()
                .flatten()
                .for_each(|time_ps| self.add_job(context, time_ps, None, false));
        }
    }

    pub fn yielded(&mut self, now: Now, place: u64) {
        if let Record { task: None, terms, declared, .. } = self.record(now.context) {
            declared.wait(now.time_ps, place, terms.rests.contains(&place));
        }
    }

    /// Ends what is still going on. An estimated job has taken at least until its task last ran.
    pub fn finish(&mut self, contexts: usize, end_ps: u64) {
        self.jobs.finish(end_ps);
        self.take_spells();
        for context in 0..contexts as u32 {
            let record = self.record(context);
            let is_unfinished = record.basis() == Basis::Estimated || record.declared.is_open();
            let open = match record.basis() {
                Basis::Declared => record.declared.finish(end_ps),
                Basis::Kernel => continue,
                Basis::Estimated => {
                    Vec::from_iter(record.released_ps.map(|start_ps| start_ps..record.left_ps))
                }
            };
            open.into_iter()
                .for_each(|time_ps| self.add_job(context, time_ps, None, is_unfinished));
        }
    }
}
