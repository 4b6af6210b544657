//! One replay for all that only adds up: totals, the tree of stacks, and calls.

use std::io;
use std::rc::Rc;
use std::sync::{Mutex, PoisonError};

use coreglass_model::caveat::Caveat;
use coreglass_model::event::{Engine, Kept};
use coreglass_model::flow::{Block, Moment, Tallies};
use foldhash::HashMap;

use super::block_steps::BlockSteps;
use super::calls::{Calls, Lengths};
use super::checkpoints::{Checkpointing, Checkpoints};
use super::digest::{Condenser, Detail, Renumbering};
use super::executed::Executed;
use super::follow::{Context, Follower, Measure};
use super::places::{Part, Scope};
use super::totals::{Counted, Totals};
use super::tree::Tree;
use super::{FlowError, Traced};
use crate::FunctionKey;
use crate::call_stack::Frame;
use crate::catalog::Address;
use crate::frames::{Frames, Named};
use crate::page::origins::Origins;

/// Something that a replay adds up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sum {
    /// What each such row costs with all that it calls.
    Totals(FunctionKey),
    /// Every distinct stack.
    Stacks,
    /// The lengths of calls.
    Calls,
}

/// What has been worked out so far.
#[derive(Default)]
pub(super) struct Sums<'a> {
    /// Each with the key of its totals, if it has those.
    counted: Vec<(Option<FunctionKey>, Rc<Counted<'a>>)>,
    /// The counts that were made with no replay.
    tallied: Option<Rc<Counted<'a>>>,
    pub tree: Option<Rc<Tree<'a>>>,
    /// It comes with a tree that has a grid.
    pub origins: Option<Origins<'a>>,
    calls: Option<HashMap<Named<'a>, Lengths>>,
}

impl From<Tallies> for Counted<'_> {
    fn from(tallies: Tallies) -> Self {
        let runs = tallies.runs.into_iter().map(|(block, runs)| (block, Part::Matching, runs));
        Self { executed: Executed::new(runs.collect(), tallies.threads), ..Self::default() }
    }
}

/// Any of the measures that only add up, or none.
#[derive(Default)]
pub(super) struct Together<'a> {
    totals: Vec<Totals<'a>>,
    tree: Option<Tree<'a>>,
    calls: Option<Calls>,
    blocks: Option<BlockSteps>,
}

/// Calls a method of each measure.
macro_rules! each {
    ($together:ident.$method:ident $arguments:tt) => {{
        for totals in &mut $together.totals {
            totals.$method $arguments;
        }
        if let Some(tree) = &mut $together.tree {
            tree.$method $arguments;
        }
        if let Some(calls) = &mut $together.calls {
            calls.$method $arguments;
        }
    }};
}

impl<'a> Measure<'a> for Together<'a> {
    fn wants_time(&self) -> bool {
        self.calls.as_ref().is_some_and(Measure::wants_time)
    }

    fn turn(&mut self, context: &mut Context<'a>, old: &[Frame], new: &[Frame]) {
        each!(self.turn(context, old, new));
    }

    fn open(&mut self, context: &mut Context<'a>, frame: &Frame, count: u64) {
        each!(self.open(context, frame, count));
    }

    fn close(&mut self, context: &mut Context<'a>, frame: &Frame, took: Option<Moment>) {
        each!(self.close(context, frame, took));
    }

    fn add_lengths(&mut self, frame: &Frame, lengths: &Lengths) {
        each!(self.add_lengths(frame, lengths));
    }

    #[inline]
    fn run(&mut self, context: &mut Context<'a>, span: u32, part: Part, times: u64) {
        each!(self.run(context, span, part, times));
        if let Some(blocks) = &mut self.blocks {
            blocks.run(&context.places, (context.at.thread, context.step), (span, part), times);
        }
    }
}

fn merged<'a>(all: impl Iterator<Item = (Named<'a>, Lengths)>) -> HashMap<Named<'a>, Lengths> {
    let mut functions: HashMap<Named, Lengths> = HashMap::default();
    all.for_each(|(name, lengths)| functions.entry(name).or_default().merge(&lengths));
    functions
}

