//! Answers each question about a trace, by counting or by replaying it.

use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;
use std::sync::{Mutex, PoisonError};

use coreglass_model::caveat::{self, Caveat};
use coreglass_model::event::{Kept, Tracing};
use coreglass_model::explorer::{Grid, Weighed};
use coreglass_model::flow::{Flow, Gap};
use coreglass_model::order::{Order, ordered_map};
use coreglass_model::stacks::{Frame, Stack};
use coreglass_model::table::{Exactness, Report, Table, Totals};
use coreglass_model::units::{counted, grouped};
use foldhash::{HashMap, HashSet};

use super::calls::{self, Lengths};
use super::caveats;
use super::checkpoints::{Checkpointing, Checkpoints, Route};
use super::follow::{Findings, Follower, Hints, Measure};
use super::last_calls::LastCalls;
use super::places::{Places, Scope};
use super::slow_calls::{self, Bounds, SlowCalls, Wanted};
use super::sums::{Sums, Together};
use super::totals::Counted;
use crate::catalog::Address;
use crate::frames::Named;
use crate::hot_code::{Reach, Routine};
use crate::mix::Grouping;
use crate::page::explorer::Numbers;
use crate::page::origins::{Origin, Origins};
use crate::page::weights::{Cells, Paths};
use crate::tables::functions::{self, Cost, RowKey};
use crate::tables::{callers, mix};
use crate::{FunctionKey, Selection};

/// Brief threads are those that together have one part in this many of the packets.
const BRIEF_PART: u64 = 12;

