//! An emulated machine: its tasks and interrupts, and its flow as one thread for each of them.
//!
//! What a step means may show only later, so the steps are gone through until a pass learns nothing
//! that would have changed it. Every later replay then starts from what that pass started from.
//!
//! Internal to coreglass; this interface may change in any release.
#![forbid(unsafe_code)]

mod blocks;
mod context;
mod data;
mod figures;
mod findings;
mod inferences;
mod jobs;
mod lengths;
mod machine;
mod masks;
mod names;
mod notes;
mod player;
mod stacks;
mod tables;
mod ties;
mod timeline;
mod watcher;

use std::io;
use std::ops::Range;

use blocks::Blocks;
use coreglass_model::caveat::Caveat;
use coreglass_model::event::{
    Engine, Event, Guest, GuestBlock, GuestKind, KernelTask, Module, ModuleKind, Thread, Tracing,
    Variable,
};
use coreglass_model::recording::Events;
use coreglass_model::table::Exactness;
use coreglass_model::units::counted;
use data::Data;
use figures::Figures;
pub use findings::Unchecked;
use foldhash::HashMap;
use inferences::{Inferences, Tick};
use machine::{Machine, Outcome, Setting};
pub use player::GuestFlow;
pub use tables::{EXPORTED_INTERRUPTS, EXPORTED_TASKS, InterruptKey};
use watcher::Watcher;

use coreglass_analysis::catalog::Catalog;
use coreglass_analysis::{Emulation, Extra, Profile, Selection};

/// Renode's default, of 100 MIPS.
const USUAL_INSTRUCTION_PS: u64 = 10_000;
/// Two or three nearly always do.
const MAX_PASSES: usize = 8;
const PID: u32 = 1;
/// The ids of the threads that stand for CPUs start here.
const CPU_THREADS: u32 = 1 << 20;
/// Its one function stands for sleep.
const IDLE_MODULE: u32 = u32::MAX;

/// What the user says about a guest.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GuestOptions {
    /// The time of an instruction, in place of the emulator's.
    pub instruction_ps: Option<u64>,
    /// The profile ends once more handlers than this are nested.
    pub max_nesting: Option<u32>,
    /// Tasks by name, each with the nanoseconds that a response may take.
    pub deadlines: Vec<(String, u64)>,
    /// Tasks by name, each with the bytes that its stack may take.
    pub stack_limits: Vec<(String, u64)>,
    /// A handler by name, and the nanoseconds from one of its runs to the next.
    pub tick: Option<(String, u64)>,
    /// A timeline has one track for each CPU, and none for contexts.
    pub one_track: bool,
}

impl GuestOptions {
    /// The first option that has been given, as it is typed.
    pub fn any_given(&self) -> Option<&'static str> {
        let options = [
            (!self.deadlines.is_empty(), "--deadline"),
            (!self.stack_limits.is_empty(), "--stack-limit"),
            (self.instruction_ps.is_some(), "--mips"),
            (self.tick.is_some(), "--tick"),
            (self.max_nesting.is_some(), "--max-nesting"),
            (self.one_track, "--tracks one"),
        ];
        options.into_iter().find_map(|(is_given, name)| is_given.then_some(name))
    }
}

/// Turns a guest's blocks and steps into threads and flow, as other decoders do with packets.
#[derive(Default)]
pub struct Decoder {
    guest: Option<Guest>,
    blocks: Vec<GuestBlock>,
    variables: Vec<Variable>,
    tasks: HashMap<u32, KernelTask>,
}

/// The tasks and interrupts that a selection lets through.
#[derive(Clone, Copy)]
pub struct Firmware<'s, 'a> {
    selection: &'s Selection<'a>,
    schedule: &'s Schedule,
}

/// A guest whose contexts have been found.
pub struct Schedule {
    options: GuestOptions,
    guest: Guest,
    instruction_ps: u64,
    max_nesting: Option<u32>,
    blocks: Blocks,
    inferred: Inferences,
    outcome: Outcome,
    figures: Figures,
    names: Vec<String>,
    /// By context, the names that they would have with no kernel.
    functions: Vec<String>,
    /// By the kernel's id, unless the kernel is not trusted.
    kernel_tasks: Option<HashMap<u32, KernelTask>>,
}

impl Schedule {
    /// `selection` must be of the profile that it was decoded into.
    pub fn select<'s, 'a>(&'s self, selection: &'s Selection<'a>) -> Firmware<'s, 'a> {
        Firmware { selection, schedule: self }
    }

