//! Makes a trace's timeline in two replays: one finds the floor that fits the budget, and one writes.

use std::io;

use coreglass_model::event::Engine;
use coreglass_model::flow::{Flow, Moment};
use coreglass_model::timeline::TimelineSink;
use coreglass_model::units::{counted, duration};

use super::follow::Follower;
use super::slices::{Census, Clock, NoSink, SliceLimits, Slices};
use super::{FlowError, Traced};
use crate::timeline::MAX_DEPTH;

impl<F: Flow> Traced<'_, '_, F> {
    /// Writes a slice for each call. Gives the sink back, with the warnings and what was left out.
    pub fn timeline<S: TimelineSink>(
        mut self,
        mut limits: SliceLimits,
        sink: S,
    ) -> Result<(S, Vec<String>), FlowError> {
        self.need_flow("a timeline")?;
        let (mut census, asked) = (Census::default(), limits.floor);
        let (parts, hints) = self.follow(
            &|_| true,
            || Slices::<NoSink>::new(limits, None),
            |slices, _| slices.census,
        )?;
        parts.into_iter().for_each(|part| census.merge(part));
        let (floor, marks) = census.fit(limits.most);
        match limits.clock {
            Clock::Wall => limits.floor.time_ns = floor.max(asked.time_ns),
            Clock::Instructions => limits.floor.instructions = floor.max(asked.instructions),
        }
        let mut slices = Slices::new(limits, Some(sink));
        slices.most_marks = marks;
        if limits.clock == Clock::Instructions {
            slices.origins = census.origins(self.selection.catalog);
        }
        let mut follower = Follower::new(self.scope(), &hints, slices);
        self.flow.replay(&|thread| self.selection.has_thread(thread), &mut follower)?;
        let (Slices { census, sink, error, .. }, ..) = follower.finish();
        let sink = sink
            .filter(|_| error.is_none())
            .ok_or_else(|| error.unwrap_or(io::ErrorKind::Other.into()))?;
        self.explain_timeline(&limits, asked, &census);
        Ok((sink, self.warnings()))
    }

    fn explain_timeline(&mut self, limits: &SliceLimits, asked: Moment, census: &Census) {
        self.notes.push(match (limits.clock, self.tracing.timed) {
            (Clock::Instructions, _) => "the clock is each thread's own instructions, shown as nanoseconds, so threads do not line up",
            (Clock::Wall, _) if self.tracing.engine() == Engine::Emulator => "the clock is virtual time, from the count of instructions; --mips sets its rate",
            (Clock::Wall, _) if self.tracing.engine() == Engine::IntelPt => "the clock is the CPU's, spread evenly over the instructions between its timing packets; --clock instructions is exact",
            (Clock::Wall, true) => "the clock is the time under tracing, which is not native time; --clock instructions is exact",
            (Clock::Wall, false) => "the clock is the time under tracing, spread evenly over the instructions between system calls; trace --timed measures each call, and --clock instructions is exact",
        }.into());
        if census.too_short > 0 && limits.floor != (Moment { instructions: 0, time_ns: 1 }) {
            let Moment { instructions, time_ns } = limits.floor;
            let floors = [
                (time_ns > 0).then(|| duration(time_ns)),
                (instructions > 0).then(|| counted(instructions, "instruction")),
            ];
            let floors = floors.into_iter().flatten().collect::<Vec<_>>().join(" or ");
            let why = match limits.floor == asked {
                true => String::new(),
                false => format!(
                    ", to keep within {}; --from and --until show every call of a part",
                    counted(limits.most, "slice")
                ),
            };
            self.notes.push(format!(
                "left out {} shorter than {floors}{why}",
                counted(census.too_short, "call")
            ));
        }
        if census.too_deep > 0 {
            self.notes.push(format!(
                "left out {} nested deeper than {MAX_DEPTH}, which the viewer drops",
                counted(census.too_deep, "call")
            ));
        }
    }
}
