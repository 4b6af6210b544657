//! An emulated machine: its tasks and interrupts, and its flow as one thread for each of them.
//!
//! What a step means may show only later, so the steps are gone through until a pass learns nothing
//! that would have changed it. Every later replay then starts from what that pass started from.

mod blocks;
mod context;
mod data;
mod figures;
mod findings;
mod lore;
mod machine;
mod masks;
mod names;
mod notes;
mod player;
mod ties;
mod timeline;
pub(crate) mod views;
mod watcher;

use std::io;
use std::ops::Range;

use blocks::Blocks;
use coreglass_model::event::{Guest, GuestBlock, GuestKind, Module, ModuleKind, Thread, Variable};
use coreglass_model::recording::Events;
use coreglass_model::table::Exactness;
use data::Data;
use figures::Figures;
use lore::{Lore, Tick};
use machine::{Machine, Outcome, Setting};
pub use player::GuestFlow;
pub use views::InterruptKey;
use watcher::Watcher;

use crate::Profile;
use crate::catalog::{Address, Catalog};
use crate::memory::Extra;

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
    /// A handler by name, and the nanoseconds from one of its runs to the next.
    pub tick: Option<(String, u64)>,
    /// A timeline has one track for each CPU, and none for contexts.
    pub one_track: bool,
}

/// What a recording says of a guest, until all of it has been read.
#[derive(Default)]
pub(crate) struct Defined {
    pub guest: Option<Guest>,
    pub blocks: Vec<GuestBlock>,
    pub variables: Vec<Variable>,
}

/// A guest whose contexts have been found.
pub(crate) struct Schedule {
    guest: Guest,
    instruction_ps: u64,
    max_nesting: Option<u32>,
    blocks: Blocks,
    lore: Lore,
    outcome: Outcome,
    figures: Figures,
    names: Vec<String>,
}

impl Schedule {
    fn replay(
        &self,
        catalog: &Catalog,
        watcher: &mut impl Watcher,
        events: &mut dyn Events,
    ) -> io::Result<()> {
        let Self { guest, instruction_ps, max_nesting, .. } = self;
        let setting =
            Setting { catalog, guest, instruction_ps: *instruction_ps, max_nesting: *max_nesting };
        Machine::pass(setting, &mut self.blocks.clone(), &mut self.lore.clone(), watcher, events)
            .map(drop)
    }

    /// Whether its time owes nothing to the host's clock.
    pub fn repeats(&self) -> bool {
        !self.outcome.sleeps_are_told || self.is_told()
    }

    /// How well its times are known.
    pub fn exactness(&self) -> Exactness {
        if self.repeats() { Exactness::Exact } else { Exactness::Measured }
    }

    /// Where it ends, if nothing says whether that is where the firmware was meant to.
    pub fn unexplained_end(&self) -> Option<Address> {
        self.outcome
            .last_block
            .filter(|_| self.guest.is_imported)
            .map(|block| self.blocks.get(block).place())
    }

    pub fn is_told(&self) -> bool {
        self.guest.kind() == GuestKind::Told
    }

    fn is_handler(&self, context: u32) -> bool {
        self.outcome.identities.get(context as usize).is_some_and(|it| it.is_handler)
    }