    fn replay(
        &self,
        catalog: &Catalog,
        watcher: &mut impl Watcher,
        events: &mut dyn Events,
    ) -> io::Result<()> {
        let Self { guest, instruction_ps, max_nesting, .. } = self;
        let setting = Setting {
            catalog,
            guest,
            instruction_ps: *instruction_ps,
            max_nesting: *max_nesting,
            trusts_kernel: self.kernel_tasks.is_some(),
        };
        Machine::pass(
            setting,
            &mut self.blocks.clone(),
            &mut self.inferred.clone(),
            watcher,
            events,
        )
        .map(drop)
    }

    /// How well its times are known. They are exact if they owe nothing to the host's clock.
    fn exactness(&self) -> Exactness {
        let repeats = !self.outcome.sleeps_are_told || self.is_told();
        if repeats { Exactness::Exact } else { Exactness::Measured }
    }

    fn emulation(&self) -> Emulation {
        let last_block = self.outcome.last_block.filter(|_| self.guest.is_imported);
        Emulation {
            end_ns: self.outcome.end_ps / 1000,
            method: self.method(),
            census: self.census(),
            clock: self.exactness(),
            is_told: self.is_told(),
            idle_threads: self.tasks().filter(|&task| self.is_idle(task)).collect(),
            unexplained_end: last_block.map(|block| self.blocks.get(block).place()),
        }
    }

    fn is_told(&self) -> bool {
        self.guest.kind() == GuestKind::Told
    }

    fn is_handler(&self, context: u32) -> bool {
        self.outcome.identities.get(context as usize).is_some_and(|identity| identity.is_handler)
    }

    fn tasks(&self) -> impl Iterator<Item = u32> {
        (1..self.names.len() as u32).filter(|&context| !self.is_handler(context))
    }

    /// Whether a context is a task that runs only when there is nothing to do.
    fn is_idle(&self, context: u32) -> bool {
        let is_own = |function: &String| is_named(&self.functions[context as usize], function);
        !self.is_handler(context) && self.guest.idle_functions.iter().any(is_own)
    }

    /// Whether a context has this name, or would have with no kernel.
    fn answers_to(&self, context: u32, wanted: &str) -> bool {
        [&self.names, &self.functions]
            .iter()
            .any(|names| is_named(&names[context as usize], wanted))
    }

    fn thread_name(&self, context: u32) -> String {
        let name = self.names.get(context as usize).map_or("", String::as_str);
        if self.is_handler(context) { format!("interrupt: {name}") } else { name.into() }
    }
}

/// `worker` names `worker #2` too.
fn is_named(name: &str, wanted: &str) -> bool {
    name.strip_prefix(wanted).is_some_and(|rest| rest.is_empty() || rest.starts_with(" #"))
}

fn in_ps(time_ns: &Range<u64>) -> Range<u64> {
    time_ns.start.saturating_mul(1000)..time_ns.end.saturating_mul(1000)
}

impl Decoder {
    /// Keeps the event if it is a guest's, and gives what the profile is to have in its place.
    pub fn take(&mut self, event: Event) -> Option<Event> {
        match event {
            Event::Guest(guest) => {
                self.guest = Some(guest);
                let engine = Engine::Emulator.into();
                return Some(Tracing { engine, timed: true, ..Tracing::default() }.into());
            }
            Event::GuestBlock(block) => self.blocks.push(block),
            Event::Variable(variable) => self.variables.push(variable),
            Event::KernelTask(task) => _ = self.tasks.insert(task.id, task),
            other => return Some(other),
        }
        None
    }

    /// Finds the tasks and interrupts of any guest, and adds them to the profile of the same events.
    pub fn decode(
        self,
        options: GuestOptions,
        profile: &mut Profile,
        events: &mut dyn Events,
    ) -> io::Result<Option<Schedule>> {
        let Self { guest: Some(guest), blocks, variables, tasks } = self else { return Ok(None) };
        let blocks = Blocks::new(&profile.catalog, blocks);
        let mut plan = |tasks| {
            Self::plan(
                profile,
                options.clone(),
                (guest.clone(), tasks),
                blocks.clone(),
                &variables,
                events,
            )
        };
        let mut schedule = plan(Some(tasks).filter(|_| !guest.kernel.is_empty()))?;
        if let count @ 1.. = schedule.outcome.contradictions {
            schedule = plan(None)?;
            let cause =
                format!("they contradict {} that the code made", counted(count, "task change"));
            profile.note(Caveat::KernelUnread { kernel: guest.kernel, cause });
        }
        let contexts = (1..schedule.names.len() as u32).map(|id| (id, schedule.thread_name(id)));
        let cpus = schedule.outcome.cpus.iter().filter(|_| schedule.options.one_track);
        for (id, name) in contexts.chain(cpus.map(|cpu| (CPU_THREADS + cpu, format!("CPU {cpu}"))))
        {
            profile.catalog.define(Thread { id, pid: PID, tid: PID + id, name }.into());
        }
        let (path, kind) = ("[idle]".into(), ModuleKind::Jit.into());
        profile.add(Module { id: IDLE_MODULE, path, kind, ..Module::default() }.into());
        if schedule.guest.has_accesses {
            schedule.figures.data.give_to(profile, &schedule.blocks, &variables);
        }
        schedule.caveats(&schedule.options).into_iter().for_each(|caveat| profile.note(caveat));
        profile.set_emulation(schedule.emulation());
        Ok(Some(schedule))
    }

