//! Goes over a guest's steps until its contexts and their figures are settled.
//!
//! What a step means may show only later, so the steps are gone through until a pass learns nothing
//! that would have changed it. Every later replay then starts from what that pass started from.

use std::io;
use std::ops::Range;

use coreglass_analysis::{Extra, Profile};
use coreglass_model::caveat::Caveat;
use coreglass_model::event::{
    Engine, Event, Guest, GuestBlock, Module, ModuleKind, Thread, Tracing, Variable,
};
use coreglass_model::recording::Events;
use coreglass_model::units::counted;

use crate::blocks::Blocks;
use crate::data::Data;
use crate::figures::Figures;
use crate::inferences::{Inferences, Tick};
use crate::lengths::in_ps;
use crate::machine::{Machine, Setting};
use crate::marks::Marks;
use crate::responses::{Responses, Terms};
use crate::schedule::{Catalogued, Schedule, is_named};
use crate::{CPU_THREADS, GuestOptions, IDLE_MODULE, PID, names};

/// Renode's default, of 100 MIPS.
const USUAL_INSTRUCTION_PS: u64 = 10_000;
/// Two or three nearly always do.
const MAX_PASSES: usize = 8;

/// Turns a guest's blocks and steps into threads and flow, as other decoders do with packets.
#[derive(Default)]
pub struct Decoder {
    guest: Option<Guest>,
    blocks: Vec<GuestBlock>,
    variables: Vec<Variable>,
    kernel: Catalogued,
}

/// What the figures of a pass rest on, and an earlier pass must find.
#[derive(Default, PartialEq)]
struct Premises {
    /// By context.
    terms: Vec<Terms>,
    /// Each task's.
    stacks: Vec<(u32, Range<u64>)>,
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
            Event::KernelTask(task) => _ = self.kernel.tasks.insert(task.id, task),
            Event::KernelObject(object) => _ = self.kernel.objects.insert(object.id, object),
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
        let Self { guest: Some(guest), blocks, variables, kernel } = self else { return Ok(None) };
        let blocks = Blocks::new(&profile.catalog, blocks);
        let told_ps = Some(guest.instruction_ps).filter(|&ps| ps > 0);
        let setting = Setting {
            instruction_ps: options.instruction_ps.or(told_ps).unwrap_or(USUAL_INSTRUCTION_PS),
            max_nesting: options.max_nesting.or(guest.max_nesting),
            is_delayed: profile.session.delay_ns > 0,
            trusts_kernel: !guest.kernel.is_empty(),
            marks: Marks::new(&options, &profile.catalog, &blocks),
            guest,
        };
        let spares_idle = profile.filter.without_idle && profile.filter.threads.is_empty();
        let (inferred, outcome, figures, names, functions, idlers) = Default::default();
        let mut schedule = Schedule {
            options,
            setting,
            kernel,
            blocks,
            inferred,
            outcome,
            figures,
            names,
            functions,
            idlers,
            spares_idle,
        };
        schedule.settle(profile, &variables, events)?;
        if let count @ 1.. = schedule.outcome.contradictions {
            (schedule.setting.trusts_kernel, schedule.kernel) = Default::default();
            schedule.settle(profile, &variables, events)?;
            let cause =
                format!("they contradict {} that the code made", counted(count, "task change"));
            profile.note(Caveat::KernelUnread {
                kernel: schedule.setting.guest.kernel.clone(),
                cause,
            });
        }
        let contexts = (1..schedule.names.len() as u32).map(|id| (id, schedule.thread_name(id)));
        let cpus = schedule.outcome.cpus.iter().filter(|_| schedule.options.one_track);
        for (id, name) in contexts.chain(cpus.map(|cpu| (CPU_THREADS + cpu, format!("CPU {cpu}"))))
        {
            profile.catalog.define(Thread { id, pid: PID, tid: PID + id, name }.into());
        }
        let (path, kind) = ("[idle]".into(), ModuleKind::Jit.into());
        profile.add(Module { id: IDLE_MODULE, path, kind, ..Module::default() }.into());
        if schedule.setting.guest.has_accesses {
            schedule.figures.data.give_to(profile, &schedule.blocks, &variables);
        }
        schedule.caveats().into_iter().for_each(|caveat| profile.note(caveat));
        profile.set_emulation(schedule.emulation());
        Ok(Some(schedule))
    }
}

