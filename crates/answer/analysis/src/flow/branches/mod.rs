//! Which ways each branch went, how often a predictor would be wrong about that, and the rounds of loops.

mod loops;
mod predict;

use std::collections::BTreeMap;

use coreglass_isa::{Flow, Instruction};
use coreglass_model::event::Kept;
use coreglass_model::flow::{Block, Runs};
use coreglass_model::order::{Order, ordered_set};
use coreglass_model::table::{Cell, Column, Exactness, Jitter, KeyPart, Row, Table, Unit};
use coreglass_model::units::{grouped, percent};
use foldhash::HashMap;
use predict::Predicting;

use super::follow::Hints;
use super::places::{Part, Places};
use super::{FlowError, Traced};
use crate::Selection;
use crate::catalog::Address;
use crate::findings::{Finding, Place, Rule};
use crate::frames::Named;
use crate::profile::Packed;

/// A misprediction takes about as long as so many instructions.
const PENALTY: f64 = 30.0;
/// A branch is pointed out if it is mispredicted in this share of its runs, and that would take as much of the time.
const NOTABLE: f64 = 0.2;
/// Fewer take too little time to matter.
const LEAST_MISPREDICTIONS: f64 = 100_000.0;
/// An estimate is from about so many stretches at most, and one of each thread.
const SAMPLED: usize = 48;

#[derive(Clone, Copy, Default)]
struct Branch {
    is_conditional: bool,
    runs: Runs,
    mispredictions: u64,
}

type Branches = BTreeMap<Address, Branch>;

fn last_instruction(block: &Block) -> Option<Instruction> {
    coreglass_isa::decode_all(block.arch, &block.code, block.address).last()
}

/// Whether the filters pass the instruction that ends a block.
fn is_selected(selection: &Selection, block: &Block, part: Part) -> bool {
    let at = Address { module: block.module, offset: block.last_byte() };
    part == Part::Whole
        || selection.functions.is_none()
        || selection.has_stack(&selection.frames.at(at))
}

fn mean_trips<'b>(
    selection: &Selection,
    blocks: impl Iterator<Item = (&'b Block, Part, Runs)>,
) -> HashMap<Address, f64> {
    let selected = blocks.filter(|&(block, part, _)| is_selected(selection, block, part));
    loops::mean_trips(
        selection.catalog,
        &Vec::from_iter(selected.map(|(block, _, runs)| (block, runs))),
    )
}

/// Takes blocks, each with its runs and mispredictions. Returns are left out, as they are nearly always predicted.
fn branches<'b>(
    selection: &Selection,
    blocks: impl Iterator<Item = (&'b Block, Part, Runs, u64)>,
) -> Branches {
    let mut all = Branches::new();
    for (block, part, runs, mispredictions) in blocks {
        if let Some(Instruction {
            address,
            flow: flow @ (Flow::Branch(_) | Flow::Jump(None) | Flow::Call(None)),
            ..
        }) = last_instruction(block)
            && is_selected(selection, block, part)
        {
            let branch = all.entry(Address { module: block.module, offset: address }).or_default();
            branch.is_conditional = matches!(flow, Flow::Branch(_));
            branch.runs += runs;
            branch.mispredictions += mispredictions;
        }
    }
    all
}

impl Traced<'_, '_> {
    /// All branches, the most mispredicted first.
    pub fn branches(&mut self) -> Result<Table, FlowError> {
        let (selection, counted) = (self.selection, self.counted(None)?);
        let (all, trips);
        if self.tracing.kept() == Kept::Counts {
            all = self.counted_branches()?;
            trips = mean_trips(selection, counted.executed.blocks());
        } else {
            let predicted = self.predict()?;
            all = branches(
                selection,
                predicted.iter().map(|(block, part, runs, wrong)| (block, *part, *runs, *wrong)),
            );
            trips = mean_trips(
                selection,
                predicted.iter().map(|(block, part, runs, _)| (block, *part, *runs)),
            );
        }
        Ok(table(selection, all, &trips, self.has_predictions()))
    }

