//! Works out which context ran each block of a guest, from addresses alone.
//!
//! A block that does not follow from the one before starts a handler. When a handler returns, or a
//! function that has loaded the stack pointer does, the next block is that of whichever context
//! waits for that address, or else of a new task. The return addresses kept here serve only that
//! routing: calls are the business of the call-stack machine, which gets each context as a thread.

mod clock;
mod idle;
mod kernel;
mod resume;
mod runs;
mod stacks;
mod ticks;
mod told;
mod transfer;

use std::io;

use clock::Beats;
use coreglass_isa::system::Role;
use coreglass_model::event::{Event, Guest, GuestKind};
use coreglass_model::flow::Gap;
use coreglass_model::order::Order;
use coreglass_model::phrases::Phrases;
use coreglass_model::recording::Events;
use coreglass_model::steps::{Decoder, Step, Unpacker};
use foldhash::HashMap;
use kernel::KernelState;
use runs::Run;
use stacks::{Slots, Switch};

use super::blocks::{Blocks, NONE};
use super::context::{CallState, Context, Identity, NOBODY};
use super::inferences::Inferences;
use super::marks::Marks;
use super::ties::Ties;
use super::watcher::{Access, Episode, Now, Pointer, Watcher};
use coreglass_analysis::catalog::Catalog;

/// More than these are mistakes, or a flood of processes.
pub const MAX_CONTEXTS: usize = 1 << 14;
/// A context that has waited while so many others began to is taken to have ended.
const MAX_WAITING: usize = 1024;

#[derive(Clone, Default)]
struct Cpu {
    context: u32,
    /// The task that ran last.
    task: u32,
    instructions: u64,
    /// Its time is that of its instructions, and this.
    slept_ps: u64,
    since_ps: u64,
    /// Where it starts after a reset.
    reset: Option<u64>,
    episode: Option<Episode>,
    /// See [`Inferences`].
    path: u64,
    /// The last address that a handler has restored a register from.
    restored_from: Option<u64>,
    /// Its count of instructions when it last went to sleep, until a handler starts.
    asleep_at: Option<u64>,
    tick_ps: Option<u64>,
    /// The accesses of the block at hand, and of the last that loaded the stack pointer.
    switch: Switch,
    last_switch: Option<Switch>,
    is_idle: bool,
    /// The context of its scheduler, if the kernel has one.
    scheduler: u32,
}

/// Why a pass ended before the steps did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    Nesting,
    Contexts,
}

/// What a pass has found that its watcher was not told.
#[derive(Default)]
pub struct Outcome {
    pub identities: Vec<Identity>,
    pub cpus: Vec<u32>,
    pub end_ps: u64,
    /// The block that ran last.
    pub last_block: Option<u32>,
    pub limit: Option<Limit>,
    /// Resumes that could have been another context's.
    pub doubts: u64,
    /// Returns with no call to return from.
    pub bare_returns: u64,
    /// Traps whose own instructions are not in the trace.
    pub omissions: u64,
    /// Instructions that ran before the first of an ELF file.
    pub before_start: u64,
    /// Those that it has woken from.
    pub sleeps: u64,
    /// A CPU has been idle without sleeping.
    pub idles_awake: bool,
    /// Switches to a task that the kernel had not chosen, or did not have ready.
    pub contradictions: u64,
    /// The emulator has said how long they were.
    pub sleeps_are_told: bool,
}

/// What every pass over one recording has in common.
pub struct Setting {
    pub guest: Guest,
    pub instruction_ps: u64,
    pub max_nesting: Option<u32>,
    /// What the steps say of the guest's kernel is used.
    pub trusts_kernel: bool,
    /// The recording began after the guest did.
    pub is_delayed: bool,
    pub marks: Marks,
}

pub struct Machine<'a, W> {
    catalog: &'a Catalog,
    setting: &'a Setting,
    blocks: &'a mut Blocks,
    inferred: &'a mut Inferences,
    watcher: &'a mut W,
    contexts: Vec<Context>,
    /// Those that wait to be resumed, the oldest first.
    waiting: Vec<u32>,
    /// Handlers' contexts that are not in use, by where they start.
    spare: HashMap<u64, Vec<u32>>,
    /// Tasks that were told of, by their function.
    told: HashMap<u32, u32>,
    cpu: Cpu,
    number: u32,
    others: std::collections::BTreeMap<u32, Cpu>,
    ties: Ties,
    choices_made: usize,
    beats: Beats,
    ticks: ticks::Ticks,
    kernel: KernelState,
    slots: Slots,
    outcome: Outcome,
}

