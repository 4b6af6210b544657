//! The Firefox Profiler's processed format. Each module is a category, and waits are markers.

use std::io::{self, Write};
use std::ops::Range;
use std::time::Duration;

use coreglass_model::text::printable;
use coreglass_model::timeline::Track;
use foldhash::HashMap;
use fxprof_processed_profile::{
    CategoryColor, CategoryHandle, CpuDelta, Frame, FrameFlags, FrameInfo, MarkerLocations,
    MarkerTiming, ProcessHandle, Profile, ReferenceTimestamp, SamplingInterval, StaticSchemaMarker,
    StaticSchemaMarkerField, StringHandle, ThreadHandle, Timestamp,
};

const COLOURS: [CategoryColor; 7] = {
    use CategoryColor::{Blue, Brown, Green, LightBlue, LightGreen, Purple, Yellow};
    [Yellow, Blue, Green, Purple, LightBlue, LightGreen, Brown]
};
/// The format has no room for more, so later modules go under `Other`.
const MOST_CATEGORIES: usize = 60_000;
/// A sample's weight has 31 bits, so a heavier one is repeated, but not without end.
const MOST_REPEATS: usize = 4096;

/// Gathers a profile.
pub struct Writer {
    profile: Profile,
    interval_ns: u64,
    processes: HashMap<u32, ProcessHandle>,
    /// Each with what rounding has left over of its weights.
    threads: HashMap<(u32, u32), (ThreadHandle, f64)>,
    categories: HashMap<String, CategoryHandle>,
    /// The category of the first function that had each name. The viewer knows functions by name alone.
    namesakes: HashMap<StringHandle, CategoryHandle>,
}

struct Wait(StringHandle);

impl StaticSchemaMarker for Wait {
    const UNIQUE_MARKER_TYPE_NAME: &str = "Wait";
    const LOCATIONS: MarkerLocations =
        MarkerLocations::MARKER_CHART.union(MarkerLocations::MARKER_TABLE);
    const FIELDS: &[StaticSchemaMarkerField] = &[];

    fn name(&self, _: &mut Profile) -> StringHandle {
        self.0
    }

    fn category(&self, _: &mut Profile) -> CategoryHandle {
        CategoryHandle::OTHER
    }

    fn string_field_value(&self, _: u32) -> StringHandle {
        self.0
    }

    fn number_field_value(&self, _: u32) -> f64 {
        0.0
    }
}

impl Writer {
    /// For a run of `target`, with samples that are about `interval_ns` apart.
    pub fn new(target: &str, started_unix_ns: u64, interval_ns: u64) -> Self {
        let start = ReferenceTimestamp::from_duration_since_unix_epoch(Duration::from_nanos(
            started_unix_ns,
        ));
        let mut profile = Profile::new(
            &printable(target),
            start,
            SamplingInterval::from_nanos(interval_ns.max(1)),
        );
        profile.set_symbolicated(true);
        let (processes, threads, categories, namesakes) = Default::default();
        Self { profile, interval_ns, processes, threads, categories, namesakes }
    }

    /// A thread that calls `exec` goes by its latest name.
    fn thread(
        &mut self,
        Track { pid, tid, process_name, thread_name, .. }: Track,
        time: Timestamp,
    ) -> &mut (ThreadHandle, f64) {
        let thread = self.threads.entry((pid, tid)).or_insert_with(|| {
            let process = *self
                .processes
                .entry(pid)
                .or_insert_with(|| self.profile.add_process(&printable(process_name), pid, time));
            (self.profile.add_thread(process, tid, time, pid == tid), 0.5)
        });
        self.profile.set_thread_name(thread.0, &printable(thread_name));
        thread
    }

    fn frame(&mut self, name: &str, module: Option<&str>) -> FrameInfo {
        let category = match module.map(|module| (module, self.categories.get(module))) {
            Some((_, Some(&known))) => known,
            Some((module, None)) if self.categories.len() < MOST_CATEGORIES => {
                let colour = if module == "[kernel]" {
                    CategoryColor::Orange
                } else {
                    COLOURS[self.categories.len() % COLOURS.len()]
                };
                *self
                    .categories
                    .entry(module.into())
                    .or_insert(self.profile.add_category(&printable(module), colour))
            }
            _ => CategoryHandle::OTHER,
        };
        let mut label = self.profile.intern_string(&printable(name));
        if *self.namesakes.entry(label).or_insert(category) != category {
            label = self
                .profile
                .intern_string(&printable(&format!("{name} ({})", module.unwrap_or("other"))));
        }
        FrameInfo {
            frame: Frame::Label(label),
            category_pair: category.into(),
            flags: FrameFlags::empty(),
        }
    }

    /// `stack` has names and modules, outermost first. It stands for so many samples, and for `cpu_ns`.
    pub fn add_sample<'n>(
        &mut self,
        track: Track,
        time_ns: u64,
        stack: impl Iterator<Item = (&'n str, Option<&'n str>)>,
        samples: f64,
        cpu_ns: u64,
    ) {
        let (time, frames) = (
            Timestamp::from_nanos_since_reference(time_ns),
            Vec::from_iter(stack.map(|(name, module)| self.frame(name, module))),
        );
        let (thread, left_over) = self.thread(track, time);
        let (thread, mut weight) = (*thread, (*left_over + samples) as u64);
        *left_over = (*left_over + samples).fract();
        let (stack, mut cpu_ns) =
            (self.profile.intern_stack_frames(thread, frames.into_iter()), cpu_ns);
        for _ in 0..MOST_REPEATS {
            let part = i32::try_from(weight).unwrap_or(i32::MAX);
            self.profile.add_sample(
                thread,
                time,
                stack,
                CpuDelta::from_nanos(std::mem::take(&mut cpu_ns)),
                part,
            );
            weight -= part as u64;
            if weight == 0 {
                break;
            }
        }
    }

    /// A wait that is shorter than the time between samples is left out, as a busy server has millions.
    pub fn add_wait(&mut self, track: Track, span_ns: Range<u64>, is_preempted: bool) {
        if span_ns.end.saturating_sub(span_ns.start) >= self.interval_ns {
            let [start, end] =
                [span_ns.start, span_ns.end].map(Timestamp::from_nanos_since_reference);
            let (thread, name) = (
                self.thread(track, start).0,
                self.profile.intern_string(if is_preempted { "Preempted" } else { "Blocked" }),
            );
            self.profile.add_marker(thread, MarkerTiming::Interval(start, end), Wait(name));
        }
    }

    /// As JSON.
    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        Ok(serde_json::to_writer(out, &self.profile)?)
    }
}