/// Why a question about a trace has no answer.
#[derive(Debug, thiserror::Error)]
pub enum FlowError {
    /// The recording has only counters.
    #[error(
        "{0} needs the order in which code ran, and this has only counts; trace without --counts or --memory"
    )]
    NeedsFlow(&'static str),
    /// Reading the recording or writing the output failed.
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// A selection of a recording that is a trace, with its flow.
pub struct Traced<'s, 'a> {
    pub(super) selection: &'s Selection<'a>,
    pub(super) tracing: Tracing,
    pub(super) flow: Box<dyn Flow + 's>,
    pub(super) findings: Findings,
    /// Selected instructions, by where they are. It is empty if they were not counted.
    pub(super) places: Vec<(Address, u64)>,
    pub(super) notes: Vec<Caveat>,
    pub(super) sums: Sums<'a>,
    /// Frames of stacks have their lines. Set it before asking for any.
    pub stacks_have_lines: bool,
    /// Stacks are also counted by thread and by these steps of time. Likewise.
    pub grid: Option<Grid>,
}

impl<'s, 'a> Traced<'s, 'a> {
    /// `flow` must come from the same events as the selection.
    pub fn new(selection: &'s Selection<'a>, tracing: Tracing, flow: Box<dyn Flow + 's>) -> Self {
        Self {
            selection,
            tracing,
            flow,
            findings: Findings::default(),
            places: Vec::new(),
            notes: Vec::new(),
            sums: Sums::default(),
            stacks_have_lines: false,
            grid: None,
        }
    }

    /// A report with no tables, on what has been worked out so far. With `counts_selected`, it says
    /// how many instructions the filters let through.
    pub fn heading(&self, counts_selected: bool) -> Report {
        let (selection, all) = (self.selection, self.findings.instructions);
        let selected =
            self.places.iter().fold(0, |sum: u64, (_, count)| sum.saturating_add(*count));
        let mut amount = counted(all, "instruction");
        let in_stacks = || self.sums.tree.as_ref().map(|tree| tree.instructions());
        if self.is_filtered()
            && let Some(selected) = counts_selected.then_some(selected).or_else(in_stacks)
        {
            amount += &format!(" ({} selected)", grouped(selected));
        }
        let selected_instructions = counts_selected.then_some(selected);
        let totals =
            Totals { instructions: Some(all), selected_instructions, ..selection.totals() };
        let method = match &selection.profile.emulation {
            Some(emulation) => emulation.method.clone(),
            None => caveats::method(&self.tracing),
        };
        Report { method, caveats: self.caveats(), ..selection.bare_heading(amount, totals) }
    }

    /// Counts the instructions, for the heading of tables that need no flow.
    pub fn count(&mut self) -> Result<(), FlowError> {
        self.counted(None).map(drop)
    }

    /// Visits each distinct stack in alphabetical order, with how often its innermost function was
    /// called from there. Its weight may be 0. It is needed for `what`.
    pub fn stacks(
        &mut self,
        what: &'static str,
        visit: &mut dyn FnMut(Stack<'_, 'a>, u64) -> io::Result<()>,
    ) -> Result<(), FlowError> {
        let mut frames = Vec::new();
        Ok(self.tree(what)?.for_each(|names, weight, calls| {
            frames.clear();
            frames.extend(names[1..].iter().rev().map(|&(named, line, inlined)| Frame {
                line,
                inlined,
                ..named.frame()
            }));
            visit(Stack { thread: names[0].0.name, frames: &frames, samples: None, weight }, calls)
        })?)
    }

    /// The same by thread and by step of the grid.
    pub(crate) fn weights(&mut self, numbers: &mut Numbers) -> Result<(Paths, Cells), FlowError> {
        Ok(self.tree("a timeline")?.weights(numbers))
    }

    /// The blocks that ran. They are by thread and step if [`Self::weights`] were.
    pub(crate) fn origins(&mut self) -> Result<Origins<'a>, FlowError> {
        if let Some(origins) = self.sums.origins.take() {
            return Ok(origins);
        }
        let mut origins = Origins::default();
        for (block, part, runs) in self.counted(None)?.executed.blocks() {
            let node = origins.push(Origin::Block(block.clone(), part));
            origins.cells.add(Weighed { node, weights: [runs.times, 0], ..Weighed::default() });
        }
        Ok(origins)
    }

    /// The costliest functions, or those that the filter names, instruction by instruction.
    pub fn hot_code(&mut self, reach: Reach) -> Result<Vec<Routine>, FlowError> {
        Ok(self.counted(None)?.executed.hot_code(self.selection, reach))
    }

    /// Each function's own cost and calls, which takes no replay unless a filter does.
    pub fn own_costs(&mut self) -> Result<Table, FlowError> {
        let is_told =
            self.selection.profile.emulation.as_ref().is_some_and(|emulation| emulation.is_told);
        let counted = self.counted(is_told.then_some(FunctionKey::Function))?;
        Ok(self.table_of(&counted, FunctionKey::Function))
    }

    /// Each row's own cost, and its total with all that it calls.
    pub fn functions(&mut self, key: FunctionKey) -> Result<Table, FlowError> {
        let counted = self.counted((key != FunctionKey::Thread).then_some(key))?;
        Ok(self.table_of(&counted, key))
    }

    /// The caveats of what has been worked out so far.
    pub fn caveats(&self) -> Vec<Caveat> {
        let mut caveats = self.selection.caveats(false);
        // The recorder says itself what it left untraced, and why.
        let is_told = |caveat: &Caveat| matches!(caveat, Caveat::Gaps { gap: Gap::Untraced, .. });
        caveats.extend(caveats::of(&self.findings).filter(|caveat| !is_told(caveat)));
        let places = Vec::from_iter(self.places.iter().map(|&(at, count)| (at, count as f64)));
        caveats.extend(self.selection.missing_names(&places));
        match self.findings.instructions {
            0 if caveats.is_empty() => caveats.push(Caveat::NothingTraced),
            all @ 1.. if all == self.findings.outside_window => caveats.push(Caveat::WindowEmpty),
            _ => {}
        }
        caveat::merge(&mut caveats, self.notes.iter().cloned());
        caveats
    }

    pub(super) fn scope(&self) -> Scope<'a> {
        let Selection { profile, catalog, functions, .. } = self.selection;
        Scope {
            catalog,
            inlined: profile.filter.inlined,
            functions: functions.clone(),
            tail_calls: profile.filter.tail_calls,
            window_ns: profile.filter.window_ns.clone(),
            grid: None,
        }
    }

    pub(super) fn is_filtered(&self) -> bool {
        self.selection.functions.is_some() || self.has_window()
    }

    pub(super) fn has_window(&self) -> bool {
        self.selection.profile.filter.window_ns != (0..u64::MAX)
    }

    pub(super) fn need_flow(&self, what: &'static str) -> Result<(), FlowError> {
        if self.tracing.kept() == Kept::Counts { Err(FlowError::NeedsFlow(what)) } else { Ok(()) }
    }

    /// Whether each selected thread has been replayed whole before.
    pub(super) fn has_checkpoints(&self) -> bool {
        let profile = self.selection.profile;
        let mut threads =
            profile.packed.keys().filter(|&&thread| self.selection.has_thread(thread));
        !profile.packed.is_empty()
            && threads.all(|&thread| profile.checkpoints.borrow().has(thread))
    }

    /// Whether a replay would gain by checkpoints. Those do not say who has made tail calls.
    pub(super) fn may_leap(&self) -> bool {
        let Selection { profile, functions, .. } = self.selection;
        let needs_tail_callers = profile.filter.tail_calls && functions.is_some();
        self.has_window() && !profile.packed.is_empty() && !needs_tail_callers
    }

    /// Narrows the flow to the window of time if it can, and then gives the route through that.
    pub(super) fn narrow<'c>(
        &mut self,
        checkpoints: &'c Checkpoints,
        ends_calls: bool,
    ) -> Option<Route<'c>> {
        let route = (self.may_leap() && self.has_checkpoints())
            .then(|| checkpoints.route(&self.scope(), ends_calls));
        self.flow.narrow(route.as_ref().map(|route| route.stretches.clone()));
        route
    }

    /// Ends what [`Self::narrow`] began, once the replay has left its findings.
    pub(super) fn widen(&mut self, checkpoints: &Checkpoints) {
        self.flow.narrow(None);
        checkpoints.complete(&mut self.findings, &|thread| self.selection.has_thread(thread));
    }

    /// The callers that brief threads turn out to have had before their first frames. A forked child
    /// nearly always has some, and finding them first spares the long threads a second replay.
    pub(super) fn early_hints(&mut self) -> io::Result<Hints> {
        if self.has_checkpoints() {
            return Ok(self.selection.profile.checkpoints.borrow().hints());
        }
        let mut threads = Vec::from_iter(
            self.selection.profile.packed.iter().map(|(&thread, packed)| (packed.bytes, thread)),
        );
        threads.order();
        let mut room = threads.iter().map(|&(bytes, _)| bytes).sum::<u64>() / BRIEF_PART;
        let fits = |&(bytes, _): &(u64, u32)| {
            room.checked_sub(bytes).inspect(|&left| room = left).is_some()
        };
        let brief =
            HashSet::from_iter(threads.into_iter().take_while(fits).map(|(_, thread)| thread));
        if brief.is_empty() {
            return Ok(Hints::default());
        }
        let is_brief = |thread| brief.contains(&thread);
        let (_, findings) =
            self.follow_once(&is_brief, &Hints::default(), None, &Together::default, &|_, _| ())?;
        Ok(findings.hints)
    }

    pub(super) fn follow_once<M: Measure<'a>, R: Send>(
        &mut self,
        wanted: &dyn Fn(u32) -> bool,
        hints: &Hints,
        route: Option<&Route>,
        make: &(dyn Fn() -> M + Sync),
        finish: &(dyn Fn(M, Places<'a>) -> R + Sync),
    ) -> io::Result<(Vec<R>, Findings)> {
        let (scope, all) = (self.scope(), Mutex::<(Vec<R>, Findings)>::default());
        let wanted = &|thread| self.selection.has_thread(thread) && wanted(thread);
        self.flow.replay_in_parallel(wanted, &|play| {
            let mut follower =
                Follower::new(scope.clone(), hints, make()).with(Checkpointing::by(route));
            play(&mut follower);
            let (measure, places, findings) = follower.finish();
            let result = finish(measure, places);
            let mut all = all.lock().unwrap_or_else(PoisonError::into_inner);
            all.0.push(result);
            all.1.merge(findings);
        })?;
        Ok(all.into_inner().unwrap_or_else(PoisonError::into_inner))
    }

    /// Replays the selected threads that are also `wanted`. If stacks turn out to have had callers
    /// before their first frames, it replays again with those known from the start.
    pub(super) fn follow<M: Measure<'a>, R: Send>(
        &mut self,
        wanted: &dyn Fn(u32) -> bool,
        route: Option<&Route>,
        make: impl Fn() -> M + Sync,
        finish: impl Fn(M, Places<'a>) -> R + Sync,
    ) -> io::Result<(Vec<R>, Hints)> {
        let mut hints = self.early_hints()?;
        loop {
            let results;
            (results, self.findings) = self.follow_once(wanted, &hints, route, &make, &finish)?;
            if !self.findings.adds_hints(&mut hints) {
                return Ok((results, hints));
            }
        }
    }

    fn table_of(&self, counted: &Counted<'a>, key: FunctionKey) -> Table {
        let executed = &counted.executed;
        // Those of a replay for another key are of other rows.
        let totals = counted.totals.as_ref().filter(|_| key != FunctionKey::Thread);
        let (selection, mut costs) = (self.selection, HashMap::<RowKey, Cost>::default());
        let mut add = |(frames, runs): (Rc<[Frame<'a>]>, u64)| {
            for (depth, frame) in frames.iter().enumerate() {
                let Some(row) = RowKey::of_code(key, frame) else { break };
                costs
                    .entry(row)
                    .or_default()
                    .add_exact(if depth == 0 { runs } else { 0 }, frame.inlined);
            }
        };
        // Neighbours that have the same frames are added as one.
        let mut pending = (Rc::default(), 0u64);
        executed.for_each(selection, |at, _, runs| {
            let frames = selection.frames.at(at);
            if !Rc::ptr_eq(&frames, &pending.0) {
                add(std::mem::replace(&mut pending, (frames, 0)));
            }
            pending.1 = pending.1.saturating_add(runs);
        });
        add(pending);
        for (&thread, &instructions) in
            executed.threads.iter().filter(|_| key == FunctionKey::Thread)
        {
            costs
                .entry(RowKey::of_thread(selection.catalog, thread))
                .or_default()
                .add_exact(instructions, false);
        }
        let all_calls = counted.calls.clone().unwrap_or_else(|| executed.calls(selection));
        for (&row, &total) in totals.into_iter().flatten().filter(|&(_, &total)| total > 0) {
            let is_function = all_calls.contains_key(&row.subject);
            costs.entry(row).or_default().set_exact_total(total, !is_function);
        }
        let calls = |row: &RowKey| all_calls.get(&row.subject).copied();
        functions::exact_table(selection, key, costs, totals.is_some(), calls)
    }

    /// Which instructions ran.
    pub fn mix(&mut self, grouping: Grouping) -> Result<Table, FlowError> {
        let executed = &self.counted(None)?.executed;
        let mut groups: BTreeMap<&str, u64> = BTreeMap::new();
        executed.for_each(self.selection, |_, instruction, runs| {
            let count = groups.entry(grouping.of(instruction)).or_default();
            *count = count.saturating_add(runs);
        });
        Ok(mix::exact_table(grouping, groups))
    }

    /// How many calls each function had, and how long they were.
    pub fn calls(&mut self) -> Result<Table, FlowError> {
        let timed = self.tracing.timed;
        if self.tracing.kept() == Kept::Counts {
            let rows = self
                .counted(None)?
                .executed
                .calls(self.selection)
                .into_iter()
                .map(|(name, calls)| (name, Lengths::only(calls)));
            return Ok(calls::table(
                rows.collect(),
                None,
                Exactness::Measured,
                "lengths are not measured with --counts".into(),
            ));
        }
        let functions = self.call_lengths()?;
        let mut method = "callees included; a tail call ends its caller; total counts a recursion once; percentiles are of calls that returned, to 1%".to_owned();
        if !timed {
            method += "; trace --timed adds times";
        }
        let clock = timed.then(|| self.tracing.engine());
        let emulation = self.selection.profile.emulation.as_ref();
        let times = emulation.map_or(Exactness::Measured, |emulation| emulation.clock);
        Ok(calls::table(functions.into_iter().collect(), clock, times, method))
    }

    /// Who called the functions that the filter names.
    pub fn callers(&mut self) -> Result<Table, FlowError> {
        let (selection, mut callers) = (self.selection, BTreeMap::<Named, u64>::new());
        let is_wanted = |named: &Named| selection.has_stack(&[named.frame()]);
        self.tree("a list of callers")?.for_each(|names, count, _| {
            let caller = match names[1..].iter().position(|(named, ..)| is_wanted(named)) {
                _ if count == 0 => return Ok::<_, FlowError>(()),
                None if selection.profile.filter.tail_calls => Named::other("[tail call]"),
                None => Named::other("[cut: too many frames]"),
                Some(0) => Named::other("[start of the trace]"),
                Some(depth) => names[depth].0,
            };
            *callers.entry(caller).or_default() += count;
            Ok(())
        })?;
        Ok(callers::exact_table(selection, callers))
    }

    /// Of the threads that crashed or fired the trigger, unless there are none or others are chosen.
    pub fn last_calls(&mut self) -> Result<Vec<Table>, FlowError> {
        self.need_flow("a list of the last calls")?;
        let profile = self.selection.profile;
        let any = profile.endings.is_empty() || !profile.filter.threads.is_empty();
        self.last_calls_of(&|thread| {
            any || profile.endings.iter().any(|ending| ending.thread == thread)
        })
    }

    pub(super) fn last_calls_of(
        &mut self,
        wanted: &dyn Fn(u32) -> bool,
    ) -> Result<Vec<Table>, FlowError> {
        let (profile, timed) = (self.selection.profile, self.tracing.timed);
        // These replays are of some threads only, and must not pass for the whole.
        self.counted(None)?;
        let whole = std::mem::take(&mut self.findings);
        let (parts, _) =
            self.follow(wanted, None, || LastCalls::new(timed), |last, _| last.ends)?;
        let ends = ordered_map(parts.into_iter().flatten());
        let mut slow = Vec::from_iter(profile.slow_calls.iter().map(|call| Wanted {
            thread: call.thread,
            bounds: Bounds::Stretches(call.first_stretch..call.end_stretch),
            event: Some(call),
        }));
        // With no event for it, it is the last call that returned.
        if let Some(ending) =
            profile.endings.iter().find(|ending| ending.after_slow_call && slow.is_empty())
        {
            let bounds = ends.get(&ending.thread).and_then(|(_, bounds)| bounds.clone());
            slow.extend(bounds.map(|bounds| Wanted { thread: ending.thread, bounds, event: None }));
        }
        let has_call = |thread| slow.iter().any(|call| call.thread == thread);
        let (parts, _) = self.follow(
            &has_call,
            None,
            || SlowCalls::new(&slow),
            |calls, places| calls.rows(&places),
        )?;
        self.findings = whole;
        let mut rows = ordered_map(parts.into_iter().flatten());
        for (index, call) in profile.slow_calls.iter().enumerate() {
            if call.first_stretch == call.end_stretch {
                let tid = profile.catalog.threads.get(&call.thread).map_or(0, |thread| thread.tid);
                rows.insert(index, vec![slow_calls::moved_row(call, index, tid)]);
            }
        }
        let table = (!rows.is_empty())
            .then(|| slow_calls::table(rows.into_values().flatten().collect(), slow.len(), timed));
        Ok(table.into_iter().chain(ends.into_values().flat_map(|(tables, _)| tables)).collect())
    }
}
