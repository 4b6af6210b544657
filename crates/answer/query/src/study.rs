//! One way to ask of a recording, whether it has samples or is a trace, of a process or of a guest.

use std::io;

use anyhow::{Context, Result};
use coreglass_analysis::hot_code::{Reach, Routine};
use coreglass_analysis::page::explorer::Builder;
use coreglass_analysis::{Basis, FlowError, Selection, Sum, Traced};
use coreglass_enclave_analysis::{Crossed, Enclaves, Lacking};
use coreglass_firmware::Firmware;
use coreglass_model::caveat::{Caveat, Effect};
use coreglass_model::explorer::Grid;
use coreglass_model::recording::Events;
use coreglass_model::stacks::Stack;
use coreglass_model::table::{FoldedStack, Report, Table};

use crate::loaded::Loaded;
use crate::sources::{Finder, SourceSearch};

/// What a view's figures rest on, which decides the heading and the caveats that it gets.
pub(crate) struct Footing {
    /// The effects that bear on it, of those that do not bear on every view.
    pub doubts: &'static [Effect],
    /// What it is made from, in a recording that has samples.
    pub basis: Basis,
    /// In a trace, it has counted all instructions that the filters let through.
    pub counts_selected: bool,
    /// Those that it has of its own.
    pub caveats: Vec<Caveat>,
}

impl Footing {
    /// For a view that shows no code.
    pub const NO_CODE: Self = Self::doubting(&[Effect::Fallback]);
    /// For one that shows stacks of functions.
    pub const STACKS: Self =
        Self::doubting(&[Effect::StacksDoubtful, Effect::NamesMissing, Effect::Fallback]);
    /// For one that shows data, and the functions that touched it.
    pub const DATA: Self =
        Self::doubting(&[Effect::DataDoubtful, Effect::NamesMissing, Effect::Fallback]);
    /// For one that shows what was counted of data.
    pub const COUNTS: Self =
        Self::doubting(&[Effect::DataDoubtful, Effect::Fallback]).from(Basis::Counts);

    pub const fn doubting(doubts: &'static [Effect]) -> Self {
        Self { doubts, basis: Basis::Samples, counts_selected: false, caveats: Vec::new() }
    }

    pub const fn from(mut self, basis: Basis) -> Self {
        self.basis = basis;
        self
    }
}

/// A selection, with all that can be asked about it.
pub struct Study<'s, 'a> {
    pub(crate) selection: &'s Selection<'a>,
    /// Set if it is a trace.
    pub(crate) traced: Option<Traced<'s, 'a>>,
    /// Set if it is not.
    pub(crate) events: Option<&'s mut dyn Events>,
    pub(crate) loaded: &'a Loaded,
    pub(crate) sources: Finder<'s>,
}

impl<'s, 'a> Study<'s, 'a> {
    /// `selection` and `events` must be those of `loaded`.
    pub fn new(
        loaded: &'a Loaded,
        selection: &'s Selection<'a>,
        events: &'s mut dyn Events,
        search: &'s SourceSearch,
    ) -> Self {
        let (traced, events) = match loaded.profile.tracing() {
            Some(tracing) => (Some(Traced::new(selection, tracing, loaded.flow(events))), None),
            None => (None, Some(events)),
        };
        Self { selection, traced, events, loaded, sources: search.for_run(&loaded.profile.session) }
    }

    /// Has [`Self::explore`] tell these steps of time apart. It must come before any replay of a trace.
    pub(crate) fn use_grid(&mut self, grid: Grid) {
        self.traced.iter_mut().for_each(|traced| traced.grid = Some(grid));
    }

    /// The stacks by thread and by step of the `grid`. With only one step, it has just what ran.
    pub(crate) fn explore(&mut self, grid: Grid) -> Result<Builder<'s, 'a>, FlowError> {
        let mut builder = Builder::new(self.selection, grid);
        match (&mut self.traced, &mut self.events) {
            (Some(traced), _) => builder.add_trace(traced)?,
            (_, Some(events)) if grid != Grid::default() => builder.add_events(*events)?,
            _ => builder.add_samples(),
        }
        Ok(builder)
    }

    pub(crate) fn trace(&mut self) -> Result<&mut Traced<'s, 'a>> {
        self.traced
            .as_mut()
            .context("it has samples, which do not show single calls; use coreglass trace")
    }

