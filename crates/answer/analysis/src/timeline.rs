//! Turns samples and waits into slices on each thread's track.
//!
//! A sample's stack is taken to hold until the thread's next sample or wait, or for the time that
//! its weight stands for if nothing follows soon. Neighbours that share callers share those callers' slices.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::io;

use coreglass_model::event::{Event, Wait};
use coreglass_model::order::Order;
use coreglass_model::timeline::{TimelineSink, Track};
use coreglass_model::units::{MILLISECOND, SECOND};
use foldhash::HashMap;

use crate::Selection;
use crate::catalog::Catalog;
use crate::frames::{Frame, Named};
use crate::samples::SampleKey;
use crate::waits::{OpenWaits, span_within};

/// Perfetto silently drops slices that are nested deeper than 511.
pub const MAX_DEPTH: usize = 500;
/// Lower ids are left to the arrows between enclave calls.
const FIRST_ARROW: u64 = 1 << 62;
/// The recorder holds samples back for less than this while it weighs them, but writes waits at once.
const DISORDER_NS: u64 = 6 * SECOND;

/// A thread's track, under its process's latest name.
pub fn track(catalog: &Catalog, id: u32) -> Track<'_> {
    let (pid, tid) = catalog.threads.get(&id).map_or((0, 0), |thread| (thread.pid, thread.tid));
    let leader = catalog.leaders.get(&pid).copied().unwrap_or(id);
    Track {
        id,
        pid,
        tid,
        process_name: catalog.thread_name(leader),
        thread_name: catalog.thread_name(id),
        parent: None,
    }
}

/// Replays a recording's events, a second time, into a sink.
pub struct Timeline<'s, 'a> {
    selection: &'s Selection<'a>,
    sink: &'s mut dyn TimelineSink,
    interval_ns: u64,
    /// The time that a unit of weight stands for.
    weight_ns: f64,
    /// A thread that calls `exec` gets a new id in the recording, but stays on its track.
    latest_ids: HashMap<(u32, u32), u32>,
    tracks: BTreeMap<u32, OpenSlices<'a>>,
    open_waits: OpenWaits,
    /// What is yet to be put in order, each with its time, which for a wait is its end.
    pending: Vec<(u64, Observation)>,
    /// All that is before this time has been shown.
    shown_ns: u64,
    frames: Vec<Frame<'a>>,
    arrows: u64,
}

enum Observation {
    Sample(SampleKey, u64),
    Wait(Wait),
    /// A thread releases a lock that another waits for, which starts the arrow with this id.
    Release(u32, u64),
    /// The other wakes, where that arrow ends.
    Wake(u32, u64),
}

#[derive(Default)]
struct OpenSlices<'a> {
    names: Vec<Named<'a>>,
    /// Nothing may be placed before this time.
    written_ns: u64,
    /// When they end, unless something follows within an interval of that.
    until_ns: u64,
    /// How many of them belong to the last sample, and so go on through a preemption.
    running: usize,
}

impl<'s, 'a> Timeline<'s, 'a> {
    /// `selection` must come from the same events.
    pub fn new(selection: &'s Selection<'a>, sink: &'s mut dyn TimelineSink) -> Self {
        let rate_hz = selection.sources.first().map_or(0, |source| source.rate_hz);
        let interval_ns = SECOND.checked_div(rate_hz).unwrap_or(MILLISECOND).max(1);
        Self {
            selection,
            sink,
            interval_ns,
            weight_ns: selection
                .weight_ns()
                .unwrap_or(interval_ns as f64 / selection.usual_weight()),
            latest_ids: selection
                .catalog
                .threads
                .values()
                .map(|t| ((t.pid, t.tid), t.id))
                .collect(),
            tracks: BTreeMap::new(),
            open_waits: OpenWaits::default(),
            pending: Vec::new(),
            shown_ns: 0,
            frames: Vec::new(),
            arrows: FIRST_ARROW,
        }
    }

    /// A thread's track, and the sink, which knows that track by now: for one who adds tracks under it.
    pub fn track_for(&mut self, thread: u32) -> io::Result<(u32, &mut dyn TimelineSink)> {
        let track = self.track_of(thread);
        self.introduce(track)?;
        Ok((track, self.sink))
    }

    /// Takes the next event.
    pub fn add(&mut self, event: &Event) -> io::Result<()> {
        let (time_ns, observation) = match event {
            Event::Sample(sample) if self.selection.has_sample(sample) => {
                (sample.time_ns, Observation::Sample(sample.into(), sample.weight))
            }
            Event::Wait(wait) => match self.open_waits.push(*wait) {
                Some(wait) => (span_within(&wait, &(0..u64::MAX)).end, Observation::Wait(wait)),
                None => return Ok(()),
            },
            _ => return Ok(()),
        };
        self.pending.push((time_ns, observation));
        if let Event::Wait(wait @ Wait { waker: 1.., .. }) = event {
            self.add_arrow(wait, time_ns);
        }
        match time_ns.saturating_sub(self.shown_ns) > 2 * DISORDER_NS {
            true => self.show_until(time_ns - DISORDER_NS),
            false => Ok(()),
        }
    }

    fn add_arrow(&mut self, wait: &Wait, end_ns: u64) {
        let (selection, start_ns) =
            (self.selection, end_ns.saturating_sub(wait.waker_lead_ns.saturating_add(1)));
        let is_shown =
            [(wait.waker, start_ns), (wait.thread, end_ns)].iter().all(|(thread, time_ns)| {
                selection.has_thread(*thread)
                    && selection.profile.filter.window_ns.contains(time_ns)
            });
        if is_shown && selection.functions.is_none() {
            self.arrows += 1;
            self.pending.push((start_ns, Observation::Release(wait.waker, self.arrows)));
            self.pending.push((end_ns, Observation::Wake(wait.thread, self.arrows)));
        }
    }

