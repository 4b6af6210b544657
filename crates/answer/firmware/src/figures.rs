//! Adds up how tasks and handlers used the CPUs.

use std::ops::Range;

use coreglass_isa::system::Role;
use coreglass_model::flow::{Gap, Runs};
use coreglass_model::steps::TaskChange;
use foldhash::HashMap;

use super::blocks::Blocks;
use super::context::NOBODY;
use super::data::Data;
use super::jobs::{Job, Spell};
use super::lengths::{Lengths, length};
use super::masks::Masks;
use super::stacks::Stacks;
use super::watcher::{Access, Episode, Handled, Now, Pointer, Sequence, Watcher};
use coreglass_analysis::histogram::Histogram;

/// One context's figures. A task's *job* lasts from what wakes it until it blocks.
#[derive(Clone, Default)]
pub struct Usage {
    pub time_ps: u64,
    pub runs: u64,
    pub responses: Lengths,
    pub deadline_ps: Option<u64>,
    pub misses: u64,
    /// Its longest job was not over when the trace ended.
    pub is_unfinished: bool,
    /// Its kernel's id for it. Only with one are the three times that follow known.
    pub task: Option<u32>,
    pub waiting_ps: u64,
    pub preempted_ps: u64,
    pub on_mutex_ps: u64,
    released_ps: Option<u64>,
    blocked_ps: u64,
    left_ps: u64,
    is_first: bool,
    /// For a handler, its time before the present activation.
    earlier_ps: u64,
}

/// The activations of one handler's context that were requested or not, and called one function.
#[derive(Default)]
pub struct Activations {
    pub own_ps: u64,
    pub lengths: Lengths,
}

#[derive(Default)]
pub struct Figures {
    window_ps: Range<u64>,
    /// By context; that of nobody is the sleep.
    pub usages: Vec<Usage>,
    pub activations: HashMap<(u32, bool, u32), Activations>,
    /// The lengths of the times for which a context or a sleep has had a CPU.
    pub turns_ps: Histogram,
    pub masks: Masks,
    pub data: Data,
    /// They are measured only if the recording has accesses.
    pub stacks: Option<Stacks>,
    /// By context and block.
    pub runs: HashMap<(u32, u32), Runs>,
    pub gaps: HashMap<(u32, Gap), u64>,
    /// By task and handler, the time for which the handler kept the task from its job.
    pub stolen_ps: HashMap<(u32, u32), u64>,
    /// By the kernel's id of each task.
    jobs: HashMap<u32, Job>,
    has_scheduler_started: bool,
    /// By CPU, the task that it ran last.
    tasks: HashMap<u32, u32>,
    /// By block, since the last pause.
    times: Vec<u64>,
    touched: Vec<u32>,
    /// The same by sequence, each with its blocks.
    sequences: Vec<(u64, Box<[u32]>)>,
    touched_sequences: Vec<u32>,
}

impl Figures {
    pub fn new(
        window_ps: Range<u64>,
        instruction_ps: u64,
        deadlines_ps: &[Option<u64>],
        data: Data,
    ) -> Self {
        let usage = |&deadline_ps: &Option<u64>| Usage { deadline_ps, ..Usage::default() };
        let masks = Masks::new(window_ps.clone(), instruction_ps);
        Self {
            window_ps,
            usages: deadlines_ps.iter().map(usage).collect(),
            masks,
            data,
            ..Self::default()
        }
    }

    fn usage(&mut self, context: u32) -> &mut Usage {
        self.usages.resize_with(self.usages.len().max(context as usize + 1), Usage::default);
        &mut self.usages[context as usize]
    }

    /// Gives when the job began.
    fn end_job(&mut self, task: u32, end_ps: u64) -> Option<u64> {
        let window_ps = self.window_ps.clone();
        let usage = self.usage(task);
        let start_ps = usage.released_ps.take()?;
        usage.blocked_ps = end_ps;
        if window_ps.contains(&start_ps) {
            usage.responses.add(start_ps..end_ps);
            usage.misses +=
                u64::from(usage.deadline_ps.is_some_and(|most| length(&(start_ps..end_ps)) > most));
        }
        Some(start_ps)
    }

    /// The same for a task that is taken to block, unless its kernel says when it does.
    fn end_estimated_job(&mut self, task: u32, end_ps: u64) -> Option<u64> {
        self.usage(task).task.is_none().then(|| self.end_job(task, end_ps))?
    }

