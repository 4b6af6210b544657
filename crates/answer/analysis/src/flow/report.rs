//! Answers each question about a trace, by counting or by replaying it.

use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;

use coreglass_model::caveat::{self, Caveat};
use coreglass_model::event::{Kept, Tracing};
use coreglass_model::flow::{Flow, Gap};
use coreglass_model::stacks::{Frame, Stack};
use coreglass_model::table::{Exactness, Report, Table};
use coreglass_model::units::{counted, grouped};
use foldhash::HashMap;

use super::calls::{self, Calls, Lengths};
use super::caveats;
use super::executed::{Executed, times};
use super::follow::{Findings, Follower, Hints, Measure};
use super::last_calls::LastCalls;
use super::places::{Part, Places, Scope};
use super::slow_calls::{self, Bounds, SlowCalls, Wanted};
use super::totals::Totals;
use super::tree::Tree;
use crate::catalog::Address;
use crate::frames::Named;
use crate::guest::Schedule;
use crate::hot_code::Reach;
use crate::hot_code::Routine;
use crate::mix::Grouping;
use crate::views::functions::{self, Cost, RowKey};
use crate::views::{callers, mix};
use crate::{FunctionKey, MemoryKey, Selection, Unanswerable, View};

/// Why a question about a trace has no answer.
#[derive(Debug, thiserror::Error)]
pub enum FlowError {
    /// The recording has only counters.
    #[error(
        "{0} needs the order in which code ran, and this has only counts; trace without --counts or --memory"
    )]
    NeedsFlow(&'static str),
    /// The question is about samples.
    #[error("it is a trace, which does not measure time off the CPU; use coreglass record")]
    NeedsSamples,
    /// The question is about data that the trace lacks.
    #[error(transparent)]
    Unanswerable(#[from] Unanswerable),
    /// Reading the recording or writing the output failed.
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// A selection of a recording that is a trace, with its flow.
pub struct Traced<'s, 'a, F> {
    pub(super) selection: &'s Selection<'a>,
    pub(super) tracing: Tracing,
    pub(super) flow: F,
    pub(super) findings: Findings,
    /// Selected instructions, by where they are. It is empty if they were not counted.
    places: Vec<(Address, u64)>,
    pub(super) notes: Vec<Caveat>,
    /// What was last counted without totals, as several views need just that.
    counted: Option<Rc<Counted<'a>>>,
}

type Counted<'a> = (Executed, Inclusive<'a>);

/// Each row's instructions with all that it calls, and each function's calls.
#[derive(Default)]
pub(super) struct Inclusive<'a> {
    pub totals: Option<HashMap<RowKey<'a>, u64>>,
    calls: Option<HashMap<Named<'a>, u64>>,
}

impl<'s, 'a, F: Flow> Traced<'s, 'a, F> {
    /// `flow` must come from the same events as the selection.
    pub fn new(selection: &'s Selection<'a>, tracing: Tracing, flow: F) -> Self {
        Self {
            selection,
            tracing,
            flow,
            findings: Findings::default(),
            places: Vec::new(),
            notes: Vec::new(),
            counted: None,
        }
    }

    /// Answers the question.
    pub fn report(&mut self, view: View) -> Result<Report, FlowError> {
        let is_guest = self.selection.profile.is_guest();
        let tables = match view {
            View::Memory(_) if is_guest && !self.selection.profile.memory.is_recorded() => {
                return Err(Unanswerable::NoGuestAccesses.into());
            }
            View::Memory(
                MemoryKey::Level
                | MemoryKey::ThreadLevel
                | MemoryKey::Node
                | MemoryKey::Sample
                | MemoryKey::Controller,
            )
            | View::Sharing(_)
            | View::WorkingSet(_)
            | View::OffCpu(_)
                if is_guest =>
            {
                return Err(Unanswerable::NotForGuests.into());
            }
            View::Tasks | View::Interrupts(_) => {
                let table = match view {
                    View::Interrupts(key) => self.selection.interrupts(key)?,
                    _ => self.selection.tasks()?,
                };
                self.measure(None)?;
                vec![table]
            }
            View::Summary => self.summary()?,
            View::Functions(key) => {
                let (executed, inclusive) =
                    &*self.measure((key != FunctionKey::Thread).then_some(key))?;
                vec![self.functions(executed, inclusive, key)]
            }
            View::Mix(grouping) => {
                let (executed, _) = &*self.measure(None)?;
                vec![self.mix(executed, grouping)]
            }
            View::Calls => vec![self.calls()?],
            View::Callers => vec![self.callers()?],
            View::LastCalls => self.last_calls()?,
            View::Memory(_) | View::Sharing(_) | View::WorkingSet(_) => {
                let tables = self.selection.data_tables(view)?;
                self.measure(None)?;
                tables
            }
            View::OffCpu(_) => return Err(FlowError::NeedsSamples),
            View::Enclave(_) | View::Advice => return Err(Unanswerable::NoEnclaves.into()),
        };
        self.headed(view, tables)
    }

