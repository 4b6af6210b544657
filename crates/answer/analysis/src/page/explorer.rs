//! Builds what a page's reader can narrow to any threads and range of time.

use std::collections::BTreeMap;
use std::ops::Range;

use coreglass_model::event::Kept;
use coreglass_model::explorer::{Explorer, Grid, Measure, Second, Stacks, Thread, Weighed};
use coreglass_model::stacks::{Frame, FunctionId};
use coreglass_model::table::KeyPart;
use coreglass_model::units::{counted, duration, size};
use foldhash::{HashMap, HashSet};

use super::annotated::{Annotator, Sources};
use super::origins::{Origin, Origins};
use super::weights::{Cells, Paths, ROOT, Room};
use crate::frames::Named;
use crate::timeline::track;
use crate::{FlowError, FunctionKey, Selection, Traced};

/// For what ran, and for each other measure. Together they keep a page under 10 MB.
const ROOMS: [Room; 2] =
    [Room { nodes: 250_000, cells: 600_000 }, Room { nodes: 40_000, cells: 150_000 }];
/// The most steps of samples, and of a trace. A trace has far more stacks in each.
const MOST_STEPS: [u64; 2] = [500, 100];
/// Many threads have fewer steps, so that all together have about so many.
const THREADS_STEPS: u64 = 100_000;
const LEAST_STEPS: u64 = 20;

impl Selection<'_> {
    /// The part of the recording that the window of time covers.
    pub fn span_ns(&self) -> Range<u64> {
        let start_ns = self.profile.filter.window_ns.start;
        start_ns..start_ns.saturating_add(self.selected_ns())
    }

    /// The steps of its timeline, each of which has room for two samples of a busy thread.
    pub fn grid(&self) -> Grid {
        let threads =
            self.catalog.threads.keys().filter(|&&thread| self.has_thread(thread)).count() as u64;
        let most = (THREADS_STEPS / threads.max(1))
            .clamp(LEAST_STEPS, MOST_STEPS[usize::from(self.profile.tracing().is_some())]);
        let sample_ns = self
            .weight_ns()
            .filter(|_| self.total.count > 0)
            .map_or(0.0, |ns| ns * self.usual_weight());
        Grid::over(self.span_ns(), most, (1.9 * sample_ns) as u64)
    }
}

/// Numbers functions by their ids, and after those whatever else stands in a stack.
pub(crate) struct Numbers {
    functions: u32,
    others: Vec<String>,
    by_name: HashMap<String, u32>,
}

impl Numbers {
    pub fn of(&mut self, named: Named) -> u32 {
        if named.module.is_some() {
            return named.id.0;
        }
        *self.by_name.entry(named.name.into()).or_insert_with(|| {
            self.others.push(named.name.into());
            self.functions + self.others.len() as u32 - 1
        })
    }
}

/// A measure whose weights are still being added.
#[derive(Default)]
pub(super) struct Draft<'a> {
    pub measure: Measure,
    pub paths: Paths,
    pub cells: Cells,
    pub origins: Origins<'a>,
}

/// Where the weights of one stack go in a [`Draft`].
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub node: u32,
    pub origin: u32,
}

impl<'a> Draft<'a> {
    pub fn new(key: &'static str, title: &str, unit: &str, method: &str) -> Self {
        let (title, unit, method) = (title.into(), unit.into(), method.into());
        Self {
            measure: Measure {
                key,
                title,
                unit,
                method,
                is_timed: true,
                has_stacks: true,
                ..Measure::default()
            },
            ..Self::default()
        }
    }

    /// That of a stack, whose frames are innermost first.
    pub fn node(&mut self, frames: &[Frame], numbers: &mut Numbers) -> u32 {
        let (top, frames) = match frames {
            [] => (Some("[stack not caught]"), frames),
            _ if self.paths.is_full() => (Some("[cut: too many frames]"), &frames[..1]),
            _ => (None, frames),
        };
        let names = top.map(Named::other).into_iter().chain(frames.iter().rev().map(Named::from));
        names.fold(ROOT, |node, named| self.paths.child(node, numbers.of(named)))
    }

