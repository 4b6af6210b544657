//! One way to ask of a recording, whether it has samples or is a trace.

use std::io;

use coreglass_model::caveat::Caveat;
use coreglass_model::event::WaitMethod;
use coreglass_model::flow::Flow;
use coreglass_model::stacks::{Frame, Stack};
use coreglass_model::table::{FoldedStack, Report, Table};

use crate::hot_code::{OwnInstruction, Reach, Routine, own_instructions};
use crate::views::off_cpu::{self, Waiting};
use crate::{FlowError, OffCpuKey, Selection, Traced, Unanswerable, View};

/// A selection, with its flow if it has any.
pub struct Study<'s, 'a, F> {
    pub(crate) selection: &'s Selection<'a>,
    pub(crate) traced: Option<Traced<'s, 'a, F>>,
}

impl<'s, 'a, F: Flow> Study<'s, 'a, F> {
    /// `flow` must come from the same events as the selection.
    pub fn new(selection: &'s Selection<'a>, flow: F) -> Self {
        let traced =
            selection.profile.tracing().map(|tracing| Traced::new(selection, tracing, flow));
        Self { selection, traced }
    }

    /// Answers the question.
    pub fn report(&mut self, view: View) -> Result<Report, FlowError> {
        match &mut self.traced {
            Some(traced) => traced.report(view),
            None => Ok(self.selection.report(view)?),
        }
    }

    /// The same, unless the recording has nothing to answer it from.
    pub fn report_if_any(&mut self, view: View) -> io::Result<Option<Report>> {
        if_any(self.report(view))
    }

    /// What it is a study of.
    pub fn selection(&self) -> &'s Selection<'a> {
        self.selection
    }

    /// Heads tables that have been made from its stacks or code.
    pub fn report_of(&self, view: &'static str, tables: Vec<Table>) -> Result<Report, FlowError> {
        // The same caveats bear on those as on callers.
        let report = match &self.traced {
            Some(traced) => traced.headed(View::Callers, tables)?,
            None => self.selection.headed(View::Callers, tables),
        };
        Ok(Report { view, ..report })
    }

    /// Visits the selected stacks, innermost frame first, each with its weight and, in a trace, how
    /// often its innermost function was called from there.
    pub fn paths(
        &mut self,
        visit: &mut dyn FnMut(&[Frame<'a>], u64, u64),
    ) -> Result<(), FlowError> {
        if let Some(traced) = &mut self.traced {
            return traced.paths(visit);
        }
        self.selection.for_each_stack(|_, frames, tally| visit(frames, tally.weight as u64, 0));
        Ok(())
    }

    /// Where threads waited, under the heading of the view that shows that.
    pub fn waits(&mut self) -> Result<(Report, Vec<Waiting<'a>>), FlowError> {
        let heading = self.report(View::OffCpu(OffCpuKey::Stack))?;
        if self.selection.profile.session.wait_method() == WaitMethod::NotMeasured {
            return Err(Unanswerable::NoWaits.into());
        }
        Ok((heading, off_cpu::waits(self.selection)))
    }

    /// The instructions of the functions that the filter names, by function and address.
    pub fn own_code(&mut self) -> Result<Vec<OwnInstruction<'a>>, FlowError> {
        Ok(own_instructions(self.selection, &self.hot_code(Reach::Named)?))
    }

    /// Visits the selected stacks, and gives the caveats.
    pub fn stacks(
        &mut self,
        visit: &mut dyn FnMut(Stack<'_, 'a>) -> io::Result<()>,
    ) -> Result<Vec<Caveat>, FlowError> {
        if let Some(traced) = &mut self.traced {
            return traced.stacks(visit);
        }
        let mut frames = Vec::new();
        for (key, tally) in &self.selection.samples {
            self.selection.frames.of_sample(key, &mut frames);
            let thread = self.selection.catalog.thread_name(key.thread);
            visit(Stack {
                thread,
                frames: &frames,
                samples: Some(tally.count),
                weight: tally.weight as u64,
            })?;
        }
        Ok(self.selection.caveats(true))
    }

    /// Visits each distinct list of names in alphabetical order, and gives the caveats.
    pub fn folded(
        &mut self,
        mut write: impl FnMut(FoldedStack) -> io::Result<()>,
    ) -> Result<Vec<Caveat>, FlowError> {
        if self.traced.is_some() {
            return self.stacks(&mut |it| {
                write(FoldedStack { frames: it.names().collect(), count: it.weight })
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
pub fn if_any<T>(answer: Result<T, FlowError>) -> io::Result<Option<T>> {
    match answer {
        Err(FlowError::Io(error)) => Err(error),
        answer => Ok(answer.ok()),
    }
}