    fn plan(
        profile: &Profile,
        options: GuestOptions,
        (guest, kernel_tasks): (Guest, Option<HashMap<u32, KernelTask>>),
        mut blocks: Blocks,
        variables: &[Variable],
        events: &mut dyn Events,
    ) -> io::Result<Schedule> {
        let told_ps = Some(guest.instruction_ps).filter(|&ps| ps > 0);
        let instruction_ps = options.instruction_ps.or(told_ps).unwrap_or(USUAL_INSTRUCTION_PS);
        let max_nesting = options.max_nesting.or(guest.max_nesting);
        let setting = Setting {
            catalog: &profile.catalog,
            guest: &guest,
            instruction_ps,
            max_nesting,
            trusts_kernel: kernel_tasks.is_some(),
        };
        let (mut inferred, mut deadlines_ps, mut stacks) =
            (Inferences::default(), Vec::new(), Vec::new());
        guest
            .vectors
            .iter()
            .filter(|&&value| value != 0)
            .for_each(|&vector| inferred.handlers.learn(vector));
        // Figures are wasted on a pass that will be made again. But only they find where stacks are.
        let mut only_learns = !guest.has_accesses;
        for passes in 1.. {
            let data = Data::new(
                variables,
                stacks.iter().cloned(),
                profile.detail.accesses == Extra::Pages,
            );
            let mut figures =
                Figures::new(in_ps(&profile.filter.window_ns), instruction_ps, &deadlines_ps, data);
            figures.stacks = guest.has_accesses.then(Default::default);
            let before = inferred.clone();
            let outcome = match only_learns {
                true => Machine::pass(setting, &mut blocks, &mut inferred, &mut (), events)?,
                false => Machine::pass(setting, &mut blocks, &mut inferred, &mut figures, events)?,
            };
            figures.finish(outcome.identities.len());
            let named = |tasks| {
                names::of(&profile.catalog, &blocks, &outcome.identities, guest.kind(), tasks)
            };
            let none = HashMap::default();
            let (names, functions) = (named(kernel_tasks.as_ref().unwrap_or(&none)), named(&none));
            if let Some((wanted, ns)) = &options.tick
                && let Some((handler, _)) = outcome
                    .identities
                    .iter()
                    .zip(&names)
                    .find(|(identity, name)| identity.is_handler && *name == wanted)
            {
                let tick = Some(Tick {
                    entry: blocks.get(handler.entry).start,
                    period_ps: ns.saturating_mul(1000),
                });
                inferred.is_revised |= std::mem::replace(&mut inferred.tick, tick) != tick;
            }
            let deadline = |(name, function): (&String, &String)| {
                let mut given = options.deadlines.iter();
                let given =
                    given.rfind(|(task, _)| is_named(name, task) || is_named(function, task));
                given.map(|(_, ns)| ns.saturating_mul(1000))
            };
            let found_deadlines = Vec::from_iter(
                names
                    .iter()
                    .zip(&functions)
                    .map(deadline)
                    .filter(|_| !options.deadlines.is_empty()),
            );
            let stack = |(context, _): (u32, _)| {
                Some((context, figures.stacks.as_ref()?.all.get(&context)?.own.deepest.clone()))
            };
            let tasks = (0..)
                .zip(&outcome.identities)
                .filter(|(_, identity)| !identity.is_handler && guest.has_accesses);
            let found_stacks = Vec::from_iter(tasks.filter_map(stack));
            let has_learnt = inferred.take_staleness();
            if only_learns {
                only_learns = has_learnt && passes + 1 < MAX_PASSES;
                inferred = if has_learnt { inferred } else { before };
            } else if passes == MAX_PASSES
                || !has_learnt && found_deadlines == deadlines_ps && found_stacks == stacks
            {
                let inferred = before;
                return Ok(Schedule {
                    options,
                    guest,
                    instruction_ps,
                    max_nesting,
                    blocks,
                    inferred,
                    outcome,
                    figures,
                    names,
                    functions,
                    kernel_tasks,
                });
            }
            (deadlines_ps, stacks) = (found_deadlines, found_stacks);
        }
        unreachable!("the last pass returns")
    }
}