    /// That of a stack of waits or of allocations.
    pub fn place(&mut self, frames: Vec<Frame<'a>>, numbers: &mut Numbers) -> Place {
        Place {
            node: self.node(&frames, numbers),
            origin: self.origins.push(Origin::Stack(frames)),
        }
    }

    pub fn add(&mut self, Place { node, origin }: Place, (thread, step): (u32, u32), weight: u64) {
        self.cells.add(Weighed { thread, step, node, weights: [weight, 0] });
        self.origins.cells.add(Weighed { thread, step, node: origin, weights: [weight, 0] });
    }
}

/// An explorer in the making.
pub struct Builder<'s, 'a> {
    pub(super) selection: &'s Selection<'a>,
    pub(super) grid: Grid,
    pub(super) numbers: Numbers,
    /// What ran comes first.
    pub(super) drafts: Vec<Draft<'a>>,
    /// By the recording's threads, as in [`Thread::waits_ns`].
    pub(super) waits_ns: HashMap<u32, Vec<[u64; 2]>>,
}

impl<'s, 'a> Builder<'s, 'a> {
    /// With nothing that has run.
    pub fn new(selection: &'s Selection<'a>, grid: Grid) -> Self {
        let (weight, functions) =
            (selection.weight(), selection.catalog.functions().all().len() as u32);
        let drafts = vec![Draft::new("ran", weight.name(), weight.unit(), "")];
        let numbers = Numbers { functions, others: Vec::new(), by_name: HashMap::default() };
        Self { selection, grid, numbers, drafts, waits_ns: HashMap::default() }
    }

    /// Takes a trace's instructions. It must have been given this builder's grid before its first replay.
    pub fn add_trace(&mut self, traced: &mut Traced<'_, 'a>) -> Result<(), FlowError> {
        let ran = &mut self.drafts[0];
        ran.measure.second = Some(Second::Calls);
        if self.selection.profile.tracing().is_some_and(|tracing| tracing.kept() != Kept::Counts) {
            (ran.paths, ran.cells) = traced.weights(&mut self.numbers)?;
            return Ok(());
        }
        (ran.measure.is_timed, ran.measure.has_stacks) = (false, false);
        ran.measure.method =
            "Counts have neither stacks nor times; a trace without --counts or --memory has both."
                .into();
        let table = traced.functions(FunctionKey::Function)?;
        for row in &table.rows {
            let [KeyPart::Function(FunctionId(id))] = row.key[..] else { continue };
            let weights = ["instructions", "calls"]
                .map(|key| table.cell(row, key).number().unwrap_or(0.0) as u64);
            ran.cells.add(Weighed {
                node: ran.paths.child(ROOT, id),
                weights,
                ..Weighed::default()
            });
        }
        Ok(())
    }

    /// The rows of the threads that did anything, and each of the recording's threads' row. One that calls `exec` keeps its row.
    fn threads(&mut self) -> (Vec<Thread>, HashMap<u32, u32>) {
        let catalog = self.selection.catalog;
        let weighed = self
            .drafts
            .iter()
            .filter(|draft| draft.measure.has_stacks)
            .flat_map(|draft| draft.cells.threads());
        let mut by_id = BTreeMap::<_, Vec<u32>>::new();
        for id in HashSet::from_iter(weighed.chain(self.waits_ns.keys().copied())) {
            let track = track(catalog, id);
            by_id.entry((track.pid, track.tid)).or_default().push(id);
        }
        let (mut threads, mut rows) = (Vec::new(), HashMap::default());
        for ((pid, tid), ids) in by_id {
            let (latest, mut waits_ns) =
                (track(catalog, ids.iter().copied().max().unwrap_or(0)), Vec::<[u64; 2]>::new());
            for own in ids.iter().filter_map(|id| self.waits_ns.remove(id)) {
                waits_ns.resize(own.len(), [0; 2]);
                waits_ns
                    .as_flattened_mut()
                    .iter_mut()
                    .zip(own.as_flattened())
                    .for_each(|(sum, &ns)| *sum = sum.saturating_add(ns));
            }
            rows.extend(ids.into_iter().map(|id| (id, threads.len() as u32)));
            threads.push(Thread {
                pid,
                tid,
                process: latest.process_name.into(),
                name: latest.thread_name.into(),
                waits_ns,
            });
        }
        (threads, rows)
    }

