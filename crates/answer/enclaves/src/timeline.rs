//! Puts each thread's calls on a track of their own, under the one that has its samples.

use std::collections::BTreeMap;
use std::io;

use coreglass_model::caveat::Caveat;
use coreglass_model::crossing::{Call, Step, StepReader};
use coreglass_model::event::Crossings;
use coreglass_model::timeline::{TimelineSink, Track};

use super::Crossed;
use coreglass_analysis::histogram::Histogram;
use coreglass_analysis::timeline::{MAX_DEPTH, track};

/// It tells the id of such a track from the thread's.
const LANE: u32 = 1 << 31;
/// Marks of exits and page loads may take up one part in this many of the budget.
const MARK_SHARE: u64 = 10;

#[derive(Default)]
struct OpenCalls {
    open: Vec<(Call, u64)>,
    /// How many of them have been begun in the sink. One is begun once it is known to be kept.
    begun: usize,
}

/// The tracks of enclave calls, as they are written.
pub struct CallTracks<'a, 'p> {
    reader: StepReader,
    stacks: BTreeMap<u32, OpenCalls>,
    painter: Painter<'a, 'p>,
}

struct Painter<'a, 'p> {
    crossed: Crossed<'a, 'p>,
    floor_ns: u64,
    marks_left: u64,
    too_short: u64,
    marks_dropped: u64,
}

impl<'a, 'p> CallTracks<'a, 'p> {
    /// The floor is raised until there are no more than `most` slices.
    pub fn new(crossed: Crossed<'a, 'p>, floor_ns: u64, most: u64) -> Self {
        let (mut lengths, mut marks) = (Histogram::default(), 0u64);
        for (_, stats) in crossed.shown() {
            lengths.merge(&stats.lengths.histogram);
            marks = marks.saturating_add(stats.exits).saturating_add(stats.page_ins);
        }
        let marks_left = marks.min(most / MARK_SHARE);
        let floor_ns = floor_ns.max(lengths.floor_for(most - marks_left));
        let painter = Painter { crossed, floor_ns, marks_left, too_short: 0, marks_dropped: 0 };
        Self { reader: StepReader::default(), stacks: BTreeMap::new(), painter }
    }

    /// `parent` is the track of the thread, which the sink must know.
    pub fn add(
        &mut self,
        crossings: &Crossings,
        parent: u32,
        sink: &mut dyn TimelineSink,
    ) -> io::Result<()> {
        let thread = crossings.thread;
        if !self.stacks.contains_key(&thread) {
            let of_thread = track(self.painter.crossed.selection.catalog, thread);
            sink.track(Track {
                id: thread ^ LANE,
                thread_name: "enclave calls",
                parent: Some(parent),
                ..of_thread
            })?;
        }
        let stack = self.stacks.entry(thread).or_default();
        (self.reader.steps(crossings))
            .try_for_each(|(time_ns, step)| self.painter.take(thread, stack, time_ns, step, sink))
    }

    /// Ends the open calls with the recording, and says what was left out.
    pub fn finish(mut self, sink: &mut dyn TimelineSink) -> io::Result<Vec<Caveat>> {
        let end_ns = self.painter.crossed.selection.profile.end_ns;
        for (&thread, stack) in &mut self.stacks {
            self.painter.take(thread, stack, end_ns, Step::Break, sink)?;
        }
        let Painter { crossed, floor_ns, too_short, marks_dropped, .. } = self.painter;
        let mut caveats = crossed.own_caveats();
        caveats.extend(
            (too_short > 0).then_some(Caveat::ShortEnclaveCalls { calls: too_short, floor_ns }),
        );
        caveats
            .extend((marks_dropped > 0).then_some(Caveat::MarksDropped { marks: marks_dropped }));
        Ok(caveats)
    }
}

impl Painter<'_, '_> {
    fn is_wanted(&self, &(call, start_ns): &(Call, u64)) -> bool {
        self.crossed.selection.profile.filter.window_ns.contains(&start_ns)
            && self.crossed.is_shown(call)
    }

    fn take(
        &mut self,
        thread: u32,
        stack: &mut OpenCalls,
        time_ns: u64,
        step: Step,
        sink: &mut dyn TimelineSink,
    ) -> io::Result<()> {
        match step {
            Step::Enter { call, .. } => stack.open.push((call, time_ns)),
            Step::Return(_) => self.end(thread, stack, time_ns, self.floor_ns, sink)?,
            Step::Break => {
                while !stack.open.is_empty() {
                    self.end(thread, stack, time_ns, 0, sink)?;
                }
            }
            Step::Exit | Step::PageIn(_)
                if stack.open.last().is_some_and(|open| self.is_wanted(open)) =>
            {
                if self.marks_left == 0 || stack.open.len() >= MAX_DEPTH {
                    self.marks_dropped += 1;
                    return Ok(());
                }
                self.marks_left -= 1;
                self.begin_all(thread, stack, sink)?;
                sink.begin(
                    thread ^ LANE,
                    time_ns,
                    if step == Step::Exit { "[AEX]" } else { "[page in]" },
                )?;
                sink.end(thread ^ LANE, time_ns)?;
            }
            _ => {}
        }
        Ok(())
    }

    fn end(
        &mut self,
        thread: u32,
        stack: &mut OpenCalls,
        time_ns: u64,
        floor_ns: u64,
        sink: &mut dyn TimelineSink,
    ) -> io::Result<()> {
        let Some(innermost) = stack.open.last() else { return Ok(()) };
        if stack.begun < stack.open.len()
            && stack.open.len() <= MAX_DEPTH
            && self.is_wanted(innermost)
        {
            if time_ns.saturating_sub(innermost.1) >= floor_ns {
                self.begin_all(thread, stack, sink)?;
            } else {
                self.too_short += 1;
            }
        }
        stack.open.pop();
        if stack.begun > stack.open.len() {
            stack.begun -= 1;
            sink.end(thread ^ LANE, time_ns)?;
        }
        Ok(())
    }

    fn begin_all(
        &self,
        thread: u32,
        stack: &mut OpenCalls,
        sink: &mut dyn TimelineSink,
    ) -> io::Result<()> {
        let walker = self.crossed.all.threads.get(&thread);
        for (depth, &(call, start_ns)) in stack.open.iter().enumerate().skip(stack.begun) {
            let name = self.crossed.name(call);
            if walker.is_some_and(|walker| walker.unfinished.contains(&(depth, start_ns))) {
                sink.begin(thread ^ LANE, start_ns, &format!("{name} [open]"))?;
            } else {
                sink.begin(thread ^ LANE, start_ns, name)?;
            }
        }
        stack.begun = stack.open.len();
        Ok(())
    }
}