    fn tasks(&self) -> impl Iterator<Item = u32> {
        (1..self.names.len() as u32).filter(|&context| !self.is_handler(context))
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

impl Profile {
    /// Whether the recording is of a guest.
    pub fn is_guest(&self) -> bool {
        self.schedule.is_some() || self.defined.guest.is_some()
    }

    /// Finds a guest's tasks and interrupts. Call it after [`Self::close`], with the same events.
    pub fn follow_guest(&mut self, events: &mut dyn Events) -> io::Result<()> {
        let Defined { guest: Some(guest), blocks, variables } = std::mem::take(&mut self.defined)
        else {
            return Ok(());
        };
        let mut schedule =
            self.plan(guest, Blocks::new(&self.catalog, blocks), &variables, events)?;
        self.end_ns = schedule.outcome.end_ps / 1000;
        let contexts = (1..schedule.names.len() as u32).map(|id| (id, schedule.thread_name(id)));
        let cpus = schedule.outcome.cpus.iter().filter(|_| self.filter.guest.one_track);
        for (id, name) in contexts.chain(cpus.map(|cpu| (CPU_THREADS + cpu, format!("CPU {cpu}"))))
        {
            self.catalog.define(Thread { id, pid: PID, tid: PID + id, name }.into());
        }
        let (path, kind) = ("[idle]".into(), ModuleKind::Jit.into());
        self.catalog.define(Module { id: IDLE_MODULE, path, kind, ..Module::default() }.into());
        if schedule.guest.has_accesses {
            schedule.figures.data.give_to(self, &schedule.blocks, &variables);
        }
        schedule.caveats(&self.filter.guest).into_iter().for_each(|caveat| self.note(caveat));
        self.schedule = Some(schedule);
        Ok(())
    }

    fn plan(
        &self,
        guest: Guest,
        mut blocks: Blocks,
        variables: &[Variable],
        events: &mut dyn Events,
    ) -> io::Result<Schedule> {
        let options = &self.filter.guest;
        let told_ps = Some(guest.instruction_ps).filter(|&ps| ps > 0);
        let instruction_ps = options.instruction_ps.or(told_ps).unwrap_or(USUAL_INSTRUCTION_PS);
        let max_nesting = options.max_nesting.or(guest.max_nesting);
        let setting =
            Setting { catalog: &self.catalog, guest: &guest, instruction_ps, max_nesting };
        let (mut lore, mut deadlines_ps, mut stacks) = (Lore::default(), Vec::new(), Vec::new());
        guest.vectors.iter().filter(|&&it| it != 0).for_each(|&it| lore.handlers.learn(it));
        for passes in 1.. {
            let data =
                Data::new(variables, stacks.iter().cloned(), self.memory.extra == Extra::Pages);
            let mut figures =
                Figures::new(in_ps(&self.filter.window_ns), instruction_ps, &deadlines_ps, data);
            let before = lore.clone();
            let outcome = Machine::pass(setting, &mut blocks, &mut lore, &mut figures, events)?;
            figures.finish(outcome.identities.len());
            let names = names::of(&self.catalog, &blocks, &outcome.identities, guest.kind());
            if let Some((wanted, ns)) = &options.tick
                && let Some((handler, _)) = outcome
                    .identities
                    .iter()
                    .zip(&names)
                    .find(|(it, name)| it.is_handler && *name == wanted)
            {
                let tick = Some(Tick {
                    entry: blocks.get(handler.entry).start,
                    period_ps: ns.saturating_mul(1000),
                });
                lore.is_revised |= std::mem::replace(&mut lore.tick, tick) != tick;
            }
            let deadline = |name: &String| {
                let given = options.deadlines.iter().rfind(|(task, _)| is_named(name, task));
                given.map(|(_, ns)| ns.saturating_mul(1000))
            };
            let found_deadlines = Vec::from_iter(
                names.iter().map(deadline).filter(|_| !options.deadlines.is_empty()),
            );
            let stack = |(context, _): (u32, _)| {
                Some((context, figures.data.stacks.get(&context)?.deepest.clone()))
            };
            let tasks = (0..)
                .zip(&outcome.identities)
                .filter(|(_, it)| !it.is_handler && guest.has_accesses);
            let found_stacks = Vec::from_iter(tasks.filter_map(stack));
            let is_stale =
                lore.take_staleness() || found_deadlines != deadlines_ps || found_stacks != stacks;
            if !is_stale || passes == MAX_PASSES {
                return Ok(Schedule {
                    guest,
                    instruction_ps,
                    max_nesting,
                    blocks,
                    lore: before,
                    outcome,
                    figures,
                    names,
                });
            }
            (deadlines_ps, stacks) = (found_deadlines, found_stacks);
        }
        unreachable!("the last pass returns")
    }
}