    /// The explorer, unless there is nothing to explore.
    pub fn finish(self) -> Option<Explorer> {
        self.parts().map(|(explorer, ..)| explorer)
    }

    /// The same with the source and assembly of the costliest functions.
    pub fn finish_with_code(
        mut self,
        mut traced: Option<&mut Traced<'_, 'a>>,
        sources: &mut dyn Sources,
    ) -> Result<Option<Explorer>, FlowError> {
        if let Some(traced) = &mut traced {
            self.drafts[0].origins = traced.origins()?;
        }
        let selection = self.selection;
        let Some((mut explorer, origins, rows)) = self.parts() else { return Ok(None) };
        let mut annotator = Annotator { selection, sources, rows, steps: explorer.grid.steps };
        for (index, (measure, origins)) in explorer.measures.iter_mut().zip(origins).enumerate() {
            measure.code = match index {
                0 => annotator.what_ran(measure, origins, traced.take())?,
                _ => annotator.other(measure, origins),
            };
        }
        Ok(Some(explorer))
    }

    /// With each measure's origins, and each of the recording's threads' row.
    fn parts(mut self) -> Option<(Explorer, Vec<Origins<'a>>, HashMap<u32, u32>)> {
        let (threads, rows) = self.threads();
        let (known, others) = (self.selection.catalog.functions().all(), &self.numbers.others);
        let named = |number: u32| match known.get(number as usize) {
            Some(known) => (known.label.as_str(), known.module.as_deref()),
            None => (others[number as usize - known.len()].as_str(), None),
        };
        let finish = |(index, Draft { mut measure, paths, cells, origins }): (usize, Draft<'a>)| {
            let row = |thread| rows.get(&thread).copied().unwrap_or(0);
            measure.stacks =
                cells.finish(&paths, ROOMS[index.min(1)], &|number| named(number).0, &row);
            measure.method += &thinning(&measure);
            (index == 0 || !measure.stacks.cells.is_empty()).then_some((measure, origins))
        };
        let (measures, origins): (Vec<_>, Vec<_>) =
            self.drafts.into_iter().enumerate().filter_map(finish).unzip();
        let used =
            HashSet::from_iter(measures.iter().flat_map(|measure| used_functions(&measure.stacks)));
        let functions = used
            .into_iter()
            .map(|number| (number, (named(number).0.into(), named(number).1.map(Into::into))));
        let explorer = Explorer {
            functions: functions.collect(),
            grid: self.grid,
            threads,
            measures,
            filters: self.selection.profile.filter.options(),
            noise: None,
        };
        (!explorer.functions.is_empty()).then_some((explorer, origins, rows))
    }
}

fn used_functions(stacks: &Stacks) -> impl Iterator<Item = u32> {
    let unthinned = stacks.unthinned.iter().map(|&(function, _)| function);
    stacks.nodes[1..].iter().map(|&(_, function)| function).chain(unthinned)
}

/// A sentence on what was thinned, if anything was.
fn thinning(Measure { unit, stacks, .. }: &Measure) -> String {
    let floor = match unit.as_str() {
        _ if stacks.floor == 0 => return String::new(),
        "nanoseconds" => duration(stacks.floor),
        "bytes" => size(stacks.floor),
        other => counted(stacks.floor, other.trim_end_matches('s')),
    };
    format!(
        " To keep the page small, stacks with less than {floor} in a step of the timeline were thinned: a sample of them stands for all. The table of functions is not affected until you select something."
    )
}
