//! Adds up how tasks and handlers used the CPUs.

use std::ops::Range;

use coreglass_isa::system::Role;
use coreglass_model::flow::{Gap, Runs};
use coreglass_model::steps::TaskChange;
use foldhash::HashMap;

use super::blocks::Blocks;
use super::context::NOBODY;
use super::data::Data;
use super::lengths::{Lengths, length, overlap};
use super::levels::Levels;
use super::masks::Masks;
use super::responses::Responses;
use super::stacks::Stacks;
use super::watcher::{Access, Episode, Handled, Now, Pointer, Sequence, Watcher};
use coreglass_analysis::histogram::Histogram;

/// One context's use of the CPUs.
#[derive(Clone, Default)]
pub struct Usage {
    pub time_ps: u64,
    pub runs: u64,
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
    pub window_ps: Range<u64>,
    /// By context; that of nobody is the sleep.
    pub usages: Vec<Usage>,
    pub activations: HashMap<(u32, bool, u32), Activations>,
    /// The lengths of the times for which a context or a sleep has had a CPU.
    pub turns_ps: Histogram,
    pub masks: Masks,
    pub data: Data,
    /// They are measured only if the recording has accesses.
    pub stacks: Option<Stacks>,
    /// By context, block and whether it ran while idle.
    pub runs: HashMap<(u32, u32, bool), Runs>,
    pub gaps: HashMap<(u32, Gap), u64>,
    /// By task and handler, the time for which the handler kept the task from its job.
    pub stolen_ps: HashMap<(u32, u32), u64>,
    pub responses: Responses,
    /// By the kernel's id of each object.
    pub levels: HashMap<u32, Levels>,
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
        responses: Responses,
        data: Data,
    ) -> Self {
        let masks = Masks::new(window_ps.clone(), instruction_ps);
        Self { window_ps, responses, masks, data, ..Self::default() }
    }

    fn usage(&mut self, context: u32) -> &mut Usage {
        self.usages.resize_with(self.usages.len().max(context as usize + 1), Usage::default);
        &mut self.usages[context as usize]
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
            self.runs.entry((now.context, before, now.is_idle)).or_default().taken += 1;
        }
        self.masks.run(blocks, now, before, block);
        if facts.ending == Role::Sleep {
            self.responses
                .end_estimate(now.context, self.masks.time_after(now, facts.block.instructions));
        }
    }

    /// Ends what is still going on.
    pub fn finish(&mut self, contexts: usize, end_ps: u64) {
        self.usage(contexts as u32 - 1);
        self.masks.finish();
        self.responses.finish(contexts, end_ps);
        self.levels.values_mut().for_each(|levels| levels.set(&self.window_ps, end_ps, 0));
        self.window_ps.end = self.window_ps.end.min(end_ps);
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
            self.runs.entry((now.context, block, now.is_idle)).or_default().times +=
                std::mem::take(&mut self.times[block as usize]);
        }
        self.masks.pause(now);
    }

    fn occupied(&mut self, cpu: u32, context: u32, time_ps: Range<u64>) {
        let within = length(&overlap(&time_ps, &self.window_ps));
        if within > 0 {
            self.turns_ps.add(within);
        }
        let task = self.tasks.get(&cpu).copied().unwrap_or(NOBODY);
        if context != task && context != NOBODY && self.responses.is_open(task) {
            let stolen_ps = self.stolen_ps.entry((task, context)).or_default();
            *stolen_ps = stolen_ps.saturating_add(within);
        }
        self.responses.leave(context, time_ps.end);
        let usage = self.usage(context);
        usage.time_ps = usage.time_ps.saturating_add(within);
        usage.runs += u64::from(context == NOBODY && within > 0);
    }

    fn scheduled(&mut self, now: Now, before: u32, episode: Option<Episode>) {
        self.tasks.insert(now.cpu, now.context);
        if before != now.context {
            self.usage(now.context).runs += u64::from(self.window_ps.contains(&now.time_ps));
            self.masks.switch(now, before, episode.is_none());
        }
        self.responses.scheduled(now, before, episode);
        self.stacks.iter_mut().for_each(|stacks| stacks.resume(now.cpu, now.context));
    }

    fn bound(&mut self, now: Now, task: u32) {
        self.responses.bound(now, task);
    }

    fn task_changed(&mut self, now: Now, task: u32, change: TaskChange, cause_ps: u64) {
        self.responses.task_changed(now, task, change, cause_ps);
    }

    fn level(&mut self, now: Now, object: u32, level: u64) {
        self.levels.entry(object).or_default().set(&self.window_ps, now.time_ps, level);
        self.responses.jobs.hand_over(object, level as u32, now.time_ps);
    }

    fn released(&mut self, now: Now, start: u64, cause_ps: u64) {
        self.responses.released(now, start, cause_ps);
    }

    fn yielded(&mut self, now: Now, place: u64) {
        self.responses.yielded(now, place);
    }

    fn lost_time(&mut self) {
        self.responses.lost_time();
    }

    fn switched_out(&mut self, now: Now) {
        self.masks.close(now.context, now.instructions);
    }

    fn restarted(&mut self, _: &Blocks, now: Now) {
        self.masks.end(now);
    }

    fn idled(&mut self, now: Now) {
        if self.tasks.get(&now.cpu) == Some(&now.context) {
            self.responses.idled(now);
        }
    }

    fn handled(
        &mut self,
        now: Now,
        Handled { entered_ps, idle_ps, is_requested, callee }: Handled,
    ) {
        self.masks.end(now);
        let usage = self.usage(now.context);
        let own_ps = usage.time_ps - std::mem::replace(&mut usage.earlier_ps, usage.time_ps);
        if self.window_ps.contains(&entered_ps) {
            let activations =
                self.activations.entry((now.context, is_requested, callee)).or_default();
            activations.own_ps += own_ps;
            activations.lengths.add(entered_ps..now.time_ps.saturating_sub(idle_ps));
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
        } else if is_by_pointer && !access.stores && !facts.is_arm() {
            // Arm's handlers pop from a stack of their own after they have set the task's pointer.
            stacks.restore(now.cpu, access.address);
        } else if pointer.is_own {
            stacks.access_otherwise(now.context, access.address);
        }
        if let Some(is_as_entered) = pointer.is_as_entered.filter(|_| access.stores) {
            stacks.store_in_handler(now.cpu, access.address, is_by_pointer && is_as_entered);
        }
        if self.window_ps.contains(&now.time_ps) {
            self.data.count(now.context, access, is_on_stack);
        }
    }

    fn stack(&mut self, now: Now, address: u64) {
        self.stacks.iter_mut().for_each(|stacks| stacks.tell(now.context, address));
    }
}