    pub(crate) fn firmware(&self) -> Result<Firmware<'s, 'a>> {
        let schedule = self.loaded.schedule.as_ref();
        Ok(schedule
            .context("it is not of an emulated machine; use coreglass guest")?
            .select(self.selection))
    }

    pub(crate) fn refuse_guest(&self) -> Result<()> {
        anyhow::ensure!(
            self.loaded.schedule.is_none(),
            "it is of an emulated machine, whose views are summary, tasks, interrupts, locks, objects, functions, callers, tree, annotate, calls, last-calls, mix and memory"
        );
        Ok(())
    }

    pub(crate) fn enclaves(&self) -> Result<Crossed<'s, 'a>, Lacking> {
        Enclaves::select(&self.loaded.enclaves, self.selection)
    }

    /// Makes one replay of a trace serve all of these.
    pub(crate) fn foresee(&mut self, sums: impl IntoIterator<Item = Sum>) -> io::Result<()> {
        self.traced.as_mut().map_or(Ok(()), |traced| traced.foresee(&Vec::from_iter(sums)))
    }

    /// Heads tables with the facts of the run, and the caveats that bear on them.
    pub(crate) fn report(&self, tables: Vec<Table>, footing: Footing) -> Result<Report> {
        let heading = match &self.traced {
            Some(traced) => traced.heading(footing.counts_selected),
            None => self.selection.heading(footing.basis),
        };
        let mut report =
            Report { tables, caveats: [footing.caveats, heading.caveats].concat(), ..heading };
        if let Ok(firmware) = self.firmware() {
            firmware.check_gates(&report.caveats)?;
            report.failures = firmware.failures().into_iter().map(|miss| miss.claim).collect();
        }
        self.selection.keep_bearing(footing.doubts, &mut report.caveats);
        Ok(report)
    }

    /// The same for tables that took no replay, though a trace's heading needs its instructions.
    pub(crate) fn counted_report(
        &mut self,
        tables: Vec<Table>,
        footing: Footing,
    ) -> Result<Report> {
        self.traced.iter_mut().try_for_each(Traced::count)?;
        self.report(tables, footing)
    }

    /// Visits the selected stacks, each with how often a trace saw its innermost function called from
    /// there. In a trace a weight may be 0. They are needed for `what`.
    pub(crate) fn paths(
        &mut self,
        what: &'static str,
        visit: &mut dyn FnMut(Stack<'_, 'a>, u64) -> io::Result<()>,
    ) -> Result<(), FlowError> {
        match &mut self.traced {
            Some(traced) => traced.stacks(what, visit),
            None => Ok(self.selection.stacks(|stack| visit(stack, 0))?),
        }
    }

    /// Visits the selected stacks that ran, and gives their caveats.
    pub(crate) fn stacks(
        &mut self,
        visit: &mut dyn FnMut(Stack<'_, 'a>) -> io::Result<()>,
    ) -> Result<Vec<Caveat>, FlowError> {
        self.paths("a stack", &mut |stack, _| {
            if stack.weight > 0 { visit(stack) } else { Ok(()) }
        })?;
        Ok(self.traced.as_ref().map_or_else(|| self.selection.caveats(true), Traced::caveats))
    }

    /// Visits each distinct list of names in alphabetical order, and gives the caveats.
    pub fn folded(
        &mut self,
        write: &mut dyn FnMut(FoldedStack) -> io::Result<()>,
    ) -> Result<Vec<Caveat>, FlowError> {
        if self.traced.is_some() {
            return self.stacks(&mut |stack| {
                write(FoldedStack { frames: stack.names().collect(), count: stack.weight })
            });
        }
        self.selection.folded().into_iter().try_for_each(write)?;
        Ok(self.selection.caveats(true))
    }

    pub(crate) fn hot_code(&mut self, reach: Reach) -> Result<Vec<Routine>, FlowError> {
        match &mut self.traced {
            Some(traced) => traced.hot_code(reach),
            None => Ok(self.selection.hot_code(reach)),
        }
    }
}

/// The answer, unless the recording has nothing to give it from.
pub fn if_any<T>(answer: Result<T, impl Into<anyhow::Error>>) -> io::Result<Option<T>> {
    match answer.map_err(|error| error.into().downcast()) {
        Err(Ok(FlowError::Io(error))) => Err(error),
        answer => Ok(answer.ok()),
    }
}