impl<'a, W: Watcher> Machine<'a, W> {
    /// Goes through all steps. With the same inferences it always goes the same way.
    pub fn pass(
        catalog: &'a Catalog,
        setting: &'a Setting,
        blocks: &'a mut Blocks,
        inferred: &'a mut Inferences,
        watcher: &'a mut W,
        events: &mut dyn Events,
    ) -> io::Result<Outcome> {
        blocks.mark(|start| setting.marks.has(start) || inferred.schedulers.is_learnt(start));
        let (waiting, spare, told, cpu, others, ties, beats, outcome) = Default::default();
        let mut machine = Self {
            catalog,
            setting,
            blocks,
            inferred,
            watcher,
            contexts: vec![Context::default()],
            waiting,
            spare,
            told,
            cpu,
            number: 0,
            others,
            ties,
            choices_made: 0,
            beats,
            ticks: Default::default(),
            kernel: KernelState::default(),
            slots: Slots::default(),
            outcome,
        };
        let (mut unpacker, mut phrases) = (Unpacker::new()?, Phrases::default());
        events.read(&mut |event| {
            if let Event::Steps(steps) = event
                && machine.outcome.limit.is_none()
            {
                let (steps, after_loss) = unpacker.unpack(&steps);
                if after_loss {
                    machine.lose_all();
                }
                machine.take(steps, &mut phrases);
            }
        })?;
        Ok(machine.finish())
    }

    fn take(&mut self, mut steps: Decoder, phrases: &mut Phrases<Run>) {
        while steps.left() > 0 {
            let singles = match phrases.find(self.state().last.into(), steps.rest(), self) {
                Ok(number) if self.take_run(&phrases[number], number) => {
                    steps.skip_runs(phrases[number].sequence.blocks.len());
                    continue;
                }
                Ok(number) => phrases[number].sequence.blocks.len(),
                Err(pause) => pause as usize,
            };
            for step in steps.by_ref().take(singles) {
                match step {
                    Step::Run(id) => self.run(self.blocks.index(id)),
                    other => self.take_rare(other),
                }
                if self.outcome.limit.is_some() {
                    return;
                }
            }
        }
    }

    #[inline(never)]
    fn take_rare(&mut self, step: Step) {
        match step {
            Step::Run(id) => self.run(self.blocks.index(id)),
            Step::Cut(id, ran) => {
                let cut = self.blocks.cut(self.catalog, self.blocks.index(id), ran);
                self.run(cut);
            }
            Step::Cpu(number) => self.turn_to(number),
            Step::Access { instruction, stores, address } => {
                let block = self.state().last;
                self.access(Access { block, instruction, stores, address });
            }
            Step::Stack(address) if self.owns_stack() => self.watcher.stack(self.now(), address),
            Step::Stack(_) => {}
            Step::Slept(ns) => self.sleep_as_told(ns),
            Step::Gap => self.lose(Gap::NoCode),
            Step::End => self.restart(),
            Step::Task(id) => self.told_task(self.blocks.index(id)),
            Step::Interrupt(id) => self.told_interrupt(self.blocks.index(id)),
            Step::Resume => self.told_resume(),
            Step::Kernel(change, task) => self.kernel_says(change, task),
            Step::Level(object, level) if self.setting.trusts_kernel => {
                self.watcher.level(self.now(), object, level)
            }
            Step::Ticks(count) => self.kernel_counts(count),
            Step::Level(..) | Step::Stored { .. } => {}
        }
    }

    #[inline(always)]
    fn run(&mut self, block: u32) {
        let next = self.blocks.briefs[block as usize];
        let last = self.state().last;
        let [one, other] = self.blocks.briefs[last as usize].runs_into;
        let follows = next.start == one || next.start == other;
        if next.is_marked {
            if !self.go_to_marked(block, follows) {
                return;
            }
        } else if !follows {
            if !self.transfer(block) {
                return;
            }
            self.settle_idleness();
        }
        let before = std::mem::replace(&mut self.state().last, block);
        let now = self.now();
        self.watcher.run(self.blocks, now, before, block);
        self.cpu.instructions += u64::from(next.instructions);
    }

    #[inline]
    fn state(&mut self) -> &mut CallState {
        &mut self.contexts[self.cpu.context as usize].state
    }

    #[inline]
    fn identity(&mut self) -> &mut Identity {
        &mut self.contexts[self.cpu.context as usize].identity
    }

    fn kind(&self) -> GuestKind {
        self.setting.guest.kind()
    }

    /// From where it loads the stack pointer until it calls or returns, a function is on no stack.
    fn owns_stack(&mut self) -> bool {
        let last = self.state().last;
        !self.state().is_switching() && self.blocks.get(last).loads_stack.is_none()
    }