    /// Adds the facts and the caveats that bear on a view to its tables.
    pub(crate) fn headed(&self, view: View, tables: Vec<Table>) -> Result<Report, FlowError> {
        let selection = self.selection;
        let mut totals = selection.totals();
        totals.instructions = Some(self.findings.instructions);
        let mut amount = counted(self.findings.instructions, "instruction");
        let selected =
            self.places.iter().fold(0, |sum: u64, (_, count)| sum.saturating_add(*count));
        let counted_all = matches!(view, View::Summary | View::Functions(_) | View::Mix(_));
        totals.selected_instructions = counted_all.then_some(selected);
        if self.is_filtered() && counted_all {
            amount += &format!(" ({} selected)", grouped(selected));
        }
        let caveats = [selection.data_caveats(view), self.caveats()].concat();
        selection.check_deadlines(&caveats)?;
        Ok(Report {
            view: view.name(),
            target: selection.profile.session.target.clone(),
            facts: selection.facts(amount, &totals),
            method: (selection.profile.schedule.as_ref())
                .map_or_else(|| caveats::method(&self.tracing), Schedule::method),
            caveats: selection.bearing_on(view, caveats),
            failures: selection.missed_deadlines().into_iter().map(|it| it.claim).collect(),
            totals,
            tables,
        })
    }

    /// Visits each distinct stack in alphabetical order, with its instructions. Gives the caveats.
    pub(crate) fn stacks(
        &mut self,
        visit: &mut dyn FnMut(Stack<'_, 'a>) -> io::Result<()>,
    ) -> Result<Vec<Caveat>, FlowError> {
        self.with_tree("a stack", Tree::new, |tree| {
            tree.for_each(|names, weight, _| {
                let frames = Vec::from_iter(names[1..].iter().rev().map(|named| named.frame()));
                visit(Stack { thread: names[0].name, frames: &frames, samples: None, weight })
            })
        })?;
        Ok(self.caveats())
    }

