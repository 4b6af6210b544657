//! The part of a profile that the filters leave, which is what every view is made from.

use coreglass_model::caveat::Caveat;
use coreglass_model::event::{Counted, Cut, Mechanism, Sample, Source, Thread};
use coreglass_model::order::Order;
use coreglass_model::stacks::{FunctionId, Stack};
use foldhash::HashSet;

use crate::catalog::{Address, Catalog};
use crate::frames::{Frame, Frames};
use crate::profile::Profile;
use crate::samples::{SampleKey, Tally};

/// `--event` names an event that the recording does not have.
#[derive(Debug, thiserror::Error)]
#[error("it has no event named {wanted}; its events are: {available}")]
pub struct NoSuchEvent {
    wanted: String,
    available: String,
}

/// A profile with its filters applied.
pub struct Selection<'a> {
    /// What it selects from.
    pub profile: &'a Profile,
    /// That profile's definitions.
    pub catalog: &'a Catalog,
    pub(crate) frames: Frames<'a>,
    /// The sources reported on. There are several where each kind of core has its own.
    pub(crate) sources: Vec<&'a Source>,
    /// In a fixed order, so that sums come out the same each time.
    pub(crate) samples: Vec<(SampleKey, Tally)>,
    pub(crate) total: Tally,
    pub(crate) functions: Option<HashSet<FunctionId>>,
    /// The other names that the function filter passes.
    other_names: HashSet<&'a str>,
    threads: Option<HashSet<u32>>,
    pub(crate) filter_caveats: Vec<Caveat>,
}