    /// A slice of no length, at which an arrow starts or ends.
    fn pin(&mut self, thread: u32, time_ns: u64, (arrow, ends): (u64, bool)) -> io::Result<()> {
        let track = self.track_of(thread);
        self.introduce(track)?;
        let open = self.tracks.entry(track).or_default();
        if time_ns > open.until_ns.saturating_add(self.interval_ns) {
            open.close_to(0, open.until_ns, track, self.sink)?;
        }
        open.written_ns = open.written_ns.max(time_ns);
        self.sink.arrow(arrow, ends);
        self.sink.begin(
            track,
            open.written_ns,
            if ends { "[woken]" } else { "[releases lock]" },
        )?;
        self.sink.end(track, open.written_ns)
    }

    fn show_until(&mut self, end_ns: u64) -> io::Result<()> {
        self.pending.order_by_key(|&(time_ns, _)| time_ns);
        let later = self.pending.partition_point(|&(time_ns, _)| time_ns <= end_ns);
        let later = self.pending.split_off(later);
        self.shown_ns = end_ns;
        std::mem::replace(&mut self.pending, later).iter().try_for_each(|pending| match pending {
            (time_ns, Observation::Sample(key, weight)) => self.sample(*time_ns, key, *weight),
            (_, Observation::Wait(wait)) => self.wait(wait),
            &(time_ns, Observation::Release(thread, arrow)) => {
                self.pin(thread, time_ns, (arrow, false))
            }
            &(time_ns, Observation::Wake(thread, arrow)) => {
                self.pin(thread, time_ns, (arrow, true))
            }
        })
    }

    fn introduce(&mut self, thread: u32) -> io::Result<()> {
        if let Entry::Vacant(entry) = self.tracks.entry(thread) {
            entry.insert(OpenSlices::default());
            self.sink.track(track(self.selection.catalog, thread))?;
        }
        Ok(())
    }

    /// Closes every slice.
    pub fn finish(mut self) -> io::Result<()> {
        self.show_until(u64::MAX)?;
        for wait in self.open_waits.close_all(self.selection.profile.end_ns) {
            self.wait(&wait)?;
        }
        for (&thread, open) in &mut self.tracks {
            open.close_to(0, open.until_ns, thread, self.sink)?;
        }
        Ok(())
    }

    fn sample(&mut self, time_ns: u64, sample: &SampleKey, weight: u64) -> io::Result<()> {
        let selection = self.selection;
        selection.frames.of_sample(sample, &mut self.frames);
        if !selection.has_stack(&self.frames) {
            return Ok(());
        }
        let names: Vec<_> = self.frames.iter().rev().take(MAX_DEPTH).map(Named::from).collect();
        let length_ns = (weight.max(1) as f64 * self.weight_ns).round() as u64;
        let span = time_ns..time_ns.saturating_add(length_ns.max(1));
        self.show(self.track_of(sample.thread), span, |_| (names.len(), names))
    }

    fn wait(&mut self, wait: &Wait) -> io::Result<()> {
        let selection = self.selection;
        let span = span_within(wait, &selection.profile.filter.window_ns);
        let frames = selection.stack_frames(wait.stack, wait.cut());
        if span.is_empty() || !selection.has_thread(wait.thread) || !selection.has_stack(&frames) {
            return Ok(());
        }
        let (track, end_ns) = (self.track_of(wait.thread), span.end);
        self.show(track, span, |running| {
            if wait.preempted {
                (running.len(), [running, &[Named::other("[preempted]")]].concat())
            } else {
                (
                    0,
                    frames
                        .iter()
                        .rev()
                        .take(MAX_DEPTH)
                        .map(Named::from)
                        .chain([Named::other("[blocked]")])
                        .collect(),
                )
            }
        })?;
        // Its end is exact. A preempted thread goes on where it was; a woken one is anywhere.
        let open = self.tracks.entry(track).or_default();
        open.close_to(open.running, end_ns, track, self.sink)
    }

    fn track_of(&self, thread: u32) -> u32 {
        self.selection
            .catalog
            .threads
            .get(&thread)
            .map_or(thread, |t| self.latest_ids[&(t.pid, t.tid)])
    }

    /// `stack` gets the names that are running, and gives how many of its own are, and all of them.
    fn show(
        &mut self,
        thread: u32,
        span: std::ops::Range<u64>,
        stack: impl FnOnce(&[Named<'a>]) -> (usize, Vec<Named<'a>>),
    ) -> io::Result<()> {
        self.introduce(thread)?;
        let open = self.tracks.entry(thread).or_default();
        if span.start > open.until_ns.saturating_add(self.interval_ns) {
            open.close_to(0, open.until_ns, thread, self.sink)?;
        }
        let (running, names) = stack(&open.names);
        let shared = open.names.iter().zip(&names).take_while(|(a, b)| a == b).count();
        open.close_to(shared, span.start, thread, self.sink)?;
        for Named { name, .. } in &names[shared..] {
            self.sink.begin(thread, open.written_ns, name)?;
        }
        (open.names, open.running, open.until_ns) = (names, running, span.end);
        Ok(())
    }
}

impl OpenSlices<'_> {
    fn close_to(
        &mut self,
        depth: usize,
        time_ns: u64,
        track: u32,
        sink: &mut dyn TimelineSink,
    ) -> io::Result<()> {
        self.written_ns = self.written_ns.max(time_ns);
        self.names.drain(depth..).try_for_each(|_| sink.end(track, self.written_ns))
    }
}
