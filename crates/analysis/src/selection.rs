//! The part of a profile that the filters leave, which is what every view is made from.

use coreglass_model::event::{Counted, Mechanism, Sample, Source, Thread};
use coreglass_model::table::FoldedStack;
use foldhash::{HashMap, HashSet};

use crate::catalog::Catalog;
use crate::frames::{Frame, Frames};
use crate::profile::{Profile, SampleKey, Tally, WaitKey};

/// `--event` names nothing that the recording has.
#[derive(Debug, thiserror::Error)]
#[error("it has no event named {wanted}; its events are: {available}")]
pub struct UnknownEvent {
    wanted: String,
    available: String,
}

/// A profile with its filters applied.
pub struct Selection<'a> {
    pub(crate) profile: &'a Profile,
    pub(crate) catalog: &'a Catalog,
    pub(crate) frames: Frames<'a>,
    /// The sources reported on. There are several where each kind of core has its own.
    pub(crate) sources: Vec<&'a Source>,
    /// In a fixed order, so that sums come out the same each time.
    pub(crate) samples: Vec<(SampleKey, Tally)>,
    pub(crate) total: Tally,
    pub(crate) functions: Option<HashSet<&'a str>>,
    threads: Option<HashSet<u32>>,
    pub(crate) filter_warnings: Vec<String>,
}

impl<'a> Selection<'a> {
    /// Applies the profile's filter.
    pub fn new(profile: &'a Profile) -> Result<Self, UnknownEvent> {
        let mut selection = Self {
            profile,
            catalog: &profile.catalog,
            frames: Frames::new(&profile.catalog, profile.filter.inlined),
            sources: choose_sources(profile)?,
            samples: Vec::new(),
            total: Tally::default(),
            functions: None,
            threads: None,
            filter_warnings: Vec::new(),
        };
        selection.match_threads();
        selection.match_functions();
        selection.samples = selection.samples_where(|source| selection.reports_on(source));
        selection.samples.iter().for_each(|&(_, tally)| selection.total += tally);
        Ok(selection)
    }

    /// How much of the recording the window of time covers.
    pub fn selected_ns(&self) -> u64 {
        let window = &self.profile.filter.window_ns;
        self.profile.end_ns.min(window.end).saturating_sub(window.start)
    }

    /// What it selects from.
    pub fn profile(&self) -> &'a Profile {
        self.profile
    }

    /// Each distinct stack under its thread's name, in alphabetical order.
    pub fn folded(&self) -> Vec<FoldedStack<'a>> {
        let mut counts: HashMap<Vec<&str>, u64> = HashMap::default();
        self.for_each_stack(|key, frames, tally| {
            let names = frames.iter().rev().map(|frame| frame.name);
            *counts
                .entry([self.catalog.thread_name(key.thread)].into_iter().chain(names).collect())
                .or_default() += tally.count;
        });
        let mut folded: Vec<_> =
            counts.into_iter().map(|(frames, count)| FoldedStack { frames, count }).collect();
        folded.sort();
        folded
    }

    /// A sample's thread, and its stack innermost first, if the filters let it through.
    pub fn stack_of(
        &self,
        sample: &Sample,
        frames: &mut Vec<Frame<'a>>,
    ) -> Option<(&'a str, Option<&'a Thread>)> {
        let is_wanted = self.reports_on(sample.source)
            && self.has_thread(sample.thread)
            && self.profile.filter.window_ns.contains(&sample.time_ns);
        is_wanted.then(|| self.frames.of_sample(&sample.into(), frames))?;
        let thread =
            (self.catalog.thread_name(sample.thread), self.catalog.threads.get(&sample.thread));
        self.has_stack(frames).then_some(thread)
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

    pub(crate) fn has_stack(&self, frames: &[Frame]) -> bool {
        self.functions
            .as_ref()
            .is_none_or(|names| frames.iter().any(|frame| names.contains(frame.name)))
    }

    /// Innermost first; empty if the stack was not caught.
    pub(crate) fn wait_frames(&self, key: &WaitKey) -> Vec<Frame<'a>> {
        let mut frames = Vec::new();
        self.frames.add_stack(key.stack, key.cut, &mut frames);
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
                self.filter_warnings.push(format!(
                    "no thread has the id or name {wanted}; --view functions --by thread lists them"
                ));
            }
            self.threads.get_or_insert_default().extend(ids);
        }
    }

    /// An exact name wins; failing that, a name matches every function that contains it.
    fn match_functions(&mut self) {
        if self.profile.filter.functions.is_empty() {
            return;
        }
        let (mut names, mut frames) = (HashSet::default(), Vec::new());
        for key in self.profile.samples.keys() {
            self.frames.of_sample(key, &mut frames);
            names.extend(frames.iter().map(|frame| frame.name));
        }
        names.extend(
            self.profile.waits.keys().flat_map(|key| self.wait_frames(key)).map(|frame| frame.name),
        );
        for key in self.profile.memory.sampled.keys() {
            names.extend(self.frames.at(key.sample.leaf).iter().map(|frame| frame.name));
        }
        names.extend(self.profile.enclaves.names());
        if self.profile.tracing().is_some() {
            names.extend(self.catalog.function_names(self.profile.filter.inlined));
        }
        let matched = self.functions.insert(HashSet::default());
        for wanted in &self.profile.filter.functions {
            if let Some(&exact) = names.get(wanted.as_str()) {
                matched.insert(exact);
                continue;
            }
            let part = wanted.trim().to_lowercase();
            let mut near: Vec<&str> =
                names.iter().copied().filter(|name| name.to_lowercase().contains(&part)).collect();
            near.sort_unstable();
            self.filter_warnings.push(match near[..] {
                [] => format!("no function that was seen has {wanted} in its name"),
                [only] => format!("no function is named {wanted}, so {only} was taken"),
                [first, ..] => format!("no function is named {wanted}, so {first} and {} more that contain it were taken", near.len() - 1),
            });
            matched.extend(near);
        }
    }
}

/// Those that `--event` names; else those that the view needs; else those that measure time;
/// else the one with most samples.
fn choose_sources(profile: &Profile) -> Result<Vec<&Source>, UnknownEvent> {
    let all = || profile.catalog.sources.values();
    let those = |wanted: &dyn Fn(&Source) -> bool| {
        Some(all().filter(|&source| wanted(source)).collect::<Vec<_>>())
            .filter(|found| !found.is_empty())
    };
    if let Some(wanted) = &profile.filter.event {
        let found = those(&|source| source.name == *wanted)
            .or_else(|| those(&|source| source.name.split(['/', ':']).any(|part| part == wanted)));
        let available = || all().map(|source| source.name.as_str()).collect::<Vec<_>>().join(", ");
        let available =
            || Some(available()).filter(|names| !names.is_empty()).unwrap_or("none".into());
        return found
            .ok_or_else(|| UnknownEvent { wanted: wanted.clone(), available: available() });
    }
    let busiest =
        || all().max_by_key(|source| profile.sample_counts.get(&source.id)).into_iter().collect();
    Ok(those(&|source| profile.is_for_accesses && profile.memory.sources.contains(&source.id))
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