impl<'a> Selection<'a> {
    /// Applies the profile's filter. The function filter may also pick from `other_names`.
    pub fn new(profile: &'a Profile, other_names: &[&'a str]) -> Result<Self, NoSuchEvent> {
        let mut selection = Self {
            profile,
            catalog: &profile.catalog,
            frames: Frames::new(&profile.catalog, profile.filter.inlined)
                .folding(!profile.filter.interpreter),
            sources: choose_sources(profile)?,
            samples: Vec::new(),
            total: Tally::default(),
            functions: None,
            other_names: HashSet::default(),
            threads: None,
            filter_caveats: Vec::new(),
        };
        selection.match_threads();
        selection.match_functions(other_names);
        selection.samples = selection.samples_where(|source| selection.reports_on(source));
        selection.samples.iter().for_each(|&(_, tally)| selection.total += tally);
        Ok(selection)
    }

    /// How much of the recording the window of time covers.
    pub fn selected_ns(&self) -> u64 {
        let window = &self.profile.filter.window_ns;
        self.profile.end_ns.min(window.end).saturating_sub(window.start)
    }

    /// Whether the function filter passes one of the other names.
    pub fn has_name(&self, name: &str) -> bool {
        self.functions.is_none() || self.other_names.contains(name)
    }

    /// The function that holds an address, with its line there.
    pub fn frame_at(&self, address: Address) -> Frame<'a> {
        self.frames.at(address).last().copied().unwrap_or_default()
    }

    /// Visits each distinct sample's stack.
    pub fn stacks<E>(
        &self,
        mut visit: impl FnMut(Stack<'_, 'a>) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut frames = Vec::new();
        self.samples.iter().try_for_each(|(key, tally)| {
            self.frames.of_sample(key, &mut frames);
            let (thread, weight) = (self.catalog.thread_name(key.thread), tally.weight as u64);
            visit(Stack { thread, frames: &frames, samples: Some(tally.count), weight })
        })
    }

    /// A sample's thread, and its stack innermost first, if the filters let it through.
    pub fn stack_of(
        &self,
        sample: &Sample,
        frames: &mut Vec<Frame<'a>>,
    ) -> Option<(&'a str, Option<&'a Thread>)> {
        self.has_sample(sample).then(|| self.frames.of_sample(&sample.into(), frames))?;
        let thread =
            (self.catalog.thread_name(sample.thread), self.catalog.threads.get(&sample.thread));
        self.has_stack(frames).then_some(thread)
    }

    /// Whether all filters but that of functions let a sample through.
    pub(crate) fn has_sample(&self, sample: &Sample) -> bool {
        self.reports_on(sample.source)
            && self.has_thread(sample.thread)
            && self.profile.filter.window_ns.contains(&sample.time_ns)
    }

    /// Visits each distinct sample with its frames, innermost first.
    pub(crate) fn for_each_stack(&self, mut visit: impl FnMut(&SampleKey, &[Frame<'a>], Tally)) {
        let mut frames = Vec::new();
        for (key, tally) in &self.samples {
            self.frames.of_sample(key, &mut frames);
            visit(key, &frames, *tally);
        }
    }

    /// If the recording has lost its sources' definitions, every sample is reported on.
    pub(crate) fn reports_on(&self, source: u32) -> bool {
        self.sources.is_empty() || self.sources.iter().any(|chosen| chosen.id == source)
    }

    /// Whether the filter lets a thread through, by its id in the recording.
    pub fn has_thread(&self, thread: u32) -> bool {
        self.threads.as_ref().is_none_or(|threads| threads.contains(&thread))
    }

    /// Whether `--function` names a frame's function.
    pub fn is_named_by_filter(&self, frame: &Frame) -> bool {
        self.functions.as_ref().is_some_and(|wanted| wanted.contains(&frame.function))
    }

    pub(crate) fn has_stack(&self, frames: &[Frame]) -> bool {
        self.functions
            .as_ref()
            .is_none_or(|wanted| frames.iter().any(|frame| wanted.contains(&frame.function)))
    }

    /// Those of a node, innermost first; none for a stack that was not caught.
    pub(crate) fn stack_frames(&self, stack: u32, cut: Cut) -> Vec<Frame<'a>> {
        let mut frames = Vec::new();
        self.frames.add_stack(stack, cut, &mut frames);
        frames
    }

    /// The samples of some sources that pass the thread and function filters.
    pub(crate) fn samples_where(&self, wanted: impl Fn(u32) -> bool) -> Vec<(SampleKey, Tally)> {
        let mut frames = Vec::new();
        let mut passes = |key: &SampleKey| {
            self.functions.is_none() || {
                self.frames.of_sample(key, &mut frames);
                self.has_stack(&frames)
            }
        };
        let all = self.profile.samples.iter().map(|(key, tally)| (*key, *tally));
        let mut samples: Vec<_> = all
            .filter(|(key, _)| wanted(key.source) && self.has_thread(key.thread) && passes(key))
            .collect();
        samples.sort_unstable_by_key(|&(key, _)| key);
        samples
    }

    fn match_threads(&mut self) {
        for wanted in &self.profile.filter.threads {
            let all = self.catalog.threads.values();
            let ids: Vec<_> = all
                .filter(|t| t.name == *wanted || wanted.trim().parse() == Ok(t.tid))
                .map(|t| t.id)
                .collect();
            if ids.is_empty() {
                self.filter_caveats.push(Caveat::NoSuchThread { wanted: wanted.clone() });
            }
            self.threads.get_or_insert_default().extend(ids);
        }
    }

    /// The functions that the filter can choose among.
    fn seen_functions(&self) -> HashSet<FunctionId> {
        let (mut seen, mut frames) = (HashSet::default(), Vec::new());
        let mut add = |frames: &[Frame]| seen.extend(frames.iter().map(|frame| frame.function));
        for key in self.profile.samples.keys() {
            self.frames.of_sample(key, &mut frames);
            add(&frames);
        }
        self.profile.waits.keys().for_each(|key| add(&self.stack_frames(key.stack, key.cut)));
        self.profile.heaps.stacks().for_each(|(stack, cut)| add(&self.stack_frames(stack, cut)));
        self.profile.memory.sampled.keys().for_each(|key| add(&self.frames.at(key.sample.leaf)));
        if self.profile.tracing().is_some() {
            seen.extend(
                self.catalog.symbols().keys().map(|&start| self.catalog.function_id(start)),
            );
            let inlined =
                self.catalog.lines.inlined().into_iter().filter(|_| self.profile.filter.inlined);
            seen.extend(
                inlined.map(|(module, text)| self.catalog.functions().of_inlined(module, text.id)),
            );
        }
        seen
    }

    /// An exact name wins; failing that, a name matches every function that contains it.
    fn match_functions(&mut self, other_names: &[&'a str]) {
        if self.profile.filter.functions.is_empty() {
            return;
        }
        let seen =
            self.seen_functions().into_iter().map(|id| (id, self.catalog.functions().get(id)));
        let seen = Vec::from_iter(seen);
        let matched = self.functions.insert(HashSet::default());
        for wanted in &self.profile.filter.functions {
            let is_exact = seen.iter().any(|(_, known)| known.is_called(wanted))
                || other_names.contains(&wanted.as_str());
            let part = wanted.trim().to_lowercase();
            let mut near = Vec::new();
            let mut takes = |name: &'a str, is_called: bool| {
                let is_near = !is_exact && name.to_lowercase().contains(&part);
                near.extend(is_near.then_some(name));
                is_called || is_near
            };
            let functions =
                seen.iter().filter(|(_, known)| takes(&known.label, known.is_called(wanted)));
            matched.extend(functions.map(|&(id, _)| id));
            self.other_names.extend(other_names.iter().filter(|&name| takes(name, name == wanted)));
            near.order();
            near.dedup();
            let wanted = wanted.clone();
            self.filter_caveats.extend(match &near[..] {
                _ if is_exact => None,
                [] => Some(Caveat::NoSuchFunction { wanted }),
                [first, others @ ..] => Some(Caveat::FunctionGuessed {
                    wanted,
                    first: (*first).into(),
                    others: others.len() as u64,
                }),
            });
        }
    }
}