    fn access(&mut self, access: Access) {
        let facts = self.blocks.get(access.block);
        let restores = facts.ending == Role::Resume
            || facts.is_arm() && facts.loads_stack.is_some_and(|index| access.instruction < index);
        if restores && !access.stores {
            self.cpu.restored_from = Some(access.address);
        }
        if facts.loads_stack.is_some() {
            self.cpu.switch.add(access);
        }
        if self.setting.guest.has_accesses {
            let is_new = facts.loads_stack.is_some_and(|index| access.instruction >= index);
            let is_as_entered = self.cpu.path & transfer::LOADED_STACK == 0 && !is_new;
            let is_as_entered = self.identity().is_handler.then_some(is_as_entered);
            let pointer =
                Pointer { is_own: !is_new && !self.state().is_switching(), is_as_entered };
            self.watcher.access(self.blocks, self.now(), access, pointer);
        }
    }

    fn turn_to(&mut self, number: u32) {
        if number != self.number {
            self.watcher.pause(self.blocks, self.now());
            let cpu = self.others.remove(&number).unwrap_or_default();
            self.others.insert(self.number, std::mem::replace(&mut self.cpu, cpu));
            self.number = number;
        }
    }

    /// Gives the CPU to a context.
    fn run_as(&mut self, context: u32) {
        self.vacate();
        self.cpu.context = context;
        self.cpu.is_idle = self.is_idle();
        if context != NOBODY && !self.identity().is_handler {
            let before = std::mem::replace(&mut self.cpu.task, context);
            self.catch_up_with(before, context);
            if before != context && before != NOBODY && !self.identity().is_scheduler {
                self.bind_to_task(before);
            }
            self.watcher.scheduled(self.now(), before, self.cpu.episode.take());
        }
    }

    /// Accounts for the time until now.
    fn vacate(&mut self) {
        let now = self.now();
        self.watcher.pause(self.blocks, now);
        let since_ps = std::mem::replace(&mut self.cpu.since_ps, now.time_ps);
        if now.context != NOBODY && since_ps < now.time_ps {
            self.outcome.idles_awake |= now.is_idle;
            let occupant = if now.is_idle { NOBODY } else { now.context };
            self.watcher.occupied(now.cpu, occupant, since_ps..now.time_ps);
        }
    }

    fn new_context(&mut self, entry: u32, is_handler: bool) -> u32 {
        if self.contexts.len() == MAX_CONTEXTS {
            self.outcome.limit = Some(Limit::Contexts);
            return NOBODY;
        }
        let identity = Identity {
            is_handler,
            cpu: self.number,
            entry,
            namesake: entry,
            ..Identity::default()
        };
        self.contexts.push(Context { identity, state: CallState::default() });
        self.contexts.len() as u32 - 1
    }

    /// Makes the present context one that may be resumed.
    fn suspend(&mut self) {
        if self.waiting.len() == MAX_WAITING {
            self.waiting.remove(0);
        }
        self.waiting.extend(Some(self.cpu.context).filter(|&context| context != NOBODY));
    }

    fn wake(&mut self, context: u32) {
        if let Some(index) = self.waiting.iter().rposition(|&waiter| waiter == context) {
            self.waiting.remove(index);
        }
        self.run_as(context);
    }

    /// The CPU starts afresh, with a new task.
    fn restart(&mut self) {
        self.run_as(NOBODY);
        (self.cpu.episode, self.cpu.task) = (None, NOBODY);
    }

    fn lose(&mut self, gap: Gap) {
        if self.state().last != NONE {
            self.watcher.gap(self.now(), gap);
            self.state().unwind_to(0);
            self.state().last = NONE;
        }
    }

    /// Anything may have run, so no context that waited can be taken up again.
    fn lose_all(&mut self) {
        self.for_each_cpu(|machine| {
            machine.lose(Gap::Missing);
            machine.restart();
        });
        self.waiting.clear();
    }

    fn for_each_cpu(&mut self, mut visit: impl FnMut(&mut Self)) {
        for number in Vec::from_iter(self.others.keys().copied().chain([self.number])) {
            self.turn_to(number);
            visit(self);
        }
    }

    fn finish(mut self) -> Outcome {
        self.outcome.last_block = Some(self.state().last).filter(|&block| block != NONE);
        self.for_each_cpu(|machine| {
            machine.doze_to_the_end();
            machine.vacate();
            machine.outcome.end_ps = machine.outcome.end_ps.max(machine.now().time_ps);
            machine.outcome.cpus.extend((machine.cpu.instructions > 0).then_some(machine.number));
        });
        self.outcome.cpus.order();
        self.learn_tick();
        self.outcome.doubts += self.ties.finish(&mut self.contexts);
        self.outcome.identities =
            self.contexts.into_iter().map(|context| context.identity).collect();
        self.outcome
    }

    #[inline]
    fn now(&self) -> Now {
        let Cpu { context, instructions, slept_ps, is_idle, .. } = self.cpu;
        let time_ps =
            instructions.saturating_mul(self.setting.instruction_ps).saturating_add(slept_ps);
        Now { cpu: self.number, context, time_ps, instructions, is_idle }
    }
}