    /// See [`crate::Study::paths`].
    pub(crate) fn paths(
        &mut self,
        visit: &mut dyn FnMut(&[Frame<'a>], u64, u64),
    ) -> Result<(), FlowError> {
        self.with_tree("a call tree", Tree::counting_calls, |tree| {
            tree.for_each(|names, weight, calls| {
                let frames = Vec::from_iter(names[1..].iter().rev().map(|named| named.frame()));
                visit(&frames, weight, calls);
                Ok(())
            })
        })
    }

    pub(crate) fn hot_code(&mut self, reach: Reach) -> Result<Vec<Routine>, FlowError> {
        Ok(self.measure(None)?.0.hot_code(self.selection, reach))
    }

    /// Each function's own cost and calls, which takes no replay unless a filter does.
    pub(crate) fn own_costs(&mut self) -> Result<Table, FlowError> {
        // Where an emulator has told of calls, no instruction marks a function's start.
        let is_told = self.selection.profile.schedule.as_ref().is_some_and(Schedule::is_told);
        let (executed, inclusive) = &*self.measure(is_told.then_some(FunctionKey::Function))?;
        Ok(self.functions(executed, inclusive, FunctionKey::Function))
    }

    pub(crate) fn caveats(&self) -> Vec<Caveat> {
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
        }
    }

    fn is_filtered(&self) -> bool {
        self.selection.functions.is_some() || self.has_window()
    }

    fn has_window(&self) -> bool {
        self.selection.profile.filter.window_ns != (0..u64::MAX)
    }

    pub(super) fn need_flow(&self, what: &'static str) -> Result<(), FlowError> {
        if self.tracing.kept() == Kept::Counts { Err(FlowError::NeedsFlow(what)) } else { Ok(()) }
    }

    /// Replays the selected threads that are also `wanted`. If stacks turn out to have had callers
    /// before their first frames, it replays again with those known from the start.
    pub(super) fn follow<M: Measure<'a>, R: Send>(
        &mut self,
        wanted: &dyn Fn(u32) -> bool,
        make: impl Fn() -> M + Sync,
        finish: impl Fn(M, Places<'a>) -> R + Sync,
    ) -> io::Result<(Vec<R>, Hints)> {
        let (scope, mut hints) = (self.scope(), Hints::default());
        loop {
            let parts = self.flow.replay_in_parallel(
                &|thread| self.selection.has_thread(thread) && wanted(thread),
                || Follower::new(scope.clone(), &hints, make()),
                |follower| {
                    let (measure, places, findings) = follower.finish();
                    (finish(measure, places), findings)
                },
            )?;
            let (results, parts): (Vec<_>, Vec<_>) = parts.into_iter().unzip();
            self.findings = Findings::default();
            parts.into_iter().for_each(|part| self.findings.merge(part));
            if !hints.is_empty() || self.findings.hints.is_empty() {
                return Ok((results, hints));
            }
            hints = std::mem::take(&mut self.findings.hints);
        }
    }

    fn with_tree(
        &mut self,
        what: &'static str,
        make: fn() -> Tree<'a>,
        read: impl FnOnce(&Tree<'a>) -> io::Result<()>,
    ) -> Result<(), FlowError> {
        self.need_flow(what)?;
        let mut hints = Hints::default();
        let tree = loop {
            let mut follower = Follower::new(self.scope(), &hints, make());
            self.flow.replay(&|thread| self.selection.has_thread(thread), &mut follower)?;
            let tree;
            (tree, _, self.findings) = follower.finish();
            if !hints.is_empty() || self.findings.hints.is_empty() {
                break tree;
            }
            hints = std::mem::take(&mut self.findings.hints);
        };
        if tree.is_cut() {
            self.notes.push(Caveat::TreeCut);
        }
        Ok(read(&tree)?)
    }

    /// Counts instructions, and with a `key` also each of its rows' totals.
    pub(super) fn measure(
        &mut self,
        key: Option<FunctionKey>,
    ) -> Result<Rc<Counted<'a>>, FlowError> {
        if let Some(counted) = self.counted.clone().filter(|_| key.is_none()) {
            return Ok(counted);
        }
        let (mut executed, mut inclusive) = (Executed::default(), Inclusive::default());
        if self.has_window() {
            self.need_flow("a window of time")?;
        }
        if self.tracing.kept() != Kept::Counts && (key.is_some() || self.is_filtered()) {
            let (mut totals, mut all_calls) = (HashMap::default(), HashMap::default());
            for summed in self.follow(&|_| true, || Totals::new(key), Totals::finish)?.0 {
                executed.add(summed.tallies, |id| {
                    (id / 2, if id % 2 == 0 { Part::Whole } else { Part::Matching })
                });
                summed
                    .totals
                    .into_iter()
                    .for_each(|(row, total)| *totals.entry(row).or_default() += total);
                summed
                    .calls
                    .into_iter()
                    .for_each(|(name, calls)| *all_calls.entry(name).or_default() += calls);
            }
            inclusive = Inclusive { totals: key.map(|_| totals), calls: Some(all_calls) };
        } else {
            let mut tallies = self.flow.tally(&|thread| self.selection.has_thread(thread))?;
            let length = |block: u32| u64::from(tallies.blocks[block as usize].instructions);
            let all = tallies
                .runs
                .iter()
                .map(|(&(_, block), runs)| runs.times.saturating_mul(length(block)));
            self.findings.instructions = all.fold(0, u64::saturating_add);
            self.findings.gaps = tallies.gaps.drain().collect();
            executed.add(tallies, |id| (id, Part::Matching));
            if self.is_filtered() {
                self.notes.push(Caveat::CountsLackStacks);
            }
        }
        self.places = executed.places(self.selection);
        let counted = Rc::new((executed, inclusive));
        self.counted = self.counted.take().or(key.is_none().then(|| counted.clone()));
        Ok(counted)
    }

    fn functions(&self, executed: &Executed, inclusive: &Inclusive<'a>, key: FunctionKey) -> Table {
        let (selection, mut costs) = (self.selection, HashMap::<RowKey, Cost>::default());
        executed.for_each(selection, |at, _, runs| {
            for (depth, frame) in selection.frames.at(at).iter().enumerate() {
                let Some(row) = RowKey::of_code(key, frame) else { break };
                costs
                    .entry(row)
                    .or_default()
                    .add_exact(if depth == 0 { times(runs) } else { 0 }, frame.inlined);
            }
            for &(thread, runs) in runs.iter().filter(|_| key == FunctionKey::Thread) {
                costs
                    .entry(RowKey::of_thread(selection.catalog, thread))
                    .or_default()
                    .add_exact(runs.times, false);
            }
        });
        let all_calls = inclusive.calls.clone().unwrap_or_else(|| executed.calls(selection));
        for (&row, &total) in inclusive.totals.iter().flatten().filter(|&(_, &total)| total > 0) {
            let is_function = all_calls.contains_key(&row.subject);
            costs.entry(row).or_default().set_exact_total(total, !is_function);
        }
        let calls = |row: &RowKey| all_calls.get(&row.subject).copied();
        functions::exact_table(selection, key, costs, inclusive.totals.is_some(), calls)
    }

    pub(super) fn mix(&self, executed: &Executed, grouping: Grouping) -> Table {
        let mut groups: BTreeMap<&str, u64> = BTreeMap::new();
        executed.for_each(self.selection, |_, instruction, runs| {
            let count = groups.entry(grouping.of(instruction)).or_default();
            *count = count.saturating_add(times(runs));
        });
        mix::exact_table(grouping, groups)
    }

    fn calls(&mut self) -> Result<Table, FlowError> {
        let timed = self.tracing.timed;
        if self.tracing.kept() == Kept::Counts {
            let rows = self
                .measure(None)?
                .0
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
        let mut functions: HashMap<Named, Lengths> = HashMap::default();
        for (name, lengths) in
            self.follow(&|_| true, || Calls::new(timed), Calls::finish)?.0.into_iter().flatten()
        {
            functions.entry(name).or_default().merge(&lengths);
        }
        let mut method = "callees included; a tail call ends its caller; total counts a recursion once; percentiles are of calls that returned, to 1%".to_owned();
        if !timed {
            method += "; trace --timed adds times";
        }
        let clock = timed.then(|| self.tracing.engine());
        let times = self
            .selection
            .profile
            .schedule
            .as_ref()
            .map_or(Exactness::Measured, Schedule::exactness);
        Ok(calls::table(functions.into_iter().collect(), clock, times, method))
    }

    fn callers(&mut self) -> Result<Table, FlowError> {
        let (selection, mut callers) = (self.selection, BTreeMap::<Named, u64>::new());
        let is_wanted = |named: &Named| selection.has_stack(&[named.frame()]);
        self.with_tree("a list of callers", Tree::new, |tree| {
            tree.for_each(|names, count, _| {
                let caller = match names[1..].iter().position(is_wanted) {
                    None if selection.profile.filter.tail_calls => Named::other("[tail call]"),
                    None => Named::other("[cut: too many frames]"),
                    Some(0) => Named::other("[start of the trace]"),
                    Some(depth) => names[depth],
                };
                *callers.entry(caller).or_default() += count;
                Ok(())
            })
        })?;
        Ok(callers::exact_table(selection, callers))
    }

    /// Of the threads that crashed or fired the trigger, unless there are none or others are chosen.
    fn last_calls(&mut self) -> Result<Vec<Table>, FlowError> {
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
        let (parts, _) = self.follow(wanted, || LastCalls::new(timed), |last, _| last.ends)?;
        let ends: BTreeMap<_, _> = parts.into_iter().flatten().collect();
        let mut slow = Vec::from_iter(profile.slow_calls.iter().map(|call| Wanted {
            thread: call.thread,
            bounds: Bounds::Stretches(call.first_stretch..call.end_stretch),
            event: Some(call),
        }));
        // With no event for it, it is the last call that returned.
        if let Some(ending) =
            profile.endings.iter().find(|it| it.after_slow_call && slow.is_empty())
        {
            let bounds = ends.get(&ending.thread).and_then(|(_, bounds)| bounds.clone());
            slow.extend(bounds.map(|bounds| Wanted { thread: ending.thread, bounds, event: None }));
        }
        let has_call = |thread| slow.iter().any(|call| call.thread == thread);
        let (parts, _) =
            self.follow(&has_call, || SlowCalls::new(&slow), |calls, places| calls.rows(&places))?;
        let mut rows = BTreeMap::from_iter(parts.into_iter().flatten());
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