/// Those that `--event` names; else those that the view needs; else those that measure time;
/// else the one with most samples.
fn choose_sources(profile: &Profile) -> Result<Vec<&Source>, NoSuchEvent> {
    let all = || profile.catalog.sources.values();
    let those = |wanted: &dyn Fn(&Source) -> bool| {
        Some(all().filter(|&source| wanted(source)).collect::<Vec<_>>())
            .filter(|found| !found.is_empty())
    };
    if let Some(wanted) = &profile.filter.event {
        let found = those(&|source| source.name == *wanted).or_else(|| {
            those(&|source| source.name.split(['/', ':', ',']).any(|part| part == wanted))
        });
        let available = || all().map(|source| source.name.as_str()).collect::<Vec<_>>().join(", ");
        let available =
            || Some(available()).filter(|names| !names.is_empty()).unwrap_or("none".into());
        return found.ok_or_else(|| NoSuchEvent { wanted: wanted.clone(), available: available() });
    }
    let busiest =
        || all().max_by_key(|source| profile.sample_counts.get(&source.id)).into_iter().collect();
    Ok(those(&|source| {
        profile.detail.is_for_accesses && profile.memory.sources.contains(&source.id)
    })
    .or_else(|| those(&|source| source.counted() == Counted::Cycles))
    .or_else(|| those(&|source| source.counted() == Counted::Nanoseconds))
    .unwrap_or_else(busiest))
}

/// How the sources take samples, in a few words.
pub fn describe_sources(sources: &[&Source]) -> String {
    let Some(first) = sources.first() else { return "samples".into() };
    let names =
        sources.iter().take(8).map(|source| source.name.as_str()).collect::<Vec<_>>().join(" and ");
    let kind = match first.mechanism() {
        Mechanism::Timer => format!("timer samples ({names})"),
        Mechanism::Hardware => format!("hardware samples ({names})"),
        Mechanism::KernelEvent => format!("kernel event samples ({names})"),
        Mechanism::Ptrace => "ptrace samples".into(),
    };
    let rate = if first.rate_hz > 0 { format!(" at {} Hz", first.rate_hz) } else { String::new() };
    let scope = if sources.iter().any(|source| source.includes_kernel) {
        "user and kernel code"
    } else {
        "user code only"
    };
    format!("{kind}{rate}, {scope}")
}
