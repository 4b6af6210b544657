//! All that has been found of a guest, and what its contexts are called.

use std::io;
use std::ops::Range;

use coreglass_analysis::catalog::Catalog;
use coreglass_analysis::{Emulation, Selection};
use coreglass_model::event::{GuestKind, KernelObject, KernelTask};
use coreglass_model::recording::Events;
use coreglass_model::table::Exactness;
use foldhash::HashMap;

use crate::blocks::Blocks;
use crate::figures::Figures;
use crate::inferences::Inferences;
use crate::jobs::Jobs;
use crate::lengths::overlap;
use crate::machine::{Machine, Outcome, Setting};
use crate::responses::Record;
use crate::watcher::Watcher;
use crate::{Firmware, GuestOptions};

/// What a guest's kernel has said of its tasks and objects, each by its id.
#[derive(Default)]
pub struct Catalogued {
    pub tasks: HashMap<u32, KernelTask>,
    pub objects: HashMap<u32, KernelObject>,
}

/// A guest whose contexts have been found.
pub struct Schedule {
    pub(crate) options: GuestOptions,
    pub(crate) setting: Setting,
    /// It is empty unless the kernel is trusted.
    pub(crate) kernel: Catalogued,
    pub(crate) blocks: Blocks,
    /// What the last pass started from, as every replay does.
    pub(crate) inferred: Inferences,
    pub(crate) outcome: Outcome,
    pub(crate) figures: Figures,
    /// By context: their names, those that they would have with no kernel, and whether they are tasks that only idle.
    pub(crate) names: Vec<String>,
    pub(crate) functions: Vec<String>,
    pub(crate) idlers: Vec<bool>,
    /// What runs while idle counts for nothing in its flow.
    pub(crate) spares_idle: bool,
}

impl Schedule {
    /// `selection` must be of the profile that it was decoded into.
    pub fn select<'s, 'a>(&'s self, selection: &'s Selection<'a>) -> Firmware<'s, 'a> {
        Firmware { selection, schedule: self }
    }

    pub(crate) fn replay(
        &self,
        catalog: &Catalog,
        watcher: &mut impl Watcher,
        events: &mut dyn Events,
    ) -> io::Result<()> {
        let (mut blocks, mut inferred) = (self.blocks.clone(), self.inferred.clone());
        Machine::pass(catalog, &self.setting, &mut blocks, &mut inferred, watcher, events).map(drop)
    }

    /// For a pass that is to follow the kernel's tasks.
    pub(crate) fn jobs(&self) -> Jobs {
        Jobs::new(self.setting.guest.low_is_urgent)
    }

    /// How well its times are known. They are exact if they owe nothing to the host's clock.
    pub(crate) fn exactness(&self) -> Exactness {
        let repeats = !self.outcome.sleeps_are_told || self.is_told();
        if repeats { Exactness::Exact } else { Exactness::Measured }
    }

    pub(crate) fn emulation(&self) -> Emulation {
        let last_block = self.outcome.last_block.filter(|_| self.setting.guest.is_imported);
        Emulation {
            end_ns: self.outcome.end_ps / 1000,
            method: self.method(),
            census: self.census(),
            clock: self.exactness(),
            is_told: self.is_told(),
            unexplained_end: last_block.map(|block| self.blocks.get(block).place()),
        }
    }

    pub(crate) fn is_told(&self) -> bool {
        self.setting.guest.kind() == GuestKind::Told
    }

    pub(crate) fn is_handler(&self, context: u32) -> bool {
        self.outcome.identities.get(context as usize).is_some_and(|identity| identity.is_handler)
    }

    pub(crate) fn tasks(&self) -> impl Iterator<Item = u32> {
        let identities = (0..).zip(&self.outcome.identities).skip(1);
        identities
            .filter(|(_, identity)| !identity.is_handler && !identity.is_scheduler)
            .map(|(context, _)| context)
    }

    pub(crate) fn record(&self, context: u32) -> &Record {
        &self.figures.responses.records[context as usize]
    }

    /// Whether a context is a task that runs only when there is nothing to do.
    pub(crate) fn is_idle(&self, context: u32) -> bool {
        self.idlers.get(context as usize) == Some(&true)
    }

    /// Whether the instructions of a context, which `is_idle` for now or not, count for nothing.
    #[inline]
    pub(crate) fn is_weightless(&self, context: u32, is_idle: bool) -> bool {
        self.spares_idle && (is_idle || self.is_idle(context))
    }

    /// Whether a context has this name, or would have with no kernel.
    pub(crate) fn answers_to(&self, context: u32, wanted: &str) -> bool {
        [&self.names, &self.functions]
            .iter()
            .any(|names| is_named(&names[context as usize], wanted))
    }

    pub(crate) fn thread_name(&self, context: u32) -> String {
        let name = self.names.get(context as usize).map_or("", String::as_str);
        if self.is_handler(context) { format!("interrupt: {name}") } else { name.into() }
    }

    /// That of the task that has this id in the kernel.
    pub(crate) fn task_name(&self, id: u32) -> Option<&str> {
        Some(&self.names[self.figures.responses.jobs.context_of(id)? as usize])
    }

    /// The tasks that were ready at the end and had never run, by name, with how long they had waited.
    pub(crate) fn unrun(&self) -> impl Iterator<Item = (&str, Range<u64>)> {
        self.figures.responses.jobs.unrun.iter().filter_map(|(id, time_ps)| {
            let name =
                Some(self.kernel.tasks.get(id)?.name.as_str()).filter(|name| !name.is_empty())?;
            Some((name, overlap(time_ps, &self.figures.window_ps)))
        })
    }

    pub(crate) fn mutex_name(&self, id: u32) -> &str {
        self.kernel.objects.get(&id).map_or("a mutex", |mutex| &mutex.name)
    }
}

/// `worker` names `worker #2` too.
pub fn is_named(name: &str, wanted: &str) -> bool {
    name.strip_prefix(wanted).is_some_and(|rest| rest.is_empty() || rest.starts_with(" #"))
}