    /// Those whose mispredictions would take much of the time. From flow, a sample of its stretches says how many those are.
    pub(super) fn branch_findings(&mut self) -> Result<Vec<Finding>, FlowError> {
        if self.selection.profile.is_emulated() || !self.has_predictions() {
            return Ok(Vec::new());
        }
        let mut all = self.counted_branches()?;
        if self.tracing.kept() != Kept::Counts {
            // A branch is seldom mispredicted more than twice for each time that it goes the rarer way.
            let most = |Runs { times, taken }| match self.is_filtered() {
                true => times / 2,
                false => (times / 2).min(taken.min(times.saturating_sub(taken)).saturating_mul(2)),
            };
            all.retain(|_, branch| {
                self.cost(&Branch { mispredictions: most(branch.runs), ..*branch }).is_some()
            });
            self.estimate_mispredictions(&mut all)?;
        }
        Ok(self.findings_among(&all))
    }

    /// The view's table at little cost: from unfiltered flow, mispredictions are at the rates of a sample of its stretches.
    pub fn branches_in_brief(&mut self) -> Result<Table, FlowError> {
        if self.tracing.kept() == Kept::Counts || self.is_filtered() {
            return self.branches();
        }
        let mut all = self.counted_branches()?;
        self.estimate_mispredictions(&mut all)?;
        let trips = mean_trips(self.selection, self.counted_with_taken()?.executed.blocks());
        let table = table(self.selection, all, &trips, true);
        Ok(Table {
            method: table.method
                + "; here mispredictions are estimated from a sample, and --view branches has them all",
            ..table
        })
    }

    fn estimate_mispredictions(&mut self, all: &mut Branches) -> Result<(), FlowError> {
        let sample = if all.is_empty() { Branches::new() } else { self.sampled_branches()? };
        for (at, branch) in all {
            let rate = sample
                .get(at)
                .map_or(0.0, |seen| seen.mispredictions as f64 / seen.runs.times as f64);
            branch.mispredictions = (rate * branch.runs.times as f64).round() as u64;
        }
        Ok(())
    }

    fn has_predictions(&self) -> bool {
        let caches = self.selection.profile.memory.caches.as_ref();
        self.tracing.kept() != Kept::Counts
            || caches.is_some_and(|caches| caches.instructions.is_some())
    }

    /// With the mispredictions that the recording has.
    fn counted_branches(&mut self) -> Result<Branches, FlowError> {
        let (selection, counted) = (self.selection, self.counted_with_taken()?);
        let mut all = branches(
            selection,
            counted.executed.blocks().map(|(block, part, runs)| (block, part, runs, 0)),
        );
        for (&(thread, at), &times) in &selection.profile.memory.mispredicted {
            if let Some(branch) = all.get_mut(&at).filter(|_| selection.has_thread(thread)) {
                branch.mispredictions = branch.mispredictions.saturating_add(times);
            }
        }
        Ok(all)
    }

    /// From stretches that are spread evenly over the run, as a branch may be hard to predict in one phase only.
    fn sampled_branches(&mut self) -> Result<Branches, FlowError> {
        let packed = &self.selection.profile.packed;
        let selected = || packed.iter().filter(|&(&thread, _)| self.selection.has_thread(thread));
        let stride = selected().map(|(_, own)| own.sequences.len()).sum::<usize>() / SAMPLED + 1;
        let sample = |own: &Packed| {
            let numbers = ordered_set(own.sequences.iter().copied()).into_iter().step_by(stride);
            Vec::from_iter(numbers.map(|number| number..number.saturating_add(1)))
        };
        self.flow.narrow(Some(selected().map(|(&thread, own)| (thread, sample(own))).collect()));
        let predicted = self.predict();
        self.flow.narrow(None);
        Ok(branches(
            self.selection,
            predicted?.iter().map(|(block, part, runs, wrong)| (block, *part, *runs, *wrong)),
        ))
    }

    fn predict(&mut self) -> Result<Vec<(Block, Part, Runs, u64)>, FlowError> {
        let finish = |predicting: Predicting, places: Places| predicting.finish(&places);
        // Callers matter only to a filter.
        let hints = match self.selection.functions {
            Some(_) if self.has_checkpoints() => self.early_hints()?,
            _ => Hints::default(),
        };
        let (parts, _) =
            self.follow_once(&|_| true, &hints, None, &Predicting::default, &finish)?;
        Ok(parts.concat())
    }

