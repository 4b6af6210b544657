//! What each function costs, in the terms that a gate holds it to.

use std::collections::BTreeMap;

use coreglass_isa::{Class, Flow as Way};
use coreglass_model::caveat::Caveat;
use coreglass_model::event::{Engine, Kept};
use coreglass_model::order::ordered_map;
use coreglass_model::stacks::FunctionId;

use super::executed::Executed;
use super::rounds::{self, Counting, Rounds};
use super::totals::Counted;
use super::{FlowError, Traced, caveats};
use crate::FunctionKey;
use crate::catalog::Address;

/// What some code did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Work {
    pub instructions: u64,
    /// Those of them on vectors.
    pub vector: u64,
    /// The rounds of its `rep` instructions.
    pub rounds: u64,
}

impl std::ops::AddAssign for Work {
    fn add_assign(&mut self, other: Self) {
        self.instructions = self.instructions.saturating_add(other.instructions);
        self.vector = self.vector.saturating_add(other.vector);
        self.rounds = self.rounds.saturating_add(other.rounds);
    }
}

/// One function's.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    pub own: Work,
    /// With what is inlined into it.
    pub body: Work,
    /// With all that it calls or jumps to, for one that the filter names. It has no `vector`.
    pub total: Option<Work>,
    /// Control went from it to another function.
    pub leaves: bool,
}

/// Those of a whole selection.
#[derive(Default)]
pub struct Costs {
    pub whole: Work,
    pub functions: BTreeMap<FunctionId, Cost>,
    /// A function with a `rep` instruction whose rounds are unknown, and so are left out.
    pub uncounted: Option<FunctionId>,
    /// All that is doubtful about them, however slight.
    pub caveats: Vec<Caveat>,
}

impl Traced<'_, '_> {
    /// Only a gate needs the costs `in_full`, with totals and rounds.
    pub(crate) fn costs(&mut self, in_full: bool) -> Result<Costs, FlowError> {
        let (selection, mut costs) = (self.selection, Costs::default());
        let has_totals =
            in_full && selection.functions.is_some() && self.tracing.kept() != Kept::Counts;
        let Counted { executed, totals, .. } =
            &*self.counted(has_totals.then_some(FunctionKey::Function))?;
        let mut add = |at: Address, work: Work, leaves: bool| {
            costs.whole += work;
            let frames = selection.frames.at(at);
            for (depth, frame) in frames.iter().enumerate() {
                let cost = costs.functions.entry(frame.function).or_default();
                cost.own += if depth == 0 { work } else { Work::default() };
                if frames[..depth].iter().all(|inner| inner.function != frame.function) {
                    cost.body += work;
                }
                cost.leaves |= leaves;
            }
        };
        let unbalanced = self.unbalanced(executed);
        executed.for_each(selection, |at, instruction, instructions| {
            let is_vector =
                matches!(instruction.class, Class::Vector(_) | Class::VectorMask | Class::Matrix);
            let own = || selection.catalog.function_id(at);
            let leaves = match instruction.flow {
                Way::Jump(Some(offset)) | Way::Branch(offset) => {
                    own() != selection.catalog.function_id(Address { offset, ..at })
                }
                Way::Jump(None) => unbalanced(own()),
                way => matches!(way, Way::Call(_)),
            };
            add(
                at,
                Work { instructions, vector: instructions * u64::from(is_vector), rounds: 0 },
                leaves,
            );
        });
        let rounds = if in_full { self.rounds(executed, has_totals)? } else { Rounds::default() };
        for (&at, &rounds) in &rounds.by_instruction {
            add(at, Work { rounds, ..Work::default() }, false);
        }
        for (row, &instructions) in totals.iter().flatten().filter(|&(_, &total)| total > 0) {
            let rounds = rounds.totals.get(&row.subject.id).copied().unwrap_or(0);
            costs.functions.entry(row.subject.id).or_default().total =
                Some(Work { instructions, vector: 0, rounds });
        }
        costs.uncounted = rounds.uncounted.map(|at| selection.catalog.function_id(at));
        costs.caveats = self.caveats().into_iter().chain(caveats::of(&self.findings)).collect();
        Ok(costs)
    }

    /// Tells whether a function returned less often than it was called. A computed jump in it is then
    /// a tail call, and otherwise only a `switch`.
    fn unbalanced(&self, executed: &Executed) -> impl Fn(FunctionId) -> bool + use<> {
        let calls = executed.calls(self.selection).into_iter();
        let mut open = ordered_map(calls.map(|(function, calls)| (function.id, i128::from(calls))));
        executed.for_each(self.selection, |at, instruction, runs| {
            if instruction.flow == Way::Return {
                *open.entry(self.selection.catalog.function_id(at)).or_default() -=
                    i128::from(runs);
            }
        });
        move |function| open.get(&function) != Some(&0)
    }

    fn rounds(&mut self, executed: &Executed, by_stack: bool) -> Result<Rounds, FlowError> {
        let (selection, is_counted) = (self.selection, self.tracing.counts_rounds);
        let mut rounds = Rounds::default();
        // An emulator runs such an instruction once for each round.
        if self.tracing.engine() == Engine::Emulator {
            return Ok(rounds);
        }
        let mut from_code = Rounds::default();
        executed.for_each_in(
            selection,
            |_| true,
            |block, at, instruction, runs| {
                if instruction.repeats {
                    from_code.add(
                        at,
                        rounds::fixed(block, instruction).map(|each| each.saturating_mul(runs)),
                    );
                }
            },
        );
        if from_code.by_instruction.is_empty() || !by_stack && !is_counted {
            return Ok(from_code);
        } else if by_stack {
            let (parts, _) = self.follow(
                &|_| true,
                None,
                || Counting::new(is_counted),
                |counting, _| counting.rounds,
            )?;
            parts.into_iter().for_each(|part| rounds.merge(part));
            return Ok(rounds);
        }
        let counted = self.flow.rounds(&|thread| selection.has_thread(thread))?;
        for &at in from_code.by_instruction.keys() {
            rounds.add(at, counted.get(&(at.module, at.offset)).copied());
        }
        Ok(rounds)
    }
}