impl<'a> Traced<'_, 'a> {
    /// Works all of that out in one replay, so that the questions which follow need none.
    pub fn foresee(&mut self, sums: &[Sum]) -> io::Result<()> {
        if self.tracing.kept() == Kept::Counts {
            return Ok(());
        }
        let key = |sum: &Sum| if let &Sum::Totals(key) = sum { Some(Some(key)) } else { None };
        let keys = Vec::from_iter(sums.iter().filter_map(key));
        self.add_up(
            &keys,
            sums.contains(&Sum::Stacks),
            sums.contains(&Sum::Calls) && self.adds_up_calls(),
        )
    }

    /// A digest's calls have times only where those go evenly with instructions, as an emulator's do.
    fn adds_up_calls(&self) -> bool {
        !self.tracing.timed || self.tracing.engine() == Engine::Emulator
    }

    pub(super) fn add_up(
        &mut self,
        keys: &[Option<FunctionKey>],
        tree: bool,
        calls: bool,
    ) -> io::Result<()> {
        let (scope, mut hints) =
            (Scope { grid: self.grid.filter(|_| tree), ..self.scope() }, self.early_hints()?);
        let wanted = &|thread| self.selection.has_thread(thread);
        let detail = Detail {
            lines: keys.contains(&Some(FunctionKey::Line)) || tree && self.stacks_have_lines,
            lengths: calls,
            times: calls && self.tracing.timed,
        };
        let profile = self.selection.profile;
        let checkpoints = profile.checkpoints.borrow();
        let route = self.narrow(&checkpoints, calls);
        let is_first = !profile.packed.is_empty() && !self.has_checkpoints();
        let (together, places, lengths) = loop {
            let together = Together {
                totals: keys.iter().copied().map(Totals::new).collect(),
                tree: tree.then(|| Tree::new(self.stacks_have_lines, scope.grid.is_some())),
                calls: calls.then(|| Calls::new(self.tracing.timed)),
                blocks: scope.grid.map(|_| BlockSteps::default()),
            };
            let checkpointing = match is_first {
                true => Checkpointing::Notes(Checkpoints::default()),
                false => Checkpointing::by(route.as_ref()),
            };
            let mut follower = Follower::new(scope.clone(), &hints, together).with(checkpointing);
            let mut ids = Renumbering::default();
            let lengths = Mutex::new(Vec::new());
            self.flow.replay_in_parts(
                wanted,
                &|play| {
                    let mut condenser = Condenser::new(scope.clone(), detail);
                    play(&mut condenser);
                    lengths.lock().unwrap_or_else(PoisonError::into_inner).push(condenser.finish());
                },
                &mut |worker, digest| {
                    let digest = digest.downcast().expect("a condenser has made it");
                    follower.expand(*digest, worker, &mut ids);
                },
            )?;
            let lengths = lengths.into_inner().unwrap_or_else(PoisonError::into_inner);
            let (together, places);
            (together, places, self.findings) = follower.finish();
            if !self.findings.adds_hints(&mut hints) {
                break (together, places, lengths);
            }
        };
        if route.is_some() {
            self.widen(&checkpoints);
        }
        drop(checkpoints);
        let end_ns = |thread| profile.packed.get(&thread).map_or(0, |packed| packed.end_ns);
        let noted = std::mem::take(&mut self.findings.checkpoints);
        profile.checkpoints.borrow_mut().add(noted, &hints, &end_ns);
        for (&key, totals) in keys.iter().zip(together.totals) {
            self.keep(key, totals.finish(&places));
        }
        if let Some(tree) = together.tree {
            self.notes.extend(tree.is_cut().then_some(Caveat::TreeCut));
            self.sums.tree = Some(tree.into());
            self.sums.origins = together.blocks.map(|blocks| blocks.finish(&places));
        }
        if let Some(calls) = together.calls {
            self.sums.calls = Some(merged(
                calls.finish(&places).into_iter().chain(lengths.into_iter().flatten()),
            ));
        }
        Ok(())
    }

    fn keep(&mut self, key: Option<FunctionKey>, counted: Counted<'a>) -> Rc<Counted<'a>> {
        self.places = counted.executed.places(self.selection);
        let counted = Rc::new(counted);
        self.sums.counted.push((key, counted.clone()));
        counted
    }

    /// Counts instructions, and with a `key` also each of its rows' totals.
    pub(super) fn counted(
        &mut self,
        key: Option<FunctionKey>,
    ) -> Result<Rc<Counted<'a>>, FlowError> {
        if self.has_window() {
            self.need_flow("a window of time")?;
        }
        let has_flow = self.tracing.kept() != Kept::Counts;
        let key = key.filter(|_| has_flow);
        let known = self.sums.counted.iter().position(|&(known, _)| key.is_none() || known == key);
        let index = known.unwrap_or(self.sums.counted.len());
        match known {
            Some(_) => {}
            None if has_flow && (key.is_some() || self.is_filtered()) => {
                self.add_up(&[key], false, false)?
            }
            None => self.tally()?,
        }
        Ok(self.sums.counted[index].1.clone())
    }

    /// Counts that also say how often each branch was taken, which a replay does not. Those of filtered flow lack that.
    pub(super) fn counted_with_taken(&mut self) -> Result<Rc<Counted<'a>>, FlowError> {
        let counted = self.counted(None)?;
        if self.sums.tallied.is_none() && !self.is_filtered() {
            let has_thread = |thread| self.selection.has_thread(thread);
            let tallies = self.flow.tally(&has_thread, &|block| block.instructions)?;
            self.sums.tallied = Some(Counted::from(tallies).into());
        }
        Ok(self.sums.tallied.clone().unwrap_or(counted))
    }

    /// Without stacks, a function filter can only select the function's own instructions.
    fn tally(&mut self) -> io::Result<()> {
        let scope = self.scope();
        let selected = |block: &Block| {
            let Some(wanted) = &scope.functions else { return block.instructions };
            let frames = Frames::new(scope.catalog, scope.inlined);
            let is_wanted = |offset| {
                frames
                    .at(Address { module: block.module, offset })
                    .iter()
                    .any(|frame| wanted.contains(&frame.function))
            };
            let all = coreglass_isa::decode_all(block.arch, &block.code, block.address);
            all.filter(|instruction| is_wanted(instruction.address)).count() as u32
        };
        let mut tallies =
            self.flow.tally(&|thread| self.selection.has_thread(thread), &selected)?;
        let all = tallies
            .runs
            .iter()
            .map(|(block, runs)| runs.times.saturating_mul(block.instructions.into()));
        self.findings.instructions = all.fold(0, u64::saturating_add);
        self.findings.gaps = std::mem::take(&mut tallies.gaps).into_iter().collect();
        self.notes.extend(self.is_filtered().then_some(Caveat::CountsLackStacks));
        self.sums.tallied = Some(self.keep(None, tallies.into()));
        Ok(())
    }

    /// Every distinct stack. It is needed for `what`.
    pub(super) fn tree(&mut self, what: &'static str) -> Result<Rc<Tree<'a>>, FlowError> {
        self.need_flow(what)?;
        if self.sums.tree.is_none() {
            self.add_up(&[], true, false)?;
        }
        Ok(self.sums.tree.clone().unwrap_or_else(|| Tree::new(false, false).into()))
    }

    /// Each function's calls, from the whole flow.
    pub(super) fn call_lengths(&mut self) -> io::Result<HashMap<Named<'a>, Lengths>> {
        if !self.adds_up_calls() {
            let timed = self.tracing.timed;
            let (parts, _) = self.follow(
                &|_| true,
                None,
                || Together { calls: Some(Calls::new(timed)), ..Together::default() },
                |together, places| together.calls.map(|calls| calls.finish(&places)),
            )?;
            return Ok(merged(parts.into_iter().flatten().flatten()));
        } else if self.sums.calls.is_none() {
            self.add_up(&[], false, true)?;
        }
        Ok(self.sums.calls.take().unwrap_or_default())
    }
}