    /// The share of the time that a branch's mispredictions would take, if that is notable.
    fn cost(&self, branch: &Branch) -> Option<f64> {
        let (wrong, runs) = (branch.mispredictions as f64, branch.runs.times as f64);
        let instructions =
            self.findings.instructions.saturating_sub(self.findings.outside_window) as f64;
        let share = wrong * PENALTY / (instructions + wrong * PENALTY);
        // A CPU predicts computed branches far better than the model does.
        (branch.is_conditional
            && wrong >= LEAST_MISPREDICTIONS
            && wrong >= NOTABLE * runs
            && share >= NOTABLE)
            .then_some(share)
    }

    fn findings_among(&self, all: &Branches) -> Vec<Finding> {
        let mut costly = Vec::from_iter(
            all.iter().filter_map(|(&at, branch)| Some((at, branch, self.cost(branch)?))),
        );
        costly.order_by(|a, b| b.2.total_cmp(&a.2));
        let finding = |(at, branch, share): (Address, &Branch, f64)| {
            Finding {
            rule: Rule::MispredictedBranch,
            claim: format!(
                "A branch is mispredicted in about {} of its {} runs (simulated), which would take about {:.0}% of the time",
                percent(branch.mispredictions as f64 / branch.runs.times as f64),
                grouped(branch.runs.times),
                100.0 * share
            ),
            source: Some(Place::from(&self.selection.frames.at(at)[0])),
            action: "Sort or partition the data that it tests, or compute both results and select one with no branch. --view branches has the others.".into(),
        }
        };
        costly.into_iter().take(3).map(finding).collect()
    }
}

fn table(
    selection: &Selection,
    all: Branches,
    trips: &HashMap<Address, f64>,
    is_predicted: bool,
) -> Table {
    let mut all = Vec::from_iter(all);
    all.order_by_key(|(_, branch)| std::cmp::Reverse((branch.mispredictions, branch.runs.times)));
    let row = |(at, Branch { is_conditional, runs, mispredictions }): (Address, Branch)| {
        let frame = selection.frames.at(at)[0];
        let (function, known) =
            (Named::from(&frame), Some(frame.line).filter(|line| !line.file.is_empty()));
        let cells = vec![
            is_predicted.then_some(Cell::Count(mispredictions)).into(),
            Cell::Count(runs.times),
            is_conditional.then(|| Cell::share(runs.taken as f64, runs.times as f64)).into(),
            trips.get(&at).copied().map(Cell::Mean).into(),
            Cell::Text(known.map_or_else(|| format!("{:#x}", at.offset), |line| line.to_string())),
            function.name.into(),
            function.module.into(),
            known.map(|line| line.file).into(),
            known.map(|line| Cell::Id(line.number)).into(),
            Cell::Text(format!("{:#x}", at.offset)),
            if is_conditional { "conditional" } else { "computed" }.into(),
        ];
        Row::keyed([KeyPart::Name(frame.line.to_string()), function.key()], cells)
    };
    let method = match is_predicted {
        true => {
            "mispredictions simulated in a predictor like Cachegrind's; trips are a loop's mean rounds, at the branch that ends it"
        }
        false => {
            "trips are a loop's mean rounds, at the branch that ends it; a trace without --counts has mispredictions too"
        }
    };
    Table {
        view: "branches",
        title: "Branches".into(),
        method: method.into(),
        unit: "conditional branches, and computed jumps and calls".into(),
        columns: vec![
            Column::count("mispredictions", Exactness::Simulated)
                .shown_if(is_predicted, "mispredicted")
                .compared_with(1, "mispredictions", Jitter::Placement),
            Column::count("runs", Exactness::Exact).shown("runs").compared(0, "runs"),
            Column::share("taken_share", Exactness::Exact).shown("taken"),
            Column::of("mean_trips", Unit::Mean).known(Exactness::Exact).shown("trips"),
            Column::text("source").shown("line"),
            Column::text("name").shown("function"),
            Column::text("module").shown("module"),
            Column::text("file"),
            Column::id("line"),
            Column::text("address"),
            Column::text("kind"),
        ],
        rows: all.into_iter().map(row).collect(),
        ..Table::default()
    }
}
