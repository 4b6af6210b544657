//! All that a comparison needs of one recording, so that two are never in memory together.

use std::collections::{BTreeMap, BTreeSet};

use coreglass_model::caveat::{Caveat, Effect, Ended};
use coreglass_model::event::{Finish, Kept, ProcessEnd};
use coreglass_model::explorer::Explorer;
use coreglass_model::order::Order;
use coreglass_model::stacks::{FunctionId, Weight};
use coreglass_model::table::{
    Cell, Column, Exactness, Figure, Jitter, KeyPart, Pooling, Report, Row, TOTAL, Table,
};

use crate::catalog::identity::Known;
use crate::flow::costs::{Costs, Work};
use crate::{FlowError, Profile, Selection, Traced};

const SIGPIPE: i32 = 13;

/// One of the two.
pub struct Side {
    pub(super) name: String,
    pub(super) heading: Report,
    pub(super) tables: Vec<Table>,
    /// One table with one row.
    pub(super) totals: [Table; 1],
    pub(super) weight: Weight,
    /// By id.
    pub(super) functions: Vec<Known>,
    /// The build ids of the modules of each name.
    pub(super) builds: BTreeMap<String, BTreeSet<Vec<u8>>>,
    pub(super) features: Vec<String>,
    /// Those of its processes that did not exit with status 0, in order.
    pub(super) endings: Vec<Ended>,
    /// What a gate goes by, if it is a trace.
    pub(super) evidence: Option<Evidence>,
    /// Its stacks, for a page.
    pub explorer: Option<Explorer>,
}

/// A trace's costs, and what decides whether they can be trusted.
pub(super) struct Evidence {
    pub costs: Costs,
    pub has_stacks: bool,
    /// The level of the CPU that it was told of, and any note of the only functions that were counted.
    pub setup: (u32, Option<Caveat>),
    /// The first reason to think that some of the run is missing.
    pub shortfall: Option<Caveat>,
    /// The modules in which inlined calls can be seen.
    pub modules_with_lines: BTreeSet<String>,
    /// An emulator has told of its functions by name, so that none is inlined.
    pub is_told: bool,
    /// For an emulator's own trace, which does not say why it ends: the function that it ends in.
    pub last_function: Option<FunctionId>,
}

impl Side {
    /// `heading` has the tables to compare. `costs` are those of a trace, if any are needed.
    pub fn new(
        name: String,
        selection: &Selection,
        mut heading: Report,
        costs: Option<TraceCosts>,
    ) -> Self {
        let (Selection { profile, catalog, .. }, costs) = (selection, costs.map(|costs| costs.0));
        let (tables, emulation) = (std::mem::take(&mut heading.tables), profile.emulation.as_ref());
        let counted = heading.totals.selected_instructions.or(heading.totals.instructions);
        let mut builds: BTreeMap<String, BTreeSet<_>> = BTreeMap::new();
        for module in catalog.modules.values().filter(|module| !module.build_id.is_empty()) {
            builds
                .entry(catalog.module_name(module.id).into())
                .or_default()
                .insert(module.build_id.clone());
        }
        let with_lines = catalog.modules.keys().filter(|&&module| catalog.lines.covers(module));
        Self {
            name,
            heading,
            tables,
            totals: [totals(
                selection,
                costs.as_ref().map(|costs| costs.whole.instructions).or(counted),
            )],
            weight: selection.weight(),
            functions: catalog.functions().all().to_vec(),
            builds,
            features: profile.session.features.clone(),
            endings: endings(profile),
            explorer: None,
            evidence: costs.map(|costs| Evidence {
                has_stacks: profile.tracing().is_some_and(|tracing| tracing.kept() != Kept::Counts),
                setup: (
                    profile.tracing().map_or(0, |tracing| tracing.cpu_level),
                    profile
                        .caveats
                        .iter()
                        .find(|caveat| matches!(caveat, Caveat::Within { .. }))
                        .cloned(),
                ),
                shortfall: shortfall(profile, &costs.caveats),
                modules_with_lines: with_lines
                    .map(|&module| catalog.module_name(module).into())
                    .collect(),
                is_told: emulation.is_some_and(|emulation| emulation.is_told),
                last_function: emulation
                    .and_then(|emulation| emulation.unexplained_end)
                    .map(|at| catalog.function_id(at)),
                costs,
            }),
        }
    }
}

/// What each function of a trace costs.
pub struct TraceCosts(Costs);