    fn add_spell(&mut self, context: u32, spell: Spell) {
        let Range { start, end } = self.window_ps;
        let usage = self.usage(context);
        let (sum_ps, time_ps) = match spell {
            Spell::Waiting(time_ps) => (&mut usage.waiting_ps, time_ps),
            Spell::Preempted(time_ps) => (&mut usage.preempted_ps, time_ps),
            Spell::OnMutex(time_ps) => (&mut usage.on_mutex_ps, time_ps),
            Spell::Job(time_ps) => {
                usage.released_ps = Some(time_ps.start);
                self.end_job(context, time_ps.end);
                return;
            }
        };
        *sum_ps = sum_ps.saturating_add(length(&(time_ps.start.max(start)..time_ps.end.min(end))));
    }

    #[inline(always)]
    fn count(&mut self, blocks: &Blocks, block: u32, more: u64) {
        if self.times.len() <= block as usize {
            self.times.resize(blocks.briefs.len(), 0);
        }
        let times = &mut self.times[block as usize];
        if *times == 0 {
            self.touched.push(block);
        }
        *times += more;
    }

    #[inline(never)]
    fn note(&mut self, blocks: &Blocks, now: Now, before: u32, block: u32) {
        let (last, facts) = (blocks.get(before), blocks.get(block));
        if last.loops_to_start && last.targets[0] == facts.start {
            self.runs.entry((now.context, before)).or_default().taken += 1;
        }
        self.masks.run(now, last.ending, block, facts);
        if facts.ending == Role::Sleep {
            self.end_estimated_job(
                now.context,
                self.masks.time_after(now, facts.block.instructions),
            );
        }
    }

    /// Ends what is still going on. A job that has not ended has taken at least until it last ran.
    pub fn finish(&mut self, contexts: usize) {
        self.usage(contexts as u32 - 1);
        self.masks.finish();
        let last_ps = self.usages.iter().map(|usage| usage.left_ps).max().unwrap_or(0);
        for task in 1..contexts as u32 {
            let mut end_ps = self.usage(task).left_ps;
            // The kernel knows that it is still not done.
            if let Some(job) = self.usage(task).task.and_then(|id| self.jobs.get(&id)) {
                (self.usage(task).released_ps, end_ps) = (job.open_since(), last_ps);
            }
            let start_ps = self.end_job(task, end_ps);
            let usage = self.usage(task);
            usage.is_unfinished = start_ps.is_some()
                && usage.responses.longest_ps == start_ps.map(|start| start..end_ps);
        }
    }
}

impl Watcher for Figures {
    #[inline(always)]
    fn run(&mut self, blocks: &Blocks, now: Now, before: u32, block: u32) {
        self.count(blocks, block, 1);
        if let Some(stacks) = &mut self.stacks {
            stacks.run(now.context, blocks.get(block));
        }
        if blocks.is_notable_step(before, block) {
            self.note(blocks, now, before, block);
        }
    }

    fn run_sequence(&mut self, blocks: &Blocks, now: Now, sequence: &Sequence, number: u32) {
        self.sequences.resize_with(self.sequences.len().max(number as usize + 1), Default::default);
        let (times, own) = &mut self.sequences[number as usize];
        if *times == 0 {
            self.touched_sequences.push(number);
        }
        if own.is_empty() {
            *own = sequence.blocks[..].into();
        }
        *times += 1;
        if let Some(stacks) = &mut self.stacks {
            sequence.blocks.iter().for_each(|&block| stacks.run(now.context, blocks.get(block)));
        }
        for &(offset, [before, block]) in &sequence.notable {
            let (instructions, time_ps) =
                (now.instructions + u64::from(offset), self.masks.time_after(now, offset));
            self.note(blocks, Now { instructions, time_ps, ..now }, before, block);
        }
    }

    fn gap(&mut self, now: Now, gap: Gap) {
        *self.gaps.entry((now.context, gap)).or_default() += 1;
    }

    fn pause(&mut self, blocks: &Blocks, now: Now) {
        while let Some(number) = self.touched_sequences.pop() {
            let (times, own) = std::mem::take(&mut self.sequences[number as usize]);
            own.iter().for_each(|&block| self.count(blocks, block, times));
            self.sequences[number as usize].1 = own;
        }
        for block in self.touched.drain(..) {
            self.runs.entry((now.context, block)).or_default().times +=
                std::mem::take(&mut self.times[block as usize]);
        }
        self.masks.pause(now);
    }

