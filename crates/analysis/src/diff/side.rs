//! All that a comparison needs of one recording, so that two are never in memory together.

use std::collections::BTreeSet;

use coreglass_model::event::{Finish, Kept};
use coreglass_model::flow::Flow;
use coreglass_model::stacks::Weight;
use coreglass_model::table::{Cell, Column, Report, TOTAL, Table};
use coreglass_model::text::base_name;

use super::WHOLE;
use crate::guest::Schedule;
use crate::mix::Grouping;
use crate::views::weight_of;
use crate::{
    EnclaveKey, FlowError, FunctionKey, InterruptKey, MemoryKey, OffCpuKey, Selection, SharingKey,
    Study, View, WorkingSetKey,
};

/// What a summary compares, besides functions.
const SUMMARISED: [View; 8] = [
    View::Tasks,
    View::Interrupts(InterruptKey::Handler),
    View::Enclave(EnclaveKey::Call),
    View::Memory(MemoryKey::Object),
    View::Sharing(SharingKey::Line),
    View::WorkingSet(WorkingSetKey::Region),
    View::Mix(Grouping::Class),
    View::OffCpu(OffCpuKey::Thread),
];

/// The samples behind some tables.
pub(super) struct Basis {
    pub weight: Weight,
    pub samples: f64,
    pub sum: f64,
}

/// One of the two.
pub struct Side {
    pub(super) name: String,
    pub(super) heading: Report,
    pub(super) tables: Vec<Table>,
    /// One table with one row.
    pub(super) totals: [Table; 1],
    /// From a trace: the tables of functions and of their vector shares.
    pub(super) exact: Option<[Table; 2]>,
    pub(super) code: Basis,
    pub(super) data: Basis,
    pub(super) has_virtual_time: bool,
    /// It has no stacks.
    pub(super) is_counts: bool,
    /// By module.
    pub(super) build_ids: BTreeSet<(String, Vec<u8>)>,
    pub(super) features: Vec<String>,
    pub(super) ending: String,
    /// The warning that says why some of the run is missing.
    pub(super) shortfall: Option<String>,
}

/// Parts of the warnings that tell of instructions which ran and were not counted.
const SHORTFALLS: [&str; 9] = [
    "is incomplete",
    "cut short",
    "damaged",
    "the flow has",
    "untraced",
    "--max-size",
    "profile ends",
    "flow or some names are missing",
    "nothing was traced",
];

impl<F: Flow> Study<'_, '_, F> {
    /// `is_gated` if a gate will look at it.
    pub fn side(&mut self, name: String, view: View, is_gated: bool) -> Result<Side, FlowError> {
        let (selection, is_summary) = (self.selection, view == View::Summary);
        let mut heading =
            self.report(if is_summary { View::Mix(Grouping::Class) } else { view })?;
        let mut tables = std::mem::take(&mut heading.tables);
        let mut instructions = heading.totals.selected_instructions.or(heading.totals.instructions);
        let mut exact = None;
        if let Some(traced) = self.traced.as_mut().filter(|_| is_summary || is_gated) {
            let functions = match selection.functions {
                Some(_) => traced.report(View::Functions(FunctionKey::Function))?.tables.remove(0),
                None => traced.own_costs()?,
            };
            let vectors = traced.vector_shares()?;
            let whole = vectors.rows.iter().find(|row| row[0] == WHOLE.into());
            instructions = Some(whole.and_then(|row| row[2].number()).unwrap_or(0.0) as u64);
            exact = Some([functions, vectors]);
        }
        if is_summary {
            tables = match &exact {
                Some([functions, vectors]) => {
                    vec![functions.clone(), notable(vectors, instructions)]
                }
                None => self.report(View::Functions(FunctionKey::Function))?.tables,
            };
            for view in SUMMARISED {
                tables
                    .extend(self.report_if_any(view)?.into_iter().flat_map(|it| it.tables).take(1));
            }
        }
        let totals = Table {
            view: TOTAL,
            title: "In all".into(),
            columns: ["name", "instructions", "share", "duration_ns"].map(Column::detail).into(),
            rows: vec![vec![
                WHOLE.into(),
                instructions.map(Cell::Count).into(),
                instructions.is_none().then_some(Cell::Share(1.0)).into(),
                // The time under tracing says little.
                (instructions.is_none() || selection.profile.is_guest())
                    .then_some(Cell::Nanoseconds(selection.selected_ns()))
                    .into(),
            ]],
            ..Table::default()
        };
        let modules = selection.catalog.modules.values().filter(|it| !it.build_id.is_empty());
        Ok(Side {
            name,
            shortfall: shortfall(selection, &heading.warnings),
            heading,
            tables,
            totals: [totals],
            exact,
            code: Basis {
                weight: selection.weight(),
                samples: selection.total.count as f64,
                sum: selection.total.weight,
            },
            data: data_basis(selection),
            has_virtual_time: selection.profile.schedule.as_ref().is_some_and(Schedule::repeats),
            is_counts: selection.profile.tracing().is_some_and(|it| it.kept() == Kept::Counts),
            build_ids: modules
                .map(|it| (base_name(&it.path).into(), it.build_id.clone()))
                .collect(),
            features: selection.profile.session.features.clone(),
            ending: match selection.profile.finish {
                Some(Finish { signal: Some(signal), .. }) => format!("by signal {signal}"),
                Some(Finish { exit_code: Some(code @ 1..), .. }) => format!("with status {code}"),
                _ => "normally".into(),
            },
        })
    }
}

fn shortfall(selection: &Selection, warnings: &[String]) -> Option<String> {
    let profile = selection.profile;
    let warned = warnings.iter().find(|it| SHORTFALLS.iter().any(|part| it.contains(part)));
    warned.cloned().or_else(|| {
        Some(match profile.tracing()?.kept() {
            Kept::LastStretch => "--trigger keeps only the last stretch".into(),
            _ if profile.session.delay_ns > 0 => "--delay left out the start".into(),
            _ if profile.finish.as_ref()?.is_partial => {
                "recording did not last as long as the program; for firmware, use --stop-at".into()
            }
            _ => return None,
        })
    })
}

/// The rows that have at least a hundredth of the instructions.
fn notable(table: &Table, instructions: Option<u64>) -> Table {
    let mut notable = table.clone();
    let least = instructions.unwrap_or(0) as f64 / 100.0;
    notable.rows.retain(|row| table.cell(row, "instructions").number() >= Some(least));
    notable
}

fn data_basis(selection: &Selection) -> Basis {
    let sources = &selection.profile.memory.sources;
    let all = selection.samples_where(|source| sources.contains(&source));
    let source = sources.first().and_then(|id| selection.catalog.sources.get(id));
    Basis {
        weight: source.map_or_else(|| selection.weight(), weight_of),
        samples: all.iter().map(|(_, tally)| tally.count as f64).sum(),
        sum: all.iter().map(|(_, tally)| tally.weight).sum(),
    }
}