impl TraceCosts {
    /// Only a gate needs them `in_full`.
    pub fn of(traced: &mut Traced, in_full: bool) -> Result<Self, FlowError> {
        traced.costs(in_full).map(Self)
    }

    /// The table of the shares of vector instructions.
    pub fn vector_shares(&self) -> Table {
        vector_shares(&self.0)
    }
}

fn totals(selection: &Selection, instructions: Option<u64>) -> Table {
    let emulation = selection.profile.emulation.as_ref();
    let clock = emulation.map_or(Exactness::Measured, |emulation| emulation.clock);
    let cells = vec![
        instructions.map(Cell::Count).into(),
        instructions.is_none().then_some(Cell::Share(1.0)).into(),
        // The time under tracing says little.
        (instructions.is_none() || emulation.is_some())
            .then_some(Cell::Nanoseconds(selection.selected_ns()))
            .into(),
    ];
    Table {
        view: TOTAL,
        title: "In all".into(),
        columns: vec![
            Column::count("instructions", Exactness::Exact).compared(0, "instructions"),
            Column::share("share", Exactness::Sampled).compared(1, "share"),
            Column::time("duration_ns", clock).compared_with(2, "duration", Jitter::Start),
        ],
        rows: vec![Row::keyed([KeyPart::Whole], cells)],
        sampling: Some(selection.sampling()),
        ..Table::default()
    }
}

/// Of the whole, and of each function that with what is inlined into it has a hundredth of that.
fn vector_shares(costs: &Costs) -> Table {
    let functions = costs.functions.iter().map(|(&id, cost)| (id.into(), cost.body));
    let notable = functions
        .filter(|(_, body)| body.instructions as f64 >= costs.whole.instructions as f64 / 100.0);
    let row = |(key, work): (KeyPart, Work)| {
        Row::keyed([key], vec![Cell::share(work.vector as f64, work.instructions as f64)])
    };
    let figure = Figure { pooling: Pooling::Rate, ..Figure::amount(0, "vector share") };
    Table {
        view: "vector",
        title: "Vector instructions".into(),
        columns: vec![Column::share("vector_share", Exactness::Exact).compared_as(figure)],
        rows: notable.chain([(KeyPart::Whole, costs.whole)]).map(row).collect(),
        ..Table::default()
    }
}

/// The command's own process.
fn first_pid(profile: &Profile) -> Option<u32> {
    profile.catalog.threads.values().next().map(|thread| thread.pid)
}

fn endings(profile: &Profile) -> Vec<Ended> {
    let own = profile.finish.as_ref().map(|&Finish { signal, exit_code, .. }| Ended {
        child: None,
        signal,
        exit_code,
    });
    // A child that runs no other program has the command's name, which may differ between builds.
    let command =
        profile.catalog.threads.keys().next().map(|&first| profile.catalog.thread_name(first));
    // It is chance whether the writer of a pipeline ends before its reader has had enough.
    let children = profile
        .failed
        .iter()
        .filter(|(end, _)| Some(end.pid) != first_pid(profile) && end.signal != Some(SIGPIPE));
    let children = children.map(|&(ProcessEnd { signal, exit_code, .. }, thread)| {
        let name = Some(profile.catalog.thread_name(thread)).filter(|&name| Some(name) != command);
        Ended { child: Some(name.unwrap_or("process").into()), signal, exit_code }
    });
    let failed =
        |ended: &Ended| ended.signal.is_some() || ended.exit_code.is_some_and(|code| code != 0);
    let mut endings = Vec::from_iter(own.into_iter().chain(children).filter(failed));
    endings.order();
    endings
}

fn shortfall(profile: &Profile, caveats: &[Caveat]) -> Option<Caveat> {
    if let Some(caveat) = caveats.iter().find(|caveat| caveat.effect() == Effect::CountsIncomplete)
    {
        return Some(caveat.clone());
    }
    let finish = profile.finish.as_ref()?;
    let is_known =
        |pid| Some(pid) == first_pid(profile) && finish.exit_code.or(finish.signal).is_some();
    let unknown = profile.unended.iter().find(|&(&pid, _)| !is_known(pid));
    match profile.tracing()?.kept() {
        Kept::LastStretch => Some(Caveat::LastStretch),
        _ if profile.session.delay_ns > 0 => Some(Caveat::Delayed),
        _ if finish.is_partial => Some(Caveat::Partial),
        _ => unknown.map(|(&pid, &thread)| Caveat::EndUnknown {
            name: profile.catalog.thread_name(thread).into(),
            pid,
        }),
    }
}