    fn occupied(&mut self, cpu: u32, context: u32, time_ps: Range<u64>) {
        let within =
            length(&(time_ps.start.max(self.window_ps.start)..time_ps.end.min(self.window_ps.end)));
        if within > 0 {
            self.turns_ps.add(within);
        }
        let task = self.tasks.get(&cpu).copied().unwrap_or(NOBODY);
        if context != task && context != NOBODY && self.usage(task).released_ps.is_some() {
            let stolen_ps = self.stolen_ps.entry((task, context)).or_default();
            *stolen_ps = stolen_ps.saturating_add(within);
        }
        let usage = self.usage(context);
        (usage.time_ps, usage.left_ps) = (usage.time_ps.saturating_add(within), time_ps.end);
        usage.runs += u64::from(context == NOBODY && within > 0);
    }

    fn scheduled(&mut self, now: Now, before: u32, episode: Option<Episode>) {
        let mut cause_ps = episode.map_or(now.time_ps, |episode| episode.start_ps);
        self.tasks.insert(now.cpu, now.context);
        if before != now.context {
            let is_counted = self.window_ps.contains(&now.time_ps);
            let usage = self.usage(now.context);
            usage.runs += u64::from(is_counted);
            usage.is_first |= before == NOBODY;
            self.masks.switch(now, before);
            // A task that gets the CPU as another blocks has waited since that one was woken.
            if episode.is_none_or(|episode| episode.is_requested) {
                let woken_ps = self.end_estimated_job(before, cause_ps);
                cause_ps = woken_ps.filter(|_| !self.usage(before).is_first).unwrap_or(cause_ps);
            }
        }
        let usage = self.usage(now.context);
        let (Some(task), left_ps) = (usage.task, usage.left_ps) else {
            usage.released_ps.get_or_insert(cause_ps.max(usage.blocked_ps));
            return;
        };
        let job = self.jobs.entry(task).or_default();
        let (released_ps, spell) = (job.open_since(), job.resume(left_ps, now.time_ps));
        self.usage(now.context).released_ps = released_ps;
        spell.into_iter().for_each(|spell| self.add_spell(now.context, spell));
    }

    fn bound(&mut self, now: Now, task: u32) {
        if !std::mem::replace(&mut self.has_scheduler_started, true) {
            self.jobs.values_mut().for_each(|job| job.hold_until(now.time_ps));
        }
        self.usage(now.context).task = Some(task);
        self.jobs.entry(task).or_default().context = Some(now.context);
    }

    fn task_changed(&mut self, now: Now, task: u32, change: TaskChange, cause_ps: u64) {
        let job = self.jobs.entry(task).or_default();
        if let (Some(spell), Some(context)) =
            (job.change(change, cause_ps, now.time_ps), job.context)
        {
            self.add_spell(context, spell);
        }
    }

    fn handled(&mut self, now: Now, Handled { entered_ps, is_requested, callee }: Handled) {
        self.masks.end(now);
        let usage = self.usage(now.context);
        let own_ps = usage.time_ps - std::mem::replace(&mut usage.earlier_ps, usage.time_ps);
        if self.window_ps.contains(&entered_ps) {
            let activations =
                self.activations.entry((now.context, is_requested, callee)).or_default();
            activations.own_ps += own_ps;
            activations.lengths.add(entered_ps..now.time_ps);
        }
    }

    fn interrupted(&mut self, now: Now, is_cortex_m: bool) {
        self.stacks
            .iter_mut()
            .for_each(|stacks| stacks.interrupt(now.cpu, now.context, is_cortex_m));
    }

    fn access(&mut self, blocks: &Blocks, now: Now, access: Access, pointer: Pointer) {
        let (facts, Some(stacks)) = (blocks.get(access.block), &mut self.stacks) else { return };
        let instruction = facts.instructions.get(access.instruction as usize);
        let is_by_pointer = instruction.is_some_and(|&(_, is_by_pointer)| is_by_pointer);
        let is_on_stack = pointer.is_own && is_by_pointer;
        if is_on_stack {
            stacks.access(now.context, facts, access);
        }
        if let Some(is_as_entered) = pointer.is_as_entered.filter(|_| access.stores) {
            stacks.store_in_handler(now.cpu, access.address, is_by_pointer && is_as_entered);
        }
        if self.window_ps.contains(&now.time_ps) {
            self.data.count(now.context, access, is_on_stack);
        }
    }

    fn stack(&mut self, now: Now, address: u64) {
        self.stacks.iter_mut().for_each(|stacks| stacks.reach(now.context, address..address));
    }
}