impl Schedule {
    fn settle(
        &mut self,
        profile: &Profile,
        variables: &[Variable],
        events: &mut dyn Events,
    ) -> io::Result<()> {
        let (mut inferred, mut premises) = (Inferences::default(), Premises::default());
        // Figures are wasted on a pass that will be made again. But only they find where stacks are.
        let mut only_learns = !self.setting.guest.has_accesses;
        for passes in 1..=MAX_PASSES {
            let vectors = self.setting.guest.vectors.iter().filter(|&&vector| vector != 0);
            vectors.for_each(|&vector| inferred.handlers.learn(vector));
            (self.inferred, self.figures) =
                (inferred.clone(), self.blank_figures(profile, variables, &premises));
            let (Self { setting, blocks, figures, .. }, catalog) = (&mut *self, &profile.catalog);
            self.outcome = match only_learns {
                true => Machine::pass(catalog, setting, blocks, &mut inferred, &mut (), events)?,
                false => Machine::pass(catalog, setting, blocks, &mut inferred, figures, events)?,
            };
            self.figures.finish(self.outcome.identities.len(), self.outcome.end_ps);
            self.name_contexts(profile);
            if let Some(tick) = self.named_tick() {
                inferred.is_revised |= inferred.tick.replace(tick) != Some(tick);
            }
            let (has_learnt, found) = (inferred.take_staleness(), self.premises());
            if only_learns {
                only_learns = has_learnt && passes + 1 < MAX_PASSES;
                inferred = if has_learnt { inferred } else { self.inferred.clone() };
            } else if !has_learnt && found == premises {
                break;
            }
            premises = found;
        }
        Ok(())
    }

    fn blank_figures(
        &self,
        profile: &Profile,
        variables: &[Variable],
        premises: &Premises,
    ) -> Figures {
        let window_ps = in_ps(&profile.filter.window_ns);
        let data = Data::new(
            variables,
            premises.stacks.iter().cloned(),
            profile.detail.accesses == Extra::Pages,
        );
        let responses = Responses::new(window_ps.clone(), &premises.terms, self.jobs());
        let mut figures = Figures::new(window_ps, self.setting.instruction_ps, responses, data);
        figures.stacks = self.setting.guest.has_accesses.then(Default::default);
        figures
    }

    fn name_contexts(&mut self, profile: &Profile) {
        let (guest, identities) = (&self.setting.guest, &self.outcome.identities);
        let named =
            |tasks| names::of(&profile.catalog, &self.blocks, identities, guest.kind(), tasks);
        let none = Default::default();
        (self.names, self.functions) = (named(&self.kernel.tasks), named(&none));
        let idle = || guest.idle_functions.iter().chain(&self.options.idle_functions);
        let idles = |(context, function): (u32, &String)| {
            !self.is_handler(context) && idle().any(|name| is_named(function, name))
        };
        self.idlers = (0..).zip(&self.functions).map(idles).collect();
    }

    fn named_tick(&self) -> Option<Tick> {
        let (wanted, ns) = self.options.tick.as_ref()?;
        let mut contexts = self.outcome.identities.iter().zip(&self.names);
        let (handler, _) =
            contexts.find(|(identity, name)| identity.is_handler && *name == wanted)?;
        Some(Tick {
            entry: self.blocks.get(handler.entry).start,
            period_ps: ns.saturating_mul(1000),
        })
    }

    fn premises(&self) -> Premises {
        let mut premises = Premises::default();
        for task in self.tasks() {
            let deadline =
                self.options.deadlines.iter().rfind(|(name, _)| self.answers_to(task, name));
            let terms = Terms {
                deadline_ps: deadline.map(|(_, ns)| ns.saturating_mul(1000)),
                releases: self.setting.marks.releases_of(|name| self.answers_to(task, name)),
                rests: self.record(task).declared.rests(),
            };
            if terms != Terms::default() {
                premises.terms.resize(task as usize, Terms::default());
                premises.terms.push(terms);
            }
            let stack = self.figures.stacks.as_ref().and_then(|stacks| stacks.all.get(&task));
            premises.stacks.extend(stack.map(|stack| (task, stack.own.deepest.clone())));
        }
        premises
    }
}
