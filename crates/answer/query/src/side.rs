//! Gathers what a comparison needs of one recording.

use anyhow::Result;
use coreglass_analysis::FunctionKey;
use coreglass_analysis::diff::{Side, TraceCosts};
use coreglass_model::explorer::Grid;

use crate::study::{Study, if_any};
use crate::views::{
    Question, View, enclave, functions, heap, interrupts, memory, mix, off_cpu, sharing, tasks,
    working_set,
};

/// What a summary compares, besides functions.
const SUMMARISED: [&View; 9] = [
    &tasks::VIEW,
    &interrupts::VIEW,
    &enclave::VIEW,
    &heap::VIEW,
    &memory::VIEW,
    &sharing::VIEW,
    &working_set::VIEW,
    &mix::VIEW,
    &off_cpu::VIEW,
];

/// What a side is wanted for, besides its tables.
#[derive(Clone, Copy)]
pub struct Uses {
    /// A gate will look at it.
    pub is_gated: bool,
    /// A page will show its stacks.
    pub is_drawn: bool,
}

pub fn side(
    study: &mut Study,
    name: String,
    question: Question,
    Uses { is_gated, is_drawn }: Uses,
) -> Result<Side> {
    let explorer = is_drawn.then(|| {
        study.use_grid(Grid::default());
        study.explore(Grid::default()).map(|builder| builder.finish())
    });
    let explorer = explorer.transpose()?.flatten();
    let (selection, is_summary) = (study.selection, question.is_summary());
    let is_by_function = !selection.profile.filter.functions.is_empty();
    if is_summary && is_by_function {
        study.foresee(functions::VIEW.question().key.sum)?;
    }
    let mut report = if is_summary { mix::VIEW.question() } else { question }.ask(study)?;
    let traced = study.traced.as_mut().filter(|_| is_summary || is_gated);
    let costs = traced.map(|traced| TraceCosts::of(traced, is_gated)).transpose()?;
    if is_summary {
        (report.tables, report.caveats) = match (&mut study.traced, &costs) {
            (Some(traced), Some(costs)) => {
                let own = if is_by_function {
                    traced.functions(FunctionKey::Function)
                } else {
                    traced.own_costs()
                };
                (vec![own?, costs.vector_shares()], traced.caveats())
            }
            _ => functions::VIEW
                .question()
                .ask(study)
                .map(|report| (report.tables, report.caveats))?,
        };
        for view in SUMMARISED {
            let answer = if_any(view.question().ask(study))?;
            report.tables.extend(answer.into_iter().flat_map(|answer| answer.tables).take(1));
        }
    }
    let mut side = Side::new(name, selection, report, costs);
    side.explorer = explorer;
    Ok(side)
}
